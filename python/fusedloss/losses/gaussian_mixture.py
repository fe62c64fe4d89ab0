"""A mixture of Gaussians."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss, Outputs
from fusedloss._core.softmax import log_softmax, logsumexp, softmax
from fusedloss._core.spec import REAL, Output, Spec
from fusedloss._fitting.constants import EPSILON
from fusedloss.losses.outputs import read_outputs


def _climb(log_heights: Array, means: Array, precisions: Array) -> Any:
    """The highest peak of each column's mixture, found by climbing from each of its means."""
    count, samples = means.shape
    x, moving = means.ravel().copy(), np.arange(count * samples)
    everyone = np.tile(np.stack([log_heights, means, precisions]), count)  # a column for each climb
    climbing = everyone
    for _ in range(500):
        (log_height, mean, precision), here = climbing, x[moving]
        distance = mean - here
        pull = precision * distance
        share = softmax(log_height - pull * distance / 2, 0)
        slope, stiffness = (np.einsum("ij,ij->j", share, factor) for factor in (pull, precision))
        bend = stiffness + slope**2 - np.einsum("ij,ij,ij->j", share, pull, pull)
        # slope / stiffness always goes uphill. Newton's step is taken once it is short.
        near = (bend > 0) & (np.abs(slope) * np.sqrt(stiffness) < 0.2 * bend)
        step = slope / np.where(near, bend, stiffness)
        x[moving] = here + step
        goes_on = np.flatnonzero(np.abs(step) > 1e-9 / np.sqrt(stiffness) + EPSILON * np.abs(here))
        if not goes_on.size:
            break
        moving, climbing = moving[goes_on], climbing.take(goes_on, -1)
    log_height, mean, precision = everyone
    heights = logsumexp(log_height - precision * (mean - x) * (mean - x) / 2, 0)
    return x.reshape(count, samples)[heights.reshape(count, samples).argmax(0), np.arange(samples)]


def _peaks(logits: Array, means: Array, log_stds: Array) -> Any:
    """The highest peak of each row, found in a unit near its stds, whose squares are in range."""
    logits, means, log_stds = (x.T.astype(np.float64, order="C") for x in (logits, means, log_stds))
    masked = logits == -np.inf
    likeliest = np.take_along_axis(log_stds, logits.argmax(0)[None], 0)[0]
    unit = np.exp2(np.round(likeliest / np.log(2)))  # a power of two rounds nothing
    means = np.where(masked, 0, means) / unit
    log_stds = np.where(masked, 0, log_stds - np.log(unit))
    return unit * _climb(logits - log_stds, means, np.exp(-2 * log_stds))


@dataclass(frozen=True, kw_only=True, repr=False)
class GaussianMixtureNLL(Loss):
    """The negative log-likelihood of a mixture of M Gaussians.

    The outputs are a tuple `(logits, means, log_stds)`, each of shape `(..., M)`, and the target
    has shape `(...)`. The softmax of the logits weighs the components, and -inf masks one.

    Examples
    --------
    >>> import fusedloss as fl
    >>> logits, means, log_stds = [[0.0, 0.0]], [[-5.0, 5.0]], [[0.0, 0.0]]
    >>> round(fl.GaussianMixtureNLL()((logits, means, log_stds), [5.0]), 4)
    1.6121
    """

    def _declare(self) -> Spec:
        return Spec(
            kernel="gaussian_mixture",
            outputs=(
                Output("logits", link="log_softmax", role="shape"),
                Output("means", link="identity", role="location"),
                Output("log_stds", link="log", role="spread"),
            ),
            target=REAL,
            has_hessian=False,
        )

    def _split(self, outputs: Outputs, dtype: str | None = None) -> list[Array]:
        """The three outputs in one shape, and by default in the loss's dtype."""
        layout, arrays = read_outputs(self, outputs)
        shape = arrays[0].shape  # the others differ only by trailing axes of length 1
        return [
            array.astype(dtype or layout.value_dtype, copy=False).reshape(shape) for array in arrays
        ]

    def parameters(self, outputs: Outputs) -> dict[str, Array]:
        """The parameters of the components, and the mixture's mean.

        Parameters
        ----------
        outputs : tuple of array_like
            `(logits, means, log_stds)`, each of shape `(..., M)`.

        Returns
        -------
        dict of ndarray
            `weights`, `means` and `stds` of shape `(..., M)`, and `mean` of shape `(...)`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> found = fl.GaussianMixtureNLL().parameters(([[0.0, 0.0]], [[1.0, 5.0]], [[0.0, 0.0]]))
        >>> found["weights"].round(4).tolist(), found["mean"].round(4).tolist()
        ([[0.5, 0.5]], [3.0])
        """
        logits, means, log_stds = self._split(outputs)
        weights = softmax(logits, -1)
        mean = np.einsum("...m,...m->...", weights, np.where(weights == 0, 0, means))
        return {"mean": mean, "weights": weights, "means": means.copy(), "stds": np.exp(log_stds)}

    def distribution(self, outputs: Outputs) -> Any:
        """The predicted mixture, in float64. It needs SciPy.

        Parameters
        ----------
        outputs : tuple of array_like
            `(logits, means, log_stds)`, each of shape `(..., M)`.

        Returns
        -------
        object
            With the usual methods of a frozen `scipy.stats` distribution: `pdf`, `logpdf`, `cdf`,
            `sf`, `ppf`, `isf`, `interval`, `mean`, `median`, `var`, `std`, `support` and `rvs`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> outputs = [[0.0, 0.0]], [[-5.0, 5.0]], [[0.0, 0.0]]
        >>> fl.GaussianMixtureNLL().distribution(outputs).ppf(0.75).round(4).tolist()
        [5.0]
        """
        from fusedloss.losses.mixed_distributions import GaussianMixture

        logits, means, log_stds = self._split(outputs, "float64")
        return GaussianMixture(log_softmax(logits, -1), means, np.exp(log_stds))

    def mode(self, outputs: Outputs) -> Array:
        """The highest peak of the mixture, which need not be at any component's mean.

        Parameters
        ----------
        outputs : tuple of array_like
            `(logits, means, log_stds)`, each of shape `(..., M)`.

        Returns
        -------
        ndarray, shape (...)

        Examples
        --------
        >>> import fusedloss as fl
        >>> outputs = [[0.0, 0.0]], [[1.0, 2.0]], [[0.0, 0.0]]
        >>> fl.GaussianMixtureNLL().mode(outputs).round(4).tolist()
        [1.5]
        """
        arrays = self._split(outputs)
        count = arrays[0].shape[-1]
        logits, means, log_stds = (array.reshape(-1, count) for array in arrays)
        peaks = np.empty(len(means), means.dtype)
        block = max(1, 2**16 // count**2)
        for rows in (slice(first, first + block) for first in range(0, len(means), block)):
            peaks[rows] = _peaks(logits[rows], means[rows], log_stds[rows])
        return peaks.reshape(arrays[0].shape[:-1])
