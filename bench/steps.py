"""Whether threads help or hurt where the cores are not idle, and the cost of the smallest calls."""

import subprocess
import sys
import weakref
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import numpy as np

import fusedloss as fl
from bench.contest import OURS, Case, Contender, Contest
from bench.kernels import classes, ours, samples


def contended(shape: tuple[int, int], busy: bool) -> Contest:
    """A whole step: after NumPy's matmul, whose threads spin on, or beside a busy process."""
    call, threads = ours(classes("float32", *shape), True), fl.get_num_threads()
    a = np.ones((512, 512), np.float32)

    def step(count: int) -> None:
        fl.set_num_threads(count)
        for _ in range(20):  # a run of steps, so that a rare stall counts in the median
            if not busy:
                a @ a
            call()
        fl.set_num_threads(threads)

    contest = Contest(
        {OURS: lambda: partial(step, threads)},
        {"one thread": lambda: partial(step, 1)},
        least_calls=7,
    )
    if busy:
        other = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        weakref.finalize(contest, lambda: (other.kill(), other.wait()))
    return contest


def small_cross_entropy() -> Contest:
    problem = classes("float32", 32, 10)
    logits = problem.outputs[0]
    return Contest(
        {OURS: partial(ours, problem, True)},
        {"logits.max(axis=1)": lambda: lambda: logits.max(axis=1)},
    )


def small_mse() -> Contest:
    problem = samples("float32", "mse", 256)
    (x,), y = problem.outputs, problem.target

    def bare() -> Contender:
        return lambda: (np.mean((x - y) ** 2), 2 * (x - y) / x.size)

    return Contest({OURS: partial(ours, problem, True), "bare NumPy": bare})


def cases(options: Namespace) -> Iterator[Case]:
    yield Case("small calls", "cross-entropy 32 x 10", small_cross_entropy)
    yield Case("small calls", "mse 256", small_mse)
    for busy, setting in enumerate(["after a matmul", "beside a busy process"]):
        for shape in [(64, 1000), (256, 1000), (2048, 1000), (16_384, 1000)]:
            yield Case(
                "threads",
                f"20 steps {setting}, {shape[0]:,} x {shape[1]:,}",
                partial(contended, shape, bool(busy)),
            )
