"""Goes downhill on one set of rows, and says whether it has reached a minimum."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from scipy.linalg import eigh

from fusedloss._core.arrays import Array
from fusedloss._core.sparse import is_sparse
from fusedloss._fitting.constants import EPSILON, Point, is_about_a_spread, wolfe_step
from fusedloss._fitting.curvature import has_kinks, measured_curvature
from fusedloss._fitting.data import Data, counted
from fusedloss._fitting.linear import blocks, metrics
from fusedloss._fitting.linear.likelihood import Likelihood
from fusedloss._fitting.linear.metrics import Memory, Metric
from fusedloss._fitting.linear.survey import NotFinite, Survey, mean_gram
from fusedloss._fitting.state import State
from fusedloss._fitting.targets import typical_values

_MOST_EXACT = 2000  # coordinates; past this, a Hessian takes too long to factor
_MOST_STEPS = 3000
_LONGEST = 2.0  # of a trial step, in the outputs' units
_SMALL = 1e-5  # a step that no longer matters, in those units
_FAR = 30.0  # in those units, farther than a minimum's flat bottom reaches
_NUDGE, _MOST_RESTARTS = 1e-3, 20  # for a descent that has stopped on a kink
_NEAR = 0.03  # the distance within which a Hessian still holds

# An output runs off to infinity, a spread shrinks to nothing, the steps lead nowhere, or one
# constant suits every row perfectly.
Trouble: TypeAlias = Literal["runs off", "collapses", "stalls", "is certain"]


class Scales(NamedTuple):
    """The natural sizes, which free a fit from the target's units."""

    curvatures: Array  # each output's mean
    units: Array  # of each output: 1 on a log scale, and else the size of a residual
    dispersion: float  # of the loss
    is_smooth: bool  # at the size of the residuals

    @classmethod
    def of(cls, state: State) -> Scales:
        curvatures, squares = state.mean_sizes(*row_curvatures(state))
        spec = state.loss.spec
        is_smooth = not has_kinks(state, _target_unit(state)) if spec.sharp else spec.smooth
        if spec.target.classifies:
            unit = float(state.loss.spec.options.get("temperature", 1))  # type: ignore[arg-type]
            return cls(curvatures, np.full(len(curvatures), unit), 1.0, is_smooth)
        has_no_units = [
            output.link in ("log", "logit", "angle") for output in state.loss.spec.outputs
        ]
        units = np.where(has_no_units, 1, np.sqrt(squares) / curvatures)
        return cls(curvatures, units, float(squares[0] / curvatures[0]), is_smooth)


def _target_unit(state: State) -> float:
    """The spread of the typical targets, or 1 where they are all alike."""
    return float(state.typical.std()) or 1.0


def row_curvatures(state: State) -> tuple[Array, Array]:
    """Each row's gradient, and a positive curvature for each of its outputs."""
    grad, hess = state.grad_and_hess()
    for column, output in enumerate(state.loss.spec.outputs):
        if output.link is None or (column == 0 and state.loss.spec.may_act_kinked):
            unit = _target_unit(state)
            hess[:, column] = measured_curvature(state, column, grad=grad[:, column], unit=unit)
    return grad, hess


class Outcome(NamedTuple):
    theta: Array
    steps: int
    metric: Metric
    trouble: Trouble | None = None
    direction: Array | None = None  # in which it runs off


class Descent:
    """Newton's method, in which BFGS stands in for the Hessians that are not worth their time.

    It has converged when the Newton step from a curvature that holds here gains nothing, and is
    short too. Where the loss has no minimum, the gain fades while the step keeps its length.
    """

    def __init__(self, likelihood: Likelihood, survey: Survey, scales: Scales) -> None:
        self.likelihood, self.survey, self.scales = likelihood, survey, scales
        data, spec = likelihood.data, likelihood.loss.spec
        rows, (outputs, width) = len(data.y), likelihood.is_free.shape
        self.is_smooth = scales.is_smooth
        self.has_hessian = self.is_smooth and likelihood.is_free.sum() <= _MOST_EXACT
        # A penalty makes cross-entropy strictly convex, so there no Hessian need confirm a minimum.
        self.is_sure = not self.is_smooth or (likelihood.alpha > 0 and spec.target.kind == "class")
        # Rough nanoseconds, for how many steps a Hessian is worth.
        each = data.X.nnz / rows if is_sparse(data.X) else width / 5
        step = 6e4 + rows * outputs * (1 + 0.4 * each)
        pairs = outputs * (outputs + 1) / 2
        fixed = 2e5 * outputs if spec.target.kind == "class" else 8e4
        by_row = 8 + (each + each**2 / 2 if is_sparse(data.X) else width + width**2 / 30)
        self.hessian_cost = (fixed + rows * pairs * by_row + (outputs * width) ** 3 / 60) / step

    def sizes(self, step: Array) -> Array:
        """How far it moves each output, as a root mean square over the rows."""
        gram = self._ruler
        moved = step * self.survey.variances if gram is None else step @ gram
        return np.asarray(np.sqrt(np.abs((moved * step).sum(1))) / self.scales.units)

    @cached_property
    def _ruler(self) -> Array | None:
        """The Gram matrix for `sizes`, in which rows of little weight count too."""
        gram, weights = self.survey.gram, self.likelihood.data.weights
        if gram is None or weights is None or weights[weights > 0].min() > 1e-3 * weights.max():
            return gram
        unweighted = mean_gram(self._few._replace(weights=None), self.survey.columns)
        return np.asarray((gram + unweighted) / 2)

    @cached_property
    def _few(self) -> Data:
        return blocks.sample(self.likelihood.data, 5000)

    def _guess(self, theta: Array, *, at_start: bool = False) -> Metric:
        """The curvature here, without a Hessian."""
        likelihood, gram = self.likelihood, self.survey.gram
        if gram is not None:
            scales = self.scales if at_start else Scales.of(likelihood.state(theta, self._few))
            return metrics.from_gram(likelihood, gram, scales.curvatures)

        def curvatures(block: Data) -> Array:
            parts = (counted(piece) for piece in blocks.pieces(block))
            return np.vstack([row_curvatures(likelihood.state(theta, x))[1] for x in parts])

        rows = np.vstack(blocks.each_block(likelihood.data, curvatures))
        return metrics.diagonal(likelihood, self.survey, rows, theta)

    def _refreshed(self, theta: Array, *, wants_hessian: bool) -> Metric:
        found = (
            metrics.exact(self.likelihood, theta) if self.has_hessian and wants_hessian else None
        )
        return found or self._guess(theta)._replace(theta=theta)

    def run(
        self,
        theta: Array,
        *,
        tolerance: float,
        inherited: Metric | None = None,
        patience: int = _MOST_STEPS,
    ) -> Outcome:
        """`tolerance` is for the gain, as a share of the dispersion.

        A metric that is `inherited` comes from a sample of these rows, at its own minimum.
        """
        point = self.likelihood.at(theta)
        if point.value == np.inf:
            raise NotFinite
        self._reached = Outcome(theta, 0, inherited or self._guess(theta, at_start=True))
        try:
            steps = partial(
                self._steps, tolerance=tolerance, inherited=inherited, patience=patience
            )
            outcome = steps(point)
            return outcome if self.is_smooth else self._past_kinks(outcome, steps)
        except ValueError as error:
            if not is_about_a_spread(error):
                raise
            return self._reached._replace(trouble="collapses")

    def _past_kinks(self, outcome: Outcome, steps: Callable[[Point], Outcome]) -> Outcome:
        """On a kink, the gradient may lead nowhere though the loss can still fall.

        So the descent begins again a little way off, for as long as that gains anything.
        """
        rng, least = np.random.default_rng(0), self.likelihood.at(outcome.theta).value
        for _ in range(0 if outcome.trouble else _MOST_RESTARTS):
            nudge = rng.standard_normal(outcome.theta.shape) * self.likelihood.is_free
            nudge[:, 1:] /= np.sqrt(
                np.where(self.survey.variances > 0, self.survey.variances, np.inf)
            )[1:]
            nudge *= _NUDGE / self.sizes(nudge).clip(1e-300)[:, None]
            start = self.likelihood.at(outcome.theta + nudge)
            if start.value == np.inf:
                break
            again = steps(start)
            value = self.likelihood.at(again.theta).value
            if again.trouble or not value < least - 1e-9 * self.scales.dispersion:
                break
            outcome, least = again._replace(steps=outcome.steps + again.steps), value
        return outcome

    def _steps(
        self, point: Point, *, tolerance: float, inherited: Metric | None, patience: int
    ) -> Outcome:
        metric, count = self._reached.metric, point.x.size
        memory = Memory(count, most=30 if self.is_smooth or count > 1000 else 200)
        rounding = 8 * EPSILON * (1 + self.sizes(point.x))
        steps, age, flats, last_gain, restarted_at = 0, 0, 0, np.inf, np.inf
        while steps < patience:
            step = -memory.solve(metric, point.grad)
            sizes = self.sizes(step)
            gain, size = -float(np.vdot(point.grad, step)), sizes.max()
            scale = max(abs(point.value), 1e-3 * min(self.scales.dispersion, 1))
            is_short = size <= max(_SMALL, 3 * tolerance**0.5)
            is_rounding = self.is_smooth and (sizes <= rounding).all()
            is_done = is_rounding or (is_short and gain <= tolerance * self.scales.dispersion)
            is_flat = gain <= 1e-13 * scale and (size > _SMALL or gain > 0.25 * last_gain)
            is_fresh = metric.theta is point.x

            if is_done and self._holds(metric, point.x, is_inherited=metric is inherited):
                away = self._off_the_saddle(point, metric)
                if away is not None:
                    point, steps = away, steps + 1
                    continue
                if self.is_smooth or point.value > restarted_at - 1e-9 * self.scales.dispersion:
                    has_collapsed = is_rounding and self._has_collapsed(point.x)
                    trouble: Trouble | None = "collapses" if has_collapsed else None
                    return Outcome(point.x + step, steps + 1, metric, trouble)
            is_slow = self.has_hessian and gain > 0.05 * last_gain and age >= self.hessian_cost
            if not is_fresh and (
                is_done or is_slow or (is_flat and not self.is_sure) or not gain > 0
            ):
                wants_hessian = (
                    is_slow or self.survey.gram is not None or steps > 4 * self.hessian_cost
                )
                metric = self._refreshed(point.x, wants_hessian=wants_hessian)
                memory.count, age, restarted_at = 0, 0, point.value
                continue

            flats = flats + 1 if is_flat else 0
            new = None
            if flats <= (3 if self.is_smooth else 20) and gain > 0:
                trial = step * min(1, _LONGEST / size)
                new = wolfe_step(
                    self.likelihood.at,
                    point,
                    trial,
                    noise=1e-9 * scale if self.is_smooth else -np.inf,
                )
            if new is None:
                has_gained = point.value < restarted_at - 1e-9 * self.scales.dispersion
                if not is_fresh and (self.is_smooth or has_gained):
                    metric = self._refreshed(point.x, wants_hessian=True)
                    memory.count, age, flats, restarted_at = 0, 0, 0, point.value
                    continue
                return Outcome(
                    point.x, steps, metric, self._diagnosis(point, step, gain / scale), step
                )
            memory.add(new.x - point.x, new.grad - point.grad)
            point, steps, age, last_gain = new, steps + 1, age + 1, gain
            self._reached = Outcome(point.x, steps, metric)
            if steps % 50 == 0 and self._has_collapsed(point.x):
                return Outcome(point.x, steps, metric, "collapses")
        return Outcome(
            point.x, steps, metric, "collapses" if self._has_collapsed(point.x) else "stalls"
        )

    def _holds(self, metric: Metric, theta: Array, *, is_inherited: bool) -> bool:
        if self.is_sure:
            return True
        near = 10 * _NEAR if is_inherited else _NEAR
        return metric.theta is not None and self.sizes(theta - metric.theta).max() <= near

    def _off_the_saddle(self, point: Point, metric: Metric) -> Point | None:
        """A lower point, along a negative curvature, as where two components are one."""
        if metric.downhill is None:
            return None
        unit = metric.downhill / self.sizes(metric.downhill).max()
        for length in (1, -1, 0.25, -0.25, 0.03, -0.03):
            trial = self.likelihood.at(point.x + length * unit)
            if trial.value < point.value - 1e-9 * self.scales.dispersion:
                return trial
        return None

    def endless_direction(self, theta: Array) -> Array | None:
        """One in which the loss never rises again, for a formula that is not smooth.

        Its steps cannot show that. The candidates are the flattest direction, and the fit itself.
        """
        likelihood, gram = self.likelihood, self.survey.gram
        candidates = [theta]
        if gram is not None and theta.size <= _MOST_EXACT:
            hessian, flattest = likelihood.hessian(theta), np.zeros_like(theta)
            norm = likelihood.only_free(np.kron(np.diag(self.scales.curvatures), gram))
            with suppress(ValueError, np.linalg.LinAlgError):  # the Hessian has left the range
                flattest[likelihood.is_free] = eigh(hessian, norm, subset_by_index=[0, 0])[1][:, 0]
                candidates += [flattest, -flattest]
        value = likelihood.at(theta).value
        ceiling = value + 1e-12 * max(abs(value), self.scales.dispersion)
        for direction in filter(np.any, candidates):
            far = theta + _FAR * direction / self.sizes(direction).max()
            if likelihood.at(far).value <= ceiling:
                return direction
        return None

    @cached_property
    def _usual_precision(self) -> float:
        """The first output's curvature at the start, as it would be without a few far targets."""
        spec = self.likelihood.loss.spec
        y = typical_values(
            spec.target, blocks.sample(self.likelihood.data._replace(X=None), 5000).y
        )
        spread = np.median(np.abs(y - np.median(y))) if spec.outputs[0].link == "identity" else 0
        return float(max(self.scales.curvatures[0], spread**-2.0 if spread > 0 else 0))

    def _has_collapsed(self, theta: Array) -> bool:
        """A spread of the size of rounding error is no maximum, however flat the loss is there."""
        if len(self.likelihood.loss.spec.outputs) == 1:
            return False
        likelihood, limit = self.likelihood, 1e18 * self._usual_precision

        def count(piece: Data) -> Array:
            state = likelihood.state(theta, counted(piece))
            return np.asarray(
                np.sum(~(state._replace(weights=None).grad_and_hess()[1][:, 0] < limit))
            )

        return bool(blocks.total(likelihood.data, count))

    def _diagnosis(self, point: Point, step: Array, relative_gain: float) -> Trouble | None:
        """Of a point from which no step does better."""
        if self._has_collapsed(point.x):
            return "collapses"
        if not self.is_smooth:  # its gradient need not vanish at its minimum
            return None
        if relative_gain > 1e-9:
            return "stalls"
        rounding = 1e-12 * self.sizes(point.x)
        return "runs off" if (self.sizes(step) > np.maximum(10 * _SMALL, rounding)).any() else None
