"""Reads the outputs for `mode`, `parameters` and the like by the rules of the loss itself."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fusedloss._core.arrays import Array, as_array
from fusedloss._core.calls import plan
from fusedloss._core.loss import Loss
from fusedloss._core.plan import Plan
from fusedloss._core.spec import Spec

# For each loss, the shapes and dtypes of the last arrays that it read, with their plan. Making a
# plan takes longer than a prediction for a few samples.
_last_plans: WeakKeyDictionary[Spec, tuple[object, Plan]] = WeakKeyDictionary()


def expit(x: Array) -> Any:
    """The probability for a logit."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def read_outputs(loss: Loss, outputs: Any) -> tuple[Plan, list[Array]]:
    """The plan for these outputs, and an array for each member that is not None."""
    is_unclear = isinstance(outputs, list) and len(loss.spec.outputs) > 1  # the plan refuses it
    if not isinstance(outputs, tuple) and not is_unclear:
        array = as_array(outputs, "outputs")
        return _remembered_plan(loss, array, kind=(array.shape, array.dtype)), [array]
    if isinstance(outputs, tuple) and set(map(type, outputs)) == {np.ndarray}:
        layout = _remembered_plan(loss, outputs, kind=[(x.shape, x.dtype) for x in outputs])
    else:
        layout = plan(loss, outputs)
    members = outputs if layout.is_tuple else [outputs]
    return layout, [as_array(member, "outputs") for member in members if member is not None]


def _remembered_plan(loss: Loss, outputs: Any, *, kind: object) -> Plan:
    last = _last_plans.get(loss.spec)
    if last is None or last[0] != kind:
        last = _last_plans[loss.spec] = kind, plan(loss, outputs)
    return last[1]
