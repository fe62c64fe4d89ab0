"""Keeps an infinite upstream gradient, or a NaN tangent, away from the samples that are masked."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from fusedloss.jax.call import Arrays, Call, ResultType, over_items
from fusedloss.jax.hooks import Operation


def live_samples(call: Call, arrays: Arrays, value: Any) -> Any:
    """Booleans that broadcast to the items and their samples, or None if nothing can be masked.

    It is `calls.live_samples` in JAX, so that XLA drops it where the upstream gradient is a finite
    constant. A mean with nothing to divide by masks all of its samples.
    """
    plan, ignore_index = call.plan, call.loss.spec.target.ignore_index
    tests = []
    if plan.sample_weight:
        weight = arrays.sample_weight
        tests.append(
            weight.astype(bool).reshape(over_items(plan.sample_weight, weight).aligned_shape)
        )
    if plan.target and not plan.target.core_axes and ignore_index is not None:
        labels = arrays.target.reshape(over_items(plan.target, arrays.target).aligned_shape)
        if _can_hold(labels.dtype, ignore_index):
            tests.append(labels != np.array(ignore_index, labels.dtype))
    if arrays.normalizer is not None:
        tests.append(_is_not_zero(arrays.normalizer, len(plan.samples)))
    elif call.reduction == "mean" and call.loss.spec.has_weightless_class:
        # Such classes can empty a mean. It is 0 then, and otherwise only if a loss underflows.
        tests.append(_is_not_zero(value, len(plan.samples)))
    return reduce(jnp.logical_and, tests) if tests else None


def _is_not_zero(for_each_item: Any, sample_ndim: int) -> Any:
    return for_each_item.astype(bool).reshape(for_each_item.shape + (1,) * sample_ndim)


def _can_hold(dtype: np.dtype[Any], number: int) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.array(number).astype(dtype).item() == number)


def masked(terms: Any, live: Any) -> Any:
    """Terms of a tangent, with 0 for each that has no live sample. A term may be several's sum."""
    if live is None:
        return terms
    summed_axes = tuple(axis for axis, n in enumerate(terms.shape) if n != live.shape[axis] != 1)
    return _Mask()((terms, jnp.any(live, summed_axes, keepdims=True)))[0]


@dataclass(frozen=True)
class _Mask(Operation):
    """`where(live, x, 0)`, for an x that has been or will be multiplied by a gradient.

    That gradient is 0 in a masked sample, so a finite x can stay. For the constant 1 that `grad`
    starts from, XLA then folds the mask and the product away, and saves a pass over the gradient.
    JAX could not transpose the test for finiteness, so this is an operation of its own.
    """

    def result_types(self, arguments: Any) -> list[ResultType]:
        x, live = arguments
        return [ResultType(np.broadcast_shapes(x.shape, live.shape), x.dtype)]

    def compute(self, arguments: Any) -> list[Any]:
        x, live = arguments
        return [jnp.where(jnp.isfinite(x) | live, x, 0)]

    def batched(self, length: int, is_mapped: Any) -> Operation:
        return self

    def jvp(self, arguments: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        return self(arguments), self((tangents[0], arguments[1]))

    def transpose(self, arguments: Any, cotangents: list[Any]) -> Any:
        return self((cotangents[0], arguments[1]))[0], None
