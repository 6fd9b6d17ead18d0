"""The published figures against their exact values, and the reported std against the empirical one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import figures_problems as problems
from benchmarks.figures import MIXED, STD_FIGURES, compute_std_ratios
from benchmarks.figures_problems import Figure, compute_mean_error
from tests.conftest import ROOT
from vitalfew.sensitivity.technique_table import format_technique_table


def format_figure_id(figure):
    return f"{figure.technique}-{figure.size}-{'-'.join(figure.options.values())}"


@pytest.mark.parametrize(
    "figure",
    [figure for figure in problems.MANUAL_ROWS if figure.technique in ("morris", "fast")],
    ids=format_figure_id,
)
def test_structured_designs_match_published_accuracy(figure):
    mean_error = np.mean(
        [compute_mean_error(figure.compute_scores(seed), figure.exact) for seed in range(20)]
    )
    assert mean_error <= compute_mean_error(figure.published, figure.exact)


@pytest.mark.parametrize(("technique", "rows"), [("kraskov", 500), ("histogram", 2000)])
def test_mutual_information_centers_on_the_exact_shares(technique, rows):
    figure = Figure(problems.SQUARES, technique, rows, problems.SQUARES_EXACT)
    assert_allclose(
        np.mean([figure.compute_scores(seed) for seed in range(10)], axis=0), figure.exact, atol=0.04
    )


def test_ridge_warns_about_even_effects():
    result = problems.SQUARES.score_table("ridge", 500, 100)
    assert (result.scores["y"] == 0).all()
    assert any("cannot see curved effects" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    "figure", [figure for figure in problems.OTHER_MANUAL_ROWS if figure.is_square_root], ids=format_figure_id
)
def test_square_roots_of_scores_match_exact_values(figure):
    # Mutual information is not a variance: by integration its share is about 0.39.
    exact, tolerance = (0.39, 0.04) if figure.technique in ("kraskov", "histogram") else (1 / 3, 0.005)
    assert figure.compute_scores(100)[0] == pytest.approx(exact, abs=tolerance)


def test_kraskov_finds_weak_input_insignificant():
    results = [problems.FAINT.score_table("kraskov", 200, seed) for seed in range(10)]
    assert all(
        result.significant.loc["x1", "y"] and not result.significant.loc["x3", "y"] for result in results
    )
    assert_allclose(
        np.mean([result.scores["y"] for result in results], axis=0), problems.FAINT_EXACT, atol=0.1
    )


@pytest.mark.parametrize("technique", ["classic", "gp"])
def test_gravity_inputs_are_ranked_from_thirty_rows(technique):
    scores = problems.GRAVITY.score_table(technique, 30, 100).scores["y"]
    assert scores["x1"] > scores[["x2", "x3"]].max()
    assert scores[["x2", "x3"]].min() > 3 * scores["x4":].max()


RCR_EXACT = [
    (0.333, 0.667),
    (0.333, 0.667),
    (0.091, 0.909),
    (0.091, 0.909),
    (0.462, 0.538),
    (0.401, 0.599),
    (0.251, 0.749),
    (0.309, 0.691),
    (0.614, 0.315, 0.071),
    (0.436, 0.505, 0.059),
]


@pytest.mark.parametrize(("figure", "exact"), list(zip(problems.PAPER_ROWS, RCR_EXACT, strict=True)))
def test_rcr_matches_exact_ratios(figure, exact):
    assert_allclose(figure.exact, exact, atol=0.0015)
    assert_allclose(figure.compute_scores(100), exact, atol=0.03)


@pytest.mark.parametrize(
    "figure",
    [
        figure
        for figure in STD_FIGURES
        if figure.problem is MIXED and figure.technique not in ("smbfast", "rcr")
    ]
    + [Figure(MIXED, "smbfast", 60, (), options={"surrogate": "quadratic", "accelerator": "5"})],
    ids=format_figure_id,
)
@pytest.mark.thorough
def test_std_is_within_factor_two_of_empirical_std(figure):
    ratios = compute_std_ratios(figure)
    assert ((ratios > 0.5) & (ratios < 2)).all(), ratios


def test_docs_contain_current_technique_table():
    page = ROOT / "docs" / "techniques.md"
    assert format_technique_table() in page.read_text(encoding="utf-8")
