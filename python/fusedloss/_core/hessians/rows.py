"""Each sample's whole Hessian, for a solver."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.hessians import hessian_product
from fusedloss._core.hessians.samples import kernel_along_vector
from fusedloss._core.loss import Loss


def row_hessians(loss: Loss, table: Array, y: Array, weights: Array | None) -> Array:
    """Of a table with a row of outputs a sample: a weighted row for each of 00, 10, 11, 20, ..."""
    rows, count = table.shape
    lower = np.empty((count * (count + 1) // 2, rows))
    for p in range(count):
        out = lower[p * (p + 1) // 2 :][: p + 1]
        unit = (np.arange(count) == p).astype(np.float64)
        if loss.spec.target.kind == "class":
            vector = np.broadcast_to(unit, table.shape)
            product = hessian_product(
                loss, table, y, vector, sample_weight=weights, reduction="sum"
            )
            out[:] = product.T[: p + 1]
            continue
        wrt, results = (
            range(count, count + p + 1),
            (*[None] * count, *out, *[None] * (count - p - 1)),
        )
        kernel_along_vector(loss.spec).value_and_grad(
            (*unit.tolist(), *table.T), y, weights, "sum", None, wrt, results, None, 0
        )
    return lower
