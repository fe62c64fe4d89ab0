"""`BoostedModel` on data as people hold it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fusedloss as fl
from fusedloss.sklearn import BoostedModel
from tests.boosting import cases
from tests.boosting.cases import booster, each_library
from tests.helpers import assert_close, assert_same

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")


def model_of(library, loss=None, **settings):
    trees = booster(library, **{"n_estimators": 30} | settings)
    return BoostedModel(loss or fl.MSE(), trees, n_iter_no_change=None)


@pytest.fixture
def shops(rng):
    """Sixty levels whose effects follow no order, with values missing in both columns."""
    shop, price = rng.integers(60, size=3000), rng.random(3000)
    y = 2 * rng.standard_normal(60)[shop] + price + 0.1 * rng.standard_normal(3000)
    names = np.array([f"shop {number:02}" for number in shop], object)
    names[shop == 7], price[:50] = None, np.nan
    return pd.DataFrame({"price": price, "shop": names}), y


@each_library
@pytest.mark.parametrize("loss", [fl.MSE(), cases.SQUARED], ids=["built-in", "formula"])
def test_categories_fit_as_in_the_booster(loss, library, shops):
    X, y = shops[0].astype({"shop": "category"}), shops[1]
    model = model_of(library, loss, n_estimators=100).fit(X[:2000], y[:2000])
    extra = {"verbose": -1} if library == "lightgbm" else {"enable_categorical": True}
    own = booster(library, n_estimators=100, **extra).fit(X[:2000], y[:2000])
    ours, theirs = (np.std(x.predict(X[2000:]) - y[2000:]) for x in (model, own))
    assert ours < 1.03 * theirs < 0.2
    assert list(model.feature_names_in_) == ["price", "shop"]


def as_numbers(X):
    return X.assign(shop=pd.Categorical(1000 * X["shop"].str[5:].astype("Int64") - 5))


FORMS = {
    "category": lambda X: X.astype({"shop": "category"}),
    "string": lambda X: X.astype({"shop": "string", "price": "Float64"}),
    "arrow": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "another index": lambda X: X.set_index(X.index[::-1] * 3),
    "polars": pl.from_pandas,
    "polars category": lambda X: pl.from_pandas(X).cast({"shop": pl.Categorical}),
    "pyarrow": pa.Table.from_pandas,
    "pyarrow dictionary": lambda X: pa.Table.from_pandas(X.astype({"shop": "category"})),
}


@each_library
@pytest.mark.parametrize("hold", FORMS.values(), ids=FORMS)
def test_any_frame_gives_the_same_fit(hold, library, shops):
    X, y = shops
    weights = np.arange(len(y)) % 10
    plain = model_of(library).fit(X, y, weights)
    held = pickle.loads(pickle.dumps(model_of(library).fit(hold(X), y, weights)))
    assert_same(held.predict(hold(X)), plain.predict(X))
    assert_same(held.predict(X), plain.predict(X))
    assert_same(plain.predict(hold(X[5:9].reset_index(drop=True))), plain.predict(X)[5:9])


@each_library
def test_a_category_of_numbers_is_a_category(library, shops):
    X, y = shops
    model = model_of(library).fit(as_numbers(X), y)
    assert_same(model.predict(as_numbers(X)), model_of(library).fit(X, y).predict(X))
    assert_same(model.predict(as_numbers(X).astype(float)), model.predict(as_numbers(X)))


@each_library
def test_levels_go_by_value_and_an_unseen_one_is_missing(library, shops):
    X, y = shops
    model = model_of(library).fit(X.astype({"shop": "category"}), y)
    shuffled = pd.Categorical(X["shop"], ["new", *sorted(set(X["shop"].dropna()), reverse=True)])
    assert_same(model.predict(X.assign(shop=shuffled)), model.predict(X))
    assert_same(model.predict(X.assign(shop="new")), model.predict(X.assign(shop=np.nan)))


def test_lightgbm_keeps_the_order_of_levels(rng):
    sizes = ["small", "medium", "large"]
    codes = rng.integers(3, size=600)
    X = pd.DataFrame({"size": pd.Categorical.from_codes(codes, sizes, ordered=True)})
    model = model_of("lightgbm", monotone_constraints=[1]).fit(X, np.array([0, 5, 3])[codes])
    small, medium, large = model.predict(pd.DataFrame({"size": sizes}))
    assert small < medium == large


@each_library
def test_an_eval_set_has_the_same_levels(library, shops):
    X, y = shops
    valid = X[2000:].astype({"shop": "category"})
    valid["shop"] = valid["shop"].cat.reorder_categories(valid["shop"].cat.categories[::-1])
    model = BoostedModel(fl.MSE(), booster(library), n_iter_no_change=5)
    assert -model.fit(X[:2000], y[:2000], eval_set=(valid, y[2000:])).score(X, y) < 0.03


@each_library
def test_bad_frames(library, shops):
    X, y = shops
    model = model_of(library).fit(X, y)
    with pytest.raises(ValueError, match="same order"):
        model.predict(X[["shop", "price"]])
    with pytest.raises(ValueError, match="'price' of X must hold numbers"):
        model.predict(X.assign(price="dear"))
    with pytest.raises(ValueError, match=r"'shop' of X holds 3, but in fit.*'shop 00'"):
        model.predict(X.assign(shop=3))
    with pytest.raises(ValueError, match="'day' of X must hold numbers"):
        model.fit(X.assign(day=pd.Timestamp("2020-01-01")), y)


@each_library
@pytest.mark.parametrize("loss", [fl.MSE(), fl.LaplaceNLL()], ids=str)
@pytest.mark.parametrize("hold", [sparse.csr_array, sparse.csr_matrix, sparse.csc_array])
def test_sparse_is_the_same_as_dense(hold, loss, library, rng):
    X = rng.standard_normal((500, 4)) * (rng.random((500, 4)) < 0.4)
    y = X @ [1, 2, 0, -1] + 0.1 * rng.standard_normal(500)
    X[:20, 0] = np.nan
    expected = model_of(library, loss).fit(X, y).predict(X)
    for fitted_on in (X, hold(X)):
        model = model_of(library, loss).fit(fitted_on, y)
        assert_close(model.predict(X), expected, 1e-6)
        assert_same(model.predict(hold(X)), model.predict(X))


@each_library
def test_a_matrix_too_wide_to_fill_in(library, rng):
    X = sparse.hstack([rng.integers(2, size=(1000, 1)), sparse.random(1000, 5000, 1e-3)], "csr")
    y = X[:, [0]].toarray().ravel()
    model = model_of(library, n_estimators=10, learning_rate=0.7).fit(X, y)
    X.data[::7] = 0  # stored zeros
    assert_same(model.predict(X), model.predict(X.toarray()))
    np.testing.assert_allclose(model.predict(X), X[:, [0]].toarray().ravel(), atol=1e-3)
