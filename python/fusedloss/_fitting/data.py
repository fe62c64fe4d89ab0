"""The rows that a model is fitted to."""

from typing import Any, NamedTuple

import numpy as np

from fusedloss._core.arrays import Array


def in_working_range(weights: Array) -> Array:
    """The same weights, or in the same proportions if a sum or a float32 could not hold them."""
    largest = weights.max(initial=0)
    return weights if largest == 0 or 1e-15 < largest < 1e15 else np.asarray(weights / largest)


class Data(NamedTuple):
    """Checked rows."""

    X: Any  # dense, CSR or a Dask array
    y: Array
    weights: Array | None
    offset: Array | None  # added to the first output

    def rows(self, index: Array | slice) -> "Data":
        """The rows at these positions."""
        return Data(*(None if part is None else part[index] for part in self))  # type: ignore[arg-type]


def weights_of(data: Data) -> Array:
    return np.ones(len(data.y)) if data.weights is None else data.weights


def counted(piece: Data) -> Data:
    """Without the masked rows, which may hold anything."""
    is_whole = piece.weights is None or piece.weights.all()
    return piece if is_whole else piece.rows(np.flatnonzero(weights_of(piece)))
