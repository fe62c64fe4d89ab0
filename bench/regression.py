"""`LinearModel` beside glum and scikit-learn, `Linear` as a log density, and `hvp`."""

import time
import tracemalloc
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse, special

import fusedloss as fl
from bench.contest import OURS, STREAM, Case, Contender, Contest
from bench.stream import streaming

ALPHA = 1e-6
PATIENCE = 4  # seconds for a fit that falls short, after which that peer is left out
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8)
# Each loss is the peers' half deviance plus a constant, so `alpha` means the same to all.
LOSSES = {
    "Poisson": fl.PoissonNLL(),
    "logistic": fl.BinaryCrossEntropy(),
    "gamma": fl.GammaNLL(shape=1),
    "multinomial": fl.CrossEntropy(),
}


def design(kind: str, rows: int, columns: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
    """X, and ten signals of unit variance that are linear in it."""
    if kind == "one-hot":  # ten categories, whose levels are unequally common
        levels = columns // 10
        codes = (levels * rng.random((rows, 10)) ** 2).astype(np.int32) + levels * np.arange(10)
        starts = np.arange(0, codes.size + 1, 10, np.int32)
        X = sparse.csr_matrix((np.ones(codes.size), codes.ravel(), starts), (rows, columns))
    else:
        X = rng.standard_normal((rows, columns))
    if kind == "correlated, badly scaled":
        X = 0.3 * X + rng.standard_normal((rows, 1))
    signal = X @ rng.standard_normal((columns, 10))
    if kind == "correlated, badly scaled":
        X = (X + 2) * np.logspace(-2, 3, columns)
    if kind in ("float32", "Fortran"):
        X = X.astype(np.float32) if kind == "float32" else np.asfortranarray(X)
    return X, (signal - signal.mean(0)) / signal.std(0)


def target(name: str, signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if name == "multinomial":
        return (signal + rng.gumbel(size=signal.shape)).argmax(1)
    if name == "logistic":
        return rng.binomial(1, special.expit(signal[:, 0])).astype(float)
    mean = np.exp(0.7 * signal[:, 0])
    return rng.poisson(mean).astype(float) if name == "Poisson" else rng.gamma(2, mean / 2)


def peers(name: str, rows: int, *, is_scaled: bool) -> dict[str, Callable[[float], Any]]:
    """Each makes a model from a tolerance. Conjugate gradients crawl unless X `is_scaled`."""
    from sklearn import linear_model

    def scikit_learn(solver: str, tolerance: float) -> Any:
        settings = {"solver": solver, "tol": tolerance, "max_iter": 300}
        if name in ("logistic", "multinomial"):
            return linear_model.LogisticRegression(C=1 / (ALPHA * rows), **settings)
        return getattr(linear_model, f"{name.title()}Regressor")(alpha=ALPHA, **settings)

    def glum(solver: str, tolerance: float) -> Any:
        from glum import GeneralizedLinearRegressor

        family = "binomial" if name == "logistic" else name.lower()
        return GeneralizedLinearRegressor(
            family=family, alpha=ALPHA, solver=solver, gradient_tol=tolerance
        )

    solvers = ["lbfgs", "newton-cholesky"] + ["newton-cg"] * (
        name in ("logistic", "multinomial") and is_scaled
    )
    found = {f"scikit-learn, {x}": partial(scikit_learn, x) for x in solvers}
    if name != "multinomial":
        found |= {f"glum, {x}": partial(glum, x) for x in ("irls-ls", "lbfgs")}
    return found


def fit(name: str, kind: str, rows: int, columns: int) -> Contest:
    """A peer gets the loosest tolerance at which it reaches our loss. Its answer is if it does."""
    from fusedloss._fitting.linear.solver import scipys_blas
    from fusedloss.sklearn import LinearModel

    rng, loss = np.random.default_rng(0), LOSSES[name]
    X, signal = design(kind, rows, columns, rng)
    y = target(name, signal, rng).astype(int if name == "multinomial" else X.dtype)

    def fitted(model: Any) -> Any:
        # The limit is `LinearModel`'s own, and helps its peers as much.
        with scipys_blas().limit(limits=1), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return model.fit(X, y)

    def objective(model: Any) -> float:
        coef = np.atleast_2d(model.coef_).astype(float)
        return loss(X @ coef.T + model.intercept_, y) + ALPHA / 2 * np.sum(coef**2)

    ours = LinearModel(loss, ALPHA)
    goal = objective(fitted(ours)) + (1e-6 if kind == "float32" else 1e-8)

    def contender(make: Callable[[float], Any]) -> Contender:
        for model in map(make, TOLERANCES):
            start = time.perf_counter()
            if objective(fitted(model)) <= goal:
                return lambda model=model: bool(fitted(model))
            if np.max(model.n_iter_) >= model.max_iter or time.perf_counter() - start > PATIENCE:
                break
        return lambda: False

    def memory() -> dict[str, Any]:
        tracemalloc.start()
        ours.fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return {"our arrays at their peak": f"{peak / 1e6:.0f} MB"}

    makers = peers(name, rows, is_scaled="badly scaled" not in kind)
    entries = {peer: partial(contender, make) for peer, make in makers.items()}
    return Contest(
        {OURS: lambda: lambda: bool(fitted(ours)), **entries},
        pause=0.1,
        compiles=False,
        notes=memory if rows >= 10**6 else dict,
    )


def log_density(name: str, dtype: str, rows: int, columns: int) -> Contest:
    """The value and the gradients of the weight and the bias."""
    rng = np.random.default_rng(0)
    X, signal = design("dense", rows, columns, rng)
    X, y = X.astype(dtype), target(name, signal, rng).astype(dtype)
    w, b = (rng.standard_normal(columns) / columns).astype(dtype), np.zeros(1, dtype)
    # The peers are spared a constant that no sampler needs.
    constant = special.gammaln(y + 1.0).sum(dtype=float) if name == "Poisson" else 0
    loss = fl.Linear(LOSSES[name])

    def ours() -> Any:
        value, grads = loss.value_and_grad((X, w[None], b), y, reduction="sum", wrt=(1, 2))
        return value - constant, grads[1][0], grads[2]

    def numpy() -> Any:
        z = X @ w
        z += b
        mean = np.exp(z)
        if name == "Poisson":
            value = mean.sum() - y @ z
        else:
            value = np.log1p(mean).sum() - y @ z
            mean /= 1 + mean
        mean -= y
        return value, mean @ X, mean.sum(keepdims=True)

    def jitted() -> Contender:
        import jax
        import jax.numpy as jnp

        def nll(w: Any, b: Any, X: Any, y: Any) -> Any:
            z = X @ w + b
            return jnp.sum((jnp.exp(z) if name == "Poisson" else jax.nn.softplus(z)) - y * z)

        with jax.enable_x64():
            held = jax.device_put((w, b, X, y))
            compiled = jax.jit(jax.value_and_grad(nll, (0, 1))).lower(*held).compile()

        def run() -> Any:
            with jax.enable_x64():
                return jax.block_until_ready(compiled(*held))

        return run

    return Contest(
        {OURS: lambda: ours, "NumPy": lambda: numpy, "JAX": jitted},
        {STREAM: partial(streaming, [X, y], [], False)},
        pause=0.1,
    )


def hessian_product(name: str, rows: int) -> Contest:
    """In float32, beside JAX's forward mode over its reverse mode."""
    import jax
    import jax.numpy as jnp

    rng = np.random.default_rng(0)
    loss, shapes, nll = {
        "heteroscedastic": (
            fl.HeteroscedasticNLL(),
            [rows, rows],
            lambda y, mean, s: (s + (mean - y) ** 2 * jnp.exp(-s)) / 2,
        ),
        "cross-entropy, 1,000 classes": (
            fl.CrossEntropy(),
            [(rows, 1000)],
            lambda y, x: jax.nn.logsumexp(x, 1) - jnp.take_along_axis(x, y[:, None], 1)[:, 0],
        ),
        "linear Poisson, 30 columns": (
            fl.Linear(fl.PoissonNLL()),
            [(rows, 30), (1, 30)],
            lambda y, X, w: jnp.exp(z := X @ w[0]) - y * z,
        ),
    }[name.removesuffix(", fixed X")]
    x, v = (tuple(rng.random(shape, np.float32) - 0.5 for shape in shapes) for _ in range(2))
    y = rng.integers(5, size=rows, dtype=np.int32)
    held = jax.device_put((x, y, v))
    first = int("fixed X" in name)  # of the members that move

    @jax.jit
    def product(x: Any, y: Any, v: Any) -> Any:
        grad = jax.grad(lambda moving: nll(y, *x[:first], *moving).mean())
        return jax.jvp(grad, (x[first:],), (v[first:],))[1]

    v, wrt = (*[None] * first, *v[first:]), range(first, len(x))
    return Contest(
        {
            OURS: lambda: partial(loss.hvp, x, y, v, wrt=wrt),
            "JAX": lambda: lambda: jax.block_until_ready(product(*held)),
        }
    )


def cases(options: Namespace) -> Iterator[Case]:
    fits = [
        *((name, "dense", *shape) for name in LOSSES for shape in [(1000, 12), (100_000, 30)]),
        *((name, "dense", 10**6, 60) for name in ("Poisson", "logistic")),
        ("Poisson", "dense", 100_000, 60),
        *((name, "correlated, badly scaled", 200_000, 40) for name in list(LOSSES)[:3]),
        ("multinomial", "correlated, badly scaled", 50_000, 20),
        ("logistic", "float32", 300_000, 45),
        ("gamma", "Fortran", 300_000, 45),
        ("Poisson", "one-hot", 200_000, 300),
        ("logistic", "one-hot", 100_000, 2500),
    ]
    for name, kind, rows, columns in fits:
        title = f"{name}, {kind}, {rows:,} x {columns:,}"
        yield Case("regression fits", title, partial(fit, name, kind, rows, columns), slow=True)
    for name, dtype, rows, columns in [
        ("logistic", "float64", 1000, 12),
        ("logistic", "float32", 30_000, 25),
        ("Poisson", "float64", 100_000, 7),
        ("Poisson", "float64", 10**6, 50),
        ("logistic", "float32", 10**6, 50),
        ("logistic", "float64", 20_000, 1100),
    ]:
        title = f"{name}, {dtype}, {rows:,} x {columns:,}"
        yield Case("log densities", title, partial(log_density, name, dtype, rows, columns))
    for name, rows in [
        ("heteroscedastic", 100),
        ("heteroscedastic", 10**6),
        ("cross-entropy, 1,000 classes", 4096),
        ("linear Poisson, 30 columns", 200_000),
        ("linear Poisson, 30 columns, fixed X", 1000),
        ("linear Poisson, 30 columns, fixed X", 200_000),
    ]:
        yield Case("hvp", f"{name}, {rows:,} rows", partial(hessian_product, name, rows))
