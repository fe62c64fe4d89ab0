"""Makes a causal language model from transformers compute its loss without its logits.

Such a model calls its head, may scale or cap the result, and hands that to `loss_function`. So its
own `forward` is run on a shallow copy in which those two are replaced, and whatever else it does,
such as adding a router's loss, stays. Nothing here names a family of models.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils.generic import ModelOutput

from fusedloss._core.pickling import PicklesByPublicName
from fusedloss.losses.linear import LinearCrossEntropy
from fusedloss.torch import Loss

__all__ = ["patch"]

Model = TypeVar("Model", bound=Module)

_IGNORED = -100
# Logits that no cap changes, and that any cap reaches.
_TINY, _HUGE = 2.0**-30, 2.0**40
# What the head gives in each call. The numbers show a scale or a cap that has changed since the
# model was patched, and the NaN shows any other term of the loss that reads the logits.
_TRACERS = [2.0**-10, 200.0, math.nan]


def patch(model: Model, precision: str | None = None) -> Model:
    """Make a causal language model compute its loss without ever holding the logits.

    Whenever `labels` are given, the loss then comes from `LinearCrossEntropy`, and `logits` is
    None. Calls without labels, and so `generate`, are unchanged, as are the weights and their
    names. The model's logit scale and softcap are found by running it.

    Parameters
    ----------
    model : transformers.PreTrainedModel
        On the CPU, with a `torch.nn.Linear` for its head. A module that wraps one, such as a PEFT
        model, will do too. It is changed in place.
    precision : {"highest", "high", "medium"}, optional
        As for `fusedloss.Linear`. Patching again replaces it.

    Returns
    -------
    transformers.PreTrainedModel
        `model` itself.

    Raises
    ------
    ValueError
        If a few tokens do not give the model's own loss. The model is then left as it was.

    Examples
    --------
    >>> import torch
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> from fusedloss.transformers import patch
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=24)).eval()
    >>> tokens = torch.tensor([[3, 1, 4, 1, 5]])
    >>> before = model(tokens, labels=tokens)
    >>> after = patch(model)(tokens, labels=tokens)
    >>> torch.allclose(after.loss, before.loss), after.logits
    (True, None)
    """
    LinearCrossEntropy(precision=precision)  # checks it
    modules = model.modules() if isinstance(model, Module) else ()
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"model must be a model from transformers, not {type(model).__name__}")
    modes = [(module, module.training) for module in inner.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            inner.forward = _checked_forward(inner, precision)
    except Exception as error:  # the model's own code may fail in any way on a stand-in
        raise ValueError(f"cannot patch this {type(inner).__name__}: {error}") from error
    finally:
        for module, mode in modes:
            module.training = mode
    return model


class PatchedForward(PicklesByPublicName):
    """A model's `forward`. It acts as a bound method, but is pickled along with the model."""

    _public_module = "fusedloss.transformers"

    def __init__(self, model: Any, head_name: str, criterion: Loss) -> None:
        self.model, self.head_name, self.criterion = model, head_name, criterion

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own. `Trainer` finds the names of the arguments through this."""
        own: Callable[..., Any] = type(self.model).forward.__get__(self.model)
        return own

    @property
    def __func__(self) -> Callable[..., Any]:
        """Not bound to this model. accelerate wraps it, and a copy must then run itself."""
        head_name, criterion = self.head_name, self.criterion

        @functools.wraps(type(self.model).forward)
        def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
            return PatchedForward(model, head_name, criterion)(*arguments, **keywords)

        return forward

    @property
    def __code__(self) -> CodeType:
        """`torch.export` names its program after this."""
        return self.__wrapped__.__code__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        labels = keywords.get("labels")
        if labels is None and len(arguments) > 1:
            bound = inspect.signature(self.__wrapped__).bind(*arguments, **keywords)
            labels = bound.arguments.get("labels")
        # The model may have changed since it was patched: moved to a GPU, say.
        can_fuse = labels is not None and not _obstacle(self.model, self.head_name)
        output = self.fused(*arguments, **keywords) if can_fuse else None
        return self.__wrapped__(*arguments, **keywords) if output is None else output

    def fused(self, *arguments: Any, **keywords: Any) -> Any:
        """The model's output, or None if the tracers show that its loss is not the fused one."""
        head, seen = self.model.get_submodule(self.head_name), {}
        tracers = torch.tensor(_TRACERS, dtype=torch.float32, device="cpu")

        def skip_head(hidden: Tensor) -> Tensor:
            seen["hidden"] = hidden
            return tracers.repeat(*hidden.shape[:-1], 1)

        def loss_function(logits: Tensor, labels: Tensor, *others: Any, **named: Any) -> Tensor:
            seen["logits"] = logits
            target, normalizer = _target_and_normalizer(labels, *others, **named)
            layer = seen["hidden"].flatten(0, -2), head.weight, head.bias
            value: Tensor = self.criterion(layer, target.flatten(), normalizer=normalizer)
            seen["was_nan"] = value.isnan()
            return value

        stand_in = _stand_in(self.model, self.head_name, skip_head, loss_function)
        output = type(self.model).forward(stand_in, *arguments, **keywords)
        if not torch.compiler.is_compiling():  # a graph cannot branch on them
            options, logits = self.criterion.loss.spec.options, seen["logits"]
            expected = _softened(tracers, options["temperature"], options["softcap"])
            rounding = max(4 * torch.finfo(logits.dtype).eps, 1e-5)
            is_as_probed = torch.allclose(logits.float(), expected, rounding, 0, equal_nan=True)
            if not is_as_probed or (output[0].isnan().any() and not seen["was_nan"]):
                return None
        if isinstance(output, ModelOutput):
            return type(output)(**{name: x for name, x in output.items() if name != "logits"})
        return tuple(None if x is seen["logits"] else x for x in output)


def _softened(logits: Tensor, temperature: Any, softcap: Any) -> Tensor:
    cooled: Tensor = logits / temperature
    return softcap * torch.tanh(cooled / softcap) if softcap else cooled


def _target_and_normalizer(
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Any = None,
    ignore_index: int = _IGNORED,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, Any]:
    """From the arguments of transformers' loss: the token that each position is to predict."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return torch.where(shift_labels == ignore_index, _IGNORED, shift_labels), num_items_in_batch


def _shallow_copy(module: Module) -> Any:
    """As `copy.copy` makes one, but in a way that `torch.compile` can follow."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__)
    return twin


def _stand_in(
    model: Any, head_name: str, head: Callable[..., Tensor], loss_function: Callable[..., Tensor]
) -> Any:
    """A model that shares all but these two functions. Other threads still see the original."""
    stand_in = module = _shallow_copy(model)
    for name in head_name.split("."):
        module._modules = {**module._modules, name: _shallow_copy(module._modules[name])}
        module = module._modules[name]
    module.forward = head
    stand_in.loss_function = loss_function
    return stand_in


def _obstacle(model: Any, head_name: str) -> str | None:
    head = model.get_submodule(head_name)
    if type(head).forward is not Linear.forward or "forward" in vars(head):
        kind = f"{type(head).__module__}.{type(head).__name__}"
        return f"its head is a {kind} that does more than a torch.nn.Linear"
    if head._forward_hooks or head._backward_hooks or head._backward_pre_hooks:
        return "its head has hooks, which would need the logits"
    for x in head.parameters():
        if type(x) not in (Tensor, Parameter) or not x.is_cpu or not x.is_floating_point():
            return f"its head holds a {type(x).__name__} of {x.dtype} on {x.device}"
    if model.loss_function is not ForCausalLMLoss:
        return "its loss_function is not that of a causal language model"
    return None


def _checked_forward(model: Any, precision: str | None) -> PatchedForward:
    head = model.get_output_embeddings()
    head_name = next((name for name, module in model.named_modules() if module is head), None)
    if head_name is None:
        raise ValueError("it has no head that gives logits for a vocabulary")
    if not isinstance(vars(model).get("forward"), PatchedForward | None):
        raise ValueError("its forward has been replaced; patch the model before wrapping it")
    if obstacle := _obstacle(model, head_name):
        raise ValueError(obstacle)

    tokens = torch.linspace(0, head.out_features // 2, 12, device="cpu").long().view(2, 6)
    labels = tokens.flip(1)
    labels[0, 2] = _IGNORED
    batch = {"input_ids": tokens, "labels": labels, "return_dict": True}
    loss = LinearCrossEntropy(precision=precision, **_scale_and_cap(model, head_name, batch))
    forward = PatchedForward(model, head_name, Loss(loss))
    own, fused = forward.__wrapped__(**batch), forward.fused(**batch)
    if fused is None:
        raise ValueError("its loss also reads the logits outside loss_function")
    # The model's own logits are rounded to the head's dtype.
    rounding = max(2 * torch.finfo(head.weight.dtype).eps, 1e-5) * own.logits.abs().max().item()
    if not math.isclose(fused.loss, own.loss, rel_tol=1e-5, abs_tol=rounding):
        raise ValueError(f"its loss is {own.loss:.6g}, and the fused one would be {fused.loss:.6g}")
    return forward


def _scale_and_cap(model: Any, head_name: str, batch: dict[str, Any]) -> dict[str, Any]:
    """What the model does to its head's results, as options of the loss.

    A new model's logits are too small to show a cap, so the head gives known ones of every size.
    """
    classes, found = model.get_submodule(head_name).out_features, []
    sizes = torch.tensor([_TINY, _HUGE, 0.5, -3, 10, -40, 200], dtype=torch.float64, device="cpu")
    given = sizes.repeat(classes)[:classes].expand(*batch["labels"].shape, classes)

    def loss_function(logits: Tensor, *others: Any, **named: Any) -> Tensor:
        found.append(logits.double())
        return logits.new_zeros(())

    stand_in = _stand_in(model, head_name, lambda hidden: given.clone(), loss_function)
    type(model).forward(stand_in, **batch)
    if len(found) != 1:
        raise ValueError("it does not take its loss from one call of loss_function")
    if found[0].shape == given.shape:
        at_tiny, at_huge = found[0][0, 0, :2].tolist()
        scale = at_tiny / _TINY
        cap = at_huge if at_huge < scale * _HUGE / 2 else None
        if scale > 0 and torch.allclose(found[0], _softened(given, 1 / scale, cap), 1e-5, 0):
            return {"temperature": 1 / scale, "softcap": cap}
    raise ValueError("it does more to its logits than to scale and cap them")
