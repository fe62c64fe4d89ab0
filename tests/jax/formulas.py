"""Every loss of the catalogue as JAX's own formula, for JAX to transform and differentiate."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from tests import catalogue, namespaces
from tests.helpers import assert_close

XP = namespaces.for_jax()
REDUCTIONS = ("mean", "sum", "none")

# Compiling takes nearly all of these tests' time, and these options halve it.
quick_jit = partial(
    jax.jit,
    compiler_options={"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False},
)


def mesh(axis_type):
    return jax.make_mesh((2,), ("devices",), (axis_type,))


def cross_entropy(loss, target, logits):
    """Each sample's loss, and what it counts in a mean."""
    logits = jnp.moveaxis(logits, getattr(loss, "axis", -1), -1) / loss.temperature
    if loss.softcap:
        logits = loss.softcap * jnp.tanh(logits / loss.softcap)
    classes = logits.shape[-1]
    class_weight = jnp.array(loss.class_weight or [1.0] * classes)
    if target.ndim == logits.ndim:
        q = jnp.moveaxis(target, loss.axis, -1)
        counts = q @ class_weight / q.sum(-1)
    else:
        q = jax.nn.one_hot(target, classes)  # all 0 for a label that is ignored
        counts = q @ class_weight
    miss = 1 - (q * jax.nn.softmax(logits)).sum(-1) if loss.focal_gamma else 1
    q = (1 - loss.label_smoothing) * q + loss.label_smoothing * q.mean(-1, keepdims=True)
    losses = -(q * class_weight * jax.nn.log_softmax(logits)).sum(-1) * miss**loss.focal_gamma
    return losses + counts * loss.z_loss * jax.nn.logsumexp(logits, -1) ** 2, counts


def linear(loss, target, hidden, weight, bias=0):
    return cross_entropy(loss, target, hidden @ weight.T + bias)


def divergence(loss, teacher, student):
    p, s = (jax.nn.softmax(x / loss.temperature, loss.axis) for x in (teacher, student))
    m = loss.beta * p + (1 - loss.beta) * s
    pairs = {0: [(1, p, s)], 1: [(1, s, p)]}.get(
        loss.beta, [(loss.beta, p, m), (1 - loss.beta, s, m)]
    )
    return sum(share * (a * jnp.log(a / b)).sum(loss.axis) for share, a, b in pairs), 1


def mixture(loss, y, logits, means, log_stds):
    densities = jax.scipy.stats.norm.logpdf(y[..., None], means, jnp.exp(log_stds))
    return -jax.nn.logsumexp(jax.nn.log_softmax(logits) + densities, -1), 1


def beta_nll(loss, y, mean, log_variance):
    variance = jnp.exp(log_variance) + loss.min_variance
    losses = -jax.scipy.stats.norm.logpdf(y, mean, jnp.sqrt(variance))
    scaled = jax.lax.stop_gradient(variance**loss.beta) * losses
    return scaled + jax.lax.stop_gradient(losses - scaled), 1


def terms_of(entry):
    if entry.textbook:
        return lambda y, *outputs: (entry.textbook(XP, y, *outputs), 1)
    by_name = {"linear": linear, "mixture": mixture, catalogue.BETA.name: beta_nll}
    by_name |= {x.name: divergence for x in catalogue.DIVERGENCES}
    return partial(by_name.get(entry.name, cross_entropy), entry.loss)


def formula(entry, reduction="mean"):
    """The counterpart of `wrap(entry.loss, reduction)`. Weights broadcast as in NumPy."""

    def function(outputs, target, sample_weight=None, normalizer=None):
        losses, counts = terms_of(entry)(target, *outputs)
        weights = jnp.ones_like(losses) * (1 if sample_weight is None else sample_weight)
        if reduction == "none":
            return weights * losses
        total = (weights * losses).sum()
        if reduction == "sum":
            return total
        denominator = (weights * counts).sum() if normalizer is None else normalizer
        return jnp.where(denominator == 0, 0, total / jnp.where(denominator == 0, 1, denominator))

    return function


def in_float64(function, *arguments):
    """The function's results, in NumPy, with its floating-point arguments widened."""

    def widen(x):
        return np.asarray(x, np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype)

    with jax.enable_x64():
        return jax.device_get(quick_jit(function)(*jax.tree.map(widen, arguments)))


def assert_trees_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_close(tuple(jax.tree.leaves(actual)), tuple(jax.tree.leaves(expected)), tolerance)


def uneven(x):
    """Fixed numbers of both signs, as a tangent or cotangent of x, sharded as x is."""
    numbers = np.cos(np.arange(1, x.size + 1) * 2.0).reshape(x.shape).astype(x.dtype)
    is_on_a_mesh = not jax.typeof(x).sharding.mesh.empty
    return jnp.zeros_like(x) + numbers if is_on_a_mesh else jnp.asarray(numbers)


def with_gradient(function):
    """The results, and by the first argument the gradient of a signed sum of them."""

    def pull(first, *others):
        results, pull_back = jax.vjp(lambda x: function(x, *others), first)
        return results, pull_back(jax.tree.map(uneven, results))[0]

    return pull


def with_tangent(function):
    """The results and their tangents, along a fixed direction of the first argument."""

    def push(first, *others):
        direction = jax.tree.map(uneven, first)
        return jax.jvp(lambda x: function(x, *others), (first,), (direction,))

    return push
