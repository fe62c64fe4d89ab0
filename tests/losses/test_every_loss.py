"""The rules that hold for every loss."""

import copy
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy

import fusedloss as fl
from fusedloss import reference
from fusedloss._core import calls
from tests import exact
from tests.catalogue import ALL, BETA, BINOMIAL, BY_NAME, ELEMENTWISE, OPTIONS, ROWWISE, shares
from tests.helpers import LAYOUTS, TOLERANCE, assert_close, assert_same, check, each, members

# Every size up to three vectors, then the edges of blocks, tiles and chunks.
SIZES = [
    *range(50),
    *(edge + d for edge in (256, 512, 1024, 4096) for d in (-1, 0, 1)),
    25_087,
    25_089,
]
REDUCTIONS = ["mean", "sum", "none"]
REGRESSIONS = [entry for entry in ALL if not entry.loss.spec.target.classifies]
OF_INTEGERS = [entry for entry in REGRESSIONS if entry.target is not shares]


def per_sample(loss, outputs, target):
    """The outputs that have a part for each sample, as a layer's weight has not."""
    placements = calls.plan(loss, outputs, target).outputs
    return [x for x, at in zip(outputs, placements, strict=True) if at.over_samples is not None]


@each(ALL)
def test_every_size(entry, dtype, isa, rng):
    for n in SIZES:
        outputs, target = entry.draw(rng, n, dtype)
        if n > 1:  # a lone gradient may be all cancellation; test_accuracy.py covers it
            check(entry.loss, outputs, target, dtype)
        else:
            assert_close(
                entry.loss(outputs, target),
                reference.value(entry.loss, outputs, target),
                TOLERANCE[dtype],
            )


@each(ALL)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_weights_and_reductions(entry, reduction, dtype, isa, rng):
    outputs, target = entry.draw(rng, (37, 19), dtype)
    for shape in [(37, 19), (37,), (37, 1), ()]:
        weights = rng.uniform(0.1, 2, shape) * (rng.random(shape) > 0.2 if shape else 1)
        value, _ = check(
            entry.loss, outputs, target, dtype, sample_weight=weights, reduction=reduction
        )
        assert value.dtype == dtype if reduction == "none" else type(value) is float


@each(ALL)
def test_normalizer_replaces_the_denominator(entry, rng):
    check(entry.loss, *entry.draw(rng, 40), np.float64, normalizer=7, sample_weight=rng.random(40))


@each(ALL)
@pytest.mark.parametrize("zero", [0, 0.0, np.float32(0), Fraction(0)], ids=repr)
def test_a_normalizer_of_zero_gives_zero(entry, zero, dtype, rng):
    outputs, target = entry.draw(rng, 40, dtype)
    for weights in (None, rng.random(40)):
        options = {"sample_weight": weights, "normalizer": zero}
        out = tuple(np.full_like(x, np.nan) for x in outputs)
        zeros = (0, tuple(np.zeros_like(x) for x in outputs))
        assert entry.loss(outputs, target, **options) == 0
        assert_same(entry.loss.value_and_grad(outputs, target, out=out, **options), zeros)
        assert_same(reference.value_and_grad(entry.loss, outputs, target, **options), zeros)


@each(ALL)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_weights_with_axes_of_length_one(entry, reduction, dtype, rng):
    outputs, target = entry.draw(rng, (5, 23, 7), dtype)
    for shape in [(1, 23, 7), (5, 1, 7), (1, 1, 7), (1, 23, 1), (1, 1, 1)]:
        weights = rng.uniform(0.1, 2, shape)
        weights.flat[1::4] = 0
        check(entry.loss, outputs, target, dtype, sample_weight=weights, reduction=reduction)
    for shape in [(7,), (23, 7), (1, 7, 1), (1, 23, 7, 2)]:
        with pytest.raises(ValueError, match="sample_weight"):
            entry.loss(outputs, target, sample_weight=np.ones(shape), reduction=reduction)


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("classes", [3, 37])
def test_what_a_row_of_probabilities_counts(options, classes, dtype, isa, rng):
    logits, q = rng.standard_normal((2, 60, classes)).astype(dtype)
    q = np.abs(q) * rng.choice([0, 0.01, 1], (60, 1)).astype(dtype)
    class_weight, weights = rng.uniform(0.2, 3, classes), rng.random(60)
    loss = fl.CrossEntropy(class_weight=class_weight, **options)
    counts = [class_weight @ row / row.sum() if row.any() else class_weight.mean() for row in q]
    mean, _ = check(loss, logits, q, dtype, sample_weight=weights)
    total = loss(logits, q, sample_weight=weights, reduction="sum")
    assert_close(mean, total / (weights @ counts), TOLERANCE[dtype])

    with_ones = fl.CrossEntropy(class_weight=np.ones(classes), **options).value_and_grad(logits, q)
    assert_close(with_ones, fl.CrossEntropy(**options).value_and_grad(logits, q), TOLERANCE[dtype])


@each(OF_INTEGERS)
@pytest.mark.parametrize("integer", [np.uint8, np.int16, np.int32, np.int64, np.uint64])
def test_integer_targets_do_not_promote(entry, integer, isa, rng):
    outputs, drawn = entry.draw(rng, 300, np.float32)
    target = rng.integers(1, 9, drawn.shape).astype(integer)
    target = np.sort(target) if entry.loss.spec.target.columns > 1 else target
    values, grads = check(entry.loss, outputs, target, np.float32, reduction="none")
    assert {x.dtype for x in (values, *grads)} == {np.dtype(np.float32)}
    assert calls.plan(entry.loss, outputs, target).value_dtype == "float32"


@each([entry for entry in OF_INTEGERS if entry not in ROWWISE and entry is not BINOMIAL])
@pytest.mark.parametrize(
    ("integer", "large"), [(np.int32, 2**24), (np.uint32, 2**31), (np.int64, 2**40)]
)
def test_integer_targets_that_float32_cannot_hold(entry, integer, large, isa, rng):
    """The predictions are so near that a target rounded to float32 would change the result."""
    outputs, _ = entry.draw(rng, 5000, np.float32)
    target = rng.integers(1, 9, 5000).astype(integer)
    far = [3, 2500, 4999]
    target[far] = large + np.array([1, 3, 5])
    target = entry.observed(target)
    is_log = entry.loss.spec.outputs[0].link == "log"
    outputs[0][far] = np.log(large) if is_log else large
    values, grads = entry.loss.value_and_grad(outputs, target, reduction="none")
    assert values.dtype == np.float32
    for i in far if entry.textbook else ():
        results, _ = exact.elementwise(entry, target[i], [x[i] for x in outputs])
        np.testing.assert_allclose([values[i], *(g[i] for g in grads)], results, rtol=1e-5)
    wide = entry.loss.value_and_grad(outputs, target.astype(float), reduction="none")
    assert_close((values, *grads), (wide[0], *wide[1]), TOLERANCE[np.float32])


@each(ALL)
def test_layouts_change_nothing(entry, dtype, isa, rng):
    outputs, target = entry.draw(rng, (3, 23, 9), dtype)
    weights = rng.random((3, 23))
    expected = entry.loss.value_and_grad(outputs, target, sample_weight=weights, reduction="none")
    for name, layout in LAYOUTS.items():
        for other in (layout, LAYOUTS["plain"]):
            held = tuple(map(layout, outputs))
            out = (
                None
                if name == "read_only"
                else tuple(other(np.full_like(x, np.nan)) for x in outputs)
            )
            value, grad = entry.loss.value_and_grad(
                held, other(target), sample_weight=layout(weights), reduction="none", out=out
            )
            assert_close((value, *grad), (expected[0], *expected[1]), 30 * np.finfo(dtype).eps)
            assert_same(held, outputs)


@each([entry for entry in ALL if entry is not BETA])
def test_gradient_matches_finite_differences(entry, rng):
    outputs, target = entry.draw(rng, 11)
    _, grads = entry.loss.value_and_grad(outputs, target)
    for p, grad in enumerate(grads):
        step = 1e-6 * rng.standard_normal(grad.shape)
        up, down = (
            entry.loss((*outputs[:p], outputs[p] + s, *outputs[p + 1 :]), target)
            for s in (step, -step)
        )
        assert (up - down) / 2 == pytest.approx(np.sum(grad * step), rel=1e-6, abs=0)


@each(ALL)
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_outputs(entry, narrow, isa, rng):
    outputs, target = entry.draw(rng, 301, np.float32)
    outputs = tuple(x.astype(narrow) for x in outputs)
    value, grads = entry.loss.value_and_grad(outputs, target)
    expected = entry.loss.value_and_grad(tuple(x.astype(np.float32) for x in outputs), target)
    assert value == expected[0]
    for grad, wide in zip(grads, expected[1], strict=True):
        assert grad.dtype == (np.float32 if narrow is np.float16 else narrow)
        assert_same(grad.astype(np.float32), wide.astype(grad.dtype).astype(np.float32))


@each(ALL)
def test_masked_samples_are_not_checked_and_add_nothing(entry, dtype, isa, rng):
    outputs, target = entry.draw(rng, 70, dtype)
    weights = (rng.random(70) > 0.4).astype(dtype)
    expected = entry.loss.value_and_grad(outputs, target, sample_weight=weights)
    for junk in (np.nan, np.inf, -np.inf, -7):
        for x in per_sample(entry.loss, outputs, target):
            x[weights == 0] = junk
        target[weights == 0] = junk if target.dtype.kind == "f" else -7
        actual = entry.loss.value_and_grad(outputs, target, sample_weight=weights)
        assert_same(actual, expected)
        assert not actual[1][0][weights == 0].any()


@each(ALL)
def test_nothing_to_average(entry, rng):
    outputs, target = entry.draw(rng, 5)
    value, grads = entry.loss.value_and_grad(outputs, target, sample_weight=np.zeros(5))
    assert value == 0
    assert not any(grad.any() for grad in grads)


@each(ALL)
def test_nan_output_gives_nan(entry, dtype, isa, rng):
    for p in range(len(entry.loss.output_names)):
        outputs, target = entry.draw(rng, 20, dtype)
        outputs[p].flat[-1] = np.nan
        assert np.isnan(entry.loss(outputs, target))
        assert np.isnan(entry.loss.value_and_grad(outputs, target)[0])


@each(REGRESSIONS)
def test_nan_regression_target_gives_nan(entry, dtype, isa, rng):
    outputs, target = entry.draw(rng, 20, dtype)
    target[3] = np.nan
    assert list(np.flatnonzero(np.isnan(entry.loss(outputs, target, reduction="none")))) == [3]


@each(ALL)
@pytest.mark.parametrize("scale", [1e-60, 1e-30, 1e30, 1e60])
def test_the_scale_of_the_weights_cancels(entry, scale, rng):
    outputs, target = entry.draw(rng, 33, np.float32)
    check(entry.loss, outputs, target, np.float32, sample_weight=scale * rng.random(33))


@each(ALL)
@pytest.mark.parametrize("weight", [1e308, 1e-310])
@pytest.mark.parametrize("shape", [(), (3000,)])
def test_equal_weights_at_the_ends_of_the_range_give_the_plain_mean(
    entry, weight, shape, dtype, rng
):
    outputs, target = entry.draw(rng, 3000, dtype)
    weights = np.full(shape, weight)
    value, grads = check(entry.loss, outputs, target, dtype, sample_weight=weights)
    plain = reference.value_and_grad(entry.loss, outputs, target)
    assert_close((value, *grads), (plain[0], *plain[1]), TOLERANCE[dtype])


def with_last(array, value):
    array = array.copy()
    array.flat[-1] = value
    return array


def bad_inputs(entry, outputs, target):
    """Outputs, a target and weights, with each fault that this loss has in the last sample."""
    weights = np.ones(len(target))
    for bad in (-1, np.nan, np.inf):
        yield outputs, target, with_last(weights, bad)

    spec = entry.loss.spec
    if target.dtype.kind == "i":
        classes = outputs[-1].shape[-1]
        targets = [with_last(target, label) for label in (-1, classes)]
        targets += [with_last(target.astype(float), label) for label in (0.5, np.nan)]
    elif spec.target.columns > 1:
        targets = [np.r_[target[:-1], [row]] for row in ([3, 2], [np.inf, -np.inf])]
    else:
        low, high, low_open, high_open = spec.target.support
        outside = [end + step for end, step in ((low, -1), (high, 1)) if np.isfinite(end)]
        outside += [end for end, is_open in ((low, low_open), (high, high_open)) if is_open]
        outside += [np.nan] if spec.target.classifies else []
        targets = [with_last(target, value) for value in outside]
    for bad in targets:
        yield outputs, bad, None
        yield outputs, bad, weights

    for spread in {"variance": (0, -1), "std": (0,), "variance_min_variance": (-1,)}.get(
        entry.name, ()
    ):
        yield (outputs[0], with_last(outputs[1], spread)), target, None


def forms(entry, outputs):
    """Fresh copies: a tuple, and one array if the outputs can be packed."""
    yield tuple(x.copy() for x in outputs)
    if entry not in ROWWISE:
        yield np.stack(outputs, -1) if len(outputs) > 1 else outputs[0].copy()


def bits(outputs):
    return [x.tobytes() for x in members(outputs)]


@each(ALL)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_bad_input_leaves_outputs_alone_in_place(entry, reduction, dtype, rng):
    for outputs, target, weights in bad_inputs(entry, *entry.draw(rng, 30_011, dtype)):
        for normalizer in (None, 7) if reduction == "mean" else (None,):
            options = {"sample_weight": weights, "reduction": reduction, "normalizer": normalizer}
            for held in forms(entry, outputs):
                before = bits(held)
                with pytest.raises(ValueError, match="30010"):
                    entry.loss.value_and_grad(held, target, out=held, **options)
                assert bits(held) == before


@each([entry for entry in ALL if entry.name != "linear"])
def test_bad_input_leaves_outputs_alone_in_place_with_curvature(entry, dtype, rng):
    for outputs, target, weights in bad_inputs(entry, *entry.draw(rng, 30_011, dtype)):
        for held, other in zip(forms(entry, outputs), forms(entry, outputs), strict=True):
            before = bits(held)
            with pytest.raises(ValueError, match="30010"):
                entry.loss.grad_and_hess(held, target, sample_weight=weights, out=(held, other))
            assert bits(held) == before


def check_upstream(loss, outputs, target, *, upstream, weights, reduction, dtype):
    """The reference takes weights of either sign, so they can carry the upstream gradient."""
    options = {"sample_weight": weights, "reduction": reduction}
    value, grads = calls.evaluate(loss, outputs, target, upstream=upstream, **options)
    assert_close(value, reference.value(loss, outputs, target, **options), TOLERANCE[dtype])

    factors = np.ones(calls.plan(loss, outputs, target).samples) if weights is None else weights
    factors = factors * np.where(factors == 0, 0, upstream)
    if reduction == "mean":
        total = reference.value(loss, outputs, target, sample_weight=weights, reduction="sum")
        factors *= reference.value(loss, outputs, target, **options) / total
    expected = reference.value_and_grad(
        loss, outputs, target, sample_weight=factors, reduction="sum"
    )
    assert_close(grads, expected[1], TOLERANCE[dtype])
    return grads


@each(ALL)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_upstream_scales_each_samples_gradient(entry, reduction, dtype, isa, rng):
    outputs, target = entry.draw(rng, (37, 19), dtype)
    signed = (rng.standard_normal((37, 19)) * (rng.random((37, 19)) > 0.2)).astype(dtype)
    for weights in (None, rng.random((37, 19)) * (rng.random((37, 19)) > 0.2)):
        for upstream in (signed, np.asfortranarray(signed, float), -2.5, 0.0):
            options = {"weights": weights, "reduction": reduction, "dtype": dtype}
            check_upstream(entry.loss, outputs, target, upstream=upstream, **options)


@each(ALL)
@pytest.mark.parametrize("junk", [np.inf, -np.inf, np.nan])
def test_a_masked_sample_adds_nothing_whatever_its_upstream(entry, junk, dtype, isa, rng):
    outputs, target = entry.draw(rng, 300, dtype)
    weights = rng.random(300) * (rng.random(300) > 0.3)
    upstream = np.where(weights == 0, junk, rng.standard_normal(300))
    options = {"upstream": upstream, "reduction": "none"}
    grads = check_upstream(entry.loss, outputs, target, weights=weights, dtype=dtype, **options)
    assert not grads[0][weights == 0].any()

    if target.dtype.kind == "i":  # an ignored label masks as a weight of 0 does
        target[weights == 0] = entry.loss.spec.target.ignore_index
        weights[weights == 0] = 1
        ignored = calls.evaluate(entry.loss, outputs, target, sample_weight=weights, **options)
        assert_close(ignored[1], grads, TOLERANCE[dtype])


@each(ALL)
def test_an_upstream_of_zero_masks_nothing(entry, rng):
    outputs, target = entry.draw(rng, 40)
    upstream = with_last(np.ones(40), 0)
    for bad_outputs, bad_target, weights in bad_inputs(entry, outputs, target):
        with pytest.raises(ValueError, match="39"):
            calls.evaluate(
                entry.loss, bad_outputs, bad_target, sample_weight=weights, upstream=upstream
            )
    outputs[0][-1] = np.nan
    assert np.isnan(calls.evaluate(entry.loss, outputs, target, upstream=upstream)[0])


@each([entry for entry in ELEMENTWISE if len(entry.loss.output_names) > 1])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_upstream_applies_before_a_broadcast_gradient_is_summed(entry, reduction, dtype, rng):
    (first, *others), target = entry.draw(rng, (61, 23), dtype)
    weights = rng.random((61, 23)) * (rng.random((61, 23)) > 0.3)
    # More of one sign than of the other, so that a sum over all samples is not all cancellation.
    signed = rng.choice([-1, 0, 2], (61, 23)) * rng.random((61, 23))
    upstream = np.where(weights == 0, np.inf, signed)
    options = {"upstream": upstream, "weights": weights, "reduction": reduction, "dtype": dtype}
    for index in (np.s_[0, 0, ...], np.s_[:1], np.s_[:, :1]):
        check_upstream(entry.loss, (first, *(x[index] for x in others)), target, **options)
    check_upstream(entry.loss, np.array([x[0, 0] for x in (first, *others)]), target, **options)


@each(ALL)
def test_work_in_place(entry, dtype, isa, rng):
    outputs, target = entry.draw(rng, 1100, dtype)
    expected = entry.loss.value_and_grad(outputs, target)
    actual = entry.loss.value_and_grad(outputs, target, out=outputs)
    assert all(grad is x for grad, x in zip(actual[1], outputs, strict=True))
    assert_same(actual, expected)


@each([entry for entry in ALL if len(entry.loss.output_names) > 1])
def test_wrt_skips_the_others(entry, rng):
    outputs, target = entry.draw(rng, 30)
    value, grads = entry.loss.value_and_grad(outputs, target)
    for p in range(len(outputs)):
        part = entry.loss.value_and_grad(outputs, target, wrt=(p,))
        assert_same(part, (value, tuple(g if i == p else None for i, g in enumerate(grads))))


@each([entry for entry in ELEMENTWISE if len(entry.loss.output_names) > 1])
def test_packed_outputs(entry, dtype, isa, rng):
    for shape in [(1,), (45,), (1500,), (6, 7)]:
        outputs, target = entry.draw(rng, shape, dtype)
        grads, hess = entry.loss.grad_and_hess(outputs, target)
        for name in ("plain", "fortran", "sliced", "swapped"):
            packed = LAYOUTS[name](np.stack(outputs, -1))
            assert_same(
                entry.loss.grad_and_hess(packed, target), (np.stack(grads, -1), np.stack(hess, -1))
            )
            entry.loss.value_and_grad(packed, target, reduction="sum", out=packed)
            assert_same(packed, np.stack(grads, -1))


@pytest.mark.parametrize(
    ("shape", "spreads"),
    [
        ((5, 7, 3), [(), (1,), (5, 1, 1), (1, 7, 1), (1, 1, 3), (5, 1, 3), (1, 7, 3), (5, 7, 1)]),
        ((700_001, 2), [(), (700_001, 1), (1, 2)]),
        ((3, 4, 30_011), [(3, 1, 30_011), (1, 4, 1), (1, 1, 30_011)]),
    ],
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_broadcast_gradients_are_summed(shape, spreads, order, dtype, rng):
    (mean, _, _), target = BY_NAME["student_t"].draw(rng, shape, dtype)
    for first, second in zip(spreads, spreads[::-1], strict=True):
        outputs = (
            np.asarray(mean, order=order),
            *(rng.standard_normal(s).astype(dtype) for s in (first, second)),
        )
        check(fl.HeteroscedasticNLL(), outputs[:2], target, dtype)
        if mean.size < 1000:
            check(fl.StudentTNLL(), outputs, target, dtype, sample_weight=rng.random(shape[0]))


@each(ALL)
def test_bits_do_not_depend_on_the_thread_count(entry, isa, rng):
    outputs, target = entry.draw(rng, 90_001, np.float32)
    weights = rng.random(90_001)
    results = []
    for threads in (1, 2, 5):
        fl.set_num_threads(threads)
        results.append(entry.loss.value_and_grad(outputs, target, sample_weight=weights))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@each(ALL)
def test_a_loss_is_a_value(entry, rng):
    loss, data = entry.loss, entry.draw(rng, 9)
    printed = eval(repr(loss), {**vars(fl), "np": np, "scipy": scipy})
    for twin in (pickle.loads(pickle.dumps(loss)), copy.deepcopy(loss), printed):
        assert twin == loss
        assert hash(twin) == hash(loss)
        assert twin(*data) == loss(*data)
    assert isinstance(loss, fl.Loss)
    with pytest.raises(AttributeError):
        loss.anything = 1
