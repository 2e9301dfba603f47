"""Kernel estimators beside scikit-learn, SciPy and CVXPY.

Every peer's time includes its Gram matrix, and counts only if its objective is within a millionth
of ours. Where several formulations or tolerances get there, the fastest is the one reported.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import LinearSVC

from bdrlib.kernel import KernelRegressor, kernel_path, rkhs_distances, subregularity_bound
from benchmarks.harness import Row, peak_mb, timed
from tests.kernel_reference import LOSSES, estimator, row_losses

LAM = 1e-3


def regression(n: int, d: int, density: float = 1.0):
    rng = np.random.default_rng(2024)
    X = (
        rng.normal(size=(n, d))
        if density == 1
        else sparse.random_array((n, d), density=density, format="csr", random_state=rng)
    )
    u, v = (X @ rng.normal(size=(d, 2)) / np.sqrt(d * density)).T
    return X, np.sin(2 * u) + u * v / 2 + 0.3 * rng.standard_t(2, size=n)


def measure(
    task: str, data: str, call: Callable, peer="", peer_seconds=None, target=1.0, note=""
) -> Row:
    target = target if peer else None
    return Row(task, data, timed(call)[0], peer, peer_seconds, target, peak_mb(call), note)


def squared_loss(
    kernel: str, n: int, d: int, density: float = 1.0, path: bool = False
) -> Iterator[Row]:
    X, y = regression(n, d, density)
    data = f"{kernel}, {n:,} × {d:,}" + (", sparse" if density < 1 else "")
    model, peer = KernelRegressor(kernel, lam=LAM), KernelRidge(2 * n * LAM, kernel=kernel)
    if kernel == "linear" and d < n:
        peer = Ridge(2 * n * LAM, fit_intercept=False, tol=1e-10)
    name, refit = type(peer).__name__, timed(lambda: peer.fit(X, y))[0]
    yield (fit := measure("squared fit", data, lambda: model.fit(X, y), name, refit))
    np.testing.assert_allclose(model.predict(X[:50]), peer.predict(X[:50]), atol=1e-6)
    if min(n, d) <= 5000:  # past that, its factorisation takes minutes
        own = "our own fit", fit.seconds, 1 / 3
        yield measure("self_influence", data, model.self_influence, *own)
    if path:
        yield measure(
            "predict", data, lambda: model.predict(X), name, timed(lambda: peer.predict(X))[0]
        )
        lams = np.logspace(-6, 0, 50)
        yield measure(
            "kernel_path, 50 penalties",
            data,
            lambda: kernel_path(model, X, y, lams),
            f"{name} refitted",
            50 * refit,
            5,
            "50 times one fit, whose cost does not depend on the penalty",
        )


def coordinates(model, X):
    """The matrix from a peer's variable to the predictions, and under a box the norm's."""
    K = rbf_kernel(X)
    return (K, K) if model.coef_bound else (np.linalg.cholesky(K), None)


def objective(v, model, y, design, metric):
    f = design @ v
    penalised = f if metric is design else v
    value = model.loss_.value(y, f).mean() + LAM * v @ penalised
    return value, design.T @ model.loss_.slope(y, f) / len(y) + 2 * LAM * penalised


def with_scipy(model, X, y, tol):
    matrices, zero = coordinates(model, X), np.zeros(len(y))
    if bound := model.norm_bound:
        ball = {"type": "ineq", "fun": lambda v: bound**2 - v @ v, "jac": lambda v: -2 * v}
        settings = {"method": "SLSQP", "constraints": ball, "options": {"ftol": tol}}
    else:
        box = [(-model.coef_bound, model.coef_bound)] * len(y) if model.coef_bound else None
        settings = {"method": "L-BFGS-B", "bounds": box, "options": {"ftol": tol, "gtol": 0}}
    return minimize(objective, zero, (model, y, *matrices), jac=True, **settings).x


def with_liblinear(model, X, y, tol):
    svm = LinearSVC(
        loss="hinge", C=1 / (2 * LAM * len(y)), fit_intercept=False, tol=1e3 * tol, max_iter=10**5
    )
    return svm.fit(coordinates(model, X)[0], y).coef_[0]


def with_cvxpy(model, X, y, tol, solver):
    (design, _), n, v = coordinates(model, X), len(y), cp.Variable(len(y))
    dual = not (model.norm_bound or model.coef_bound)
    if dual:  # one dense block instead of two
        huber = model.loss == "huber"
        hessian = design @ design.T / (2 * LAM * n) + huber * np.eye(n)
        cost, constraints = (
            cp.quad_form(v, cp.psd_wrap(hessian)) / 2 + y @ v,
            [cp.abs(v) <= (1 if huber else 0.5)],
        )
    elif model.norm_bound:
        cost = cp.sum(row_losses(model, y, design @ v)) + n * LAM * cp.sum_squares(v)
        constraints = [cp.norm(v) <= model.norm_bound]
    else:
        constraints = [v <= model.coef_bound, v >= -model.coef_bound]
        if model.loss == "squared":
            cost = (
                cp.quad_form(v, cp.psd_wrap(design @ design.T / 2 + n * LAM * design))
                - design @ y @ v
            )
        else:
            cost = cp.sum(row_losses(model, y, design @ v)) + n * LAM * cp.quad_form(
                v, cp.psd_wrap(design)
            )
    options = {} if solver == "CLARABEL" else {"eps_abs": 10 * tol, "eps_rel": 10 * tol}
    if solver == "SCS":
        options["time_limit_secs"] = 30
    cp.Problem(cp.Minimize(cost), constraints).solve(solver=solver, **options)
    return -design.T @ v.value / (2 * LAM * n) if dual else v.value


def peer_time(peer: Callable, model, X, y) -> float:
    """The time at the loosest tolerance that matches our objective."""
    for tol in (1e-7, 1e-8, 1e-10, 1e-13):
        with warnings.catch_warnings(action="ignore"):
            seconds, v = timed(partial(peer, model, X, y, tol), budget=0.2)
        v = np.clip(v, -(model.coef_bound or np.inf), model.coef_bound)
        v /= max(1, np.linalg.norm(v) / (model.norm_bound or np.inf))
        excess = objective(v, model, y, *coordinates(model, X))[0] / model.objective_ - 1
        assert excess > -1e-8, f"a peer beat {model}"
        if excess < 1e-6:
            return seconds
        if seconds > 8:
            break
    return np.inf


def losses_and_constraints(
    n: int, d: int, losses=LOSSES, feasible=("free", "ball", "box")
) -> Iterator[Row]:
    X, target = regression(n, d)
    for loss in losses:
        y = np.sign(target) if loss in ("hinge", "logistic") else target
        free = estimator(loss, lam=LAM).fit(X, y).function_
        bounds = {
            "ball": {"norm_bound": free.norm() / 2},
            "box": {"coef_bound": 0.4 * np.quantile(np.abs(free.coef), 0.8)},
        }
        for kind in feasible:
            model = estimator(loss, lam=LAM, **bounds.get(kind, {})).fit(X, y)
            peers, smooth = [], np.isnan(model.gap_)
            if loss != "cauchy" and (kind != "free" or loss in ("huber", "pinball")):
                solvers = ["OSQP" if kind == "free" else "SCS", "CLARABEL"]
                if n > 100 and kind != "free":  # the other is slower here, and takes minutes in all
                    solvers = [solvers[(loss, kind) == ("squared", "box")]]
                seconds, solver = min(
                    (peer_time(partial(with_cvxpy, solver=s), model, X, y), s) for s in solvers
                )
                tenfold = n == 1000 and (kind != "free" or loss == "huber")
                peers.append((f"CVXPY + {solver}", seconds, 10 if tenfold else 1))
            if smooth and (kind != "ball" or loss == "cauchy"):
                name = "SLSQP" if kind == "ball" else "L-BFGS-B"
                peers.append((f"SciPy {name}", peer_time(with_scipy, model, X, y), 1))
            if (loss, kind) == ("hinge", "free"):
                peers.append(
                    ("LinearSVC on a Cholesky factor", peer_time(with_liblinear, model, X, y), 1)
                )
            for name, seconds, wanted in peers:
                reached = np.isfinite(seconds)
                yield measure(
                    f"{loss} fit, {kind}",
                    f"rbf, {n:,} × {d}",
                    partial(model.fit, X, y),
                    name,
                    seconds if reached else None,
                    wanted,
                    "" if reached else "the peer fell short of our objective",
                )


def robustness() -> Iterator[Row]:
    samples = np.random.default_rng(0).normal(size=(1000, 100, 1))
    quartic = partial(KernelRegressor, "poly", degree=2, gamma=1, coef0=0, lam=0.1, coef_bound=10)

    def section_6_1():
        return [quartic().fit(x, x[:, 0] ** 2).function_ for x in samples]

    yield measure(
        "Section 6.1's 1,000 fits", "rank one, 100 × 1", section_6_1, "a budget of 2 s", 2.0
    )
    fits = section_6_1()
    yield measure(
        "rkhs_distances, 500 × 500",
        "rank one, 100 × 1",
        lambda: rkhs_distances(fits[:500], fits[500:]),
    )
    X, y = regression(1100, 12)
    model, data = KernelRegressor(loss="huber").fit(X[100:], y[100:]), "rbf, Huber, 1,000 × 12"
    refits = timed(lambda: model.finite_influence(X[:100], y[:100], 1e-4))[0]
    yield measure(
        "influence of 100 points",
        data,
        lambda: model.influence(X[:100], y[:100]),
        "finite_influence",
        refits,
    )
    yield measure(
        "subregularity_bound of 100 points",
        data,
        lambda: subregularity_bound(model, X[:100], y[:100]),
    )
    X, y = regression(100_000, 12)

    def nystroem():
        features = Nystroem(n_components=500, random_state=0).fit_transform(X)
        return KernelRegressor("linear").fit(features, y).self_influence()

    yield measure(
        "Nystroem, fit and self_influence",
        "100,000 × 12, 500 components",
        nystroem,
        note="the memory budget is 4 GB",
    )


def run() -> Iterator[Row]:
    for n in (500, 5000):
        yield from squared_loss("rbf", n, 12, path=True)
    yield from squared_loss("poly", 2000, 12)
    yield from squared_loss("laplacian", 2000, 12)
    yield from squared_loss("rbf", 500, 5000)
    yield from squared_loss("rbf", 2000, 20_000, density=0.002)
    yield from squared_loss("linear", 500, 5000)
    yield from squared_loss("linear", 50_000, 200)
    yield from squared_loss("linear", 50_000, 500, density=0.02)
    yield from squared_loss("linear", 200_000, 20_000, density=0.001)
    yield from losses_and_constraints(100, 12)
    yield from losses_and_constraints(1000, 12)
    # Three features make the Gram matrix numerically singular, which is the slow case for a box.
    yield from losses_and_constraints(1000, 3, ["squared"], ["box"])
    yield from robustness()
