"""How the value changes along the members' tangents, in plain JAX.

Every cast and every axis is spelled out, so that strict dtype and rank promotion allow it.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fusedloss.jax.call import Arrays, Call, over_items
from fusedloss.jax.masks import masked


def inner_product(call: Call, live: Any, *, grads: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The value's tangent. With `reduction="none"`, each sample must have its own gradient."""
    first = len(call.items)
    sample_axes = tuple(range(first, first + len(call.plan.samples)))
    parts = []
    for member in call.wrt:
        terms = _terms(call, member, grad=grads[member], tangent=tangents[member])
        terms = masked(terms, live)
        total = terms if call.reduction == "none" else jnp.sum(terms, sample_axes)
        parts.append(total.astype(call.value_dtype))
    return reduce(operator.add, parts)


def _terms(call: Call, member: int, *, grad: Any, tangent: Any) -> Any:
    """The product's sum over the core axes, with an axis for each of the items' and samples'."""
    # Transposed, this narrows a 16-bit gradient only after the upstream one has been applied.
    dtype = np.promote_types(_at_least_float32(grad.dtype), call.value_dtype)
    product = grad.astype(dtype) * tangent.astype(dtype)
    if member in call.layer:
        layer_axes = tuple(range(len(call.items), product.ndim))
        return jnp.sum(product, layer_axes).reshape(call.items + (1,) * len(call.plan.samples))
    placement = over_items(call.placement(member), product)
    return jnp.sum(product, placement.core_axes).reshape(placement.over_samples)


def with_own_gradients(
    call: Call, arrays: Arrays, tangents: Sequence[Any]
) -> tuple[Arrays, list[Any]]:
    """Repeats a broadcast member for each sample, whose gradients the kernel would add up."""
    members, tangents = list(arrays.members), list(tangents)
    for member in call.wrt:
        if call.plan.upstream_shape(member) is None:
            members[member] = _for_each_sample(call, member, members[member])
            tangents[member] = _for_each_sample(call, member, tangents[member])
    return arrays._replace(members=tuple(members)), tangents


def _for_each_sample(call: Call, member: int, x: Any) -> Any:
    """It widens first, so that the transpose adds up the samples before it narrows."""
    placement = over_items(call.placement(member), x)
    aligned = placement.align(x.astype(_at_least_float32(x.dtype)), jnp.moveaxis)
    items = x.shape[: len(call.items)]
    return jnp.broadcast_to(aligned, (*items, *call.plan.samples, *placement.core_shape))


def into_hidden(call: Call, arrays: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, list[Any]]:
    """The same value and tangent from a wider layer, in which only the hidden states move.

    The logits h Wᵀ + b move by dh Wᵀ + h dWᵀ + db. So do those of the layer [W, dW, db], when its
    hidden states [h, 0, 0] move by [dh, h, 1]. Their gradient is each sample's own.
    """
    count, dtype = len(call.items), call.value_dtype
    rows = max(call.placement(member).shape[0] for member in call.layer)

    def as_matrix(x: Any) -> Any:
        """A weight, or a bias as one column. An output that the weight does not feed gets zeros."""
        columns = x.shape[count + 1] if x.ndim > count + 1 else 1
        matrix = x.astype(dtype).reshape(*x.shape[: count + 1], columns)
        return jnp.pad(matrix, [*[(0, 0)] * count, (0, rows - x.shape[count]), (0, 0)])

    weight = call.layer[0]
    hidden = arrays.members[0].astype(dtype)
    columns = [as_matrix(arrays.members[weight])]
    states = [hidden]
    moves = [jnp.zeros_like(hidden) if tangents[0] is None else tangents[0].astype(dtype)]
    for member in call.layer:
        if tangents[member] is not None:
            move = (
                hidden if member == weight else jnp.ones_like(hidden, shape=(*hidden.shape[:-1], 1))
            )
            columns.append(as_matrix(tangents[member]))
            states.append(jnp.zeros_like(move))
            moves.append(move)

    members = list(arrays.members)
    members[0], members[weight] = _side_by_side(states), _side_by_side(columns)
    tangents = [None if member in call.layer else x for member, x in enumerate(tangents)]
    tangents[0] = _side_by_side(moves)
    return arrays._replace(members=tuple(members)), tangents


def jvp_where_given(
    function: Callable[[Any], Any], arguments: Any, tangents: Any
) -> tuple[Any, Any]:
    """`jax.jvp`, in which an argument whose tangent is None is a constant."""
    tree: Any
    leaves, tree = jax.tree.flatten(arguments)
    given = {place: x for place, x in enumerate(tree.flatten_up_to(tangents)) if x is not None}

    def of_moving(moving: dict[int, Any]) -> Any:
        return function(tree.unflatten([moving.get(place, x) for place, x in enumerate(leaves)]))

    results, moves = jax.jvp(of_moving, ({place: leaves[place] for place in given},), (given,))
    return results, moves


def _side_by_side(parts: Sequence[Any]) -> Any:
    """Joined along the last axis, and broadcast along the others."""
    shape = np.broadcast_shapes(*(x.shape[:-1] for x in parts))
    return jnp.concatenate([jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in parts], -1)


def _at_least_float32(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
