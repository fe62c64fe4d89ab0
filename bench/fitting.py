"""Curvature for boosting, and the methods that make predictions."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.contest import OURS, STREAM, Case, Contender, Contest
from bench.kernels import classes, samples
from bench.stream import streaming
from fusedloss.boosting import Objective
from tests import namespaces


def curvature(dtype: str, order: str) -> Contest:
    """The heteroscedastic loss at a million rows, in the type and order that a booster passes."""
    problem = samples(dtype, "heteroscedastic", 10**6, "packed")
    raw, y, loss = np.asarray(problem.outputs[0], order=order), problem.target, problem.loss

    def numpy() -> Any:
        grad, hess = np.empty_like(raw), np.empty_like(raw)
        d, precision = raw[:, 0] - y, np.exp(-raw[:, 1])
        hess[:, 0], hess[:, 1] = precision, 0.5
        precision *= d
        grad[:, 0] = precision
        d *= precision
        d *= -0.5
        np.add(d, 0.5, out=grad[:, 1])
        return grad, hess

    def autograd() -> Contender:
        import torch

        xp, target = namespaces.for_torch(), torch.from_numpy(y)

        def run() -> Any:
            x = [torch.tensor(raw[:, p], requires_grad=True) for p in range(2)]
            grads = torch.autograd.grad(
                problem.textbook(xp, target, *x).sum(), x, create_graph=True
            )
            hess = [
                torch.autograd.grad(g.sum(), xi, retain_graph=True)[0]
                for g, xi in zip(grads, x, strict=True)
            ]
            return torch.stack(grads, 1), torch.stack(hess, 1)

        return run

    def whole_round() -> Contender:
        labels = y.astype(np.float32)
        return partial(
            Objective(loss, y),
            raw,
            SimpleNamespace(get_label=lambda: labels, get_weight=lambda: None),
        )

    # Autograd gives the Hessian, not the Fisher information, so its answer is not compared.
    return Contest(
        {OURS: lambda: partial(loss.grad_and_hess, raw, y), "NumPy": lambda: numpy},
        {
            "torch autograd": autograd,
            "Objective": whole_round,
            STREAM: partial(streaming, [raw, y], [raw.nbytes] * 2, False),
        },
    )


def methods(name: str, n: int) -> Contest:
    """Every other public method, beside the value with its gradient."""
    problem = classes("float32", n, 10) if name == "cross_entropy" else samples("float32", name, n)
    loss, y = problem.loss, problem.target
    x = problem.outputs if len(problem.outputs) > 1 else problem.outputs[0]
    calls = {
        "grad_and_hess": partial(loss.grad_and_hess, x, y),
        "hvp": partial(loss.hvp, x, y, x),
        "statistics": partial(loss.statistics, x, y),
        "mode": partial(loss.mode, x),
        "parameters": partial(loss.parameters, x),
        "distribution": partial(loss.distribution, x),
        "initial_outputs": partial(loss.initial_outputs, y),
    }

    def if_defined(call: Contender) -> bool:
        try:
            call()
        except NotImplementedError:
            return False
        return True

    def discarding(call: Contender) -> Contender:
        return lambda: (call(), None)[1]

    yardsticks = {
        method: partial(discarding, call) for method, call in calls.items() if if_defined(call)
    }
    return Contest({OURS: lambda: partial(loss.value_and_grad, x, y)}, yardsticks)


def cases(options: Namespace) -> Iterator[Case]:
    yield Case(
        "fitting",
        "grad_and_hess, 10^6 x 2, as LightGBM passes it",
        partial(curvature, "float64", "F"),
    )
    yield Case(
        "fitting",
        "grad_and_hess, 10^6 x 2, as XGBoost passes it",
        partial(curvature, "float32", "C"),
    )
    names = (
        "mse heteroscedastic binary poisson gamma negative_binomial laplace student_t "
        "tweedie beta_shares weibull zero_inflated_poisson censored_weibull crps_heteroscedastic "
        "mixture cross_entropy kl"
    )
    for name in names.split():
        for n in (73, 130_001):
            yield Case("other methods", f"{name}, {n:,}", partial(methods, name, n))
