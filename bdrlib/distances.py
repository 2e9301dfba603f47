"""Exact distances between two weighted samples.

A sample is an array of points, of shape ``(n,)`` or ``(n, d)``, or a list of functions in one
RKHS (fitted kernel estimators will do), which are compared in its norm. Weights default to equal
and are normalised. ``norm`` is the ground norm on points: 1, 2 or ``inf``.

Transport takes 64 bytes a pair of points, so ``bdrlib.samples.MEMORY_LIMIT`` admits 8,192 points a
side. On the line, ``kantorovich`` and ``fortet_mourier`` only sort, and have no limit.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import csgraph_from_dense, floyd_warshall
from scipy.spatial.distance import cdist
from sklearn.utils import check_array

from bdrlib.samples import check_memory, check_no_gaps, check_weights, distinct_rows

Weights = ArrayLike | None

MAX_PATH_POINTS = 3_000
MAX_PIVOTS = 10**9

_EPS = np.finfo(float).eps
_METRICS = {1: "cityblock", 2: "euclidean", np.inf: "chebyshev"}


class UpperBound(float):
    """A number that bounds a distance from above, and says so when shown."""

    def __repr__(self) -> str:
        return f"UpperBound({float(self)!r})"


def kantorovich(
    a: Any, b: Any, a_weight: Weights = None, b_weight: Weights = None, *, norm: float = 2
) -> float:
    """The Kantorovich (1-Wasserstein) distance: the least mean distance that mass must travel.

    >>> kantorovich([0, 1], [0, 5])
    2.0
    """
    return _Pool(a, b, a_weight, b_weight, norm).kantorovich()


def prokhorov(
    a: Any, b: Any, a_weight: Weights = None, b_weight: Weights = None, *, norm: float = 2
) -> float:
    """The Prokhorov distance: the least ``e`` such that all but a mass ``e`` moves at most ``e``.

    >>> prokhorov([0, 1, 2, 3], [0.1, 1.1, 2.1, 10])
    0.25
    """
    pool = _Pool(a, b, a_weight, b_weight, norm)
    pool.merge()
    rows, columns = np.flatnonzero(pool.p), np.flatnonzero(pool.q)
    distance = pool.distances(rows, columns)
    best, radii = 1.0, np.unique(np.append(distance[distance < 1], 0))
    while radii.size:
        radius = radii[radii.size // 2]
        stranded = _stranded(distance > radius, pool.p[rows], pool.q[columns])
        best = min(best, max(radius, stranded))
        # The stranded mass falls as the radius grows, so the two bracket the answer.
        if stranded > radius:
            radii = radii[(radii > radius) & (radii < best)]
        else:
            radii = radii[max(np.count_nonzero(radii <= stranded) - 1, 0) : radii.size // 2]
    return float(best)


def fortet_mourier(
    a: Any,
    b: Any,
    a_weight: Weights = None,
    b_weight: Weights = None,
    *,
    p: float = 2,
    norm: float = 2,
) -> float:
    """The Fortet-Mourier distance of order ``p``, which charges more far from the origin.

    It is the largest difference in the mean of any ``h`` with
    ``|h(u) - h(v)| <= max(1, |u|, |v|)**(p - 1) * |u - v|``. The value is exact on the line and at
    ``p = 1``. Otherwise it is an `UpperBound`: the distance when the space holds only the pooled
    points, of which there may be ``MAX_PATH_POINTS``.

    >>> fortet_mourier([0], [3], p=2)
    5.0
    >>> fortet_mourier([[0, 0]], [[3, 0]], p=2)
    UpperBound(9.0)
    """
    if not 1 <= p < np.inf:
        raise ValueError(f"The order p must be finite and at least 1, not {p}.")
    pool = _Pool(a, b, a_weight, b_weight, norm)
    if p == 1:
        return pool.kantorovich()
    if pool.on_line:
        # In the coordinate whose derivative is max(1, |t|)**(p - 1), the distance is Kantorovich's.
        size = np.abs(pool.points)
        stretched = np.where(size > 1, 1 + (size**p - 1) / p, size)
        pool.points = _finite(np.sign(pool.points) * stretched)
        return pool.kantorovich()
    pool.merge()
    if len(pool.p) > MAX_PATH_POINTS:
        raise ValueError(f"{len(pool.p):,} pooled points exceed the limit of {MAX_PATH_POINTS:,}.")
    everything = np.arange(len(pool.p))
    growth = np.maximum(1, pool.norms()) ** (p - 1)
    step = _finite(np.maximum.outer(growth, growth) * pool.distances(everything, everything))
    paths = floyd_warshall(csgraph_from_dense(step, null_value=np.inf))
    return UpperBound(pool.move_excess(lambda rows, columns: paths[np.ix_(rows, columns)]))


def transport(cost: ArrayLike, a_weight: Weights = None, b_weight: Weights = None) -> float:
    """The least mean cost of a coupling, for a non-negative ``cost`` of shape ``(n, m)``.

    Entries may be huge or infinite; the value is ``inf`` if every coupling uses an infinite one.
    A solve that stops early, or that its dual does not confirm to 1e-6, raises ``RuntimeError``.
    Masses are rounded to about 1e-16 of the total, so a value that rests on less is not resolved.

    >>> transport([[1, 1e32], [np.inf, 2]])
    1.5
    """
    matrix = check_array(cost, dtype=float, ensure_all_finite=False, input_name="cost")
    _check_size(*matrix.shape)
    if not matrix.min() >= 0:
        raise ValueError("cost must be non-negative and not NaN.")
    p, q = check_weights(a_weight, matrix.shape[0]), check_weights(b_weight, matrix.shape[1])
    kept = matrix if p.all() and q.all() else matrix[np.ix_(p > 0, q > 0)]
    return _transport(kept, p[p > 0], q[q > 0])


def _transport(cost: np.ndarray, p: np.ndarray, q: np.ndarray) -> float:
    p, q = p / p.sum(), q / q.sum()
    floor = max(p @ cost.min(axis=1), q @ cost.min(axis=0))
    largest = cost.max()
    if np.isinf(largest) and (np.isinf(floor) or _stranded(np.isinf(cost), p, q)):
        return np.inf
    # Huge entries drown the others in the solver's rounding, so costs are capped. That can only
    # lower the value: a plan that gains nothing from the cap is optimal for the true costs too.
    cap = min(largest, 1e3 * (floor or cost.min(where=cost > 0, initial=np.inf)))
    if cap in (0, np.inf):
        return 0.0
    while True:
        reduced = np.minimum(cost, cap)
        reduced /= cap
        _shift(reduced, p, q)
        rows, columns, mass, dual = _simplex(reduced, p, q)
        paid = cost[rows, columns]
        value = float(mass @ paid)
        if value <= (1 + 1e-12) * (mass @ np.minimum(paid, cap)):
            break
        cap = min(largest, 1e3 * cap)
    reduced -= dual[:, None]
    gap = cap * (mass @ (reduced[rows, columns] - reduced.min(axis=0)[columns]))
    # A weight below rounding is never shipped, which matters only if shipping it is dear.
    lost_p = np.bincount(rows, mass, len(p)) < p / 2
    lost_q = np.bincount(columns, mass, len(q)) < q / 2
    lost = p[lost_p] @ cost[lost_p].min(axis=1) + q[lost_q] @ cost[:, lost_q].min(axis=0)
    if (value and gap > 1e-6 * value) or lost > 1e-6 * value:
        raise RuntimeError("The weights span too many orders of magnitude for an exact transport.")
    return value


def _shift(cost: np.ndarray, p: np.ndarray, q: np.ndarray) -> None:
    """Subtract Sinkhorn's estimate of the duals: no plan's rank changes, and pivots are saved."""
    cost -= p @ cost
    cost -= cost.min(axis=1, keepdims=True)
    heat = 0.025 * cost.mean() + 1e-30
    kernel = np.multiply(cost, -1 / heat, dtype=np.float32)
    # The floors and the normalisation keep every number within the range of float32.
    np.exp(np.maximum(kernel, -30, out=kernel), out=kernel)
    p, q, scaling = (x.astype(np.float32) + 1e-9 for x in (p, q, q))
    for _ in range(15):
        scaling = q / (p / (kernel @ scaling) @ kernel)
        scaling /= scaling.max()
    cost -= heat * np.log(scaling / q)
    cost -= cost.min(axis=1, keepdims=True)


def _stranded(barred: np.ndarray, p: np.ndarray, q: np.ndarray) -> float:
    """The least mass that must take a barred route."""
    rows, columns, mass, _ = _simplex(barred, p, q)
    return float(mass @ barred[rows, columns])


def _simplex(cost: np.ndarray, p: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, ...]:
    """An optimal plan for costs of order 1, as rows, columns and masses, and the rows' dual."""
    import ot  # Slow to import, and not needed on the line.

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        cost = np.ascontiguousarray(cost, float)
        plan, log = ot.emd(p, q, cost, MAX_PIVOTS, log=True, check_marginals=False)  # both sum to 1
    if log["result_code"] != 1:
        raise RuntimeError(f"The transport solve stopped early: {log['warning']}")
    rows, columns = np.divmod(np.flatnonzero(plan > 0), len(q))
    mass = plan[rows, columns]
    # Rounding in the weights leaves crumbs of mass, which a huge cost would turn into a value.
    real = mass > np.minimum(8 * _EPS * sum(cost.shape), 1e-6 * np.minimum(p[rows], q[columns]))
    return rows[real], columns[real], mass[real], log["u"]


class _Pool:
    """Two samples as the weights ``p`` and ``q`` on one array of points or functions."""

    def __init__(self, a: Any, b: Any, a_weight: Weights, b_weight: Weights, norm: float) -> None:
        if norm not in _METRICS:
            raise ValueError(f"norm must be 1, 2 or inf, not {norm!r}.")
        if hasattr(a, "columns") and hasattr(b, "columns") and list(a.columns) != list(b.columns):
            raise ValueError("a and b must have the same columns in the same order.")
        a, b = _sample(a, "a"), _sample(b, "b")
        if a.shape[1:] != b.shape[1:]:
            raise ValueError(f"a and b lie in different spaces: shapes {a.shape} and {b.shape}.")
        self.functions, self.on_line, self.norm = a.ndim == 1, a.shape[1:] == (1,), norm
        if self.functions and norm != 2:
            raise ValueError("Functions are compared in their RKHS norm; leave norm at 2.")
        p, q = check_weights(a_weight, len(a)), check_weights(b_weight, len(b))
        self.weighted, self.split = a_weight is not None or b_weight is not None, len(a)
        self.points = np.concatenate([a, b])
        self.p = np.concatenate([p / p.sum(), np.zeros(len(b))])
        self.q = np.concatenate([np.zeros(len(a)), q / q.sum()])

    def merge(self) -> None:
        """Keep each distinct point once."""
        if self.functions:
            return
        first, group = distinct_rows(self.points)
        if len(first) < len(group):
            self.points = self.points[first]
            self.p, self.q = np.bincount(group, self.p), np.bincount(group, self.q)

    def norms(self) -> np.ndarray:
        if self.functions:
            return np.array([f.norm() for f in self.points])
        return np.linalg.norm(self.points, self.norm, axis=1)

    def distances(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        _check_size(len(rows), len(columns))
        left, right = self.points[rows], self.points[columns]
        if self.functions:
            return left[0].distances(list(left), list(right))
        # A power of two rescales exactly, and keeps the squares inside the range of floats.
        unit = np.ldexp(1.0, np.frexp(np.abs(self.points).max())[1] - 1)
        left /= unit
        right /= unit
        distance = cdist(left, right, _METRICS[self.norm])
        return _finite(np.multiply(distance, unit, out=distance))

    def kantorovich(self) -> float:
        if self.on_line and not self.weighted:
            samples = np.split(self.points[:, 0], [self.split])
            return _area_between_quantiles(*sorted(samples, key=len))
        if self.on_line:
            order = np.argsort(self.points[:, 0])
            return _area_between_cdfs(self.points[:, 0][order], (self.p - self.q)[order])
        self.merge()
        return self.move_excess(self.distances)

    def move_excess(self, metric: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float:
        """Transport under a metric, which leaves shared mass where it is."""
        excess, rounding = self.p - self.q, 8 * _EPS * (self.p + self.q)
        rows, columns = np.flatnonzero(excess > rounding), np.flatnonzero(excess < -rounding)
        if not (rows.size and columns.size):
            return 0.0
        value = _transport(metric(rows, columns), excess[rows], -excess[columns])
        return float(excess[rows].sum() * value)


def _area_between_quantiles(few: np.ndarray, many: np.ndarray) -> float:
    """With equal weights, each of the many points sends its mass to two neighbours at most."""
    few, many, m, n = np.sort(few), np.sort(many), len(few), len(many)
    first, filled = np.divmod(np.arange(0, m * n, m), n)
    spilt = np.maximum(filled + (m - n), 0) / m
    further = np.abs(many - few.take(first + 1, mode="clip"))
    return float((1 - spilt) @ np.abs(many - few[first]) + spilt @ further) / n


def _area_between_cdfs(points: np.ndarray, signed: np.ndarray) -> float:
    """The area under ``|cumsum(signed)|``, summed from both ends to keep light tails exact."""
    middle = min(int(np.searchsorted(np.abs(signed).cumsum(), 1)), len(points) - 1)
    area = 0.0
    for half in (slice(None, middle + 1), slice(-1, middle - len(points) - 1, -1)):
        mass = signed[half][:-1]
        height = np.abs(mass.cumsum())
        height[height <= _EPS * (8 * np.abs(mass) + height).cumsum()] = 0  # Only rounding.
        area += float(height @ np.abs(np.diff(points[half])))
    return area


def _sample(sample: Any, name: str) -> np.ndarray:
    """Points as floats of shape ``(n, d)``, or functions as objects of shape ``(n,)``."""
    if isinstance(sample, list | tuple) and sample:
        if hasattr(sample[0], "fit") and not all(hasattr(m, "function_") for m in sample):
            raise ValueError(f"{name} must hold fitted kernel estimators.")
        if hasattr(sample[0], "fit") or hasattr(sample[0], "distances"):
            return np.fromiter((getattr(f, "function_", f) for f in sample), object)
    check_no_gaps(sample, name)
    # check_array takes a tenth of a small transport's time, so it sees only what may need it.
    plain = type(sample) is np.ndarray and sample.dtype == float and sample.ndim in (1, 2)
    if not (plain and sample.size and np.isfinite(sample).all()):
        sample = check_array(sample, dtype=float, ensure_2d=False, input_name=name)
    return sample.reshape(len(sample), -1)


def _check_size(n: int, m: int) -> None:
    check_memory(64 * n * m, f"Transport between {n:,} and {m:,} points", "Subsample them.")


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError("The distance overflows: rescale the points or lower the order.")
    return values
