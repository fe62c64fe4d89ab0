"""Fits of censored lifetimes, extra zeros, claims and shares, beside other libraries'."""

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn import linear_model, metrics
from sklearn.exceptions import ConvergenceWarning

import fusedloss as fl
from fusedloss.sklearn import LinearModel
from tests.helpers import assert_close

sm = pytest.importorskip("statsmodels.api")


@pytest.fixture(scope="module")
def transplants():
    """Days of survival after a heart transplant, with a third of the patients still alive."""
    data = sm.datasets.heart.load_pandas().data
    days, died = data["survival"].to_numpy(), data["censors"].to_numpy() == 1
    return data[["age"]], np.column_stack([days, np.where(died, days, np.inf)])


@pytest.fixture(scope="module")
def visits():
    data = sm.datasets.randhie.load_pandas().data[::5]
    return data[["lncoins", "disea"]].to_numpy(), data["mdvis"].to_numpy()


@pytest.mark.parametrize(
    ("inner", "family", "fixed"),
    [
        (fl.WeibullNLL(), stats.weibull_min, {"floc": 0}),
        (fl.LogNormalNLL(), stats.lognorm, {"floc": 0}),
        (fl.HeteroscedasticNLL(), stats.norm, {}),
    ],
)
@pytest.mark.parametrize("by_month", [False, True])
def test_censored_fits_are_scipys(inner, family, fixed, by_month, transplants):
    y = np.floor(transplants[1] / 30) * 30 + [0, 30] if by_month else transplants[1]

    def tightly(function, start, args, disp):
        return optimize.fmin(function, start, args, xtol=1e-9, ftol=1e-13, disp=False)

    expected = family(
        *family.fit(stats.CensoredData.interval_censored(*y.T), optimizer=tightly, **fixed)
    )
    found = inner.distribution(fl.Censored(inner).initial_outputs(y))
    assert_close(found.ppf([0.3, 0.9]), expected.ppf([0.3, 0.9]), 1e-6)


def test_censored_regression_and_its_errors(transplants):
    X, y = transplants
    model = LinearModel(fl.Censored(fl.WeibullNLL()), shared=["log_shape"]).fit(X, y)
    table = model.summary(X, y)

    def nll(theta):
        law = stats.weibull_min(
            np.exp(theta[2]), scale=np.exp(theta[0] + theta[1] * X["age"].to_numpy())
        )
        return -np.where(y[:, 1] < np.inf, law.logpdf(y[:, 0]), law.logsf(y[:, 0])).sum()

    best = optimize.minimize(
        nll, [7, 0, 0], method="Nelder-Mead", tol=1e-11, options={"maxiter": 5000}
    )
    assert_close(table["coef"].to_numpy(), best.x, 1e-6)
    covariance = np.linalg.inv(sm.tools.numdiff.approx_hess3(best.x, nll))
    assert_close(table["std_error"].to_numpy(), np.sqrt(covariance.diagonal()), 1e-4)
    assert model.aic(X, y) == pytest.approx(2 * best.fun + 6)


def test_zero_inflated_poisson_is_statsmodels(visits):
    X, y = visits
    design = sm.add_constant(X)
    peer = sm.ZeroInflatedPoisson(y, design, design).fit(
        method="bfgs", gtol=1e-10, maxiter=999, disp=0
    )
    model = LinearModel(fl.ZeroInflated(fl.PoissonNLL())).fit(X, y)
    assert_close(model.summary(X, y)["coef"].to_numpy(), np.roll(peer.params, 3), 1e-6)
    assert_close(model.predict(X), peer.predict(), 1e-6)
    assert model.aic(X, y) == pytest.approx(-2 * peer.llf + 12)


def test_zero_inflated_negative_binomial_is_statsmodels(visits, rng):
    X, y = visits[0], visits[1] * (rng.random(len(visits[1])) < 0.7)
    peer = sm.ZeroInflatedNegativeBinomialP(y, sm.add_constant(X))
    peer = peer.fit([-1, 1, 0, 0, 1], method="bfgs", gtol=1e-9, maxiter=999, disp=0)
    loss = fl.ZeroInflated(fl.NegativeBinomialNLL())
    table = LinearModel(loss, shared=["log_size", "zero_logit"]).fit(X, y).summary(X, y)
    zero_logit, *coef, alpha = peer.params
    assert_close(table["coef"].to_numpy(), [*coef, -np.log(alpha), zero_logit], 1e-5)


@pytest.mark.parametrize("power", [1.01, 1.5, 1.99])
def test_tweedie_is_scikit_learns(power, visits):
    X, y = visits
    model = LinearModel(fl.TweedieDeviance(power=power)).fit(X, y)
    peer = linear_model.TweedieRegressor(power=power, alpha=0, solver="newton-cholesky", tol=1e-12)
    assert_close(model.coef_, peer.fit(X, y).coef_, 1e-7)
    assert -model.score(X, y) == pytest.approx(
        metrics.mean_tweedie_deviance(y, peer.predict(X), power=power)
    )


@pytest.mark.parametrize("level", [0.001, 0.005, 0.1, 0.5, 0.95, 0.999])
def test_quantile_regression_reaches_the_least_loss(level):
    data = sm.datasets.engel.load_pandas().data
    X, y = data[["income"]], data["foodexp"]
    peer = linear_model.QuantileRegressor(quantile=level, alpha=0).fit(X, y)
    least = metrics.mean_pinball_loss(y, peer.predict(X), alpha=level)
    assert -LinearModel(fl.Quantile(level=level)).fit(X, y).score(X, y) == pytest.approx(
        least, rel=1e-6
    )


@pytest.mark.parametrize("delta", [1e-4, 0.1, 1, 10, 50, 1e5])
def test_huber_regression_at_any_delta(delta):
    data = sm.datasets.engel.load_pandas().data
    X, y = data[["income"]].to_numpy(), data["foodexp"].to_numpy()
    model = LinearModel(fl.Huber(delta=delta)).fit(X, y)
    design = sm.add_constant(X / 1000)

    def value_and_grad(theta):
        residuals = design @ theta - y
        return special.huber(delta, residuals).mean(), residuals.clip(-delta, delta) @ design / len(
            y
        )

    start = sm.QuantReg(y, design).fit().params
    least = optimize.minimize(value_and_grad, start, jac=True, tol=1e-14).fun
    assert -model.score(X, y) <= least * (1 + 1e-8)


@pytest.mark.parametrize(
    "loss", [fl.Censored(fl.WeibullNLL()), fl.Censored(fl.LaplaceNLL(scale=1))], ids=repr
)
@pytest.mark.parametrize("bounds", [[365, np.inf], [-np.inf, 0.1]])
def test_bounds_that_all_overlap_have_no_maximum(loss, bounds, rng):
    with pytest.warns(ConvergenceWarning, match="within every row's bounds"):
        LinearModel(loss).fit(rng.random((300, 2)), np.tile(bounds, (300, 1)))


@pytest.mark.parametrize("rows", [50, 300, 600])
def test_counts_that_are_all_zero_have_no_maximum(rows, rng):
    with pytest.warns(ConvergenceWarning, match="there is none"):
        LinearModel(fl.ZeroInflated(fl.PoissonNLL())).fit(rng.random((rows, 2)), np.zeros(rows))


def test_beta_regression_is_statsmodels():
    from statsmodels.othermod.betareg import BetaModel

    data = sm.datasets.statecrime.load_pandas().data
    X, y = data[["hs_grad", "urban"]].to_numpy() / 100, data["poverty"].to_numpy() / 100
    peer = BetaModel(y, sm.add_constant(X)).fit(gtol=1e-9, disp=0)
    table = LinearModel(fl.BetaNLL(), shared=["log_concentration"]).fit(X, y).summary(X, y)
    assert_close(table[["coef", "std_error"]].to_numpy().T, [peer.params, peer.bse], 1e-5)
