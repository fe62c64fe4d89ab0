"""Tensors as NumPy arrays and back, with no copy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from fusedloss._core.arrays import RAW_BFLOAT16, Array
from fusedloss._core.tensors import view_tensor
from fusedloss._fusedloss import scalar_tensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
VIEW_ERRORS = (RuntimeError, TypeError, BufferError)  # for a tensor that has no view

_FLOAT32 = torch.float32


class UnreadableError(RuntimeError):
    """A tensor's elements do not lie in the CPU's memory as an array's would."""


def as_plain(x: Any) -> Any:
    """Without its subclass, which must hold its elements as any tensor does. None stays None."""
    return x if x is None or type(x) in PLAIN_TYPES else x.as_subclass(Tensor)


def as_numpy(operand: Any) -> Any:
    """A view of a tensor, for the length of one call. A Python number stays one, as does None."""
    if type(operand) not in PLAIN_TYPES:
        if isinstance(operand, Tensor):
            raise UnreadableError(f"a kernel cannot read a {type(operand).__name__}")
        return operand
    try:
        return view_tensor(operand.resolve_neg() if operand.is_neg() else operand)
    except VIEW_ERRORS as error:
        raise UnreadableError(str(error)) from error


def as_tensor(array: Array | None) -> Tensor | None:
    if array is None:
        return None
    if array.dtype is RAW_BFLOAT16:
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return from_numpy(array)


def as_value(value: float | Array, dtype: torch.dtype) -> Tensor:
    """A loss's value as a tensor. Beyond the range of `dtype` it is infinite."""
    if type(value) is float and dtype is _FLOAT32:
        return scalar_tensor(Tensor, value, False)  # type: ignore[no-any-return]
    tensor: Tensor = (
        scalar_tensor(Tensor, value, True) if type(value) is float else from_numpy(value)
    )
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """The dtype of `as_numpy`'s view. It makes no tensor, which a tracer would record."""
    if dtype is torch.bfloat16:
        return RAW_BFLOAT16
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1):
        raise TypeError(f"a tensor must hold real numbers of 16 bits or more, not {dtype}")
    return np.dtype(str(dtype).removeprefix("torch."))
