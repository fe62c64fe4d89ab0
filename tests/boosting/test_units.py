"""The same target in other units gives the same fit, through both interfaces."""

import numpy as np
import pytest

import fusedloss as fl
from fusedloss.boosting import Objective
from fusedloss.sklearn import BoostedModel
from tests.boosting import cases
from tests.boosting.cases import booster, each_library, first_output, lgb, may_not_converge, xgb
from tests.catalogue import BY_NAME, GUMBEL, VARIANCES
from tests.helpers import assert_close

IN_UNITS = {
    **{name: BY_NAME[name].loss for name in ["mse", "gaussian", "formula_kinked"]},
    **{name: BY_NAME[name].loss for name in ["laplace", "laplace_fixed", "formula_two_outputs"]},
    **{name: BY_NAME[name].loss for name in ["student_t", "student_t_fixed"]},
    **{spread: fl.HeteroscedasticNLL(spread=spread) for spread in VARIANCES},
    **{name: BY_NAME[name].loss for name in ["quantile", "crps_heteroscedastic", "crps_laplace"]},
    **{name: BY_NAME[name].loss for name in ["censored_heteroscedastic", "censored_laplace"]},
    "beta": fl.HeteroscedasticNLL(beta=0.5),
    "squared": cases.SQUARED,
    "absolute": cases.ABSOLUTE,
    "pinball": cases.pinball(0.9),
    "fourth power": fl.from_formula(lambda y, p: (y - p) ** 4),
    "gumbel": GUMBEL,
    "gaussian by std": cases.GAUSSIAN_BY_STD,
    "poisson by mean": fl.from_formula(lambda y, mean: mean - y * np.log(mean)),
}
ON_A_LOG_SCALE = {
    **{name: BY_NAME[name].loss for name in ["poisson", "gamma", "gamma_fixed"]},
    **{name: BY_NAME[name].loss for name in ["log_normal", "weibull", "tweedie_power"]},
    **{name: BY_NAME[name].loss for name in ["censored_log_normal", "censored_weibull"]},
    "crps_log_normal": BY_NAME["crps_log_normal"].loss,
    "poisson formula": cases.POISSON,
    "gamma formula": cases.GAMMA,
    "tweedie": cases.TWEEDIE,
}
LOSSES = IN_UNITS | ON_A_LOG_SCALE


@pytest.fixture
def data(rng):
    X = rng.random((600, 2))
    return X, 5 + 10 * X[:, 0] + np.exp(X[:, 1] - 2) * rng.standard_t(8, 600)


def locations(name, outputs):
    return np.exp(first_output(outputs)) if name in ON_A_LOG_SCALE else first_output(outputs)


def assert_free_of_units(name, fit, X, y):
    if name.startswith("censored"):
        end = np.resize([99, 99, 12, 99, 8], len(y))  # of each row's follow-up
        y = np.column_stack([np.minimum(y, end), np.where(y > end, np.inf, y)])
    plain = locations(name, fit(y))
    assert np.std(plain - 10 * X[:, 0]) < 0.5
    for unit in (1e-4, 1e4):
        assert_close(locations(name, fit(unit * y)) / unit, plain, 1e-5)


@each_library
@may_not_converge
@pytest.mark.parametrize("name", LOSSES)
def test_the_estimator(name, library, data):
    X, y = data
    trees = booster(library, n_estimators=30, learning_rate=0.3)
    model = BoostedModel(LOSSES[name], trees, n_iter_no_change=10, random_state=0)
    assert_free_of_units(name, lambda y: model.fit(X, y).predict_outputs(X), X, y)


@each_library
@pytest.mark.parametrize("name", [name for name, loss in LOSSES.items() if loss.spec.smooth])
def test_the_objective(name, library, data):
    X, y = data

    def fit(y):
        objective, params = Objective(LOSSES[name], y), {"eta": 0.3, "max_depth": 2, "nthread": 1}
        if library == "lightgbm":
            params |= objective.lightgbm_params | {"verbose": -1}
            return objective.outputs(
                lgb.train(params, lgb.Dataset(X, objective.labels(y)), 20).predict(X)
            )
        data = xgb.DMatrix(X, objective.labels(y))
        model = xgb.train(params | objective.xgboost_params, data, 20, obj=objective)
        return objective.outputs(model.predict(data))

    assert_free_of_units(name, fit, X, y)


@each_library
@pytest.mark.parametrize("spread", VARIANCES)
def test_a_spread_is_learned_in_large_units(spread, library, rng):
    X, y = cases.noisy(rng, 2000)
    model = BoostedModel(fl.HeteroscedasticNLL(spread=spread), booster(library), random_state=0)
    std = model.fit(X, 1e4 * y).predict_distribution(X).std()
    assert np.abs(np.log(std / 1e4) - (2 * X[:, 1] - 2)).mean() < 0.15


@each_library
def test_penalties_have_no_units(library, data):
    X, y = data
    gain = {"min_split_gain" if library == "lightgbm" else "gamma": 0.05}
    trees = booster(library, n_estimators=30, reg_alpha=1, max_delta_step=0.8, **gain)
    model = BoostedModel(cases.SQUARED, trees, n_iter_no_change=None)
    assert_close(model.fit(X, 1e4 * y).predict(X) / 1e4, model.fit(X, y).predict(X), 1e-5)
