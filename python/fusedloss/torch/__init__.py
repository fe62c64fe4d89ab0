"""Fused losses for PyTorch: drop-ins for torch's own, and a module for any loss."""

from fusedloss.torch._functional import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    gaussian_nll_loss,
    linear_cross_entropy,
    mse_loss,
)
from fusedloss.torch._module import Loss
from fusedloss.torch._stand_ins import BCEWithLogitsLoss, CrossEntropyLoss, GaussianNLLLoss, MSELoss
from fusedloss.torch._statistics import statistics

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "GaussianNLLLoss",
    "Loss",
    "MSELoss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "gaussian_nll_loss",
    "linear_cross_entropy",
    "mse_loss",
    "statistics",
]
