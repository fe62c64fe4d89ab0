"""What the boosting objective and the estimators share."""

from typing import Any, NamedTuple

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.calls import check_loss, takes_one_array
from fusedloss._core.loss import Loss


def check_fittable(loss: Any) -> None:
    """Fails unless it is a loss whose outputs can be the columns of a table."""
    check_loss(loss)
    if not takes_one_array(loss):
        raise TypeError(
            f"{type(loss).__name__} takes its outputs only as a tuple, so it cannot be fitted here"
        )


def constant_outputs(start: Array, rows: int, offset: Array | None) -> Array:
    """A row of outputs for each sample, with the offset added to the first."""
    outputs = np.empty((rows, len(start)), order="F")
    outputs[:] = start
    if offset is not None:
        outputs[:, 0] += offset
    return outputs


class Units(NamedTuple):
    """The natural sizes of a loss and its outputs, which free a fit from the target's units."""

    curvature: Array  # each output's mean
    dispersion: float  # of the loss: near 1 for a likelihood that fits, twice the variance for MSE

    @classmethod
    def at(cls, loss: Loss, outputs: Array, y: Array, *, weights: Array | None) -> "Units":
        """The units at a row of `outputs` for each sample."""
        grad, hess = loss.grad_and_hess(outputs, y)
        share = np.ones(len(y)) if weights is None else weights
        if not share.all():
            share, grad, hess = share[share > 0], grad[share > 0], hess[share > 0]
        share = share / share.sum()
        curvature = share @ hess
        curvature = np.where(curvature > 0, np.minimum(curvature, 1e300), 1)
        if loss.spec.target.classifies:
            return cls(curvature, 1.0)
        dispersion = float(share @ grad[:, 0] ** 2 / curvature[0])
        return cls(curvature, dispersion if 0 < dispersion < np.inf else 1.0)
