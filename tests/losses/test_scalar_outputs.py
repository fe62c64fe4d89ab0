"""A last output that is one number for all samples, whose arithmetic some losses do only once."""

import numpy as np
import pytest

import fusedloss as fl
from tests.catalogue import ELEMENTWISE
from tests.helpers import TOLERANCE, assert_close, assert_same, each

pytestmark = pytest.mark.usefixtures("isa")
SAMPLES = 40_003  # several spans, and a tail


@each([entry for entry in ELEMENTWISE if len(entry.loss.output_names) > 1])
def test_it_counts_as_that_number_repeated(entry, dtype, rng):
    (*first, last), y = entry.draw(rng, SAMPLES, dtype)
    scalar, loss = np.array(last[0]), entry.loss
    expected, (*by_first, by_last) = loss.value_and_grad((*first, np.full_like(last, scalar)), y)

    value, grads = loss.value_and_grad((*first, scalar), y)
    assert_close(value, expected, 1e-13)
    assert_same(grads[:-1], tuple(by_first))
    assert abs(grads[-1] - by_last.sum(dtype=float)) <= TOLERANCE[dtype] * np.abs(by_last).sum()
    assert loss((*first, scalar), y) == value
    assert_same(loss.value_and_grad((*first, scalar), y, wrt=[len(first)])[1][-1], grads[-1])
    assert_same(loss.value_and_grad((*first, scalar), y, wrt=[0])[1][0], grads[0])
    out = (*first, scalar.copy())
    assert_same(loss.value_and_grad(out, y, out=out), (value, grads))


@pytest.mark.parametrize("log_variance", [-100, 100])
def test_one_beyond_the_range_of_float32(log_variance):
    mean, y = np.full(SAMPLES, 1e-20, "f4"), np.zeros(SAMPLES, "f4")
    value, (_, slope) = fl.HeteroscedasticNLL().value_and_grad((mean, np.float32(log_variance)), y)
    square = float(mean[0]) ** 2 * np.exp(-log_variance)
    assert_close(value, (square + log_variance + np.log(2 * np.pi)) / 2, 1e-12)
    assert_close(slope, (1 - square) / 2, 1e-6)


@pytest.mark.parametrize("spread", ["variance", "std"])
def test_one_that_is_no_variance(spread, dtype):
    with pytest.raises(ValueError, match="positive variance"):
        fl.HeteroscedasticNLL(spread=spread)(
            (np.ones(SAMPLES, dtype), dtype(0)), np.ones(SAMPLES, dtype)
        )
