"""The tangents of gradients, from the loss's own Hessian."""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from fusedloss._core.hessians import has_hessian, hessian_product
from fusedloss.jax.call import Arrays, Call, ResultType
from fusedloss.jax.hooks import Operation, summed_to

ONLY_OUTPUTS = (
    "a fused loss is differentiable in its outputs only; apply jax.lax.stop_gradient to the "
    "target, sample_weight and normalizer"
)
_NO_SECOND = (
    "this loss has no second derivative; if none is needed, apply jax.lax.stop_gradient to the "
    "outputs before the inner derivative"
)
_NO_THIRD = "a fused loss has no third derivative"


def gradient_tangents(call: Call, arrays: Arrays, upstream: Any, tangents: Arrays) -> list[Any]:
    """How each gradient in `call.wrt` moves with the arrays, while `upstream` stands still."""
    types = tuple(map(call.grad_type, call.wrt))
    if call.moves_a_constant(tangents):
        return _Missing(types, ONLY_OUTPUTS)(tangents)
    if not has_hessian(call.loss):
        return _Missing(types, _NO_SECOND)(tangents)
    products = _Product(call)((arrays, upstream, tangents.members))
    # Items that share a layer add up their parts of its gradient.
    return [summed_to(x, like) for x, like in zip(products, types, strict=True)]


@dataclass(frozen=True)
class _Product(Operation):
    """From `Arrays`, an upstream gradient and a vector, to each item's Hessian times its vector."""

    call: Call

    def result_types(self, arguments: Any) -> list[ResultType]:
        call = self.call
        return [
            call.grad_type(member)._replace(shape=(*call.items, *call.placement(member).shape))
            for member in call.wrt
        ]

    def compute(self, arguments: Any) -> list[Any]:
        def callback(context: Any, results: Any, *buffers: Any) -> None:
            _fill(self.call, *jax.tree.map(np.asarray, (results, buffers)))

        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.result_types(arguments)]  # type: ignore[no-untyped-call]
        return list(buffer_callback(callback, types)(*arguments))

    def batched(self, length: int, is_mapped: Any) -> Operation:
        return _Product(self.call.batched(length, apart=True))

    def jvp(self, arguments: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        if jax.tree.leaves(tangents[:2]):
            missing = _Missing(tuple(self.result_types(arguments)), _NO_THIRD)
            return self(arguments), missing(tangents)
        return self(arguments), self((*arguments[:2], tangents[2]))

    def transpose(self, arguments: Any, cotangents: list[Any]) -> Any:
        """A Hessian is symmetric."""
        arrays, upstream, vector = arguments
        back = replace(self.call, wrt=tuple(m for m, x in enumerate(vector) if x is not None))
        products = _Product(back)((arrays, upstream, self.call.by_member(cotangents)))
        return arrays, upstream, back.by_member(products)


def _fill(call: Call, results: list[Any], buffers: Any) -> None:
    count = len(call.items)
    buffers = jax.tree.map(lambda x: np.broadcast_to(x, (*call.items, *x.shape[count:])), buffers)
    for item in np.ndindex(call.items):
        arrays, upstream, vector = jax.tree.map(itemgetter((*item, ...)), buffers)
        products = hessian_product(
            call.loss,
            call.structured(arrays.members),
            arrays.target,
            call.structured(vector),
            sample_weight=arrays.sample_weight,
            reduction=call.reduction,
            normalizer=arrays.normalizer,
            upstream=upstream,
            wrt=call.wrt,
        )
        for member, result in zip(call.wrt, results, strict=True):
            result[item] = products[member] if call.plan.is_tuple else products


@dataclass(frozen=True)
class _Missing(Operation):
    """A tangent that cannot be had. It raises only if needed: a program may stop or drop it."""

    types: tuple[ResultType, ...]
    reason: str

    def result_types(self, arguments: Any) -> list[ResultType]:
        return list(self.types)

    def batched(self, length: int, is_mapped: Any) -> Operation:
        types = tuple(x._replace(shape=(length, *x.shape)) for x in self.types)
        return _Missing(types, self.reason)

    def compute(self, arguments: Any) -> list[Any]:
        raise TypeError(self.reason)

    def jvp(self, arguments: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        raise TypeError(self.reason)

    def transpose(self, arguments: Any, cotangents: list[Any]) -> Any:
        raise TypeError(self.reason)
