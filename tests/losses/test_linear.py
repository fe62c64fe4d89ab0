"""`Linear` of every loss, against the reference, which holds the product."""

import pickle

import numpy as np
import pytest
from scipy import sparse

import fusedloss as fl
from fusedloss import reference
from tests.catalogue import BETA, BY_NAME, ELEMENTWISE
from tests.helpers import LAYOUTS, TOLERANCE, assert_close, assert_same, check, each

CLASSES = [
    BY_NAME[name]
    for name in ("cross_entropy_3", "cross_entropy_37", "cross_entropy_options", "focal_options")
]
KINDS = [
    BY_NAME[name] for name in ("poisson", "student_t", "formula_two_outputs", "censored_laplace")
] + CLASSES[:2]
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def layer_for(entry, rng, rows, width, dtype=np.float64):
    """X, a weight, a bias and an offset, which keep a spread positive; and then a target."""
    outputs, target = entry.draw(rng, rows, dtype)
    has_classes = entry in CLASSES
    count = outputs[0].shape[1] if has_classes else len(outputs)
    X = rng.uniform(-1, 1, (rows, width)) * (rng.random((rows, width)) < 0.6)
    weight = rng.uniform(-1, 1, (count, width)) / max(width, 1)
    offset = None if has_classes else rng.standard_normal(rows).astype(dtype)
    layer = (x.astype(dtype) for x in (X, weight, rng.uniform(1.5, 2, count)))
    return (*layer, offset), target


@each([*ELEMENTWISE, BETA, *CLASSES])
@each_dtype
def test_every_loss(entry, dtype, isa, rng):
    layer, y = layer_for(entry, rng, 301, 19, dtype)
    for reduction in ("mean", "sum", "none"):
        options = {"sample_weight": rng.random(301).astype(dtype), "reduction": reduction}
        check_some(fl.Linear(entry.loss), layer, y, dtype, **options)


def check_some(loss, layer, y, dtype, **options):
    """Without the members that are None."""
    return check(loss, tuple(x for x in layer if x is not None), y, dtype, **options)


@each(KINDS)
@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (64, 16), (5003, 33), (70, 1301), (40_001, 2)])
def test_every_size(entry, dtype, shape, isa, rng):
    check_some(fl.Linear(entry.loss), *layer_for(entry, rng, *shape, dtype), dtype)


@each(KINDS)
@each_dtype
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csr_matrix, sparse.csc_array])
def test_a_sparse_x_is_a_dense_one(entry, dtype, kind, isa, rng):
    (X, *rest), y = layer_for(entry, rng, 2001, 23, dtype)
    loss, weights = fl.Linear(entry.loss), rng.random(2001)
    value, grads = loss.value_and_grad((kind(X), *rest), y, sample_weight=weights)
    expected, dense = loss.value_and_grad((X, *rest), y, sample_weight=weights)
    assert grads[0] is None
    assert_close((value, *grads[1:3]), (expected, *dense[1:3]), TOLERANCE[dtype])


@each(KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_x(entry, layout, rng):
    (X, *rest), y = layer_for(entry, rng, 403, 9)
    check_some(fl.Linear(entry.loss), (LAYOUTS[layout](X), *rest), y, np.float64)


@each(KINDS)
@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, sparse.csr_array])
def test_a_masked_row_may_hold_anything(entry, kind, isa, rng):
    (X, weight, bias, _), y = layer_for(entry, rng, 200, 5)
    loss, live = fl.Linear(entry.loss), rng.random(200) < 0.7
    expected, grads = loss.value_and_grad((X[live], weight, bias), y[live])
    X[~live] = np.nan
    value, found = loss.value_and_grad((kind(X), weight, bias), y, sample_weight=live)
    assert_close((value, *found[1:]), (expected, *grads[1:]), 1e-12)


def test_outputs_past_the_weight_are_their_bias(rng):
    (X, weight, bias, offset), y = layer_for(BY_NAME["student_t"], rng, 100, 4)
    loss = fl.Linear(fl.StudentTNLL())
    value, grads = loss.value_and_grad((X, weight[:1], bias, offset), y)
    weight[1:] = 0
    expected, whole = reference.value_and_grad(loss, (X, weight, bias, offset), y)
    assert_close((value, *grads), (expected, whole[0], whole[1][:1], *whole[2:]), 1e-12)


@each(KINDS)
def test_the_threads_change_no_bit(entry, rng):
    layer, y = layer_for(entry, rng, 30_000, 21)
    found = []
    for threads in (1, 5):
        fl.set_num_threads(threads)
        found.append(fl.Linear(entry.loss).value_and_grad(layer, y, wrt=(1, 2)))
    assert_same(*found)


@each(KINDS)
def test_predictions_and_pickles(entry, rng):
    (X, weight, bias, _), y = layer_for(entry, rng, 20, 3)
    loss, outputs = pickle.loads(pickle.dumps(fl.Linear(entry.loss))), X @ weight.T + bias
    assert_close(loss((X, weight, bias), y), entry.loss(outputs, y), 1e-12)
    assert_close(
        loss.mode((sparse.csr_array(X), weight, bias)), entry.loss.mode(outputs).ravel(), 1e-12
    )


def test_the_short_spelling(rng):
    layer, y = layer_for(CLASSES[1], rng, 50, 4)
    long, short = fl.Linear(fl.CrossEntropy(z_loss=0.1)), fl.LinearCrossEntropy(z_loss=0.1)
    assert_same(long.value_and_grad(layer[:3], y), short.value_and_grad(layer[:3], y))


def test_what_is_refused():
    X, y, poisson = np.ones((2, 3)), np.zeros(2, int), fl.Linear(fl.PoissonNLL())
    for inner in (fl.GaussianMixtureNLL(), poisson):
        with pytest.raises(TypeError, match="cannot feed"):
            fl.Linear(inner)
    with pytest.raises(ValueError, match="weight"):
        poisson((X, np.ones((2, 3))), y)
    with pytest.raises(ValueError, match="bias"):
        fl.Linear(fl.StudentTNLL())((X, np.ones((1, 3)), np.ones(2)), y)
    with pytest.raises(ValueError, match="offset"):
        fl.LinearCrossEntropy()((X, X, None, np.ones(2)), y)
    with pytest.raises(ValueError, match=r"target\[1\]"):
        poisson((X, X[:1]), [0, -1])
