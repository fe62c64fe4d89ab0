"""A formula as a list of operations, each of which refers to earlier ones by position."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

# ("input", position), ("constant", float.hex(value)) or (an operation's name, *operands).
# The last node is the result. Pickles hold these, so a name never changes its meaning.
Node: TypeAlias = tuple[Any, ...]
Nodes: TypeAlias = tuple[Node, ...]
LEAVES = ("input", "constant")


def operands(node: Node) -> Node:
    return () if node[0] in LEAVES else node[1:]


class Graph:
    """Nodes under construction. An operation that is asked for twice is made once."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._positions = {node: i for i, node in enumerate(self.nodes)}

    def add(self, *node: Any) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]

    def include(self, nodes: Nodes) -> int:
        """Adds another formula's nodes, and returns the position of its result."""
        moved: list[int] = []
        for name, *rest in nodes:
            moved.append(self.add(name, *(rest if name in LEAVES else (moved[i] for i in rest))))
        return moved[-1]

    def constant(self, value: float) -> int:
        return self.add("constant", float(value).hex())

    def term(self, value: Term | float) -> Term:
        return value if isinstance(value, Term) else Term(self, self.constant(value))

    def value_of(self, position: int) -> float | None:
        """The number, if this node is a constant."""
        name, *rest = self.nodes[position]
        return float.fromhex(rest[0]) if name == "constant" else None

    def needed_by(self, results: Iterable[int]) -> list[int]:
        """The nodes that these depend on, themselves included, in order."""
        needed = set(results)
        for position in range(max(needed), -1, -1):
            if position in needed:
                needed.update(operands(self.nodes[position]))
        return sorted(needed)

    def extract(self, result: int) -> Nodes:
        """Only the nodes of one result."""
        moved = {old: new for new, old in enumerate(self.needed_by([result]))}
        kept = (self.nodes[old] for old in moved)
        return tuple(n if n[0] in LEAVES else (n[0], *(moved[i] for i in n[1:])) for n in kept)


@dataclass(frozen=True)
class Term:
    """One node of a graph. Arithmetic on it adds nodes, exactly as it is written."""

    graph: Graph
    position: int

    @property
    def number(self) -> float | None:
        """Its value, if it is a constant."""
        return self.graph.value_of(self.position)

    def __add__(self, other: Term | float) -> Term:
        return op("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return op("subtract", self, other)

    def __mul__(self, other: Term | float) -> Term:
        return op("multiply", self, other)

    def __truediv__(self, other: Term | float) -> Term:
        return op("divide", self, other)

    def __neg__(self) -> Term:
        return op("negative", self)


def op(name: str, *arguments: Term | float) -> Term:
    """Adds an operation to the graph of its arguments, at least one of which is a `Term`."""
    graph = next(argument.graph for argument in arguments if isinstance(argument, Term))
    positions = [graph.term(argument).position for argument in arguments]
    return Term(graph, graph.add(name, *positions))
