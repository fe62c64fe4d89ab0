"""Second derivatives from the loss's own Hessian, for a loss that has no twin in torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedloss._core.hessians import has_hessian, hessian_product
from fusedloss.torch import _internals
from fusedloss.torch._call import Call, as_arrays, as_number, evaluate
from fusedloss.torch._tensors import as_numpy, as_plain, as_tensor
from fusedloss.torch._twins import refusal


def has_second_derivative(call: Call) -> bool:
    return call.loss.twin is not None or has_hessian(call.loss.loss)


def through_gradients(
    call: Call, upstream: Tensor | None, vector: Sequence[Tensor | None], needed: list[int]
) -> Sequence[Tensor | None]:
    """What reaches `upstream`, and then each output, when `vector` reaches the outputs' gradients.

    That is the Hessian of sum(upstream * losses), in `upstream` and the outputs, times a vector. It
    is symmetric, so its own derivative in the vector is the same product.
    """
    inputs = [x for x in (upstream, *call.tensors) if x is not None and x.requires_grad]
    guard = _NoThirdDerivative.apply(*inputs)  # type: ignore[no-untyped-call]
    return _Product.apply((call, upstream, needed), guard, None, *vector)  # type: ignore[no-untyped-call, no-any-return]


class _NoThirdDerivative(torch.autograd.Function):
    """Stands between the product and the inputs. Autograd runs it only if it needs to get there."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise refusal("a third derivative")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: Any, guard: Tensor, by_upstream: Tensor | None, *vector: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        call, upstream, needed = job
        _check_readable([x for x in (by_upstream, *vector) if x is not None])
        by_upstream, vector = as_plain(by_upstream), tuple(map(as_plain, vector))
        ctx.set_materialize_grads(False)
        ctx.call, ctx.upstream, ctx.guard = call, upstream, guard
        ctx.given = [member for member, x in enumerate(vector) if x is not None]
        ctx.has_by_upstream = by_upstream is not None

        arrays = loss, outputs, target, sample_weight = as_arrays(call)
        slopes = None if upstream is None else np.zeros(upstream.numel())
        found = hessian_product(
            loss,
            outputs,
            target,
            tuple(map(as_numpy, vector)) if call.is_tuple else as_numpy(vector[0]),
            sample_weight=sample_weight,
            reduction=call.reduction,
            normalizer=as_number(call.normalizer),
            upstream=as_numpy(upstream),
            wrt=needed,
            slopes=slopes,
        )
        products = [*map(as_tensor, found if call.is_tuple else (found,))]
        if by_upstream is not None and needed:
            grads = evaluate(call, arrays, needed, by_upstream)[1]
            for member in needed:
                products[member] += grads[member]
        by_sample = None if slopes is None else torch.from_numpy(slopes).view(upstream.shape)
        return by_sample, *(x if member in needed else None for member, x in enumerate(products))

    @staticmethod
    def backward(ctx: Any, *vector: Tensor | None) -> tuple[Tensor | None, ...]:
        job = ctx.call, ctx.upstream, ctx.given
        by_upstream, *products = _Product.apply(job, ctx.guard, *vector)  # type: ignore[no-untyped-call]
        by_upstream = by_upstream if ctx.has_by_upstream else None
        return None, torch.zeros_like(ctx.guard), by_upstream, *products


def _check_readable(tensors: Sequence[Tensor]) -> None:
    if any(map(_internals.is_batched, tensors)):
        raise refusal("a batched backward pass through a gradient")
    if not _internals.is_plain_eager() or any(map(_internals.dispatches_itself, tensors)):
        raise refusal("a second derivative under a tracer or a dispatch mode")
