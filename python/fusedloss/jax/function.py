"""The function that `wrap` returns."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from fusedloss._core import calls
from fusedloss._core.arrays import Array, as_array, refuse_list
from fusedloss._core.loss import Loss, Reduction
from fusedloss.jax.call import Arrays, describe
from fusedloss.jax.derivatives import Evaluate
from fusedloss.jax.sharding import split_like_samples, widened_where_replicated


def _is_data(outputs: tuple[Any, ...], loss: Loss) -> bool:
    """For a loss with one output, a tuple of numbers is that output, as a list of them is."""
    if len(loss.spec.outputs) > 1:
        return False
    return len(outputs) != 1 or any(x.weak_type and x.ndim == 0 for x in jax.tree.leaves(outputs))


@lru_cache(maxsize=256)
def _jitted(loss: Loss, reduction: str) -> Callable[..., jax.Array]:
    """`jit` keeps a trace for each set of shapes and dtypes, so each is planned once."""

    def fused_loss(*arguments: Any) -> Any:
        # Under `disable_jit`, Python numbers arrive as they are.
        outputs, *constants = jax.tree.map(jnp.asarray, arguments)
        is_tuple = isinstance(outputs, tuple) and not _is_data(outputs, loss)
        arrays = Arrays(outputs if is_tuple else (jnp.asarray(outputs),), *constants)
        call = describe(loss, arrays, reduction=reduction, is_tuple=is_tuple)
        arrays = widened_where_replicated(call, arrays)
        call = call.replanned(arrays)
        (value,) = Evaluate(call)(arrays)
        return split_like_samples(value, call, arrays) if reduction == "none" else value

    return jax.jit(fused_loss)


def _as_argument(x: Any) -> Any:
    if x is None or isinstance(x, (jax.Array, float)):
        return x
    return jnp.asarray(_without_wrapping(x) if hasattr(x, "__array__") else x)


def _without_wrapping(data: Any) -> Array:
    """Outside 64-bit mode JAX would wrap a large integer around. As a float it is only rounded."""
    array = as_array(data, "an argument")
    held = jax.dtypes.canonicalize_dtype(array.dtype)
    wraps = array.dtype.kind in "iu" and held != array.dtype and (array.astype(held) != array).any()
    return array.astype(float) if wraps else array


def wrap(loss: Loss, reduction: Reduction = "mean") -> Callable[..., jax.Array]:
    """Any fusedloss loss as a JAX function on the CPU, with that loss's rules.

    It has derivatives with respect to the outputs, in both modes, and second ones if the loss has
    `hvp`. It works under `jit`, `vmap`, `scan`, `checkpoint`, `shard_map` and `pmap`, and on
    sharded arrays. The items of a `vmap` share one kernel call, and each mean has its own
    denominator.

    Parameters
    ----------
    loss : fusedloss.Loss
        A built-in loss, or one from `fusedloss.from_formula`.
    reduction : {"mean", "sum", "none"}, default "mean"
        `"mean"` divides the weighted sum by the total weight. `"none"` gives one loss a sample.

    Returns
    -------
    callable
        A function of `(outputs, target, sample_weight=None, normalizer=None)`, in the shapes that
        the loss takes: for P outputs, a tuple of P arrays or one array of shape `(..., P)`. It
        gives a scalar, or with `reduction="none"` an array in the samples' shape.

    Examples
    --------
    >>> import jax
    >>> import jax.numpy as jnp
    >>> import fusedloss as fl
    >>> from fusedloss.jax import wrap
    >>> value, grad = jax.value_and_grad(wrap(fl.MSE()))(jnp.array([1.0, 3.0]), jnp.zeros(2))
    >>> float(value), grad.tolist()
    (5.0, [1.0, 3.0])
    >>> rows, mask = jnp.array([[1.0, 3.0], [2.0, 9.0]]), jnp.array([[1, 1], [1, 0]])
    >>> jax.vmap(wrap(fl.MSE()))(rows, jnp.zeros((2, 2)), mask).tolist()
    [5.0, 4.0]
    """
    calls.check_loss(loss, reduction)
    run, output_count = _jitted(loss, reduction), len(loss.spec.outputs)

    def function(
        outputs: Any, target: Any, sample_weight: Any = None, normalizer: Any = None
    ) -> jax.Array:
        refuse_list(outputs, output_count)
        return run(
            tuple(map(_as_argument, outputs))
            if isinstance(outputs, tuple)
            else _as_argument(outputs),
            _as_argument(target),
            _as_argument(sample_weight),
            _as_argument(normalizer),
        )

    return function
