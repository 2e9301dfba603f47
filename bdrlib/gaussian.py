"""BDR least squares from a second-moment matrix (Wang et al., Section III)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm
from numpy.typing import ArrayLike
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpocon, dpotrf
from scipy.optimize import brentq
from sklearn.utils import check_array

from bdrlib.algebra import plus_diagonal

_EPS = np.finfo(float).eps
_INPUT_ROUNDING = 1e-5  # lets through a covariance that was computed in float32
_RESOLVED = 1e-8  # a smaller share of variance is too near rounding for the normal equations
_POWERS = np.arange(12)

_Solution = tuple[np.ndarray, float, np.ndarray, float]  # u, s, covariance @ u, and the ridge


class GaussianFit(NamedTuple):
    """The solution of :func:`gaussian_regression`.

    Attributes
    ----------
    coef : ndarray of shape (d,)
        The coefficients.
    objective : float
        Their BDR cost.
    worst_covariance : ndarray of shape (d + 1, d + 1)
        A covariance in the ball under which these coefficients cost the most.
    ridge : float
        The penalty at which ridge regression has the same coefficients.
    """

    coef: np.ndarray
    objective: float
    worst_covariance: np.ndarray
    ridge: float


def gaussian_regression(covariance: ArrayLike, radius: float, beta: float = 0.5) -> GaussianFit:
    """BDR regression for ``(x, y) ~ N(0, covariance)`` in an order-2 Wasserstein ball.

    With ``u = (w, -1)`` and ``s**2 = u @ covariance @ u``, this minimises
    ``beta * (s + radius * |u|)**2 + (1 - beta) * s**2``. The ball moves features and target
    under one Euclidean norm. Among several minimisers the shortest is returned.

    Parameters
    ----------
    covariance : array-like of shape (d + 1, d + 1)
        Symmetric and positive semidefinite, with the target last.
    radius : float
        The radius of the ball, at least 0.
    beta : float
        The weight of the worst case, in [0, 1].

    Examples
    --------
    >>> fit = gaussian_regression([[1, 1], [1, 2]], radius=0.5, beta=0.5)
    >>> fit.coef.round(4), round(fit.objective, 4)
    (array([0.8024]), 1.898)
    """
    if not 0 <= radius < np.inf:
        raise ValueError(f"radius must be finite and at least 0; got {radius!r}.")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be in [0, 1]; got {beta!r}.")
    moments = check_array(covariance, dtype=float, input_name="covariance")
    if moments.shape[0] != moments.shape[1] or len(moments) < 2:
        raise ValueError(f"covariance must be square, 2 x 2 or larger; got {moments.shape}.")
    spread = np.sqrt(np.abs(moments.diagonal()))
    scale = np.where(spread > 0, spread, 1)
    correlation = moments / scale
    correlation /= scale[:, None]
    factor = _cholesky(correlation, 0)
    if (correlation - correlation.T).max() > _INPUT_ROUNDING or (
        factor is None and _cholesky(correlation, _INPUT_ROUNDING) is None
    ):
        raise ValueError("covariance must be symmetric and positive semidefinite.")

    # The optimum is a ridge solution whose penalty is this function of its own ratio s / |u|.
    def penalty(ratio: float) -> float:
        return beta * radius * ratio * (ratio + radius) / (ratio + beta * radius)

    found = _by_cholesky(correlation, scale, factor, penalty)
    u, s, pull, ridge = found or _by_svd(correlation, spread, penalty)
    length = norm(u)
    objective = beta * (s + radius * length) ** 2 + (1 - beta) * s**2
    # The worst case stretches each draw along u, in proportion to its residual.
    shift = radius * u / length
    half = np.outer(shift / 2 + (pull / s if s > 0 else 0), shift)
    half += moments / 2
    return GaussianFit(u[:-1], float(objective), half + half.T, float(ridge))


def _cholesky(matrix: np.ndarray, shift: np.ndarray | float) -> np.ndarray | None:
    """The lower factor after adding to the diagonal, or ``None`` unless that is definite."""
    shifted = plus_diagonal(matrix.copy(), shift)
    factor, failed = dpotrf(shifted.T, lower=True, clean=False, overwrite_a=True)
    return None if failed else factor


@np.errstate(all="ignore")  # an overflow fails the tests of convergence
def _by_cholesky(
    correlation: np.ndarray,
    scale: np.ndarray,
    factor: np.ndarray | None,
    penalty: Callable[[float], float],
) -> _Solution | None:
    """Secant steps on the log of the ratio; ``None`` where rounding could sway the answer.

    One factorisation gives a power series for the solutions at all the ridges near its own.
    """

    def series(factor: np.ndarray) -> np.ndarray:
        terms = [dtrsv(factor, -factor[-1, -1] * last, lower=True, trans=True)]
        for _ in _POWERS[1:]:
            halfway = dtrsv(factor, terms[-1] * stiffness, lower=True)
            halfway[-1] = 0  # the target's coefficient stays at -1
            terms.append(dtrsv(factor, halfway, lower=True, trans=True))
        return np.array(terms)

    stiffness, last = scale**-2, np.arange(len(scale)) == len(scale) - 1
    terms, ratio = None, scale[-1]
    if factor is not None:  # start from least squares
        terms = series(factor)
        ratio = factor[-1, -1] / norm(terms[0] / scale)
    centre, step, previous = 0.0, 0.0, np.inf
    for _ in range(20):
        ridge = penalty(ratio)
        powers = (centre - ridge) ** _POWERS
        if terms is None or not norm(powers[-1] * terms[-1]) <= 1e-12 * norm(terms[0, :-1]):
            # The target's own pivot is not used, and must not be the one to fail.
            if (factor := _cholesky(correlation, ridge * stiffness + last)) is None:
                return None
            terms, centre, powers = series(factor), ridge, 0.0**_POWERS
        v = powers @ terms
        u, pull = v / scale, correlation @ v
        if not (variance := v @ pull) > _RESOLVED * (v @ v):
            return None
        mismatch = np.log(variance / (u @ u) / ratio**2) / 2
        if abs(mismatch) < 1e-13 + 8 * _EPS * (v @ v) / variance:
            left = norm((pull + ridge * stiffness * v)[:-1])  # of the ridge's normal equations
            if not left <= 1e-10 * norm(v) or dpocon(factor, 1, "L")[0] < _RESOLVED:
                return None
            return u / -u[-1], np.sqrt(variance) * scale[-1], pull * scale * scale[-1], ridge
        # The mismatch falls as the log of the ratio rises, but never faster than it.
        step = mismatch * min(max(step / (previous - mismatch), 1), 20)
        step = min(step, np.log(scale[-1] / ratio))  # zero coefficients have the largest ratio
        ratio, previous = ratio * np.exp(step), mismatch
    return None


def _by_svd(
    correlation: np.ndarray, spread: np.ndarray, penalty: Callable[[float], float]
) -> _Solution:
    """Drops the directions that hold only rounding, so exact fits and ties come out exactly."""
    values, vectors = np.linalg.eigh(correlation)
    kept = values > 10 * len(values) * _EPS * values[-1]
    root = (vectors[:, kept] * np.sqrt(values[kept])).T * spread
    features, target = root[:, :-1], root[:, -1]
    left, spectrum, right = np.linalg.svd(features, full_matrices=False)
    rank = len(spectrum)
    if 0 < len(root) <= features.shape[1]:  # the covariance is singular
        lengths = np.maximum(norm(features, axis=0), np.finfo(float).tiny)
        rank = np.linalg.matrix_rank(features / lengths, tol=np.sqrt(_EPS))
    spectrum, right, projection = spectrum[:rank], right[:rank], target @ left[:, :rank]

    def direction(ridge: float) -> np.ndarray:
        return np.append((spectrum * projection / (spectrum**2 + ridge)) @ right, -1)

    unexplained = norm(target - left[:, :rank] @ projection)

    def mismatch(log_ratio: float) -> float:
        ridge = penalty(np.exp(log_ratio))
        s = np.hypot(unexplained, norm(projection * ridge / (spectrum**2 + ridge)))
        return np.log(s / norm(direction(ridge))) - log_ratio

    ridge = 0.0
    if penalty(1) > 0 and target.any():
        high = np.log(2 * norm(target))
        low = high + 3 * np.log(_EPS)
        if mismatch(low) > 0:  # otherwise the optimum is an exact fit
            ridge = penalty(np.exp(brentq(mismatch, low, high, xtol=1e-13)))

    residual = root @ (u := direction(ridge))
    return u, float(norm(residual)), residual @ root, ridge
