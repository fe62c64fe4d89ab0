"""Losses and their gradients in one vectorised pass on the CPU.

A loss is an object: call it for the value, or ask it for the gradient too.

>>> import fusedloss as fl
>>> loss = fl.CrossEntropy()
>>> value, grad = loss.value_and_grad([[1.0, 3.0], [2.0, 1.0]], [1, 0])
>>> round(value, 4), grad.round(2).tolist()
(0.2201, [[0.06, -0.06], [-0.13, 0.13]])

Losses
    classes           CrossEntropy, LinearCrossEntropy, BinaryCrossEntropy, KLDivergence
    real numbers      MSE, GaussianNLL, HeteroscedasticNLL, LaplaceNLL, StudentTNLL,
                      GaussianMixtureNLL, Quantile, Huber
    counts            PoissonNLL, NegativeBinomialNLL, ZeroInflated
    amounts           GammaNLL, LogNormalNLL, WeibullNLL, TweedieDeviance
    shares, angles    BetaNLL, VonMisesNLL
    of another loss   Censored, CRPS
    your own          from_formula
    after a layer     Linear

What every loss does (see `help(fusedloss.Loss)`)
    to train          loss(outputs, target), value_and_grad, grad_and_hess, hvp, initial_outputs
    to predict        mode, parameters, distribution
    to score classes  statistics

Also here
    running totals    Meter
    softmax           softmax, log_softmax, logsumexp
    run-time control  get_num_threads, set_num_threads, info

Modules to import by name
    frameworks        fusedloss.torch, fusedloss.jax, fusedloss.dask, fusedloss.transformers
    fitting           fusedloss.sklearn, fusedloss.boosting
    in plain NumPy    fusedloss.reference
"""

from typing import TYPE_CHECKING

from fusedloss._core.loss import Loss as Loss
from fusedloss._core.meter import Meter as Meter
from fusedloss._core.pickling import _new as _new
from fusedloss._core.runtime import VERSION as _VERSION
from fusedloss._core.runtime import get_num_threads as get_num_threads
from fusedloss._core.runtime import info as info
from fusedloss._core.runtime import set_num_threads as set_num_threads
from fusedloss._core.softmax import log_softmax as log_softmax
from fusedloss._core.softmax import logsumexp as logsumexp
from fusedloss._core.softmax import softmax as softmax
from fusedloss.formula.loss import FormulaLoss as FormulaLoss
from fusedloss.formula.loss import from_formula as from_formula
from fusedloss.losses.beta import BetaNLL as BetaNLL
from fusedloss.losses.binary import BinaryCrossEntropy as BinaryCrossEntropy
from fusedloss.losses.censored import Censored as Censored
from fusedloss.losses.cross_entropy import CrossEntropy as CrossEntropy
from fusedloss.losses.divergence import KLDivergence as KLDivergence
from fusedloss.losses.gamma import GammaNLL as GammaNLL
from fusedloss.losses.gaussian import MSE as MSE
from fusedloss.losses.gaussian import GaussianNLL as GaussianNLL
from fusedloss.losses.gaussian_mixture import GaussianMixtureNLL as GaussianMixtureNLL
from fusedloss.losses.heteroscedastic import HeteroscedasticNLL as HeteroscedasticNLL
from fusedloss.losses.huber import Huber as Huber
from fusedloss.losses.laplace import LaplaceNLL as LaplaceNLL
from fusedloss.losses.linear import Linear as Linear
from fusedloss.losses.linear import LinearCrossEntropy as LinearCrossEntropy
from fusedloss.losses.log_normal import LogNormalNLL as LogNormalNLL
from fusedloss.losses.negative_binomial import NegativeBinomialNLL as NegativeBinomialNLL
from fusedloss.losses.poisson import PoissonNLL as PoissonNLL
from fusedloss.losses.quantile import Quantile as Quantile
from fusedloss.losses.ranked_score import CRPS as CRPS
from fusedloss.losses.student_t import StudentTNLL as StudentTNLL
from fusedloss.losses.tweedie import TweedieDeviance as TweedieDeviance
from fusedloss.losses.von_mises import VonMisesNLL as VonMisesNLL
from fusedloss.losses.weibull import WeibullNLL as WeibullNLL
from fusedloss.losses.zero_inflated import ZeroInflated as ZeroInflated

__version__ = _VERSION

if not TYPE_CHECKING:  # type checkers read the exports from the lines above
    __all__ = [
        name
        for name, value in sorted(globals().items())
        if callable(value) and not name.startswith("_") and name != "FormulaLoss"
    ]
