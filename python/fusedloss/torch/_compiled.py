"""The same calls as registered operators, which `torch.compile` keeps in its graph."""

from typing import Any

import torch
from torch import Tensor

from fusedloss.torch._call import Call, aligned, evaluate, evaluate_deferred, is_deferred

_CALL = (
    "str kernel, float[] options, int ignore_index, int? row_axis, bool shares_outputs, "
    "Tensor target, Tensor? sample_weight, Tensor? class_weight, str reduction, "
    "Tensor? normalizer, ScalarType dtype"
)


def _grads_like(
    outputs: list[Tensor], wrt: list[int], wide: bool, device: str = "cpu"
) -> list[Tensor]:
    narrow = (torch.float16, torch.bfloat16) if wide else (torch.float16,)
    wanted = (outputs[p] for p in wrt)
    return [
        torch.empty_like(x, dtype=torch.float32 if x.dtype in narrow else x.dtype, device=device)
        for x in wanted
    ]


def _as_promised(
    grads: list[Any], outputs: list[Tensor], wrt: list[int], wide: bool
) -> list[Tensor]:
    """The gradients with the strides that the compiler was told to expect."""
    pairs = zip((grads[p] for p in wrt), _grads_like(outputs, wrt, wide, "meta"), strict=True)
    return [
        g if g.stride() == like.stride() else torch.empty_like(like, device="cpu").copy_(g)
        for g, like in pairs
    ]


def _value_and_grads(outputs: list[Tensor], wrt: list[int], *fields: Any) -> list[Tensor]:
    call = Call(*fields)
    wrt = [] if is_deferred(call) else wrt
    value, grads = evaluate(call, outputs, wrt)
    return [value.contiguous(), *_as_promised(grads, outputs, wrt, False)]


def _fake_value_and_grads(outputs: list[Tensor], wrt: list[int], *fields: Any) -> list[Tensor]:
    call = Call(*fields)
    shape = list(call.target.shape if call.row_axis is None else outputs[0].shape)
    if call.row_axis is not None:
        del shape[call.row_axis]
    value = outputs[0].new_empty(shape if call.reduction == "none" else (), dtype=call.dtype)
    return [value, *_grads_like(outputs, [] if is_deferred(call) else wrt, False)]


def _deferred_grads(
    upstream: Tensor, outputs: list[Tensor], wrt: list[int], *fields: Any
) -> list[Tensor]:
    return _as_promised(
        evaluate_deferred(Call(*fields), outputs, wrt, upstream), outputs, wrt, True
    )


value_and_grads = torch.library.custom_op(
    "fusedloss::value_and_grads",
    _value_and_grads,
    mutates_args=(),
    schema=f"(Tensor[] outputs, int[] wrt, {_CALL}) -> Tensor[]",
)
deferred_grads = torch.library.custom_op(
    "fusedloss::deferred_grads",
    _deferred_grads,
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor[] outputs, int[] wrt, {_CALL}) -> Tensor[]",
)
value_and_grads.register_fake(_fake_value_and_grads)
deferred_grads.register_fake(
    lambda upstream, outputs, wrt, *fields: _grads_like(outputs, wrt, True)
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    outputs, ctx.wrt, *fields = inputs
    ctx.call, ctx.count = Call(*fields), len(outputs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*(outputs if is_deferred(ctx.call) else output[1:]))


def _backward(ctx: Any, upstreams: list[Tensor]) -> tuple[Any, ...]:
    if is_deferred(ctx.call):
        grads = deferred_grads(upstreams[0], list(ctx.saved_tensors), ctx.wrt, *ctx.call)
    else:
        grads = [grad * aligned(upstreams[0], ctx.call.row_axis) for grad in ctx.saved_tensors]
    found = dict(zip(ctx.wrt, grads, strict=True))
    # torch takes an empty list for a list of tensors, and wants one back in its place.
    nothing: list[Any] = [
        [] if isinstance(field, list) and not field else None for field in ctx.call
    ]
    return [found.get(p) for p in range(ctx.count)], None, *nothing


value_and_grads.register_autograd(_backward, setup_context=_remember)


def apply_compiled(call: Call, outputs: list[Tensor], wrt: list[int]) -> Tensor:
    *fields, normalizer, dtype = call
    if normalizer is not None and not isinstance(normalizer, Tensor):
        normalizer = torch.scalar_tensor(normalizer, dtype=torch.float64)
    value: Tensor = value_and_grads(outputs, wrt, *fields, normalizer, dtype)[0]
    return value
