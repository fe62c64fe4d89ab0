"""The coordinates in which a fit sees X: centred, and without the directions that X lacks."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.sparse import is_sparse
from fusedloss._fusedloss import add_sparse_gram


class Columns(NamedTuple):
    """A fit's features are 1 and then `(X - centre) @ basis`."""

    centre: Array
    basis: Array | None = None  # None for the columns themselves
    shift: Array | None = None  # the part of `centre` that must come off X itself
    is_delicate: bool = False  # so must the basis, before a Gram matrix squares it

    def shifted(self, X: Any) -> Any:
        if self.shift is None:
            return X
        if not is_sparse(X):
            return X - self.shift
        moved = X.astype(np.float64)  # only a column with no gaps has a shift
        moved.data -= self.shift[moved.indices]
        return moved

    @property
    def unshifted(self) -> Array:
        return self.centre if self.shift is None else self.centre - self.shift

    def to_layer(self, theta: Array) -> tuple[Array, Array]:
        """The weight and the bias for the shifted X, from a row of coordinates for each output."""
        weight = theta[:, 1:] if self.basis is None else theta[:, 1:] @ self.basis.T
        return weight, theta[:, 0] - weight @ self.unshifted

    def from_layer(self, by_weight: Array, by_bias: Array) -> Array:
        """The same for gradients, the other way."""
        centred = by_weight - by_bias[:, None] * self.unshifted
        return np.concatenate(
            [by_bias[:, None], centred if self.basis is None else centred @ self.basis], 1
        )

    def to_raw(self) -> Array:
        """The matrix from one output's coordinates to its intercept and coefficients."""
        basis = np.eye(len(self.centre)) if self.basis is None else self.basis
        return np.block(
            [[np.ones((1, 1)), -(self.centre @ basis)[None]], [np.zeros((len(basis), 1)), basis]]
        )

    def features(self, X: Any) -> Array:
        """A row for each feature, of a dense X or of any if the basis is delicate."""
        dense = X.toarray() if is_sparse(X) else X
        features = np.empty((1 + dense.shape[1], len(dense)))
        features[0] = 1
        np.subtract(dense.T, self.centre[:, None], out=features[1:])
        if self.basis is None:
            return features
        return np.concatenate([features[:1], self.basis.T @ features[1:]])

    def grams(self, X: Any, weights: Array) -> Array:
        """The features' Gram matrix for each row of `weights`."""
        if not is_sparse(X) or self.is_delicate:
            return grams_of(self.features(X), weights)
        X, width = self.shifted(X), X.shape[1]
        grams = np.zeros((len(weights), 1 + width, 1 + width))
        for gram, weight in zip(grams, weights, strict=True):
            lower = np.zeros((width, width))
            add_sparse_gram(lower, X.data, X.indices, X.indptr, weight)
            whole, sums, mean = weight.sum(), weight @ X, self.unshifted
            centred = sums - whole * mean
            gram[0, 0], gram[0, 1:], gram[1:, 0] = whole, centred, centred
            gram[1:, 1:] = (
                lower + np.tril(lower, -1).T - np.outer(mean, sums) - np.outer(centred, mean)
            )
        if self.basis is None:
            return grams
        projection = np.zeros((1 + width, 1 + self.basis.shape[1]))
        projection[0, 0], projection[1:, 1:] = 1, self.basis
        return np.asarray(projection.T @ grams @ projection)


def grams_of(features: Array, weights: Array) -> Array:
    weighted = (weights[:, None, :] * features).reshape(-1, features.shape[1])
    return np.asarray(weighted @ features.T).reshape(len(weights), len(features), -1)


def squared(X: Any) -> Any:
    if not is_sparse(X):
        return np.square(X, dtype=np.float64)
    return type(X)((np.square(X.data, dtype=np.float64), X.indices, X.indptr), X.shape)
