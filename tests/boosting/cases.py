"""Boosters, formulas and data for the boosting tests."""

import numpy as np
import pytest
from scipy.special import gammaln

import fusedloss as fl
from tests.catalogue import BINOMIAL, inflated, shares

lgb = pytest.importorskip("lightgbm")
xgb = pytest.importorskip("xgboost")

LIBRARIES = ["lightgbm", "xgboost"]
each_library = pytest.mark.parametrize("library", LIBRARIES)
may_not_converge = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def booster(library, **settings):
    """Shallow trees, on one thread."""
    common = {"n_estimators": 2000, "learning_rate": 0.1, "n_jobs": 1}
    if library == "lightgbm":
        return lgb.LGBMRegressor(**common | {"num_leaves": 4} | settings)
    return xgb.XGBRegressor(**common | {"max_depth": 2} | settings)


def noisy(rng, n):
    X = rng.random((n, 3))
    return X, 4 * X[:, 0] + np.exp(2 * X[:, 1] - 2) * rng.standard_normal(n)


def raised(entry, rng, high):
    """A target for this loss, which is larger in the rows that are `high`."""
    y = entry.draw(rng, len(high))[1]
    if entry.loss.spec.target.classifies:
        return np.maximum(y > 0.5, high)
    if entry.target is inflated:
        return y * (1 + 2 * high)
    if entry.target is shares:
        return np.where(high, np.sqrt(y), y * y)
    return (y.T + 3 * high).T if entry is not BINOMIAL else y + 20 * high[:, None]


def first_output(outputs):
    return outputs.reshape(len(outputs), -1)[:, 0]


def huber(y, prediction, delta=1.0):
    error = np.abs(prediction - y)
    return np.where(error < delta, error**2 / 2, delta * (error - delta / 2))


def pinball(level):
    return fl.from_formula(lambda y, q: np.maximum(level * (y - q), (1 - level) * (q - y)))


def student_t(y, location, log_scale, log_df):
    df, z = np.exp(log_df), (y - location) * np.exp(-log_scale)
    constant = gammaln(df / 2) - gammaln((df + 1) / 2) + np.log(df * np.pi) / 2
    return constant + log_scale + (df + 1) / 2 * np.log1p(z**2 / df)


def mixture(y, logit, mean_a, log_std_a, mean_b, log_std_b):
    a = logit - log_std_a - ((y - mean_a) / np.exp(log_std_a)) ** 2 / 2
    b = -log_std_b - ((y - mean_b) / np.exp(log_std_b)) ** 2 / 2
    return np.logaddexp(0, logit) - np.logaddexp(a, b)


MIXTURE = fl.from_formula(mixture)
SQUARED = fl.from_formula(lambda y, p: (y - p) ** 2, mean=lambda p: p)
ABSOLUTE = fl.from_formula(lambda y, p: abs(y - p))
HUBER = fl.from_formula(huber)
PSEUDO_HUBER = fl.from_formula(lambda y, p: np.sqrt(1 + (y - p) ** 2) - 1)
POISSON = fl.from_formula(lambda y, eta: np.exp(eta) - y * eta)
GAMMA = fl.from_formula(lambda y, eta: y * np.exp(-eta) + eta)
TWEEDIE = fl.from_formula(lambda y, eta: 2 * y * np.exp(-eta / 2) + 2 * np.exp(eta / 2))
LOGISTIC = fl.from_formula(lambda y, z: np.logaddexp(0, z) - y * z)
STABLE_LOGISTIC = fl.from_formula(lambda y, z: np.maximum(z, 0) - y * z + np.log1p(np.exp(-abs(z))))
STUDENT_T = fl.from_formula(student_t)
# Its second output has the target's units, and must stay positive.
GAUSSIAN_BY_STD = fl.from_formula(
    lambda y, mean, std: np.log(std * np.sqrt(2 * np.pi)) + ((y - mean) / std) ** 2 / 2
)
