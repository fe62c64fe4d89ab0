"""The categorical distribution."""

from __future__ import annotations

from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusedloss._core.arrays import Array, as_array
from fusedloss._core.loss import Loss, option
from fusedloss._core.options import fraction, integer, number, optional_positive, positive
from fusedloss._core.spec import CLASS, Spec
from fusedloss.losses.best_logits import ConstantLogits
from fusedloss.losses.class_counts import TargetReader
from fusedloss.losses.logits import LOGITS_OUTPUT, OfLogits


def checked_class_weights(name: str, value: Any) -> Array:
    if hasattr(value, "keys") or isinstance(value, set):
        raise TypeError(
            f"{name} must be a sequence in class order, not a {type(value).__name__}, whose order "
            f"may be another; pass [{name}[k] for k in range(classes)]"
        )
    weights = as_array(value, name).astype(np.float64)
    if weights.ndim != 1 or not weights.size:
        raise ValueError(
            f"{name} must have one number for each class, but has shape {weights.shape}"
        )
    for k in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise ValueError(f"{name} must be finite and not negative, but {name}[{k}] is {weights[k]}")
    return weights


def _class_weight(name: str, value: Any) -> tuple[float, ...] | None:
    return None if value is None else tuple(checked_class_weights(name, value).tolist())


@dataclass(frozen=True, kw_only=True, repr=False)
class Categorical(Loss):
    """The options of cross-entropy, whether the logits are given or come from a linear layer."""

    class_weight: ArrayLike | None = option(None, _class_weight)
    ignore_index: int = option(-100, integer)
    label_smoothing: float = option(0.0, fraction)
    temperature: float = option(1.0, positive)
    softcap: float | None = option(None, optional_positive)
    z_loss: float = option(0.0, number)
    focal_gamma: float = option(0.0, number)


@dataclass(frozen=True, kw_only=True, repr=False)
class CrossEntropy(Categorical, OfLogits):
    """Softmax cross-entropy of logits.

    The logits have K classes along `axis`, and one of -inf is a masked class. The target is class
    indices, in the logits' shape without that axis. If it is floating-point and has the logits'
    shape, it is probabilities.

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
        The target must then be class indices.
    axis : int, default -1
        The logits' axis of classes.

    Examples
    --------
    >>> import fusedloss as fl
    >>> logits = [[1.0, 3.0], [2.0, 1.0]]
    >>> value, grad = fl.CrossEntropy().value_and_grad(logits, [1, 0])
    >>> round(value, 4), grad.round(2).tolist()
    (0.2201, [[0.06, -0.06], [-0.13, 0.13]])
    >>> round(fl.CrossEntropy()(logits, [[0.25, 0.75], [1.0, 0.0]]), 4)
    0.4701
    """

    axis: int = option(-1, integer)

    def _declare(self) -> Spec:
        options = {item.name: getattr(self, item.name) for item in fields(Categorical)}
        options["softcap"] = self.softcap or 0  # the kernel's word for none
        unweighted = set(options["class_weight"] or [1]) == {1}
        return Spec(
            kernel="focal_cross_entropy" if self.focal_gamma else "cross_entropy",
            outputs=(LOGITS_OUTPUT,),
            target=CLASS._replace(ignore_index=self.ignore_index),
            options=options | {"axis": self.axis},
            likelihood=unweighted and not (self.label_smoothing or self.z_loss or self.focal_gamma),
            statistics_kernel="class_statistics",
            table_options={"axis": -1, "ignore_index": -100},
        )

    def initial_outputs(self, target: ArrayLike, sample_weight: ArrayLike | None = None) -> Array:
        """The constant logits with the least loss, such as a last layer's bias starts from.

        Parameters
        ----------
        target : array_like
            Class indices, which imply as many classes as `class_weight` has, or else as the
            highest needs. Or probabilities, with the classes along `axis`.
        sample_weight : array_like, optional
            As in a call of the loss.

        Returns
        -------
        ndarray of float64, shape (K,)
            A class that never occurs gets a logit that is very low, but finite.

        Raises
        ------
        ValueError
            If a table of whole floats could be labels as well as probabilities. One-hot rows are
            probabilities, and a vector of whole floats is labels.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.softmax(fl.CrossEntropy().initial_outputs([2, 0, 1, 2])).round(4).tolist()
        [0.25, 0.25, 0.5]
        """
        reader = TargetReader(
            by_rows=self,
            by_labels=CrossEntropy(class_weight=self.class_weight, ignore_index=self.ignore_index),
            axis=self.axis,
            classes=None if self.class_weight is None else np.size(self.class_weight),
        )
        counts, denominator = reader.read(as_array(target, "target"), sample_weight).counts()
        class_weight = np.asarray(1.0 if self.class_weight is None else self.class_weight)
        unit = float(class_weight.max()) or 1.0
        problem = ConstantLogits(
            counts=counts,
            class_weight=class_weight / unit,
            smoothing=self.label_smoothing,
            cap=self.softcap,
            z=self.z_loss * float(denominator / Fraction(unit)) if self.softcap else 0,
        )
        return problem.best(self.focal_gamma) * self.temperature
