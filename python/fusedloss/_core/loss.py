"""The base class of every loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, TypeAlias

from numpy.typing import ArrayLike

from fusedloss._core.arrays import Array
from fusedloss._core.options import refuse_learnable
from fusedloss._core.pickling import PicklesByPublicName
from fusedloss._core.spec import Interval, Spec
from fusedloss._core.teacher import KernelWithTeacher
from fusedloss._fusedloss import Kernel

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Outputs: TypeAlias = ArrayLike | tuple[ArrayLike | None, ...]

_ADDED = "added attributes"  # a key of the pickled state, which no option can have


def option(default: Any, check: Callable[[str, Any], Any]) -> Any:
    """A field whose value is replaced by `check(name, value)` when the loss is made."""
    return field(default=default, metadata={"check": check})


def _kernel_for(spec: Spec, title: str) -> Kernel:
    """Fails unless the spec agrees with the kernel's signature."""
    names = [output.name for output in spec.outputs]
    kernel = (KernelWithTeacher if spec.has_target_layer else Kernel)(
        spec.kernel,
        title,
        names,
        spec.options,
        in_double=spec.in_double,
        layer_outputs=spec.layer_outputs,
        precision=spec.precision,
    )
    support = Interval(*kernel.support)
    declared = spec.target.support, spec.target.classifies, spec.target.columns
    if (support, kernel.class_target, kernel.target_count) != declared:
        raise TypeError(
            f"{title} declares {spec.target}, but the kernel {spec.kernel!r} takes a "
            f"{'class' if kernel.class_target else 'regression'} target in {support}, with "
            f"{kernel.target_count} column(s)"
        )
    return kernel


@dataclass(frozen=True, kw_only=True, repr=False)
class Loss(PicklesByPublicName):
    """The base class of every loss.

    A loss is immutable, hashable and picklable, and checks its keyword-only options when it is
    made. Each method takes the model's raw outputs first. A loss with several outputs takes a
    tuple of arrays, or one array with the outputs along its last axis.

    Attributes
    ----------
    spec : Spec
        What the loss declares: its outputs with their links and roles, its target's kind and
        support, and whether it is a likelihood and is smooth.

    Examples
    --------
    >>> import fusedloss as fl
    >>> loss = fl.GammaNLL(shape=2)
    >>> loss, isinstance(loss, fl.Loss)
    (GammaNLL(shape=2.0), True)
    >>> loss.spec.outputs
    (Output(name='log_mean', link='log', role='location'),)
    """

    # Set on each instance when it is made. They are not fields.
    spec: ClassVar[Spec]
    _kernel: ClassVar[Kernel]

    def __post_init__(self) -> None:
        for item in fields(self):
            if check := item.metadata.get("check"):
                value = getattr(self, item.name)
                refuse_learnable(item.name, value)
                object.__setattr__(self, item.name, check(item.name, value))
        object.__setattr__(self, "spec", self._declare())
        object.__setattr__(self, "_kernel", _kernel_for(self.spec, self._title))

    def _declare(self) -> Spec:
        """What this loss is, given its options."""
        raise NotImplementedError("Loss is a base class; use one of the losses, or from_formula")

    @property
    def _title(self) -> str:
        """What messages call this loss."""
        return type(self).__name__

    def __call__(
        self,
        outputs: Outputs,
        target: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        reduction: Reduction = "mean",
        normalizer: float | None = None,
    ) -> Any:
        """The value of the loss.

        Parameters
        ----------
        outputs : array_like or tuple of array_like
            What the model predicts, in the order of `output_names`. The loss's class gives the
            shapes.
        target : array_like
            What was observed, for each sample.
        sample_weight : array_like, optional
            Finite and not negative. It matches the samples' leading axes, or has all their axes
            with some of length 1. A sample whose weight is 0 is not checked and adds exactly 0.
        reduction : {"mean", "sum", "none"}, default "mean"
            `"mean"` divides the weighted sum by the sum of the weights.
        normalizer : float, optional
            Another denominator for `"mean"`. If the denominator is 0, so is the value.

        Returns
        -------
        float or ndarray
            A float, or with `reduction="none"` an array in the samples' shape.

        Examples
        --------
        >>> import fusedloss as fl
        >>> loss = fl.MSE()
        >>> loss([1.0, 2.0], [0.0, 0.0])
        2.5
        >>> loss([1.0, 2.0], [0.0, 0.0], sample_weight=[3, 1], reduction="none").tolist()
        [3.0, 4.0]
        """
        return self._kernel.value(outputs, target, sample_weight, reduction, normalizer, 0)

    def value_and_grad(
        self,
        outputs: Outputs,
        target: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        reduction: Reduction = "mean",
        normalizer: float | None = None,
        wrt: Sequence[int] | None = None,
        out: Any = None,
    ) -> tuple[Any, Any]:
        """The value and its gradient, from one pass.

        Parameters
        ----------
        outputs, target, sample_weight, reduction, normalizer
            As in a call of the loss.
        wrt : sequence of int, optional
            The members of a tuple of outputs to differentiate. The others give None.
        out : ndarray or tuple of ndarray, optional
            Arrays for the gradient, shaped as the outputs are. Each may be its own output.

        Returns
        -------
        value : float or ndarray
        grad : ndarray or tuple of ndarray
            In the structure and shapes of `outputs`. With `reduction="none"`, that of the sum.

        Examples
        --------
        >>> import fusedloss as fl
        >>> value, grad = fl.MSE().value_and_grad([1.0, 2.0], [0.0, 0.0])
        >>> value, grad.tolist()
        (2.5, [1.0, 2.0])
        """
        return self._kernel.value_and_grad(
            outputs, target, sample_weight, reduction, normalizer, wrt, out, None, 0
        )

    def grad_and_hess(
        self,
        outputs: Outputs,
        target: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        out: tuple[Any, Any] | None = None,
    ) -> tuple[Any, Any]:
        """Each sample's weighted gradient and non-negative diagonal curvature, for boosting.

        The curvature is the Fisher information where that has a closed form, and otherwise the
        squared gradient.

        Parameters
        ----------
        outputs, target, sample_weight
            As in a call of the loss.
        out : tuple, optional
            A pair `(grad, hess)` to write into.

        Returns
        -------
        grad, hess : ndarray or tuple of ndarray
            Each in the structure and shapes of `outputs`.

        Examples
        --------
        >>> import fusedloss as fl
        >>> grad, hess = fl.MSE().grad_and_hess([1.0, 2.0], [0.0, 0.0])
        >>> grad.tolist(), hess.tolist()
        ([2.0, 4.0], [2.0, 2.0])
        """
        return self._kernel.grad_and_hess(outputs, target, sample_weight, out)

    def hvp(
        self,
        outputs: Outputs,
        target: ArrayLike,
        vector: Outputs,
        *,
        sample_weight: ArrayLike | None = None,
        reduction: Reduction = "mean",
        normalizer: float | None = None,
        wrt: Sequence[int] | None = None,
    ) -> Any:
        """The exact Hessian of the value, times a vector.

        Parameters
        ----------
        outputs, target, sample_weight, reduction, normalizer
            As in a call of the loss. With `reduction="none"`, the Hessian is that of the sum.
        vector : array_like or tuple of array_like
            In the structure and shapes of `outputs`. A member that is None counts as zeros.
        wrt : sequence of int, optional
            The members of a tuple of outputs whose products are wanted. The others give None.

        Returns
        -------
        ndarray or tuple of ndarray
            In the structure, shapes and dtypes of the gradient.

        Raises
        ------
        NotImplementedError
            For the mixture, `KLDivergence`, and a loss whose gradient is not its value's.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.PoissonNLL().hvp([0.0, 1.0], [3, 0], [1.0, 2.0], reduction="sum").round(4).tolist()
        [1.0, 5.4366]
        """
        from fusedloss._core.hessians import hessian_product  # which builds on this class

        if wrt is not None and len(self.output_names) > 1 and not isinstance(outputs, tuple):
            raise ValueError("wrt needs the outputs as a tuple, not as one array")
        options: dict[str, Any] = {"sample_weight": sample_weight, "normalizer": normalizer}
        return hessian_product(
            self, outputs, target, vector, reduction=reduction, wrt=wrt, **options
        )

    def statistics(
        self, outputs: Outputs, target: Any, names: Iterable[str] | None = None
    ) -> dict[str, Array]:
        """Several numbers for each sample of a classifier, from one pass.

        `CrossEntropy` with labels has `log_prob`, `entropy`, `logsumexp`, `mode`, `mode_log_prob`
        and `rank`, which counts the classes that are strictly likelier than the label. They follow
        `temperature`, `softcap` and `ignore_index`, and no other option. `KLDivergence` has
        `divergence`, which is its value, `mode` and `target_mode`. `Linear` has its loss's.

        Parameters
        ----------
        outputs, target
            As in a call of the loss.
        names : iterable of str, optional
            The statistics that are wanted. By default, all.

        Returns
        -------
        dict of ndarray
            Each in the samples' shape. An ignored sample has 0, or -1 in an array of integers.

        Raises
        ------
        NotImplementedError
            For any other loss.

        Examples
        --------
        >>> import fusedloss as fl
        >>> found = fl.CrossEntropy().statistics([[1.0, 3.0], [2.0, 1.0]], [0, -100])
        >>> found["log_prob"].round(4).tolist(), found["rank"].tolist()
        ([-2.1269, 0.0], [1, -1])
        """
        from fusedloss._core.statistics import chosen, measure  # which builds on this class

        wanted = chosen(self, names)
        found = measure(self, outputs, target, wanted)
        return {statistic.name: x for statistic, x in zip(wanted, found, strict=True)}

    @property
    def output_names(self) -> tuple[str, ...]:
        """What the model predicts, in order, as a tuple of names.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.StudentTNLL(df=4).output_names
        ('location', 'log_scale')
        """
        return tuple(output.name for output in self.spec.outputs)

    def mode(self, outputs: Outputs) -> Array:
        """The peak of the predicted distribution.

        Parameters
        ----------
        outputs : array_like or tuple of array_like
            As in a call of the loss.

        Returns
        -------
        ndarray
            In the samples' shape. For classes, the likeliest one, and the lowest on a tie.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.PoissonNLL().mode([-1.0, 2.0]).tolist()
        [0.0, 7.0]
        """
        raise self._undefined("mode")

    def parameters(self, outputs: Outputs) -> dict[str, Array]:
        """The predicted distribution's own parameters.

        Parameters
        ----------
        outputs : array_like or tuple of array_like
            As in a call of the loss.

        Returns
        -------
        dict of ndarray
            `probabilities` for classes, and otherwise `mean` and those that the loss's class
            names. Each has an entry for every sample.

        Examples
        --------
        >>> import fusedloss as fl
        >>> found = fl.HeteroscedasticNLL(spread="std").parameters(([1.0, 2.0], 0.5))
        >>> found["mean"].tolist(), found["variance"].tolist()
        ([1.0, 2.0], [0.25, 0.25])
        """
        raise self._undefined("parameters")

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
            If the loss has no distribution, as for `MSE`. For a mixture and for `ZeroInflated`,
            the result is an object of our own with the same methods.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.GaussianNLL(variance=4).distribution([0.0, 10.0]).ppf(0.975).round(2).tolist()
        [3.92, 13.92]
        """
        raise self._undefined("distribution in scipy.stats")

    def initial_outputs(self, target: ArrayLike, sample_weight: ArrayLike | None = None) -> Array:
        """The constant outputs with the least loss, such as a last layer's bias starts from.

        Parameters
        ----------
        target, sample_weight : array_like
            As in a call of the loss. `sample_weight` is optional.

        Returns
        -------
        ndarray of float64, shape (outputs,)
            Where the best constant is infinite, a large finite one.

        Raises
        ------
        NotImplementedError
            For a mixture and for a loss with a linear layer.

        Examples
        --------
        >>> import fusedloss as fl
        >>> fl.HeteroscedasticNLL(spread="std").initial_outputs([1.0, 5.0]).round(4).tolist()
        [3.0, 2.0]
        """
        raise self._undefined("best constant outputs")

    def _undefined(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {what}")

    def __repr__(self) -> str:
        changed = (item.name for item in fields(self) if getattr(self, item.name) != item.default)
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)
        return f"{type(self).__name__}({options})"

    def __getstate__(self) -> dict[str, Any]:
        """The options, and any public attributes that a user's subclass has added."""
        state = {item.name: getattr(self, item.name) for item in fields(self)}
        added = {
            name: value
            for name, value in vars(self).items()
            if name not in state and name != "spec" and not name.startswith("_")
        }
        return {**state, _ADDED: added} if added else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = dict(state)
        vars(self).update(options.pop(_ADDED, {}))
        # The `__init__` of a subclass that is no dataclass need not take the options.
        owner: Any = next(cls for cls in type(self).__mro__ if "__dataclass_fields__" in vars(cls))
        owner.__init__(self, **options)


@dataclass(frozen=True, kw_only=True, repr=False)
class Declared(Loss):
    """Computes what any loss with this spec does."""

    declaration: Spec

    _title = "this loss"

    def _declare(self) -> Spec:
        return self.declaration
