"""Turns what users pass into NumPy arrays. The bindings do so for all but plain arrays."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# How torch's bfloat16, which NumPy has no type for, reaches the core.
RAW_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

# A dtype's kind and letter do not identify it: those of ml_dtypes reuse NumPy's.
_REAL_TYPES = frozenset(np.dtype(letter).type for letter in "?bBhHiIlLqQefd")

_ADVICE = {
    "c": "pass its real part or its magnitude",
    "m": 'divide it by a unit, such as np.timedelta64(1, "s")',
    "M": 'subtract an origin, and divide by a unit such as np.timedelta64(1, "s")',
    "U": "encode labels as integers, for example with np.unique(..., return_inverse=True)",
    "O": "pass a dense array of numbers, for example with .astype(float) or .toarray()",
}
_ADVICE["S"] = _ADVICE["T"] = _ADVICE["U"]


def as_array(data: Any, name: str) -> Array:
    """`data` as an array of real numbers, without a copy where it already is one.

    A value that is missing from a column of pandas, polars or pyarrow becomes NaN. A tensor's
    bfloat16 becomes float32.
    """
    array = as_operand(data, name)
    if array.dtype is not RAW_BFLOAT16:
        return array
    # It is the upper half of a float32.
    return np.asarray(array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def as_operand(data: Any, name: str) -> Array:
    """The same for a kernel, which reads `RAW_BFLOAT16` as it is."""
    if type(data) is np.ndarray:
        return _real(data, name)
    data_type: type = type(data)
    return _real(_reader_for(data_type)(data, name), name)


def refuse_autograd(data: Any, name: str) -> None:
    """For a call whose result autograd cannot follow, though its caller may expect it to."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(data, torch.Tensor):
        return
    has_tangent = torch.autograd.forward_ad.unpack_dual(data).tangent is not None
    if has_tangent or (data.requires_grad and torch.is_grad_enabled()):
        raise TypeError(
            f"{name} requires a gradient, which this NumPy result would drop. To train, use "
            f"fusedloss.torch.Loss; for the value alone, pass {name}.detach()"
        )


def _real(array: Array, name: str) -> Array:
    dtype = array.dtype
    if dtype.type in _REAL_TYPES or dtype is RAW_BFLOAT16 or dtype.type.__name__ == "bfloat16":
        return array
    if dtype.type is np.longdouble:
        return array.astype(np.float64)
    advice = _ADVICE.get(dtype.kind, "convert it with .astype(float)")
    raise TypeError(f"{name} must hold real numbers, but its dtype is {dtype}; {advice}")


def _read_array_like(data: Any, name: str) -> Array:
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from error


def _read_tensor(tensor: Any, name: str) -> Array:
    from fusedloss._core.tensors import read_tensor  # it needs the bindings, which need this file

    return read_tensor(tensor, name)


def _refuse_masked(data: Any, name: str) -> Array:
    raise TypeError(
        f"{name} is a masked array; pass its .filled(0), with a sample_weight of 0 "
        "for the masked samples"
    )


def _type_with_nan(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else np.dtype(np.float64)


def _read_arrow_column(column: Any, name: str) -> Array:
    import pyarrow as pa  # type: ignore[import-untyped]

    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    has_gaps = (pa.types.is_boolean(kind) or pa.types.is_null(kind)) and column.null_count
    if has_gaps or pa.types.is_decimal(kind):
        column = column.cast(pa.float64())
    return np.asarray(column)


def _read_polars_column(column: Any, name: str) -> Array:
    kind = column.dtype
    too_wide = kind.is_decimal() or str(kind) in ("Int128", "UInt128")
    has_gaps = (kind.is_integer() or str(kind) == "Boolean") and column.null_count()
    if too_wide or has_gaps:
        column = column.cast(float)
    return np.asarray(column)


def _read_pandas_column(column: Any, name: str) -> Array:
    import pandas as pd

    kind = column.dtype
    if isinstance(kind, np.dtype):
        return np.asarray(column)
    if isinstance(kind, pd.ArrowDtype):
        import pyarrow as pa

        return _read_arrow_column(pa.array(column), name)
    if isinstance(kind, pd.CategoricalDtype):
        values, codes = as_array(kind.categories, name), pd.Categorical(column).codes
        if (codes < 0).any():  # -1 is the code of a missing value, so NaN goes last
            values = np.append(values, np.array(np.nan, _type_with_nan(values.dtype)))
        return np.asarray(values[codes])
    if kind.kind not in "biuf":
        return np.asarray(column)
    dtype = np.dtype(kind.type)  # it is nullable or sparse
    if column.isna().any():
        return np.asarray(column.to_numpy(_type_with_nan(dtype), na_value=np.nan))
    return np.asarray(column.to_numpy(dtype))


def _side_by_side(columns: Any, name: str, *, rows: int) -> Array:
    """A table from pairs of a label and a column, in the dtype to which the columns promote."""
    arrays = [as_array(column, f"column {label!r} of {name}") for label, column in columns]
    return np.swapaxes(np.stack(arrays), 0, 1) if arrays else np.empty((rows, 0))


def _read_pandas_table(table: Any, name: str) -> Array:
    if all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in set(table.dtypes)):
        return np.asarray(table)  # often a view
    return _side_by_side(table.items(), name, rows=len(table))


def _read_polars_table(table: Any, name: str) -> Array:
    if all(kind.is_float() for kind in set(table.dtypes)):
        return np.asarray(table)  # often a view
    return _side_by_side(table.to_dict().items(), name, rows=len(table))


def _read_arrow_table(table: Any, name: str) -> Array:
    columns = zip(table.schema.names, table.columns, strict=True)
    return _side_by_side(columns, name, rows=len(table))


# What `np.asarray` alone would turn into objects, or misread. Classes go by their package and
# name, so that no package is imported for the sake of asking.
_READERS = {
    ("numpy", "MaskedArray"): _refuse_masked,
    ("torch", "Tensor"): _read_tensor,
    ("pandas", "DataFrame"): _read_pandas_table,
    ("pandas", "Series"): _read_pandas_column,
    ("pandas", "Index"): _read_pandas_column,
    ("pandas", "ExtensionArray"): _read_pandas_column,
    ("polars", "DataFrame"): _read_polars_table,
    ("polars", "Series"): _read_polars_column,
    ("pyarrow", "Table"): _read_arrow_table,
    ("pyarrow", "RecordBatch"): _read_arrow_table,
    ("pyarrow", "Array"): _read_arrow_column,
    ("pyarrow", "ChunkedArray"): _read_arrow_column,
}


@lru_cache(maxsize=256)
def _reader_for(data_type: type) -> Callable[[Any, str], Array]:
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in data_type.__mro__)
    return next((_READERS[key] for key in keys if key in _READERS), _read_array_like)


def refuse_list(outputs: Any, count: int, kind: str = "array", name: str = "outputs") -> None:
    """For a loss with `count` outputs, before a front end converts them."""
    if isinstance(outputs, list) and count > 1:
        raise TypeError(f"{name} must be a tuple of {kind}s or one {kind}; a list could be either")


def lined_up(array: Array, ndim: int) -> Array:
    """The array with `ndim` axes, by adding or dropping trailing ones of length 1."""
    return array.reshape((array.shape + (1,) * ndim)[:ndim])


def stand_in(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """An array of ones that takes no memory."""
    return np.broadcast_to(np.ones((), dtype), shape)
