"""The `xp` that the textbook formulas take, for torch and for JAX."""

import math
from types import SimpleNamespace

_AS_IN_NUMPY = ["exp", "expm1", "log", "log1p", "cos", "logaddexp", "where"]
_SPECIAL = ["erf", "erfc", "log_ndtr", "i0e"]


def _namespace(module, special, **others):
    return SimpleNamespace(
        **{name: getattr(module, name) for name in _AS_IN_NUMPY},
        **{name: getattr(special, name) for name in _SPECIAL},
        **others,
        lgamma=special.gammaln,
        sigmoid=special.expit,
        logical_not=module.logical_not,
        columns=lambda y: (y[..., 0], y[..., 1]),
        number=float,
        root_2=math.sqrt(2),
        root_pi=math.sqrt(math.pi),
    )


def for_torch():
    import torch

    return _namespace(
        torch,
        torch.special,
        softplus=lambda x: torch.nn.functional.softplus(x, threshold=40),
        scalar=lambda x: torch.scalar_tensor(x, dtype=torch.float64),
    )


def for_jax():
    import jax
    import jax.numpy as jnp
    import jax.scipy.special

    return _namespace(jnp, jax.scipy.special, softplus=jax.nn.softplus, scalar=float)
