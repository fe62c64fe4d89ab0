"""One call of a loss on tensors: what it holds, its plan, and its evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, get_num_threads

from fusedloss._core import calls
from fusedloss._core.arrays import stand_in
from fusedloss._core.loss import Loss
from fusedloss._core.plan import Plan
from fusedloss.torch._portable import Options, PortableLoss, with_class_weight, with_options
from fusedloss.torch._tensors import as_numpy, as_tensor, numpy_dtype


@dataclass(slots=True)
class Call:
    """The arguments of a loss. Each operand is a tensor, a Python number or None."""

    loss: PortableLoss
    outputs: tuple[Any, ...]
    target: Any
    reduction: str = "mean"
    dtype: torch.dtype | None = None  # of the value; by default, the plan's
    is_tuple: bool = False  # if not, the loss gets the one member of `outputs`
    sample_weight: Any = None
    normalizer: Any = None
    # Replacements for options of the loss. They must not bear on the plan.
    options: Options = ()
    class_weight: Tensor | None = None

    @property
    def constants(self) -> tuple[Any, ...]:
        """The operands that get no gradient from a kernel."""
        return self.target, self.sample_weight, self.normalizer, self.class_weight

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (*self.outputs, *self.constants) if isinstance(x, Tensor)]


def wanted_members(call: Call) -> list[int]:
    """The outputs that autograd needs a gradient for."""
    wrt = []
    if torch.is_grad_enabled():
        for member, output in enumerate(call.outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                wrt.append(member)
    return wrt


class CachedPlan:
    """The core's plan, with the answers that every call needs worked out once."""

    def __init__(self, plan: Plan, stand_ins: tuple[Any, ...]) -> None:
        self.core = plan
        self.stand_ins = stand_ins  # for the outputs; they take no memory
        self.value_dtype: torch.dtype = getattr(torch, plan.value_dtype)
        self.shares_a_layer = any(x is not None and x.over_samples is None for x in plan.outputs)
        # The outputs that repeat along some axis of the samples.
        self.broadcast = [
            member
            for member, x in enumerate(plan.outputs)
            if x is not None and x.over_samples not in (None, plan.samples)
        ]


def plan_for(
    call: Call, layout: Callable[[Tensor], Any] = attrgetter("shape", "dtype")
) -> CachedPlan:
    """The plan, which also checks the call. `layout` gives a tensor's shape and dtype."""
    operands = (*call.outputs, call.target, call.sample_weight)
    layouts = [layout(x) if isinstance(x, Tensor) else x is not None for x in operands]
    return _plan(call.loss, call.is_tuple, *layouts)


@lru_cache(maxsize=1024)
def _plan(portable: PortableLoss, is_tuple: bool, *layouts: Any) -> CachedPlan:
    *outputs, target, sample_weight = map(_stand_in_for, layouts)
    structured = tuple(outputs) if is_tuple else outputs[0]
    plan = calls.plan(portable.loss, structured, target, sample_weight=sample_weight)
    if is_tuple and not plan.is_tuple and any(isinstance(x, np.ndarray) for x in outputs):
        raise ValueError(f"the loss has one output, but got a tuple of length {len(outputs)}")
    return CachedPlan(plan, tuple(outputs))


def _stand_in_for(layout: tuple[torch.Size, torch.dtype] | bool) -> Any:
    """A layout is a tensor's shape and dtype, True for a Python number, or False for None."""
    if isinstance(layout, bool):
        return 1.0 if layout else None
    shape, dtype = layout
    return stand_in(tuple(shape), numpy_dtype(dtype))


# A call as the core takes it: the loss with its options, the outputs, the target and the weights.
Arrays: TypeAlias = tuple[Loss, Any, Any, Any]


def as_arrays(call: Call) -> Arrays:
    if call.class_weight is not None:
        loss = with_class_weight(call.loss, call.options, as_numpy(call.class_weight))
    elif call.options:
        loss = with_options(call.loss, call.options)
    else:
        loss = call.loss.loss
    return (
        loss,
        tuple(map(as_numpy, call.outputs)) if call.is_tuple else as_numpy(call.outputs[0]),
        as_numpy(call.target),
        None if call.sample_weight is None else as_numpy(call.sample_weight),
    )


def evaluate(
    call: Call, arrays: Arrays, wrt: Sequence[int], upstream: Tensor | None = None
) -> tuple[Any, Sequence[Any]]:
    """The core's value, and a gradient tensor or None for each output, on torch's threads."""
    loss, outputs, target, sample_weight = arrays
    value, grad = calls.evaluate(
        loss,
        outputs,
        target,
        sample_weight=sample_weight,
        reduction=call.reduction,
        normalizer=None if call.normalizer is None else as_number(call.normalizer),
        wrt=wrt if call.is_tuple or not wrt else None,
        upstream=None if upstream is None else as_numpy(upstream),
        threads=get_num_threads(),
    )
    if not wrt:
        return value, ()
    return value, [*map(as_tensor, grad)] if type(grad) is tuple else (as_tensor(grad),)


def as_number(normalizer: Any) -> Any:
    """What is not one number is left for the core to refuse."""
    is_one = isinstance(normalizer, Tensor) and normalizer.numel() == 1
    return normalizer.item() if is_one else normalizer


def has_masks(call: Call) -> bool:
    """Whether single samples can be masked."""
    return call.sample_weight is not None or call.loss.loss.spec.target.ignore_index is not None


def live_samples(call: Call, arrays: Arrays) -> Tensor:
    """False where a sample adds exactly 0: it is masked, or a mean has nothing to divide by.

    It has the samples' shape if the call `has_masks`, and is otherwise a scalar.
    """
    loss, outputs, target, sample_weight = arrays
    live = np.ones((), bool)
    if has_masks(call):
        live = calls.live_samples(loss, outputs, target, sample_weight=sample_weight)
    if call.normalizer is not None:
        live &= as_number(call.normalizer) != 0
    elif call.reduction == "mean" and loss.spec.options.get("class_weight") is not None:
        totals = calls.weigh(
            loss, outputs, target, sample_weight=sample_weight, threads=get_num_threads()
        )
        live &= totals.total_weight != 0
    return torch.from_numpy(live)
