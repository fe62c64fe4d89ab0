"""Drop-ins for `torch.nn.functional`.

Each maps torch's conventions onto a kernel. What a kernel does not cover, such as another device,
a negative weight or bad input, goes to torch's own function, with torch's own result or error.
"""

import json
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss.losses.heteroscedastic import HALF_LOG_2PI
from fusedloss.torch._autograd import apply, is_transformed
from fusedloss.torch._call import Call

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_PLAIN = (Tensor, torch.nn.Parameter)
# Up to this many squared errors, torch's one operator beats any autograd function in Python.
_TINY = 4096


def _kernel(name: str, *outputs: str, **arguments: Any) -> str:
    return json.dumps({"name": name, "title": name, "output_names": outputs, **arguments})


_CROSS_ENTROPY = [_kernel("cross_entropy", "input", axis=axis) for axis in (0, 1)]
_LINEAR = _kernel("linear_cross_entropy", "input", "linear_weight", "linear_bias")
_SQUARED_ERROR = _kernel("squared_error", "input")
_GAUSSIAN = _kernel("gaussian_clamped", "input", "var")
_BINARY, _BINARY_WEIGHTED = (
    _kernel("binary_fixed", "input"),
    _kernel("binary", "input", "pos_weight"),
)


def _fits(inputs: tuple[Any, ...], constants: tuple[Any, ...] = ()) -> bool:
    """Whether these are ordinary CPU tensors: floating-point inputs, and constants or None."""
    for x in inputs:
        if type(x) not in _PLAIN or not x.is_cpu or x.dtype not in _FLOATS:
            return False
    for x in constants:
        if x is not None and (type(x) not in _PLAIN or not x.is_cpu or x.requires_grad):
            return False
    return not is_transformed()


def _dtype(input: Tensor, *others: Any, autocasts: bool = True) -> torch.dtype:
    """torch's promotion. Autocast widens the losses that are single operators."""
    dtype = input.dtype
    for x in others:
        if x is not None and x.dtype is not dtype and (x.dim() > 0 or input.dim() == 0):
            dtype = torch.promote_types(dtype, x.dtype)
    return (
        torch.float32
        if dtype.itemsize == 2 and autocasts and torch.is_autocast_enabled("cpu")
        else dtype
    )


def _try(call: Call, *outputs: Tensor) -> Tensor | None:
    try:
        return apply(call, *outputs)
    except (ValueError, TypeError):
        return None


def _count(reduction: str, samples: int) -> int | None:
    """The normalizer for a mean over all the samples, whatever their weights."""
    return max(samples, 1) if reduction == "mean" else None


def _as_residual(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """If the target needs a gradient, autograd takes it through the difference."""
    if not target.requires_grad:
        return input, target
    residual = input - target
    return residual, residual.new_zeros(()).expand_as(residual)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, fused."""
    value = None
    if (
        size_average is None
        and reduce is None
        and _fits((input,), (target, weight))
        and 0 <= label_smoothing <= 1
    ):
        axis, shape = min(input.dim() - 1, 1), input.shape
        if target.dtype == torch.int64 and target.shape == shape[:axis] + shape[axis + 1 :]:
            options = (label_smoothing, 1.0, 0.0, 0.0)
            call = Call(
                _CROSS_ENTROPY[axis],
                options,
                ignore_index,
                axis,
                False,
                target,
                None,
                weight,
                reduction,
                None,
                _dtype(input),
            )
            value = _try(call, input)
        elif (
            target.dtype in _FLOATS
            and target.shape == shape
            and ignore_index < 0
            and axis >= 0
            and shape[axis] > 1
        ):
            # torch's uniform share does not scale with the sum of the target.
            q = target
            if label_smoothing:
                q = torch.lerp(
                    q.float() if q.dtype.itemsize == 2 else q,
                    torch.scalar_tensor(1 / shape[axis], dtype=torch.float64),
                    label_smoothing,
                )
            count = _count(reduction, input.numel() // shape[axis])
            call = Call(
                _CROSS_ENTROPY[axis],
                (0.0, 1.0, 0.0, 0.0),
                -100,
                axis,
                False,
                q,
                None,
                weight,
                reduction,
                count,
                _dtype(input, target, weight),
            )
            value = _try(call, input)
    if value is not None:
        return value
    return F.cross_entropy(
        input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`torch.nn.functional.linear_cross_entropy`, fused. It needs no chunking `options`."""
    layer = (input, linear_weight) if linear_bias is None else (input, linear_weight, linear_bias)
    if (
        _fits(layer, (target, weight))
        and input.dim() <= 2
        and linear_weight.dim() == 2
        and target.dtype == torch.int64
        and target.shape == input.shape[:-1]
        and 0 <= label_smoothing <= 1
    ):
        ignored = -100 if ignore_index is None else ignore_index
        call = Call(
            _LINEAR,
            (label_smoothing, 1.0, 0.0, 0.0),
            ignored,
            -1,
            True,
            target,
            None,
            weight,
            reduction,
            None,
            _dtype(*layer),
        )
        if (value := _try(call, *layer)) is not None:
            return value
    return F.linear_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        weight=weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        options=options,
    )


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.mse_loss`, fused."""
    tiny = weight is None and 0 < input.numel() <= _TINY and input.dtype in _FLOATS[:2]
    if (
        not tiny
        and size_average is None
        and reduce is None
        and _fits((input, target), (weight,))
        and target.shape == input.shape
        and (weight is None or weight.shape == input.shape)
    ):
        x, y = _as_residual(input, target)
        call = Call(
            _SQUARED_ERROR,
            (2.0, 0.0),
            0,
            None,
            False,
            y,
            weight,
            None,
            reduction,
            None,
            _dtype(input, target, weight, autocasts=weight is None),
        )
        if (value := _try(call, x)) is not None:
            return value
    return F.mse_loss(input, target, size_average, reduce, reduction, weight)  # type: ignore[call-arg]


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """`torch.nn.functional.gaussian_nll_loss`, fused."""
    tensors = (input, target) if isinstance(var, float) else (input, target, var)
    if _fits(tensors) and target.shape == input.shape and eps >= 0:
        dtype = _dtype(input, *tensors[1:], autocasts=False)
        if isinstance(var, float):
            v = torch.scalar_tensor(var, dtype=torch.promote_types(dtype, torch.float32)).expand_as(
                input
            )
        else:
            v = (
                var.unsqueeze(-1)
                if var.dim() < input.dim() and var.shape == input.shape[:-1]
                else var
            )
        if v.dim() == input.dim() and [
            m for n, m in zip(input.shape, v.shape, strict=True) if n != m
        ] in ([], [1]):
            x, y = _as_residual(input, target)
            options = (eps, 0.0, HALF_LOG_2PI if full else 0.0)
            call = Call(_GAUSSIAN, options, 0, None, False, y, None, None, reduction, None, dtype)
            if (value := _try(call, x, v.expand_as(x) if reduction == "none" else v)) is not None:
                return value
    return F.gaussian_nll_loss(input, target, var, full, eps, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`, fused."""
    if (
        size_average is None
        and reduce is None
        and _fits((input, target), (target, weight, pos_weight))
        and target.shape == input.shape
    ):
        kernel, outputs = _BINARY, [input]
        if pos_weight is not None:
            kernel, outputs = _BINARY_WEIGHTED, [input, pos_weight.expand_as(input)]
        weights = None if weight is None else weight.expand_as(input)
        call = Call(
            kernel,
            (1.0,),
            0,
            None,
            False,
            target,
            weights,
            None,
            reduction,
            _count(reduction, input.numel()),
            _dtype(target),
        )
        if (value := _try(call, *outputs)) is not None:
            return value
    return F.binary_cross_entropy_with_logits(
        input, target, weight, size_average, reduce, reduction, pos_weight
    )
