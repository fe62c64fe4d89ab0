"""Finds the constant outputs that fit a sample best."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fusedloss._core.arrays import Array, as_array, lined_up
from fusedloss._core.loss import Loss
from fusedloss._core.spec import REAL, Target
from fusedloss._fitting.targets import typical_values

EPSILON = float(np.finfo(np.float64).eps)
_TINY = float(np.finfo(np.float64).tiny)
_LOG_RANGE = 40  # once a logarithm has moved this far, its old exponential is lost in rounding


def is_about_a_spread(error: ValueError) -> bool:
    """A spread that is no logarithm may reach 0, which its kernel refuses."""
    return "positive variance" in str(error)


def weights_for(shape: tuple[int, ...], sample_weight: ArrayLike | None) -> Array:
    """One weight for each sample."""
    weights = as_array(1 if sample_weight is None else sample_weight, "sample_weight")
    return np.broadcast_to(lined_up(weights, len(shape)).astype(np.float64), shape)


class Sample(NamedTuple):
    """The targets that count, and weights for them that sum to 1."""

    y: Array  # one typical value for each
    weights: Array
    target: Array  # as the loss takes it

    @classmethod
    def of(cls, target: Array, sample_weight: ArrayLike | None, kind: Target = REAL) -> "Sample":
        """A target with several columns has those on its last axis."""
        weights = weights_for(target.shape[: -1 if kind.columns > 1 else None], sample_weight)
        target, weights, places = (
            target[weights > 0].astype(np.float64),
            weights[weights > 0],
            weights > 0,
        )
        y = typical_values(kind, target)
        if not y.size:
            raise ValueError("there is no sample with a weight above zero to fit")
        if not np.isfinite(y).all():
            first = np.isfinite(y).argmin()
            place = np.argwhere(places)[first].tolist()
            raise ValueError(f"target must be finite to be fitted, but target{place} is {y[first]}")
        weights = weights / weights.max()  # so that their sum stays in range
        # A weight that underflowed to 0 would mask its sample.
        return cls(y, np.maximum(weights / weights.sum(), _TINY), target)

    def mean(self, values: Array | None = None) -> float:
        return float(np.sum(self.weights * (self.y if values is None else values)))

    def median(self, values: Array | None = None) -> float:
        values = self.y if values is None else values
        order = np.argsort(values)
        return float(values[order[np.searchsorted(np.cumsum(self.weights[order]), 0.5)]])

    def log_mean(self) -> float:
        """Finite even if every target is 0."""
        return float(np.log(self.mean() or EPSILON))

    def or_least_spread(self, spread: float) -> float:
        """The spread, or a tiny one if every target is the same."""
        return max(spread, EPSILON * abs(self.mean())) or EPSILON

    def std(self) -> float:
        deviations = self.y - self.mean()
        unit = np.abs(deviations).max() or 1  # so that the squares stay in range
        return self.or_least_spread(float(unit * np.sqrt(self.mean((deviations / unit) ** 2))))

    def quantiles(self, levels: ArrayLike) -> Array:
        return np.take(self.y, self._at_levels(levels))

    def _at_levels(self, levels: ArrayLike) -> Array:
        order = np.argsort(self.y)
        return order.take(np.searchsorted(np.cumsum(self.weights[order]), levels), mode="clip")

    def of_values(self, values: Array) -> "Sample":
        """With the same weights."""
        return Sample(values, self.weights, values)

    def thinned(self, size: int) -> "Sample":
        """A small sample like this one: evenly spaced quantiles, and both extremes."""
        if len(self.y) <= size:
            return self
        ends = [self.y.argmin(), self.y.argmax()]
        rows = np.append(self._at_levels((np.arange(size) + 0.5) / size), ends)
        weights = np.append(np.full(size, 1 / size), self.weights[ends])
        return Sample.of(self.y[rows], weights)._replace(target=self.target[rows])


class Point(NamedTuple):
    """Where a search stands, with the mean loss there and its gradient."""

    x: Array
    value: float  # inf unless it and the gradient are both finite
    grad: Array

    @property
    def rounding(self) -> float:
        """A change in the value that means nothing."""
        return 16 * EPSILON * abs(self.value)


class MeanLoss(NamedTuple):
    """The loss of a sample, as a function of constant outputs."""

    loss: Loss
    sample: Sample

    def at(self, x: Array) -> Point:
        _, weights, target = self.sample
        try:
            value, grad = self.loss.value_and_grad(x, target, sample_weight=weights)
        except ValueError as error:
            if not is_about_a_spread(error):
                raise
            return Point(x, np.inf, np.full_like(x, np.nan))
        usable = np.isfinite(value) and np.isfinite(grad).all() and np.isfinite(x).all()
        return Point(x, value if usable else np.inf, grad)

    def moved(self, point: Point, axis: int, position: float) -> Point:
        x = point.x.copy()
        x[axis] = position
        return self.at(x)

    def curvature(self, x: Array) -> Array:
        """Of each output, or 1 where it is no use as a scale."""
        _, hess = self.loss.grad_and_hess(x, self.sample.target, sample_weight=self.sample.weights)
        return np.where((hess > _TINY) & np.isfinite(hess), hess, 1)

    def unsettled(self, point: Point) -> list[int]:
        """The outputs in which the samples' gradients do not cancel. That test has no units."""
        y, weights, target = self.sample
        outputs = tuple(np.broadcast_to(output, y.shape) for output in point.x)
        _, grads = self.loss.value_and_grad(outputs, target, sample_weight=weights)
        sizes = np.array([np.abs(grad, out=grad).sum() for grad in grads])
        return [p for p, size in enumerate(sizes) if abs(point.grad[p]) > 1e-7 * size]


def wolfe_step(
    at: Callable[[Array], Point], start: Point, direction: Array, *, noise: float = -np.inf
) -> Point | None:
    """A point that meets the weak Wolfe conditions, by doubling and then bisection.

    Where the value has risen by no more than `noise`, a slope that has fallen is proof enough.
    """
    slope = np.vdot(start.grad, direction)
    low, high, step = 0.0, np.inf, 1.0
    for _ in range(200):
        point = at(start.x + step * direction)
        new_slope = np.vdot(point.grad, direction)
        is_level = point.value <= start.value + noise and new_slope <= -0.9 * slope
        if not (is_level or point.value <= start.value + 1e-4 * step * slope):
            high = step
        elif new_slope < 0.9 * slope:
            low = step
        else:
            return point
        step = 2 * step if high == np.inf else (low + high) / 2
        if high - low < 1e-9 * low:
            break
    return None


def _bfgs(mean_loss: MeanLoss, point: Point) -> Point:
    """BFGS with a weak Wolfe search, which also copes with kinks (Lewis and Overton, 2013)."""
    inverse = np.diag(1 / mean_loss.curvature(point.x))
    for _ in range(200):
        direction = -inverse @ point.grad
        if not -point.grad @ direction > 1e-22 * abs(point.value):
            break
        new = wolfe_step(mean_loss.at, point, direction)
        if new is None:
            break
        if new.value >= point.value:
            return new
        moved, turned = new.x - point.x, new.grad - point.grad
        shear = np.eye(len(moved)) - np.outer(moved, turned) / (moved @ turned)
        inverse = shear @ inverse @ shear.T + np.outer(moved, moved) / (moved @ turned)
        point = new
    return point


def _drawn_back(mean_loss: MeanLoss, point: Point, axis: int, origin: float) -> Point:
    """Undoes a leap far onto a plateau, where the slope is too faint to follow back."""
    limit = point.value + point.rounding
    while abs(point.x[axis] - origin) > _LOG_RANGE:
        halfway = mean_loss.moved(point, axis, point.x[axis] / 2 + origin / 2)
        if halfway.value > limit or halfway.x[axis] == point.x[axis]:
            break
        point = halfway
    return point


def _along_axis(mean_loss: MeanLoss, start: Point, axis: int) -> Point | None:
    """The nearest minimum in one output, or None if the loss falls without end.

    It goes by the sign of the slope, so it needs no scale and lands on a kink exactly.
    """
    downhill = -np.sign(start.grad[axis])

    def falls(point: Point, earlier: Point) -> bool:
        is_lower = point.value <= earlier.value + earlier.rounding
        return bool(is_lower and downhill * point.grad[axis] < 0)

    near, step = start, 1e-3 * (abs(start.x[axis]) or 1)
    while falls(far := mean_loss.moved(near, axis, near.x[axis] + downhill * step), near):
        has_levelled = abs(far.grad[axis]) < 1e-3 * abs(start.grad[axis])
        if has_levelled and near.value - far.value <= near.rounding:
            # The minimum lies at infinity, and a finite point is as good.
            return near if near.value < start.value - start.rounding else start
        near, step = far, 2 * step

    for _ in range(100):
        middle = near.x[axis] / 2 + far.x[axis] / 2
        if middle in (near.x[axis], far.x[axis]):
            break
        point = mean_loss.moved(near, axis, middle)
        near, far = (point, far) if falls(point, near) else (near, point)

    # A fall may end at the edge of the support, which lies within reach of the targets. Beyond
    # that it ends only because something overflows, as when a spread shrinks onto tied targets.
    reach = max(_LOG_RANGE, 2 * np.ptp(mean_loss.sample.y))
    if far.value == np.inf and abs(near.x[axis] - start.x[axis]) > reach:
        return None
    return far if far.value <= near.value else near


def minimise(loss: Loss, sample: Sample, start: Array) -> Array:
    """The constant outputs at a minimum of the loss, downhill from `start`.

    BFGS is quick, but a kink, a plateau or a steep wall can stop it short. Each output that it
    leaves unsettled is then searched alone, and BFGS begins again if that gains anything. Where
    the minimum lies at infinity, the result is a finite point on the way there.
    """
    mean_loss = MeanLoss(loss, sample)
    point = mean_loss.at(start)
    if point.value == np.inf:
        raise ValueError("found no constant outputs with a finite loss and gradient")
    with np.errstate(all="ignore"):  # a step that overflows gives a point that is refused
        for _ in range(50):
            origin = point.x
            point = stopped = _bfgs(mean_loss, point)
            for axis in range(len(origin)):
                point = _drawn_back(mean_loss, point, axis=axis, origin=origin[axis])
            for axis in mean_loss.unsettled(point):
                lowest = _along_axis(mean_loss, point, axis)
                if lowest is None:
                    return point.x
                point = lowest
            if stopped.value - point.value <= 4 * stopped.rounding:
                break
    return point.x
