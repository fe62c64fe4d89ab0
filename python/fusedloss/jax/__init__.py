"""Fused losses for JAX. The kernels read and write XLA's own buffers."""

from fusedloss.jax.function import wrap
from fusedloss.jax.scoring import statistics

__all__ = ["statistics", "wrap"]
