"""Second derivatives, against JAX's own of the same formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusedloss as fl
from fusedloss.jax import wrap
from tests.catalogue import BY_NAME
from tests.helpers import each
from tests.jax.formulas import (
    assert_trees_close,
    formula,
    in_float64,
    quick_jit,
    with_gradient,
    with_tangent,
)
from tests.losses.test_hvp import WITH, WITHOUT
from tests.losses.test_linear import layer_for

each_reduction = pytest.mark.parametrize("reduction", ["mean", "none"])
each_mode = [with_gradient, with_tangent]


def check(outer, inner, ours, theirs, *arguments):
    """The sine makes the upstream gradient depend on the outputs."""

    def twice(function):
        return outer(inner(lambda *x: jnp.sin(function(*x) / 8)))

    assert_trees_close(
        in_float64(twice(ours), *arguments), in_float64(twice(theirs), *arguments), 1e-10
    )


@each(WITH)
def test_every_loss(entry, rng):
    arguments = *entry.draw(rng, 3), np.array([0.5, 0, 2])
    check(with_tangent, with_gradient, wrap(entry.loss), formula(entry), *arguments)


@each([BY_NAME["heteroscedastic"], BY_NAME["linear"]])
@each_reduction
@pytest.mark.parametrize("outer", each_mode)
@pytest.mark.parametrize("inner", each_mode)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_every_order_with_shared_outputs(entry, reduction, outer, inner, is_mapped, rng):
    outputs, y = entry.draw(rng, (2, 3))
    is_layer = entry.name == "linear"
    outputs = outputs if is_layer else (outputs[0], np.array(0.3))
    functions = wrap(entry.loss, reduction), formula(entry, reduction)
    if is_mapped:
        functions = (jax.vmap(f, ((0, *[None] * (1 + is_layer)), 0)) for f in functions)
    check(outer, inner, *functions, outputs, y)


@each_reduction
@pytest.mark.parametrize("outer", each_mode)
@pytest.mark.parametrize("inner", each_mode)
def test_a_layer_with_an_offset_and_shared_outputs(reduction, outer, inner, rng):
    entry = BY_NAME["student_t"]
    (X, weight, bias, offset), y = layer_for(entry, rng, 4, 2)

    def theirs(layer, y):
        X, weight, bias, offset = layer
        return formula(entry, reduction)((X @ weight[0] + bias[0] + offset, *bias[1:]), y)

    ours = wrap(fl.Linear(entry.loss), reduction)
    check(outer, inner, ours, theirs, (X, weight[:1], bias, offset), y)


@pytest.mark.parametrize("between", [lambda f: f, jax.checkpoint, quick_jit])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_hessian(between, dtype):
    function = jax.hessian(lambda x: wrap(fl.CrossEntropy())(x, 0))
    hessian = between(function)(jnp.array([1, 3], dtype))
    expected = 0.1049935854 * np.array([[1, -1], [-1, 1]])
    assert_trees_close(hessian, expected, 2 * float(jnp.finfo(dtype).eps))


@each(WITHOUT)
@pytest.mark.parametrize("outer", each_mode)
@pytest.mark.parametrize("inner", each_mode)
def test_a_loss_with_no_hvp_is_refused(entry, outer, inner, rng):
    with pytest.raises(TypeError, match="no second derivative"):
        jax.jit(outer(inner(wrap(entry.loss)))).lower(*entry.draw(rng, 2, np.float32))
