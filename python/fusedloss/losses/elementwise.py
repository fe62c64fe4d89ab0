"""What the losses of independent samples share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fusedloss._core.arrays import Array, as_array
from fusedloss._core.calls import plan, totals
from fusedloss._core.loss import Loss, Outputs
from fusedloss._core.spec import Spec
from fusedloss._fitting.constants import Sample, minimise
from fusedloss.losses.outputs import read_outputs


class LocationScale(NamedTuple):
    """A family of cpp/kernels/losses/location_scale, and how a loss gives its scale."""

    family: str
    fixed_scale: float | None
    spread_options: Mapping[str, float] = {}  # for a Gaussian's predicted spread

    def for_kernel(self, spec: Spec, prefix: str = "") -> Spec:
        """The spec, with this family's kernel of that prefix."""
        if self.fixed_scale is None:
            return replace(spec, kernel=prefix + self.family, options=self.spread_options)
        kernel = f"{prefix}{self.family}_fixed"
        return replace(
            spec, kernel=kernel, outputs=spec.outputs[:1], options={"scale": self.fixed_scale}
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class ElementwiseLoss(Loss):
    """A subclass lists its outputs, and maps them to its distribution's parameters."""

    _fixed_by: ClassVar[str | None] = None  # the option that fixes the last output's parameter

    @property
    def _fixed(self) -> float | None:
        return getattr(self, self._fixed_by) if self._fixed_by else None

    def _unless_fixed(self, spec: Spec) -> Spec:
        """The spec, without its last output if an option has fixed that parameter."""
        if self._fixed_by is None or self._fixed is None:
            return spec
        return replace(
            spec,
            kernel=f"{spec.kernel}_fixed",
            outputs=spec.outputs[:-1],
            options={self._fixed_by: self._fixed},
        )

    def _parameters(self, *outputs: Array) -> dict[str, Array]:
        raise NotImplementedError

    def _mode(self, *outputs: Array) -> Array:
        """By default, the first output is the peak."""
        return outputs[0].copy()

    def _distribution(self, stats: Any, *outputs: Array) -> Any:
        """It gets the outputs, since a parameter may overflow where SciPy's own would not."""
        raise self._undefined("distribution in scipy.stats")

    def _check_values(self, outputs: Outputs, samples: tuple[int, ...]) -> None:
        """For a loss to which some outputs are no distribution. By default, all are one."""

    def _initial(self, sample: Sample) -> list[float]:
        raise NotImplementedError

    def _as_location_scale(self) -> LocationScale | None:
        """For the losses that wrap this one. None if it is of no such family."""
        return None

    def _last_parameter(self, outputs: tuple[Array, ...]) -> Array:
        """The parameter that is either fixed or the exponential of the last output."""
        fixed = self._fixed
        return np.exp(outputs[-1]) if fixed is None else np.full_like(outputs[0], fixed)

    def _skewed_peak(self, outputs: tuple[Array, ...]) -> Any:
        """mean (1 - 1 / k), for k the last parameter, or 0 if k is 1 or less."""
        if self._fixed is None:
            share = -np.expm1(-np.maximum(outputs[-1], 0))
        else:
            share = outputs[0].dtype.type(max(self._fixed - 1, 0) / self._fixed)
        # Where the share is 0, a mean that overflows must not make NaN of it.
        return np.exp(np.where(share == 0, np.minimum(outputs[0], 0), outputs[0])) * share

    def _refined(self, sample: Sample, guess: list[float]) -> list[float]:
        """The minimum near a guess, which may go on to a parameter that is fixed."""
        return list(minimise(self, sample, np.array(guess[: len(self.output_names)])))

    def parameters(self, outputs: Outputs) -> dict[str, Array]:
        """The predicted distribution's own parameters.

        Parameters
        ----------
        outputs : array_like or tuple of array_like
            As in a call of the loss.

        Returns
        -------
        dict of ndarray
            Those that the loss's class names, each in the samples' shape.

        Examples
        --------
        >>> import fusedloss as fl
        >>> found = fl.GammaNLL(shape=2).parameters([0.0, 1.0])
        >>> found["mean"].round(4).tolist(), found["shape"].tolist()
        ([1.0, 2.7183], [2.0, 2.0])
        """
        arrays = self._split(outputs)
        self._check_values(outputs, arrays[0].shape)
        return self._parameters(*arrays)

    def mode(self, outputs: Outputs) -> Array:
        """The peak of the predicted distribution.

        Parameters
        ----------
        outputs : array_like or tuple of array_like
            As in a call of the loss.

        Returns
        -------
        ndarray
            In the samples' shape.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.GammaNLL(shape=2).mode([0.0, 1.0]).round(4).tolist()
        [0.5, 1.3591]
        """
        return self._mode(*self._split(outputs))

    def distribution(self, outputs: Outputs) -> Any:
        """The predicted distribution, in float64. It needs SciPy.

        Parameters
        ----------
        outputs : array_like or tuple of array_like
            As in a call of the loss.

        Returns
        -------
        frozen distribution of `scipy.stats`
            With parameters in the samples' shape.

        Raises
        ------
        NotImplementedError
            For a loss that is no likelihood, and a formula that was given none.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.PoissonNLL().distribution([0.0, 3.0]).ppf(0.9).tolist()
        [2.0, 26.0]
        """
        from scipy import stats

        arrays = self._split(outputs, "float64")
        self._check_values(outputs, arrays[0].shape)
        # A frozen distribution keeps its arguments, so they must not be the caller's arrays.
        return self._distribution(stats, *(array.copy() for array in arrays))

    def initial_outputs(self, target: ArrayLike, sample_weight: ArrayLike | None = None) -> Array:
        """The constant outputs with the least loss, such as a last layer's bias starts from.

        Parameters
        ----------
        target : array_like
            As in a call of the loss.
        sample_weight : array_like, optional
            As in a call of the loss.

        Returns
        -------
        ndarray of float64, shape (outputs,)
            Where the best constant is infinite, a large finite one.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.MSE().initial_outputs([1.0, 5.0], sample_weight=[3, 1]).round(4).tolist()
        [2.0]
        """
        target = as_array(target, "target")
        ones = np.ones(len(self.spec.outputs))
        totals(self, ones, target, sample_weight=sample_weight)  # checks both
        placement = plan(self, ones, target).target
        assert placement is not None
        sample = Sample.of(placement.align(target), sample_weight, self.spec.target)
        return np.array(self._initial(sample), np.float64)

    def _split(self, outputs: Outputs, dtype: str | None = None) -> list[Array]:
        """One array for each output, in the samples' shape and by default the loss's dtype."""
        layout, given = read_outputs(self, outputs)
        dtype = dtype or layout.value_dtype
        arrays = [array.astype(dtype, copy=False) for array in given]
        if layout.packed:
            axis = layout.outputs[0].core_axes[0]  # type: ignore[union-attr]
            packed = arrays[0].reshape(arrays[0].shape[: axis + 1])  # the rest have length 1
            return [packed[..., p] for p in range(packed.shape[axis])]
        for p, placement in enumerate(layout.outputs):
            if placement and placement.shape != layout.samples:
                aligned = arrays[p].reshape(placement.aligned_shape)
                arrays[p] = np.broadcast_to(aligned, layout.samples)
        return arrays
