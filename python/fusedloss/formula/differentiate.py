"""Reverse-mode differentiation of a formula's graph."""

from collections.abc import Callable
from typing import NamedTuple

from fusedloss.formula.graph import Graph, operands

_STEPS = ("less", "less_equal", "equal", "not_equal", "sign")  # whose derivative is 0


class Adjoint(NamedTuple):
    """The derivative of the result with respect to a node: another node times a number."""

    node: int
    factor: float = 1.0
    # It has come through a choice. Where it is 0, the branch was not taken, and a derivative
    # there that is infinite or NaN must not turn it into NaN.
    masked: bool = False

    def scaled(self, factor: float) -> "Adjoint":
        return self._replace(factor=self.factor * factor)

    def __neg__(self) -> "Adjoint":
        return self.scaled(-1)


def _is_moderate(number: float | None) -> bool:
    """Whether a number can be carried along as a factor, with no risk of overflow."""
    return number is not None and 1e-50 < abs(number) < 1e50


def _settled(graph: Graph, g: Adjoint) -> int:
    """The adjoint as one node."""
    if (value := graph.value_of(g.node)) is not None:
        return graph.constant(value * g.factor)
    return g.node if g.factor == 1 else graph.add("multiply", g.node, graph.constant(g.factor))


def _sum(graph: Graph, a: Adjoint, b: Adjoint) -> Adjoint:
    masked = a.masked or b.masked
    if a.node == b.node and _is_moderate(a.factor + b.factor):
        return Adjoint(a.node, a.factor + b.factor, masked)
    if graph.value_of(a.node) is not None:
        a, b = b, a
    if a.factor == b.factor and graph.value_of(b.node) is None:
        return Adjoint(graph.add("add", a.node, b.node), a.factor, masked)
    node = graph.add("multiply_add", a.node, graph.constant(a.factor), _settled(graph, b))
    return Adjoint(node, 1, masked)


def _pull_back(graph: Graph, position: int, g: Adjoint) -> list[Callable[[], Adjoint] | None]:
    """For each operand of a node, a function that builds its share of the node's adjoint."""
    op, number, out = graph.add, graph.constant, position
    name, a, b, *_ = (*graph.nodes[position], None)

    def times(factor: int, g: Adjoint = g) -> Adjoint:
        if (value := graph.value_of(factor)) and _is_moderate(value * g.factor):
            return g.scaled(value)
        if graph.value_of(g.node) == 1:
            return g._replace(node=factor)
        return g._replace(node=op("times_or_zero" if g.masked else "multiply", g.node, factor))

    def over(divisor: int) -> Adjoint:
        if (value := graph.value_of(divisor)) and _is_moderate(g.factor / value):
            return g.scaled(1 / value)
        quotient = op("divide", g.node, divisor)
        return g._replace(node=op("where", g.node, quotient, number(0)) if g.masked else quotient)

    def chosen(when: int, yes: int, no: int) -> Adjoint:
        return Adjoint(op("where", when, yes, no), g.factor, True)

    def if_less(x: int, y: int) -> Adjoint:
        """All of it where x < y, and half on a tie."""
        tie = op("where", op("equal", x, y), op("multiply", g.node, number(0.5)), number(0))
        return chosen(op("less", x, y), g.node, tie)

    def expit_of_minus(x: int) -> int:
        return op("expit", op("negative", x))

    def power_slope() -> int:
        exponent = graph.value_of(b)
        lower = op("subtract", b, number(1)) if exponent is None else number(exponent - 1)
        return op("times_or_zero", b, op("power", a, lower))

    rules: dict[str, list[Callable[[], Adjoint] | None]] = {
        "add": [lambda: g, lambda: g],
        "subtract": [lambda: g, lambda: -g],
        "negative": [lambda: -g],
        "multiply": [lambda: times(b), lambda: times(a)],
        "divide": [lambda: over(b), lambda: -times(out, over(b))],
        "power": [
            lambda: times(power_slope()),
            lambda: times(op("times_or_zero", out, op("log", a))),
        ],
        "absolute": [lambda: times(op("sign", a))],
        "sqrt": [lambda: over(op("add", out, out))],
        "exp": [lambda: times(out)],
        "expm1": [lambda: times(op("exp", a))],
        "log": [lambda: over(a)],
        "log1p": [lambda: over(op("add", a, number(1)))],
        "logaddexp": [
            lambda: times(op("expit", op("subtract", a, b))),
            lambda: times(op("expit", op("subtract", b, a))),
        ],
        "tanh": [lambda: times(op("tanh_slope", a))],
        "sin": [lambda: times(op("cos", a))],
        "cos": [lambda: -times(op("sin", a))],
        "minimum": [lambda: if_less(a, b), lambda: if_less(b, a)],
        "maximum": [lambda: if_less(b, a), lambda: if_less(a, b)],
        "expit": [lambda: times(op("multiply", out, expit_of_minus(a)))],
        "log_expit": [lambda: times(expit_of_minus(a))],
        "gammaln": [lambda: times(op("digamma", a))],
        "xlogy": [
            lambda: times(op("log", b)),
            lambda: times(op("where", a, op("divide", a, b), number(0)))._replace(masked=True),
        ],
        "where": [None, lambda: chosen(a, g.node, number(0)), lambda: chosen(a, number(0), g.node)],
    }
    return rules[name]


def gradients(graph: Graph, result: int, inputs: list[int]) -> list[int]:
    """Adds the derivatives of `result` with respect to these nodes to the graph."""
    varies = set(inputs)
    for position, node in enumerate(graph.nodes):
        if node[0] not in _STEPS and varies.intersection(operands(node)):
            varies.add(position)

    adjoints = {result: Adjoint(graph.constant(1))} if result in varies else {}
    for position in range(result, -1, -1):
        sources = operands(graph.nodes[position])
        if position not in adjoints or not sources:
            continue
        for source, share in zip(
            sources, _pull_back(graph, position, adjoints[position]), strict=True
        ):
            if share and source in varies:
                adjoints[source] = (
                    _sum(graph, adjoints[source], share()) if source in adjoints else share()
                )

    return [
        _settled(graph, adjoints.get(position, Adjoint(graph.constant(0)))) for position in inputs
    ]
