"""Every loss, listed once for the generic tests, the front ends' tests and the benchmark.

An entry has a loss, a way to draw data for it and, for a loss of independent samples, its textbook
formula over a namespace `xp`, which may be mpmath, torch or JAX.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import betaln

import fusedloss as fl
from tests import textbook as book
from tests.textbook import (
    LOG_2PI,
    binary,
    fixed,
    gamma,
    gaussian,
    laplace,
    log_variance,
    negative_binomial,
    poisson,
    student_t,
)


class Entry(NamedTuple):
    name: str
    loss: fl.Loss
    target: Callable  # (rng, shape) to a target
    textbook: Callable | None = None  # (xp, y, *outputs) to the loss of each sample
    outputs: Callable | None = None  # (rng, shape) to a tuple; by default, standard normal
    timed: bool = True

    def observed(self, values):
        """A valid target that rises with these values, which are positive if they must be."""
        values = np.asarray(values)
        if self.target is shares:
            return (values + 0.5) / (values + 2)
        if self.target is trials:
            return np.stack([values, np.maximum(values, 8)], -1)
        return np.stack([values, values], -1) if self.loss.spec.target.columns > 1 else values

    def draw(self, rng, shape, dtype=np.float64):
        """A tuple of outputs and a target, for samples of this shape."""
        shape = (shape,) if isinstance(shape, int) else shape
        if self.outputs:
            outputs = self.outputs(rng, shape)
        else:
            outputs = [rng.standard_normal(shape) for _ in self.loss.output_names]
        target = np.asarray(self.target(rng, shape))
        target = target.astype(dtype) if target.dtype.kind == "f" else target
        return tuple(np.asarray(x, dtype) for x in outputs), target


def real(rng, shape):
    return rng.standard_normal(shape)


def counts(rng, shape):
    return np.asarray(rng.negative_binomial(2, 0.4, shape), float)


def amounts(rng, shape):
    return rng.gamma(2, 1, shape)


def inflated(rng, shape):
    return rng.negative_binomial(4, 0.4, shape) * 1.0 * (rng.random(shape) < 0.7)


def claims(rng, shape):
    return amounts(rng, shape) * (rng.random(shape) < 0.6)


def shares(rng, shape):
    return rng.beta(2, 3, shape)


def trials(rng, shape):
    count = rng.integers(1, 30, shape)
    return np.stack([rng.binomial(count, 0.4), count], -1).astype(float)


def _censored(values, others, floor, rng):
    """Exact, open above, open below, and closed."""
    kind = rng.choice(4, np.shape(values), p=[0.4, 0.3, 0.15, 0.15])
    lower, upper = np.where(kind == 2, floor, values), np.where(kind == 3, others, values)
    return np.stack([lower, np.where(kind == 1, np.inf, upper)], -1)


def intervals(rng, shape):
    values = real(rng, shape)
    return _censored(values, values + rng.uniform(0.05, 2, shape), -np.inf, rng)


def lifetimes(rng, shape):
    values = amounts(rng, shape)
    return _censored(values, values * rng.uniform(1.05, 4, shape), 0, rng)


def mild_spread(rng, shape):
    """For a loss that grows as an exponential of its spread's exponential."""
    return [rng.standard_normal(shape), rng.uniform(-0.7, 0.7, shape)]


def coins(rng, shape):
    return np.asarray(rng.integers(2, size=shape), float)


def labels(classes):
    return lambda rng, shape: rng.integers(classes, size=shape)


def rows(width, count=1):
    return lambda rng, shape: [2 * rng.standard_normal((*shape, width)) for _ in range(count)]


def teacher(width):
    return lambda rng, shape: rows(width)(rng, shape)[0]


def layer(rng, shape):
    return [rng.standard_normal(size) for size in ((*shape, 6), (21, 6), 21)]


def positive_spread(rng, shape):
    return [rng.standard_normal(shape), rng.uniform(0.3, 3, shape)]


def spread(name, variance, outputs=None, **options):
    loss = fl.HeteroscedasticNLL(spread=name, **options)
    floor = options.get("min_variance", 0)
    nll = gaussian(lambda xp, s: variance(xp, s) + floor)
    return Entry("_".join([name, *options]), loss, real, nll, outputs, timed=not options)


VARIANCES = {
    "log_variance": lambda xp, s: xp.exp(s),
    "log_std": lambda xp, s: xp.exp(2 * s),
    "variance": lambda xp, s: s,
    "std": lambda xp, s: s * s,
    "softplus_variance": lambda xp, s: xp.softplus(s),
    "softplus_std": lambda xp, s: xp.softplus(s) ** 2,
}


def gumbel(y, loc, log_scale):
    z = (y - loc) / np.exp(log_scale)
    return log_scale + z + np.exp(-z)


# The manual's example. It is no entry, since its left tail overflows float32 on ordinary draws.
GUMBEL = fl.from_formula(
    gumbel, mean=lambda loc, s: loc + np.euler_gamma * np.exp(s), mode=lambda loc, s: loc
)

LOG_HYPERBOLIC_AREA = math.log(2 * 0.6019072301972346)  # twice the Bessel function K1 at 1


def hyperbolic(y, location):
    return np.sqrt(1 + (y - location) ** 2) + LOG_HYPERBOLIC_AREA


def asymmetric_laplace(y, location):
    """The pinball loss of the upper quartile, with the constant that makes it a likelihood."""
    return np.maximum(0.75 * (y - location), 0.25 * (location - y)) + math.log(16 / 3)


def skew_logistic(y, location, log_scale):
    """SciPy's `genlogistic` with a shape of 2."""
    z = (y - location) * np.exp(-log_scale)
    return log_scale + np.logaddexp(0, z) + 2 * np.logaddexp(0, -z) - math.log(2)


def skew_logistic_textbook(xp, y, location, log_scale):
    z = (y - location) / xp.exp(log_scale)
    return log_scale + z + 3 * xp.softplus(-z) - math.log(2)


def binomial(successes, trials, logit):
    log_choices = -np.log1p(trials) - betaln(successes + 1, trials - successes + 1)
    return trials * np.logaddexp(0, logit) - successes * logit - log_choices


BINOMIAL = Entry(
    "formula_two_columns",
    fl.from_formula(
        binomial,
        targets=2,
        mean=lambda logit: 1 / (1 + np.exp(-logit)),
        mode=lambda logit: logit > 0,
        start=lambda mean, median, std: 0,
        support=lambda successes, trials: (successes >= 0) & (successes <= trials),
    ),
    trials,
    book.binomial,
    timed=False,
)

# Each is a normalised likelihood, with its true mean and mode.
FORMULAS = [
    Entry(
        "formula_smooth",
        fl.from_formula(hyperbolic, mean=lambda location: location, mode=lambda location: location),
        real,
        lambda xp, y, x: (1 + (x - y) ** 2) ** 0.5 + LOG_HYPERBOLIC_AREA,
        timed=False,
    ),
    Entry(
        "formula_kinked",
        fl.from_formula(
            asymmetric_laplace,
            mean=lambda location: location - 8 / 3,
            mode=lambda location: location,
        ),
        real,
        lambda xp, y, x: abs(y - x) / 2 + (y - x) / 4 + math.log(16 / 3),
        timed=False,
    ),
    Entry(
        "formula_two_outputs",
        fl.from_formula(
            skew_logistic,
            mean=lambda location, log_scale: location + np.exp(log_scale),
            mode=lambda location, log_scale: location + math.log(2) * np.exp(log_scale),
        ),
        real,
        skew_logistic_textbook,
        timed=False,
    ),
]

HETEROSCEDASTIC = fl.HeteroscedasticNLL()
FLOORED = fl.HeteroscedasticNLL(spread="softplus_std", min_variance=0.25)


def halved(loss):
    return book.with_scale(loss, lambda xp, s: s / 2)


def floored(loss):
    return book.with_scale(loss, lambda xp, s: xp.log(xp.softplus(s) ** 2 + 0.25) / 2)


WRAPPERS = [
    Entry(
        "zero_inflated_poisson",
        fl.ZeroInflated(fl.PoissonNLL()),
        inflated,
        book.zero_inflated(poisson),
    ),
    Entry(
        "zero_inflated_negative_binomial",
        fl.ZeroInflated(fl.NegativeBinomialNLL()),
        inflated,
        book.zero_inflated(negative_binomial),
    ),
    Entry(
        "censored_gaussian",
        fl.Censored(fl.GaussianNLL(variance=2.25)),
        intervals,
        fixed(book.censored_gaussian, 1.5),
    ),
    Entry(
        "censored_heteroscedastic",
        fl.Censored(HETEROSCEDASTIC),
        intervals,
        halved(book.censored_gaussian),
    ),
    Entry("censored_laplace", fl.Censored(fl.LaplaceNLL()), intervals, book.censored_laplace),
    Entry(
        "censored_log_normal",
        fl.Censored(fl.LogNormalNLL()),
        lifetimes,
        book.censored_log_normal,
        mild_spread,
    ),
    Entry(
        "censored_weibull",
        fl.Censored(fl.WeibullNLL()),
        lifetimes,
        book.censored_weibull,
        mild_spread,
    ),
    Entry(
        "crps_gaussian",
        fl.CRPS(fl.GaussianNLL(variance=2.25)),
        real,
        fixed(book.crps_gaussian, 1.5),
    ),
    Entry("crps_heteroscedastic", fl.CRPS(HETEROSCEDASTIC), real, halved(book.crps_gaussian)),
    Entry("crps_floored", fl.CRPS(FLOORED), real, floored(book.crps_gaussian)),
    Entry("crps_laplace", fl.CRPS(fl.LaplaceNLL()), real, book.crps_laplace),
    Entry(
        "crps_log_normal", fl.CRPS(fl.LogNormalNLL()), amounts, book.crps_log_normal, mild_spread
    ),
]

# The benchmark reports these apart from the others.
SPECIALISED = [
    Entry("quantile", fl.Quantile(level=0.75), real, book.quantile(0.75)),
    Entry("huber", fl.Huber(delta=0.75), real, book.huber(0.75)),
    Entry("tweedie", fl.TweedieDeviance(), claims, book.tweedie(1.5)),
    Entry("tweedie_power", fl.TweedieDeviance(power=1.2), claims, book.tweedie(1.2)),
    Entry("focal", fl.BinaryCrossEntropy(focal_gamma=2), coins, book.focal(2)),
    Entry(
        "focal_soft",
        fl.BinaryCrossEntropy(focal_gamma=0.5, pos_weight=3),
        lambda rng, shape: rng.random(shape),
        book.focal(0.5, 3),
    ),
    Entry("beta_shares", fl.BetaNLL(), shares, book.beta),
    Entry("beta_shares_fixed", fl.BetaNLL(concentration=6), shares, fixed(book.beta, 6)),
    Entry("log_normal", fl.LogNormalNLL(), amounts, book.log_normal),
    Entry("weibull", fl.WeibullNLL(), amounts, book.weibull, mild_spread),
    Entry("weibull_fixed", fl.WeibullNLL(shape=2), amounts, fixed(book.weibull, 2)),
    Entry("von_mises", fl.VonMisesNLL(), real, book.von_mises),
    Entry("von_mises_fixed", fl.VonMisesNLL(concentration=3), real, fixed(book.von_mises, 3)),
    *WRAPPERS,
]

ELEMENTWISE = [
    Entry("mse", fl.MSE(), real, lambda xp, y, x: (x - y) ** 2),
    Entry(
        "gaussian",
        fl.GaussianNLL(variance=2.5),
        real,
        lambda xp, y, x: ((x - y) ** 2 / 2.5 + math.log(2.5) + LOG_2PI) / 2,
    ),
    Entry("heteroscedastic", fl.HeteroscedasticNLL(), real, log_variance),
    *(
        spread(name, variance, positive_spread if name in ("variance", "std") else None, **options)
        for name, variance in VARIANCES.items()
        for options in ({}, {"min_variance": 0.25})
        if options or name != "log_variance"
    ),
    Entry("binary", fl.BinaryCrossEntropy(), coins, binary),
    Entry(
        "binary_pos_weight",
        fl.BinaryCrossEntropy(pos_weight=3),
        lambda rng, shape: rng.random(shape),
        lambda xp, y, x: binary(xp, y, x, 3),
        timed=False,
    ),
    Entry("poisson", fl.PoissonNLL(), counts, poisson),
    Entry("gamma", fl.GammaNLL(), amounts, gamma),
    Entry("gamma_fixed", fl.GammaNLL(shape=2.5), amounts, fixed(gamma, 2.5)),
    Entry("negative_binomial", fl.NegativeBinomialNLL(), counts, negative_binomial),
    Entry(
        "negative_binomial_fixed",
        fl.NegativeBinomialNLL(size=3),
        counts,
        fixed(negative_binomial, 3),
    ),
    Entry("laplace", fl.LaplaceNLL(), real, laplace),
    Entry("laplace_fixed", fl.LaplaceNLL(scale=0.7), real, fixed(laplace, 0.7)),
    Entry("student_t", fl.StudentTNLL(), real, student_t),
    Entry("student_t_fixed", fl.StudentTNLL(df=4), real, fixed(student_t, 4)),
    *SPECIALISED,
    *FORMULAS,
    BINOMIAL,
]

OPTIONS = {"label_smoothing": 0.1, "temperature": 1.7, "softcap": 4.0, "z_loss": 0.01}
DIVERGENCES = [
    Entry("kl", fl.KLDivergence(), teacher(37), outputs=rows(37)),
    Entry("kl_reverse", fl.KLDivergence(beta=1, temperature=1.7), teacher(5), outputs=rows(5)),
    Entry("kl_mixed", fl.KLDivergence(beta=0.3), teacher(21), outputs=rows(21)),
]
ROWWISE = [
    Entry("cross_entropy_3", fl.CrossEntropy(), labels(3), outputs=rows(3)),
    Entry("cross_entropy_37", fl.CrossEntropy(), labels(37), outputs=rows(37)),
    Entry(
        "cross_entropy_options",
        fl.CrossEntropy(class_weight=[1, 2, 0.5, 0, 3], **OPTIONS),
        labels(5),
        outputs=rows(5),
    ),
    Entry(
        "cross_entropy_probabilities",
        fl.CrossEntropy(class_weight=[1, 2, 0.5, 3]),
        lambda rng, shape: rng.random((*shape, 4)),
        outputs=rows(4),
    ),
    Entry("focal_classes", fl.CrossEntropy(focal_gamma=2), labels(19), outputs=rows(19)),
    Entry(
        "focal_options",
        fl.CrossEntropy(focal_gamma=0.7, class_weight=[1, 2, 0.5, 0, 3], **OPTIONS),
        labels(5),
        outputs=rows(5),
    ),
    *DIVERGENCES,
    Entry(
        "mixture",
        fl.GaussianMixtureNLL(),
        real,
        outputs=lambda rng, shape: [x / 2 for x in rows(3, 3)(rng, shape)],
    ),
    Entry("linear", fl.LinearCrossEntropy(), labels(21), outputs=layer),
]

BETA = Entry("beta", fl.HeteroscedasticNLL(beta=0.5, min_variance=0.1), real, timed=False)
ALL = [*ELEMENTWISE, BETA, *ROWWISE]
BY_NAME = {entry.name: entry for entry in ALL}
