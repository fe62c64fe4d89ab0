"""The continuous ranked probability score."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusedloss._core.spec import Spec
from fusedloss.losses.wrapping import Wrapper


@dataclass(frozen=True, repr=False)
class CRPS(Wrapper):
    """The continuous ranked probability score of the distribution that a loss predicts.

    It is the integral of (F(t) - [t >= y])^2, for the distribution function F. So it has the
    target's units, tends to the absolute error as the spread shrinks, and minds an outlier less
    than a likelihood does. The outputs, the target and the predictions are those of the wrapped
    loss.

    Parameters
    ----------
    loss : Loss
        `GaussianNLL`, `HeteroscedasticNLL`, `LaplaceNLL` or `LogNormalNLL`.

    Examples
    --------
    >>> import fusedloss as fl
    >>> score = fl.CRPS(fl.HeteroscedasticNLL(spread="std"))
    >>> score((0.0, [1.0, 1e-9]), [2.0, 2.0], reduction="none").round(4).tolist()
    [1.4528, 2.0]
    """

    _takes = "GaussianNLL, HeteroscedasticNLL, LaplaceNLL or LogNormalNLL"

    def _declare(self) -> Spec:
        family, spec = self._family(), self.loss.spec
        if family.family == "weibull":
            raise self._refusal()
        is_sharp = family.fixed_scale is not None
        return family.for_kernel(
            replace(spec, likelihood=False, smooth=True, sharp=is_sharp), "crps_"
        )
