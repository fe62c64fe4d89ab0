"""Data that must not be read yet: stores, Dask frames and Dask arrays."""

from __future__ import annotations

import functools
import math
import mmap
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import dask.array
import numpy as np
from dask.base import is_dask_collection, tokenize
from dask.delayed import delayed
from dask.layers import ArraySliceDep

from fusedloss._core.arrays import Array, as_array, stand_in
from fusedloss._core.sparse import is_sparse

da: Any = dask.array


def blockwise(
    function: Callable[..., Any],
    indices: Sequence[str | int],
    pairs: Sequence[Any],
    *,
    dtype: Any,
    **options: Any,
) -> Any:
    """`da.blockwise` on arrays whose chunks agree. `pairs` alternates arrays and their indices."""
    meta = np.empty((0,) * len(indices), dtype)
    return da.blockwise(function, tuple(indices), *pairs, align_arrays=False, meta=meta, **options)


class Store:
    """Anything with `shape`, `dtype` and `__getitem__`, which tasks read a block at a time."""

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.name = source, name
        self.shape, self.dtype = tuple(map(int, source.shape)), np.dtype(source.dtype)
        self.ndim = len(self.shape)
        self.chunks = getattr(source, "chunks", None)
        self._token = uuid.uuid4().hex

    def __getitem__(self, index: Any) -> Array:
        block = self.source[index]
        # netCDF gives masked arrays even where nothing is missing.
        return as_array(block if np.ma.is_masked(block) else np.asarray(block), self.name)

    def __dask_tokenize__(self) -> str:
        """Without this, Dask would name the array by hashing its contents."""
        return self._token

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "source": self._opener()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, source=state["source"]())

    def _opener(self) -> Callable[[], Any]:
        """A function that pickles, and gives another process the same data."""
        source, h5py = self.source, sys.modules.get("h5py")
        if h5py and isinstance(source, h5py.Dataset):
            file = source.file
            if file.mode == "r" and os.path.isfile(file.filename):
                return functools.partial(_open_hdf5, os.path.abspath(file.filename), source.name)
        if _maps_a_file(source):
            return functools.partial(
                np.memmap,
                source.filename,
                dtype=source.dtype,
                mode="r",
                offset=source.offset,
                shape=source.shape,
                order="F" if np.isfortran(source) else "C",
            )
        try:
            return functools.partial(pickle.loads, cloudpickle.dumps(source))
        except Exception:  # each library refuses in its own way; only this process can reach it
            return functools.partial(np.asarray, self[(slice(None),) * self.ndim])


def _open_hdf5(path: str, dataset: str) -> Any:
    import h5py  # type: ignore[import-untyped]

    return h5py.File(path, "r")[dataset]


def _maps_a_file(data: Any) -> bool:
    """Whether it is a whole memory map, and no view or private copy of one."""
    if not isinstance(data, np.memmap) or not isinstance(data.base, mmap.mmap):
        return False
    return data.mode != "c" and os.path.isfile(data.filename or "")


def _is_store(data: Any) -> bool:
    if isinstance(data, np.ndarray | np.generic):
        return isinstance(data, np.memmap)
    return (
        hasattr(data, "shape")
        and hasattr(data, "__getitem__")
        and isinstance(getattr(data, "dtype", None), np.dtype | type | str)  # not torch's
        and not hasattr(data, "iloc")  # a pandas Series is indexed by label
    )


def _from_frame(frame: Any, name: str) -> Any:
    """A Dask DataFrame or Series as an array.

    Its partitions are computed once here, for their lengths and for the dtype that holds them all:
    a column of nullable integers is floating-point only where a value is missing.
    """
    frame = frame.optimize()
    described = (delayed(_length_and_dtype)(part, name) for part in frame.to_delayed())
    lengths, dtypes = zip(*da.compute(*described), strict=True)
    dtype = np.result_type(*set(dtypes))
    chunks = (lengths,) if frame.ndim == 1 else (lengths, (len(frame.columns),))
    # `to_dask_array` fails in array-expression mode. Dask's collection protocol works in both
    # modes: it rebuilds an array around another graph. The template's own tasks never run.
    axes = tuple(range(frame.ndim))
    token = f"partitions-{tokenize(frame, name)}"
    template = blockwise(np.empty, axes, [ArraySliceDep(chunks), axes], dtype=dtype, name=token)
    graph = dict(frame.__dask_graph__())
    convert = functools.partial(_partition_as_array, name=name, dtype=dtype)
    for i, partition in enumerate(frame.__dask_keys__()):
        graph[(token, i, 0)[: 1 + frame.ndim]] = (convert, partition)
    rebuild, arguments = template.__dask_postpersist__()
    return rebuild(graph, *arguments)


def _length_and_dtype(partition: Any, name: str) -> tuple[int, Any]:
    return len(partition), as_array(partition, name).dtype


def _partition_as_array(partition: Any, name: str, dtype: Any) -> Array:
    return as_array(partition, name).astype(dtype, copy=False)


def unread(data: Any, name: str) -> Any:
    """A Dask array or a `Store` for data that is not in memory. Other data is left as it is."""
    if is_sparse(data):
        raise TypeError(f"{name} is a sparse matrix, which Dask cannot split; call the loss itself")
    if hasattr(data, "to_dask_array"):
        return _from_frame(data, name)
    if is_dask_collection(data) and isinstance(getattr(data, "data", None), da.Array):
        data = data.data  # from xarray
    if not isinstance(data, da.Array):
        return Store(data, name) if _is_store(data) else data
    if any(math.isnan(n) for n in data.shape):
        raise ValueError(f"{name} has chunks of unknown size; call .compute_chunk_sizes() first")
    return data


def for_plan(data: Any) -> Any:
    return stand_in(data.shape, data.dtype) if isinstance(data, da.Array | Store) else data
