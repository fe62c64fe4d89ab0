"""LightGBM, a round at a time, with the settings of an `LGBMRegressor`."""

import inspect
import re
from typing import Any

import joblib
import lightgbm
import numpy as np
from lightgbm.basic import LightGBMError, _ConfigAliases
from scipy import sparse

from fusedloss._core.arrays import Array
from fusedloss._fitting.data import Data
from fusedloss.boosting import _settings as checks
from fusedloss.boosting._features import Features, integers_in
from fusedloss.boosting._forest import Settings, Tree

# What would have no effect, by the reason. `_HARMLESS` has the values that ask for none.
_REFUSED = {
    checks.FROM_THE_LOSS: """objective num_class alpha fair_c poisson_max_delta_step sigmoid
        tweedie_variance_power reg_sqrt boost_from_average objective_seed label_gain lambdarank_norm
        lambdarank_truncation_level lambdarank_position_bias_regularization""",
    checks.WEIGHTS: "class_weight is_unbalance scale_pos_weight",
    checks.METRIC: """metric metric_freq is_provide_training_metric eval_at multi_error_top_k
        auc_mu_weights""",
    "it needs one of LightGBM's own objectives": """pos_bagging_fraction neg_bagging_fraction
        bagging_by_query""",
    "it is for LightGBM's files and command line": """config task data valid input_model
        output_model output_result snapshot_freq header label_column weight_column group_column
        ignore_column two_round save_binary precise_float_parser parser_config_file convert_model
        convert_model_language refit_decay_rate""",
    "it is for LightGBM's own predict": """start_iteration_predict num_iteration_predict
        predict_raw_score predict_leaf_index predict_contrib predict_disable_shape_check
        pred_early_stop pred_early_stop_freq pred_early_stop_margin""",
    "training runs on one machine": """num_machines machines machine_list_filename time_out
        local_listen_port pre_partition""",
}
_REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "objective": ("regression", "regression_l2", "l2", "mse", "mean_squared_error"),
    "metric": ("None", "none", "custom", ""),
    "task": ("train",),
    **dict.fromkeys(["boost_from_average", "num_class", "num_machines", "scale_pos_weight"], (1,)),
    **dict.fromkeys(["pos_bagging_fraction", "neg_bagging_fraction"], (1,)),
}


def _settings_of(booster: Any) -> dict[str, Any]:
    """By their main names. What the user gave wins over the wrapper's default under an alias."""
    aliases = _ConfigAliases._get_all_param_aliases()
    main_names = {alias: main for main, names in aliases.items() for alias in names}
    signature = inspect.signature(lightgbm.LGBMModel).parameters
    defaults, given = {}, {}
    for name, value in booster.get_params().items():
        main = main_names.get(name, name)
        if value is None or name == "importance_type":
            continue
        is_simple = isinstance(value, str | int | float)
        if main in _REASONS:
            if not (is_simple and value in _HARMLESS.get(main, (False,))):
                raise checks.refuse(name, value, _REASONS[main])
        elif main not in aliases:
            raise checks.refuse(name, value, "LightGBM has no such parameter")
        elif name in signature and is_simple and value == signature[name].default:
            defaults[main] = value
        else:
            given[name] = value
    return defaults | checks.by_main_name(given, main_names)


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "+", "1")


def _threads(jobs: int | None) -> int:
    """As the wrapper counts them."""
    if jobs is None:
        return int(joblib.cpu_count(only_physical_cores=True))
    return int(joblib.effective_n_jobs(jobs)) if jobs < 0 else jobs


def _categorical(given: Any, features: Features) -> list[int]:
    """As in LightGBM, a column whose levels have an order is split as numbers are."""
    if isinstance(given, str) and given != "auto":
        given = given[5:].split(",") if given.startswith("name:") else integers_in(given)
    unordered = set(features.categorical) - set(features.ordered)
    named = [] if isinstance(given, str) else features.positions("categorical_feature", given)
    return sorted(unordered.union(named))


def _matrix(X: Any) -> Any:
    return sparse.csr_matrix(X) if sparse.issparse(X) else X


class Trainer:
    """The checked settings, and the binned data that all outputs' boosters share."""

    missing, fills_sparse = np.nan, False  # LightGBM reads what a sparse X leaves out as 0

    def __init__(
        self, booster: Any, features: Features, *, train: Data, valid: Data | None
    ) -> None:
        params = {"verbosity": -1, "feature_pre_filter": False, **_settings_of(booster)}
        kind = str(params["boosting"]).lower()
        if kind in ("rf", "random_forest"):
            raise checks.refuse("boosting_type", kind, "it needs one of LightGBM's own objectives")
        if kind == "dart":
            checks.check_dart("boosting_type", stops_early=valid is not None)
        if booster.importance_type not in ("split", "gain"):
            raise checks.refuse("importance_type", booster.importance_type, "use 'split' or 'gain'")
        seed = params.get("seed")
        if isinstance(seed, np.random.RandomState | np.random.Generator):
            draw = seed.integers if isinstance(seed, np.random.Generator) else seed.randint
            params["seed"] = int(draw(np.iinfo(np.int32).max))
        params["num_threads"] = _threads(params.get("num_threads"))

        categorical = _categorical(params.pop("categorical_feature", "auto"), features)
        given = params.pop("monotone_constraints", [])
        self.directions = features.directions(given, categorical=categorical)
        if "interaction_constraints" in params:
            given = params["interaction_constraints"]
            params["interaction_constraints"] = features.interactions(given)
        self.settings = Settings(
            rounds=checks.count("n_estimators", params.pop("num_iterations")),
            patience=max(int(params.pop("early_stopping_round", 0)), 0) or None,
            least_gain=float(params.pop("early_stopping_min_delta", 0)),
            is_monotone=any(self.directions),
            drops_trees=kind == "dart",
            resets_leaves=kind != "dart" and not _is_on(params.get("linear_tree")),
            is_xgboost=False,
            shares_trees=False,
        )
        self.params = params | {"objective": "none", "metric": "None"}

        self.train_X, self.valid_X = _matrix(train.X), _matrix(valid.X) if valid else None
        self.train = lightgbm.Dataset(
            self.train_X,
            np.zeros(len(train.y), np.float32),
            feature_name=features.labels() or "auto",
            categorical_feature=categorical,
            params=self.params,
        )
        try:
            self.train.construct()
        except LightGBMError as error:
            raise ValueError(f"LightGBM refuses the booster's settings: {error}") from None
        self.valid = valid and self.train.create_valid(self.valid_X, params=self.train.params)
        # LightGBM fails on a custom objective if no column can be split.
        self.can_split = any(self.train.feature_num_bin(i) for i in range(features.width))

    def forest(self, outputs: int, *, constrained: bool) -> "Forest":
        # LightGBM takes a number of outputs only by the name of classes.
        params = self.params | {"num_class": outputs}
        if constrained:
            params["monotone_constraints"] = self.directions
        try:
            return Forest(self, params)
        except LightGBMError as error:
            raise ValueError(f"LightGBM refuses the booster's settings: {error}") from None


class Forest:
    """As `_forest.Forest`. LightGBM keeps no round in which nothing was split."""

    def __init__(self, trainer: Trainer, params: dict[str, Any]) -> None:
        self.trainer, self.params = trainer, params
        self.booster = lightgbm.Booster(params, trainer.train)
        self.has_valid = False
        self.lengths = [0]  # of the model, after each round

    def grow(self, grad: Array, hess: Array) -> None:
        def objective(raw: Array, data: Any) -> tuple[Array, Array]:
            if len(self.lengths) == 1 and self.trainer.settings.drops_trees:
                # Under a custom objective, dart may or may not have drawn a random number by now.
                self.booster.reset_parameter({"objective": "none"})
            return grad, hess

        if self.trainer.can_split:
            self.booster.update(fobj=objective)
        self.lengths.append(self.booster.current_iteration())

    def _raw(self, evaluate: Any) -> Array:
        """LightGBM shows its running predictions only to a metric."""
        seen = []

        def metric(raw: Array, data: Any) -> list[Any]:
            seen.append(raw)
            return []

        evaluate(metric)
        return seen[0].reshape(-1, self.params["num_class"])

    def train_raw(self) -> Array:
        return self._raw(self.booster.eval_train)

    def valid_raw(self) -> Array:
        if self.trainer.valid is not None and not self.has_valid:
            self.booster.add_valid(self.trainer.valid, "valid")
            self.has_valid = True
        return self._raw(self.booster.eval_valid)

    def new_trees(self) -> list[Tree]:
        tree = self.lengths[-2]
        if self.lengths[-1] == tree:
            return []

        def leaves_of(X: Any) -> Array:
            threads = self.params["num_threads"]
            found = self.booster.predict(
                X, start_iteration=tree, num_iteration=1, pred_leaf=True, num_threads=threads
            )
            return np.ravel(found).astype(np.intp)

        train = leaves_of(self.trainer.train_X)
        valid = None if self.trainer.valid_X is None else leaves_of(self.trainer.valid_X)
        count = 1 + max(train.max(), 0 if valid is None else valid.max())
        return [
            Tree(
                values=np.array([self.booster.get_leaf_output(tree, i) for i in range(count)]),
                train_leaves=train,
                valid_leaves=valid,
                rate=float(self.params["learning_rate"]),
                longest=max(float(self.params.get("max_delta_step", 0)), 0) or np.inf,
            )
        ]

    def reset_leaves(self, values: list[Array]) -> None:
        for leaves in values:
            for leaf, value in enumerate(leaves.tolist()):
                self.booster.set_leaf_output(self.lengths[-2], leaf, value)

    def finished(self, rounds: int) -> Any:
        length = self.lengths[rounds]
        # A length of 0 would mean every tree, and a start past the last one means none.
        text = self.booster.model_to_string(length, 0 if length else self.lengths[-1])
        return self.booster.model_from_string(text).free_dataset()


def predict(boosters: list[Any], X: Any, **_: Any) -> Array:
    """The boosters' raw predictions, side by side."""
    params, X = boosters[0].params, _matrix(X)
    threads = _threads(params.get("num_threads", params.get("n_jobs")))
    return np.column_stack([b.predict(X, raw_score=True, num_threads=threads) for b in boosters])


def importances(booster: Any, kind: str) -> Array:
    """A row for each output, of the count or the total gain of each column's splits."""
    text, outputs = booster.model_to_string(), booster.num_model_per_iteration()
    totals = np.zeros((outputs, booster.num_feature()))
    trees = re.findall(r"^split_feature=(.*)\nsplit_gain=(.*)$", text, re.MULTILINE)
    for number, (columns, gains) in enumerate(trees):
        amounts = np.array(gains.split(), float) if kind == "gain" else 1
        np.add.at(totals[number % outputs], np.array(columns.split(), int), amounts)
    return totals
