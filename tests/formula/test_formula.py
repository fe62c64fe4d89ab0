import math
import pickle

import numpy as np
import pytest
import scipy
from scipy import special, stats

import fusedloss as fl
from tests.catalogue import GUMBEL
from tests.helpers import assert_close, assert_same, run_python

GAUSSIAN = fl.from_formula(
    lambda y, mean, s: (s + (y - mean) ** 2 * np.exp(-s) + np.log(2 * np.pi)) / 2
)


@pytest.mark.parametrize("n", [0, 1, 9, 255, 257, 20_001])
def test_follows_the_rules_of_a_built_in_loss(n, dtype, isa, rng):
    packed, y = rng.standard_normal((n, 2)).astype(dtype), rng.standard_normal(n).astype(dtype)
    weights = rng.random(n) * (rng.random(n) > 0.2)
    packed[weights == 0] = np.nan
    for outputs in (packed, (packed[:, 0], 0.3)):
        for reduction in ("mean", "none"):
            actual, expected = (
                loss.value_and_grad(outputs, y, sample_weight=weights, reduction=reduction)
                for loss in (GAUSSIAN, fl.HeteroscedasticNLL())
            )
            assert np.asarray(actual[0]).dtype == np.asarray(expected[0]).dtype
            for a, b in zip(actual, expected, strict=True):
                assert_close(a, b, 300 * np.finfo(dtype).eps)


def test_computes_in_float64_in_the_order_written():
    y, m = np.float32([1e5 + 1]), np.float32([1e5])
    assert fl.from_formula(lambda y, m: (y - m) / 3)(m, y) == 1 / 3


def test_distribution_methods(rng):
    outputs, y = rng.standard_normal((50, 2)), rng.standard_normal(50)
    exact = stats.gumbel_r(outputs[:, 0], np.exp(outputs[:, 1]))
    assert GUMBEL.output_names == ("loc", "log_scale")
    assert_close(GUMBEL(outputs, y, reduction="none"), -exact.logpdf(y), 1e-12)
    assert_close(GUMBEL.parameters(outputs)["mean"], exact.mean(), 1e-14)
    assert_same(GUMBEL.mode(outputs), outputs[:, 0])
    grad, hess = GUMBEL.grad_and_hess(outputs, y, sample_weight=2)
    assert_close(hess, grad**2 / 2, 1e-14)
    with pytest.raises(NotImplementedError, match="mode="):
        GAUSSIAN.mode(outputs)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1e6, 1), (0, 1e-6), (-5e4, 1e4)])
def test_initial_outputs(shift, scale, rng):
    y = rng.gumbel(size=400)
    loc, log_scale = GUMBEL.initial_outputs(shift + scale * y)
    assert_close(
        [(loc - shift) / scale + 1, np.exp(log_scale) / scale],
        np.add(stats.gumbel_r.fit(y), [1, 0]),
        1e-6,
    )
    quantile = fl.from_formula(lambda y, q: np.maximum(0.9 * (y - q), 0.1 * (q - y)))
    assert np.mean(
        shift + scale * y < quantile.initial_outputs(shift + scale * y)
    ) == pytest.approx(0.9, abs=0.003)


@pytest.mark.parametrize(
    "nll",
    [
        lambda y, x: np.where(x > 0, np.sqrt(x) * np.log(x), x),
        lambda y, x: np.where(x <= 0, x, 1 / x + x**1.5 + special.gammaln(x)),
        lambda y, x: np.where((x > 0) & ~(y > 9), np.where(x > 1, np.log(x - 1), np.sqrt(x)), x),
        lambda y, x: np.minimum(np.exp(-1000 * x) + 7, x) + special.xlogy(y, x * x),
    ],
)
def test_a_branch_not_taken_leaves_no_nan(nll, isa):
    grad = fl.from_formula(nll).value_and_grad([-1.0, 0, -2], [0, 0, 0], reduction="sum")[1]
    assert_same(grad, [1, 1, 1])


def test_negative_arguments_of_gammaln(isa):
    x = np.array([-0.3, -1.5, -7.25, -100.9])
    value, grad = fl.from_formula(lambda y, x: special.gammaln(x)).value_and_grad(
        x, x, reduction="none"
    )
    assert_close((value, grad), (special.gammaln(x), special.digamma(x)), 1e-13)


def test_trivial_results_in_place():
    a, b = np.array([1.0, 2] * 8), np.array([3.0, 4] * 8)
    expected = (a * b, (b.copy(), a.copy(), 0 * a))
    outputs = (a, b, a + b)
    assert_same(
        fl.from_formula(lambda y, a, b, c: a * b).value_and_grad(
            outputs, 0 * a, reduction="none", out=outputs
        ),
        expected,
    )
    assert fl.from_formula(lambda y, a: 2).value_and_grad([5.0], [1])[0] == 2


def test_defaults_and_augmented_assignment():
    def nll(y, m, power=2):
        r = y - m
        r *= 2
        return np.clip(r, None, 5) ** power

    assert fl.from_formula(nll)([1.0, 0], [3, 10], reduction="sum") == 16 + 25


def test_is_a_value_that_needs_no_source():
    for twin in (
        pickle.loads(pickle.dumps(GUMBEL)),
        eval(repr(GUMBEL), {**vars(fl), "np": np, "scipy": scipy}),
    ):
        assert twin == GUMBEL
        assert hash(twin) == hash(GUMBEL)
    assert GUMBEL != GAUSSIAN
    code = f"import pickle; print(pickle.loads({pickle.dumps(GAUSSIAN)!r})((1.0, 0.0), 3.0))"
    assert float(run_python(code)) == GAUSSIAN((1.0, 0.0), 3.0)


@pytest.mark.parametrize(
    ("error", "message", "nll"),
    [
        (TypeError, "np.where", lambda y, m: m if m > y else y),
        (TypeError, "np.maximum", lambda y, m: max(m, y)),
        (TypeError, "math module.*exp", lambda y, m: math.exp(m)),
        (TypeError, "arccos.*tanh", lambda y, m: np.arccos(m)),
        (TypeError, "use erfinv", lambda y, m: special.erfinv(m)),
        (TypeError, "np.mean.*one sample", lambda y, m: np.mean(m)),
        (TypeError, r"\.sum", lambda y, m: m.sum()),
        (TypeError, "cannot use", lambda y, m: stats.norm.logpdf(y, m)),
        (TypeError, "single real numbers", lambda y, m: m * np.ones(3)),
        (TypeError, "NoneType", lambda y, m: None),
        (TypeError, "name each argument", lambda y, *m: y),
        (ValueError, "1 to 16 outputs", lambda y: y),
        (ValueError, "at most 2000", lambda y, m: sum(m * i for i in range(1000)) + 1),
    ],
)
def test_errors_at_definition_say_what_to_write(error, message, nll):
    with pytest.raises(error, match=message):
        fl.from_formula(nll)


def test_a_long_formula():
    loss = fl.from_formula(lambda y, m: sum(m * i for i in range(600)))
    assert_same(loss.value_and_grad([2.0], [0]), (599 * 600, [599 * 300]))
