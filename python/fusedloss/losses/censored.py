"""A likelihood of values that are known only to lie between two bounds."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fusedloss._core.spec import Interval, Spec, Target
from fusedloss._fitting.constants import Sample
from fusedloss.losses.wrapping import Wrapper


@dataclass(frozen=True, repr=False)
class Censored(Wrapper):
    """Minus the log probability that a value lies between two bounds.

    The target has a last axis of length 2: the lower bound and the upper. Equal bounds are an exact
    observation, which has the wrapped loss. An infinite bound is open, and so is a lower bound of 0
    for a positive amount. The outputs and the predictions are those of the wrapped loss.

    Parameters
    ----------
    loss : Loss
        `GaussianNLL`, `HeteroscedasticNLL`, `LaplaceNLL`, `LogNormalNLL` or `WeibullNLL`.

    Examples
    --------
    A part that failed at time 1, and one that still worked at time 3:

    >>> import numpy as np
    >>> import fusedloss as fl
    >>> loss, bounds = fl.Censored(fl.WeibullNLL(shape=1)), [[1, 1], [3, np.inf]]
    >>> loss(0.0, bounds, reduction="none").round(4).tolist()
    [1.0, 3.0]
    >>> np.exp(loss.initial_outputs(bounds)).round(4).tolist()  # the mean life
    [4.0]
    """

    _takes = "GaussianNLL, HeteroscedasticNLL, LaplaceNLL, LogNormalNLL or WeibullNLL"

    def _declare(self) -> Spec:
        family, spec = self._family(), self.loss.spec
        target = Target("interval", Interval(spec.target.support.low), columns=2)
        return family.for_kernel(replace(spec, target=target), "censored_")

    def _guess(self, sample: Sample) -> list[float]:
        """As if each closed bound had been observed."""
        is_closed = (sample.target > self.spec.target.support.low) & (sample.target < np.inf)
        bounds = np.where(is_closed, sample.target, sample.y[:, None])
        return self._inner._initial(Sample.of(bounds, sample.weights))
