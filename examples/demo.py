"""The recipe on real data: choose a distribution, predict it, minimise, and take its peak."""

import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize
from sklearn.datasets import load_diabetes, load_digits
from sklearn.model_selection import train_test_split

import fusedloss as fl


def fit(loss: fl.Loss, X: np.ndarray, y: np.ndarray, penalty: float) -> Callable[..., np.ndarray]:
    """Fits outputs that are linear in X, and returns the function that predicts them."""
    centre, start = X.mean(0), loss.initial_outputs(y)
    scale = np.where(X.std(0) > 0, X.std(0), 1)

    def outputs(X: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return start + theta[0] + (X - centre) / scale @ theta[1:]

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        theta = flat.reshape(-1, len(start))
        value, grad = loss.value_and_grad(outputs(X, theta), y)
        slopes = ((X - centre) / scale).T @ grad + penalty * theta[1:]
        return value + penalty / 2 * np.sum(theta[1:] ** 2), np.vstack(
            [grad.sum(0), slopes]
        ).ravel()

    best = minimize(objective, np.zeros((1 + X.shape[1]) * len(start)), jac=True, method="L-BFGS-B")
    return lambda X: outputs(X, best.x.reshape(-1, len(start)))


def diabetes(plot: Path) -> None:
    X, y = load_diabetes(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y / 100, random_state=0)
    squares, gaussian = fl.MSE(), fl.HeteroscedasticNLL()

    predict = fit(squares, X, y, 0.05)
    constant = fl.GaussianNLL(variance=squares(predict(X), y))
    print("Diabetes: progress of the disease after a year, in hundreds; held-out patients")
    print(
        f"  least squares:      RMSE {squares(predict(X_test), y_test) ** 0.5:.3f}, "
        f"NLL {constant(predict(X_test), y_test):.3f}"
    )

    outputs = fit(gaussian, X, y, 0.05)(X_test)
    peak, (low, high) = gaussian.mode(outputs), gaussian.distribution(outputs).interval(0.9)
    print(
        f"  predicted variance: RMSE {squares(peak, y_test) ** 0.5:.3f}, NLL "
        f"{gaussian(outputs, y_test):.3f}; "
        f"the 90% interval holds {np.mean((low < y_test) & (y_test < high)):.0%}"
    )

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.vlines(peak, low, high, alpha=0.35, label="predicted 90% interval")
    axes.plot(peak, y_test, "k.", label="held-out patient")
    axes.set(xlabel="predicted progress", ylabel="observed progress")
    axes.legend()
    plot.parent.mkdir(exist_ok=True)
    figure.savefig(plot)
    print(f"  saved the intervals to {plot}")


def digits() -> None:
    X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    loss = fl.CrossEntropy()
    logits = fit(loss, X, y, 1e-3)(X_test)
    print("Digits: held-out images")
    print(
        f"  softmax regression: accuracy {np.mean(loss.mode(logits) == y_test):.1%}, "
        f"NLL {loss(logits, y_test):.3f}"
    )


def speed() -> None:
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((2048, 1000), np.float32), rng.integers(1000, size=2048)
    loss, rows = fl.CrossEntropy(), np.arange(2048)

    def in_numpy() -> tuple[Any, np.ndarray]:
        p = logits - logits.max(1, keepdims=True)
        picked, total = p[rows, labels], np.exp(p, out=p).sum(1)
        p *= (1 / (2048 * total))[:, None]
        p[rows, labels] -= 1 / 2048
        return np.mean(np.log(total) - picked), p

    def fused() -> tuple[Any, np.ndarray]:
        return loss.value_and_grad(logits, labels)

    np.testing.assert_allclose(fused()[1], in_numpy()[1], rtol=1e-4)
    ours, theirs = (
        np.median(timeit.repeat(call, number=5, repeat=40)) / 5 for call in (fused, in_numpy)
    )
    print(
        "Cross-entropy with its gradient, 2,048 x 1,000, on {isa} with {threads} thread(s)".format(
            **fl.info()
        )
    )
    print(f"  {ours * 1e3:.2f} ms, against {theirs * 1e3:.2f} ms in NumPy: {theirs / ours:.1f}x")


if __name__ == "__main__":
    diabetes(Path("results/uncertainty.png"))
    digits()
    speed()
