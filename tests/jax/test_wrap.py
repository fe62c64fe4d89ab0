import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedloss as fl
from fusedloss import reference
from fusedloss.jax import wrap
from tests.catalogue import ALL, BY_NAME, GUMBEL
from tests.helpers import TOLERANCE, assert_close, each


@pytest.fixture
def precision(dtype):
    with jax.enable_x64(dtype == np.float64):
        yield dtype


@each(ALL)
def test_every_loss(entry, precision, rng):
    (outputs, target), weights = entry.draw(rng, (4, 5), precision), rng.random(4).astype(precision)
    value, grads = jax.jit(jax.value_and_grad(wrap(entry.loss)))(outputs, target, weights)
    expected = entry.loss.value_and_grad(outputs, target, sample_weight=weights)
    assert value.dtype == precision
    assert_close((value, *grads), (expected[0], *expected[1]), TOLERANCE[precision])

    upstream = rng.standard_normal((4, 5)).astype(precision)
    _, pull_back = jax.vjp(lambda x: wrap(entry.loss, "none")(x, target), outputs)
    expected = reference.value_and_grad(
        entry.loss, outputs, target, sample_weight=upstream, reduction="sum"
    )
    assert_close(pull_back(upstream)[0], expected[1], TOLERANCE[precision])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shapes", [[(3, 4, 2)], [(2,)], [(3, 4, 1), (3, 1)], [(3, 4), ()]])
def test_both_modes_with_packed_and_broadcast_outputs(shapes, reduction, rng):
    from jax.test_util import check_grads

    y, outputs = rng.standard_normal((3, 4)), tuple(rng.standard_normal(s) / 3 for s in shapes)
    with jax.enable_x64():
        check_grads(lambda *x: wrap(GUMBEL, reduction)(x if len(x) > 1 else x[0], y), outputs, 1)


def test_vmap_and_scan(rng):
    (logits,), labels = BY_NAME["cross_entropy_3"].draw(rng, (4, 5), np.float32)
    loss = fl.CrossEntropy()
    f = wrap(loss)
    expected = [np.array(x) for x in zip(*map(loss.value_and_grad, logits, labels), strict=True)]
    assert_close(jax.vmap(jax.value_and_grad(f))(logits, labels), tuple(expected), 1e-6)
    assert_close(
        jax.vmap(f, (0, None))(logits, labels[0]), [loss(x, labels[0]) for x in logits], 1e-6
    )

    def total(x):
        return jax.lax.scan(lambda carry, batch: (carry + f(*batch), None), 0.0, (x, labels))[0]

    assert_close(jax.grad(total)(logits), expected[1], 1e-6)
    assert_close(jax.grad(lambda x: jax.vmap(f)(x, labels).sum())(logits), expected[1], 1e-6)
    assert_close(jax.jit(f)(logits, labels, normalizer=10), 2 * loss(logits, labels), 1e-6)


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_16_bit_gradients_are_narrowed_after_scaling(narrow):
    x = jnp.full(100_000, 1e-3, narrow)
    grad = jax.grad(lambda x: 2.0**16 * wrap(fl.MSE())(x, jnp.zeros_like(x)))(x)
    assert grad.dtype == narrow
    assert_close(grad[:1], [2**16 * 2e-8], 1e-2)


def test_xlas_flush_to_zero_does_not_reach_the_kernels():
    loss, x, subnormal = fl.GammaNLL(shape=2), np.float32([0]), np.float32([1e-40])
    assert jax.jit(wrap(loss))(x, subnormal) == np.float32(loss(x, subnormal))


def test_errors():
    f, logits = wrap(fl.CrossEntropy()), jnp.zeros((2, 3))
    with pytest.raises(Exception, match=r"target\[1\] is 3"):
        jax.block_until_ready(jax.jit(f)(logits, jnp.array([0, 3])))
    with pytest.raises(ValueError, match=r"\(5,\).*\(2, 3\)"):
        jax.jit(f)(logits, jnp.zeros(5, int))
    with pytest.raises(TypeError, match="target must be an array"):
        f(logits, None)
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(f, 1)(logits, logits)
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(
            lambda w: wrap(fl.LinearCrossEntropy(), "none")((logits, jnp.eye(3)), [0, 1], w).sum()
        )(jnp.ones(2))


def test_class_weights_of_one_change_nothing():
    logits, q = jnp.array([[1.0, 2, 3], [3, 1, 0]]), jnp.array([[0.0, 0, 1], [0, 0, 0]])
    value = wrap(fl.CrossEntropy(class_weight=[1, 1, 1]))(logits, q)
    assert_close(value, math.log(1 + math.exp(-1) + math.exp(-2)) / 2, 1e-6)


def test_an_integer_target_does_not_promote_and_is_not_rounded(precision):
    value, grad = jax.value_and_grad(wrap(fl.MSE()))(np.float32([2**24]), np.array([2**24 + 1]))
    assert (value.dtype, value, grad.tolist()) == (np.float32, 1, [-2])


def test_python_numbers_do_not_promote_and_get_gradients():
    f, x = wrap(fl.HeteroscedasticNLL(spread="std")), np.float32([1, 3])
    with jax.enable_x64():
        value, grad = jax.value_and_grad(lambda std: f((x, std), 0 * x))(2.0)
        assert value.dtype == np.float32
        assert_close(grad, 1 / 2 - 5 / 8, 1e-6)
        assert_close(wrap(fl.MSE())(0.1, 1e30), 1e60, 1e-12)
    assert jax.grad(wrap(fl.MSE()))((1.0, 3.0), jnp.zeros(2)) == (1, 3)


@pytest.mark.parametrize("zero", [0, 0.0, np.zeros((), np.float32)], ids=repr)
def test_a_normalizer_of_zero(zero):
    f = jax.value_and_grad(wrap(fl.MSE()))
    for run in (f, jax.jit(f)):
        value, grad = run(jnp.array([1.0, 3]), jnp.zeros(2), normalizer=zero)
        assert (value, grad.tolist()) == (0, [0, 0])


@pytest.mark.parametrize("name", ["gamma", "cross_entropy_3", "linear"])
def test_weights_with_axes_of_length_one(name, rng):
    entry = BY_NAME[name]
    (outputs, target), weights = entry.draw(rng, (4, 5), np.float32), rng.random((1, 5))
    values, pull_back = jax.vjp(lambda x: wrap(entry.loss, "none")(x, target, weights), outputs)
    expected, grads = reference.value_and_grad(
        entry.loss, outputs, target, sample_weight=weights.repeat(4, 0), reduction="none"
    )
    assert_close((values, *pull_back(jnp.ones((4, 5)))[0]), (expected, *grads), 1e-5)


@pytest.mark.parametrize("name", ["heteroscedastic", "linear"])
def test_a_masked_sample_adds_nothing_to_a_shared_output(name, rng):
    entry = BY_NAME[name]
    (first, shared, *rest), target = entry.draw(rng, 4, np.float32)
    shared = shared if name == "linear" else shared[0]
    f, weights = wrap(entry.loss, "none"), jnp.array([1.0, 0, 1, 0])
    _, pull_back = jax.vjp(lambda x: f((first, x, *rest), target, weights), shared)
    _, expected = reference.value_and_grad(
        entry.loss, (first, shared, *rest), target, sample_weight=[2, 0, -3, 0], reduction="sum"
    )
    assert_close(pull_back(jnp.array([2, math.inf, -3, math.nan]))[0], expected[1], 1e-5)


def test_the_upstream_gradient_finds_the_samples_axes(rng):
    """With every length the same, a wrong axis would not be an error."""
    logits, means, log_stds = rng.standard_normal((3, 3, 3), np.float32)
    target, upstream = rng.standard_normal((2, 3), np.float32)
    for loss, outputs, y, given in [
        (fl.GaussianMixtureNLL(), (logits, means, log_stds), target, means[..., None]),
        (fl.CrossEntropy(axis=0), (logits,), np.arange(3), None),
    ]:
        arguments = outputs if given is None else (logits, given, log_stds)
        _, pull_back = jax.vjp(lambda x, f=loss, y=y: wrap(f, "none")(x, y), arguments)
        _, expected = reference.value_and_grad(
            loss, outputs, y, sample_weight=upstream, reduction="sum"
        )
        assert_close(tuple(grad.squeeze() for grad in pull_back(upstream)[0]), expected, 1e-5)


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_a_16_bit_layer_with_no_bias_under_vmap(narrow, rng):
    (hidden, weight, _), labels = BY_NAME["linear"].draw(rng, (2, 5), jnp.dtype(narrow))
    f = wrap(fl.LinearCrossEntropy(), "none")
    grad = jax.grad(lambda w: jax.vmap(lambda x, y: f((x, w, None), y))(hidden, labels).sum())
    _, expected = reference.value_and_grad(
        fl.LinearCrossEntropy(), (hidden, weight), labels, reduction="sum"
    )
    assert grad(weight).dtype == narrow
    assert_close(grad(weight), expected[1], 2e-2)


def test_integers_beyond_int32_do_not_wrap_around():
    with jax.enable_x64(False):
        log_mean, count = np.float32([22]), np.array([5 * 10**9])
        expected = fl.PoissonNLL()(log_mean, count)
        assert wrap(fl.PoissonNLL())(log_mean, count) == pytest.approx(expected, rel=1e-6)
        with pytest.raises(Exception, match="target must be a class index"):
            wrap(fl.CrossEntropy())(np.eye(2), np.array([2**32 + 1, 0])).block_until_ready()
