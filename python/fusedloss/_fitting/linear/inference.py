"""The covariance of a linear model's fitted numbers."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._fitting.data import Data
from fusedloss._fitting.linear.likelihood import Likelihood
from fusedloss._fitting.linear.survey import survey


def _outer_gradients(loss: Loss, table: Array, y: Array, weights: Array | None) -> Array:
    """As `row_hessians` has them. A weight counts as that many rows, and so is not squared."""
    _, grad = loss.value_and_grad(table, y, reduction="sum")
    first, second = np.tril_indices(table.shape[1])
    return np.asarray(grad.T[first] * grad.T[second] * (1 if weights is None else weights))


class Fit:
    """Fitted numbers, beside the rows that they are to be judged on."""

    def __init__(
        self, loss: Loss, data: Data, *, coef: Array, intercept: Array, is_shared: Array
    ) -> None:
        found = survey(data, ridge=0, is_sample=False, most_columns=np.inf)
        assert found is not None
        columns = found.columns
        self.likelihood = Likelihood(loss, data, columns, alpha=0, is_shared=is_shared)
        # The coordinates with the same outputs, though the coefficients may lie outside the basis.
        slopes = coef if found.to_basis is None else coef @ found.to_basis.T
        self.theta = np.column_stack([intercept + coef @ columns.centre, slopes])
        self.mean_loss = self.likelihood.at(self.theta).value
        self.rows = self.likelihood.whole
        # The intercept, and then each coefficient: False if other columns can take its place.
        self.is_determined = np.ones(1 + len(columns.centre), bool)
        if columns.basis is not None and found.to_basis is not None:
            self.is_determined[1:] = (
                np.abs(np.einsum("ij,ji->i", columns.basis, found.to_basis) - 1) < 1e-6
            )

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
            meat = likelihood.only_free(likelihood.weighted_gram(self.theta, _outer_gradients))
            inverse = inverse @ meat @ inverse
        elif likelihood.loss.spec.least_squares:
            left = self.rows - self.free_count
            inverse *= 2 * self.mean_loss * self.rows / left if left > 0 else np.nan
        to_raw = np.kron(np.eye(len(self.theta)), likelihood.columns.to_raw())
        to_raw = to_raw[:, likelihood.is_free.ravel()]
        return np.asarray(to_raw @ inverse @ to_raw.T / self.rows)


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
