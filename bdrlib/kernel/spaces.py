"""Three ways to give coordinates to the functions on a set of distinct points.

``Gram`` uses one coefficient a point. ``Features`` uses an orthonormal basis, which suits a small
RKHS and stays well posed without a penalty. ``Dictionary`` uses the coefficients that a box bounds.
"""

from abc import ABC, abstractmethod
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import blas, cho_solve, lapack, solve_triangular
from scipy.sparse.linalg import LinearOperator, gmres
from sklearn.utils.extmath import row_norms

from bdrlib.algebra import (
    Cholesky,
    Solve,
    SparseSystem,
    plus_diagonal,
    squared,
    submatrix,
    upper_products,
    weighted_products,
)
from bdrlib.kernel.functions import RKHSFunction
from bdrlib.kernel.kernels import RANK_TOLERANCE, Kernel, embed
from bdrlib.samples import Matrix, check_memory


class Space(ABC):
    """Coordinates ``c`` of a function, and the matching coordinates ``g`` of a gradient.

    ``lengths`` holds ``sqrt(k(x, x))`` for each point. The value at point i moves by about
    ``lengths[i] * spans[j]`` or less for a unit of coordinate j, which sizes rounding errors.
    """

    kernel: Kernel
    centres: Matrix
    lengths: np.ndarray
    spans: np.ndarray
    _factored: tuple[np.ndarray, float, Solve] | None = None

    @abstractmethod
    def values(self, c: np.ndarray) -> np.ndarray:
        """The function at each point."""

    @abstractmethod
    def pull(self, s: np.ndarray) -> np.ndarray:
        """The gradient of ``s @ values(c)``."""

    def metric(self, c: np.ndarray) -> np.ndarray:
        """The gradient of half the squared norm."""
        return c

    def pair(self, g: np.ndarray, c: np.ndarray) -> np.ndarray:
        """The derivative along ``c`` of something whose gradient is ``g``."""
        return g @ c

    def norm(self, c: np.ndarray) -> float:
        return float(np.sqrt(np.maximum(self.pair(self.metric(c), c), 0)))

    def function(self, c: np.ndarray) -> RKHSFunction:
        return RKHSFunction(self.kernel, self.centres, c)

    def solver(self, d: np.ndarray, mu: float) -> Solve:
        """The inverse of the Hessian ``c -> pull(d * values(c)) + mu * metric(c)``."""
        last = self._factored
        if last is None or last[1] != mu or not np.array_equal(last[0], d):
            last = self._factored = None  # frees the old factor first
            last = self._factored = (d, mu, self._factor(d, mu))
        return last[2]

    def iterate(self, d: np.ndarray, mu: float, g: np.ndarray, last: float) -> np.ndarray | None:
        """``solver(d, mu)(g)`` roughly, or ``None`` once a factorisation would be cheaper.

        If this is the ``last`` step, that is the share of ``g`` that may be left; otherwise 0.
        """
        return None

    @abstractmethod
    def _factor(self, d: np.ndarray, mu: float) -> Solve: ...


class Gram(Space):
    """Both functions and gradients are combinations of ``k(x, .)``. Needs ``mu > 0``."""

    def __init__(self, kernel: Kernel, points: Matrix) -> None:
        self.kernel, self.centres, self.gram = kernel, points, kernel(points, points)
        if callable(kernel.name):
            _check_semidefinite(self.gram)
        self.lengths = self.spans = np.sqrt(self.gram.diagonal())

    def values(self, c: np.ndarray) -> np.ndarray:
        return blas.dsymv(1, self.gram.T, c) if c.ndim == 1 else self.gram @ c

    def pull(self, s: np.ndarray) -> np.ndarray:
        return s

    def pair(self, g: np.ndarray, c: np.ndarray) -> np.ndarray:
        return self.values(g) @ c

    def _factor(self, d: np.ndarray, mu: float) -> Solve:
        return GramInverse(self.gram, d, mu)

    def iterate(self, d: np.ndarray, mu: float, g: np.ndarray, last: float) -> np.ndarray | None:
        if last:
            return None
        hessian = LinearOperator(
            self.gram.shape, lambda c: d * self.values(c) + mu * c, dtype=float
        )
        c, failed = gmres(hessian, g, rtol=1e-2, restart=len(g) // 25, maxiter=1)
        return None if failed else c


class GramInverse:
    """Solves with ``diag(d) @ gram + mu I``. Only points with curvature enter the factorisation."""

    def __init__(self, gram: np.ndarray, d: np.ndarray, mu: float) -> None:
        curved = np.abs(d) * gram.diagonal() > 1e-18 * mu
        self.gram, self.d, self.mu, self.curved = gram, d[curved], mu, curved

        def build() -> np.ndarray:
            return plus_diagonal(submatrix(gram, curved), mu / d[curved])

        if self.d.min(initial=0) >= 0:
            self.inverse: Solve = Cholesky(build)
        else:
            factor, pivots, _ = lapack.dgetrf(build().T, overwrite_a=1)
            self.inverse = lambda rhs: lapack.dgetrs(factor, pivots, rhs)[0]

    def __call__(self, g: np.ndarray) -> np.ndarray:
        c, rhs = g / self.mu, (g[self.curved].T / self.d).T
        c[self.curved] = 0
        c[self.curved] = self.inverse(rhs - (self.gram @ c)[self.curved] if c.any() else rhs)
        return c


class Features(Space):
    """``values = features @ c``; the centres' coefficients are ``basis @ c``, or ``c`` itself."""

    _weighted: tuple[np.ndarray, np.ndarray] | None = None

    def __init__(
        self, kernel: Kernel, features: Matrix, centres: Matrix, basis: np.ndarray | None = None
    ) -> None:
        self.kernel, self.features, self.centres, self.basis = kernel, features, centres, basis
        self.lengths = row_norms(features)
        heights = (
            row_norms(features.T)
            if isinstance(features, np.ndarray)
            else np.sqrt(squared(features).sum(axis=0))
        )
        self.spans = heights / (np.linalg.norm(self.lengths) or 1)

    def values(self, c: np.ndarray) -> np.ndarray:
        return self.features @ c

    def pull(self, s: np.ndarray) -> np.ndarray:
        return self.features.T @ s

    def function(self, c: np.ndarray) -> RKHSFunction:
        return super().function(c if self.basis is None else self.basis @ c)

    def loss_hessian(self, d: np.ndarray) -> np.ndarray:
        if self._weighted is None or not np.array_equal(self._weighted[0], d):
            self._weighted = (d, weighted_products(self.features, d))
        return self._weighted[1]

    def hessian(self, d: np.ndarray, mu: float) -> np.ndarray:
        return plus_diagonal(self.loss_hessian(d).copy(), mu)

    def _factor(self, d: np.ndarray, mu: float) -> Solve:
        return Cholesky(lambda: self.hessian(d, mu))

    def iterate(self, d: np.ndarray, mu: float, g: np.ndarray, last: float) -> np.ndarray | None:
        A = self.features
        if isinstance(A, np.ndarray) or d.min() < 0 or not mu:
            return None
        # As many steps as forming and factorising the Hessian would cost.
        steps = min(int(5 * A.nnz / len(d) + len(g) ** 3 / (300 * A.nnz + 1)), 2000)
        return SparseSystem(A).solve(d, mu, g, last or 1e-2, steps)


class Pivoted(Features):
    """The features are a Cholesky factor of the Gram matrix, triangular on the rows ``pivots``."""

    def __init__(
        self, kernel: Kernel, points: Matrix, factor: np.ndarray, pivots: np.ndarray
    ) -> None:
        super().__init__(kernel, factor, points[pivots])
        self.upper = factor[pivots].T

    def function(self, c: np.ndarray) -> RKHSFunction:
        return super().function(solve_triangular(self.upper, c))


class Dictionary(Features):
    """The coordinates are the coefficients of some centres, which need not be independent."""

    def __init__(self, span: Gram, points: Matrix) -> None:
        self.kernel, self.centres, self.basis = span.kernel, span.centres, None
        self.features = span.gram if points is span.centres else span.kernel(points, span.centres)
        self.span, self.spans, self.lengths = (
            span,
            span.spans,
            np.sqrt(span.kernel.diagonal(points)),
        )

    def metric(self, c: np.ndarray) -> np.ndarray:
        return self.span.values(c)

    def hessian(self, d: np.ndarray, mu: float) -> np.ndarray:
        hessian = mu * self.span.gram
        hessian += self.loss_hessian(d)
        return hessian

    def upper_hessian(self, d: np.ndarray, mu: float) -> np.ndarray:
        """The upper triangle alone, which is all that a factorisation reads."""
        upper = upper_products(self.features, d)
        blas.daxpy(self.span.gram.ravel(), upper.ravel(), a=mu)
        return upper

    def spanned_by(self, chosen: np.ndarray) -> Features:
        """Orthonormal coordinates on the masked centres, far better conditioned than these."""
        factor, pivots = _pivoted_cholesky(submatrix(self.span.gram, chosen))
        basis, used = np.zeros((len(chosen), len(pivots) or 1)), np.flatnonzero(chosen)[pivots]
        if len(pivots):
            basis[used] = lapack.dtrtri(factor[pivots], lower=1)[0].T
        return Features(self.kernel, self.features @ basis, self.centres, basis)


class CarefulDictionary(Dictionary):
    """Solves by QR, which is slower but does not square the Gram matrix's condition number."""

    def root(self, d: np.ndarray, mu: float) -> np.ndarray:
        """A matrix ``R`` with ``R.T @ R`` the Hessian, leaving out negative curvature."""
        penalty = np.sqrt(mu) * _pivoted_cholesky(self.span.gram.copy())[0].T
        return np.vstack([np.sqrt(np.maximum(d, 0))[:, None] * self.features, penalty])


def inverse_from_root(root: np.ndarray, diagonal: np.ndarray) -> Solve:
    """Solves with ``root.T @ root + diag(diagonal)`` without forming it."""
    extra = np.sqrt(diagonal + 1e-27 * row_norms(root.T, squared=True))
    return partial(cho_solve, (np.linalg.qr(np.vstack([root, np.diag(extra)]), mode="r"), False))


def _check_semidefinite(gram: np.ndarray) -> None:
    slack = 1e-6 * np.abs(gram).max() + np.finfo(float).tiny
    indefinite = lapack.dpotrf(plus_diagonal(gram.copy(), slack))[1]
    if indefinite or gram.diagonal().min() < 0 or np.abs(gram - gram.T).max() > slack:
        raise ValueError("The kernel is not symmetric and positive semidefinite on these rows.")


def basis_of(kernel: Kernel, points: Matrix, singular: bool) -> Features:
    """Orthonormal coordinates for the points' span. ``singular`` asks for none to spare."""
    count, width = points.shape
    if kernel.name == "linear" and width <= count:
        axes = np.eye(width) if isinstance(points, np.ndarray) else sparse.eye_array(width).tocsr()
        if singular:
            factor, pivots = _pivoted_cholesky(weighted_products(points, np.ones(count)))
            if 0 < len(pivots) < width:  # stay in the rows' span, where the least norm lies
                check_memory(8 * count * len(pivots), "The features", "Use a larger lam.")
                basis = np.linalg.qr(factor).Q
                return Features(kernel, points @ basis, axes, basis)
        return Features(kernel, points, axes)
    rank = kernel.dimension(width)
    low_rank = embed(kernel, points, int(rank)) if rank <= count / 8 else None
    factor, pivots = low_rank or _pivoted_cholesky(Gram(kernel, points).gram)
    if not len(pivots):  # the kernel vanishes on every point
        return Features(kernel, np.zeros((count, 1)), points[:1])
    return Pivoted(kernel, points, factor, pivots)


def _pivoted_cholesky(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``factor`` with ``factor @ factor.T = matrix``, triangular on the rows ``pivots``."""
    lengths = np.sqrt(matrix.diagonal())
    divisors = np.where(lengths > 0, lengths, 1)
    matrix /= divisors
    matrix /= divisors[:, None]
    lower, order, rank, _ = lapack.dpstrf(matrix.T, tol=RANK_TOLERANCE, lower=1, overwrite_a=1)
    return np.tril(lower[:, :rank])[np.argsort(order)] * lengths[:, None], order[:rank] - 1
