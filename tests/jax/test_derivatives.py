"""Upstream gradients and tangents, and the derivatives that are refused."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedloss as fl
from fusedloss import reference
from fusedloss.jax import wrap
from tests.catalogue import ALL, BY_NAME
from tests.helpers import each
from tests.jax.formulas import (
    REDUCTIONS,
    assert_trees_close,
    formula,
    in_float64,
    quick_jit,
    uneven,
    with_tangent,
)

each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)
KINDS = [BY_NAME[name] for name in ("heteroscedastic", "cross_entropy_3", "mixture", "linear")]


def pull_back(function, outputs, upstream):
    return jax.vjp(function, outputs)[1](jnp.asarray(upstream))[0]


@each(ALL)
def test_a_masked_sample_takes_no_upstream_gradient(entry, rng):
    outputs, target = entry.draw(rng, 4, np.float32)
    weights, upstream = np.float32([1, 0, 2, 0]), np.float32([2, math.inf, -3, math.nan])
    _, expected = reference.value_and_grad(
        entry.loss, outputs, target, sample_weight=[2, 0, -6, 0], reduction="sum"
    )
    outputs[0][1] = math.nan

    def function(outputs, upstream):
        return pull_back(lambda x: wrap(entry.loss, "none")(x, target, weights), outputs, upstream)

    assert_trees_close(quick_jit(function)(outputs, upstream), expected)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("name", ["cross_entropy_3", "linear"])
def test_the_root_of_an_ignored_samples_loss(name, mapped, rng):
    entry = BY_NAME[name]
    (first, *layer), _ = entry.draw(rng, 3, np.float32)
    labels, kept = np.array([1, -100, 2]), np.array([0, 2])

    def roots(f, outputs, labels):
        if mapped:  # each mean is of one sample, and one of them is empty
            f = jax.vmap(f, ((0, *[None] * len(layer)), 0))
        return jnp.sqrt(f(outputs, labels)).sum()

    reduction = "mean" if mapped else "none"
    grads = jax.grad(roots, 1)(wrap(entry.loss, reduction), (first, *layer), labels)
    expected = in_float64(
        jax.grad(lambda *x: roots(formula(entry, reduction), *x)),
        (first[kept], *layer),
        labels[kept],
    )
    assert not grads[0][1].any()
    assert_trees_close((grads[0][kept], *grads[1:]), expected)


@pytest.mark.parametrize(
    ("dtype", "ignore_index", "labels", "is_masked"),
    [
        ("uint8", -100, [156, 0], [False, False]),
        ("uint8", 255, [255, 0], [True, False]),
        ("bool", 1, [1, 0], [True, False]),
        ("bool", -100, [1, 0], [False, False]),
        ("float16", -100, [-100, 0], [True, False]),
        ("bfloat16", 257, [256, 0], [False, False]),
        ("int32", 2**32, [0, 1], [False, False]),
    ],
)
def test_ignore_index_is_compared_by_value(dtype, ignore_index, labels, is_masked):
    f = wrap(fl.CrossEntropy(ignore_index=ignore_index), "none")
    labels = np.array(labels).astype(dtype)
    grad = pull_back(lambda x: f(x, labels), jnp.zeros((2, 300)), [math.inf] * 2)
    assert (grad == 0).all(1).tolist() == is_masked


@each(KINDS)
@pytest.mark.parametrize("empty", [{"sample_weight": np.zeros(3)}, {"normalizer": 0}], ids=str)
def test_an_empty_mean_takes_no_upstream_gradient(entry, empty, rng):
    outputs, target = entry.draw(rng, 3, np.float32)
    grads = quick_jit(jax.grad(lambda x: jnp.sqrt(wrap(entry.loss)(x, target, **empty))))(outputs)
    assert not any(np.any(grad) for grad in grads)


@pytest.mark.parametrize("target", [[0, 0], [[1.0, 0], [0.5, 0]]], ids=str)
def test_class_weights_can_empty_a_mean(target):
    f = wrap(fl.CrossEntropy(class_weight=[0, 1]))
    assert not jax.grad(lambda x: jnp.sqrt(f(x, target)))(jnp.eye(2)).any()


def test_masks_do_not_come_from_the_gradient():
    """A perfect prediction is not masked, so 0 times infinity is NaN there, as in JAX."""
    x, weights = jnp.array([0.0, 1, 1]), jnp.array([1, 1, 0])
    for reduction, upstream in [("none", [math.inf] * 3), ("sum", math.inf)]:
        f = wrap(fl.MSE(), reduction)
        grad = pull_back(lambda x, f=f: f(x, jnp.zeros(3), weights), x, upstream)
        np.testing.assert_array_equal(grad, [math.nan, math.inf, 0])


@each_reduction
@each(KINDS)
def test_a_masked_samples_tangent_adds_nothing(entry, reduction, rng):
    outputs, target = entry.draw(rng, 3, np.float32)
    tangents, weights = tuple(np.array(uneven(x)) for x in outputs), np.float32([1, 0, 2])

    def push(f):
        return lambda x, along: jax.jvp(lambda x: f(x, target, weights), (x,), (along,))

    expected = in_float64(push(formula(entry, reduction)), outputs, tangents)
    outputs[0][1] = tangents[0][1] = math.nan
    assert_trees_close(quick_jit(push(wrap(entry.loss, reduction)))(outputs, tangents), expected)


@each(KINDS)
def test_an_upstream_gradient_of_both_signs_takes_one_kernel_call(entry, rng, kernel_calls):
    outputs, target = entry.draw(rng, 6, np.float32)
    signs = np.float32([1, -2, 3, -4, 0, 5])

    def gradient(f):
        return jax.grad(lambda x: f(x, target) @ signs)

    grads = quick_jit(gradient(wrap(entry.loss, "none")))(outputs)
    assert_trees_close(grads, in_float64(gradient(formula(entry, "none")), outputs))
    assert len(kernel_calls) == 1


@pytest.mark.parametrize("members", [(0,), (1,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_jacobians_of_any_members_of_a_layer(members, rng):
    entry = BY_NAME["linear"]
    outputs, labels = entry.draw(rng, 2, np.float32)

    def jacobians(f):
        modes = [mode(lambda *x: f(x, labels), members) for mode in (jax.jacfwd, jax.jacrev)]
        return lambda *x: [mode(*x) for mode in modes]

    results = quick_jit(jacobians(wrap(entry.loss, "none")))(*outputs)
    assert_trees_close(results, in_float64(jacobians(formula(entry, "none")), *outputs))


@each(KINDS)
def test_a_derivative_by_the_upstream_gradient_or_the_tangent_is_a_first_one(entry, rng):
    """Learning each sample's weight through a step of the model needs it."""
    outputs, target = entry.draw(rng, 3, np.float32)
    weights = np.float32([1, 0, 2])

    def derivatives(f):
        def run(outputs):
            values, push = jax.linearize(lambda x: f(x, target, weights), outputs)

            def step_size(upstream):
                return sum((x**2).sum() for x in jax.linear_transpose(push, outputs)(upstream)[0])

            return jax.grad(step_size)(values), jax.grad(lambda x: (push(x) ** 2).sum())(outputs)

        return run

    results = quick_jit(derivatives(wrap(entry.loss, "none")))(outputs)
    assert_trees_close(results, in_float64(derivatives(formula(entry, "none")), outputs))


def test_integers_have_no_tangent():
    f, x, s = wrap(fl.HeteroscedasticNLL()), jnp.array([1, 3]), jnp.zeros(2)
    nothing = np.zeros(2, jax.dtypes.float0)
    assert jax.jvp(f, ((x, s), 0 * x), ((nothing, s + 1), nothing))[1] == (1 - 5) / 2
    assert jax.jvp(lambda x: f((x, s), 0 * s), (x,), (nothing,))[1] == 0


@each(KINDS)
def test_inside_a_condition_and_a_loop(entry, rng):
    outputs, target = entry.draw(rng, 3, np.float32)

    def derivatives(f):
        def total(x):
            return (f(x, target) ** 2).sum()

        def chosen(x, flag):
            return jax.lax.cond(flag, total, lambda x: 2 * total(x), x)

        def looped(x):
            return jax.lax.while_loop(lambda c: c < 2.5 * total(x), lambda c: c + total(x), 0.0)

        both_branches = jax.vmap(jax.grad(chosen), (None, 0))
        return lambda x: (both_branches(x, jnp.array([True, False])), with_tangent(looped)(x))

    results = quick_jit(derivatives(wrap(entry.loss, "none")))(outputs)
    assert_trees_close(results, in_float64(derivatives(formula(entry, "none")), outputs))


def scanned(function):
    return lambda x: jax.lax.scan(lambda total, _: (total + function(x), None), 0.0, length=2)[0]


def mapped(function):
    return lambda x: jax.vmap(function)(jnp.stack([x, x])).sum()


@pytest.mark.parametrize("between", [jax.jit, jax.checkpoint, scanned, mapped])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("member", [0, 1])
def test_a_third_derivative_is_refused(member, reduction, between, rng):
    outputs, labels = BY_NAME["linear"].draw(rng, 2, np.float32)

    def total(x):
        changed = tuple(x if p == member else y for p, y in enumerate(outputs))
        return wrap(fl.LinearCrossEntropy(), reduction)(changed, labels).sum()

    def reverse(f):
        return lambda x: jax.grad(f)(x).sum()

    def forward(f):
        return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]

    for outer in (reverse, forward):
        for inner in (reverse, forward):
            with pytest.raises(TypeError, match="no third derivative"):
                jax.jit(outer(forward(inner(between(total))))).lower(outputs[member])


@pytest.mark.parametrize("argument", [1, 2, 3])
def test_only_the_outputs_have_a_derivative(argument):
    f, arguments = wrap(fl.MSE()), (jnp.ones(2), jnp.zeros(2), jnp.ones(2), 2.0)
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(f, argument)(*arguments)
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.jacfwd(jax.grad(f), argument)(*arguments)


def compiled(function, *arguments):
    """The lines of the optimised program's entry."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return text[text.index("ENTRY") :].splitlines()[1:]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
def test_the_kernel_alone_touches_the_gradient(transform, dtype):
    function = transform(jax.value_and_grad(wrap(fl.CrossEntropy())))
    lines = compiled(function, jnp.ones((5, 7), dtype), jnp.zeros(5, int), jnp.ones(5))
    operations = [re.search(r" ([\w-]+)\(", line)[1] for line in lines if "[5,7]" in line]
    assert operations == ["parameter", "custom-call"]


def test_checkpoint_makes_no_gradient_on_the_way_forward():
    function = jax.value_and_grad(jax.checkpoint(wrap(fl.MSE())))
    lines = compiled(function, jnp.ones((5, 7)), jnp.zeros((5, 7)))
    results = [line.split("custom-call(")[0] for line in lines if "custom-call(" in line]
    assert sorted("[5,7]" in result for result in results) == [False, True]


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "program",
    [
        lambda f, x: f(x + jax.lax.stop_gradient(jax.grad(f)(x))),
        lambda f, x: f(x + 0.1 * jnp.sign(jax.grad(f)(x))),
        lambda f, x: jax.value_and_grad(f)(x)[0],
        lambda f, x: jax.vjp(f, x)[0],
    ],
    ids=["sharpness-aware", "adversarial", "value_and_grad", "vjp"],
)
def test_an_inner_gradient_that_needs_no_second_derivative(program, reduction, outer, rng):
    hidden, labels = jnp.asarray(rng.standard_normal((4, 3)), jnp.float32), jnp.arange(4)
    reduce = jnp.mean if reduction == "none" else lambda value: value

    def own(weight):
        return -jax.nn.log_softmax(hidden @ weight.T)[labels, labels].mean()

    def on_logits(weight):
        return reduce(wrap(fl.CrossEntropy(), reduction)(hidden @ weight.T, labels))

    def on_layer(weight):
        return reduce(wrap(fl.LinearCrossEntropy(), reduction)((hidden, weight), labels))

    weight = jnp.asarray(rng.standard_normal((2, 5, 3) if outer is jax.vmap else (5, 3)), "float32")
    expected, *found = (
        outer(jax.grad(lambda w, f=f: program(f, w)))(weight) for f in (own, on_logits, on_layer)
    )
    for grad in found:
        np.testing.assert_allclose(grad, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("narrow", ["bfloat16", "float16"])
def test_a_narrow_gradient_is_summed_before_it_is_rounded(narrow):
    f, target, zero = wrap(fl.MSE()), jnp.float32([100.3, -100]), jnp.zeros((), narrow)
    mesh = jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    over_devices = jax.shard_map(
        lambda p, y: jax.lax.psum(f(p, y), "a"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("a")),
        out_specs=jax.P(),
    )
    expected = (-2 * target.sum()).astype(narrow)
    assert jax.grad(lambda p: jax.vmap(f, (None, 0))(p, target).sum())(zero) == expected
    assert jax.grad(over_devices)(zero, target) == expected
    tangent = jax.jvp(lambda p: f(p, target), (jnp.zeros(2, narrow),), (jnp.ones(2, narrow),))[1]
    assert float(tangent) == pytest.approx(-float(target.sum()), rel=1e-6)


@pytest.mark.parametrize("target", [1e40, 1e-50])
def test_a_float32_gradient_meets_its_upstream_one_in_float64(target):
    with jax.enable_x64():
        distance = jax.grad(lambda p: jnp.sqrt(wrap(fl.MSE())(p, jnp.array([target]))))
        assert distance(jnp.zeros(1, "float32")) == -1
