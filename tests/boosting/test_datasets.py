"""`Objective` with the boosters' own offsets, folds, early stopping and continued training."""

from functools import partial

import numpy as np
import pytest

import fusedloss as fl
from fusedloss.boosting import Objective
from tests.boosting import cases
from tests.boosting.cases import each_library, first_output, lgb, noisy, xgb
from tests.helpers import assert_close

LIGHTGBM = {"verbose": -1, "num_threads": 1, "num_leaves": 4}
XGBOOST = {"nthread": 1, "max_depth": 2, "eta": 0.1}


def with_offset(library, objective, X, y, offset, rounds=100, **settings):
    """The outputs without and with the offset, and the metric on the training rows."""
    history, outputs = {}, len(objective.start)
    table = np.column_stack([offset, np.zeros((len(y), outputs - 1))]).squeeze()
    if library == "lightgbm":
        data = lgb.Dataset(X, y, init_score=table)
        model = lgb.train(
            objective.lightgbm_params | LIGHTGBM | settings,
            data,
            rounds,
            valid_sets=[data],
            feval=objective.lightgbm_metric,
            callbacks=[lgb.record_evaluation(history)],
        )
        plain = objective.outputs(model.predict(X))
        return plain, plain + table, history["training"]["nll"][-1]
    data = xgb.DMatrix(X, y, base_margin=table)
    model = xgb.train(
        objective.xgboost_params | XGBOOST | settings,
        data,
        rounds,
        obj=objective,
        evals=[(data, "training")],
        custom_metric=objective.xgboost_metric,
        evals_result=history,
        verbose_eval=False,
    )
    plain, whole = (objective.outputs(model.predict(x)) for x in (xgb.DMatrix(X), data))
    return plain, whole, history["training"]["nll"][-1]


@each_library
@pytest.mark.parametrize("unit", [1e-4, 1, 1e6])
@pytest.mark.parametrize(
    "loss", [fl.PoissonNLL(), cases.POISSON, fl.NegativeBinomialNLL(), fl.GammaNLL()], ids=str
)
def test_an_exposure(loss, unit, library, rng):
    X, exposure = rng.integers(2, size=(3000, 1)), rng.choice([1, 10, 100], 3000)
    rates = np.where(X[:, 0], 20, 5)
    y = exposure * rng.gamma(50, rates / 50)
    offset = np.log(unit * exposure)
    plain, whole, reported = with_offset(library, Objective(loss, y), X, y, offset)
    np.testing.assert_allclose(unit * np.exp(first_output(plain)), rates, rtol=0.02)
    np.testing.assert_allclose(np.exp(first_output(whole)), exposure * rates, rtol=0.02)
    assert reported == pytest.approx(loss(whole, y), rel=1e-5)


@pytest.mark.parametrize("loss", [fl.MSE(), cases.SQUARED, fl.HeteroscedasticNLL()], ids=str)
def test_an_offset_in_the_targets_units(loss, rng):
    X, offset = rng.integers(2, size=(2000, 1)), 5000 + 1000 * rng.standard_normal(2000)
    y = offset + 7 * X[:, 0] + rng.standard_normal(2000)
    plain, whole, reported = with_offset("lightgbm", Objective(loss, y), X, y, offset)
    np.testing.assert_allclose(first_output(plain), 7 * X[:, 0], atol=0.15)
    assert reported == pytest.approx(loss(whole, y), rel=1e-9)
    with pytest.raises(ValueError, match=r"base_margin.*subtract it from the target"):
        with_offset("xgboost", Objective(loss, y), X, y, offset)


@pytest.mark.parametrize("rate", [0.01, 0.1, 1])
@pytest.mark.parametrize(
    ("library", "loss"),
    [("lightgbm", fl.MSE()), ("lightgbm", fl.PoissonNLL()), ("xgboost", fl.PoissonNLL())],
    ids=str,
)
def test_an_offset_that_is_already_the_model(library, loss, rate, rng):
    X = rng.random((2000, 2))
    mean = 1000 + 100 * X[:, 0]
    y, offset = rng.poisson(mean), mean if loss == fl.MSE() else np.log(mean)
    objective = Objective(loss, y)
    _, whole, _ = with_offset(library, objective, X, y, offset, rounds=2, learning_rate=rate)
    assert loss(whole, y) < 1.01 * loss(offset, y)


@each_library
def test_an_infinite_offset(library, rng):
    X, offset = rng.random((200, 2)), np.where(np.arange(200) == 7, np.inf, 0)
    y = rng.poisson(3, 200)
    with pytest.raises(ValueError, match="row 7"):
        with_offset(library, Objective(fl.PoissonNLL(), y), X, y, offset)


@pytest.mark.parametrize("loss", [fl.MSE(), fl.HeteroscedasticNLL(spread="std")], ids=str)
def test_continued_training_is_no_offset(loss, rng):
    X, y = noisy(rng, 500)
    objective = Objective(loss, y)
    params = objective.lightgbm_params | LIGHTGBM
    half = lgb.train(params, lgb.Dataset(X, y), 10)
    continued = lgb.train(params, lgb.Dataset(X, y), 10, init_model=half)
    assert_close(continued.predict(X), lgb.train(params, lgb.Dataset(X, y), 20).predict(X), 1e-6)


def test_xgboost_continues_with_several_outputs(rng):
    X, y = noisy(rng, 500)
    objective, data = Objective(fl.HeteroscedasticNLL(), y), xgb.DMatrix(X, y)
    train = partial(xgb.train, objective.xgboost_params | XGBOOST, data, obj=objective)
    assert_close(train(5, xgb_model=train(5)).predict(data), train(10).predict(data), 1e-5)


def alternating(rng):
    return rng.integers(2, size=(1000, 1)), np.tile([0.0, 10], 500), np.tile([9.0, 1], 500)


@pytest.mark.parametrize("shift", [0, 1e9])
def test_lightgbms_folds_keep_their_weights_and_digits(shift, rng):
    X, y, weights = alternating(rng)
    objective = Objective(fl.MSE(), shift + y, weights)
    found = lgb.cv(
        objective.lightgbm_params | LIGHTGBM,
        lgb.Dataset(X, shift + y),
        40,
        stratified=False,
        feval=objective.lightgbm_metric,
        return_cvbooster=True,
    )
    assert objective.outputs(found["cvbooster"].predict(X)[0]).mean() - shift == pytest.approx(
        1, abs=0.1
    )
    assert found["valid nll-mean"][-1] == pytest.approx(9, rel=0.05)


def test_xgboosts_folds_need_their_own_weights_and_digits(rng):
    X, y, weights = alternating(rng)

    def cv(objective, data):
        params = objective.xgboost_params | XGBOOST
        return xgb.cv(params, data, 30, obj=objective, custom_metric=objective.xgboost_metric)

    objective = Objective(fl.MSE(), y, weights)
    found = cv(objective, xgb.DMatrix(X, y, weight=weights))
    assert found["test-nll-mean"].iloc[-1] == pytest.approx(9, rel=0.05)
    with pytest.raises(ValueError, match=r"sample_weight.*its own weight"):
        cv(objective, xgb.DMatrix(X, y))
    with pytest.raises(ValueError, match=r"float32.*subtract a constant"):
        cv(Objective(fl.MSE(), 1e9 + y), xgb.DMatrix(X, 1e9 + y))


@pytest.mark.parametrize("loss", [fl.MSE(), fl.GaussianNLL(), cases.SQUARED], ids=str)
def test_xgboost_stops_at_the_same_round_in_any_units(loss, rng):
    (X, y), (X_valid, y_valid) = noisy(rng, 500), noisy(rng, 500)

    def best_round(unit):
        objective = Objective(loss, unit * y)
        return xgb.train(
            objective.xgboost_params | XGBOOST,
            xgb.DMatrix(X, unit * y),
            300,
            obj=objective,
            evals=[(xgb.DMatrix(X_valid, unit * y_valid), "valid")],
            custom_metric=objective.xgboost_metric,
            early_stopping_rounds=10,
            verbose_eval=False,
        ).best_iteration

    assert best_round(1e-4) == best_round(1e4) == best_round(1) > 10


@pytest.mark.parametrize(
    ("loss", "bad"),
    [(fl.PoissonNLL(), -1), (fl.GammaNLL(), 0), (cases.POISSON, np.nan), (fl.CrossEntropy(), 9.5)],
    ids=str,
)
def test_a_masked_row_is_not_checked(loss, bad):
    y, weights = np.array([1, 2, 0.0 + bad]), [1, 1, 0]
    masked, clean = Objective(loss, y, weights), Objective(loss, y[:2])
    assert_close(masked.start, clean.start, 1e-9)
    raw = np.zeros((3, len(clean.start))).squeeze()
    data = lgb.Dataset(np.eye(3), y, params={"verbose": -1})  # LightGBM would make NaN 0
    grad, hess = masked(raw, data.construct())
    assert not (grad[2].any() or hess[2].any())
    assert grad[:2].any()


def test_an_ignored_label_and_another_axis():
    y = np.array([0.0, 1, 2, 5])
    objective = Objective(fl.CrossEntropy(axis=0, ignore_index=5), y)
    grad, _ = objective(np.zeros((4, 3)), xgb.DMatrix(np.eye(4), y))
    assert_close(grad, [*(1 / 3 - np.eye(3)), [0, 0, 0]], 1e-6)
