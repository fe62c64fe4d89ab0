"""`BoostedModel` reaches the right answer where a plain Newton step does not."""

import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold

import fusedloss as fl
from fusedloss.sklearn import BoostedModel
from tests.boosting import cases
from tests.boosting.cases import booster, each_library, first_output, may_not_converge, noisy
from tests.catalogue import ELEMENTWISE
from tests.helpers import assert_close, each

HET = fl.HeteroscedasticNLL()
WITH_A_SPREAD = [HET, fl.LaplaceNLL(), fl.StudentTNLL(), fl.GammaNLL()]


@each_library
@each(ELEMENTWISE)
@may_not_converge
def test_every_loss_is_boosted(entry, library, rng):
    X = rng.random((600, 2))
    y = cases.raised(entry, rng, X[:, 0] > 0.5)
    trees = booster(library, n_estimators=30)
    model = BoostedModel(entry.loss, trees, n_iter_no_change=5, random_state=0)
    model.fit(X[:400], y[:400])
    constant = entry.loss(entry.loss.initial_outputs(y[:400]), y[400:])
    assert model.score(X[400:], y[400:]) > 0.05 - constant
    assert model.feature_importances_.shape == (len(entry.loss.output_names), 2)


@each_library
@may_not_converge
@pytest.mark.parametrize(
    "loss",
    [
        fl.LaplaceNLL(scale=1),
        fl.LaplaceNLL(),
        fl.StudentTNLL(df=4),
        fl.StudentTNLL(),
        fl.Huber(),
        fl.Quantile(),
        fl.CRPS(fl.GaussianNLL()),
        fl.CRPS(HET),
        cases.HUBER,
        cases.PSEUDO_HUBER,
        cases.pinball(0.5),
        fl.from_formula(lambda y, p: np.log1p((y - p) ** 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("constraints", [None, [1]])
def test_a_distant_group_is_reached(loss, constraints, library, rng):
    x = rng.choice([0.0, 1, 10], 1500)
    trees = booster(library, n_estimators=150, monotone_constraints=constraints)
    model = BoostedModel(loss, trees, random_state=0).fit(x[:, None], x**2 + rng.normal(size=1500))
    found = first_output(model.predict_outputs([[0], [1], [10]]))
    np.testing.assert_allclose(found, [0, 1, 100], atol=0.25)


@each_library
@may_not_converge
@pytest.mark.parametrize(
    "loss",
    [fl.LaplaceNLL(scale=1), cases.ABSOLUTE, cases.pinball(0.2), cases.pinball(0.9)],
    ids=str,
)
@pytest.mark.parametrize("shares", [[0.05, 0.9, 0.05], [0.1, 0.1, 0.8], [0.8, 0.1, 0.1]])
def test_tied_targets_do_not_hide_the_others(loss, shares, library, rng):
    x = rng.choice(3, 1000, p=shares)
    model = BoostedModel(loss, booster(library, n_estimators=200), random_state=0)
    found = model.fit(x[:, None], 5.0 * x).predict_outputs([[0], [1], [2]])
    np.testing.assert_allclose(found, [0, 5, 10], atol=0.01)


@each_library
@may_not_converge
@pytest.mark.parametrize("loss", [fl.MSE(), cases.SQUARED, fl.PoissonNLL()], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_rare_large_targets_count_in_the_mean(loss, seed, library, rng):
    X, y = rng.random((5000, 2)), rng.random(5000)
    y[:4] = 1e4
    model = BoostedModel(loss, booster(library, n_estimators=100), random_state=seed).fit(X, y)
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=1e-3)


@each_library
@pytest.mark.parametrize("loss", [fl.StudentTNLL(), cases.STUDENT_T], ids=["built-in", "formula"])
def test_degrees_of_freedom_leave_their_plateau(loss, library, rng):
    X = rng.uniform(-1, 1, (4000, 1))
    model = BoostedModel(loss, booster(library), random_state=0)
    outputs = model.fit(X, 10 * X[:, 0] + rng.standard_t(3, 4000)).predict_outputs(X)
    assert 2.3 < np.exp(np.median(outputs[:, 2])) < 4


@each_library
@pytest.mark.parametrize("loss", [fl.StudentTNLL(), fl.StudentTNLL(df=4), fl.LaplaceNLL()], ids=str)
@pytest.mark.parametrize("held_out", [False, True])
def test_one_outlier_does_not_wreck_a_robust_loss(library, loss, held_out, rng):
    (X, y), valid, test = noisy(rng, 2000), noisy(rng, 500), noisy(rng, 2000)
    model = BoostedModel(loss, booster(library))
    clean = model.fit(X, y, eval_set=valid).score(*test)
    for outlier in (1e3, 1e6):
        (valid[1] if held_out else y)[7] = outlier
        assert model.fit(X, y, eval_set=[valid]).score(*test) > clean - 0.25


def steep(rng):
    X = rng.random((2000, 3))
    return X, np.exp(4 * X[:, 0]) * rng.gamma(25, 1 / 25, 2000)


@each_library
@may_not_converge
@pytest.mark.parametrize("loss", WITH_A_SPREAD, ids=str)
@pytest.mark.parametrize("draw", [steep, lambda _: load_diabetes(return_X_y=True)])
def test_a_spread_spoils_neither_the_mean_nor_the_intervals(draw, loss, library, rng):
    X, y = draw(rng)
    trees = type(booster(library))(n_jobs=1)
    errors, covered = [], []
    for train, test in KFold(4, shuffle=True, random_state=0).split(X):
        models = [
            BoostedModel(x, trees, random_state=0).fit(X[train], y[train]) for x in (loss, fl.MSE())
        ]
        errors.append([np.mean((model.predict(X[test]) - y[test]) ** 2) for model in models])
        low, high = models[0].predict_distribution(X[test]).interval(0.9)
        covered.append(np.mean((low < y[test]) & (y[test] < high)))
    ours, plain = np.sqrt(np.mean(errors, 0))
    assert ours < 1.15 * plain
    assert 0.85 < np.mean(covered) < 0.95


@each_library
def test_a_formula_scores_as_its_built_in_does(library, rng):
    train, test = noisy(rng, 2000), noisy(rng, 4000)
    built_in, formula = (
        BoostedModel(loss, booster(library), random_state=0).fit(*train).score(*test)
        for loss in (HET, cases.GAUSSIAN_BY_STD)
    )
    assert formula > built_in - 0.02


@each_library
def test_a_probability_stays_one(library, rng):
    X = rng.random((2000, 1))
    loss = fl.from_formula(lambda y, p: -y * np.log(p) - (1 - y) * np.log1p(-p))
    model = BoostedModel(loss, booster(library), random_state=0)
    found = model.fit(X, rng.random(2000) < X[:, 0] ** 3).predict_outputs(X)
    assert 0 < found.min() < found.max() < 1
    assert np.abs(found - X[:, 0] ** 3).mean() < 0.04


def correlated_signs(rng, x):
    return np.where(rng.random(len(x)) < x, 1.0, -1.0)


def zero_inflated(y, rate, p):
    return -np.where(
        y == 0, np.log(p + (1 - p) * np.exp(-rate)), np.log(1 - p) + y * np.log(rate) - rate
    )


def gaussian_with(variance):
    return lambda y, mean, s: np.log(variance(s)) / 2 + (y - mean) ** 2 / (2 * variance(s))


def waits(rng, x):
    return rng.exponential(np.exp(2 * x))


def spreading(rng, x):
    return (0.2 + x) * rng.standard_normal(len(x))


DOMAINS = {  # a formula, a way to draw its target, and the true outputs
    "correlation": (
        lambda y, p: -(1 + y) * np.log(1 + p) - (1 - y) * np.log(1 - p),
        correlated_signs,
        lambda x: 2 * x - 1,
    ),
    "above 1": (lambda y, r: (r - 1) * y - np.log(r - 1), waits, lambda x: 1 + np.exp(-2 * x)),
    "above 7": (lambda y, r: (r - 7) * y - np.log(r - 7), waits, lambda x: 7 + np.exp(-2 * x)),
    "below 0": (lambda y, r: -r * y - np.log(-r), waits, lambda x: -np.exp(-2 * x)),
    "zero-inflated": (
        zero_inflated,
        lambda rng, x: rng.poisson(np.exp(2 * x)) * (rng.random(len(x)) > 0.1 + 0.6 * x),
        lambda x: (np.exp(2 * x), 0.1 + 0.6 * x),
    ),
    "clipped": (
        gaussian_with(lambda s: np.maximum(s, 1e-6)),
        spreading,
        lambda x: (0, (0.2 + x) ** 2),
    ),
    "squared": (gaussian_with(lambda s: s * s + 1e-6), spreading, lambda x: (0, 0.2 + x)),
}


@each_library
@pytest.mark.parametrize(("nll", "draw", "truth"), DOMAINS.values(), ids=DOMAINS)
def test_a_formula_stays_in_its_domain(nll, draw, truth, library, rng):
    (x, x_test), loss = rng.random((2, 3000)), fl.from_formula(nll)
    model = BoostedModel(loss, booster(library), random_state=0).fit(x[:, None], draw(rng, x))
    y = draw(rng, x_test)
    assert -model.score(x_test[:, None], y) < loss(truth(x_test), y) + 0.03


@each_library
def test_a_positive_output_with_an_offset(library, rng):
    x, offset = rng.random((2, 2000))
    loss, y = fl.from_formula(lambda y, m: m - y * np.log(m)), rng.poisson(1 + 10 * x + offset)
    model = BoostedModel(loss, booster(library), random_state=0).fit(x[:, None], y, offset=offset)
    assert np.abs(model.predict_outputs(x[:, None]) - (1 + 10 * x)).mean() < 0.4


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (0, 1e-4), (0, 1e4), (1000, 1)])
def test_a_mixture_keeps_its_components(shift, unit, rng):
    X = rng.random((1000, 2))
    y = np.where(rng.random(1000) < 0.5, 3 * X[:, 0], 8 + 3 * X[:, 1]) + 0.3 * rng.normal(size=1000)
    model = BoostedModel(cases.MIXTURE, booster("lightgbm"), n_iter_no_change=10, random_state=0)
    assert -model.fit(X, shift + unit * y).score(X, shift + unit * y) - np.log(unit) < 0.1


@each_library
@may_not_converge
@pytest.mark.parametrize(
    "loss", [fl.StudentTNLL(df=5), fl.LaplaceNLL(), cases.GAUSSIAN_BY_STD], ids=str
)
@pytest.mark.parametrize("tied", [0.9, 1])
def test_a_spread_that_collapses_onto_tied_targets_stays_finite(tied, loss, library, rng):
    X, y = rng.random((500, 2)), 1 + (rng.random(500) > tied) * rng.random(500)
    model = BoostedModel(loss, booster(library, n_estimators=100), random_state=0).fit(X, y)
    assert np.abs(model.predict_outputs(X)).max() < 200


@each_library
def test_a_temperature_changes_no_probability(library, rng):
    X, y = noisy(rng, 600)
    plain, cold = (
        BoostedModel(fl.CrossEntropy(temperature=t), booster(library), random_state=0)
        .fit(X, np.digitize(y, [1, 3]))
        .predict_proba(X)
        for t in (1, 100)
    )
    assert_close(cold, plain, 1e-4)


@each_library
def test_weights_that_sum_to_one(library, rng):
    X, y = noisy(rng, 500)
    model = BoostedModel(fl.MSE(), booster(library), random_state=0)
    assert_close(
        model.fit(X, y, np.full(500, 1 / 500)).predict(X), model.fit(X, y).predict(X), 1e-6
    )


@each_library
@pytest.mark.parametrize("shift", [1e6, 1e9])
@pytest.mark.parametrize("loss", [HET, cases.GAUSSIAN_BY_STD, fl.LaplaceNLL()], ids=str)
def test_a_target_far_from_zero(loss, shift, library, rng):
    (X, y), (X_test, y_test) = noisy(rng, 1000), noisy(rng, 2000)
    model = BoostedModel(loss, booster(library), n_iter_no_change=20, random_state=0)
    plain = model.fit(X, y).score(X_test, y_test)
    assert model.fit(X, shift + y).score(X_test, shift + y_test) == pytest.approx(plain, abs=0.02)


@each_library
@pytest.mark.parametrize(
    "loss", [fl.PoissonNLL(), fl.NegativeBinomialNLL(), cases.POISSON], ids=str
)
def test_an_exposure(loss, library, rng):
    X, exposure = rng.random((2000, 2)), np.exp(rng.uniform(0, 6, 2000))
    y = rng.poisson(exposure * (1 + (X[:, 0] > 0.5)))
    model = BoostedModel(loss, booster(library), random_state=0).fit(X, y, offset=np.log(exposure))
    outputs = model.predict_outputs([[0.2, 0.5], [0.8, 0.5]], offset=np.log([10, 10]))
    assert_close(np.exp(first_output(outputs)), [10, 20], 0.02)


@each_library
@may_not_converge
@pytest.mark.parametrize("loss", [cases.ABSOLUTE, cases.SQUARED, HET, fl.LaplaceNLL()], ids=str)
def test_an_offset_is_the_same_as_a_moved_target(loss, library, rng):
    (X, y), offset = noisy(rng, 600), 100 * rng.standard_normal(600)
    model = BoostedModel(loss, booster(library, n_estimators=20), random_state=0)
    expected = first_output(model.fit(X, y).predict_outputs(X))
    found = first_output(model.fit(X, y + offset, offset=offset).predict_outputs(X))
    assert_close(found, expected, 1e-4)


@each_library
@may_not_converge
@pytest.mark.parametrize("loss", [fl.MSE(), cases.SQUARED, cases.ABSOLUTE, HET], ids=str)
def test_weights_choose_the_answer(loss, library, rng):
    X, y = rng.integers(2, size=(1000, 1)), np.tile([0.0, 10], 500)
    weights = np.where((y == 0) == (X[:, 0] == 0), 9, 1)
    model = BoostedModel(loss, booster(library, n_estimators=100), n_iter_no_change=None)
    found = first_output(model.fit(X, y, weights).predict_outputs([[0], [1]]))
    means = [np.average(y[X[:, 0] == x], weights=weights[X[:, 0] == x]) for x in (0, 1)]
    np.testing.assert_allclose(found, means if loss.spec.smooth else [0, 10], atol=0.01)


@each_library
@may_not_converge
@pytest.mark.parametrize("loss", [fl.MSE(), cases.SQUARED, cases.ABSOLUTE, *WITH_A_SPREAD], ids=str)
@pytest.mark.parametrize("patience", [5, None])
def test_nothing_to_learn(loss, patience, library, rng):
    model = BoostedModel(loss, booster(library, n_estimators=20), n_iter_no_change=patience)
    centre = np.log(3) if isinstance(loss, fl.GammaNLL) else 3
    for X, y, error in [
        (np.ones((200, 2)), 3 + 0.1 * rng.standard_normal(200), 0.02),
        (rng.random((200, 2)), np.full(200, 3.0), 1e-6),
    ]:
        outputs = model.fit(X, y).predict_outputs(X)
        assert np.isfinite(outputs).all()
        assert_close(first_output(outputs), np.full(200, centre), error)


@each_library
def test_warns_at_n_estimators(library, rng):
    short = booster(library, n_estimators=5)
    with pytest.warns(ConvergenceWarning, match="n_estimators=5"):
        BoostedModel(HET, short).fit(*noisy(rng, 500))
    model = BoostedModel(HET, short, n_iter_no_change=None)
    assert model.fit(*noisy(rng, 500)).best_iteration_ == 5


@each_library
@may_not_converge
@pytest.mark.parametrize("loss", [fl.VonMisesNLL(), fl.VonMisesNLL(concentration=8)], ids=repr)
def test_angles_that_go_all_round_the_circle(loss, library, rng):
    X = rng.random((2000, 1))
    y = rng.vonmises(2 * np.pi * X[:, 0], 8)
    model = BoostedModel(loss, booster(library, n_estimators=300), random_state=0).fit(X, y)
    assert np.cos(model.predict(X) - 2 * np.pi * X[:, 0]).mean() > 0.99


@may_not_converge
@pytest.mark.parametrize("inner", [fl.LaplaceNLL(), HET], ids=repr)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_spread_does_not_collapse_under_heavy_censoring(inner, seed):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(6000, 2))
    values = X @ [1, -0.5] + 0.5 * rng.normal(size=6000)
    end = np.quantile(values, 0.1)
    y = np.column_stack([np.minimum(values, end), np.where(values > end, np.inf, values)])
    model = BoostedModel(
        fl.Censored(inner), booster("lightgbm", n_estimators=500), random_state=seed
    )
    assert -model.fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) < 0.2  # a constant has 0.37
