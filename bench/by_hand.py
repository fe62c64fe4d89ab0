"""The peers on NumPy arrays: hand-written NumPy, working in place, and scikit-learn's kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fusedloss as fl
from bench.contest import Contender


def _scaled(w: Any, losses: Any, grads: list[Any] | None, factor: float = 1) -> Any:
    """The mean of factor * losses, and the gradients to go with it."""
    scale = factor / losses.size if w is None else w * (factor / w.sum())
    value = losses.sum() * scale if w is None else losses @ scale
    return value if grads is None else (value, [np.multiply(g, scale, out=g) for g in grads])


def squared_error(grad: bool, x: Any, y: Any, w: Any = None) -> Any:
    d = x - y
    pull, total = (d, d.size) if w is None else (d * w, w.sum())
    value = d @ pull / total
    return (value, np.multiply(pull, 2 / total, out=pull)) if grad else value


def heteroscedastic(grad: bool, mean: Any, s: Any, y: Any, w: Any = None) -> Any:
    d = mean - y
    pull = d * np.exp(-s)
    d *= pull
    result = _scaled(
        w,
        d + (s + 1.8378770664093453),
        [pull + pull, np.subtract(1, d, out=d)] if grad else None,
        0.5,
    )
    return (result[0], [result[1][0], result[1][1].sum()]) if grad and not s.ndim else result


def binary(grad: bool, x: Any, y: Any, w: Any = None) -> Any:
    e = np.exp(-np.abs(x))
    losses = np.log1p(e)
    losses += np.maximum(x, 0) - x * y
    return _scaled(w, losses, [0.5 * np.tanh(0.5 * x) + (0.5 - y)] if grad else None)


def poisson(grad: bool, x: Any, y: Any, w: Any = None) -> Any:
    from scipy.special import gammaln

    mean = np.exp(x)
    return _scaled(
        w, mean - y * x + gammaln(y + 1), [np.subtract(mean, y, out=mean)] if grad else None
    )


def laplace(grad: bool, location: Any, s: Any, y: Any, w: Any = None) -> Any:
    d, inverse = location - y, np.exp(-s)
    z = np.abs(d) * inverse
    return _scaled(
        w, z + s + 0.6931471805599453, [np.copysign(inverse, d), 1 - z] if grad else None
    )


def cross_entropy(grad: bool, x: Any, y: Any) -> Any:
    rows = np.arange(len(y))
    e = x - x.max(1, keepdims=True)
    picked = e[rows, y]
    total = np.exp(e, out=e).sum(1)
    value = (np.log(total) - picked).mean()
    if not grad:
        return value
    e *= (1 / (total * len(y)))[:, None]
    e[rows, y] -= 1 / len(y)
    return value, e


FORMULAS = {
    fl.MSE(): squared_error,
    fl.HeteroscedasticNLL(): heteroscedastic,
    fl.BinaryCrossEntropy(): binary,
    fl.PoissonNLL(): poisson,
    fl.LaplaceNLL(): laplace,
    fl.CrossEntropy(): cross_entropy,
}
SKLEARN = {
    fl.MSE(): "HalfSquaredError",
    fl.BinaryCrossEntropy(): "HalfBinomialLoss",
    fl.PoissonNLL(): "HalfPoissonLoss",
    fl.CrossEntropy(): "HalfMultinomialLoss",
}


def numpy(problem: Any, grad: bool) -> Contender:
    formula, arguments = (
        FORMULAS[problem.loss],
        (*problem.members(problem.outputs), *problem.constants),
    )
    if grad and len(problem.outputs) < len(problem.loss.output_names):
        return lambda: ((result := formula(grad, *arguments))[0], np.stack(result[1], -1))
    return lambda: formula(grad, *arguments)


def scikit_learn(problem: Any, grad: bool) -> Contender:
    """Its compiled kernels, with what turns their results into the same mean."""
    from scipy.special import gammaln
    from sklearn._loss import loss as kernels

    x, name = np.ascontiguousarray(problem.outputs[0]), SKLEARN[problem.loss]
    kernel = getattr(kernels, name)(**({"n_classes": x.shape[1]} if x.ndim > 1 else {}))
    y, w = problem.target.astype(x.dtype), problem.weights
    threads = fl.get_num_threads() if x.size > 2000 else 1

    def run() -> Any:
        scale = (2 if name == "HalfSquaredError" else 1) / (len(y) if w is None else w.sum())
        constant = gammaln(y + 1).mean() if name == "HalfPoissonLoss" else 0
        if not grad:
            return kernel.loss(y, x, w, n_threads=threads).sum() * scale + constant
        losses, g = kernel.loss_gradient(y, x, w, n_threads=threads)
        return losses.sum() * scale + constant, np.multiply(g, scale, out=g)

    return run


def makers_for(problem: Any) -> dict[str, Callable[..., Contender]]:
    """Those that cover this problem."""
    plain = problem.target.ndim == 1 and problem.outputs[0].itemsize > 2
    if problem.loss == fl.CrossEntropy():
        plain &= problem.weights is None and problem.target.min() >= 0
    covered = {"NumPy": (numpy, FORMULAS), "scikit-learn": (scikit_learn, SKLEARN)}
    return {
        name: make for name, (make, losses) in covered.items() if plain and problem.loss in losses
    }
