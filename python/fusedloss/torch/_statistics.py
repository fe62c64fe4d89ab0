"""A classifier's statistics, and their gradient, as two registered operators.

One gradient cannot serve several results, so none is made in the forward pass. The backward pass
hands all the upstream gradients to one kernel call.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

import fusedloss
from fusedloss._core.calls import check_loss
from fusedloss._core.statistics import chosen, gradient, measure, scorer_of
from fusedloss.torch import _internals
from fusedloss.torch._call import Call, as_arrays, wanted_members
from fusedloss.torch._flat import FORM_SCHEMA, Form, flatten, unflatten
from fusedloss.torch._losses import from_text
from fusedloss.torch._operands import as_call
from fusedloss.torch._operator import obstacle_among, strided_as
from fusedloss.torch._portable import by_spec, without_twin
from fusedloss.torch._scaling import sample_shape
from fusedloss.torch._tensors import PLAIN_TYPES, as_numpy, as_plain, as_tensor
from fusedloss.torch._tracing import planned
from fusedloss.torch._twins import grad_dtype, refusal

# In both, `names` has spaces between them.
_MEASURE, _GRADIENT = "fusedloss::statistics", "fusedloss::statistics_grad"
for _name, _more in ((_MEASURE, ""), (_GRADIENT, "Tensor[] upstream, int[] wrt, ")):
    torch.library.define(
        _name,
        f"(Tensor[] tensors, str names, {_more}{FORM_SCHEMA}) -> Tensor[]",
        tags=[torch.Tag.pt2_compliant_tag],
    )
_measure = torch.ops.fusedloss.statistics.default
_gradient = torch.ops.fusedloss.statistics_grad.default


def statistics(
    loss: fusedloss.Loss, outputs: Any, target: Any, names: Iterable[str] | None = None
) -> dict[str, Tensor]:
    """`loss.statistics(outputs, target, names)` on CPU tensors, with gradients.

    `log_prob`, `entropy`, `logsumexp` and `divergence` have first derivatives in the outputs. The
    others are detached. It supports the transforms that `Loss` does.

    Parameters
    ----------
    loss : fusedloss.Loss
        `CrossEntropy` or `KLDivergence`, or `Linear` of one.
    outputs, target : Tensor or tuple of Tensor
        In the shapes that the loss takes.
    names : iterable of str, optional
        The statistics that are wanted. By default, all.

    Returns
    -------
    dict of Tensor
        Each in the samples' shape.

    Examples
    --------
    >>> import torch
    >>> import fusedloss as fl
    >>> from fusedloss.torch import statistics
    >>> logits = torch.tensor([[1.0, 3.0]], requires_grad=True)
    >>> found = statistics(fl.CrossEntropy(), logits, torch.tensor([0]))
    >>> found["entropy"].sum().backward()
    >>> found["rank"].tolist(), [round(x, 4) for x in logits.grad[0].tolist()]
    ([1], [0.21, -0.21])
    """
    is_eager = _internals.is_plain_eager()
    if not is_eager and (family := _internals.transform_in_force()):
        raise refusal(family, "statistics")
    text, wanted = _described(loss, names if isinstance(names, str | None) else tuple(names))
    for x in (*(outputs if isinstance(outputs, tuple) else [outputs]), target):
        if isinstance(x, Proxy):
            node = _in_fx_graph(text, wanted, outputs, target)
            return {name: node[name] for name in wanted.split()}
    call = as_call(without_twin(loss, text), outputs, target, reduction="none")
    if is_eager and not wanted_members(call) and all(type(x) in PLAIN_TYPES for x in call.tensors):
        found = _measured(call, wanted)
    else:
        tensors, form = flatten(call)
        found = _measure(tensors, wanted, *form) if wanted else []
    return dict(zip(wanted.split(), found, strict=True))


@torch.fx.wrap
def _in_fx_graph(text: str, names: str, outputs: Any, target: Any) -> dict[str, Tensor]:
    """One node of a symbolic trace."""
    return statistics(from_text(text).loss, outputs, target, names.split())


@_internals.constant_when_compiled
def _described(loss: fusedloss.Loss, names: Iterable[str] | None) -> tuple[str, str]:
    """The loss and the names, as the operators take them."""
    check_loss(loss)
    return _text_of(scorer_of(loss)), " ".join(x.name for x in chosen(loss, names))


@lru_cache(maxsize=256)
def _text_of(scorer: fusedloss.Loss) -> str:
    return by_spec(scorer).text


def _measured(call: Call, names: str) -> list[Tensor]:
    loss, outputs, target, _ = as_arrays(call)
    found = measure(loss, outputs, target, chosen(loss, names.split()), torch.get_num_threads())
    return [torch.from_numpy(x) for x in found]


@torch.library.impl(_MEASURE, "cpu")
def _measure_on_cpu(tensors: list[Tensor], names: str, *fields: Any) -> list[Tensor]:
    call = unflatten([*map(as_plain, tensors)], Form(*fields))
    return [x.contiguous() for x in _measured(call, names)]


@torch.library.register_fake(_MEASURE)  # type: ignore[untyped-decorator]
def _measure_without_data(tensors: list[Tensor], names: str, *fields: Any) -> list[Tensor]:
    call, plan = planned(tensors, Form(*fields))
    shape = sample_shape(call, plan.core)
    return [
        tensors[0].new_empty(shape, dtype=torch.int64 if x.is_whole else plan.value_dtype)
        for x in chosen(call.loss.loss, names.split())
    ]


@torch.library.impl(_GRADIENT, "cpu")
def _gradient_on_cpu(
    tensors: list[Tensor], names: str, upstream: list[Tensor], wrt: list[int], *fields: Any
) -> list[Tensor]:
    call = unflatten([*map(as_plain, tensors)], Form(*fields))
    loss, outputs, target, _ = as_arrays(call)
    factors = zip(chosen(loss, names.split()), map(as_numpy, map(as_plain, upstream)), strict=True)
    members, threads = wrt if call.is_tuple else None, torch.get_num_threads()
    found = gradient(loss, outputs, target, factors, wrt=members, threads=threads)
    grads: Any = [*map(as_tensor, found if call.is_tuple else [found])]
    return [strided_as(grads[member], call.outputs[member]) for member in wrt]


@torch.library.register_fake(_GRADIENT)  # type: ignore[untyped-decorator]
def _gradient_without_data(
    tensors: list[Tensor], names: str, upstream: list[Tensor], wrt: list[int], *fields: Any
) -> list[Tensor]:
    call, plan = planned(tensors, Form(*fields))
    return [torch.empty_like(call.outputs[m], dtype=grad_dtype(plan, m)) for m in wrt]


@torch.library.impl(_MEASURE, "Autograd")
def _under_autograd(tensors: list[Tensor], names: str, *fields: Any) -> list[Tensor]:
    if family := _internals.transform_in_force() or obstacle_among(tensors):
        raise refusal(family, "statistics")
    form = Form(*fields)
    call = unflatten(tensors, form, read=lambda number: 1.0)
    wrt = wanted_members(call)
    constants = (call.target, *(call.outputs[m] for m in call.loss.constant_outputs))
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in constants):
        raise refusal("a gradient for the target", "statistics")
    return list(_Measure.apply(form, names, wrt, *tensors))  # type: ignore[no-untyped-call]


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: Form, names: str, wrt: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        with _internals.below_autograd():
            found = _measure(list(tensors), names, *form)
        ctx.form, ctx.wrt, ctx.wanted = form, wrt, chosen(from_text(form.loss).loss, names.split())
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        pairs = zip(ctx.wanted, found, strict=True)
        ctx.mark_non_differentiable(*(x for statistic, x in pairs if not statistic.has_grad))
        return tuple(found)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise refusal("create_graph=True", "statistics")
        pairs = zip(ctx.wanted, upstream, strict=True)
        given = {
            statistic.name: x for statistic, x in pairs if x is not None and statistic.has_grad
        }
        if any(map(_internals.is_batched, given.values())):
            raise refusal("a batched backward pass", "statistics")
        tensors = list(ctx.saved_tensors)
        grads: list[Tensor | None] = [None] * len(tensors)
        if given and ctx.wrt:
            found = _gradient(tensors, " ".join(given), [*given.values()], ctx.wrt, *ctx.form)
            for member, grad in zip(ctx.wrt, found, strict=True):
                grads[ctx.form.position(member)] = grad
        return None, None, None, *grads
