"""Counts with extra zeros."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.calls import evaluate
from fusedloss._core.loss import Outputs
from fusedloss._core.spec import Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.outputs import expit
from fusedloss.losses.wrapping import Wrapper


@dataclass(frozen=True, repr=False)
class ZeroInflated(Wrapper):
    """The negative log-likelihood of counts that are either a certain 0, or drawn as a loss has it.

    The outputs are those of the wrapped loss, and then `zero_logit`, the log odds of a certain 0,
    which may broadcast to the target's shape. `parameters` gives the `mean` of all the counts, that
    `zero_probability`, and the wrapped loss's own, with its mean as `count_mean`.

    Parameters
    ----------
    loss : Loss
        `PoissonNLL` or `NegativeBinomialNLL`.

    Examples
    --------
    >>> import fusedloss as fl
    >>> loss, log_mean, zero_logit = fl.ZeroInflated(fl.PoissonNLL()), 1.0, 0.0
    >>> loss((log_mean, zero_logit), [0, 3], reduction="none").round(4).tolist()
    [0.6292, 2.2032]
    >>> loss.distribution((log_mean, zero_logit)).ppf([0.5, 0.9]).tolist()
    [0.0, 4.0]
    """

    _takes = "PoissonNLL or NegativeBinomialNLL"

    def _declare(self) -> Spec:
        spec = self._inner.spec
        if spec.target.kind != "count":
            raise self._refusal()
        outputs = (*spec.outputs, Output("zero_logit", link="logit", role="share"))
        return replace(spec, kernel=f"zero_inflated_{spec.kernel}", outputs=outputs)

    def _check_values(self, outputs: Outputs, samples: tuple[int, ...]) -> None:
        """All outputs are a distribution."""

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        own = self._inner._parameters(*outputs[:-1])
        mean = own["mean"] * expit(-outputs[-1])
        return own | {
            "mean": mean,
            "count_mean": own["mean"],
            "zero_probability": expit(outputs[-1]),
        }

    def _mode(self, *outputs: Array) -> Any:
        peak = self._inner._mode(*outputs[:-1])
        at_peak, at_zero = (
            evaluate(self, outputs, y, reduction="none", wrt=())[0]
            for y in (np.nan_to_num(peak), np.zeros_like(peak))
        )
        return np.where(at_zero <= at_peak, 0, peak)

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        from fusedloss.losses.mixed_distributions import ExtraZeros

        return ExtraZeros(self._inner._distribution(stats, *outputs[:-1]), outputs[-1])

    def _guess(self, sample: Sample) -> list[float]:
        """Half of the zeros are certain ones."""
        zeros = min(max(sample.mean(sample.y == 0) / 2, 1e-3), 0.5)
        shapes = [0.0] * (len(self.output_names) - 2)
        return [sample.log_mean() - np.log1p(-zeros), *shapes, np.log(zeros / (1 - zeros))]
