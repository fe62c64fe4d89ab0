"""A Gaussian whose variance is predicted too."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.calls import totals
from fusedloss._core.loss import Outputs, option
from fusedloss._core.options import number
from fusedloss._core.spec import REAL, Link, Output, Spec
from fusedloss._fitting.constants import EPSILON, Sample
from fusedloss.losses.elementwise import ElementwiseLoss, LocationScale

HALF_LOG_2PI = 0.9189385332046728


def _softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))  # np.logaddexp is not vectorised


def _root_of_softplus(x: Array) -> Any:
    """Below -100, softplus is exp, whose root is in range long after it has underflowed itself."""
    return np.sqrt(_softplus(np.maximum(x, -100))) * np.exp(np.minimum(x + 100, 0) / 2)


def _inverse_softplus(x: float) -> Any:
    return x + np.log(-np.expm1(-x))


class _Spread(NamedTuple):
    """One meaning of the second output. A std may be in range where its square is not."""

    link: Link
    to_variance: Callable[[Array], Any]
    to_std: Callable[[Array], Any] | None  # None if the output may be a negative variance
    from_std: Callable[[float], Any]


_SPREADS = {
    "log_variance": _Spread(
        link="log",
        to_variance=np.exp,
        to_std=lambda x: np.exp(x / 2),
        from_std=lambda std: 2 * np.log(std),
    ),
    "log_std": _Spread(
        link="log", to_variance=lambda x: np.exp(2 * x), to_std=np.exp, from_std=np.log
    ),
    "variance": _Spread(link="identity", to_variance=lambda x: x, to_std=None, from_std=np.square),
    "std": _Spread(link="identity", to_variance=np.square, to_std=np.abs, from_std=np.abs),
    "softplus_variance": _Spread(
        link="inverse_softplus",
        to_variance=_softplus,
        to_std=_root_of_softplus,
        from_std=lambda std: _inverse_softplus(np.square(std)),
    ),
    "softplus_std": _Spread(
        link="inverse_softplus",
        to_variance=lambda x: _softplus(x) ** 2,
        to_std=_softplus,
        from_std=_inverse_softplus,
    ),
}


def _spread(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in _SPREADS:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, _SPREADS))}, not {value!r}")
    return str(value)


@dataclass(frozen=True, kw_only=True, repr=False)
class HeteroscedasticNLL(ElementwiseLoss):
    """The negative log-likelihood of a Gaussian with a predicted mean and a predicted spread.

    The outputs are `mean`, in the target's shape, and `spread`, which may broadcast to it.
    `parameters` gives `mean` and `variance`.

    Parameters
    ----------
    spread : str, default "log_variance"
        What the second output is: `"log_variance"`, `"log_std"`, `"variance"`, `"std"` (whose sign
        is free), `"softplus_variance"` or `"softplus_std"`.
    min_variance : float, default 0.0
        Added to the variance.
    beta : float, default 0.0
        Multiplies each sample's gradient and curvature by variance^beta (Seitzer et al. 2022). It
        leaves the value alone, so the two no longer suit a line search.

    Examples
    --------
    >>> import fusedloss as fl
    >>> loss = fl.HeteroscedasticNLL(spread="std")
    >>> value, (by_mean, by_std) = loss.value_and_grad(([1.0, 4.0], 2.0), [1.0, 2.0])
    >>> round(value, 4), by_mean.round(4).tolist(), round(float(by_std), 4)
    (1.8621, [0.0, 0.25], 0.25)
    """

    spread: str = option("log_variance", _spread)
    min_variance: float = option(0.0, number)
    beta: float = option(0.0, number)

    def _declare(self) -> Spec:
        return Spec(
            kernel=f"gaussian_{self.spread}",
            outputs=(
                Output("mean", link="identity", role="location"),
                Output("spread", link=_SPREADS[self.spread].link, role="spread"),
            ),
            target=REAL,
            options={
                "min_variance": self.min_variance,
                "beta": self.beta,
                "constant": HALF_LOG_2PI,
            },
            exact_gradient=self.beta == 0,
        )

    def _as_location_scale(self) -> LocationScale:
        options = {
            "link": ("log", "identity", "inverse_softplus").index(_SPREADS[self.spread].link),
            "power": 2 if self.spread.endswith("std") else 1,
            "min_variance": self.min_variance,
        }
        return LocationScale("gaussian", None, options)

    def _check_values(self, outputs: Outputs, samples: tuple[int, ...]) -> None:
        if _SPREADS[self.spread].link == "identity":
            totals(self, outputs, np.zeros(samples, np.float32))  # raises for a bad variance

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        variance = _SPREADS[self.spread].to_variance(outputs[1]) + self.min_variance
        return {"mean": outputs[0].copy(), "variance": variance}

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        mean, spread = outputs
        if to_std := _SPREADS[self.spread].to_std:
            return stats.norm(mean, np.hypot(to_std(spread), math.sqrt(self.min_variance)))
        return stats.norm(mean, np.sqrt(spread + self.min_variance))

    def _initial(self, sample: Sample) -> list[float]:
        std, floor = sample.std(), math.sqrt(self.min_variance)
        # The root of the variance that is left to predict. If there is none, predict next to none.
        rest = math.sqrt(max(std - floor, 0)) * math.sqrt(std + floor) if floor else std
        rest = max(rest, math.sqrt(EPSILON) * floor)
        return [sample.mean(), _SPREADS[self.spread].from_std(rest)]
