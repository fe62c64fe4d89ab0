"""The table of operations, and each operation against NumPy's or SciPy's own."""

import numpy as np
import pytest
from scipy import special

import fusedloss as fl
from fusedloss import _fusedloss, reference
from fusedloss._programs.operations import OPERATIONS
from tests.catalogue import BY_NAME, GUMBEL
from tests.exact import mp
from tests.helpers import assert_close

MODULES = {"np": np, "scipy.special": special}
PUBLIC = {
    row.name: (getattr(MODULES[row.module], row.name), row.arity)
    for row in OPERATIONS.values()
    if row.module
}
REWRITTEN = {
    **{name: (getattr(np, name), 1) for name in ("square", "reciprocal", "positive", "fabs")},
    **{name: (getattr(np, name), 2) for name in ("greater", "greater_equal", "float_power")},
    **{name: (getattr(np, name), 2) for name in ("logical_and", "logical_or", "logical_xor")},
    "logical_not": (np.logical_not, 1),
    "clip": (np.clip, 3),
}
FUNCTIONS = {**PUBLIC, **REWRITTEN}

SIZES = [0, 5e-324, 1e-310, 1e-200, 1e-155, 1e-20, 0.3, 0.5, 1, 1 + 2**-52, 1.5, 2, 3, 37.5, 709.5]
SIZES += [720, 745.1, 1e6 + 0.5, 2**53 - 1, 2**53, 1e22, 1e155, 1e305, 1.7e308, np.inf]
SPECIAL = np.array([*SIZES, *(-float(size) for size in SIZES), np.nan])


def as_formula(function, arity):
    return fl.from_formula(
        {
            1: lambda y, a: function(a),
            2: lambda y, a, b: function(a, b),
            3: lambda y, a, b, c: function(a, b, c),
        }[arity]
    )


def values(function, *arguments):
    loss = as_formula(function, len(arguments))
    return loss(arguments, np.zeros(arguments[0].shape), reduction="none")


def assert_as_numpy(function, *arguments, expected=None, floor=5e-324):
    with np.errstate(all="ignore"):
        expected = np.asarray((expected or function)(*arguments), float)
    actual = values(function, *arguments)
    # A result among the subnormal numbers may be off by one step between them.
    wrong = ~np.isclose(actual, expected, rtol=4e-15, atol=floor, equal_nan=True)
    assert not wrong.any(), np.column_stack([*arguments, actual, expected])[wrong].tolist()


def test_the_table_has_the_kernels_operations():
    table = [(row.name, row.arity) for row in OPERATIONS.values()]
    assert sorted(table) == sorted(_fusedloss.operations())


@np.vectorize
def exact_gammaln(x):
    """SciPy's loses its digits near 1, and gives inf at a subnormal number."""
    is_pole = x <= 0 and x == np.floor(x)
    return np.inf if is_pole or x == np.inf else float(mp.loggamma(float(x)).real)


def test_betaln(isa):
    """SciPy's own loses digits where one argument is far above the other."""
    sizes = [1e-300, 1e-20, 0.3, 1, 2.5, 37.5, 1e6, 1e22, 1e300]
    a, b = (grid.ravel() for grid in np.meshgrid(sizes, sizes))
    found = as_formula(special.betaln, 2).value_and_grad((a, b), 0 * a, reduction="none")
    with mp.workdps(700):
        pairs = [(mp.mpf(x), mp.mpf(y)) for x, y in zip(a, b, strict=True)]
        exact = [float(mp.loggamma(x) + mp.loggamma(y) - mp.loggamma(x + y)) for x, y in pairs]
        by_a = np.array([mp.digamma(x) - mp.digamma(x + y) for x, y in pairs], float)
    np.testing.assert_allclose(found[0], exact, rtol=4e-15, atol=1e-15)
    np.testing.assert_allclose(found[1][0], by_a, rtol=1e-14, atol=1e-300)
    a, b = np.array([[0, 0], [0, 2], [-2, 0.5], [-0.5, 3], [-1.3, -2.4], [1, np.nan]]).T
    np.testing.assert_allclose(values(special.betaln, a, b), special.betaln(a, b), rtol=1e-13)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "betaln"])
def test_special_values(name, isa):
    function, arity = FUNCTIONS[name]
    arguments = [grid.ravel() for grid in np.meshgrid(*[SPECIAL] * arity)]
    # NumPy's power depends on the CPU, and its float_power is C's.
    expected = {"power": np.float_power, "gammaln": exact_gammaln}.get(name)
    # These have their error bound only where the result is a normal number.
    floor = np.finfo(float).tiny if name in ("expit", "log_expit", "logaddexp") else 5e-324
    assert_as_numpy(function, *arguments, expected=expected, floor=floor)


@pytest.mark.parametrize("constant", [-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 8, np.inf, np.nan])
def test_constants_that_might_be_rewritten(constant, isa):
    for function in (
        lambda x: x**constant,
        lambda x: np.float_power(x, constant),
        lambda x: constant**x,
        lambda x: x / constant,
        lambda x: x * constant,
        lambda x: np.logical_and(x, constant),
        lambda x: np.logical_or(constant, x),
        lambda x: np.where(constant, x, 1),
    ):
        assert_as_numpy(function, SPECIAL)


@pytest.mark.parametrize(
    "name", ["negative", "absolute", "sign", "sqrt", "expm1", "log1p", "tanh", "sin", "square"]
)
def test_the_sign_of_zero(name, isa):
    """It shows once something is divided by it."""
    assert_as_numpy(lambda x: 1 / getattr(np, name)(x), np.array([0.0, -0.0]))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_keep_their_digits_near_a_root(name, isa):
    turns = np.array([1, 2, 3, 7, 100, 355, 12_345, 1e6, 1e9, 1e15])
    roots = np.pi * np.r_[turns, turns - 0.5]
    x = np.add.outer(np.r_[roots, -roots], [0, 1e-15, -1e-12, 1e-9, -1e-6, 1e-3]).ravel()
    loss = as_formula(getattr(np, name), 1)
    value, grad = loss.value_and_grad(x, np.zeros_like(x), reduction="none")
    sine, cosine = (np.array([float(f(mp.mpf(v))) for v in x.tolist()]) for f in (mp.sin, mp.cos))
    np.testing.assert_allclose(value, sine if name == "sin" else cosine, rtol=1e-15)
    np.testing.assert_allclose(grad, cosine if name == "sin" else -sine, rtol=1e-15)


@pytest.mark.parametrize("name", PUBLIC)
def test_each_derivative_against_the_reference(name, isa, rng):
    function, arity = PUBLIC[name]
    loss, y = as_formula(function, arity), np.zeros(200)
    outputs = rng.uniform(-3, 3, (arity, 200))
    outputs[:, :20] = outputs[0, :20]  # ties
    if name in ("power", "sqrt", "log", "log1p", "xlogy"):
        outputs = np.abs(outputs)
    value, grads = loss.value_and_grad(tuple(outputs), y, reduction="none")
    expected = reference.value_and_grad(loss, tuple(outputs), y, reduction="none")
    assert_close(expected[0], function(*outputs), 1e-13)
    assert_close((value, *grads), (expected[0], *expected[1]), 1e-12)


def test_a_negative_power_has_its_gradient_over_the_whole_range():
    x = np.array([1e-100, -1e-90, 3, 1e100])
    _, grad = fl.from_formula(lambda y, x: x**-2).value_and_grad(x, x, reduction="sum")
    np.testing.assert_allclose(grad, -2 * x**-3, rtol=1e-15)


@pytest.mark.parametrize(
    ("smooth", "nll"),
    [
        (True, lambda y, m: special.gammaln(np.exp(m)) + (y - m) ** 2),
        (True, lambda y, m: (abs(y) - m) ** 2 + np.maximum(y, 0) * m + np.sign(y) * m),
        (True, lambda y, m: np.where(y > 0, np.exp(m), m**2)),
        (True, lambda y, m: (abs(m), m * m)[1]),
        (False, lambda y, m: abs(y - m)),
        (False, lambda y, m: np.maximum(y, np.exp(m))),
        (False, lambda y, m: np.clip(m, 0, 1) * y),
        (False, lambda y, m: np.where(m > y, m, y)),
        (False, lambda y, m: np.where(m, y, 1)),
        (False, lambda y, m: (y - m) ** 2 * (y < m)),
        (False, lambda y, m: np.sign(m) + m),
    ],
)
def test_smoothness_comes_from_what_the_outputs_reach(smooth, nll):
    assert fl.from_formula(nll, mode=lambda m: abs(m)).spec.smooth is smooth


def test_links_and_roles_are_unknown():
    for loss in (GUMBEL, BY_NAME["formula_two_outputs"].loss):
        assert [(output.link, output.role) for output in loss.spec.outputs] == [(None, None)] * 2
