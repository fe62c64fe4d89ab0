"""Checks for the options of a loss."""

import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any


def refuse_learnable(name: str, value: Any) -> None:
    """A loss keeps a copy of each option, so it would silently freeze a parameter."""
    parts = value if isinstance(value, list | tuple) else [value]
    if any(getattr(part, "requires_grad", False) is True for part in parts):
        raise TypeError(
            f"{name} requires a gradient, but an option is fixed when the loss is made. Pass "
            f"{name}.detach(), or apply it to the outputs before fusedloss.torch.Loss"
        )


def number(name: str, value: Any, *, positive: bool = False, at_most: float = math.inf) -> float:
    """A finite float that is not negative."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    value = float(value)
    if not (0 <= value <= at_most and math.isfinite(value)) or (positive and value == 0):
        rule = "finite and positive" if positive else "finite and not negative"
        if at_most < math.inf:
            rule = f"between 0 and {at_most}"
        raise ValueError(f"{name} must be {rule}, not {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    return number(name, value, positive=True)


def optional_positive(name: str, value: Any) -> float | None:
    return None if value is None else positive(name, value)


def fraction(name: str, value: Any) -> float:
    return number(name, value, at_most=1)


def strictly_between(low: float, high: float, advice: str = "") -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if not low < (value := number(name, value)) < high:
            raise ValueError(
                f"{name} must be between {low} and {high}, and neither of them, not {value}{advice}"
            )
        return float(value)

    return check


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)
