import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog, minimize_scalar
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

from bdrlib import BDRRegressor
from bdrlib.balls import KL, ChiSquare, CVaR, ReverseKL, TotalVariation, Wasserstein
from bdrlib.convex import divergence_objective, minimise, wasserstein_objective

DIVERGENCES = [KL, ReverseKL, ChiSquare, TotalVariation, CVaR]


@pytest.mark.parametrize(
    ("losses", "ball", "value"),
    [
        ([1, 2, 3], KL(0.1), 2.360523),
        ([1, 3, 3], KL(0.4), 2.998550),
        ([1, 3, 3], KL(np.log(1.5)), 3),
        ([0, 0, 0, 1], CVaR(0.5), 0.5),
        ([7], ReverseKL(0.3), 7),
    ],
)
def test_divergence_reference_values(losses, ball, value):
    assert minimise(*divergence_objective(losses, ball, beta=1)) == pytest.approx(value, abs=1e-6)


def test_logistic_regression_under_kl():
    X, y = load_breast_cancer(return_X_y=True)
    scores = scale(X)[:, :10] @ cp.Variable(10) + cp.Variable()
    losses = cp.logistic(-cp.multiply(2 * y - 1, scores))
    assert minimise(*divergence_objective(losses, KL(0.1), 1)) == pytest.approx(
        0.31337055, abs=1e-6
    )


@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize(("radius", "beta"), [(0, 1), (0.02, 0.3), (0.6, 1), (0.6, 0), (4, 0.7)])
def test_dual_agrees_with_a_search_over_primal_worst_cases(kind, radius, beta):
    rng = np.random.default_rng(0)
    demand, weights = rng.integers(0, 12, 15), rng.integers(0, 4, 15)
    demand[weights == 0] = 1000

    def cost(order):
        losses = np.maximum(3 * (demand - order), order - demand)
        worst = kind(radius).worst_case_weights(losses, weights)
        return (beta * worst + (1 - beta) * weights / weights.sum()) @ losses

    order = cp.Variable()
    losses = cp.maximum(3 * (demand - order), order - demand)
    value = minimise(*divergence_objective(losses, kind(radius), beta, weights))
    searched = minimize_scalar(cost, bounds=(0, 12), options={"xatol": 1e-9}).fun
    assert value == pytest.approx(searched, rel=1e-6)
    assert value == pytest.approx(cost(order.value), rel=1e-6)


@pytest.mark.parametrize(("kind", "radius"), [(KL, 0.001), (KL, 3), (ReverseKL, 0.001)])
def test_problems_on_which_long_steps_stall(kind, radius):
    demand, order = np.random.default_rng(1).lognormal(4, 0.5, 1500), cp.Variable()
    losses = cp.maximum(3 * (demand - order), order - demand)
    value = minimise(*divergence_objective(losses, kind(radius), beta=1))
    reached = kind(radius).worst_case_weights(losses.value) @ losses.value
    assert value == pytest.approx(reached, rel=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_only_rescale_a_piecewise_linear_problem(unit):
    demand, order = np.random.default_rng(0).lognormal(0, 0.5, 60), cp.Variable()

    def optimum(unit):
        pieces, support = [(-1, order), (4, -4 * order)], ([[1]], [5 * unit])
        ball = Wasserstein(0.2 * unit)
        return minimise(*wasserstein_objective(pieces, unit * demand, ball, support=support))

    assert optimum(unit) / unit == pytest.approx(optimum(1), rel=1e-3)


@pytest.mark.parametrize("unit", [1e-8, 1e-3, 1e3, 1e8])
@pytest.mark.parametrize("ball", [KL(0.1), CVaR(0.2)], ids=repr)
@pytest.mark.parametrize("model", ["location", "portfolio", "huber"])
def test_units_only_rescale_a_quadratic_problem(model, ball, unit):
    rng, w = np.random.default_rng(0), cp.Variable(3)
    X, y = rng.normal(size=(30, 3)), rng.lognormal(0, 0.5, 30)

    def optimum(unit):
        losses, penalty, budget = {
            "location": (cp.square(w[0] - unit * y), 0, []),
            "portfolio": (cp.square(unit * X @ w), 0, [cp.sum(w) == 1]),
            "huber": (cp.huber(X @ w - unit * y, unit), cp.sum_squares(w) / 10, []),
        }[model]
        objective, constraints = divergence_objective(losses, ball)
        value = minimise(objective + penalty, constraints + budget)
        return value / unit**2, w.value[0] / (1 if budget else unit)

    (value, decision), expected = optimum(unit), optimum(1)
    assert value == pytest.approx(expected[0], rel=1e-6)
    assert decision == pytest.approx(expected[1], abs=1e-3)


@pytest.mark.parametrize("seed", range(30))
def test_offsets_and_the_units_of_features_leave_a_regression_as_it_is(seed):
    rng, ball = np.random.default_rng(seed), DIVERGENCES[seed % 5](0.1)
    X, loss = rng.normal(size=(30, 3)), [cp.square, cp.abs, cp.huber][seed % 3]
    y = X @ [1, 2, 3] + rng.normal(size=30)

    def optimum(X, y):
        losses = loss(X @ cp.Variable(3) + cp.Variable() - y)
        value = minimise(*divergence_objective(losses, ball, beta=1))
        assert value == pytest.approx(ball.worst_case_weights(losses.value) @ losses.value, 2e-5)
        return value

    expected = pytest.approx(optimum(X, y), rel=2e-5)
    assert optimum(X, y + 10 ** rng.uniform(3, 9)) == expected
    assert optimum(X * 10 ** rng.uniform(-9, 9, 3), y) == expected


@pytest.mark.parametrize("unit", [1e-7, 1, 1e7])
def test_infinite_bounds_matrix_cones_and_no_constraints(unit):
    w, S = cp.Variable(2), cp.Variable((2, 2), PSD=True)
    bounded = minimise(cp.norm1(w - 3 * unit), [w <= np.array([unit, np.inf])])
    assert bounded / unit == pytest.approx(2, rel=1e-5)
    assert minimise(cp.trace(S), [S[0, 1] == unit]) / unit == pytest.approx(2, rel=1e-5)
    assert minimise(cp.sum_squares(w) - unit * cp.sum(w)) / unit**2 == pytest.approx(-0.5)


def test_multipliers_come_back_in_the_callers_units():
    w = cp.Variable()
    limit = w <= 1e-7
    assert minimise(cp.square(w - 3e-7), [limit]) == pytest.approx(4e-14, rel=1e-6, abs=0)
    assert limit.dual_value == pytest.approx(4e-7, rel=1e-5, abs=0)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("kind", DIVERGENCES)
def test_an_optimum_of_zero(kind, unit):
    X, w = np.random.default_rng(0).normal(size=(20, 3)), cp.Variable(3)
    losses = cp.square(X @ w - unit * X @ [1, 2, 3])
    assert abs(minimise(*divergence_objective(losses, kind(0.1)))) < 1e-7 * unit**2
    assert w.value / unit == pytest.approx([1, 2, 3], abs=1e-3)


def test_a_problem_without_variables():
    assert minimise(*divergence_objective([1, 2, 6], KL(0))) == pytest.approx(3)


def test_no_optimum_is_an_error():
    w = cp.Variable()
    with pytest.raises(cp.SolverError, match="infeasible"):
        minimise(w, [w >= 1, w <= 0])
    with pytest.raises(cp.SolverError, match="unbounded"):
        minimise(*divergence_objective(w * np.array([1, 2]), CVaR()))


def test_the_objective_can_be_a_constraint():
    stake = cp.Variable()
    objective, constraints = divergence_objective(stake * np.array([1, 2, 3]), KL(0.1), beta=1)
    largest = -minimise(-stake, [*constraints, objective <= 1])
    assert largest == pytest.approx(1 / 2.360523, abs=1e-6)


def test_losses_as_a_column_or_a_list():
    w, points = cp.Variable(), np.array([0.0, 1, 2, 5])
    forms = [cp.abs(w - points), cp.abs(w - points[:, None]), [cp.abs(w - x) for x in points]]
    values = [minimise(*divergence_objective(losses, ChiSquare(0.2))) for losses in forms]
    assert values == pytest.approx([values[0]] * 3)


def transport_value(losses_at, samples, p, grid, ball):
    metric = {1: "cityblock", 2: "euclidean", np.inf: "chebyshev"}[ball.norm]
    plan = linprog(
        -np.tile(losses_at(grid), len(samples)),
        A_ub=cdist(samples, grid, metric).reshape(1, -1),
        b_ub=[ball.radius],
        A_eq=np.kron(np.eye(len(samples)), np.ones(len(grid))),
        b_eq=p,
    )
    return -plan.fun


@pytest.mark.parametrize("norm", [1, 2, np.inf])
@pytest.mark.parametrize(("radius", "beta"), [(0, 0.5), (0.3, 1), (1.5, 0.4), (9, 1)])
def test_wasserstein_dual_agrees_with_transport_on_a_grid(norm, radius, beta):
    rng = np.random.default_rng(1)
    samples, weights = rng.integers(0, 4, (5, 2)).astype(float), np.array([1, 2, 0, 3, 1])
    slopes, offsets, p = rng.normal(size=(3, 2)), rng.normal(size=3), weights / weights.sum()
    support = ([[-1, 0], [0, -2], [1, 0], [0, 1], [5, 5]], [0, 0, 4, 4, 30])
    # Vertices and the samples are on this grid, and Euclidean optima lie close to it.
    grid = np.array(list(itertools.product(np.arange(0, 4.01, 0.125), repeat=2)))
    grid = grid[grid.sum(axis=1) <= 6]

    def losses_at(points):
        return (points @ slopes.T + offsets).max(axis=1)

    ball, pieces = Wasserstein(radius, norm), list(zip(slopes, offsets, strict=True))
    value = minimise(*wasserstein_objective(pieces, samples, ball, beta, weights, support))
    worst = transport_value(losses_at, samples, p, grid, ball)
    reached = beta * worst + (1 - beta) * p @ losses_at(samples)
    assert -1e-6 < value - reached < (2e-3 if norm == 2 else 1e-6)


def test_the_worst_case_may_split_an_atom():
    support = ([[1], [-1]], [2, 0])
    formulation = wasserstein_objective([(1, -1), (0, 0)], [0], Wasserstein(0.5), 1, None, support)
    assert minimise(*formulation) == pytest.approx(0.25, abs=1e-7)


@pytest.mark.parametrize(("norm", "dual"), [(1, np.inf), (2, 2), (np.inf, 1)])
def test_absolute_regression_on_the_whole_space_is_a_norm_penalty(norm, dual):
    rng = np.random.default_rng(2)
    X, weights = rng.normal(size=(12, 3)), rng.integers(0, 3, 12)
    y, w = X @ [1, -2, 0] + rng.normal(size=12), cp.Variable(3)
    penalised = weights @ cp.abs(y - X @ w) / weights.sum() + 0.4 * 0.3 * cp.norm(w, dual)
    pieces = [(w, -y), (-w, pd.Series(y))]
    formulation = wasserstein_objective(
        pieces, pd.DataFrame(X), Wasserstein(0.3, norm), 0.4, weights
    )
    assert minimise(*formulation) == pytest.approx(minimise(penalised), rel=1e-6)


def test_a_float32_sample_on_a_wall_is_inside():
    samples = np.array([0.1, 0.05], dtype=np.float32)
    formulation = wasserstein_objective([(1, 0)], samples, Wasserstein(1), 1, None, ([[1]], [0.1]))
    assert minimise(*formulation) == pytest.approx(0.1, abs=1e-7)


W = cp.Variable(2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"losses": cp.sum_squares(W)}, "one loss per sample"),
        ({"losses": -cp.square(W)}, "convex"),
        ({"losses": cp.Variable((2, 2))}, "vector"),
        ({"losses": W - np.array([1, np.nan])}, "NaN"),
        ({"ball": Wasserstein()}, "divergence ball"),
        ({"ball": KL(-1)}, "radius"),
        ({"beta": 1.1}, "beta"),
        ({"sample_weight": [1, -1]}, "negative"),
        ({"sample_weight": [1, 1, 1]}, "shape"),
    ],
)
def test_bad_divergence_input_names_its_cause(changes, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        divergence_objective(**{"losses": W, "ball": KL(), **changes})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pieces": []}, "empty"),
        ({"pieces": [(1, 0)]}, "needs 2 entries"),
        ({"pieces": [(W, [1, 2])]}, "offset 1 or 3"),
        ({"pieces": [(cp.square(W), 0)]}, "affine"),
        ({"pieces": [(W, np.inf)]}, "infinity"),
        ({"samples": [[np.nan, 1]]}, "NaN"),
        ({"ball": KL()}, "Wasserstein"),
        ({"ball": Wasserstein(label_cost=1)}, "label_cost"),
        ({"ball": Wasserstein(norm=3)}, "norm"),
        ({"support": ([[1, 0]], [0.5])}, "outside the support"),
        ({"support": ([[1, 0, 0]], [5])}, "shape"),
    ],
)
def test_bad_wasserstein_input_names_its_cause(changes, cause):
    arguments = {"pieces": [(W, 0)], "samples": np.ones((3, 2)), "ball": Wasserstein()}
    with pytest.raises((ValueError, TypeError), match=cause):
        wasserstein_objective(**{**arguments, **changes})


@pytest.mark.parametrize("seed", range(25))
def test_huge_offsets_on_which_the_first_solves_fall_short(seed):
    rng = np.random.default_rng(seed)
    X, ball = rng.normal(size=(rng.choice([40, 150]), 3)), DIVERGENCES[seed % 5](0.1)
    y = 1e6 * (X @ rng.normal(size=3) + rng.standard_t(3, len(X)) + 1e4)
    X *= rng.choice([1e-3, 1, 1e6])
    losses = cp.square(X @ cp.Variable(3) + cp.Variable() - y)
    expected = BDRRegressor("squared", ball, beta=0.3).fit(X, y).objective_
    assert minimise(*divergence_objective(losses, ball, 0.3)) == pytest.approx(expected, rel=3e-5)
