"""The loss object that `from_formula` returns."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._core.options import integer
from fusedloss._core.spec import REAL, Output, Spec
from fusedloss._fitting.constants import Sample, minimise
from fusedloss._fusedloss import MAX_OUTPUTS, MAX_TARGETS
from fusedloss._programs.differentiate import is_smooth
from fusedloss._programs.evaluate import evaluate
from fusedloss._programs.graph import Nodes
from fusedloss._programs.program import assemble
from fusedloss.formula.source import source, source_of_several
from fusedloss.formula.start import best_constant
from fusedloss.formula.trace import Named, trace, trace_several
from fusedloss.losses.elementwise import ElementwiseLoss

_SUMMARIES = {1: "mean", 2: "median", 3: "std"}  # the inputs of `start`


@dataclass(frozen=True, kw_only=True, repr=False)
class FormulaLoss(ElementwiseLoss):
    """A loss made by `from_formula`, which is the way to make one.

    It holds the operations that the function performed, and not the function. So it pickles and
    compares by value, and prints as a call that makes it again. Its curvature is the squared
    gradient.

    Attributes
    ----------
    arguments : tuple of str
        The names of the data, and then those of the outputs.
    targets : int
        How many of them are data.
    nll : tuple
        The recorded operations of the loss.
    mean_formula, mode_formula, start_formulas, support_formula : tuple or None
        The recorded operations of `mean`, `mode`, `start` and `support`, where those were given.
    family : tuple or None
        The name in `scipy.stats`, and the recorded operations of its arguments.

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
    targets: int = 1
    start_formulas: tuple[Named, ...] | None = None
    support_formula: Nodes | None = None
    family: tuple[str, tuple[Named, ...]] | None = None

    _title = "this formula"

    def _declare(self) -> Spec:
        names = self.arguments[self.targets :]
        program = assemble(self.nll, len(names), targets=self.targets, support=self.support_formula)
        return Spec(
            kernel="formula",
            outputs=tuple(map(Output, names)),
            target=REAL._replace(columns=self.targets),
            options={"program": program},
            smooth=is_smooth(self.nll, self.targets),
            in_double=True,
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        parameters = {name: x.copy() for name, x in zip(self.output_names, outputs, strict=True)}
        if self.mean_formula:
            parameters["mean"] = evaluate(self.mean_formula, outputs)
        elif self.family and "mean" not in parameters:
            parameters["mean"] = np.asarray(self.distribution(outputs).mean(), outputs[0].dtype)
        return parameters

    def _mode(self, *outputs: Array) -> Any:
        if not self.mode_formula:
            raise NotImplementedError("this formula has no mode; pass mode= to from_formula")
        return evaluate(self.mode_formula, outputs)

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        if not self.family:
            raise NotImplementedError(
                "this formula has no distribution; pass distribution= to from_formula"
            )
        name, arguments = self.family
        by_position = (evaluate(nodes, outputs) for key, nodes in arguments if key is None)
        by_name = {key: evaluate(nodes, outputs) for key, nodes in arguments if key is not None}
        return getattr(stats, name)(*by_position, **by_name)

    def _initial(self, sample: Sample) -> list[float]:
        if not self.start_formulas:
            return list(best_constant(self, sample))
        summaries = tuple(map(np.array, (sample.mean(), sample.median(), sample.std())))
        start = np.array([evaluate(nodes, summaries) for _, nodes in self.start_formulas])
        if not np.isfinite(self(start, sample.target, sample_weight=sample.weights)):
            raise ValueError(
                f"start gives the outputs {start.tolist()}, where the loss is not finite"
            )
        return list(minimise(self, sample, start))

    def __repr__(self) -> str:
        arguments, outputs = dict(enumerate(self.arguments)), dict(enumerate(self.output_names, 1))
        parts = [source(self.nll, arguments)]
        for name, nodes in (("mean", self.mean_formula), ("mode", self.mode_formula)):
            if nodes:
                parts.append(f"{name}={source(nodes, outputs)}")
        if self.targets > 1:
            parts.append(f"targets={self.targets}")
        if self.start_formulas:
            parts.append(f"start={source_of_several(self.start_formulas, _SUMMARIES)}")
        if self.support_formula:
            data = dict(enumerate(self.arguments[: self.targets]))
            parts.append(f"support={source(self.support_formula, data)}")
        if self.family:
            name, formulas = self.family
            parts.append(f"distribution=({name!r}, {source_of_several(formulas, outputs)})")
        return f"from_formula({', '.join(parts)})"


def _traced_start(start: Callable[..., Any], names: tuple[str, ...]) -> tuple[Named, ...]:
    """In the order of the outputs."""
    found = trace_several(start, range(1, 4))
    if (by_name := dict(found)).keys() == set(names):
        return tuple((None, by_name[name]) for name in names)
    if len(found) != len(names) or any(key for key, _ in found):
        raise ValueError(f"start must give one value for each of the outputs {names}")
    return found


def _traced_family(distribution: Any, outputs: range) -> tuple[str, tuple[Named, ...]]:
    from scipy import stats

    is_pair = isinstance(distribution, tuple | list) and len(distribution) == 2
    if not (is_pair and isinstance(distribution[0], str) and callable(distribution[1])):
        raise TypeError(
            "distribution must be a name in scipy.stats and a function of the outputs, such as "
            "('norm', lambda loc, log_scale: (loc, np.exp(log_scale)))"
        )
    name, arguments = distribution[0], trace_several(distribution[1], outputs)
    family: Any = getattr(stats, name, None)
    if not isinstance(family, stats.rv_continuous | stats.rv_discrete):
        raise ValueError(f"scipy.stats has no family of distributions named {name!r}")
    try:
        family(*(1 for key, _ in arguments if not key), **{key: 1 for key, _ in arguments if key})
    except TypeError as error:
        raise TypeError(f"scipy.stats.{name} does not take those arguments: {error}") from None
    return name, arguments


def from_formula(
    nll: Callable[..., Any],
    *,
    mean: Callable[..., Any] | None = None,
    mode: Callable[..., Any] | None = None,
    targets: int = 1,
    start: Callable[..., Any] | None = None,
    support: Callable[..., Any] | None = None,
    distribution: tuple[str, Callable[..., Any]] | None = None,
) -> Loss:
    """Make a loss from the negative log-likelihood of one sample, written in NumPy.

    The function is called once, with stand-ins that record what it does to them. The loss then
    computes that and its gradient in one compiled pass, in float64 and in the order written.

    Parameters
    ----------
    nll : callable
        `nll(y, output, ...)`, the loss of one sample, with 1 to 16 outputs. The arguments after
        the data give the loss its `output_names`. One with a default is a constant, not an output.
    mean : callable, optional
        `mean(output, ...)`, which `parameters` then reports as `"mean"`.
    mode : callable, optional
        `mode(output, ...)`, the peak of the distribution, for the method `mode`.
    targets : int, default 1
        How many of the first arguments of `nll` are data, up to 16. With more than one, the target
        has a last axis of that length.
    start : callable, optional
        `start(mean, median, std)`, from those weighted numbers of the first data column to a tuple
        of outputs. `initial_outputs` and the estimators go downhill from there, with no search.
    support : callable, optional
        `support(y, ...)`, true where the data are valid. Any others are a `ValueError`.
    distribution : tuple of (str, callable), optional
        The name of a family in `scipy.stats`, and a function from the outputs to its arguments, as
        a tuple or a dict. It serves the method `distribution`, and gives the mean if `mean` does
        not.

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
    `logaddexp`, `tanh`, `sin`, `cos`, `arctan` and `arcsinh`; and `expit`, `log_expit`, `gammaln`,
    `betaln`, `xlogy`, `erf`, `erfc`, `ndtr`, `log_ndtr` and `i0e` from `scipy.special`. A branch
    that `where` does not take cannot put NaN in the gradient. A formula is only as accurate as the
    way it is written.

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
    if not 1 <= (targets := integer("targets", targets)) <= MAX_TARGETS:
        raise ValueError(f"targets must be from 1 to {MAX_TARGETS}, not {targets}")
    arguments = tuple(p.name for p in required)
    if not 1 <= len(arguments) - targets <= MAX_OUTPUTS:
        raise ValueError(
            f"a formula takes {targets} column(s) of data and then 1 to {MAX_OUTPUTS} outputs, but "
            f"this one has {len(arguments)} arguments in all"
        )
    outputs = range(1, 1 + len(arguments) - targets)  # as `evaluate` numbers them
    return FormulaLoss(
        arguments=arguments,
        nll=trace(nll, range(len(arguments))),
        mean_formula=trace(mean, outputs) if mean else None,
        mode_formula=trace(mode, outputs) if mode else None,
        targets=targets,
        start_formulas=_traced_start(start, arguments[targets:]) if start else None,
        support_formula=trace(support, range(targets)) if support else None,
        family=_traced_family(distribution, outputs) if distribution else None,
    )
