"""The operator's results from torch's own function, for where a kernel cannot serve."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedloss.torch._call import CachedPlan, Call, has_masks
from fusedloss.torch._flat import Form, unflatten
from fusedloss.torch._internals import in_torch_func
from fusedloss.torch._scaling import live_elements, sample_shape
from fusedloss.torch._tracing import planned

CREATE_GRAPH = "create_graph=True for this loss, which has no second derivative"


def subclass_family(x: Tensor) -> str:
    return f"tensor subclasses such as {type(x).__name__}"


def refusal(family: str, name: str = "Loss") -> RuntimeError:
    """For a loss that has no twin."""
    return RuntimeError(
        f"fusedloss.torch.{name} does not support {family}. It supports backward(), autocast, "
        "checkpointing, torch.compile and torch.export; the drop-ins support the rest too"
    )


def twin_results(
    tensors: Sequence[Tensor],
    upstream: Tensor | None,
    wrt: Sequence[int],
    *,
    form: Form,
    family: str,
    live: Tensor | None = None,
) -> list[Tensor]:
    """What the operator gives, but differentiable in every way. `family` is the reason for asking.

    Samples that are not `live` get harmless data, so that no NaN of theirs reaches a derivative.
    """
    example, plan = planned(tensors, form)
    twin = example.loss.twin
    if twin is None:
        raise refusal(family)
    dtype = form.dtype or plan.value_dtype
    arithmetic = torch.promote_types(dtype, plan.value_dtype)
    widened = [x.to(arithmetic) if x.is_floating_point() else x for x in tensors]
    call = unflatten(widened, form, read=lambda number: number)

    def value_of(*wanted: Tensor) -> Tensor:
        chosen = dict(zip(wrt, wanted, strict=True))
        outputs = tuple(chosen.get(member, x) for member, x in enumerate(call.outputs))
        changed = replace(call, outputs=outputs)
        with torch.autocast("cpu", enabled=False):
            return twin(changed if live is None else _made_harmless(changed, plan, live))

    if upstream is not None and live is not None:
        upstream = torch.where(live, upstream, 0)
    value, grads = _value_and_grads(value_of, [call.outputs[member] for member in wrt], upstream)
    all_live = value.new_ones(live_shape(example, plan), dtype=torch.bool)
    narrowed = [grad.to(grad_dtype(plan, m)) for m, grad in zip(wrt, grads, strict=True)]
    return [value.to(dtype), all_live, *narrowed]


def live_shape(call: Call, plan: CachedPlan) -> list[Any]:
    return sample_shape(call, plan.core) if has_masks(call) else []


def grad_dtype(plan: CachedPlan, member: int) -> torch.dtype:
    placement = plan.core.outputs[member]
    assert placement is not None
    dtype: torch.dtype = getattr(torch, placement.grad_dtype)
    return dtype


def _made_harmless(call: Call, plan: CachedPlan, live: Tensor) -> Call:
    target, *outputs = (
        torch.where(live_elements(live, x, placement), x, 1) if x.is_floating_point() else x
        for x, placement in zip(
            (call.target, *call.outputs), (plan.core.target, *plan.core.outputs), strict=True
        )
    )
    return replace(call, outputs=tuple(outputs), target=target)


def _value_and_grads(
    function: Any, inputs: list[Tensor], upstream: Tensor | None
) -> tuple[Tensor, Sequence[Tensor]]:
    """With no upstream gradient, the gradients are those of the value's sum."""
    if not inputs:
        return function(), ()
    if in_torch_func():  # where no tensor may be made to require a gradient
        value, pull_back, *_ = torch.func.vjp(function, *inputs)
        return value, pull_back(torch.ones_like(value) if upstream is None else upstream)
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [as_own_input(x) for x in inputs]
        value = function(*inputs)
    upstream = torch.ones_like(value) if upstream is None else upstream
    grads = torch.autograd.grad(value, inputs, upstream, create_graph=is_recorded)
    return value if is_recorded else value.detach(), grads


def as_own_input(x: Tensor) -> Tensor:
    """A new node for `autograd.grad` to stop at, as `x` may also lie behind another input."""
    alias = x.view_as(x)
    return alias if alias.requires_grad else alias.requires_grad_()
