"""The training loop of `BoostedModel`, around the boosters' single rounds."""

from typing import Any, NamedTuple

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.state import State
from fusedloss.boosting import _targets as targets
from fusedloss.boosting._coordinates import Coordinates
from fusedloss.boosting._curvature import class_factor, has_kinks
from fusedloss.boosting._forest import Trainer
from fusedloss.boosting._held_out import HeldOut
from fusedloss.boosting._leaves import searched_values


class Fitted(NamedTuple):
    """The rounds that were kept."""

    boosters: list[Any]  # their columns, side by side, are the raw predictions
    rounds: int
    shifts: Array  # to add to the start


class _Diverged(Exception):
    """The loss has no finite gradient left."""


class _Member:
    """The booster for some outputs, which keeps their columns of both states up to date."""

    def __init__(
        self,
        trainer: Trainer,
        coordinates: Coordinates,
        columns: range,
        *,
        train: State,
        valid: State | None,
    ) -> None:
        self.trainer, self.coordinates, self.columns = trainer, coordinates, columns
        self.train, self.valid = train, valid
        # A monotone constraint is about the prediction, and would flatten a spread.
        self.is_monotone = trainer.settings.is_monotone and columns[0] == 0
        self.forest = trainer.forest(len(columns), constrained=self.is_monotone)
        self.searches = trainer.settings.resets_leaves and coordinates.is_measured[columns[0]]
        self.at_kinks = self.searches and columns[0] == 0 and has_kinks(train, coordinates.scale[0])
        self.part = np.s_[:, columns.start : columns.stop]
        self.scale = coordinates.scale[self.part[1]]
        self.train_start = train.table[self.part].copy("F")
        self.valid_start = valid.table[self.part].copy("F") if valid else None

    def grow(self, *, is_last: bool) -> None:
        aim = self._targets()
        grad, hess = aim.grad.astype(np.float32), aim.hess.astype(np.float32)
        if not np.isfinite(grad.sum() + hess.sum()):
            raise _Diverged
        self.forest.grow(grad, hess)
        if self.searches:
            self._search_leaves(aim)
            return
        if not is_last:
            self.train.table[self.part] = self.train_start + self.scale * self.forest.train_raw()
        if self.valid:
            self.valid.table[self.part] = self.valid_start + self.scale * self.forest.valid_raw()

    def _targets(self) -> targets.Targets:
        if self.train.loss.spec.target.kind == "class":
            factor = class_factor(len(self.columns), is_xgboost=self.trainer.settings.is_xgboost)
            return targets.for_classes(self.train, self.coordinates, factor=factor)
        each = [
            targets.for_output(self.train, self.coordinates, column, at_kinks=self.at_kinks)
            for column in self.columns
        ]
        if len(each) == 1:
            return each[0]
        grads, hessians, _ = zip(*each, strict=True)
        return targets.Targets(np.column_stack(grads), np.column_stack(hessians), None)

    def _search_leaves(self, aim: targets.Targets) -> None:
        column, scale = self.columns[0], float(self.scale[0])
        trees = self.forest.new_trees()
        values = [
            searched_values(
                tree,
                self.train._replace(weights=aim.weights),
                column,
                grad=aim.grad,
                hess=aim.hess,
                scale=scale,
                at_kinks=self.at_kinks,
                is_monotone=self.is_monotone,
            )
            for tree in trees
        ]
        self.forest.reset_leaves(values)
        for tree, leaves in zip(trees, values, strict=True):
            self.train.table[:, column] += (scale * leaves)[tree.train_leaves]
            if self.valid:
                self.valid.table[:, column] += (scale * leaves)[tree.valid_leaves]


class _Best(NamedTuple):
    loss: float
    round: int
    train: Array
    valid: Array
    shift: float


def boost(
    trainer: Trainer, coordinates: Coordinates, *, train: State, valid: State | None, patience: int
) -> Fitted:
    """Grows a tree for each output in turn, and leaves the states at the rounds that are kept."""
    count, limit = len(coordinates.start), trainer.settings.rounds
    is_shared = trainer.settings.shares_trees or train.loss.spec.target.kind == "class"
    groups = [range(count)] if is_shared else [range(p, p + 1) for p in range(count)]
    members = [_Member(trainer, coordinates, group, train=train, valid=valid) for group in groups]
    held_out = HeldOut(valid, coordinates) if valid else None

    growing, best, kept = members, None, [0] * len(members)
    for number in range(1, limit + 1):
        try:
            for member in growing:
                member.grow(is_last=number == limit and (not valid or member is growing[-1]))
        except _Diverged:
            if number == 1:
                raise ValueError("the loss has no finite gradient at its best constant") from None
            break
        if held_out is None:
            kept = [number] * len(members)
            continue

        loss = held_out.loss()
        if best is None or loss < best.loss - trainer.settings.least_gain:
            tables = train.table.copy("F"), held_out.state.table.copy("F")
            best = _Best(loss, number, *tables, held_out.shift)
            kept[: len(growing)] = [number] * len(growing)
        elif number - best.round >= patience:
            break
        elif len(growing) > 1 and 2 * (number - best.round) >= patience:
            # The spread overfits first. The location goes on alone, beside the best spread.
            growing, held_out.shift = members[:1], best.shift
            train.table[:, 1:], held_out.state.table[:, 1:] = best.train[:, 1:], best.valid[:, 1:]

    shifts = np.zeros(count)
    if held_out and best:
        train.table[:], held_out.state.table[:] = best.train, best.valid
        shifts = held_out.best_shifts(best.valid, best.shift)
    boosters = [member.forest.finished(n) for member, n in zip(members, kept, strict=True)]
    return Fitted(boosters, kept[0], shifts)
