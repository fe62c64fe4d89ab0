"""The losses on NumPy arrays, against every peer."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import fusedloss as fl
from bench import peers
from bench.contest import OURS, STREAM, Case, Contender, Contest
from bench.peers import Problem
from bench.stream import streaming
from tests.catalogue import BINOMIAL, BY_NAME, ELEMENTWISE, SPECIALISED

COMMON = [entry for entry in ELEMENTWISE if entry not in (*SPECIALISED, BINOMIAL)]
WIDTHS = [2, 3, 5, 10, 16, 17, 32, 100, 257, 1000, 32_000, 50_257, 151_936]
ELEMENTS = [2**16, 2**21, 2**24]  # with the gradient: in L2, in L3, and in neither
GAUSSIAN_FORMULA = fl.from_formula(
    lambda y, m, s: (s + (m - y) ** 2 * np.exp(-s) + np.log(2 * np.pi)) / 2
)


def ours(problem: Problem, grad: bool, reuse: bool = False) -> Contender:
    loss, y, w = problem.loss, problem.target, problem.weights
    x = problem.outputs if len(problem.outputs) > 1 else problem.outputs[0]
    if not grad:
        return (lambda: loss(x, y)) if w is None else lambda: loss(x, y, sample_weight=w)
    if w is None and not reuse:
        return lambda: loss.value_and_grad(x, y)
    out = loss.value_and_grad(x, y)[1] if reuse else None
    return lambda: loss.value_and_grad(x, y, sample_weight=w, out=out)


def contest(
    make: Callable[[], Problem], grad: bool, reuse: bool, plain: Callable[[], Problem] | None
) -> Contest:
    problem = make()
    written = grad * [
        x.size * (4 if x.dtype == np.float16 else x.itemsize) for x in problem.outputs
    ]
    yardsticks = {
        STREAM: partial(streaming, [*problem.outputs, *problem.constants], written, reuse)
    }
    if plain:
        yardsticks["plain call"] = lambda: ours(plain(), grad, reuse)
    entries = {OURS: partial(ours, problem, grad, reuse), **peers.all_for(problem, grad)}
    return Contest(entries, yardsticks, 5e-2 if problem.outputs[0].itemsize == 2 else 2e-3)


def classes(dtype: str, *shape: int, axis: int = -1, change: Any = None, **options: Any) -> Problem:
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal(shape, dtype)
    labels = rng.integers(shape[axis], size=np.delete(shape, axis))
    if options.get("class_weight"):
        options["class_weight"] = rng.uniform(0.5, 2, shape[axis])
    problem = Problem(fl.CrossEntropy(axis=axis, **options), (logits,), labels)
    return Problem(problem.loss, *change(logits, labels, rng)) if change else problem


def samples(dtype: str, name: str, n: int, form: str = "") -> Problem:
    entry, rng = BY_NAME[name], np.random.default_rng(0)
    outputs, y = entry.draw(rng, n, dtype)
    if form == "packed":
        outputs = (np.stack(outputs, -1),)
    if form == "scalar spread":
        outputs = outputs[0], np.array(0.3, dtype)
    weights = rng.random(n, dtype) if form == "weights" else None
    return Problem(
        GAUSSIAN_FORMULA if form == "formula" else entry.loss, outputs, y, weights, entry.textbook
    )


def _half_masked(x: Any, y: Any, rng: Any) -> Any:
    masked = rng.random(x.shape) < 0.5
    masked[np.arange(len(y)), y] = False
    return (np.where(masked, -np.inf, x),), y


def _bfloat16(x: Any, y: Any, rng: Any) -> Any:
    import ml_dtypes

    return (x.astype(ml_dtypes.bfloat16),), y


VARIANTS: dict[str, dict[str, Any]] = {
    "peaked": {"change": lambda x, y, rng: ((20 * x,), y)},
    "half masked": {"change": _half_masked},
    "float16": {"change": lambda x, y, rng: ((x.astype(np.float16),), y)},
    "bfloat16": {"change": _bfloat16},
    "Fortran order": {"change": lambda x, y, rng: ((np.asfortranarray(x),), y)},
    "sliced [:, :-1]": {
        "change": lambda x, y, rng: (
            (x.reshape(8, -1, x.shape[1])[:, :-1],),
            y.reshape(8, -1)[:, 1:],
        )
    },
    "probabilities": {
        "change": lambda x, y, rng: ((x,), fl.softmax(rng.random(x.shape, x.dtype), 1))
    },
    "ignored rows": {
        "change": lambda x, y, rng: ((x,), np.where(rng.random(len(y)) < 0.3, -100, y))
    },
    "sample weights": {"change": lambda x, y, rng: ((x,), y, rng.random(len(y), x.dtype))},
    "class weights": {"class_weight": True},
    "smoothing": {"label_smoothing": 0.1},
    "smoothing, class weights": {"label_smoothing": 0.1, "class_weight": True},
    "temperature": {"temperature": 2},
    "softcap": {"softcap": 30},
    "z_loss": {"z_loss": 1e-4},
}


def softmax_contest(dtype: str, name: str, shape: tuple[int, int]) -> Contest:
    a = 2 * np.random.default_rng(0).standard_normal(shape, dtype)

    def by_scipy() -> Contender:
        from scipy import special

        return partial(getattr(special, name), a, 1)

    def by_torch(wrap: Any = lambda function: function) -> Contender:
        import torch

        return partial(wrap(lambda x: getattr(torch, name)(x, 1)), torch.from_numpy(a))

    def by_jax() -> Contender:
        import jax

        jax.config.update("jax_enable_x64", dtype == "float64")
        return peers.jitted(partial(getattr(jax.nn, name), axis=1), a)

    entries = {
        OURS: lambda: partial(getattr(fl, name), a, 1),
        "SciPy": by_scipy,
        "torch": by_torch,
        "torch.compile": partial(by_torch, peers.compiled),
        "JAX": by_jax,
    }
    return Contest(
        entries, {STREAM: partial(streaming, [a], [a.nbytes] * (name != "logsumexp"), False)}
    )


def _text(shape: Any) -> str:
    return " x ".join(f"{n:,}" for n in shape)


def _both(
    options: Namespace, group: str, name: str, make: Any, plain: Any = None, value: bool = True
) -> Iterator[Case]:
    for grad in (True, False) if value and not options.out else (True,):
        label = f"{name}, {'with gradient' if grad else 'value'}"
        yield Case(group, label, partial(contest, make, grad, options.out, plain))


def cases(options: Namespace) -> Iterator[Case]:
    dtype, add = options.dtype, partial(_both, options)
    shapes = [(max(1, n // k), k) for k in WIDTHS for n in ELEMENTS]
    for shape in [
        (32, 10),
        (256, 1000),
        (8192, 1000),
        (1024, 50_257),
        *shapes,
        (4, 151_936),
        (1, 4_000_000),
    ]:
        yield from add("cross-entropy", _text(shape), partial(classes, dtype, *shape))
    for shape in [(8, 2, 256, 256), (2, 21, 64, 64), (4, 19, 256, 256), (2, 150, 128, 128)]:
        yield from add(
            "cross-entropy", f"{_text(shape)}, axis 1", partial(classes, dtype, *shape, axis=1)
        )
    for shape in [(100_000, 10), (2048, 1000), (128, 50_257)]:
        plain = partial(classes, dtype, *shape)
        for name, variant in VARIANTS.items():
            yield from add(
                "options and layouts",
                f"{name}, {_text(shape)}",
                partial(plain, **variant),
                plain,
                value=shape[1] == 1000,
            )

    for name, forms in [
        ("mse", ["weights"]),
        ("heteroscedastic", ["weights", "packed", "scalar spread"]),
    ]:
        for power in (5, 8, 12, 16, 20, 24, 26):
            for form in ["", *forms * (power in (8, 16, 24))]:
                label = ", ".join(filter(None, [name, form, f"2^{power}"]))
                yield from add("regression", label, partial(samples, dtype, name, 2**power, form))
    others = [
        entry.name
        for entry in COMMON
        if entry.timed and entry.name not in ("mse", "heteroscedastic")
    ]
    for power in (8, 16, 22):
        for name in [*others, "mixture"]:
            yield from add(
                "likelihoods",
                f"{name}, 2^{power}",
                partial(samples, dtype, name, 2**power),
                value=False,
            )
        built_in = partial(samples, "float64", "heteroscedastic", 2**power)
        yield from add(
            "formula",
            f"heteroscedastic, float64, 2^{power}",
            partial(built_in, "formula"),
            built_in,
            value=False,
        )

    for name in ("logsumexp", "softmax", "log_softmax") * (not options.out):
        for shape in [(32, 10), (100_000, 10), (256, 1000), (256, 50_257)]:
            yield Case(
                "softmax", f"{name}, {_text(shape)}", partial(softmax_contest, dtype, name, shape)
            )
    yield from count_cases(options)


def count_cases(options: Namespace) -> Iterator[Case]:
    """Counts as the integers that users hold, beside the same call on floats."""

    def with_integers(name: str, n: int, kind: str) -> Contest:
        floats = samples(options.dtype, name, n)
        whole = Problem(floats.loss, floats.outputs, floats.target.astype(kind))
        return Contest(
            {OURS: partial(ours, whole, True)}, {"as floats": partial(ours, floats, True)}
        )

    for name, power, kind in product(
        ["poisson", "negative_binomial"], [16, 22], ["int32", "int64"]
    ):
        label = f"{name}, {kind}, 2^{power}"
        yield Case("integer counts", label, partial(with_integers, name, 2**power, kind))


def random_shape(rng: np.random.Generator, most: float = 2e7) -> tuple[int, int]:
    """Rows and classes, log-uniform in the number of classes and of elements."""
    k, n = np.exp(rng.uniform(np.log([2, 300]), np.log([1e5, most]))).astype(int)
    return max(1, int(n // k)), int(k)


def random_cases(options: Namespace) -> Iterator[Case]:
    rng, add = np.random.default_rng(options.random), partial(_both, options, value=False)
    for _ in range(20):
        shape = random_shape(rng)
        variant = rng.choice(["", "", *(name for name in VARIANTS if "sliced" not in name)])
        yield from add(
            "random",
            f"cross-entropy {_text(shape)} {variant}".strip(),
            partial(classes, options.dtype, *shape, **VARIANTS.get(variant, {})),
        )
        name, n = rng.choice([entry.name for entry in COMMON]), int(np.exp(rng.uniform(3, 16)))
        yield from add("random", f"{name} {n:,}", partial(samples, options.dtype, name, n))
