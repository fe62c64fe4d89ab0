"""The losses that wrap another. Each returns the value and then each output's gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import exp, log, pi

from fusedloss.reference import densities
from fusedloss.reference.special import (
    erf,
    log_ndtr,
    log_normal_density,
    ndtr,
    sigmoid,
    softplus,
    times,
)


class _Law(NamedTuple):
    """The logarithms of a standard distribution's density, and of its tails below and above z."""

    density: Callable[[Any], Any]
    below: Callable[[Any], Any]
    above: Callable[[Any], Any]


def _laplace_below(z: Any) -> Any:
    return np.where(z < 0, z - log(2), np.log1p(-exp(-z) / 2))


def _gumbel_below(z: Any) -> Any:
    near = np.where(z > 0, np.log1p(-exp(-exp(z))), log(-np.expm1(-exp(z))))
    return np.where(z < -40, z, near)


_NORMAL = _Law(log_normal_density, log_ndtr, lambda z: log_ndtr(-z))
_LAWS = {
    "LaplaceNLL": _Law(lambda z: -abs(z) - log(2), _laplace_below, lambda z: _laplace_below(-z)),
    "WeibullNLL": _Law(lambda z: z - exp(z), _gumbel_below, lambda z: -exp(z)),
}
_OF_LOGS = ("LogNormalNLL", "WeibullNLL")


def _wrapped(loss: Any, y: Any, *outputs: Any) -> Any:
    return getattr(densities, type(loss.loss).__name__)(loss.loss, y, *outputs)


def _scale(loss: Any, x: Any) -> Any:
    """Of a wrapped loss, and the derivative of its logarithm by the second output x."""
    name = type(loss).__name__
    if name == "GaussianNLL":
        return np.sqrt(loss.variance), 0
    if name == "HeteroscedasticNLL":
        variance, slope = densities.variance_and_slope(loss, x)
        return np.sqrt(variance), slope / (2 * variance)
    if name == "WeibullNLL":
        return 1 / (loss.shape or exp(x)), -1
    return (loss.scale if name == "LaplaceNLL" else loss.sigma) or exp(x), 1


def ZeroInflated(loss: Any, y: Any, *outputs: Any) -> Any:
    *own, x = outputs
    nll, *grads = _wrapped(loss, y, *own)
    counted = np.where(y == 0, sigmoid(-nll - x), 1)
    value = softplus(x) + np.where(y == 0, -np.logaddexp(x, -nll), nll)
    return value, *(times(counted, grad) for grad in grads[: len(own)]), sigmoid(x) - (1 - counted)


def Censored(loss: Any, y: Any, location: Any, *spread: Any) -> Any:
    name, (scale, slope) = type(loss.loss).__name__, _scale(loss.loss, *spread or [None])
    law, bounds = _LAWS.get(name, _NORMAL), np.moveaxis(y, -1, 0)
    a, b = ((log(bounds.clip(0)) if name in _OF_LOGS else bounds) - location) / scale
    # The difference of whichever tails are the smaller.
    larger = np.where(a > 0, law.above(a), law.below(b))
    smaller = np.where(a > 0, law.above(b), law.below(a))
    log_mass = larger + np.log1p(-exp(smaller - larger))
    at_a, at_b = (np.where(np.isinf(z), 0, exp(law.density(z) - log_mass)) for z in (a, b))
    found = -log_mass, (at_b - at_a) / scale, (times(at_b, b) - times(at_a, a)) * slope
    exact = _wrapped(loss, bounds[0], location, *spread)
    return [np.where(bounds[0] == bounds[1], *pair) for pair in zip(exact, found, strict=False)]


def CRPS(loss: Any, y: Any, location: Any, spread: Any = None) -> Any:
    name, (s, slope) = type(loss.loss).__name__, _scale(loss.loss, spread)
    z = ((log(y) if name in _OF_LOGS else y) - location) / s
    centred, density = erf(z / np.sqrt(2)), exp(log_normal_density(z))
    if name == "LaplaceNLL":
        by_scale = s * (exp(-abs(z)) * (1 + abs(z)) - 0.75)
        return s * (abs(z) + exp(-abs(z)) - 0.75), np.sign(z) * np.expm1(-abs(z)), by_scale * slope
    if name == "LogNormalNLL":
        pull = 2 * exp(location + s**2 / 2) * (ndtr(z - s) - ndtr(-s / np.sqrt(2)))
        by_sigma = 2 * y * density - s * pull - exp(location + s**2 / 4) / np.sqrt(pi)
        return y * centred - pull, -pull, s * by_sigma
    rest = s * (2 * density - 1 / np.sqrt(pi))
    return s * z * centred + rest, -centred, rest * slope
