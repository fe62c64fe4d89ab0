"""The losses in plain float64 NumPy, as a textbook has them.

This is the independent check of the kernels, and shares no code with them. It takes the same loss
objects and arguments, does not check them, and loses digits wherever the textbook form does.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fusedloss.reference import densities, formulas, rows, wrappers
from fusedloss.reference.rows import log_softmax, logsumexp, softmax

__all__ = ["log_softmax", "logsumexp", "softmax", "value", "value_and_grad"]


def value(loss: Any, outputs: Any, target: Any, **options: Any) -> Any:
    """Compute what `loss(outputs, target, ...)` does, in plain float64 NumPy.

    Parameters
    ----------
    loss : Loss
        A built-in loss, or one made by `from_formula`.
    outputs : array_like or tuple of array_like
        The model's raw outputs, in any structure and shape that the loss takes.
    target : array_like
        One number or label for each sample, or probabilities in the shape of the logits.
    **options
        `sample_weight`, `reduction` and `normalizer`, as for `value_and_grad`.

    Returns
    -------
    float or ndarray
        The value. With `reduction="none"`, an array in the shape of the samples.

    Examples
    --------
    >>> import fusedloss as fl
    >>> from fusedloss import reference
    >>> reference.value(fl.MSE(), [1.0, 4.0], [0.0, 1.0])
    5.0
    """
    return value_and_grad(loss, outputs, target, **options)[0]


def value_and_grad(
    loss: Any,
    outputs: Any,
    target: Any,
    *,
    sample_weight: Any = None,
    reduction: str = "mean",
    normalizer: float | None = None,
) -> tuple[Any, Any]:
    """Compute what `loss.value_and_grad(outputs, target, ...)` does, in plain float64 NumPy.

    Parameters
    ----------
    loss : Loss
        A built-in loss, or one made by `from_formula`.
    outputs : array_like or tuple of array_like
        The model's raw outputs, in any structure and shape that the loss takes.
    target : array_like
        One number or label for each sample, or probabilities in the shape of the logits.
    sample_weight : array_like, optional
        It has the leading axes of the samples, or all of their axes with some of length 1.
    reduction : {"mean", "sum", "none"}
        How the samples' weighted losses are combined.
    normalizer : float, optional
        The mean's denominator, in place of the total weight. 0 gives a value and gradient of 0.

    Returns
    -------
    value : float or ndarray
        With `reduction="none"`, an array in the shape of the samples.
    grad : ndarray or tuple of ndarray
        In float64, with the structure and shapes of `outputs`.

    Examples
    --------
    >>> import fusedloss as fl
    >>> from fusedloss import reference
    >>> value, grad = reference.value_and_grad(fl.CrossEntropy(), [[1.0, 3.0]], [0])
    >>> round(value, 4), grad.round(4).tolist()
    (2.1269, [[-0.8808, 0.8808]])
    """
    is_tuple = isinstance(outputs, tuple)
    given = [_dense(x) for x in (outputs if is_tuple else [outputs])]
    packed = not is_tuple and len(loss.output_names) > 1
    members = list(np.moveaxis(given[0], -1, 0)) if packed else given

    with np.errstate(all="ignore"):
        terms = _terms(loss, target, members)
        weights = np.asarray(1 if sample_weight is None else sample_weight, np.float64)
        weights = np.broadcast_to(_along(weights, terms.losses.ndim), terms.losses.shape)
        if reduction == "mean":
            weights = _shares_of_the_mean(weights, terms.weights, normalizer)
        losses = _times(weights, terms.losses)
        grads = zip(terms.grads(weights), members, strict=False)
        sums = [_summed_to(g, x.shape) for g, x in grads if x is not None]
        result = losses if reduction == "none" else float(losses.sum())

    return result, tuple(sums) if is_tuple else np.stack(sums, -1) if packed else sums[0]


def _dense(x: Any) -> Any:
    return (
        None if x is None else np.asarray(x.toarray() if hasattr(x, "toarray") else x, np.float64)
    )


def _columns(loss: Any) -> tuple[int, ...]:
    """The last axis of a target that has several numbers for each sample."""
    count = loss.spec.target.columns
    return (count,) if count > 1 else ()


def _terms(loss: Any, target: Any, members: list[Any]) -> rows.Terms:
    name = type(loss).__name__
    if density := vars(densities).get(name) or vars(wrappers).get(name) or vars(formulas).get(name):
        y = np.asarray(target, np.float64)
        samples = y.shape[:-1] if _columns(loss) else y.shape
        losses, *grads = density(loss, y, *(_along(x, len(samples)) for x in members))
        return rows.Terms(losses, np.ones(samples), lambda w: [_times(w, g) for g in grads])
    if name == "Linear" and type(loss.loss).__name__ == "CrossEntropy":
        return rows.LinearCrossEntropy(loss.loss, np.asarray(target), *members[:3])
    if name == "Linear" and type(loss.loss).__name__ == "KLDivergence":
        return rows.LinearKLDivergence(loss.loss, list(map(_dense, target)), *members[:3])
    if name == "Linear":
        return _after_layer(loss.loss, target, *members)
    if not hasattr(rows, name):
        raise NotImplementedError(f"reference/densities.py has no function named {name}")
    terms: rows.Terms = getattr(rows, name)(loss, np.asarray(target), *members)
    return terms


def _after_layer(
    loss: Any, target: Any, X: Any, weight: Any, bias: Any = None, offset: Any = None
) -> rows.Terms:
    samples, fed = X.shape[:-1], len(weight)
    outputs = np.zeros((len(loss.output_names), *samples))
    outputs[:fed] = np.moveaxis(X @ weight.T, -1, 0)
    outputs += 0 if bias is None else _along(bias, outputs.ndim)
    outputs[0] += 0 if offset is None else offset.reshape(samples)
    terms = _terms(loss, np.reshape(target, samples + _columns(loss)), list(outputs))

    def grads(factor: Any) -> list[Any]:
        g = np.stack(terms.grads(factor)[: len(outputs)], -1).reshape(-1, len(outputs))
        live = _times(1.0 * (factor != 0).reshape(-1, 1), X.reshape(len(g), X.shape[-1]))
        by_x = (g[:, :fed] @ weight).reshape(X.shape)
        return [by_x, g[:, :fed].T @ live, g.sum(0), g[:, 0].reshape(samples)]

    return terms._replace(grads=grads)


def _shares_of_the_mean(weights: Any, counts: Any, normalizer: float | None) -> Any:
    """The weights over the mean's denominator, or zeros if that is 0."""
    if normalizer is None:
        weights = weights / (weights.max(initial=0) or 1)  # so that their sum stays in range
        normalizer = _times(weights, counts).sum()
    return weights / float(normalizer) if normalizer else np.zeros(weights.shape)


def _times(weights: Any, x: Any) -> Any:
    return np.where(weights == 0, 0, weights * x)


def _along(x: Any, ndim: int) -> Any:
    """`x` lined up with the leading axes of an array with `ndim` axes."""
    return x.reshape((*x.shape, *[1] * ndim)[:ndim])


def _summed_to(grad: Any, shape: tuple[int, ...]) -> Any:
    axes = tuple(i for i in range(grad.ndim) if i >= len(shape) or shape[i] == 1)
    return grad.sum(axes).reshape(shape)
