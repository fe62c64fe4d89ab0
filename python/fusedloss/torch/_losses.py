"""The losses behind the drop-ins, with two that only torch's conventions call for."""

from dataclasses import dataclass
from functools import partial

from fusedloss._core.loss import Loss, option
from fusedloss._core.options import number
from fusedloss._core.spec import BINARY, REAL, Output, Spec
from fusedloss.losses.binary import BinaryCrossEntropy
from fusedloss.losses.cross_entropy import CrossEntropy
from fusedloss.losses.gaussian import MSE
from fusedloss.losses.heteroscedastic import HALF_LOG_2PI
from fusedloss.losses.linear import LinearCrossEntropy
from fusedloss.torch import _own
from fusedloss.torch._call import Call
from fusedloss.torch._portable import PortableLoss, from_spec_text

DEFAULT_EPS = 1e-6


@dataclass(frozen=True, kw_only=True, repr=False)
class _ClampedGaussian(Loss):
    """A Gaussian whose variance is raised to at least `eps`. The gradient ignores that clamp."""

    eps: float = option(DEFAULT_EPS, number)
    full: bool = False  # the value includes the normalising constant

    def _declare(self) -> Spec:
        constant = HALF_LOG_2PI if self.full else 0.0
        return Spec(
            kernel="gaussian_clamped",
            outputs=(Output("input", "identity", "location"), Output("var", "identity", "spread")),
            target=REAL,
            options={"min_variance": self.eps, "beta": 0.0, "constant": constant},
            likelihood=self.full,
            exact_gradient=False,
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class _WeightedBinary(Loss):
    """Binary cross-entropy with a `pos_weight` for each sample, which comes as a second output."""

    def _declare(self) -> Spec:
        return Spec(
            kernel="binary",
            outputs=(Output("logit", "logit", "location"), Output("pos_weight")),
            target=BINARY,
            likelihood=False,
        )


CROSS_ENTROPY_BY_AXIS = (
    PortableLoss(CrossEntropy(axis=0), "unbatched_cross_entropy", _own.cross_entropy_twin),
    PortableLoss(CrossEntropy(axis=1), "cross_entropy", _own.cross_entropy_twin),
)
LINEAR_CROSS_ENTROPY = PortableLoss(
    LinearCrossEntropy(), "linear_cross_entropy", _own.linear_cross_entropy_twin
)
SQUARED_ERROR = PortableLoss(MSE(), "mse", _own.mse_twin)
GAUSSIAN = PortableLoss(_ClampedGaussian(), "gaussian", partial(_own.gaussian_twin, full=False))
FULL_GAUSSIAN = PortableLoss(
    _ClampedGaussian(full=True), "full_gaussian", partial(_own.gaussian_twin, full=True)
)
BINARY_CROSS_ENTROPY = PortableLoss(BinaryCrossEntropy(), "binary", _own.binary_twin)
WEIGHTED_BINARY_CROSS_ENTROPY = PortableLoss(
    _WeightedBinary(), "weighted_binary", twin=_own.binary_twin, constant_outputs=(1,)
)

_BY_NAME = {
    portable.text: portable
    for portable in (
        *CROSS_ENTROPY_BY_AXIS,
        LINEAR_CROSS_ENTROPY,
        SQUARED_ERROR,
        GAUSSIAN,
        FULL_GAUSSIAN,
        BINARY_CROSS_ENTROPY,
        WEIGHTED_BINARY_CROSS_ENTROPY,
    )
}


def is_widened_by_autocast(call: Call) -> bool:
    """Autocast widens those of torch's losses that are a single operator."""
    if call.loss is SQUARED_ERROR:
        return call.sample_weight is None
    return call.loss.twin is not None and call.loss not in (GAUSSIAN, FULL_GAUSSIAN)


def from_text(text: str) -> PortableLoss:
    """The loss that a graph names: one of those above, or any other by its spec."""
    return _BY_NAME.get(text) or from_spec_text(text)
