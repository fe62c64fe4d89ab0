"""A call as a registered operator, for whatever traces or watches torch's operators.

`fusedloss::evaluate(tensors, upstream, wrt, *form)` gives the value, which samples are live, and
the gradients of the outputs in `wrt`. A recorded graph may later run under any transform, so each
decision is made when the operator is dispatched, and none is left in the graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedloss.torch import _internals
from fusedloss.torch._call import (
    CachedPlan,
    Call,
    as_arrays,
    evaluate,
    live_samples,
    plan_for,
    wanted_members,
)
from fusedloss.torch._flat import FORM_SCHEMA, Form, flatten, unflatten
from fusedloss.torch._hessians import has_second_derivative, through_gradients
from fusedloss.torch._kept import check_unchanged
from fusedloss.torch._losses import is_widened_by_autocast
from fusedloss.torch._scaling import sample_shape, scaled, without_broadcasting
from fusedloss.torch._tensors import PLAIN_TYPES, UnreadableError, as_plain, as_value
from fusedloss.torch._tracing import planned
from fusedloss.torch._twins import (
    CREATE_GRAPH,
    as_own_input,
    grad_dtype,
    live_shape,
    refusal,
    subclass_family,
    twin_results,
)

_BATCHED_BACKWARD = "a batched backward pass"
_NAME = "fusedloss::evaluate"
torch.library.define(
    _NAME,
    f"(Tensor[] tensors, Tensor? upstream, int[] wrt, {FORM_SCHEMA}) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_operator = torch.ops.fusedloss.evaluate.default


def apply(call: Call) -> Tensor:
    """The value, differentiable in each output that requires a gradient."""
    tensors, form = flatten(call)
    value: Tensor = _operator(tensors, None, [], *form)[0]
    return value


def gradients_by_output(call: Call, upstream: Tensor, wrt: list[int]) -> list[Tensor | None]:
    """A gradient or None for each output, for a backward pass of any kind."""
    tensors, form = flatten(call)
    grads = dict(zip(wrt, _gradients(tensors, upstream, wrt, form=form), strict=True))
    return [grads.get(member) for member in range(len(call.outputs))]


def _gradients(
    tensors: list[Tensor], upstream: Tensor, wrt: list[int], *, form: Form
) -> Sequence[Tensor]:
    """The gradients, from the inputs, so that they are differentiable."""
    call, plan = planned(tensors, form)
    if not _needs_upstream(call, plan, wrt):
        _, live, *grads = _operator(tensors, None, wrt, *form)
        return _scale_all(grads, upstream, wrt, live=live, plan=plan)
    if _internals.is_batched(upstream):
        return twin_results(tensors, upstream, wrt, form=form, family=_BATCHED_BACKWARD)[2:]
    results: list[Tensor] = _operator(tensors, upstream, wrt, *form)
    return results[2:]


def _needs_upstream(call: Call, plan: CachedPlan, wrt: Sequence[int]) -> bool:
    """Whether a gradient is a sum over samples that each have an upstream gradient of their own."""
    return call.reduction == "none" and (plan.shares_a_layer or bool({*wrt} & {*plan.broadcast}))


def _scale_all(
    grads: Sequence[Tensor], upstream: Tensor, wrt: Sequence[int], *, live: Tensor, plan: CachedPlan
) -> list[Tensor]:
    return [
        scaled(grad, upstream, live=live, placement=plan.core.outputs[member])
        for member, grad in zip(wrt, grads, strict=True)
    ]


@torch.library.impl(_NAME, "cpu")
def _on_cpu(
    tensors: list[Tensor], upstream: Tensor | None, wrt: list[int], *fields: Any
) -> list[Tensor]:
    form = Form(*fields)
    tensors = [*map(as_plain, tensors)]
    call = unflatten(tensors, form)
    try:
        arrays = as_arrays(call)
        value, by_member = evaluate(call, arrays, wrt, upstream)
    except (ValueError, UnreadableError):
        if call.loss.twin is None:
            plan_for(call)  # for a bad dtype, its error is the clearer one
            raise
        # torch may take what the kernel rejects. Its gradient needs autograd, which is off here.
        with torch.inference_mode(False), torch.no_grad():
            copies = [x.clone() for x in tensors]
            value, live, *grads = twin_results(copies, upstream, wrt, form=form, family="")
    else:
        value = as_value(value, call.dtype or plan_for(call).value_dtype)
        live, grads = live_samples(call, arrays), [by_member[member] for member in wrt]
    promised = [strided_as(grad, call.outputs[m]) for m, grad in zip(wrt, grads, strict=True)]
    return [value.contiguous(), live, *promised]


def strided_as(grad: Tensor, output: Tensor) -> Tensor:
    """The gradient, with the strides that `_without_data` told the compiler to expect."""
    if grad.stride() == torch.empty_like(output, device="meta").stride():
        return grad
    return torch.empty_like(output, dtype=grad.dtype).copy_(grad)


@torch.library.register_fake(_NAME)  # type: ignore[untyped-decorator]
def _without_data(
    tensors: list[Tensor], upstream: Tensor | None, wrt: list[int], *fields: Any
) -> list[Tensor]:
    call, plan = planned(tensors, Form(*fields))
    shape = sample_shape(call, plan.core) if call.reduction == "none" else []
    return [
        tensors[0].new_empty(shape, dtype=call.dtype or plan.value_dtype),
        tensors[0].new_empty(live_shape(call, plan), dtype=torch.bool),
        *(torch.empty_like(call.outputs[m], dtype=grad_dtype(plan, m)) for m in wrt),
    ]


@torch.library.impl(_NAME, _internals.TORCH_FUNC_KEY)
def _under_torch_func(
    tensors: list[Tensor], upstream: Tensor | None, wrt: list[int], *fields: Any
) -> list[Tensor]:
    return twin_results(tensors, upstream, wrt, form=Form(*fields), family="torch.func")


@torch.library.impl(_NAME, _internals.BATCHED_BACKWARD_KEY)
def _for_a_batch_of_upstream_gradients(
    tensors: list[Tensor], upstream: Tensor | None, wrt: list[int], *fields: Any
) -> list[Tensor]:
    return twin_results(tensors, upstream, wrt, form=Form(*fields), family=_BATCHED_BACKWARD)


@torch.library.impl(_NAME, "AutocastCPU")
def _under_autocast(
    tensors: list[Tensor], upstream: Tensor | None, wrt: list[int], *fields: Any
) -> list[Tensor]:
    """A graph may have been recorded without autocast, and so with a value of 16 bits."""
    form = Form(*fields)
    is_narrow = form.dtype is not None and form.dtype.itemsize < 4
    if is_narrow and is_widened_by_autocast(unflatten(tensors, form, read=lambda number: number)):
        form = form._replace(dtype=torch.float32)
    with _internals.below_autocast():
        results: list[Tensor] = _operator(tensors, upstream, wrt, *form)
    return results


@torch.library.impl(_NAME, "Autograd")
def _under_autograd(
    tensors: list[Tensor], upstream: Tensor | None, wrt: list[int], *fields: Any
) -> list[Tensor]:
    form = Form(*fields)
    operands = tensors if upstream is None else [*tensors, upstream]
    family = _internals.transform_in_force()
    if family and _internals.may_be_recomputed_untransformed(operands):
        family = None
    if family := family or obstacle_among(operands):
        return twin_results(tensors, upstream, wrt, form=form, family=family)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
        return _without_autograd(tensors, upstream, wrt, form=form)
    call, plan = planned(tensors, form)
    constants = (*call.constants, *(call.outputs[m] for m in call.loss.constant_outputs))
    if any(isinstance(x, Tensor) and x.requires_grad for x in constants):
        family = "a gradient for a target, a weight or a normalizer"
        return twin_results(tensors, upstream, wrt, form=form, family=family)
    if call.reduction == "none" and plan.broadcast and not wrt:
        needed = wanted_members(call)
        expanded = without_broadcasting(call, plan, needed).outputs
        tensors = list(tensors)
        for member in needed:
            tensors[form.position(member)] = expanded[member]
    results = _Evaluate.apply(form, wrt, upstream, *tensors)  # type: ignore[no-untyped-call]
    return list(results[: 2 + len(wrt)])


def obstacle_among(tensors: Sequence[Tensor]) -> str | None:
    """The family of tensors that a kernel cannot read, if one of these belongs to it."""
    for x in tensors:
        if _internals.dispatches_itself(x):
            return subclass_family(x)
        if not x.is_cpu or x.layout is not torch.strided:
            return "sparse tensors, or tensors that are not on the CPU"
    return None


def _without_autograd(
    tensors: Sequence[Tensor], upstream: Tensor | None, wrt: list[int], *, form: Form
) -> list[Tensor]:
    with _internals.below_autograd():
        results: list[Tensor] = _operator(list(tensors), upstream, wrt, *form)
    return results


class _Evaluate(torch.autograd.Function):
    """The operator under autograd.

    It also makes the gradients that the backward pass will need, and gives them as further results.
    So they are differentiable like the rest, and a second derivative is never silently 0.
    """

    @staticmethod
    def forward(
        ctx: Any, form: Form, wrt: list[int], given_upstream: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        call, plan = planned(tensors, form)
        with torch.enable_grad():
            needed = wanted_members(call)
        is_deferred = given_upstream is not None or _needs_upstream(call, plan, needed)
        made = wrt if is_deferred else [*wrt, *(m for m in needed if m not in wrt)]
        value, live, *grads = _without_autograd(tensors, given_upstream, made, form=form)

        ctx.form, ctx.plan, ctx.has_twin = form, plan, call.loss.twin is not None
        ctx.has_second_derivative = has_second_derivative(call)
        ctx.needed, ctx.made, ctx.is_deferred = needed, made, is_deferred
        inputs = (given_upstream, *tensors) if is_deferred or ctx.has_second_derivative else ()
        if is_deferred or _internals.saved_tensor_hooks(False):
            ctx.save_for_backward(live, *grads, *inputs)
            ctx.inputs = None
        else:
            ctx.save_for_backward(live, *grads)
            ctx.inputs, ctx.versions = inputs, _internals.versions(inputs)
        ctx.set_materialize_grads(False)
        return value, live, *grads

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None, *by_grads: Any) -> tuple[Any, ...]:
        live, *saved = ctx.saved_tensors
        grads, inputs = saved[: len(ctx.made)], saved[len(ctx.made) :]
        has_second_order = any(x is not None for x in by_grads)
        if (has_second_order or torch.is_grad_enabled()) and not ctx.has_second_derivative:
            raise refusal(CREATE_GRAPH)
        # One for `given_upstream`, and one for each tensor.
        totals: list[Any] = [None] * (len(ctx.needs_input_grad) - 2)
        if has_second_order:
            if ctx.inputs is not None:
                check_unchanged(ctx.inputs, ctx.versions)
            if ctx.has_twin:
                totals = _through_twin(ctx, ctx.inputs or inputs, by_grads, live=live)
            else:
                totals = _through_hessian(ctx, ctx.inputs or inputs, by_grads)
        if upstream is not None and ctx.needed:
            if ctx.is_deferred:
                found = _gradients(inputs[1:], upstream, ctx.needed, form=ctx.form)
            else:
                wanted = [grads[ctx.made.index(member)] for member in ctx.needed]
                found = (
                    wanted
                    if _changes_nothing(upstream)
                    else _scale_all(wanted, upstream, ctx.needed, live=live, plan=ctx.plan)
                )
            for member, grad in zip(ctx.needed, found, strict=True):
                place = 1 + ctx.form.position(member)
                totals[place] = grad if totals[place] is None else totals[place] + grad
        if not _internals.graph_is_kept():
            ctx.inputs = None
        return None, None, *totals


def _changes_nothing(upstream: Tensor) -> bool:
    """Whether the saved gradients can be given away as they are, which saves a copy of each."""
    return (
        is_ordinary(upstream)
        and not (torch.is_grad_enabled() or _internals.graph_is_kept())
        and upstream.dim() == 0
        and upstream.item() == 1
    )


def is_ordinary(upstream: Tensor) -> bool:
    """Whether an upstream gradient is plain numbers, which nothing traces."""
    return (
        _internals.is_plain_eager()
        and type(upstream) in PLAIN_TYPES
        and not _internals.is_batched(upstream)
    )


def _through_hessian(
    ctx: Any, inputs: Sequence[Any], by_grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For each input, what reaches it through the gradients."""
    inputs = [*map(as_plain, inputs)]
    call, by_member = unflatten(inputs[1:], ctx.form), dict(zip(ctx.made, by_grads, strict=True))
    vector = [by_member.get(member) for member in range(len(call.outputs))]
    by_upstream, *products = through_gradients(call, inputs[0], vector, ctx.needed)
    totals = [by_upstream] + [None] * (len(inputs) - 1)
    for member in ctx.needed:
        totals[1 + ctx.form.position(member)] = products[member]
    return totals


def _through_twin(
    ctx: Any, inputs: Sequence[Any], by_grads: Sequence[Tensor | None], *, live: Tensor
) -> list[Tensor | None]:
    """The same from torch's own function, which has every order and a gradient for the target."""
    is_recorded = torch.is_grad_enabled()
    members = [m for m, x in zip(ctx.made, by_grads, strict=True) if x is not None]
    needs = ctx.needs_input_grad[2:]
    with torch.enable_grad():
        own = [as_own_input(x) if needed else x for x, needed in zip(inputs, needs, strict=True)]
        _, _, *grads = twin_results(
            own[1:], own[0], members, form=ctx.form, family=CREATE_GRAPH, live=live
        )
    found = iter(
        torch.autograd.grad(
            grads,
            [x for x, needed in zip(own, needs, strict=True) if needed],
            [x for x in by_grads if x is not None],
            create_graph=is_recorded,
            allow_unused=True,
        )
    )
    return [next(found) if needed else None for needed in needs]
