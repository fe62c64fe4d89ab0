"""Finds out by trial what a formula does not declare: each output's domain, size and units."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._fitting.constants import Sample
from fusedloss._fitting.plateau import edge_of_plateau
from fusedloss._fitting.search import line_search
from fusedloss._fitting.state import State, TransformName
from fusedloss._fitting.units import constant_outputs

ROWS = 256  # that a probe reads
_SHRUNK = 2.0**-10  # a target stays in the usual supports when it shrinks


def transform_for(loss: Loss, sample: Sample, *, start: Array, column: int) -> TransformName:
    """The transform that keeps an output where the formula is defined."""

    def is_undefined_at(*positions: float) -> bool:
        trials = np.tile(start, (len(positions), 1))
        trials[:, column] = positions
        return any(np.isnan(loss(trial, sample.y)) for trial in trials)

    if start[column] <= 0 or not is_undefined_at(0, -1e-6 * start[column]):
        return None
    return "logit" if start[column] < 1 and is_undefined_at(1 + 1e-6) else "log"


def typical_distance(state: State, column: int) -> float:
    """The mean distance that a sample must move an output to halve its own gradient."""
    state = state.thinned(8 * ROWS)
    grad = state.grad(column)
    first = -np.sign(grad) * 1e-3 * min(float(state.y.std()) or 1.0, 1.0)
    steps = line_search(
        state,
        column,
        groups=np.arange(len(grad)),
        slopes=grad,
        first=first,
        tolerance=1e-14,
        goal=0.499,
        most_trials=120,
    )
    is_found = np.abs(steps) < 2.0**80 * np.abs(first)  # else that gradient never falls
    if not is_found.any():
        return 1.0
    weights = None if state.weights is None else state.weights[is_found]
    return float(np.average(np.abs(steps[is_found]), weights=weights)) or 1.0


def has_units(loss: Loss, sample: Sample) -> list[bool]:
    """For each output, whether its size follows the target's, as a mean's does and a log's not."""
    distances = []
    for y in (sample.y, _SHRUNK * sample.y):
        try:
            start = loss.initial_outputs(y, sample.weights)
        except ValueError:  # the shrunken target has left the formula's support
            return [True] * len(loss.spec.outputs)
        state = State(loss, (), constant_outputs(start, len(y), None), y, sample.weights)
        for column in range(1, len(start)):
            state.table[:, column] = edge_of_plateau(state, column, start[column])
        distances.append([typical_distance(state, column) for column in range(len(start))])
    return [not 1 / 8 < before / after < 8 for before, after in zip(*distances, strict=True)]
