"""The covariance of a linear model's fitted numbers."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._fitting.data import Data
from fusedloss._fitting.linear.far_rows import far_distances, idle_rows, without
from fusedloss._fitting.linear.likelihood import Likelihood
from fusedloss._fitting.linear.survey import Survey, survey


def _outer_gradients(loss: Loss, table: Array, y: Array, weights: Array | None) -> Array:
    """As `row_hessians` has them. A weight counts as that many rows, and so is not squared."""
    _, grad = loss.value_and_grad(table, y, reduction="sum")
    first, second = np.tril_indices(table.shape[1])
    return np.asarray(grad.T[first] * grad.T[second] * (1 if weights is None else weights))


def _outer_totals(loss: Loss, table: Array, y: Array, weights: Array | None) -> Array:
    """For proportions. A row's trials do not each have its residual, but make it together."""
    return _outer_gradients(loss, table, y, None if weights is None else weights**2)


class Fit:
    """Fitted numbers, beside the rows that they are to be judged on."""

    def __init__(
        self, loss: Loss, data: Data, *, coef: Array, intercept: Array, is_shared: Array
    ) -> None:
        found = survey(data, ridge=0, is_sample=False, most_columns=np.inf)
        assert found is not None
        distances = far_distances(data, found.column_variances)
        is_idle = idle_rows(loss, data, distances, coef=coef, intercept=intercept)
        if is_idle.any():
            found = survey(without(data, is_idle), ridge=0, is_sample=False, most_columns=np.inf)
            assert found is not None
        columns = found.columns
        self.likelihood = Likelihood(loss, data, columns, alpha=0, is_shared=is_shared)
        # The coordinates with the same outputs, though the coefficients may lie outside the basis.
        slopes = coef if found.to_basis is None else coef @ found.to_basis.T
        self.theta = np.column_stack([intercept + coef @ columns.centre, slopes])
        self.mean_loss = self.likelihood.at(self.theta).value
        self.rows = self.likelihood.whole
        self.is_determined = _determined(found)

    @property
    def free_count(self) -> int:
        """How many numbers the rows determine."""
        is_free = self.likelihood.is_free
        return int(is_free.sum() - self.likelihood.has_common_shift * is_free[0].sum())

    def covariance(self, *, robust: bool) -> Array:
        """Of each output's intercept and coefficients in turn, with 0 where none is fitted."""
        likelihood = self.likelihood
        hessian = likelihood.hessian(self.theta)
        inverse = _inverse(likelihood.without_common_shift(hessian))
        if likelihood.has_common_shift:  # the numbers are those whose sum over the classes is 0
            count = len(self.theta)
            centring = np.kron(np.eye(count) - 1 / count, np.eye(len(hessian) // count))
            inverse = centring @ inverse @ centring
        if robust:
            has_trials = (
                likelihood.loss.spec.target.kind == "binary" and (likelihood.data.y % 1).any()
            )
            outer = _outer_totals if has_trials else _outer_gradients
            meat = likelihood.only_free(likelihood.weighted_gram(self.theta, outer))
            inverse = inverse @ meat @ inverse
        elif likelihood.loss.spec.least_squares:
            left = self.rows - self.free_count
            inverse *= 2 * self.mean_loss * self.rows / left if left > 0 else np.nan
        to_raw = np.kron(np.eye(len(self.theta)), likelihood.columns.to_raw())
        to_raw = to_raw[:, likelihood.is_free.ravel()]
        return np.asarray(to_raw @ inverse @ to_raw.T / self.rows)


def _determined(found: Survey) -> Array:
    """For the intercept and then each coefficient, False if others can take its place."""
    centre, basis = found.columns.centre, found.columns.basis
    if basis is None or found.to_basis is None:
        return np.ones(1 + len(centre), bool)
    # A column is a change of the coefficients that moves every row's output alike.
    idle = np.eye(len(centre)) - basis @ found.to_basis
    is_own = np.abs(idle.diagonal()) < 1e-6
    noise = 1e-6 * np.linalg.norm(found.to_basis, axis=0) + 1e-9 * np.abs(centre) @ np.abs(idle)
    # A constant column's coefficient is held at 0, and so leaves the intercept its place.
    shifts = (np.abs(centre @ idle) > noise) & ~is_own & basis.any(1)
    return np.append(not shifts.any(), is_own)


def _inverse(information: Array) -> Array:
    scale = np.sqrt(np.abs(information.diagonal()))
    if scale.all() and np.isfinite(information).all():
        values, vectors = np.linalg.eigh(information / scale / scale[:, None])
        if values[0] > 1e-13 * values[-1]:
            vectors /= scale[:, None]
            return np.asarray(vectors / values @ vectors.T)
    raise ValueError(
        "the observed information is not positive definite, so these numbers are no maximum of "
        "these rows' likelihood, or the loss has an output that the rows do not determine"
    )
