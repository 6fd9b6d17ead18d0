"""Tables from planned experiments: the simplest model is reported, and the intervals cover its aliases."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest

import vitalfew
from benchmarks.interval_coverage.designs import build_plackett_burman
from vitalfew.surrogates.fit import fit_surrogate
from vitalfew.surrogates.levels import is_factorial_design
from vitalfew.surrogates.marginal import Marginal


def build_factorial(names, center_count=0):
    rows = [*product([-1.0, 1.0], repeat=len(names)), *[[0.0] * len(names)] * center_count]
    return pd.DataFrame(rows, columns=list(names))


def draw_noise(rows, std=0.1, seed=0):
    return np.random.default_rng(seed).normal(0, std, len(rows))


def covers_truth(result, truth):
    return bool(((result.low["y"] - 0.01 <= truth) & (truth <= result.high["y"] + 0.01)).all())


@pytest.mark.parametrize("seed", range(16))
def test_center_points_give_inactive_factors_no_score(seed):
    x = build_factorial("ABCD", center_count=3)
    assessment = vitalfew.assess(x, (60 + 4 * x.D + 2 * x.C + draw_noise(x, seed=seed)).rename("y"))
    assert assessment.result.scores["y"].tolist() == pytest.approx([0, 0, 0.2, 0.8], abs=0.02)
    assert covers_truth(assessment.result, [0, 0, 0.2, 0.8]) and assessment.selection.keep == ["C", "D"]


def test_measured_settings_count_as_their_levels():
    x = build_factorial("ABCD", center_count=3)
    measured = x + np.random.default_rng(1).normal(0, 0.01, x.shape)
    result = vitalfew.score(measured, (4 * measured.D + 2 * measured.C + draw_noise(x)).rename("y"))
    assert result.scores["y"].tolist() == pytest.approx([0, 0, 0.2, 0.8], abs=0.02)


def test_intervals_allow_center_curvature_from_any_factor():
    x = build_factorial("ABC", center_count=4)
    y = 2 * x.A + 3 * x.C**2 + draw_noise(x, 0.05)
    assessment = vitalfew.assess(x, y.rename("y"))
    # A has 8/3 of variance, and C has 9 · 2/3 · 1/3.
    assert (
        covers_truth(assessment.result, np.array([8 / 3, 0, 2]) / (14 / 3))
        and "C" in assessment.selection.keep
    )
    assert (
        assessment.result.scores["y"].idxmax() == "A"
        and "Other explanations" in assessment.result.warnings[0]
    )


@pytest.mark.parametrize("truth", [[0.64, 0.16, 0.04, 0, 0], [0.68, 0.2, 0, 0, 0]])
def test_intervals_cover_main_effect_and_its_alias(truth):
    x = build_factorial("ABD").assign(C=lambda x: x.A * x.B, E=lambda x: x.A * x.D)[list("ABCDE")]
    result = vitalfew.score(x, (4 * x.A + 2 * x.B + x.A * x.B + draw_noise(x, 0.02)).rename("y"))
    assert covers_truth(result, np.array(truth) / sum(truth))


def test_interaction_goes_to_active_factors_and_aliased_factors_stay_free():
    x = build_factorial("ABC").assign(D=lambda x: x.A * x.B * x.C)
    assessment = vitalfew.assess(x, (4 * x.A + 2 * x.B + 3 * x.C * x.D + draw_noise(x, 0.02)).rename("y"))
    assert assessment.result.scores["y"].tolist() == pytest.approx(np.array([25, 13, 0, 0]) / 38, abs=0.02)
    assert covers_truth(assessment.result, np.array([16, 4, 9, 9]) / 38) and not assessment.selection.frozen


def test_saturated_design_is_scored_with_warning():
    x = pd.DataFrame(2 * build_plackett_burman(12) - 1, columns=list("ABCDEFGHJKL"))
    assessment = vitalfew.assess(x, (50 + 4 * x.A + 2 * x.E + draw_noise(x)).rename("y"))
    scores = assessment.result.scores["y"]
    assert scores[["A", "E"]].tolist() == pytest.approx([0.8, 0.2], abs=0.02)
    assert "unchecked" in assessment.result.warnings[0] and assessment.selection.verdict == "inconclusive"
    with pytest.raises(vitalfew.InputError, match="Too few rows"):
        vitalfew.score(x[:11], x.A[:11])


def test_orthogonal_array_with_categories_is_scored():
    a, b = np.array(list(product(range(3), repeat=2))).T
    x = pd.DataFrame({"metal": np.array(["ti", "alu", "steel"])[a], "gap": b, "coat": (a + b) % 3})
    x = pd.concat([x, x])
    y = 3.0 * (x.metal == "alu") + x.gap + draw_noise(x, 0.02)
    assert vitalfew.score(x, y.to_numpy()).scores["y"].tolist() == pytest.approx([0.75, 0.25, 0], abs=0.02)


def test_pure_noise_is_seldom_detected():
    x = build_factorial("ABCD", center_count=3)
    assert sum(vitalfew.score(x, draw_noise(x, seed=seed)).scores["y"].any() for seed in range(30)) <= 2


@pytest.mark.parametrize("levels", [[-1, 1], [-1, -0.5, 0.5, 1], np.linspace(-1, 1, 10)])
def test_one_at_a_time_design_is_inconclusive(levels):
    x = pd.DataFrame(np.vstack([np.zeros(4), *(level * np.eye(4) for level in levels)]), columns=list("abcd"))
    assessment = vitalfew.assess(x, (x.a + x.b + 5 * x.c * x.d).rename("y"))
    assert (assessment.selection.verdict, assessment.selection.frozen) == ("inconclusive", {})
    assert (
        "cannot show interactions" in assessment.selection.headline and assessment.result.interactions.empty
    )
    # Over the whole box, c and d each have 25/9 beside the 1/3 of a and of b.
    assert covers_truth(assessment.result, np.array([3, 3, 25, 25]) / 56)


def test_one_at_a_time_inputs_beside_factorial_stay_free():
    x = build_factorial("abcde", center_count=1).assign(f=0.0, g=0.0)
    x = (
        pd.concat([x, pd.DataFrame({"f": [-1, 1, 0, 0], "g": [0, 0, -1, 1]})])
        .fillna(0)
        .reset_index(drop=True)
    )
    selection = vitalfew.assess(x, (x.a + x.b + 5 * x.f * x.g).rename("y")).selection
    assert {"a", "b", "f", "g"} <= set(selection.keep)


def test_is_factorial_design_rejects_continuous_and_long_tailed_columns():
    rng = np.random.default_rng(0)
    draws = [
        draw(size=(rows, 5))
        for draw in (rng.uniform, rng.lognormal, rng.standard_cauchy)
        for rows in (12, 80)
    ]
    assert not any(map(is_factorial_design, draws))


def test_restored_regression_has_same_predictions_and_samples():
    x = build_factorial("ABCD", center_count=2).to_numpy()
    y = x[:, 0] + x[:, 1] * x[:, 2] + draw_noise(x)
    marginals = [Marginal.from_values(column) for column in x.T]
    fitted = fit_surrogate(x, y, marginals, 0)
    restored = fit_surrogate(x, y, marginals, 0, json.loads(json.dumps(fitted.get_state())))
    assert restored.predict(x) == pytest.approx(x[:, 0] + x[:, 1] * x[:, 2], abs=0.15)
    np.testing.assert_allclose(restored.sample_posterior(x, 8), fitted.sample_posterior(x, 8))


@pytest.mark.parametrize("technique", ["smbfast", "rcr"])
def test_intervals_of_other_techniques_cover_aliases(technique):
    x = pd.concat([build_factorial("ABC").assign(D=lambda x: x.A * x.B * x.C)] * 3)
    result = vitalfew.score(
        x, (4 * x.A + 2 * x.B + 3 * x.C * x.D + draw_noise(x)).to_numpy(), technique=technique
    )
    assert result.high["y"]["C"] > 0.2


def test_unreplicated_full_factorial_has_narrow_intervals():
    x = build_factorial("ABCD")
    y = 11 * x.A + 5 * x.C + 7 * x.D - 9 * x.A * x.C + 8 * x.A * x.D + draw_noise(x, 4)
    result = vitalfew.score(x, y.rename("y"))
    assert (
        covers_truth(result, np.array([266, 0, 106, 113]) / 485)
        and (result.high - result.low)["y"].max() < 0.3
    )
