"""What a user passes for any loss, on its way into `jit` and then into a `Call`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fusedloss._core.arrays import Array, as_array, refuse_list
from fusedloss._core.loss import Loss
from fusedloss._core.teacher import with_teacher_in_outputs
from fusedloss.jax.call import Arrays, Call, describe
from fusedloss.jax.sharding import widened_where_replicated


def as_arguments(loss: Loss, outputs: Any, target: Any, *others: Any) -> tuple[Any, ...]:
    """Each in a form that `jit` takes as one array, or as a tuple of them."""
    refuse_list(outputs, len(loss.spec.outputs))
    outputs, target = with_teacher_in_outputs(loss.spec, outputs, target)
    is_tuple = isinstance(outputs, tuple)
    outputs = tuple(map(_as_argument, outputs)) if is_tuple else _as_argument(outputs)
    return outputs, _as_argument(target), *map(_as_argument, others)


def traced_call(loss: Loss, reduction: str, arguments: Sequence[Any]) -> tuple[Call, Arrays]:
    """Inside `jit`, from the outputs, the target, the weights and the normalizer."""
    # Under `disable_jit`, Python numbers arrive as they are.
    outputs, *constants = jax.tree.map(jnp.asarray, arguments)
    is_tuple = isinstance(outputs, tuple) and not _is_data(outputs, loss)
    arrays = Arrays(outputs if is_tuple else (jnp.asarray(outputs),), *constants)
    call = describe(loss, arrays, reduction=reduction, is_tuple=is_tuple)
    arrays = widened_where_replicated(call, arrays)
    return call.replanned(arrays), arrays


def _is_data(outputs: tuple[Any, ...], loss: Loss) -> bool:
    """For a loss with one output, a tuple of numbers is that output, as a list of them is."""
    if len(loss.spec.outputs) > 1:
        return False
    return len(outputs) != 1 or any(x.weak_type and x.ndim == 0 for x in jax.tree.leaves(outputs))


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
