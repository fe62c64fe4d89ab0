"""Time and memory where the data, or the logits, are too large to hold comfortably."""

import contextlib
import ctypes
import re
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fusedloss as fl
from bench import by_hand, peers
from bench.contest import OURS, Case, Contender, Contest
from bench.front_ends import in_dask
from bench.kernels import classes, ours, samples


def peak_megabytes(contender: Contender) -> float:
    """How far one call raises the resident memory, beyond what it returns. Linux only."""

    def status(name: str) -> int:
        return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def size(x: Any) -> int:
        return sum(map(size, x)) if isinstance(x, tuple | list) else getattr(x, "nbytes", 0)

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, result = status("VmRSS"), contender()
    return round(max(0, status("VmHWM") - before - size(result)) / 1e6, 1)


def with_memory(contest: Contest, skip: str = "^$") -> Contest:
    def notes() -> dict[str, Any]:
        entries = contest.entries.items()
        return {
            f"{name} MB": peak_megabytes(make())
            for name, make in entries
            if not re.search(skip, name)
        }

    contest.notes = notes
    return contest


def linear(rows: int, depth: int, count: int, grad: bool, narrow: bool, skip: str) -> Contest:
    rng = np.random.default_rng(0)
    hidden, weight = (
        rng.standard_normal((n, depth), np.float32) / np.float32(depth**0.25) for n in (rows, count)
    )
    labels = rng.integers(count, size=rows)
    layer = hidden, weight
    if narrow:
        import ml_dtypes

        layer = tuple(x.astype(ml_dtypes.bfloat16) for x in layer)
    problem = peers.Problem(fl.LinearCrossEntropy(), layer, labels)

    def by_torch(chunked: bool) -> Contender:
        import torch

        options = torch.nn.LinearCrossEntropyOptions() if chunked else None
        x, y = [peers.tensor(x).requires_grad_(grad) for x in layer], torch.from_numpy(labels)
        widens = narrow and peers.must_widen(rows, grad)

        def run() -> Any:
            parts = [part.float() for part in x] if widens else x
            value = torch.nn.functional.linear_cross_entropy(*parts, y, options=options)
            return (value, torch.autograd.grad(value, x)) if grad else value

        return run

    def products() -> Contender:
        logits, grads = (
            np.ones((rows, count), np.float32),
            (np.ones_like(hidden), np.ones_like(weight)),
        )

        def run() -> None:
            np.matmul(hidden, weight.T, out=logits)
            if grad:
                np.matmul(logits, weight, out=grads[0]), np.matmul(logits.T, hidden, out=grads[1])

        return run

    entries = {
        OURS: partial(ours, problem, grad),
        "torch": partial(by_torch, False),
        "torch, chunked": partial(by_torch, True),
    }
    if rows * count > 10**8:  # it would take up to a minute a call
        del entries["torch, chunked"]
    # OpenBLAS's threads spin for a tenth of a second.
    return with_memory(
        Contest(
            entries,
            {"NumPy's products": products},
            5e-2 if narrow else 1e-3,
            pause=0.2,
            compiles=False,
        ),
        skip,
    )


def meter() -> Contest:
    problem = classes("float32", 64, 256, 1000)
    batches = list(zip(problem.outputs[0], problem.target, strict=True))

    def run() -> float:
        total = fl.Meter(problem.loss)
        for batch in batches:
            total.update(*batch)
        return total.mean

    entries = {
        OURS: lambda: run,
        "NumPy": lambda: (
            lambda: np.mean([by_hand.cross_entropy(False, *batch) for batch in batches])
        ),
    }
    return with_memory(Contest(entries))


def memory_map(rows: int) -> Contest:
    """From one file to another. The pages of both are resident before the memory is measured."""
    folder = tempfile.TemporaryDirectory()
    logits, out = (
        np.lib.format.open_memmap(f"{folder.name}/{name}.npy", "w+", np.float32, (rows, 1000))
        for name in "ab"
    )
    problem = classes("float32", rows, 1000)
    logits[:], out[:], labels = problem.outputs[0], 0, problem.target

    def fused(keep: Any = folder) -> Any:
        return fl.CrossEntropy().value_and_grad(logits, labels, out=out)[0]

    def numpy() -> Any:
        value, out[:] = by_hand.cross_entropy(True, np.asarray(logits), labels)
        return value

    return with_memory(Contest({OURS: lambda: fused, "NumPy": lambda: numpy}))


def tenfold(make: Callable[[int], peers.Problem], n: int) -> Contest:
    return with_memory(
        Contest(
            {OURS: lambda: ours(make(10 * n), True)},
            {"a tenth of the size": lambda: ours(make(n), True)},
        )
    )


def million_calls() -> Contest:
    """A leak of one byte a call would show as a megabyte. One call in ten raises."""
    loss, x = fl.HeteroscedasticNLL(), np.ones(20, np.float32)

    def run() -> None:
        for i in range(10**6):
            with contextlib.suppress(ValueError):
                loss.value_and_grad((x, 0.5), x, sample_weight=x if i % 10 else -1.0)

    return with_memory(Contest({OURS: lambda: run}))


def cases(options: Namespace) -> Iterator[Case]:
    layers = [
        (1024, 768, 50_257, False),
        (4096, 768, 128_256, False),
        (1024, 768, 128_256, True),
        (16, 768, 50_257, False),
        (100_000, 64, 100, False),
    ]
    for *shape, narrow in layers:
        for grad in (True, False):
            name = (
                f"{' x '.join(f'{n:,}' for n in shape)}{', bfloat16' * narrow}, "
                f"{'with gradient' if grad else 'value'}"
            )
            yield Case(
                "linear cross-entropy",
                name,
                partial(linear, *shape, grad, narrow, options.skip),
                slow=True,
            )
    group = "large data"
    yield Case(group, "Meter, 64 batches of 256 x 1,000", meter)
    yield Case(
        group, "memory map to memory map, 100,000 x 1,000", partial(memory_map, 100_000), slow=True
    )
    yield Case(
        group,
        "Dask, cross-entropy 65,536 x 1,000",
        lambda: with_memory(in_dask(partial(classes, "float32", 65_536, 1000))),
        slow=True,
    )
    yield Case(
        group,
        "cross-entropy 163,840 x 1,000",
        partial(tenfold, lambda n: classes("float32", n, 1000), 16_384),
        slow=True,
    )
    yield Case(
        group,
        "heteroscedastic 10 x 2^24",
        partial(tenfold, partial(samples, "float32", "heteroscedastic"), 2**24),
        slow=True,
    )
    yield Case(group, "a million small calls", million_calls, slow=True)
