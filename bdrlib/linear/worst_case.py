"""A distribution in the ball on which a given linear model does worst."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy import sparse

from bdrlib.balls import Ball, DivergenceBall, Wasserstein
from bdrlib.linear.risk import Transport, worst_mean_loss
from bdrlib.losses import Hinge, Logistic, Loss, Squared
from bdrlib.samples import Matrix, check_memory

_SLIVER = 1e-6  # the share of a row that is sent far away when no worst case exists


@dataclass(frozen=True)
class WorstCase:
    """A weighted sample in the ball, whose mean loss is ``value - shortfall``.

    Attributes
    ----------
    X, y, weights : arrays
        The atoms and their probabilities. Around a DataFrame, ``X`` is a DataFrame.
    source : array of int
        The row of the given sample that each atom came from.
    value : float
        The supremum of the mean loss over the ball.
    moves : array of shape (d,), or a Series around a DataFrame
        How far each feature is moved, on average over the atoms' probabilities.
    shortfall : float
        Zero, unless no distribution attains the supremum. That happens in a Wasserstein ball
        when the loss reaches its steepest slope only in the limit.
    """

    X: Matrix
    y: np.ndarray
    weights: np.ndarray
    source: np.ndarray
    value: float
    moves: np.ndarray
    shortfall: float = 0.0


def worst_case(
    loss: Loss, ball: Ball, w: np.ndarray, X: Matrix, y: np.ndarray, f: np.ndarray, p: np.ndarray
) -> WorstCase:
    """The worst case around the sample ``(X, y, p)``, for coefficients ``w`` with scores ``f``."""
    rows, unmoved = np.arange(len(y)), np.zeros(len(w))
    if isinstance(ball, DivergenceBall):
        losses = loss.value(y, f)
        q = ball.worst_case_weights(losses, p)
        return WorstCase(X.copy(), y.copy(), q, rows, float(q @ losses), unmoved)
    transport = Transport.of(cast(Wasserstein, ball), loss)
    value = worst_mean_loss(loss, transport, w, y, f, p)
    step = _steepest_step(np.append(w, transport.lift), transport.order)[:-1]
    shortfall = 0.0
    if isinstance(loss, Hinge | Logistic):
        rows, y, p, budget = _flip(loss, transport, w, y, f, p)
        carriers = (y * f[rows] <= 1) & (p > 0) & isinstance(loss, Hinge)
        if budget == 0 or not w.any():
            return WorstCase(X[rows], y, p, rows, value, unmoved)
        if carriers.any():
            distances = -y * carriers * budget / p[carriers].sum()
        else:
            nearest = int(np.argmin(np.where(p > 0, y * f[rows], np.inf)))
            rows, y, p = (np.append(array, array[nearest]) for array in (rows, y, p))
            p[[nearest, -1]] *= 1 - _SLIVER, _SLIVER
            distances = np.append(np.zeros(len(p) - 1), -y[-1] * budget / p[-1])
            shortfall = max(value - float(p @ loss.value(y, f[rows] + distances * (w @ step))), 0)
    else:
        residuals = f - y
        distances = np.where(residuals < 0, -transport.radius, transport.radius)
        if isinstance(loss, Squared) and (rmse := np.sqrt(p @ residuals**2)):
            distances = transport.radius * residuals / rmse
        if transport.floor > w @ step:  # moving targets gains more than moving features
            step = np.zeros_like(w)
        y = y - distances * (transport.steepness(w) - w @ step)
    moves = (p @ np.abs(distances)) * np.abs(step)
    return WorstCase(_moved(X[rows], distances, step), y, p, rows, value, moves, shortfall)


def _steepest_step(w: np.ndarray, dual_order: float) -> np.ndarray:
    """A vector of ground norm at most one whose product with ``w`` is the dual norm of ``w``."""
    if dual_order == 2:
        return w / (np.linalg.norm(w) or 1)
    return np.sign(w) * (1 if dual_order == 1 else np.arange(len(w)) == np.abs(w).argmax())


def _flip(
    loss: Loss, ball: Transport, w: np.ndarray, y: np.ndarray, f: np.ndarray, p: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Flip the labels that pay best. Return atoms' rows, labels, weights, and the budget left."""
    rows, y, p = np.arange(len(y)), y.copy(), p.copy()
    rates = (loss.value(-y, f) - loss.value(y, f)) / ball.flip_cost
    tempted = np.flatnonzero((rates > ball.steepness(w)) & (p > 0))
    if not tempted.size:
        return rows, y, p, ball.radius
    tempted = tempted[np.argsort(-rates[tempted], kind="stable")]
    affordable = ball.radius / ball.flip_cost
    whole = tempted[np.cumsum(p[tempted]) <= affordable]
    y[whole] *= -1
    left = max(affordable - p[whole].sum(), 0.0)
    if len(whole) == len(tempted) or left == 0:
        return rows, y, p, left * ball.flip_cost
    split = tempted[len(whole)]
    p[split] -= left
    return np.append(rows, split), np.append(y, -y[split]), np.append(p, left), 0.0


def _moved(X: Matrix, distances: np.ndarray, step: np.ndarray) -> Matrix:
    if isinstance(X, np.ndarray):
        return X + np.outer(distances, step)
    filled = np.count_nonzero(distances) * np.count_nonzero(step)
    check_memory(12.0 * filled, "The moved rows", "Ask for the worst case around fewer rows.")
    return sparse.csr_array(X) + sparse.csr_array(distances[:, None]) @ sparse.csr_array(step[None])
