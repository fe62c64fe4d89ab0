"""Hessian products, against mpmath and against differences of the reference's gradient."""

import numpy as np
import pytest
from scipy import sparse

import fusedloss as fl
from fusedloss import reference
from tests.catalogue import ALL, BETA, BY_NAME, DIVERGENCES, ELEMENTWISE
from tests.exact import MP, exact_target, mp
from tests.helpers import assert_close, each
from tests.losses.test_linear import CLASSES, KINDS, layer_for

WITHOUT = [BETA, BY_NAME["mixture"], *DIVERGENCES]
WITH = [entry for entry in ALL if entry not in WITHOUT]


def like(outputs, rng):
    return tuple(rng.standard_normal(x.shape).astype(x.dtype) for x in outputs)


def by_differences(loss, outputs, y, vector, **options):
    def grad(step):
        moved = tuple(x + step * v for x, v in zip(outputs, vector, strict=True))
        return reference.value_and_grad(loss, moved, y, **options)[1]

    return tuple((a - b) / 2e-6 for a, b in zip(grad(1e-6), grad(-1e-6), strict=True))


@each(ELEMENTWISE)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_it_is_exact(entry, dtype, tolerance, isa, rng):
    outputs, y = entry.draw(rng, 19, dtype)
    vector = like(outputs, rng)

    def exact(sample, member):
        def loss(along, own):
            point = [
                float(x[sample]) + along * float(v[sample]) + own * (p == member)
                for p, (x, v) in enumerate(zip(outputs, vector, strict=True))
            ]
            return entry.textbook(MP, exact_target(y[sample]), *point)

        with mp.workdps(30):
            return float(mp.chop(mp.diff(loss, (0, 0), (1, 1)), 1e-20))

    expected = tuple([exact(i, p) for i in range(19)] for p in range(len(outputs)))
    found = entry.loss.hvp(outputs, y, vector, reduction="sum")
    assert all(x.dtype == dtype for x in found)
    assert_close(found, expected, tolerance)


@each(WITH)
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum"}, {"reduction": "none"}, {"normalizer": 3}], ids=str
)
def test_weights_and_reductions(entry, options, rng):
    outputs, y = entry.draw(rng, (3, 7))
    vector, weights = like(outputs, rng), rng.random((3, 7)) * (rng.random((3, 7)) < 0.8)
    found = entry.loss.hvp(outputs, y, vector, sample_weight=weights, **options)
    expected = by_differences(entry.loss, outputs, y, vector, sample_weight=weights, **options)
    assert_close(found, expected, 1e-7)


@each([entry for entry in WITH if entry.name != "linear"])
def test_a_masked_sample_may_hold_anything(entry, rng):
    outputs, y = entry.draw(rng, 9)
    vector, live = like(outputs, rng), np.arange(9) > 0
    expected = entry.loss.hvp(outputs, y, vector, sample_weight=live)
    for x in (*outputs, *vector):
        x[0] = np.nan
    assert_close(entry.loss.hvp(outputs, y, vector, sample_weight=live), expected, 1e-14)


def test_one_array_and_a_shared_output(rng):
    loss, (outputs, y) = fl.StudentTNLL(), BY_NAME["student_t"].draw(rng, 30)
    vector = like(outputs, rng)
    packed = loss.hvp(np.stack(outputs, 1), y, np.stack(vector, 1))
    assert_close(tuple(packed.T), loss.hvp(outputs, y, vector), 1e-14)
    outputs, vector = ((x[0], x[1][:1], np.array(x[2][0])) for x in (outputs, vector))
    assert_close(loss.hvp(outputs, y, vector), by_differences(loss, outputs, y, vector), 1e-7)


def test_classes_on_another_axis_with_masked_logits_and_labels(rng):
    loss, logits = fl.CrossEntropy(axis=0, label_smoothing=0.1), rng.standard_normal((4, 5))
    logits[3], y, vector = -np.inf, np.array([0, 1, -100, 2, 1]), rng.standard_normal((4, 5))
    assert_close(loss.hvp(logits, y, vector), by_differences(loss, (logits,), y, (vector,)), 1e-7)


@each([*ELEMENTWISE, *CLASSES])
def test_after_a_layer(entry, rng):
    layer, y = layer_for(entry, rng, 40, 5)
    layer, loss = tuple(x for x in layer if x is not None), fl.Linear(entry.loss)
    vector, options = like(layer, rng), {"sample_weight": rng.random(40)}
    expected = by_differences(loss, layer, y, vector, **options)
    assert_close(loss.hvp(layer, y, vector, **options), expected, 1e-7)


@each(ELEMENTWISE)
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
def test_a_layer_whose_data_stay(entry, shared, dtype, tolerance, isa, rng):
    (X, weight, bias, offset), y = layer_for(entry, rng, 300, 5)
    layer = tuple(x.astype(dtype) for x in (X, weight[:1] if shared else weight, bias, offset))
    loss, (_, *moves, _) = fl.Linear(entry.loss), like(layer, rng)
    weights, y = rng.random(300) * (np.arange(300) > 0), y.astype(dtype)
    layer[0][0] = np.nan
    found = loss.hvp(layer, y, (None, *moves, None), sample_weight=weights)
    expected = loss.hvp(layer, y, (np.zeros(X.shape), *moves, None), sample_weight=weights)
    assert [x.dtype for x in found] == [dtype] * 4
    assert_close(found, expected, tolerance)


@each(WITH)
def test_only_the_wanted_products(entry, rng):
    outputs, y = entry.draw(rng, 9)
    vector, last = like(outputs, rng), len(outputs) - 1
    found = entry.loss.hvp(outputs, y, vector, wrt=(last,))
    assert found[:last] == (None,) * last
    assert_close(found[last], entry.loss.hvp(outputs, y, vector)[last], 1e-14)
    assert entry.loss.hvp(outputs, y, vector, wrt=()) == (None,) * len(outputs)
    for bad in (-1, last + 1):
        with pytest.raises(ValueError, match="wrt must be"):
            entry.loss.hvp(outputs, y, vector, wrt=(bad,))


@each(KINDS)
def test_after_a_sparse_layer_of_many_rows(entry, rng):
    (X, *layer, _), y = layer_for(entry, rng, 30_000, 12)
    loss, vector = fl.Linear(entry.loss), like(layer, rng)
    found = loss.hvp((sparse.csr_array(X), *layer), y, (None, *vector))
    assert found[0] is None
    assert_close(found[1:], by_differences(loss, (X, *layer), y, (0, *vector))[1:], 1e-7)


@each(WITHOUT)
def test_who_has_none(entry, rng):
    outputs, y = entry.draw(rng, 3)
    with pytest.raises(NotImplementedError, match="no hvp"):
        entry.loss.hvp(outputs, y, outputs)


def test_bad_input():
    with pytest.raises(ValueError, match=r"vector has shape \(3,\)"):
        fl.MSE().hvp(np.ones(2), np.ones(2), np.ones(3))
    with pytest.raises(TypeError, match="tuple of 2"):
        fl.LaplaceNLL().hvp((np.ones(2), np.ones(2)), np.ones(2), np.ones((2, 2)))
    with pytest.raises(ValueError, match=r"target\[1\]"):
        fl.PoissonNLL().hvp(np.ones(2), [1, -1], np.ones(2))


@pytest.mark.parametrize(("variance", "move"), [(1e29, 1e29), (1e-25, 1e-25)])
def test_a_float32_product_whose_hessian_leaves_the_range(variance, move, isa):
    outputs = np.zeros(99, "f4"), np.full(99, variance, "f4")
    vector = np.zeros(99, "f4"), np.full(99, move, "f4")
    found = fl.HeteroscedasticNLL(spread="variance").hvp(
        outputs, outputs[0], vector, reduction="sum"
    )
    np.testing.assert_allclose(found[1], -0.5 * move / variance**2, rtol=1e-6)


@pytest.mark.parametrize("classes", [2, 9, 70, 1000])
@pytest.mark.parametrize("order", "CF")
def test_classes_of_every_width(classes, order, dtype, isa, rng):
    logits, vector = (
        np.asarray(rng.standard_normal((37, classes)), dtype, order) for _ in range(2)
    )
    loss = fl.CrossEntropy(temperature=0.5, class_weight=rng.random(classes))
    y = np.where(rng.random(37) < 0.2, -100, rng.integers(classes, size=37))
    expected = by_differences(loss, (logits.astype(float),), y, (vector.astype(float),))
    assert_close(loss.hvp(logits, y, vector), expected, 1e-5)


def test_a_layer_whose_float32_logits_overflow():
    X, weight = np.full((4, 2), 1e20, "f4"), np.float32([[1e20, 0], [0, 1e20], [-1e20, 0]])
    vector = None, np.float32([[1e-20, 0], [0, 0], [0, 0]])
    _, found = fl.LinearCrossEntropy().hvp((X, weight), [1] * 4, vector, wrt=(1,))
    assert_close(found, 1e20 * np.outer([0.25, -0.25, 0], [1, 1]), 1e-6)


@pytest.mark.parametrize(
    ("y", "outputs"), [(1e-8, (-20, 25)), (1e-6, (-14, 18)), (1, (-20, 2)), (1.25, (-9, -3))]
)
def test_a_negative_binomials_size_at_a_small_count(y, outputs, isa):
    entry = BY_NAME["negative_binomial"]
    bend = mp.diff(lambda s: entry.textbook(MP, mp.mpf(y), mp.mpf(outputs[0]), s), outputs[1], 2)
    found = entry.loss.hvp(tuple(map(float, outputs)), y, (None, 1.0))[1]
    np.testing.assert_allclose(found, float(bend), rtol=1e-13)
