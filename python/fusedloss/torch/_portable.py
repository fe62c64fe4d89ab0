"""A loss in a form that a graph can hold."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Declared, Loss
from fusedloss._core.spec import Interval, Output, Spec, Target
from fusedloss._core.teacher import teacher_members
from fusedloss._programs.program import Program

Options: TypeAlias = tuple[tuple[str, Any], ...]  # pairs of a name and a Python number

# What a spec is made of, apart from the types that JSON has.
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Output, Interval, Target, Program)}


@dataclass(frozen=True, eq=False)
class PortableLoss:
    """A loss, and the `text` that stands for it among a registered operator's arguments.

    `torch.compile` cannot trace the making of a loss, but it can read a string. The text is plain
    data, so it holds in any process and reading it runs no code.
    """

    loss: Loss
    text: str
    # For a drop-in: computes a call with torch's own function.
    twin: Callable[[Any], Tensor] | None = None
    # The outputs whose gradient the kernel does not give.
    constant_outputs: tuple[int, ...] = ()


def by_spec(loss: Loss) -> PortableLoss:
    """For any loss, even one whose class another process could not import."""
    declared = {item.name: getattr(loss.spec, item.name) for item in fields(Spec)}
    return without_twin(loss, json.dumps(_as_plain_data(declared), separators=(",", ":")))


@lru_cache(maxsize=256)
def from_spec_text(text: str) -> PortableLoss:
    declared = json.loads(text, object_hook=_from_plain_data)
    declared["outputs"] = tuple(declared["outputs"])
    return without_twin(Declared(declaration=Spec(**declared)), text)


def without_twin(loss: Loss, text: str) -> PortableLoss:
    return PortableLoss(loss, text, constant_outputs=teacher_members(loss.spec))


def _as_plain_data(data: Any) -> Any:
    if type(data) in _RECORDS.values():
        return {"record": type(data).__name__, "fields": _as_plain_data(list(data))}
    if isinstance(data, dict):
        return {name: _as_plain_data(value) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [_as_plain_data(value) for value in data]
    return data.tolist() if isinstance(data, np.ndarray | np.generic) else data


def _from_plain_data(data: dict[str, Any]) -> Any:
    return _RECORDS[data["record"]](*data["fields"]) if "record" in data else data


@lru_cache(maxsize=256)
def with_options(portable: PortableLoss, options: Options) -> Loss:
    """The loss with these options replaced."""
    return replace(portable.loss, **dict(options))


# The last few losses with class weights. Each may hold a number for every word of a vocabulary,
# and to compare so many is much quicker than to hash them.
_recent: list[tuple[tuple[Any, ...], Loss]] = []
_MOST_RECENT = 8


def with_class_weight(portable: PortableLoss, options: Options, weights: Array) -> Loss:
    """The same with class weights. A tensor can change in place, so its contents are the key."""
    key = (portable, options, weights.dtype, weights.tobytes())
    for known, loss in _recent:
        if known == key:
            return loss
    changes = {**dict(options), "class_weight": weights}
    loss = replace(portable.loss, **changes)
    _recent[:] = [(key, loss), *_recent][:_MOST_RECENT]
    return loss
