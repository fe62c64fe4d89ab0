"""A loss at a row of outputs for each sample, on the scales along which a fit moves them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._fitting.targets import typical_values


class _Map(NamedTuple):
    to_output: Callable[[Array], Any]
    from_output: Callable[[Array], Any]
    slope: Callable[[Array], Any]  # of `to_output`


_MAPS = {
    "log": _Map(to_output=np.exp, from_output=np.log, slope=np.exp),
    "logit": _Map(
        to_output=lambda x: np.exp(-np.logaddexp(0, -x)),
        from_output=lambda p: np.log(p) - np.log1p(-p),
        slope=lambda x: np.exp(-np.logaddexp(0, -x) - np.logaddexp(0, x)),
    ),
    "log_softplus": _Map(
        to_output=lambda x: np.exp(x) + np.log(-np.expm1(-np.exp(x))),
        from_output=lambda output: np.log(np.logaddexp(0, output)),
        slope=lambda x: np.exp(x) / -np.expm1(-np.exp(x)),
    ),
}

# A rising map from all the real numbers onto the values that an output may take, as plain data for
# pickles: (name, edge, width) is edge + width * map(x), with -x for x if the width is negative.
# None is an output that moves on its own scale.
Transform: TypeAlias = tuple[Literal["log", "logit", "log_softplus"], float, float] | None


def from_outputs(row: Array, transforms: tuple[Transform, ...]) -> Array:
    """The inverse of `to_outputs`, for one row."""
    moved = row.copy()
    for column, transform in enumerate(transforms):
        if transform:
            name, edge, width = transform
            moved[column] = np.sign(width) * _MAPS[name].from_output((row[column] - edge) / width)
    return moved


def to_outputs(table: Array, transforms: tuple[Transform, ...]) -> Array:
    """The loss's outputs, for a table with a column for each."""
    if not any(transforms):
        return table
    outputs = table.copy("K")
    for column, transform in enumerate(transforms):
        if transform:
            name, edge, width = transform
            x = np.sign(width) * table[:, column]
            outputs[:, column] = edge + width * _MAPS[name].to_output(x)
    return outputs


class State(NamedTuple):
    """Where a fit stands. Gradients and steps are those of `table`, and not of the outputs."""

    loss: Loss
    transforms: tuple[Transform, ...]
    table: Array  # (samples, outputs), in Fortran order
    y: Array
    weights: Array | None

    @property
    def typical(self) -> Array:
        """One number for each sample's target."""
        return typical_values(self.loss.spec.target, self.y)

    def mean_loss(self) -> float:
        outputs = to_outputs(self.table, self.transforms)
        return float(self.loss(outputs, self.y, sample_weight=self.weights))

    def losses(self) -> Array:
        """Without their weights."""
        outputs = to_outputs(self.table, self.transforms)
        return np.ravel(self.loss(outputs, self.y, reduction="none"))

    def grad_and_hess(self) -> tuple[Array, Array]:
        """With their weights."""
        outputs = to_outputs(self.table, self.transforms)
        grad, hess = self.loss.grad_and_hess(outputs, self.y, sample_weight=self.weights)
        for column, transform in enumerate(self.transforms):
            if transform:
                slope = self._slope(column)
                grad[:, column] *= slope
                hess[:, column] *= slope * slope
        return grad, hess

    def grad(self, column: int) -> Array:
        """With its weights. It is NaN where the loss is, though a formula's may be finite there."""
        outputs = to_outputs(self.table, self.transforms)
        losses, grads = self.loss.value_and_grad(
            outputs, self.y, sample_weight=self.weights, reduction="none"
        )
        return np.asarray(grads[:, column] * self._slope(column) + 0 * np.ravel(losses))

    def _slope(self, column: int) -> Any:
        if not (transform := self.transforms[column]):
            return 1.0
        name, _, width = transform
        return abs(width) * _MAPS[name].slope(np.sign(width) * self.table[:, column])

    def mean(self, weighted: Array) -> Any:
        """Over the samples, of numbers that already carry their weights."""
        return weighted.sum(0) / (len(self.y) if self.weights is None else self.weights.sum())

    def mean_sizes(self, grad: Array, hess: Array) -> tuple[Array, Array]:
        """Each output's mean curvature and mean squared gradient, or 1 where one is of no use."""
        unweighted = grad if self.weights is None else grad / self.weights[:, None]
        sizes = np.array([self.mean(hess), self.mean(grad * unweighted)])
        curvature, mean_square = np.where((sizes > 0) & np.isfinite(sizes), sizes, 1)
        return curvature, mean_square

    def moved(self, column: int, step: Array | float) -> State:
        table = self.table.copy("F")
        table[:, column] += step
        return State(self.loss, self.transforms, table, self.y, self.weights)

    def rows(self, index: Array | slice) -> State:
        weights = None if self.weights is None else self.weights[index]
        table = self.table[index] if isinstance(index, slice) else self.table.T.take(index, 1).T
        return State(self.loss, self.transforms, table, self.y[index], weights)

    def thinned(self, size: int) -> State:
        """At most this many samples, evenly spaced."""
        return self.rows(slice(None, None, -(-len(self.y) // size)))
