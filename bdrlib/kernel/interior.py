"""One primal-dual interior-point method, for box-bounded quadratics and for losses with a kink."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bdrlib.algebra import (
    Cholesky,
    Solve,
    diagonal_plus,
    plus_diagonal,
    submatrix,
    swap_active_sets,
)
from bdrlib.kernel.problem import ROUNDING, Problem, Solution
from bdrlib.kernel.spaces import (
    CarefulDictionary,
    Dictionary,
    Features,
    Gram,
    Space,
    inverse_from_root,
)
from bdrlib.losses import Huber, PiecewiseLoss


def central_path(
    x: np.ndarray,
    lo: np.ndarray,
    hi: np.ndarray,
    weights: np.ndarray,
    field: Callable[[np.ndarray], np.ndarray],
    linearise: Callable[[np.ndarray, np.ndarray], Solve],
) -> Iterator[tuple[np.ndarray, float]]:
    """Mehrotra's iterates towards ``x`` in ``[lo, hi]`` with ``-field(x)`` in the normal cone.

    ``linearise(x, diagonal)`` inverts the field's Jacobian plus a diagonal. Each slack times its
    multiplier starts at ``weights``. Yields ``x`` and the share of those products that is left.
    """
    below, above = np.flatnonzero(lo > -np.inf), np.flatnonzero(hi < np.inf)
    at, bound = np.concatenate([below, above]), np.concatenate([lo[below], hi[above]])
    sign, weights = np.repeat([1.0, -1.0], [len(below), len(above)]), weights[at]
    slack = sign * (x[at] - bound)
    multiplier, near, total = weights / slack, 1e-3 * slack, weights.sum()
    for _ in range(120):
        diagonal, level = np.bincount(at, multiplier / slack, len(x)), slack @ multiplier / total
        yield x, level
        solve, residual, target = linearise(x, diagonal), field(x), np.zeros(len(at))
        for predicting in (True, False):
            dx = solve(np.bincount(at, sign * target / slack, len(x)) - residual)
            ds = sign * dx[at]
            dz = (target - multiplier * ds) / slack - multiplier
            step = 0.995 / max(0.995, -(ds / slack).min(), -(dz / multiplier).min())
            if predicting:
                reached = (slack + step * ds) @ (multiplier + step * dz) / total
                target = min(reached / level, 1) ** 3 * level * weights - step * ds * dz
        x, slack, multiplier = x + step * dx, slack + step * ds, multiplier + step * dz
        close = slack < near  # there the slack holds more digits than x does
        x[at[close]] = (bound + sign * slack)[close]


def box_step(
    space: Dictionary, d: np.ndarray, mu: float, g: np.ndarray, box: np.ndarray, guess: np.ndarray
) -> np.ndarray:
    """Minimise the quadratic with gradient ``g`` at zero and the space's Hessian over a box.

    ``box`` holds the lower and upper bounds. Those that ``guess`` reaches are tried first.
    """
    (lo, hi), width, middle = box, box[1] - box[0], box.mean(axis=0)

    def follow(product: Solve, invert: Callable[[np.ndarray], Solve]) -> Iterator[np.ndarray]:
        """The point at which the active bounds usually show, and the end of the path."""
        weights, shown = np.full(len(g), (np.abs(g + product(middle)) * width).mean() or 1), False
        path = central_path(
            middle, lo, hi, weights, lambda x: g + product(x), lambda _, extra: invert(extra)
        )
        for x, level in path:
            if level * weights.sum() < 1e-13 * abs(g @ x) or level < 1e-60:
                break
            if level < 1e-9 and not shown:
                shown = True
                yield x
        yield np.clip(x, lo, hi)

    if isinstance(space, CarefulDictionary):
        root = space.root(d, mu)
        return [*follow(lambda x: root.T @ (root @ x), partial(inverse_from_root, root))][-1]
    hessian = space.hessian(d, mu)

    def swap_from(x: np.ndarray, within: np.ndarray) -> np.ndarray | None:
        return swap_active_sets(hessian, g, lo, hi, x < lo + within, x > hi - within)

    if (exact := swap_from(guess, 1e-9 * width)) is not None:
        return exact
    for x in follow(hessian.dot, diagonal_plus(hessian)):
        if (exact := swap_from(x, 1e-2 * width)) is not None:
            return exact
    return x


class Saddle:
    """The problem as a saddle point, for ``loss = max_u u (f - y) - q u**2 / 2`` over an interval.

    Hinge and pinball have ``q = 0``, and Huber has ``q = 1``. The unknowns are the coordinates
    ``c``, the slopes ``u`` and, under a norm bound, its multiplier.
    """

    def __init__(self, problem: Problem, space: Space) -> None:
        self.problem, self.space, loss = problem, space, problem.loss
        self.q = float(isinstance(loss, Huber))
        if isinstance(loss, PiecewiseLoss):
            self.slopes = np.sort(loss.pieces(problem.y)[0], axis=0)
        else:
            self.slopes = np.outer([-1, 1], np.full(len(problem.y), loss.lipschitz))

    def split(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        size = len(self.space.spans)
        return x[:size], x[size:-1], x[-1] if self.problem.norm_bound else 0.0

    def field(self, x: np.ndarray) -> np.ndarray:
        problem, space, (c, u, nu) = self.problem, self.space, self.split(x)
        misfit = space.values(c)[problem.rows] - problem.y
        room = (problem.norm_bound**2 - space.norm(c) ** 2) / 2 if problem.norm_bound else 0
        gradient = problem.gradient(space, c, u) + nu * c
        return np.concatenate([gradient, problem.p * (self.q * u - misfit), [room]])

    def linearise(self, x: np.ndarray, diagonal: np.ndarray) -> Solve:
        problem, space, (c, _, nu) = self.problem, self.space, self.split(x)
        (on_c, on_u, on_nu), p = self.split(diagonal), problem.p
        give = p / (self.q * p + on_u)
        d, mu = problem.collect(p * give), 2 * problem.lam + nu
        # Rows far from their kink add next to nothing to the penalty's curvature.
        d[d * space.lengths**2 < 1e-3 * mu / len(d)] = 0
        if isinstance(space, CarefulDictionary):
            inverse = inverse_from_root(space.root(d, mu), on_c)
        elif isinstance(space, Dictionary):
            inverse = Cholesky(lambda: plus_diagonal(space.upper_hessian(d, mu), on_c))
        else:
            inverse = space.solver(d, mu)
        shrink = inverse(c) if problem.norm_bound else None

        def solve(rhs: np.ndarray) -> np.ndarray:
            for_c, for_u, for_nu = self.split(rhs)
            dc, dnu = inverse(for_c - space.pull(problem.collect(give * for_u))), 0.0
            if shrink is not None:
                dnu = (for_nu + space.pair(c, dc)) / (on_nu + space.pair(c, shrink))
                dc -= dnu * shrink
            du = give * (for_u / p + space.values(dc)[problem.rows])
            for _ in range(2 * isinstance(space, CarefulDictionary)):  # iterative refinement
                extra = inverse(for_c - problem.gradient(space, dc, du) - on_c * dc)
                dc, du = dc + extra, du + give * space.values(extra)[problem.rows]
            return np.concatenate([dc, du, [dnu]])

        return solve

    def certify(self, x: np.ndarray) -> Solution:
        """Bound the objective's excess over the optimum by weak duality."""
        problem, space, (c, u, nu) = self.problem, self.space, self.split(x)
        gap, mu = 0.0, 2 * problem.lam + nu
        if bound := problem.norm_bound:
            norm = space.norm(c)
            c = c * (bound / max(norm, bound))
            gap += nu * max(bound**2 - norm**2, 0) / 2
        values = space.values(c)
        f, g = values[problem.rows], problem.gradient(space, c, u) + nu * c
        slope = problem.loss.slope(problem.y, f)
        gap += problem.p @ np.abs((slope - u) * (f - problem.y - self.q * (slope + u) / 2))
        if isinstance(space, CarefulDictionary) and mu and problem.coef_bound:
            # Strong convexity pays for any part K v of the gradient, at |v|² / (2 mu).
            free, v = np.abs(c) < 0.999 * problem.coef_bound, np.zeros_like(c)
            ridge = 1e-13 * space.spans[free] ** 2
            v[free] = Cholesky(lambda: plus_diagonal(submatrix(space.span.gram, free), ridge))(
                g[free]
            )
            gap, g = gap + space.norm(v) ** 2 / (2 * mu), g - space.metric(v)
        if isinstance(space, Features):
            # Dual equalities that hold to nine digits count at the size of their coordinate.
            terms = problem.loss.lipschitz * problem.p @ space.lengths[problem.rows] * space.spans
            met = np.abs(g) <= 1e-9 * terms
            if problem.coef_bound:
                room = problem.coef_bound + np.sign(g) * c
                gap += np.abs(g) @ np.where(met, np.minimum(room, np.abs(c)), room)
                g = 0 * g
            elif mu * np.abs(g) @ np.abs(c) <= g @ g / 2 and met.all():
                gap += np.abs(g) @ np.abs(c)
                g = 0 * g
        if g.any():
            gap += space.norm(g) ** 2 / (2 * mu) if mu else np.inf
        objective = problem.objective(space, c, f)
        noise = ROUNDING * (problem.p @ space.lengths[problem.rows]) * (space.spans @ np.abs(c))
        allowed = problem.tol * problem.baseline + problem.loss.lipschitz * noise
        return Solution(c, values, objective, nu, min(float(gap), objective), allowed)

    def shortcut(self, gram: np.ndarray) -> Solution | None:
        """Without a constraint the dual is a box-bounded quadratic, often solved by a few swaps."""
        problem, rows = self.problem, self.problem.rows
        per_slope = -problem.p / (2 * problem.lam)
        hi, lo = per_slope * self.slopes
        a = swap_active_sets(
            gram[rows].take(rows, axis=1), -problem.y, lo, hi, problem.y < 0, problem.y > 0
        )
        return (
            None
            if a is None
            else self.certify(
                np.r_[
                    problem.collect(a), np.select([a == hi, a == lo], self.slopes, a / per_slope), 0
                ]
            )
        )

    def solve(self) -> Solution:
        problem, size = self.problem, len(self.space.spans)
        box, ball = problem.coef_bound or np.inf, problem.norm_bound
        # Gross outliers must not loosen the aim, so it follows the typical loss at f = 0.
        losses = problem.loss.value(problem.y, np.zeros_like(problem.y))
        aim = problem.aim * min(problem.baseline, np.median(losses) or np.inf)
        if isinstance(self.space, Gram) and not (ball or self.q):
            quick = self.shortcut(self.space.gram)
            if quick and quick.error <= aim:
                return quick
        scale = problem.baseline or 1.0
        nu = scale / ball**2 if ball else 0
        path = central_path(
            np.concatenate([np.zeros(size), self.slopes.mean(axis=0), [nu]]),
            np.concatenate([np.full(size, -box), self.slopes[0], [0 if ball else -np.inf]]),
            np.concatenate([np.full(size, box), self.slopes[1], [np.inf]]),
            scale * np.concatenate([np.full(size, 1 / size), problem.p, [0.5]]),
            self.field,
            self.linearise,
        )
        best, stalled = self.certify(next(path)[0]), 0
        while best.error > aim and (iterate := next(path, None)):
            x, level = iterate
            if level > 1e-4:
                continue
            candidate = self.certify(x)
            stalled = 0 if candidate.error < best.error / 2 else stalled + 1
            best = min(best, candidate, key=lambda solution: solution.error)
            patience = 3 if level > 1e-12 else 1  # later, rounding errors only grow
            if stalled >= patience and (best.error <= 1e-2 * best.allowed or level < 1e-30):
                break
        return best
