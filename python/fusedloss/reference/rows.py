"""The losses whose samples are rows, and the softmax that they rest on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusedloss.reference.special import times


class Terms(NamedTuple):
    losses: Any  # of each sample
    weights: Any  # what each sample adds to the mean's denominator, before its sample weight
    grads: Callable[[Any], list[Any]]  # from a factor for each sample to each output's gradient


def logsumexp(a: Any, axis: int = -1, keepdims: Any = False) -> Any:
    """Compute the logarithm of the sum of exponentials, in plain float64 NumPy.

    Parameters
    ----------
    a : array_like
        Logits of any shape.
    axis : int
        The axis of the classes.
    keepdims : bool
        Whether that axis stays, with length 1.

    Returns
    -------
    ndarray
        In the shape of `a` without `axis`, unless `keepdims` is true.

    Examples
    --------
    >>> from fusedloss import reference
    >>> reference.logsumexp([[1.0, 3.0]]).round(4).tolist()
    [3.1269]
    """
    return np.logaddexp.reduce(np.asarray(a, np.float64), axis, keepdims=keepdims)


def log_softmax(a: Any, axis: int = -1) -> Any:
    """Compute log probabilities from logits, in plain float64 NumPy.

    Parameters
    ----------
    a : array_like
        Logits of any shape.
    axis : int
        The axis of the classes.

    Returns
    -------
    ndarray
        `a` minus its `logsumexp` along `axis`, in the shape of `a`.

    Examples
    --------
    >>> from fusedloss import reference
    >>> reference.log_softmax([[1.0, 3.0]]).round(4).tolist()
    [[-2.1269, -0.1269]]
    """
    shifted = np.asarray(a, np.float64)
    shifted = shifted - shifted.max(axis, keepdims=True)
    return shifted - logsumexp(shifted, axis, keepdims=True)


def softmax(a: Any, axis: int = -1) -> Any:
    """Compute probabilities from logits, in plain float64 NumPy.

    Parameters
    ----------
    a : array_like
        Logits of any shape.
    axis : int
        The axis of the classes.

    Returns
    -------
    ndarray
        In the shape of `a`. It sums to 1 along `axis`.

    Examples
    --------
    >>> from fusedloss import reference
    >>> reference.softmax([[1.0, 3.0]]).round(4).tolist()
    [[0.1192, 0.8808]]
    """
    return np.exp(log_softmax(a, axis))


def CrossEntropy(loss: Any, target: Any, logits: Any) -> Terms:
    axis = getattr(loss, "axis", -1)
    x = np.moveaxis(logits, axis, -1) / loss.temperature
    if target.shape == logits.shape and target.dtype.kind not in "biu":
        q, counts = np.moveaxis(target, axis, -1).astype(np.float64), np.ones(x.shape[:-1])
    else:
        labels = target.reshape(x.shape[:-1]).astype(np.float64)
        q, counts = labels[..., None] == np.arange(x.shape[-1]), 1.0 * (labels != loss.ignore_index)

    unmasked, slope = x != -np.inf, 1 / loss.temperature
    if loss.softcap:
        slope = slope / np.cosh(x / loss.softcap) ** 2
        x = np.where(unmasked, loss.softcap * np.tanh(x / loss.softcap), x)

    c = np.asarray(1.0 if loss.class_weight is None else loss.class_weight)
    w = np.where(q.sum(-1) == 0, c.mean(), (c * q).sum(-1) / q.sum(-1))
    uniform = q.sum(-1, keepdims=True) * unmasked / np.maximum(unmasked.sum(-1, keepdims=True), 1)
    t = c * ((1 - loss.label_smoothing) * q + loss.label_smoothing * uniform)

    log_p = np.where(unmasked, log_softmax(x), -np.inf)
    z = times(loss.z_loss * w, logsumexp(x))
    losses = -times(t, log_p).sum(-1)
    if gamma := loss.focal_gamma:
        own = times(q, log_p).sum(-1)
        miss = -np.expm1(own)
        by_own = times(miss, gamma * miss ** (gamma - 2) * np.exp(own) * losses)
        losses, t = miss**gamma * losses, (miss**gamma)[..., None] * t + times(q, by_own[..., None])
    losses = np.where(np.isnan(x).any(-1), np.nan, losses + times(z, logsumexp(x)))
    grad = times(times(np.exp(log_p), (t.sum(-1) + 2 * z)[..., None]) - t, slope)
    return Terms(
        times(counts, losses),
        times(counts, w),
        lambda factor: [np.moveaxis(times((factor * counts)[..., None], grad), -1, axis)],
    )


def KLDivergence(loss: Any, target: Any, logits: Any) -> Terms:
    log_s, log_p = (
        log_softmax(np.moveaxis(np.asarray(x, np.float64), loss.axis, -1) / loss.temperature)
        for x in (logits, target.reshape(logits.shape))
    )
    s, p, beta = np.exp(log_s), np.exp(log_p), loss.beta
    if beta == 0:
        losses, by_s = times(p, log_p - log_s).sum(-1), None
    elif beta == 1:
        losses, by_s = times(s, log_s - log_p).sum(-1), times(s, log_s - log_p)
    else:
        log_m = np.logaddexp(np.log(beta) + log_p, np.log1p(-beta) + log_s)
        by_s = (1 - beta) * times(s, log_s - log_m)
        losses = (beta * times(p, log_p - log_m) + by_s).sum(-1)
    grad = (s - p if by_s is None else by_s - s * by_s.sum(-1, keepdims=True)) / loss.temperature
    return Terms(
        losses,
        np.ones(losses.shape),
        lambda factor: [np.moveaxis(times(factor[..., None], grad), -1, loss.axis)],
    )


def _logits_of(hidden: Any, weight: Any, bias: Any = None) -> Any:
    return hidden @ weight.T + (0 if bias is None else bias)


def LinearCrossEntropy(loss: Any, target: Any, hidden: Any, weight: Any, bias: Any = None) -> Terms:
    return _through_layer(
        CrossEntropy(loss, target, _logits_of(hidden, weight, bias)), hidden, weight
    )


def LinearKLDivergence(loss: Any, target: Any, hidden: Any, weight: Any, bias: Any = None) -> Terms:
    terms = KLDivergence(loss, _logits_of(*target), _logits_of(hidden, weight, bias))
    return _through_layer(terms, hidden, weight)


def _through_layer(terms: Terms, hidden: Any, weight: Any) -> Terms:
    def grads(factor: Any) -> list[Any]:
        g = terms.grads(factor)[0].reshape(-1, len(weight))
        rows = times(1.0 * g.any(-1, keepdims=True), hidden.reshape(len(g), weight.shape[1]))
        return [(g @ weight).reshape(hidden.shape), g.T @ rows, g.sum(0)]

    return terms._replace(grads=grads)


def GaussianMixtureNLL(loss: Any, target: Any, logits: Any, means: Any, log_stds: Any) -> Terms:
    y = target.reshape(*means.shape[:-1], 1).astype(np.float64)
    z = (means - y) / np.exp(log_stds)
    joint = log_softmax(logits) - log_stds - (np.log(2 * np.pi) + z**2) / 2
    posterior = softmax(joint)
    grads = softmax(logits) - posterior, posterior * z / np.exp(log_stds), posterior * (1 - z**2)
    return Terms(
        -logsumexp(joint),
        np.ones(y.shape[:-1]),
        lambda factor: [times(factor[..., None], g) for g in grads],
    )
