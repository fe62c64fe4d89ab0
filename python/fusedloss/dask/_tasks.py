"""What a task does with one block of every argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from fusedloss._core import calls
from fusedloss._core.arrays import Array, stand_in
from fusedloss._core.loss import Loss
from fusedloss._core.plan import Shape
from fusedloss._core.statistics import Statistic, measure
from fusedloss._core.totals import Totals

Chunks: TypeAlias = tuple[tuple[int, ...], ...]
Window: TypeAlias = tuple[slice, ...]  # the samples of one block


@dataclass(frozen=True)
class Operand:
    """How one argument lies over the samples."""

    shape: Shape = ()
    dtype: Any = None  # None for an argument that is no array
    sample_axes: tuple[int | None, ...] = ()  # for each axis, the samples' axis that it runs along
    constant: float | None = None  # a Python number stays one, since it never promotes

    def block_shape(self, window: Window) -> Shape:
        return tuple(
            n if axis is None else window[axis].stop - window[axis].start
            for n, axis in zip(self.shape, self.sample_axes, strict=True)
        )

    def chunks(self, sample_chunks: Chunks) -> Chunks:
        return tuple(
            (n,) if axis is None else sample_chunks[axis]
            for n, axis in zip(self.shape, self.sample_axes, strict=True)
        )

    def indices(self, owner: str) -> tuple[str, ...]:
        """Its axes' names for `blockwise`. Only those of the samples are shared."""
        return tuple(
            f"{owner} {i}" if axis is None else f"sample {axis}"
            for i, axis in enumerate(self.sample_axes)
        )

    def argument(self, block: Any, window: Window) -> Any:
        """What the kernel gets. An array that the task was not given has a stand-in."""
        if self.dtype is None:
            return self.constant
        if block is None:
            return stand_in(self.block_shape(window), self.dtype)
        return np.asanyarray(_only(block))


def _only(block: Any) -> Any:
    """`blockwise` wraps a block in a list for each axis that its result lacks.

    Its `concatenate` option would unwrap the block too, but by copying it.
    """
    while isinstance(block, list):
        (block,) = block
    return block


@dataclass(frozen=True)
class BlockCall:
    """Calls the loss on one block of every argument."""

    loss: Loss
    is_tuple: bool
    operands: tuple[Operand, ...]  # the outputs, the target and the weights

    def __call__(
        self, function: Callable[..., Any], window: Window, blocks: Sequence[Any], **options: Any
    ) -> Any:
        *members, target, weight = (
            operand.argument(block, window)
            for operand, block in zip(self.operands, blocks, strict=True)
        )
        outputs = tuple(members) if self.is_tuple else members[0]
        try:
            return function(self.loss, outputs, target, sample_weight=weight, threads=1, **options)
        except ValueError as error:
            origin = tuple(int(part.start) for part in window)
            raise ValueError(f"{error}, counting from the block at {origin}") from None


def block_totals(
    call: BlockCall, function: Callable[..., Totals], window: Window, *blocks: Any
) -> Array:
    """The block's `Totals`, in an array of objects that Dask can sum."""
    return np.full((1,) * len(window), call(function, window, blocks), object)


def evaluate_block(
    call: BlockCall, window: Window, normalizer: Any, *blocks: Any, **options: Any
) -> tuple[Any, ...]:
    """The block's window, its value and each member's gradient."""
    if isinstance(normalizer, Totals):
        normalizer = normalizer.exact_weight
    value, grad = call(calls.evaluate, window, blocks, normalizer=normalizer, **options)
    return window, value, *(grad if call.is_tuple else [grad])


def measure_block(
    call: BlockCall, wanted: Sequence[Statistic], window: Window, *blocks: Any
) -> tuple[Any, ...]:
    """The block's window and each of its statistics."""

    def measured(*arguments: Any, sample_weight: None, threads: int) -> list[Array]:
        loss, outputs, target = arguments
        return measure(loss, outputs, target, wanted, threads)

    return window, *call(measured, window, blocks)


def value_as_totals(result: tuple[Any, ...]) -> Array:
    window, value, *_ = result
    return np.full((1,) * len(window), Totals.of(value, 0, 0.0, 0), object)


def take_member(result: Any, position: int, like: Operand, new_axes: int) -> Array:
    """One array of a block's results, counted from after the window, with new axes of length 1."""
    window, *arrays = _only(result)
    return np.asarray(arrays[position], like.dtype).reshape(
        (1,) * new_axes + like.block_shape(window)
    )


def reduced(totals: Totals, reduction: str, normalizer: float | Fraction | None) -> np.float64:
    return np.float64(totals.sum if reduction == "sum" else totals.mean(normalizer))
