"""The constant logits with the least cross-entropy.

With t the classes' shares of the target and L = logsumexp(u), the loss of logits u is

    L - t . u + z L^2

and its slope along u_k is exp(u_k - L) (1 + 2 z L) - t_k. With no soft cap, that is 0 at u = log t.
A cap keeps u within (-cap, cap), and each logit then either has no slope or rests at a bound:

    u = clip(log t + shift, -cap, cap),  where  exp(shift - L) (1 + 2 z L) = 1.

L grows with the shift, and no faster than it, so bisection finds where the left side reaches 1.

A focal loss has the same slopes as a plain one with other shares t, which depend on u. So the two
are found in turn, by steps that are damped to converge.
"""

import math
from typing import NamedTuple

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.softmax import log_softmax, logsumexp
from fusedloss._fitting.constants import EPSILON

_NEARLY_ONE = 1 - 1e-12  # tanh reaches 1 only at infinity, so stop here
_HALVINGS = 64
_FOCAL_STEPS = 1000


class ConstantLogits(NamedTuple):
    """A cross-entropy of some targets, at a temperature of 1."""

    counts: Array  # of each class
    class_weight: Array
    smoothing: float
    cap: float | None
    z: float  # `z_loss` times the samples' total weight

    def best(self, focal_gamma: float) -> Array:
        amounts = self._smoothed(self.counts)
        if not amounts.any():
            raise ValueError("there is no sample with a weight above zero to fit")
        damping = 1 / (1 + focal_gamma)
        for _ in range(_FOCAL_STEPS if focal_gamma and np.count_nonzero(amounts) > 1 else 0):
            before, wanted = amounts, self._focused(self._best_for(amounts), focal_gamma)
            amounts = amounts ** (1 - damping) * wanted**damping
            if np.allclose(amounts, before, rtol=4 * EPSILON, atol=0):
                break
        return self._best_for(amounts)

    def _smoothed(self, counts: Array) -> Array:
        spread = (1 - self.smoothing) * counts + self.smoothing * counts.mean()
        return np.asarray(spread * self.class_weight)

    def _best_for(self, amounts: Array) -> Array:
        if self.cap is None:
            return log_shares(amounts)
        return best_under_cap(log_shares(amounts), cap=self.cap, z=self.z / float(amounts.sum()))

    def _focused(self, logits: Array, gamma: float) -> Array:
        """The amounts at which a plain loss has the focal one's slopes, at these logits."""
        nll = -log_softmax(logits if self.cap is None else self.cap * np.tanh(logits / self.cap))
        miss, weighted = np.maximum(-np.expm1(-nll), 1e-300), self.class_weight * nll
        plain = (1 - self.smoothing) * weighted + self.smoothing * weighted.mean()
        focused = self.counts * miss**gamma
        return np.asarray(self._smoothed(focused) + focused * plain * gamma * np.exp(-nll) / miss)


def log_shares(amounts: Array) -> Array:
    """log t. A class that never occurs gets a share too small to change any other's."""
    occurs = amounts > 0
    logs = np.log(amounts[occurs]) - np.log(amounts.sum())
    result = np.full(len(amounts), logs.min() + math.log(EPSILON))
    result[occurs] = logs
    return result


def best_under_cap(log_t: Array, *, cap: float, z: float) -> Array:
    """The logits x for which u = cap tanh(x / cap) has the least loss."""
    if log_t.min() > -cap:
        shift = 0.0
    elif z == 0 and np.ptp(log_t) < 2 * cap:
        shift = -(log_t.min() + log_t.max()) / 2  # any that fits will do; this is furthest inside
    else:
        shift = _balancing_shift(log_t, cap=cap, z=z)
    share_of_cap = np.clip(log_t + shift, -cap, cap) / cap
    return np.asarray(cap * np.arctanh(np.clip(share_of_cap, -_NEARLY_ONE, _NEARLY_ONE)))


def _balancing_shift(log_t: Array, *, cap: float, z: float) -> float:
    high = cap + math.log(len(log_t))  # the most that L can be
    low = -cap - math.log1p(2 * z * high)
    for _ in range(_HALVINGS):
        shift = (low + high) / 2
        total = float(logsumexp(np.clip(log_t + shift, -cap, cap)))
        pull = 2 * z * total
        if pull > -1 and shift - total + math.log1p(pull) >= 0:
            high = shift
        else:
            low = shift
    return high
