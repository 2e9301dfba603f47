"""Losses of a target ``y`` and a prediction ``f``, with their derivatives in ``f``.

Classification losses take ``y`` in {-1, +1}.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

Line = tuple[np.ndarray | float, np.ndarray | float]


class Loss(ABC):
    """A non-negative loss, evaluated elementwise."""

    @abstractmethod
    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        """The loss."""

    @abstractmethod
    def slope(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        """The derivative in ``f``; at a kink, a subgradient."""

    @property
    def lipschitz(self) -> float:
        """The largest absolute slope."""
        return 1.0


class PiecewiseLoss(Loss):
    """The larger of two affine functions of ``f``."""

    @abstractmethod
    def lines(self, y: np.ndarray) -> tuple[Line, Line]:
        """The slope and offset of each piece."""

    def pieces(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Slopes and offsets of the two pieces, each of shape ``(2, *y.shape)``."""
        first, second = self.lines(y)
        numbers = np.stack(np.broadcast_arrays(y, *first, *second))
        return numbers[1::2], numbers[2::2]


class SmoothLoss(Loss):
    """A loss with a Lipschitz derivative."""

    @abstractmethod
    def curvature(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        """The second derivative in ``f``."""


@dataclass(frozen=True)
class Hinge(PiecewiseLoss):
    """``max(0, 1 - y f)``."""

    def lines(self, y: np.ndarray) -> tuple[Line, Line]:
        return (0.0, 0.0), (-y, 1.0)

    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return np.maximum(1.0 - y * f, 0)

    def slope(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return 0.0 - y * (y * f < 1)


@dataclass(frozen=True)
class Absolute(PiecewiseLoss):
    """``|y - f|``."""

    def lines(self, y: np.ndarray) -> tuple[Line, Line]:
        return (1.0, -y), (-1.0, y)

    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return np.abs(np.subtract(f, y, dtype=float))

    def slope(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return 2.0 * (f >= y) - 1


@dataclass(frozen=True)
class Logistic(SmoothLoss):
    """``log(1 + exp(-y f))``."""

    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        margin = y * f
        return np.log1p(np.exp(-np.abs(margin))) + np.maximum(-margin, 0)

    def slope(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return -y * expit(-y * f)

    def curvature(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        tail = expit(-np.abs(y * f))
        return tail * (1 - tail)


@dataclass(frozen=True)
class Squared(SmoothLoss):
    """``scale * (y - f)**2``. The kernel estimators use ``scale=0.5``."""

    scale: float = 1.0

    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return self.scale * (y - f) ** 2

    def slope(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return 2 * self.scale * (f - y)

    def curvature(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return np.full(np.broadcast(y, f).shape, 2 * self.scale)

    @property
    def lipschitz(self) -> float:
        return np.inf


@dataclass(frozen=True)
class Pinball(PiecewiseLoss):
    """``max(quantile * (y - f), (1 - quantile) * (f - y))``."""

    quantile: float = 0.5

    def lines(self, y: np.ndarray) -> tuple[Line, Line]:
        over, under = 1 - self.quantile, -self.quantile
        return (over, -over * y), (under, -under * y)

    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return self.slope(y, f) * np.subtract(f, y, dtype=float)

    def slope(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return np.subtract(f >= y, self.quantile, dtype=float)

    @property
    def lipschitz(self) -> float:
        return max(self.quantile, 1 - self.quantile)


@dataclass(frozen=True)
class Huber(SmoothLoss):
    """``(y - f)**2 / 2`` within ``delta`` of ``y``, continued linearly beyond."""

    delta: float = 1.0

    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        slope = self.slope(y, f)
        return slope * (f - y - slope / 2)

    def slope(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return np.clip(f - y, -self.delta, self.delta)

    def curvature(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return (np.abs(f - y) <= self.delta).astype(float)

    @property
    def lipschitz(self) -> float:
        return self.delta


@dataclass(frozen=True)
class Cauchy(SmoothLoss):
    """``delta**2 / 2 * log(1 + ((y - f) / delta)**2)``, concave beyond ``delta`` from ``y``."""

    delta: float = 1.0

    def value(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        return self.delta**2 / 2 * np.log1p(((f - y) / self.delta) ** 2)

    def slope(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        residual = f - y
        return residual / (1 + (residual / self.delta) ** 2)

    def curvature(self, y: np.ndarray, f: np.ndarray) -> np.ndarray:
        weight = 1 / (1 + ((f - y) / self.delta) ** 2)
        return weight * (2 * weight - 1)

    @property
    def lipschitz(self) -> float:
        return self.delta / 2
