"""What is known of a call when it is traced, and the arrays that travel beside it.

An *item* is what one step of `vmap` sees. Each `vmap` puts one axis in front of every array, of
length 1 where its items share that array.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fusedloss._core import calls
from fusedloss._core.arrays import stand_in
from fusedloss._core.loss import Loss
from fusedloss._core.plan import Placement, Plan, Shape
from fusedloss._core.teacher import teacher_members


class Arrays(NamedTuple):
    """The arguments of a loss. They may be JAX's arrays, NumPy's, or tangents."""

    members: tuple[Any, ...]  # those of the tuple of outputs, or the one array that holds them
    target: Any
    sample_weight: Any
    normalizer: Any


class ResultType(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    weak_type: bool = False


@dataclass(frozen=True, kw_only=True)
class Call:
    """A loss, the shapes that it is called on, and the gradients that are wanted."""

    loss: Loss
    reduction: str
    plan: Plan  # of one item
    value_dtype: np.dtype[Any]
    value_is_weak: bool
    # What JAX's own formula would promote to. A gradient is scaled and summed in at least this.
    promoted: np.dtype[Any]
    wrt: tuple[int, ...] = ()  # the members that are differentiated
    items: Shape = ()  # the length of each `vmap`, from the outermost
    # For each of those, whether its items have a layer, or a layer's gradient, of their own.
    apart: tuple[bool, ...] = ()

    def placement(self, member: int) -> Placement:
        placement = self.plan.outputs[member]
        assert placement is not None
        return placement

    @cached_property
    def layer(self) -> tuple[int, ...]:
        """The members that belong to no sample: a linear layer's weight and bias."""
        placements = enumerate(self.plan.outputs)
        return tuple(member for member, x in placements if x and x.over_samples is None)

    @property
    def differentiates_layer(self) -> bool:
        return any(member in self.layer for member in self.wrt)

    def moves_a_constant(self, tangents: Arrays) -> bool:
        """Whether there is a tangent for anything that gets no gradient."""
        teacher = tuple(tangents.members[member] for member in teacher_members(self.loss.spec))
        return bool(jax.tree.leaves(tangents._replace(members=teacher)))

    @property
    def value_type(self) -> ResultType:
        shape = (*self.items, *self.plan.samples) if self.reduction == "none" else self.items
        return ResultType(shape, self.value_dtype, self.value_is_weak)

    def grad_type(self, member: int) -> ResultType:
        """Each item has its own gradient, but items that share a layer add theirs up."""
        items, placement = self.items, self.placement(member)
        if member in self.layer:
            items = tuple(n if apart else 1 for n, apart in zip(items, self.apart, strict=True))
        dtype = max(jnp.dtype(placement.grad_dtype), self.promoted, key=lambda x: x.itemsize)
        return ResultType((*items, *placement.shape), dtype)

    def structured(self, members: Sequence[Any]) -> Any:
        """One array for each member, in the structure that the loss takes."""
        return tuple(members) if self.plan.is_tuple else members[0]

    def by_member(self, differentiated: Sequence[Any]) -> tuple[Any, ...]:
        """From one array for each of `wrt`, to an array or None for each member."""
        found = dict(zip(self.wrt, differentiated, strict=True))
        return tuple(found.get(member) for member in range(len(self.plan.outputs)))

    def batched(self, length: int, *, apart: bool) -> "Call":
        return replace(self, items=(length, *self.items), apart=(apart, *self.apart))

    def replanned(self, arrays: Arrays) -> "Call":
        """For members that have been given other shapes or dtypes."""
        item = jax.tree.map(lambda x: stand_in(x.shape[len(self.items) :], x.dtype), arrays)
        return replace(self, plan=_plan(self.loss, item, self.plan.is_tuple))


def over_items(placement: Placement, array: Any) -> Placement:
    """How an array with items in front lies over the items and their samples."""
    assert placement.over_samples is not None
    count = array.ndim - len(placement.shape)
    return placement._replace(
        shape=array.shape,
        core_axes=tuple(axis + count for axis in placement.core_axes),
        over_samples=(*array.shape[:count], *placement.over_samples),
    )


def describe(loss: Loss, arrays: Arrays, *, reduction: str, is_tuple: bool) -> Call:
    """Checks the shapes and dtypes of a call outside `vmap`, or of one item."""
    if arrays.target is None:
        raise TypeError("target must be an array, not None")
    plan = _plan(loss, jax.tree.map(lambda x: stand_in(x.shape, x.dtype), arrays), is_tuple)
    if arrays.normalizer is not None:
        _check_normalizer(arrays.normalizer, reduction)

    # A weakly typed array stands for Python numbers. It does not promote, whatever its shape.
    promoting = [x for x in arrays.members if x is not None]
    if jnp.issubdtype(arrays.target.dtype, jnp.floating) and not loss.spec.target.classifies:
        promoting.append(arrays.target)
    is_weak = all(x.weak_type for x in promoting)
    narrowed = _plan(loss, jax.tree.map(_without_promotion, arrays), is_tuple)
    return Call(
        loss=loss,
        reduction=reduction,
        plan=plan,
        value_dtype=jax.dtypes.canonicalize_dtype("float64" if is_weak else narrowed.value_dtype),
        value_is_weak=is_weak,
        promoted=_promoted(promoting),
    )


def _plan(loss: Loss, stand_ins: Arrays, is_tuple: bool) -> Plan:
    outputs = stand_ins.members if is_tuple else stand_ins.members[0]
    return calls.plan(loss, outputs, stand_ins.target, sample_weight=stand_ins.sample_weight)


def _promoted(arrays: Sequence[jax.Array]) -> np.dtype[Any]:
    """Written out, since strict promotion would refuse to answer."""
    floats = {x.dtype for x in arrays if not x.weak_type and jnp.issubdtype(x.dtype, jnp.floating)}
    if len(floats) > 1:
        floats.add(np.dtype(np.float32))  # for the two types of 16 bits
    return max(floats, key=lambda x: x.itemsize, default=np.dtype(np.float16))


def _without_promotion(x: jax.Array) -> Any:
    return stand_in(x.shape, np.float32 if x.weak_type else x.dtype)


def _check_normalizer(normalizer: jax.Array, reduction: str) -> None:
    if reduction != "mean":
        raise ValueError("normalizer applies only to reduction='mean'")
    if normalizer.ndim or jnp.iscomplexobj(normalizer):
        raise TypeError(
            f"normalizer must be a real number, but it has shape {normalizer.shape} and dtype "
            f"{normalizer.dtype}"
        )
