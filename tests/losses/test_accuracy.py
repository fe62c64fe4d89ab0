"""Errors against mpmath, held to the bounds of bounds.py."""

from functools import cache

import numpy as np
import pytest

import fusedloss as fl
from fusedloss._fusedloss import Kernel, operations
from tests import exact
from tests.bounds import FUNCTIONS, LOSSES
from tests.catalogue import BY_NAME, ELEMENTWISE, OPTIONS, amounts, counts, inflated
from tests.exact import mp
from tests.extremes import extremes_for
from tests.helpers import assert_same, each

EXACT = {
    "exp": mp.exp,
    "expm1": mp.expm1,
    "log": mp.log,
    "log1p": mp.log1p,
    "tanh": mp.tanh,
    "tanh_slope": lambda x: mp.sech(x) ** 2,
    "expit": lambda x: 1 / (1 + mp.exp(-x)),
    "log_expit": lambda x: -mp.log1p(mp.exp(-x)),
    "gammaln": lambda x: mp.loggamma(x).real,
    "digamma": mp.digamma,
    "arctan": mp.atan,
    "arcsinh": mp.asinh,
    "erf": mp.erf,
    "erfc": mp.erfc,
    "ndtr": mp.ncdf,
    "log_ndtr": exact.MP.log_ndtr,
    "i0e": exact.MP.i0e,
}


def vector_function(name, x):
    """One of the kernels' math functions, in the type of x.

    It stands where a gradient would, beside a value of 0: a value that is not finite would be
    computed again in float64.
    """
    codes = [operation for operation, _ in operations()]
    steps = [[codes.index("less"), 2, 1, 1, 0], [codes.index(name), 3, 1, 0, 0]]
    kernel = Kernel("formula", name, ["x"], {"program": (steps, [], [2, 3], 1, 4, 1, 0, 0)})
    return kernel.value_and_grad(x, x, None, "sum", None, None, None, None, 0)[1]


@cache
def function_cases(name, dtype):
    """Arguments over the whole range and around every threshold, and the exact results."""
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    top, bottom = np.log(float(info.max)), np.log(float(info.smallest_subnormal))
    edges = [
        *(np.log(2) * np.array([0.25, 0.5, 1.5, 60.5])),
        0.25,
        0.5,
        0.75,
        1,
        1.5,
        2,
        3,
        top,
        -bottom,
        float(info.tiny),
    ]
    around = np.outer(edges, 1 + np.r_[np.arange(-6, 7) * info.eps, rng.normal(0, 0.03, 40)])
    spread = np.exp(rng.uniform(bottom, top if name in ("log", "log1p") else top / 2, 300))
    x = np.r_[around.ravel(), rng.uniform(0, 5, 600), rng.uniform(0, -bottom, 200), spread]
    if name not in ("log", "gammaln", "digamma"):
        x = np.r_[x, -x[x < (1 if name == "log1p" else 1e4)]]
        x = x[(x < 1e4) | (name == "log1p")]
    x = x.astype(dtype)
    x = x[(x != 0) & (x != -1)]
    with mp.workdps(40):
        return x, [EXACT[name](v) for v in exact.numbers(x)]


def ulp_errors(name, dtype):
    x, expected = function_cases(name, dtype)
    info, found = np.finfo(dtype), np.zeros(len(x))
    least = info.tiny * 8 if FUNCTIONS[name][0] == "normal results" else 0
    for i, (actual, right) in enumerate(zip(vector_function(name, x), expected, strict=True)):
        if least <= abs(right) < info.max:
            unit = np.spacing(dtype(max(abs(right), name == "digamma")))
            found[i] = abs(float(actual) - right) / float(unit)
    return np.nan_to_num(found, nan=np.inf), x


@pytest.mark.parametrize("name", FUNCTIONS)
def test_math_functions(name, dtype, isa):
    assert ulp_errors(name, dtype)[0].max() <= FUNCTIONS[name][1]


def test_math_functions_at_special_values(dtype, isa):
    inf, nan = np.inf, np.nan
    expected = {
        "exp": [1, inf, 0, nan],
        "expm1": [0, inf, -1, nan],
        "log": [-inf, inf, nan, nan],
        "log1p": [0, inf, nan, nan],
        "tanh": [0, 1, -1, nan],
        "expit": [0.5, 1, 0, nan],
        "gammaln": [inf, inf, inf, nan],
        "digamma": [-inf, inf, nan, nan],
    }
    for name, results in expected.items():
        assert_same(vector_function(name, dtype([0, inf, -inf, nan])), results)
    assert_same(vector_function("log", dtype([-0.0, -1, 1])), [-inf, nan, 0])
    assert_same(vector_function("log1p", dtype([-1, -2])), [-inf, nan])
    assert_same(vector_function("gammaln", dtype([1, 2, -3])), [0, 0, inf])


def usual_extremes(entry, rng, reach):
    n = len(reach)
    outputs, y = entry.draw(rng, n)
    fits = rng.random(n) < 0.5
    if entry.target in (counts, inflated, amounts):
        y = y * np.exp(
            np.abs(rng.uniform(-reach, reach))
            if entry.target is not amounts
            else rng.uniform(-reach, reach)
        )
        is_fraction = (entry.target is not amounts) & (rng.random(n) < 0.2)
        y = np.where(is_fraction, rng.random(n) ** 5, y)
        near_one = 1 + rng.choice([-1, 0, 0, 1], n) * rng.random(n) ** 5
        y = np.where((entry.target is not amounts) & (rng.random(n) < 0.2), near_one, y)
    for x, output in zip(outputs, entry.loss.output_names, strict=True):
        if output in ("prediction", "mean", "location", "quantile"):
            x *= np.exp(rng.uniform(-reach, reach) / 2)
        elif entry.outputs:
            x *= np.exp(rng.uniform(-reach, reach))
        else:
            x += rng.uniform(-reach, reach) * (2 if output != "log_scale" else 1)
        if output == "log_mean":
            x[fits] = (np.log(y + 0.1) + rng.standard_normal(n) / np.sqrt(y + 1))[fits]
    return outputs, y


@cache
def elementwise_cases(name, dtype, n=240):
    """Ordinary samples, then extreme parameters, half of them with predictions that fit well."""
    entry, rng = BY_NAME[name], np.random.default_rng(2)
    reach = np.repeat([0, 3, 10, 35], n // 4)
    outputs, y = extremes_for(entry.loss, rng, reach) or usual_extremes(entry, rng, reach)
    outputs, y = tuple(x.astype(dtype) for x in outputs), y.astype(dtype)
    cases = [exact.elementwise(entry, y[i], [x[i] for x in outputs]) for i in range(n)]
    results, scales = (np.array(part) for part in zip(*cases, strict=True))
    # A log density passes through 0, so its error is measured against at least 1.
    target = entry.loss.spec.target
    if target.kind == "interval":
        scales[:, 0] += y[:, 0] == y[:, 1]
    elif target.columns > 1:  # the binomial's terms cancel, as it is written
        scales += y[:, 1:] * (1 + np.abs(outputs[0][:, None]))
    else:
        scales[:, 0] += entry.loss.spec.likelihood and target.kind == "real"
    return outputs, y, results, scales


def one_at_a_time(loss, outputs, y):
    """Values and gradients side by side. Together, one extreme sample takes all to float64."""
    rows = []
    for i in range(len(y)):
        sample = tuple(x[i : i + 1] for x in outputs)
        value, grads = loss.value_and_grad(sample, y[i : i + 1], reduction="none")
        rows.append(np.column_stack([value, *grads]))
    return np.vstack(rows)


def assert_within(loss, found):
    value_bound, grad_bound = LOSSES[type(loss).__name__]
    assert found[:, 0].max() <= value_bound
    assert found[:, 1:].max() <= grad_bound


@each(ELEMENTWISE)
def test_elementwise_losses(entry, dtype, isa):
    outputs, y, results, scales = elementwise_cases(entry.name, dtype)
    value, grads = entry.loss.value_and_grad(outputs, y, reduction="none")
    for found in (np.column_stack([value, *grads]), one_at_a_time(entry.loss, outputs, y)):
        assert_within(entry.loss, exact.errors(found, results, scales, dtype))


@cache
def cross_entropy_cases(option, classes, dense, dtype, n=24):
    rng = np.random.default_rng(3)
    every = {
        **OPTIONS,
        "focal_gamma": 1.5,
        "class_weight": rng.uniform(0.2, 3, classes).astype(np.float32),
    }
    loss = fl.CrossEntropy(**{name: every[name] for name in every if name == option})
    logits = rng.standard_normal((n, classes)) * rng.choice([0.1, 1, 10], (n, 1))
    labels = rng.integers(classes, size=n)
    logits[np.arange(n), labels] += rng.choice([0, 10, 40], n)
    logits = (logits + rng.choice([0, 0, 1000], (n, 1)) * (option != "softcap")).astype(dtype)
    q = np.eye(classes, dtype=dtype)[labels]
    if dense:
        q += (rng.random((n, classes)) * rng.choice([0, 1e-9, 1], (n, 1))).astype(dtype)
    cases = [exact.cross_entropy(loss, logits[i], q[i]) for i in range(n)]
    return (
        loss,
        logits,
        q if dense else labels,
        *(np.array(part) for part in zip(*cases, strict=True)),
    )


@pytest.mark.parametrize("option", [None, *OPTIONS, "class_weight"])
@pytest.mark.parametrize(("classes", "dense"), [(3, False), (3, True), (24, False), (24, True)])
def test_cross_entropy(option, classes, dense, dtype, isa):
    loss, logits, target, results, scales = cross_entropy_cases(option, classes, dense, dtype)
    found = np.column_stack(loss.value_and_grad(logits, target, reduction="none"))
    assert_within(loss, exact.errors(found, results, scales, dtype))


@pytest.mark.parametrize("classes", [3, 24])
def test_focal_cross_entropy(classes, dtype, isa):
    loss, logits, labels, *truth = cross_entropy_cases("focal_gamma", classes, False, dtype)
    found = np.column_stack(loss.value_and_grad(logits, labels, reduction="none"))
    assert_within(loss, exact.errors(found, *truth, dtype))


@pytest.mark.parametrize("classes", [50_257, 1_000_003])
@pytest.mark.parametrize("order", ["C", "F"])
def test_long_rows_do_not_gather_error(classes, order, isa):
    logits = np.full((8, classes), -1.1, np.float32, order)
    logits[:, 0] = 12
    expected = np.log1p((classes - 1) * np.exp(float(logits[0, 1]) - 12))
    error = abs(fl.CrossEntropy()(logits, np.zeros(8, int)) / expected - 1)
    assert error <= LOSSES["CrossEntropy"][0] * np.finfo(np.float32).eps * 2


@cache
def divergence_cases(beta, classes, dtype, n=30):
    """From unrelated rows to nearly equal ones, some of them confident or shifted."""
    rng, loss = np.random.default_rng(5), fl.KLDivergence(beta=beta, temperature=1 + beta)
    teacher = rng.standard_normal((n, classes)) * rng.choice([0.1, 1, 10], (n, 1))
    teacher[:, 1] += rng.choice([0, 10, 30], n)
    student = teacher + rng.standard_normal((n, classes)) * rng.choice([1e-5, 1e-2, 1, 8], (n, 1))
    student, teacher = (
        (student + rng.choice([0, 0, 37], (n, 1))).astype(dtype),
        teacher.astype(dtype),
    )
    cases = [exact.divergence(loss, student[i], teacher[i]) for i in range(n)]
    return loss, student, teacher, *(np.array(part) for part in zip(*cases, strict=True))


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("classes", [3, 19])
def test_divergence(beta, classes, dtype, isa):
    loss, student, teacher, results, scales = divergence_cases(beta, classes, dtype)
    found = np.column_stack(loss.value_and_grad(student, teacher, reduction="none"))
    assert_within(loss, exact.errors(found, results, scales, dtype))


@cache
def mixture_cases(dtype, n=40):
    rng = np.random.default_rng(4)
    outputs = tuple(
        (rng.standard_normal((n, 3)) * rng.choice(sizes, (n, 1))).astype(dtype)
        for sizes in ([1, 20], [1, 5], [0.1, 1])
    )
    y = rng.standard_normal(n).astype(dtype)
    cases = [exact.mixture(y[i], *(x[i] for x in outputs)) for i in range(n)]
    results, scales = (np.array(part) for part in zip(*cases, strict=True))
    scales[:, 0] += 1
    return outputs, y, results, scales


def test_mixture(dtype, isa):
    outputs, y, results, scales = mixture_cases(dtype)
    loss = fl.GaussianMixtureNLL()
    value, grads = loss.value_and_grad(outputs, y, reduction="none")
    assert_within(loss, exact.errors(np.column_stack([value, *grads]), results, scales, dtype))
