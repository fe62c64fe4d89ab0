"""The Laplace distribution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import optional_positive
from fusedloss._core.spec import REAL, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss, LocationScale


@dataclass(frozen=True, kw_only=True, repr=False)
class LaplaceNLL(ElementwiseLoss):
    """The Laplace distribution's negative log-likelihood: the absolute error over a scale.

    The outputs are `location`, in the target's shape, and `log_scale`, which may broadcast to it.
    `parameters` gives `mean`, `location` and `scale`.

    Parameters
    ----------
    scale : float, optional
        Fixes the scale, and removes its output.

    Examples
    --------
    >>> import fusedloss as fl
    >>> location, log_scale = [1.0, 4.0], 0.0
    >>> round(fl.LaplaceNLL()((location, log_scale), [1.0, 2.0]), 4)
    1.6931
    >>> fl.LaplaceNLL(scale=1).initial_outputs([1.0, 2.0, 100.0]).tolist()
    [2.0]
    """

    scale: float | None = option(None, optional_positive)
    _fixed_by = "scale"

    def _declare(self) -> Spec:
        spec = Spec(
            kernel="laplace",
            outputs=(
                Output("location", link="identity", role="location"),
                Output("log_scale", link="log", role="spread"),
            ),
            target=REAL,
            smooth=False,
        )
        return self._unless_fixed(spec)

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        location = outputs[0].copy()
        return {"mean": location, "location": location, "scale": self._last_parameter(outputs)}

    def _as_location_scale(self) -> LocationScale:
        return LocationScale("laplace", self.scale)

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        return stats.laplace(outputs[0], self._last_parameter(outputs))

    def _initial(self, sample: Sample) -> list[float]:
        median = sample.median()
        scale = sample.or_least_spread(sample.mean(np.abs(sample.y - median)))
        return [median, np.log(scale)][: len(self.output_names)]
