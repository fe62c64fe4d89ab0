"""Forward and backward through torch and JAX, each timed straight after a matmul."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from bench import peers
from bench.contest import OURS, Case, Contender, Contest
from bench.kernels import COMMON, classes, random_shape, samples
from bench.peers import Problem

DROP_INS = ["cross_entropy", "mse_loss", "gaussian_nll_loss", "binary_cross_entropy_with_logits"]


def _backward(
    function: Any, arguments: list[Any], leaves: list[Any], *, upstream: Any = None
) -> Contender:
    def run() -> Any:
        for leaf in leaves:
            leaf.grad = None
        value = function(*arguments)
        value.backward(upstream)
        return value, [leaf.grad for leaf in leaves]

    return run


def _in_torch(fused: Any, own: Any, arguments: list[Any], leaves: list[Any]) -> Contest:
    import torch

    a = torch.ones(128, 128)
    entries = {
        OURS: lambda: _backward(fused, arguments, leaves),
        "torch": lambda: _backward(own, arguments, leaves),
        "torch.compile": lambda: _backward(peers.compiled(lambda *x: own(*x)), arguments, leaves),
    }
    return Contest(entries, before=lambda: a @ a)


def drop_in(name: str, shape: tuple[int, int]) -> Contest:
    import torch

    import fusedloss.torch

    x = torch.randn(shape, requires_grad=True)
    arguments = [
        x,
        torch.randint(shape[1], shape[:1]) if name == "cross_entropy" else torch.rand(shape),
    ]
    if name == "gaussian_nll_loss":
        arguments.append((torch.rand(shape) + 0.5).requires_grad_())
    own = getattr(torch.nn.functional, name)
    contest = _in_torch(getattr(fusedloss.torch, name), own, arguments, [x, *arguments[2:]])
    if name == "gaussian_nll_loss":  # its check of the variance does not fit in one graph
        contest.entries["torch.compile"] = lambda: _backward(
            torch.compile(own, dynamic=False), arguments, [x, arguments[2]]
        )
    return contest


def small_drop_in(name: str, reduction: str, *, backward: bool) -> Contest:
    """48 x 7, where the call's fixed cost is nearly all of the time."""
    import torch

    import fusedloss.torch

    x, labels = torch.randn(48, 7, requires_grad=True), torch.randint(7, (48,))
    rest = {
        "cross_entropy": [labels],
        "linear_cross_entropy": [torch.randn(7, 7, requires_grad=True), labels],
        "gaussian_nll_loss": [torch.rand(48, 7), (torch.rand(48, 7) + 0.5).requires_grad_()],
    }.get(name, [torch.rand(48, 7)])
    leaves = [leaf for leaf in (x, *rest) if leaf.requires_grad]

    def contender(module: Any) -> Contender:
        forward = partial(getattr(module, name), x, *rest, reduction=reduction)
        if not backward:
            return forward
        return _backward(forward, [], leaves, upstream=torch.ones_like(forward()))

    modules = {OURS: fusedloss.torch, "torch": torch.nn.functional}
    return Contest({who: partial(contender, module) for who, module in modules.items()})


def signed_upstream() -> Contest:
    """A loss for each token, and an upstream gradient of both signs, as in a policy gradient."""
    import torch

    import fusedloss.torch

    leaves = [torch.randn(128, 256, requires_grad=True), torch.randn(32_000, 256) / 16]
    leaves[1].requires_grad_()
    arguments, signed = [*leaves, torch.randint(32_000, (128,))], torch.randn(128)

    def contender(module: Any, upstream: Any) -> Contender:
        function = partial(module.linear_cross_entropy, reduction="none")
        return _backward(function, arguments, leaves, upstream=upstream)

    entries = {
        OURS: partial(contender, fusedloss.torch, signed),
        "torch": partial(contender, torch.nn.functional, signed),
    }
    return Contest(entries, {"one sign": partial(contender, fusedloss.torch, signed.abs())})


def module(make: Callable[[], Problem]) -> Contest:
    from fusedloss.torch import Loss

    problem = make()
    leaves = [peers.tensor(x).requires_grad_() for x in problem.outputs]
    return _in_torch(
        Loss(problem.loss),
        peers.torch_loss(problem),
        [tuple(leaves), peers.tensor(problem.target)],
        leaves,
    )


def training_step() -> Contest:
    """Forward and backward through 256 rows of a 64-128-20,000 classifier, then an SGD step."""
    import torch

    import fusedloss.torch

    x, y = torch.randn(256, 64), torch.randint(20_000, (256,))

    def trainer(head: Any, wrap: Any = lambda function: function) -> Contender:
        torch.manual_seed(0)
        body, last = torch.nn.Linear(64, 128), torch.nn.Linear(128, 20_000)
        optimiser = torch.optim.SGD([*body.parameters(), *last.parameters()], 0.01)
        forward = wrap(lambda: head(body(x).relu(), last))

        def step() -> Any:
            optimiser.zero_grad()
            (value := forward()).backward()
            optimiser.step()
            return value

        return step

    def own(h: Any, last: Any) -> Any:
        return torch.nn.functional.cross_entropy(last(h), y)

    def fused_with_layer(h: Any, last: Any) -> Any:
        return fusedloss.torch.linear_cross_entropy(h, last.weight, y, linear_bias=last.bias)

    entries = {
        OURS: partial(trainer, lambda h, last: fusedloss.torch.cross_entropy(last(h), y)),
        "torch": partial(trainer, own),
        "torch.compile": partial(trainer, own, peers.compiled),
    }
    return Contest(
        entries, {"linear_cross_entropy": partial(trainer, fused_with_layer)}, least_calls=5
    )


def in_jax(make: Callable[[], Problem], *, mapped: bool = False) -> Contest:
    import jax

    from fusedloss.jax import wrap

    problem = make()
    functions = {OURS: wrap(problem.loss), "JAX": peers.jax_loss(problem)}
    if problem.loss.spec.target.kind == "class":
        functions["JAX, one-hot"] = peers.jax_loss(problem, one_hot=True)

    def contender(function: Any) -> Contender:
        step = jax.value_and_grad(function)
        return peers.jitted(jax.vmap(step) if mapped else step, problem.outputs, problem.target)

    entries = {name: partial(contender, function) for name, function in functions.items()}
    return Contest(entries, before=peers.jitted(lambda a: a @ a, np.ones((128, 128), np.float32)))


def in_dask(make: Callable[[], Problem]) -> Contest:
    """The value on Dask's threads, against the same formula in Dask's array functions."""
    from types import SimpleNamespace

    import dask.array as da
    from scipy.special import gammaln

    import fusedloss.dask

    problem = make()
    rows = max(
        1, min(len(problem.target) // 8, 2**21 * len(problem.target) // problem.outputs[0].size)
    )
    y, *outputs = (
        da.from_array(x, chunks=(rows, *x.shape[1:])) for x in (problem.target, *problem.outputs)
    )

    def by_hand() -> Any:
        if problem.textbook:
            xp = SimpleNamespace(
                exp=np.exp,
                log=np.log,
                log1p=np.log1p,
                lgamma=gammaln,
                softplus=partial(np.logaddexp, 0),
                scalar=float,
            )
            return problem.textbook(xp, y, *outputs).mean().compute()
        shifted = outputs[0] - outputs[0].max(1, keepdims=True)
        picked = da.blockwise(
            lambda x, y: x[np.arange(len(y)), y],
            "i",
            shifted,
            "ij",
            y,
            "i",
            concatenate=True,
            dtype=shifted.dtype,
        )
        return (da.log(da.exp(shifted).sum(1)) - picked).mean().compute()

    entries = {
        OURS: lambda: lambda: fusedloss.dask.value(problem.loss, tuple(outputs), y).compute(),
        "Dask": lambda: by_hand,
    }
    return Contest(entries)


def cases(options: Namespace) -> Iterator[Case]:
    for name in DROP_INS:
        shapes = [(32, 10), (256, 1000), (4096, 1000)]
        if name == "cross_entropy":
            shapes += [(10_000, 10), (1000, 100), (100, 1000), (25_000, 10), (512, 50_257)]
        for shape in shapes:
            yield Case(
                "torch", f"{name}, {shape[0]:,} x {shape[1]:,}", partial(drop_in, name, shape)
            )
    for name, reduction, backward in product(
        [*DROP_INS, "linear_cross_entropy"], ("mean", "none"), (False, True)
    ):
        yield Case(
            "torch",
            f"{name}, 48 x 7, {reduction}{'' if backward else ', forward'}",
            partial(small_drop_in, name, reduction, backward=backward),
        )
    yield Case("torch", "signed upstream, 128 x 256 x 32,000", signed_upstream)
    yield Case("torch", "training step, 256 x 128 x 20,000", training_step)
    narrow, wide = [(32, 10), (25_000, 10), (1000, 100)], [(500, 32_000), (512, 50_257)]
    for shape in [*narrow, (256, 1000), (4096, 1000), *wide]:
        yield Case(
            "JAX",
            f"cross-entropy, {shape[0]:,} x {shape[1]:,}",
            partial(in_jax, partial(classes, "float32", *shape)),
        )
    items = partial(classes, "float32", 64, 128, 1000)
    yield Case(
        "JAX", "cross-entropy, vmap over 64 of 128 x 1,000", partial(in_jax, items, mapped=True)
    )
    for name in ("heteroscedastic", "negative_binomial"):
        make = partial(samples, "float32", name, 2**18)
        yield Case("torch", f"Loss, {name}, 2^18", partial(module, make))
        yield Case("JAX", f"{name}, 2^18", partial(in_jax, make))


def random_cases(options: Namespace) -> Iterator[Case]:
    rng = np.random.default_rng(options.random + 1)
    for group, build in {"torch": module, "JAX": in_jax, "Dask": in_dask}.items():
        for _ in range(4):
            shape, name = random_shape(rng), rng.choice([entry.name for entry in COMMON])
            n = int(np.exp(rng.uniform(5, 16)))
            yield Case(
                f"random, through {group}",
                f"cross-entropy {shape[0]:,} x {shape[1]:,}",
                partial(build, partial(classes, options.dtype, *shape)),
            )
            yield Case(
                f"random, through {group}",
                f"{name} {n:,}",
                partial(build, partial(samples, options.dtype, name, n)),
            )
