"""Looks at X before a fit: its columns' scales, and whether some depend on the others."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, qr

from fusedloss._core.arrays import Array
from fusedloss._core.sparse import is_sparse
from fusedloss._fitting.constants import EPSILON
from fusedloss._fitting.data import Data, counted, weights_of
from fusedloss._fitting.linear import blocks
from fusedloss._fitting.linear.columns import Columns, squared

_MOST_GRAM_COLUMNS = 1500  # past this, the cube of the width is too much
_FAR = 1e4  # standard deviations from 0, past which a mean is subtracted before any product
_WELL_POSED = 1e-7  # a pivot of the correlations, which squares their condition


class Survey(NamedTuple):
    """What is known of X before a fit."""

    columns: Columns
    variances: Array  # of the features, with 1 for the first and 0 for one that is constant
    column_variances: Array  # of X itself
    gram: Array | None  # of the features, over the total weight; None if it was not needed
    to_basis: Array | None = None  # from coefficients to coordinates that give the same outputs


def _moments(data: Data) -> tuple[Columns, Array]:
    """The columns' means and variances."""
    whole = weights_of(data).sum()

    def sums(piece: Data) -> Array:
        piece = counted(piece)
        return np.asarray(weights_of(piece) @ piece.X)

    def variances(columns: Columns) -> Array:
        def sums_of_powers(piece: Data) -> Array:
            piece = counted(piece)
            X = columns.shifted(piece.X)
            return np.array([weights_of(piece) @ x for x in (X, squared(X))])

        mean, mean_square = blocks.total(data, sums_of_powers) / whole
        return np.asarray(mean_square - mean**2)

    centre = blocks.total(data, sums) / whole
    if not is_sparse(data.X):
        return Columns(centre), variances(Columns(centre, shift=centre))
    columns = Columns(centre)
    found = variances(columns)
    if (is_far := found * _FAR**2 < centre**2).any():
        X = counted(data).X
        is_full = np.bincount(X.indices, minlength=X.shape[1]) == X.shape[0]
        columns = Columns(centre, shift=np.where(is_far & is_full, centre, 0))
        found = variances(columns)
    return columns, found


def mean_gram(data: Data, columns: Columns) -> Array:
    def gram(piece: Data) -> Array:
        piece = counted(piece)
        return np.asarray(columns.grams(piece.X, weights_of(piece)[None])[0])

    found = blocks.total(data, gram)
    return np.asarray(found / found[0, 0])


def _covariance(gram: Array) -> Array:
    return np.asarray(gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]))


def _rough_mean(data: Data) -> Array:
    if blocks.is_lazy(data.X) or data.weights is not None:
        return np.asarray(blocks.sample(data, 256).X.mean(0, np.float64))
    return np.asarray(data.X[:: 1 + len(data.y) // 256].mean(0, np.float64))


def survey(
    data: Data, *, ridge: float, is_sample: bool, most_columns: float = _MOST_GRAM_COLUMNS
) -> Survey | None:
    """None if these rows are a sample that lacks a direction, which all the rows might have.

    `ridge` is the least that a penalty adds to a variance.
    """
    width = data.X.shape[1]
    has_gram = width <= most_columns and not (is_sparse(data.X) and ridge)
    gram: Array | None
    if has_gram and not is_sparse(data.X):
        # Any centre that is near the mean will do, and the Gram matrix has the variances.
        columns = Columns(_rough_mean(data))
        gram = mean_gram(data, columns)
        variances = gram.diagonal()[1:] - gram[0, 1:] ** 2
    else:
        columns, variances = _moments(data)
        gram = mean_gram(data, columns) if has_gram else None
    underflows = (variances < 1e-300) & (columns.centre != 0) & (np.abs(columns.centre) < 1e-140)
    if not np.isfinite(variances.sum()) or (underflows.any() and not ridge):
        raise NotFinite
    is_constant = variances <= (8 * EPSILON * columns.centre) ** 2 + 1e-300
    is_far = variances * _FAR**2 < columns.centre**2
    if not is_sparse(data.X) and (is_far & ~is_constant).any():
        columns = columns._replace(shift=columns.centre)
    variances = np.where(is_constant, 0, variances)
    if gram is None:
        is_whole = not (is_sample and is_constant.any())
        return Survey(columns, np.append(1, variances), variances, None) if is_whole else None

    covariance = _covariance(gram)
    covariance.flat[:: width + 1] += ridge
    factor, failed = lapack.dpotrf(covariance, lower=True)
    is_well_posed = (factor.diagonal() ** 2 > _WELL_POSED * (variances + ridge)).all()
    if (
        not failed
        and is_well_posed
        and not (is_constant & (columns.centre != 0 if ridge else True)).any()
    ):
        return Survey(columns, np.append(1, variances), variances, gram)
    if is_sample:
        return None
    columns, to_basis = _whitened(
        data, columns, covariance=_covariance(gram), variances=variances, has_ridge=ridge > 0
    )
    gram = mean_gram(data, columns)
    return Survey(columns, gram.diagonal().copy(), variances, gram, to_basis)


class NotFinite(ValueError):
    """X holds a NaN or an infinity, or numbers whose squares leave the range."""


def _disentangled(directions: Array) -> Array:
    """The same span, with exact zeros, so that no large column's rounding falls on a small one."""
    pivots = qr(directions.T, mode="r", pivoting=True)[1][: directions.shape[1]]
    apart = np.linalg.solve(directions[pivots].T, directions.T).T
    return np.where(np.abs(apart) > 1e-12, apart, 0)


def _whitened(
    data: Data, columns: Columns, *, covariance: Array, variances: Array, has_ridge: bool
) -> tuple[Columns, Array]:
    """A basis of the directions in which the rows differ beyond rounding, and `to_basis`.

    A Gram matrix loses a direction whose size is under 1e-8, so small ones are measured again.
    """
    varies = np.flatnonzero(variances)
    std = np.sqrt(variances[varies])
    values, vectors = np.linalg.eigh(covariance[np.ix_(varies, varies)] / std / std[:, None])

    def in_columns(standardised: Array) -> Array:
        basis = np.zeros((len(variances), standardised.shape[1]))
        basis[varies] = standardised / std[:, None]
        return basis

    is_small = values < _WELL_POSED
    large, small = vectors[:, ~is_small] / np.sqrt(values[~is_small]), vectors[:, is_small]
    # Less their regression on the large ones, which is rounding error of the first look.
    both = np.column_stack([large, small])
    again = _covariance(mean_gram(data, columns._replace(basis=in_columns(both), is_delicate=True)))
    count = large.shape[1]
    slopes = np.linalg.solve(again[:count, :count], again[:count, count:])
    squares, turn = np.linalg.eigh(again[count:, count:] - again[count:, :count] @ slopes)
    small, sizes = (small - large @ slopes) @ turn, np.sqrt(squares.clip(0))

    epsilon = np.finfo(data.X.dtype if data.X.dtype == np.float32 else np.float64).eps
    magnitudes = np.hypot(1, columns.centre[varies] / std)[:, None]
    noise = (
        4 * epsilon * np.linalg.norm(small * magnitudes, axis=0)
        + 1e-13
        + 1e-7 * sizes.max(initial=0)
    )
    is_real = sizes > noise
    basis = in_columns(np.column_stack([large, small[:, is_real] / sizes[is_real]]))
    # The last rows of the inverse are for the directions that X lacks.
    to_basis = np.zeros(basis.T.shape)
    whole = np.column_stack([large, small[:, is_real], small[:, ~is_real]])
    lengths = np.append(np.ones(count), sizes[is_real])[:, None]
    to_basis[:, varies] = lengths * np.linalg.inv(whole)[: len(lengths)] * std
    if has_ridge and not is_real.all():
        # A penalty wants no coefficients along a direction that X lacks, in X's own units.
        lacking = np.linalg.qr(in_columns(_disentangled(small[:, ~is_real])))[0]
        basis -= lacking @ (lacking.T @ basis)
    if not is_real.any():
        return columns._replace(basis=basis), to_basis
    shift = columns.shift if is_sparse(data.X) else columns.centre
    return Columns(columns.centre, basis, shift, is_delicate=True), to_basis
