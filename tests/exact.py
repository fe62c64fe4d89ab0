"""Losses in exact arithmetic, with the scale that an error is measured against.

The scale of a result is its size plus how far it moves when each output is nudged: a location by
its residual, a logit by its gap from the top logit plus 1, a logarithm by 1, and anything else by
itself. An error of eps times the scale is what rounding those quantities once would cause.
"""

from types import SimpleNamespace

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 150
STEP, NUDGE = mp.mpf(10) ** -45, mp.mpf(10) ** -25


def _log_ndtr(x):
    if abs(x) < 1e6:
        return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))
    series = mp.fsum((-1) ** k * mp.fac2(2 * k - 1) / x ** (2 * k) for k in range(16))
    return 0 if x > 0 else mp.log(series / -x) - x * x / 2 - mp.log(2 * mp.pi) / 2


def _expm1(x):
    return mp.expm1(max(x, -1e4))  # mpmath would write out all of a huge exponent


MP = SimpleNamespace(
    **{
        name: getattr(mp, name) for name in ("exp", "log", "log1p", "cos", "erf", "erfc", "sigmoid")
    },
    expm1=_expm1,
    lgamma=mp.loggamma,
    log_ndtr=_log_ndtr,
    i0e=lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
    softplus=lambda x: mp.log1p(mp.exp(x)),
    logaddexp=lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
    where=lambda condition, a, b: a if condition else b,
    logical_not=lambda x: not x,
    columns=tuple,
    scalar=mp.mpf,
    number=mp.mpf,
    root_2=mp.sqrt(2),
    root_pi=mp.sqrt(mp.pi),
)


def exact_target(y):
    """One sample's."""
    return numbers(y) if np.ndim(y) else mp.mpf(float(y))


def numbers(array):
    return [mp.mpf(float(x)) for x in np.ravel(array)]


def with_scales(function, x, nudges):
    """`function(x)`, a list, and the scale of each of its members, as two float arrays."""
    results = function(x)
    scales = [abs(r) for r in results]
    for i, size in enumerate(nudges):
        moved = function([*x[:i], x[i] + NUDGE * size, *x[i + 1 :]])
        scales = [s + abs(m - r) / NUDGE for s, m, r in zip(scales, moved, results, strict=True)]
    return np.array(results, float), np.array(scales, float)


def differentiated(value, sizes):
    """A function that gives the value and then its gradient, by central differences."""

    def function(x):
        def at(i, step):
            return value([*x[:i], x[i] + step, *x[i + 1 :]])

        steps = [STEP * (size or 1) for size in sizes]
        return [value(x), *((at(i, h) - at(i, -h)) / (2 * h) for i, h in enumerate(steps))]

    return function


def elementwise(entry, y, outputs):
    """The value and gradients of one sample, and their scales."""
    y, x, loss = exact_target(y), numbers(outputs), entry.loss
    bounds = [bound for bound in np.ravel(y) if mp.isfinite(bound)]

    def nudge(name, output):
        if name in ("prediction", "mean", "location", "quantile"):
            return max(abs(output - bound) for bound in bounds)
        if getattr(loss, "spread", "") in ("variance", "std"):
            return abs(output)
        if getattr(loss, "focal_gamma", 0):
            return 1 + abs(output)
        if name == "log_scale" and hasattr(loss, "shape"):  # a Weibull's
            return 1 + abs(output - mp.log(y))
        return 1 + abs(output) + abs(mp.log(y or 1)) if hasattr(loss, "power") else 1

    nudges = [*map(nudge, loss.output_names, x)]
    return with_scales(differentiated(lambda x: entry.textbook(MP, y, *x), nudges), x, nudges)


def cross_entropy(loss, logits, q):
    """The value and gradient of one row, and their scales."""
    x, q = numbers(logits), numbers(q)
    c = numbers(np.ones(len(x)) if loss.class_weight is None else loss.class_weight)
    e, temperature, cap = mp.mpf(loss.label_smoothing), loss.temperature, loss.softcap
    t = [w * ((1 - e) * p + e * sum(q) / len(x)) for w, p in zip(c, q, strict=True)]
    z_loss = loss.z_loss * (mp.fdot(c, q) / sum(q) if sum(q) else sum(c) / len(c))

    z = [cap * mp.tanh(v / temperature / cap) if cap else v / temperature for v in x]
    slopes = [
        mp.sech(v / temperature / cap) ** 2 / temperature if cap else 1 / mp.mpf(temperature)
        for v in x
    ]

    def function(z):
        log_sum = mp.log(mp.fsum(mp.exp(v) for v in z))
        value, aim = mp.fdot(t, [log_sum - v for v in z]), t
        if gamma := loss.focal_gamma:
            hit = mp.exp(mp.fdot(q, z) - log_sum)
            factor = (1 - hit) ** gamma
            value *= factor
            aim = [
                factor * w + p * value * gamma * hit / (1 - hit) for w, p in zip(t, q, strict=True)
            ]
        mass = mp.fsum(aim) + 2 * z_loss * log_sum
        return [
            value + z_loss * log_sum**2,
            *((mp.exp(v - log_sum) * mass - w) * s for v, w, s in zip(z, aim, slopes, strict=True)),
        ]

    # A capped logit is rounded itself, not only its gap.
    return with_scales(function, z, [1 + max(z) - v + (abs(v) if cap else 0) for v in z])


def divergence(loss, student, teacher):
    """The value and gradient of one row, and their scales."""
    s, t = ([v / loss.temperature for v in numbers(x)] for x in (student, teacher))
    count, beta = len(s), mp.mpf(loss.beta)

    def softmax(x):
        shares = [mp.exp(v - max(x)) for v in x]
        return [v / mp.fsum(shares) for v in shares]

    def function(x):
        """Of the teacher's logits, and then the student's less the teacher's."""
        p = softmax(x[:count])
        q = softmax([a + b for a, b in zip(x[:count], x[count:], strict=True)])
        m = {0: q, 1: p}.get(loss.beta) or [
            beta * a + (1 - beta) * b for a, b in zip(p, q, strict=True)
        ]
        of_p, of_q = {0: (1, 0), 1: (0, 1)}.get(loss.beta, (beta, 1 - beta))
        terms = [of_q * b * mp.log(b / c) for b, c in zip(q, m, strict=True)]
        value = mp.fsum(terms) + of_p * mp.fsum(
            a * mp.log(a / c) for a, c in zip(p, m, strict=True)
        )
        slopes = terms if loss.beta else [b - a for a, b in zip(p, q, strict=True)]
        grads = [g - b * mp.fsum(slopes) for g, b in zip(slopes, q, strict=True)]
        return [value, *(g / loss.temperature for g in grads)]

    apart = [a - b for a, b in zip(s, t, strict=True)]
    leading = apart[t.index(max(t))]
    nudges = [*(1 + max(t) - v for v in t), *(abs(v - leading) for v in apart)]
    return with_scales(function, [*t, *apart], nudges)


def mixture(y, logits, means, log_stds):
    """The value and gradients of one sample, and their scales."""
    y, count = mp.mpf(float(y)), len(logits)
    x = numbers([logits, means, log_stds])

    def value(x):
        parts = zip(x[:count], x[count : 2 * count], x[2 * count :], strict=True)
        joint = mp.fsum(mp.exp(a - s - ((m - y) / mp.exp(s)) ** 2 / 2) for a, m, s in parts)
        return mp.log(mp.fsum(map(mp.exp, x[:count])) * mp.sqrt(2 * mp.pi) / joint)

    nudges = [
        *(1 + max(x[:count]) - a for a in x[:count]),
        *(abs(m - y) for m in x[count : 2 * count]),
        *(1 + abs(s) for s in x[2 * count :]),
    ]
    return with_scales(differentiated(value, nudges), x, nudges)


def errors(actual, exact, scales, dtype):
    """In units of eps times the scale. Results near underflow or overflow are not measured."""
    info = np.finfo(dtype)
    with np.errstate(all="ignore"):
        error = np.abs(np.asarray(actual, float) - exact) / (
            info.eps * scales + max(float(info.tiny) / info.eps, 1e-90)
        )
    return np.where(np.abs(exact) < info.max / 4, np.nan_to_num(error, nan=np.inf), 0)
