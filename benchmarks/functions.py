"""The other public functions, at a usual size and ten times it, beside what a user would write."""

import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

import cvxpy as cp
import numpy as np
from scipy.optimize import minimize
from scipy.stats import ortho_group
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import bdrlib
from bdrlib import KL, ChiSquare, Wasserstein, convex, kernel
from benchmarks.harness import CALLS_PEER, Row, beside
from tests.linear_reference import DIVERGENCES, estimator, reweighted, sample


def fitted_model(n: int) -> Iterator[Row]:
    (X, y), size = sample("logistic", n, 30, seed=3), f"{n:,} × 30"
    model = estimator("logistic", Wasserstein(0.02)).fit(X, y)
    peer = LogisticRegression().fit(X, y)
    for name in ("predict", "predict_proba"):
        ours, theirs = (partial(getattr(each, name), X) for each in (model, peer))
        yield beside(name, size, ours, "LogisticRegression", theirs, CALLS_PEER)
    yield beside("risk", size, lambda: model.risk(X, y))
    yield beside("worst_case", size, lambda: model.worst_case(X, y))
    influence = partial(model.influence, X, y, X[:10], -y[:10])
    yield beside("influence of 10 points", size, influence, "refits", partial(influence, t=1e-4))
    yield beside("self_influence", size, lambda: model.self_influence(X, y))


def selection(n: int) -> Iterator[Row]:
    (X, y), size = sample("hinge", n, 30, seed=4), f"{n:,} × 30"
    model, radii, betas = estimator("hinge"), np.geomspace(0.003, 0.3, 8), [0.3, 1.0]
    yield beside(
        "fit_path, 8 radii",
        size,
        lambda: bdrlib.fit_path(model, X, y, radii),
        "cold fits",
        lambda: [clone(model).set_params(ball__radius=radius).fit(X, y) for radius in radii],
    )
    settings = [{"ball__radius": radius, "beta": beta} for radius in radii for beta in betas]
    yield beside(
        "fit_grid, 8 × 2",
        size,
        lambda: bdrlib.fit_grid(model, X, y, settings),
        "cold fits",
        lambda: [clone(model).set_params(**setting).fit(X, y) for setting in settings],
    )
    search = GridSearchCV(model, {"ball__radius": radii, "beta": betas}, refit=False)
    scores = partial(bdrlib.validation_path, model, X, y, radii, betas)
    yield beside("validation_path, 8 × 2", size, scores, "GridSearchCV", lambda: search.fit(X, y))
    yield beside("unbiased_beta", size, lambda: bdrlib.unbiased_beta(model, X, y))
    true, nominal, extra = np.random.default_rng(0).random((3, n, 100))
    yield beside("beta_star", f"{n:,} × 100", lambda: bdrlib.beta_star(true, nominal, 1 + extra))


def solve_plainly(objective: cp.Expression, constraints: list) -> float:
    return cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL, max_step_fraction=0.9)


def worst_weights(n: int) -> Iterator[Row]:
    losses, p = np.random.default_rng(5).exponential(size=n), np.full(n, 1 / n)
    for kind in DIVERGENCES:
        ball = kind(0.1)
        dual = partial(solve_plainly, *reweighted(ball, losses, p)) if n <= 1000 else None
        call = partial(ball.worst_case_weights, losses)
        yield beside(f"{kind.__name__}.worst_case_weights", f"{n:,} losses", call, "CVXPY", dual)


def own_loss(n: int) -> Iterator[Row]:
    returns, w = np.random.default_rng(6).normal(0.05, 0.2, (n, 10)), cp.Variable(10, nonneg=True)
    builders = {
        "divergence_objective": lambda: convex.divergence_objective(cp.pos(-returns @ w), KL(0.1)),
        "wasserstein_objective": lambda: convex.wasserstein_objective(
            [(-w, 0), (np.zeros(10), 0)], returns, Wasserstein(0.02)
        ),
    }
    X, y = sample("squared", n, 10, seed=8)
    squares = partial(convex.divergence_objective, cp.square(X @ w - y), ChiSquare(0.1))
    cases = [(name, "portfolio", build) for name, build in builders.items()]
    cases.append(("divergence_objective", "least squares under χ²", squares))

    def solved(build: Callable, solve: Callable) -> float:
        objective, constraints = build()
        return solve(objective, [*constraints, cp.sum(w) == 1])

    for name, model, build in cases:
        ours, theirs = (partial(solved, build, s) for s in (convex.minimise, solve_plainly))
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-5)
        size = f"{model}, {n:,} × 10"
        yield beside(f"{name} and minimise", size, ours, "Problem.solve", theirs, CALLS_PEER)


def gaussian(d: int) -> Iterator[Row]:
    def cost(w: np.ndarray, covariance: np.ndarray, radius: float) -> tuple[float, np.ndarray]:
        u = np.append(w, -1)
        pull, length = covariance @ u, np.linalg.norm(u)
        worst = (s := np.sqrt(u @ pull)) + radius * length
        return (worst**2 + s**2) / 2, (worst * (pull / s + radius * u / length) + pull)[:-1]

    X, y = sample("squared", 5 * d, d)
    mixed = X * np.geomspace(10, 1e-3, d) @ ortho_group.rvs(d, random_state=9)
    for kind, features, radius in [
        ("", X, 0.1),
        (", radius 1", X, 1),
        (", condition number 1e8", mixed, 0.1),
        (", one repeated", np.c_[X[:, :-1], X[:, 0]], 0.1),
    ]:
        problem = np.cov(np.c_[features, y].T), radius
        ours = partial(bdrlib.gaussian_regression, *problem)
        theirs = partial(minimize, cost, np.zeros(d), problem, "L-BFGS-B", jac=True, tol=1e-12)
        np.testing.assert_allclose(ours().objective, theirs().fun, rtol=1e-8)
        yield beside("gaussian_regression", f"{d} features{kind}", ours, "SciPy L-BFGS-B", theirs)


def kernel_bounds(n: int) -> Iterator[Row]:
    model = kernel.KernelRegressor(loss="huber").fit(*sample("squared", n, 12))
    for bound in (kernel.influence_bound, kernel.lipschitz_bound):
        yield beside(bound.__name__, f"rbf, {n:,} × 12", partial(bound, model))


def import_seconds(module: str) -> float:
    def children() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = children()
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
    return children() - start


def run() -> Iterator[Row]:
    ours, theirs = (min(import_seconds(m) for _ in range(5)) for m in ("bdrlib", "sklearn.svm"))
    yield Row("import bdrlib", "", ours, "import sklearn.svm", theirs, CALLS_PEER)
    for group, sizes in [
        (fitted_model, (2000, 20_000)),
        (selection, (500, 5000)),
        (worst_weights, (1000, 1_000_000)),
        (own_loss, (300, 3000)),
        (gaussian, (20, 200)),
        (kernel_bounds, (200, 2000)),
    ]:
        for size in sizes:
            yield from group(size)
