"""The objective, in the real boosters' own training functions."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import fusedloss as fl
from fusedloss.boosting import Objective
from tests.boosting import cases
from tests.boosting.cases import lgb, xgb
from tests.catalogue import BINOMIAL, ELEMENTWISE, FORMULAS, VARIANCES
from tests.helpers import assert_close, assert_same, each


def train_lightgbm(objective, X, y, weight=None, rounds=30, rate=0.2, valid=None):
    params = {
        **objective.lightgbm_params,
        "learning_rate": rate,
        "verbose": -1,
        "num_leaves": 4,
        "min_data_in_leaf": 1,
        "min_data_in_bin": 1,
        "num_threads": 1,
    }
    data, history = lgb.Dataset(X, y, weight=weight), {}
    model = lgb.train(
        params,
        data,
        rounds,
        valid_sets=[lgb.Dataset(*valid) if valid else data],
        valid_names=["v"],
        feval=objective.lightgbm_metric,
        callbacks=[lgb.record_evaluation(history)],
    )
    return objective.outputs(model.predict(X)), history["v"]["nll"][-1]


def train_xgboost(objective, X, y, weight=None, rounds=30, rate=0.2, valid=None):
    params = {
        **objective.xgboost_params,
        "eta": rate,
        "max_depth": 2,
        "lambda": 0,
        "min_child_weight": 0,
        "nthread": 1,
    }
    data, history = xgb.DMatrix(X, y, weight=weight), {}
    model = xgb.train(
        params,
        data,
        rounds,
        obj=objective,
        custom_metric=objective.xgboost_metric,
        evals=[(xgb.DMatrix(*valid) if valid else data, "v")],
        evals_result=history,
        verbose_eval=False,
    )
    return objective.outputs(model.predict(xgb.DMatrix(X))), history["v"]["nll"][-1]


@pytest.fixture(params=[train_lightgbm, train_xgboost], ids=["lightgbm", "xgboost"])
def train(request):
    return request.param


@each([entry for entry in ELEMENTWISE if entry.timed] + FORMULAS + [BINOMIAL])
def test_every_loss_learns(entry, train, rng):
    X = rng.random((400, 2))
    y = cases.raised(entry, rng, X[:, 0] > 0.5)
    objective, weights = Objective(entry.loss, y), rng.uniform(0.5, 2, 400)
    outputs, reported = train(objective, X, objective.labels(y), weights, rounds=15, rate=0.1)
    assert reported == pytest.approx(entry.loss(outputs, y, sample_weight=weights), abs=1e-5)
    assert reported < entry.loss(entry.loss.initial_outputs(y), y, sample_weight=weights) - 0.05


@pytest.mark.parametrize("loss", [fl.LaplaceNLL(scale=1), cases.ABSOLUTE], ids=str)
def test_tied_targets_do_not_stall_a_kinked_loss(loss, train, rng):
    x = rng.choice(3, 1000, p=[0.1, 0.8, 0.1])
    outputs, _ = train(Objective(loss, 5 * x), x[:, None], 5 * x, rounds=150)
    np.testing.assert_allclose(outputs, 5 * x, atol=0.1)


def test_classes(train, rng):
    X = rng.random((300, 1))
    y, loss = (3 * X[:, 0]).astype(int), fl.CrossEntropy()
    assert np.mean(loss.mode(train(Objective(loss, y), X, y)[0]) == y) > 0.98


@pytest.mark.parametrize("in_data", [True, False])
def test_a_leaf_predicts_the_weighted_mean(in_data, train):
    X, y, weights = (
        np.array([[0.0], [0], [1], [1]]),
        np.array([0.0, 10, 50, 50]),
        np.array([9.0, 1, 1, 1]),
    )
    objective = Objective(fl.MSE(), y, None if in_data else weights)
    outputs, _ = train(objective, X, y, weights if in_data else None, rounds=1, rate=1)
    assert_close(outputs, [1, 1, 50, 50], 1e-6)


def test_one_leaf():
    """LightGBM cannot run a custom objective when no feature varies."""
    X, y, weights = np.zeros((2, 1)), np.array([0.0, 10]), np.array([9.0, 1])
    outputs, _ = train_xgboost(Objective(fl.MSE(), y), X, y, weights, rounds=1, rate=1)
    assert_close(outputs, [1, 1], 1e-6)


@pytest.mark.parametrize("loss", [fl.MSE(), fl.HeteroscedasticNLL()])
@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1), (0, 1e-9), (0, 1e6)])
def test_the_targets_units_do_not_matter(loss, shift, scale, train, rng):
    X = rng.random((300, 2))
    y = 4 * X[:, 0] + X[:, 1] * rng.standard_normal(300)
    plain, moved = (
        loss.mode(train(Objective(loss, t), X, t, rounds=10)[0]) for t in (y, shift + scale * y)
    )
    assert_close((moved - shift) / scale, plain, 1e-4)


def test_validation_targets_with_a_large_offset(train, rng):
    X, y, loss = rng.random((100, 1)), 1e9 + rng.standard_normal(100), fl.MSE()
    objective = Objective(loss, y)
    with pytest.warns(UserWarning, match="remember"):
        train(objective, X, y, valid=(X[:50], y[:50]), rounds=1)
    objective.remember(y[:50])
    outputs, reported = train(objective, X, y, valid=(X[:50], y[:50]))
    assert reported == pytest.approx(loss(outputs[:50], y[:50]), abs=1e-5)


def test_a_validation_target_that_rounds_as_the_training_one_does(train, rng):
    X, (y, y_valid), loss = rng.random((100, 1)), 1e9 + rng.standard_normal((2, 100)), fl.MSE()
    objective = Objective(loss, y)
    with pytest.raises(ValueError, match=r"cannot be told apart.*Objective\.labels"):
        objective.remember(y_valid)
    outputs, reported = train(objective, X, y, valid=(X, objective.labels(y_valid)))
    assert reported == pytest.approx(loss(outputs, y_valid), abs=1e-5)


@pytest.mark.filterwarnings("ignore:overflow")
def test_targets_too_large_for_float32_get_labels_of_their_own():
    targets = 1e40 * np.array([[1, 2], [3, 4], [5, 6]])
    objective = Objective(fl.MSE(), targets[0])
    assert len({objective.labels(y).tobytes() for y in targets}) == 3


def test_a_rounded_copy_of_the_training_target_may_be_remembered(train, rng):
    X, y, loss = rng.random((100, 1)), rng.standard_normal(100), fl.MSE()
    objective = Objective(loss, y)
    objective.remember(y.astype(np.float32))
    outputs, reported = train(objective, X, y, valid=(X, y.astype(np.float32)))
    assert reported == pytest.approx(loss(outputs, y), abs=1e-5)


@pytest.mark.parametrize(("kind", "order"), [(np.float64, "F"), (np.float32, "C")])
def test_buffers_and_copies(kind, order, rng):
    y = rng.standard_normal(70_000)
    y[0], loss = 1e3, fl.HeteroscedasticNLL()
    objective, data = Objective(loss, y), xgb.DMatrix(np.zeros((70_000, 1)), y)
    raw = rng.standard_normal((70_000, 2)).astype(kind, order)
    raw.flags.writeable = False
    grad, hess = objective(raw, data)
    assert (grad.dtype, hess.dtype, grad.flags[order], hess.flags[order]) == (
        "f4",
        "f4",
        True,
        True,
    )
    g, h = loss.grad_and_hess(objective.outputs(raw), y)
    h[:, 1] = np.maximum(h[:, 1], np.abs(g[:, 1]) / 10)
    assert_close(-grad / hess * objective.scale, -g / h, 1e-6)
    for twin in (copy.deepcopy(objective), pickle.loads(pickle.dumps(objective))):
        assert_same(twin(raw, data), (grad, hess))


def labelled(y):
    return SimpleNamespace(get_label=lambda: y.astype(np.float32), get_weight=lambda: None)


def newton_steps(objective, raw, y):
    """How far a leaf of one row would move each output."""
    grad, hess = objective(raw, labelled(y))
    return np.abs(grad / hess * objective.scale)


@pytest.mark.parametrize(
    "loss",
    [
        fl.PoissonNLL(),
        fl.BinaryCrossEntropy(),
        fl.CrossEntropy(),
    ],
    ids=str,
)
def test_a_step_on_a_log_scale_is_bounded(loss):
    y = np.arange(100) // 99  # one rare event
    objective = Objective(loss, y)
    raw = np.zeros((100, len(objective.start)))
    raw[:, -1] = -3 / objective.scale[-1]
    assert newton_steps(objective, raw, y).max() == pytest.approx(10, rel=1e-6)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_formula_has_its_own_newton_step_whatever_its_name(unit, rng):
    loss = fl.from_formula(lambda y, logs_cut: (y - logs_cut) ** 2)
    y = unit * rng.standard_t(2, 100)
    np.testing.assert_allclose(
        newton_steps(Objective(loss, y), np.zeros(100), y), abs(y - y.mean()), rtol=0.011
    )


@pytest.mark.parametrize(
    "nll",
    [lambda y, p: np.sqrt(1 + (y - p) ** 2), lambda y, p: np.log1p((y - p) ** 2), cases.huber],
    ids=["flat", "concave", "kinked"],
)
def test_a_robust_formula_takes_a_moderate_step_to_a_distant_target(nll, rng):
    y = np.append(rng.standard_normal(99), 1e3)
    assert 0 < newton_steps(Objective(fl.from_formula(nll), y), np.zeros(100), y)[-1] < 30


@pytest.mark.parametrize("spread", VARIANCES)
def test_an_outlier_moves_a_mean_freely_and_a_spread_by_a_bounded_step(spread, rng):
    y = np.append(rng.standard_normal(999), 100)
    objective = Objective(fl.HeteroscedasticNLL(spread=spread), y)
    assert_close(newton_steps(objective, np.zeros((1000, 2)), y)[-1], [100 - y.mean(), 10], 1e-6)


@pytest.mark.parametrize("spread", VARIANCES)
def test_a_spread_is_positive_whatever_the_trees_predict(spread):
    loss = fl.HeteroscedasticNLL(spread=spread)
    outputs = Objective(loss, [1.0, 5.0]).outputs([[0, 0], [0, -30]])
    first, second = loss.parameters(outputs)["variance"]
    assert first == pytest.approx(4, rel=1e-12)
    assert 0 < second < 1e-12


def test_the_start_leaves_a_plateau(rng):
    y = 10 * rng.uniform(-1, 1, 2000)
    assert fl.StudentTNLL().initial_outputs(y)[2] > 10
    assert 1 < Objective(fl.StudentTNLL(), y).start[2] < 4


def test_losses_that_cannot_be_boosted():
    with pytest.raises(TypeError, match="only as a tuple"):
        Objective(fl.GaussianMixtureNLL(), [1.0])
    with pytest.raises(ValueError, match="one number for each row"):
        Objective(fl.MSE(), np.ones((3, 2)))


@each([entry for entry in ELEMENTWISE if entry.loss.spec.target.columns == 1])
@pytest.mark.parametrize(("dtype", "order"), [("f8", "F"), ("f4", "C")])
def test_the_kernels_scaling_is_numpys(entry, dtype, order, rng):
    y, weights = entry.draw(rng, 1100)[1], rng.random(1100) * (rng.random(1100) < 0.9)
    fused = Objective(entry.loss, y)
    stepwise = copy.copy(fused)
    stepwise._of_raw = None
    raw = np.asarray(0.5 * rng.standard_normal((1100, len(fused.start))), dtype, order)
    data = SimpleNamespace(get_label=lambda: y.astype("f4"), get_weight=lambda: weights)
    assert_close(fused(raw, data), stepwise(raw, data), 1e-6)
    assert_close(fused.lightgbm_metric(raw, data)[1], stepwise.lightgbm_metric(raw, data)[1], 1e-12)
    assert_same(pickle.loads(pickle.dumps(fused))(raw, data), fused(raw, data))
