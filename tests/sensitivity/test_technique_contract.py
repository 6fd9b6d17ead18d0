"""The contract that every technique in the registry must satisfy."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vitalfew
from vitalfew import InputError
from vitalfew.sensitivity.registry import get_technique, list_table_techniques, list_technique_names

NAMES = list_technique_names()
UNIT = {"x1": (0, 1), "x2": (0, 1), "x3": (0, 1)}
STRUCTURED = [name for name in NAMES if name not in list_table_techniques()]
# These measure dependence, which orders the inputs as variances do but in other proportions.
DEPENDENCE = ("kraskov", "histogram", "hsic")
BUDGETS = {"gp": 30, "smbfast": 30, "rcr": 30, "ridge": 200, "morris": 400, "fast": 2400, "sobol": 5120}

every_technique = pytest.mark.parametrize("technique", NAMES)


def evaluate_linear(points):
    return (2 * points["x1"] + points["x2"]).rename("y")


def build_design(technique, variables=UNIT, **options):
    return vitalfew.sample(variables, BUDGETS.get(technique, 1500), technique=technique, **options)


@cache
def score_linear(technique):
    design = build_design(technique)
    return vitalfew.score(design, evaluate_linear(design.points))


def assert_shares(technique, scores, variances, atol=0.03):
    """Scores of an additive function of two inputs, whose other inputs are unused."""
    sizes = np.sqrt(variances) if technique == "rcr" else np.array(variances, float)
    if technique in DEPENDENCE:
        assert list(np.argsort(-scores.to_numpy())[:2]) == list(np.argsort(-sizes)[:2])
    assert_allclose(scores, sizes / sizes.sum(), atol=0.12 if technique in DEPENDENCE else atol)
    assert scores[sizes == 0].sum() < 0.04


@every_technique
def test_scores_sum_to_one_and_lie_within_their_intervals(technique):
    result = score_linear(technique)
    assert_shares(technique, result.scores["y"], [4, 1, 0])
    assert result.scores["y"].sum() == pytest.approx(1)
    assert ((result.low <= result.scores) & (result.scores <= result.high)).all(axis=None)
    assert list(result.significant["y"]) == [True, True, False]
    assert (result.technique, result.seed, result.failed) == (technique, 100, 0)


@every_technique
@pytest.mark.thorough(quick_cases=3)
def test_design_respects_budget_ranges_and_seed(technique):
    first, repeated, other = (build_design(technique, seed=seed).points for seed in (5, 5, 6))
    assert len(first) <= BUDGETS.get(technique, 1500)
    assert ((first >= 0) & (first <= 1)).all(axis=None)
    assert first.equals(repeated)
    assert not first.equals(other)


@every_technique
def test_scores_ignore_units_constants_and_other_outputs(technique):
    design = build_design(technique, {"x1": (5e6, 7e6), "fixed": (7, 7), "x2": (0, 1e-9), "x3": (-1, 0)})
    y = (design.points["x1"] - 5e6) / 1e6 + design.points["x2"] * 1e9
    outputs = pd.DataFrame({"tiny": 1e-15 * y, "flat": 737.37, "shifted": 1e9 + y})
    result = vitalfew.score(design, outputs, std=False)
    assert list(result.scores.index) == ["x1", "fixed", "x2", "x3"]
    assert result.scores.loc["fixed"].isna().all()
    assert result.std.isna().all(axis=None)
    scores = result.scores.drop("fixed")
    assert (scores["flat"] == 0).all()
    for name in ("tiny", "shifted"):
        assert_allclose(scores[name], score_linear(technique).scores["y"], atol=2e-3)


@every_technique
def test_single_failed_call_is_reported_and_barely_changes_scores(technique):
    design = build_design(technique)
    y = evaluate_linear(design.points)
    y.iloc[7] = np.nan
    result = vitalfew.score(design, y, std=technique != "smbfast")
    assert_shares(technique, result.scores["y"], [4, 1, 0])
    assert result.failed == 1
    assert any("failed" in warning for warning in result.warnings)
    assert technique == "smbfast" or np.isfinite(result.std).all(axis=None)


@every_technique
def test_integers_are_scored(technique):
    design = build_design(technique, {"k": {"range": (1, 3), "integer": True}, "x2": (0, 1)}, std=False)
    assert set(design.points["k"]) == {1, 2, 3}
    scores = vitalfew.score(design, design.points["k"] + design.points["x2"]).scores.iloc[:, 0]
    if technique in ("kraskov", "histogram"):
        # The output reveals both inputs exactly, so a continuous one holds unbounded information.
        assert (scores > 0.1).all()
    else:
        # Mean absolute deviations are 2/3 and 1/4.
        assert_shares(technique, scores, [4 / 9, 1 / 16] if technique == "rcr" else [8, 1])


@every_technique
@pytest.mark.parametrize("labels", [["steel", "alu", "ti"], ["alu", "ti", "steel"]])
@pytest.mark.thorough(quick_cases=3)
def test_categories_are_scored_in_any_order_or_refused_by_name(technique, labels):
    variables = {"metal": labels, "x2": (0, 1), "x3": (0, 1)}
    if get_technique(technique).categories == "refused":
        with pytest.raises(InputError, match=f"{technique} cannot score the categorical metal.*gp"):
            build_design(technique, variables)
        return
    design = build_design(technique, variables, std=False)
    scores = vitalfew.score(design, (design.points["metal"] == "alu") + design.points["x2"]).scores.iloc[:, 0]
    if technique in DEPENDENCE:
        assert min(scores["metal"], scores["x2"]) > 5 * scores["x3"]
    else:
        assert_shares(technique, scores, [16 / 81, 1 / 16, 0] if technique == "rcr" else [8, 3, 0], atol=0.04)


@every_technique
def test_unbounded_distribution_gives_finite_points_and_correct_scores(technique):
    design = build_design(technique, {"x1": stats.norm(10, 2), "x2": (0, 12)}, std=False)
    assert np.isfinite(design.points).all(axis=None)
    scores = vitalfew.score(design, design.points.sum(axis=1)).scores["y"]
    assert_shares(technique, scores, [8 / np.pi, 9] if technique == "rcr" else [1, 3])


@every_technique
def test_group_is_scored_under_its_name(technique):
    groups = {"x1": "Z", "x2": "A", "x3": "Z"}
    design = build_design(technique, {x: {"range": (0, 1), "group": g} for x, g in groups.items()}, std=False)
    result = vitalfew.score(design, design.points @ [1, 3, 1])
    assert list(result.scores.index) == ["Z", "A"]
    assert_shares(technique, result.scores["y"], [4, 9] if technique == "rcr" else [2, 9])
    summed = any("sum of its members" in warning for warning in result.warnings)
    assert summed != get_technique(technique).is_joint


@every_technique
def test_min_rows_is_accepted_and_one_fewer_is_rejected(technique):
    record = get_technique(technique)
    min_rows, min_rows_with_std = (record.min_rows(3, record.options(), std) for std in (False, True))
    with pytest.raises(InputError, match=f"at least {min_rows} calls"):
        vitalfew.sample(UNIT, min_rows - 1, technique=technique)
    for budget in sorted({min_rows, min_rows_with_std}):
        design = vitalfew.sample(UNIT, budget, technique=technique)
        result = vitalfew.score(design, evaluate_linear(design.points))
        assert np.isfinite(result.scores).all(axis=None)
        assert np.isfinite(result.std).all(axis=None) == (budget == min_rows_with_std)
        assert any("without std" in warning for warning in result.warnings) == (budget < min_rows_with_std)


@every_technique
def test_unknown_option_is_rejected(technique):
    with pytest.raises(InputError, match="Unknown option 'colour'"):
        build_design(technique, colour="red")


@pytest.mark.parametrize("technique", list_table_techniques())
def test_scores_ignore_row_order(technique):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.random((min(BUDGETS.get(technique, 200), 200), 3)).round(1), columns=list(UNIT))
    y = evaluate_linear(x) + rng.normal(0, 0.1, len(x))
    options = {"surrogate": "quadratic"} if technique == "smbfast" else {}
    first = vitalfew.score(x, y, technique=technique, **options)
    second = vitalfew.score(x.sample(frac=1, random_state=1), y, technique=technique, **options)
    assert first.scores.loc["x1", "y"] > 0.5
    assert first.scores.equals(second.scores)
    assert first.std.equals(second.std)


@pytest.mark.parametrize("technique", list_table_techniques())
def test_noise_scores_zero_with_a_warning(technique):
    rng = np.random.default_rng(1)
    result = vitalfew.score(rng.random((60, 3)), rng.normal(size=60), technique=technique, std=False)
    assert (result.scores["y"] == 0).all()
    assert any("told from zero" in warning for warning in result.warnings)


@pytest.mark.parametrize("technique", STRUCTURED)
def test_structured_technique_rejects_plain_table(technique):
    x = np.random.default_rng(0).random((1000, 3))
    with pytest.raises(InputError, match=r"needs a design of its own.*gp.*kraskov"):
        vitalfew.score(x, x[:, 0], technique=technique)


@pytest.mark.parametrize("technique", ["gp", "smbfast", "rcr", *STRUCTURED])
def test_pure_interaction_is_detected(technique):
    design = build_design(technique, std=False)
    y = (2 * design.points["x1"] - 1) * (2 * design.points["x2"] - 1)
    result = vitalfew.score(design, y.rename("y"))
    assert_allclose(result.scores["y"], [0.5, 0.5, 0], atol=0.05)
    if "index" in get_technique(technique).options.model_fields:
        assert_allclose(result.indices["y"], [1, 1, 0], atol=0.1)
        main = vitalfew.score(design, y.rename("y"), index="main")
        assert_allclose(main.indices["y"], 0, atol=0.1)
        assert (main.scores["y"] == 0).all()
