"""The items of `vmap`, in one kernel call for each layer, and so in one if there is no layer."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from fusedloss._core.arrays import Array
from fusedloss.jax.buffers import Buffers, evaluate_item
from fusedloss.jax.call import Call
from fusedloss.jax.together import evaluate_together


@np.errstate(all="ignore")
def evaluate_items(call: Call, buffers: Buffers) -> None:
    """Fills in the results."""
    evaluate = evaluate_item if all(call.apart) else _evaluate_group
    for group in groups_of(call, buffers):
        evaluate(call, group)


def groups_of(call: Call, buffers: Buffers) -> Iterator[Buffers]:
    """The items that share each layer. It has no axes for them, and all else has them in full."""
    outer_axes = [axis for axis, apart in enumerate(call.apart) if apart]
    outer_shape = tuple(call.items[axis] for axis in outer_axes)
    count, layer = len(call.items), call.layer

    def outer_axes_first(x: Array) -> Array:
        x = _broadcast(x, (*call.items, *x.shape[count:]))
        return np.moveaxis(x, outer_axes, range(len(outer_axes))) if outer_axes else x

    def outer_axes_only(x: Array) -> Array:
        index = tuple(slice(None) if apart else 0 for apart in call.apart)
        return _broadcast(x[index], (*outer_shape, *x.shape[count:]))

    ready = _map(buffers, layer, for_layer=outer_axes_only, for_others=outer_axes_first)
    if not outer_axes:
        yield ready
        return
    leaves, tree = jax.tree.flatten(ready)
    for index in np.ndindex(outer_shape):
        yield jax.tree.unflatten(tree, [x[(*index, ...)] for x in leaves])


def _map(
    buffers: Buffers,
    layer: tuple[int, ...],
    *,
    for_layer: Callable[[Array], Array],
    for_others: Callable[[Array], Array],
) -> Buffers:
    """Applies one function to the layer and its gradients, and another to the other arrays."""

    def by_member(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            None if x is None else for_layer(x) if member in layer else for_others(x)
            for member, x in enumerate(arrays)
        )

    members, *others, grads = buffers
    return Buffers._make((by_member(members), *jax.tree.map(for_others, others), by_member(grads)))


def _broadcast(x: Array, shape: tuple[int, ...]) -> Array:
    """A result has its shape already, and stays writable."""
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _evaluate_group(call: Call, group: Buffers) -> None:
    is_left_out = evaluate_together(call, group)
    if np.count_nonzero(is_left_out):
        for index in np.argwhere(is_left_out):
            _evaluate_alone(call, group, (*index, ...))


def _evaluate_alone(call: Call, group: Buffers, index: tuple[Any, ...]) -> None:
    """One item, whose share of the layer's gradient is added to that of the others."""
    item = _map(group, call.layer, for_layer=lambda x: x, for_others=lambda x: x[index])
    shared = [member for member in call.wrt if member in call.layer]
    grads = [np.empty_like(x) if member in shared else x for member, x in enumerate(item.grads)]
    evaluate_item(call, item._replace(grads=tuple(grads)))
    for member in shared:
        group.grads[member][...] += grads[member]
