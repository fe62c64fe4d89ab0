"""What the trees' raw predictions mean, chosen so that no setting depends on the target's units."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fusedloss._core.arrays import Array, as_array
from fusedloss._core.calls import Rescaling, rescaled
from fusedloss._core.loss import Loss
from fusedloss._core.spec import Output
from fusedloss._fitting.constants import Sample
from fusedloss._fitting.curvature import measured_curvature
from fusedloss._fitting.data import Data
from fusedloss._fitting.outputs import constant_outputs
from fusedloss._fitting.state import State, Transform, from_outputs, to_outputs
from fusedloss.boosting import _probing as probing
from fusedloss.boosting._start import settled

LONGEST_STEP = 10.0  # on a log or logit scale
# A shape's information fades as it grows, and its Newton steps would then run far onto a plateau.
_LONGEST_SHAPE_STEP = 1.0
_LEAST_CENSORED = 0.01  # of the mean curvature
_LONGEST_TURN = 1.5  # in radians; a longer step could pass its goal and come round again
_PLAIN_LOG: Transform = ("log", 0.0, 1.0)


def outputs_from(
    raw_predictions: ArrayLike,
    *,
    start: Array,
    scale: Array,
    transforms: tuple[Transform, ...],
) -> Array:
    """The outputs for a booster's predictions, in their shape."""
    raw = as_array(raw_predictions, "raw_predictions")
    if (raw.shape[1:] or (1,)) != start.shape:
        raise ValueError(
            f"raw_predictions has shape {raw.shape}, but there are {len(start)} outputs a row"
        )
    table = np.multiply(raw.reshape(-1, len(start)), scale, dtype=np.float64, order="F")
    table += start
    return to_outputs(table, transforms).reshape(raw.shape)


class Coordinates(NamedTuple):
    """An output is its transform of `start + scale * raw`. An array has an entry for each."""

    start: Array
    scale: Array  # 1 on a log or logit scale, and else the size of a residual
    transforms: tuple[Transform, ...]
    is_measured: Array  # the curvature is, since the loss's own is no guide to a step
    longest_step: Array  # of a leaf; inf where the curvature needs no such bound
    row_count: Array  # what a row counts, on average, for `min_child_weight` and `reg_lambda`
    divisor: Array  # of the loss, which makes it count so at the start
    dispersion: float  # the loss's own unit: near 1 for a likelihood, twice the variance for MSE

    @classmethod
    @np.errstate(all="ignore")  # a size that leaves the range is replaced
    def of(cls, loss: Loss, data: Data) -> Coordinates:
        start = loss.initial_outputs(data.y, data.weights)
        declared = loss.spec.outputs
        if loss.spec.target.kind == "class":  # its one output has a column for each class
            declared *= len(start)
        transforms, has_units = _scales_of(loss, data, declared=declared, start=start)
        start = from_outputs(start, transforms)

        def state_at(start: Array) -> State:
            table = constant_outputs(start, len(data.y), data.offset)
            return State(loss, transforms, table, data.y, data.weights)

        if loss.spec.target.kind != "class":
            start = settled(state_at, start, offset=data.offset)
        state = state_at(start)
        # Only the Fisher information of a smooth likelihood makes a Newton step right. A formula's
        # own curvature is its squared gradient, which does not even have the right units.
        is_measured = np.array(
            [
                x.link is None or (x.role == "location" and loss.spec.may_act_kinked)
                for x in declared
            ]
        )
        distances = {
            p: probing.typical_distance(state, p) for p in np.where(is_measured)[0].tolist()
        }
        curvature, mean_square = _sizes(state, distances)
        unit: Any = loss.spec.options.get("temperature", 1.0)  # of an output with no units
        scale = np.where(has_units, np.sqrt(mean_square) / curvature, unit)
        if (
            has_units[0] and loss.spec.may_act_kinked
        ):  # the curvature is mostly that of tied targets
            scale[0] = distances[0]
        counts = np.where(has_units, 1, _row_counts(state, (unit * curvature) ** 2 / mean_square))
        longest_step = np.where(has_units | is_measured, np.inf, LONGEST_STEP * unit)
        for column, output in enumerate(declared):
            # A formula most likely lists a location, a spread and then its shapes.
            if output.role == "shape" or (not output.role and column > 1 and not has_units[column]):
                longest_step[column] = _LONGEST_SHAPE_STEP
            elif output.link == "angle":
                longest_step[column] = _LONGEST_TURN
        return cls(
            start=start,
            scale=scale,
            transforms=transforms,
            is_measured=is_measured,
            longest_step=longest_step,
            row_count=counts,
            divisor=curvature * scale**2 / counts,
            dispersion=1.0 if loss.spec.target.classifies else float(mean_square[0] / curvature[0]),
        )

    @property
    def tail_shapes(self) -> list[int]:
        """The outputs that shape a distribution which has a location and a spread besides."""
        return [p for p in range(2, len(self.start)) if self.longest_step[p] == _LONGEST_SHAPE_STEP]

    def state(self, loss: Loss, data: Data) -> State:
        """These rows, before any tree."""
        table = constant_outputs(self.start, len(data.y), data.offset)
        return State(loss, self.transforms, table, data.y, data.weights)

    def of_raw(self, loss: Loss) -> Loss | None:
        """The loss of the raw predictions, if a kernel alone can do all the scaling."""
        is_simple = (
            all(x in (None, _PLAIN_LOG) for x in self.transforms) and not self.is_measured.any()
        )
        if not is_simple or loss.spec.target.kind in ("class", "interval"):
            return None
        factors = self.scale / self.divisor
        rescalings = [
            Rescaling(
                start=self.start[p],
                scale=scale,
                is_logarithm=self.transforms[p] is not None,
                grad_factor=factors[p],
                curvature_factor=factors[p] * scale,
                longest_step=self.longest_step[p],
            )
            for p, scale in enumerate(self.scale)
        ]
        return rescaled(loss, rescalings)

    def outputs(self, raw: ArrayLike) -> Array:
        return outputs_from(raw, start=self.start, scale=self.scale, transforms=self.transforms)

    def curvature(self, state: State, column: int, *, grad: Array, own: Array) -> Array:
        """What makes a leaf's Newton step right, for one column's gradient and own curvature."""
        if self.is_measured[column]:
            own = measured_curvature(state, column, grad=grad, unit=self.scale[column])
        elif state.loss.spec.target.kind == "interval":
            # A bound far from the prediction has none, and would leave its row's side to rounding.
            weights = 1 if state.weights is None else state.weights
            own = np.maximum(own, _LEAST_CENSORED * state.mean(own) * weights)
        if self.longest_step[column] == np.inf:
            return own
        return np.asarray(np.maximum(own, np.abs(grad) / self.longest_step[column]))


def _declared_transform(output: Output) -> Transform:
    """Trees that add up logarithms cannot make a spread negative, and need no units for it."""
    if output.role != "spread" or output.link == "log":
        return None
    return ("log" if output.link == "identity" else "log_softplus", 0.0, 1.0)


def _scales_of(
    loss: Loss, data: Data, *, declared: tuple[Output, ...], start: Array
) -> tuple[tuple[Transform, ...], Array]:
    """Each output's transform, and whether it still has units after that."""
    if all(output.link for output in declared):
        transforms = [_declared_transform(output) for output in declared]
        has_units = [output.link == "identity" for output in declared]
    else:
        few = Sample.of(data.y, data.weights, loss.spec.target).thinned(probing.ROWS)
        columns = range(len(start))
        transforms = [probing.transform_for(loss, few, start=start, column=p) for p in columns]
        has_units = probing.has_units(loss, few)
    if data.offset is not None and data.offset.any():
        transforms[0] = None  # an offset is in the output's own units
    return tuple(transforms), np.array(has_units) & [x is None for x in transforms]


def _sizes(state: State, distances: dict[int, float]) -> tuple[Array, Array]:
    """`State.mean_sizes`, with a measured curvature for each output in `distances`."""
    grad, hess = state.grad_and_hess()
    for column, unit in distances.items():  # of the outputs whose curvature is measured
        hess[:, column] = measured_curvature(state, column, grad=grad[:, column], unit=unit)
    return state.mean_sizes(grad, hess)


def _row_counts(state: State, information: Array) -> Array:
    """What a row counts for an output with no units, as it does in the boosters' own objectives.

    That is 1, unless the target is mostly at an end of its range, as classes and rare claims are.
    Such a row counts its `information`: p (1 - p) for a class, and the mean for a small count.
    """
    y = state.typical
    is_inside = (y.min() < y) & (y < y.max()) & (not state.loss.spec.target.classifies)
    inside = np.average(is_inside, weights=state.weights)
    return np.asarray(np.clip(information, max(inside, 1e-12), 1))
