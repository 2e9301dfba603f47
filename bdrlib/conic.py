"""Solving a CVXPY problem with Clarabel, whose tolerances assume numbers of order 1.

CVXPY reduces a problem to: minimise ``x @ P @ x / 2 + c @ x`` with ``b - A @ x`` in a product of
cones. Other units for the variables, the cones and the objective leave that problem as it is.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

# With its default steps Clarabel often stalls on KL balls. The cautious settings take twice as many
# steps as the quick ones, and stall on other problems.
_QUICK = {"max_step_fraction": 0.9}
_CAUTIOUS = _QUICK | {"min_switch_step_length": 1e-3, "min_terminate_step_length": 1e-6}
_FAILURES = {"PrimalInfeasible": "infeasible", "DualInfeasible": "unbounded"}


class Units(NamedTuple):
    """The solver sees ``turn @ rows @ (b - A @ x)``, ``(x - origin) / columns``, and the
    objective times ``cost``."""

    turn: sparse.csr_array  # multiplied into rows, it would round their small entries away
    rows: sparse.csr_array
    origin: np.ndarray
    columns: np.ndarray
    cost: float


def solve(problem: cp.Problem) -> None:
    """Leave the solution in the problem's variables, or raise ``SolverError``."""
    data, chain, inverse = problem.get_problem_data(cp.CLARABEL, solver_opts={})

    def attempt(settings: dict[str, Any], units: Units | None = None) -> SimpleNamespace:
        seen = data if units is None else _rescaled(data, units)
        raw = chain.solve_via_data(problem, seen, solver_opts=dict(settings))
        x, z, s, status = np.array(raw.x), np.array(raw.z), np.array(raw.s), str(raw.status)
        if status == "AlmostSolved" and units is not None and units.origin.any():
            status = "Solved"  # a correction needs few digits, and is kept only if it helps
        error = _error(seen, x, z, s) if status == "Solved" else np.inf
        if units is not None:
            x, z = units.origin + units.columns * x, units.rows.T @ (units.turn @ z) / units.cost
            error /= units.cost
        value = x @ (data["c"] + _gradient(data, x)) / 2
        effort = {"solve_time": raw.solve_time, "iterations": raw.iterations}
        return SimpleNamespace(x=x, z=z, obj_val=value, error=error, status=status, **effort)

    def resolved(found: SimpleNamespace) -> bool:
        return found.error < 1e-5 * abs(found.obj_val)

    found = []
    if _looks_ordinary(data):
        # Refining each step takes a third of the time, and only these cones need it.
        refine = bool(data["dims"].soc or data["dims"].psd)
        found.append(attempt(_QUICK | {"iterative_refinement_enable": refine}))
        if resolved(found[0]):
            return problem.unpack_results(found[0], chain, inverse)
    units = _balanced_units(data, np.zeros(len(data["c"])))
    found.append(balanced := attempt(_CAUTIOUS, units))
    if balanced.error == np.inf:
        found.append(attempt(_CAUTIOUS))
    best = min(found, key=lambda each: (each.error, each.status != "AlmostSolved"))
    # Clarabel's tolerances are relative to the data, which may dwarf the optimum. Seen from the
    # last solution, the data has no offset left.
    for _ in range(3):
        if resolved(best) or best.status not in ("Solved", "AlmostSolved"):
            break
        if not (again := attempt(_CAUTIOUS, _balanced_units(data, best.x))).error < best.error:
            break
        best = again
    # An optimum that stays too small to resolve is zero only if the data itself is not tiny.
    ordinary = np.abs(np.log10(np.append(units.columns, units.cost))).max() < 4
    solved = any(each.error < np.inf for each in (found if ordinary else [balanced]))
    if not (resolved(best) or solved):
        report = _FAILURES.get(balanced.status.removeprefix("Almost"), balanced.status)
        raise cp.SolverError(f"No optimum was found: the solver reports {report!r}.")
    return problem.unpack_results(best, chain, inverse)


def _gradient(data: dict[str, Any], x: np.ndarray) -> np.ndarray:
    return data["c"] + data["P"] @ x if "P" in data else data["c"]


def _error(data: dict[str, Any], x: np.ndarray, z: np.ndarray, s: np.ndarray) -> float:
    """How far the gap and the residuals can move the optimum, to first order, in any units."""
    active = z != 0  # a bound may be infinite
    primal = (data["A"] @ x + s - data["b"])[active]
    dual = data["A"].T @ z + _gradient(data, x)
    return abs(s @ z) + np.abs(z[active]) @ np.abs(primal) + np.abs(x) @ np.abs(dual)


def _looks_ordinary(data: dict[str, Any]) -> bool:
    """Whether the typical entry of every row and column is within four digits of 1."""
    groups = [(np.zeros(len(data[name]), int), data[name]) for name in "bc"]
    for matrix in (data[name].tocoo() for name in "AP" if name in data):
        groups += [(matrix.row, matrix.data), (matrix.col, matrix.data)]
    for group, entries in groups:
        used = (entries != 0) & np.isfinite(entries)
        digits = np.bincount(group[used], np.log10(np.abs(entries[used])))
        if (np.abs(digits) > 4 * np.bincount(group[used])).any():
            return False
    return True


def _rescaled(data: dict[str, Any], units: Units) -> dict[str, Any]:
    columns, turned = sparse.diags_array(units.columns), units.rows @ data["A"]
    scaled = data | {"A": (units.turn @ turned @ columns).tocsc()}
    scaled["b"] = units.turn @ (units.rows @ data["b"] - turned @ units.origin)
    scaled["c"] = units.cost * units.columns * _gradient(data, units.origin)
    if "P" in data:
        scaled["P"] = units.cost * (columns @ data["P"] @ columns)
    return scaled


def _balanced_units(data: dict[str, Any], origin: np.ndarray) -> Units:
    """The units that minimise the sum of the squared logarithms of the problem's numbers.

    The problem in these units is the same whichever units it came in.
    """
    turn, row_logs = _cone_symmetries(data["dims"], len(data["b"]))
    n, free = len(data["c"]), row_logs.shape[1]
    turned, slope = turn @ data["A"], _gradient(data, origin)
    constraints = sparse.hstack([turned, (turn @ data["b"] - turned @ origin)[:, None]]).tocoo()
    costs = sparse.hstack([data.get("P", sparse.coo_array((n, n))), slope[:, None]]).tocoo()
    # The unknown logarithms are the cones', the variables', then the objective's.
    unknown = sparse.eye_array(free + n + 1, format="csr")
    rows, cost = row_logs @ unknown[:free], unknown[[-1]]
    columns = sparse.vstack([unknown[free:-1], 0 * cost], format="csr")  # b and c have no variable
    effects = sparse.vstack(
        [
            rows[constraints.row] + columns[constraints.col],
            columns[costs.row] + columns[costs.col] + cost[0 * costs.row],
        ],
        format="csr",
    )
    entries = np.abs(np.append(constraints.data, costs.data))
    used = np.flatnonzero((entries > 0) & (entries < np.inf))
    effects = effects[used]
    scale = 1 / np.sqrt(np.maximum((effects**2).sum(axis=0), 1))
    fitted = lsqr(effects @ sparse.diags_array(scale), -np.log(entries[used]), iter_lim=500)[0]
    logs = scale * fitted
    stretch = sparse.diags_array(np.exp(rows @ logs))
    return Units(turn, stretch @ turn, origin, np.exp(logs[free:-1]), float(np.exp(logs[-1])))


def _cone_symmetries(dims: Any, m: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """A reflection of the rows, and a basis of the log-scalings after it that keep every cone.

    The reflection writes a second-order cone as ``2 u v >= |rest|**2``, where ``u`` may grow as
    ``v`` shrinks. CVXPY's squares need that: their ``v`` is a constant in any units.
    """
    linear, second_order = dims.zero + dims.nonneg, np.array(dims.soc, dtype=int)
    triangles = [k * (k + 1) // 2 for k in dims.psd]
    sizes = [*[1] * linear, *dims.soc, *triangles, *[3] * (dims.exp + len(dims.p3d))]
    sizes.append(m - sum(sizes))  # cones of any other kind share one scale
    cones = sparse.eye_array(len(sizes), format="csr")[np.repeat(np.arange(len(sizes)), sizes)]
    heads = (linear + np.cumsum(second_order) - second_order)[second_order > 1]
    identity = sparse.eye_array(m, format="csr")
    u, v = identity[heads], identity[heads + 1]
    turn = identity - u.T @ u - v.T @ v + (u.T @ (u + v) + v.T @ (u - v)) / np.sqrt(2)
    return turn, sparse.hstack([cones, (u - v).T], format="csr")
