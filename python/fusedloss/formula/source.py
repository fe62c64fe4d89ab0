"""Prints a formula as a lambda that traces to the same formula."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusedloss._programs.graph import LEAVES, Nodes, operands
from fusedloss._programs.operations import OPERATIONS

_MAX_DEPTH = 20  # Python's parser refuses 200 nested brackets
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
# From booleans, NumPy gives the same result as from 1.0 and 0.0, but as a boolean.
_KEEP_BOOLEANS = ("multiply", "absolute", "minimum", "maximum", "where")


class _Text(NamedTuple):
    code: str
    depth: int = 0
    boolean: bool = False  # NumPy would give it that dtype


def _number(value: float) -> _Text:
    code = repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    return _Text(f"({code})" if code.startswith("-") else code)


def _call(name: str, arguments: list[_Text]) -> _Text:
    operation, codes = OPERATIONS[name], [argument.code for argument in arguments]
    numbers = arguments[1:] if name == "where" else arguments
    of_booleans = all(argument.boolean for argument in numbers)
    boolean = name in _COMPARISONS or (of_booleans and name in _KEEP_BOOLEANS)
    if of_booleans and not boolean:
        codes[0] = f"(1.0 * {codes[0]})"

    if name == "power" and codes[1] == "0.5":  # `**` would be a square root, which differs at -inf
        code = f"np.float_power({codes[0]}, 0.5)"
    elif operation.symbol:
        code = f"({codes[0]} {operation.symbol} {codes[1]})"
    else:
        code = f"{operation.module}.{name}({', '.join(codes)})"
    return _Text(code, 1 + max(argument.depth for argument in arguments), boolean)


def source(nodes: Nodes, names: Mapping[int, str]) -> str:
    """The lambda, whose arguments are the inputs that `names` has."""
    return f"lambda {', '.join(names.values())}: {_body(nodes, names)}"


def source_of_several(results: Sequence[tuple[str | None, Nodes]], names: Mapping[int, str]) -> str:
    """A lambda that returns a dict if the results have names, and else a list."""
    parts = [f"{key!r}: " * (key is not None) + _body(nodes, names) for key, nodes in results]
    opening, closing = "{}" if results and results[0][0] is not None else "[]"
    return f"lambda {', '.join(names.values())}: {opening}{', '.join(parts)}{closing}"


def _body(nodes: Nodes, names: Mapping[int, str]) -> str:
    """A value gets a name if it is used twice, lies too deep, or would be computed out of order."""
    uses = Counter(i for node in nodes for i in operands(node))
    prefix = "_"
    while any(name.startswith(prefix) for name in names.values()):
        prefix += "_"
    texts: list[_Text] = []
    steps: list[str] = []
    waiting: list[int] = []  # operations that have no name, and that nothing has used yet

    def name_the_waiting() -> None:
        for i in waiting:
            steps.append(f"{prefix}{i} := {texts[i].code}")
            texts[i] = _Text(f"{prefix}{i}", boolean=texts[i].boolean)
        waiting.clear()

    for position, (name, *rest) in enumerate(nodes):
        if name in LEAVES:
            is_input = name == "input"
            texts.append(_Text(names[rest[0]]) if is_input else _number(float.fromhex(rest[0])))
            continue
        inlined = [i for i in rest if i in waiting]
        kept = len(waiting) - len(inlined)
        if waiting[kept:] != inlined:
            name_the_waiting()
        texts.append(_call(name, [texts[i] for i in rest]))
        waiting[kept:] = [position]
        if uses[position] > 1 or texts[position].depth > _MAX_DEPTH:
            name_the_waiting()

    return f"({', '.join([*steps, texts[-1].code])})[-1]" if steps else texts[-1].code
