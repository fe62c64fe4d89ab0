"""For cross-entropy.

With x the logits after the temperature and the cap, a row's loss is
m logsumexp(x) + z logsumexp(x)², plus linear terms. So for p = softmax(x), its Hessian in x is

    (m + 2 z logsumexp(x)) (diag(p) - p p') + 2 z p p'.

`focal_gamma` multiplies the first part, C, by F(n), where n is the label's -log p. With d the
gradient of n and c that of C, m becomes F m + F' C, and the Hessian gains
F'' C d d' + F' (d c' + c d').
"""

from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fusedloss._core import calls
from fusedloss._core.arrays import Array, as_array
from fusedloss._core.hessians.request import Request
from fusedloss._core.softmax import log_softmax, logsumexp, softmax
from fusedloss._fusedloss import Kernel

_BLOCK = 1 << 16  # logits at a time, so that NumPy's steps stay in cache


class _Rows(NamedTuple):
    """For each row, with its weight, its upstream gradient and the denominator."""

    mass: Array  # m
    z: Array
    labels: Array
    at_label: Array  # the part of m that smoothing does not spread

    def part(self, rows: slice) -> "_Rows":
        return _Rows(*(x[rows] for x in self))


@lru_cache(maxsize=64)
def _slope_kernel(temperature: float, axis: int) -> Kernel:
    options = {"temperature": temperature, "axis": axis}
    return Kernel("softmax_slope", "hvp", ["logits", "vector"], options)


def _softmax_slope(
    logits: Any,
    vector: Array,
    *,
    temperature: float = 1.0,
    axis: int = -1,
    weights: Array | None = None,
    reduction: str = "sum",
    normalizer: Any = None,
    upstream: Any = None,
) -> Array:
    """(diag(p) - p p') times the vector, with the factors that a loss's gradient would have."""
    _, (product, _) = _slope_kernel(temperature, axis).value_and_grad(
        (logits, vector), None, weights, reduction, normalizer, (0,), None, upstream, 0
    )
    return np.asarray(product)


def _mass_is_weight(request: Request, options: dict[str, Any]) -> bool:
    """Whether the Hessian is the first term alone, with an m that is the row's weight in a mean."""
    assert request.plan.target is not None
    if request.plan.target.core_axes or any(
        options[x] for x in ("softcap", "z_loss", "focal_gamma")
    ):
        return False
    # A product of two weights could leave the range.
    is_alone = request.sample_weight is None and not options["label_smoothing"]
    return options["class_weight"] is None or is_alone


def of_classes(request: Request) -> Array:
    layout, options = request.plan, dict[str, Any](request.loss.spec.options)
    if request.vector[0] is not None and _mass_is_weight(request, options):
        arguments = request.loss, request.outputs, request.target
        return _softmax_slope(
            request.members[0],
            request.vector[0],
            temperature=options["temperature"],
            axis=options.get("axis", -1),
            weights=calls.sample_weights(*arguments, sample_weight=request.sample_weight),
            reduction="mean" if request.reduction == "mean" else "sum",
            normalizer=request.normalizer,
            upstream=request.upstream,
        )
    placement = layout.outputs[0]
    assert placement is not None
    (classes,) = placement.core_shape

    def table(x: Any) -> Array:
        return np.asarray(placement.align(as_array(x, "outputs")).reshape(-1, classes))

    logits, denominator = table(request.members[0]), request.denominator()
    product = np.zeros(logits.shape, layout.value_dtype)
    if denominator and request.vector[0] is not None:
        each = _coefficients(request, logits, denominator)
        vector, live = table(request.vector[0]), (each.mass != 0) | (each.z != 0)
        by_logits = table(_gradient(request)) if options["softcap"] else None
        size = max(1, _BLOCK // classes)
        with np.errstate(all="ignore"):  # a masked row may hold anything
            for first in range(0, len(logits), size):
                rows = slice(first, first + size)
                x, v = (a[rows].astype(product.dtype, copy=False) for a in (logits, vector))
                grad = None if by_logits is None else by_logits[rows]
                product[rows] = _of_rows(x, v, options, each=each.part(rows), grad=grad)
        product[~live] = 0
    return request.as_gradient(placement.restore(product.reshape(placement.aligned_shape)), 0)


def _gradient(request: Request) -> Any:
    return calls.evaluate(
        request.loss,
        as_array(request.members[0], "outputs"),
        request.target,
        sample_weight=request.sample_weight,
        reduction=request.reduction,
        normalizer=request.normalizer,
        upstream=request.upstream,
    )[1]


def _coefficients(request: Request, logits: Array, denominator: Fraction) -> _Rows:
    layout, options = request.plan, dict[str, Any](request.loss.spec.options)
    assert layout.target is not None
    arguments = request.loss, request.outputs, request.target
    live = calls.live_samples(*arguments, sample_weight=request.sample_weight).ravel()
    given = request.flat(request.sample_weight, "sample_weight")
    weights = np.ones(len(live)) if given is None else given.astype(np.float64)
    largest = float(weights.max(initial=0)) or 1.0
    factors = weights / largest * float(Fraction(largest) / denominator)
    upstream = request.flat(request.upstream, "upstream")

    by_class = options["class_weight"]
    by_class = np.ones(logits.shape[1]) if by_class is None else np.asarray(by_class)
    target = layout.target.align(as_array(request.target, "target"))
    labels = np.zeros(len(live), np.intp)
    with np.errstate(all="ignore"):
        if layout.target.core_axes:
            target = target.reshape(logits.shape)
            own, total = target @ by_class, target.sum(1, np.float64)
            counts = np.where(total == 0, by_class.mean(), own / total)
        else:
            labels = np.where(live, target.ravel(), 0).astype(np.intp)
            own = counts = by_class[labels]
            total = 1
        if smoothing := options["label_smoothing"]:
            unmasked = logits != -np.inf
            spread_evenly = total * (unmasked @ by_class) / unmasked.sum(1)
            own = (1 - smoothing) * own + smoothing * spread_evenly
        factors = factors if upstream is None else factors * upstream
        masses, z = factors * own, factors * options["z_loss"] * counts
        at_label = factors * (1 - smoothing) * counts
    return _Rows(np.where(live, masses, 0), np.where(live, z, 0), labels, at_label)


def _focused(x: Array, v: Array, options: dict[str, Any], each: _Rows) -> tuple[Array, Array]:
    """The new m, and the further terms times v."""
    gamma, at = options["focal_gamma"], (np.arange(len(x)), each.labels)
    log_p = log_softmax(x.astype(np.float64), 1)
    p, miss = np.exp(log_p), -np.expm1(log_p[at])
    aim = np.zeros_like(p)  # the masses of the target
    if options["label_smoothing"]:
        by_class = 1.0 if options["class_weight"] is None else np.asarray(options["class_weight"])
        aim += by_class * (x != -np.inf)
        aim *= ((each.mass - each.at_label) / aim.sum(1).clip(1e-300))[:, None]
    aim[at] += each.at_label
    plain = -np.where(aim == 0, 0, aim * log_p).sum(1)

    # With d over the miss, no factor is a negative power of that.
    d = np.where(miss[:, None] > 0, p / miss[:, None], 0)
    d[at] = -1
    c = each.mass[:, None] * p - aim
    c[at] = 0
    c[at] = -c.sum(1)  # it sums to 0, and would cancel at a confident label
    factor, along_d, along_c = miss**gamma, (d * v).sum(1), (c * v).sum(1)
    slope = gamma * factor * p[at]
    by_d = slope * (plain * ((gamma - 1) * p[at] - miss) * along_d + along_c)
    mass = factor * each.mass + np.where(miss > 0, slope * plain / miss, 0)
    return mass, by_d[:, None] * d + (slope * along_d)[:, None] * c


def _of_rows(
    logits: Array, v: Array, options: dict[str, Any], *, each: _Rows, grad: Array | None
) -> Array:
    """`grad` is in the logits, and is needed only under a cap, whose own curvature it weighs."""
    temperature, cap = options["temperature"], options["softcap"]
    x, slope = logits if temperature == 1 else logits / temperature, 1 / temperature
    if cap:
        bent, slope = np.tanh(x / cap), slope / np.cosh(x / cap) ** 2
        x = np.where(x == -np.inf, x, cap * bent)
    moved = v if np.ndim(slope) == 0 and slope == 1 else v * slope
    mass, z, further = each.mass, each.z, None
    if options["focal_gamma"]:
        # Measured from the likeliest class, a confident row's terms do not cancel.
        at_leader = np.take_along_axis(moved, x.argmax(1)[:, None], 1)
        mass, further = _focused(x, moved - at_leader, options, each)
    if options["z_loss"]:
        mass = mass + 2 * z * np.nan_to_num(logsumexp(x, 1), neginf=0)
    product = _softmax_slope(x, moved, upstream=mass)
    if options["z_loss"]:
        p = softmax(x, 1)
        p *= (2 * z * np.einsum("ij,ij->i", p, moved))[:, None].astype(p.dtype)
        product += p
    if further is not None:
        product += further
    if moved is not v:
        product *= slope
    if grad is not None:
        product -= 2 / (cap * temperature) * bent * grad * v
    return np.asarray(product)
