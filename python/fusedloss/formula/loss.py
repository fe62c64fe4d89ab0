"""The loss object that `from_formula` returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._core.spec import REAL, Output, Spec
from fusedloss._fitting.constants import Sample
from fusedloss._fusedloss import MAX_OUTPUTS, Kernel
from fusedloss._programs.differentiate import is_smooth
from fusedloss._programs.graph import Nodes
from fusedloss._programs.program import assemble
from fusedloss.formula.source import source
from fusedloss.formula.start import best_constant
from fusedloss.formula.trace import trace
from fusedloss.losses.elementwise import ElementwiseLoss


@lru_cache(maxsize=64)
def _evaluator(nodes: Nodes, names: tuple[str, ...]) -> Kernel:
    program = assemble(nodes, len(names), differentiate=False)
    return Kernel("formula", "from_formula", names, {"program": program}, in_double=True)


@dataclass(frozen=True, kw_only=True, repr=False)
class FormulaLoss(ElementwiseLoss):
    """A loss made by `from_formula`, which is the way to make one.

    It holds the operations that the function performed, and not the function. So it pickles and
    compares by value, and prints as a call that makes it again. Its curvature is the squared
    gradient, and it has no `distribution`.

    Attributes
    ----------
    arguments : tuple of str
        The name of the target, and then those of the outputs.
    nll : tuple
        The recorded operations of the loss.
    mean_formula, mode_formula : tuple or None
        The recorded operations of `mean` and `mode`, where those were given.

    Examples
    --------
    >>> import pickle
    >>> import fusedloss as fl
    >>> loss = fl.from_formula(lambda y, median: abs(y - median))
    >>> loss
    from_formula(lambda y, median: np.absolute((y - median)))
    >>> loss.output_names, loss.spec.smooth
    (('median',), False)
    >>> pickle.loads(pickle.dumps(loss)) == loss
    True
    """

    arguments: tuple[str, ...]
    nll: Nodes
    mean_formula: Nodes | None = None
    mode_formula: Nodes | None = None

    _title = "this formula"

    def _declare(self) -> Spec:
        return Spec(
            kernel="formula",
            outputs=tuple(Output(name) for name in self.arguments[1:]),
            target=REAL,
            options={"program": assemble(self.nll, len(self.arguments) - 1)},
            smooth=is_smooth(self.nll),
            in_double=True,
        )

    def _evaluate(self, nodes: Nodes, outputs: tuple[Array, ...]) -> Any:
        return _evaluator(nodes, self.output_names).value(
            outputs, outputs[0], None, "none", None, 0
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        parameters = {name: x.copy() for name, x in zip(self.output_names, outputs, strict=True)}
        if self.mean_formula:
            parameters["mean"] = self._evaluate(self.mean_formula, outputs)
        return parameters

    def _mode(self, *outputs: Array) -> Any:
        if not self.mode_formula:
            raise NotImplementedError("this formula has no mode; pass mode= to from_formula")
        return self._evaluate(self.mode_formula, outputs)

    def _initial(self, sample: Sample) -> list[float]:
        return list(best_constant(self, sample))

    def __repr__(self) -> str:
        parts = [source(self.nll, dict(enumerate(self.arguments)))]
        for name, nodes in (("mean", self.mean_formula), ("mode", self.mode_formula)):
            if nodes:
                parts.append(f"{name}={source(nodes, dict(enumerate(self.output_names, 1)))}")
        return f"from_formula({', '.join(parts)})"


def from_formula(
    nll: Callable[..., Any],
    *,
    mean: Callable[..., Any] | None = None,
    mode: Callable[..., Any] | None = None,
) -> Loss:
    """Make a loss from the negative log-likelihood of one sample, written in NumPy.

    The function is called once, with stand-ins that record what it does to them. The loss then
    computes that and its gradient in one compiled pass, in float64 and in the order written.

    Parameters
    ----------
    nll : callable
        `nll(y, output, ...)`, the loss of one sample, with 1 to 16 outputs. The arguments after
        the first give the loss its `output_names`. One with a default is a constant, not an output.
    mean : callable, optional
        `mean(output, ...)`, which `parameters` then reports as `"mean"`.
    mode : callable, optional
        `mode(output, ...)`, the peak of the distribution, for the method `mode`.

    Returns
    -------
    Loss
        A loss of independent samples. Each output has the target's shape, or is broadcast to it.
        P > 1 outputs come as a tuple, or as one array of shape `(..., P)`.

    Raises
    ------
    TypeError
        If a function uses something that cannot be recorded, such as an `if` on a value, or that
        NumPy would not compute as float64 does, such as `~` of an integer.
    ValueError
        If there are no outputs, more than 16, or more than 2,000 operations.

    Notes
    -----
    A formula may use `+ - * / **`, `abs`, comparisons, and `& | ^ ~` of comparisons; NumPy's
    `where`, `clip`, `minimum`, `maximum`, `sign`, `sqrt`, `square`, `exp`, `expm1`, `log`, `log1p`,
    `logaddexp`, `tanh`, `sin` and `cos`; and `expit`, `log_expit`, `gammaln` and `xlogy` from
    `scipy.special`. A branch that `where` does not take cannot put NaN in the gradient. A formula
    checks no support, and is only as accurate as the way it is written.

    Examples
    --------
    >>> import numpy as np
    >>> import fusedloss as fl
    >>> def gumbel_nll(y, loc, log_scale):
    ...     z = (y - loc) / np.exp(log_scale)
    ...     return log_scale + z + np.exp(-z)
    >>> loss = fl.from_formula(gumbel_nll, mode=lambda loc, log_scale: loc)
    >>> outputs = np.array([[1.0, 0.0], [2.0, 0.0]])
    >>> value, grad = loss.value_and_grad(outputs, [2.0, 1.0])
    >>> round(value, 4), grad.round(4).tolist()
    (1.5431, [[-0.3161, 0.1839], [0.8591, -0.3591]])
    >>> loss.mode(outputs).tolist()
    [1.0, 2.0]
    """
    required = [p for p in inspect.signature(nll).parameters.values() if p.default is p.empty]
    if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in required):
        raise TypeError("a formula must name each argument, as in lambda y, location: ...")
    if not 2 <= len(required) <= 1 + MAX_OUTPUTS:
        raise ValueError(
            f"a formula takes the target and then 1 to {MAX_OUTPUTS} outputs, but "
            f"this one has {len(required)} arguments in all"
        )
    inputs = range(len(required))
    return FormulaLoss(
        arguments=tuple(p.name for p in required),
        nll=trace(nll, inputs),
        mean_formula=trace(mean, inputs[1:]) if mean else None,
        mode_formula=trace(mode, inputs[1:]) if mode else None,
    )
