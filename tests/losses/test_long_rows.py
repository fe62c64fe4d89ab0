"""Rows that are summed in pieces, shared between threads, or measured in parts."""

import numpy as np
import pytest
from scipy import special

import fusedloss as fl
from tests.helpers import TOLERANCE, assert_close, assert_same, check

pytestmark = pytest.mark.usefixtures("isa")
# In pieces; few enough to be shared out; and with the classes far apart, in and out of whole cells.
LAYOUTS = [(40, 2100, "C"), (1, 70_001, "C"), (3, 130_000, "C"), (64, 1300, "F"), (75, 1026, "F")]
each_layout = pytest.mark.parametrize(("rows", "classes", "order"), LAYOUTS)


@each_layout
def test_a_confident_row_keeps_its_digits_wherever_its_leader_is(rows, classes, order, dtype, rng):
    for leaders in (rng.integers(classes, size=rows), [0] * rows, [classes - 1] * rows):
        logits = np.asarray(rng.standard_normal((rows, classes)) - 30, dtype, order)
        at_leader = np.arange(rows), np.array(leaders)
        others = np.exp(logits.astype(np.longdouble))
        logits[at_leader] = others[at_leader] = 0
        rest, close = others.sum(1).astype(float), {"rtol": 30 * np.finfo(dtype).eps}

        losses, grad = fl.CrossEntropy().value_and_grad(logits, leaders, reduction="none")
        np.testing.assert_allclose(losses, np.log1p(rest), **close)
        np.testing.assert_allclose(grad[at_leader], -rest / (1 + rest), **close)
        np.testing.assert_allclose(
            fl.CrossEntropy()(logits, leaders), np.log1p(rest).mean(), **close
        )
        np.testing.assert_allclose(fl.logsumexp(logits, 1), np.log1p(rest), **close)
        product = fl.CrossEntropy().hvp(logits, leaders, (logits == 0) * dtype(1), reduction="sum")
        np.testing.assert_allclose(product[at_leader], rest / (1 + rest) ** 2, **close)


@each_layout
def test_ties_and_flat_rows(rows, classes, order, dtype, rng):
    tied = rng.standard_normal((rows, classes)) - 30
    tied[:, [3, classes // 2, classes - 1]] = 0
    for logits in (tied, np.zeros_like(tied), rng.standard_normal(tied.shape)):
        logits, labels = np.asarray(logits, dtype, order), np.full(rows, 3)
        check(fl.CrossEntropy(temperature=0.7), logits, labels, dtype)
        expected = special.softmax(logits.astype(float), 1)
        assert_close(fl.softmax(logits, 1), expected, TOLERANCE[dtype])


@each_layout
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_row(rows, classes, order, bad, dtype, rng):
    for column in (0, classes // 3, classes - 1):
        logits = np.asarray(rng.standard_normal((rows, classes)), dtype, order)
        logits[0, column] = bad
        losses, grad = fl.CrossEntropy().value_and_grad(logits, [1] * rows, reduction="none")
        assert np.isnan(losses[0]) and np.isnan(grad[0]).all()
        assert np.isfinite(losses[1:]).all() and np.isfinite(grad[1:]).all()
        assert_same(fl.logsumexp(logits, 1)[0], bad)


@each_layout
def test_the_bits_depend_on_neither_threads_nor_work_in_place(rows, classes, order, dtype, rng):
    logits = np.asarray(4 * rng.standard_normal((rows, classes)), dtype, order)
    loss, labels = fl.CrossEntropy(label_smoothing=0.1), rng.integers(classes, size=rows)
    expected = loss.value_and_grad(logits, labels)
    for threads in (1, 5):
        fl.set_num_threads(threads)
        work = logits.copy("K")
        assert_same(loss.value_and_grad(work, labels, out=work), expected)
        assert_same(loss.value_and_grad(logits, labels), expected)
