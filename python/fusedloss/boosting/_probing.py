"""Finds out by trial what a formula does not declare: each output's domain, size and units."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._fitting.constants import Sample
from fusedloss._fitting.outputs import constant_outputs
from fusedloss._fitting.plateau import edge_of_plateau
from fusedloss._fitting.search import line_search
from fusedloss._fitting.state import State, Transform

ROWS = 256  # that a probe reads
_EDGES = (-1.0, 0.0, 1.0, 2.0)  # of the usual domains
_SHRUNK = 2.0**-10  # a target stays in the usual supports when it shrinks


def transform_for(loss: Loss, sample: Sample, *, start: Array, column: int) -> Transform:
    """The transform that keeps an output between the edges of its domain."""
    origin = float(start[column])

    def loss_at(position: float) -> float:
        trial = start.copy()
        trial[column] = position
        return float(loss(trial, sample.target, sample_weight=sample.weights))

    def is_edge(edge: float) -> bool:
        """Whether the loss ends there, or shoots up to where a clip or an epsilon stops it."""
        at, hardly, near = (loss_at(edge + x * (origin - edge)) for x in (0, 1e-9, 0.01))
        beyond = loss_at(edge - np.clip(origin - edge, -1, 1) / 2)  # short of the next edge
        if not np.isfinite(at + loss_at(edge - 1e-9 * (origin - edge))):
            return bool(np.isfinite(hardly))
        return at - near > 0.2 * (near - loss_at(origin)) > 0 and not beyond > at + 1e-9 * abs(at)

    low = next((x for x in _EDGES[::-1] if x < origin and is_edge(x)), None)
    high = next((x for x in _EDGES if x > origin and is_edge(x)), None)
    if low is None and high == 1 and origin > 0:
        low = 0.0  # a probability, though a little less may still give a finite loss
    if low is None:
        return None if high is None else ("log", high, -1.0)
    return ("log", low, 1.0) if high is None else ("logit", low, high - low)


def typical_distance(state: State, column: int) -> float:
    """The mean distance that a sample must move an output to halve its own gradient."""
    state = state.thinned(8 * ROWS)
    grad = state.grad(column)
    first = -np.sign(grad) * 1e-3 * min(float(state.typical.std()) or 1.0, 1.0)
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
    is_flag = (sample.target.ndim > 1) & np.isin(sample.target, (0, 1)).all(0)  # such as an event's
    for y in (sample.target, np.where(is_flag, 1, _SHRUNK) * sample.target):
        try:
            start = loss.initial_outputs(y, sample.weights)
        except ValueError:  # the shrunken target has left the formula's support
            return [True] * len(loss.spec.outputs)
        state = State(
            loss, (None,) * len(start), constant_outputs(start, len(y), None), y, sample.weights
        )
        for column in range(1, len(start)):
            state.table[:, column] = edge_of_plateau(state, column, start[column])
        distances.append([typical_distance(state, column) for column in range(len(start))])
    return [not 1 / 8 < before / after < 8 for before, after in zip(*distances, strict=True)]
