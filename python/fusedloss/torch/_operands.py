"""What a user passes for any loss, as the operands of a call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedloss._core.arrays import as_array, refuse_list
from fusedloss._core.teacher import with_teacher_in_outputs
from fusedloss.torch._call import Call
from fusedloss.torch._internals import dispatches_itself
from fusedloss.torch._portable import PortableLoss
from fusedloss.torch._tensors import PLAIN_TYPES
from fusedloss.torch._twins import refusal, subclass_family


def as_call(
    loss: PortableLoss,
    outputs: Any,
    target: Any,
    *,
    reduction: str,
    sample_weight: Any = None,
    normalizer: Any = None,
) -> Call:
    spec = loss.loss.spec
    refuse_list(outputs, len(spec.outputs), "tensor")
    if loss.constant_outputs and isinstance(target, tuple):
        target = tuple([_constant(x, f"target[{i}]") for i, x in enumerate(target)])
    outputs, target = with_teacher_in_outputs(spec, outputs, target)
    is_tuple = isinstance(outputs, tuple)
    if sample_weight is not None:
        sample_weight = _constant(sample_weight, "sample_weight")
    if isinstance(normalizer, Tensor):
        normalizer = _constant(normalizer, "normalizer")
    return Call(
        loss=loss,
        outputs=tuple([_operand(x, "outputs") for x in (outputs if is_tuple else [outputs])]),
        target=_constant(target, "target"),
        reduction=reduction,
        is_tuple=is_tuple,
        sample_weight=sample_weight,
        normalizer=normalizer,
    )


def _operand(data: Any, name: str) -> Any:
    """`data` as a CPU tensor, unless it is a Python number or None."""
    if not isinstance(data, Tensor):
        if data is None or type(data) in (int, float):
            return data
        if torch.compiler.is_dynamo_compiling():  # which cannot trace `as_array`
            return torch.as_tensor(np.asarray(data), device="cpu")
        array = as_array(data, name)
        is_bfloat16 = array.dtype.kind == "V"
        return torch.from_numpy(array.astype(np.float32 if is_bfloat16 else array.dtype.type))
    if not data.is_cpu:
        raise ValueError(f"fusedloss.torch needs CPU tensors, but {name} is on {data.device}")
    if data.layout is not torch.strided or data.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; pass a dense one")
    if type(data) not in PLAIN_TYPES and dispatches_itself(data):
        raise refusal(subclass_family(data))
    return data


def _constant(data: Any, name: str) -> Any:
    """An operand that gets no gradient."""
    if isinstance(data, Tensor) and data.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, but only the outputs get one; pass {name}.detach()"
        )
    return _operand(data, name)
