"""The derivative of a linear fit along ``(1 - t) P + t delta``, from its optimality condition."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.linalg import null_space

from bdrlib.algebra import weighted_products
from bdrlib.balls import Ball, DivergenceBall, Wasserstein
from bdrlib.linear.design import Design
from bdrlib.linear.expansion import Face, NoDerivativeError, reweighted, transported
from bdrlib.linear.problem import Problem, Sample, constant_model
from bdrlib.linear.risk import Transport
from bdrlib.losses import Loss, SmoothLoss
from bdrlib.samples import Matrix, stack_rows


def stacked(samples: Sequence[Sample]) -> Sample:
    """The rows of the samples in turn, sparse if any sample is."""
    blocks, targets, weights = zip(*samples, strict=True)
    return stack_rows(blocks), np.concatenate(targets), np.concatenate(weights)


class Linearisation:
    """One model's problem on its samples: the data, then the ball's centre if that is a prior."""

    def __init__(
        self,
        samples: Sequence[Sample],
        loss: Loss,
        ball: Ball,
        beta: float,
        ridge: float,
        fit_intercept: bool,
    ) -> None:
        (X, y, _), weights = stacked(samples), [sample[2] for sample in samples]
        data, centre = np.zeros((2, len(y)))
        data[: len(weights[0])] = weights[0] / weights[0].sum()
        centre[-len(weights[-1]) :] = weights[-1] / weights[-1].sum()
        # Features far from zero would make the Hessian all but singular.
        centred = fit_intercept and isinstance(X, np.ndarray)
        self.origin = X[0] + data @ (X - X[0]) if centred else np.zeros(X.shape[1])
        design = Design(self._centred(X), np.ones(X.shape[1]), fit_intercept)
        robust, nominal, adversary = beta * centre, (1 - beta) * data, None
        if beta == 0 or ball.radius == 0:
            robust, nominal = 0 * robust, robust + nominal
        else:
            adversary = Transport.of(ball, loss) if isinstance(ball, Wasserstein) else ball
        self.problem = Problem(design, y, robust, nominal, loss, adversary, ridge)
        self.data, self.has_prior = data, len(samples) > 1
        self.nominal_share = 1 - beta if self.has_prior else nominal.sum()
        self._measured = np.arange(0), np.ones((1, 1))  # columns, and their Gram matrix

    def attains(self, theta: np.ndarray, objective: float) -> bool:
        """Whether a model has this objective here, as it does on the sample it was fitted to."""
        noise = 1e-10 * constant_model(self.problem)[1]
        return bool(
            np.isclose(self.problem.objective(self._shifted(theta)), objective, 1e-6, noise)
        )

    def factorise(self, theta: np.ndarray) -> None:
        """Find the exact solution near ``theta`` and its Hessian, or raise ``NoDerivativeError``.

        A certified gap leaves the coefficients off by about its root, and their ties inexact.
        So Newton's method runs on ever wider guesses of the ties, until one proves optimal.
        """
        if not isinstance(self.problem.loss, SmoothLoss):
            raise NoDerivativeError(
                f"the {type(self.problem.loss).__name__.lower()} loss has a kink"
            )
        start, has_faces = self._shifted(theta), isinstance(self.problem.ball, Transport)
        objective = self.problem.objective(start)
        self.size = np.ptp(self.problem.design.scores(start)) + np.sqrt(objective)
        cause = "the fit lies at a kink of the objective, or has no finite optimum"
        for slack in (1e-10, 1e-5, 1e-3, 3e-2) if has_faces else (0,):
            self.theta = start
            try:
                with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
                    if self._polish(slack, 1.1 * objective + (1e-9 * self.size) ** 2):
                        return
            except NoDerivativeError as kink:
                cause = str(kink)
        raise NoDerivativeError(cause)

    def derivatives(self, X: Matrix, y: np.ndarray) -> np.ndarray:
        """A row of coefficients and intercept for each point; NaN where it is not finite."""
        new = replace(self.problem.design, X=self._centred(X))
        with np.errstate(all="ignore"):
            slopes, moments = self._respond(y, new.scores(self.theta))
            pulls = new.block(columns=self.columns).T * slopes + self.coupling @ moments
            steps, resisted = self._solve(pulls - self.mean_pull[:, None])
            steps[-1] -= self.origin @ steps[:-1]
        return np.where(resisted & np.isfinite(steps).all(axis=0), steps, np.nan).T

    def sizes(self, steps: np.ndarray) -> np.ndarray:
        """The mean square, over the data, of the change that each row of steps makes to scores."""
        used = np.flatnonzero(steps[:, :-1].any(axis=0))
        if not np.isin(used, self._measured[0]).all():
            used = np.union1d(used, self._measured[0])
            A = replace(self.problem.design, intercept=True).block(columns=used)
            self._measured = used, weighted_products(A, self.data)
        used, metric = self._measured
        moves = np.c_[steps[:, used], steps[:, -1] + steps[:, :-1] @ self.origin]
        return np.maximum((moves @ metric * moves).sum(axis=1), 0)

    def _shifted(self, theta: np.ndarray) -> np.ndarray:
        return np.append(theta[:-1], theta[-1] + self.origin @ theta[:-1])

    def _centred(self, X: Matrix) -> Matrix:
        return X - self.origin if self.origin.any() else X

    def _polish(self, slack: float, ceiling: float) -> bool:
        for _ in range(12):
            gradient, optimal = self._expand(slack)
            step, resisted = self._solve(gradient[:, None])
            if np.abs(self.problem.design.scores(step[:, 0])).max() <= 1e-9 * self.size:
                return optimal and bool(resisted[0])
            self.theta = self.theta + step[:, 0]
            if not self.problem.objective(self.theta) <= ceiling:  # the guess was wrong
                break
        return False

    def _expand(self, slack: float) -> tuple[np.ndarray, bool]:
        """Factorise the Hessian on the face. Return the gradient, and whether the face holds."""
        problem, loss, ball, y = self.problem, self.problem.loss, self.problem.ball, self.problem.y
        assert isinstance(loss, SmoothLoss)
        face = Face(ball if isinstance(ball, Transport) else None, self.theta[:-1], slack)
        self.theta, self.columns = np.append(face.w, self.theta[-1]), np.flatnonzero(face.free)
        A, f = problem.design.block(columns=self.columns), problem.design.scores(self.theta)
        slopes, curvatures = (
            problem.nominal * loss.slope(y, f),
            problem.nominal * loss.curvature(y, f),
        )
        k = len(self.columns)
        hessian, price = np.diag(np.append(np.full(k, 2 * problem.ridge), 0)), 0.0
        self.robust, self.coupling = None, np.zeros((k + 1, 0))
        if ball is not None:
            (rows, p), beta = problem.centre, problem.beta
            centre = (A[rows], y[rows], f[rows], p)
            if isinstance(ball, DivergenceBall):
                robust = reweighted(loss, ball, *centre)
            else:
                robust = transported(loss, ball, face, *centre)
            slopes[rows] += beta * p * robust.respond(y[rows], f[rows])[0]
            curvatures[rows] += beta * robust.curvatures
            hessian, price = hessian + beta * robust.rest, beta * robust.price
            if not self.has_prior:
                self.robust, self.coupling = robust, beta * robust.coupling
        gradient, optimal = problem.design.gradient(slopes), True
        gradient[:-1] += 2 * problem.ridge * face.w
        if price:
            push = -gradient[:-1] / price
            price, optimal = price * face.share(push), face.holds(push)
            gradient[:-1] += price * face.normal
            hessian[:-1, :-1] += price * face.bend
        self._diagonalise(hessian + weighted_products(A, curvatures), face.held[:, self.columns])
        own_slopes, moments = self._respond(y, f)
        self.mean_pull = A.T @ (self.data * own_slopes) + self.coupling @ (moments @ self.data)
        # A flat direction is harmless only if it leaves every score as it is.
        moved = np.abs(A @ self.flat) * np.sqrt(curvatures.sum()) > 1e-4
        return gradient[np.append(self.columns, -1)], optimal and not moved.any()

    def _diagonalise(self, hessian: np.ndarray, held: np.ndarray) -> None:
        """Split the directions that keep ``held`` into flat ones and a root of the inverse."""
        diagonal = hessian.diagonal()
        basis = np.diag(1 / np.sqrt(np.where(diagonal > 0, diagonal, 1)))
        if len(held):
            basis = basis @ null_space(np.nan_to_num(held @ basis[:-1]))
        values, vectors = np.linalg.eigh(basis.T @ hessian @ basis)
        curved, vectors = values > 1e-12, basis @ vectors
        self.root, self.flat = vectors[:, curved] / np.sqrt(values[curved]), vectors[:, ~curved]

    def _respond(self, y: np.ndarray, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slopes = self.nominal_share * self.problem.loss.slope(y, f)
        if self.robust is None:
            return slopes, np.zeros((0, len(y)))
        robust_slopes, moments = self.robust.respond(y, f)
        return slopes + self.problem.beta * robust_slopes, moments

    def _solve(self, pulls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The step that balances each column of ``pulls``, and whether curvature resists it all."""
        steps, half = np.zeros((len(self.theta), pulls.shape[1])), self.root.T @ pulls
        steps[np.append(self.columns, -1)] = -self.root @ half
        scale = self.size + np.linalg.norm(half, axis=0)
        return steps, np.linalg.norm(self.flat.T @ pulls, axis=0) <= 1e-7 * scale
