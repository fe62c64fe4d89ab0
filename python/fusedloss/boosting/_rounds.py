"""The training loop of `BoostedModel`, around the boosters' single rounds."""

from typing import Any, NamedTuple

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.state import State
from fusedloss.boosting._coordinates import Coordinates
from fusedloss.boosting._forest import Trainer
from fusedloss.boosting._held_out import HeldOut
from fusedloss.boosting._member import Diverged, Member

_CLEAR_GAIN = 4  # nats over all the held-out rows, which chance seldom gives


class Fitted(NamedTuple):
    """The rounds that were kept."""

    boosters: list[Any]  # their columns, side by side, are the raw predictions
    rounds: int
    shifts: Array  # to add to the start


class _Best(NamedTuple):
    loss: float
    round: int
    train: Array
    valid: Array
    shift: float


class Training:
    """Grows a tree for each output in turn, and leaves the states at the rounds that are kept."""

    def __init__(
        self, trainer: Trainer, coordinates: Coordinates, *, train: State, valid: State | None
    ) -> None:
        self.settings, self.coordinates = trainer.settings, coordinates
        self.train, self.valid = train, valid
        count = len(coordinates.start)
        is_shared = self.settings.shares_trees or train.loss.spec.target.kind == "class"
        groups = [range(count)] if is_shared else [range(p, p + 1) for p in range(count)]
        self.members = [Member(trainer, coordinates, x, train=train, valid=valid) for x in groups]
        # Until the location has settled, its error hides the residuals' tails.
        self.shapes = [x for x in self.members if x.columns[0] in coordinates.tail_shapes]
        self.waiting = self.shapes
        self.growing = [member for member in self.members if member not in self.shapes]
        self.kept = dict.fromkeys(self.members, 0)

    @np.errstate(all="ignore")  # a fit that leaves the range is noticed by its results
    def run(self, *, patience: int) -> Fitted:
        shifts = np.zeros(len(self.coordinates.start))
        if self.valid is None:
            for number in range(1, self.settings.rounds + 1):
                if not self._grow(number):
                    break
                self._keep()
        else:
            held_out = HeldOut(self.valid, self.coordinates)
            self._run_until_worse(held_out, patience)
            shifts = self._calibrate(held_out)
        boosters = [member.forest.finished(self.kept[member]) for member in self.members]
        return Fitted(boosters, self.kept[self.members[0]], shifts)

    def _grow(self, number: int) -> bool:
        """One round. False if the fit has collapsed, as a spread can onto equal targets."""
        location = self.members[0]
        before = self.train.table[:, 0].copy() if self.waiting else None
        try:
            for member in self.growing:
                member.grow(is_last=number == self.settings.rounds)
        except Diverged:
            if number == 1:
                raise ValueError("the loss has no finite gradient at its best constant") from None
            return False
        if before is not None and location.has_settled(self.train.table[:, 0] - before):
            self.growing, self.waiting = self.members, []
        return True

    def _keep(self) -> None:
        self.kept |= {member: member.rounds for member in self.growing}

    def _run_until_worse(self, held_out: HeldOut, patience: int) -> None:
        train, valid = self.train.table, held_out.state.table
        best = _Best(np.inf, 0, train, valid, 0)
        for number in range(1, self.settings.rounds + 1):
            if not self._grow(number):
                break
            loss = held_out.loss()
            if number == 1 or loss < best.loss - self.settings.least_gain:
                best = _Best(loss, number, train.copy("F"), valid.copy("F"), held_out.shift)
                self._keep()
            elif number - best.round >= patience:
                break
            elif len(self.growing) > 1 and 2 * (number - best.round) >= patience:
                # The spread overfits first. The location goes on alone, beside the best spread.
                self.growing, self.waiting, held_out.shift = self.members[:1], [], best.shift
                train[:, 1:], valid[:, 1:] = best.train[:, 1:], best.valid[:, 1:]
        train[:], valid[:], held_out.shift = best.train, best.valid, best.shift

    def _calibrate(self, held_out: HeldOut) -> Array:
        """A shape's trees overfit fast, by singling out outliers, so a constant may do better."""
        shifts, loss = held_out.best_shifts(held_out.state.table)
        for member in self.shapes:
            column, table = member.columns[0], held_out.state.table.copy("F")
            table[:, column] = self.coordinates.start[column]
            other_shifts, other_loss = held_out.best_shifts(table)
            if (other_loss - loss) * len(table) < _CLEAR_GAIN * self.coordinates.dispersion:
                shifts, loss, self.kept[member] = other_shifts, other_loss, 0
                held_out.state.table[:] = table
        return shifts
