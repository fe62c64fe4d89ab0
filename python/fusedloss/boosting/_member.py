"""One of a model's boosters, and its part of a round."""

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.curvature import class_factor, has_kinks
from fusedloss._fitting.state import State
from fusedloss.boosting import _targets as targets
from fusedloss.boosting._coordinates import Coordinates
from fusedloss.boosting._forest import Trainer
from fusedloss.boosting._leaves import searched_values


class Diverged(Exception):
    """The loss has no finite gradient left."""


class Member:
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
        self.train, self.valid, self.rounds = train, valid, 0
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
        aim = self.last_aim = self._targets()
        grad, hess = aim.grad.astype(np.float32), aim.hess.astype(np.float32)
        if not np.isfinite(grad.sum() + hess.sum()):
            raise Diverged
        self.forest.grow(grad, hess)
        self.rounds += 1
        if self.searches:
            self._search_leaves(aim)
            return
        if not (is_last and self.trainer.settings.drops_trees):
            self.train.table[self.part] = self.train_start + self.scale * self.forest.train_raw()
        if self.valid:
            self.valid.table[self.part] = self.valid_start + self.scale * self.forest.valid_raw()

    def has_settled(self, step: Array) -> bool:
        """Whether the last step explained less than half of the gradient that it was grown on."""
        grad, hess, _ = self.last_aim
        whole = np.sum(grad**2 / hess.clip(1e-300))
        return bool((grad @ step) ** 2 <= 0.5 * (hess @ step**2) * whole)

    def _targets(self) -> targets.Targets:
        if self.train.loss.spec.target.kind == "class":
            factor = class_factor(len(self.columns), is_xgboost=self.trainer.settings.is_xgboost)
            return targets.for_classes(self.train, self.coordinates, factor=factor)
        each = [
            targets.for_output(
                self.train, self.coordinates, column, at_kinks=self.at_kinks, turn=self.rounds
            )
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
