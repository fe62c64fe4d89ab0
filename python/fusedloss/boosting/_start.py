"""Turns the best constant outputs into a start for trees."""

from collections.abc import Callable

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.plateau import edge_of_plateau
from fusedloss._fitting.search import best_shift
from fusedloss._fitting.state import State
from fusedloss.boosting._probing import typical_distance


def settled(state_at: Callable[[Array], State], best: Array, *, offset: Array | None) -> Array:
    """`best` knows nothing of the offset, may lie on a plateau, and may be one of many."""
    start = best.copy()
    columns = range(len(start))
    if offset is not None:
        start[0] -= np.average(offset, weights=state_at(start).weights)
        for column in [*columns, *columns]:
            state = state_at(start)
            first = typical_distance(state, column)
            start[column] += best_shift(
                state, column, first=first, tolerance=1e-9, longest=1e6 * first
            )
    spec = state_at(start).loss.spec
    for column in columns[1:]:
        if spec.outputs[column].role != "spread":
            start[column] = edge_of_plateau(state_at(start), column, start[column])
    if not spec.smooth:
        start = _just_past_the_minimum(state_at, start)
    return start


def _just_past_the_minimum(state_at: Callable[[Array], State], start: Array) -> Array:
    """Where the first output's gradient has just turned positive.

    A kinked loss is least along a whole interval, or at a target whose gradient then takes its
    sign from rounding. Either would let the target's units choose the first tree.
    """
    state, past = state_at(start), start.copy()
    step = 1e-3 * typical_distance(state, 0)
    for _ in range(20):
        past[0] = start[0] - step
        grad = state_at(past).grad(0)
        if grad.sum() < -1e-6 * np.abs(grad).sum():
            past[0] += best_shift(state_at(past), 0, first=step, tolerance=0, goal=-1e-6)
            past[0] += 1e-6 * step  # so that an offset's rounding cannot undo it
            least = state.mean_loss()
            return past if state_at(past).mean_loss() <= least + 1e-6 * abs(least) else start
        step *= 2
    return start
