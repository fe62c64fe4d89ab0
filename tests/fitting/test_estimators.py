import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fusedloss as fl
from tests.boosting.cases import noisy
from tests.catalogue import ELEMENTWISE, GUMBEL
from tests.helpers import assert_close, assert_same, each

pytest.importorskip("sklearn")
from lightgbm import LGBMRegressor
from sklearn import config_context, linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBRegressor

from fusedloss.sklearn import BoostedModel, LinearModel

HET = fl.HeteroscedasticNLL()
BOOSTERS = [
    LGBMRegressor(n_estimators=2000, num_leaves=4, n_jobs=1),
    XGBRegressor(n_estimators=2000, max_depth=2, learning_rate=0.1, n_jobs=1),
]
boosters = pytest.mark.parametrize("booster", BOOSTERS, ids=["lightgbm", "xgboost"])
each_estimator = pytest.mark.parametrize(
    "make",
    [LinearModel, *(lambda loss, b=b: BoostedModel(loss, b, random_state=0) for b in BOOSTERS)],
    ids=["linear", "lightgbm", "xgboost"],
)


def not_applicable(model):
    reason = (
        "a row of weight 2 and two rows differ in the validation split and in a leaf's row count"
    )
    names = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
    return dict.fromkeys(names, reason) if isinstance(model, BoostedModel) else {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [
        LinearModel(fl.MSE()),
        LinearModel(fl.GaussianNLL(), alpha=0.1),
        LinearModel(fl.CrossEntropy(), alpha=0.01),
        LinearModel(fl.BinaryCrossEntropy(), alpha=0.01),
        BoostedModel(HET, LGBMRegressor(n_estimators=10, min_child_samples=2, n_jobs=1)),
        BoostedModel(fl.CrossEntropy(), XGBRegressor(n_estimators=10, n_jobs=1)),
    ],
    expected_failed_checks=not_applicable,
    xfail_strict=False,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_matrix, sparse.csc_array])
def test_reaches_scikit_learns_optima(hold, rng):
    X, weights = rng.standard_normal((600, 4)) * [1, 3, 0.2, 1] + 0.5, rng.random(600)
    signal = X @ [0.5, -0.2, 1, 0]
    exact = {"tol": 1e-12, "max_iter": 1000, "solver": "newton-cholesky"}
    logistic = linear_model.LogisticRegression(C=1 / (0.02 * weights.sum()), **exact)
    for loss, alpha, peer, y in [
        (fl.MSE(), 0, linear_model.LinearRegression(), signal + rng.standard_normal(600)),
        (
            fl.PoissonNLL(),
            0.02,
            linear_model.PoissonRegressor(alpha=0.02, **exact),
            rng.poisson(np.exp(signal)),
        ),
        (fl.BinaryCrossEntropy(), 0.02, logistic, signal + rng.logistic(size=600) > 0),
        (fl.CrossEntropy(), 0.02, logistic, np.digitize(signal + rng.logistic(size=600), [-1, 1])),
    ]:
        model = LinearModel(loss, alpha).fit(hold(X), y, weights)
        assert_close(np.ravel(model.coef_), peer.fit(X, y, weights).coef_.ravel(), 1e-5)
        method = "predict_proba" if loss.spec.target.classifies else "predict"
        assert_close(getattr(model, method)(hold(X)), getattr(peer, method)(X), 1e-5)


def test_reaches_statsmodels_negative_binomial(rng):
    import statsmodels.api as sm

    X, exposure = rng.standard_normal((800, 2)), rng.uniform(1, 50, 800)
    y = rng.negative_binomial(3, 3 / (3 + exposure * np.exp(X @ [0.4, -0.3])))
    peer = sm.NegativeBinomial(y, sm.add_constant(X), exposure=exposure).fit(
        disp=0, gtol=1e-10, maxiter=500
    )
    model = LinearModel(fl.NegativeBinomialNLL(), shared=["log_size"]).fit(
        X, y, offset=np.log(exposure)
    )
    assert_close(
        [model.intercept_[0], *model.coef_[0], np.exp(-model.intercept_[1])], peer.params, 1e-5
    )
    assert not model.coef_[1].any()
    assert model.score(X, y, offset=np.log(exposure)) == pytest.approx(peer.llf / 800, rel=1e-10)


@pytest.mark.parametrize("loss", [fl.MSE(), HET, fl.StudentTNLL(df=4), GUMBEL], ids=str)
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e6, 1), (0, 1e-6)])
def test_badly_scaled_and_collinear_columns(loss, shift, scale, rng):
    X, y = noisy(rng, 500)
    awkward = np.column_stack(
        [
            1e8 * X[:, 0],
            1e5 + X[:, 0] + 1e-4 * X[:, 1],
            1e-9 * X[:, 2],
            1e8 * X[:, 0],
            np.full(500, 0.1),
        ]
    )
    expected = LinearModel(loss).fit(X, y).predict(X)
    actual = LinearModel(loss).fit(awkward, shift + scale * y).predict(awkward)
    assert_close((actual - shift) / scale, expected, 1e-5)


@each(ELEMENTWISE)
def test_every_loss_fits(entry, rng):
    X, y = rng.random((300, 2)), entry.draw(rng, 300)[1]
    y = y > 0.5 if entry.loss.spec.target.classifies else y
    model = LinearModel(entry.loss, alpha=1e-3).fit(X, y)
    assert model.score(X, y) > -entry.loss(entry.loss.initial_outputs(y), y)


def test_a_class_loss_keeps_its_ignore_index_and_drops_its_axis():
    X, y = np.zeros((6, 1)), np.array([0, 0, 1, 2, 2, 2])
    model = LinearModel(fl.CrossEntropy(axis=0, ignore_index=0)).fit(X, y)
    assert list(model.classes_) == [1, 2]
    assert_close(model.predict_proba(X[:1]), [[0.25, 0.75]], 1e-6)


@pytest.mark.parametrize(
    "model", [LinearModel(HET), BoostedModel(HET, None)], ids=["linear", "boosted"]
)
def test_pickles_name_no_private_module(model):
    assert b"fusedloss.sklearn._" not in pickle.dumps(model)
    assert inspect.getsource(type(model)).startswith("class ")


def test_many_sparse_columns(rng):
    X = sparse.random(3000, 1200, 0.01, "csr", random_state=0)
    y = X @ rng.standard_normal(1200) + rng.standard_normal(3000)
    peer = linear_model.Ridge(alpha=3000 * 1e-3 / 2).fit(X.toarray(), y)
    assert_close(LinearModel(fl.MSE(), alpha=1e-3).fit(X, y).coef_, peer.coef_, 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_warns_when_there_is_no_maximum(seed):
    rng = np.random.default_rng(seed)
    one_row_apart = np.eye(30)[:, :1]
    with pytest.warns(ConvergenceWarning):
        LinearModel(HET).fit(one_row_apart, rng.standard_normal(30))


@each_estimator
def test_in_scikit_learns_tools(make, rng):
    X, y = noisy(rng, 400)
    frame, names = (
        pd.DataFrame(X, columns=["a", "b c", "d"]),
        np.array(["low", "mid", "top"])[np.digitize(y, [1, 3])],
    )
    model = make(fl.CrossEntropy()).fit(frame, pd.Series(names))
    assert np.mean(model.predict(frame) == names) > 0.7
    assert_same(pickle.loads(pickle.dumps(model)).predict_proba(frame), model.predict_proba(frame))
    search = GridSearchCV(
        make_pipeline(StandardScaler(), make(HET)),
        {f"{type(model).__name__.lower()}__loss": [fl.GaussianNLL(), HET]},
        cv=2,
    )
    assert search.fit(X, y).best_estimator_[-1].loss == HET
    model = pickle.loads(pickle.dumps(make(GUMBEL).fit(sparse.csr_matrix(X), y)))
    assert np.corrcoef(model.predict(X), X[:, 0])[0, 1] > 0.9


@boosters
def test_boosted_intervals_and_units(booster, rng):
    (X, y), (X_test, y_test) = noisy(rng, 2000), noisy(rng, 2000)
    model = BoostedModel(HET, booster, random_state=0).fit(X, y)
    low, high = model.predict_distribution(X_test).interval(0.9)
    assert 0.86 < np.mean((low < y_test) & (y_test < high)) < 0.93
    assert 10 < model.best_iteration_ < 1000
    score = model.score(X_test, y_test)
    for shift, scale in [(0, 1e4), (0, 1e-6), (1e6, 1)]:
        moved = model.fit(X, shift + scale * y).score(X_test, shift + scale * y_test)
        assert moved + np.log(scale) == pytest.approx(score, abs=1e-3)


@each_estimator
def test_class_weights_are_for_the_classes_that_occur(make):
    with pytest.raises(ValueError, match=r"class_weight has 3 entries.*\[0, 2\]"):
        make(fl.CrossEntropy(class_weight=[1, 100, 1])).fit(np.zeros((4, 1)), [0, 0, 0, 2])


@each_estimator
def test_scoring_needs_the_offset_that_fitting_had(make, rng):
    X, offset = rng.random((300, 1)), rng.uniform(0, 5, 300)
    y, model = rng.poisson(np.exp(offset + X[:, 0])), make(fl.PoissonNLL())
    options = {"params": {"offset": offset}, "cv": 2, "error_score": "raise"}
    with pytest.raises(ValueError, match="metadata routing"):
        cross_val_score(model, X, y, **options)
    with config_context(enable_metadata_routing=True):
        model.set_fit_request(offset=True).set_score_request(offset=True)
        scores = cross_val_score(model, X, y, **options)
    model.fit(X[150:], y[150:], offset=offset[150:])
    assert scores[0] == model.score(X[:150], y[:150], offset=offset[:150]) > -4
    assert_same(model.predict(X), model.predict(X, offset=np.zeros(300)))


@each_estimator
@pytest.mark.parametrize(("loss", "bad"), [(fl.PoissonNLL(), -1), (fl.PoissonNLL(), np.nan)])
def test_a_masked_target_is_not_checked(make, loss, bad, rng):
    X, y = rng.random((200, 1)), rng.poisson(3, 200).astype(float)
    expected = make(loss).fit(X[1:], y[1:]).predict(X)
    y[0] = bad
    assert_close(make(loss).fit(X, y, np.arange(200) > 0).predict(X), expected, 1e-6)


@pytest.mark.parametrize(
    ("error", "message", "model"),
    [
        (TypeError, "fusedloss loss", LinearModel("mse")),
        (TypeError, "only as a tuple", LinearModel(fl.LinearCrossEntropy())),
        (ValueError, "mean.*spread", LinearModel(HET, shared=["sigma"])),
        (ValueError, "alpha", LinearModel(HET, alpha=-1)),
        (ValueError, "beta", LinearModel(fl.HeteroscedasticNLL(beta=1))),
        (ValueError, r"target\[1\] is -1", LinearModel(fl.PoissonNLL())),
        (TypeError, "LGBMRegressor", BoostedModel(HET, "trees")),
    ],
)
def test_errors(error, message, model):
    with pytest.raises(error, match=message):
        model.fit([[0.0], [1]], [1, -1])


@pytest.mark.parametrize("scale", [1e-320, 1e-50, 1e306])
def test_equal_weights_of_any_size_change_no_fit(scale):
    lightgbm = pytest.importorskip("lightgbm")
    x = np.linspace(0, 1, 200)[:, None]
    y, booster = np.floor(5 * x[:, 0]), lightgbm.LGBMRegressor(n_estimators=5, verbose=-1)
    for model in (LinearModel(fl.MSE()), BoostedModel(fl.MSE(), booster, n_iter_no_change=None)):
        expected = model.fit(x, y).predict(x)
        found = model.fit(x, y, sample_weight=np.full(200, scale)).predict(x)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
