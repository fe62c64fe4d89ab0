"""The Bernoulli distribution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import number
from fusedloss._core.spec import BINARY, Output, Spec
from fusedloss._fitting.constants import EPSILON, Sample
from fusedloss.losses.elementwise import ElementwiseLoss
from fusedloss.losses.outputs import expit


@dataclass(frozen=True, kw_only=True, repr=False)
class BinaryCrossEntropy(ElementwiseLoss):
    """Binary cross-entropy of a logit.

    The logit has the target's shape, or is a scalar. A target is any number in [0, 1].
    `parameters` gives the `probabilities` of a 1.

    Parameters
    ----------
    pos_weight : float, default 1.0
        Scales the positive term. It is no part of the mean's denominator.
    focal_gamma : float, default 0.0
        Multiplies the loss by (1 - p)^focal_gamma, where p is the probability of the target:
        y P(1) + (1 - y) P(0).

    Examples
    --------
    >>> import fusedloss as fl
    >>> loss = fl.BinaryCrossEntropy()
    >>> round(loss([2.0, -1.0], [1, 0]), 4)
    0.2201
    >>> loss.mode([2.0, -1.0]).tolist()
    [1, 0]
    """

    pos_weight: float = option(1.0, number)
    focal_gamma: float = option(0.0, number)

    def _declare(self) -> Spec:
        focal = {"focal_gamma": self.focal_gamma} if self.focal_gamma else {}
        return Spec(
            kernel="binary_focal" if focal else "binary_fixed",
            outputs=(Output("logit", link="logit", role="location"),),
            target=BINARY,
            options={"pos_weight": self.pos_weight, **focal},
            likelihood=self.pos_weight == 1 and not focal,
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        return {"probabilities": expit(outputs[0])}

    def _mode(self, *outputs: Array) -> Array:
        return (outputs[0] > 0).astype(np.intp)

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        from fusedloss.losses.scipy_families import bernoulli

        return bernoulli(outputs[0])

    def _initial(self, sample: Sample) -> list[float]:
        ones, zeros = sample.mean(), sample.mean(1 - sample.y)
        if not (ones and self.pos_weight):
            return [np.log(EPSILON)]
        if not zeros:
            return [-np.log(EPSILON) + max(np.log(self.pos_weight), 0)]
        plain = np.log(self.pos_weight) + np.log(ones) - np.log(zeros)
        if not self.focal_gamma:
            return [plain]
        return self._refined(sample, [plain / (1 + self.focal_gamma)])
