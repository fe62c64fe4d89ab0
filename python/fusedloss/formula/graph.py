"""A formula as a list of operations, each of which refers to earlier ones by position."""

from collections.abc import Iterable
from typing import Any, TypeAlias

# ("input", position), ("constant", float.hex(value)) or (NumPy's or SciPy's name, *operands).
# The last node is the result. Pickles hold these, so a name never changes its meaning.
Node: TypeAlias = tuple[Any, ...]
Nodes: TypeAlias = tuple[Node, ...]
LEAVES = ("input", "constant")

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "power": "**",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}
SCIPY_NAMES = ("expit", "log_expit", "gammaln", "xlogy")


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

    def constant(self, value: float) -> int:
        return self.add("constant", float(value).hex())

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


def source(nodes: Nodes, names: tuple[str, ...]) -> str:
    """A lambda that traces to the same formula. A value that is used twice gets a name."""
    uses = [i for node in nodes for i in operands(node)]
    texts: list[str] = []
    steps = []
    for position, (name, *rest) in enumerate(nodes):
        if name == "input":
            text = names[rest[0]]
        elif name == "constant":
            text = repr(float.fromhex(rest[0])).replace("inf", "np.inf").replace("nan", "np.nan")
            text = f"({text})" if text.startswith("-") else text
        elif name in _INFIX:
            text = f"({texts[rest[0]]} {_INFIX[name]} {texts[rest[1]]})"
        else:
            module = "scipy.special" if name in SCIPY_NAMES else "np"
            text = f"{module}.{name}({', '.join(texts[i] for i in rest)})"
        if name not in LEAVES and uses.count(position) > 1:
            steps.append(f"_{position} := {text}")
            text = f"_{position}"
        texts.append(text)
    body = f"({', '.join([*steps, texts[-1]])})[-1]" if steps else texts[-1]
    return f"lambda {', '.join(names)}: {body}"
