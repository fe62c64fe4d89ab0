"""One autograd function for every loss. The gradient is made in the forward pass."""

from typing import Any

import torch
from torch import Tensor

from fusedloss.torch._call import Call, aligned, evaluate, evaluate_deferred, is_deferred
from fusedloss.torch._compiled import apply_compiled

_graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, wrt: list[int], *outputs: Tensor) -> Tensor:
        if is_deferred(call):  # the inputs are read again, so autograd must guard them
            ctx.plan = call.row_axis, (call, wrt)
            ctx.save_for_backward(call.target, call.sample_weight, call.class_weight, *outputs)
            return evaluate(call, outputs, ())[0]
        ctx.plan = call.row_axis, None
        value, grads = evaluate(call, outputs, wrt)
        ctx.save_for_backward(*grads)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a fused loss has no second derivative; with create_graph=True, use "
                "torch's own loss"
            )
        grads, (row_axis, deferred) = ctx.saved_tensors, ctx.plan
        if deferred:
            call, wrt = deferred
            return None, None, *evaluate_deferred(call, grads[3:], wrt, upstream)
        kept = _graph_is_kept()
        if not kept and not upstream.ndim and upstream.item() == 1:
            return None, None, *grads
        # A float16 input's gradient is still float32 here. Autograd narrows it afterwards, so a
        # loss scale is applied before anything can underflow.
        scale, factor = torch.mul if kept else Tensor.mul_, aligned(upstream, row_axis)
        return None, None, *(None if grad is None else scale(grad, factor) for grad in grads)


# In both directions, torch adds microseconds of Python for cases that do not arise here.
FusedLoss._backward_cls.apply = FusedLoss.backward  # type: ignore[attr-defined]
_apply: Any = super(torch.autograd.Function, FusedLoss).apply


def is_transformed() -> bool:
    """Whether torch is tracing or transforming the code in a way that a kernel would defeat."""
    return not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def apply(call: Call, *outputs: Tensor) -> Tensor:
    wrt = []
    if torch.is_grad_enabled():
        for p in range(len(outputs)):
            if outputs[p].requires_grad:
                wrt.append(p)
    if torch.compiler.is_compiling():
        return apply_compiled(call, list(outputs), wrt)
    value: Tensor = _apply(call, wrt, *outputs) if wrt else evaluate(call, outputs, wrt)[0]
    return value
