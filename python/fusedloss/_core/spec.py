"""What a loss declares about itself. Adapters and estimators read this, and never guess."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from fusedloss._core.arrays import Array
from fusedloss._programs.program import Program

# The function from a distribution's parameter to the output that predicts it.
Link: TypeAlias = Literal["identity", "angle", "log", "logit", "log_softmax", "inverse_softplus"]
# What that parameter does to the distribution.
Role: TypeAlias = Literal["location", "spread", "shape", "share"]


class Output(NamedTuple):
    """One thing that the model predicts. `None` means unknown, as for a formula."""

    name: str
    link: Link | None = None
    role: Role | None = None


class Interval(NamedTuple):
    """The numbers from `low` to `high`, with an end left out where it is open."""

    low: float = -math.inf
    high: float = math.inf
    low_open: bool = False
    high_open: bool = False


class Target(NamedTuple):
    """What is observed.

    A `"class"` is an index, or a row of probabilities over the classes. `"logits"` are another
    model's. An `"interval"` is a lower and an upper bound.
    """

    kind: Literal["real", "count", "binary", "class", "logits", "interval"]
    support: Interval = Interval()
    ignore_index: int | None = None  # the label that masks a sample
    columns: int = 1  # of data; more than one lie along the target's last axis

    @property
    def classifies(self) -> bool:
        return self.kind in ("binary", "class")

    @property
    def has_classes(self) -> bool:
        """Whether the outputs are a row of logits."""
        return self.kind in ("class", "logits")


REAL = Target("real")
NON_NEGATIVE = Target("real", Interval(0, math.inf, high_open=True))
POSITIVE = Target("real", Interval(0, math.inf, low_open=True, high_open=True))
SHARE = Target("real", Interval(0, 1, low_open=True, high_open=True))
COUNT = Target("count", NON_NEGATIVE.support)
BINARY = Target("binary", Interval(0, 1))
CLASS = Target("class", NON_NEGATIVE.support)
LOGITS = Target("logits")


@dataclass(frozen=True, kw_only=True, eq=False)
class Spec:
    """All that is known about a loss without calling it.

    It is checked against the kernel's signature when the loss is made.
    """

    kernel: str  # its name in cpp/kernels/library.cpp
    outputs: tuple[Output, ...]
    target: Target
    # The kernel's options, by the names in its signature.
    options: Mapping[str, float | tuple[float, ...] | Array | Program | None] = field(
        default_factory=dict
    )
    likelihood: bool = True  # the value is minus a normalised log density
    smooth: bool = True  # the gradient is continuous
    sharp: bool = False  # though smooth, it nears a kink as the target's units grow
    exact_gradient: bool = True  # the gradient is that of the value
    has_hessian: bool = True  # `hvp` exists, if the gradient is exact
    least_squares: bool = False  # it is a Gaussian's whose variance is unknown, and left out
    layer_outputs: int = 0  # of the kernel, if a linear layer feeds it; 1 for all the logits
    precision: str | None = None  # of that layer's products
    statistics_kernel: str | None = (
        None  # for `statistics`; it takes the options but `class_weight`
    )
    in_double: bool = False  # it computes in float64, whatever the arrays hold
    # The loss's own options for a table: a row of outputs a sample, and classes counted from 0.
    table_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def may_act_kinked(self) -> bool:
        return self.sharp or not self.smooth

    @property
    def has_weightless_class(self) -> bool:
        class_weight: Any = self.options.get("class_weight")
        return class_weight is not None and not all(class_weight)

    @property
    def has_target_layer(self) -> bool:
        return bool(self.layer_outputs) and self.target.kind == "logits"

    def after_layer(self, precision: str | None = None) -> "Spec":
        """That of this loss after a linear layer."""
        names = (
            ("hidden", "weight", "bias")
            if self.target.has_classes
            else ("X", "weight", "bias", "offset")
        )
        return replace(
            self,
            outputs=tuple(map(Output, names)),
            layer_outputs=len(self.outputs),
            precision=precision,
            table_options={},
        )
