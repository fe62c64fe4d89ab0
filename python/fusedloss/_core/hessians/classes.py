"""For cross-entropy.

With x the logits after the temperature and the cap, a row's loss is
m logsumexp(x) + z logsumexp(x)², plus linear terms. So for p = softmax(x), its Hessian in x is

    (m + 2 z logsumexp(x)) (diag(p) - p p') + 2 z p p'.
"""

from fractions import Fraction
from typing import Any

import numpy as np

from fusedloss._core import calls
from fusedloss._core.arrays import Array, as_array
from fusedloss._core.hessians.request import Request
from fusedloss._core.softmax import logsumexp, softmax

_BLOCK = 1 << 16  # logits at a time, so that NumPy's steps stay in cache


def of_classes(request: Request) -> Array:
    layout, options = request.plan, dict[str, Any](request.loss.spec.options)
    placement = layout.outputs[0]
    assert placement is not None
    (classes,) = placement.core_shape

    def table(x: Any) -> Array:
        return np.asarray(placement.align(as_array(x, "outputs")).reshape(-1, classes))

    logits, denominator = table(request.members[0]), request.denominator()
    product = np.zeros(logits.shape, layout.value_dtype)
    if denominator and request.vector[0] is not None:
        masses, z = _coefficients(request, logits, denominator)
        vector, live = table(request.vector[0]), (masses != 0) | (z != 0)
        by_logits = table(_gradient(request)) if options["softcap"] else None
        size = max(1, _BLOCK // classes)
        with np.errstate(all="ignore"):  # a masked row may hold anything
            for first in range(0, len(logits), size):
                rows = slice(first, first + size)
                x, v = (a[rows].astype(product.dtype, copy=False) for a in (logits, vector))
                grad = None if by_logits is None else by_logits[rows]
                product[rows] = _of_rows(x, v, options, mass=masses[rows], z=z[rows], grad=grad)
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


def _coefficients(request: Request, logits: Array, denominator: Fraction) -> tuple[Array, Array]:
    """m and z for each row, with its weight, its upstream gradient and the denominator."""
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
    with np.errstate(all="ignore"):
        if layout.target.core_axes:
            target = target.reshape(logits.shape)
            own, total = target @ by_class, target.sum(1, np.float64)
            counts = np.where(total == 0, by_class.mean(), own / total)
        else:
            own = counts = by_class[np.where(live, target.ravel(), 0).astype(np.intp)]
            total = 1
        if smoothing := options["label_smoothing"]:
            unmasked = logits != -np.inf
            spread_evenly = total * (unmasked @ by_class) / unmasked.sum(1)
            own = (1 - smoothing) * own + smoothing * spread_evenly
        factors = factors if upstream is None else factors * upstream
        masses, z = factors * own, factors * options["z_loss"] * counts
    return np.where(live, masses, 0), np.where(live, z, 0)


def _of_rows(
    logits: Array, v: Array, options: dict[str, Any], *, mass: Array, z: Array, grad: Array | None
) -> Array:
    """`grad` is in the logits, and is needed only under a cap, whose own curvature it weighs."""
    temperature, cap = options["temperature"], options["softcap"]
    x, slope = logits if temperature == 1 else logits / temperature, 1 / temperature
    if cap:
        bent, slope = np.tanh(x / cap), slope / np.cosh(x / cap) ** 2
        x = np.where(x == -np.inf, x, cap * bent)
    p, moved = softmax(x, 1), v if np.ndim(slope) == 0 and slope == 1 else v * slope
    # Measured from the likeliest class, a confident row's terms do not cancel.
    at_leader = np.take_along_axis(moved, x.argmax(1)[:, None], 1)
    product = moved - at_leader
    mean = np.einsum("ij,ij->i", p, product)[:, None]
    product -= mean
    if options["z_loss"]:
        mass = mass + 2 * z * np.nan_to_num(logsumexp(x, 1), neginf=0)
    product *= mass[:, None].astype(p.dtype)
    if options["z_loss"]:
        product += 2 * z[:, None] * (mean + at_leader)
    product *= p
    if moved is not v:
        product *= slope
    if grad is not None:
        product -= 2 / (cap * temperature) * bent * grad * v
    return np.asarray(product)
