"""Any loss as a `torch.nn.Module`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

import fusedloss
from fusedloss._core.calls import check_loss
from fusedloss._core.loss import Reduction
from fusedloss._core.pickling import PicklesByPublicName
from fusedloss.torch import _eager, _operator
from fusedloss.torch._internals import is_plain_eager, transform_in_force
from fusedloss.torch._losses import from_text
from fusedloss.torch._operands import as_call
from fusedloss.torch._portable import PortableLoss, by_spec
from fusedloss.torch._tensors import UnreadableError
from fusedloss.torch._twins import refusal


def _compute(loss: PortableLoss, outputs: Any, target: Any, **keywords: Any) -> Tensor:
    is_eager = is_plain_eager()
    if not is_eager and (family := transform_in_force()):
        raise refusal(family)
    call = as_call(loss, outputs, target, **keywords)
    if is_eager:
        try:
            return _eager.apply(call)
        except UnreadableError:
            pass  # the dispatcher may yet make it an ordinary tensor, as it does a subclass
    return _operator.apply(call)


@torch.fx.wrap
def _in_fx_graph(text: str, outputs: Any, target: Any, **keywords: Any) -> Tensor:
    """One node of a symbolic trace, which knows nothing of its arguments until it runs."""
    return _compute(from_text(text), outputs, target, **keywords)


class Loss(PicklesByPublicName, torch.nn.Module):
    """Any fusedloss loss as a module on CPU tensors, with that loss's rules and not torch's.

    It supports `backward()`, autocast, checkpointing, `torch.compile` and `torch.export`. Under a
    transform that it does not support, such as `torch.func`, it raises a `RuntimeError`. Only the
    outputs get gradients.

    Parameters
    ----------
    loss : fusedloss.Loss
        A built-in loss, or one from `fusedloss.from_formula`.
    reduction : {"mean", "sum", "none"}, default "mean"
        `"mean"` divides the weighted sum by the total weight. `"none"` gives one loss a sample.

    Examples
    --------
    >>> import torch
    >>> import fusedloss as fl
    >>> from fusedloss.torch import Loss
    >>> log_mean = torch.zeros(2, requires_grad=True)
    >>> Loss(fl.PoissonNLL())(log_mean, torch.tensor([0, 3])).backward()
    >>> [round(x, 4) for x in log_mean.grad.tolist()]
    [0.5, -1.0]
    """

    _public_module = "fusedloss.torch"

    def __init__(self, loss: fusedloss.Loss, reduction: Reduction = "mean") -> None:
        super().__init__()
        check_loss(loss, reduction)
        self.loss = loss
        self.reduction = reduction

    @property
    def loss(self) -> fusedloss.Loss:
        """The loss that the module computes. It may be replaced.

        Returns
        -------
        fusedloss.Loss

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.torch import Loss
        >>> criterion = Loss(fl.MSE())
        >>> criterion.loss = fl.LaplaceNLL(scale=2)
        >>> criterion.loss
        LaplaceNLL(scale=2.0)
        """
        return self._portable.loss

    @loss.setter
    def loss(self, loss: fusedloss.Loss) -> None:
        check_loss(loss)
        self._portable = by_spec(loss)

    def forward(
        self, outputs: Any, target: Any, sample_weight: Any = None, normalizer: Any = None
    ) -> Tensor:
        """The loss of a batch.

        Parameters
        ----------
        outputs : Tensor or tuple of Tensor
            What the model predicts, in the shapes that the loss takes. A loss with P outputs takes
            a tuple of P tensors, or one tensor of shape `(..., P)`.
        target : Tensor or array_like
            What was observed, with an entry for each sample. For `Linear(KLDivergence())`, the
            teacher's layer as a tuple.
        sample_weight : Tensor or array_like, optional
            Has the samples' leading axes, or all of their axes with some of length 1. A sample
            whose weight is 0 is masked.
        normalizer : float or scalar Tensor, optional
            What `"mean"` divides by, in place of the total weight. With 0, the value and the
            gradient are 0.

        Returns
        -------
        Tensor
            A scalar, or with `reduction="none"` the samples' shape. It is float64 if an output or
            a regression target is, and otherwise float32.

        Examples
        --------
        >>> import torch
        >>> import fusedloss as fl
        >>> from fusedloss.torch import Loss
        >>> prediction, target = torch.tensor([1.0, 3.0]), torch.zeros(2)
        >>> Loss(fl.MSE(), "none")(prediction, target, sample_weight=[2, 1]).tolist()
        [2.0, 9.0]
        """
        keywords = {
            "sample_weight": sample_weight,
            "normalizer": normalizer,
            "reduction": self.reduction,
        }
        for x in (*(outputs if isinstance(outputs, tuple) else [outputs]), target):
            if isinstance(x, Proxy):
                return _in_fx_graph(self._portable.text, outputs, target, **keywords)
        return _compute(self._portable, outputs, target, **keywords)

    def extra_repr(self) -> str:
        """The arguments that the module's `repr` shows.

        Returns
        -------
        str

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.torch import Loss
        >>> Loss(fl.MSE(), "sum").extra_repr()
        "MSE(), reduction='sum'"
        """
        return f"{self.loss!r}, reduction={self.reduction!r}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_portable"]
        return {**state, "loss": self.loss}

    def __setstate__(self, state: dict[str, Any]) -> None:
        others = {name: value for name, value in state.items() if name != "loss"}
        super().__setstate__(others)  # type: ignore[no-untyped-call]
        self.loss = state["loss"]
