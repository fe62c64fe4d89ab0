"""What the estimators share: checking data, encoding classes, and predicting from outputs."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import (
    ClassifierTags,
    RegressorTags,
    _safe_indexing,
    assert_all_finite,
    check_array,
    column_or_1d,
)
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _num_samples, check_is_fitted, validate_data

from fusedloss._core.arrays import Array, as_array
from fusedloss._core.calls import for_table
from fusedloss._core.loss import Loss
from fusedloss._core.pickling import PicklesByPublicName
from fusedloss._core.sparse import is_sparse
from fusedloss._fitting.data import Data, in_working_range
from fusedloss._fitting.outputs import check_fittable
from fusedloss.sklearn._frames import Levels, levels_of


def _is_plain(values: Any) -> bool:
    """scikit-learn's checks would take much of a small fit's time, and these need few of them."""
    return type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf"


def _checked_target(y: Any, rows: int, *, columns: int, owner: str) -> Array:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None")
    if columns > 1:  # an infinity may be an open bound
        y = as_array(y, "y").astype(np.float64, copy=False)
        if y.shape[1:] != (columns,):
            raise ValueError(f"y has shape {y.shape}, but the loss needs {columns} columns")
        for row in np.flatnonzero(np.isnan(y).any(1))[:1]:
            raise ValueError(f"Input y contains NaN: y[{row}] is {y[row].tolist()}")
    elif not (_is_plain(y) and (y.dtype.kind != "f" or np.isfinite(y.sum()))):
        y = column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
    if len(y) != rows:
        raise ValueError(f"X and y have inconsistent numbers of samples: {rows} and {len(y)}")
    return np.asarray(y)


def _distinct_labels(y: Array) -> Array:
    """Sorted. Small whole numbers are counted, which is many times quicker."""
    if y.dtype.kind in "biuf" and (low := y.min()) >= 0 and (high := y.max()) < 1000:
        whole = y.astype(np.intp, copy=False)
        if y.dtype.kind != "f" or (whole == y).all():
            found = np.unique([low, high]) if high <= 1 else np.flatnonzero(np.bincount(whole))
            return np.asarray(found, y.dtype)
    check_classification_targets(y)
    return np.unique(y)


def _are_proportions(y: Array) -> bool:
    return bool(y.dtype.kind == "f" and y.min() >= 0 and y.max() <= 1 and (y * (1 - y)).any())


def _per_row(values: Any, name: str, rows: int) -> Array | None:
    if values is None:
        return None
    array = np.full(rows, values) if np.isscalar(values) else values
    if not (_is_plain(array) and np.isfinite(array).all()):
        array = check_array(array, ensure_2d=False, dtype=np.float64, input_name=name)
    if array.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {array.shape}, but X has {rows} rows")
    return np.ravel(array).astype(np.float64, copy=False)


def _checked_weights(sample_weight: Any, X: Any) -> Array | None:
    if sample_weight is None:
        return None
    weights = np.asarray(_per_row(sample_weight, "sample_weight", _num_samples(X)))
    for i in np.flatnonzero(weights < 0)[:1]:
        raise ValueError(
            f"sample_weight must not be negative, but sample_weight[{i}] is {weights[i]}"
        )
    if not weights.any():
        raise ValueError("there is no sample with a weight above zero")
    return in_working_range(weights)


def _classifies(model: Any) -> bool:
    """scikit-learn asks before `fit` has checked that the loss is one."""
    return isinstance(model.loss, Loss) and model.loss.spec.target.classifies


class LikelihoodModel(PicklesByPublicName, BaseEstimator):  # type: ignore[misc]
    """A classifier if the loss's target is a class, and otherwise a regressor."""

    loss: Loss
    _public_module = "fusedloss.sklearn"

    def _raw_outputs(self, X: Any) -> Array:
        """A row of outputs for each row of X."""
        raise NotImplementedError

    @property
    def _encoded_loss(self) -> Loss:
        """The loss, for rows of outputs and for labels that are positions in `classes_`."""
        return for_table(self.loss)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "n_features_in_" in state:  # format 1 read every column as numbers
            state = {"categories_": None, "has_offset_": False, "has_weights_": False, **state}
        super().__setstate__(state)

    def _features(self, X: Any, *, reset: bool, weights: Array | None = None) -> Any:
        """X as the model reads it. A row whose weight is 0 need not be checked."""
        raise NotImplementedError

    def _check_table(self, X: Any, *, reset: bool) -> None:
        """The names and the number of the columns, for a model that has categories."""
        if is_sparse(X) or np.ndim(X) != 2:
            raise ValueError("the model was fitted with categories, so X must be a dense table")
        validate_data(self, X, reset=reset, skip_check_array=True)

    def _data(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, *, reset: bool = False
    ) -> Data:
        """A row that is masked stays, with a weight of 0 and another row's target."""
        check_fittable(self.loss)
        weights, rows = _checked_weights(sample_weight, X), None
        target = self.loss.spec.target
        if weights is not None and not weights.all():
            rows = np.flatnonzero(weights)
            if y is not None and _num_samples(y) == len(weights):
                y = _safe_indexing(y, np.where(weights, np.arange(len(weights)), rows[0]))
        if reset:
            self.categories_: Levels | None = levels_of(X, rows)
            self.has_offset_ = offset is not None
            self.has_weights_ = weights is not None and bool((weights != 1).any())
        X = self._features(X, reset=reset, weights=weights)
        y = _checked_target(y, X.shape[0], columns=target.columns, owner=type(self).__name__)
        data = Data(X=X, y=y, weights=weights, offset=_per_row(offset, "offset", len(y)))
        if not target.classifies:
            return data._replace(y=self._checked_numbers(y))
        if target.ignore_index is not None and y.dtype.kind in "iuf" and target.ignore_index in y:
            weights = (y != target.ignore_index) * (1.0 if weights is None else weights)
            if not weights.any():
                raise ValueError("there is no sample with a weight above zero")
            data = data._replace(y=np.where(weights, y, y[weights.argmax()]), weights=weights)
        return data._replace(y=self._encode(data.y, reset))

    def _checked_numbers(self, y: Array) -> Array:
        y = y.astype(np.float64, copy=False)
        low, high, _, _ = self.loss.spec.target.support
        ones = np.ones(len(self.loss.output_names))
        if y.ndim > 1 or self.loss.spec.outputs[0].link is None:  # its rule is no mere interval
            self.loss(ones, y)
        elif (np.isfinite(low) and y.min() <= low) or (np.isfinite(high) and y.max() >= high):
            try:
                self.loss(ones, [y.min(), y.max()])
            except ValueError:
                self.loss(ones, y)  # which names the first bad one
        return y

    def _encode(self, y: Array, reset: bool) -> Array:
        """Each label's position in `classes_`. Proportions stay as they are."""
        is_binary = self.loss.spec.target.kind == "binary"
        if is_binary and _are_proportions(y) and (reset or self.classes_.tolist() == [0, 1]):
            self.classes_: Array = np.arange(2) if reset else self.classes_
            return y.astype(np.float64, copy=False)
        labels = _distinct_labels(y)
        if reset:
            self.classes_ = labels
            if len(labels) < 2:
                raise ValueError(
                    "a classifier needs at least two classes, but y has only one class"
                )
            if len(labels) > 2 and is_binary:
                raise ValueError(
                    "Only binary classification is supported. For more, use CrossEntropy"
                )
            self._check_class_weights()
        else:
            for label in labels[~np.isin(labels, self.classes_)][:1]:
                raise ValueError(f"y holds the class {label!r}, which was not seen in fit")
        if self.classes_.tolist() == list(range(len(self.classes_))):
            return y.astype(np.intp, copy=False)
        return np.searchsorted(self.classes_, y)

    def _require_offset(self, offset: Any, method: str) -> None:
        if self.has_offset_ and offset is None:
            raise ValueError(
                f"the model was fitted with an offset, so {method} needs one too. In "
                "cross-validation use metadata routing: "
                "sklearn.set_config(enable_metadata_routing=True), and then "
                "model.set_fit_request(offset=True).set_score_request(offset=True)"
            )

    def _check_class_weights(self) -> None:
        weights = self.loss.spec.options.get("class_weight")
        if weights is not None and np.size(weights) != len(self.classes_):
            raise ValueError(
                f"class_weight has {np.size(weights)} entries, but y has the "
                f"{len(self.classes_)} classes {self.classes_.tolist()}; give one for each of them"
            )

    def _with_offset(self, X: Any, offset: Array | None) -> Array:
        outputs = self._raw_outputs(X)
        if offset is not None:
            outputs[:, 0] += offset
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict_outputs(self, X: Any, offset: Any = None) -> Array:
        """The loss's outputs for each row.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features.
        offset : array of shape (n_samples,), optional
            Added to the first output, as a log exposure is to a log mean.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            A vector if the loss has one output. With several classes, a column for each.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> model = LinearModel(fl.PoissonNLL()).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> model.predict_outputs([[0], [1]]).round(3).tolist()  # log means
        [0.693, 1.792]
        """
        check_is_fitted(self)
        X = self._features(X, reset=False)
        return self._with_offset(X, _per_row(offset, "offset", X.shape[0]))

    def predict(self, X: Any, offset: Any = None) -> Any:
        """The predicted distribution's mean, or the likeliest class.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features.
        offset : array of shape (n_samples,), optional
            Added to the first output, as a log exposure is to a log mean.

        Returns
        -------
        ndarray of shape (n_samples,)
            Means, or members of `classes_`. A formula needs its `mean=`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> model = LinearModel(fl.PoissonNLL()).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> model.predict([[0], [1]]).round(3).tolist()
        [2.0, 6.0]
        """
        outputs = self.predict_outputs(X, offset)
        if _classifies(self):
            return self.classes_[self._encoded_loss.mode(outputs)]
        parameters = self.loss.parameters(outputs)
        if "mean" not in parameters:
            raise ValueError(
                "predict needs the mean: pass mean= or distribution= to from_formula, or use "
                "predict_outputs"
            )
        return parameters["mean"]

    def predict_distribution(self, X: Any, offset: Any = None) -> Any:
        """The whole predicted distribution of each row.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features.
        offset : array of shape (n_samples,), optional
            Added to the first output, as a log exposure is to a log mean.

        Returns
        -------
        frozen scipy.stats distribution
            With parameters of shape (n_samples,). For classes, one multinomial draw a row.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> model = LinearModel(fl.PoissonNLL()).fit([[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> model.predict_distribution([[0], [1]]).pmf(0).round(3).tolist()
        [0.135, 0.002]
        """
        return self._encoded_loss.distribution(self.predict_outputs(X, offset))

    @available_if(_classifies)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, offset: Any = None) -> Array:
        """The probability of each class. Only a classifier has this method.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features.
        offset : array of shape (n_samples,), optional
            Added to the first output, as a log exposure is to a log mean.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            With the columns in the order of `classes_`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> X, y = [[0], [0], [1], [1], [1], [1]], ["no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LinearModel(fl.BinaryCrossEntropy()).fit(X, y)
        >>> model.predict_proba([[0], [1]]).round(3).tolist()
        [[0.5, 0.5], [0.25, 0.75]]
        """
        outputs = self.predict_outputs(X, offset)
        both = np.column_stack([-outputs, outputs]) if outputs.ndim == 1 else outputs
        return self._encoded_loss.parameters(both)["probabilities"]

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Minus the mean loss, so that higher is better. It is no R squared or accuracy.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features.
        y : array of shape (n_samples,)
            The target. Class labels may be strings.
        sample_weight : array of shape (n_samples,), optional
            Not negative. A row of weight 0 is left out.
        offset : array of shape (n_samples,), optional
            Added to the first output. It is required after a fit with one.

        Returns
        -------
        float
            For a likelihood, the mean log density.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import LinearModel
        >>> X, y = [[0], [0], [1], [1]], [1, 3, 5, 7]
        >>> round(LinearModel(fl.MSE()).fit(X, y).score(X, y), 3)
        -1.0
        """
        check_is_fitted(self)
        self._require_offset(offset, "score")
        data = self._data(X, y, sample_weight=sample_weight, offset=offset)
        if data.weights is not None and not data.weights.all():
            data = data.rows(np.flatnonzero(data.weights))
        outputs = self._with_offset(data.X, data.offset)
        return -float(self._encoded_loss(outputs, data.y, sample_weight=data.weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        if _classifies(self):
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags(multi_class=self.loss.spec.target.kind == "class")
        else:
            # scikit-learn's checks would read the score as an R squared.
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags(poor_score=True)
            is_loss = isinstance(self.loss, Loss)  # else `fit` names the mistake
            tags.target_tags.positive_only = is_loss and self.loss.spec.target.support.low >= 0
        return tags
