"""What the linear classifier and regressor share: checking their input, and fitting."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from numbers import Real
from traceback import walk_stack
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bdrlib.balls import Ball, Wasserstein
from bdrlib.conventions import check_features, check_sample, forget
from bdrlib.linear.problem import Standardised
from bdrlib.linear.risk import Risk, worst_mean_loss
from bdrlib.linear.sequence import Setting, solve_all
from bdrlib.linear.worst_case import WorstCase, worst_case
from bdrlib.losses import Loss
from bdrlib.samples import Matrix, check_weights

Prior = tuple[ArrayLike, ...]


class Rows(NamedTuple):
    X: Matrix
    y: np.ndarray
    weights: np.ndarray

    def support(self) -> "Rows":
        """The rows of positive weight."""
        kept = self.weights > 0
        return self if kept.all() else Rows(*(array[kept] for array in self))


class LinearBDR(BaseEstimator, ABC):
    """The parameters, checks and methods that do not depend on the kind of target."""

    losses: ClassVar[dict[str, Loss]]
    coef_: np.ndarray
    intercept_: Any
    objective_: Any
    gap_: Any
    ball_: Ball
    beta_: float

    def __init__(
        self,
        loss: str,
        ball: Ball | None,
        beta: float,
        ridge: float,
        fit_intercept: bool,
        concentration: float | None,
        tol: float,
    ) -> None:
        self.loss, self.ball, self.beta, self.ridge = loss, ball, beta, ridge
        self.fit_intercept, self.concentration, self.tol = fit_intercept, concentration, tol

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``ball__radius`` and the like change a copy of the ball."""
        if any(name.startswith("ball__") for name in params):
            params["ball"] = clone(params.get("ball", self.ball) or Wasserstein())
        return super().set_params(**params)

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        prior: Prior | None = None,
    ) -> Self:
        """Fit to the tolerance ``tol``, or raise ``RuntimeError``. A failure leaves it unfitted.

        Parameters
        ----------
        X : array, DataFrame or sparse matrix of shape (n, d)
        y : array of shape (n,)
        sample_weight : array of shape (n,), optional
            A weight of 3 counts as three copies of the row.
        prior : (X0, y0) or (X0, y0, weights0), optional
            Centre the ball on this sample rather than on the data. It is refused inside a
            ``Pipeline``, which would transform ``X`` and not the prior.
        """
        forget(self)
        if prior is not None and self._ends_a_pipeline():
            raise ValueError(
                "A Pipeline transforms X but not the prior. Transform both with the fitted "
                "steps before this one, and call this estimator's fit directly."
            )
        fit_together([self], X, y, sample_weight, prior)
        return self

    def risk(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        ball: Ball | None = None,
    ) -> Risk:
        """The mean loss on a sample, and the worst-case mean loss in the ball around it.

        ``ball`` replaces the model's own, so that several models can face one adversary. With
        more than two classes, both are averaged over the one-against-the-rest models.
        """
        ball = self._adversary(ball)
        rows = self._checked(X, y, sample_weight).support()
        loss, p = self.losses[self.loss], rows.weights / rows.weights.sum()
        risks = [
            (p @ loss.value(target, f), worst_mean_loss(loss, ball, w, target, f, p))
            for w, target, f in self._models(rows)
        ]
        return Risk(*np.mean(risks, axis=0).tolist())

    def _worst_case(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, model: int, ball: Ball | None
    ) -> WorstCase:
        ball = self._adversary(ball)
        rows = self._checked(X, y, weights)
        w, target, f = self._models(rows)[model]
        p = rows.weights / rows.weights.sum()
        worst = worst_case(self.losses[self.loss], ball, w, rows.X, target, f, p)
        if isinstance(X, pd.DataFrame):
            worst = replace(worst, moves=pd.Series(worst.moves, X.columns, name="mean move"))
            if isinstance(worst.X, np.ndarray):
                return replace(worst, X=pd.DataFrame(worst.X, X.index[worst.source], X.columns))
        return worst

    def _adversary(self, ball: Ball | None) -> Ball:
        check_is_fitted(self)
        return self.ball_ if ball is None else self._check_ball(ball)

    def _models(self, rows: Rows) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each fitted model's coefficients, with its targets and scores on these rows."""
        coef = np.atleast_2d(self.coef_)
        scores = rows.X @ coef.T + self.intercept_
        return list(zip(coef, self._targets(rows.y), scores.T, strict=True))

    def _scores(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return check_features(self, X) @ self.coef_.T + self.intercept_

    def _checked(self, X: Any, y: Any, weights: Any = None, *, reset: bool = False) -> Rows:
        X, y = check_sample(self, X, y, reset=reset)
        return Rows(X, y, check_weights(weights, len(y)))

    def _samples(
        self, X: Any, y: Any, weights: Any, prior: Prior | None, *, reset: bool = False
    ) -> list[Rows]:
        """The data, then the prior if there is one, without their rows of zero weight."""
        samples = [self._checked(X, y, weights, reset=reset)]
        if prior is not None:
            if not isinstance(prior, tuple | list) or len(prior) not in (2, 3):
                raise ValueError("prior must be (X0, y0) or (X0, y0, weights0).")
            samples.append(self._checked(*prior))
        return [rows.support() for rows in samples]

    def _encoded(self, samples: list[Rows]) -> list[list[Rows]]:
        """For each model that is fitted, the samples with its numeric targets."""
        versions = ([rows._replace(y=y) for y in self._targets(rows.y)] for rows in samples)
        return [list(group) for group in zip(*versions, strict=True)]

    def _setting(self, total_weight: float) -> Setting:
        alpha = self.concentration
        beta = self.beta if alpha is None else alpha / (alpha + total_weight)
        ball = copy(self.ball or Wasserstein())
        return Setting(ball, float(beta), float(self.ridge), float(self.tol))

    def _ends_a_pipeline(self) -> bool:
        # Nothing in the arguments shows that X has been transformed; only the caller does.
        callers = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
        return any(isinstance(c, Pipeline) and len(c) > 1 and c[-1] is self for c in callers)

    def _check_parameters(self) -> None:
        if self.loss not in self.losses:
            raise ValueError(f"loss must be one of {list(self.losses)}, got {self.loss!r}.")
        if self.fit_intercept not in (True, False):
            raise ValueError(f"fit_intercept must be True or False, got {self.fit_intercept!r}.")
        ranges = {"beta": (0, 1), "ridge": (0, np.inf), "tol": (1e-12, 1)}
        if self.concentration is not None:
            ranges["concentration"] = (0, np.inf)
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and low <= float(value) <= high and value != np.inf):
                raise ValueError(
                    f"{name} must be a finite number in [{low}, {high}], got {value!r}."
                )
        if self.ball is not None:
            self._check_ball(self.ball)

    def _check_ball(self, ball: Ball) -> Ball:
        if not isinstance(ball, Ball):
            raise ValueError(f"ball must be a ball such as Wasserstein(0.1), got {ball!r}.")
        ball.validate()
        return ball

    @abstractmethod
    def _learn_labels(self, samples: list[Rows]) -> None: ...

    @abstractmethod
    def _targets(self, y: np.ndarray) -> list[np.ndarray]:
        """One numeric target for each model that is fitted."""

    @abstractmethod
    def _store(self, coef: np.ndarray, intercept: np.ndarray) -> None: ...


def fit_together(
    models: Sequence[LinearBDR],
    X: ArrayLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None,
    prior: Prior | None,
) -> None:
    """Fit models that share their loss and ``fit_intercept``, preparing the data once."""
    for model in models:
        model._check_parameters()
    first = models[0]
    samples = first._samples(X, y, sample_weight, prior, reset=True)
    first._learn_labels(samples)
    settings = [model._setting(samples[0].weights.sum()) for model in models]
    loss, fits = first.losses[first.loss], []  # by target, then by model
    for rows, *centre in first._encoded(samples):
        data = Standardised(rows, centre[0] if centre else None, loss, first.fit_intercept)
        unit = data.objective_unit
        fits.append(
            [
                (*data.restore(s.theta), unit * s.objective, unit * max(s.objective - s.bound, 0.0))
                for s in solve_all(data, settings)
            ]
        )
    learnt = {name: value for name, value in vars(first).items() if name.endswith("_")}
    for model, setting, results in zip(models, settings, zip(*fits, strict=True), strict=True):
        coef, intercept, objective, gap = map(np.array, zip(*results, strict=True))
        model.__dict__.update(learnt)
        model.ball_, model.beta_ = setting.ball, setting.beta
        model.objective_, model.gap_ = (a.item() if len(a) == 1 else a for a in (objective, gap))
        model._store(coef, intercept)
