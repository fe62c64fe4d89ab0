"""A loss as each peer would compute it in an expert's hands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import fusedloss as fl
from bench import by_hand
from bench.contest import Contender
from tests import namespaces


@dataclass
class Problem:
    loss: fl.Loss
    outputs: tuple[np.ndarray, ...]  # one array, if they are packed
    target: np.ndarray
    weights: np.ndarray | None = None
    textbook: Callable[..., Any] | None = None  # (xp, y, *outputs), from the tests' catalogue
    constants: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.constants = (self.target,) if self.weights is None else (self.target, self.weights)

    def members(self, outputs: Any) -> Any:
        count = len(self.loss.output_names)
        return outputs if len(outputs) == count else [outputs[0][..., p] for p in range(count)]


def _mean(losses: Any, weights: Any = None) -> Any:
    return losses.mean() if weights is None else (losses * weights).sum() / weights.sum()


def _mixture(xp: Any, logsumexp: Any, y: Any, logits: Any, means: Any, log_stds: Any) -> Any:
    z = (means - y[..., None]) * xp.exp(-log_stds)
    return logsumexp(logits, -1) - logsumexp(logits - log_stds - z * z / 2, -1) + 0.9189385332046728


def _softened(loss: Any, tanh: Any, x: Any) -> Any:
    x = x if loss.temperature == 1 else x / loss.temperature
    return x if loss.softcap is None else loss.softcap * tanh(x / loss.softcap)


def tensor(array: np.ndarray) -> Any:
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def must_widen(rows: int, grad: bool) -> bool:
    """Whether torch would take minutes or hours over a bfloat16 layer, unless it is converted."""
    import torch

    return (grad or rows > 64) and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def torch_loss(problem: Problem) -> Callable[..., Any]:
    """(outputs, target, weights) to the mean, by torch's own function where it has one."""
    import torch
    import torch.nn.functional as F

    loss, xp = problem.loss, namespaces.for_torch()
    is_plain_binary = loss == fl.BinaryCrossEntropy()
    class_weight = getattr(loss, "class_weight", None)
    class_weight = class_weight and torch.tensor(
        class_weight, dtype=tensor(problem.outputs[0]).dtype
    )

    def function(outputs: Any, y: Any, w: Any = None) -> Any:
        x = outputs[0]
        if isinstance(loss, fl.CrossEntropy):
            x = _softened(loss, torch.tanh, x)
            if x.dim() > 2 and loss.axis == -1:
                x, y = x.flatten(0, -2), y.flatten()
            if loss.focal_gamma:
                nll = F.cross_entropy(x, y, reduction="none")
                return _mean((1 - torch.exp(-nll)) ** loss.focal_gamma * nll, w)
            value = F.cross_entropy(
                x,
                y,
                class_weight,
                reduction="mean" if w is None else "none",
                label_smoothing=loss.label_smoothing,
            )
            value = value if w is None else _mean(value, w)
            return value + loss.z_loss * x.logsumexp(1).square().mean() if loss.z_loss else value
        if isinstance(loss, fl.KLDivergence):
            return F.kl_div(
                x.log_softmax(-1), y.log_softmax(-1), reduction="batchmean", log_target=True
            )
        if isinstance(loss, fl.GaussianMixtureNLL):
            return _mean(_mixture(xp, torch.logsumexp, y, *outputs), w)
        if w is None and isinstance(loss, fl.MSE):
            return F.mse_loss(x, y)
        if w is None and is_plain_binary:
            return F.binary_cross_entropy_with_logits(x, y)
        if w is None and isinstance(loss, fl.Huber):
            return F.huber_loss(x, y, delta=loss.delta)
        return _mean(problem.textbook(xp, y, *problem.members(outputs)), w)

    return function


def torch_eager(problem: Problem, grad: bool) -> Contender:
    import torch

    function = torch_loss(problem)
    outputs, constants = (
        [tensor(x).requires_grad_(grad) for x in problem.outputs],
        [*map(tensor, problem.constants)],
    )
    if not grad:
        return lambda: function(outputs, *constants)
    return lambda: (value := function(outputs, *constants), torch.autograd.grad(value, outputs))


def compiled(function: Any) -> Any:
    """Specialised to one shape, which is torch.compile at its fastest."""
    import torch

    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def torch_compile(problem: Problem, grad: bool) -> Contender:
    """The value and the gradient are one graph, with no autograd at run time."""
    import torch

    function = torch_loss(problem)
    run = compiled(torch.func.grad_and_value(function) if grad else function)
    outputs, constants = [*map(tensor, problem.outputs)], [*map(tensor, problem.constants)]
    return lambda: run(outputs, *constants)[::-1] if grad else run(outputs, *constants)


def jax_loss(problem: Problem, one_hot: bool = False) -> Callable[..., Any]:
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", problem.outputs[0].dtype == np.float64)
    loss, xp = problem.loss, namespaces.for_jax()

    def cross_entropy(x: Any, y: Any, w: Any) -> Any:
        x = _softened(loss, jnp.tanh, x.astype(jnp.promote_types(x.dtype, jnp.float32)))
        c = None if loss.class_weight is None else jnp.array(loss.class_weight, x.dtype)
        if y.shape == x.shape:
            return _mean(optax.softmax_cross_entropy(x, y), w)
        if one_hot:  # no gather or scatter, which XLA fuses better for some shapes
            hot = jax.nn.one_hot(y, x.shape[loss.axis], dtype=bool, axis=loss.axis)
            losses = jax.nn.logsumexp(x, loss.axis) - jnp.where(hot, x, 0).sum(loss.axis)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(x, y, loss.axis)
        if loss.focal_gamma:
            losses *= (1 - jnp.exp(-losses)) ** loss.focal_gamma
        losses = losses if c is None else losses * c[y]
        if e := loss.label_smoothing:
            log_p = jax.nn.log_softmax(x)
            losses = (1 - e) * losses - e * (log_p if c is None else log_p * c).mean(-1)
        if loss.z_loss:
            losses += loss.z_loss * jax.nn.logsumexp(x, -1) ** 2
        if (problem.target < 0).any():
            return jnp.where(y < 0, 0, losses).sum() / (y >= 0).sum()
        return _mean(losses, w) if c is None else losses.sum() / c[y].sum()

    def function(outputs: Any, y: Any, w: Any = None) -> Any:
        if isinstance(loss, fl.CrossEntropy):
            return cross_entropy(outputs[0], y, w)
        if isinstance(loss, fl.KLDivergence):
            log_s, log_p = jax.nn.log_softmax(outputs[0]), jax.nn.log_softmax(y)
            return optax.losses.kl_divergence_with_log_targets(log_s, log_p).mean()
        if isinstance(loss, fl.GaussianMixtureNLL):
            return _mean(_mixture(xp, jax.nn.logsumexp, y, *outputs), w)
        if loss == fl.BinaryCrossEntropy():
            return _mean(optax.sigmoid_binary_cross_entropy(outputs[0], y), w)
        return _mean(problem.textbook(xp, y, *problem.members(outputs)), w)

    return function


def jitted(function: Any, *arguments: Any) -> Contender:
    """On arrays that JAX already holds in its own layout."""
    import jax

    arguments = jax.device_put(arguments)
    run = jax.jit(function)
    return lambda: _ready(run(*arguments))


def _ready(result: Any) -> Any:
    (result[0] if isinstance(result, tuple) else result).block_until_ready()  # all end together
    return result


def jax_jit(problem: Problem, grad: bool, one_hot: bool = False) -> Contender:
    import jax

    function = jax_loss(problem, one_hot)
    return jitted(
        jax.value_and_grad(function) if grad else function, problem.outputs, *problem.constants
    )


def all_for(problem: Problem, grad: bool) -> dict[str, Callable[[], Contender]]:
    makers = {
        "torch": torch_eager,
        "torch.compile": torch_compile,
        "JAX": jax_jit,
        **by_hand.makers_for(problem),
    }
    if isinstance(problem.loss, fl.CrossEntropy) and problem.target.dtype.kind == "i":
        makers["JAX, one-hot"] = partial(jax_jit, one_hot=True)
    return {name: lambda make=make: make(problem, grad) for name, make in makers.items()}
