"""The curvature that makes a tree's leaf, -sum(grad) / sum(hess), a step of the right length."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.state import State

_SAMPLED_ROWS = 2000
_MOST_DOUBLINGS = 40
_HALVINGS_AT_KINKS = 5
_LEAST_SHARE = 0.1  # of the mean curvature
_STEEPEST = 100  # times the gradient, beyond a sample's minimum


def class_factor(classes: int, *, is_xgboost: bool) -> float:
    """Each library's own factor on p (1 - p), which allows for all the logits moving at once."""
    return 2.0 if is_xgboost else classes / (classes - 1)


def _reach(state: State, column: int, unit: float) -> float:
    """How far the samples must move, each downhill, to lose half of their gradient.

    The result is `unit` times a power of two.
    """
    few = state.thinned(_SAMPLED_ROWS)
    grad = few.grad(column)
    uphill, half = np.sign(grad), 0.499 * np.abs(grad).sum()  # counts of signs never tie with it

    def suffices(step: float) -> bool:
        return not np.sum(few.moved(column, -step * uphill).grad(column) * uphill) > half

    if half == 0:
        return unit
    step, shrinking = unit, suffices(unit)
    # Targets that are tied at a kink lose their gradient in no distance at all.
    limit = _HALVINGS_AT_KINKS if shrinking and state.loss.spec.may_act_kinked else _MOST_DOUBLINGS
    for _ in range(limit):
        trial = step / 2 if shrinking else step * 2
        if suffices(trial) != shrinking:
            return step if shrinking else trial
        step = trial
    return step


def _least_curvature(state: State, column: int, *, grad: Array, shortest: float) -> Array:
    """Each sample's gradient, over the first of `shortest` and its doubles that leaves 1% of it."""
    curvature = np.empty(len(grad))
    rows, step = np.arange(len(grad)), shortest
    for _ in range(_MOST_DOUBLINGS):
        remains = state.moved(column, -step * np.sign(grad)).grad(column) / grad
        curvature[rows] = 0.99 * np.abs(grad) / step  # never above a parabola's own
        # A quantile is steeper on its far side: take the geometric mean.
        if state.loss.spec.may_act_kinked:
            curvature[rows] *= np.sqrt(np.fmin(np.fmax(-remains, 1), _STEEPEST))
        farther = np.flatnonzero((remains > 0.01) & np.isfinite(remains))
        if not farther.size:
            break
        state, grad, rows, step = state.rows(farther), grad[farther], rows[farther], 2 * step
    return curvature


def _secant(state: State, column: int, *, low: float, high: float) -> Array:
    above, below = state.moved(column, high), state.moved(column, low)
    rise = above.grad(column) - below.grad(column)
    return np.asarray(rise / (above.table[:, column] - below.table[:, column]))


def has_kinks(state: State, unit: float) -> bool:
    """Whether the first output's gradient changes more by jumps than by a second derivative.

    A formula that only clips its outputs, or is a stable softplus, is not smooth and yet has none.
    """
    if not state.loss.spec.may_act_kinked:
        return False
    with np.errstate(all="ignore"):
        reach = _reach(state, 0, unit)
        left = _secant(state, 0, low=-2e-3 * reach, high=-1e-3 * reach)
        right = _secant(state, 0, low=1e-3 * reach, high=2e-3 * reach)
        overall = _secant(state, 0, low=-reach, high=reach)
    return not np.minimum(left, right).sum() > 0.5 * overall.sum() > 0


def measured_curvature(state: State, column: int, *, grad: Array, unit: float) -> Array:
    """Each sample's weighted curvature, from how its gradient `grad` changes.

    It is the second derivative, averaged over a typical step if the loss has kinks. That may be 0
    or negative, as it is far out in a robust loss. So it is raised until no sample asks for a step
    much beyond its own minimum. `unit` is a rough size for the output.
    """
    with np.errstate(all="ignore"):  # probes may leave the loss's domain
        reach = _reach(state, column, unit)
        width = reach if state.loss.spec.may_act_kinked else 1e-3 * reach
        secant = _secant(state, column, low=-width, high=width)
        floor = _least_curvature(state, column, grad=grad, shortest=4 * reach)
    is_curved = np.isfinite(secant) & (secant >= floor)
    curvature = np.where(is_curved, secant, floor)
    # The boosters count a leaf's rows by their curvature, and would never split off distant ones.
    visible = _LEAST_SHARE * state.mean(curvature) * (1 if state.weights is None else state.weights)
    return np.where(is_curved, curvature, np.maximum(curvature, visible))
