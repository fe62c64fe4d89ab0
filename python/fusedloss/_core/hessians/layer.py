"""For a loss after a linear layer.

The outputs z = X W' + b + o move by dz = dX W' + X dW' + db + do. With g the loss's gradient in z
and u its Hessian times dz, the product is u W + g dW for X, u'X + g'dX for W, and u for b and o.

While X and o stay, dz and z are the outputs of one layer that is twice as wide, and a kernel takes
it all in one pass. Otherwise, and for classes, the products are NumPy's.
"""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fusedloss._core import calls
from fusedloss._core.arrays import Array
from fusedloss._core.hessians.request import Request
from fusedloss._core.hessians.samples import kernel_along_vector, of_samples
from fusedloss._core.layer import Layer
from fusedloss._core.loss import Declared, Loss
from fusedloss._core.sparse import is_sparse
from fusedloss._core.spec import Output, Spec

_X, _WEIGHT, _BIAS, _OFFSET = range(4)
_BLOCK = 1 << 18  # elements of X or of the outputs, which then stay in cache
_LEAST_ROWS = 64  # for a product with a large weight to be efficient

_inner_losses: WeakKeyDictionary[Spec, Loss] = WeakKeyDictionary()


def _inner(spec: Spec) -> Loss:
    if spec not in _inner_losses:
        outputs = (Output("output"),) * spec.layer_outputs
        _inner_losses[spec] = Declared(declaration=replace(spec, outputs=outputs, layer_outputs=0))
    return _inner_losses[spec]


def of_layer(request: Request, slopes: Array | None) -> list[Any]:
    """A product, or None, for each member."""
    spec, dtype = request.loss.spec, request.plan.value_dtype
    layer = Layer.of(spec, request.members, dtype)
    move = Layer.of(spec, request.vector, dtype)._replace(width=layer.width)
    if is_sparse(layer.X) and move.X is not None:
        raise ValueError("vector[0] must be None, since a sparse X has no gradient")
    data_stay = move.X is None and move.offset is None
    has_slopes = slopes is None or request.reduction == "none"  # as the kernel's values
    if data_stay and has_slopes and not spec.target.has_classes:
        return _in_one_pass(request, layer, move, slopes)
    return _by_blocks(request, layer, move, slopes)


def _in_one_pass(request: Request, layer: Layer, move: Layer, slopes: Array | None) -> list[Any]:
    width, fed = layer.width, len(layer.weight)
    weight = np.zeros((width + fed, layer.X.shape[1]), layer.dtype)
    bias = np.zeros(2 * width, layer.dtype)
    for first, half in ((0, move), (width, layer)):
        if half.weight is not None:
            weight[first : first + fed] = half.weight
        if half.bias is not None:
            bias[first : first + width] = half.bias
    wanted = [m for m in request.wrt if request.plan.outputs[m]]
    values, grads = kernel_along_vector(request.loss.spec).value_and_grad(
        (request.members[_X], weight, bias, *request.members[_OFFSET:]),
        request.target,
        request.sample_weight,
        request.reduction,
        request.normalizer,
        wanted,
        None,
        request.upstream,
        0,
    )
    if slopes is not None:
        slopes[:] = np.ravel(values)
    products = list(grads[: len(request.members)])
    for member in {_WEIGHT, _BIAS}.intersection(wanted):
        products[member] = request.as_gradient(products[member][width:], member)
    return products


def _by_blocks(request: Request, layer: Layer, move: Layer, slopes: Array | None) -> list[Any]:
    spec, dtype = request.loss.spec, layer.dtype
    layer, move = (
        x if x.weight is None else x._replace(weight=x.weight.astype(dtype, copy=False))
        for x in (layer, move)
    )
    count, depth = layer.X.shape
    shapes = [layer.X.shape, layer.weight.shape, layer.width, count]
    wanted = [m for m in request.wrt if request.plan.outputs[m] and (m or not is_sparse(layer.X))]
    sums = {m: np.zeros(shapes[m], np.float64 if m in (_WEIGHT, _BIAS) else dtype) for m in wanted}

    denominator, inner = request.denominator(), _inner(spec)
    arguments = request.loss, request.outputs, request.target
    live = calls.live_samples(*arguments, sample_weight=request.sample_weight).ravel()
    target = request.flat_target()
    weights, upstream = (
        request.flat(getattr(request, x), x) for x in ("sample_weight", "upstream")
    )
    size = max(_BLOCK // max(layer.width, 1 if is_sparse(layer.X) else depth), _LEAST_ROWS)
    for first in range(0, count if denominator else 0, size):
        rows: Any = slice(first, first + size)
        if not live[rows].all():  # 0 times a masked row's NaN would poison the sums
            rows = first + np.flatnonzero(live[rows])
        block, moved = layer.rows(rows), move.rows(rows)
        z, dz = _outputs_and_moves(block, moved)
        if z.dtype == np.float32 and not (np.isfinite(z).all() and np.isfinite(dz).all()):
            block, moved = (x._replace(dtype="float64").rows(slice(None)) for x in (block, moved))
            z, dz = _outputs_and_moves(block, moved)
        y, weight, factor = (None if x is None else x[rows] for x in (target, weights, upstream))
        options = {"sample_weight": weight, "reduction": "mean", "normalizer": denominator}
        plan = calls.plan(inner, z, y, weight)
        (u,) = of_samples(
            Request(inner, plan, (z,), (dz,), y, upstream=factor, wrt=[0], **options)  # type: ignore[arg-type]
        )
        g = None
        if moved.X is not None or _X in sums:
            g = calls.evaluate(inner, z, y, upstream=factor, **options)[1]  # type: ignore[arg-type]
        if slopes is not None:
            slopes[rows] = np.einsum("ij,ij->i", calls.evaluate(inner, z, y, **options)[1], dz)  # type: ignore[arg-type]
        _add_block(sums, rows, block=block, moved=moved, u=u, g=g)
    members = range(len(request.members))
    return [request.as_gradient(sums[m], m) if m in sums else None for m in members]


@np.errstate(over="ignore", invalid="ignore")
def _outputs_and_moves(block: Layer, moved: Layer) -> tuple[Array, Array]:
    z, dz = block.outputs(), moved._replace(X=block.X).outputs()
    if moved.X is not None:
        dz[:, : len(block.weight)] += np.dot(moved.X, block.weight.T)
    return z, dz


def _add_block(
    sums: dict[int, Array], rows: Any, *, block: Layer, moved: Layer, u: Array, g: Any
) -> None:
    fed = np.s_[:, : len(block.weight)]
    if _X in sums:
        if moved.weight is None:
            sums[_X][rows] = np.dot(u[fed], block.weight)  # matmul is slow for one output
        else:
            sums[_X][rows] = np.hstack([u[fed], g[fed]]) @ np.vstack([block.weight, moved.weight])
    if _WEIGHT in sums:
        sums[_WEIGHT] += u[fed].T @ block.X
        if moved.X is not None:
            sums[_WEIGHT] += g[fed].T @ moved.X
    if _BIAS in sums:
        sums[_BIAS] += u.sum(0, np.float64)
    if _OFFSET in sums:
        sums[_OFFSET][rows] = u[:, 0]
