"""Held-out losses beside those of the boosters' built-in objectives, judged by scikit-learn."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import fusedloss as fl
from fusedloss.boosting import Objective
from fusedloss.sklearn import BoostedModel
from tests.boosting import cases
from tests.boosting.cases import lgb, xgb


class Kind(NamedTuple):
    draw: Callable  # (rng, signal) to a target
    losses: list
    own: dict  # each library's parameters
    metric: Callable
    from_outputs: Callable = np.asarray


def own(lightgbm, xgboost, **both):
    given = {"lightgbm": lightgbm, "xgboost": xgboost}
    as_params = {name: {"objective": x} if isinstance(x, str) else x for name, x in given.items()}
    return {name: params | both for name, params in as_params.items() if params}


def real(rng, signal):
    return 5 * signal + np.exp(signal / 2) * rng.standard_t(5, len(signal))


def deviance(power):
    return partial(metrics.mean_tweedie_deviance, power=power)


def quantile(level):
    params = own(
        {"objective": "quantile", "alpha": level},
        {"objective": "reg:quantileerror", "quantile_alpha": level},
    )
    metric = partial(metrics.mean_pinball_loss, alpha=level)
    return Kind(real, [fl.Quantile(level=level), cases.pinball(level)], params, metric)


KINDS = {
    "l2": Kind(real, [fl.MSE(), cases.SQUARED], own("l2", "reg:squarederror"), deviance(0)),
    "l1": Kind(
        real,
        [fl.LaplaceNLL(scale=1), cases.ABSOLUTE],
        own("l1", "reg:absoluteerror"),
        metrics.mean_absolute_error,
    ),
    "huber": Kind(
        real,
        [fl.Huber(), cases.HUBER],
        own("huber", None, alpha=1),
        lambda y, p: cases.huber(y, p).mean(),
    ),
    "pseudo-huber": Kind(
        real,
        [cases.PSEUDO_HUBER],
        own(None, "reg:pseudohubererror"),
        lambda y, p: np.mean(np.hypot(1, y - p) - 1),
    ),
    "quantile 0.1": quantile(0.1),
    "quantile 0.95": quantile(0.95),
    "poisson": Kind(
        lambda rng, signal: rng.poisson(np.exp(1.5 * signal)),
        [fl.PoissonNLL(), cases.POISSON],
        own("poisson", "count:poisson"),
        deviance(1),
        np.exp,
    ),
    "gamma": Kind(
        lambda rng, signal: rng.gamma(2, 100 * np.exp(2 * signal)),
        [fl.GammaNLL(shape=2), cases.GAMMA],
        own("gamma", "reg:gamma"),
        deviance(2),
        np.exp,
    ),
    "tweedie": Kind(
        lambda rng, signal: rng.gamma(rng.poisson(np.exp(signal - 0.5)), 50 * np.exp(signal)),
        [fl.TweedieDeviance(), cases.TWEEDIE],
        own("tweedie", "reg:tweedie"),
        deviance(1.5),
        np.exp,
    ),
    "binary": Kind(
        lambda rng, signal: 1.0 * (3 * signal - 2 + rng.logistic(size=len(signal)) > 0),
        [fl.BinaryCrossEntropy(), cases.LOGISTIC, cases.STABLE_LOGISTIC],
        own("binary", "binary:logistic"),
        metrics.log_loss,
        expit,
    ),
    "multiclass": Kind(
        lambda rng, signal: np.digitize(3 * signal + rng.logistic(size=len(signal)), [-1, 1]),
        [fl.CrossEntropy()],
        own("multiclass", "multi:softprob", num_class=3),
        lambda y, p: -np.log(p[np.arange(len(y)), y]).mean(),
        partial(softmax, axis=1),
    ),
}
SETTINGS = {"max_depth": 3, "learning_rate": 0.15, "n_jobs": 1}


def trained(library, params, train, valid, objective=None):
    """A function that predicts at the best round."""
    if library == "lightgbm":
        data = lgb.Dataset(*train)
        model = lgb.train(
            params | SETTINGS | {"verbose": -1},
            data,
            1000,
            valid_sets=[data.create_valid(*valid)],
            feval=objective and objective.lightgbm_metric,
            callbacks=[lgb.early_stopping(20, verbose=False)],
        )
        return model.predict
    model = xgb.train(
        params | SETTINGS,
        xgb.DMatrix(*train),
        1000,
        evals=[(xgb.DMatrix(*valid), "valid")],
        obj=objective,
        custom_metric=objective and objective.xgboost_metric,
        early_stopping_rounds=20,
        verbose_eval=False,
    )
    return lambda X: model[: model.best_iteration + 1].predict(xgb.DMatrix(X)).astype(float)


@pytest.mark.parametrize(
    ("name", "library"), [(name, library) for name, kind in KINDS.items() for library in kind.own]
)
def test_within_three_percent(name, library, rng):
    kind = KINDS[name]

    def draw(n):
        X = rng.random((n, 4))
        return X, kind.draw(rng, np.sin(3 * X[:, 0] * X[:, 1]) + X[:, 2] - 1)

    train, valid, (X, y) = draw(3000), draw(1500), draw(10_000)
    limit = 1.03 * kind.metric(y, trained(library, kind.own[library], train, valid)(X))
    wrapper = lgb.LGBMRegressor if library == "lightgbm" else xgb.XGBRegressor
    for loss in kind.losses:
        model = BoostedModel(loss, wrapper(n_estimators=1000, **SETTINGS), n_iter_no_change=20)
        outputs = model.fit(*train, eval_set=valid).predict_outputs(X)
        assert kind.metric(y, kind.from_outputs(outputs)) < limit, loss
        if loss.spec.smooth:
            objective = Objective(loss, train[1])
            params = getattr(objective, f"{library}_params")
            outputs = objective.outputs(trained(library, params, train, valid, objective)(X))
            assert kind.metric(y, kind.from_outputs(outputs)) < limit, loss


@pytest.mark.parametrize(
    ("law", "inner", "noise"),
    [
        ("normal", fl.LogNormalNLL(sigma=0.5), "normal"),
        ("extreme", fl.WeibullNLL(shape=2), "gumbel"),
    ],
)
@pytest.mark.parametrize("follow_up", [0.3, 3])
def test_censored_lifetimes_beside_xgboosts_own(law, inner, noise, follow_up, rng):
    def draw(n):
        X = rng.random((n, 4))
        life = np.exp(np.sin(3 * X[:, 0] * X[:, 1]) + X[:, 2] - 1 - getattr(rng, noise)(size=n) / 2)
        end = rng.exponential(follow_up, n)
        return X, np.column_stack([np.minimum(life, end), np.where(life > end, np.inf, life)])

    def matrix(X, y):
        return xgb.DMatrix(X, label_lower_bound=y[:, 0], label_upper_bound=y[:, 1])

    loss, train, valid, (X, y) = fl.Censored(inner), draw(3000), draw(1500), draw(10_000)
    params = {
        "objective": "survival:aft",
        "aft_loss_distribution": law,
        "aft_loss_distribution_scale": 0.5,
    }
    stopping = {"evals": [(matrix(*valid), "valid")], "early_stopping_rounds": 20}
    own = xgb.train(params | SETTINGS, matrix(*train), 1000, **stopping, verbose_eval=False)
    least = loss(np.log(own[: own.best_iteration + 1].predict(xgb.DMatrix(X))), y)
    model = BoostedModel(loss, xgb.XGBRegressor(n_estimators=1000, **SETTINGS), n_iter_no_change=20)
    assert -model.fit(*train, eval_set=valid).score(X, y) < least + 0.03 * abs(least)
