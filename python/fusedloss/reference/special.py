"""The special functions that NumPy lacks, from Python's own and from series."""

import math
from typing import Any

import numpy as np
from numpy import exp, log, pi


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or beyond the range of a float
        return math.inf


lgamma = np.vectorize(_lgamma, otypes=[float])


def digamma(x: Any) -> Any:
    """By reflection below 0, the recurrence up to x + 20, and the asymptotic series there."""
    reflection = np.where(x < 0, pi / np.tan(pi * (x - np.round(x))), 0)
    x = np.where(x < 0, 1 - x, x)
    z = x + 20
    series = (
        log(z)
        - 1 / (2 * z)
        - (1 / 12 - (1 / 120 - (1 / 252 - 1 / (240 * z**2)) / z**2) / z**2) / z**2
    )
    return series - sum(1 / (x + k) for k in range(20)) - reflection


def softplus(x: Any) -> Any:
    return np.logaddexp(0, x)


def sigmoid(x: Any) -> Any:
    return exp(-softplus(-x))


def times(a: Any, b: Any) -> Any:
    """a b, where 0 times infinity is 0."""
    return np.where(a == 0, 0, a * b)


erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


def ndtr(x: Any) -> Any:
    return erfc(-x / math.sqrt(2)) / 2


def log_normal_density(x: Any) -> Any:
    return -(x * x + log(2 * pi)) / 2


def log_ndtr(x: Any) -> Any:
    """Far below 0, by Laplace's continued fraction."""
    hazard = size = np.maximum(-x, 20)
    for k in range(20, 0, -1):
        hazard = size + k / hazard
    near = np.where(x > 0, np.log1p(-ndtr(-x)), log(ndtr(x)))
    return np.where(x < -20, log_normal_density(x) - log(hazard), near)


def scaled_bessel(order: int, x: Any) -> Any:
    """exp(-x) I(x) for x >= 0 and an order of 0 or 1, by its power series or its asymptotic one."""
    near, far = np.minimum(x, 30), np.maximum(x, 30)
    term = series = (near / 2) ** order
    for k in range(1, 60):
        term = term * near**2 / (4 * k * (k + order))
        series = series + term
    term = asymptotic = 1.0
    for k in range(1, 20):
        term = term * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k * far)
        asymptotic = asymptotic + term
    return np.where(x < 30, series * exp(-near), asymptotic / np.sqrt(2 * pi * far))
