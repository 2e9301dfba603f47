"""The Newton system, kept in its parts so that wide data need not pay for a square matrix."""

import numpy as np
from scipy.linalg import blas, block_diag, lapack

from bdrlib.algebra import Cholesky, upper_products
from bdrlib.samples import Matrix

SCORED, AUXILIARY = slice(None, -2), slice(-2, None)


class Hessian:
    """A ``diagonal``, a few outer products, and a ``border``: the auxiliary scalars' columns."""

    def __init__(self, size: int) -> None:
        self.diagonal, self.border = np.zeros(size), np.zeros((size, 2))
        self.outers: list[tuple[np.ndarray, np.ndarray]] = []

    def add_outer(self, u: np.ndarray, v: np.ndarray) -> None:
        """Add ``(outer(u, v) + outer(v, u)) / 2``. Short vectors are padded with zeros."""
        pair = np.zeros((2, len(self.diagonal)))
        pair[0, : len(u)], pair[1, : len(v)] = u, v
        self.outers.append((pair[0], pair[1]))

    def solve(self, A: Matrix, curvatures: np.ndarray, vector: np.ndarray) -> np.ndarray:
        """Solve with these parts plus ``A.T @ diag(curvatures) @ A``, formed in the type of A."""
        n, k = A.shape
        if k > 4 * n + 100:
            rows = np.sqrt(curvatures)[:, None] * (A if isinstance(A, np.ndarray) else A.toarray())
            if (solution := self._solve_wide(rows, vector)) is not None:
                return solution
        matrix = np.zeros((k + 2, k + 2))
        matrix[SCORED, SCORED], matrix[:, AUXILIARY] = upper_products(A, curvatures), self.border
        for u, v in self.outers:
            blas.dsyr2(0.5, u, v, a=matrix.T, lower=True, overwrite_a=True)
        diagonal = np.einsum("ii->i", matrix)
        # Rounding must not make it indefinite.
        diagonal[:] = np.maximum(diagonal + self.diagonal, 0) * (1 + 1e-7 * (A.dtype == np.float32))
        return Cholesky(matrix.copy, jitters=(1e-15, 1e-13, 1e-11, 1e-8, 1e-4))(vector)

    def _solve_wide(self, rows: np.ndarray, vector: np.ndarray) -> np.ndarray | None:
        """Solve by Woodbury's formula and refine. ``None`` if that loses too many digits."""
        ends = np.eye(2, len(vector), len(vector) - 2)
        # The border is an outer product too, in which its corner would count twice.
        border = 2 * self.border.T - self.border[AUXILIARY] @ ends
        pairs = [*self.outers, *zip(border, ends, strict=True)]
        factors = np.vstack([np.pad(rows, [(0, 0), (0, 2)]), *map(np.stack, pairs)])
        mixing = block_diag(np.eye(len(rows)), *[[[0, 0.5], [0.5, 0]]] * len(pairs))
        mixed = mixing @ factors
        whole = self.diagonal + np.vecdot(factors.T, mixed.T)
        give = 1 / (self.diagonal + 1e-12 * whole)  # some variables have no curvature of their own
        lu, pivots, _ = lapack.dgetrf(np.eye(len(mixing)) + (mixed * give) @ factors.T)
        solution, left = np.zeros(len(vector)), vector
        for _ in range(4):
            absorbed = lapack.dgetrs(lu, pivots, mixed @ (give * left))[0] @ factors
            solution += give * (left - absorbed)
            left = vector - self.diagonal * solution - (mixed @ solution) @ factors
            if left**2 @ (1 / whole) < 1e-16 * (vector @ solution):
                return solution
        return None
