"""Records what a function does to its arguments, by calling it with stand-ins."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fusedloss.formula.graph import SCIPY_NAMES, Graph, Nodes

MAX_NODES = 2000

_FUNCTIONS = (
    "absolute",
    "sqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "logaddexp",
    "tanh",
    "sin",
    "cos",
    "minimum",
    "maximum",
    "sign",
)
_OPERATORS = (
    "add",
    "subtract",
    "multiply",
    "divide",
    "power",
    "negative",
    "less",
    "less_equal",
    "equal",
    "not_equal",
)
_SUPPORTED = (
    f"arithmetic, powers, comparisons, NumPy's where, clip, square, {', '.join(_FUNCTIONS)}, "
    f"and scipy.special's {', '.join(SCIPY_NAMES)}"
)

# Functions that are recorded in terms of others.
_REWRITES: dict[str, Callable[..., Any]] = {
    "greater": lambda a, b: np.less(b, a),
    "greater_equal": lambda a, b: np.less_equal(b, a),
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "positive": lambda a: a,
    "fabs": abs,
    "float_power": pow,
    "logical_and": lambda a, b: np.where(a, b != 0, 0),
    "logical_or": lambda a, b: np.where(a, 1, b != 0),
    "logical_not": lambda a: a == 0,
}
for _bitwise, _logical in (("bitwise_and", "and"), ("bitwise_or", "or"), ("invert", "not")):
    _REWRITES[_bitwise] = _REWRITES[f"logical_{_logical}"]


def _unsupported(what: str) -> NoReturn:
    raise TypeError(f"a formula cannot use {what}. Write it for one sample, with {_SUPPORTED}")


class Traced(NDArrayOperatorsMixin):
    """One value of a formula."""

    def __init__(self, graph: Graph, position: int) -> None:
        self._graph, self._position = graph, position

    def _record(self, name: str, *arguments: Any) -> "Traced":
        position = self._graph.add(name, *(_position_of(self._graph, a) for a in arguments))
        if position >= MAX_NODES:
            raise ValueError(f"a formula may have at most {MAX_NODES} operations; use fewer terms")
        return Traced(self._graph, position)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        # `a += b` arrives with out=(a,). The result is a new value, to which Python rebinds `a`.
        out = options.pop("out", None)
        if method != "__call__" or options or (out and out[0] is not inputs[0]):
            _unsupported(f"{name}.{method}" if method != "__call__" else f"keywords with {name}")
        if name in _REWRITES:
            return _REWRITES[name](*inputs)
        if name == "power" and (simple := _simple_power(*inputs)) is not None:
            return simple
        if name == "divide" and isinstance(inputs[1], int | float) and inputs[1] in (2, 4, 8):
            return inputs[0] * (1 / inputs[1])  # exactly the same, and quicker
        if name not in (*_OPERATORS, *_FUNCTIONS, *SCIPY_NAMES):
            _unsupported(name)
        return self._record(name, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return self._record("where", *args)
        if function is np.clip and len(args) == 3 and not options:
            x, low, high = args
            x = x if low is None else np.maximum(x, low)
            return x if high is None else np.minimum(x, high)
        _unsupported(f"np.{function.__name__}")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a formula cannot branch on a value with if, and, or, min or max. Write "
            "np.where(condition, a, b), &, |, np.minimum or np.maximum instead"
        )

    def __float__(self) -> NoReturn:
        _unsupported("float() or the math module")

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        _unsupported("a function that needs a real array")

    def __getitem__(self, key: Any) -> NoReturn:
        _unsupported("indexing")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unsupported(f"the attribute .{name}")


def _simple_power(base: Any, exponent: Any) -> Any:
    """A square root, or a small whole power by multiplication."""
    if isinstance(exponent, Traced) or np.ndim(exponent):
        return None
    if exponent == 0.5:
        return np.sqrt(base)
    if exponent not in (-2, -1, 1, 2, 3, 4):
        return None
    result = base
    for _ in range(abs(int(exponent)) - 1):
        result = result * base
    return result if exponent > 0 else 1 / result


def _position_of(graph: Graph, value: Any) -> int:
    if isinstance(value, Traced) and value._graph is graph:
        return value._position
    if (
        isinstance(value, Traced | tuple | list)
        or np.ndim(value)
        or np.asarray(value).dtype.kind not in "biuf"
    ):
        raise TypeError(
            f"a formula works with its arguments and with single real numbers, not a "
            f"{type(value).__name__}. Pass what differs between samples as an output"
        )
    return graph.constant(value)


def trace(function: Callable[..., Any], inputs: range) -> Nodes:
    """The nodes of `function`, whose arguments are these inputs. Input 0 is the target."""
    graph = Graph()
    result = function(*(Traced(graph, graph.add("input", i)) for i in inputs))
    return graph.extract(_position_of(graph, result))
