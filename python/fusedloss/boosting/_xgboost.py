"""XGBoost, a round at a time, with the settings of an `XGBRegressor`."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import xgboost
from scipy import sparse

from fusedloss._core.arrays import Array
from fusedloss._fitting.data import Data
from fusedloss.boosting import _settings as checks
from fusedloss.boosting._features import Features
from fusedloss.boosting._forest import Settings, Tree

_REFUSED = {
    "objective": checks.FROM_THE_LOSS,
    "num_class": checks.FROM_THE_LOSS,
    "num_target": checks.FROM_THE_LOSS,
    "base_score": "the trees start from the loss's best constant; pass offset to move it",
    "boost_from_average": "the trees start from the loss's best constant",
    "scale_pos_weight": checks.WEIGHTS,
    "eval_metric": checks.METRIC,
    "callbacks": "they need xgboost.train; use fusedloss.boosting.Objective with it",
    "process_type": "there are no earlier trees to update",
}
_HARMLESS = {"scale_pos_weight": 1, "process_type": "default", "callbacks": []}
_MAIN_NAMES = {
    "learning_rate": "eta",
    "min_split_loss": "gamma",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
    "n_jobs": "nthread",
    "random_state": "seed",
}
_IMPORTANCES = ("weight", "gain", "cover", "total_gain", "total_cover")
_DENSE_CELLS = 1 << 22  # a sparse matrix of this size is always cheap to fill in


def _check_refused(booster: Any) -> None:
    wrapper = xgboost.XGBClassifier if isinstance(booster, xgboost.XGBClassifier) else None
    default = inspect.signature(wrapper or xgboost.XGBRegressor).parameters["objective"].default
    harmless, given = _HARMLESS | {"objective": default}, booster.get_params()
    for name, reason in _REFUSED.items():
        value = given.get(name)
        if value is not None and not np.array_equal(value, harmless.get(name, np.nan)):  # type: ignore[arg-type]
            raise checks.refuse(name, value, reason)
    if booster.booster == "gblinear":
        raise checks.refuse("booster", "gblinear", "it grows no trees; use LinearModel")
    if (booster.importance_type or "gain") not in _IMPORTANCES:
        raise checks.refuse("importance_type", booster.importance_type, f"use {_IMPORTANCES}")


def _flattened(config: Any) -> Iterator[tuple[Any, Any]]:
    """The settings in a booster's configuration, but for those of its built-in objective."""
    for name, value in config.items() if isinstance(config, dict) else enumerate(config):
        if not isinstance(value, dict | list):
            yield name, value
        elif name != "objective":
            yield from _flattened(value)


def _missing_for(X: Any, *, missing: float, is_monotone: bool) -> float:
    """XGBoost reads what a sparse matrix leaves out as missing, and not as 0.

    So one is filled in, unless that would multiply its size. Then 0 is the missing value, in dense
    rows too. Each split learns which way it goes, so nothing is lost unless another value is
    missing too, or a constraint needs its place in the order.
    """
    if not sparse.issparse(X) or is_monotone or not np.isnan(missing):
        return missing
    is_cheap = X.shape[0] * X.shape[1] <= max(_DENSE_CELLS, 10 * X.nnz)
    return missing if is_cheap or np.isnan(X.data).any() else 0.0


def _matrix(X: Any, *, fills: bool) -> Any:
    if not sparse.issparse(X):
        return X
    return X.astype(np.float32).toarray() if fills else sparse.csr_matrix(X)


class Trainer:
    """The checked settings, and the data that all outputs' boosters share."""

    def __init__(
        self, booster: Any, features: Features, *, train: Data, valid: Data | None
    ) -> None:
        _check_refused(booster)
        given = {
            name: value
            for name, value in booster.get_xgb_params().items()
            if value is not None and name not in _REFUSED
        }
        params = checks.by_main_name(given, _MAIN_NAMES)
        if is_dart := params.get("booster") == "dart":
            checks.check_dart("booster", stops_early=valid is not None)

        types = self._feature_types(booster.feature_types, features)
        categorical = [position for position, kind in enumerate(types) if kind == "c"]
        if categorical and params.get("tree_method") == "exact":
            raise checks.refuse("tree_method", "exact", "it cannot split a column of categories")
        constraints = params.pop("monotone_constraints", [])
        self.directions = features.directions(constraints, categorical=categorical)
        if "interaction_constraints" in params:
            groups = features.interactions(params["interaction_constraints"])
            params["interaction_constraints"] = json.dumps(groups)
        shares_trees = params.get("multi_strategy") == "multi_output_tree"
        patience = booster.early_stopping_rounds
        self.settings = Settings(
            rounds=checks.count("n_estimators", booster.get_num_boosting_rounds()),
            patience=checks.count("early_stopping_rounds", patience) if patience else None,
            least_gain=0,
            is_monotone=any(self.directions),
            drops_trees=is_dart,
            resets_leaves=not (is_dart or shares_trees),
            is_xgboost=True,
            shares_trees=shares_trees,
        )
        self.params = params | {"base_score": 0.0, "disable_default_eval_metric": True}

        self.missing = _missing_for(
            train.X, missing=float(booster.missing), is_monotone=self.settings.is_monotone
        )
        self.fills_sparse = self.missing != 0
        if booster.feature_weights is not None and len(booster.feature_weights) != features.width:
            reason = f"X has {features.width} columns"
            raise checks.refuse("feature_weights", booster.feature_weights, reason)
        common = {
            "missing": self.missing,
            "feature_names": features.labels(),
            "feature_types": types,
            "enable_categorical": True,
            "nthread": params.get("nthread"),
        }
        self.train = xgboost.DMatrix(
            _matrix(train.X, fills=self.fills_sparse),
            weight=train.weights,
            feature_weights=booster.feature_weights,
            **common,
        )
        self.valid = valid and xgboost.DMatrix(_matrix(valid.X, fills=self.fills_sparse), **common)

        probe = xgboost.Booster(self.params, [self.train])
        probe.set_param("validate_parameters", "false")  # it would only warn
        self.config = dict(_flattened(json.loads(probe.save_config())))
        for name, value in given.items():
            if name not in self.config and name not in xgboost.get_config():
                raise checks.refuse(name, value, "XGBoost's trees have no use for it")

    @staticmethod
    def _feature_types(given: Any, features: Features) -> list[str]:
        types = [given or "q"] * features.width if isinstance(given, str | None) else list(given)
        if len(types) != features.width:
            raise checks.refuse("feature_types", given, f"X has {features.width} columns")
        if given is None:
            for position in features.categorical:
                types[position] = "c"
        return types

    def forest(self, outputs: int, *, constrained: bool) -> "Forest":
        params = self.params | {"num_target": outputs}
        if outputs == 1:
            params.pop("multi_strategy", None)
        if constrained:
            if self.settings.shares_trees and outputs > 1:
                reason = "its trees take no monotone_constraints"
                raise checks.refuse("multi_strategy", params["multi_strategy"], reason)
            params["monotone_constraints"] = tuple(self.directions)
        return Forest(self, params)


def _trees_in(model: dict[str, Any]) -> dict[str, Any]:
    """The part of a saved model that lists the trees."""
    booster = model["learner"]["gradient_booster"]
    return dict(booster.get("gbtree", booster)["model"])


class Forest:
    """As `_forest.Forest`. A leaf can be set only in a saved model, so that waits for the end."""

    def __init__(self, trainer: Trainer, params: dict[str, Any]) -> None:
        self.trainer, self.outputs, self.rounds = trainer, params["num_target"], 0
        self.params = params
        self.booster = xgboost.Booster(
            params, [trainer.train, *([] if trainer.valid is None else [trainer.valid])]
        )
        self.new_leaves: list[Array] = []  # the nodes that are leaves, in each tree
        self.resets: list[tuple[Array, Array]] = []  # such nodes and their values, for each tree

    def grow(self, grad: Array, hess: Array) -> None:
        self.booster.boost(self.trainer.train, self.rounds, grad=grad, hess=hess)
        self.rounds += 1

    def _raw(self, data: Any, *, training: bool) -> Array:
        raw = self.booster.predict(
            data, output_margin=True, training=training, validate_features=False
        )
        return np.asarray(raw).reshape(-1, self.outputs)

    def train_raw(self) -> Array:
        return self._raw(self.trainer.train, training=True)

    def valid_raw(self) -> Array:
        return self._raw(self.trainer.valid, training=False)

    def new_trees(self) -> list[Tree]:
        last, config = self.booster[self.rounds - 1 : self.rounds], self.trainer.config
        saved = _trees_in(json.loads(last.save_raw("json")))["trees"]

        def nodes_of(data: Any) -> Array:
            nodes = last.predict(data, pred_leaf=True, validate_features=False)
            return np.asarray(nodes).reshape(-1, len(saved)).astype(np.intp)

        train = nodes_of(self.trainer.train)
        valid = None if self.trainer.valid is None else nodes_of(self.trainer.valid)
        trees, self.new_leaves = [], []
        for number, tree in enumerate(saved):
            is_leaf = np.array(tree["left_children"]) == -1
            leaf_of_node = np.cumsum(is_leaf) - 1
            self.new_leaves.append(np.flatnonzero(is_leaf))
            found = Tree(
                values=np.array(tree["split_conditions"])[is_leaf],
                train_leaves=leaf_of_node[train[:, number]],
                valid_leaves=None if valid is None else leaf_of_node[valid[:, number]],
                rate=float(config["eta"]) / len(saved),
                longest=float(config["max_delta_step"]) or np.inf,
            )
            trees.append(found)
        return trees

    def reset_leaves(self, values: list[Array]) -> None:
        self.resets += zip(self.new_leaves, values, strict=True)

    def finished(self, rounds: int) -> Any:
        if rounds == 0:  # a slice cannot be empty
            empty = xgboost.Booster(self.params, [self.trainer.train])
            empty.predict(self.trainer.train)  # it learns the columns
            return empty.copy()
        booster = self.booster[:rounds]
        if self.resets:
            model = json.loads(booster.save_raw("json"))
            for tree, (nodes, values) in zip(_trees_in(model)["trees"], self.resets, strict=False):
                for node, value in zip(nodes.tolist(), values.tolist(), strict=True):
                    tree["split_conditions"][node] = tree["base_weights"][node] = value
            booster.load_model(bytearray(json.dumps(model), "ascii"))
        return booster


def predict(boosters: list[Any], X: Any, *, missing: float, fills: bool) -> Array:
    """The boosters' raw predictions, side by side."""
    rows = max(_DENSE_CELLS // X.shape[1], 1) if sparse.issparse(X) and fills else X.shape[0]
    options = {"predict_type": "margin", "missing": missing, "validate_features": False}
    parts = (_matrix(X[i : i + rows], fills=fills) for i in range(0, X.shape[0], rows))
    return np.vstack(
        [np.column_stack([b.inplace_predict(part, **options) for b in boosters]) for part in parts]
    )


def importances(booster: Any, kind: str | None) -> Array:
    """A row for each output, which sums to 1 as an `XGBRegressor`'s importances do."""
    kind, model = kind or "gain", json.loads(booster.save_raw("json"))
    outputs, saved = int(model["learner"]["learner_model_param"]["num_target"]), _trees_in(model)
    counts, totals = np.zeros((2, outputs, booster.num_features()))
    for output, tree in zip(saved["tree_info"], saved["trees"], strict=True):
        is_split = np.array(tree["left_children"]) != -1
        columns = np.array(tree["split_indices"])[is_split]
        amounts = np.array(tree["sum_hessian" if "cover" in kind else "loss_changes"])[is_split]
        rows = slice(None) if int(tree["tree_param"]["size_leaf_vector"]) > 1 else output
        counts[rows] += np.bincount(columns, minlength=counts.shape[1])
        totals[rows] += np.bincount(columns, amounts, counts.shape[1])
    scores = counts if kind == "weight" else totals if "total" in kind else totals / counts.clip(1)
    return np.asarray(scores / scores.sum(1, keepdims=True).clip(1e-300))
