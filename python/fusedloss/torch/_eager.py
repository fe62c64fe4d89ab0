"""Runs a call in plain eager mode, where the operator's dispatch would cost more than the loss.

Only an ordinary backward pass is done here. Any other goes on to the operator's own functions.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from fusedloss._core.plan import Placement
from fusedloss.torch import _operator, _small
from fusedloss.torch._call import (
    Arrays,
    Call,
    as_arrays,
    evaluate,
    has_masks,
    live_samples,
    plan_for,
    wanted_members,
)
from fusedloss.torch._hessians import has_second_derivative
from fusedloss.torch._internals import direct_apply, graph_is_kept, saved_tensor_hooks, versions
from fusedloss.torch._kept import check_unchanged
from fusedloss.torch._operator import is_ordinary
from fusedloss.torch._scaling import lined_up, scaled, without_broadcasting
from fusedloss.torch._tensors import as_value
from fusedloss.torch._twins import CREATE_GRAPH, refusal


def apply(call: Call) -> Tensor:
    """The value, differentiable in each output that requires a gradient."""
    wrt = wanted_members(call)
    if wrt and saved_tensor_hooks(False):
        return _operator.apply(call)
    arrays, plan = as_arrays(call), None
    if call.dtype is None:
        plan = plan_for(call)
        call.dtype = plan.value_dtype
    if not wrt:
        return as_value(evaluate(call, arrays, wrt)[0], call.dtype)
    if call.loss.twin and _small.is_small(call, arrays):
        return _small.apply(call, arrays, wrt)
    if call.reduction == "none":
        plan = plan or plan_for(call)
        if plan.shares_a_layer:
            return _operator.apply(call)
        if plan.broadcast and {*plan.broadcast} & {*wrt}:
            call = without_broadcasting(call, plan, wrt)
            arrays, plan = as_arrays(call), plan_for(call)
    return apply_fused((call, arrays, wrt, plan), *call.outputs)


class FusedLoss(torch.autograd.Function):
    """Makes the gradient in the forward pass, and scales it in the backward pass."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Any, Arrays, list[int], Any], *outputs: Any) -> Tensor:
        call, arrays, wrt, plan = job
        value, grads = evaluate(call, arrays, wrt)
        ctx.save_for_backward(*grads)
        if not has_second_derivative(call):  # then nothing reads the outputs again
            call.outputs = plan.stand_ins
        ctx.state = call, wrt, plan, versions(_watched(call))
        return as_value(value, call.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads, is_kept = ctx.saved_tensors, graph_is_kept()
        call, wrt, plan, earlier_versions = ctx.state
        if not is_kept:
            ctx.state = None
        if is_grad_enabled():
            if not has_second_derivative(call):
                raise refusal(CREATE_GRAPH)
            check_unchanged(_watched(call), earlier_versions)
            return None, *_operator.gradients_by_output(call, upstream, wrt)
        if is_ordinary(upstream):
            if not is_kept and not upstream.ndim and upstream.item() == 1:
                return None, *grads
            if _needs_no_mask(call, upstream):
                scale, results = torch.mul if is_kept else Tensor.mul_, list(grads)
                for member in wrt:
                    grad, factor = grads[member], upstream
                    if upstream.ndim and upstream.shape != grad.shape:
                        plan = plan or plan_for(call)
                        factor = lined_up(upstream, grad, plan.core.outputs[member])
                    results[member] = scale(grad, factor)
                return None, *results
        has_its_masks = versions(call.constants) == earlier_versions[: len(call.constants)]
        plan = plan or plan_for(call)
        live = None
        if has_its_masks:
            live = live_samples(call, as_arrays(replace(call, outputs=plan.stand_ins)))
        return None, *(
            None if grad is None else _masked(grad, upstream, live=live, placement=placement)
            for grad, placement in zip(grads, plan.core.outputs, strict=True)
        )


apply_fused = direct_apply(FusedLoss)


def _watched(call: Call) -> tuple[Any, ...]:
    return *call.constants, *call.outputs


def _needs_no_mask(call: Call, upstream: Tensor) -> bool:
    """A masked sample's gradient is 0 already, and stays so unless its factor is not finite."""
    if not upstream.ndim:
        return math.isfinite(upstream.item())
    return not has_masks(call) or math.isfinite(upstream.sum().item())


def _masked(
    grad: Tensor, upstream: Tensor, *, live: Tensor | None, placement: Placement | None
) -> Tensor:
    if live is not None:
        return scaled(grad, upstream, live=live, placement=placement)
    # The masks have been overwritten since, but they left their zeros in the gradient.
    return torch.where(grad == 0, 0, grad * lined_up(upstream, grad, placement))
