"""Losses on Dask arrays, lazily. Each block of samples is one single-threaded kernel call."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from fusedloss._core import calls
from fusedloss._core.loss import Loss, Reduction
from fusedloss._core.statistics import chosen, scorer_of
from fusedloss.dask._graph import Blocks, as_number

__all__ = ["statistics", "value", "value_and_grad"]


def _checked_normalizer(normalizer: Any, reduction: str) -> float | Fraction | None:
    if normalizer is None:
        return None
    if reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', not {reduction!r}")
    if not 0 <= normalizer < math.inf:
        raise ValueError(f"normalizer must be finite and not negative, not {normalizer}")
    return normalizer if isinstance(normalizer, Fraction) else float(normalizer)


def value(
    loss: Loss,
    outputs: Any,
    target: Any,
    *,
    sample_weight: Any = None,
    reduction: Reduction = "mean",
    normalizer: float | None = None,
) -> Any:
    """`loss(outputs, target, ...)` as a Dask array.

    A wrong shape or dtype raises at once, and a bad value on `compute`.

    Parameters
    ----------
    loss : Loss
        Any loss.
    outputs : array or tuple of arrays
        In the structure and shapes that `loss` takes. Each array here and below may be a Dask
        array, DataFrame or Series, a store with `shape`, `dtype` and `__getitem__` (h5py's, zarr's,
        a memory map), or data in memory. All are cut to the first output's chunks.
    target : array
        One observation a sample.
    sample_weight : array, optional
        With the samples' leading axes, or with all of their axes and some of length 1.
    reduction : {"mean", "sum", "none"}
        A mean has the denominator of the whole array.
    normalizer : float, optional
        Replaces the mean's denominator. 0 gives 0.

    Returns
    -------
    dask.array.Array
        A float64 scalar, or with `reduction="none"` one loss a sample.

    Examples
    --------
    >>> import dask.array as da
    >>> import fusedloss as fl
    >>> import fusedloss.dask
    >>> logits, labels = da.zeros((1000, 4), chunks=(250, 4)), da.zeros(1000, dtype=int)
    >>> mean = fusedloss.dask.value(fl.CrossEntropy(), logits, labels)
    >>> round(float(mean.compute()), 4)
    1.3863
    """
    calls.check_loss(loss, reduction)
    denominator = _checked_normalizer(normalizer, reduction)
    blocks = Blocks(loss, outputs, target, sample_weight)
    if reduction == "none":
        return blocks.losses(blocks.evaluate(reduction, None, wrt=()))
    return as_number(blocks.totals(), reduction, denominator)


def value_and_grad(
    loss: Loss,
    outputs: Any,
    target: Any,
    *,
    sample_weight: Any = None,
    reduction: Reduction = "mean",
    normalizer: float | None = None,
    wrt: Sequence[int] | None = None,
) -> tuple[Any, Any]:
    """`loss.value_and_grad(outputs, target, ...)` as Dask arrays.

    Pass both results to one `dask.compute`, so that they share the work.

    Parameters
    ----------
    loss, outputs, target, sample_weight, reduction, normalizer
        As for `value`.
    wrt : sequence of int, optional
        The members of a tuple of outputs to differentiate. By default, all.

    Returns
    -------
    value : dask.array.Array
        A float64 scalar, or with `reduction="none"` one loss a sample.
    grad : dask.array.Array or tuple
        With the structure and shapes of `outputs`, and `None` for a member not in `wrt`.

    Examples
    --------
    >>> import dask
    >>> import dask.array as da
    >>> import fusedloss as fl
    >>> import fusedloss.dask
    >>> prediction = da.arange(4.0, chunks=2)
    >>> lazy = fusedloss.dask.value_and_grad(fl.MSE(), prediction, [1.0, 1.0, 1.0, 1.0])
    >>> value, grad = dask.compute(*lazy)
    >>> float(value), grad.tolist()
    (1.5, [-0.5, 0.0, 0.5, 1.0])
    """
    calls.check_loss(loss, reduction)
    denominator = _checked_normalizer(normalizer, reduction)
    blocks = Blocks(loss, outputs, target, sample_weight)
    members = range(blocks.output_count)
    if wrt is not None:
        wrt = tuple(wrt)
        if not set(wrt) <= set(members):
            raise ValueError(
                f"wrt must be a tuple of positions in the tuple of outputs, but it is {wrt}"
            )
    results = blocks.evaluate(reduction, denominator, wrt)
    grads = tuple(blocks.gradient(results, p) if wrt is None or p in wrt else None for p in members)
    total = blocks.losses(results) if reduction == "none" else blocks.summed_value(results)
    return total, grads if blocks.plan.is_tuple else grads[0]


def statistics(
    loss: Loss, outputs: Any, target: Any, names: Iterable[str] | None = None
) -> dict[str, Any]:
    """`loss.statistics(outputs, target, names)` as Dask arrays.

    Pass the whole result to one `dask.compute`, so that its arrays share the work.

    Parameters
    ----------
    loss, outputs, target
        As for `value`.
    names : iterable of str, optional
        The statistics that are wanted. By default, all.

    Returns
    -------
    dict of dask.array.Array
        Each in the samples' shape.

    Examples
    --------
    >>> import dask.array as da
    >>> import fusedloss as fl
    >>> import fusedloss.dask
    >>> logits = da.from_array([[1.0, 3.0], [2.0, 1.0]], chunks=(1, 2))
    >>> fusedloss.dask.statistics(fl.CrossEntropy(), logits, [0, 0])["rank"].compute().tolist()
    [1, 0]
    """
    calls.check_loss(loss)
    wanted = chosen(loss, names)
    return Blocks(scorer_of(loss), outputs, target, None).statistics(wanted)
