"""Run the solver until the certificate holds, and make the solution's zeros exact."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from bdrlib.linear import orthant
from bdrlib.linear.certificate import Minorant, lower_bound
from bdrlib.linear.newton import Iterate, Newton
from bdrlib.linear.problem import Problem, constant_model
from bdrlib.linear.risk import Transport
from bdrlib.linear.transport import coefficient_width
from bdrlib.linear.working_set import candidates

_thread_pools = cache(ThreadpoolController)
_BREAKDOWNS = (FloatingPointError, np.linalg.LinAlgError)


class Solution(NamedTuple):
    """A model, its scores and objective, a lower bound on the optimum, and that bound's slopes."""

    theta: np.ndarray
    scores: np.ndarray
    objective: float
    bound: float = 0.0
    slopes: np.ndarray | None = None


def tolerance(problem: Problem, tol: float) -> float:
    """``tol`` times a number that is at most the best constant model's objective."""
    theta, loss = constant_model(problem)
    if isinstance(ball := problem.ball, Transport) and (ball.floor or ball.lift or loss < 1e-12):
        # What the adversary adds to a constant's loss must neither swamp it nor round it away.
        loss = max(loss, 1e-2 * min(_evaluated(problem, t).objective for t in (theta, 0 * theta)))
    return tol * loss if loss > 1e-14 else 0.0


def solve(problem: Problem, tol: float, start: Iterate | None = None) -> Solution:
    """A solution certified to ``tol``. Raises ``RuntimeError`` if there is none to be had."""
    allowed, bound, least_gap = tolerance(problem, tol), 0.0, np.inf
    if allowed == 0:  # a constant fits the data exactly
        return _evaluated(problem, constant_model(problem)[0])
    n, d = problem.design.X.shape
    # Below this size, threads spend longer waiting for each other than working.
    threads = _thread_pools().limit(limits=1 if n * min(d, 1000) ** 2 < 3e10 else None)
    with threads, np.errstate(all="ignore"):  # a trial step may overflow, and is then shortened
        for theta, minorant, newton in _attempts(problem, allowed, start):
            found = _evaluated(problem, theta)
            bound = max(bound, lower_bound(problem, theta, minorant))
            least_gap = min(least_gap, found.objective - bound)
            if found.objective - bound <= allowed:
                sparser = (
                    _evaluated(problem, t) for t in _snapped(problem, theta, newton, allowed)
                )
                found = next((s for s in sparser if s.objective - bound <= allowed), found)
                return found._replace(bound=bound, slopes=minorant.slopes)
    raise RuntimeError(
        f"The fit could not be certified to tol={tol:g} (best relative gap: "
        f"{tol * least_gap / allowed:.1e}). Standardise the features, or raise tol or ridge."
    )


def _evaluated(problem: Problem, theta: np.ndarray) -> Solution:
    scores = (
        problem.design.scores(theta) if theta[:-1].any() else np.full(len(problem.y), theta[-1])
    )
    return Solution(theta, scores, problem.objective(theta, scores))


def _attempts(
    problem: Problem, allowed: float, start: Iterate | None
) -> Iterator[tuple[np.ndarray, Minorant, Newton | None]]:
    """Models with their dual points, from the fastest method that applies to the surest."""
    if orthant.applies(problem):
        theta = start.theta if start else constant_model(problem)[0]
        with suppress(*_BREAKDOWNS):
            yield from ((*found, None) for found in orthant.descend(problem, allowed, theta))
    for first in (None,) if start is None else (start, None):
        with suppress(*_BREAKDOWNS):
            for theta, newton in _candidates(problem, allowed, first):
                yield theta, newton.minorant(), newton


def _candidates(
    problem: Problem, allowed: float, start: Iterate | None
) -> Iterator[tuple[np.ndarray, Newton]]:
    """The solver's candidates. With many more features than rows, it works in the rows' span."""
    design, ball = problem.design, problem.ball
    n, d = design.X.shape
    if d <= max(2 * n, 200) or (isinstance(ball, Transport) and ball.order != 2):
        yield from (
            (newton.iterate().theta, newton) for newton in candidates(problem, allowed, start)
        )
        return
    rows, basis = design.row_space
    for newton in candidates(replace(problem, design=rows), allowed, None):
        theta = newton.iterate().theta
        yield np.append(design.gradient(basis @ theta[:-1])[:-1], theta[-1]), newton


def _snapped(
    problem: Problem, theta: np.ndarray, newton: Newton | None, allowed: float
) -> Iterator[np.ndarray]:
    """Versions of ``theta`` without the coefficients that only the smoothing keeps from zero."""
    sizes = np.abs(theta[:-1])
    negligible = sizes * problem.design.scale < 1e-2
    if negligible.all():
        for intercept in (0.0, constant_model(problem)[0][-1], theta[-1]):
            yield np.append(0 * sizes, intercept)
    if newton and isinstance(problem.ball, Transport) and problem.ball.order == 1:
        slack = negligible & (sizes < 15 * newton.mu * coefficient_width(problem, newton.share))
        if sizes[slack].any():
            yield np.where(np.append(slack, False), 0.0, theta)
            with suppress(*_BREAKDOWNS):  # the others must make up for them
                rest = newton.restricted(np.flatnonzero(~slack))
                for _ in range(2):
                    rest.step()
                    yield rest.iterate().theta
                for aim in (allowed, allowed / 10):
                    rest.approach(aim, 30)
                    yield rest.iterate().theta
