"""The one JAX primitive of this package, and every use of JAX's unstable interfaces.

`custom_jvp`, `custom_vjp` and `custom_vmap` cannot do this job. Their rules are fixed before any
transform runs, but how a layer is best differentiated depends on the `vmap` inside `grad`. Only
a primitive can have a rule for transposition beside one for forward mode, and only a primitive can
tell `shard_map` that its results vary over the mesh. JAX's guide "JAX Internals: primitives"
describes the tables of rules that are filled in here. It leaves out two of these hooks:

- `xla.apply_primitive` runs a primitive outside `jit`, as JAX's own are run, with a cache.
- `pe.dce_rules` lets `checkpoint` drop a gradient from the forward pass, where nothing reads it.

Nothing is imported from `jax._src`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe

from fusedloss.jax import sharding
from fusedloss.jax.call import ResultType


class Operation:
    """A function from a pytree of arrays to a list of arrays, with its own rules.

    A subclass is hashable. Among tangents and cotangents, None stands for zero.
    """

    def __call__(self, arguments: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(arguments)
        return list(_primitive.bind(*sharding.alike(leaves), operation=self, tree=tree))

    def result_types(self, arguments: Any) -> list[ResultType]:
        raise NotImplementedError

    def compute(self, arguments: Any) -> list[Any]:
        """The results, from JAX functions that need no rules of their own."""
        raise NotImplementedError

    def batched(self, length: int, is_mapped: Any) -> "Operation":
        """The same for a new first axis, which has length 1 in an argument that is not mapped."""
        raise NotImplementedError

    def jvp(self, arguments: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        """The results and their tangents."""
        raise NotImplementedError

    def transpose(self, arguments: Any, cotangents: list[Any]) -> Any:
        """The cotangents of the linear arguments, in the structure of `arguments`.

        A cotangent is summed afterwards along the axes where its argument has length 1.
        """
        raise NotImplementedError

    def pruned(self, is_used: list[bool]) -> tuple["Operation", list[bool]]:
        """An operation that gives at least the used results, and which results it gives."""
        return self, [True] * len(is_used)


def _abstract_eval(*avals: Any, operation: Operation, tree: Any) -> list[Any]:
    mesh = sharding.mesh_of(avals)
    return [
        jax.core.ShapedArray(
            *result,
            sharding=jax.NamedSharding(mesh, jax.P()),  # type: ignore[no-untyped-call]
            manual_axis_type=avals[0].manual_axis_type,
        )
        for result in operation.result_types(tree.unflatten(avals))
    ]


def _compute(*leaves: Any, operation: Operation, tree: Any) -> list[Any]:
    return operation.compute(tree.unflatten(leaves))


def _batch(
    leaves: Sequence[Any], axes: Sequence[int | None], *, operation: Operation, tree: Any
) -> tuple[list[Any], list[int]]:
    is_mapped = [axis is not None for axis in axes]
    leaves = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(leaves, axes, strict=True)
    ]
    mapped = leaves[is_mapped.index(True)]
    results = operation.batched(len(mapped), tree.unflatten(is_mapped))(tree.unflatten(leaves))
    return [sharding.split_like_items(x, mapped) for x in results], [0] * len(results)


def _or_none(tangents: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) else x for x in tangents]


def _jvp(
    leaves: Sequence[Any], tangents: Sequence[Any], *, operation: Operation, tree: Any
) -> tuple[list[Any], list[Any]]:
    results, moves = operation.jvp(tree.unflatten(leaves), tree.unflatten(_or_none(tangents)))
    pairs = zip(results, moves, strict=True)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) if y is None else y for x, y in pairs]


def _transpose(
    cotangents: Sequence[Any], *leaves: Any, operation: Operation, tree: Any
) -> list[Any]:
    given = _or_none(cotangents)
    if all(x is None for x in given):
        return [None] * len(leaves)
    found = tree.flatten_up_to(operation.transpose(tree.unflatten(leaves), given))
    return [
        summed_to(cotangent, x.aval) if ad.is_undefined_primal(x) else None  # type: ignore[no-untyped-call]
        for x, cotangent in zip(leaves, found, strict=True)
    ]


def summed_to(x: Any, aval: Any) -> Any:
    axes = tuple(axis for axis, n in enumerate(aval.shape) if n != x.shape[axis])
    return (jnp.sum(x, axes, keepdims=True) if axes else x).astype(aval.dtype)


def _prune(is_used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(is_used):
        return [False] * len(equation.invars), None
    operation, is_kept = equation.params["operation"].pruned(is_used)
    results = [x for x, kept in zip(equation.outvars, is_kept, strict=True) if kept]
    params = {**equation.params, "operation": operation}
    return [True] * len(equation.invars), equation.replace(outvars=results, params=params)


_primitive: Any = Primitive("fusedloss")
_primitive.multiple_results = True
_primitive.def_impl(partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, mlir.lower_fun(_compute), platform="cpu")
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
pe.dce_rules[_primitive] = _prune
