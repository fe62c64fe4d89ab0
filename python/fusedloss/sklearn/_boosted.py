"""Boosted trees for every parameter of a distribution."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._fitting.data import Data, counted
from fusedloss._fitting.plateau import CERTAIN, is_certain
from fusedloss._fitting.search import best_shift
from fusedloss._fitting.state import State
from fusedloss.boosting._coordinates import Coordinates, outputs_from
from fusedloss.boosting._features import Features
from fusedloss.boosting._rounds import Training
from fusedloss.sklearn._base import LikelihoodModel
from fusedloss.sklearn._frames import encoded, ordered_columns


def _adapter_for(booster: Any) -> Any:
    """The module for the library of a wrapper or of a trained booster. It imports that library."""
    packages = {cls.__module__.partition(".")[0] for cls in type(booster).__mro__}
    for package in packages & {"lightgbm", "xgboost"}:
        return importlib.import_module(f"fusedloss.boosting._{package}")
    raise TypeError(f"booster must be an LGBMRegressor or an XGBRegressor, not {booster!r}")


def _level(train: State, valid: State, *, first: float) -> float:
    """The constant that the only output still lacks, over the training and the held-out rows.

    Otherwise the mean would lack any rare, large targets that happened to be held out.
    """
    table, y = np.concatenate([train.table, valid.table]), np.concatenate([train.y, valid.y])
    weights = None if valid.weights is None else np.append(train.weights, valid.weights)  # type: ignore[arg-type]
    both = train._replace(table=table, y=y, weights=weights)
    return best_shift(both, 0, first=1e-2 * first, tolerance=1e-6, longest=1e3 * first)


class BoostedModel(LikelihoodModel):
    """Boosted trees for every output of a loss, grown by LightGBM or XGBoost.

    Without early stopping a predicted variance collapses, so some rows are held out to decide when
    to stop. It is a classifier if the loss's target is a class, and otherwise a regressor.

    Parameters
    ----------
    loss : Loss
        One that takes its outputs as one array.
    booster : LGBMRegressor or XGBRegressor
        It carries the trees' settings, and is not itself fitted.
    validation_fraction : float
        The share of the rows to hold out, unless `fit` is given an `eval_set`.
    n_iter_no_change : int or None
        Training stops after this many rounds without a lower loss on them. `None` turns that off.
    random_state : int, RandomState or None
        Picks the rows to hold out.

    Attributes
    ----------
    best_iteration_ : int
        The number of rounds kept. Outputs after the first may keep fewer.
    feature_importances_ : ndarray of shape (n_outputs, n_features)
        Of the booster's `importance_type`.
    boosters_ : list of lightgbm.Booster or xgboost.Booster
        The trees: a booster for each output, or one for all the classes.
    start_, scale_, transforms_ : sequence of length n_outputs
        What the trees' predictions mean, as for `fusedloss.boosting.Objective`.
    categories_ : list or None
        For each column, its levels or None. The trees see a level as its position.
    classes_ : ndarray of shape (n_classes,)
        A classifier's labels, sorted.

    Examples
    --------
    >>> import numpy as np
    >>> from lightgbm import LGBMRegressor
    >>> import fusedloss as fl
    >>> from fusedloss.sklearn import BoostedModel
    >>> X, y = np.repeat([[0], [1]], 100, axis=0), np.repeat([2, 6], 100)
    >>> booster = LGBMRegressor(n_estimators=100, n_jobs=1)
    >>> model = BoostedModel(fl.PoissonNLL(), booster, n_iter_no_change=None).fit(X, y)
    >>> model.predict([[0], [1]]).round(1).tolist()
    [2.0, 6.0]
    """

    def __init__(
        self,
        loss: Loss,
        booster: Any,
        validation_fraction: float = 0.2,
        n_iter_no_change: int | None = 50,
        random_state: Any = None,
    ) -> None:
        self.loss = loss
        self.booster = booster
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None, eval_set: Any = None
    ) -> BoostedModel:
        """Grows the trees, and warns if `n_estimators` is reached before training stops.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame of shape (n_samples, n_features)
            The features, with NaN for a missing one. A DataFrame may have categories and strings.
        y : array of shape (n_samples,)
            The target, with a second axis for `Censored` or a formula's several data columns.
            Class labels may be strings.
        sample_weight : array of shape (n_samples,), optional
            Not negative. A row of weight 0 is left out.
        offset : array of shape (n_samples,), optional
            Added to the first output, as a log exposure is to a log mean.
        eval_set : tuple, optional
            Replaces the held-out rows: `(X, y)`, perhaps followed by weights and an offset.

        Returns
        -------
        BoostedModel
            This model.

        Examples
        --------
        >>> import numpy as np
        >>> from lightgbm import LGBMRegressor
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import BoostedModel
        >>> X, y = np.repeat([[0], [1]], 100, axis=0), np.repeat([2, 6], 100)
        >>> model = BoostedModel(fl.MSE(), LGBMRegressor(n_jobs=1), n_iter_no_change=5)
        >>> model.fit(X, y, eval_set=([[0], [1]], [3, 5])).best_iteration_
        7
        """
        adapter = _adapter_for(self.booster)
        if not hasattr(self.booster, "get_params"):
            raise TypeError("booster must be an LGBMRegressor or an XGBRegressor, not a Booster")
        data = counted(self._data(X, y, sample_weight=sample_weight, offset=offset, reset=True))
        if data.weights is not None and data.weights.mean() < 1:
            # Weights that sum to 1 would leave no split with `min_child_weight`.
            data = data._replace(weights=data.weights / data.weights.mean())
        train, valid = self._split(data, eval_set)
        features = Features(
            width=self.n_features_in_,
            names=getattr(self, "feature_names_in_", None),
            categorical=[i for i, x in enumerate(self.categories_ or ()) if x is not None],
            ordered=ordered_columns(X),
        )
        trainer = adapter.Trainer(self.booster, features, train=train, valid=valid)
        limit, patience = trainer.settings.rounds, trainer.settings.patience
        if patience and not valid:
            raise ValueError(
                f"the booster's early_stopping_rounds={patience} needs held-out rows, but "
                "n_iter_no_change is None"
            )
        patience = patience or self.n_iter_no_change or 0

        loss = self._encoded_loss
        coordinates = Coordinates.of(loss, train)
        on_train = coordinates.state(loss, train)
        on_valid = coordinates.state(loss, valid) if valid else None
        fitted = Training(trainer, coordinates, train=on_train, valid=on_valid).run(
            patience=patience
        )
        self.boosters_, self.best_iteration_ = fitted.boosters, fitted.rounds
        self.start_, self.scale_ = coordinates.start + fitted.shifts, coordinates.scale
        self.transforms_ = coordinates.transforms
        self.missing_, self.fills_sparse_ = trainer.missing, trainer.fills_sparse
        is_regression = len(self.start_) == 1 and not loss.spec.target.classifies
        if on_valid and eval_set is None and is_regression:
            self.start_ += _level(on_train, on_valid, first=self.scale_[0])

        if is_certain(loss, data.y):
            warnings.warn(
                f"BoostedModel has no best fit: {CERTAIN}", ConvergenceWarning, stacklevel=2
            )
        elif not all(np.isfinite(x.mean_loss()) for x in (on_train, on_valid) if x):
            warnings.warn(
                "BoostedModel has left the loss's domain on some rows; write the formula so that "
                "any output is valid, as with a log or a logit",
                ConvergenceWarning,
                stacklevel=2,
            )
        elif valid and self.best_iteration_ + patience > limit:
            warnings.warn(
                f"BoostedModel reached n_estimators={limit} before the validation loss stopped "
                "falling; raise the booster's n_estimators or learning_rate",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _split(self, data: Data, eval_set: Any) -> tuple[Data, Data | None]:
        if self.n_iter_no_change is None:
            return data, None
        if self.n_iter_no_change < 1:
            raise ValueError(
                f"n_iter_no_change must be at least 1 or None, not {self.n_iter_no_change}"
            )
        if eval_set is not None:
            if len(eval_set) != 1 and isinstance(eval_set[0], tuple):
                raise ValueError("eval_set takes one data set")
            valid = counted(self._data(*(eval_set[0] if len(eval_set) == 1 else eval_set)))
            if (valid.offset is None) != (data.offset is None):
                raise ValueError(
                    "pass an offset for both sets or neither: eval_set=(X, y, weights, offset)"
                )
            return data, valid
        if not 0 < (self.validation_fraction or 0) < 1:
            raise ValueError(
                f"validation_fraction must be between 0 and 1, not {self.validation_fraction}"
            )
        # Evenly spaced through the shuffled rows of each class, whose first row always trains.
        order = check_random_state(self.random_state).permutation(len(data.y))
        groups = data.y[order] if data.y.dtype.kind == "i" else np.zeros(len(order), int)
        order, groups = order[np.argsort(groups, kind="stable")], np.sort(groups)
        rank = np.arange(len(order)) - np.searchsorted(groups, groups)
        held = np.floor((rank + 1) * self.validation_fraction) > np.floor(
            rank * self.validation_fraction
        )
        if not held.any():
            raise ValueError(
                f"n_samples={len(order)} is too few to hold any out; pass eval_set or "
                "n_iter_no_change=None"
            )
        return data.rows(np.sort(order[~held])), data.rows(np.sort(order[held]))

    @property
    def feature_importances_(self) -> Array:
        """How much each output's trees use each feature, by the booster's `importance_type`.

        Returns
        -------
        ndarray of shape (n_outputs, n_features)
            As the booster gives them: LightGBM's are totals, and XGBoost's sum to 1 in each row.

        Examples
        --------
        >>> import numpy as np
        >>> from lightgbm import LGBMRegressor
        >>> import fusedloss as fl
        >>> from fusedloss.sklearn import BoostedModel
        >>> X, y = np.repeat([[5, 0], [5, 1]], 100, axis=0), np.repeat([2, 6], 100)
        >>> booster = LGBMRegressor(n_estimators=10, n_jobs=1)
        >>> model = BoostedModel(fl.MSE(), booster, n_iter_no_change=None).fit(X, y)
        >>> model.feature_importances_.tolist()
        [[0.0, 10.0]]
        """
        check_is_fitted(self)
        adapter, kind = _adapter_for(self.boosters_[0]), self.booster.importance_type
        return np.vstack([adapter.importances(booster, kind) for booster in self.boosters_])

    def _features(self, X: Any, *, reset: bool, weights: Array | None = None) -> Any:
        checks = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
        if self.categories_ is None:
            return validate_data(self, X, reset=reset, accept_sparse="csr", **checks)
        self._check_table(X, reset=reset)
        return check_array(encoded(X, self.categories_), estimator=self, input_name="X", **checks)

    def _raw_outputs(self, X: Any) -> Array:
        adapter = _adapter_for(self.boosters_[0])
        raw = adapter.predict(self.boosters_, X, missing=self.missing_, fills=self.fills_sparse_)
        return outputs_from(raw, start=self.start_, scale=self.scale_, transforms=self.transforms_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "boosters_")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "booster_" in state:  # format 1, with one booster for all outputs
            state = dict(state)
            state["boosters_"] = [state.pop("booster_")]
            state["transforms_"] = (None,) * len(state["start_"])
            state["missing_"] = getattr(state["booster"], "missing", np.nan)
            state["fills_sparse_"] = False
        super().__setstate__(state)
