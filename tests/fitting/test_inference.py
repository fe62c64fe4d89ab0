"""Standard errors and AIC, against statsmodels and against SciPy's densities."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import fusedloss as fl
from fusedloss.sklearn import LinearModel
from tests.catalogue import GUMBEL
from tests.helpers import assert_close

each_covariance = pytest.mark.parametrize("robust", [False, True])


def data_set(name):
    data = getattr(sm.datasets, name).load_pandas()
    return data.exog.astype(float), data.endog


def fitted(peer, X, y, *, robust, **options):
    model = peer(y, sm.add_constant(X), **options)
    settings = {} if peer is sm.OLS else {"method": "newton", "tol": 1e-12, "disp": False}
    if peer is sm.NegativeBinomial:
        settings["start_params"] = model.fit(disp=False, maxiter=200).params
    return model.fit(cov_type="HC0" if robust else "nonrobust", **settings)


@each_covariance
@pytest.mark.parametrize(
    ("loss", "peer", "name"),
    [
        (fl.MSE(), sm.OLS, "longley"),
        (fl.MSE(), sm.OLS, "stackloss"),
        (fl.BinaryCrossEntropy(), sm.Logit, "spector"),
        (fl.PoissonNLL(), sm.Poisson, "randhie"),
    ],
)
def test_one_output(loss, peer, name, robust):
    X, y = data_set(name)
    model, expected = LinearModel(loss).fit(X, y), fitted(peer, X, y, robust=robust)
    table = model.summary(X, y, robust=robust)
    assert list(table.index) == ["intercept", *X]
    columns = [expected.params, expected.bse, expected.tvalues, expected.pvalues]
    np.testing.assert_allclose(table, np.column_stack([*columns, expected.conf_int()]), rtol=1e-5)
    assert model.aic(X, y) == pytest.approx(expected.aic, rel=1e-10)


@each_covariance
def test_classes(robust):
    """statsmodels gives each class less the first."""
    X, y = data_set("anes96")
    model, expected = (
        LinearModel(fl.CrossEntropy()).fit(X, y),
        fitted(sm.MNLogit, X, y, robust=robust),
    )
    contrasts = np.kron(np.eye(7)[1:] - np.eye(7)[0], np.eye(1 + X.shape[1]))
    coef = contrasts @ model.summary(X, y)["coef"].to_numpy()
    errors = np.sqrt(np.diag(contrasts @ model.covariance(X, y, robust=robust) @ contrasts.T))
    np.testing.assert_allclose(coef, np.ravel(expected.params.T), rtol=1e-6)
    np.testing.assert_allclose(errors, np.ravel(expected.bse.T), rtol=1e-6)
    assert model.aic(X, y) == pytest.approx(expected.aic, rel=1e-10)


@each_covariance
def test_overdispersed_counts_with_an_offset(robust, rng):
    """statsmodels' last number is 1 / size."""
    X, y = data_set("randhie")
    offset = rng.random(len(y))
    expected = fitted(sm.NegativeBinomial, X, y, robust=robust, offset=offset)
    model = LinearModel(fl.NegativeBinomialNLL(), shared=["log_size"]).fit(X, y, offset=offset)
    coef, errors = model.summary(X, y, offset=offset, robust=robust).to_numpy().T[:2].copy()
    coef[-1] = np.exp(-coef[-1])
    errors[-1] *= coef[-1]
    np.testing.assert_allclose([coef, errors], [expected.params, expected.bse], rtol=1e-5)
    assert model.aic(X, y, offset=offset) == pytest.approx(expected.aic, rel=1e-10)


DENSITIES = {
    fl.HeteroscedasticNLL(): lambda m, s: stats.norm(m, np.exp(s / 2)),
    fl.GammaNLL(): lambda m, k: stats.gamma(np.exp(k), scale=np.exp(m - k)),
    fl.StudentTNLL(): lambda m, s, v: stats.t(np.exp(v), m, np.exp(s)),
    fl.StudentTNLL(df=4): lambda m, s: stats.t(4, m, np.exp(s)),
    GUMBEL: lambda m, s: stats.gumbel_r(m, np.exp(s)),
}


@pytest.mark.parametrize("loss", DENSITIES, ids=lambda loss: type(loss).__name__)
def test_other_likelihoods(loss, rng):
    X, count = rng.random((1500, 2)), len(loss.output_names)

    def law(numbers):
        return DENSITIES[loss](*numbers.reshape(count, 3) @ sm.add_constant(X).T)

    y = law(rng.uniform(0.2, 0.6, 3 * count)).rvs(random_state=rng)
    model = LinearModel(loss).fit(X, y)
    numbers = model.summary(X, y)["coef"].to_numpy()
    inverse = np.linalg.inv(-approx_hess3(numbers, lambda x: law(x).logpdf(y).sum(), 3e-4))
    scores = approx_fprime(numbers, lambda x: law(x).logpdf(y), centered=True)
    assert np.abs(inverse @ scores.sum(0)).max() < 1e-6
    assert_close(model.covariance(X, y), inverse, 1e-5)
    assert_close(model.covariance(X, y, robust=True), inverse @ scores.T @ scores @ inverse, 1e-5)
    assert_close(model.aic(X, y), 6 * count - 2 * law(numbers).logpdf(y).sum(), 1e-12)


def test_a_repeated_column_has_no_error_of_its_own():
    X, y = data_set("stackloss")
    twice = X.assign(again=X["AIRFLOW"])
    model, plain = (LinearModel(fl.MSE()).fit(x, y) for x in (twice, X))
    errors = model.summary(twice, y)["std_error"]
    assert list(errors.index[errors.isna()]) == ["AIRFLOW", "again"]
    assert_close(errors.dropna(), plain.summary(X, y)["std_error"].drop("AIRFLOW"), 1e-8)
    assert_close(model.aic(twice, y), plain.aic(X, y), 1e-12)


def test_all_the_levels_of_a_category_replace_the_intercept(rng):
    X, y = np.c_[np.eye(3)[rng.integers(3, size=50)], rng.random(50)], rng.random(50)
    errors = LinearModel(fl.MSE()).fit(X, y).summary(X, y)["std_error"]
    assert list(errors.dropna().index) == ["x3"]


@each_covariance
def test_proportions(robust, rng):
    X, trials = rng.normal(size=(100, 1)), rng.integers(5, 50, 100)
    y = rng.binomial(trials, rng.beta(2, 2, 100)) / trials
    peer = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), var_weights=trials)
    model = LinearModel(fl.BinaryCrossEntropy()).fit(X, y, trials)
    expected = peer.fit(cov_type="HC0" if robust else "nonrobust", tol=1e-14).cov_params()
    assert_close(model.covariance(X, y, trials, robust=robust), expected, 1e-6)


def test_it_must_be_the_fit_that_is_summarised():
    X, y = data_set("stackloss")
    with pytest.raises(ValueError, match="sample_weight"):
        LinearModel(fl.MSE()).fit(X, y, 2).summary(X, y)
    with pytest.raises(ValueError, match="alpha=0"):
        LinearModel(fl.MSE(), alpha=1).fit(X, y).set_params(alpha=0).summary(X, y)


@pytest.mark.parametrize("method", ["summary", "covariance", "aic"])
def test_what_has_no_errors(method):
    X, y = data_set("stackloss")
    with pytest.raises(ValueError, match="alpha=0"):
        getattr(LinearModel(fl.MSE(), alpha=1).fit(X, y), method)(X, y)
    with pytest.raises(ValueError, match="kinks"):
        getattr(LinearModel(fl.LaplaceNLL(scale=1)).fit(X, y), method)(X, y)
