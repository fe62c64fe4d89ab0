"""The Weibull distribution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import optional_positive
from fusedloss._core.softmax import logsumexp
from fusedloss._core.spec import POSITIVE, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss._programs.evaluate import evaluate
from fusedloss.losses.elementwise import ElementwiseLoss, LocationScale

# log Gamma(1 + 1 / x) in a formula's operations, since NumPy has no such function.
_LOG_MEAN_FACTOR = (
    ("input", 1),
    ("constant", "0x1p0"),
    ("divide", 1, 0),
    ("add", 1, 2),
    ("gammaln", 3),
)


@dataclass(frozen=True, kw_only=True, repr=False)
class WeibullNLL(ElementwiseLoss):
    """The Weibull distribution's negative log-likelihood, for lifetimes and strengths.

    The probability of a value above y is exp(-(y / scale)^shape). The outputs are `log_scale`, in
    the target's shape, and `log_shape`, which may broadcast to it. `parameters` gives `mean`,
    `scale` and `shape`.

    Parameters
    ----------
    shape : float, optional
        Fixes the shape, and removes its output. 1 gives the exponential distribution.

    Examples
    --------
    >>> import fusedloss as fl
    >>> log_scale, log_shape = [0.0, 0.0], 0.0
    >>> round(fl.WeibullNLL()((log_scale, log_shape), [1.0, 2.0]), 4)
    1.5
    >>> fl.WeibullNLL(shape=2).parameters(0.0)["mean"].round(4).item()
    0.8862
    """

    shape: float | None = option(None, optional_positive)
    _fixed_by = "shape"

    def _as_location_scale(self) -> LocationScale:
        """Of the target's logarithm."""
        return LocationScale("weibull", self.shape and 1 / self.shape)

    def _declare(self) -> Spec:
        outputs = (
            Output("log_scale", link="log", role="location"),
            Output("log_shape", link="log", role="shape"),
        )
        spec = Spec(kernel="weibull", outputs=outputs, target=POSITIVE)
        return self._as_location_scale().for_kernel(spec)

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        shape = self._last_parameter(outputs)
        mean = np.exp(outputs[0] + evaluate(_LOG_MEAN_FACTOR, (np.asarray(shape),)))
        return {"mean": mean, "scale": np.exp(outputs[0]), "shape": shape}

    def _mode(self, *outputs: Array) -> Any:
        shape = np.maximum(self._last_parameter(outputs), 1)
        with np.errstate(divide="ignore"):
            return np.exp(outputs[0] + np.log1p(-1 / shape) / shape)

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        return stats.weibull_min(self._last_parameter(outputs), scale=np.exp(outputs[0]))

    def _initial(self, sample: Sample) -> list[float]:
        logs = sample.of_values(np.log(sample.y))
        shape = self.shape or np.pi / np.sqrt(6) / logs.std()
        log_scale = float(logsumexp(shape * logs.y + np.log(logs.weights))) / shape
        guess = [log_scale, np.log(shape)][: len(self.output_names)]
        return guess if self.shape or np.ptp(sample.y) == 0 else self._refined(sample, guess)
