"""The levels below "highest", on layers that are large enough to be screened in integers."""

import pickle
import sys

import ml_dtypes
import numpy as np
import pytest

import fusedloss as fl
from tests.catalogue import OPTIONS
from tests.helpers import assert_same

ROWS, DEPTH, CLASSES = 83, 200, 9001


def language_like(rng):
    """Shared means, uneven columns, a few likely classes, and labels drawn from the model."""
    columns = np.exp(rng.standard_normal(DEPTH))
    hidden = (rng.standard_normal((ROWS, DEPTH)) + 2 * rng.standard_normal(DEPTH)) * columns
    weight = (rng.standard_normal((CLASSES, DEPTH)) + rng.standard_normal(DEPTH)) / columns
    weight *= 2 / np.sqrt(DEPTH)
    bias = -1.5 * np.log(np.arange(CLASSES) + 1.0)
    labels = (hidden @ weight.T + bias + rng.gumbel(size=(ROWS, CLASSES))).argmax(-1)
    return [hidden, weight, bias, labels]


def flat(rng, layer):
    layer[1] *= 1e-3
    layer[2] *= 0


def cluster(rng, layer):
    """Half the classes are nearly one, and hold most of the probability."""
    layer[1][1::2] = layer[1][1] * (1 + 1e-6 * rng.standard_normal((CLASSES // 2, 1)))
    layer[2][1::2] = 12


def equal_rows(rng, layer):
    layer[0][:] = layer[0][0]
    layer[1][1000:] = layer[1][1000]


def outlying_column(rng, layer):
    layer[0][5::9, 7] *= 1e4
    layer[1][:, 7] *= 1e-4


def outlying_classes(rng, layer):
    layer[1][3001::1000] *= 30


def outlying_row(rng, layer):
    layer[0][11] *= 1e3


def confident(rng, layer):
    layer[2][5000] = 45
    layer[3][:] = 5000


def random_labels(rng, layer):
    layer[3] = rng.integers(CLASSES, size=ROWS)


def mostly_masked(rng, layer):
    layer[2][:8000], layer[3] = -np.inf, 8000 + layer[3] % 1000


def tiny_and_huge(rng, layer):
    layer[0] *= 1e-25
    layer[1] *= 1e25


HOSTILE = [
    *[flat, cluster, equal_rows, outlying_column, outlying_classes, outlying_row],
    *[confident, random_labels, mostly_masked, tiny_and_huge],
]
each_kind = pytest.mark.parametrize("change", [None, *HOSTILE])


def draw(rng, change=None):
    layer = language_like(rng)
    if change:
        change(rng, layer)
    return tuple(x.astype(np.float32) for x in layer[:3]), layer[3]


def errors(outputs, labels, precision, **options):
    """In norm: of the values alone, and of the values and each gradient from one call.

    Confident rows are weighted up to a common size, or else one of them would decide each norm.
    """
    exact = fl.LinearCrossEntropy(**options)
    loss = fl.LinearCrossEntropy(precision=precision, **options)
    wide = tuple(x.astype(float) for x in outputs)
    sizes = exact(wide, labels, reduction="none")
    each = {"reduction": "none", "sample_weight": 1 / sizes if sizes.max() < 1e-3 else None}
    values, grads = exact.value_and_grad(wide, labels, **each)
    found = loss.value_and_grad(outputs, labels, **each)
    pairs = zip(
        (loss(outputs, labels, **each), found[0], *found[1]), (values, values, *grads), strict=True
    )
    return np.array([np.linalg.norm(a - b) for a, b in pairs])


@each_kind
def test_high_is_within_twice_float32(change, isa, rng):
    data = draw(rng, change)
    assert (errors(*data, "high") <= 2 * errors(*data, "highest")).all()


@pytest.mark.parametrize("option", [*OPTIONS, "class_weight"])
def test_high_with_each_option(option, isa, rng):
    data, options = draw(rng), {option: OPTIONS.get(option) or rng.random(CLASSES)}
    assert (errors(*data, "high", **options) <= 2 * errors(*data, "highest", **options)).all()


@each_kind
def test_medium_is_near_a_thousandth_and_its_gradient_is_highs(change, isa, rng):
    data = draw(rng, change)
    found = errors(*data, "medium")
    assert found[0] <= 2e-3 * np.sqrt(ROWS) + 2 * errors(*data, "highest")[0]
    assert_same(found[1:], errors(*data, "high")[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_data_here_are_screened_wherever_the_cpu_can(isa, rng):
    with open("/proc/cpuinfo") as file:
        can = {"avx512": "avx512_vnni", "avx2": "avx_vnni"}.get(isa, "none") in file.read().split()
    data = draw(rng)
    exact = fl.LinearCrossEntropy()(*data, reduction="none")
    for precision in ("high", "medium"):
        assert (
            fl.LinearCrossEntropy(precision=precision)(*data, reduction="none") != exact
        ).any() == can


@pytest.mark.parametrize("change", [None, *(x for x in HOSTILE if x is not confident)])
def test_statistics_at_high(change, isa, rng):
    outputs, labels = draw(rng, change)
    exact = fl.LinearCrossEntropy().statistics(tuple(x.astype(float) for x in outputs), labels)
    high, highest = (
        fl.LinearCrossEntropy(precision=precision).statistics(outputs, labels)
        for precision in ("high", "highest")
    )
    for name, x in exact.items():
        if x.dtype.kind == "f":
            # The entropy weighs each unlikely class by its gap, and its error with it.
            most = 8 if name == "entropy" else 2
            least = np.linalg.norm(np.spacing(highest[name])) / 2  # it may be lucky on equal rows
            own = max(np.linalg.norm(highest[name] - x), least)
            assert np.linalg.norm(high[name] - x) <= most * own, name
        elif change is not cluster:  # where float32's own rounding decides the order
            assert np.abs(high[name] - x).sum() <= 2 * np.abs(highest[name] - x).sum(), name


@pytest.mark.parametrize("precision", ["high", "medium"])
@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize(("member", "place"), [(0, (70, 3)), (1, (6001, 3)), (2, 6001)])
def test_what_is_not_finite_comes_through(precision, junk, member, place, isa, rng):
    outputs, labels = draw(rng)
    outputs[member][place] = junk
    found, expected = (
        fl.LinearCrossEntropy(precision=level)(outputs, labels, reduction="none")
        for level in (precision, "highest")
    )
    np.testing.assert_allclose(
        found, expected, rtol=1e-5, atol=1e-2 if precision == "medium" else 1e-4
    )


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_threads_and_ignored_rows_change_no_bit(precision, isa, rng):
    outputs, labels = draw(rng)
    loss, labels[::7], results = fl.LinearCrossEntropy(precision=precision), -100, []
    for threads, junk in ((1, 0), (2, np.nan), (5, 1e30)):
        fl.set_num_threads(threads)
        outputs[0][::7] = junk
        results.append((loss(outputs, labels), loss.value_and_grad(outputs, labels)))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@pytest.mark.parametrize(
    ("held", "level"),
    [(np.float16, "high"), (ml_dtypes.bfloat16, "high"), (np.float32, "highest")],
)
def test_the_default_follows_the_weight(held, level, rng):
    (hidden, weight, bias), labels = draw(rng)
    data = (hidden, weight.astype(held), bias), labels
    assert fl.LinearCrossEntropy()(*data) == fl.Linear(fl.CrossEntropy(), precision=level)(*data)


def test_float64_ignores_it(rng):
    outputs, labels = draw(rng)
    data = tuple(x.astype(float) for x in outputs), labels
    assert fl.LinearCrossEntropy(precision="medium")(*data) == fl.LinearCrossEntropy()(*data)


def test_it_is_checked_and_stored():
    with pytest.raises(ValueError, match="'highest', 'high', 'medium' or None"):
        fl.LinearCrossEntropy(precision="low")
    loss = fl.Linear(fl.CrossEntropy(), precision="medium")
    assert pickle.loads(pickle.dumps(loss)).precision == "medium"
