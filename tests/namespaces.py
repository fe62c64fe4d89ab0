"""The `xp` that the catalogue's textbook formulas take, for torch and for JAX."""

from types import SimpleNamespace


def for_torch():
    import torch

    return SimpleNamespace(
        exp=torch.exp,
        log=torch.log,
        log1p=torch.log1p,
        lgamma=torch.lgamma,
        softplus=lambda x: torch.nn.functional.softplus(x, threshold=40),
        scalar=lambda x: torch.scalar_tensor(x, dtype=torch.float64),
    )


def for_jax():
    import jax
    import jax.numpy as jnp

    return SimpleNamespace(
        exp=jnp.exp,
        log=jnp.log,
        log1p=jnp.log1p,
        lgamma=jax.lax.lgamma,
        softplus=jax.nn.softplus,
        scalar=float,
    )
