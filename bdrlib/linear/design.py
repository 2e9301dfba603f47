"""The feature matrix in the solvers' units, and the linear algebra done on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bdrlib import samples
from bdrlib.algebra import squared
from bdrlib.samples import Matrix, check_memory


@dataclass(frozen=True)
class Design:
    """Features ``X`` with their root mean squares ``scale``. Coefficients end in the intercept."""

    X: Matrix
    scale: np.ndarray
    intercept: bool

    def scores(self, theta: np.ndarray) -> np.ndarray:
        return self.X @ theta[:-1] + theta[-1]

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        """The gradient of ``slopes @ scores(theta)``."""
        few = len(slopes) > 1000 and 4 * np.count_nonzero(rows := slopes != 0) < len(slopes)
        products = self.X[rows].T @ slopes[rows] if few else self._transposed @ slopes
        return np.append(products, self.intercept * slopes.sum())

    def block(self, rows: np.ndarray | None = None, columns: np.ndarray | None = None) -> Matrix:
        """Part of the matrix and the intercept's column, dense unless that would be wasteful."""
        part = self.X if rows is None else self.X[rows]
        columns = np.arange(len(self.scale)) if columns is None else columns
        n, d, some = part.shape[0], len(columns), len(columns) < len(self.scale)
        _check_width(d)
        if isinstance(part, np.ndarray):
            ones = np.full((n, 1), float(self.intercept))
            return np.hstack([part[:, columns] if some else part, ones])
        places = np.full(len(self.scale), d, dtype=part.indices.dtype)
        places[columns] = np.arange(d)
        places = places.take(part.indices)
        if not _stays_sparse(np.count_nonzero(places < d), n * d):
            # The columns left out pile up in the last one, which is quicker than removing them.
            dense = sparse.csr_array((part.data, places, part.indptr), (n, d + 1)).toarray()
            dense[:, -1] = self.intercept
            return dense
        part = part[:, columns] if some else part
        ends = part.indptr[1:]  # sparse.hstack takes several times as long
        entries = np.insert(part.data, ends, self.intercept), np.insert(part.indices, ends, d)
        starts = part.indptr + np.arange(n + 1, dtype=ends.dtype)
        return sparse.csr_array((*entries, starts), (n, d + 1))

    def tall_block(self, columns: np.ndarray) -> Matrix:
        """A :meth:`block` of every row. A sparse one is stored by column, and may be any width."""
        if isinstance(self.X, np.ndarray):
            return self.block(columns=columns)
        part = self._by_column[:, np.append(columns, len(self.scale))]
        if _stays_sparse(part.nnz, part.shape[0] * part.shape[1]):
            return part
        _check_width(len(columns))
        return part.toarray(order="C")

    @cached_property
    def _by_column(self) -> sparse.csc_array:
        X, (n, d) = sparse.csc_array(self.X), self.X.shape
        rows, end = np.arange(n, dtype=X.indices.dtype), X.indptr[-1:] + n
        last = np.full(n, float(self.intercept)), rows, end
        arrays = map(np.append, (X.data, X.indices, X.indptr), last)
        return sparse.csc_array(tuple(arrays), (n, d + 1))

    @cached_property
    def row_space(self) -> tuple["Design", np.ndarray]:
        """The rows in an orthonormal basis of their span, and that basis as weights on the rows."""
        n = self.X.shape[0]
        check_memory(32 * n**2, f"The Gram matrix of {n} rows", "Use fewer rows or features.")
        products = self.X @ self.X.T
        values, vectors = np.linalg.eigh(
            products if isinstance(products, np.ndarray) else products.toarray()
        )
        keep = values > 1e-14 * values[-1]
        lengths, vectors = np.sqrt(values[keep]), vectors[:, keep]
        return Design(vectors * lengths, lengths / np.sqrt(n), self.intercept), vectors / lengths

    def leverage(self, support: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """How freely each score moves, if rows weighted by ``support`` pin down ``columns``."""
        if isinstance(self.X, np.ndarray):
            return np.ones(len(support))  # it is rare features that make rows differ
        freedom = np.zeros(len(self.scale))
        freedom[columns] = 1 / (self._squares.T @ support)[columns]
        return np.sqrt(self._squares @ freedom + self.intercept / support.sum() + 1e-300)

    @cached_property
    def _squares(self) -> Matrix:
        return squared(self.X)

    @cached_property
    def _transposed(self) -> Matrix:
        return self.X.T


def _check_width(d: int) -> None:
    check_memory(
        24 * d**2,
        f"The Newton system for {d} features",
        "Use fewer features, or a Wasserstein ball with norm=inf, which selects its own.",
    )


def _stays_sparse(entries: int | np.integer, size: int) -> bool:
    return int(entries) < 0.03 * size or 32 * size > samples.MEMORY_LIMIT


def compact(X: Matrix) -> Matrix:
    """``X`` as a dense or canonical CSR matrix, whichever is faster to multiply by."""
    n, d = X.shape
    small = n * d < 50_000
    if not isinstance(X, np.ndarray):
        if small or X.nnz > 0.5 * n * d:
            return X.toarray()
        X = sparse.csr_array(X, copy=True)
        X.sum_duplicates()
        X.eliminate_zeros()
        return X
    probe = X[:: max(n // 64, 1)]
    if small or np.count_nonzero(probe) > 0.3 * probe.size:
        return X
    # Several times faster than csr_array(X), which goes through coordinate pairs.
    filled = np.flatnonzero(X != 0)
    starts = np.searchsorted(filled, np.arange(n + 1) * d)
    index = sparse.get_index_dtype(maxval=n * d)
    columns = filled.astype(index) - np.repeat(np.arange(n, dtype=index) * d, np.diff(starts))
    return sparse.csr_array((X.ravel()[filled], columns, starts.astype(index)), (n, d))
