"""A result that its type can hold is right, whatever happens on the way to it."""

import itertools

import numpy as np
import pytest

import fusedloss as fl
from fusedloss import reference
from tests.catalogue import ALL, BY_NAME, ELEMENTWISE, VARIANCES
from tests.exact import mp
from tests.helpers import TOLERANCE, assert_close, assert_same, check, each

pytestmark = pytest.mark.usefixtures("isa")
f4 = np.float32


def close(actual, expected, rel=2e-6):
    np.testing.assert_allclose(actual, expected, rtol=rel)


@pytest.mark.parametrize(("log_std", "kind"), [(-45, f4), (55, f4), (-400, float), (400, float)])
def test_beta_of_one_leaves_the_residual(log_std, kind):
    loss = fl.HeteroscedasticNLL(spread="log_std", beta=1)
    outputs, y = (np.ones(1, kind), np.full(1, log_std, kind)), np.zeros(1, kind)
    (by_mean, by_spread), (curvature, _) = loss.grad_and_hess(outputs, y)
    close([by_mean, curvature], 1)
    close(by_spread, -1 if log_std < 0 else np.inf)


@pytest.mark.parametrize("spread", VARIANCES)
@pytest.mark.parametrize("beta", [0.25, 0.5, 1, 2])
def test_beta_over_the_whole_range(spread, beta, dtype):
    class Exact:
        exp = mp.exp
        softplus = staticmethod(lambda x: mp.log1p(mp.exp(x)))

    info = np.finfo(dtype)
    reach = np.log(float(info.max)) * np.array([-0.95, -0.6, -0.3, 0.01, 0.3, 0.6, 0.95])
    outputs = np.exp(reach) if spread in ("variance", "std") else reach
    residual, x = np.array([*itertools.product(np.exp(0.9 * reach), outputs)], dtype).T
    loss = fl.HeteroscedasticNLL(spread=spread, beta=beta)
    for r, s in zip(residual, x, strict=True):
        grads = loss.value_and_grad((r, s), dtype(0))[1]
        with mp.workdps(60):
            r, s = mp.mpf(float(r)), mp.mpf(float(s))
            v = VARIANCES[spread](Exact, s)
            slope = mp.diff(lambda t, s=s: mp.log(VARIANCES[spread](Exact, s * (1 + t))), 0) / s
            exact = r * v ** (beta - 1), (1 - r * r / v) * slope * v**beta / 2
        for grad, right in zip(grads, exact, strict=True):
            if 1e3 * info.tiny < abs(right) < info.max / 1e3:
                close(grad, float(right), 30 * np.log(info.max) * info.eps)


@pytest.mark.parametrize(("residual", "weight"), [(1e11, 1e19), (1e18, 1e5), (1e-15, 1e-14)])
def test_a_weighted_loss_beyond_float32(residual, weight):
    x, weights = np.full(700, residual, f4), np.full(700, weight, f4)
    for out in (None, x):
        exact = float(x[0])
        value, grad = fl.MSE().value_and_grad(x, 0 * x, sample_weight=weights, out=out)
        close(value, exact**2)
        close(grad, 2 * exact / 700)


def test_a_weight_below_float32_is_no_mask():
    x, weights = f4([1e18, 1]), np.array([1e-50, 1])
    close(fl.MSE()(x, 0 * x, sample_weight=weights, reduction="none"), [1e-14, 1])
    with pytest.raises(ValueError, match=r"target\[0\] is -1"):
        fl.PoissonNLL()(x, f4([-1, 1]), sample_weight=weights)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("loss", "outputs", "target"),
    [
        (fl.PoissonNLL(), [100], 1),
        (fl.MSE(), [1e30], 0),
        (fl.HeteroscedasticNLL(), [1, -95], 0),
        (fl.LaplaceNLL(), [1, -95], 0),
        (fl.GaussianMixtureNLL(), [[0, 0], [1, 2], [-46, -46]], 0),
        (fl.CrossEntropy(), [[3e38, -3e38]], 1),
        (fl.CrossEntropy(z_loss=1), [[1e20, 0]], 1),
        (fl.CrossEntropy(temperature=0.25, label_smoothing=0.1), [[0, -3.4e38, -3.4e38]], 0),
    ],
)
def test_one_sample_beyond_float32_among_others(loss, outputs, target, in_place, rng):
    """The total is a float64, and the other samples keep their gradients."""
    arrays = tuple(rng.standard_normal((3000, *np.shape(x)), f4) for x in outputs)
    for array, extreme in zip(arrays, outputs, strict=True):
        array[1777] = extreme
    y = np.full(3000, target)
    expected, expected_grads = reference.value_and_grad(loss, arrays, y)
    close(loss(arrays, y), expected)
    value, grads = loss.value_and_grad(arrays, y, out=arrays if in_place else None)
    close(value, expected)
    for grad, right in zip(grads, expected_grads, strict=True):
        assert_close(np.delete(grad, 1777, 0), np.delete(right, 1777, 0), TOLERANCE[f4])


@pytest.mark.parametrize("weight", [None, 1e10])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_mean_whose_sum_is_beyond_float64(weight, in_place):
    for loss, output, target, mean in [
        (fl.MSE(), 1e154, 0.0, 1e308),
        (fl.CrossEntropy(), [1e308, 0], 1, 1e308),
    ]:
        x, y = np.array([output] * 1000), np.full(1000, target)
        meter = fl.Meter(loss)
        meter.update(x, y, weight)
        value, _ = loss.value_and_grad(x, y, sample_weight=weight, out=x if in_place else None)
        close([value, meter.mean], mean, 1e-14)


@pytest.mark.parametrize("scale", [1e-310, 1e-40, 1e40, 5e307])
@pytest.mark.parametrize("name", ["cross_entropy_options", "cross_entropy_probabilities"])
def test_the_scale_of_the_class_weights_cancels(name, scale, dtype, rng):
    entry = BY_NAME[name]
    data, options = entry.draw(rng, 50, dtype), entry.loss.__getstate__()
    scaled = fl.CrossEntropy(
        **options | {"class_weight": np.array(options["class_weight"]) * scale}
    )
    expected = entry.loss.value_and_grad(*data)
    value, grads = scaled.value_and_grad(*data)
    assert_close((value, *grads), (expected[0], *expected[1]), TOLERANCE[dtype])
    close(scaled(*data, normalizer=scale), entry.loss(*data, reduction="sum"), TOLERANCE[dtype])


@each(ALL)
@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_weights_and_a_normalizer_of_one_extreme_scale(entry, scale, dtype, rng):
    data, weights = entry.draw(rng, 40, dtype), rng.random(40)
    value, grads = entry.loss.value_and_grad(*data, sample_weight=weights * scale, normalizer=scale)
    expected = reference.value_and_grad(entry.loss, *data, sample_weight=weights, normalizer=1)
    assert_close((value, *grads), (expected[0], *expected[1]), TOLERANCE[dtype])


@pytest.mark.parametrize("size", [1, 1000])
def test_a_binary_target_is_not_rounded_first(size):
    y = 1 - 1e-8
    value, grad = fl.BinaryCrossEntropy().value_and_grad(np.full(size, 30, f4), np.full(size, y))
    close(value, 30 * (1 - y) + np.exp(-30))
    close(grad * size, (1 - y) - np.exp(-30))
    for bad in (1 + 1e-9, -1e-60):
        with pytest.raises(ValueError, match="between 0 and 1"):
            fl.BinaryCrossEntropy()(np.zeros(size, f4), np.full(size, bad))


def test_a_python_number_is_not_rounded_first():
    rounded = f4(0.1)
    close(fl.MSE()(rounded, 0.1), (float(rounded) - 0.1) ** 2)
    close(fl.MSE()(0.1, np.full(9, rounded)), (float(rounded) - 0.1) ** 2)
    close(fl.MSE()(2**24 + 1, np.full(9, 2**24, f4)), 1)
    close(fl.GaussianMixtureNLL()((f4([0]), f4([2**24]), f4([0])), 2**24 + 1), 0.5 + 0.9189385)


@each(ELEMENTWISE)
def test_what_masked_samples_hold_decides_no_precision(entry, rng):
    outputs, target = entry.draw(rng, 700, f4)
    weights = 1.0 * (np.arange(700) % 5 > 0)
    target = entry.observed(rng.integers(1, 9, 700))
    target = target % 2 if entry.loss.spec.target.classifies else target
    expected = entry.loss.value_and_grad(outputs, target, sample_weight=weights)
    target[::5] = 2**40 + 1
    for x in outputs:
        x[::5] = 1e30
    assert_same(entry.loss.value_and_grad(outputs, target, sample_weight=weights), expected)


def test_a_layer_sums_many_rows_without_drift(rng):
    rows = 2_000_000
    labels = rng.choice(3, rows, p=[0.7, 0.2, 0.1])
    layer = np.broadcast_to(f4(1), (rows, 1)), np.zeros((3, 1), f4), np.zeros(3, f4)
    _, (_, by_weight, by_bias) = fl.LinearCrossEntropy().value_and_grad(layer, labels, wrt=(1, 2))
    expected = 1 / 3 - np.bincount(labels) / rows
    close(by_bias, expected, 1e-6)
    close(by_weight[:, 0], expected, 1e-6)


@pytest.mark.parametrize(
    ("shape", "spreads"),
    [
        ((3, 40_960), [(1, 40_960), ()]),
        ((3, 40_961), [(1, 40_961), (3, 1)]),
        ((2, 150, 3, 151), [(1, 150, 1, 151), (2, 1, 3, 151)]),
        ((2, 9001, 2, 2), [(1, 9001, 2, 1), (2, 9001, 1, 1)]),
    ],
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_broadcast_outputs_that_are_summed_in_tiles(shape, spreads, order, dtype, rng):
    def hold(x):
        return np.array(x if order == "C" else np.array(x).T, dtype, order=order)

    outputs = tuple(hold(rng.standard_normal(s)) for s in (shape, *spreads))
    target, weights = hold(rng.standard_normal(shape)), hold(rng.random(shape))
    loss = fl.StudentTNLL()
    expected = check(loss, outputs, target, dtype, sample_weight=weights, reduction="none")
    full = tuple(np.broadcast_to(x, target.shape) for x in outputs)
    for summed, every in zip(
        *(loss.grad_and_hess(x, target)[1] for x in (outputs, full)), strict=True
    ):
        assert_close(summed.sum(dtype=float), every.sum(dtype=float), TOLERANCE[dtype])
    copies = tuple(x.copy(order) for x in outputs)
    in_place = loss.value_and_grad(
        copies, target, sample_weight=weights, reduction="none", out=copies
    )
    assert_same(in_place, expected)

    target = np.abs(target)
    target[(1,) * len(shape)] = target[(-1,) * len(shape)] = -2
    with pytest.raises(ValueError, match=rf"target\[{', '.join('1' * len(shape))}\] is -2"):
        fl.GammaNLL().value_and_grad(outputs[:2], target)


@pytest.mark.parametrize(
    ("class_weight", "labels", "sample_weight", "shares"),
    [
        ([1e-310, 1], [0, 0], None, [0.5, 0.5]),
        ([1e-10, 1e300], [0, 0], None, [0.5, 0.5]),
        ([0, 1], [0, 1], [1e300, 1e-30], [0, 1]),
        ([1e-155, 1e155], [0, 1], [1e155, 1e-155], [0.5, 0.5]),
        ([1e-313, 1e-313], [0, 1], [1e-313, 1e-313], [0.5, 0.5]),
    ],
)
def test_class_weights_far_apart(class_weight, labels, sample_weight, shares, dtype):
    logits = dtype([[1, 0], [1, 0]])
    expected = reference.value_and_grad(fl.CrossEntropy(), logits, labels, sample_weight=shares)
    for target in (labels, np.eye(2)[labels]):
        loss = fl.CrossEntropy(class_weight=class_weight)
        found = loss.value_and_grad(logits, target, sample_weight=sample_weight)
        assert_close(found, expected, TOLERANCE[dtype])


def test_a_weight_far_below_the_largest():
    close(fl.MSE()([1e150, 0], [0, 0], sample_weight=[1e-154, 1e154]), 1e-8, 1e-14)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("classes", [2, 100, 1500])
@pytest.mark.parametrize(
    ("class_weight", "logits", "q"),
    [
        ([1, 3], [1, 0], f4([1e-39, 0])),
        ([1, 3], [1, 0], [1e-60, 0]),
        ([1e-9, 1], [1, 0], f4([1e-30, 0])),
        (None, [0, -np.inf], [1, 1e-60]),
        (None, [0, -1e38], [1, 1e-46]),
    ],
)
def test_tiny_probabilities_count(class_weight, logits, q, classes, order):
    x, target = (
        np.full((20, classes), -np.inf, f4, order),
        np.zeros((20, classes), np.asarray(q).dtype, order),
    )
    x[:, 0] = target[:, 0] = 1
    x[13, -2:], target[13] = logits, np.pad(q, (classes - 2, 0))
    x[13, :-2] = -np.inf
    loss = fl.CrossEntropy(
        class_weight=class_weight and np.pad(class_weight, (classes - 2, 0), "edge")
    )
    for reduction in ("mean", "sum"):
        close(
            loss(x, target, reduction=reduction),
            reference.value(loss, x, target, reduction=reduction),
        )
    target = target.astype(float, order)
    target[7, 1] = -1e-60
    with pytest.raises(ValueError, match=r"target\[7, 1\] is -1e-60"):
        loss(x, target)


def test_huge_probabilities_at_a_low_temperature():
    grad = fl.CrossEntropy(temperature=1e-15).value_and_grad(f4([[1, 0]]), f4([[1e25, 0]]))[1]
    assert_same(grad, [[0, 0]])


@pytest.mark.parametrize("spread", ["log_variance", "log_std", "softplus_variance", "softplus_std"])
def test_a_variance_far_below_its_minimum(spread):
    loss = fl.HeteroscedasticNLL(spread=spread, min_variance=1e-6)
    outputs = f4([1e10]), f4([-52 if spread.endswith("std") else -103])
    check(loss, outputs, f4([0]), f4)


def test_a_mean_far_from_its_target():
    close(fl.PoissonNLL().grad_and_hess(f4([-70, -80]), f4([1e15, 1e9]))[1], np.exp([-70, -80]))
    close(fl.PoissonNLL().grad_and_hess(-582.0, 6e73)[1], np.exp(-582), 1e-14)
    value, (by_mean, _) = fl.GammaNLL().value_and_grad((-110.0, -60.0), 1e264)
    close([value, -by_mean], 1e264 * np.exp(50), 1e-13)


@pytest.mark.parametrize("classes", [3, 100])
@pytest.mark.parametrize("scale", [2e18, 1e30], ids=["the loss", "the logits"])
def test_a_layer_whose_float32_results_overflow(classes, scale):
    hidden, weight = (
        np.full((5, 1), 1e20, f4),
        np.linspace(-scale, scale, classes, dtype=f4)[:, None],
    )
    value, (by_hidden, _) = fl.LinearCrossEntropy().value_and_grad((hidden, weight), [0] * 5)
    close(value, 2e20 * scale)
    close(by_hidden, 2 * scale / 5)


@pytest.mark.parametrize("wrapper", [fl.CRPS, fl.Censored])
@pytest.mark.parametrize(
    ("spread", "least", "output", "log_std", "slope"),
    [
        ("std", 1e-3, -1e200, np.log(1e200), -1e-200),
        ("softplus_std", 0, 1e200, np.log(1e200), 1e-200),
        ("softplus_std", 0, -500, -500, 1),
        ("softplus_variance", 0, -1000, -500, 0.5),
        ("log_variance", 1e-3, 1000, 500, 0.5),
    ],
)
def test_a_wrapped_spread_whose_variance_leaves_the_range(
    wrapper, spread, least, output, log_std, slope
):
    y = np.exp(log_std) * np.array([[0.3, 1.2]] if wrapper is fl.Censored else [0.3])
    loss = wrapper(fl.HeteroscedasticNLL(spread=spread, min_variance=least))
    value, grads = loss.value_and_grad(([0.0], [float(output)]), y)
    plain = wrapper(fl.HeteroscedasticNLL(spread="log_std"))
    expected, (by_mean, by_log_std) = plain.value_and_grad(([0.0], [float(log_std)]), y)
    close([value, grads[0][0], grads[1][0]], [expected, by_mean[0], slope * by_log_std[0]], 1e-12)


def test_counts_beyond_32_bits_among_small_ones(dtype):
    counts = np.arange(3000)
    counts[[5, 2900]] = 2**31, 2**40 + 1
    outputs = np.log(counts + 1.0).astype(dtype)
    check(fl.MSE(), outputs, counts * (-1) ** counts, dtype, reduction="none")
    expected = fl.PoissonNLL()(outputs.astype(float), counts.astype(float), reduction="none")
    close(fl.PoissonNLL()(outputs, counts, reduction="none"), expected, 1e-5)
