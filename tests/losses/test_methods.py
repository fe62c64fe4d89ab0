"""`mode`, `parameters`, `distribution` and `initial_outputs` take just what the loss takes."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from scipy import optimize, special

import fusedloss as fl
from fusedloss import reference
from tests.catalogue import ALL, BETA, BY_NAME, ELEMENTWISE
from tests.helpers import LAYOUTS, TOLERANCE, assert_close, assert_same, each

SHAPES = [(), (1,), (2,), (3,), (2, 1), (1, 3), (2, 3), (2, 3, 1), (0, 3)]


def accepts(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (TypeError, ValueError):
        return False
    return True


def predictions(loss, outputs):
    """Every array that the three methods give, by name."""
    found = {"mode": loss.mode(outputs), **loss.parameters(outputs)}
    if has_distribution(loss):
        found["distribution"] = loss.distribution(outputs).mean()
    return found


def has_distribution(loss):
    return not isinstance(
        loss, fl.MSE | fl.Quantile | fl.Huber | fl.TweedieDeviance | fl.FormulaLoss
    )


def methods(loss):
    return [loss.mode, loss.parameters, *[loss.distribution] * has_distribution(loss)]


def spread_over(array, shape):
    """The manual's broadcasting, which lines up leading axes."""
    own = (*array.shape, 1, 1, 1)[: len(shape)]
    return np.broadcast_to(array.reshape(own), shape)


@each([BY_NAME[name] for name in ("poisson", "std", "gamma", "student_t", "formula_two_outputs")])
def test_tuples_of_every_shape(entry, rng):
    loss = entry.loss
    for shapes in itertools.product(SHAPES, repeat=len(loss.output_names)):
        outputs = tuple(np.asarray(rng.uniform(1, 2, shape)) for shape in shapes)
        targets = [*SHAPES, (2, 2), (0, 1)]
        fitting = [shape for shape in targets if accepts(loss, outputs, np.ones(shape))]
        if not fitting:
            assert not any(accepts(method, outputs) for method in methods(loss)), shapes
            continue
        mode, parameters = loss.mode(outputs), loss.parameters(outputs)
        loss(outputs, np.ones(mode.shape))
        assert mode.size == min(np.prod(shape) for shape in fitting) or 0 in fitting[-1], shapes
        full = tuple(spread_over(x, mode.shape).copy() for x in outputs)
        assert_same(mode, loss.mode(full))
        assert_same(tuple(parameters.values()), tuple(loss.parameters(full).values()))


def test_student_t_of_three_shapes():
    outputs = 0.5, np.log([[1.0, 2, 3]]), np.log(np.full((2, 3), 4))
    assert_same(fl.StudentTNLL().mode(outputs), np.full((2, 3), 0.5))
    assert_close(fl.StudentTNLL().distribution(outputs).var(), [[2, 8, 18]] * 2, 1e-13)


@each(ALL)
def test_structures(entry, rng):
    loss, (outputs, target) = entry.loss, entry.draw(rng, (4, 2))
    outputs = tuple(map(np.abs, outputs))  # any of them is a valid variance
    expected = predictions(loss, outputs)
    structures = [
        list(outputs),
        outputs[0],
        outputs[:-1],
        (*outputs, outputs[-1]),
        (*outputs[:-1], outputs[-1][..., None]),
        (*outputs[:-1], outputs[-1][:-1]),
        tuple(x.tolist() for x in outputs),
        (None, *outputs[1:]),
    ]
    if len(outputs) == 1:  # these are then other data
        structures = [outputs[0], outputs[0].tolist(), tuple(outputs[0].tolist()), (None,)]
    elif len({x.shape for x in outputs}) == 1:
        packed = np.stack(outputs, -1)
        structures += [packed, packed[..., None], packed.tolist(), packed[..., :1]]
    for given in structures:
        is_valid = accepts(loss, given, target) or accepts(loss, given, target[:, 0])
        for method in methods(loss):
            assert accepts(method, given) == is_valid
        if accepts(loss, given, target) and loss(given, target) == loss(outputs, target):
            for name, found in predictions(loss, given).items():
                assert_close(np.reshape(found, expected[name].shape), expected[name], 1e-14)


@each(ALL)
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16, np.float32, np.int32])
def test_dtypes(entry, narrow, rng):
    """Results have the dtype of the loss, and a distribution is float64."""
    loss, (outputs, target) = entry.loss, entry.draw(rng, 5, np.float32)
    outputs = tuple((np.ceil(x) if narrow is np.int32 else x).astype(narrow) for x in outputs)
    wide = tuple(x.astype(np.float64) for x in outputs)
    expected = predictions(loss, wide)
    for given in (outputs, (*outputs[:-1], wide[-1])):
        dtype = loss(given, target, reduction="none").dtype.type
        for name, found in predictions(loss, given).items():
            if found.dtype.kind == "f":
                assert found.dtype == (np.float64 if name == "distribution" else dtype), name
            assert_close(
                found, expected[name], TOLERANCE[np.float64 if found.itemsize == 8 else dtype]
            )


@each(ALL)
def test_layouts(entry, rng):
    outputs, _ = entry.draw(rng, (3, 4))
    expected = predictions(entry.loss, outputs)
    for layout in LAYOUTS.values():
        given = tuple(map(layout, outputs))
        for name, found in predictions(entry.loss, given).items():
            assert_close(found, expected[name], 1e-12)
            assert not any(np.shares_memory(found, x) for x in given)


def test_one_loss_reads_arrays_of_many_kinds_in_turn():
    loss = fl.CrossEntropy(class_weight=[1, 2])
    for dtype in (np.float32, np.float64, np.float32):
        assert loss.parameters(np.ones((3, 2), dtype))["probabilities"].dtype == dtype
    with pytest.raises(ValueError, match="class_weight"):
        loss.mode(np.ones((2, 3), np.float32))


def test_a_python_number_is_not_rounded_before_it_is_checked():
    loss, mean = fl.HeteroscedasticNLL(spread="variance"), np.zeros(2, np.float32)
    assert loss.parameters((mean, 1e-60))["variance"].dtype == np.float32
    assert_close(loss.distribution((mean, 1e-60)).std(), [1e-30] * 2, 1e-14)
    with pytest.raises(ValueError, match=r"outputs\[1, 1\] is -1"):
        loss.parameters(np.array([[0.0, 1], [0, -1]]))


def test_a_distribution_outlives_its_outputs():
    mean = np.zeros(2)
    distribution = fl.GaussianNLL().distribution(mean)
    mean += 1
    assert_same(distribution.mean(), [0, 0])


SCALINGS = [
    {},
    {"temperature": 0.3},
    {"softcap": 2},
    {"temperature": 3, "softcap": 0.5},
    {"temperature": 1e-50},
    {"temperature": 1e50},
    {"softcap": 1e50},
    {"temperature": 1e-30, "softcap": 1e-30},
]


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -2, -3])
@pytest.mark.parametrize("options", SCALINGS, ids=str)
def test_probabilities_are_those_of_the_loss(options, axis, dtype, rng):
    others = {"label_smoothing": 0.2, "z_loss": 0.1, "class_weight": [1, 2, 3]}
    loss = fl.CrossEntropy(axis=axis, **options, **others)
    logits = rng.standard_normal((3, 3, 3)).astype(dtype)
    logits[0, 0, 0] = -np.inf
    plain = fl.CrossEntropy(axis=axis, **options)
    by_label = [
        reference.value(plain, logits, np.full((3, 3), k), reduction="none") for k in range(3)
    ]
    expected = np.exp(-np.stack(by_label, -1))
    found = loss.parameters(logits)["probabilities"]
    assert found.dtype == dtype
    assert_close(np.moveaxis(found, axis, -1), expected, TOLERANCE[dtype])
    assert_close(loss.distribution(logits).p, expected, 1e-12)
    assert_same(loss.mode(logits), logits.argmax(axis))


@pytest.mark.parametrize("options", SCALINGS[:4], ids=str)
def test_a_layer_predicts_as_its_logits_do(options, rng):
    (hidden, weight, bias), _ = BY_NAME["linear"].draw(rng, (2, 3))
    for last in [(), (None,), (bias,), (bias[:, None],)]:
        logits = hidden @ weight.T + (bias if last and last[0] is not None else 0)
        expected = predictions(fl.CrossEntropy(**options), logits)
        given = hidden, weight[..., None], *last
        for name, found in predictions(fl.LinearCrossEntropy(**options), given).items():
            assert_close(found, expected[name], 1e-12)


@pytest.mark.parametrize(
    ("loss", "outputs", "message"),
    [
        (fl.CrossEntropy(), np.ones((3, 1)), "two classes"),
        (fl.CrossEntropy(), 1.0, "axis"),
        (fl.CrossEntropy(axis=2), np.ones((3, 2)), "axis"),
        (fl.CrossEntropy(class_weight=[1, 2]), np.ones((2, 3)), "class_weight"),
        (fl.LinearCrossEntropy(class_weight=[1, 2]), (np.ones(3), np.ones((3, 3))), "class_weight"),
        (fl.LinearCrossEntropy(), (np.ones(3), np.ones((3, 2))), "weight"),
    ],
)
def test_logits_that_the_loss_refuses(loss, outputs, message):
    for method in methods(loss):
        with pytest.raises(ValueError, match=message):
            method(outputs)


WEIGHT_SHAPES = [(), (6,), (6, 1), (1, 5), (1, 1), (6, 5), (6, 5, 1)]


@each([*ELEMENTWISE, BETA])
def test_initial_outputs_follow_the_rule_for_weights(entry, rng):
    loss, (_, y) = entry.loss, entry.draw(rng, (6, 5))
    for shape in WEIGHT_SHAPES:
        weights = np.asarray(rng.uniform(0.5, 1, shape))
        flat, rows = spread_over(weights, (6, 5)).ravel(), y.reshape(30, *y.shape[2:])
        least = loss(loss.initial_outputs(rows, flat), rows, sample_weight=flat)
        for size in (1, 1e308, 1e-310) if shape == (6, 5) else (1,):
            start = loss.initial_outputs(y, weights * size)
            assert loss(start, rows, sample_weight=flat) == pytest.approx(least, rel=1e-9)
    with pytest.raises(ValueError, match="sample_weight"):
        loss.initial_outputs(y, np.ones(5))


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
@pytest.mark.parametrize("shape", WEIGHT_SHAPES, ids=str)
def test_initial_logits_follow_the_rules_for_axis_and_weights(axis, shape, rng):
    loss, weights = fl.CrossEntropy(axis=axis), np.asarray(rng.uniform(0.5, 1, shape))
    labels, rows = np.arange(30).reshape(6, 5) % 4, rng.random((6, 5, 4))
    for target, q in [(labels, np.eye(4)[labels]), (np.moveaxis(rows, -1, axis), rows)]:
        counts = np.einsum("ij,ijk->k", spread_over(weights, (6, 5)), q)
        for size in (1, 1e308, 1e-310):
            found = loss.initial_outputs(target, weights * size)
            assert_close(found, np.log(counts / counts.sum()), 1e-12)


@pytest.mark.parametrize(
    ("options", "target", "weights", "shares"),
    [
        # Labels, because the loss could not take them as probabilities.
        ({}, [[0.0, 2], [-100, 2], [1, 2]], None, [1, 1, 3]),
        ({"class_weight": [1, 1, 1]}, [[0.0, 2], [1, 2]], None, [1, 1, 2]),
        ({}, [[0.0, 2], [1, np.nan]], [[1, 2], [1, 0]], [1, 1, 2]),
        ({"axis": 2}, [[0.0, 2], [1, 2]], None, [1, 1, 2]),
        # Labels, as a vector.
        ({}, [0.0, 1, 0], None, [2, 1]),
        ({}, [[0.0], [1], [0]], None, [2, 1]),
        ({"axis": 0}, [[0.0], [1], [0]], None, [2, 1]),
        ({}, [[[0.0], [2]], [[1], [2]]], None, [1, 1, 2]),
        # Probabilities.
        ({}, [[0.0, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]], None, [1, 1, 2]),
        ({"axis": 0}, [[0.0, 1, 0], [1, 0, 1]], None, [1, 2]),
        ({}, [[0.0, 1], [1, 0], [np.nan, 7]], [1, 3, 0], [3, 1]),
        ({"class_weight": [1, 1]}, [[0.0, 5], [1, 2]], None, [1, 7]),
        ({}, [0.25, 0.75], None, [1, 3]),
        ({}, [[[0.5], [1.5]]], None, [1, 3]),
        ({"axis": -3}, [[0.5, 0.5], [1, 2]], None, [1, 3]),
    ],
)
def test_how_a_floating_point_target_is_read(options, target, weights, shares):
    found = fl.CrossEntropy(**options).initial_outputs(target, weights)
    assert_close(found, np.log(np.divide(shares, sum(shares))), 1e-14)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([[0.0, 2], [1, 2]], r"ambiguous.*astype\(int\)"),
        ([[0.0, 1], [1, 1]], "ambiguous"),
        ([0, 1, 2.5], r"target\[2\] is 2.5"),
        ([0, np.inf], r"target\[1\] is inf"),
        ([[0.5, 0.5], [2, -1]], r"target\[1, 1\] is -1"),
        ([[0.0, 1], [2, -1]], r"class index.*target\[1, 1\] is -1"),
        ([-100, -100], "no sample"),
        (np.zeros(0, int), "no sample"),
    ],
)
def test_a_target_that_cannot_be_read(target, message):
    with pytest.raises(ValueError, match=message):
        fl.CrossEntropy().initial_outputs(target)


@pytest.mark.parametrize("softcap", [None, 0.3, 1.5, 3, 30])
@pytest.mark.parametrize("z_loss", [0, 0.05, 5])
@pytest.mark.parametrize("smoothing", [0, 0.02])
@pytest.mark.parametrize("dense", [False, True])
def test_initial_logits_are_the_minimum(softcap, z_loss, smoothing, dense, rng):
    options = {"class_weight": [3, 1, 0.2, 2], "label_smoothing": smoothing, "z_loss": z_loss}
    loss = fl.CrossEntropy(softcap=softcap, temperature=0.7, **options)
    target = np.repeat([0, 1, 2, -100], [30, 7, 1, 2])
    if dense:
        target = (target[:, None] == np.arange(4)) * rng.uniform(0.5, 3, (40, 1))
    weights = rng.uniform(0.5, 1, 40)

    # The capped logits are free within a box, where the loss has one minimum.
    def uncapped(u):
        logits = np.tile(u, (40, 1))
        value, grad = reference.value_and_grad(
            fl.CrossEntropy(**options), logits, target, sample_weight=weights
        )
        return value, grad.sum(0)

    bounds = [(-(softcap or 60), softcap or 60)] * 4
    stop = {"ftol": 1e-15, "gtol": 1e-12}
    best = optimize.minimize(uncapped, np.zeros(4), jac=True, bounds=bounds, options=stop)
    start = loss.initial_outputs(target, weights)
    assert np.isfinite(start).all()
    value = reference.value(loss, np.tile(start, (40, 1)), target, sample_weight=weights)
    assert value <= best.fun * (1 + 1e-10)


def test_initial_logits_keep_a_tiny_share():
    found = fl.CrossEntropy(class_weight=[1e308] * 3).initial_outputs([0, 0, 1], [1, 1, 2e-30])
    np.testing.assert_allclose(special.softmax(found), [1, 1e-30, 0], rtol=1e-12, atol=1e-45)
