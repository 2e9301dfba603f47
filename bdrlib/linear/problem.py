"""One description of every linear BDR problem, in units that make its numbers about one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from bdrlib.algebra import squared
from bdrlib.balls import Ball, DivergenceBall, Wasserstein
from bdrlib.linear.design import Design, compact
from bdrlib.linear.risk import Transport, worst_mean_loss
from bdrlib.losses import Absolute, Hinge, Logistic, Loss, Squared
from bdrlib.samples import Matrix, merge_rows

Sample = tuple[Matrix, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Problem:
    """Minimise ``worst case around robust + mean under nominal + ridge * |w|**2``.

    ``robust`` and ``nominal`` weight the same rows and sum to beta and 1 - beta. With no ball,
    all the weight is nominal.
    """

    design: Design
    y: np.ndarray
    robust: np.ndarray
    nominal: np.ndarray
    loss: Loss
    ball: Transport | DivergenceBall | None
    ridge: float

    @cached_property
    def beta(self) -> float:
        return float(self.robust.sum())

    @cached_property
    def weights(self) -> np.ndarray:
        return self.robust + self.nominal

    @cached_property
    def centre(self) -> tuple[np.ndarray | slice, np.ndarray]:
        """The rows at the ball's centre, and their probabilities."""
        rows = slice(None) if self.robust.all() else np.flatnonzero(self.robust)
        return rows, self.robust[rows] / self.beta

    def objective(self, theta: np.ndarray, scores: np.ndarray | None = None) -> float:
        w, f = theta[:-1], self.design.scores(theta) if scores is None else scores
        value = self.nominal @ self.loss.value(self.y, f) + self.ridge * w @ w
        if self.ball is not None:
            rows, p = self.centre
            value += self.beta * worst_mean_loss(self.loss, self.ball, w, self.y[rows], f[rows], p)
        return float(value)

    def thinned(self, stride: int) -> "Problem":
        """The same problem on about one row in ``stride``, drawn systematically by weight."""
        draws = len(self.y) // stride
        counts = np.diff(np.floor(np.cumsum(self.weights) * draws + 0.5), prepend=0)
        rows = np.flatnonzero(counts)
        factor = counts[rows] / draws / self.weights[rows]
        return replace(
            self,
            design=replace(self.design, X=self.design.X[rows]),
            y=self.y[rows],
            robust=self.robust[rows] * factor,
            nominal=self.nominal[rows] * factor,
        )


class Standardised:
    """The data and the ball's centre, merged and rescaled once for any number of problems."""

    def __init__(self, data: Sample, prior: Sample | None, loss: Loss, intercept: bool) -> None:
        X, y, self.data_weights = merge_rows(compact(data[0]), *data[1:])
        self.centre_weights = weights = self.data_weights
        if prior is not None:
            X0, y0, p0 = merge_rows(compact(prior[0]), *prior[1:])
            X = compact(sparse.vstack([sparse.csr_array(X), sparse.csr_array(X0)], format="csr"))
            self.centre_weights = np.append(np.zeros(len(y)), p0)
            self.data_weights = np.append(self.data_weights, np.zeros(len(y0)))
            y, weights = np.append(y, y0), (self.centre_weights + self.data_weights) / 2
        self.loss, self.has_prior = loss, prior is not None
        self._standardise_features(X, weights, intercept)
        self.y_origin, self.y_unit = 0.0, 1.0
        if isinstance(loss, Absolute | Squared):
            self.y_origin = _best_constant(loss, y, weights) if intercept else 0.0
            self.y_unit = float(weights @ np.abs(y - self.y_origin)) or 1.0
        self.y = (y - self.y_origin) / self.y_unit
        self.objective_unit = self.y_unit ** (2 if isinstance(loss, Squared) else 1)

    def _standardise_features(self, X: Matrix, weights: np.ndarray, intercept: bool) -> None:
        n, d = X.shape
        self.x_origin = np.zeros(d)
        if isinstance(X, np.ndarray):
            if intercept:
                X -= (first := X[0].copy())  # so that a constant column becomes exactly zero
                X -= (mean := weights @ X)
                self.x_origin = first + mean
            squares = np.einsum("ij,ij,i->j", X, X, weights)
        else:
            squares = weights @ squared(X)
            # Centring would fill a column in, so it is kept for those that lie far from zero.
            if intercept and (far := (weights @ X) ** 2 > 0.8 * squares).any():
                far &= np.bincount(X.indices, minlength=d) > n / 2
                self.x_origin[far] = np.median(X[:, far].toarray(), axis=0)
                X = X - sparse.csr_array(np.ones((n, 1))) @ sparse.csr_array(self.x_origin[None])
                squares = weights @ squared(X)
        if not (squares < 1e280).all() or _has_entries(X, squares < 1e-280):
            raise ValueError("X has values too large or too small to square; rescale it.")
        # A column that is constant but for rounding would get a huge, meaningless coefficient.
        self.columns = np.flatnonzero(np.sqrt(squares) > 1e-13 * np.abs(self.x_origin))
        self.x_unit = float(np.sqrt(squares[self.columns].max(initial=0))) or 1.0
        if len(self.columns) < d:
            X = X[:, self.columns]
        X *= 1 / self.x_unit
        self.design = Design(X, np.sqrt(squares[self.columns]) / self.x_unit, intercept)

    def problem(self, ball: Ball, beta: float, ridge: float) -> Problem:
        robust, nominal = beta * self.centre_weights, (1 - beta) * self.data_weights
        ridge *= (self.y_unit / self.x_unit) ** 2 / self.objective_unit
        adversary: Transport | DivergenceBall | None = None
        if beta == 0 or ball.radius == 0:
            robust, nominal = 0 * robust, robust + nominal
        elif isinstance(ball, Wasserstein):
            adversary = Transport.of(ball, self.loss, self.x_unit, self.y_unit)
        elif isinstance(ball, DivergenceBall):
            adversary = ball
        used = robust + nominal > 0  # with a prior, beta 0 or 1 leaves one group out
        design = self.design if used.all() else replace(self.design, X=self.design.X[used])
        return Problem(
            design, self.y[used], robust[used], nominal[used], self.loss, adversary, ridge
        )

    def restore(self, theta: np.ndarray) -> tuple[np.ndarray, float]:
        """Coefficients and intercept in the caller's units."""
        w = np.zeros(len(self.x_origin))
        w[self.columns] = theta[:-1] * self.y_unit / self.x_unit
        return w, float(self.y_origin + theta[-1] * self.y_unit - self.x_origin @ w)


def _has_entries(X: Matrix, columns: np.ndarray) -> bool:
    """Whether the columns in the mask hold anything but zeros."""
    if isinstance(X, np.ndarray):
        return bool(X[:, columns].any())
    return bool(columns.any() and X.data[columns.take(X.indices)].any())


def constant_model(problem: Problem) -> tuple[np.ndarray, float]:
    """The model without features that has the least mean loss, and that loss."""
    theta = np.zeros(len(problem.design.scale) + 1)
    if problem.design.intercept:
        theta[-1] = _best_constant(problem.loss, problem.y, problem.weights)
    return theta, float(problem.weights @ problem.loss.value(problem.y, theta[-1:]))


def _best_constant(loss: Loss, y: np.ndarray, weights: np.ndarray) -> float:
    mean = y[0] + weights @ (y - y[0])
    if isinstance(loss, Hinge):
        return float(np.sign(mean.round(12)))
    if isinstance(loss, Logistic):
        return float(2 * np.arctanh(np.clip(mean, 1e-15 - 1, 1 - 1e-15)))
    if isinstance(loss, Absolute):
        return float(np.quantile(y, 0.5, weights=weights, method="inverted_cdf"))
    return float(mean)
