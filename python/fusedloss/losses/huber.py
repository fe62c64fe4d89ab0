"""Huber's loss."""

from __future__ import annotations

from dataclasses import dataclass

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import positive
from fusedloss._core.spec import REAL, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss


@dataclass(frozen=True, kw_only=True, repr=False)
class Huber(ElementwiseLoss):
    """Half the squared error up to `delta`, and linear beyond it, so that an outlier counts less.

    The prediction has the target's shape, or is a scalar. `parameters` gives it as the `mean`.

    Parameters
    ----------
    delta : float, default 1.0
        Positive, and in the target's units.

    Examples
    --------
    >>> import fusedloss as fl
    >>> value, grad = fl.Huber().value_and_grad([0.5, 3.0], [0, 0], reduction="none")
    >>> value.tolist(), grad.tolist()
    ([0.125, 2.5], [0.5, 1.0])
    """

    delta: float = option(1.0, positive)

    def _declare(self) -> Spec:
        return Spec(
            kernel="huber",
            outputs=(Output("prediction", link="identity", role="location"),),
            target=REAL,
            options={"delta": self.delta},
            likelihood=False,
            sharp=True,
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        return {"mean": outputs[0].copy()}

    def _initial(self, sample: Sample) -> list[float]:
        return self._refined(sample, [sample.median()])
