"""The beta distribution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import optional_positive
from fusedloss._core.spec import SHARE, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss
from fusedloss.losses.outputs import expit


@dataclass(frozen=True, kw_only=True, repr=False)
class BetaNLL(ElementwiseLoss):
    """The beta distribution's negative log-likelihood, for shares strictly between 0 and 1.

    The outputs are `logit_mean`, in the target's shape, and `log_concentration`, which may
    broadcast to it. The two shapes are the concentration times the mean and times 1 - mean.
    `parameters` gives `mean` and `concentration`.

    Parameters
    ----------
    concentration : float, optional
        Fixes the sum of the two shapes, and removes its output.

    Examples
    --------
    >>> import fusedloss as fl
    >>> loss = fl.BetaNLL(concentration=4)
    >>> round(loss([0.0, 0.0], [0.5, 0.1]), 4)
    0.1054
    >>> loss.distribution(0.0).var().round(4).item()
    0.05
    """

    concentration: float | None = option(None, optional_positive)
    _fixed_by = "concentration"

    def _declare(self) -> Spec:
        spec = Spec(
            kernel="beta",
            outputs=(
                Output("logit_mean", link="logit", role="location"),
                Output("log_concentration", link="log", role="shape"),
            ),
            target=SHARE,
        )
        return self._unless_fixed(spec)

    def _shapes(self, outputs: tuple[Array, ...]) -> tuple[Array, Array]:
        concentration = self._last_parameter(outputs)
        return concentration * expit(outputs[0]), concentration * expit(-outputs[0])

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        return {"mean": expit(outputs[0]), "concentration": self._last_parameter(outputs)}

    def _mode(self, *outputs: Array) -> Any:
        """If a shape is 1 or less, the peak is at the end that has the smaller one."""
        a, b = self._shapes(outputs)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(np.minimum(a, b) <= 1, a > b, (a - 1) / (a + b - 2))

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        return stats.beta(*self._shapes(outputs))

    def _initial(self, sample: Sample) -> list[float]:
        mean, rest = sample.mean(), sample.mean(1 - sample.y)
        by_moments = max(mean / sample.std() * rest / sample.std() - 1, 0.1)
        return self._refined(sample, [np.log(mean) - np.log(rest), np.log(by_moments)])
