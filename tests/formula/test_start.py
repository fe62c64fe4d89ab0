"""`initial_outputs` is a minimum over all rows, for formulas and for losses that search for it."""

from functools import partial

import numpy as np
import pytest
from scipy import optimize, special, stats

import fusedloss as fl
from fusedloss import reference
from fusedloss._fitting.constants import Sample, minimise
from tests.catalogue import ELEMENTWISE, GUMBEL, SPECIALISED
from tests.helpers import assert_close, each


def best_gumbel(y):
    """The location has a closed form for each scale, and the scale is the root of its score."""

    def score(log_scale):
        return np.exp(log_scale) - y.mean() + y @ special.softmax(-y / np.exp(log_scale))

    log_scale = optimize.brentq(score, -50, 300, xtol=1e-14)
    scale = np.exp(log_scale)
    return [scale * (np.log(len(y)) - special.logsumexp(-y / scale)), log_scale]


@pytest.mark.parametrize(
    ("n", "outlier"), [(4000, -800), (4000, -1e6), (4000, 1e9), (600_001, -800), (50, -1e100)]
)
def test_one_outlier_among_many_rows(n, outlier, rng):
    y = rng.gumbel(5, 1, n)
    y[1] = outlier
    found, expected = GUMBEL.initial_outputs(y), best_gumbel(y)
    assert GUMBEL(found, y) == pytest.approx(GUMBEL(np.array(expected), y), rel=1e-12)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_bound_that_one_row_sets(rng):
    shifted_exponential = fl.from_formula(
        lambda y, low, log_scale: np.where(
            y >= low, log_scale + (y - low) * np.exp(-log_scale), np.inf
        )
    )
    y = rng.exponential(2, 5000) - 40
    y[77] = -45
    expected = [-45, np.log(y.mean() + 45)]
    np.testing.assert_allclose(shifted_exponential.initial_outputs(y), expected, rtol=1e-6)


def test_a_kink_with_many_ties(rng):
    laplace = fl.from_formula(lambda y, m, log_b: abs(y - m) * np.exp(-log_b) + log_b)
    y = rng.poisson(2.2, 3001).astype(float)
    expected = [2, np.log(np.abs(y - 2).mean())]
    np.testing.assert_allclose(laplace.initial_outputs(y), expected, rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-100, 1e-15, 1, 1e15, 1e100])
def test_units_change_nothing(unit, rng):
    y = unit * rng.gamma(2, 1, 1001)
    for nll, expected in (
        (lambda y, m: (y - m) ** 2, y.mean()),
        (lambda y, m: np.maximum(0.9 * (y - m), 0.1 * (m - y)), np.sort(y)[900]),
        (lambda y, m: np.sqrt((y - m) ** 2), np.median(y)),  # its gradient is NaN on a target
    ):
        np.testing.assert_allclose(fl.from_formula(nll).initial_outputs(y), [expected], rtol=1e-6)


def test_a_mixture_does_not_stay_symmetric(rng):
    def nll(y, a, b, log_std):
        first, second = (-(((y - mean) * np.exp(-log_std)) ** 2) / 2 for mean in (a, b))
        return log_std - np.logaddexp(first, second)

    low, high = rng.normal(-5, 1, 100), rng.normal(9, 1, 900)
    *means, _ = fl.from_formula(nll).initial_outputs(np.r_[low, high])
    np.testing.assert_allclose(sorted(means), [low.mean(), high.mean()], rtol=1e-6)


def test_more_outputs_than_are_guessed_at_once(rng):
    def nll(y, a, b, c, mean, variance):
        penalty = (a - 3) ** 2 + (a + b) ** 2 + np.exp(c) - 2 * c
        return penalty + np.log(variance) + (y - mean) ** 2 / variance

    y = rng.normal(1e4, 30, 700)
    expected = [3, -3, np.log(2), y.mean(), y.var()]
    np.testing.assert_allclose(fl.from_formula(nll).initial_outputs(y), expected, rtol=1e-6)


def test_a_formula_that_is_infinite_on_one_row(rng):
    y = rng.standard_normal(5000)
    y[1] = 0
    with pytest.raises(ValueError, match="found no constant outputs"):
        fl.from_formula(lambda y, m: (y - m) ** 2 - np.log(abs(y))).initial_outputs(y)


@pytest.mark.parametrize("start", [[0, 0, 45], [1e6, -20, 0], [0, 200, -5]])
def test_the_search_leaves_a_plateau_or_a_wall(start, rng):
    y, loss = rng.standard_t(5, 2000), fl.StudentTNLL()
    df, location, scale = stats.t.fit(y)
    found = minimise(loss, Sample.of(y, None), np.array(start, float))
    assert loss(found, y) <= loss(np.array([location, np.log(scale), np.log(df)]), y)


@each(ELEMENTWISE)
@pytest.mark.parametrize(
    "y", [[1.0], [1.0] * 50, [1.0] * 45 + [0.1, 0.2, 0.3, 0.5, 0.9]], ids=["one", "all", "most"]
)
def test_a_minimum_at_infinity_gives_a_moderate_number(entry, y):
    y = entry.observed(y)
    found = entry.loss.initial_outputs(y)
    assert np.abs(found).max() < 200
    assert np.isfinite(entry.loss(found, y))


@each([entry for entry in ELEMENTWISE if not entry.loss.spec.target.classifies])
@pytest.mark.parametrize("outlier", [1e3, 1e12])
def test_no_step_lowers_the_loss(entry, outlier, rng):
    y = entry.target(rng, (3001,))
    y[1] = entry.observed(outlier)
    found = entry.loss.initial_outputs(y)
    # Beside such an outlier the reference loses an angle's digits, and a narrow interval's.
    value = entry.loss if entry in SPECIALISED else partial(reference.value, entry.loss)
    least = value(found, y)
    for step in np.r_[np.eye(len(found)), -np.eye(len(found))]:
        for size in (1e-1, 1e-3):
            moved = found + size * step * np.maximum(np.abs(found), 0.1)
            assert value(moved, y) >= least - 1e-13 * abs(least)


@each(ELEMENTWISE)
@pytest.mark.parametrize("weight", [1e308, 1e-310])
def test_the_scale_of_the_weights_cancels(entry, weight, rng):
    y = entry.target(rng, (301,))
    weighted = entry.loss.initial_outputs(y, np.full(301, weight))
    assert_close(weighted, entry.loss.initial_outputs(y), 1e-12)


@each(ELEMENTWISE)
@pytest.mark.parametrize("shape", [(), (9,), (9, 1), (9, 7), (1, 7, 1), (9, 1, 5), (9, 7, 5, 1)])
def test_weights_of_every_shape(entry, shape, rng):
    y, weights = entry.target(rng, (9, 7, 5)), rng.uniform(0.1, 2, shape)
    full = np.broadcast_to(weights.reshape((*shape, 1, 1, 1)[:3]), (9, 7, 5))
    expected = entry.loss.initial_outputs(y.reshape(-1, *y.shape[3:]), full.ravel())
    assert_close(entry.loss.initial_outputs(y, weights), expected, 1e-12)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_spread_whose_square_is_out_of_range(unit):
    assert Sample.of(unit * np.array([1.0, 3.0]), None).std() / unit == pytest.approx(1, rel=1e-15)
