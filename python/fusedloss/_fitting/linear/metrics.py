"""Stand-ins for the inverse Hessian, from cheap to exact, and BFGS on top of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fusedloss._core.arrays import Array
from fusedloss._fitting.data import Data, counted
from fusedloss._fitting.linear import blocks
from fusedloss._fitting.linear.columns import squared
from fusedloss._fitting.linear.likelihood import Likelihood
from fusedloss._fitting.linear.survey import Survey


class Metric(NamedTuple):
    solve: Callable[[Array], Array]  # from a gradient to minus its Newton step
    theta: Array | None  # where it is the curvature, for all rows; None if it is a mere guess
    downhill: Array | None = None  # a direction of negative curvature, if there is one


def _solver(matrix: Array) -> tuple[Callable[[Array], Array], Array | None]:
    """With the sizes of the eigenvalues in their place, if some are not positive."""
    factor, failed = lapack.dpotrf(matrix, lower=True)
    if not failed:
        return lambda b: lapack.dpotrs(factor, b, lower=True)[0], None
    diagonal = np.abs(matrix.diagonal())
    scale = 1 / np.sqrt(np.maximum(diagonal, 1e-30 * diagonal.max() + 1e-300))
    values, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    vectors *= scale[:, None]
    inverse = (
        vectors / np.maximum(np.abs(values), 1e-10 * np.abs(values).max() + 1e-300) @ vectors.T
    )
    return inverse.__matmul__, vectors[:, 0] if values[0] < -1e-6 else None


def _is_well_posed(matrix: Array) -> bool:
    factor, failed = lapack.dpotrf(matrix, lower=True)
    return not failed and bool((factor.diagonal() ** 2 > 1e-12 * matrix.diagonal()).all())


def exact(likelihood: Likelihood, theta: Array) -> Metric | None:
    """None if the Hessian has left the range, or too few rows lie where a sharp loss bends."""
    hessian, is_free = likelihood.hessian(theta), likelihood.is_free
    if not np.isfinite(hessian.sum()):
        return None
    if likelihood.loss.spec.sharp and not _is_well_posed(hessian):
        return None
    solve, downhill = _solver(likelihood.without_common_shift(hessian))

    def placed(free: Array) -> Array:
        whole = np.zeros(is_free.shape)
        whole[is_free] = free
        return whole

    return Metric(
        solve=lambda grad: placed(solve(grad[is_free])),
        theta=theta,
        downhill=None if downhill is None else placed(downhill),
    )


def from_gram(likelihood: Likelihood, gram: Array, curvatures: Array) -> Metric:
    """As if every row had its output's mean curvature. That is exact where a GLM starts."""
    is_shared, ridge = likelihood.is_shared, likelihood.penalty if likelihood.alpha else 0
    if likelihood.loss.spec.target.kind == "class":
        # One factor serves all classes, which keeps their sum from drifting too.
        curvatures = np.full(len(curvatures), curvatures.sum() / (len(curvatures) - 1))
    solvers = {h: _solver(h * gram + ridge)[0] for h in set(curvatures[~is_shared].tolist())}

    def solve(grad: Array) -> Array:
        if len(solvers) == 1 and not is_shared.any():
            return np.asarray(solvers[curvatures[0]](grad.T).T)
        rows = zip(grad, curvatures, is_shared, strict=True)
        return np.array([g / h if shared else solvers[h](g) for g, h, shared in rows])

    return Metric(solve, None)


def diagonal(likelihood: Likelihood, survey: Survey, rows: Array, theta: Array) -> Metric:
    """Each column alone with the level. `rows` has the rows' curvatures, a column an output."""
    columns, data = likelihood.columns, counted(likelihood.data)
    rows = rows / likelihood.whole
    levels = rows.sum(0)[:, None] + 1e-300

    def sums_of_powers(piece: Data) -> Array:
        X = columns.shifted(piece.X)
        return np.array([piece.y.T @ x for x in (X, squared(X))])

    sums, squares = blocks.total(data._replace(y=rows), sums_of_powers)
    means = sums / levels
    spreads = np.maximum(squares - means * sums, 1e-12 * squares) + likelihood.alpha
    is_open = (survey.variances[1:] > 0) & likelihood.is_free[:, 1:] & (spreads > 0)
    inverse, means = is_open / np.where(is_open, spreads, 1), means - columns.unshifted

    def solve(grad: Array) -> Array:
        slopes = (grad[:, 1:] - grad[:, :1] * means) * inverse
        level = grad[:, :1] / levels - np.sum(slopes * means, 1, keepdims=True)
        return np.concatenate([level, slopes], 1)

    return Metric(solve, theta)


class Memory:
    """The last steps, and how the gradient turned in each. It applies BFGS in its compact form."""

    def __init__(self, size: int, *, most: int) -> None:
        self.steps, self.turns = np.empty((2, most, size))
        self.products = np.zeros((most, most))  # of each step with each later turn
        self.count = 0

    def add(self, step: Array, turn: Array) -> None:
        if not np.vdot(step, turn) > 0:
            return
        if self.count == len(self.steps):  # the older half is dropped
            self.count = kept = self.count // 2
            self.steps[:kept], self.turns[:kept] = self.steps[-kept:], self.turns[-kept:]
            self.products[:kept, :kept] = self.products[-kept:, -kept:]
        last = self.count
        self.count += 1
        self.steps[last], self.turns[last] = step.ravel(), turn.ravel()
        self.products[: last + 1, last] = self.steps[: last + 1] @ self.turns[last]

    def solve(self, metric: Metric, grad: Array) -> Array:
        if not self.count:
            return metric.solve(grad)
        steps, turns = self.steps[: self.count], self.turns[: self.count]
        products = self.products[: self.count, : self.count]
        first = lapack.dtrtrs(products, steps @ grad.ravel())[0]
        guess = metric.solve(grad - (first @ turns).reshape(grad.shape)).ravel()
        second = lapack.dtrtrs(products, products.diagonal() * first - turns @ guess, trans=1)[0]
        return np.asarray(guess + second @ steps).reshape(grad.shape)
