"""Techniques for tables, against closed forms and other libraries."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.feature_selection import mutual_info_regression
from sklearn.linear_model import LinearRegression

import vitalfew
from vitalfew import InputError
from vitalfew.sensitivity.correlations import compute_correlations
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.registry import select_technique
from vitalfew.sensitivity.techniques import histogram
from vitalfew.surrogates.boosting import BoostedTrees
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.polynomial import PolynomialRegression
from vitalfew.utils.ranks import add_jitter, compute_ranks, compute_standardized_ranks


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_dataset(x, y, categorical=()):
    marginals = tuple(
        Marginal.from_values(column, is_ordered=i not in categorical) for i, column in enumerate(x.T)
    )
    names = tuple(f"x{i + 1}" for i in range(x.shape[1]))
    return OutputDataset("y", names, x, y, marginals, tuple((i,) for i in range(len(names))), names, 100)


def test_ranks_average_ties_and_jitter_breaks_them(rng):
    column = rng.integers(0, 9, 200).astype(float)
    assert_allclose(compute_ranks(column) + 1, stats.rankdata(column))
    jittered = add_jitter(compute_standardized_ranks(column), rng)
    assert len(np.unique(jittered)) == 200
    assert_allclose(jittered, stats.zscore(stats.rankdata(column)), rtol=0, atol=1.1e-10)


@pytest.mark.parametrize("neighbors", [1, 5, 30])
def test_kraskov_agrees_with_scikit_learn(rng, neighbors):
    x = rng.normal(size=(500, 3))
    y = x[:, 0] + x[:, 1] ** 2
    result = vitalfew.score(x, y, technique="kraskov", neighbors=neighbors, rank_transform=False)
    expected = mutual_info_regression(x, y, n_neighbors=neighbors, random_state=0)
    assert_allclose(result.indices["y"].clip(lower=0), expected, atol=1e-6)


def test_kraskov_states_the_rows_that_its_neighbors_need(rng):
    with pytest.raises(InputError, match=r"at least 52 \(41 with std=False\)"):
        vitalfew.score(rng.random((50, 2)), rng.random(50), technique="kraskov", neighbors=40)


@pytest.mark.parametrize("use_ranks", [True, False])
@pytest.mark.parametrize(
    ("technique", "rows"), [("kraskov", 5000), ("histogram", 5000), ("histogram", 30_000)]
)
def test_mutual_information_matches_bivariate_normal(rng, technique, rows, use_ranks):
    x = rng.normal(size=(rows, 2))
    y = 0.6 * x[:, 0] + 0.8 * rng.normal(size=rows)
    indices = vitalfew.score(x, y, technique=technique, rank_transform=use_ranks).indices["y"]
    assert_allclose(indices, [-np.log(1 - 0.6**2) / 2, 0], atol=0.03)


@pytest.mark.parametrize(
    ("technique", "rows"), [("kraskov", 2000), ("histogram", 2000), ("histogram", 25_000)]
)
def test_ties_and_categories_leak_no_information(rng, technique, rows):
    x = pd.DataFrame(
        {"a": rng.random(rows), "k": rng.integers(0, 3, rows), "c": rng.choice(list("pqrs"), rows)}
    )
    result = vitalfew.score(x, (4 * x["a"]).astype(int).rename("y"), technique=technique)
    assert_allclose(result.indices["y"], [np.log(4), 0, 0], atol=0.07)


def test_histogram_rank_table_matches_ranked_counts(rng):
    column, y_bins = rng.normal(size=24_000), rng.integers(0, 240, 24_000).astype(np.uint8)
    expected = np.histogram2d(stats.rankdata(column) - 0.5, y_bins, 240, [(0, 24_000), (0, 240)])[0]
    assert (histogram._count_fine_rank_table(column, y_bins) == expected).all()


def test_ridge_is_least_squares_where_rows_are_many(rng):
    x = rng.normal(size=(2000, 3)) * [1, 10, 0.1]
    y = x @ [2, 0.1, 0] + rng.normal(size=2000)
    result = vitalfew.score(x, y, technique="ridge")
    fit = LinearRegression().fit(x, y)
    assert_allclose(result.indices["y"], fit.coef_**2 * x.var(axis=0) / y.var(), atol=1e-3)
    assert result.unexplained["y"] == pytest.approx(1 - fit.score(x, y), abs=1e-3)


def test_ridge_splits_evenly_between_copies(rng):
    x = rng.random((100, 2))[:, [0, 0, 1]]
    scores = vitalfew.score(x, x[:, 0] + x[:, 2], technique="ridge").scores["y"]
    assert scores["x1"] == pytest.approx(scores["x2"])
    assert scores["x1"] > 0.1


def test_hsic_matches_its_definition_by_full_kernels(rng):
    x = rng.random((150, 2))
    y = np.sin(6 * x[:, 0]) + x[:, 1]

    def compute_kernel(column):
        ranks, centering = stats.zscore(stats.rankdata(column)), np.eye(150) - 1 / 150
        return centering @ np.exp(-((ranks[:, None] - ranks) ** 2) / 2) @ centering

    y_kernel = compute_kernel(y)
    expected = [
        ((k * y_kernel).sum() - k.trace() * y_kernel.trace() / 149)
        / (np.linalg.norm(k) * np.linalg.norm(y_kernel))
        for k in map(compute_kernel, x.T)
    ]
    assert_allclose(vitalfew.score(x, y, technique="hsic").indices["y"], expected, atol=1e-3)


def test_hsic_p_values_are_uniform_for_unused_inputs_and_small_for_an_interaction(rng):
    x = rng.uniform(-1, 1, (400, 302))
    p_values = vitalfew.score(x, x[:, 0] * x[:, 1], technique="hsic", std=False).p_values["y"]
    assert p_values[:2].max() < 1e-4
    assert stats.kstest(p_values[2:], "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"surrogate": "linear", "accelerator": 1},
        {"surrogate": "quadratic", "folds": 2},
        {"surrogate": "trees", "accelerator": 5, "index": "main"},
        {"surrogate": "gp", "accelerator": 4},
    ],
    ids=str,
)
def test_smbfast_accepts_every_surrogate(options):
    design = vitalfew.sample(dict.fromkeys("abc", (0, 1)), 60, technique="smbfast", **options)
    result = vitalfew.score(design, design.points @ [2, 1, 0])
    assert_allclose(result.scores["y"], [0.8, 0.2, 0], atol=0.02)
    assert (result.std["y"] < 0.02).all()


@pytest.mark.parametrize("technique", ["smbfast", "rcr"])
def test_duplicate_inputs_get_equal_positive_scores(rng, technique):
    x = rng.random((60, 2))[:, [0, 0, 1]]
    result = vitalfew.score(x, x[:, 0] + x[:, 2], technique=technique)
    assert result.scores.loc["x1", "y"] == pytest.approx(result.scores.loc["x2", "y"], abs=0.02)
    assert result.scores.loc["x1", "y"] > 0.15
    assert any("inseparable" in warning for warning in result.warnings)


def test_rcr_on_correlated_inputs_uses_only_the_rows(rng):
    x = rng.multivariate_normal([0, 0, 0], [[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]], 150)
    y = x[:, 0] + x[:, 2]
    # Given x2, the deviation left in x1 is 0.6.
    scores = vitalfew.score(x, y, technique="rcr").scores["y"]
    assert_allclose(scores, [0.6 / 1.6, 0, 1 / 1.6], atol=0.06)
    with pytest.raises(InputError, match="x1 and x2 depend on each other"):
        vitalfew.score(x, y, technique="rcr", measure="volume")


@pytest.mark.parametrize(
    ("inputs", "rows", "black_box", "expected"),
    [
        (5, 25, False, "ridge"),
        (5, 26, False, "smbfast"),
        (10, 299, False, "smbfast"),
        (10, 300, False, "kraskov"),
        (11, 40, False, "kraskov"),
        (5, 500, False, "kraskov"),
        (5, 501, False, "histogram"),
        (3, 867, True, "morris"),
        (3, 868, True, "fast"),
    ],
)
def test_classic_follows_the_manual(inputs, rows, black_box, expected):
    technique, reason = select_technique("classic", inputs, rows, is_black_box=black_box)
    name = technique.name
    assert name == expected
    assert ("black box" if black_box else "table") in reason


def test_correlations_match_scipy_and_exact_shares(rng):
    x = np.column_stack([rng.uniform(-1, 1, (4000, 3)), rng.integers(0, 3, 4000)])
    y = x[:, 0] + 3 * x[:, 1] ** 2 + (x[:, 3] == 1)
    table = compute_correlations(build_dataset(x, y, categorical=[3]))
    expected = [test(x[:, 0], y).statistic for test in (stats.pearsonr, stats.spearmanr, stats.kendalltau)]
    assert_allclose(table.loc["x1", :"kendall"], expected)
    assert table.loc["x4", :"kendall"].isna().all()
    variances = np.array([1 / 3, 4 / 5, 0, 2 / 9])
    assert_allclose(table["generalized"], variances / variances.sum(), atol=0.03)
    assert abs(table.loc["x2", "pearson"]) < 0.05
    assert table["nonlinear"][:3].idxmax() == "x2"


def test_nonlinear_coefficient_spans_zero_to_one():
    x = np.column_stack([np.arange(100.0), np.arange(100) % 10 + np.arange(100) / 1000])
    assert_allclose(
        compute_correlations(build_dataset(x, np.exp(x[:, 0] / 30)))["nonlinear"], [1, 0], atol=1e-12
    )


def test_generalized_coefficient_detects_even_effect(rng):
    a, b = rng.uniform(-5, 5, (2, 20_000))
    table = compute_correlations(
        build_dataset(np.column_stack([a, b]), (5 * b + 0.2 * a**2) / (3 + a**2 + b**2))
    )
    assert abs(table.loc["x1", "pearson"]) < 0.02
    assert table.loc["x1", "generalized"] > 0.003


def test_polynomial_held_out_predictions_match_refit(rng):
    x = rng.normal(size=(200, 2))
    y = x[:, 0] * x[:, 1] + rng.normal(0, 0.01, 200)
    marginals = build_dataset(x, y).marginals
    model = PolynomialRegression(x, y, marginals, 0, degree=2)
    refit = PolynomialRegression(x[1:], y[1:], marginals, 0, degree=2)
    assert model.held_out_predictions[0] == pytest.approx(refit.predict(x[:1])[0], abs=1e-4)
    assert np.mean((y - model.predict_held_out_without([1])) ** 2) > 0.8 * y.var()
    assert_allclose(model.sample_posterior(x[:5], 20), np.tile(x[:5].prod(axis=1), (20, 1)), atol=0.03)


def test_boosted_trees_find_a_pure_interaction_among_many_inputs(rng):
    x = rng.uniform(-1.7, 1.7, (6000, 20))
    y = x[:, 3] * np.sign(x[:, 11])
    model = BoostedTrees(x, y, build_dataset(x, y).marginals, 0)
    predictions = (
        model.held_out_predictions,
        model.predict_held_out_without([0]),
        model.predict_held_out_without([11]),
    )
    full, without_unused, without_used = (
        np.mean((y[model.held_out_rows] - p) ** 2) / y.var() for p in predictions
    )
    assert full < 0.05
    assert without_unused == pytest.approx(full, rel=0.2)
    assert without_used > 0.9
    assert_allclose(model.sample_posterior(x[:50], 4)[:, :5], model.sample_posterior(x[:5], 4))
