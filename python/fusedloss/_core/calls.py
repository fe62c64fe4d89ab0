"""How adapters and estimators call a loss. With `loss.spec`, this is all that they know of it.

`threads` is 0 for the pool's own count. Any other count is a limit, and prefers torch's threads.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedloss._core.arrays import Array, as_array
from fusedloss._core.loss import Declared, Loss
from fusedloss._core.plan import Plan, make_plan
from fusedloss._core.totals import Totals


def check_loss(loss: Any, reduction: Any = "mean") -> None:
    """Checks the arguments that the front ends have in common."""
    if not isinstance(loss, Loss):
        raise TypeError(f"loss must be a fusedloss loss such as fusedloss.MSE(), not {loss!r}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def plan(loss: Loss, outputs: Any, target: Any = None, sample_weight: Any = None) -> Plan:
    """Checks the structure, shapes and dtypes of a call, as the call itself would.

    It reads no element, so `arrays.stand_in` can take any array's place. A Python number stays one,
    since it never promotes. With no target, the outputs alone give the samples.
    """
    return make_plan(loss._kernel, outputs, target, sample_weight)


def evaluate(
    loss: Loss,
    outputs: Any,
    target: Any,
    *,
    sample_weight: Any = None,
    reduction: str = "mean",
    normalizer: Any = None,
    wrt: Sequence[int] | None = None,
    out: Any = None,
    upstream: Any = None,
    threads: int = 0,
) -> tuple[Any, Any]:
    """`loss.value_and_grad`, with a count of threads and an upstream gradient.

    `upstream` is one number of either sign for each sample, or a scalar. It multiplies that
    sample's gradient before any sum over samples, and leaves the value alone. It masks nothing: a
    masked sample adds 0 whatever its upstream is. `wrt=()` computes the value alone.
    """
    return loss._kernel.value_and_grad(
        outputs, target, sample_weight, reduction, normalizer, wrt, out, upstream, threads
    )


def evaluator(loss: Loss) -> Callable[..., tuple[Any, Any]]:
    """`evaluate` for this loss, with its other nine arguments by position: a small call's way."""
    return loss._kernel.value_and_grad


def totals(
    loss: Loss, outputs: Any, target: Any, *, sample_weight: Any = None, threads: int = 0
) -> Totals:
    """The numerator and the denominator of the mean."""
    return Totals.of(*loss._kernel.totals(outputs, target, sample_weight, threads))


def weigh(
    loss: Loss, outputs: Any, target: Any, *, sample_weight: Any = None, threads: int = 0
) -> Totals:
    """The denominator alone. It reads the weights and a class target, and no output."""
    return Totals.of(*loss._kernel.weigh(outputs, target, sample_weight, threads))


def sample_weights(
    loss: Loss, outputs: Any, target: Any, *, sample_weight: Any = None, threads: int = 0
) -> Array:
    """What each sample counts in a mean, in float64. It reads what `weigh` does."""
    return loss._kernel.sample_weights(outputs, target, sample_weight, threads)


def live_samples(loss: Loss, outputs: Any, target: Any, *, sample_weight: Any = None) -> Array:
    """False for each sample that is masked. One whose class weight is 0 is not."""
    layout = plan(loss, outputs, target, sample_weight)
    live: Any = np.True_
    if layout.sample_weight:
        weight = as_array(sample_weight, "sample_weight")
        live = weight.reshape(layout.sample_weight.aligned_shape).astype(bool)
    ignored = loss.spec.target.ignore_index
    if layout.target and not layout.target.core_axes and ignored is not None:
        labels = as_array(target, "target").reshape(layout.samples)
        live = live & (labels.astype(np.float64, copy=False) != float(ignored))
    return np.asarray(live) if live.shape == layout.samples else np.full(layout.samples, live)


def takes_one_array(loss: Loss) -> bool:
    """Whether one array, with a row for each sample, can hold all of the outputs."""
    return loss._kernel.takes_one_array


class Rescaling(NamedTuple):
    """How an output follows from a booster's raw prediction. `cpp/abi.hpp` explains the fields."""

    start: float
    scale: float
    is_logarithm: bool
    grad_factor: float
    curvature_factor: float
    longest_step: float


def rescaled(loss: Loss, rescalings: Sequence[Rescaling]) -> Loss:
    """An element-wise loss of raw predictions, for its value and `grad_and_hess` alone."""
    copy = Declared(declaration=loss.spec)
    copy._kernel.rescale(rescalings)
    return copy


def for_table(loss: Loss) -> Loss:
    """The same loss, for a row of outputs a sample and for classes that are counted from 0."""
    options = loss.spec.table_options
    return dataclasses.replace(loss, **options) if options else loss
