"""BDR objectives for your own CVXPY model.

The two objectives come as an expression and a list of constraints. Add your own to either, and
pass them to :func:`minimise` or to a CVXPY problem. The expression holds dual variables, so it
equals the BDR cost only once minimised; it may also be bounded above in a constraint.
"""

from collections.abc import Sequence
from typing import Any

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from bdrlib.balls import KL, ChiSquare, CVaR, DivergenceBall, ReverseKL, TotalVariation, Wasserstein
from bdrlib.conic import solve
from bdrlib.samples import check_no_gaps, check_weights

Formulation = tuple[cp.Expression, list[cp.Constraint]]


def minimise(objective: cp.Expression, constraints: Sequence[cp.Constraint] = ()) -> float:
    """Return the minimum and leave the solution in the variables, or raise ``SolverError``.

    This calls Clarabel, estimates the error from the residuals, and rescales and recentres the
    problem where that is needed. The value is accurate to about 1e-5 of itself; one that is too
    near zero for that, to 1e-8 of the size that the data gives the losses. A cost that falls for
    ever as slowly as ``-log(x)`` is not seen to be unbounded.

    Examples
    --------
    >>> w = cp.Variable()
    >>> print(f"{minimise(cp.abs(w - 3), [w <= 1]):.3f}")
    2.000
    """
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    if problem.variables():
        solve(problem)
    elif problem.solve() == np.inf:
        raise cp.SolverError("No optimum was found: the constraints are infeasible.")
    return np.asarray(problem.value).item()


def divergence_objective(
    losses: cp.Expression,
    ball: DivergenceBall,
    beta: float = 0.5,
    sample_weight: ArrayLike | None = None,
) -> Formulation:
    """``beta * (worst-case mean loss) + (1 - beta) * (mean loss)`` under a divergence ball.

    This is Corollary 1 of Wang et al., with the inner maximum replaced by its dual.

    Parameters
    ----------
    losses : cvxpy.Expression of shape (n,)
        The loss of each sample, convex in your variables.
    ball : KL, ReverseKL, ChiSquare, TotalVariation or CVaR
        The ball around the sample.
    beta : float
        The weight of the worst case, in [0, 1]. For a ball around a prior sample, pass that
        sample's losses with ``beta=1`` and mix in the mean loss of the data yourself.
    sample_weight : array-like of shape (n,), optional
        Non-negative weights. A sample of weight 0 is ignored.

    Returns
    -------
    objective : cvxpy.Expression
    constraints : list of cvxpy.Constraint

    Examples
    --------
    >>> w = cp.Variable()
    >>> losses = cp.square(w - np.array([0, 1, 2, 5]))
    >>> objective, constraints = divergence_objective(losses, KL(0.2), beta=1)
    >>> cost = minimise(objective, constraints)
    >>> print(f"{w.value:.2f}")
    2.44
    """
    if not isinstance(ball, DivergenceBall):
        raise TypeError(f"ball must be a divergence ball, such as KL(0.1); got {ball!r}.")
    _check_settings(ball, beta)
    if getattr(losses, "shape", None) == ():
        raise ValueError("losses must be a vector with one loss per sample, not their sum or mean.")
    losses = _vector(losses, "losses")
    if not losses.is_convex():
        raise ValueError("losses must be convex by CVXPY's rules of composition.")
    kept, p = _centre(sample_weight, losses.size)
    if beta * ball.radius == 0:
        return p @ losses[kept], []
    # One epigraph serves both terms, so that CVXPY expands the user's loss only once.
    bound = cp.Variable(len(p))
    worst, constraints = _divergence_dual(bound, p, ball)
    return beta * worst + (1 - beta) * (p @ bound), [losses[kept] <= bound, *constraints]


def _divergence_dual(h: cp.Variable, p: np.ndarray, ball: DivergenceBall) -> Formulation:
    """The largest ``q @ h`` over the ball around ``p``, as a minimum."""
    radius, level, z = ball.radius, cp.Variable(), cp.Variable(len(p))
    # Once the ball holds every point mass, the multiplier is 0: a corner where solvers stall.
    farthest = (np.arange(len(p)) == p.argmin()).astype(float)
    if ball.divergence(farthest, p) <= radius:
        return level, [h <= level]
    price = cp.Variable(nonneg=True)
    prices, excess = price * np.ones(len(p)), [z >= 0, z >= h - level]
    match ball:
        case KL():
            return level + radius * price, [cp.ExpCone(h - level, prices, z), p @ z <= price]
        case ReverseKL():
            return level + (radius - 1) * price + p @ z, [cp.ExpCone(-z, prices, level - h)]
        case ChiSquare():
            return level + cp.norm(cp.multiply(np.sqrt((1 + radius) * p), z)), excess
        case TotalVariation():
            return level + radius * price + p @ z, [*excess, z <= price]
        case CVaR():
            return level + p @ z / (1 - radius), excess
    raise TypeError(f"No dual is known for {ball!r}.")


def wasserstein_objective(
    pieces: Sequence[tuple[Any, Any]],
    samples: ArrayLike,
    ball: Wasserstein,
    beta: float = 0.5,
    sample_weight: ArrayLike | None = None,
    support: tuple[ArrayLike, ArrayLike] | None = None,
) -> Formulation:
    """The BDR cost of a maximum of affine losses under an order-1 Wasserstein ball.

    The loss of a sample ``xi`` is ``max(slope @ xi + offset for slope, offset in pieces)``.
    This is Corollary 2 of Wang et al. through the dual (26), which is exact whether or not
    the worst case has ``n`` atoms.

    Parameters
    ----------
    pieces : sequence of (slope, offset)
        Each slope has shape (d,) and is affine in your variables. Each offset is convex in
        them: a scalar, or of shape (n,) to bring in a label that the ball may not move.
    samples : array-like of shape (n, d), or (n,) when d is 1
        The centre of the ball. Every column can move, at a cost given by ``ball.norm``.
    ball : Wasserstein
        The ball, with no finite ``label_cost``.
    beta, sample_weight
        As in :func:`divergence_objective`.
    support : (C, c), of shapes (m, d) and (m,), optional
        Mass stays where ``C @ xi <= c``. By default it may go anywhere.

    Returns
    -------
    objective : cvxpy.Expression
    constraints : list of cvxpy.Constraint

    Examples
    --------
    The worst mean of ``max(xi - 1, 0)`` on [0, 2], around one sample at 0:

    >>> objective, constraints = wasserstein_objective(
    ...     [(1, -1), (0, 0)], [0], Wasserstein(0.5), beta=1, support=([[1], [-1]], [2, 0])
    ... )
    >>> print(f"{minimise(objective, constraints):.3f}")
    0.250
    """
    if not isinstance(ball, Wasserstein):
        raise TypeError(f"ball must be a Wasserstein ball; got {ball!r}.")
    _check_settings(ball, beta)
    if ball.label_cost not in (np.inf, "joint"):
        raise ValueError("label_cost must be left out: rescale the label's column instead.")
    check_no_gaps(samples, "samples")
    points = check_array(samples, dtype=float, ensure_2d=False, input_name="samples")
    points = points.reshape(len(points), -1)
    (n, d), (kept, p) = points.shape, _centre(sample_weight, len(points))
    points = points[kept]
    if support is not None:
        walls, room = _room(points, *support)
    if len(pieces) == 0:
        raise ValueError("pieces is empty: give at least one (slope, offset).")

    nominal, worst, price = cp.Variable(len(p)), cp.Variable(len(p)), cp.Variable()
    dual_norm: Any = ball.dual_norm
    sample_side, ball_side = [], []
    for given_slope, given_offset in pieces:
        slope, offset = _vector(given_slope, "slope"), _vector(given_offset, "offset")
        if slope.size != d or offset.size not in (1, n):
            raise ValueError(
                f"A slope needs {d} entries and an offset 1 or {n}; "
                f"got {slope.size} and {offset.size}."
            )
        if not (slope.is_affine() and offset.is_convex()):
            raise ValueError("Each slope must be affine, and each offset convex.")
        loss = points @ slope + (offset[kept] if offset.size > 1 else offset[0])
        sample_side.append(loss <= nominal)
        if support is None:
            ball_side.append(cp.norm(slope, dual_norm) <= price)
            continue
        push = cp.Variable(room.shape, nonneg=True)  # each wall's reaction on each sample
        free_slope = push @ walls - cp.outer(np.ones(len(p)), slope)
        ball_side.append(loss + cp.sum(cp.multiply(push, room), axis=1) <= worst)
        ball_side.append(cp.norm(free_slope, dual_norm, axis=1) <= price)

    if beta * ball.radius == 0:
        return p @ nominal, sample_side
    if support is None:
        return p @ nominal + beta * ball.radius * price, sample_side + ball_side
    robust = ball.radius * price + p @ worst
    if beta == 1:
        return robust, ball_side
    return beta * robust + (1 - beta) * (p @ nominal), sample_side + ball_side


def _check_settings(ball: DivergenceBall | Wasserstein, beta: float) -> None:
    ball.validate()
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be in [0, 1]; got {beta!r}.")


def _centre(sample_weight: ArrayLike | None, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of positive weight, and their probabilities."""
    weights = check_weights(sample_weight, n)
    kept = np.flatnonzero(weights)
    return kept, weights[kept] / weights.sum()


def _room(points: np.ndarray, matrix: ArrayLike, bounds: ArrayLike) -> tuple[np.ndarray, ...]:
    """The walls of the support, with unit normals, and each point's distance to each."""
    walls = check_array(matrix, dtype=float, input_name="support")
    limits = check_array(np.ravel(bounds), dtype=float, ensure_2d=False, input_name="support")
    if walls.shape != (len(limits), points.shape[1]):
        expected = (len(limits), points.shape[1])
        raise ValueError(f"The support's matrix must have shape {expected}; got {walls.shape}.")
    room = limits - points @ walls.T
    # Samples on a wall may be a float32 rounding outside it.
    outside = (room < -1e-6 * (np.abs(points) @ np.abs(walls.T))).any(axis=1)
    if outside.any():
        raise ValueError(f"The sample {points[outside.argmax()]} lies outside the support.")
    length = np.linalg.norm(walls, axis=1)
    length[length == 0] = 1
    return walls / length[:, None], np.maximum(room, 0) / length


def _vector(value: Any, name: str) -> cp.Expression:
    """A scalar, vector, column or list of scalar expressions as a one-dimensional expression."""
    if isinstance(value, list | tuple) and any(isinstance(v, cp.Expression) for v in value):
        value = cp.hstack(value)
    if not isinstance(value, cp.Expression):
        value = cp.Constant(np.asarray(value, dtype=float))
    if value.size == 0 or value.size != max(value.shape, default=1):
        raise ValueError(f"{name} must be a non-empty vector, not of shape {value.shape}.")
    if not all(np.isfinite(abs(constant.value).sum()) for constant in value.constants()):
        raise ValueError(f"{name} contains NaN or infinity.")
    return cp.reshape(value, (value.size,), order="C")
