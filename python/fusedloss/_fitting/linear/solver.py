"""Fits a sample of the rows first, whose Hessian then lets a few passes over all of them finish."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._core.sparse import is_sparse
from fusedloss._fitting.data import Data, counted, weights_of
from fusedloss._fitting.linear import blocks
from fusedloss._fitting.linear.descent import Descent, Outcome, Scales, Trouble
from fusedloss._fitting.linear.far_rows import far_distances, idle_rows, without
from fusedloss._fitting.linear.likelihood import Likelihood
from fusedloss._fitting.linear.survey import NotFinite, survey
from fusedloss._fitting.outputs import constant_outputs
from fusedloss._fitting.plateau import edge_of_plateau, is_certain
from fusedloss._fitting.search import best_shift
from fusedloss._fitting.state import State

_ROWS_A_COLUMN = 150  # in a sample; its Hessian is then within about a sixth of the whole's
_MOST_SAMPLED = 1 << 21  # elements of X
_MOST_DENSIFIED = 1000  # columns
_START_ROWS = 20_000
_USUAL_STEPS = 12  # a far row takes more, since each step moves its output by about 1
# For the gain that is left, before a last step that takes most of it. A small fit can afford more.
_TOLERANCE, _SMALL_TOLERANCE, _SAMPLE_TOLERANCE = 1e-12, 1e-15, 1e-4


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def scipys_blas() -> Any:
    """SciPy's wheels have a BLAS of their own, whose threads fight NumPy's for the cores."""
    paths = [library["filepath"] for library in _blas().info()]
    return _blas().select(filepath=[x for x in paths if Path(x).parent.name == "scipy.libs"])


class Solution(NamedTuple):
    """Where the solver stopped, in the units of X."""

    coef: Array  # a row for each output
    intercept: Array
    steps: int
    trouble: Trouble | None
    output: int  # that runs off


def _start(loss: Loss, data: Data, few: Data) -> State:
    """Constant outputs, on some of the rows."""
    if loss.spec.target.kind == "class":  # a rare class may be missing from those
        counts = np.bincount(data.y, data.weights)
        start = loss.initial_outputs(np.arange(len(counts)), counts)
    else:
        start = loss.initial_outputs(few.y, few.weights)
    table = constant_outputs(start, len(few.y), few.offset)
    state = State(loss, (None,) * len(start), table, few.y, few.weights)
    if few.offset is not None:
        table[:, 0] -= np.average(few.offset, weights=few.weights)
        for column in range(len(loss.spec.outputs)):
            table[:, column] += best_shift(state, column, first=1, tolerance=1e-3, longest=30)
    for column, output in enumerate(loss.spec.outputs):
        if column and output.role != "spread":
            table[:, column] = edge_of_plateau(state.thinned(2000), column, table[0, column])
    return state


def _sample_sizes(data: Data, outputs: int) -> list[int]:
    """A sparse X has too many rare columns for a sample to tell much."""
    rows, width = data.X.shape
    size = max(
        _ROWS_A_COLUMN * (1 + width), min(rows // 50, _MOST_SAMPLED // (1 + width)), 1000 * outputs
    )
    return (
        []
        if is_sparse(data.X)
        else [x for x in (size, 8 * size) if 6 * x <= rows and x * width <= 4 * _MOST_SAMPLED]
    )


def solve(loss: Loss, data: Data, *, alpha: float, is_shared: Array) -> Solution:
    """Minimises the mean loss plus alpha / 2 times the sum of the squared coefficients.

    A shared output gets an intercept alone. It raises `NotFinite` if the
    loss is not finite where it starts.
    """
    rows, width = data.X.shape
    if is_sparse(data.X) and rows <= width <= _MOST_DENSIFIED:  # only whitening can solve that
        data = data._replace(X=data.X.toarray())
    # A BLAS's threads spin after a product, on the cores that the next pass needs.
    threads: AbstractContextManager[Any] = nullcontext()
    if rows * width > 1e5 or width * len(is_shared) > 50:
        threads = _blas().limit(limits=1) if width < 200 else scipys_blas().limit(limits=1)
    with threads, np.errstate(all="ignore"):  # a step that overflows gives a point that is refused
        descent, outcome = _descend(loss, data, alpha=alpha, is_shared=is_shared)
        found = _solution(descent, outcome)
        if found.trouble is None and found.steps <= _USUAL_STEPS:
            return found
        distances = far_distances(data, None if found.trouble else descent.survey.column_variances)
        return _beside_far_rows(descent.likelihood, distances, found)


def _beside_far_rows(whole: Likelihood, distances: Array, first_try: Solution) -> Solution:
    """Fits without the far rows, and takes back those that would pull, until none do."""
    found, has_maximum = first_try, False
    while distances.any():
        near = without(whole.data, distances > 0)
        alpha = whole.alpha * whole.whole / weights_of(near).sum()
        try:
            fit = _solution(*_descend(whole.loss, near, alpha=alpha, is_shared=whole.is_shared))
        except ValueError:  # the near rows alone cannot be fitted
            break
        has_maximum |= fit.trouble is None
        is_idle = idle_rows(
            whole.loss, whole.data, distances, coef=fit.coef, intercept=fit.intercept
        )
        if is_idle[distances > 0].all():
            found = fit
            break
        distances = distances * is_idle
    # More rows cannot separate what fewer did not.
    is_false_alarm = (
        has_maximum and found.trouble == "runs off" and len(whole.loss.spec.outputs) == 1
    )
    return found._replace(trouble=None) if is_false_alarm else found


def _solution(descent: Descent, outcome: Outcome) -> Solution:
    outcome = _checked(descent, outcome)
    columns, theta = descent.likelihood.columns, outcome.theta
    coef, bias = columns.to_layer(theta)
    intercept = bias if columns.shift is None else bias - coef @ columns.shift
    if descent.likelihood.has_common_shift:
        coef, intercept = coef - coef.mean(0), intercept - intercept.mean()
    output = 0 if outcome.direction is None else int(descent.sizes(outcome.direction).argmax())
    return Solution(coef.copy(), intercept, outcome.steps, outcome.trouble, output)


def _checked(descent: Descent, outcome: Outcome) -> Outcome:
    """Looks for what the descent's own tests cannot see."""
    spec = descent.likelihood.loss.spec
    y = counted(descent.likelihood.data._replace(X=None)).y
    if is_certain(descent.likelihood.loss, y):
        return outcome._replace(trouble="is certain")
    if outcome.trouble:
        return outcome
    if spec.target.kind == "count" and not y.any():  # the gradient has underflowed
        return outcome._replace(trouble="runs off")
    if spec.has_weightless_class:  # it starts where all is flat
        return outcome._replace(trouble="runs off")
    if not spec.smooth and spec.outputs[0].link is None:
        direction = descent.endless_direction(outcome.theta)
        if direction is not None:
            return outcome._replace(trouble="runs off", direction=direction)
    return outcome


def _descend(loss: Loss, data: Data, *, alpha: float, is_shared: Array) -> tuple[Descent, Outcome]:
    without_x = data._replace(X=None)
    sizes = _sample_sizes(data, len(loss.spec.outputs))
    few = (
        counted(without_x)
        if len(data.y) <= _START_ROWS
        else blocks.sample(without_x, sizes[0] if sizes else _START_ROWS)
    )
    if not np.ptp(few.y, axis=0).any():  # the sample has missed every event
        few = counted(without_x)
    start = _start(loss, data, few)
    scales = Scales.of(start)
    is_small = len(data.y) * (1 + data.X.shape[1]) * len(is_shared) < 1e6
    tolerance = _SMALL_TOLERANCE if is_small else _TOLERANCE
    ridge = 1e-2 * alpha / scales.curvatures.max()

    def descent_on(rows: Data, found: Any) -> Descent:
        likelihood = Likelihood(loss, rows, found.columns, alpha=alpha, is_shared=is_shared)
        return Descent(likelihood, found, scales)

    def constant(descent: Descent) -> Array:
        theta = np.zeros(descent.likelihood.is_free.shape)
        theta[:, 0] = start.table[0]
        theta[0, 0] -= 0 if few.offset is None else few.offset[0]
        return theta

    for size in sizes:
        sample = blocks.sample(data, size)
        if found := survey(sample, ridge=ridge, is_sample=True):
            descent = descent_on(sample, found)
            rough = descent.run(constant(descent), tolerance=_SAMPLE_TOLERANCE, patience=40)
            if rough.trouble is None or not scales.is_smooth:
                descent = descent_on(data, found)
                try:
                    outcome = descent.run(rough.theta, tolerance=tolerance, inherited=rough.metric)
                except NotFinite:  # the sample's fit overflows on a row that it has not seen
                    continue
                if outcome.trouble == "stalls":  # or is far from suiting one
                    break
                return descent, outcome._replace(steps=rough.steps + outcome.steps)

    descent = descent_on(data, survey(data, ridge=ridge, is_sample=False))
    return descent, descent.run(constant(descent), tolerance=tolerance)
