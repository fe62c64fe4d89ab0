"""Goes through X a block of rows at a time, whether it is in memory, mapped or a Dask array."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.sparse import is_sparse
from fusedloss._fitting.data import Data

_PIECE = 1 << 17  # elements of X, which then stay in cache with NumPy's copies of them


def is_lazy(X: Any) -> bool:
    return hasattr(X, "to_delayed")


def each_block(data: Data, function: Callable[[Data], Any]) -> list[Any]:
    """The function's results for a Dask array's chunks, or else for all of X at once."""
    if not is_lazy(data.X):
        return [function(data)]
    import dask

    def on_chunk(X: Any, *others: Any) -> Any:
        return function(Data(X, *others))

    ends, rest = np.cumsum(data.X.chunks[0]).tolist(), data._replace(X=None)
    tasks = [
        dask.delayed(on_chunk)(X, *rest.rows(slice(first, end))[1:])  # type: ignore[attr-defined]
        for X, first, end in zip(data.X.to_delayed().ravel(), [0, *ends], ends, strict=False)
        if end > first
    ]
    return list(dask.compute(*tasks))  # type: ignore[attr-defined, no-untyped-call]


def pieces(block: Data) -> Iterator[Data]:
    rows, width = block.X.shape
    cells = block.X.nnz / 32 if is_sparse(block.X) else rows * width
    size = max(int(rows * _PIECE / (cells + 1)), 256)
    if size >= rows:
        yield block
        return
    for first in range(0, rows, size):
        yield block.rows(slice(first, first + size))


def total(data: Data, function: Callable[[Data], Array]) -> Array:
    """The sum of a function over small pieces of the rows."""
    return np.asarray(sum(each_block(data, lambda block: sum(map(function, pieces(block))))))


def sample(data: Data, size: int) -> Data:
    """In memory, about this many rows that count. One comes from each of as many equal runs."""
    counted = None if data.weights is None or data.weights.all() else np.flatnonzero(data.weights)
    count = len(data.y) if counted is None else len(counted)
    size = min(size, count)
    places = (np.arange(size) + np.random.default_rng(0).random(size)) * (count / size)
    index = np.minimum(places.astype(np.intp), count - 1)
    few = data.rows(index if counted is None else counted[index])
    return few._replace(X=few.X.compute()) if is_lazy(few.X) else few
