"""A formula's stored operations in NumPy, differentiated in forward mode.

The package itself differentiates in reverse mode, so the two check each other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fusedloss.reference import special
from fusedloss.reference.special import digamma, lgamma, sigmoid, softplus, times


def _share(smaller: Any, larger: Any) -> Any:
    """1 where the two are in this order, and a half on a tie."""
    return (smaller < larger) + (smaller == larger) / 2


def _xlogy(a: Any, b: Any) -> Any:
    return np.where(np.isnan(b), np.nan, times(a, np.log(b)))


def _i0e(a: Any) -> tuple[Any, Any]:
    i0, i1 = (special.scaled_bessel(order, np.abs(a)) for order in (0, 1))
    return i0, np.sign(a) * (i1 - i0)


def _betaln(a: Any, b: Any) -> tuple[Any, Any, Any]:
    return lgamma(a) + lgamma(b) - lgamma(a + b), *(digamma(x) - digamma(a + b) for x in (a, b))


def _log_ndtr(a: Any) -> tuple[Any, Any]:
    return special.log_ndtr(a), np.exp(special.log_normal_density(a) - special.log_ndtr(a))


# Each gives an operation's value, and then its partial derivative by each operand.
_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda a, b: (a + b, 1, 1),
    "subtract": lambda a, b: (a - b, 1, -1),
    "multiply": lambda a, b: (a * b, b, a),
    "divide": lambda a, b: (a / b, 1 / b, -a / b / b),
    "power": lambda a, b: (a**b, times(b, a ** (b - 1)), times(a**b, np.log(a))),
    "negative": lambda a: (-a, -1),
    "absolute": lambda a: (np.abs(a), np.sign(a)),
    "sign": lambda a: (np.sign(a), 0),
    "minimum": lambda a, b: (np.minimum(a, b), _share(a, b), _share(b, a)),
    "maximum": lambda a, b: (np.maximum(a, b), _share(b, a), _share(a, b)),
    "less": lambda a, b: (a < b, 0, 0),
    "less_equal": lambda a, b: (a <= b, 0, 0),
    "equal": lambda a, b: (a == b, 0, 0),
    "not_equal": lambda a, b: (a != b, 0, 0),
    "where": lambda test, a, b: (np.where(test, a, b), 0, test != 0, test == 0),
    "sqrt": lambda a: (np.sqrt(a), 0.5 / np.sqrt(a)),
    "exp": lambda a: (np.exp(a), np.exp(a)),
    "expm1": lambda a: (np.expm1(a), np.exp(a)),
    "log": lambda a: (np.log(a), 1 / a),
    "log1p": lambda a: (np.log1p(a), 1 / (1 + a)),
    "logaddexp": lambda a, b: (np.logaddexp(a, b), sigmoid(a - b), sigmoid(b - a)),
    "tanh": lambda a: (np.tanh(a), np.cosh(a) ** -2),
    "sin": lambda a: (np.sin(a), np.cos(a)),
    "cos": lambda a: (np.cos(a), -np.sin(a)),
    "expit": lambda a: (sigmoid(a), sigmoid(a) * sigmoid(-a)),
    "log_expit": lambda a: (-softplus(-a), sigmoid(-a)),
    "gammaln": lambda a: (lgamma(a), digamma(a)),
    "arctan": lambda a: (np.arctan(a), 1 / (1 + a * a)),
    "arcsinh": lambda a: (np.arcsinh(a), 1 / np.hypot(1, a)),
    "erf": lambda a: (special.erf(a), 2 / np.sqrt(np.pi) * np.exp(-a * a)),
    "erfc": lambda a: (special.erfc(a), -2 / np.sqrt(np.pi) * np.exp(-a * a)),
    "ndtr": lambda a: (special.ndtr(a), np.exp(special.log_normal_density(a))),
    "log_ndtr": _log_ndtr,
    "i0e": _i0e,
    "betaln": _betaln,
    "xlogy": lambda a, b: (_xlogy(a, b), np.log(b), times(a, 1 / b)),
}


def FormulaLoss(loss: Any, y: Any, *outputs: Any) -> Any:
    """The value and then each output's gradient."""
    data = [y] if loss.targets == 1 else np.moveaxis(y, -1, 0)
    inputs = np.broadcast_arrays(*data, *outputs)
    shape = inputs[0].shape
    values: list[Any] = []
    tangents: list[Any] = []  # of each node, with a first axis over the outputs
    for name, *arguments in loss.nll:
        tangent = np.zeros((len(outputs), *shape))
        if name == "constant":
            value: Any = np.full(shape, float.fromhex(arguments[0]))
        elif name == "input":
            value = inputs[arguments[0]]
            if arguments[0] >= loss.targets:
                tangent[arguments[0] - loss.targets] = 1
        else:
            value, *partials = _RULES[name](*(values[i] for i in arguments))
            for partial, i in zip(partials, arguments, strict=True):
                # A zero on either side stops an infinity or a NaN on the other.
                tangent += np.where(partial == 0, 0, times(tangents[i], partial))
        values.append(np.asarray(value, np.float64))
        tangents.append(tangent)
    return values[-1], *tangents[-1]
