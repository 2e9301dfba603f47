"""The logistic loss plus a multiple of ``|w|_1``, by Newton's method on the coefficients' signs.

Its only kinks are at zero coefficients, so nothing needs smoothing: while the signs stay as they
are, the penalty is linear. A coefficient that would change sign stops at zero instead.
"""

from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np

from bdrlib import algebra
from bdrlib.linear.certificate import RESIDUAL, Minorant
from bdrlib.linear.design import Design
from bdrlib.linear.problem import Problem
from bdrlib.linear.risk import Transport
from bdrlib.losses import Logistic


def applies(problem: Problem) -> bool:
    ball = problem.ball
    plain = isinstance(ball, Transport) and ball.order == 1 and ball.flip_cost == np.inf
    return plain and isinstance(problem.loss, Logistic)


def descend(
    problem: Problem, goal: float, theta: np.ndarray
) -> Iterator[tuple[np.ndarray, Minorant]]:
    """Yield the model and its tangent whenever it may be within ``goal``. It may give up."""
    design, y, p, loss = problem.design, problem.y, problem.weights, cast(Logistic, problem.loss)
    rate, scale = problem.beta * cast(Transport, problem.ball).radius, np.append(design.scale, 1)
    penalised = np.arange(len(theta)) < len(design.scale)
    rates, ridge = rate * penalised, 2 * problem.ridge * penalised
    room = max(30, 10 * len(y) * len(theta) // (design.X.size + 1))  # sparse features come cheap
    theta, f = theta.copy(), design.scores(theta)
    mean, part, caution = p @ loss.value(y, f), None, 0.03
    for _ in range(50):
        slopes = p * loss.slope(y, f)
        gradient = design.gradient(slopes) + ridge * theta
        used, excess = (theta != 0) | ~penalised, np.abs(gradient) - rates
        signs = np.sign(np.where(used, theta, -gradient)) * penalised
        pull = gradient + rate * signs
        wanted = _most_eager(used, (excess + 0.1 * rate) / scale, room)
        free = used | wanted & (excess > 0)
        settled = np.abs(pull[free]).max() * mean < goal * rate and abs(pull[-1]) < RESIDUAL
        if settled or mean + rates @ np.abs(theta) < goal:  # zero is a lower bound too
            yield theta.copy(), Minorant(mean - slopes @ f, slopes, rate)
        if part is None or not part.suits(free):
            part = _Part(design, wanted)
        if part.sparse is None and len(part.columns) > 2 * len(y) + 100:
            return  # the general method has a cheaper step for so many features
        at, curvatures = part.columns, p * loss.curvature(y, f)
        x, pull, signs, free = theta[at], pull[at], signs[at], free[at]
        size = np.abs(pull / scale[at])[free].max()
        # Damping that fades with the gradient makes collinear features share their weight.
        diagonal = ridge[at] + max(caution * size, 1e-10) * curvatures.sum() * scale[at] ** 2
        if part.sparse is None:
            step = part.exact_step(curvatures, diagonal, pull, free, x, signs)
        else:
            share = min(0.1, max(0.1 * size / rate, 0.1 * RESIDUAL / size))
            if (found := part.sparse.solve(curvatures, diagonal, -pull, share, 1000, free)) is None:
                return
            step = found
        before, length = mean + rates[at] @ np.abs(x) + ridge[at] @ x**2 / 2, 1.0
        while True:
            trial = x + length * step
            trial[signs * trial < 0] = 0
            mean = p @ loss.value(y, f := part.A @ trial)
            after = mean + rates[at] @ np.abs(trial) + ridge[at] @ trial**2 / 2
            if after <= before * (1 + 1e-14) + 1e-4 * min(pull @ (trial - x), 0):
                break
            if (length := length / 2) < 1e-9:
                return
        theta[at], caution = trial, caution / 3 if length == 1 else 4 * caution / length


def _most_eager(used: np.ndarray, eagerness: np.ndarray, room: int) -> np.ndarray:
    """Add to the mask ``used`` up to ``room`` eager features, or as many as it has."""
    eager, room = np.flatnonzero(~used & (eagerness > 0)), max(room, int(np.count_nonzero(used)))
    if len(eager) > room:
        eager = eager[np.argpartition(-eagerness[eager], room)[:room]]
    wanted = used.copy()
    wanted[eager] = True
    return wanted


class _Part:
    """The features in the mask ``held``, and Newton steps in the ``free`` ones among them."""

    def __init__(self, design: Design, held: np.ndarray) -> None:
        self.held, self.columns = held, np.flatnonzero(held)
        self.A = A = design.tall_block(self.columns[:-1])
        self.sparse = None if isinstance(A, np.ndarray) else algebra.SparseSystem(A)

    def suits(self, free: np.ndarray) -> bool:
        return not (free & ~self.held).any() and 2 * int(free.sum()) >= len(self.columns)

    def exact_step(
        self,
        curvatures: np.ndarray,
        diagonal: np.ndarray,
        pull: np.ndarray,
        free: np.ndarray,
        x: np.ndarray,
        signs: np.ndarray,
    ) -> np.ndarray:
        """The best step from ``x`` that keeps the signs or, failing that, one that ignores them."""
        hessian = algebra.plus_diagonal(algebra.weighted_products(self.A, curvatures), diagonal)
        positive, negative = signs > 0, signs < 0
        lo, hi = np.where(positive, -x, -np.inf), np.where(negative, -x, np.inf)
        step = algebra.swap_active_sets(hessian, pull, lo, hi, ~free & positive, ~free & negative)
        if step is None:
            step = np.zeros(len(x))
            step[free] = -algebra.Cholesky(partial(algebra.submatrix, hessian, free))(pull[free])
        return step
