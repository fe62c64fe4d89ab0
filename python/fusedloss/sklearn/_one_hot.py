"""A table's categories as columns of 0 and 1."""

from typing import Any

import numpy as np
from scipy import sparse

from fusedloss._core.arrays import Array
from fusedloss.sklearn._frames import Levels, encoded, value_at

_MOST_DENSE = 4  # times as many columns as the table has


def one_hot(X: Any, levels: Levels, *, drops_first: bool, weights: Array | None) -> Any:
    """Dense or CSR, whichever suits. A level that is not known is 0, unless the first one is."""
    values = encoded(X, levels)
    widths = [1 if known is None else max(len(known) - drops_first, 0) for known in levels]
    firsts = np.cumsum([0, *widths])
    columns, is_stored = np.empty(values.shape, np.int32), np.ones(values.shape, bool)
    for position, known in enumerate(levels):
        if known is None:
            columns[:, position] = firsts[position]
            continue
        codes = values[:, position]
        is_unknown = np.isnan(codes)
        if is_unknown.any():
            rows = np.flatnonzero(is_unknown if weights is None else is_unknown & (weights > 0))
            _check_unknown(X, position, rows, drops_first=drops_first)
        is_stored[:, position] = codes >= drops_first
        columns[:, position] = np.where(is_unknown, 0, codes) + (firsts[position] - drops_first)
        values[:, position] = 1
    starts = np.append(0, np.cumsum(is_stored.sum(1)))
    shape = len(values), firsts[-1]
    matrix = sparse.csr_matrix((values[is_stored], columns[is_stored], starts), shape)
    return matrix.toarray() if firsts[-1] <= _MOST_DENSE * len(levels) else matrix


def _check_unknown(X: Any, position: int, rows: Array, *, drops_first: bool) -> None:
    for name, value in value_at(X, position, rows):
        if value is None:
            raise ValueError(f"the column {name!r} of X has a missing value; give it a level")
        if drops_first:
            raise ValueError(
                f"the column {name!r} of X has the level {value!r}, which fit did not see. With a "
                "positive alpha such a level adds 0"
            )


def one_hot_names(names: Any, levels: Levels, *, drops_first: bool) -> list[str]:
    return [
        str(name) if known is None else f"{name}_{level}"
        for name, known in zip(names, levels, strict=True)
        for level in ([None] if known is None else known[drops_first:])
    ]
