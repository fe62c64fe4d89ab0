"""The log-normal distribution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import optional_positive
from fusedloss._core.spec import POSITIVE, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss, LocationScale


@dataclass(frozen=True, kw_only=True, repr=False)
class LogNormalNLL(ElementwiseLoss):
    """The negative log-likelihood of a positive amount whose logarithm is Gaussian.

    The outputs are that Gaussian's mean, `log_median`, in the target's shape, and `log_sigma`,
    which may broadcast to it. `parameters` gives `mean`, `median` and `sigma`.

    Parameters
    ----------
    sigma : float, optional
        Fixes the standard deviation of the logarithm, and removes its output.

    Examples
    --------
    >>> import fusedloss as fl
    >>> log_median, log_sigma = [0.0, 0.0], 0.0
    >>> round(fl.LogNormalNLL()((log_median, log_sigma), [1.0, 2.0]), 4)
    1.3856
    >>> fl.LogNormalNLL(sigma=1).parameters(0.0)["mean"].round(4).item()
    1.6487
    """

    sigma: float | None = option(None, optional_positive)
    _fixed_by = "sigma"

    def _as_location_scale(self) -> LocationScale:
        return LocationScale("log_normal", self.sigma)

    def _declare(self) -> Spec:
        outputs = (
            Output("log_median", link="log", role="location"),
            Output("log_sigma", link="log", role="spread"),
        )
        spec = Spec(kernel="log_normal", outputs=outputs, target=POSITIVE)
        return self._as_location_scale().for_kernel(spec)

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        sigma = self._last_parameter(outputs)
        mean = np.exp(outputs[0] + sigma**2 / 2)
        return {"mean": mean, "median": np.exp(outputs[0]), "sigma": sigma}

    def _mode(self, *outputs: Array) -> Any:
        return np.exp(outputs[0] - self._last_parameter(outputs) ** 2)

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        return stats.lognorm(self._last_parameter(outputs), scale=np.exp(outputs[0]))

    def _initial(self, sample: Sample) -> list[float]:
        logs = sample.of_values(np.log(sample.y))
        return [logs.mean(), np.log(logs.std())][: len(self.output_names)]
