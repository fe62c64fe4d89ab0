"""The custom objective."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusedloss._core.arrays import Array, as_array, lined_up
from fusedloss._core.calls import for_table
from fusedloss._core.loss import Loss
from fusedloss._core.pickling import PicklesByPublicName
from fusedloss._fitting.constants import weights_for
from fusedloss._fitting.curvature import class_factor
from fusedloss._fitting.data import Data, counted, in_working_range
from fusedloss._fitting.outputs import check_fittable
from fusedloss._fitting.state import State, Transform
from fusedloss._fitting.targets import typical_values
from fusedloss.boosting._coordinates import Coordinates
from fusedloss.boosting._datasets import Known, Offset, is_xgboost, offset_of
from fusedloss.boosting._levels import level_errors, steps_to_ask

_BLOCK = 1 << 16  # outputs at a time, so that the steps around the kernel stay in cache


def _checked_target(data: ArrayLike, name: str, columns: int) -> Array:
    array = as_array(data, name).astype(np.float64)
    if array.ndim == 0 or array.size != len(array) * columns:
        count = "one number" if columns == 1 else f"{columns} numbers"
        raise ValueError(f"{name} must have {count} for each row, but has shape {array.shape}")
    return np.asarray(lined_up(array, 1 if columns == 1 else 2))


class Objective(PicklesByPublicName):
    """A loss as the objective and the metric of LightGBM's or XGBoost's own `train`.

    The trees fit `raw`, which `outputs` turns into the loss's outputs. So the boosters' settings
    mean the same whatever the units of the target. A data set's `init_score` or `base_margin` is in
    the outputs' own units.

    The boosters round labels to float32. The objective therefore keeps `y_train`, and any targets
    given to `remember`, and uses them for a data set whose labels are their rounded copy.

    Parameters
    ----------
    loss : Loss
        One that takes its outputs as one array.
    y_train : array of shape (n_samples,)
        The training target. If the loss's has several columns, see `labels`.
    sample_weight : array of shape (n_samples,), optional
        Used for the start, and for training data that has no weights of its own.

    Attributes
    ----------
    start, scale : ndarray of shape (n_outputs,)
        Each output is `start + scale * raw`, unless it has a transform.
    transforms : tuple
        For each output, None or `(name, edge, width)`. That sum is then the `"log"`, the `"logit"`
        or the `"log_softplus"` of `(output - edge) / width`, negated if the width is negative.

    Examples
    --------
    >>> import lightgbm as lgb
    >>> import numpy as np
    >>> import fusedloss as fl
    >>> from fusedloss.boosting import Objective
    >>> X, y = np.repeat([[0], [1]], 100, axis=0), np.repeat([2, 6], 100)
    >>> objective = Objective(fl.PoissonNLL(), y)
    >>> params = {**objective.lightgbm_params, "verbose": -1, "num_threads": 1}
    >>> model = lgb.train(params, lgb.Dataset(X, y), 100)
    >>> np.exp(objective.outputs(model.predict([[0], [1]]))).round(1).tolist()
    [2.0, 6.0]
    """

    _public_module = "fusedloss.boosting"

    def __init__(
        self, loss: Loss, y_train: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> None:
        check_fittable(loss)
        self.loss, y = loss, _checked_target(y_train, "y_train", loss.spec.target.columns)
        loss.initial_outputs(y, sample_weight)  # checks both, and names a bad row by its place
        self.sample_weight = None
        if sample_weight is not None:
            self.sample_weight = in_working_range(weights_for(y.shape[:1], sample_weight)).copy()
        data = Data(X=None, y=y, weights=self._masked(y, self.sample_weight), offset=None)
        self._coordinates = Coordinates.of(for_table(loss), counted(data))
        self.damps_classes = loss.spec.target.kind == "class"
        self.targets: list[tuple[Array, Array]] = []
        self.labels(y)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        state.pop("_of_raw", None)
        coordinates = state.pop("_coordinates")
        return state | dict(coordinates._asdict())

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "divisor" not in state:  # format 1, whose bounds went by the outputs' names
            count = len(state["start"])
            bounded = [name.startswith(("log", "spread")) for name in state["loss"].output_names]
            state.pop("offset")
            state["damps_classes"] = False
            state.setdefault("longest_step", np.where(bounded, 10.0, np.full(count, np.inf)))
            state["transforms"], state["is_measured"] = (None,) * count, np.zeros(count, bool)
            state["divisor"], state["row_count"] = (
                np.full(count, state["dispersion"]),
                np.ones(count),
            )
        self._coordinates = Coordinates(*map(state.pop, Coordinates._fields))
        vars(self).update(state)

    @property
    def start(self) -> Array:
        """Where the trees start: the best constants, or their transforms.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> Objective(fl.MSE(), [1.0, 5.0]).start.tolist()
        [3.0]
        """
        return self._coordinates.start

    @property
    def scale(self) -> Array:
        """1 for an output on a log or logit scale, and else the size of a residual at the start.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> Objective(fl.HeteroscedasticNLL(), [1.0, 5.0]).scale.round(3).tolist()
        [2.0, 1.0]
        """
        return self._coordinates.scale

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """What keeps each output where the loss is defined, if it needs that.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> Objective(fl.HeteroscedasticNLL(spread="std"), [1.0, 5.0]).transforms
        (None, ('log', 0.0, 1.0))
        """
        return self._coordinates.transforms

    def remember(self, y: ArrayLike) -> None:
        """Keeps a validation target at full precision, for the metrics.

        Parameters
        ----------
        y : array of shape (n_samples,)
            The labels of a validation set, before the booster rounds them to float32.

        Raises
        ------
        ValueError
            If rounding leaves nothing to tell them from an earlier target. Use `labels` then.

        Examples
        --------
        >>> import numpy as np
        >>> import xgboost as xgb
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> objective, y_valid = Objective(fl.MSE(), [1e9 - 1, 1e9 + 1]), [1e9 + 3]
        >>> objective.remember(y_valid)
        >>> objective.xgboost_metric(np.zeros(1), xgb.DMatrix([[0]], y_valid))
        [('nll', 9.0), ('scaled_nll', 4500000.0)]
        """
        self.labels(y)
        if self.loss.spec.target.columns == 1:
            Known(self.targets, None).check_distinct(_checked_target(y, "y", 1))

    def labels(self, y: ArrayLike) -> Array:
        """What to give a data set as its labels, so that this objective finds `y` from them.

        A booster holds one number a row, so a target of several columns, as `Censored` has, needs
        this. So do two targets that round to the same float32. It keeps `y`, as `remember` does.

        Parameters
        ----------
        y : array of shape (n_samples,) or (n_samples, n_columns)
            The target of a training or a validation set.

        Returns
        -------
        ndarray of float32, shape (n_samples,)

        Examples
        --------
        >>> import numpy as np
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> bounds = [[1.0, 1.0], [2.0, 4.0], [5.0, np.inf]]
        >>> Objective(fl.Censored(fl.GaussianNLL()), bounds).labels(bounds).tolist()
        [1.0, 3.0, 5.0]
        """
        kind = self.loss.spec.target
        exact = _checked_target(y, "y", kind.columns)
        values = typical_values(kind, exact)
        rounded = np.where(np.isnan(values), 0, values).astype(np.float32)  # as LightGBM does
        for labels, known in self.targets:
            if np.array_equal(known, exact, equal_nan=True):
                return labels.copy()
        # Two targets may differ only in what rounding, or their typical values, leave out.
        while any(np.array_equal(rounded, x) for x, _ in self.targets):
            rounded[rounded == np.inf] = 0  # no number comes after it
            rounded = np.nextafter(rounded, np.float32(np.inf))
        self.targets.append((rounded, exact))
        return rounded.copy()

    def outputs(self, raw_predictions: ArrayLike) -> Array:
        """The loss's outputs for what the booster predicts.

        Parameters
        ----------
        raw_predictions : array of shape (n_samples,) or (n_samples, n_outputs)
            From the trained booster's `predict`.

        Returns
        -------
        ndarray
            In float64. They include an offset exactly if `raw_predictions` does.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> Objective(fl.MSE(), [1.0, 5.0]).outputs([0.0, 1.0]).round(3).tolist()
        [3.0, 5.0]
        """
        return self._coordinates.outputs(raw_predictions)

    @property
    def lightgbm_params(self) -> dict[str, Any]:
        """Parameters for `lightgbm.train`.

        Returns
        -------
        dict
            This objective, the number of outputs, and no built-in metric.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> Objective(fl.HeteroscedasticNLL(), [1.0, 5.0]).lightgbm_params["num_class"]
        2
        """
        return {"objective": self, "num_class": len(self.start), "metric": "None"}

    @property
    def xgboost_params(self) -> dict[str, Any]:
        """Parameters for `xgboost.train`, which takes the objective itself as `obj`.

        Returns
        -------
        dict
            The number of outputs, a base score of 0, and no built-in metric.

        Examples
        --------
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> Objective(fl.HeteroscedasticNLL(), [1.0, 5.0]).xgboost_params["num_target"]
        2
        """
        import xgboost

        # From 3.1 on it keeps a score for each output, and cannot continue from a single one.
        has_several = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 1)
        return {
            "num_target": len(self.start),
            "base_score": str([0.0] * len(self.start)) if has_several else 0.0,
            "disable_default_eval_metric": True,
        }

    def lightgbm_metric(self, raw: Array, data: Any) -> tuple[str, float, bool]:
        """The mean loss, for the `feval` of `lightgbm.train`.

        Parameters
        ----------
        raw : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            What the trees predict so far.
        data : lightgbm.Dataset
            It gives the labels and the weights.

        Returns
        -------
        tuple of (str, float, bool)
            The name `"nll"`, the mean loss, and `False` because lower is better.

        Examples
        --------
        >>> import lightgbm as lgb
        >>> import numpy as np
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> data = lgb.Dataset(np.eye(2), [1.0, 5.0], params={"verbose": -1}).construct()
        >>> Objective(fl.MSE(), [1.0, 5.0]).lightgbm_metric(np.zeros(2), data)
        ('nll', 4.0, False)
        """
        return "nll", self._mean_loss(raw, data), False

    def xgboost_metric(self, raw: Array, data: Any) -> list[tuple[str, float]]:
        """The mean loss, for the `custom_metric` of `xgboost.train`.

        Parameters
        ----------
        raw : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            What the trees predict so far.
        data : xgboost.DMatrix
            It gives the labels and the weights.

        Returns
        -------
        list of (str, float)
            `"nll"` is the mean loss. XGBoost keeps only six decimals of it, so `"scaled_nll"`
            follows, for early stopping: a multiple that is large whatever the target's units.

        Examples
        --------
        >>> import numpy as np
        >>> import xgboost as xgb
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> data = xgb.DMatrix(np.eye(2), [1.0, 5.0])
        >>> Objective(fl.MSE(), [1.0, 5.0]).xgboost_metric(np.zeros(2), data)
        [('nll', 4.0), ('scaled_nll', 500000.0)]
        """
        value = self._mean_loss(raw, data)
        return [("nll", value), ("scaled_nll", 1e6 * value / self._coordinates.dispersion)]

    def __call__(self, raw: Array, data: Any) -> tuple[Array, Array]:
        """The gradient and curvature with respect to `raw`. The booster calls this each round.

        Parameters
        ----------
        raw : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            What the trees predict so far.
        data : lightgbm.Dataset or xgboost.DMatrix
            It gives the labels and the weights.

        Returns
        -------
        grad, hess : ndarray
            Weighted, in float32, with the shape and memory order of `raw`.

        Examples
        --------
        >>> import numpy as np
        >>> import xgboost as xgb
        >>> import fusedloss as fl
        >>> from fusedloss.boosting import Objective
        >>> data = xgb.DMatrix(np.eye(2), [1.0, 5.0])
        >>> grad, hess = Objective(fl.MSE(), [1.0, 5.0])(np.zeros(2), data)
        >>> grad.tolist(), hess.tolist()
        ([1.0, -1.0], [1.0, 1.0])
        """
        y, weights, offset = self._read(data, trains=True)
        table = raw.reshape(len(y), len(self.start))
        grad, hess = np.empty_like(table, np.float32), np.empty_like(table, np.float32)
        if self._of_raw and not offset:
            self._of_raw.grad_and_hess(table, y, sample_weight=weights, out=(grad, hess))
            return grad.reshape(raw.shape), hess.reshape(raw.shape)
        coordinates, size = self._coordinates, max(1, _BLOCK // table.shape[1])
        factor = coordinates.scale / coordinates.divisor
        levels = steps = np.zeros(len(self.start))
        if offset and self.loss.spec.target.kind != "class":
            levels = level_errors(self._state(table, y, weights, offset), self.scale)
            grown = np.subtract(
                table, offset.values, where=table != offset.values, out=np.zeros(table.shape)
            )
            steps = self.scale * steps_to_ask(levels / self.scale, data, grown=grown)
        for first in range(0, len(y), size):
            rows = slice(first, first + size)
            state = self._state(table, y, weights, offset, rows=rows)
            if levels.any():
                state.table[:] += levels
            g, own = state.grad_and_hess()
            if self.damps_classes:
                own *= class_factor(len(self.start), is_xgboost=is_xgboost(data))
            for p, scale in enumerate(coordinates.scale):
                h = coordinates.curvature(state, p, grad=g[:, p], own=own[:, p])
                if levels[p]:
                    g[:, p] -= steps[p] * h
                np.multiply(g[:, p], factor[p], out=grad[rows, p], casting="same_kind")
                np.multiply(h, factor[p] * scale, out=hess[rows, p], casting="same_kind")
        return grad.reshape(raw.shape), hess.reshape(raw.shape)

    @cached_property
    def _of_raw(self) -> Loss | None:
        return self._coordinates.of_raw(self.loss)

    def _mean_loss(self, raw: Array, data: Any) -> float:
        y, weights, offset = self._read(data, trains=False)
        table = raw.reshape(len(y), len(self.start))
        if self._of_raw and not offset:
            return float(self._of_raw(table, y, sample_weight=weights))
        return self._state(table, y, weights, offset).mean_loss()

    def _masked(self, y: Array, weights: Array | None) -> Array | None:
        """The weights, with 0 for an ignored label."""
        ignored = self.loss.spec.target.ignore_index
        if ignored is None or ignored not in y:
            return weights
        return np.where(y == ignored, 0.0, 1.0 if weights is None else weights)

    def _read(self, data: Any, *, trains: bool) -> tuple[Array, Array | None, Offset | None]:
        if not hasattr(data, "get_label"):
            raise TypeError(
                "an Objective is for the boosters' train and cv; for their scikit-learn wrappers, "
                "use fusedloss.sklearn.BoostedModel"
            )
        y, weights = Known(self.targets, self.sample_weight).read(data, trains=trains)
        offset = offset_of(data, len(y))
        for p in np.flatnonzero(offset.values.any(0)).tolist() if offset else ():
            if offset and (self.transforms[p] or (offset.is_predicted and self.scale[p] != 1)):
                name = self.loss.output_names[min(p, len(self.loss.output_names) - 1)]
                remedy = "subtract it from the target, or use BoostedModel and its offset"
                raise ValueError(
                    f"{offset.name} cannot be added to the output {name!r}, which the trees fit in "
                    f"other units; {'predict its logarithm' if self.transforms[p] else remedy}"
                )
        if offset:
            offset.check(weights)
        return y, self._masked(y, weights), offset

    def _state(
        self,
        raw: Array,
        y: Array,
        weights: Array | None,
        offset: Offset | None,
        *,
        rows: slice = slice(None),
    ) -> State:
        table = np.multiply(raw[rows], self.scale, dtype=np.float64, order="F")
        table += self.start
        if offset:
            table += (1 - self.scale) * offset.values[rows]
        weights = None if weights is None else weights[rows]
        return State(for_table(self.loss), self.transforms, table, y[rows], weights)
