"""A loss fused with the linear layer before it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusedloss._core.arrays import Array, stand_in
from fusedloss._core.calls import check_loss, plan, takes_one_array
from fusedloss._core.layer import Layer
from fusedloss._core.loss import Loss, Outputs, option
from fusedloss._core.spec import Spec
from fusedloss.losses.cross_entropy import Categorical, CrossEntropy


def _precision(name: str, value: Any) -> str | None:
    if value is not None and value not in ("highest", "high", "medium"):
        raise ValueError(f"{name} must be 'highest', 'high', 'medium' or None, not {value!r}")
    return None if value is None else str(value)


class AfterLayer(Loss):
    """What both spellings share."""

    precision: str | None

    @property
    def _inner(self) -> Loss:
        """The loss of the layer's outputs."""
        raise NotImplementedError

    def _declare(self) -> Spec:
        return self._inner.spec.after_layer(self.precision)

    def _layer(self, outputs: Outputs, dtype: str | None = None) -> tuple[Layer, tuple[int, ...]]:
        """And the shape of the samples."""
        layout = plan(self, outputs)
        return Layer.of(self.spec, outputs, dtype or layout.value_dtype), layout.samples

    def _inner_outputs(self, outputs: Outputs, dtype: str | None = None) -> Any:
        layer, samples = self._layer(outputs, dtype)
        table = layer.outputs()
        table = table.reshape(*samples, table.shape[1])
        return (
            table
            if self.spec.target.has_classes
            else tuple(table[..., p] for p in range(table.shape[-1]))
        )

    def parameters(self, outputs: Outputs) -> dict[str, Array]:
        """The parameters that the loss gives for the layer's outputs.

        Parameters
        ----------
        outputs : tuple of array_like
            As in a call of the loss.

        Returns
        -------
        dict of ndarray
            For classes, `probabilities` of shape `(..., K)`, which take the memory that the loss
            itself avoids.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.Linear(fl.MSE()).parameters(([[1.0, 3.0]], [[2.0, 1.0]], [0.5]))["mean"].tolist()
        [5.5]
        """
        return self._inner.parameters(self._inner_outputs(outputs))

    def distribution(self, outputs: Outputs) -> Any:
        """The distribution that the loss gives for the layer's outputs, in float64.

        Parameters
        ----------
        outputs : tuple of array_like
            As in a call of the loss.

        Returns
        -------
        frozen distribution of `scipy.stats`

        Examples
        --------
        >>> import fusedloss as fl
        >>> layer = [[0.0], [1.0]], [[2.0]]
        >>> fl.Linear(fl.PoissonNLL()).distribution(layer).mean().round(2).tolist()
        [1.0, 7.39]
        """
        return self._inner.distribution(self._inner_outputs(outputs, "float64"))

    def mode(self, outputs: Outputs) -> Any:
        """The peak of the predicted distribution. A class is found without holding the logits.

        Parameters
        ----------
        outputs : tuple of array_like
            As in a call of the loss.

        Returns
        -------
        ndarray, shape (...)
            For classes, the likeliest one, and the lowest on a tie.

        Examples
        --------
        >>> import fusedloss as fl
        >>> hidden, weight = [[1.0, 3.0], [2.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]]
        >>> fl.LinearCrossEntropy().mode((hidden, weight)).tolist()
        [1, 0]
        """
        if not self.spec.target.has_classes:
            return self._inner.mode(self._inner_outputs(outputs))
        any_labels = stand_in(plan(self, outputs).samples, np.int8)
        found = _classifier(self.precision).statistics(outputs, any_labels, ["mode"])
        return found["mode"][()]

    def grad_and_hess(
        self,
        outputs: Outputs,
        target: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        out: tuple[Any, Any] | None = None,
    ) -> tuple[Any, Any]:
        """Not defined: every sample shares the weight.

        Parameters
        ----------
        outputs, target, sample_weight, out
            As for any loss.

        Raises
        ------
        NotImplementedError
            Always.

        Examples
        --------
        `CrossEntropy` has the curvature for each logit:

        >>> import numpy as np
        >>> import fusedloss as fl
        >>> hidden, weight = np.ones((1, 3)), np.ones((2, 3))
        >>> fl.CrossEntropy().grad_and_hess(hidden @ weight.T, [0])[1].round(4).tolist()
        [[0.25, 0.25]]
        """
        raise self._undefined("gradient for each sample, because they all share the weight")


@dataclass(frozen=True, repr=False)
class Linear(AfterLayer):
    """A loss of `X @ weight.T + bias`, in one pass over X and without ever holding that product.

    The outputs are a tuple `(X, weight)`, `(X, weight, bias)` or `(X, weight, bias, offset)`.

    - X is `(..., D)`, or a SciPy sparse matrix, whose gradient is None.
    - `weight` is `(P, D)`, with a row for each of the loss's outputs or classes. For a loss of
      independent samples it may have fewer, and the later outputs are then their bias alone.
    - `bias` is `(P,)`, or None for zeros.
    - `offset` has a number for each sample, and is added to the first output. Classes take none.

    `wrt=(1, 2)` skips the gradient of X, which is as large as X.

    Parameters
    ----------
    loss : Loss
        A loss of independent samples, formulas included, `CrossEntropy` with labels, or
        `KLDivergence`, whose target is then the teacher's layer: `(X, weight)` or
        `(X, weight, bias)`, of any width.
    precision : {"highest", "high", "medium"}, optional
        The error that a float32 cross-entropy with many classes may have. `"highest"` multiplies
        in floating point. `"high"` may screen the classes in 16-bit integers, for at most twice
        float32's error. `"medium"` may use 8 bits, for an error of about 1e-3 in a sample's loss;
        its gradient is that of `"high"`. By default, `"high"` for a 16-bit weight, and otherwise
        `"highest"`.

    Examples
    --------
    >>> import fusedloss as fl
    >>> X, weight, bias = [[1.0, 0.0], [1.0, 2.0]], [[0.0, 0.0]], [0.0]
    >>> loss = fl.Linear(fl.PoissonNLL())
    >>> value, grads = loss.value_and_grad((X, weight, bias), [0, 3], wrt=(1, 2))
    >>> round(value, 4), grads[1].round(4).tolist(), grads[2].round(4).tolist()
    (1.8959, [[-0.5, -2.0]], [-0.5])
    """

    loss: Loss
    precision: str | None = field(default=None, kw_only=True, metadata={"check": _precision})

    @property
    def _inner(self) -> Loss:
        return self.loss

    def _declare(self) -> Spec:
        check_loss(self.loss)
        if not takes_one_array(self.loss):
            raise TypeError(
                f"Linear cannot feed {self.loss!r}, whose outputs are not one row a sample"
            )
        if self.loss.spec.options.get("axis", -1) != -1:
            raise ValueError("Linear puts the classes on the last axis, so the loss needs axis=-1")
        return super()._declare()


@dataclass(frozen=True, kw_only=True, repr=False)
class LinearCrossEntropy(AfterLayer, Categorical):
    """`CrossEntropy` of `hidden @ weight.T + bias`, without ever holding all those logits.

    It is short for `Linear(CrossEntropy(...))`.

    The outputs are a tuple: hidden `(..., D)`, weight `(K, D)` and, optionally, bias `(K,)`. The
    target is class indices of shape `(...)`. `wrt=(0,)` skips the gradient of a frozen weight.

    Parameters
    ----------
    class_weight : array_like, shape (K,), optional
        Scales each class's term, and counts in the mean's denominator.
    ignore_index : int, default -100
        The label that masks a sample.
    label_smoothing : float, default 0.0
        The share of the target that is spread evenly over the unmasked classes.
    temperature : float, default 1.0
        Divides the logits.
    softcap : float, optional
        Then maps them to `softcap * tanh(x / softcap)`.
    z_loss : float, default 0.0
        Adds this multiple of the squared log-sum-exp.
    focal_gamma : float, default 0.0
        Multiplies the cross-entropy by (1 - p)^focal_gamma, where p is the label's probability.
    precision : {"highest", "high", "medium"}, optional
        As for `Linear`.

    Examples
    --------
    >>> import fusedloss as fl
    >>> hidden, weight = [[1.0, 3.0], [2.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]]
    >>> value, grads = fl.LinearCrossEntropy().value_and_grad((hidden, weight), [1, 0])
    >>> round(value, 4), [grad.shape for grad in grads]
    (0.2201, [(2, 2), (2, 2)])
    """

    precision: str | None = option(None, _precision)

    @property
    def _inner(self) -> Loss:
        return CrossEntropy(**{item.name: getattr(self, item.name) for item in fields(Categorical)})


@cache
def _classifier(precision: str | None) -> Loss:
    return LinearCrossEntropy(precision=precision)
