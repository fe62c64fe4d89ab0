"""Discrete distributions for `scipy.stats`, which hold their parameters at any size.

SciPy's Bernoulli and negative binomial take a probability p, and a p near 1 has lost the digits of
1 - p. Where that matters, the families here stand in for them. They take the loss's outputs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from fusedloss._core.arrays import Array
from fusedloss.losses.negative_binomial import NegativeBinomialNLL
from fusedloss.losses.poisson import PoissonNLL

# Between these log odds, p is a normal float, and 1 - p keeps eleven digits.
_SAFE_LOG_ODDS = (-700, 11)
# With a size this many times the mean and 1, a negative binomial is a Poisson to the last digit.
_LOG_POISSON_LIMIT = 50


def _loses_digits(log_odds: Array) -> bool:
    low, high = _SAFE_LOG_ODDS
    return bool(((log_odds < low) | (log_odds > high)).any())


def bernoulli(logit: Array) -> Any:
    """The frozen distribution."""
    if _loses_digits(logit):
        return _Bernoulli(name="bernoulli", b=1)(logit)
    return stats.bernoulli(special.expit(logit))


def negative_binomial(log_mean: Array, log_size: Array) -> Any:
    """The frozen distribution."""
    with np.errstate(invalid="ignore"):
        log_odds = log_size - log_mean
    if _loses_digits(log_odds):
        return _NegativeBinomial(name="nbinom")(log_mean, log_size)
    return stats.nbinom(np.exp(log_size), special.expit(log_odds))


class _Bernoulli(stats.rv_discrete):  # type: ignore[misc]
    def _argcheck(self, logit: Array) -> Any:
        return ~np.isnan(logit)

    def _logpmf(self, k: Array, logit: Array) -> Any:
        return special.log_expit(np.where(k == 1, logit, -logit))

    def _pmf(self, k: Array, logit: Array) -> Any:
        return special.expit(np.where(k == 1, logit, -logit))

    def _cdf(self, k: Array, logit: Array) -> Any:
        return np.where(k < 1, special.expit(-logit), 1)

    def _sf(self, k: Array, logit: Array) -> Any:
        return np.where(k < 1, special.expit(logit), 0)

    def _ppf(self, q: Array, logit: Array) -> Any:
        return 1.0 * (special.expit(-logit) < q)

    def _isf(self, q: Array, logit: Array) -> Any:
        return 1.0 * (special.expit(logit) > q)

    def _stats(self, logit: Array) -> Any:
        p, rest = special.expit(logit), special.expit(-logit)
        with np.errstate(divide="ignore", over="ignore"):
            return p, p * rest, (rest - p) / np.sqrt(p * rest), 1 / (p * rest) - 6

    def _entropy(self, logit: Array) -> Any:
        rare = special.expit(-np.abs(logit))
        return special.entr(rare) - special.xlog1py(1 - rare, -rare)


class _NegativeBinomial(stats.rv_discrete):  # type: ignore[misc]
    def _argcheck(self, log_mean: Array, log_size: Array) -> Any:
        return (log_mean < np.inf) & (log_size > -np.inf)

    def _logpmf(self, k: Array, log_mean: Array, log_size: Array) -> Any:
        k, log_mean, log_size = np.broadcast_arrays(k, log_mean, log_size)
        poisson = PoissonNLL()(log_mean, k, reduction="none")
        general = NegativeBinomialNLL()((log_mean, log_size), k, reduction="none")
        return -np.where(_is_poisson(log_mean, log_size), poisson, general)

    def _pmf(self, k: Array, log_mean: Array, log_size: Array) -> Any:
        return np.exp(self._logpmf(k, log_mean, log_size))

    def _cdf(self, k: Array, log_mean: Array, log_size: Array) -> Any:
        return _tails(np.floor(k), log_mean, log_size)[0]

    def _sf(self, k: Array, log_mean: Array, log_size: Array) -> Any:
        return _tails(np.floor(k), log_mean, log_size)[1]

    def _ppf(self, q: Array, log_mean: Array, log_size: Array) -> Any:
        shape = np.broadcast(q, log_mean, log_size).shape
        return first_count(lambda k: self._cdf(k, log_mean, log_size) < q, shape)

    def _isf(self, q: Array, log_mean: Array, log_size: Array) -> Any:
        shape = np.broadcast(q, log_mean, log_size).shape
        return first_count(lambda k: self._sf(k, log_mean, log_size) > q, shape)

    def _rvs(
        self, log_mean: Array, log_size: Array, size: Any = None, random_state: Any = None
    ) -> Any:
        """A Poisson whose mean is drawn from a gamma distribution."""
        log_size = _held_at_limit(log_mean, log_size)
        rate = random_state.gamma(np.exp(log_size), np.exp(log_mean - log_size), size)
        return random_state.poisson(rate)

    def _stats(self, log_mean: Array, log_size: Array) -> Any:
        mean, excess = np.exp(log_mean), np.exp(log_mean - log_size)
        variance = mean * (1 + excess)
        with np.errstate(divide="ignore", over="ignore"):
            skewness = (1 + 2 * excess) / np.sqrt(variance)
            return mean, variance, skewness, 6 * np.exp(-log_size) + 1 / variance


def _held_at_limit(log_mean: Array, log_size: Array) -> Any:
    """A log size that gives the same distribution, and does not overflow."""
    return np.minimum(log_size, np.maximum(log_mean, 0) + _LOG_POISSON_LIMIT)


def _is_poisson(log_mean: Array, log_size: Array) -> Any:
    return (_held_at_limit(log_mean, log_size) < log_size) | (log_mean == -np.inf)


def _tails(k: Array, log_mean: Array, log_size: Array) -> tuple[Array, Array]:
    """P(Y <= k) and P(Y > k): incomplete beta functions of whichever of p and 1 - p is smaller."""
    log_size = _held_at_limit(log_mean, log_size)
    size, p_is_smaller = np.exp(log_size), log_size < log_mean
    smaller = special.expit(-np.abs(log_size - log_mean))
    a, b = np.where(p_is_smaller, size, k + 1), np.where(p_is_smaller, k + 1, size)
    below, above = stats.beta.cdf(smaller, a, b), stats.beta.sf(smaller, a, b)
    return np.where(p_is_smaller, below, above), np.where(p_is_smaller, above, below)


def first_count(is_too_low: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """The least count that is not too low, by doubling and then halving."""
    low, high = np.full(shape, -1.0), np.zeros(shape)
    while (short := is_too_low(high) & (high < np.inf)).any():
        low, high = np.where(short, high, low), np.where(short, 2 * high + 1, high)
    while True:
        middle = np.floor(low / 2 + high / 2)
        between = (low < middle) & (middle < high)
        if not between.any():
            return high
        short = is_too_low(middle)
        low = np.where(between & short, middle, low)
        high = np.where(between & ~short, middle, high)
