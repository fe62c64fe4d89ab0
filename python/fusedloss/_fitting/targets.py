"""One number for each sample, where its target has several."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.spec import Target


def typical_values(kind: Target, target: Array) -> Array:
    """The first column of data, or an interval's middle or closed end. It gives a fit its units."""
    if kind.columns == 1:
        return target
    values = target[:, 0]
    if kind.kind == "interval":
        lower, upper = target.T
        with np.errstate(invalid="ignore"):
            closed = np.where(upper == np.inf, lower, lower / 2 + upper / 2)
        values = np.where(lower <= kind.support.low, upper, closed)
    if (is_open := np.isinf(values)).any():  # such a sample says nothing of the size
        known = values[np.isfinite(values)]
        values = np.where(is_open, np.median(known) if known.size else 1, values)
    return values
