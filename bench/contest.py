"""Runs one case: checks that the contenders agree, then times them in turns."""

import gc
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

OURS, STREAM = "fusedloss", "stream"
Contender = Callable[[], Any]

_TURNS = 3
_TURN_SECONDS = 0.02
_PAUSE_SECONDS = 0.02  # for the last contender's threads to stop spinning


@dataclass
class Contest:
    """Each entry makes a contender, and may raise ImportError. OURS comes first."""

    entries: dict[str, Callable[[], Contender]]
    # Yardsticks are timed too, but compute something else, and so are not checked or raced.
    yardsticks: dict[str, Callable[[], Contender]] = field(default_factory=dict)
    tolerance: float = 1e-3
    before: Contender | None = None  # runs ahead of every call, off the clock
    pause: float = _PAUSE_SECONDS
    least_calls: int = 1
    compiles: bool = True  # if not, a first call that takes seconds is timing enough
    notes: Callable[[], dict[str, Any]] = dict  # other measurements for the row


class Case(NamedTuple):
    group: str
    name: str
    prepare: Callable[[], Contest]
    slow: bool = False


def _flatten(result: Any) -> list[np.ndarray]:
    if isinstance(result, tuple | list):
        return [array for part in result for array in _flatten(part)]
    if hasattr(result, "detach"):
        result = result.detach().float() if result.element_size() == 2 else result.detach()
    return [] if result is None else [np.asarray(result)]


def _sample(result: Any) -> list[np.ndarray]:
    """Enough of each array to tell a wrong answer, in C order whatever its layout."""
    return [x.flat[:: x.size // 20_011 + 1].astype(float) for x in _flatten(result)]


def _agree(ours: list[np.ndarray], theirs: list[np.ndarray], tolerance: float) -> bool:
    return len(ours) == len(theirs) and all(
        np.abs(a - b).max(initial=0) <= tolerance * np.abs(a).max(initial=0)
        for a, b in zip(ours, theirs, strict=True)
    )


def _turn(contender: Contender, contest: Contest, estimate: float) -> list[float]:
    """Seconds a call. Short calls are timed in batches, so that the clock adds nothing."""
    batch = 1 if contest.before else max(1, int(1e-4 / estimate))
    time.sleep(contest.pause)
    times: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while time.perf_counter() < end or len(times) < contest.least_calls:
        if contest.before:
            contest.before()
        start = time.perf_counter()
        for _ in range(batch):
            contender()
        times.append((time.perf_counter() - start) / batch)
    return times


def hold(case: Case, skip: str) -> dict[str, Any]:
    """The median time of each contender, and the reason for each that did not run."""
    row: dict[str, Any] = {"group": case.group, "case": case.name, "times": {}, "left_out": {}}
    try:
        contest = case.prepare()
    except ImportError as error:
        row["left_out"][OURS] = f"{error.name} is missing"
        return row
    contenders, estimates, expected = {}, {}, []
    for name, make in {**contest.entries, **contest.yardsticks}.items():
        if re.search(skip, name):
            continue
        try:
            contender = make()
        except ImportError as error:
            row["left_out"][name] = f"{error.name} is missing"
            continue
        start = time.perf_counter()
        answer = _sample(contender())
        estimates[name] = time.perf_counter() - start
        expected = answer if name == OURS else expected
        if name in contest.entries and not _agree(expected, answer, contest.tolerance):
            row["left_out"][name] = "its answer differs"
            continue
        contenders[name] = contender
    if (
        "its answer differs" in row["left_out"].values()
        and len(contenders.keys() & contest.entries) < 2
    ):
        raise AssertionError(f"{case.name}: no peer agrees with fusedloss")

    times = {
        name: [estimates[name]] * (estimates[name] > 3 and not contest.compiles)
        for name in contenders
    }
    gc.disable()
    for _ in range(_TURNS):
        for name, contender in contenders.items():
            if sum(times[name]) < 3:
                times[name] += _turn(contender, contest, min(times[name] or [estimates[name]]))
    gc.enable()
    row["times"] = {name: statistics.median(found) for name, found in times.items()}
    return {**row, "yardsticks": list(contest.yardsticks), "notes": contest.notes()}
