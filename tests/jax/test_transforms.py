"""Every loss under every transform, and under pairs of them, against JAX's own formula in float64.

A transform maps one function of `((own, layer), data)` to another. `own` holds the outputs that
belong to samples, `layer` those that all samples share, and `data` the target and the weights.
"""

import itertools
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from fusedloss.jax import wrap
from tests.catalogue import ALL, BY_NAME
from tests.helpers import each
from tests.jax.formulas import (
    REDUCTIONS,
    assert_trees_close,
    formula,
    in_float64,
    mesh,
    quick_jit,
    with_gradient,
    with_tangent,
)

MAPPED = ((0, None), 0)


def vmap(function):
    return jax.vmap(function, MAPPED)


def scan(function):
    def run(outputs, data):
        own, layer = outputs
        return jax.lax.scan(lambda _, x: (None, function((x[0], layer), x[1])), None, (own, data))[
            1
        ]

    return run


def shard_map(function, check_vma):
    def on_device(outputs, data):
        own, layer = outputs
        own, data = jax.tree.map(lambda x: x[0], (own, data))
        return jax.tree.map(lambda x: x[None], function((own, layer), data))

    return jax.shard_map(
        on_device,
        mesh=mesh(AxisType.Auto),
        in_specs=((P("devices"), P()), P("devices")),
        out_specs=P("devices"),
        check_vma=check_vma,
    )


def grad(function):
    def run(outputs, data):
        # Each device keeps its own gradient of the layer, as each item of `vmap` does.
        own, layer = outputs
        axes = tuple(jax.typeof(own[0]).manual_axis_type.varying)
        layer = [
            x if jax.typeof(x).manual_axis_type.varying else jax.lax.pcast(x, axes, to="varying")
            for x in layer
        ]
        return with_gradient(function)((own, tuple(layer)), data)

    return run


def sharded(function, axis_type):
    """Splits the samples over the devices."""
    is_explicit = axis_type == AxisType.Explicit
    place = jax.sharding.reshard if is_explicit else jax.lax.with_sharding_constraint

    def run(outputs, data):
        own, layer = outputs
        items = [None] * (data[1].ndim - 1)
        split = jax.NamedSharding(mesh(axis_type), P(*items, "devices"))
        return function((place(own, split), layer), place(data, split))

    return run


def within(*modes):
    def transform(function):
        def run(*arguments):
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode())
                return function(*arguments)

        return run

    return transform


class Transform(NamedTuple):
    apply: Callable
    meaning: Callable | None = None  # a plain transform with the same results, if they change
    uses_devices: bool = False


TRANSFORMS = {
    "`jit`": Transform(jax.jit),
    "`grad`": Transform(grad, grad),
    "`jvp`": Transform(with_tangent, with_tangent),
    "`vmap`": Transform(vmap, vmap),
    "`scan`": Transform(scan, vmap),
    "`checkpoint`": Transform(jax.checkpoint),
    "`shard_map`": Transform(partial(shard_map, check_vma=True), vmap, True),
    "`shard_map`, `check_vma=False`": Transform(partial(shard_map, check_vma=False), vmap, True),
    "`pmap`": Transform(partial(jax.pmap, in_axes=MAPPED), vmap, True),
    "sharded, automatic mesh": Transform(partial(sharded, axis_type=AxisType.Auto), None, True),
    "sharded, explicit mesh": Transform(partial(sharded, axis_type=AxisType.Explicit), None, True),
    "`disable_jit`": Transform(within(jax.disable_jit)),
    "64-bit mode": Transform(within(partial(jax.enable_x64, True))),
    "strict promotion": Transform(
        within(
            partial(jax.numpy_dtype_promotion, "strict"), partial(jax.numpy_rank_promotion, "raise")
        )
    ),
}
DERIVATIVES = {"`grad`", "`jvp`"}
MODES = {"`disable_jit`", "64-bit mode", "strict promotion"}


def compose(transforms, function):
    for transform in reversed(transforms):
        function = transform(function)
    return function


def every_reduction(make):
    def function(outputs, data):
        own, layer = outputs
        return [make(reduction)((*own, *layer), *data) for reduction in REDUCTIONS]

    return function


@cache
def draw(name, depth):
    """For `depth` axes of two items, each of four samples. Some samples are masked."""
    entry, rng, shape = BY_NAME[name], np.random.default_rng(depth), (2,) * depth + (4,)
    outputs, target = entry.draw(rng, shape, np.float32)
    weights = rng.uniform(0.5, 2, shape).astype(np.float32)
    weights.flat[1] = 0
    if target.dtype.kind == "i":
        target = target.astype(np.int32)
        target.flat[-1] = -100
    count = 1 if name == "linear" else len(outputs)
    return (outputs[:count], outputs[count:]), (target, weights)


@cache
def expected(name, meanings):
    function = compose(meanings, every_reduction(partial(formula, BY_NAME[name])))
    return in_float64(function, *draw(name, meanings.count(vmap)))


def run(name, chain, jit=quick_jit):
    """Checks the transforms of `chain`, from the outermost. If none is a derivative, adds one."""
    modes = list(itertools.takewhile(MODES.__contains__, chain))
    if not DERIVATIVES & set(chain):
        chain = [*modes, "`grad`", *chain[len(modes) :]]
    transforms = [TRANSFORMS[key] for key in chain]
    meanings = tuple(transform.meaning for transform in transforms if transform.meaning)
    arguments, tolerance = draw(name, meanings.count(vmap)), 2e-5
    if "64-bit mode" in modes:
        arguments = jax.tree.map(lambda x: x.astype(f"{x.dtype.kind}8"), arguments)
        tolerance = 1e-11

    function = every_reduction(partial(wrap, BY_NAME[name].loss))
    steps = [transform.apply for transform in transforms]
    steps.insert(len(modes), jit)
    with jax.set_mesh(mesh(AxisType.Explicit) if "sharded, explicit mesh" in chain else None):
        results = compose(steps, function)(*arguments)
    assert_trees_close(results, expected(name, meanings), tolerance)


@pytest.mark.parametrize("transform", TRANSFORMS)
@each(ALL)
def test_every_loss_under_every_transform(entry, transform, kernel_calls):
    run(entry.name, [transform])
    assert len(kernel_calls) >= len(REDUCTIONS)
    if transform == "`vmap`":
        # A layer that the items share takes one call forwards and one backwards.
        assert len(kernel_calls) == len(REDUCTIONS) * (2 if entry.name == "linear" else 1)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["mse", "linear"])
def test_every_transform_outside_jit(name, transform):
    run(name, [transform], jit=lambda function: function)


def can_nest(outer, inner):
    """Two devices serve one of them, and a second derivative has a test of its own."""
    both_use_devices = TRANSFORMS[outer].uses_devices and TRANSFORMS[inner].uses_devices
    return not both_use_devices and not {outer, inner} <= DERIVATIVES


PAIRS = [pair for pair in itertools.product(TRANSFORMS, repeat=2) if can_nest(*pair)]


# The layer has rules of its own, so it meets every pair. The other losses take turns.
OTHERS = itertools.cycle(entry.name for entry in ALL if entry.name != "linear")
CASES = [(name, *pair) for pair in PAIRS for name in ("linear", next(OTHERS))]


@pytest.mark.parametrize(("name", "outer", "inner"), CASES)
def test_pairs_of_transforms(name, outer, inner):
    run(name, [outer, inner])


def logits_to_loss(logits):
    return wrap(BY_NAME["cross_entropy_3"].loss)(logits, np.array([0, 2]))


REFUSED = {
    "a third derivative": (jax.jacfwd(jax.hessian(logits_to_loss)), TypeError, "no third"),
    "`jax.export`": (jax.export.export(jax.jit(logits_to_loss)), Exception, "host_callbacks"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused(name):
    function, error, message = REFUSED[name]
    with pytest.raises(error, match=message):
        function(jnp.zeros((2, 3)))


def test_the_manuals_table_is_the_tested_one():
    page = (Path(__file__).parents[2] / "docs/jax.md").read_text()
    rows = re.findall(r"^\| (.+?) \| (our kernel|refused) \|", page, re.MULTILINE)
    assert dict(rows) == dict.fromkeys(TRANSFORMS, "our kernel") | dict.fromkeys(REFUSED, "refused")
