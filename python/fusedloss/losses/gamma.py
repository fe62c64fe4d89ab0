"""The gamma distribution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import optional_positive
from fusedloss._core.spec import POSITIVE, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss


@dataclass(frozen=True, kw_only=True, repr=False)
class GammaNLL(ElementwiseLoss):
    """The gamma distribution's negative log-likelihood, for positive amounts.

    The outputs are `log_mean`, in the target's shape, and `log_shape`, which may broadcast to it.
    The variance is mean^2 / shape. `parameters` gives `mean` and `shape`.

    Parameters
    ----------
    shape : float, optional
        Fixes the shape, and removes its output.

    Examples
    --------
    >>> import fusedloss as fl
    >>> log_mean, log_shape = [0.0, 1.0], 0.0
    >>> round(fl.GammaNLL()((log_mean, log_shape), [1.0, 3.0]), 4)
    1.5518
    >>> round(fl.GammaNLL(shape=1)(log_mean, [1.0, 3.0]), 4)
    1.5518
    """

    shape: float | None = option(None, optional_positive)
    _fixed_by = "shape"

    def _declare(self) -> Spec:
        spec = Spec(
            kernel="gamma",
            outputs=(
                Output("log_mean", link="log", role="location"),
                Output("log_shape", link="log", role="shape"),
            ),
            target=POSITIVE,
        )
        return self._unless_fixed(spec)

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        return {"mean": np.exp(outputs[0]), "shape": self._last_parameter(outputs)}

    def _mode(self, *outputs: Array) -> Any:
        return self._skewed_peak(outputs)

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        shape = self._last_parameter(outputs)
        return stats.gamma(shape, scale=np.exp(outputs[0] - np.log(shape)))

    def _initial(self, sample: Sample) -> list[float]:
        if self.shape is not None:
            return [sample.log_mean()]
        return self._refined(sample, [sample.log_mean(), 2 * np.log(sample.mean() / sample.std())])
