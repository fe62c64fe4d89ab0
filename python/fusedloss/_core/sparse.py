"""SciPy's sparse matrices, as the input of a linear layer."""

import sys
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array, as_array, stand_in


def is_sparse(data: Any) -> bool:
    """It imports nothing: whoever holds such a matrix has imported SciPy."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(data))


def compressed_rows(data: Any) -> tuple[Array, Array, Array, Array] | None:
    """For a kernel: a stand-in, and then CSR's values, columns and rows' starts."""
    if not is_sparse(data):
        return None
    if data.ndim != 2:
        raise ValueError(f"a sparse X must have two axes, but it has shape {data.shape}")
    matrix = data.tocsr()
    if len(matrix.indptr) != matrix.shape[0] + 1:
        raise ValueError("X is a damaged sparse matrix: indptr does not fit its rows")
    values = as_array(matrix.data, "X")
    value_type = np.float32 if values.dtype == np.float32 else np.float64
    index_type = np.int32 if matrix.indices.dtype == matrix.indptr.dtype == np.int32 else np.int64
    return (
        stand_in(matrix.shape, values.dtype),
        np.require(values, value_type, ["C", "A"]),
        np.require(matrix.indices, index_type, ["C", "A"]),
        np.require(matrix.indptr, index_type, ["C", "A"]),
    )
