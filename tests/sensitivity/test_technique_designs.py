"""Techniques with structured designs, against closed forms and SALib."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from SALib.analyze import fast as fast_analysis
from SALib.analyze import sobol as sobol_analysis
from SALib.sample import fast_sampler
from scipy.spatial.distance import pdist

import vitalfew
from benchmarks.figures_problems import ISHIGAMI
from vitalfew import InputError

UNIT = dict.fromkeys(["x1", "x2", "x3"], (0, 1))
SALIB_PROBLEM = {"num_vars": 3, "names": list(UNIT), "bounds": ISHIGAMI.ranges}
ISHIGAMI_EXACT = {"main": [0.3139, 0.4424, 0], "total": [0.5576, 0.4424, 0.2437]}
SALIB_KEYS = {"main": "S1", "total": "ST"}


def score_with_failures(technique, budget, is_failing):
    design = vitalfew.sample(UNIT, budget, technique=technique)
    return vitalfew.score(design, (design.points @ [2, 1, 0]).mask(is_failing(design.points)))


@pytest.mark.filterwarnings("ignore:FAST confidence")
@pytest.mark.parametrize("index", SALIB_KEYS)
def test_fast_agrees_with_salib_and_the_exact_indices(index):
    indices = ISHIGAMI.score_design("fast", 12_000, 1, index=index).indices["y"]
    x = fast_sampler.sample(SALIB_PROBLEM, 4000, seed=1)
    salib_result = fast_analysis.analyze(SALIB_PROBLEM, ISHIGAMI.function(*x.T), num_resamples=2)[
        SALIB_KEYS[index]
    ]
    assert_allclose(indices, salib_result, atol=0.03)
    assert_allclose(indices, ISHIGAMI_EXACT[index], atol=0.01)


@pytest.mark.parametrize("index", SALIB_KEYS)
def test_sobol_agrees_with_salib_on_the_same_calls_and_with_the_exact_indices(index):
    design = vitalfew.sample(dict(zip(UNIT, ISHIGAMI.ranges, strict=True)), 5 * 8192, technique="sobol")
    y = ISHIGAMI.function(*design.points.to_numpy().T)
    indices = vitalfew.score(design, y, index=index).indices["y"]
    salib_y = y.reshape(-1, 5)[:, [0, 2, 3, 4, 1]].ravel()
    salib_result = sobol_analysis.analyze(SALIB_PROBLEM, salib_y, calc_second_order=False, num_resamples=2)
    assert_allclose(indices, salib_result[SALIB_KEYS[index]], atol=0.005)
    assert_allclose(indices, ISHIGAMI_EXACT[index], atol=0.02)


def test_fast_credits_an_unused_input_with_nothing_on_its_shortest_curves():
    design = vitalfew.sample(UNIT, 3 * 3 * 65, technique="fast")
    y = np.exp(5 * design.points["x1"]) * (design.points["x2"] > 0.5)
    assert vitalfew.score(design, y.to_numpy()).indices.loc["x3", "y"] == 0


def test_fast_uses_requested_curves_and_warns_without_std():
    design = vitalfew.sample(UNIT, 2000, technique="fast", curves=2, std=False)
    result = vitalfew.score(design, design.points @ [2, 1, 0], std=True)
    assert len(design.layout["curves"]) == 2
    assert result.std["y"].isna().all()
    assert any("needs 3 curves" in warning for warning in result.warnings)
    with pytest.raises(InputError, match="at least 1,170"):
        vitalfew.sample(UNIT, 1000, technique="fast", curves=6)


@pytest.mark.parametrize("technique", ["morris", "fast", "sobol"])
def test_scattered_failures_barely_change_scores(technique):
    result = score_with_failures(technique, 2600, lambda x: np.random.default_rng(0).random(len(x)) < 0.03)
    assert_allclose(result.scores["y"], [0.8, 0.2, 0], atol=0.02)
    assert any("Imputed" in warning for warning in result.warnings) == (technique == "fast")


@pytest.mark.parametrize("technique", ["morris", "sobol"])
def test_failure_region_gives_scores_of_remaining_range(technique):
    result = score_with_failures(technique, 2600, lambda x: x["x1"] > 0.8)
    assert_allclose(result.scores["y"], [0.72, 0.28, 0], atol=0.03)


@pytest.mark.parametrize("edge", [0.8, 0.96])
def test_fast_refuses_a_failing_region_and_names_gp(edge):
    with pytest.raises(InputError, match="gp can use the same calls"):
        score_with_failures("fast", 2600, lambda x: x["x1"] > edge)


def test_sobol_rejects_input_without_usable_differences():
    with pytest.raises(InputError, match=r"every difference along x2.*gp"):
        score_with_failures("sobol", 100, lambda x: np.arange(len(x)) % 5 == 3)


@pytest.mark.parametrize("technique", ["morris", "fast", "sobol"])
def test_pure_noise_gives_warning(technique):
    design = vitalfew.sample(UNIT, 800, technique=technique)
    result = vitalfew.score(design, np.random.default_rng(0).normal(size=len(design.points)))
    assert any("how noise looks" in warning for warning in result.warnings)


def test_morris_index_is_the_derivative_bound():
    design = vitalfew.sample({"a": (0, 2), "b": (1, 6)}, 300, technique="morris")
    y = 3 * design.points["a"] - design.points["b"]
    expected = np.array([2**2 * 3**2, 5**2]) / (np.pi**2 * y.var(ddof=0))
    assert_allclose(vitalfew.score(design, y).indices["y"], expected, rtol=1e-6)


def test_morris_detects_effect_periodic_on_four_level_grid():
    assert ISHIGAMI.score_design("morris", 200, 100).significant["y"].all()


def test_morris_moves_exactly_one_group_per_step():
    variables = {
        "a": {"range": (0, 1), "group": "g"},
        "b": {"range": (0, 1), "group": "g"},
        "c": [False, True],
    }
    points = vitalfew.sample(variables, 60, technique="morris").points.to_numpy(float)
    moves = (np.diff(points.reshape(20, 3, 3), axis=1) != 0).reshape(-1, 3)
    assert {tuple(move) for move in moves} == {(True, True, False), (False, False, True)}


def test_morris_candidates_increase_trajectory_spacing():
    def compute_min_spacing(candidates, seed):
        points = vitalfew.sample(UNIT, 40, technique="morris", candidates=candidates, seed=seed).points
        ends = points.to_numpy().reshape(10, 4, 3)[:, [0, -1]]
        return pdist(ends.mean(axis=1)).min()

    assert (
        np.mean([compute_min_spacing(200, seed) / compute_min_spacing(1, seed) for seed in range(10)]) > 1.3
    )


@pytest.mark.parametrize(("technique", "budget"), [("morris", 4), ("sobol", 10)])
def test_grouped_design_below_min_rows_is_scored(technique, budget):
    grouped = {"range": (0, 1), "group": "g"}
    design = vitalfew.sample({"a": grouped, "b": grouped, "c": (0, 1)}, budget, technique=technique)
    assert len(design.points) < budget
    assert list(vitalfew.score(design, design.points["c"].to_numpy()).scores["y"]) == [0, 1]


def test_fast_recovers_masked_harmonics():
    for order in range(2, 12):
        design = vitalfew.sample({"a": (0, 1), "b": (0, 1)}, 600, technique="fast", seed=order)
        y = np.cos(order * np.pi * design.points["a"]) + np.cos(np.pi * design.points["b"])
        assert_allclose(vitalfew.score(design, y.to_numpy()).scores["y"], 0.5, atol=0.01)
