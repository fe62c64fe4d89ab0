"""What the catalogue's generic tests cannot say of `KLDivergence`, and a teacher's layer."""

import ml_dtypes
import numpy as np
import pytest
from scipy import sparse, special
from scipy.spatial.distance import jensenshannon

import fusedloss as fl
from fusedloss import reference
from tests.helpers import assert_close, assert_same, check, each
from tests.scoring import BY_NAME, TAUGHT

each_beta = pytest.mark.parametrize("beta", [0, 0.3, 1])


def test_against_scipy(rng):
    student, teacher = 2 * rng.standard_normal((2, 30, 11))
    s, p = special.softmax(student, -1), special.softmax(teacher, -1)
    expected = {
        0: special.rel_entr(p, s).sum(-1),
        0.5: jensenshannon(p, s, axis=-1) ** 2,
        1: special.rel_entr(s, p).sum(-1),
    }
    for beta, values in expected.items():
        assert_close(fl.KLDivergence(beta=beta)(student, teacher, reduction="none"), values, 1e-13)


@each_beta
@pytest.mark.parametrize("classes", [1000, 50_257, 300_007])
@pytest.mark.parametrize("order", ["C", "F"])
def test_nearly_equal_rows_keep_their_digits(beta, classes, order, isa, rng):
    teacher = np.asarray(3 * rng.standard_normal((5, classes)), np.float32, order)
    student = np.asarray(teacher + 5 + 1e-3 * rng.standard_normal(teacher.shape), np.float32, order)
    loss = fl.KLDivergence(beta=beta)
    value, grad = loss.value_and_grad(student, teacher, reduction="none")
    expected = reference.value_and_grad(loss, student, teacher, reduction="none")
    np.testing.assert_allclose(value, expected[0], rtol=1e-5)
    assert np.linalg.norm(grad - expected[1]) <= 1e-5 * np.linalg.norm(expected[1])
    assert_same(loss.value_and_grad(teacher, teacher), (0, np.zeros(teacher.shape)))


@each_beta
@pytest.mark.parametrize("classes", [6, 1000, 300_006])
def test_masked_classes(beta, classes, dtype, isa, rng):
    student, teacher = rng.standard_normal((2, 3, classes)).astype(dtype)
    student[:, classes // 2 :] = teacher[:, classes // 2 :] = -np.inf
    loss, kept = fl.KLDivergence(beta=beta), np.s_[:, : classes // 2]
    value, grad = check(loss, student, teacher, dtype)
    assert_close(value, loss(student[kept], teacher[kept]), 1e-6)
    assert not grad[:, classes // 2 :].any()
    student[0, 0] = teacher[1, 1] = -np.inf
    values = loss(student, teacher, reduction="none")
    assert list(np.isinf(values)) == [beta == 0, beta == 1, False]
    assert_close(values, reference.value(loss, student, teacher, reduction="none"), 1e-5)


@each_beta
def test_far_apart_rows(beta, dtype, isa):
    student, teacher = dtype([[0, 2000, -5], [0, 1e30, 0]]), dtype([[1000, 0, 3], [1e30, 0, 0]])
    check(fl.KLDivergence(beta=beta), student, teacher, dtype, reduction="none")


@each(TAUGHT)
@pytest.mark.parametrize(("shape", "classes"), [((5, 7), 3), ((3,), 9001), ((1100,), 700)])
def test_a_teachers_layer(entry, shape, classes, dtype, isa, rng):
    student, teacher = entry.draw(rng, shape, dtype, classes)
    weights = rng.random(shape) * (rng.random(shape) > 0.2)
    student[0][weights == 0] = teacher[0][weights == 0] = np.nan
    found = check(entry.loss, student, teacher, dtype, sample_weight=weights)
    check(entry.loss, student[:2], teacher[:2], dtype, sample_weight=weights, reduction="none")
    fl.set_num_threads(5)
    out = (None, np.empty_like(student[1]), None)
    again = entry.loss.value_and_grad(student, teacher, sample_weight=weights, wrt=(1,), out=out)
    assert_same(again, (found[0], (None, found[1][1], None)))
    assert again[1][1] is out[1]


def test_a_teacher_held_in_other_ways(rng):
    entry = BY_NAME["linear_kl"]
    student, (X, weight, bias) = entry.draw(rng, (40,), np.float32)
    narrow = weight.astype(ml_dtypes.bfloat16)
    expected = entry.loss(student, (X, narrow.astype(np.float32), bias))
    assert entry.loss(student, (sparse.csr_array(X), narrow, bias)) == expected
    meter = fl.Meter(entry.loss)
    meter.update(student, (np.asfortranarray(X), narrow, bias))
    assert meter.mean == expected


def test_a_bad_teacher(rng):
    entry = BY_NAME["linear_kl"]
    student, (X, weight, bias) = entry.draw(rng, (4,))
    with pytest.raises(TypeError, match="teacher's layer"):
        entry.loss(student, X @ weight.T)
    for teacher in [
        (X,),
        (X[1:], weight),
        (X, weight[1:]),
        (X, weight[:, 1:]),
        (X, weight, bias[1:]),
    ]:
        with pytest.raises(ValueError, match="target"):
            entry.loss(student, teacher)


def test_it_cannot_be_fitted():
    estimators = pytest.importorskip("fusedloss.sklearn")
    with pytest.raises(TypeError, match="CrossEntropy"):
        estimators.LinearModel(fl.KLDivergence()).fit(np.eye(3), [0.0, 1.0, 2.0])
