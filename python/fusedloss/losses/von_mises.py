"""Von Mises's distribution."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import option
from fusedloss._core.options import optional_positive
from fusedloss._core.spec import REAL, Output, Spec
from fusedloss._fitting.constants import EPSILON, Sample
from fusedloss.losses.elementwise import ElementwiseLoss


@dataclass(frozen=True, kw_only=True, repr=False)
class VonMisesNLL(ElementwiseLoss):
    """The von Mises distribution's negative log-likelihood, for angles in radians.

    The outputs are `location`, in the target's shape, and `log_concentration`, which may broadcast
    to it. Whole turns change nothing, and are not taken off the location. `parameters` gives
    `mean`, `location` and `concentration`.

    Parameters
    ----------
    concentration : float, optional
        Fixes the concentration, and removes its output.

    Examples
    --------
    >>> import numpy as np
    >>> import fusedloss as fl
    >>> loss = fl.VonMisesNLL(concentration=2)
    >>> loss([0.0, 0.0], [0.1, 0.1 + 2 * np.pi], reduction="none").round(4).tolist()
    [0.6719, 0.6719]
    >>> loss.initial_outputs([3.0, -3.1]).round(4).tolist()
    [3.0916]
    """

    concentration: float | None = option(None, optional_positive)
    _fixed_by = "concentration"

    def _declare(self) -> Spec:
        spec = Spec(
            kernel="von_mises",
            outputs=(
                Output("location", link="angle", role="location"),
                Output("log_concentration", link="log", role="shape"),
            ),
            target=REAL,
        )
        return self._unless_fixed(spec)

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        location, concentration = outputs[0].copy(), self._last_parameter(outputs)
        return {"mean": location, "location": location, "concentration": concentration}

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        return stats.vonmises(self._last_parameter(outputs), loc=outputs[0])

    def _initial(self, sample: Sample) -> list[float]:
        location = np.arctan2(sample.mean(np.sin(sample.y)), sample.mean(np.cos(sample.y)))
        if self.concentration is not None:
            return [location]
        # 1 less the length of the mean direction. The guess is right at both of its ends.
        gap = max(2 * sample.mean(np.sin((sample.y - location) / 2) ** 2), EPSILON**2)
        length = max(1 - gap, EPSILON)
        guess = length * (2 - length**2) / (gap * (1 + length))
        return self._refined(sample, [location, np.log(guess)])
