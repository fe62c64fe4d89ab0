"""Records what a function does to its arguments, by calling it with stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fusedloss._core.arrays import Array
from fusedloss._programs.graph import Graph, Nodes, Term, op, operands
from fusedloss._programs.operations import OPERATIONS
from fusedloss.formula.dtypes import BITWISE_NAMES, FLOAT_EXAMPLES, outcome
from fusedloss.formula.rewrites import REWRITES

MAX_OPERATIONS = 2000

Named: TypeAlias = tuple[str | None, Nodes]  # one of several results

_TRACEABLE = {*(row.name for row in OPERATIONS.values() if row.module), *REWRITES, *BITWISE_NAMES}


def _functions_of(module: str) -> str:
    rows = OPERATIONS.values()
    return ", ".join(row.name for row in rows if row.module == module and not row.symbol)


def _unsupported(what: str) -> NoReturn:
    raise TypeError(
        f"a formula cannot use {what}. Write it for one sample, with arithmetic, powers, "
        f"comparisons, NumPy's clip, square, {_functions_of('np')}, "
        f"and scipy.special's {_functions_of('scipy.special')}"
    )


def _constant(value: Any) -> Any:
    """The number, with its own type, on which NumPy's promotion depends."""
    if isinstance(value, np.ndarray) and not value.ndim and not np.ma.is_masked(value):
        value = value[()]
    if not isinstance(value, int | float | np.bool_ | np.integer | np.floating):
        raise TypeError(
            f"a formula works with its arguments and with single real numbers, not a "
            f"{type(value).__name__}. Pass what differs between samples as an output, or as "
            "data with targets="
        )
    return np.float64(value) if isinstance(value, np.longdouble) else value


class _Recording:
    """One call of a function with stand-ins."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.written: set[int] = set()  # one node for each operation that the function asked for

    def operand(self, value: Any) -> Term | float:
        if not isinstance(value, Traced):
            return float(_constant(value))
        if value._recording is not self:
            raise TypeError("a formula cannot use a value that was kept from another formula")
        if value._overwritten:
            raise TypeError(
                "a formula reads a value after an operator such as *= changed it under another "
                "name. An array would show that change and a single number would not, so write "
                "r = r * 2 in place of r *= 2"
            )
        return value._term

    def record(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Traced:
        terms = [self.operand(argument) for argument in arguments]
        if not any(isinstance(term, Term) for term in terms):  # only `out` was traced
            terms[0] = self.graph.term(terms[0])
        name, examples = outcome(
            function, [a._examples if isinstance(a, Traced) else _constant(a) for a in arguments]
        )
        term = REWRITES[name](*terms) if name in REWRITES else op(name, *terms)
        if examples.dtype.kind == "i" and name in ("negative", "multiply"):
            term = term + 0.0  # an integer has no -0
        if operands(self.graph.nodes[term.position]):
            self.written.add(term.position)
        return Traced(self, term, examples)


def _augmented(ufunc: np.ufunc) -> Callable[[Traced, Any], Traced]:
    """An operator such as `*=`, which changes an array but replaces a single number.

    The two agree unless the old value is read again, or the array's dtype would round the new one.
    """

    def operator(self: Traced, other: Any) -> Traced:
        result: Traced = ufunc(self, other)
        old, new = self._examples.dtype, result._examples.dtype
        if old != new and np.can_cast(new, old, "same_kind"):
            _unsupported(f"{ufunc.__name__} in place on a value of dtype {old}")
        self._overwritten = True
        return result

    return operator


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **options: Any) -> Any:
    low, high = options.pop("min", a_min), options.pop("max", a_max)
    if options:
        _unsupported(f"{', '.join(options)}= with clip")
    if low is not None:
        a = np.maximum(a, low)
    return np.positive(a, out=out) if high is None else np.minimum(a, high, out=out)


class Traced(NDArrayOperatorsMixin):
    """One value of a formula."""

    def __init__(self, recording: _Recording, term: Term, examples: Array) -> None:
        self._recording = recording
        self._term = term
        self._examples = examples
        self._overwritten = False

    __iadd__ = _augmented(np.add)
    __isub__ = _augmented(np.subtract)
    __imul__ = _augmented(np.multiply)
    __itruediv__ = _augmented(np.divide)
    __ipow__ = _augmented(np.power)
    __iand__ = _augmented(np.bitwise_and)
    __ior__ = _augmented(np.bitwise_or)
    __ixor__ = _augmented(np.bitwise_xor)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__":
            _unsupported(f"{name}.{method}")
        if name not in _TRACEABLE:
            _unsupported(name)
        (out,) = options.pop("out", [None])
        if options:
            _unsupported(f"{', '.join(options)}= with {name}")
        result = self._recording.record(ufunc, inputs)
        if out is None:
            return result
        if not isinstance(out, Traced):
            _unsupported("a real array as out=, or on the left of an operator such as +=")
        self._recording.operand(out)
        if out._examples.dtype == result._examples.dtype:
            out._examples = result._examples
        elif out._examples.dtype != np.float64:
            _unsupported(f"out= with a value of dtype {out._examples.dtype}")
        out._term = result._term
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where and len(args) == 3:
            return self._recording.record(np.where, args)
        if function is np.clip:
            return _clip(*args, **options)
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

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        _unsupported("indexing")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _unsupported(f"the attribute .{name}")


def trace(function: Callable[..., Any], inputs: range) -> Nodes:
    """The nodes of `function`, whose arguments are these inputs."""
    recording, arguments = _stand_ins(inputs)
    return _nodes_of(function(*arguments), recording)


def trace_several(function: Callable[..., Any], inputs: range) -> tuple[Named, ...]:
    """For a function that returns a sequence, a dict or one number. Only a dict gives names."""
    if not callable(function):
        raise TypeError(f"from_formula takes functions, not {function!r}")
    recording, arguments = _stand_ins(inputs)
    found = function(*arguments)
    if isinstance(found, Mapping):
        return tuple((str(name), _nodes_of(x, recording)) for name, x in found.items())
    members = found if isinstance(found, tuple | list) else [found]
    return tuple((None, _nodes_of(x, recording)) for x in members)


def _stand_ins(inputs: range) -> tuple[_Recording, list[Traced]]:
    recording = _Recording()
    terms = (Term(recording.graph, recording.graph.add("input", i)) for i in inputs)
    return recording, [Traced(recording, term, FLOAT_EXAMPLES) for term in terms]


def _nodes_of(value: Any, recording: _Recording) -> Nodes:
    graph = recording.graph
    result = graph.term(recording.operand(value)).position
    count = len(recording.written.intersection(graph.needed_by([result])))
    if count > MAX_OPERATIONS:
        raise ValueError(
            f"a formula may have at most {MAX_OPERATIONS} operations, but this one has {count}"
        )
    return graph.extract(result)
