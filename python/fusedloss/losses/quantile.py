"""The pinball loss."""

from __future__ import annotations

from dataclasses import dataclass

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import strictly_between
from fusedloss._core.spec import REAL, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss


@dataclass(frozen=True, kw_only=True, repr=False)
class Quantile(ElementwiseLoss):
    """The pinball loss, which is least at a quantile.

    It is `level` times a shortfall of the output, and 1 - `level` times an excess. The output has
    the target's shape, or is a scalar. `parameters` gives it as `quantile`, and also as `mean`,
    which is what the estimators predict.

    Parameters
    ----------
    level : float, default 0.5
        Between 0 and 1.

    Examples
    --------
    >>> import fusedloss as fl
    >>> loss = fl.Quantile(level=0.75)
    >>> loss([0.0, 4.0], [2.0, 2.0], reduction="none").tolist()
    [1.5, 0.5]
    >>> loss.initial_outputs([1.0, 2.0, 3.0, 4.0, 5.0]).tolist()
    [4.0]
    """

    level: float = option(0.5, strictly_between(0, 1))

    def _declare(self) -> Spec:
        return Spec(
            kernel="quantile",
            outputs=(Output("quantile", link="identity", role="location"),),
            target=REAL,
            options={"level": self.level},
            likelihood=False,
            smooth=False,
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        quantile = outputs[0].copy()
        return {"mean": quantile, "quantile": quantile}

    def _initial(self, sample: Sample) -> list[float]:
        return list(sample.quantiles([self.level]))
