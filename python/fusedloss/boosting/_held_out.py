"""The held-out rows, which say when to stop and how wide the predicted spread must be."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.search import best_shift
from fusedloss._fitting.state import State
from fusedloss.boosting._coordinates import Coordinates

_LEAST_CAP = 20  # nats
_SHAPE_PRIOR = 1.0  # the precision of a shape's shift, on its log scale
_SWEEPS = 8
_LONGEST_SHIFT = 12.0  # on a log scale; targets that are all equal would take it without end


class HeldOut:
    """Their loss, once the second output has been shifted to suit them.

    That output is the spread, or the shape that stands for one. Trees learn it from training
    residuals, which are too small. Without the shift, that would stop training long before the
    location is learned, and leave the intervals too narrow.
    """

    def __init__(self, state: State, coordinates: Coordinates) -> None:
        self.state, self.shift = state, 0.0
        self._dispersion = coordinates.dispersion
        self._is_measured = coordinates.is_measured
        self._has_spread = len(state.loss.spec.outputs) > 1 and coordinates.scale[1] == 1
        self._shapes = coordinates.tail_shapes
        # A spread could always widen to suit one row. So a row is an outlier, and counts no more,
        # once it outweighs all the others: their excess over the median is half a nat each.
        has_own_unit = coordinates.is_measured[-1] or not state.loss.spec.likelihood
        nat = coordinates.dispersion if has_own_unit else 1
        self._cap_of_nan = nat * _LEAST_CAP
        self._cap = nat * max(_LEAST_CAP, len(state.y) / 2)
        self._weights = state.weights  # with 0 for each outlier
        if self._has_spread:
            self._capped_loss(state)

    def loss(self) -> float:
        """Moves the shift one Newton step, which keeps up with a round of trees."""
        if not self._has_spread:
            loss = self.state.mean_loss()  # NaN if a formula has left its domain on some row
            return loss if np.isfinite(loss) else self._capped_loss(self.state)
        shifted = self.state._replace(weights=self._weights).moved(1, self.shift)
        grad, hess = (shifted.mean(x[:, 1]) for x in shifted.grad_and_hess())
        if self._is_measured[1]:  # a squared gradient
            hess /= self._dispersion
        if abs(grad) > 1e-4 * self._dispersion and np.isfinite(grad):  # else it may be a plateau
            wanted = self.shift - grad / np.fmax(hess, abs(grad))
            step = min(max(wanted, -_LONGEST_SHIFT), _LONGEST_SHIFT) - self.shift
            shifted.table[:, 1] += step
            self.shift += step
        return self._capped_loss(shifted)

    def best_shifts(self, table: Array) -> tuple[Array, float]:
        """What to add to each of the table's outputs, and the loss after that."""
        state, shifts = self.state._replace(table=table), np.zeros(table.shape[1])
        if not self._has_spread:
            return shifts, state.mean_loss()
        state, shifts[1] = state.moved(1, self.shift), self.shift
        self._capped_loss(state)
        state = state._replace(weights=self._weights)
        for column in [*self._shapes, 1] * (_SWEEPS if self._shapes else 1):
            if column == 1:
                step = best_shift(state, 1, first=0.01, tolerance=0.01, longest=_LONGEST_SHIFT / 4)
            else:
                step = self._shape_step(state, column, shifts[column])
            state = state.moved(column, step)
            shifts[column] += step
        return shifts, self._capped_loss(state)

    def _shape_step(self, state: State, column: int, shift: float) -> float:
        """A Newton step under a prior on the shift, since a few rows say little about a tail."""
        mean_weight = 1 if state.weights is None else state.weights.mean()
        scores = state.grad(column) / (self._dispersion * mean_weight)
        step = -(scores.sum() + _SHAPE_PRIOR * shift) / (scores @ scores + _SHAPE_PRIOR)
        return float(step) if np.isfinite(step) else 0.0

    def _capped_loss(self, state: State) -> float:
        """Also notes which rows are outliers."""
        losses, weights = state.losses(), self.state.weights
        self._weights = weights
        if not np.isfinite(losses).any():
            return np.inf
        if not losses.max() - losses.min() < self._cap:
            middle = np.median(losses[np.isfinite(losses)])
            limit = middle + self._cap
            self._weights = (losses < limit) * (1.0 if weights is None else weights)
            losses = np.where(np.isnan(losses), middle + self._cap_of_nan, losses)
            losses = np.fmin(losses, limit)
        return float(self.state.mean(losses if weights is None else losses * weights))
