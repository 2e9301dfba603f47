"""Kernels, and the sets of points that they are evaluated on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import comb

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import manhattan_distances
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from bdrlib.samples import Matrix, as_points, check_memory, distinct_rows, stack_rows

NAMES = ("linear", "poly", "rbf", "laplacian", "imq")
RANK_TOLERANCE = 1e-12
"""``k(x, .)`` counts as lying in a span if under this share of its squared norm lies outside."""
NYSTROEM = 'Put sklearn.kernel_approximation.Nystroem before a model with kernel="linear".'


@dataclass(frozen=True)
class Kernel:
    """A positive semidefinite kernel. Calling it on two arrays of rows gives their Gram matrix.

    ``name`` is a callable ``(A, B) -> Gram matrix``, or one of these:

    - ``"linear"``: ``x.x'``
    - ``"poly"``: ``(gamma x.x' + coef0)**degree``
    - ``"rbf"``: ``exp(-gamma |x - x'|_2**2)``
    - ``"laplacian"``: ``exp(-gamma |x - x'|_1)``
    - ``"imq"``: ``(coef0 + gamma |x - x'|_2**2)**-0.5``

    >>> Kernel("poly", degree=2, coef0=0)([[1.0], [2.0]], [[3.0]])
    array([[ 9.],
           [36.]])
    """

    name: str | Callable[[Matrix, Matrix], ArrayLike] = "rbf"
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 1.0

    def __post_init__(self) -> None:
        if not callable(self.name) and self.name not in NAMES:
            raise ValueError(f"The kernel must be a callable or one of {NAMES}, not {self.name!r}.")
        if not (self.gamma > 0 and self.coef0 >= 0 and self.degree == int(self.degree) >= 1):
            raise ValueError("A kernel needs gamma > 0, coef0 >= 0 and a whole degree >= 1.")
        if self.name == "imq" and self.coef0 == 0:
            raise ValueError("The inverse multiquadric kernel needs coef0 > 0.")

    def __call__(self, A: Matrix, B: Matrix) -> np.ndarray:
        A, B = as_points(A), as_points(B)
        shape = (A.shape[0], B.shape[0])
        check_memory(8 * shape[0] * shape[1], f"A Gram matrix of shape {shape}", NYSTROEM)
        if callable(self.name):
            gram = np.array(self.name(A, B), dtype=float)
            if gram.shape != shape or not np.isfinite(gram).all():
                raise ValueError(f"The kernel must return a finite Gram matrix of shape {shape}.")
            return gram
        if self.name in ("linear", "poly"):
            return self._profile(safe_sparse_dot(A, B.T, dense_output=True))
        if self.name == "laplacian":
            return self._profile(manhattan_distances(A, B))
        return self._profile(self._squared_distances(A, B))

    def _squared_distances(self, A: Matrix, B: Matrix) -> np.ndarray:
        # |a|² - 2 a.b + |b|² is fast, but loses digits when the points lie far from the origin.
        dense = isinstance(A, np.ndarray) and isinstance(B, np.ndarray)
        if dense and A.shape[1] <= 8:
            return cdist(A, B, "sqeuclidean")
        a, b = row_norms(A, squared=True), row_norms(B, squared=True)
        if dense and self.gamma * b.max() > 1e3:
            middle = B.mean(axis=0)
            A, B = A - middle, B - middle
            a, b = row_norms(A, squared=True), row_norms(B, squared=True)
            if self.gamma * b.max() > 1e3:
                return cdist(A, B, "sqeuclidean")
        squares = safe_sparse_dot(A, B.T, dense_output=True)
        squares *= -2
        squares += a[:, None]
        squares += b
        if not dense or self.name == "imq":
            squares[squares < 1e-14 * b] = 0
        return squares

    def _profile(self, values: np.ndarray) -> np.ndarray:
        """Turn inner products or distances into kernel values, in place."""
        if self.name == "linear":
            return values
        if self.name in ("rbf", "laplacian"):
            values *= -self.gamma
            return np.exp(values, out=values)
        values *= self.gamma
        values += self.coef0
        if self.name == "imq":
            return np.reciprocal(np.sqrt(values, out=values), out=values)
        power = values.copy()
        for _ in range(int(self.degree) - 1):  # several times faster than np.power
            power *= values
        return power

    def diagonal(self, X: Matrix) -> np.ndarray:
        """``k(x, x)`` for each row."""
        X = as_points(X)
        if callable(self.name):
            blocks = (X[start : start + 256] for start in range(0, X.shape[0], 256))
            return np.concatenate([self(block, block).diagonal() for block in blocks])
        if self.name in ("linear", "poly"):
            return self._profile(row_norms(X, squared=True))
        return self._profile(np.zeros(X.shape[0]))

    def dimension(self, n_features: int) -> float:
        """The dimension of the RKHS; ``inf`` if it is infinite or unknown."""
        if self.name == "poly":
            return comb(n_features + int(self.degree) - (self.coef0 == 0), int(self.degree))
        return n_features if self.name == "linear" else np.inf

    @property
    def bound(self) -> float:
        """``sup sqrt(k(x, x))``; ``inf`` if it is infinite or unknown."""
        if self.name == "imq":
            return self.coef0**-0.25
        return 1.0 if self.name in ("rbf", "laplacian") else np.inf

    @property
    def lipschitz(self) -> float:
        """The least L with ``|k(x, .) - k(x', .)| <= L |x - x'|_2``; ``inf`` if none is known."""
        if self.name == "imq":
            return self.gamma**0.5 * self.coef0**-0.75
        if self.name == "rbf":
            return (2 * self.gamma) ** 0.5
        return 1.0 if self.name == "linear" else np.inf


def pool(parts: Sequence[Matrix]) -> tuple[Matrix, np.ndarray]:
    """The distinct rows of all parts in a canonical order, and where each given row went.

    Sparse parts are canonical CSR.
    """
    X = parts[0] if len(parts) == 1 else stack_rows(parts)
    if not isinstance(X, np.ndarray) and not X.data.all():
        X = X.copy()
        X.eliminate_zeros()
    X = np.ascontiguousarray(X) if isinstance(X, np.ndarray) else X
    first, index = distinct_rows(X)
    return X[first], index


def embed(
    kernel: Kernel, X: Matrix, max_rank: int, tolerance: float = RANK_TOLERANCE
) -> tuple[np.ndarray, np.ndarray] | None:
    """Orthonormal coordinates of each ``k(x, .)``, and the rows whose span holds them all.

    This is a pivoted Cholesky factorisation that never forms the Gram matrix. It returns ``None``
    if the rank passes ``max_rank``.
    """
    squares = kernel.diagonal(X)
    check_memory(8 * len(squares) * max_rank, "The kernel's features", NYSTROEM)
    factor, left = np.empty((0, len(squares))), squares.copy()
    pivots: list[int] = []
    for rank in range(max_rank + 1):
        pivot = int(np.argmax(np.where(left > tolerance * squares, left, -1)))
        if not left[pivot] > tolerance * squares[pivot]:
            return factor[:rank].T, np.array(pivots, dtype=int)
        if rank < max_rank:
            if rank == len(factor):  # the rank is often far below its limit
                room = max_rank if rank else min(16, max_rank)
                factor, found = np.empty((room, len(squares))), factor
                factor[:rank] = found
            column = kernel(X[pivot : pivot + 1], X)[0] - factor[:rank, pivot] @ factor[:rank]
            factor[rank] = column / np.sqrt(left[pivot])
            left -= factor[rank] ** 2
            left[pivot] = 0
            pivots.append(pivot)
    return None
