"""`Censored`, `CRPS` and `ZeroInflated`, over every loss that they take."""

import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

import fusedloss as fl
from fusedloss import reference
from tests.catalogue import VARIANCES, inflated, intervals, lifetimes
from tests.helpers import assert_close, assert_same, check
from tests.losses.test_hvp import by_differences, like

REAL = [
    fl.GaussianNLL(variance=0.5),
    *(fl.HeteroscedasticNLL(spread=name, min_variance=x) for name in VARIANCES for x in (0, 0.3)),
    *[fl.LaplaceNLL(), fl.LaplaceNLL(scale=2)],
]
LOG_NORMALS = [fl.LogNormalNLL(), fl.LogNormalNLL(sigma=1.3)]
CENSORED = [*map(fl.Censored, [*REAL, *LOG_NORMALS, fl.WeibullNLL(), fl.WeibullNLL(shape=0.7)])]
SCORES = [*map(fl.CRPS, [*REAL, *LOG_NORMALS])]
INFLATED = [
    *map(
        fl.ZeroInflated, [fl.PoissonNLL(), fl.NegativeBinomialNLL(), fl.NegativeBinomialNLL(size=2)]
    )
]


def draw(loss, rng, n, dtype=np.float64):
    is_positive = loss.spec.target.support.low == 0
    if loss in INFLATED:
        y = inflated(rng, n)
    else:
        y = (lifetimes if is_positive else intervals)(rng, n)
        y = y if loss in CENSORED else rng.gamma(2, 1, n) - 2 * (not is_positive)
    outputs = [rng.standard_normal(n), *rng.uniform(0.2, 0.9, (len(loss.output_names) - 1, n))]
    return tuple(x.astype(dtype) for x in outputs), y.astype(dtype)


@pytest.mark.parametrize("loss", [*CENSORED, *SCORES, *INFLATED], ids=repr)
def test_against_the_reference(loss, isa, rng):
    for dtype in (np.float32, np.float64):
        outputs, y = draw(loss, rng, 150, dtype)
        check(loss, outputs, y, dtype, reduction="none")
    vector = like(outputs, rng)
    assert_close(loss.hvp(outputs, y, vector), by_differences(loss, outputs, y, vector), 1e-7)
    assert all((x >= 0).all() for x in loss.grad_and_hess(outputs, y)[1])


@pytest.mark.parametrize("loss", CENSORED, ids=repr)
def test_censored_is_scipys_probability(loss, rng):
    outputs, y = draw(loss, rng, 200)
    law, (lower, upper) = loss.distribution(outputs), y.T
    mass = np.where(
        law.cdf(lower) > 0.5, law.sf(lower) - law.sf(upper), law.cdf(upper) - law.cdf(lower)
    )
    expected = np.where(lower == upper, law.pdf(lower), mass)
    assert_close(np.exp(-loss(outputs, y, reduction="none")), expected, 1e-12)


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("distance", [3, 1e4, 5e6])
@pytest.mark.parametrize(
    ("inner", "tail"),
    [
        (fl.HeteroscedasticNLL(spread="log_std"), lambda z: mpmath.ncdf(-z)),
        (fl.LaplaceNLL(), lambda z: mpmath.exp(-z)),
    ],
    ids=["normal", "laplace"],
)
def test_hvp_of_an_interval_far_out_in_a_tail(inner, tail, distance, side, isa):
    for width in np.array([1e-2, 0.5, 0.8, 5]) / distance:
        near, far = distance, distance + width

        def exact(location, log_scale, ends=(near, far)):
            first, last = (tail((y - side * location) / mpmath.exp(log_scale)) for y in ends)
            return -mpmath.log(first - last)

        with mpmath.workdps(60):
            orders = [[(2, 0), (1, 1)], [(1, 1), (0, 2)]]
            expected = [[float(mpmath.diff(exact, (0, 0), n)) for n in row] for row in orders]
        y = np.tile(sorted([side * near, side * far]), (2, 1))
        found = fl.Censored(inner).hvp(np.zeros((2, 2)), y, np.eye(2), reduction="sum")
        np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("loss", CENSORED, ids=repr)
def test_bounds_that_say_nothing_or_are_nan(loss, dtype, isa):
    outputs = tuple(np.ones((len(loss.output_names), 5), dtype))
    y = dtype([[-np.inf, np.inf], [np.nan, 1], [1, np.nan], [-np.inf, np.nan], [np.nan, np.inf]])
    values, grads = loss.value_and_grad(outputs, y, reduction="none")
    for x in (values, *grads):
        assert_same(x, [0, *[np.nan] * 4])


@pytest.mark.parametrize("loss", CENSORED[-4:], ids=repr)
def test_a_lifetime_is_open_at_zero_and_at_minus_infinity(loss):
    outputs = np.zeros(len(loss.output_names))
    assert loss(outputs, [0, 2]) == loss(outputs, [-np.inf, 2])
    for bad in ([-1, 2], [0, 0], [3, 2], [np.inf, np.inf]):
        with pytest.raises(ValueError, match=r"upper bound.*target\[1, 0\] is \["):
            loss(outputs, [[[1, 1]], [bad]])


@pytest.mark.parametrize("loss", SCORES, ids=repr)
def test_crps_is_its_integral(loss, rng):
    outputs, y = draw(loss, rng, 1)
    outputs = np.ravel(outputs).squeeze()
    law = loss.distribution(outputs)
    below = integrate.quad(lambda t: law.cdf(t) ** 2, law.support()[0], y[0])[0]
    above = integrate.quad(lambda t: law.sf(t) ** 2, y[0], np.inf)[0]
    assert loss(outputs, y[0]) == pytest.approx(below + above, rel=1e-7)


def test_crps_agrees_with_scoringrules(rng):
    rules = pytest.importorskip("scoringrules")
    location, log_scale, y = rng.standard_normal(300), rng.uniform(-2, 1, 300), rng.gamma(2, 1, 300)
    for inner, score in [
        (fl.HeteroscedasticNLL(spread="log_std"), rules.crps_normal),
        (fl.LaplaceNLL(), rules.crps_laplace),
        (fl.LogNormalNLL(), rules.crps_lognormal),
    ]:
        found = fl.CRPS(inner)((location, log_scale), y, reduction="none")
        assert_close(found, score(y, location, np.exp(log_scale)), 1e-12)


@pytest.mark.parametrize(
    "loss", [x for x in SCORES if "Het" not in repr(x) or x.loss.min_variance], ids=repr
)
def test_the_curvature_of_crps_is_its_expected_hessian(loss, rng):
    outputs = tuple(np.full((len(loss.output_names), 20_000), 0.4))
    y = loss.distribution(outputs).ppf((np.arange(20_000) + 0.5) / 20_000)
    for p, curvature in enumerate(loss.grad_and_hess(outputs, y)[1]):
        unit = tuple(np.full(20_000, 1.0 * (p == q)) for q in range(len(outputs)))
        assert loss.hvp(outputs, y, unit)[p].sum() == pytest.approx(curvature[0], rel=0.02)


@pytest.mark.parametrize("loss", INFLATED, ids=repr)
def test_the_curvature_with_extra_zeros_is_the_information(loss, isa):
    counts = np.arange(400.0)
    outputs = tuple(np.full((len(loss.output_names), 400), 0.6))
    chances = loss.distribution(outputs).pmf(counts)
    for grad, curvature in zip(*loss.grad_and_hess(outputs, counts), strict=True):
        assert chances @ curvature == pytest.approx(chances @ grad**2, rel=1e-12)


def test_both_ways_to_a_zero_may_be_beyond_the_range(dtype, isa):
    outputs, y = (dtype([7, 7, 2]), dtype([-1500, -900, -np.inf])), dtype([0, 0, 0])
    found = INFLATED[0].value_and_grad(outputs, y, reduction="none")
    expected = reference.value_and_grad(INFLATED[0], outputs, y, reduction="none")
    assert_close((found[0], *found[1]), (expected[0], *expected[1]), 1e-6)


@pytest.mark.parametrize("loss", INFLATED, ids=repr)
def test_the_distribution_with_extra_zeros(loss, rng):
    law, counts = loss.distribution(draw(loss, rng, 7)[0]), np.arange(500)[:, None]
    chances, levels = law.pmf(counts), np.array([0.05, 0.6, 0.8, 0.99])[:, None]
    assert_close(law.cdf(counts), chances.cumsum(0), 1e-13)
    assert_close(law.sf(counts[:5]), 1 - chances.cumsum(0)[:5], 1e-11)
    assert_close(law.var(), (chances * (counts - law.mean()) ** 2).sum(0), 1e-10)
    expected = (chances.cumsum(0)[:, None] < levels).sum(0)
    assert_same((law.ppf(levels), law.isf(1 - levels)), (expected, expected))
    assert_same(law.ppf(law.cdf(counts[:3])), np.tile(counts[:3], 7))
    assert_same(law.interval(0.9), (law.ppf(0.05), law.ppf(0.95)))
    assert_close((law.rvs((40_000, 7), random_state=0) == 0).mean(0), chances[0], 0.01)


def test_the_distribution_of_a_mixture(rng):
    logits, means, log_stds = outputs = tuple(rng.standard_normal((3, 6, 4)))
    logits[0, 1], means[0, 1] = -np.inf, np.nan
    loss, x = fl.GaussianMixtureNLL(), rng.standard_normal(6)
    law, weights = loss.distribution(outputs), fl.softmax(logits, -1)
    assert_close(-law.logpdf(x), loss(outputs, x, reduction="none"), 1e-13)
    assert_close(
        law.cdf(x),
        np.nansum(weights * stats.norm.cdf(x[:, None], means, np.exp(log_stds)), 1),
        1e-13,
    )
    levels = np.array([1e-200, 1e-9, 0.3, 0.5, 0.9])[:, None]
    np.testing.assert_allclose(law.cdf(law.ppf(levels)) / levels, 1, rtol=1e-11)
    np.testing.assert_allclose(law.sf(law.isf(levels)) / levels, 1, rtol=1e-11)
    assert_same(law.ppf([[0], [1], [2]])[:, 0], [-np.inf, np.inf, np.nan])
    draws = law.rvs((40_000, 6), random_state=rng)
    assert_close(law.cdf(draws).mean(0), np.full(6, 0.5), 0.005)
    assert_close(draws.std(0), law.std(), 0.03)
    assert law.rvs().shape == (6,)
    with pytest.raises(ValueError, match="must end with"):
        law.rvs((6, 1))


@pytest.mark.parametrize(
    ("wrapper", "inner"),
    [
        *[(fl.Censored, fl.MSE()), (fl.Censored, CENSORED[0]), (fl.CRPS, fl.WeibullNLL())],
        *[
            (fl.CRPS, fl.CrossEntropy()),
            (fl.ZeroInflated, fl.GammaNLL()),
            (fl.ZeroInflated, INFLATED[0]),
        ],
    ],
)
def test_a_loss_that_cannot_be_wrapped(wrapper, inner):
    with pytest.raises(TypeError, match=f"{wrapper.__name__} takes .*NLL, not"):
        wrapper(inner)


@pytest.mark.parametrize("loss", [*CENSORED, *SCORES, *INFLATED], ids=repr)
def test_the_best_constant(loss, rng):
    y = draw(loss, rng, 300)[1]
    outputs = loss.initial_outputs(y)
    assert np.abs(loss.value_and_grad(outputs, y)[1]).max() < (1e-6 if loss.spec.smooth else 5e-3)


def test_other_bad_input():
    with pytest.raises(ValueError, match="beta=0"):
        fl.CRPS(fl.HeteroscedasticNLL(beta=0.5))
    with pytest.raises(ValueError, match=r"shape \(3,\), but Censored needs 2 numbers"):
        CENSORED[0](np.zeros(3), np.zeros(3))
    with pytest.raises(ValueError, match=r"positive variance, but outputs\[1\]\[1\] is 0"):
        fl.CRPS(fl.HeteroscedasticNLL(spread="std"))((0.0, [1.0, 0]), [1.0, 1])
    with pytest.raises(TypeError, match=r"np\.stack"):
        CENSORED[0](np.zeros(2), (np.zeros(2), np.ones(2)))
    with pytest.raises(ValueError, match="focal_gamma takes no probabilities"):
        fl.CrossEntropy(focal_gamma=2)(np.eye(3), np.eye(3))
    for make, option in [(fl.TweedieDeviance, {"power": 2}), (fl.Quantile, {"level": 0})]:
        with pytest.raises(ValueError, match="must be between"):
            make(**option)
