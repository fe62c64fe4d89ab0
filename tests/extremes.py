"""Samples from ordinary to extreme, for the losses whose ranges need their own care.

Each function takes a generator and, for each sample, how far its logarithms reach. It returns the
outputs and the target. About half of the predictions fit their target well.
"""

import numpy as np
from scipy.special import expit

import fusedloss as fl


def _spread_over(rng, reach):
    return rng.standard_normal(len(reach)) + rng.uniform(-reach, reach)


def _near_or_far(rng, reach, centre, error):
    near = centre + error * rng.standard_normal(len(reach))
    return np.where(rng.random(len(reach)) < 0.5, near, _spread_over(rng, reach))


def _tweedie(rng, reach):
    log_y = _spread_over(rng, reach)
    log_mean = _near_or_far(rng, reach, log_y, np.exp(-rng.uniform(0, reach / 3)))
    return [log_mean], np.exp(log_y) * (rng.random(len(reach)) < 0.8)


def _beta(rng, reach):
    """Shares next to 0 and, as near as float32 can hold, to 1."""
    x, log_c = np.minimum(2 * _spread_over(rng, reach), 16), _spread_over(rng, reach)
    return [_near_or_far(rng, reach, x, np.exp(-np.abs(log_c) / 2)), log_c], expit(x)


def _von_mises(rng, reach):
    y, log_k = rng.uniform(-np.pi, np.pi, len(reach)), 1 + _spread_over(rng, reach)
    location = _near_or_far(rng, reach, y, np.exp(-np.abs(log_k) / 2))
    return [location + 2 * np.pi * rng.choice([0, 0, 1, -1000], len(reach)), log_k], y


def _standardised(loss, rng, reach):
    """A location and a scale, with values up to thousands of scales away, and narrow intervals."""
    inner, count = getattr(loss, "loss", loss), len(reach)
    of_logs, is_weibull = inner.spec.target.support.low == 0, isinstance(inner, fl.WeibullNLL)
    location = _spread_over(rng, reach / 2)
    spread = _spread_over(rng, reach / 4).clip(
        -2 if is_weibull else -np.inf, 2 if of_logs and not is_weibull else np.inf
    )
    outputs = (location, spread)[: len(loss.output_names)]
    if of_logs:
        found = inner.parameters(outputs)
        scale = 1 / found["shape"] if is_weibull else found["sigma"]
    else:
        scale = inner.distribution(outputs).std()
    z = rng.standard_normal(count) * np.exp(rng.uniform(-reach, reach) / 4)
    lower = location + scale * (np.minimum(z, 30) if is_weibull else z)
    upper = lower + scale * np.exp(rng.uniform(-reach / 2 - 2, 2))
    bounds = np.stack([lower, upper], -1)
    bounds = np.exp(bounds.clip(-70, 70)) if of_logs else bounds
    if not isinstance(loss, fl.Censored):
        return outputs, bounds[:, 0]
    kind = rng.integers(5, size=count)
    bounds[kind == 0, 1], bounds[kind == 1, 1], bounds[kind == 2, 0] = (
        bounds[kind == 0, 0],
        np.inf,
        -np.inf,
    )
    return outputs, bounds


def extremes_for(loss, rng, reach):
    """None for a loss that needs no such care."""
    if isinstance(loss, fl.Censored | fl.CRPS | fl.LogNormalNLL | fl.WeibullNLL):
        return _standardised(loss, rng, reach)
    draw = {fl.TweedieDeviance: _tweedie, fl.BetaNLL: _beta, fl.VonMisesNLL: _von_mises}.get(
        type(loss)
    )
    if not draw:
        return None
    outputs, y = draw(rng, reach)
    return outputs[: len(loss.output_names)], y
