"""The divergence of one categorical distribution from another."""

from __future__ import annotations

from dataclasses import dataclass

from fusedloss._core.loss import option
from fusedloss._core.options import fraction, integer, positive
from fusedloss._core.spec import LOGITS, Spec
from fusedloss.losses.logits import LOGITS_OUTPUT, OfLogits


@dataclass(frozen=True, kw_only=True, repr=False)
class KLDivergence(OfLogits):
    """The Kullback-Leibler divergence between a student's and a teacher's softmax.

    The outputs are the student's logits, and the target is the teacher's logits, of the same
    shape. It keeps its digits when the two are nearly equal. A logit of -inf is a masked class, and
    a class that both mask adds 0.

    Parameters
    ----------
    axis : int, default -1
        The axis of classes.
    temperature : float, default 1.0
        Divides both logits. The loss is not multiplied by its square.
    beta : float, default 0.0
        With p the teacher's distribution and s the student's, 0 gives KL(p | s) and 1 gives
        KL(s | p). In between it is `beta KL(p | m) + (1 - beta) KL(s | m)`, for the mixture
        `m = beta p + (1 - beta) s`. That tends to 0 at both ends, so the ends are special cases.

    Examples
    --------
    >>> import fusedloss as fl
    >>> student, teacher = [[1.0, 3.0]], [[2.0, 2.0]]
    >>> value, grad = fl.KLDivergence().value_and_grad(student, teacher)
    >>> round(value, 4), grad.round(4).tolist()
    (0.4338, [[-0.3808, 0.3808]])
    >>> round(fl.KLDivergence(beta=1)(student, teacher), 4)
    0.3278
    """

    axis: int = option(-1, integer)
    temperature: float = option(1.0, positive)
    beta: float = option(0.0, fraction)

    def _declare(self) -> Spec:
        return Spec(
            kernel="divergence",
            outputs=(LOGITS_OUTPUT,),
            target=LOGITS,
            options={"axis": self.axis, "temperature": self.temperature, "beta": self.beta},
            likelihood=False,
            has_hessian=False,
            statistics_kernel="divergence",
        )
