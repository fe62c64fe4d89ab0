"""A linear layer's arrays in NumPy, for the methods that are not one pass of a kernel."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fusedloss._core.arrays import Array, as_array
from fusedloss._core.sparse import is_sparse
from fusedloss._core.spec import Spec


class Layer(NamedTuple):
    """A member that is None is zeros. The arrays keep their dtypes until they are multiplied."""

    X: Any  # (rows, D), dense or CSR
    weight: Any  # (R, D)
    bias: Array | None  # (width,)
    offset: Array | None  # (rows,)
    width: int  # of a row of outputs; the weight feeds the first R
    dtype: str  # to compute in

    @classmethod
    def of(cls, spec: Spec, members: Any, dtype: str) -> Layer:
        """From members whose shapes have been checked."""
        X, weight, bias, offset = (
            None if x is None else x.tocsr() if is_sparse(x) else as_array(x, "outputs")
            for x in (*members, None, None)[:4]
        )
        if isinstance(X, np.ndarray):
            X = X.reshape(math.prod(X.shape[:-1]), X.shape[-1])
        has_classes = spec.target.has_classes and weight is not None
        return cls(
            X=X,
            weight=None if weight is None else weight.reshape(weight.shape[:2]),
            bias=None if bias is None else bias.reshape(-1),
            offset=None if offset is None else offset.reshape(-1),
            width=len(weight) if has_classes else spec.layer_outputs,  # type: ignore[arg-type]
            dtype=dtype,
        )

    def rows(self, index: slice | Array) -> Layer:
        X, offset = (None if x is None else x[index] for x in (self.X, self.offset))
        return self._replace(
            X=None if X is None else X.astype(self.dtype, copy=False), offset=offset
        )

    def outputs(self) -> Array:
        """A row for each sample."""
        table = np.zeros((self.X.shape[0], self.width), self.dtype)
        if self.weight is not None:
            weight = self.weight.astype(self.dtype, copy=False)
            table[:, : len(weight)] = self.X.astype(self.dtype, copy=False) @ weight.T
        if self.bias is not None:
            table += self.bias.astype(self.dtype, copy=False)
        if self.offset is not None:
            table[:, 0] += self.offset.astype(self.dtype, copy=False)
        return table
