"""Keeps a fit from starting where an output has no gradient to follow."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._fitting.state import State

_STEP = 0.5
_MOST_STEPS = 40
_FAINT = 0.012  # nats gained by a step; Student's t gains as little from about 10 degrees on


CERTAIN = (
    "one value lies within every row's bounds, as when all are censored on one side, so the "
    "outputs run off to infinity and predict nothing"
)


def is_certain(loss: Loss, y: Array) -> bool:
    """Whether one constant can put all the probability within every row's bounds."""
    if loss.spec.target.kind != "interval":
        return False
    lower, upper = y.T
    is_one_sided = upper.min() == np.inf or lower.max() <= loss.spec.target.support.low
    has_spread = len(loss.spec.outputs) > 1
    return bool(is_one_sided or (has_spread and lower.max() < upper.min()))


def edge_of_plateau(state: State, column: int, start: float) -> float:
    """`start`, or if that lies far out on a plateau, a point where the slope can still be felt.

    The best constant may have Student's degrees of freedom at 1e30, because the target looks
    uniform until its location is learned. On a log scale such a plateau shows as gains that shrink
    by a steady factor. They are measured on the way out from 0, since a formula is often all
    rounding error at the far end.
    """
    way = np.sign(start)
    table = state.table.copy("F")

    def loss_at(position: float) -> float:
        table[:, column] = position
        return state._replace(table=table).mean_loss()

    positions = way * _STEP * np.arange(min(int(abs(start) / _STEP), _MOST_STEPS) + 1)
    with np.errstate(all="ignore"):
        gains = -np.diff([loss_at(position) for position in positions])
        shrinks = (0.3 * gains[:-1] < gains[1:]) & (gains[1:] < 0.85 * gains[:-1])
    edges = np.flatnonzero(shrinks & (gains[:-1] < _FAINT))
    return float(positions[edges[0]]) if edges.size else start
