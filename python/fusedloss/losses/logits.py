"""What a loss predicts from a row of logits."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss, Outputs
from fusedloss._core.softmax import argmax, softmax
from fusedloss._core.spec import Output
from fusedloss.losses.outputs import read_outputs

LOGITS_OUTPUT = Output("logits", link="log_softmax", role="location")

# Logits are scaled in float64 unless the temperature and the cap lie between these.
_SAFE_IN_FLOAT32 = (1e-15, 1e15)


class OfLogits(Loss):
    """A loss of logits, with the options `axis`, `temperature` and any `softcap`."""

    @property
    def _axis(self) -> Any:
        return self.spec.options["axis"]

    def _logits(self, outputs: Outputs, dtype: str | None = None) -> tuple[Array, int]:
        layout, (logits,) = read_outputs(self, outputs)
        return logits.astype(dtype or layout.value_dtype, copy=False), self._axis

    def _probabilities(self, logits: Array, axis: int) -> Array:
        options: Any = self.spec.options
        temperature, softcap = options["temperature"], options.get("softcap")
        if not softcap and temperature == 1:
            return softmax(logits, axis)
        low, high = _SAFE_IN_FLOAT32
        is_safe = low < temperature < high and low < (softcap or 1) < high
        x = logits if is_safe else logits.astype(np.float64)
        # What overflows here has a probability of 0, or is at the cap.
        with np.errstate(over="ignore", invalid="ignore"):
            if not softcap:
                x = (x - x.max(axis, keepdims=True)) / temperature
            else:
                capped = softcap * np.tanh(x / temperature / softcap)
                x = np.where(x == -np.inf, x, capped)
        return softmax(x, axis).astype(logits.dtype, copy=False)

    def parameters(self, outputs: Outputs) -> dict[str, Array]:
        """The classes' probabilities, after `temperature` and `softcap`.

        Parameters
        ----------
        outputs : array_like or tuple of array_like
            As in a call of the loss.

        Returns
        -------
        dict of ndarray
            `probabilities`, in the logits' shape.

        Examples
        --------
        >>> import fusedloss as fl
        >>> found = fl.CrossEntropy(temperature=2).parameters([[1.0, 3.0]])
        >>> found["probabilities"].round(4).tolist()
        [[0.2689, 0.7311]]
        """
        return {"probabilities": self._probabilities(*self._logits(outputs))}

    def distribution(self, outputs: Outputs) -> Any:
        """One draw from `scipy.stats.multinomial`, in float64.

        Parameters
        ----------
        outputs : array_like or tuple of array_like
            As in a call of the loss.

        Returns
        -------
        frozen distribution of `scipy.stats`
            Its `p` has shape `(..., K)`: the classes are last, whatever `axis` is.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.CrossEntropy().distribution([[1.0, 3.0]]).pmf([[0, 1]]).round(4).tolist()
        [0.8808]
        """
        from scipy import stats

        logits, axis = self._logits(outputs, "float64")
        p = np.moveaxis(self._probabilities(logits, axis), axis, -1)
        return stats.multinomial(1, p / p.sum(-1, keepdims=True))

    def mode(self, outputs: Outputs) -> Any:
        """The likeliest class; on a tie, the lowest.

        Parameters
        ----------
        outputs : array_like
            The logits.

        Returns
        -------
        ndarray of int
            In the logits' shape without `axis`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.CrossEntropy().mode([[1.0, 3.0], [2.0, 2.0]]).tolist()
        [1, 0]
        """
        _, (logits,) = read_outputs(self, outputs)
        return argmax(logits, self._axis)
