"""The gradient and curvature that the next tree of a `BoostedModel` is grown on."""

from typing import NamedTuple

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.state import State
from fusedloss.boosting._coordinates import Coordinates

_REGRESSED_ROWS = 2000
_TIES = (1e-2, 1e-3, 1e-5)  # distances that count as none, in turn, as shares of the output's scale


class Targets(NamedTuple):
    """In the booster's units, and weighted."""

    grad: Array
    hess: Array
    weights: Array | None  # of the loss that the tree is to lower


def for_classes(state: State, coordinates: Coordinates, *, factor: float) -> Targets:
    """A column for each class. `factor` multiplies the curvature."""
    grad, hess = state.grad_and_hess()
    np.maximum(factor * hess, np.abs(grad) / coordinates.longest_step, out=hess)
    to_raw = coordinates.scale / coordinates.divisor
    return Targets(grad * to_raw, hess * (to_raw * coordinates.scale), state.weights)


def for_output(
    state: State, coordinates: Coordinates, column: int, *, at_kinks: bool, turn: int
) -> Targets:
    """With `at_kinks`, the tree fits the standardised gradient, and a search sets its leaves."""
    grads, own = state.grad_and_hess()
    grad, own, scale = grads[:, column], own[:, column], coordinates.scale[column]
    weights = 1.0 if state.weights is None else state.weights
    has_others = len(coordinates.start) > 1
    if at_kinks:
        hess = weights * np.ones(len(grad))
    else:
        hess = coordinates.curvature(state, column, grad=grad, own=own)

    evened = state.weights
    if has_others and column == 0:
        factor = _evening(state, grad=grad, hess=hess, own=own, at_kinks=at_kinks)
        grad, evened = grad * factor, weights * factor
        hess = hess if at_kinks else hess * factor
    if at_kinks:
        # Rows that sit on their kink would look like those far to one side, and stay in their leaf.
        tie = scale * _TIES[turn % len(_TIES)]
        near = [state._replace(weights=evened).moved(column, step) for step in (-tie, tie)]
        grad = grad / 2 + (near[0].grad(column) + near[1].grad(column)) / 4
        grad = np.where(np.isfinite(grad), grad, 0)
        hess *= (np.sqrt(np.sum(grad * grad / hess) / hess.sum()) or 1.0) / scale

    divisor = coordinates.divisor[column]
    if has_others or at_kinks:  # their curvature has no lasting size
        divisor = (state.mean(hess) or 1.0) * scale**2 / coordinates.row_count[column]
    return Targets(grad * (scale / divisor), hess * (scale**2 / divisor), evened)


def _evening(state: State, *, grad: Array, hess: Array, own: Array, at_kinks: bool) -> Array:
    """Factors on the rows' weights, which even out what the spread makes each row matter.

    Trees weighted by precision neglect the rows that have a wide spread, so the spread absorbs what
    the location should have learned. Equal weights chase the noise in those same rows. So each
    precision goes half of the way to the mean. A kinked loss's slope says nothing of an error's
    size, so its slopes are made equal, and then go half of the way to the spread. The factors do
    not depend on the target, so the best location stays the same.
    """
    weights = 1.0 if state.weights is None else state.weights
    if (
        state.loss.spec.target.kind == "interval"
    ):  # a censored row's curvature depends on its bounds
        own = state._replace(y=np.ones_like(state.y)).grad_and_hess()[1][:, 0]
    if state.loss.spec.outputs[0].link is None:
        sizes = _as_predicted(state, (np.abs(grad) if at_kinks else hess) / weights)
    else:
        sizes = np.sqrt(own / weights) if at_kinks else own / weights
    mean = state.mean(sizes * weights)
    to_the_mean = mean / np.maximum(sizes, 1e-30 * mean)
    if at_kinks:
        relative_spread = to_the_mean / state.mean(to_the_mean * weights)
        return np.asarray(to_the_mean * (0.5 + 0.5 * relative_spread))
    return np.asarray(0.5 + 0.5 * to_the_mean)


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
