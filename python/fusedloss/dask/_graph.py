"""Cuts the arguments of a call into the same blocks, and gathers the results.

No array is reshaped or transposed. Each is cut along the axes that run over samples, so a block is
a small call with the layout of the whole one. That also suits Dask's array-expression mode, which
has `rechunk`, `blockwise` and `sum`, but no `reshape`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import dask.array
import numpy as np
from dask.layers import ArraySliceDep

from fusedloss._core import calls
from fusedloss._core.arrays import as_array
from fusedloss._core.loss import Loss
from fusedloss._core.plan import Placement, Shape
from fusedloss._core.statistics import Statistic
from fusedloss._core.teacher import with_teacher_in_outputs
from fusedloss.dask._inputs import Store, blockwise, for_plan, unread
from fusedloss.dask._tasks import (
    BlockCall,
    Chunks,
    Operand,
    block_totals,
    evaluate_block,
    measure_block,
    reduced,
    take_member,
    value_as_totals,
)

da: Any = dask.array


def _sample_axes(placement: Placement) -> tuple[int | None, ...]:
    """Aligning an array only moves its core axes, and adds or drops axes of length 1."""
    spanned = (axis for axis, n in enumerate(placement.over_samples or ()) if n != 1)
    return tuple(
        None if n == 1 or axis in placement.core_axes else next(spanned, None)
        for axis, n in enumerate(placement.shape)
    )


def _operand(data: Any, placement: Placement | None, name: str) -> tuple[Operand, Any]:
    """An argument's description, and its elements unless it is `None` or a Python number."""
    if placement is None or type(data) in (bool, int, float):
        return Operand(constant=data), None
    if not isinstance(data, da.Array | Store):
        data = as_array(data, name)
    if 0 in data.shape:  # there is nothing to compute, and Dask cannot rechunk it
        data = np.empty(data.shape, data.dtype)
    return Operand(placement.shape, data.dtype, _sample_axes(placement)), data


def _sample_chunks(samples: Shape, leader: Operand, data: Any) -> Chunks:
    """Blocks that follow one argument's chunks. None is empty unless there are no samples."""
    lengths = {}
    if data is not None and 0 not in leader.shape:
        chunks: Any = getattr(data, "chunks", None)
        if isinstance(data, da.Array):
            chunks = tuple(tuple(n for n in along if n) for along in chunks)
        splits_rows = isinstance(data, da.Array) and any(
            axis is None and len(along) > 1
            for axis, along in zip(leader.sample_axes, chunks, strict=True)
        )
        # Joining a split row makes the chunks larger, so Dask cuts the other axes again.
        if splits_rows or not isinstance(data, da.Array):
            wanted = tuple(-1 if axis is None else "auto" for axis in leader.sample_axes)
            chunks = da.core.normalize_chunks(
                wanted, data.shape, dtype=data.dtype, previous_chunks=chunks
            )
        lengths = dict(zip(leader.sample_axes, chunks, strict=True))
    return tuple(lengths.get(axis, (n,)) for axis, n in enumerate(samples))


def _cut(data: Any, chunks: Chunks) -> Any:
    if not isinstance(data, da.Array):
        meta = np.empty((0,) * data.ndim, data.dtype)
        return da.from_array(data, chunks, name=False, meta=meta)
    # Array-expression mode may choose the peer-to-peer method, which it does not implement.
    method = "tasks" if dask.config.get("array.query-planning", None) else None
    return data if data.chunks == chunks else data.rechunk(chunks, method=method)


class Blocks:
    """The arguments of a call, cut into the same blocks of samples."""

    def __init__(self, loss: Loss, outputs: Any, target: Any, sample_weight: Any) -> None:
        self.output_count = len(outputs) if isinstance(outputs, tuple) else 1
        outputs, target = with_teacher_in_outputs(loss.spec, outputs, target)
        target, weight = unread(target, "target"), unread(sample_weight, "sample_weight")
        if isinstance(outputs, tuple):
            outputs = tuple(unread(member, "outputs") for member in outputs)
            described = tuple(map(for_plan, outputs))
        else:
            outputs = unread(outputs, "outputs")
            described = for_plan(outputs)
        self.plan = plan = calls.plan(loss, described, for_plan(target), for_plan(weight))

        members = outputs if plan.is_tuple else (outputs,)
        placements = (*plan.outputs, plan.target, plan.sample_weight)
        names = [*["outputs"] * len(members), "target", "sample_weight"]
        arguments = list(map(_operand, (*members, target, weight), placements, names))
        leader = next(
            argument
            for argument, placement in zip(arguments, placements, strict=True)
            if placement and placement.over_samples == plan.samples
        )
        # A lone sample gets an axis, so that there is always a grid of blocks.
        self.chunks = _sample_chunks(plan.samples or (1,), *leader)
        self.indices = tuple(f"sample {axis}" for axis in range(len(self.chunks)))
        self.call = BlockCall(loss, plan.is_tuple, tuple(operand for operand, _ in arguments))
        self.arrays = [
            None if data is None else _cut(data, operand.chunks(self.chunks))
            for operand, data in arguments
        ]

    def _map(self, function: Callable[..., Any], pairs: list[Any], arrays: list[Any]) -> Any:
        """One object a block, from its window, the arguments in `pairs` and its arrays."""
        pairs = [ArraySliceDep(self.chunks), self.indices, *pairs]
        for i, (operand, array) in enumerate(zip(self.call.operands, arrays, strict=True)):
            pairs += [array, None if array is None else operand.indices(f"operand {i}")]
        ones = dict.fromkeys(self.indices, 1)
        return blockwise(function, self.indices, pairs, dtype=object, adjust_chunks=ones)

    def totals(self) -> Any:
        """The `Totals` of all the blocks, as a Dask scalar."""
        function = functools.partial(block_totals, self.call, calls.totals)
        return self._map(function, [], self.arrays).sum()

    def weigh(self) -> Any:
        """The same for the weight alone. It needs no output, so those are computed only once."""
        function = functools.partial(block_totals, self.call, calls.weigh)
        without_outputs = [None] * len(self.plan.outputs) + self.arrays[-2:]
        return self._map(function, [], without_outputs).sum()

    def evaluate(self, reduction: str, normalizer: Any, wrt: tuple[int, ...] | None) -> Any:
        """An array whose blocks are the results of `evaluate_block`."""
        function = functools.partial(evaluate_block, self.call, reduction=reduction, wrt=wrt)
        if reduction == "mean" and normalizer is None:
            return self._map(function, [self.weigh(), ()], self.arrays)
        return self._map(function, [normalizer, None], self.arrays)

    def summed_value(self, results: Any) -> Any:
        """The sum of the blocks' values. For a mean, each is already its share."""
        parts = blockwise(value_as_totals, self.indices, [results, self.indices], dtype=object)
        return as_number(parts.sum(), "sum", None)

    def losses(self, results: Any) -> Any:
        """One value a sample."""
        return self._per_sample(results, 0, self.plan.value_dtype)

    def statistics(self, wanted: tuple[Statistic, ...]) -> dict[str, Any]:
        function = functools.partial(measure_block, self.call, wanted)
        results, dtype = self._map(function, [], self.arrays), self.plan.value_dtype
        return {
            statistic.name: self._per_sample(results, i, "int64" if statistic.is_whole else dtype)
            for i, statistic in enumerate(wanted)
        }

    def _per_sample(self, results: Any, position: int, dtype: str) -> Any:
        samples = self.plan.samples
        like = Operand(samples, np.dtype(dtype), tuple(range(len(samples))))
        return self._gather(results, position, like)

    def gradient(self, results: Any, member: int) -> Any:
        """None for an optional output that was left out."""
        placement = self.plan.outputs[member]
        if placement is None:
            return None
        like = Operand(placement.shape, np.dtype(placement.grad_dtype), _sample_axes(placement))
        return self._gather(results, 1 + member, like)

    def _gather(self, results: Any, position: int, like: Operand) -> Any:
        """One member of every block's result. Blocks add up along the axes that it lacks."""
        own = like.indices("own")
        chunks = dict(zip(own, like.chunks(self.chunks), strict=True))
        summed = [
            index
            for index, along in zip(self.indices, self.chunks, strict=True)
            if index not in own and len(along) > 1
        ]
        parts = blockwise(
            functools.partial(take_member, position=position, like=like, new_axes=len(summed)),
            [*summed, *own],
            [results, self.indices],
            dtype=like.dtype,
            new_axes={index: chunks[index] for index in own if index not in self.indices},
            adjust_chunks={index: chunks[index] for index in own if index in self.indices},
        )
        if not summed:
            return parts
        return parts.sum(tuple(range(len(summed))), dtype=np.float64).astype(like.dtype)


def as_number(totals: Any, reduction: str, normalizer: float | Fraction | None) -> Any:
    function = functools.partial(reduced, reduction=reduction, normalizer=normalizer)
    return blockwise(function, [], [totals, ()], dtype=np.float64)
