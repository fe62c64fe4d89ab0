"""Reads the target, weights and offset that go with a LightGBM or an XGBoost data set."""

import warnings
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fusedloss._core.arrays import Array

# The rows of each of `lightgbm.cv`'s folds. LightGBM keeps them as a list, which is slow to read.
_fold_rows: WeakKeyDictionary[Any, Array] = WeakKeyDictionary()


class Known(NamedTuple):
    """What an objective was given, which a data set may hold only in part."""

    targets: list[tuple[Array, Array]]  # in float32 and exactly, with the training target first
    weights: Array | None  # of the training target

    def _find(self, labels: Array, data: Any) -> tuple[Array, Array | None] | None:
        for number, (rounded, exact) in enumerate(self.targets):
            if np.array_equal(labels.view(np.uint32), rounded.view(np.uint32)):
                return exact, None if number else self.weights
        if getattr(data, "used_indices", None) is None:
            return None
        if data not in _fold_rows:
            _fold_rows[data] = np.array(data.used_indices, np.intp)
        rows, whole = _fold_rows[data], _labels_of(data.reference)
        found = self._find(whole, data.reference)
        if found is None or not np.array_equal(labels, whole[rows], equal_nan=True):
            return None
        return found[0][rows], None if found[1] is None else found[1][rows]

    def read(self, data: Any, *, trains: bool) -> tuple[Array, Array | None]:
        """The target, and the data set's weights or else those that were given for it."""
        labels, weights = _labels_of(data), data.get_weight()
        weights = None if weights is None or len(weights) == 0 else np.asarray(weights)
        if found := self._find(labels, data):
            return found[0], found[1] if weights is None else weights
        if self.targets[0][1].ndim > 1:
            raise ValueError(
                "this loss's target has several columns, so a data set's labels must be those that "
                "Objective.labels gives for it; xgboost.cv, which makes its own, cannot be used"
            )
        if trains and weights is None and self.weights is not None and np.ptp(self.weights):
            raise ValueError(
                "this data set's labels are not y_train, as in a fold of xgboost.cv, so "
                "sample_weight cannot be matched to its rows; give the data set its own weight"
            )
        self._check_rounding(labels, weights, trains=trains)
        return labels.astype(np.float64), weights

    def check_distinct(self, y: Array) -> None:
        """A data set made from `y` must not be taken for one with another target."""
        found = self._find(y.astype(np.float32), None)
        if found and np.abs(found[0] - y).max(initial=0) > 1e-4 * np.ptp(y):
            raise ValueError(
                "this target and an earlier one are the same once rounded to float32, so their "
                "data sets cannot be told apart; give this one Objective.labels(y) as its labels"
            )

    def _check_rounding(self, labels: Array, weights: Array | None, *, trains: bool) -> None:
        rounded, exact = self.targets[0]
        if self.weights is not None:
            rounded, exact = rounded[self.weights > 0], exact[self.weights > 0]
        counted = labels if weights is None else labels[weights > 0]
        if (np.abs(counted) >= np.float32(1e38)).any():  # as LightGBM stores an infinity
            raise ValueError("this data set has a label that is infinite, or too large for float32")
        spacing, spread = np.spacing(np.abs(counted).max(initial=0)), exact.std()
        problem = "the booster has rounded this data set's labels to float32, which is coarse for "
        if trains and spacing > 0.5 * spread and (rounded != exact).any():
            raise ValueError(
                f"{problem}their spread; subtract a constant from the target, or pass the original "
                "labels to Objective.remember"
            )
        if spacing > 0.01 * spread:
            warnings.warn(
                f"{problem}their spread; pass the original labels to Objective.remember",
                stacklevel=5,
            )


def _labels_of(data: Any) -> Array:
    return np.ascontiguousarray(data.get_label(), np.float32)


class Offset(NamedTuple):
    """What the booster has added to the raw predictions that it passes in training."""

    name: str
    values: Array  # a column for each output
    is_predicted: bool  # the trained booster's `predict` adds it too

    def check(self, weights: Array | None) -> None:
        """-inf is an exposure of 0. LightGBM has turned inf into 1e300."""
        is_bad = ~(self.values < np.float64(1e300)).all(1) & (weights is None or weights > 0)
        if is_bad.any():
            raise ValueError(f"{self.name} must be finite, but is not in row {is_bad.argmax()}")


def is_xgboost(data: Any) -> bool:
    return hasattr(data, "get_base_margin")


def offset_of(data: Any, rows: int) -> Offset | None:
    if is_xgboost(data):
        margin = data.get_base_margin()
        return Offset("base_margin", margin.reshape(rows, -1), True) if margin.any() else None
    # Under `init_model`, LightGBM puts the earlier trees' raw predictions there.
    if not hasattr(data, "get_init_score") or data._predictor is not None:
        return None
    score = data.get_init_score()
    if score is None or not np.any(score):
        return None
    return Offset("init_score", np.reshape(score, (rows, -1), order="F"), False)
