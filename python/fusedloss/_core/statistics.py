"""Several numbers for each sample, from one pass. They go by a loss's spec, as Hessians do."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Declared, Loss
from fusedloss._core.spec import Spec


class Statistic(NamedTuple):
    name: str
    has_grad: bool
    is_whole: bool  # a class or a count
    number: int  # its place in the kernel's list


_scorers: WeakKeyDictionary[Spec, Loss] = WeakKeyDictionary()


def scorer_of(loss: Loss) -> Loss:
    """The loss whose kernel has the statistics. Its value is the first of them."""
    spec = loss.spec
    if spec.statistics_kernel is None:
        raise NotImplementedError(
            f"{loss!r} has no statistics; CrossEntropy and KLDivergence do, and Linear of them"
        )
    if spec.kernel == spec.statistics_kernel:
        return loss
    if spec not in _scorers:
        options = {name: x for name, x in spec.options.items() if name != "class_weight"}
        declared = replace(spec, kernel=spec.statistics_kernel, options=options, has_hessian=False)
        _scorers[spec] = Declared(declaration=declared)
    return _scorers[spec]


def chosen(loss: Loss, names: Iterable[str] | None) -> tuple[Statistic, ...]:
    """The statistics with these names, once each. None is all of them, and a string is one."""
    listed = enumerate(scorer_of(loss)._kernel.listed_statistics)
    known = {entry[0]: Statistic(*entry, number) for number, entry in listed}
    wanted = known if names is None else [names] if isinstance(names, str) else dict.fromkeys(names)
    for name in wanted:
        if name not in known:
            raise ValueError(f"there is no statistic {name!r}; this loss has {', '.join(known)}")
    return tuple(known[name] for name in wanted)


def measure(
    loss: Loss, outputs: Any, target: Any, wanted: Sequence[Statistic], threads: int = 0
) -> list[Array]:
    """An array in the samples' shape for each statistic."""
    numbers = [statistic.number for statistic in wanted]
    found = scorer_of(loss)._kernel.statistics(outputs, target, numbers, threads)
    pairs = zip(wanted, found, strict=True)
    return [x.astype(np.int64) if statistic.is_whole else x for statistic, x in pairs]


def gradient(
    loss: Loss,
    outputs: Any,
    target: Any,
    upstream: Iterable[tuple[Statistic, Any]],
    *,
    wrt: Sequence[int] | None = None,
    out: Any = None,
    threads: int = 0,
) -> Any:
    """Of the sum over samples of each statistic times its upstream gradient."""
    by_number = {0: 0.0} | {statistic.number: factor for statistic, factor in upstream}
    factors = tuple(by_number.get(number) for number in range(max(by_number) + 1))
    return scorer_of(loss)._kernel.statistics_grad(outputs, target, factors, wrt, out, threads)
