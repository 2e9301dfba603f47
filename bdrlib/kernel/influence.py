"""Influence functions: Proposition 5.1 of Zhang, Xu and Sun, with the penalty's terms restored.

With ``m = E[c' k_x]``, a point pulls on the fit with ``g = c' k_x - m``. Its influence minimises
``<g, h> + <h, M h> / 2`` over the critical cone, where ``M = E[c'' T_x] + (2 lam + nu) I``.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack, solve_triangular
from scipy.optimize import nnls
from sklearn.utils import gen_batches
from sklearn.utils.extmath import row_norms

from bdrlib.algebra import Cholesky
from bdrlib.kernel.functions import BLOCK, RKHSFunction
from bdrlib.kernel.kernels import pool
from bdrlib.kernel.problem import Problem
from bdrlib.kernel.solve import Fit, Solver
from bdrlib.kernel.spaces import Dictionary, Features, GramInverse, Space
from bdrlib.losses import SmoothLoss
from bdrlib.samples import Matrix, check_memory

ONLY_JUST = 1e-8
"""A constraint within this share of switching, on either side, counts as weakly active."""


def extended(problem: Problem, X: Matrix) -> tuple[Problem, np.ndarray]:
    """The same problem with more points, of no weight, and where they went."""
    points, index = pool([problem.points, X])
    return replace(problem, points=points, rows=index[problem.rows]), index[-X.shape[0] :]


def contaminate(fit: Fit, x: Matrix, y: np.ndarray, t: float) -> Fit:
    """Refit on ``(1 - t) P + t delta``, where ``x`` and ``y`` hold one row."""
    if not 0 < t < 1:
        raise ValueError(f"The contamination share t must lie strictly between 0 and 1, not {t}.")
    problem, index = extended(fit.problem, x)
    rows, targets, p = (
        np.r_[problem.rows, index],
        np.r_[problem.y, y],
        np.r_[(1 - t) * problem.p, t],
    )
    return Solver(problem).path(replace(problem, rows=rows, y=targets, p=p), [problem.lam])[0]


class Linearisation:
    """The optimality condition, linearised at a fit, on its points and the rows of ``X``."""

    def __init__(self, fit: Fit, X: Matrix | None = None) -> None:
        problem, nu, self.fit = fit.problem, fit.solution.multiplier, fit
        if not isinstance(problem.loss, SmoothLoss):
            raise ValueError(
                f"The {type(problem.loss).__name__.lower()} loss has a kink, so the formula for "
                "the derivative does not apply. Use finite_influence, which refits."
            )
        f = fit.solution.values[problem.rows]
        slopes, d = (
            problem.loss.slope(problem.y, f),
            problem.p * problem.loss.curvature(problem.y, f),
        )
        self.new = np.arange(0)
        if X is not None:
            problem, self.new = extended(problem, X)
        self.d, self.mu = problem.collect(d), 2 * problem.lam + nu
        solver, ball, self.shrink = Solver(problem), problem.norm_bound, None
        pulls = problem.collect(problem.p * slopes)
        space = self._movable(solver, pulls) if problem.coef_bound else solver.span(self.mu / 2)
        self.space, self.mean = space, space.pull(pulls)
        if isinstance(space, Dictionary):
            return
        self.solve = space.solver(self.d, self.mu)
        if ball and (norm := fit.function.norm()) >= ball * (1 - ONLY_JUST):
            self.c = self.solve(space.pull(problem.collect(d * f)) - self.mean)
            self.shrink = self.solve(self.c)
            self.rate = space.pair(self.c, self.shrink)
            self.weak = abs(nu * self.rate) <= ONLY_JUST * norm**2

    def _movable(self, solver: Solver, pulls: np.ndarray) -> Space:
        """The span of the free coefficients; if some bound is weakly active, the dictionary."""
        c, bound = self.fit.function.coef, self.fit.problem.coef_bound or np.inf
        active = np.abs(c) >= bound * (1 - ONLY_JUST)
        if solver.centres is solver.points and not active.any():
            return solver.span(self.mu / 2)
        space = solver.dictionary
        pressure = np.abs(space.pull(pulls) + self.mu * space.metric(c))
        stiffness = np.einsum("ij,ij,i->j", space.features, space.features, self.d)
        weak = active & (
            pressure <= ONLY_JUST / 10 * bound * (stiffness + self.mu * space.spans**2)
        )
        if not weak.any():
            return space.spanned_by(~active)
        self.moving, self.inward = (
            np.r_[np.flatnonzero(~active), np.flatnonzero(weak)],
            -np.sign(c[weak]),
        )
        self.factor = Cholesky(
            lambda: space.hessian(self.d, self.mu)[np.ix_(self.moving, self.moving)]
        )
        return space

    def _respond_one_sided(self, g: np.ndarray) -> np.ndarray:
        """Eliminate the free coefficients; the weak ones solve non-negative least squares."""
        h, lower, weak = np.zeros_like(g), self.factor.lower, len(self.inward)
        half = solve_triangular(lower, -g[self.moving], lower=True)
        edges = np.triu(lower[-weak:, -weak:].T) * self.inward
        for column in half[-weak:].T:
            column[:] = edges @ nnls(edges, column, maxiter=30 * weak)[0]
        h[self.moving] = solve_triangular(lower, half, lower=True, trans=1)
        return h

    def respond(self, index: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The influence of points with these slopes of the loss: a column of coordinates each."""
        space = self.space
        check_memory(
            8 * len(space.spans) * len(index), "These influences", "Ask for fewer at once."
        )
        g = self._pulls(index) * slopes - self.mean[:, None]
        if isinstance(space, Dictionary):
            return self._respond_one_sided(g)
        h = -self.solve(g)
        if isinstance(space, Features):
            h += self._correction(space, -g, h)
        if self.shrink is not None:
            h -= np.outer(self.shrink, self._held_back(space.pair(self.c, h)))
        return h

    def _pulls(self, index: np.ndarray) -> np.ndarray:
        if isinstance(self.space, Features):
            rows = self.space.features[index].T
            return rows.toarray() if sparse.issparse(rows) else rows
        return (np.arange(len(self.d))[:, None] == index).astype(float)

    def _correction(self, space: Features, rhs: np.ndarray, h: np.ndarray) -> np.ndarray:
        """A step of iterative refinement, which fails to be small if the Hessian is singular."""
        hessian = space.hessian(self.d, self.mu)
        left = rhs - hessian @ h
        correction = self.solve(left)
        if (
            left[hessian.diagonal() == 0].any()
            or (np.linalg.norm(correction, axis=0) > 1e-2 * np.linalg.norm(h, axis=0)).any()
        ):
            raise ValueError(
                "The influence is unbounded, or too large to compute: the sample does not pin the "
                "function down where this point pulls. Use a larger lam, or finite_influence."
            )
        return correction

    def _held_back(self, outward: np.ndarray) -> np.ndarray:
        """How fast the norm bound's multiplier moves, given the free influence's outward part."""
        return (np.maximum(outward, 0) if self.weak else outward) / self.rate

    def norms(self, index: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The norms of ``respond(index, slopes)``, without forming each function."""
        space = self.space
        if isinstance(space, Dictionary):
            blocks = (
                self.respond(index[rows], slopes[rows])
                for rows in gen_batches(len(index), BLOCK // len(space.spans) + 1)
            )
            squares = np.concatenate([(h * space.metric(h)).sum(axis=0) for h in blocks])
            return np.sqrt(np.maximum(squares, 0))
        drift = self.solve(self.mean)

        def along(c: np.ndarray) -> np.ndarray:
            """The inner product of ``c`` with each free influence, ``drift - slope M⁻¹ k_x``."""
            return space.pair(c, drift) - slopes * space.values(self.solve(c))[index]

        squares = slopes**2 * self._leverages()[index] + 2 * along(drift) - space.norm(drift) ** 2
        if self.shrink is not None:
            held = self._held_back(along(self.c))
            squares += held * (held * space.norm(self.shrink) ** 2 - 2 * along(self.shrink))
        return np.sqrt(np.maximum(squares, 0))

    def _leverages(self) -> np.ndarray:
        """``|M⁻¹ k_x|**2`` at every point."""
        space, d, mu = self.space, self.d, self.mu
        squares, rest = np.empty(len(d)), np.ones(len(d), dtype=bool)
        if isinstance(space, Features):
            probe = space.pull(np.sin(np.arange(len(d)) + 1.0))[:, None]
            self._correction(space, probe, self.solve(probe))
            inverse = self.solve(np.eye(len(space.spans)))
            for rows in gen_batches(len(d), BLOCK // 8 // len(inverse) + 1):
                squares[rows] = row_norms(space.features[rows] @ inverse, squared=True)
            return squares
        assert isinstance(self.solve, GramInverse)
        curved, factor = self.solve.curved, self.solve.inverse
        if isinstance(factor, Cholesky) and curved.any():
            # With C = (K + mu / d)⁻¹ these are the diagonal of C K C = C - C (mu / d) C, over d².
            inverse = lapack.dpotri(factor.lower, lower=1)[0]
            diagonal, ridge = inverse.diagonal().copy(), mu / d[curved]
            inverse *= inverse
            difference = diagonal - blas.dsymv(1, inverse, ridge, lower=1)
            squares[curved] = difference / d[curved] ** 2
            rest[curved] = difference < 1e-6 * diagonal
        for rows in np.array_split(np.flatnonzero(rest), rest.sum() * len(d) // BLOCK + 1):
            h = self.solve(self._pulls(rows))
            squares[rows] = (h * space.values(h)).sum(axis=0)
        return squares


def influence(fit: Fit, X: Matrix, y: np.ndarray) -> RKHSFunction:
    """The batch of the influence functions of the rows."""
    linear = Linearisation(fit, X)
    slopes = fit.problem.loss.slope(y, fit.function(X))
    return linear.space.function(linear.respond(linear.new, slopes))
