"""Each of a booster's settings has its effect, or is refused by name."""

import numpy as np
import pandas as pd
import pytest

import fusedloss as fl
from fusedloss.sklearn import BoostedModel
from tests.boosting import cases
from tests.boosting.cases import booster, each_library, first_output, lgb, noisy, xgb
from tests.helpers import assert_close, assert_same

HET = fl.HeteroscedasticNLL()
# One for each way that leaves are set: by the booster, by a checked Newton step and by a search.
each_way = pytest.mark.parametrize(
    "loss", [HET, cases.SQUARED, fl.LaplaceNLL()], ids=["built-in", "formula", "kinked"]
)
BOTH = [
    {"learning_rate": 0.2},
    {"max_depth": 1},
    {"reg_lambda": 100},
    {"reg_alpha": 10},
    {"max_delta_step": 0.2},
    {"min_child_weight": 100},
    {"colsample_bytree": 0.4},
    {"colsample_bynode": 0.4},
    {"max_bin": 7},
    {"interaction_constraints": [[0], [1], [2]]},
    {"monotone_constraints": [-1, 0, 0]},
]
HONOURED = {
    "lightgbm": [
        *BOTH,
        {"boosting_type": "dart", "drop_rate": 1, "skip_drop": 0, "uniform_drop": True},
        {"data_sample_strategy": "goss"},
        {"linear_tree": True},
        {"path_smooth": 200},
        {"extra_trees": True},
        {"subsample": 0.5, "subsample_freq": 1},
        {"min_data": 150},
        {"min_split_gain": 20},
        {"feature_contri": [0.1, 1, 1]},
        {"use_quantized_grad": True},
        {"categorical_feature": [2]},
        {"zero_as_missing": True, "max_bin": 9},
    ],
    "xgboost": [
        *BOTH,
        {"booster": "dart", "rate_drop": 0.5},
        {"num_parallel_tree": 3, "subsample": 0.5},
        {"subsample": 0.5},
        {"tree_method": "exact"},
        {"tree_method": "approx", "max_bin": 9},
        {"grow_policy": "lossguide", "max_leaves": 3},
        {"gamma": 20},
        {"feature_types": ["q", "q", "c"]},
        {"missing": 3.0},
    ],
}
REFUSED = {
    "lightgbm": [
        {"boosting_type": "dart"},
        {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1},
        {"objective": "poisson"},
        {"class_weight": "balanced"},
        {"is_unbalance": True},
        {"metric": "l1"},
        {"alpha": 0.5},
        {"boost_from_average": False},
        {"pos_bagging_fraction": 0.5},
        {"callbacks": []},
        {"num_leafs": 3},
        {"ignore_column": "0"},
        {"pred_early_stop": True},
        {"num_machines": 2},
        {"num_iterations": 5},  # beside another n_estimators
        {"importance_type": "cover"},
        {"num_leaves": 1},
        {"n_estimators": 0},
    ],
    "xgboost": [
        {"booster": "dart"},
        {"booster": "gblinear"},
        {"objective": "count:poisson"},
        {"objective": print},
        {"callbacks": [xgb.callback.EvaluationMonitor()]},
        {"eval_metric": "mae"},
        {"base_score": 0.5},
        {"scale_pos_weight": 2},
        {"quantile_alpha": 0.5},
        {"process_type": "update"},
        {"max_dept": 3},
        {"eta": 0.5},  # beside another learning_rate
        {"feature_weights": [1, 1]},
        {"multi_strategy": "multi_output_tree", "monotone_constraints": (1, 0, 0)},
        {"max_depth": -2},
        {"n_estimators": 0},
    ],
}


def each_of(table):
    pairs = [(library, settings) for library, rows in table.items() for settings in rows]
    names = [f"{library}-{'-'.join(settings)}" for library, settings in pairs]
    return pytest.mark.parametrize(("library", "settings"), pairs, ids=names)


@pytest.fixture
def data(rng):
    X, y = noisy(rng, 500)
    X[:, 2] = rng.integers(8, size=500)
    return X, y + 2 * X[:, 0] * (X[:, 2] % 2)


def fitted(loss, trees, data):
    return BoostedModel(loss, trees, n_iter_no_change=None).fit(*data)


@each_way
@each_of(HONOURED)
def test_honoured(library, settings, loss, data):
    X, y = data
    plain, changed = (
        fitted(loss, booster(library, n_estimators=25, **extra), data) for extra in ({}, settings)
    )
    assert np.abs(changed.predict_outputs(X) - plain.predict_outputs(X)).max() > 1e-3
    assert changed.score(X, y) > -loss(loss.initial_outputs(y), y)


# LightGBM draws other columns for a custom objective, and rounding decides among clipped leaves.
UNREPEATABLE = [{"colsample_bytree": 0.4}, {"max_delta_step": 0.2}]


@each_of(HONOURED | {"lightgbm": [x for x in HONOURED["lightgbm"] if x not in UNREPEATABLE]})
@pytest.mark.filterwarnings("ignore:categorical_feature")
def test_least_squares_is_the_boosters_own(library, settings, data):
    X, y = data[0], (data[1] - data[1].mean()) / data[1].std()  # so that penalties agree
    trees = booster(library, n_estimators=25, **settings)
    ours = fitted(fl.MSE(), trees, (X, y)).predict(X)
    if library == "lightgbm":
        trees.set_params(verbose=-1).fit(X, y)
    else:
        constraints = tuple(settings.get("monotone_constraints", ()))
        interactions = str(settings.get("interaction_constraints", ""))
        trees.set_params(monotone_constraints=constraints, interaction_constraints=interactions)
        trees.set_params(enable_categorical="feature_types" in settings).fit(X, y)
    assert_close(ours, trees.predict(X), 1e-5)


@each_of(REFUSED)
def test_refused(library, settings, data):
    with pytest.raises(ValueError, match=next(iter(settings))):
        BoostedModel(HET, booster(library, **settings)).fit(*data)


def test_an_alias_wins_over_the_wrappers_default(data):
    def predictions(**settings):
        return fitted(HET, lgb.LGBMRegressor(n_jobs=1, **settings), data).predict(data[0])

    expected = predictions(n_estimators=7, learning_rate=0.5)
    assert_same(predictions(num_iterations=7, eta=0.5), expected)


@each_library
def test_the_boosters_own_early_stopping(library, data):
    expected = BoostedModel(HET, booster(library), n_iter_no_change=1, random_state=0).fit(*data)
    trees = booster(library, early_stopping_rounds=1)
    found = BoostedModel(HET, trees, random_state=0).fit(*data)
    assert_same(found.predict(data[0]), expected.predict(data[0]))
    with pytest.raises(ValueError, match="early_stopping_rounds"):
        fitted(HET, trees, data)


@each_way
@each_library
@pytest.mark.parametrize("seeded", [int, np.random.RandomState, np.random.default_rng])
def test_a_seed_repeats_a_fit(seeded, library, loss, data):
    def predictions(seed):
        trees = booster(library, n_estimators=10, colsample_bytree=0.4, random_state=seeded(seed))
        model = fitted(loss, trees, data)
        assert np.count_nonzero(model.feature_importances_[0]) > 1  # each round draws afresh
        return model.predict(data[0])

    assert_same(predictions(1), predictions(1))
    assert not np.array_equal(predictions(1), predictions(2))


def test_feature_weights(data):
    trees = booster("xgboost", n_estimators=20, colsample_bytree=0.4, feature_weights=[0, 0, 1])
    assert not fitted(HET, trees, data).feature_importances_[:, :2].any()


@each_way
def test_a_tree_for_all_outputs(loss, data):
    trees = booster("xgboost", n_estimators=80, multi_strategy="multi_output_tree")
    model = fitted(loss, trees, data)
    assert [len(found.get_dump()) for found in model.boosters_] == [80]
    assert np.std(model.predict(data[0]) - data[1]) < 0.5 * np.std(data[1])
    assert model.feature_importances_.shape == (len(loss.output_names), 3)


@each_way
@pytest.mark.parametrize(
    "trees",
    [
        xgb.XGBRFRegressor(n_estimators=10, n_jobs=1),
        xgb.XGBClassifier(n_estimators=10, n_jobs=1),
        lgb.LGBMClassifier(n_estimators=30, n_jobs=1),
    ],
    ids=lambda trees: type(trees).__name__,
)
def test_the_other_wrappers(trees, loss, data):
    assert np.std(fitted(loss, trees, data).predict(data[0]) - data[1]) < 0.8


@each_library
@pytest.mark.parametrize(
    "loss", [HET, fl.LaplaceNLL(), cases.GAUSSIAN_BY_STD, cases.pinball(0.8)], ids=str
)
def test_a_monotone_constraint_binds_the_first_output_alone(loss, library, rng):
    x = rng.random(3000)
    X = pd.DataFrame({"other": rng.random(3000), "dose, in [mg]": x})
    y = 3 * x + 0.3 * np.sin(20 * x) + np.exp(-3 * x) * rng.standard_normal(3000)
    trees = booster(library, max_depth=3, monotone_constraints={"dose, in [mg]": 1})
    model = BoostedModel(loss, trees, n_iter_no_change=20, random_state=0).fit(X, y)
    for other in (0.1, 0.5, 0.9):
        grid = pd.DataFrame({"other": other, "dose, in [mg]": np.linspace(0, 1, 300)})
        outputs = model.predict_outputs(grid)
        assert np.diff(first_output(outputs)).min() >= 0
        assert np.ptp(first_output(outputs)) > 1.5
        if outputs.ndim == 2:
            assert outputs[20, 1] > outputs[-20, 1] + 0.4


@each_library
@each_way
def test_interactions_by_name(loss, library, data):
    X = pd.DataFrame(data[0], columns=["a", "b b", "c<"])
    by_name, by_position = (
        fitted(loss, booster(library, n_estimators=9, interaction_constraints=groups), (X, data[1]))
        for groups in ([["a"], ["b b", "c<"]], "[[0], [1, 2]]")
    )
    assert_same(by_name.predict(X), by_position.predict(X))


@each_library
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monotone_constraints": {"z": 1}}, "monotone_constraints.*'z'"),
        ({"monotone_constraints": [1, 0, 0]}, "monotone_constraints.*2 columns"),
        ({"monotone_constraints": {"kind": 1}}, "monotone_constraints.*'kind'.*categories"),
        ({"interaction_constraints": [["x", "z"]]}, "interaction_constraints.*'z'"),
    ],
)
def test_constraints_that_cannot_hold(settings, message, library, data):
    X = pd.DataFrame({"x": data[0][:, 0], "kind": data[0][:, 2].astype(str)})
    with pytest.raises(ValueError, match=message):
        BoostedModel(HET, booster(library, **settings)).fit(X, data[1])


@pytest.mark.parametrize(
    ("library", "kind"),
    [
        *(("lightgbm", kind) for kind in ("split", "gain")),
        *(("xgboost", kind) for kind in (None, "weight", "cover", "total_gain", "total_cover")),
    ],
)
def test_importances_are_the_boosters_own(library, kind, data):
    X, y = data[0], (data[1] - data[1].mean()) / data[1].std()
    trees = booster(library, n_estimators=20, importance_type=kind, verbosity=0)
    found = fitted(fl.MSE(), trees, (X, y)).feature_importances_
    assert_close(found, [trees.fit(X, y).feature_importances_], 1e-4)


@each_library
def test_importances_have_a_row_for_each_output(library, rng):
    X, y = noisy(rng, 2000)
    kind = "gain" if library == "lightgbm" else "total_gain"
    trees = booster(library, n_estimators=40, importance_type=kind)
    assert list(fitted(HET, trees, (X, y)).feature_importances_.argmax(1)) == [0, 1]
    labels = np.where(X[:, 2] > 0.5, 2, X[:, 0] > 0.5)
    importances = fitted(fl.CrossEntropy(), trees, (X, labels)).feature_importances_
    assert importances.shape == (3, 3)
    assert importances[2, 2] > 0.99 * importances[2].sum() > 0
    assert importances[:2, 0].all()
