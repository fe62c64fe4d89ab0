"""Measures our errors and the peers' against mpmath, and rewrites docs/accuracy.md's tables."""

from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
from torch import distributions

import fusedloss as fl
from bench.report import table
from fusedloss import _fusedloss
from tests import exact
from tests.bounds import FUNCTIONS, LOSSES
from tests.catalogue import ELEMENTWISE, OPTIONS
from tests.losses import test_accuracy

MARK = "<!-- python -m bench.accuracy writes the rest of this page -->"
DTYPES = np.float32, np.float64
F = torch.nn.functional


def _nll(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda y, *outputs: -make(*outputs, validate_args=False).log_prob(y)


TORCH = {
    "cross_entropy": lambda y, x: F.cross_entropy(x, y, reduction="none"),
    "binary": lambda y, x: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
    "log_std": _nll(lambda m, s, **k: distributions.Normal(m, s.exp(), **k)),
    "poisson": _nll(lambda x, **k: distributions.Poisson(x.exp(), **k)),
    "gamma": _nll(lambda x, s, **k: distributions.Gamma(s.exp(), (s - x).exp(), **k)),
    "negative_binomial": _nll(
        lambda x, s, **k: distributions.NegativeBinomial(s.exp(), logits=x - s, **k)
    ),
    "student_t": _nll(lambda m, s, v, **k: distributions.StudentT(v.exp(), m, s.exp(), **k)),
}
OPTAX = {
    "cross_entropy": lambda y, x: optax.softmax_cross_entropy_with_integer_labels(x, y),
    "binary": lambda y, x: optax.sigmoid_binary_cross_entropy(x, y),
}


def cases(dtype: Any) -> Iterator[tuple[Any, ...]]:
    """The tests' own: a name, a loss, outputs, a target, exact results and their scales."""
    for entry in ELEMENTWISE:
        yield entry.name, entry.loss, *test_accuracy.elementwise_cases(entry.name, dtype)
    for option, classes, dense in product([None, *OPTIONS, "class_weight"], [3, 24], [False, True]):
        loss, logits, *rest = test_accuracy.cross_entropy_cases(option, classes, dense, dtype)
        yield "" if option or dense else "cross_entropy", loss, (logits,), *rest
    for beta, classes in product([0, 0.3, 1], [3, 19]):
        yield "", *test_accuracy.divergence_cases(beta, classes, dtype)
    yield "", fl.GaussianMixtureNLL(), *test_accuracy.mixture_cases(dtype)


def by_torch(name: str, outputs: Any, y: Any) -> Any:
    x = [torch.tensor(output, requires_grad=True) for output in outputs]
    value = TORCH[name](torch.tensor(y), *x)
    return value.detach(), torch.autograd.grad(value.sum(), x)


def by_optax(name: str, outputs: Any, y: Any) -> Any:
    value, pull_back = jax.vjp(lambda *x: OPTAX[name](y, *x), *outputs)
    return value, pull_back(np.ones_like(value))


def main() -> None:
    worst: dict[Any, Any] = {}

    def note(key: Any, result: Any, *truth: Any) -> None:
        found = exact.errors(np.column_stack([result[0], *result[1]]), *truth)
        worst[key] = np.maximum(worst.get(key, 0), [found[:, 0].max(), found[:, 1:].max()])

    for isa, dtype in product(_fusedloss.available_isas(), DTYPES):
        _fusedloss.use_isa(isa)
        for name in FUNCTIONS:
            errors, x = test_accuracy.ulp_errors(name, dtype)
            worst[name, dtype] = max(
                worst.get((name, dtype), (0, 0)), (errors.max(), x[errors.argmax()])
            )
        for name, loss, outputs, y, *truth in cases(dtype):
            members = outputs if isinstance(outputs, tuple) else (outputs,)
            found = test_accuracy.one_at_a_time(loss, members, y)
            result = found[:, 0], (found[:, 1:],)
            note((type(loss).__name__, dtype), result, *truth, dtype)
            if name in TORCH and dtype == np.float32:
                note((name, "ours"), result, *truth, dtype)
                note((name, "torch"), by_torch(name, outputs, y), *truth, dtype)
            if name in OPTAX and dtype == np.float32:
                note((name, "optax"), by_optax(name, outputs, y), *truth, dtype)

    def pair(key: Any) -> str:
        return (
            " / ".join("not finite" if e > 1e300 else f"{e:.2g}" for e in worst[key])
            if key in worst
            else ""
        )

    text = (
        "\n\n## Losses\n\nValue / gradient, in eps times the scale. Measured on "
        f"{', '.join(_fusedloss.available_isas())}.\n\n"
    )
    text += table(
        ["Loss", "Bound", "Worst in float32", "Worst in float64"],
        [
            [f"`{name}`", f"{a} / {b}", *(pair((name, d)) for d in DTYPES)]
            for name, (a, b) in LOSSES.items()
        ],
    )
    text += (
        "\n## Beside torch and optax\n\nThe worst error on the same float32 inputs, "
        f"in the same unit, with torch {torch.__version__} "
        f"and optax {optax.__version__}. For the last five, torch is `torch.distributions`.\n\n"
    )
    text += table(
        ["Loss", "fusedloss", "torch", "optax"],
        [[name, *(pair((name, who)) for who in ("ours", "torch", "optax"))] for name in TORCH],
    )
    text += "\n## Math functions\n\nIn ulps, with the argument that gave the worst error.\n\n"
    text += table(
        ["Function", "Range", "Bound", "Worst in float32", "Worst in float64"],
        [
            [
                f"`{name}`",
                span,
                str(bound),
                *("{:.2f} at {:.6g}".format(*worst[name, d]) for d in DTYPES),
            ]
            for name, (span, bound) in FUNCTIONS.items()
        ],
    )
    page = Path("docs/accuracy.md")
    page.write_text(page.read_text().split(MARK)[0] + MARK + text)


if __name__ == "__main__":
    main()
