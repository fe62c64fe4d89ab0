"""The NumPy functions that are recorded in terms of other operations."""

from collections.abc import Callable
from typing import TypeAlias

from fusedloss._programs.graph import Term, op

Operand: TypeAlias = Term | float


def _truth(a: Operand) -> Operand:
    return op("not_equal", a, 0) if isinstance(a, Term) else float(a != 0)


def _divide(a: Operand, b: Operand) -> Term:
    if not isinstance(b, Term) and b in (2, 4, 8):
        return op("multiply", a, 1 / b)  # exactly the same, and quicker
    return op("divide", a, b)


def _float_power(base: Operand, exponent: Operand) -> Term:
    """A small whole power is a product."""
    if isinstance(exponent, Term) or exponent not in (-2, -1, 1, 2, 3, 4):
        return op("power", base, exponent)
    assert isinstance(base, Term)
    # The reciprocal comes first, since a square may overflow where its reciprocal does not.
    factor = base if exponent > 0 else op("divide", 1, base)
    product = factor
    for _ in range(abs(int(exponent)) - 1):
        product = product * factor
    return product


def _power(base: Operand, exponent: Operand) -> Term:
    """NumPy's `x ** 0.5` is a square root too, and so is NaN at -inf."""
    return op("sqrt", base) if exponent == 0.5 else _float_power(base, exponent)


REWRITES: dict[str, Callable[..., Term]] = {
    "divide": _divide,
    "power": _power,
    "float_power": _float_power,
    "square": lambda a: a * a,
    "reciprocal": lambda a: op("divide", 1, a),
    "positive": lambda a: a,
    "fabs": lambda a: op("absolute", a),
    "greater": lambda a, b: op("less", b, a),
    "greater_equal": lambda a, b: op("less_equal", b, a),
    "logical_and": lambda a, b: op("where", a, _truth(b), 0),
    "logical_or": lambda a, b: op("where", a, 1, _truth(b)),
    "logical_xor": lambda a, b: op("not_equal", _truth(a), _truth(b)),
    "logical_not": lambda a: op("equal", a, 0),
}
