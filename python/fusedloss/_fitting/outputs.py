"""What the boosting objective and the estimators share."""

from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.calls import check_loss, takes_one_array


def check_fittable(loss: Any) -> None:
    """Fails unless it is a loss whose outputs can be the columns of a table."""
    check_loss(loss)
    if not takes_one_array(loss):
        raise TypeError(
            f"{type(loss).__name__} takes its outputs only as a tuple, so it cannot be fitted here"
        )
    if loss.spec.target.kind == "logits":
        raise TypeError(
            f"{type(loss).__name__} needs a row of logits for each sample's target, so it cannot "
            "be fitted here; use CrossEntropy"
        )


def constant_outputs(start: Array, rows: int, offset: Array | None) -> Array:
    """A row of outputs for each sample, with the offset added to the first."""
    outputs = np.empty((rows, len(start)), order="F")
    outputs[:] = start
    if offset is not None:
        outputs[:, 0] += offset
    return outputs
