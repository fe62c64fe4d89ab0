"""Finds rows of X that lie very far from the others, as those with a fill value do.

Such a row is often predicted with certainty, and then adds nothing to the likelihood. Yet it sets
its column's centre and scale, in which the other rows can no longer be told apart.
"""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._core.sparse import is_sparse
from fusedloss._fitting.constants import is_about_a_spread
from fusedloss._fitting.data import Data, counted, weights_of
from fusedloss._fitting.linear import blocks

_FAR = 1e4  # typical distances from a column's median
_NO_PULL = 1e-12  # of a row's gradient, as a share of an ordinary row's


def _typical(data: Data) -> tuple[Array, Array]:
    """Each column's median, or 0 if sparse, and the geometric mean of the distances from that."""
    X = blocks.sample(data, 256).X
    if is_sparse(X):
        centre, columns, distances = np.zeros(X.shape[1]), X.indices, np.abs(X.data)
    else:
        centre = np.median(X.astype(np.float64), 0)
        columns, distances = np.indices(X.shape)[1], np.abs(X - centre)
    columns, logs = columns[distances > 0], np.log(distances[distances > 0])
    sums, counts = (np.bincount(columns, each, X.shape[1]) for each in (logs, None))
    return centre, np.where(counts, np.exp(sums / counts.clip(1)), np.inf)


def far_distances(data: Data, variances: Array | None = None) -> Array:
    """For each row, how many typical distances away it is, or 0 if that is not far.

    The columns' `variances` spare it a pass over X where no row is far enough to matter.
    """
    centre, typical = _typical(data)
    if variances is not None and (np.sqrt(variances) < 0.1 * _FAR * typical).all():
        return np.zeros(len(data.y))

    def of_piece(piece: Data) -> Array:
        if is_sparse(piece.X):
            return np.ravel(abs(piece.X).multiply(1 / typical).max(1).toarray())
        return np.asarray((np.abs(piece.X - centre) / typical).max(1, initial=0))

    parts = blocks.each_block(data, lambda block: np.hstack([*map(of_piece, blocks.pieces(block))]))
    distances = np.hstack(parts)
    return np.where((distances > _FAR) & (weights_of(data) > 0), distances, 0)


def without(data: Data, is_left_out: Array) -> Data:
    return data._replace(weights=np.where(is_left_out, 0, weights_of(data)))


def idle_rows(loss: Loss, data: Data, distances: Array, *, coef: Array, intercept: Array) -> Array:
    """Which of the far rows do not pull on these coefficients, even with their long lever."""
    is_far, is_idle = distances > 0, np.zeros(len(distances), bool)

    def pulls(rows: Data) -> Array:
        X = rows.X.compute() if blocks.is_lazy(rows.X) else rows.X
        table = X @ coef.T + intercept
        table[:, 0] += 0 if rows.offset is None else rows.offset
        return np.asarray(np.abs(loss.value_and_grad(table, rows.y, reduction="sum")[1]))

    if not is_far.any():
        return is_idle
    try:
        far = pulls(counted(without(data, ~is_far))) * distances[is_far, None]
    except ValueError as error:
        if not is_about_a_spread(error):
            raise
        return is_idle
    ordinary = pulls(blocks.sample(without(data, is_far), 256)).mean(0)
    is_idle[is_far] = (far <= _NO_PULL * ordinary).all(1)
    return is_idle
