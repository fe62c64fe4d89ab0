"""Each loss as a distribution: its density, peak, curvature and best constant."""

import mpmath
import numpy as np
import pytest
from scipy import optimize, special, stats

import fusedloss as fl
from tests.catalogue import BETA, BY_NAME, ELEMENTWISE, FORMULAS, OPTIONS, ROWWISE, lifetimes
from tests.helpers import TOLERANCE, assert_close, assert_same, each

# The losses that SciPy has a distribution for.
LIKELIHOODS = [
    entry
    for entry in ELEMENTWISE
    if entry.loss.spec.likelihood and entry not in FORMULAS and entry.loss.spec.target.columns == 1
]


def log_density(distribution, y):
    return distribution.logpmf(y) if hasattr(distribution, "logpmf") else distribution.logpdf(y)


@each(LIKELIHOODS)
def test_value_is_minus_scipys_log_density(entry, isa, rng):
    outputs, y = entry.draw(rng, 200)
    distribution = entry.loss.distribution(outputs)
    np.testing.assert_allclose(
        entry.loss(outputs, y, reduction="none"), -log_density(distribution, y), rtol=1e-10
    )
    parameters, mean = entry.loss.parameters(outputs), distribution.mean()
    exists = np.isfinite(mean)
    assert_close(
        parameters["probabilities" if entry.loss.spec.target.classifies else "mean"][exists],
        mean[exists],
        1e-12,
    )


@each(LIKELIHOODS)
def test_mode_is_the_peak(entry, rng):
    outputs, _ = entry.draw(rng, 200)
    distribution, mode = entry.loss.distribution(outputs), entry.loss.mode(outputs)
    step = 1 if hasattr(distribution, "logpmf") else 1e-4
    for side in (-step, step):
        assert (log_density(distribution, mode) >= log_density(distribution, mode + side)).all()
    assert not np.shares_memory(mode, outputs[0])


@each(FORMULAS)
def test_mode_of_a_formula_is_the_peak(entry, rng):
    outputs, _ = entry.draw(rng, 200)
    mode = entry.loss.mode(outputs)
    at_mode = entry.loss(outputs, mode, reduction="none")
    for side in (-1e-4, 1e-4):
        assert (at_mode < entry.loss(outputs, mode + side, reduction="none")).all()


@each(LIKELIHOODS)
def test_curvature_is_the_variance_of_the_gradient(entry, dtype, isa, rng):
    outputs, _ = entry.draw(rng, 1, dtype)
    if entry.name == "beta_shares":  # or else some draws round to 1
        outputs[1][:] = 2
    if entry.name.startswith("zero_inflated_neg"):  # or else the tail is too long to sample
        outputs[1][:] = 1
    outputs = tuple(np.repeat(x, 200_000) for x in outputs)
    y = (
        entry.loss.distribution(tuple(x[0] for x in outputs))
        .rvs(200_000, random_state=rng)
        .astype(dtype)
    )
    for grad, hess in zip(*entry.loss.grad_and_hess(outputs, y), strict=True):
        assert hess.min() >= 0
        assert hess.mean(dtype=float) == pytest.approx(grad.var(dtype=float), rel=0.04)


def test_curvatures_that_cancel_in_the_textbook(dtype, isa):
    k = np.array([1e-8, 0.1, 1, 7, 300])
    one, log_k = np.ones(5, dtype), np.log(k).astype(dtype)
    k = np.exp(log_k.astype(float))
    hess = fl.GammaNLL().grad_and_hess((one, log_k), one)[1][1]
    np.testing.assert_allclose(hess, k**2 * special.polygamma(1, k) - k, rtol=TOLERANCE[dtype])
    hess = fl.StudentTNLL().grad_and_hess((one, one, dtype([-30, 20, 20, 20, 20])), one)[1][2]
    np.testing.assert_allclose(hess[:2], [1, 3.5 * np.exp(-40)], rtol=1e-6)


@each([*ELEMENTWISE, BETA, *ROWWISE[:-1]])
def test_grad_and_hess_applies_the_weights(entry, dtype, rng):
    outputs, y = entry.draw(rng, 50, dtype)
    weights = rng.random(50) * (rng.random(50) > 0.2)
    out = tuple(tuple(np.empty_like(x) for x in outputs) for _ in range(2))
    grads, hess = entry.loss.grad_and_hess(outputs, y, sample_weight=weights, out=out)
    assert hess[0] is out[1][0]
    assert_same(
        grads, entry.loss.value_and_grad(outputs, y, sample_weight=weights, reduction="sum")[1]
    )
    assert_close(
        hess, tuple((h.T * weights).T for h in entry.loss.grad_and_hess(outputs, y)[1]), 1e-6
    )


def test_curvature_of_a_broadcast_output_is_summed(rng):
    loss, (outputs, y) = fl.StudentTNLL(), BY_NAME["student_t"].draw(rng, (900, 3))
    narrow = outputs[0], outputs[1][:1], outputs[2][0, 0]
    full = loss.grad_and_hess(tuple(np.broadcast_arrays(*narrow)), y)[1]
    assert_close(
        loss.grad_and_hess(narrow, y)[1],
        (full[0], full[1].sum(0, keepdims=True), full[2].sum()),
        1e-13,
    )


def test_other_curvatures(rng):
    outputs, y = BETA.draw(rng, 9)
    plain = fl.HeteroscedasticNLL(min_variance=0.1)
    factor = plain.parameters(outputs)["variance"] ** 0.5
    assert_close(
        BETA.loss.grad_and_hess(outputs, y)[1],
        tuple(factor * h for h in plain.grad_and_hess(outputs, y)[1]),
        1e-14,
    )
    assert_same(fl.MSE().grad_and_hess(y, y)[1], np.full(9, 2))
    grads, hess = fl.GaussianMixtureNLL().grad_and_hess(*BY_NAME["mixture"].draw(rng, 9))
    assert_close(hess, tuple(g**2 for g in grads), 1e-14)


@each(ELEMENTWISE)
def test_initial_outputs_are_the_best_constant(entry, rng):
    y = (
        3 + 2 * rng.standard_t(5, 500)
        if entry.target.__name__ == "real"
        else entry.draw(rng, 500)[1]
    )
    weights = rng.random(500) * (rng.random(500) > 0.1)
    y[weights == 0] = np.nan
    start = entry.loss.initial_outputs(y, weights)
    assert start.shape == (len(entry.loss.output_names),)
    best = optimize.minimize(
        lambda x: entry.loss(x, y, sample_weight=weights), start, method="Nelder-Mead", tol=1e-10
    )
    assert entry.loss(start, y, sample_weight=weights) <= best.fun + 1e-11


@each(ELEMENTWISE)
def test_initial_outputs_of_a_constant_target_are_finite(entry):
    is_positive = entry.loss.spec.target.support.low_open or entry.target is lifetimes
    for y in map(entry.observed, ([1.0, 1.0], [5.0 if is_positive else 0.0])):
        assert np.isfinite(entry.loss(entry.loss.initial_outputs(y), y))
    with pytest.raises(ValueError, match="no sample"):
        entry.loss.initial_outputs(entry.observed([1.0]), [0])


@pytest.mark.parametrize("dense", [False, True])
def test_initial_logits(dense, rng):
    loss = fl.CrossEntropy(
        class_weight=[1, 2, 3, 4], label_smoothing=0.1, temperature=2, softcap=9, z_loss=0.1
    )
    target = rng.dirichlet(np.ones(4), 60) if dense else np.r_[rng.integers(3, size=59), -100]
    weights = rng.random(60)
    logits = np.tile(loss.initial_outputs(target, weights), (60, 1))
    assert (
        np.abs(loss.value_and_grad(logits, target, sample_weight=weights)[1].sum(0)).max() < 1e-14
    )
    assert_close(fl.CrossEntropy().initial_outputs([2, 0, 1, 2]), np.log([0.25, 0.25, 0.5]), 1e-15)
    with pytest.raises(ValueError, match=r"target\[1\] is -2"):
        fl.CrossEntropy().initial_outputs([0, -2])


@pytest.mark.parametrize("gamma", [0.3, 2, 8])
@pytest.mark.parametrize(
    "options", [{}, {"class_weight": [1, 2, 3, 4], **OPTIONS}], ids=["plain", "options"]
)
def test_initial_focal_logits(gamma, options, rng):
    loss, labels = (
        fl.CrossEntropy(focal_gamma=gamma, **options),
        rng.choice(4, 300, p=[0.9, 0.05, 0.03, 0.02]),
    )
    grad = loss.value_and_grad(np.tile(loss.initial_outputs(labels), (300, 1)), labels)[1]
    assert np.abs(grad.sum(0)).max() < 1e-10 * np.abs(grad).sum()


def test_categorical_distribution(rng):
    logits, labels = rng.standard_normal((3, 8)), rng.integers(3, size=8)
    loss = fl.CrossEntropy(axis=0)
    assert_close(
        -loss.distribution(logits).logpmf(np.eye(3)[labels]),
        loss(logits, labels, reduction="none"),
        1e-12,
    )


@pytest.mark.parametrize("components", [1, 2, 5, 40])
def test_mixture(components, isa, rng):
    loss, y = fl.GaussianMixtureNLL(), rng.standard_normal(40)
    outputs = tuple(size * rng.standard_normal((40, components)) for size in (1, 1.5, 0.4))
    p = loss.parameters(outputs)

    def density(y):
        return (p["weights"] * stats.norm.pdf(y[..., None], p["means"], p["stds"])).sum(-1)

    assert_close(loss(outputs, y, reduction="none"), -np.log(density(y)), 1e-12)
    grid = np.linspace(-7, 7, 701)[:, None]
    assert (density(loss.mode(outputs)) >= density(grid).max(0) * (1 - 1e-12)).all()
    assert_close(p["mean"], (p["weights"] * outputs[1]).sum(1), 1e-12)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_mode_of_a_mixture_has_the_units_of_its_means(unit, rng):
    loss, ((logits, means, log_stds), _) = fl.GaussianMixtureNLL(), BY_NAME["mixture"].draw(rng, 9)
    logits[:, 0], means[:, 0], log_stds[:, 0] = -np.inf, np.nan, np.nan
    scaled = loss.mode((logits, means * unit, log_stds + np.log(unit)))
    assert_close(scaled / unit, loss.mode((logits[:, 1:], means[:, 1:], log_stds[:, 1:])), 1e-8)


def negative_binomial_pmf(k, mean, size):
    k, mean, size = map(mpmath.mpf, (int(k), mean, size))
    choices = mpmath.rf(size, k) / mpmath.factorial(k)
    return choices * (size / (size + mean)) ** size * (mean / (size + mean)) ** k


@pytest.mark.parametrize(
    ("mean", "size"),
    [(1e-9, 1e8), (1e-20, 1), (1e-12, 1e-3), (3, 1e7), (3, 1e14), (3, 1e40), (1e-100, 1e100)],
)
@pytest.mark.parametrize("fixed", [False, True])
def test_negative_binomial_distribution_keeps_extreme_parameters(mean, size, fixed):
    # An ordinary sample lies beside the extreme one.
    log_means = np.log([mean, 2 if fixed else 50])
    if fixed:
        found = fl.NegativeBinomialNLL(size=size).distribution(log_means)
    else:
        found = fl.NegativeBinomialNLL().distribution((log_means, np.log([size, 2])))
        ordinary = stats.nbinom(2, 2 / 52)
        for method, at in [("pmf", 7), ("cdf", 7), ("sf", 700), ("ppf", 0.9), ("isf", 1e-9)]:
            expected = getattr(ordinary, method)(at)
            np.testing.assert_allclose(getattr(found, method)(at)[1], expected, rtol=1e-11)
        np.testing.assert_allclose(np.array(found.stats("mvsk"))[:, 1], ordinary.stats("mvsk"))

    with mpmath.workdps(800):
        pmf = [negative_binomial_pmf(k, mean, size) for k in range(3)]
        below, above = np.cumsum(pmf), 1 - np.cumsum(pmf)
    k = np.arange(3)[:, None]
    for method, expected in [("pmf", pmf), ("cdf", below), ("sf", above)]:
        expected = [float(x) for x in expected]
        np.testing.assert_allclose(getattr(found, method)(k)[:, 0], expected, rtol=1e-11)
    np.testing.assert_allclose(found.mean()[0], mean, rtol=1e-13)
    np.testing.assert_allclose(found.var()[0], mean + mean**2 / size, rtol=1e-13)
    assert found.ppf(0.9)[0] == (5 if mean == 3 else 0)
    draws = found.rvs((20_000, 2), random_state=0)
    assert draws[:, 0].mean() == pytest.approx(mean, abs=5 * (mean / 20_000) ** 0.5)


def test_negative_binomial_distribution_at_its_limits():
    found = fl.NegativeBinomialNLL().distribution(([-np.inf, 0, 0, np.nan], [0, np.inf, 800, 0]))
    poisson = stats.poisson([0, 1, 1, np.nan])
    for method, at in [("pmf", 0), ("pmf", 2), ("cdf", 1), ("sf", 1), ("ppf", 0.9)]:
        np.testing.assert_allclose(getattr(found, method)(at), getattr(poisson, method)(at), 1e-12)


def test_bernoulli_distribution_keeps_extreme_logits():
    logits = np.array([-800, -40, 0.5, 20, 40, 800])
    found, rest = fl.BinaryCrossEntropy().distribution(logits), special.expit(-logits)
    np.testing.assert_allclose(found.logpmf(0), -np.logaddexp(0, logits), rtol=1e-14)
    np.testing.assert_allclose(found.logpmf(1), -np.logaddexp(0, -logits), rtol=1e-14)
    np.testing.assert_allclose(found.cdf(0), rest, rtol=1e-14)
    np.testing.assert_allclose(found.var(), rest * special.expit(logits), rtol=1e-14)
    np.testing.assert_allclose(found.entropy()[2], stats.bernoulli(rest[2]).entropy(), rtol=1e-14)
    assert_same(found.ppf(0.5), logits > 0)
    assert_same(found.isf(0.7), logits > 1)
    assert_close(found.rvs((4000, 6), random_state=0).mean(0), special.expit(logits), 0.02)


@pytest.mark.parametrize(
    ("spread", "output", "log_std"),
    [
        ("log_variance", 1000, 500),
        ("log_variance", -1000, -500),
        ("log_std", 500, 500),
        ("log_std", -500, -500),
        ("std", -1e200, np.log(1e200)),
        ("softplus_variance", -1000, -500),
        ("softplus_std", -500, -500),
        ("softplus_std", 1e200, np.log(1e200)),
    ],
)
def test_a_std_is_kept_where_its_square_is_out_of_range(spread, output, log_std):
    loss = fl.HeteroscedasticNLL(spread=spread)
    found = loss.distribution((0.0, output))
    np.testing.assert_allclose(found.ppf(special.ndtr(1)), np.exp(log_std), rtol=1e-12)


@pytest.mark.parametrize("spread", ["log_variance", "log_std", "std", "softplus_std"])
@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_initial_spread_at_any_scale(spread, unit):
    loss = fl.HeteroscedasticNLL(spread=spread)
    found = loss.distribution(loss.initial_outputs([unit, 5 * unit]))
    np.testing.assert_allclose(found.ppf(special.ndtr([0, 1])), [3 * unit, 5 * unit], rtol=1e-12)


@pytest.mark.parametrize("loss", [fl.GammaNLL(), fl.NegativeBinomialNLL()], ids=repr)
def test_a_mode_at_zero_whatever_the_mean(loss, dtype):
    assert_same(loss.mode((dtype([800, 800, np.nan]), dtype([0, -1, -1]))), [0, 0, np.nan])


def test_mode_of_a_gamma_whose_shape_is_nearly_one():
    np.testing.assert_allclose(fl.GammaNLL().mode((0.0, 1e-20)), 1e-20, rtol=1e-14)


@pytest.mark.parametrize("df", [None, 2])
def test_initial_scale_of_student_t_stays_finite_on_ties(df):
    loss, y = fl.StudentTNLL(df=df), [1.0] * 9 + [2.0]
    start = loss.initial_outputs(y)
    assert start[0] == pytest.approx(1)
    assert np.abs(start).max() < 50
    assert -np.inf < loss(start, y) < -10


def test_what_has_no_meaning_says_so():
    with pytest.raises(NotImplementedError, match="GaussianNLL"):
        fl.MSE().distribution([1.0])
    with pytest.raises(NotImplementedError, match="GaussianMixtureNLL has no"):
        fl.GaussianMixtureNLL().initial_outputs([1.0])
