"""The one table of a formula's operations, each of which the kernel has under the same name."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Final, Literal, NamedTuple, TypeAlias

from fusedloss._programs.adjoint import Adjoint
from fusedloss._programs.graph import Term, op

# From the adjoint g, the operation's result and its operands, each operand's share of g.
Derivative: TypeAlias = Callable[..., list[Adjoint | None]]


class Operation(NamedTuple):
    """What tracing, differentiation, printing and the spec know about an operation."""

    name: str  # NumPy's or SciPy's
    arity: int
    derivative: Derivative | None  # None if no gradient passes through it
    kinked_in: tuple[int, ...] = ()  # the operands in which it is not smooth
    # Where a formula finds it. None if only derivatives use it.
    module: Literal["np", "scipy.special"] | None = "np"
    symbol: str | None = None  # if it is written between its operands


def _divide(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    return [g.over(b), -g.over(b).times(out)]


def _power(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    lower = b - 1 if b.number is None else b.number - 1
    by_base = op("times_or_zero", b, op("power", a, lower))
    by_exponent = op("times_or_zero", out, op("log", a))
    return [g.times(by_base), g.times(by_exponent)]


def _logaddexp(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    return [g.times(op("expit", a - b)), g.times(op("expit", b - a))]


def _minimum(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    return [g.if_less(a, b), g.if_less(b, a)]


def _maximum(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    return [g.if_less(b, a), g.if_less(a, b)]


def _where(g: Adjoint, out: Term, condition: Term, a: Term, b: Term) -> list[Adjoint | None]:
    return [None, g.only_if(condition), g.unless(condition)]


def _expit(g: Adjoint, out: Term, a: Term) -> list[Adjoint | None]:
    return [g.times(out * op("expit", -a))]


def _log_expit(g: Adjoint, out: Term, a: Term) -> list[Adjoint | None]:
    return [g.times(op("expit", -a))]


def _xlogy(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    """Where a is 0, b is a branch that was not taken."""
    return [g.times(op("log", b)), replace(g.times(op("over_or_zero", a, b)), masked=True)]


def _times_or_zero(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    return [g.times(b), replace(g, term=op("times_or_zero", a, g.term))]


def _over_or_zero(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    return [g.over(b), -replace(g, term=op("times_or_zero", out, g.term)).over(b)]


def _tanh_slope(g: Adjoint, out: Term, a: Term) -> list[Adjoint | None]:
    return [g.times(out * op("tanh", a) * -2)]


def _bell(height: float, width: float) -> Derivative:
    """For a function whose derivative is height exp(-a^2 / width)."""
    return lambda g, out, a: [g.times(op("exp", a * a * (-1 / width))).times(a.graph.term(height))]


def _i0e(g: Adjoint, out: Term, a: Term) -> list[Adjoint | None]:
    return [-g.times(out * op("sign", a) * op("bessel_gap", op("absolute", a)))]


def _betaln(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    return [-g.times(op("digamma_step", a, b)), -g.times(op("digamma_step", b, a))]


def _digamma_step(g: Adjoint, out: Term, a: Term, b: Term) -> list[Adjoint | None]:
    at_sum = op("trigamma", a + b)
    return [g.times(at_sum - op("trigamma", a)), g.times(at_sum)]


_SPECIAL: Final = "scipy.special"
_TABLE = [
    Operation("add", 2, lambda g, out, a, b: [g, g], symbol="+"),
    Operation("subtract", 2, lambda g, out, a, b: [g, -g], symbol="-"),
    Operation("multiply", 2, lambda g, out, a, b: [g.times(b), g.times(a)], symbol="*"),
    Operation("divide", 2, _divide, symbol="/"),
    Operation("power", 2, _power, symbol="**"),
    Operation("negative", 1, lambda g, out, a: [-g]),
    Operation("sqrt", 1, lambda g, out, a: [g.over(out + out)]),
    Operation("exp", 1, lambda g, out, a: [g.times(out)]),
    Operation("expm1", 1, lambda g, out, a: [g.times(op("exp", a))]),
    Operation("log", 1, lambda g, out, a: [g.over(a)]),
    Operation("log1p", 1, lambda g, out, a: [g.over(a + 1)]),
    Operation("logaddexp", 2, _logaddexp),
    Operation("tanh", 1, lambda g, out, a: [g.times(op("tanh_slope", a))]),
    Operation("sin", 1, lambda g, out, a: [g.times(op("cos", a))]),
    Operation("cos", 1, lambda g, out, a: [-g.times(op("sin", a))]),
    Operation("expit", 1, _expit, module=_SPECIAL),
    Operation("log_expit", 1, _log_expit, module=_SPECIAL),
    Operation("gammaln", 1, lambda g, out, a: [g.times(op("digamma", a))], module=_SPECIAL),
    Operation("xlogy", 2, _xlogy, module=_SPECIAL),
    Operation("arctan", 1, lambda g, out, a: [g.over(a * a + 1)]),
    Operation("arcsinh", 1, lambda g, out, a: [g.over(op("sqrt", a * a + 1))]),
    Operation("erf", 1, _bell(2 / math.sqrt(math.pi), 1), module=_SPECIAL),
    Operation("erfc", 1, _bell(-2 / math.sqrt(math.pi), 1), module=_SPECIAL),
    Operation("ndtr", 1, _bell(1 / math.sqrt(2 * math.pi), 2), module=_SPECIAL),
    Operation("log_ndtr", 1, lambda g, out, a: [g.times(op("normal_hazard", -a))], module=_SPECIAL),
    Operation(
        "i0e", 1, _i0e, module=_SPECIAL
    ),  # its kink at 0 is the edge of a concentration's range
    Operation("betaln", 2, _betaln, module=_SPECIAL),
    Operation("absolute", 1, lambda g, out, a: [g.times(op("sign", a))], kinked_in=(0,)),
    Operation("minimum", 2, _minimum, kinked_in=(0, 1)),
    Operation("maximum", 2, _maximum, kinked_in=(0, 1)),
    Operation("where", 3, _where, kinked_in=(0,)),
    Operation("sign", 1, None, kinked_in=(0,)),
    # A comparison gives 1 or 0.
    Operation("less", 2, None, kinked_in=(0, 1), symbol="<"),
    Operation("less_equal", 2, None, kinked_in=(0, 1), symbol="<="),
    Operation("equal", 2, None, kinked_in=(0, 1), symbol="=="),
    Operation("not_equal", 2, None, kinked_in=(0, 1), symbol="!="),
    Operation("times_or_zero", 2, _times_or_zero, module=None),  # a b, but 0 wherever a is 0
    Operation("over_or_zero", 2, _over_or_zero, module=None),
    Operation("multiply_add", 3, lambda g, out, a, b, c: [g.times(b), g.times(a), g], module=None),
    Operation("tanh_slope", 1, _tanh_slope, module=None),
    Operation("digamma", 1, lambda g, out, a: [g.times(op("trigamma", a))], module=None),
    Operation("digamma_step", 2, _digamma_step, module=None),  # digamma(a + b) - digamma(a)
    Operation(
        "normal_hazard", 1, lambda g, out, a: [g.times(op("normal_hazard_slope", a))], module=None
    ),
    # 1 - I1 / I0
    Operation("bessel_gap", 1, lambda g, out, a: [-g.times(op("bessel_bend", a))], module=None),
    # Nothing takes a third derivative.
    Operation("trigamma", 1, None, module=None),
    Operation("normal_hazard_slope", 1, None, module=None),
    Operation("bessel_bend", 1, None, module=None),
]
OPERATIONS = {operation.name: operation for operation in _TABLE}
