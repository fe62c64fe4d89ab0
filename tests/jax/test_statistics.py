"""`statistics`, and a teacher's layer as the target, against JAX's own derivatives."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import fusedloss as fl
from fusedloss.jax import statistics, wrap
from tests.helpers import each
from tests.jax.formulas import (
    assert_trees_close,
    in_float64,
    mesh,
    quick_jit,
    with_gradient,
    with_tangent,
)
from tests.jax.test_transforms import MODES, TRANSFORMS, grad, vmap
from tests.scoring import BY_NAME, SCORERS, SMOOTH, TAUGHT


def draw(entry, rng, shape):
    """As test_transforms.py has them: the outputs, with the layer apart, and the data."""
    outputs, target = entry.draw(rng, shape, np.float32)
    own, *teacher = target if isinstance(target, tuple) else [target]
    own = own.astype(np.int32) if own.dtype.kind == "i" else own
    return ((outputs[:1], outputs[1:]), (own, np.ones(shape, np.float32))), tuple(teacher)


def smooth_ones(scores, teacher):
    def function(outputs, data):
        found = scores((*outputs[0], *outputs[1]), (data[0], *teacher) if teacher else data[0])
        return {name: x for name, x in found.items() if name in SMOOTH}

    return function


def check(entry, scores, transform, rng):
    apply, meaning, _ = TRANSFORMS[transform]
    arguments, teacher = draw(entry, rng, (2, 4) if meaning is vmap else (4,))
    own = smooth_ones(lambda *x: entry.textbook(jnp, *x), teacher)
    ours = smooth_ones(scores, teacher)
    if transform in MODES:
        ours, own = apply(quick_jit(grad(ours))), grad(own)
    elif meaning in (None, vmap):
        ours, own = quick_jit(grad(apply(ours))), grad(meaning(own) if meaning else own)
    else:
        ours, own = quick_jit(apply(ours)), meaning(own)
    with jax.set_mesh(mesh(AxisType.Explicit) if "explicit" in transform else None):
        found = ours(*arguments)
    assert_trees_close(found, in_float64(own, *arguments))


@each(SCORERS)
def test_every_statistic(entry, rng):
    outputs, target = entry.draw(rng, (3, 5), np.float32)
    found, expected = statistics(entry.loss, outputs, target), entry.expected(outputs, target)
    assert list(found) == list(expected)
    assert [x.dtype for x in found.values()] == [f"{x.dtype.kind}4" for x in expected.values()]
    assert_trees_close(found, expected)


@pytest.mark.parametrize("transform", TRANSFORMS)
@each([BY_NAME[name] for name in ("softened", "kl_mixed", "linear_softened", "linear_kl")])
def test_under_every_transform(entry, transform, rng):
    check(entry, lambda *x: statistics(entry.loss, *x), transform, rng)


@pytest.mark.parametrize("transform", TRANSFORMS)
@each(TAUGHT[1:])
def test_a_teachers_layer_under_every_transform(entry, transform, rng):
    check(entry, lambda *x: {"divergence": wrap(entry.loss, "none")(*x)}, transform, rng)


@each([BY_NAME["linear_plain"], BY_NAME["linear_kl"]])
@pytest.mark.parametrize("derivative", [with_gradient, with_tangent])
def test_items_with_their_own_layers(entry, derivative, rng):
    items = [entry.draw(rng, (4,), np.float32) for _ in range(3)]
    arguments = jax.tree.map(lambda *x: np.stack(x), *items)

    def mapped(scores):
        def first(*x):
            return next(iter(scores(*x).values()))

        return lambda *x: (derivative(jax.vmap(first))(*x), jax.vmap(derivative(first))(*x))

    found = quick_jit(mapped(lambda *x: statistics(entry.loss, *x)))(*arguments)
    assert_trees_close(found, in_float64(mapped(lambda *x: entry.textbook(jnp, *x)), *arguments))


@each([BY_NAME["plain"], BY_NAME["kl"]])
def test_classes_on_the_first_axis_under_vmap(entry, rng):
    (logits,), target = entry.draw(rng, (3, 4), np.float32)
    loss, moved = replace(entry.loss, axis=0), [x.swapaxes(1, -1) for x in (logits, target)]
    assert_trees_close(
        jax.vmap(lambda *x: (statistics(loss, *x), wrap(loss)(*x)))(*moved),
        (entry.expected((logits,), target), jax.vmap(wrap(entry.loss))(logits, target)),
    )


def test_what_has_no_derivative(rng):
    entry = BY_NAME["linear_kl"]
    outputs, (X, weight, _) = entry.draw(rng, (4,), np.float32)
    with pytest.raises(TypeError, match="outputs only"):
        jax.grad(lambda w: wrap(entry.loss)(outputs, (X, w)))(weight)
    with pytest.raises(TypeError, match="outputs only"):
        jax.grad(lambda w: statistics(entry.loss, outputs, (X, w))["divergence"].sum())(weight)
    with pytest.raises(TypeError, match="no second derivative"):
        jax.hessian(lambda x: statistics(fl.CrossEntropy(), x, 0)["entropy"])(jnp.arange(3.0))
    constant = jax.grad(lambda x: statistics(fl.CrossEntropy(), x, 0)["mode_log_prob"])
    assert not constant(jnp.arange(3.0)).any()
