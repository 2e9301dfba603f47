from functools import partial

import numpy as np
import pandas as pd
import pytest
from linear_reference import sample
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from bdrlib import KL, BDRClassifier, BDRRegressor, Wasserstein
from bdrlib.gaussian import gaussian_regression
from bdrlib.kernel import KernelClassifier
from bdrlib.selection import beta_star, unbiased_beta, validation_path


def regression(n=24, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X.sum(axis=1) + rng.normal(size=n)


def least_squares(radius=0.5, **settings):
    return BDRRegressor(loss="squared", ball=Wasserstein(radius, label_cost="joint"), **settings)


@pytest.mark.parametrize(
    ("point", "low", "high", "expected"),
    [((1, 2), -4, 6, 0.504627), ((1, 2), -1.7, 1.7, 0.341702), ((0, 0), -4, 6, 1.291003)],
)
def test_beta_star_of_the_regression_example(point, low, high, expected):
    w = np.arange(low, high + 0.005, 0.01)
    true, nominal = np.sqrt(2 / np.pi) * np.hypot(1, w - 1), np.abs(point[1] - w * point[0])
    assert beta_star(true, nominal, nominal + np.hypot(1, w)) == pytest.approx(expected, abs=1e-6)


def test_beta_star_is_the_least_weight_that_bounds():
    rng = np.random.default_rng(0)
    true, nominal, premium = rng.random(30), rng.random((50, 30)), rng.random((50, 30))
    least = beta_star(true, nominal, nominal + premium)[:, None]
    assert (true <= nominal + least * premium + 1e-9).all()
    assert (true > nominal + 0.999 * least * premium).any(axis=1).all()


@pytest.mark.parametrize(
    ("costs", "expected"),
    [((1, 1, 1), 0), ((0.1 + 0.2, 0.3, 0.3), 0), ((2, 1, 1), np.inf), ((0, 1, 2), 0)],
)
def test_beta_star_at_its_edges(costs, expected):
    assert beta_star(*costs) == expected


def test_beta_star_reads_columns_as_decisions():
    frame = pd.DataFrame({"true": [2, 3], "nominal": [1, 4], "robust": [5, 5]})
    assert beta_star(*(frame[[name]] for name in frame)) == 0.25


@pytest.mark.parametrize(
    ("costs", "cause"),
    [
        (([1, 2], [1], [3, 3]), "same"),
        (([], [], []), "non-empty"),
        ((np.nan, 1, 2), "NaN"),
        ((1, 2, 1), "below nominal"),
    ],
)
def test_beta_star_refuses_bad_costs(costs, cause):
    with pytest.raises(ValueError, match=cause):
        beta_star(*costs)


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_unbiased_beta_recovers_the_sample_variance(unit):
    y = unit * np.random.default_rng(0).normal(size=7)
    beta = unbiased_beta(least_squares(0.5 * unit), np.zeros((7, 1)), y, n_groups=7, n_repeats=1)
    expected = (y.var(ddof=1) - y.var()) / (unit * y.std() + 0.25 * unit**2)
    assert beta == pytest.approx(expected, rel=1e-3)


def test_unbiased_beta_meets_the_leave_one_out_jackknife():
    X, y = regression(12)
    model = least_squares(fit_intercept=False, concentration=3)
    beta = unbiased_beta(model, X, y, n_groups=12, n_repeats=1)
    squares = [np.linalg.lstsq(np.delete(X, i, 0), np.delete(y, i))[1] for i in range(12)]
    points = np.column_stack([X, y])
    assert gaussian_regression(points.T @ points / 12, 0.5, beta).objective == pytest.approx(
        (np.linalg.lstsq(X, y)[1] - np.mean(squares)).item(), rel=1e-4
    )


def test_unequal_groups_still_remove_the_bias():
    # Every arrangement of fair coins is weighed exactly, so there is no Monte Carlo error.
    model, estimates = least_squares(1), []
    for coins in list(np.ndindex(2, 2, 2))[1:-1]:  # three equal coins have no variance
        beta = unbiased_beta(model, np.zeros((3, 1)), coins, n_groups=2, n_repeats=1)
        estimates.append(np.var(coins) + beta * (2 * np.std(coins) + 1))
    assert sum(estimates) / 8 == pytest.approx(0.25, rel=1e-4)


def test_the_default_groups_see_the_bias_of_a_median():
    # With an even sample, leaving out one row keeps the median optimal and shows no bias.
    y = np.random.default_rng(0).normal(size=20)
    model = BDRRegressor(loss="absolute", ball=Wasserstein(0.1, label_cost=1))
    assert unbiased_beta(model, np.zeros((20, 1)), y) > 0.05


def test_unbiased_beta_says_when_no_weight_will_do():
    with pytest.raises(ValueError, match="radius is too small"):
        unbiased_beta(least_squares(0.001), *regression(), n_repeats=1)


@pytest.mark.parametrize("loss", ["hinge", "logistic", "absolute", "squared"])
def test_unbiased_beta_refuses_a_sample_that_is_fitted_exactly(loss):
    X, y = regression(10, d=12)
    kind = BDRClassifier if loss in BDRClassifier.losses else BDRRegressor
    with pytest.raises(ValueError, match="fits the sample exactly"):
        unbiased_beta(kind(loss=loss, ball=KL()), X, np.sign(y))


def test_unbiased_beta_refuses_barely_separable_data():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.raises(ValueError, match="fits the sample exactly"):
        unbiased_beta(make_pipeline(StandardScaler(), BDRClassifier(loss="logistic")), X, y)


def test_unbiased_beta_takes_pipelines_frames_and_many_classes():
    X, y = regression(45)
    labels = pd.Series(np.array(["low", "mid", "high"])[np.digitize(y, [-1, 1])], index=y)
    model = BDRClassifier(loss="logistic", ball=KL(0.5), ridge=0.01)
    piped = unbiased_beta(
        make_pipeline(StandardScaler(), model), pd.DataFrame(X), labels, n_repeats=1
    )
    plain = unbiased_beta(model, StandardScaler().fit_transform(X), list(labels), n_repeats=1)
    assert 0 < piped < 1 and piped == pytest.approx(plain, rel=1e-3)


def test_validation_path_agrees_with_a_grid_search_over_a_pipeline():
    X, y = regression(40)
    frame = pd.DataFrame({"a": 50 * X[:, 0], "b": X[:, 1], "c": np.where(X[:, 2] > 0, "u", "v")})
    frame.loc[::7, "a"], frame.index = np.nan, frame.index[::-1]
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((numbers, ["a", "b"]), (OneHotEncoder(), ["c"]))
    model = BDRClassifier(loss="logistic", ball=Wasserstein(0.3, label_cost=1), ridge=0.01)
    pipeline = Pipeline([("columns", columns), ("skip", "passthrough"), ("bdr", model)])
    labels, before = pd.Series(np.where(y > 0, "yes", "no")), repr(pipeline)

    scoring = {"accuracy": "accuracy", "loss": "neg_log_loss"}
    grid = {"bdr__beta": [0, 0.6], "bdr__ball__radius": [0.2, 0.01]}
    search = GridSearchCV(pipeline, grid, cv=3, scoring=scoring, refit=False).fit(frame, labels)
    table = validation_path(pipeline, frame, labels, [0.2, 0.01], [0, 0.6], cv=3)
    table, expected = (
        table.sort_values(["radius", "beta"], ascending=[False, True]),
        search.cv_results_,
    )
    assert table["score"].tolist() == pytest.approx(expected["mean_test_accuracy"])
    assert table["score_std"].tolist() == pytest.approx(expected["std_test_accuracy"])
    assert table["loss"].tolist() == pytest.approx(-expected["mean_test_loss"], rel=2e-3)
    assert repr(pipeline) == before and not hasattr(model, "coef_")


def test_every_fit_faces_the_estimators_own_ball():
    X, y = regression()
    train, test = np.arange(16), np.arange(16, 24)
    model = least_squares(0.7, fit_intercept=False)
    table = validation_path(model, X, y, [0, 0.3], [0.5], cv=[(train, test)])
    points = np.column_stack([X, y])[train]
    for row in table.itertuples():
        w = gaussian_regression(points.T @ points / 16, row.radius, row.beta).coef
        error = np.sqrt(np.mean((y - X @ w)[test] ** 2))
        expected = error**2, (error + 0.7 * np.sqrt(1 + w @ w)) ** 2
        assert (row.loss, row.worst_case_loss) == pytest.approx(expected, rel=2e-3)


def test_the_default_ball_is_held_fixed_too():
    X, y = regression()
    default = validation_path(BDRRegressor(), X, y, [0.5], [1], cv=2)
    explicit = validation_path(BDRRegressor(ball=Wasserstein(0.1)), X, y, [0.5], [1], cv=2)
    pd.testing.assert_frame_equal(default, explicit)


def test_weights_equal_copies():
    X, y = regression()
    counts, folds = np.arange(24) % 3, list(KFold(2).split(X))
    copied = [tuple(np.repeat(rows, counts[rows]) for rows in fold) for fold in folds]
    weighted = validation_path(least_squares(), X, y, [0.2], [0.5], folds, sample_weight=counts)
    repeated = validation_path(least_squares(), X, y, [0.2], [0.5], copied)
    pd.testing.assert_frame_equal(weighted, repeated)


def test_the_prior_is_preprocessed_like_the_data():
    (X, y), (X0, y0) = regression(), regression(30, seed=1)
    X, X0, train, test = 100 * X + 5, 100 * X0 + 5, np.arange(16), np.arange(16, 24)
    pipeline = make_pipeline(StandardScaler(), least_squares())
    table = validation_path(pipeline, X, y, [0.5], [0.5], [(train, test)], prior=(X0, y0))
    scale = StandardScaler().fit(X[train]).transform
    fit = least_squares().fit(scale(X[train]), y[train], prior=(scale(X0), y0))
    assert table["score"][0] == pytest.approx(fit.score(scale(X[test]), y[test]), rel=1e-4)


def test_the_bootstrap_scores_only_rows_that_it_did_not_train_on():
    X, y = regression(12, d=20)
    arguments = {"cv": "bootstrap", "n_resamples": 4}
    table = validation_path(least_squares(), X, y, [0.01], [1], **arguments)
    assert clone(least_squares(0.01)).fit(X, y).score(X, y) > 0.99 and table["score"][0] < 0.9
    again = validation_path(least_squares(), X.tolist(), y.tolist(), 0.01, 1, **arguments)
    other = validation_path(least_squares(), X, y, [0.01], [1], random_state=1, **arguments)
    assert table.equals(again) and not table.equals(other)


def test_the_bootstrap_keeps_a_rare_class_in_training():
    X, y = regression()
    labels = np.digitize(y, [0, y.max()])
    table = validation_path(
        BDRClassifier(), sparse.coo_array(X), labels, 0.1, 1, "bootstrap", n_resamples=5
    )
    assert table["score"][0] > 0.5 and table["loss"][0] < table["worst_case_loss"][0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"estimator": make_pipeline(StandardScaler(), Ridge())}, "BDR estimator"),
        ({"radii": []}, "at least one"),
        ({"radii": [-1]}, "radius"),
        ({"betas": [2]}, "beta"),
        ({"y": np.ones(3)}, "inconsistent"),
        ({"sample_weight": np.ones(3)}, "shape"),
        ({"cv": "jackknife"}, "cv"),
        ({"cv": "bootstrap", "n_resamples": 0}, "No split"),
    ],
)
def test_validation_path_names_the_cause_of_bad_input(changes, cause):
    X, y = regression()
    arguments = {"estimator": least_squares(), "X": X, "y": y, "radii": [0.1], "betas": [0.5]}
    with pytest.raises((ValueError, TypeError), match=cause):
        validation_path(**{**arguments, **changes})


def test_groups_reach_the_splitter_and_are_never_ignored():
    (X, y), groups, grid = regression(), np.arange(24) % 4, ([0.1], [0.5])
    splits = list(GroupKFold(2).split(X, y, groups))
    pd.testing.assert_frame_equal(
        validation_path(BDRRegressor(), X, y, *grid, GroupKFold(2), groups=groups),
        validation_path(BDRRegressor(), X, y, *grid, splits),
    )
    with pytest.raises(ValueError, match="would ignore groups"):
        validation_path(BDRRegressor(), X, y, *grid, groups=groups)


def test_validation_path_scores_against_the_ball_it_is_given():
    X, y = sample("squared")
    threat, grid = Wasserstein(0.3), ([0.1, 1], [0.5])
    own = validation_path(BDRRegressor("squared", threat), X, y, *grid)
    given = validation_path(BDRRegressor("squared", Wasserstein(9)), X, y, *grid, ball=threat)
    pd.testing.assert_frame_equal(given, own)


@pytest.mark.parametrize("dtype", ["string", "category", "boolean", object])
def test_a_missing_label_is_named(dtype):
    X, y = sample("hinge")
    labels = pd.Series(y > 0 if dtype == "boolean" else np.where(y > 0, "a", "b"), dtype=dtype)
    labels[3] = None
    for call in (
        BDRClassifier().fit,
        KernelClassifier().fit,
        partial(unbiased_beta, BDRClassifier()),
        partial(validation_path, BDRClassifier(), radii=[0.1], betas=[1]),
    ):
        with pytest.raises(ValueError, match="y contains NaN"):
            call(X, labels)
