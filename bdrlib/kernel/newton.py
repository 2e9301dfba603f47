"""Newton's method for smooth losses: minimise a quadratic model over the feasible set, repeat."""

import numpy as np

from bdrlib.kernel.interior import box_step
from bdrlib.kernel.problem import ROUNDING, Problem, Solution
from bdrlib.kernel.spaces import Dictionary, Gram, Space
from bdrlib.losses import Logistic, SmoothLoss, Squared


def descend(
    problem: Problem, space: Space, c: np.ndarray | None, guess: np.ndarray | None, max_steps: int
) -> Solution:
    """Descend from the feasible point ``c``, or from zero, to a solution of (4.28).

    Under a box, the bounds that ``guess`` reaches are tried first as the active ones.
    """
    loss, y, p = problem.loss, problem.y, problem.p
    assert isinstance(loss, SmoothLoss)
    lengths = space.lengths[problem.rows]
    scale = p @ (np.abs(loss.slope(y, np.zeros_like(y))) * lengths)
    damping, c = (1.0, np.zeros(len(space.spans))) if c is None else (1e-9, c)
    values = space.values(c) if c.any() else np.zeros(len(space.lengths))
    objective = problem.objective(space, c, values[problem.rows])
    promised, nu, least, stalled = np.inf, 0.0, np.inf, 0
    # Many systems of a large, well-conditioned problem are cheaper solved than factorised.
    iterative = len(c) >= 400 and not problem.norm_bound
    last = problem.aim / 3 if isinstance(loss, Squared) else 0.0
    for steps_left in range(max_steps, -1, -1):
        f = values[problem.rows]
        slope, curvature = loss.slope(y, f), loss.curvature(y, f)
        g = problem.gradient(space, c, slope)
        residual, multiplier = _residual(problem, space, c, g, scale)
        size = space.spans @ np.abs(c)
        blur = ROUNDING * (lengths * size + np.abs(f))  # the rounding error of f
        floor = p @ (np.abs(curvature) * blur * lengths) + ROUNDING * 2 * problem.lam * size
        noise = p @ (np.abs(slope) * blur) + ROUNDING * (objective + problem.lam * size**2)
        # A small residual says little about a flat problem, so little must be left to gain too.
        small = problem.aim * problem.baseline + noise
        settled = residual**2 <= 4 * problem.lam * small or promised <= small
        stalled = stalled + 1 if residual > least / 2 and promised <= small else 0
        least, allowed = min(least, residual), problem.tol * scale + floor
        done = residual <= problem.aim * scale or (stalled >= 2 and residual <= allowed)
        if (settled and done) or not steps_left or stalled > 20:
            break
        # Damping blends in the curvature of a quadratic that lies above the loss everywhere.
        above = _majorising_curvature(loss, y, f)
        d = problem.collect(p * (curvature + damping * (above - curvature)))
        try:
            if isinstance(space, Dictionary) and (box := problem.coef_bound):
                room, towards = np.stack([-box - c, box - c]), (c if guess is None else guess) - c
                step, guess = box_step(space, d, 2 * problem.lam, g, room, towards), None
            elif (
                iterative
                and (found := space.iterate(d, 2 * problem.lam, g, last)) is not None
                and space.pair(g, found) > 0
            ):
                step = -found
            else:
                iterative = False
                step, nu = _model_step(problem, space, c, g, d, nu)
            promised = -float(space.pair(g, step))
        except np.linalg.LinAlgError:
            promised = -np.inf
        if not promised >= -small:  # only a non-convex loss can point uphill
            damping, promised = min(1.0, 10 * damping + 0.1), np.inf
            continue
        for length in 0.25 ** np.arange(20):
            trial = c + length * step
            trial_values = space.values(trial)
            reached = problem.objective(space, trial, trial_values[problem.rows])
            if reached <= objective - 1e-4 * length * promised + noise:
                c, values, objective = trial, trial_values, reached
                break
        if length < 1:
            damping = min(1.0, 2 * damping / length or 0.01)
        else:  # a Gram system needs no damping, and is smaller without it
            damping = 0.0 if isinstance(space, Gram) else damping / 20
    if problem.coef_bound:
        c = np.clip(c, -problem.coef_bound, problem.coef_bound)
    return Solution(c, values, objective, multiplier, residual, allowed if steps_left else -np.inf)


def _majorising_curvature(loss: SmoothLoss, y: np.ndarray, f: np.ndarray) -> np.ndarray:
    """The secant of the slope from the point about which the loss, less a line, is even."""
    centre = np.zeros_like(y) if isinstance(loss, Logistic) else y
    rise, run = loss.slope(y, f) - loss.slope(y, centre), f - centre
    return np.divide(
        rise,
        run,
        out=loss.curvature(y, centre),
        where=np.abs(rise) > 1e-9 * np.abs(loss.slope(y, centre)),
    )


def _residual(
    problem: Problem, space: Space, c: np.ndarray, g: np.ndarray, scale: float
) -> tuple[float, float]:
    """The residual of (4.28), and the multiplier of a norm bound."""
    if bound := problem.coef_bound:
        slopes = np.abs(g) / np.where(space.spans > 0, space.spans, 1)
        return float(np.minimum(slopes, scale * np.abs(1 + np.sign(g) * c / bound)).max()), 0.0
    nu = 0.0
    if problem.norm_bound and (norm := space.norm(c)) >= problem.norm_bound * (1 - 1e-8):
        nu = max(0.0, -float(space.pair(g, c)) / norm**2)
    return space.norm(g + nu * c), nu


def _model_step(
    problem: Problem, space: Space, c: np.ndarray, g: np.ndarray, d: np.ndarray, nu: float
) -> tuple[np.ndarray, float]:
    """The step that minimises the model within any norm bound, and that bound's multiplier."""
    mu, bound = 2 * problem.lam, problem.norm_bound
    if not bound:
        return -space.solver(d, mu)(g), 0.0
    for _ in range(100):
        # Moré and Sorensen: 1 / norm is concave in nu, and nearly linear.
        solve = space.solver(d, mu + nu)
        target = c - solve(g + nu * c)
        norm = space.norm(target)
        if nu == 0 and norm <= bound:
            return target - c, nu
        shrink = solve(target)
        rate = space.pair(target, shrink)
        if not rate > 0:
            raise np.linalg.LinAlgError("The Hessian is not positive semidefinite.")
        change = max(-nu, (norm / bound - 1) * norm**2 / rate)
        nu += change
        if abs(norm / bound - 1) < 1e-4 and nu > 0:
            target -= change * shrink
            break
    return target * (bound / space.norm(target)) - c, nu
