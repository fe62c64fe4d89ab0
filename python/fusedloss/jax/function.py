"""The function that `wrap` returns."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax

from fusedloss._core import calls
from fusedloss._core.loss import Loss, Reduction
from fusedloss.jax.arguments import as_arguments, traced_call
from fusedloss.jax.derivatives import Evaluate
from fusedloss.jax.sharding import split_like_samples


@lru_cache(maxsize=256)
def _jitted(loss: Loss, reduction: str) -> Callable[..., jax.Array]:
    """`jit` keeps a trace for each set of shapes and dtypes, so each is planned once."""

    def fused_loss(*arguments: Any) -> Any:
        call, arrays = traced_call(loss, reduction, arguments)
        (value,) = Evaluate(call)(arrays)
        return split_like_samples(value, call, arrays) if reduction == "none" else value

    return jax.jit(fused_loss)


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
    run = _jitted(loss, reduction)

    def function(
        outputs: Any, target: Any, sample_weight: Any = None, normalizer: Any = None
    ) -> jax.Array:
        return run(*as_arguments(loss, outputs, target, sample_weight, normalizer))

    return function
