"""The columns of X, and the settings that refer to them by name or by position."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Features(NamedTuple):
    width: int
    names: Sequence[str] | None
    categorical: Sequence[int]  # the columns that hold codes of levels
    ordered: Sequence[int]  # those of them whose levels are declared to have an order

    def labels(self) -> list[str] | None:
        """The names, without the characters that a booster cannot store."""
        if self.names is None:
            return None
        labels = [re.sub(r'[\s",:\[\]{}<\\]', "_", name) or "_" for name in self.names]
        is_unique = len(set(labels)) == len(labels)
        return labels if is_unique else [f"{label}_{i}" for i, label in enumerate(labels)]

    def positions(self, setting: str, columns: Iterable[Any]) -> list[int]:
        known = {name: i for i, name in enumerate(() if self.names is None else self.names)}
        positions = []
        for column in columns:
            position = known.get(column) if isinstance(column, str) else column
            if position is None or position not in range(self.width):
                raise ValueError(
                    f"{setting} refers to the column {column!r}, which X does not have"
                )
            positions.append(int(position))
        return positions

    def directions(self, value: Any, *, categorical: Iterable[int]) -> list[int]:
        """`monotone_constraints`, with an entry for each column."""
        if isinstance(value, Mapping):
            positions = self.positions("monotone_constraints", value)
            given = dict(zip(positions, value.values(), strict=True))
            value = [given.get(position, 0) for position in range(self.width)]
        directions = integers_in(value) if isinstance(value, str) else list(np.ravel(value))
        if len(directions) > self.width or not set(directions) <= {-1, 0, 1}:
            raise ValueError(
                f"monotone_constraints must have -1, 0 or 1 for each of the {self.width} columns, "
                f"but is {value!r}"
            )
        directions = [*map(int, directions), *[0] * (self.width - len(directions))]
        for position in categorical:
            if directions[position]:
                name = position if self.names is None else self.names[position]
                raise ValueError(
                    f"monotone_constraints binds the column {name!r}, which holds categories"
                )
        return directions

    def interactions(self, value: Any) -> list[list[int]]:
        """`interaction_constraints`, by position."""
        if isinstance(value, str):
            value = [integers_in(group) for group in re.findall(r"\[([^\[\]]+)\]", value)]
        return [self.positions("interaction_constraints", group) for group in value]


def integers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", text)]
