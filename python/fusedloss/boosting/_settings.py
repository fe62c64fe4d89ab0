"""The checks that both boosters' settings go through, before any training."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

FROM_THE_LOSS = "the loss takes its place"
WEIGHTS = "pass sample_weight, or use the loss's own class_weight or pos_weight"
METRIC = "training stops by the loss itself"


def refuse(name: str, value: Any, reason: str) -> ValueError:
    return ValueError(f"BoostedModel cannot honour the booster's {name}={value!r}: {reason}")


def by_main_name(given: Mapping[str, Any], main_names: Mapping[str, str]) -> dict[str, Any]:
    """Each setting once. Of two aliases that disagree, the booster would drop one."""
    settings: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for name, value in given.items():
        main = main_names.get(name, name)
        if main in settings and repr(settings[main]) != repr(value):
            raise refuse(name, value, f"it is also given as {spelled[main]}={settings[main]!r}")
        settings[main], spelled[main] = value, name
    return settings


def count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or int(value) < 1:
        raise refuse(name, value, "it must be a whole number, at least 1")
    return int(value)


def check_dart(name: str, *, stops_early: bool) -> None:
    if stops_early:
        raise refuse(
            name,
            "dart",
            "each round rescales the earlier trees, so training cannot go back to its best round; "
            "pass n_iter_no_change=None",
        )
