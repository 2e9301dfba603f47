"""Losses, divergences, kernels and RKHS functions beside SciPy, scikit-learn or their formulas."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import special
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel

from bdrlib import KL, ChiSquare, CVaR, ReverseKL, TotalVariation, losses
from bdrlib.kernel import Kernel, KernelRegressor, RKHSFunction
from benchmarks.harness import CALLS_PEER, Row, agreeing, beside
from tests.linear_reference import sample

# The value, the slope and any curvature, each from y and f alone as a loss's methods are.
FORMULAS = {
    losses.Squared(): lambda y, f: ((y - f) ** 2, 2 * (f - y), np.full(len(y), 2.0)),
    losses.Logistic(): lambda y, f: (
        -special.log_expit(y * f),
        -y * special.expit(-y * f),
        (tail := special.expit(-y * f)) * (1 - tail),
    ),
    losses.Huber(1): lambda y, f: (
        special.huber(1, f - y),
        (f - y).clip(-1, 1),
        1.0 * (abs(f - y) < 1),
    ),
    losses.Cauchy(1): lambda y, f: (
        np.log1p((f - y) ** 2) / 2,
        (r := f - y) / (1 + r**2),
        (1 - (square := (f - y) ** 2)) / (1 + square) ** 2,
    ),
    losses.Hinge(): lambda y, f: (np.maximum(1 - y * f, 0), -y * (y * f < 1)),
    losses.Absolute(): lambda y, f: (abs(f - y), np.sign(f - y)),
    losses.Pinball(0.3): lambda y, f: (((f > y) - 0.3) * (f - y), (f > y) - 0.3),
}
DIVERGENCES = {
    KL: lambda q, p: special.rel_entr(q, p).sum(),
    ReverseKL: lambda q, p: special.rel_entr(p, q).sum(),
    ChiSquare: lambda q, p: ((q - p) ** 2 / p).sum(),
    TotalVariation: lambda q, p: abs(q - p).sum() / 2,
    CVaR: lambda q, p: 1 - (p / q).min(),
}


def derivatives(loss: losses.Loss, y: np.ndarray, f: np.ndarray) -> list[np.ndarray]:
    names = [name for name in ("value", "slope", "curvature") if hasattr(loss, name)]
    return [getattr(loss, name)(y, f) for name in names]


def elementwise(n: int) -> Iterator[Row]:
    rng = np.random.default_rng(11)
    pair = rng.choice([-1.0, 1.0], n), rng.normal(size=n)
    for loss, formula in FORMULAS.items():
        calls = partial(derivatives, loss, *pair), "its formulas", partial(formula, *pair)
        yield agreeing(f"{type(loss).__name__} and derivatives", f"{n:,} rows", *calls, CALLS_PEER)
    pair = rng.dirichlet(np.ones(n), 2)
    for kind, formula in DIVERGENCES.items():
        calls = partial(kind().divergence, *pair), "its formula", partial(formula, *pair)
        yield agreeing(f"{kind.__name__}.divergence", f"{n:,} rows", *calls, CALLS_PEER)


def functions(n: int) -> Iterator[Row]:
    (X, y), (Z, c), size = sample("squared", n, 12, 12), sample("squared", n, 12, 13), f"{n:,} × 12"
    for name in ("linear", "poly", "rbf", "laplacian"):
        kernel = Kernel(name, 0.1)
        settings = {"gamma": 0.1, "degree": kernel.degree, "coef0": kernel.coef0}
        theirs = partial(pairwise_kernels, X, Z, name, filter_params=True, **settings)
        ours = partial(kernel, X, Z)
        yield agreeing(f"Kernel, {name}", size, ours, "pairwise_kernels", theirs, CALLS_PEER)
    f, g = RKHSFunction(Kernel("rbf", 0.1), X, y), RKHSFunction(Kernel("rbf", 0.1), Z, c)
    gram = partial(rbf_kernel, gamma=0.1)
    for task, ours, theirs in [
        ("call", lambda: f(Z), lambda: gram(Z, X) @ y),
        ("inner", lambda: f.inner(g), lambda: y @ gram(X, Z) @ c),
        ("norm", f.norm, lambda: np.sqrt(y @ gram(X) @ y)),
    ]:
        yield agreeing(f"RKHSFunction, {task}", size, ours, "rbf_kernel", theirs, CALLS_PEER)
    model, point = KernelRegressor(loss="huber").fit(X, y), (Z[0], c[0])
    more, weights = (np.r_[X, Z[:1]], np.r_[y, c[0]]), np.r_[np.full(n, 0.99 / n), 0.01]
    cold = partial(KernelRegressor(loss="huber").fit, *more)
    for task, ours, theirs in [
        ("contaminated", partial(model.contaminated, *point, 0.01), partial(cold, weights)),
        ("finite_influence", partial(model.finite_influence, *point, 0.01), partial(cold, weights)),
        ("with_point", partial(model.with_point, *point), cold),
    ]:
        yield beside(task, f"rbf, Huber, {size}", ours, "a cold fit", theirs, CALLS_PEER)


def run() -> Iterator[Row]:
    for scale in (1, 10):
        yield from elementwise(20_000 * scale)
        yield from functions(200 * scale)
