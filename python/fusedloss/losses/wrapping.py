"""What the losses that wrap another share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusedloss._core.arrays import Array
from fusedloss._core.calls import check_loss
from fusedloss._core.loss import Loss, Outputs
from fusedloss._fitting.constants import Sample
from fusedloss.losses.elementwise import ElementwiseLoss, LocationScale


@dataclass(frozen=True, repr=False)
class Wrapper(ElementwiseLoss):
    """By default, it predicts what the loss inside does."""

    loss: Loss

    @property
    def _inner(self) -> ElementwiseLoss:
        check_loss(self.loss)
        if isinstance(self.loss, Wrapper) or not isinstance(self.loss, ElementwiseLoss):
            raise self._refusal()
        return self.loss

    def _refusal(self) -> TypeError:
        return TypeError(f"{self._title} takes {self._takes}, not {self.loss!r}")

    @property
    def _takes(self) -> str:
        """The losses that it can wrap."""
        raise NotImplementedError

    def _family(self) -> LocationScale:
        family = self._inner._as_location_scale()
        if family is None:
            raise self._refusal()
        if not self.loss.spec.exact_gradient:
            raise ValueError(f"{self._title} needs beta=0, but has {self.loss!r}")
        return family

    def _check_values(self, outputs: Outputs, samples: tuple[int, ...]) -> None:
        self._inner._check_values(outputs, samples)

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        return self._inner._parameters(*outputs)

    def _mode(self, *outputs: Array) -> Array:
        return self._inner._mode(*outputs)

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        return self._inner._distribution(stats, *outputs)

    def _guess(self, sample: Sample) -> list[float]:
        return self._inner._initial(sample.of_values(sample.y))

    def _initial(self, sample: Sample) -> list[float]:
        guess = self._guess(sample)
        has_spread = len(guess) > 1 and self.spec.target.kind != "count"
        # On a constant, the loss falls for as long as the spread shrinks.
        is_constant = sample.target.min() == sample.target.max()
        return guess if has_spread and is_constant else self._refined(sample, guess)
