"""The losses of independent samples. Each returns the value and then each output's gradient."""

from typing import Any

import numpy as np
from numpy import exp, log, pi

from fusedloss.reference.special import digamma, lgamma, scaled_bessel, sigmoid, softplus, times


def MSE(loss: Any, y: Any, prediction: Any) -> Any:
    return (prediction - y) ** 2, 2 * (prediction - y)


def GaussianNLL(loss: Any, y: Any, mean: Any) -> Any:
    v = loss.variance
    return (log(2 * pi * v) + (mean - y) ** 2 / v) / 2, (mean - y) / v


def variance_and_slope(loss: Any, s: Any) -> Any:
    v, slope = {
        "log_variance": (exp(s), exp(s)),
        "log_std": (exp(2 * s), 2 * exp(2 * s)),
        "variance": (s, 1),
        "std": (s**2, 2 * s),
        "softplus_variance": (softplus(s), sigmoid(s)),
        "softplus_std": (softplus(s) ** 2, 2 * softplus(s) * sigmoid(s)),
    }[loss.spread]
    return v + loss.min_variance, slope


def HeteroscedasticNLL(loss: Any, y: Any, mean: Any, s: Any) -> Any:
    v, slope = variance_and_slope(loss, s)
    z2, factor = (mean - y) ** 2 / v, v**loss.beta
    return (log(2 * pi * v) + z2) / 2, factor * (mean - y) / v, factor * (1 - z2) * slope / (2 * v)


def BinaryCrossEntropy(loss: Any, y: Any, x: Any) -> Any:
    a, b = loss.pos_weight * y, 1 - y
    value, grad = times(a, softplus(-x)) + times(b, softplus(x)), b * sigmoid(x) - a * sigmoid(-x)
    if not (gamma := loss.focal_gamma):
        return value, grad
    miss = y * sigmoid(-x) + (1 - y) * sigmoid(x)
    by_miss = times((1 - 2 * y) * sigmoid(x) * sigmoid(-x), gamma * miss ** (gamma - 1) * value)
    return miss**gamma * value, miss**gamma * grad + by_miss


def PoissonNLL(loss: Any, y: Any, log_mean: Any) -> Any:
    return exp(log_mean) - times(y, log_mean) + lgamma(y + 1), exp(log_mean) - y


def GammaNLL(loss: Any, y: Any, log_mean: Any, log_shape: Any = None) -> Any:
    k, u = loss.shape or exp(log_shape), y / exp(log_mean)
    value = lgamma(k) - k * log(k * u) + k * u + log(y)
    return value, k * (1 - u), k * (digamma(k) - log(k * u) - 1 + u)


def NegativeBinomialNLL(loss: Any, y: Any, log_mean: Any, log_size: Any = None) -> Any:
    n, m = loss.size or exp(log_size), exp(log_mean)
    log_choices = lgamma(y + n) - lgamma(n) - lgamma(y + 1)
    value = n * np.log1p(m / n) + times(y, np.log1p(n / m)) - log_choices
    by_size = digamma(n) - digamma(y + n) + np.log1p(m / n) + (y - m) / (n + m)
    return value, n * (m - y) / (n + m), n * by_size


def LaplaceNLL(loss: Any, y: Any, location: Any, log_scale: Any = None) -> Any:
    b = loss.scale or exp(log_scale)
    z = (location - y) / b
    return abs(z) + log(2 * b), np.sign(z) / b, 1 - abs(z)


def StudentTNLL(loss: Any, y: Any, location: Any, log_scale: Any, log_df: Any = None) -> Any:
    v, z = loss.df or exp(log_df), (location - y) / exp(log_scale)
    tail, pull = np.log1p(z**2 / v), (v + 1) * z / (v + z**2)
    value = lgamma(v / 2) - lgamma((v + 1) / 2) + log(pi * v) / 2 + log_scale + (v + 1) / 2 * tail
    by_df = v * (digamma(v / 2) - digamma((v + 1) / 2) + tail) + 1 - pull * z
    return value, pull / exp(log_scale), 1 - pull * z, by_df / 2


def Quantile(loss: Any, y: Any, quantile: Any) -> Any:
    slope = np.sign(quantile - y) * np.where(quantile > y, 1 - loss.level, loss.level)
    return slope * (quantile - y), slope


def Huber(loss: Any, y: Any, prediction: Any) -> Any:
    r, delta = prediction - y, loss.delta
    return np.where(abs(r) < delta, r**2 / 2, delta * (abs(r) - delta / 2)), r.clip(-delta, delta)


def TweedieDeviance(loss: Any, y: Any, log_mean: Any) -> Any:
    p = loss.power
    rising, falling = exp((2 - p) * log_mean), times(y, exp((1 - p) * log_mean))
    value = y ** (2 - p) / ((1 - p) * (2 - p)) - falling / (1 - p) + rising / (2 - p)
    return 2 * value, 2 * (rising - falling)


def BetaNLL(loss: Any, y: Any, x: Any, log_concentration: Any = None) -> Any:
    c = loss.concentration or exp(log_concentration)
    a, b = c * sigmoid(x), c * sigmoid(-x)
    value = lgamma(a) + lgamma(b) - lgamma(c) - (a - 1) * log(y) - (b - 1) * np.log1p(-y)
    by_a, by_b = digamma(a) - digamma(c) - log(y), digamma(b) - digamma(c) - np.log1p(-y)
    return value, a * b / c * (by_a - by_b), a * by_a + b * by_b


def LogNormalNLL(loss: Any, y: Any, log_median: Any, log_sigma: Any = None) -> Any:
    sigma = loss.sigma or exp(log_sigma)
    z = (log(y) - log_median) / sigma
    return z**2 / 2 + log(y * sigma * np.sqrt(2 * pi)), -z / sigma, 1 - z**2


def WeibullNLL(loss: Any, y: Any, log_scale: Any, log_shape: Any = None) -> Any:
    k = loss.shape or exp(log_shape)
    z = k * (log(y) - log_scale)
    return exp(z) - z + log(y / k), k * (1 - exp(z)), z * (exp(z) - 1) - 1


def VonMisesNLL(loss: Any, y: Any, location: Any, log_concentration: Any = None) -> Any:
    k, r = loss.concentration or exp(log_concentration), location - y
    i0, i1 = scaled_bessel(0, k), scaled_bessel(1, k)
    return k * (1 - np.cos(r)) + log(2 * pi * i0), k * np.sin(r), k * (i1 / i0 - np.cos(r))
