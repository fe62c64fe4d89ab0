"""`LinearModel` reaches the maximum, or says why not, on data as users hold it."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import fusedloss as fl
from fusedloss.sklearn import LinearModel
from tests.boosting.cases import MIXTURE
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
POISSON = fl.PoissonNLL()


def counts(rng, rows, width):
    X = rng.standard_normal((rows, width))
    return X, rng.poisson(np.exp(X @ rng.standard_normal(width) / width))


def numbers(model):
    return np.append(model.intercept_, model.coef_)


def test_exposures_that_differ_a_millionfold():
    X, offset = [[0], [0], [1], [1]], np.log([1, 1e6, 1, 1])
    model = LinearModel(POISSON).fit(X, [1, 1e6, 3, 3], offset=offset)
    assert_close(model.predict([[0], [1]]), [1, 3], 1e-8)


def test_degrees_of_freedom_leave_their_plateau(rng):
    X = rng.uniform(-1, 1, (500, 1))
    model = LinearModel(fl.StudentTNLL(), shared=["log_scale", "log_df"])
    model.fit(X, 10 * X[:, 0] + rng.standard_t(3, 500))
    assert model.intercept_[2] == pytest.approx(np.log(3), abs=0.4)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("constant", [1, 0.1, 1e9])
def test_a_constant_column_among_many_rows(constant, kind, rng):
    z, y = counts(rng, 50_000, 1)
    model = LinearModel(POISSON).fit(kind(np.column_stack([z, np.full(len(z), constant)])), y)
    assert model.coef_[1] == 0
    assert_close(numbers(model)[:2], numbers(LinearModel(POISSON).fit(z, y)), 1e-7)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_a_column_with_a_large_mean(kind, alpha, rng):
    seconds = 1.7e9 + rng.uniform(0, 100, (2000, 1))
    y = rng.poisson(np.exp((seconds[:, 0] - 1.7e9) / 50))
    expected = LinearModel(POISSON, alpha).fit(seconds - 1.7e9, y).coef_
    assert_close(LinearModel(POISSON, alpha).fit(kind(seconds), y).coef_, expected, 1e-7)


@pytest.mark.parametrize(
    ("loss", "x", "y"),
    [
        (fl.BinaryCrossEntropy(), [1, 2, 3, 4], [0, 0, 1, 1]),
        (fl.BinaryCrossEntropy(), [0, 0, 0, 1, 1], [0, 1, 0, 1, 1]),
        (fl.CrossEntropy(), [1, 2, 3, 4, 5, 6], [0, 1, 0, 1, 2, 2]),
        (POISSON, [0, 0, 1, 1], [2, 3, 0, 0]),
    ],
)
def test_separation_is_named(loss, x, y):
    with pytest.warns(ConvergenceWarning, match="separation"):
        LinearModel(loss).fit(np.c_[x], y)
    LinearModel(loss, alpha=1e-3).fit(np.c_[x], y)


@pytest.mark.parametrize(
    ("formula", "x", "y"),
    [
        (
            lambda y, z: np.maximum(z, 0) - y * z + np.log1p(np.exp(-abs(z))),
            [1, 2, 3, 4],
            [0, 0, 1, 1],
        ),
        (lambda y, z: np.exp(np.minimum(z, 50)) - y * z, [0, 0, 1, 1], [2, 3, 0, 0]),
    ],
)
def test_separation_under_a_formula_that_is_not_smooth(formula, x, y):
    model = LinearModel(fl.from_formula(formula))
    with pytest.warns(ConvergenceWarning, match="separation"):
        model.fit(np.c_[x], y)
    model.fit(np.c_[x], np.take(y, [0, 2, 1, 3]))


@pytest.mark.parametrize("weight", [1e-6, 1e-9])
def test_rows_of_little_weight_are_fitted_too(weight, rng):
    X, y = np.c_[np.arange(200) < 10], rng.integers(2, size=200)
    model, weights = LinearModel(fl.BinaryCrossEntropy()), np.where(X[:, 0], weight, 1)
    y[:10] = np.arange(10) > 0
    assert_close(model.fit(X, y, weights).predict_proba([[1]]), [[0.1, 0.9]], 1e-6)
    y[0] = 1
    with pytest.warns(ConvergenceWarning, match="separation"):
        model.fit(X, y, weights)


def test_many_rows_are_fitted_to_many_digits(rng):
    X, y = counts(rng, 60_000, 20)
    peer = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert_close(numbers(LinearModel(POISSON).fit(X, y)), numbers(peer), 1e-6)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_column_that_cannot_be_squared_is_refused(unit, rng):
    X, y = counts(rng, 50, 2)
    with pytest.raises(ValueError, match="to square"):
        LinearModel(POISSON).fit(X * [unit, 1], y)


def test_a_class_of_no_weight_has_no_best_intercept(rng):
    with pytest.warns(ConvergenceWarning):
        LinearModel(fl.CrossEntropy(class_weight=[1, 1, 0])).fit(
            rng.random((30, 1)), [0, 1, 2] * 10
        )


@pytest.mark.parametrize("seed", range(8))
def test_a_spread_that_reaches_zero_is_a_warning(seed):
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=(500, 2)), np.arange(500) < 1]
    with pytest.warns(ConvergenceWarning):
        LinearModel(fl.HeteroscedasticNLL(spread="std")).fit(
            X, X @ [1, 2, 0] + rng.normal(size=500)
        )


def test_a_maximum_within_rounding_gives_no_warning(rng):
    X, y = counts(rng, 50, 3)
    assert_close(LinearModel(POISSON).fit(X, np.full(50, 2)).intercept_, np.log(2), 1e-14)
    far, near = (LinearModel(fl.MSE()).fit(X, y + shift) for shift in (1.7e12, 0))
    assert_close(far.coef_, near.coef_, 1e-3)


@pytest.mark.parametrize("alpha", [1e-10, 1e-4])
def test_a_sparse_ridge_with_more_columns_than_rows(alpha, rng):
    X, y = rng.normal(size=(30, 200)) * np.logspace(-3, 4, 200), rng.normal(size=30)
    peer = linear_model.Ridge(15 * alpha, solver="svd").fit(X, y)
    assert_close(LinearModel(fl.MSE(), alpha).fit(sparse.csr_array(X), y).coef_, peer.coef_, 1e-6)


def test_a_ridge_shares_among_huge_columns_beside_small_ones(rng):
    x, level = rng.normal(size=500), rng.integers(4, size=500)
    model = LinearModel(fl.MSE(), 0.01).fit(np.c_[1e9 * x, 2e9 * x, np.eye(4)[level]], x + level)
    assert_close(model.coef_[1] / model.coef_[0], 2, 1e-6)


def test_a_shape_that_runs_off_is_named(rng):
    model = LinearModel(fl.NegativeBinomialNLL(), shared=["log_size"])
    with pytest.warns(ConvergenceWarning, match="log_size runs off"):
        model.fit(rng.random((300, 1)), rng.binomial(10, 0.5, 300))


def test_a_mixture_finds_both_clusters(rng):
    X, y = rng.random((600, 1)), rng.choice([-4, 4], 600) + rng.standard_normal(600)
    assert -LinearModel(MIXTURE).fit(X, y).score(X, y) < 1.3  # one Gaussian gives 1.9


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([LinearModel(POISSON)])
def test_scikit_learns_checks_with_counts(estimator, check):
    check(estimator)


@pytest.mark.parametrize("rows", [500, 40_000])
def test_every_kind_of_array(rows, tmp_path, rng):
    X, y = counts(rng, rows, 6)
    X = (X @ rng.random((6, 6)) * np.logspace(-3, 3, 6)).astype(np.float32)
    weights, offset = rng.integers(3, size=rows), rng.random(rows)
    peer = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12)
    peer.fit(X.astype(float), y / np.exp(offset), weights * np.exp(offset))
    np.save(tmp_path / "X.npy", X)
    kinds = [X, X.astype(float), np.asfortranarray(X), np.load(tmp_path / "X.npy", "r")]
    kinds += [sparse.csc_matrix(X), pd.DataFrame(X), da.from_array(X, (rows // 3, 4))]
    for held in kinds:
        model = LinearModel(POISSON).fit(held, y, weights, offset)
        assert_close(model.predict(held), peer.predict(X.astype(float)), 1e-6)


@pytest.mark.parametrize("alpha", [0, 0.01])
def test_categories_are_their_dummies(alpha, rng):
    X, y = counts(rng, 300, 1)
    frame = pd.DataFrame({"x": X[:, 0], "town": rng.choice(list("abc"), 300)})
    frame["size"] = pd.Categorical(rng.choice([30, 10, 20], 300))
    dummies = pd.get_dummies(frame, drop_first=not alpha, dtype=float)
    model, plain = (LinearModel(POISSON, alpha).fit(x, y) for x in (frame, dummies))
    assert list(model.get_feature_names_out()) == list(dummies)
    assert_close(numbers(model), numbers(plain), 1e-6)
    assert_close(model.predict(frame[:2]), plain.predict(dummies[:2]), 1e-6)


def test_proportions_are_their_trials(rng):
    X, trials = rng.standard_normal((50, 2)), rng.integers(1, 9, 50)
    wins = rng.binomial(trials, special.expit(X[:, 0]))
    y = np.concatenate([np.arange(n) < k for n, k in zip(trials, wins, strict=True)])
    rows = np.repeat(X, trials, 0), y
    grouped = X, wins / trials, trials
    model = LinearModel(fl.BinaryCrossEntropy())
    assert_close(model.fit(*grouped).summary(*grouped), model.fit(*rows).summary(*rows), 1e-7)


@pytest.mark.parametrize("loss", [fl.HeteroscedasticNLL(), fl.LaplaceNLL()], ids=repr)
@pytest.mark.parametrize("distance", [1e9, 1e12])
def test_a_predicted_spread_beside_a_few_very_far_rows(loss, distance):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, 3))
    y = X @ [1, 2, 3] + rng.standard_normal(2000)
    y[:3] += distance
    assert np.abs(LinearModel(loss).fit(X, y).coef_[0] - [1, 2, 3]).max() < 0.7


def with_far_rows(loss, rows, far, seed=0):
    """The first three have a target of 0, which a negative `far` predicts with certainty."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, 3))
    rate = np.exp(X @ [1, -0.3, 0.2])
    y = rng.poisson(rate) if loss == fl.PoissonNLL() else 1 * (rng.random(rows) < rate / (1 + rate))
    X[:3, 0], y[:3] = far, 0
    return X, y


FAR_LOSSES = [fl.BinaryCrossEntropy(), fl.PoissonNLL(), fl.CrossEntropy()]


@pytest.mark.parametrize("loss", FAR_LOSSES, ids=repr)
@pytest.mark.parametrize("far", [1e6, 1e9, 1e12, 1e20, 3.4e38])
@pytest.mark.parametrize(
    ("rows", "layout"), [(500, np.array), (5000, np.array), (500, sparse.csr_array)]
)
def test_far_rows_that_are_predicted_with_certainty(loss, far, rows, layout):
    X, y = with_far_rows(loss, rows, -far)
    table = LinearModel(loss).fit(layout(X), y).summary(layout(X), y)
    assert_close(table, LinearModel(loss).fit(X[3:], y[3:]).summary(X[3:], y[3:]), 1e-6)
    penalised = LinearModel(loss, alpha=0.01).fit(layout(X), y)
    near = LinearModel(loss, alpha=0.01 * rows / (rows - 3)).fit(X[3:], y[3:])
    assert_close(penalised.coef_, near.coef_, 1e-6)


@pytest.mark.parametrize("loss", FAR_LOSSES, ids=repr)
@pytest.mark.parametrize("far", [1e9, 1e12, 1e20])
@pytest.mark.parametrize("rows", [500, 60_000])
def test_far_rows_that_forbid_a_slope(loss, far, rows):
    X, y = with_far_rows(loss, rows, far)
    model, level = LinearModel(loss).fit(X, y), LinearModel(loss).fit(X[3:, 1:], y[3:])
    assert_close(model.coef_[..., 1:], level.coef_, 1e-4)
    assert rows * model.score(X, y) == pytest.approx((rows - 3) * level.score(X[3:, 1:], y[3:]))
