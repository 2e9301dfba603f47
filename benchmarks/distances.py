"""The distances beside POT and SciPy. Each peer starts from the points, and must agree to 1e-9."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import ot
from scipy.sparse.csgraph import floyd_warshall
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance, wasserstein_distance_nd

from bdrlib.distances import MAX_PIVOTS, fortet_mourier, kantorovich, prokhorov, transport
from benchmarks.harness import CALLS_PEER, Row, agreeing

Distance = Callable[[np.ndarray, np.ndarray], float]


def pot_transport(cost: np.ndarray) -> float:
    n, m = cost.shape
    return ot.emd2(ot.unif(n), ot.unif(m), cost, numItermax=MAX_PIVOTS)


def pot_kantorovich(a: np.ndarray, b: np.ndarray) -> float:
    return pot_transport(cdist(a, b))


def pot_prokhorov(a: np.ndarray, b: np.ndarray) -> float:
    """Plain bisection on the sorted distances: POT has no Prokhorov distance of its own."""
    distance = cdist(a, b)
    radii, best = np.unique(np.append(distance, 0)), 1.0
    while radii.size:
        middle = radii.size // 2
        stranded = pot_transport(1.0 * (distance > radii[middle]))
        best = min(best, max(radii[middle], stranded))
        radii = radii[middle + 1 :] if stranded > radii[middle] else radii[:middle]
    return best


def scipy_line(a: np.ndarray, b: np.ndarray) -> float:
    return wasserstein_distance(a[:, 0], b[:, 0])


def pot_line(a: np.ndarray, b: np.ndarray) -> float:
    return ot.emd2_1d(a, b, metric="cityblock")


def scipy_fortet_mourier(a: np.ndarray, b: np.ndarray) -> float:
    return scipy_line(*(np.where(abs(x) < 1, x, np.sign(x) * (x**2 + 1) / 2) for x in (a, b)))


def pot_fortet_mourier(a: np.ndarray, b: np.ndarray) -> float:
    points = np.vstack([a, b])
    growth = np.maximum(1, np.linalg.norm(points, axis=1))
    paths = floyd_warshall(np.maximum.outer(growth, growth) * cdist(points, points))
    return pot_transport(paths[: len(a), len(a) :])


CASES: list[tuple[Distance, int, tuple[int, ...], str, Distance, float]] = [
    (kantorovich, 1, (100_000, 1_000_000), "SciPy wasserstein_distance", scipy_line, 1),
    (kantorovich, 1, (100_000, 1_000_000), "POT emd2_1d", pot_line, 1),
    (kantorovich, 10, (100,), "SciPy wasserstein_distance_nd", wasserstein_distance_nd, 1),
    (kantorovich, 10, (200, 2_000), "POT emd2", pot_kantorovich, CALLS_PEER),
    (kantorovich, 784, (500,), "POT emd2", pot_kantorovich, CALLS_PEER),
    (prokhorov, 3, (100, 1_000), "bisection over POT emd2", pot_prokhorov, 1),
    (fortet_mourier, 1, (100_000, 1_000_000), "SciPy on a stretched axis", scipy_fortet_mourier, 1),
    (fortet_mourier, 3, (50, 500), "floyd_warshall and POT emd2", pot_fortet_mourier, CALLS_PEER),
    (kantorovich, 2, (200, 2_000), "POT emd2", pot_kantorovich, CALLS_PEER),
]


def run() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for ours, d, sizes, peer_name, peer, target in CASES:
        for n in sizes:
            m = 9 * n // 10
            a, b = rng.normal(size=(n, d)), 0.2 + rng.standard_t(5, size=(m, d))
            data = f"{n:,} and {m:,} points, dimension {d}"
            calls = partial(ours, a, b), peer_name, partial(peer, a, b)
            yield agreeing(ours.__name__, data, *calls, target)
    for n in (200, 2_000):
        cost, p, q = rng.exponential(size=(n, n)), *rng.dirichlet(np.full(n, 5), 2)
        emd2 = partial(ot.emd2, p, q, cost, numItermax=MAX_PIVOTS)
        weighted = partial(transport, cost, p, q)
        yield agreeing("transport", f"{n:,} × {n:,}", weighted, "POT emd2", emd2, CALLS_PEER)
