"""Many items in one kernel call.

The items' axes become further axes of the samples, and the kernel gives each sample's loss. An
item's mean is their sum over its own denominator, whose inverse reaches the gradient as an upstream
one.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from fusedloss._core import calls
from fusedloss._core.arrays import Array, lined_up
from fusedloss._core.plan import Placement
from fusedloss.jax.buffers import Buffers, call_kernel
from fusedloss.jax.call import Call, over_items

# A kernel scales all of a call's weights alike, so those of its items must not be too far apart.
_WIDEST_DENOMINATOR = 2.0**200
# Under a smaller denominator, weighted losses can underflow although their mean does not.
_SMALL_DENOMINATOR = 2.0**-20


def evaluate_together(call: Call, group: Buffers) -> Array:
    """Fills in the results, but for the items at the edge of the range, where it returns True.

    Those need a call of their own, whose totals have a wider range. They have added nothing to a
    layer's gradient.
    """
    joined = as_one_call(call, group)
    evaluate = {"mean": _means, "sum": _sums, "none": _losses}[call.reduction]
    is_left_out = evaluate(call, group, joined)
    _add_up_first_gradient(call, group, joined)
    return np.asarray(is_left_out)


def _losses(call: Call, group: Buffers, joined: Buffers) -> Any:
    losses = call_kernel(call, joined, "none")
    if group.value is not None:
        group.value[...] = losses
    return False


def _sums(call: Call, group: Buffers, joined: Buffers) -> Any:
    losses = call_kernel(call, joined, "none")
    if group.value is None:
        return False
    group.value[...] = sums = losses.sum(_sample_axes(call), np.float64)
    return ~np.isfinite(sums)


def _means(call: Call, group: Buffers, joined: Buffers) -> Any:
    denominators, is_empty = _denominators(call, group, joined)
    is_ordinary = (denominators > 1 / _WIDEST_DENOMINATOR) & (denominators < _WIDEST_DENOMINATOR)
    is_extreme = ~(is_ordinary | is_empty)
    inverses = np.where(is_ordinary, 1 / denominators, 0)
    if group.value is None:
        joined = _without(joined, ~is_ordinary, ndim=_ndim(call))
        call_kernel(call, joined._replace(upstream=inverses * group.upstream), "sum")
        return is_extreme

    # An empty item is still checked, as it is outside `vmap`, and its results are 0 afterwards.
    joined = _without(joined, is_extreme, ndim=_ndim(call))
    losses = call_kernel(call, joined._replace(upstream=inverses if call.wrt else None), "none")
    sums = losses.sum(_sample_axes(call), np.float64)
    group.value[...] = np.where(is_ordinary, sums / denominators, 0)
    if np.count_nonzero(is_empty):
        _clear_gradients(call, group, joined, is_empty)

    limits = np.finfo(losses.dtype)
    underflowed = (denominators < _SMALL_DENOMINATOR) & (abs(sums) < limits.tiny / limits.eps**2)
    return is_extreme | (is_ordinary & (underflowed | ~np.isfinite(sums)))


def _denominators(call: Call, group: Buffers, joined: Buffers) -> tuple[Array, Array]:
    """Each item's, and whether it is 0."""
    if group.normalizer is not None:
        denominators = group.normalizer.astype(np.float64)
    elif joined.sample_weight is None and call.loss.spec.target.kind != "class":
        items = group.target.shape[: call.apart.count(False)]
        denominators = np.full(items, float(call.plan.sample_count))
    else:
        outputs, axes = call.structured(joined.members), _sample_axes(call)
        weights = calls.sample_weights(
            call.loss, outputs, joined.target, sample_weight=joined.sample_weight
        )
        denominators = weights.sum(axes)
        if np.count_nonzero(denominators) < denominators.size:
            # On XLA's threads a subnormal number compares equal to 0, so this reads the bits.
            return denominators, np.count_nonzero(weights.view(np.int64), axes) == 0
    return denominators, denominators == 0


def _without(joined: Buffers, is_masked: Array, *, ndim: int) -> Buffers:
    """With a weight of 0 for every sample of these items."""
    if not np.count_nonzero(is_masked):
        return joined
    weight = 1.0 if joined.sample_weight is None else joined.sample_weight
    return joined._replace(sample_weight=np.where(lined_up(is_masked, ndim), 0, weight))


def _clear_gradients(call: Call, group: Buffers, joined: Buffers, is_empty: Array) -> None:
    """An upstream gradient of 0 leaves a NaN where an output is one."""
    for member in call.wrt:
        is_repeated = member == 0 and _repeats_first_member(call)
        (joined if is_repeated else group).grads[member][is_empty] = 0


def _ndim(call: Call) -> int:
    return call.apart.count(False) + len(call.plan.samples)


def as_one_call(call: Call, group: Buffers) -> Buffers:
    """The arguments of one call, whose samples are those of all the items."""
    plan = call.plan
    class_axis: Any = call.loss.spec.options.get("axis", -1)

    def join(x: Any, placement: Placement | None) -> Any:
        if x is None or placement is None or placement.over_samples is None:
            return x
        if class_axis == -1 and _is_aligned(placement):
            return x
        aligned = over_items(placement, x).align(x)
        return np.moveaxis(aligned, -1, class_axis) if placement.core_axes else aligned

    members = list(map(join, group.members, plan.outputs))
    grads = list(map(join, group.grads, plan.outputs))
    target = join(group.target, plan.target)
    if _repeats_first_member(call):
        members[0] = np.broadcast_to(members[0], (*target.shape, *call.placement(0).core_shape))
        grads[0] = None if grads[0] is None else np.empty(members[0].shape)
    return group._replace(
        members=tuple(members),
        target=target,
        sample_weight=join(group.sample_weight, plan.sample_weight),
        normalizer=None,
        grads=tuple(grads),
    )


@lru_cache(maxsize=256)
def _is_aligned(placement: Placement) -> bool:
    ndim = len(placement.shape)
    core_is_last = placement.core_axes in ((), (ndim - 1,))
    return core_is_last and placement.shape == placement.aligned_shape


def _repeats_first_member(call: Call) -> bool:
    """A kernel takes one first member for all of the samples, but not one for each item."""
    return call.placement(0).over_samples != call.plan.samples


def _add_up_first_gradient(call: Call, group: Buffers, joined: Buffers) -> None:
    """Undoes the broadcasting of the first member in `as_one_call`."""
    grad = group.grads[0]
    if grad is not None and _repeats_first_member(call):
        axes = _sample_axes(call)
        grad[...] = joined.grads[0].sum(axes).reshape(grad.shape)


def _sample_axes(call: Call) -> tuple[int, ...]:
    first = call.apart.count(False)
    return tuple(range(first, first + len(call.plan.samples)))
