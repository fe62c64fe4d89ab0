"""What the training loop asks of LightGBM and of XGBoost."""

from typing import Any, NamedTuple, Protocol

from fusedloss._core.arrays import Array


class Settings(NamedTuple):
    """Those of a booster's settings that the loop itself must honour."""

    rounds: int
    patience: int | None  # the booster's own early stopping, if it was given one
    least_gain: float  # in the held-out loss, for a round to count as better
    is_monotone: bool
    drops_trees: bool  # as `dart` does
    resets_leaves: bool  # False if a leaf is not one number that stays as it was set
    is_xgboost: bool
    shares_trees: bool  # each tree has a value for every output


class Tree(NamedTuple):
    """A tree that has just been grown."""

    values: Array  # of its leaves, after the learning rate
    train_leaves: Array  # the leaf of each row
    valid_leaves: Array | None
    rate: float  # the learning rate
    longest: float  # that a leaf may be, before the learning rate


class Forest(Protocol):
    """One booster in training. Raw predictions and gradients have a column for each output."""

    def grow(self, grad: Array, hess: Array) -> None:
        """One round."""

    def train_raw(self) -> Array:
        """Under `dart` this drops trees for the next round, so one must follow."""

    def valid_raw(self) -> Array: ...

    def new_trees(self) -> list[Tree]:
        """Those of the last round."""

    def reset_leaves(self, values: list[Array]) -> None:
        """Those of the new trees. The two raw predictions do not see the change."""

    def finished(self, rounds: int) -> Any:
        """The library's own booster, with the trees of the first rounds."""


class Trainer(Protocol):
    """A library with its checked settings and its copy of the data."""

    settings: Settings

    def forest(self, outputs: int, *, constrained: bool) -> Forest:
        """`constrained` is whether the monotone constraints apply."""
