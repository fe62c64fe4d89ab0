"""Tweedie's deviance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import strictly_between
from fusedloss._core.spec import NON_NEGATIVE, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss

_ENDS = "; PoissonNLL and GammaNLL(shape=1) have the minima of the two ends"


@dataclass(frozen=True, kw_only=True, repr=False)
class TweedieDeviance(ElementwiseLoss):
    """Tweedie's unit deviance, for amounts that are often exactly 0, such as a policy's claims.

    It is scikit-learn's. The log mean has the target's shape, or is a scalar. `parameters` and
    `mode` give the `mean`. A deviance leaves the dispersion out, so it has no `distribution`.

    Parameters
    ----------
    power : float, default 1.5
        Between 1 and 2. The variance is proportional to the mean to this power.

    Examples
    --------
    >>> import fusedloss as fl
    >>> fl.TweedieDeviance()([0.0, 0.0, 0.0], [0.0, 1.0, 9.0], reduction="none").tolist()
    [4.0, 0.0, 16.0]
    """

    power: float = option(1.5, strictly_between(1, 2, _ENDS))

    def _declare(self) -> Spec:
        return Spec(
            kernel="tweedie",
            outputs=(Output("log_mean", link="log", role="location"),),
            target=NON_NEGATIVE,
            options={"power": self.power},
            likelihood=False,
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        return {"mean": np.exp(outputs[0])}

    def _mode(self, *outputs: Array) -> Any:
        return np.exp(outputs[0])

    def _initial(self, sample: Sample) -> list[float]:
        return [sample.log_mean()]
