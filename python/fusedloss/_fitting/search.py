"""A line search along one output, for many groups of samples at once.

It goes by the sum of a group's gradients alone, so it has no units and needs no curvature.
"""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.state import State

_CANCELLED = 1e-9  # a sum this small beside its terms is rounding, and its sign means nothing


def summed_by(groups: Array, grad: Array, count: int) -> Array:
    """Each group's summed gradient, which is exactly 0 where the terms cancel."""
    total = np.bincount(groups, grad, count)
    return np.where(np.abs(total) > _CANCELLED * np.bincount(groups, np.abs(grad), count), total, 0)


def line_search(
    state: State,
    column: int,
    *,
    groups: Array,
    slopes: Array,
    first: Array,
    tolerance: float,
    first_tolerance: float = 0.0,
    goal: float = 0.0,
    longest: float = np.inf,
    most_trials: int = 200,
) -> Array:
    """For each group, the step at which its summed gradient has fallen to `goal` times `slopes`.

    `groups` numbers each sample's group, and `slopes` holds the sums before any step. The steps in
    `first` lead downhill, and are tried first. One is kept if it comes within `first_tolerance` of
    the goal, and any other within `tolerance`. At a kink the gradient jumps over the goal, so the
    search also ends once it knows the step to that relative precision. No step is longer than
    `longest`, which matters where the loss falls without end.
    """
    count = len(first)
    most = longest / np.abs(first).clip(1e-300 * min(longest, 1e300))
    low, high, multiple = np.zeros(count), np.full(count, np.inf), np.minimum(most, 1)
    high_is_valid = np.zeros(count, bool)
    found = np.zeros(count)
    is_open = (slopes != 0) & (first != 0)
    allowed, precision = max(first_tolerance, tolerance), max(tolerance / 2, 1e-15)
    for _ in range(most_trials):
        with np.errstate(all="ignore"):  # a step out of the loss's domain counts as too long
            grad = state.moved(column, (multiple * first)[groups]).grad(column)
            excess = np.bincount(groups, grad, count) / slopes - goal
        is_valid = np.isfinite(excess)
        is_short = is_valid & (excess > 0)
        low, high = np.where(is_short, multiple, low), np.where(is_short, high, multiple)
        high_is_valid = np.where(is_short, high_is_valid, is_valid)

        has_arrived = (np.abs(excess) <= allowed) | (low >= most)
        is_pinned = low >= (1 - precision) * high
        best = np.where(has_arrived, multiple, np.where(is_pinned & high_is_valid, high, low))
        found = np.where(is_open, best, found)
        is_open &= ~(has_arrived | is_pinned)
        if not is_open.any():
            break

        allowed = tolerance
        between = np.where(low, (low + high) / 2, high / 4)
        multiple = np.where(high == np.inf, np.minimum(2 * low, most), between)
        if count > 1 and 2 * np.count_nonzero(wanted := is_open[groups]) < len(groups):
            rows = np.flatnonzero(wanted)
            state, groups = state.rows(rows), groups[rows]
    return np.asarray(found * first)


def best_shift(
    state: State,
    column: int,
    *,
    first: float,
    tolerance: float,
    goal: float = 0.0,
    longest: float = np.inf,
) -> float:
    """The constant to add to one output for the least loss. `first` is a guess at its size."""
    groups = np.zeros(len(state.y), np.intp)
    slopes = summed_by(groups, state.grad(column), 1)
    steps = line_search(
        state,
        column,
        groups=groups,
        slopes=slopes,
        first=-np.sign(slopes) * first,
        tolerance=tolerance,
        goal=goal,
        longest=longest,
    )
    return float(steps[0]) if np.isfinite(steps[0]) else 0.0
