"""The checked arguments of a Hessian product."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fusedloss._core import calls
from fusedloss._core.arrays import Array, as_array, lined_up
from fusedloss._core.loss import Loss
from fusedloss._core.plan import Plan


class Request(NamedTuple):
    loss: Loss
    plan: Plan
    members: tuple[Any, ...]  # of the outputs, or the one array that holds them
    vector: tuple[Array | None, ...]  # None is zeros
    target: Any
    sample_weight: Any
    reduction: str
    normalizer: Any
    upstream: Any
    wrt: Sequence[int]

    @property
    def outputs(self) -> Any:
        return self.members if self.plan.is_tuple else self.members[0]

    def flat(self, per_sample: Any, name: str) -> Array | None:
        """An array with a number for each sample, or for some of their axes, as one vector."""
        if per_sample is None:
            return None
        samples = self.plan.samples
        return np.broadcast_to(lined_up(as_array(per_sample, name), len(samples)), samples).ravel()

    def flat_target(self) -> Array:
        """A number or a row for each sample."""
        placement = self.plan.target
        assert placement is not None
        aligned = placement.align(as_array(self.target, "target"))
        return np.asarray(aligned.reshape(-1, *placement.core_shape))

    def denominator(self) -> Fraction:
        """It also checks the weights, a class target and the normalizer."""
        found = calls.weigh(self.loss, self.outputs, self.target, sample_weight=self.sample_weight)
        if self.normalizer is None:
            return found.exact_weight if self.reduction == "mean" else Fraction(1)
        if self.reduction != "mean":
            raise ValueError("normalizer applies only to reduction='mean'")
        if not 0 <= self.normalizer < np.inf:
            raise ValueError(f"normalizer must be finite and not negative, not {self.normalizer}")
        is_exact = isinstance(self.normalizer, Fraction)
        return Fraction(self.normalizer if is_exact else float(self.normalizer))

    def as_gradient(self, product: Array, member: int) -> Array:
        """In the shape and dtype of that member's gradient."""
        placement = self.plan.outputs[member]
        assert placement is not None
        is_narrow = placement.grad_dtype == "bfloat16"
        dtype = self.members[member].dtype if is_narrow else np.dtype(placement.grad_dtype)
        # NumPy cannot round to a tensor's bfloat16, so that is left to the framework.
        return product.reshape(placement.shape).astype("f4" if dtype.names else dtype, copy=False)


def checked_members(wrt: Any, count: int) -> Sequence[int]:
    if wrt is None:
        return range(count)
    members = list(wrt) if isinstance(wrt, Iterable) else None
    if members is None or not all(
        isinstance(x, int | np.integer) and 0 <= x < count for x in members
    ):
        raise (TypeError if members is None else ValueError)(
            f"wrt must be a tuple of positions in the tuple of outputs, but it is {wrt!r}"
        )
    return members


def checked_vector(vector: Any, layout: Plan) -> tuple[Array | None, ...]:
    """An array or None for each member, in that member's shape."""
    count = len(layout.outputs)
    if layout.is_tuple and not (isinstance(vector, tuple) and len(vector) == count):
        raise TypeError(f"vector must be a tuple of {count} arrays, like the outputs")
    if not layout.is_tuple and isinstance(vector, tuple) and layout.packed:
        raise TypeError("vector must be one array, like the outputs")
    arrays: list[Array | None] = []
    for member, given in enumerate(vector if layout.is_tuple else (vector,)):
        name, placement = (
            f"vector[{member}]" if layout.is_tuple else "vector",
            layout.outputs[member],
        )
        if given is None:
            arrays.append(None)
            continue
        if placement is None:
            raise ValueError(f"{name} must be None, as outputs[{member}] is")
        array = as_array(given, name)
        axes = array.ndim + len(placement.shape)
        if (*array.shape, *[1] * axes)[:axes] != (*placement.shape, *[1] * axes)[:axes]:
            raise ValueError(
                f"{name} has shape {array.shape}, but its output has shape {placement.shape}"
            )
        arrays.append(array.reshape(placement.shape))
    return tuple(arrays)
