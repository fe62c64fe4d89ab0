"""The gradient and curvature that the next tree of a `BoostedModel` is grown on."""

from typing import NamedTuple

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.state import State
from fusedloss.boosting._coordinates import Coordinates

# A shape's information fades as it grows, and its Newton steps would then run far onto a plateau.
_LONGEST_SHAPE_STEP = 1.0
_REGRESSED_ROWS = 2000


class Targets(NamedTuple):
    """In the booster's units, and weighted."""

    grad: Array
    hess: Array
    weights: Array | None  # of the loss that the tree is to lower


def for_classes(state: State, coordinates: Coordinates, *, factor: float) -> Targets:
    """A column for each class. `factor` multiplies the curvature."""
    grad, hess = state.grad_and_hess()
    np.maximum(factor * hess, np.abs(grad) / coordinates.longest_step, out=hess)
    return Targets(grad / coordinates.divisor, hess / coordinates.divisor, state.weights)


def for_output(state: State, coordinates: Coordinates, column: int, *, at_kinks: bool) -> Targets:
    """With `at_kinks`, the tree fits the standardised gradient, and a search sets its leaves."""
    grads, own = state.grad_and_hess()
    grad, own, scale = grads[:, column], own[:, column], coordinates.scale[column]
    weights = 1.0 if state.weights is None else state.weights
    output, has_others = state.loss.spec.outputs[column], len(coordinates.start) > 1
    if at_kinks:
        hess = weights * np.ones(len(grad))
    else:
        hess = coordinates.curvature(state, column, grad=grad, own=own)
    if output.role == "shape":
        hess = np.maximum(hess, np.abs(grad) / _LONGEST_SHAPE_STEP)

    evened = state.weights
    if has_others and column == 0:
        # How much the other outputs make each row matter. A kinked loss goes by its slope.
        if output.link is None:
            precision = _as_predicted(state, (np.abs(grad) if at_kinks else hess) / weights)
        else:
            precision = np.sqrt(own / weights) if at_kinks else own / weights
        factor = _evening(precision, state.mean(precision * weights))
        grad, hess, evened = grad * factor, hess * factor, weights * factor
        hess = hess * precision if at_kinks else hess
    if at_kinks:
        hess *= (np.sqrt(np.sum(grad * grad / hess) / hess.sum()) or 1.0) / scale

    divisor = coordinates.divisor[column]
    if has_others or at_kinks:  # their curvature has no lasting size
        divisor = (state.mean(hess) or 1.0) * scale**2 / coordinates.row_count[column]
    return Targets(grad * (scale / divisor), hess * (scale**2 / divisor), evened)


def _evening(precision: Array, mean: float) -> Array:
    """Factors that take each row's precision half of the way to the mean.

    Trees weighted by precision neglect the rows that have a wide spread, so the spread absorbs what
    the location should have learned. Equal weights chase the noise in those same rows. The factors
    do not depend on the target, so the best location is still the same.
    """
    return np.asarray(0.5 + 0.5 * mean / np.maximum(precision, 1e-30 * mean))


def _as_predicted(state: State, sizes: Array) -> Array:
    """The part of `sizes` that the later outputs explain, by a regression of their logarithms."""
    design = state.table - state.table[0]
    design[:, 0] = 1
    rows = np.flatnonzero(sizes > 0)
    if not rows.size:
        return np.ones(len(sizes))
    rows = rows[:: 1 + len(rows) // _REGRESSED_ROWS]
    design /= np.abs(design).max(0).clip(1e-300)
    logs = np.log(sizes[rows])
    coefficients = np.linalg.lstsq(design[rows], logs, rcond=1e-6)[0]
    return np.asarray(np.exp(np.clip(design @ coefficients, logs.min(), logs.max())))
