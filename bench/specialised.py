"""The losses for claims, lifetimes, shares, angles, quantiles and scores, with their gradients."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import numpy as np

from bench import kernels
from bench.contest import OURS, Case, Contender, Contest
from tests.catalogue import BY_NAME, SPECIALISED

_SCORES = {
    "crps_heteroscedastic": ("crps_normal", lambda spread: np.exp(spread / 2)),
    "crps_laplace": ("crps_laplace", np.exp),
    "crps_log_normal": ("crps_lognormal", np.exp),
}


def against_scoringrules(name: str, dtype: str, n: int) -> Contest:
    """Each sample's score. scoringrules has no gradient, and is given the scale ready made."""
    entry, (function, to_scale) = BY_NAME[name], _SCORES[name]
    outputs, y = entry.draw(np.random.default_rng(0), n, dtype)

    def peer(backend: str) -> Contender:
        import scoringrules

        score = getattr(scoringrules, function)
        return partial(score, y, outputs[0], to_scale(outputs[1]), backend=backend)

    entries = {OURS: lambda: partial(entry.loss, outputs, y, reduction="none")}
    return Contest(entries | {"scoringrules": partial(peer, "numpy")})


def cases(options: Namespace) -> Iterator[Case]:
    for dtype, power in [("float32", 16), ("float64", 16), ("float32", 22)]:
        group = f"{dtype}, 2^{power}"
        for entry in SPECIALISED:
            problem = partial(kernels.samples, dtype, entry.name, 2**power)
            yield Case(group, entry.name, partial(kernels.contest, problem, True, False, None))
        for width in (10, 1000):
            problem = partial(kernels.classes, dtype, 2**power // width, width, focal_gamma=2)
            label = f"focal, {width:,} classes"
            yield Case(group, label, partial(kernels.contest, problem, True, False, None))
    for name in _SCORES:
        for dtype, power in [("float64", 8), ("float64", 16), ("float32", 16), ("float64", 22)]:
            contest = partial(against_scoringrules, name, dtype, 2**power)
            yield Case("scores alone", f"{name}, {dtype}, 2^{power}", contest)
