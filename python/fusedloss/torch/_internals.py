"""Every use of something that torch keeps private, each with its reason."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fusedloss import _fusedloss

Function = TypeVar("Function")

# The kernels run on torch's threads. The launcher is part of torch's stable C interface, so the
# build needs no torch, and the extension module is the way to the library that exports it.
# Windows looks for a symbol in the named library alone.
_library = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
_launcher = ctypes.CDLL(_library).torch_parallel_for
_fusedloss.set_torch_launcher(ctypes.cast(_launcher, ctypes.c_void_p).value or 0)

# What `torch.export` and `make_fx` put in the place of an ordinary tensor. Every other subclass
# has rules of its own, and no public test tells the two kinds apart.
TRACER_TYPES = (FakeTensor, FunctionalTensor)

# Whether this backward pass has `retain_graph`. If not, a saved gradient can be given away.
graph_is_kept = torch._C._autograd._get_current_graph_task_keep_graph

# Called with False, it gives the hooks that checkpointing or offloading has set, or else None.
# A tensor that went past them would keep the memory that they are there to free.
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks

# `torch.library.register_autograd` drops a forward-mode tangent silently, and cannot pass a call
# on to other operators. So ours has its own autograd kernel, which reaches the next one with this.
below_autograd = torch._C._AutoDispatchBelowAutograd

# Tells a tracer that a condition on lengths holds, and has the graph check it. It is documented,
# despite its name.
assume: Callable[[Any], None] = torch._check

# The dispatch key that comes before all of `torch.func`. The public hook is for `vmap` alone.
TORCH_FUNC_KEY = "FuncTorchDynamicLayerFrontMode"

# The key for a batch of upstream gradients, which a compiled backward pass hands to the operator.
BATCHED_BACKWARD_KEY = "Batched"

# Steps out of every `torch.func` transform, for a call that none of them has an operand in.
outside_torch_func = temporarily_clear_interpreter_stack

# torch has no public test for `torch.func`, nor for the other states that follow.
in_torch_func = _are_functorch_transforms_active


def transform_in_force() -> str | None:
    """The family of transforms that would be blind to a kernel, if one is at work."""
    if _are_functorch_transforms_active():
        return "torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return "torch.jit.trace" if torch.jit.is_tracing() else None  # type: ignore[attr-defined,no-untyped-call]


def may_be_recomputed_untransformed(operands: Sequence[Tensor]) -> bool:
    """Whether checkpointing may repeat this call, and no transform has one of its operands.

    The repetition runs under whatever transforms the backward pass does. It must save the same
    tensors, so the operands alone have to decide whether a kernel runs.
    """
    if not saved_tensor_hooks(False) or _is_tracing():
        return False
    return not any(
        torch._C._functorch.is_functorch_wrapped_tensor(x)
        or forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]
        for x in operands
    )


def below_autocast() -> Any:
    """A context for an autocast rule. The public `register_autocast` can only cast the inputs."""
    return torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    )


def is_plain_eager() -> bool:
    """Whether nothing traces or transforms the operators that run now."""
    return not (
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or _len_torch_dispatch_stack()
        # A default device is such a mode too, and changes nothing here.
        or (_is_torch_function_mode_enabled() and _traces_before_dispatch())
    )


def _traces_before_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


# Whether an upstream gradient is a whole batch of them, as with `is_grads_batched=True`.
is_batched = torch._C._functorch.is_legacy_batchedtensor


def dispatches_itself(tensor: Tensor) -> bool:
    """Whether this is a subclass, such as DTensor, that gives each operator its own meaning."""
    kind = type(tensor)
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and kind not in TRACER_TYPES


def versions(operands: Sequence[Any]) -> list[int]:
    """How often each tensor has been changed in place, and 0 for anything else.

    `save_for_backward` would check that in every backward pass, even one that does not read it.
    """
    try:
        return [getattr(x, "_version", 0) for x in operands]
    except RuntimeError:  # an inference tensor keeps no count
        return [
            x._version if isinstance(x, Tensor) and not x.is_inference() else 0 for x in operands
        ]


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would take a second to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def direct_apply(function: Any) -> Callable[..., Tensor]:
    """An autograd function's `apply`, without torch's Python wrappers in either direction.

    They take microseconds, for cases that `is_plain_eager` has ruled out.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]
