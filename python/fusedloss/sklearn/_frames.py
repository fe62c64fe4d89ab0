"""Reads a DataFrame's category and string columns as the positions of their levels."""

from itertools import repeat
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np

from fusedloss._core.arrays import Array

Levels = list[Array | None]  # for each column, or None where it holds numbers


def as_frame(X: Any) -> Any:
    """X through narwhals if it is a DataFrame of any library, and else None."""
    is_frame = type(X) is not np.ndarray and nw.dependencies.is_into_dataframe(X)
    return nw.from_native(X, eager_only=True) if is_frame else None


def _distinct(column: Any) -> list[Any]:
    return list(column.drop_nulls().unique(maintain_order=True).to_list())


def _levels_in(column: Any) -> Array | None:
    """Those that occur: in their declared order, or else sorted."""
    if column.dtype.is_temporal():
        raise ValueError(f"the column {column.name!r} of X must hold numbers, not {column.dtype}")
    if column.dtype not in (nw.Categorical, nw.Enum, nw.String, nw.Object):
        return None
    levels = _distinct(column)
    if column.dtype == nw.Object and not any(isinstance(level, str) for level in levels):
        return None
    is_pandas = column.implementation.is_pandas_like()
    if column.dtype == nw.Enum or (column.dtype == nw.Categorical and is_pandas):
        native = column.to_native()
        declared = native.cat.categories if is_pandas else column.dtype.categories
        seen = set(levels)
        levels = [level for level in declared if level in seen]
    else:
        levels.sort(key=str)
    return np.fromiter(levels, object, len(levels))


def levels_of(X: Any, rows: Array | None) -> Levels | None:
    """The levels in these rows, or None if X is all numbers."""
    if (frame := as_frame(X)) is None:
        return None
    levels = [_levels_in(x if rows is None else x[rows]) for x in frame.iter_columns()]
    return levels if any(found is not None for found in levels) else None


def ordered_columns(X: Any) -> list[int]:
    """Those that pandas declares to have an order."""
    if not nw.dependencies.is_pandas_dataframe(X):
        return []
    return [position for position, dtype in enumerate(X.dtypes) if getattr(dtype, "ordered", False)]


def _check_kind(items: Any, levels: Array, name: Any) -> None:
    """Numbers can match no string, so they are more likely misread than new."""
    kinds = {isinstance(level, str) for level in levels}
    for item in items:
        is_value = isinstance(item, str | bytes) or _is_number(item)
        if is_value and kinds and isinstance(item, str) not in kinds:
            raise ValueError(
                f"the column {name!r} of X holds {item!r}, but in fit it held values of another "
                f"type, such as {levels[0]!r}"
            )


def _codes(values: Any, levels: Array, name: Any) -> Array:
    """NaN for a value that is missing, or is none of the levels."""
    positions = {level: position for position, level in enumerate(levels)}

    def look_up(items: Any) -> Array:
        codes = np.fromiter(map(positions.get, items, repeat(np.nan)), np.float64, len(items))
        if np.isnan(codes).all():
            _check_kind(items, levels, name)
        return codes

    if isinstance(values, np.ndarray):
        return look_up(values)
    if not values.implementation.is_pandas_like():
        return look_up(values.to_list())
    codes, distinct = values.to_native().factorize()  # with -1 for a missing value
    return np.asarray(np.append(look_up(distinct), np.nan)[codes])


def encoded(X: Any, levels: Levels) -> Array:
    """X as numbers. It has a column for each entry of `levels`."""
    frame = as_frame(X)
    columns = list(np.asarray(X, object).T if frame is None else frame.iter_columns())
    table = np.empty((len(columns[0]), len(columns)), order="F")
    for position, (values, known) in enumerate(zip(columns, levels, strict=True)):
        name = getattr(values, "name", position)
        table[:, position] = (
            _numbers(values, name) if known is None else _codes(values, known, name)
        )
    return table


def value_at(X: Any, position: int, rows: Array) -> list[tuple[Any, Any]]:
    """The column's name beside each distinct value in these rows, with None for a missing one."""
    if (frame := as_frame(X)) is None:
        values = dict.fromkeys(np.asarray(X, object)[rows, position])
        return [(position, x if isinstance(x, str) or _is_number(x) else None) for x in values]
    column = frame[:, position][rows]
    missing = [None] * bool(column.null_count())
    return [(column.name, value) for value in missing + _distinct(column)]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and value == value


def _numbers(values: Any, name: Any) -> Array:
    try:
        if isinstance(values, np.ndarray):
            return values.astype(np.float64)
        if values.dtype.is_temporal():
            raise TypeError(f"its type is {values.dtype}")
        if values.implementation.is_pandas_like():
            return np.asarray(values.to_native().to_numpy(np.float64, na_value=np.nan))
        return np.asarray(values.cast(nw.Float64).to_numpy(), np.float64)
    except (TypeError, ValueError, nw.exceptions.NarwhalsError) as error:
        raise ValueError(f"the column {name!r} of X must hold numbers: {error}") from None
