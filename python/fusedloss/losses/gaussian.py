"""A Gaussian of fixed variance, and the squared error that it leads to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import positive
from fusedloss._core.spec import REAL, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss, LocationScale


@dataclass(frozen=True, kw_only=True, repr=False)
class MSE(ElementwiseLoss):
    """The squared error, with no factor of 1/2.

    The prediction has the target's shape, or is a scalar. `parameters` gives it as the `mean`.

    Examples
    --------
    >>> import fusedloss as fl
    >>> value, grad = fl.MSE().value_and_grad([1.0, 4.0], [1.0, 2.0])
    >>> value, grad.tolist()
    (2.0, [0.0, 2.0])
    """

    def _declare(self) -> Spec:
        return Spec(
            kernel="squared_error",
            outputs=(Output("prediction", link="identity", role="location"),),
            target=REAL,
            options={"curvature": 2, "constant": 0},
            likelihood=False,
            least_squares=True,
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        return {"mean": outputs[0].copy()}

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        raise self._undefined("variance, and so no distribution; GaussianNLL has both")

    def _initial(self, sample: Sample) -> list[float]:
        return [sample.mean()]


@dataclass(frozen=True, kw_only=True, repr=False)
class GaussianNLL(ElementwiseLoss):
    """The negative log-likelihood of a Gaussian with a predicted mean and a fixed variance.

    The mean has the target's shape, or is a scalar. `parameters` gives `mean` and `variance`.

    Parameters
    ----------
    variance : float, default 1.0
        Positive. To predict it, use `HeteroscedasticNLL`.

    Examples
    --------
    >>> import fusedloss as fl
    >>> round(fl.GaussianNLL(variance=4)([1.0, 4.0], [1.0, 2.0]), 4)
    1.8621
    """

    variance: float = option(1.0, positive)

    def _declare(self) -> Spec:
        constant = (math.log(2 * math.pi) + math.log(self.variance)) / 2
        return Spec(
            kernel="squared_error",
            outputs=(Output("mean", link="identity", role="location"),),
            target=REAL,
            options={"curvature": 1 / self.variance, "constant": constant},
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        return {"mean": outputs[0].copy(), "variance": np.full_like(outputs[0], self.variance)}

    def _as_location_scale(self) -> LocationScale:
        return LocationScale("gaussian", math.sqrt(self.variance))

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        return stats.norm(outputs[0], np.full_like(outputs[0], math.sqrt(self.variance)))

    def _initial(self, sample: Sample) -> list[float]:
        return [sample.mean()]
