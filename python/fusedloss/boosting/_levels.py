"""Corrects the level at which trees begin beside an offset, which the start knows nothing of."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.search import best_shift
from fusedloss._fitting.state import State

# A tree is asked for this multiple of a level's error, which it shrinks by the learning rate. Up to
# a rate of 1, the error then at least halves.
_HASTE = 1.5
_LEAST_RATE = 1e-4

# For each data set that has had only its first round: the raw steps that were asked of it.
_first_steps: WeakKeyDictionary[Any, Array] = WeakKeyDictionary()


def level_errors(state: State, scales: Array) -> Array:
    """How far the location and the spread are from their best levels, if that is far.

    Newton steps from above take a log scale down by 1 at most, so this is a search.
    """
    errors = np.zeros(len(scales))
    for p, scale in enumerate(scales[:2]):
        grad = state.grad(p)
        if abs(grad.sum()) > 0.5 * np.abs(grad).sum():
            errors[p] = best_shift(state, p, first=scale, tolerance=1e-6, longest=1e3 * scale)
            state = state.moved(p, errors[p])
    return errors


def steps_to_ask(errors: Array, data: Any, *, grown: Array) -> Array:
    """What to ask of the next tree, in raw units. `grown` is what the trees so far add to each row.

    The first round shows the learning rate, so the second can take off all that is left. Later ones
    do not rely on it, since a schedule may have raised it.
    """
    first, steps = _first_steps.pop(data, None), _HASTE * errors
    if not grown.any():
        _first_steps[data] = steps
    elif first is not None:
        rates = np.divide(grown.mean(0), first, out=np.zeros(len(first)), where=first != 0)
        return np.where(rates > _LEAST_RATE, errors / rates.clip(_LEAST_RATE), steps)
    return steps
