"""A loss and its derivatives, as operations that JAX can transform in any order.

Usually one kernel call gives the value and the gradient, and the tangent is their inner product in
plain JAX, which JAX transposes for reverse mode. That fails where several values share a layer,
since the kernel adds up their gradients. There `Pushforward` stands for the tangent, and its
transpose `Pullback` hands the upstream gradient to the kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from fusedloss.jax.call import Arrays, Call, ResultType
from fusedloss.jax.callback import run_kernel
from fusedloss.jax.hessians import ONLY_OUTPUTS, gradient_tangents
from fusedloss.jax.hooks import Operation
from fusedloss.jax.masks import live_samples
from fusedloss.jax.tangents import inner_product, into_hidden, jvp_where_given, with_own_gradients


@dataclass(frozen=True)
class Evaluate(Operation):
    """From `Arrays` to the value, and then a gradient for each of `call.wrt`."""

    call: Call

    def result_types(self, arguments: Any) -> list[ResultType]:
        return [self.call.value_type, *map(self.call.grad_type, self.call.wrt)]

    def compute(self, arguments: Arrays) -> list[Any]:
        return run_kernel(self.call, arguments)

    def batched(self, length: int, is_mapped: Arrays) -> Operation:
        return Evaluate(_batched_with_gradients(self.call, length, is_mapped))

    def jvp(self, arguments: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
        if self.call.moves_a_constant(tangents):
            raise TypeError(ONLY_OUTPUTS)
        if self.call.wrt:
            _, along = Evaluate(replace(self.call, wrt=())).jvp(arguments, tangents)
            return self(arguments), along + gradient_tangents(self.call, arguments, None, tangents)
        call = along_members(self.call, tangents.members)
        if call.differentiates_layer and (call.reduction == "none" or not all(call.apart)):
            return self(arguments), Pushforward(call)((arguments, tangents.members))
        value, tangent = _value_and_tangent(call, arguments, tangents.members)
        return [value], [tangent]

    def pruned(self, is_used: list[bool]) -> tuple[Operation, list[bool]]:
        return Evaluate(_only(self.call, is_used[1:])), [True, *is_used[1:]]


@dataclass(frozen=True)
class Pushforward(Operation):
    """From `Arrays` and a tangent or None for each member, to the value's tangent."""

    call: Call

    def result_types(self, arguments: Any) -> list[ResultType]:
        return [self.call.value_type]

    def compute(self, arguments: Any) -> list[Any]:
        arrays, tangents = into_hidden(self.call, *arguments)
        call = along_members(self.call.replanned(arrays), tangents)
        return [_value_and_tangent(call, arrays, tangents)[1]]

    def batched(self, length: int, is_mapped: Any) -> Operation:
        arrays, tangents = is_mapped
        apart = maps_layer(self.call, arrays.members) or maps_layer(self.call, tangents)
        return replace(self, call=self.call.batched(length, apart=apart))

    def jvp(self, arguments: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        if jax.tree.leaves(tangents[0]):
            return jvp_where_given(self.compute, arguments, tangents)
        along = replace(self, call=along_members(self.call, tangents[1]))
        return self(arguments), along((arguments[0], tangents[1]))

    def transpose(self, arguments: Any, cotangents: list[Any]) -> Any:
        arrays, _ = arguments
        return arrays, self.call.by_member(Pullback(self.call)((arrays, cotangents[0])))


@dataclass(frozen=True)
class Pullback(Operation):
    """From `Arrays` and the value's upstream gradient, to a gradient for each of `call.wrt`."""

    call: Call

    def result_types(self, arguments: Any) -> list[ResultType]:
        return [self.call.grad_type(member) for member in self.call.wrt]

    def compute(self, arguments: Any) -> list[Any]:
        return run_kernel(self.call, *arguments)

    def batched(self, length: int, is_mapped: Any) -> Operation:
        return replace(self, call=_batched_with_gradients(self.call, length, is_mapped[0]))

    def jvp(self, arguments: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        (arrays, upstream), parts = arguments, []
        if jax.tree.leaves(tangents[0]):
            parts.append(gradient_tangents(self.call, arrays, upstream, tangents[0]))
        if jax.tree.leaves(tangents[1]):
            parts.append(self((arrays, tangents[1])))
        return self(arguments), [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]

    def transpose(self, arguments: Any, cotangents: list[Any]) -> Any:
        arrays, tangents = arguments[0], self.call.by_member(cotangents)
        return arrays, Pushforward(along_members(self.call, tangents))((arrays, tangents))[0]

    def pruned(self, is_used: list[bool]) -> tuple[Operation, list[bool]]:
        return replace(self, call=_only(self.call, is_used)), is_used


def _value_and_tangent(call: Call, arrays: Arrays, tangents: Sequence[Any]) -> tuple[Any, Any]:
    """From one kernel call."""
    if call.reduction == "none":
        arrays, tangents = with_own_gradients(call, arrays, tangents)
        call = call.replanned(arrays)
    value, *grads = Evaluate(call)(arrays)
    live = live_samples(call, arrays, value)
    return value, inner_product(call, live, grads=call.by_member(grads), tangents=tangents)


def along_members(call: Call, tangents: Sequence[Any]) -> Call:
    return replace(call, wrt=tuple(member for member, x in enumerate(tangents) if x is not None))


def _only(call: Call, is_used: Sequence[bool]) -> Call:
    kept = (member for member, used in zip(call.wrt, is_used, strict=True) if used)
    return replace(call, wrt=tuple(kept))


def _batched_with_gradients(call: Call, length: int, is_mapped: Arrays) -> Call:
    """The items are apart if each has a layer, or needs a layer's gradient, of its own."""
    apart = call.differentiates_layer or maps_layer(call, is_mapped.members)
    return call.batched(length, apart=apart)


def maps_layer(call: Call, is_mapped: Sequence[bool | None]) -> bool:
    return any(is_mapped[member] for member in call.layer)
