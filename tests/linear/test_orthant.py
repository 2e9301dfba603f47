"""l1-penalised logistic regression, whose own method must agree with CVXPY and the general one."""

import numpy as np
import pytest
from linear_reference import awkward_problem, estimator, optimum, sample
from scipy import sparse
from sklearn.base import clone

from bdrlib import BDRClassifier, Wasserstein, algebra, fit_path, samples
from bdrlib.linear import orthant, solve


def lasso(radius, **parameters):
    return estimator("logistic", Wasserstein(radius, np.inf), **parameters)


def words(n, d, seed=0):
    rng = np.random.default_rng(seed)
    X = sparse.random_array((n, d), density=0.015, format="csr", random_state=rng)
    return X, np.sign(X @ rng.normal(size=d) + 0.5 * rng.normal(size=n))


@pytest.fixture
def unaided(monkeypatch):
    monkeypatch.setattr(solve, "_candidates", lambda *_: iter(()))


@pytest.mark.parametrize(
    "problem", [words(400, 200), sample("logistic", 60, 200)], ids=["sparse", "wide"]
)
@pytest.mark.parametrize("options", [{}, {"ridge": 1e-3, "fit_intercept": False}], ids=repr)
def test_matches_cvxpy_cold_and_along_a_path(problem, options, unaided):
    model = lasso(0.002, **options)
    best = optimum(model, *problem)
    for fit in (model.fit(*problem), fit_path(model, *problem, [0.01, 0.004, 0.002])[-1]):
        assert fit.objective_ == pytest.approx(best, abs=1e-6)
        assert fit.objective_ - fit.gap_ <= best + 1e-8


def test_agrees_with_the_general_solver_on_awkward_data(monkeypatch):
    problems = (awkward_problem(seed) for seed in range(300))
    for seed, (model, arguments) in enumerate(problems):
        if isinstance(model, BDRClassifier):
            radius = 10.0 ** -(seed % 6) * arguments[0].std()
            model.set_params(loss="logistic", ball=Wasserstein(radius, np.inf))
            with monkeypatch.context() as patch:
                patch.setattr(orthant, "applies", lambda _: False)
                general = clone(model).fit(*arguments)
            excess = model.fit(*arguments).objective_ - general.objective_
            assert -general.gap_ - 1e-9 <= excess <= model.gap_ + 1e-9, seed


def test_the_general_solver_takes_over(monkeypatch):
    problem = words(400, 200)
    expected = lasso(0.002).fit(*problem).objective_
    monkeypatch.setattr(algebra.SparseSystem, "solve", lambda *_: None)
    assert lasso(0.002).fit(*problem).objective_ == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "problem", [words(400, 200), sample("logistic", 200, 8)], ids=["sparse", "dense"]
)
def test_equal_columns_get_equal_coefficients(problem):
    X, y = problem
    X = sparse.hstack([sparse.csr_array(X)] * 2)
    first, second = lasso(0.002).fit(X, y).coef_.reshape(2, -1)
    assert first.any()
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_sparse_features_need_no_square_matrix(monkeypatch):
    monkeypatch.setattr(samples, "MEMORY_LIMIT", 24 * 300**2)
    assert np.count_nonzero(lasso(1e-4).fit(*words(2000, 1000)).coef_) > 300


def test_a_zero_model_on_balanced_classes_scores_exactly_zero():
    X = sample("logistic", 98)[0]
    assert not lasso(50).fit(X, np.arange(98) % 2).decision_function(X).any()
