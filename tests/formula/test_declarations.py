"""A formula's several data columns, `start`, `support` and `distribution`."""

import pickle

import numpy as np
import pytest
import scipy
from scipy import special, stats

import fusedloss as fl
from tests.catalogue import BINOMIAL, gumbel
from tests.helpers import assert_close


def truncated(y, low, high, mean, log_std):
    a, z, b = ((x - mean) * np.exp(-log_std) for x in (low, y, high))
    return z**2 / 2 + log_std + np.log(np.sqrt(2 * np.pi) * (special.ndtr(b) - special.ndtr(a)))


TRUNCATED = fl.from_formula(
    truncated,
    targets=3,
    start=lambda mean, median, std: (median, np.log(std)),
    support=lambda y, low, high: (low <= y) & (y <= high),
    distribution=("norm", lambda mean, log_std: {"loc": mean, "scale": np.exp(log_std)}),
)
GUMBEL = fl.from_formula(gumbel, distribution=("gumbel_r", lambda loc, s: (loc, np.exp(s))))


def test_three_columns(isa, rng):
    law = stats.truncnorm(-1, 2, 5, 3)
    y = np.column_stack([law.rvs(5000, rng), np.full(5000, 2), np.full(5000, 11)])
    assert_close(TRUNCATED((5, np.log(3)), y, reduction="none"), -law.logpdf(y[:, 0]), 1e-13)
    assert_close(TRUNCATED.initial_outputs(y), [5, np.log(3)], 0.05)


@pytest.mark.parametrize(
    "loss", [TRUNCATED, GUMBEL, BINOMIAL.loss], ids=["dict", "tuple", "binomial"]
)
def test_it_is_stored_and_printed_whole(loss):
    printed = eval(repr(loss), {**vars(fl), "np": np, "scipy": scipy})
    assert printed == pickle.loads(pickle.dumps(loss)) == loss


def test_the_distribution_gives_the_mean(rng):
    outputs, y = tuple(rng.standard_normal((2, 9))), rng.standard_normal(9)
    assert_close(
        -GUMBEL.distribution(outputs).logpdf(y), GUMBEL(outputs, y, reduction="none"), 1e-13
    )
    assert_close(
        GUMBEL.parameters(outputs)["mean"], outputs[0] + np.euler_gamma * np.exp(outputs[1]), 1e-14
    )
    assert_close(TRUNCATED.distribution(outputs).std(), np.exp(outputs[1]), 1e-15)


def test_a_start_picks_the_minimum():
    for side in (-1, 1):
        loss = fl.from_formula(
            lambda y, x: (x * x - y) ** 2, start=lambda mean, median, std, side=side: side * mean
        )
        assert_close(loss.initial_outputs([3.0, 5]), [2 * side], 1e-8)


def test_the_support_is_checked_everywhere():
    loss = fl.from_formula(lambda y, x: np.exp(x) - y * x, support=lambda y: y >= 0)
    x, y = np.zeros(700), np.r_[np.ones(699), -2]
    for call in (
        lambda: loss(x, y),
        lambda: loss.value_and_grad(x, y, out=x),
        lambda: loss.hvp(x, y, x),
        lambda: loss.initial_outputs(y),
        lambda: fl.Linear(loss)((x[:, None], [[1.0]]), y),
    ):
        with pytest.raises(ValueError, match=r"support, but target\[699\] is -2"):
            call()
    assert not x.any()
    assert loss(x, y, sample_weight=y > 0) == 1
    assert np.isnan(loss(0.0, np.nan))


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "targets must be from 1", {"targets": 0}),
        (ValueError, "3 column.*1 to 16 outputs", {"targets": 3}),
        (ValueError, "one value for each", {"start": lambda mean, median, std: mean}),
        (TypeError, "name in scipy.stats and a function", {"distribution": "norm"}),
        (ValueError, "no family", {"distribution": ("gumble", lambda a, b: (a, b))}),
        (TypeError, "does not take", {"distribution": ("norm", lambda a, b: {"mu": a})}),
    ],
)
def test_bad_declarations(error, message, options):
    with pytest.raises(error, match=message):
        fl.from_formula(gumbel, **options)
