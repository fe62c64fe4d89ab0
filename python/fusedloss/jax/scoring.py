"""A classifier's statistics, as operations like those of `derivatives.py`.

One gradient cannot serve several results. So the tangents always stand apart from the values, and
their transpose hands all the upstream gradients to one kernel call.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from fusedloss._core import calls
from fusedloss._core.loss import Loss
from fusedloss._core.statistics import Statistic, chosen, gradient, measure, scorer_of
from fusedloss._fusedloss import advise_huge_pages
from fusedloss.jax.arguments import as_arguments, traced_call
from fusedloss.jax.buffers import Buffers
from fusedloss.jax.call import Arrays, Call, ResultType
from fusedloss.jax.derivatives import Pullback, Pushforward, along_members, maps_layer
from fusedloss.jax.hessians import ONLY_OUTPUTS
from fusedloss.jax.hooks import Operation
from fusedloss.jax.items import groups_of
from fusedloss.jax.masks import live_samples
from fusedloss.jax.sharding import split_like_samples
from fusedloss.jax.tangents import inner_product, into_hidden
from fusedloss.jax.together import as_one_call


def statistics(
    loss: Loss, outputs: Any, target: Any, names: Iterable[str] | None = None
) -> dict[str, jax.Array]:
    """`loss.statistics(outputs, target, names)` as JAX arrays, under any transform.

    `log_prob`, `entropy`, `logsumexp` and `divergence` have first derivatives in the outputs. The
    others count as constants.

    Parameters
    ----------
    loss : fusedloss.Loss
        `CrossEntropy` or `KLDivergence`, or `Linear` of one.
    outputs, target : array or tuple of arrays
        In the shapes that the loss takes.
    names : iterable of str, optional
        The statistics that are wanted. By default, all.

    Returns
    -------
    dict of jax.Array
        Each in the samples' shape.

    Examples
    --------
    >>> import jax
    >>> import jax.numpy as jnp
    >>> import fusedloss as fl
    >>> from fusedloss.jax import statistics
    >>> def entropy(logits):
    ...     return statistics(fl.CrossEntropy(), logits, 0, ["entropy"])["entropy"]
    >>> [round(x, 4) for x in jax.grad(entropy)(jnp.array([1.0, 3.0])).tolist()]
    [0.21, -0.21]
    """
    calls.check_loss(loss)
    wanted = chosen(loss, names)
    found = _jitted(loss, wanted)(*as_arguments(loss, outputs, target))
    return {statistic.name: x for statistic, x in zip(wanted, found, strict=True)}


@lru_cache(maxsize=256)
def _jitted(loss: Loss, wanted: tuple[Statistic, ...]) -> Callable[..., list[jax.Array]]:
    def fused_statistics(outputs: Any, target: Any) -> list[jax.Array]:
        call, arrays = traced_call(scorer_of(loss), "none", (outputs, target, None, None))
        found = _Measure(call, wanted)(arrays) if wanted else []
        return [split_like_samples(x, call, arrays) for x in found]

    return jax.jit(fused_statistics)


@dataclass(frozen=True)
class _Measure(Operation):
    """From `Arrays` to each statistic."""

    call: Call
    wanted: tuple[Statistic, ...]

    def result_types(self, arguments: Any) -> list[ResultType]:
        real = self.call.value_type
        whole = ResultType(real.shape, jax.dtypes.canonicalize_dtype(np.int64))
        return [whole if statistic.is_whole else real for statistic in self.wanted]

    def compute(self, arguments: Arrays) -> list[Any]:
        call = self.call

        def fill(joined: Buffers) -> None:
            found = measure(call.loss, call.structured(joined.members), joined.target, self.wanted)
            for result, x in zip(joined.value, found, strict=True):
                result[...] = x

        return _run(call, fill, arguments, values=self.result_types(arguments))

    def batched(self, length: int, is_mapped: Arrays) -> Operation:
        apart = maps_layer(self.call, is_mapped.members)
        return replace(self, call=self.call.batched(length, apart=apart))

    def jvp(self, arguments: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
        results, smooth = self(arguments), tuple(x for x in self.wanted if x.has_grad)
        moves = {}
        if smooth:
            if self.call.moves_a_constant(tangents):
                raise TypeError(ONLY_OUTPUTS)
            pushforward = _Pushforward(along_members(self.call, tangents.members), smooth)
            moves = dict(zip(smooth, pushforward((arguments, tangents.members)), strict=True))
        return results, [moves.get(statistic) for statistic in self.wanted]

    def pruned(self, is_used: list[bool]) -> tuple[Operation, list[bool]]:
        kept = (statistic for statistic, used in zip(self.wanted, is_used, strict=True) if used)
        return replace(self, wanted=tuple(kept)), is_used


@dataclass(frozen=True)
class _Pushforward(Pushforward):
    """From `Arrays` and a tangent or None for each member, to each statistic's tangent."""

    wanted: tuple[Statistic, ...]

    def result_types(self, arguments: Any) -> list[ResultType]:
        return [self.call.value_type] * len(self.wanted)

    def compute(self, arguments: Any) -> list[Any]:
        arrays, tangents = arguments
        if self.call.differentiates_layer:
            arrays, tangents = into_hidden(self.call, arrays, tangents)
        call = along_members(self.call.replanned(arrays), tangents)
        ones = jnp.ones(call.value_type.shape, call.value_dtype)
        live = live_samples(call, arrays, None)

        def tangent_of(statistic: Statistic) -> Any:
            grads = call.by_member(_Pullback(call, (statistic,))((arrays, (ones,))))
            return inner_product(call, live, grads=grads, tangents=tangents)

        return list(map(tangent_of, self.wanted))

    def transpose(self, arguments: Any, cotangents: list[Any]) -> Any:
        arrays, _ = arguments
        grads = _Pullback(self.call, self.wanted)((arrays, tuple(cotangents)))
        return arrays, self.call.by_member(grads)


@dataclass(frozen=True)
class _Pullback(Pullback):
    """From `Arrays` and an upstream gradient or None for each statistic, to the gradients."""

    wanted: tuple[Statistic, ...]

    def compute(self, arguments: Any) -> list[Any]:
        call = self.call

        def fill(joined: Buffers) -> None:
            gradient(
                call.loss,
                call.structured(joined.members),
                joined.target,
                zip(self.wanted, joined.upstream, strict=True),
                wrt=call.wrt if call.plan.is_tuple else None,
                out=call.structured(joined.grads),
            )

        arrays, upstream = arguments
        return _run(call, fill, arrays, upstream=upstream)

    def transpose(self, arguments: Any, cotangents: list[Any]) -> Any:
        (arrays, upstream), tangents = arguments, self.call.by_member(cotangents)
        found = _Pushforward(along_members(self.call, tangents), self.wanted)((arrays, tangents))
        return arrays, tuple(None if x is None else y for x, y in zip(upstream, found, strict=True))


def _run(
    call: Call,
    fill: Callable[[Buffers], None],
    arrays: Arrays,
    *,
    upstream: Any = None,
    values: Sequence[ResultType] = (),
) -> list[Any]:
    """The values, and the gradients in `call.wrt`. It calls `fill` once for each layer."""

    def callback(context: Any, results: Any, *arguments: Any) -> None:
        results, (arrays, upstream) = jax.tree.map(np.asarray, (results, arguments))
        for grad in results[len(values) :]:
            advise_huge_pages(grad)
        grads = call.by_member(results[len(values) :])
        for group in groups_of(call, Buffers(*arrays, upstream, results[: len(values)], grads)):  # type: ignore[call-arg]
            with np.errstate(over="ignore"):
                fill(as_one_call(call, group))

    types = [*values, *map(call.grad_type, call.wrt)]
    structs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]  # type: ignore[no-untyped-call]
    return list(buffer_callback(callback, structs)(arrays, upstream))
