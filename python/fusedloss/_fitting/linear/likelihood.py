"""The penalised mean loss of some rows, as a function of each output's coordinates."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from fusedloss._core import calls
from fusedloss._core.arrays import Array
from fusedloss._core.hessians.rows import row_hessians
from fusedloss._core.loss import Declared, Loss
from fusedloss._core.sparse import is_sparse
from fusedloss._core.spec import Spec
from fusedloss._fitting.constants import Point, is_about_a_spread
from fusedloss._fitting.data import Data, counted
from fusedloss._fitting.linear import blocks
from fusedloss._fitting.linear.columns import Columns, grams_of
from fusedloss._fitting.state import State

_MOST_KEPT = 1 << 20  # elements of X whose features are kept from one Hessian to the next


@lru_cache(maxsize=16)
def _after_layer(spec: Spec) -> Loss:
    return Declared(declaration=spec.after_layer())


class Likelihood:
    """`theta` has a row for each output: its level at X's centre, and then its coordinates."""

    def __init__(
        self, loss: Loss, data: Data, columns: Columns, *, alpha: float, is_shared: Array
    ) -> None:
        self.loss, self.data, self.columns = loss, data, columns
        self.alpha, self.is_shared = alpha, is_shared
        self.whole = float(len(data.y) if data.weights is None else data.weights.sum())
        basis = columns.basis
        self.is_free = np.ones(
            (len(is_shared), 1 + (data.X if basis is None else basis).shape[1]), bool
        )
        self.is_free[is_shared, 1:] = False
        # Later outputs that are shared need no row in the weight.
        has_classes = loss.spec.target.kind == "class"
        self._fed = len(is_shared) if has_classes else 1 + np.flatnonzero(~is_shared).max(initial=0)
        self._layer = _after_layer(loss.spec)

    def at(self, theta: Array) -> Point:
        """One pass over X."""
        weight, bias = self.columns.to_layer(theta)
        is_lazy, shifts = blocks.is_lazy(self.data.X), self.columns.shift is not None

        def on_rows(rows: Data) -> Array:
            layer = self.columns.shifted(rows.X), weight[: self._fed], bias, rows.offset
            value, grads = calls.evaluator(self._layer)(
                layer, rows.y, rows.weights, "mean", self.whole, (1, 2), None, None, int(is_lazy)
            )
            found = np.zeros((len(bias), 2 + weight.shape[1]))
            found[0, 0], found[:, 1], found[: self._fed, 2:] = value, grads[2], grads[1]
            return found

        try:
            parts = (
                [blocks.total(self.data, on_rows)]
                if shifts
                else blocks.each_block(self.data, on_rows)
            )
        except ValueError as error:
            if not is_about_a_spread(error):
                raise
            return Point(theta, np.inf, np.zeros_like(theta))  # a trial step has gone too far
        found = sum(parts[1:], parts[0])
        value, by_weight = float(found[0, 0]), found[:, 2:]
        if self.alpha:
            value += self.alpha / 2 * float(np.vdot(weight, weight))
            by_weight = by_weight + self.alpha * weight
        grad = self.columns.from_layer(by_weight, found[:, 1]) * self.is_free
        return Point(theta, value if np.isfinite(value + grad.sum()) else np.inf, grad)

    @cached_property
    def penalty(self) -> Array:
        """Its Hessian, for one output."""
        basis, size = self.columns.basis, self.is_free.shape[1]
        matrix = np.zeros((size, size))
        matrix[1:, 1:] = np.eye(size - 1) if basis is None else basis.T @ basis
        return self.alpha * matrix

    def state(self, theta: Array, rows: Data) -> State:
        """Of some rows that are in memory."""
        weight, bias = self.columns.to_layer(theta)
        table = np.asarray(weight @ self.columns.shifted(rows.X).T) if weight.any() else 0
        table = table + np.broadcast_to(bias[:, None], (len(bias), len(rows.y)))
        if rows.offset is not None:
            table[0] += rows.offset
        return State(self.loss, (None,) * len(bias), table.T, rows.y, rows.weights)

    @cached_property
    def _kept(self) -> tuple[Data, Array] | None:
        X = self.data.X
        if is_sparse(X) or blocks.is_lazy(X) or X.size > _MOST_KEPT:
            return None
        rows = counted(self.data)
        return rows, self.columns.features(rows.X)

    def weighted_gram(self, theta: Array, blocks_of: Any = row_hessians) -> Array:
        """The sum over the rows of a symmetric block ⊗ (features features'), over their weight.

        `blocks_of(loss, table, y, weights)` gives the lower triangles, as `row_hessians` does.
        """

        def on_piece(piece: Data) -> Array:
            piece = counted(piece)
            state = self.state(theta, piece)
            return self.columns.grams(piece.X, blocks_of(self.loss, *state[2:]))

        if self._kept is None:
            grams = blocks.total(self.data, on_piece)
        else:
            rows, features = self._kept
            table = theta @ features
            table[0] += 0 if rows.offset is None else rows.offset
            grams = grams_of(features, blocks_of(self.loss, table.T, rows.y, rows.weights))
        count, size = theta.shape
        if count == 1:
            return np.asarray(grams[0] / self.whole)
        pairs = np.zeros((count, count), np.intp)
        pairs[np.tril_indices(count)] = np.arange(len(grams))
        whole = grams[np.maximum(pairs, pairs.T)].transpose(0, 2, 1, 3)
        return np.asarray(whole.reshape(count * size, -1) / self.whole)

    def hessian(self, theta: Array) -> Array:
        """Exact, in the coordinates that are free."""
        hessian = self.weighted_gram(theta)
        if self.alpha:
            size = theta.shape[1]
            for first in range(0, theta.size, size):
                hessian[first : first + size, first : first + size] += self.penalty
        return self.only_free(hessian)

    def only_free(self, matrix: Array) -> Array:
        is_free = self.is_free.ravel()
        return matrix[np.ix_(is_free, is_free)] if self.is_shared.any() else matrix

    @property
    def has_common_shift(self) -> bool:
        """Adding one function to every logit changes nothing, unless a cap or `z_loss` feels it."""
        spec = self.loss.spec
        return spec.target.kind == "class" and not (
            spec.options["softcap"] or spec.options["z_loss"]
        )

    def without_common_shift(self, hessian: Array) -> Array:
        """With a curvature in those directions too, and the same in every other."""
        if not self.has_common_shift:
            return hessian
        count = len(self.is_shared)
        mean_block = np.einsum("kikj->ij", hessian.reshape(count, -1, count, len(hessian) // count))
        return np.asarray(hessian + np.tile(mean_block / count**2, (count, count)))
