"""Mixtures, with the methods of a frozen `scipy.stats` distribution, which has none of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from fusedloss._core.arrays import Array
from fusedloss.losses.scipy_families import first_count


class _Frozen:
    """The methods that follow from the others. Each broadcasts its argument against the samples."""

    shape: tuple[int, ...]  # of the samples
    ppf: Any
    isf: Any
    var: Any
    _draw: Any

    def median(self) -> Any:
        return self.ppf(0.5)

    def std(self) -> Any:
        return np.sqrt(self.var())

    def interval(self, confidence: ArrayLike) -> tuple[Any, Any]:
        """With equal tails."""
        tail = (1 - np.asarray(confidence, float)) / 2
        if ((tail < 0) | (tail > 0.5)).any():
            raise ValueError(f"confidence must be between 0 and 1, not {confidence!r}")
        return self.ppf(tail), self.isf(tail)

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        """`size` is the shape of the result, and so ends with that of the samples."""
        shape = self.shape if size is None else np.broadcast_shapes(size)
        if np.broadcast_shapes(shape, self.shape) != shape:
            raise ValueError(f"size is {size}, but must end with the samples' shape {self.shape}")
        rng = stats.uniform().dist  # SciPy's own reading of a seed or a generator
        rng.random_state = random_state
        return self._draw(shape, rng.random_state)[()]


class ExtraZeros(_Frozen):
    """A certain 0 with the probability expit(zero_logit), and otherwise one of the `counts`."""

    def __init__(self, counts: Any, zero_logit: Array) -> None:
        self.counts, self.zero_logit, self.shape = counts, zero_logit, zero_logit.shape
        self._zero, self._rest = special.expit(zero_logit), special.expit(-zero_logit)

    def logpmf(self, k: ArrayLike) -> Any:
        counted = special.log_expit(-self.zero_logit) + self.counts.logpmf(k)
        certain = np.where(np.equal(k, 0), special.log_expit(self.zero_logit), -np.inf)
        return np.logaddexp(counted, certain)

    def pmf(self, k: ArrayLike) -> Any:
        return np.exp(self.logpmf(k))

    def cdf(self, k: ArrayLike) -> Any:
        return np.minimum(self._zero * np.greater_equal(k, 0) + self._rest * self.counts.cdf(k), 1)

    def sf(self, k: ArrayLike) -> Any:
        return np.minimum(self._zero * np.less(k, 0) + self._rest * self.counts.sf(k), 1)

    def ppf(self, q: ArrayLike) -> Any:
        q = np.asarray(q, float)
        return self._search(lambda k: self.cdf(k) < q, q, at_infinity=1)

    def isf(self, q: ArrayLike) -> Any:
        q = np.asarray(q, float)
        return self._search(lambda k: self.sf(k) > q, q, at_infinity=0)

    def _search(self, is_too_low: Callable[[Array], Array], q: Array, *, at_infinity: int) -> Any:
        is_valid = (q >= 0) & (q <= 1) & ~np.isnan(self.cdf(0))
        is_sought = is_valid & (q != at_infinity)
        found = first_count(lambda k: is_sought & is_too_low(k), is_valid.shape)
        return np.where(is_sought, found, np.where(is_valid, np.inf, np.nan))[()]

    def mean(self) -> Any:
        return self._rest * self.counts.mean()

    def var(self) -> Any:
        return self._rest * (self.counts.var() + self._zero * self.counts.mean() ** 2)

    def support(self) -> tuple[Any, Any]:
        low, high = self.counts.support()
        return low, high

    def _draw(self, shape: tuple[int, ...], rng: Any) -> Array:
        return np.where(rng.uniform(size=shape) < self._zero, 0, self.counts.rvs(shape, rng))


@np.errstate(all="ignore")  # a Newton step that is not finite is not taken
def _lower_quantile(q: Array, *, weights: Array, means: Array, stds: Array) -> Array:
    """Of a mixture in each column, by Newton's steps on log cdf while they shrink, or bisection."""
    own, counts = means + stds * special.ndtri(q), weights != 0
    low, high = own.min(0, where=counts, initial=np.inf), own.max(0, where=counts, initial=-np.inf)
    found, seeking = high.copy(), np.flatnonzero(low < high)
    mixtures = np.stack([weights, means, stds]).take(seeking, -1)
    searches = np.stack([q, low, high, low / 2 + high / 2, high - low]).take(seeking, -1)
    while seeking.size:
        (weights, means, stds), (q, low, high, x, last_step) = mixtures, searches
        z, narrowest = (x - means) / stds, stds.min(0)
        cdf = (weights * special.ndtr(z)).sum(0)
        pdf = (weights / stds * np.exp(-z * z / 2)).sum(0) / np.sqrt(2 * np.pi)
        low, high = np.where(cdf < q, x, low), np.where(cdf < q, high, x)
        step, middle = np.log(q / cdf) * cdf / pdf, low / 2 + high / 2
        is_newton = (low <= x + step) & (x + step <= high) & (np.abs(step) < last_step / 2)
        is_close = is_newton & (np.abs(step) <= 1e-10 * narrowest)
        # The last test keeps a quantile at 0 from being chased into underflow.
        is_open = (low < middle) & (middle < high) & (high - low > 1e-17 * narrowest)
        found[seeking] = np.where(is_close, x + step, high)
        after = np.where(is_newton, x + step, middle)
        goes_on = np.flatnonzero(is_open & ~is_close)
        searches = np.stack([q, low, high, after, np.abs(after - x)]).take(goes_on, -1)
        seeking, mixtures = seeking[goes_on], mixtures.take(goes_on, -1)
    return np.asarray(found)


class GaussianMixture(_Frozen):
    """Each array has the components on its last axis."""

    def __init__(self, log_weights: Array, means: Array, stds: Array) -> None:
        is_masked = log_weights == -np.inf  # such a component may hold anything
        self.log_weights, self.weights, self.shape = (
            log_weights,
            np.exp(log_weights),
            means.shape[:-1],
        )
        self.means, self.stds = np.where(is_masked, 0, means), np.where(is_masked, 1, stds)

    def _standardised(self, x: ArrayLike) -> Array:
        return np.asarray((np.asarray(x, float)[..., None] - self.means) / self.stds)

    def logpdf(self, x: ArrayLike) -> Any:
        each = stats.norm.logpdf(self._standardised(x)) - np.log(self.stds)
        return special.logsumexp(self.log_weights + each, -1)

    def pdf(self, x: ArrayLike) -> Any:
        return np.exp(self.logpdf(x))

    def cdf(self, x: ArrayLike) -> Any:
        return np.minimum((self.weights * special.ndtr(self._standardised(x))).sum(-1), 1)

    def sf(self, x: ArrayLike) -> Any:
        return np.minimum((self.weights * special.ndtr(-self._standardised(x))).sum(-1), 1)

    def ppf(self, q: ArrayLike) -> Any:
        return self._quantile(np.asarray(q, float), 1)

    def isf(self, q: ArrayLike) -> Any:
        return self._quantile(np.asarray(q, float), -1)

    def _quantile(self, q: Array, side: int) -> Any:
        """Of `side` times the variable. It is sought in the smaller tail."""
        sign, tail = np.where(q > 0.5, -side, side), np.minimum(q, 1 - q)
        *parts, tails = np.broadcast_arrays(
            self.weights, sign[..., None] * self.means, self.stds, tail[..., None]
        )
        weights, means, stds = (x.reshape(-1, x.shape[-1]).T for x in parts)
        found = _lower_quantile(tails[..., 0].ravel(), weights=weights, means=means, stds=stds)
        return (sign * found.reshape(tails.shape[:-1]))[()]

    def mean(self) -> Any:
        return (self.weights * self.means).sum(-1)

    def var(self) -> Any:
        apart = self.means - np.expand_dims(self.mean(), -1)
        return (self.weights * (self.stds**2 + apart**2)).sum(-1)

    def support(self) -> tuple[Any, Any]:
        return np.full(self.shape, -np.inf)[()], np.full(self.shape, np.inf)[()]

    def _draw(self, shape: tuple[int, ...], rng: Any) -> Array:
        ends = self.weights.cumsum(-1)
        chosen = (ends <= rng.uniform(size=(*shape, 1)) * ends[..., -1:]).sum(-1, keepdims=True)
        mean, std = (
            np.take_along_axis(np.broadcast_to(x, (*shape, x.shape[-1])), chosen, -1)[..., 0]
            for x in (self.means, self.stds)
        )
        return np.asarray(mean + std * rng.standard_normal(shape))
