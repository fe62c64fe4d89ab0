"""The steps of the chain rule, from which each operation's derivative is written."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusedloss._programs.graph import Term, op


def _is_moderate(number: float) -> bool:
    """Whether a number can be carried along as a factor, with no risk of overflow."""
    return 1e-50 < abs(number) < 1e50


@dataclass(frozen=True)
class Adjoint:
    """The derivative of the result with respect to a node: another node times a number.

    The number gathers signs and constants, which then cost one multiplication in all.
    """

    term: Term
    factor: float = 1.0
    # It has come through a choice. Where it is 0, the branch was not taken, and a derivative
    # there that is infinite or NaN must not turn it into NaN.
    masked: bool = False

    def __neg__(self) -> Adjoint:
        return replace(self, factor=-self.factor)

    def __add__(self, other: Adjoint) -> Adjoint:
        masked = self.masked or other.masked
        if self.term == other.term and _is_moderate(self.factor + other.factor):
            return Adjoint(self.term, self.factor + other.factor, masked)
        a, b = (self, other) if self.term.number is None else (other, self)
        if a.factor == b.factor and b.term.number is None:
            return Adjoint(a.term + b.term, a.factor, masked)
        return Adjoint(op("multiply_add", a.term, a.factor, b.settled()), 1, masked)

    def times(self, factor: Term) -> Adjoint:
        if factor.number and _is_moderate(self.factor * factor.number):
            return replace(self, factor=self.factor * factor.number)
        if self.term.number == 1:
            return replace(self, term=factor)
        product = op("times_or_zero" if self.masked else "multiply", self.term, factor)
        return replace(self, term=product)

    def over(self, divisor: Term) -> Adjoint:
        if divisor.number and _is_moderate(self.factor / divisor.number):
            return replace(self, factor=self.factor * (1 / divisor.number))
        quotient = op("over_or_zero" if self.masked else "divide", self.term, divisor)
        return replace(self, term=quotient)

    def only_if(self, condition: Term) -> Adjoint:
        return Adjoint(op("where", condition, self.term, 0), self.factor, masked=True)

    def unless(self, condition: Term) -> Adjoint:
        return Adjoint(op("where", condition, 0, self.term), self.factor, masked=True)

    def if_less(self, a: Term, b: Term) -> Adjoint:
        """All of it where a < b, and half on a tie."""
        tie = op("where", op("equal", a, b), self.term * 0.5, 0)
        return Adjoint(op("where", op("less", a, b), self.term, tie), self.factor, masked=True)

    def settled(self) -> Term:
        """As one node."""
        if self.term.number is not None:
            return self.term.graph.term(self.term.number * self.factor)
        return self.term if self.factor == 1 else self.term * self.factor
