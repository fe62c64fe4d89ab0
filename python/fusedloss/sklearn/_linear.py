"""A linear model for every parameter of a distribution."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import _check_feature_names_in, check_is_fitted, validate_data

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._core.options import number
from fusedloss._fitting.data import Data, counted
from fusedloss._fitting.linear import blocks
from fusedloss._fitting.linear.inference import Fit
from fusedloss._fitting.linear.solver import Solution, solve
from fusedloss._fitting.linear.survey import NotFinite
from fusedloss._fitting.plateau import CERTAIN
from fusedloss.sklearn._base import LikelihoodModel
from fusedloss.sklearn._one_hot import one_hot, one_hot_names


def _check_finite(data: Data) -> None:
    def check(piece: Data) -> Array:
        assert_all_finite(counted(piece).X, input_name="X")
        return np.zeros(())

    blocks.total(data, check)


def _by_rows(X: Any) -> Any:
    """A Dask array or DataFrame, as an array whose chunks are whole rows of known number."""
    X = X.to_dask_array(lengths=True) if hasattr(X, "to_dask_array") else X
    if X.ndim != 2 or X.dtype.kind not in "biuf":
        raise ValueError(f"a Dask X must be a table of numbers, not {X.ndim}-D of {X.dtype}")
    X = X.copy().compute_chunk_sizes() if np.isnan(X.shape).any() else X
    return X if X.numblocks[1] == 1 else X.rechunk({0: "auto", 1: -1})


class LinearModel(LikelihoodModel):
    """Maximum likelihood with every output linear in X, which need not be standardised.

    It minimises the mean loss plus `alpha / 2` times the sum of the squared coefficients. It is a
    classifier if the loss's target is a class, and otherwise a regressor. X is never copied, and
    may be a memory map or a Dask array. A DataFrame's categories and strings are encoded one-hot.

    Parameters
    ----------
    loss : Loss
        One that takes its outputs as one array, and whose gradient is that of its value.
    alpha : float
        The strength of the penalty, which leaves the intercepts alone.
    shared : sequence of str
        Those of `loss.output_names` that are one fitted constant each.

    Attributes
    ----------
    coef_ : ndarray of shape (n_columns,) or (n_outputs, n_columns)
        In the units of X, with a row for each output or class if there are several.
        `get_feature_names_out` names the columns.
    intercept_ : float or ndarray of shape (n_outputs,)
        The outputs where X is 0.
    n_iter_ : int
        The steps that the solver took.
    classes_ : ndarray of shape (n_classes,)
        A classifier's labels, sorted.

    Examples
    --------
    >>> import fusedloss as fl
    >>> from fusedloss.sklearn import LinearModel
    >>> X, y = [[0], [0], [1], [1]], [1, 3, 4, 8]
    >>> model = LinearModel(fl.HeteroscedasticNLL()).fit(X, y)
    >>> model.predict_distribution([[0], [1]]).std().round(3).tolist()
    [1.0, 2.0]
    """

    coef_: Array
    intercept_: Any

    def __init__(self, loss: Loss, alpha: float = 0.0, shared: Sequence[str] = ()) -> None:
        self.loss = loss
        self.alpha = alpha
        self.shared = shared

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> LinearModel:
        """Finds the coefficients, and warns if they are no maximum of the likelihood.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features.
        y : array of shape (n_samples,)
            The target, with a second axis for `Censored` or a formula's several data columns.
            Class labels may be strings. For `BinaryCrossEntropy` it may be proportions,
            with their numbers of trials as `sample_weight`.
        sample_weight : array of shape (n_samples,), optional
            Not negative. A row of weight 0 is left out.
        offset : array of shape (n_samples,), optional
            Added to the first output, as a log exposure is to a log mean.

        Returns
        -------
        LinearModel
            This model.

        Examples
        --------
        >>> import numpy as np
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> X, claims, years = [[0], [1]], [20, 6], [10, 1]
        >>> model = LinearModel(fl.PoissonNLL()).fit(X, claims, offset=np.log(years))
        >>> np.exp(model.coef_).round(3).tolist()  # the ratio of the two rates
        [3.0]
        """
        alpha = number("alpha", self.alpha)
        self.drops_first_ = alpha == 0
        data = self._data(X, y, sample_weight=sample_weight, offset=offset, reset=True)
        if not self.loss.spec.exact_gradient:
            raise ValueError(
                f"LinearModel cannot fit {self.loss!r}: a line search needs the value's own "
                "gradient, and these options give another"
            )
        if offset is not None and self.loss.spec.target.kind == "class":
            raise ValueError(
                "an offset would move only the first class's logit, so classes take none"
            )
        try:
            found = solve(self._encoded_loss, data, alpha=alpha, is_shared=self._is_shared())
        except NotFinite:
            _check_finite(data)
            raise ValueError(
                "the loss or its gradient is not finite at the best constant outputs, or X is too "
                "large or small to square, so it cannot be fitted"
            ) from None
        if found.trouble:
            warnings.warn(self._explained(found), ConvergenceWarning, stacklevel=2)
        has_one = len(found.coef) == 1
        self.coef_ = found.coef[0] if has_one else found.coef
        self.intercept_ = found.intercept[0] if has_one else found.intercept
        self.n_iter_ = found.steps
        return self

    def _is_shared(self) -> Array:
        """For each output, or each class."""
        names = self.loss.output_names
        shared = [self.shared] if isinstance(self.shared, str) else list(self.shared)
        if not set(shared) <= set(names):
            raise ValueError(f"shared is {self.shared!r}, but the loss's outputs are {names}")
        copies = len(self.classes_) if self.loss.spec.target.kind == "class" else 1
        return np.array([name in shared for name in names] * copies)

    def _explained(self, found: Solution) -> str:
        start = f"LinearModel has not reached a maximum of the likelihood in {found.steps} steps"
        if found.trouble == "stalls":
            return (
                f"{start}: no step lowers the loss, though its gradient is not 0. An output may be "
                "at the edge of its domain, which a log or a logit would remove"
            )
        if found.trouble == "collapses":
            return (
                f"{start}, and there is none: the spread shrinks to 0 on rows that are fitted "
                "exactly. Share the spread, or use a positive alpha"
            )
        if found.trouble == "is certain":
            return f"{start}, and there is none: {CERTAIN}"
        has_classes = self.loss.spec.target.kind == "class"
        output = self.loss.spec.outputs[0 if has_classes else found.output]
        if output.role in ("shape", "spread", "share") or (
            output.role is None and found.output > 0
        ):
            return (
                f"{start}, and there is none: {output.name} runs off to infinity, on some rows or "
                "all. The distribution's limit there fits as well, so fix that output or share it"
            )
        return (
            f"{start}, and there is none, because of separation: X tells some targets with "
            f"certainty, such as a class or counts of 0, so {output.name} runs off to infinity. "
            "Use a positive alpha, or merge or drop those columns"
        )

    def _features(self, X: Any, *, reset: bool, weights: Array | None = None) -> Any:
        """The first pass over a dense X finds any NaN, so that is not looked for here."""
        if self.categories_ is not None:
            self._check_table(X, reset=reset)
            X = one_hot(X, self.categories_, drops_first=self.drops_first_, weights=weights)
        elif blocks.is_lazy(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return _by_rows(X)
        elif (
            type(X) in (np.ndarray, np.memmap) and X.ndim == 2 and X.size and X.dtype.kind in "biuf"
        ):
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            checks = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
            X = validate_data(self, X, reset=reset, accept_sparse="csr", **checks)
        if not sparse.issparse(X):
            return np.asarray(X)
        if not np.isfinite(X.data.sum()):
            _check_finite(Data(X, np.empty(X.shape[0]), weights, None))
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        return X

    def _raw_outputs(self, X: Any) -> Array:
        weight, rows = np.atleast_2d(self.coef_).T, Data(X, np.empty(X.shape[0]), None, None)

        def of_block(block: Data) -> Array:
            is_plain = block.X.dtype == np.float64  # any other would be copied whole
            parts = [piece.X @ weight for piece in ([block] if is_plain else blocks.pieces(block))]
            outputs = parts[0] if len(parts) == 1 else np.concatenate(parts)
            if not np.isfinite(outputs.sum()) or not weight.any(1).all():
                _check_finite(block)
            return np.asarray(outputs + self.intercept_)

        with np.errstate(invalid="ignore"):
            parts = blocks.each_block(rows, of_block)
        return np.asarray(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The name of each column of `coef_`.

        Parameters
        ----------
        input_features : sequence of str, optional
            The names of X's columns. By default those seen in `fit`, or else x0, x1, ...

        Returns
        -------
        ndarray of str objects
            A level is named `column_level`. With `alpha=0`, each category's first is left out.

        Examples
        --------
        >>> import pandas as pd
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> X = pd.DataFrame({"age": [1, 2, 4, 3], "town": ["a", "b", "c", "a"]})
        >>> LinearModel(fl.MSE()).fit(X, [1, 2, 3, 5]).get_feature_names_out().tolist()
        ['age', 'town_b', 'town_c']
        """
        check_is_fitted(self)
        names = _check_feature_names_in(self, input_features)
        if self.categories_ is not None:
            names = one_hot_names(names, self.categories_, drops_first=self.drops_first_)
        return np.array(names, object)

    def _judged(self, X: Any, y: Any, *, sample_weight: Any, offset: Any, method: str) -> Fit:
        check_is_fitted(self)
        if not self.loss.spec.smooth:
            raise ValueError(
                f"{method} needs a smooth loss, but {self.loss!r} has kinks. Bootstrap for errors, "
                "and compare models by score"
            )
        if self.alpha > 0 or not getattr(self, "drops_first_", True):  # alpha may have been reset
            raise ValueError(f"{method} needs alpha=0, since a penalty biases the coefficients")
        self._require_offset(offset, method)
        if self.has_weights_ and sample_weight is None:
            raise ValueError(f"the model was fitted with sample_weight, so {method} needs it too")
        data = self._data(X, y, sample_weight=sample_weight, offset=offset)
        coef, intercept = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        try:
            with np.errstate(all="ignore"):
                return Fit(
                    self._encoded_loss,
                    data,
                    coef=coef,
                    intercept=intercept,
                    is_shared=self._is_shared(),
                )
        except NotFinite:
            _check_finite(data)
            raise ValueError("X is too large or small to square") from None

    def _covariance(self, fit: Fit, *, robust: bool) -> Array:
        spec = self.loss.spec
        whole = fit.covariance(robust=robust or not (spec.likelihood or spec.least_squares))
        is_fitted = self._is_fitted_number().ravel()
        return np.asarray(whole[np.ix_(is_fitted, is_fitted)])

    def _is_fitted_number(self) -> Array:
        """A row for each output: its intercept, and then its coefficients."""
        is_fitted = np.repeat(~self._is_shared()[:, None], 1 + self.coef_.shape[-1], 1)
        is_fitted[:, 0] = True
        return is_fitted

    def covariance(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, robust: bool = False
    ) -> Array:
        """The covariance of the fitted numbers: the inverse of the observed information.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features of the rows that the model was fitted to.
        y : array of shape (n_samples,)
            Their target.
        sample_weight : array of shape (n_samples,), optional
            How many rows each stands for. Required after a fit with weights.
        offset : array of shape (n_samples,), optional
            Required after a fit with one.
        robust : bool, default False
            Use the sandwich, which holds even if the distribution is wrong. A built-in loss that is
            no likelihood, other than `MSE`, always does.

        Returns
        -------
        ndarray of shape (n_numbers, n_numbers)
            In the order of `summary`'s rows.

        Raises
        ------
        ValueError
            For a kinked loss, and for `alpha > 0`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> model = LinearModel(fl.PoissonNLL()).fit(X, y)
        >>> model.covariance(X, y).round(4).tolist()
        [[0.25, -0.25], [-0.25, 0.3333]]
        """
        fit = self._judged(X, y, sample_weight=sample_weight, offset=offset, method="covariance")
        return self._covariance(fit, robust=robust)

    def summary(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, robust: bool = False
    ) -> Any:
        """Each fitted number, with its standard error, test and 95% interval. It needs pandas.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features of the rows that the model was fitted to.
        y : array of shape (n_samples,)
            Their target.
        sample_weight : array of shape (n_samples,), optional
            How many rows each stands for. Required after a fit with weights.
        offset : array of shape (n_samples,), optional
            Required after a fit with one.
        robust : bool, default False
            Use the sandwich, which holds even if the distribution is wrong. A built-in loss that is
            no likelihood, other than `MSE`, always does.

        Returns
        -------
        pandas.DataFrame
            With the columns `coef`, `std_error`, `z`, `p_value`, `low` and `high`. Each output has
            a row for its intercept and then, unless it is shared, one for each coefficient.

        Raises
        ------
        ValueError
            For a kinked loss, and for `alpha > 0`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> model = LinearModel(fl.PoissonNLL()).fit(X, y)
        >>> model.summary(X, y).loc["x0"].round(3).tolist()
        [1.099, 0.577, 1.903, 0.057, -0.033, 2.23]
        """
        import pandas as pd

        fit = self._judged(X, y, sample_weight=sample_weight, offset=offset, method="summary")
        is_fitted = self._is_fitted_number()
        numbers = np.column_stack([np.atleast_1d(self.intercept_), np.atleast_2d(self.coef_)])
        coef, errors = numbers[is_fitted], np.sqrt(self._covariance(fit, robust=robust).diagonal())
        if not fit.is_determined.all():
            errors[~np.tile(fit.is_determined, (len(numbers), 1))[is_fitted]] = np.nan
        is_exact = self.loss.spec.least_squares and not robust
        law = stats.t(fit.rows - fit.free_count) if is_exact else stats.norm
        with np.errstate(divide="ignore", invalid="ignore"):
            z, margin = coef / errors, law.isf(0.025) * errors

        terms = ["intercept", *self.get_feature_names_out()]
        outputs = self.classes_ if self.loss.spec.target.kind == "class" else self.loss.output_names
        index = pd.MultiIndex.from_product([outputs, terms], names=["output", "term"])
        columns = {"coef": coef, "std_error": errors, "z": z, "p_value": 2 * law.sf(np.abs(z))}
        table = pd.DataFrame(
            columns | {"low": coef - margin, "high": coef + margin}, index[is_fitted.ravel()]
        )
        return table if len(outputs) > 1 else table.droplevel("output")

    def aic(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Akaike's criterion: twice the count of fitted numbers, less twice the log-likelihood.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features of the rows that the model was fitted to.
        y : array of shape (n_samples,)
            Their target.
        sample_weight : array of shape (n_samples,), optional
            How many rows each stands for. Required after a fit with weights.
        offset : array of shape (n_samples,), optional
            Required after a fit with one.

        Returns
        -------
        float
            Lower is better. For `MSE` it is a Gaussian's, whose variance is not counted.

        Raises
        ------
        ValueError
            For a kinked loss, for one that is no likelihood, and for `alpha > 0`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> model = LinearModel(fl.PoissonNLL()).fit(X, y)
        >>> round(model.aic(X, y), 3)
        17.661
        """
        spec = self.loss.spec
        if not (spec.likelihood or spec.least_squares):
            raise ValueError(f"aic needs a likelihood, but {self.loss!r} is none")
        fit = self._judged(X, y, sample_weight=sample_weight, offset=offset, method="aic")
        nll = (np.log(2 * np.pi * fit.mean_loss) + 1) / 2 if spec.least_squares else fit.mean_loss
        return float(2 * fit.free_count + 2 * fit.rows * nll)
