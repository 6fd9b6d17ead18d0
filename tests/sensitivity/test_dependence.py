"""Dependent inputs are detected, and scored without extrapolating beyond the rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vitalfew
from vitalfew.sensitivity.dependence import DependentSet, find_dependent_sets
from vitalfew.sensitivity.effects import adjust_for_dependence
from vitalfew.sensitivity.fitting import FittedOutput
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.sensitivity.technique import Estimate
from vitalfew.tables.space import infer_space


def build_dataset(x, y=None):
    inputs = pd.DataFrame(x).rename(columns=str)
    outputs = pd.DataFrame({"y": np.arange(len(inputs), dtype=float) if y is None else y})
    return preprocess_dataset(
        infer_space(inputs), inputs, outputs, seed=1, is_observational=True
    ).output_datasets["y"]


def build_correlated_inputs(rows, correlation, seed=0):
    """Three standard normals with exactly this sample correlation between the first two, and no other."""
    z = np.random.default_rng(seed).normal(size=(rows, 3))
    z = np.linalg.qr(z - z.mean(axis=0))[0] * np.sqrt(rows)
    z[:, 1] = correlation * z[:, 0] + np.sqrt(1 - correlation**2) * z[:, 1]
    return z


RELATIONS = {
    "copy": (lambda u, noise: u[0], (0,), True),
    "rounded sum": (lambda u, noise: np.round(u[0] + 2 * u[1], 2), (0, 1), True),
    "mixture": (lambda u, noise: 1 - u[:5].sum(axis=0), (0, 1, 2, 3, 4), True),
    "ratio": (lambda u, noise: (u[0] + 0.1) / (u[2] + 0.1), (0, 2), True),
    "square": (lambda u, noise: (u[0] - 0.5) ** 2, (0,), True),
    "product": (lambda u, noise: (u[0] - 0.5) * (u[1] - 0.5), (0, 1), True),
    "exponential": (lambda u, noise: np.exp(9 * u[3]), (3,), True),
    "noisy square": (lambda u, noise: (u[0] - 0.5) ** 2 + 0.04 * noise, (0,), False),
    "noisy sum": (lambda u, noise: u[:5].sum(axis=0) + 0.3 * noise, (0, 1, 2, 3, 4), False),
    "category": (lambda u, noise: np.array(["b", "c", "a"])[(3 * u[1]).astype(int)], (1,), False),
}


@pytest.mark.parametrize(("relation", "sources", "is_exact"), RELATIONS.values(), ids=RELATIONS)
def test_dependent_set_holds_derived_column_and_sources(relation, sources, is_exact):
    rng = np.random.default_rng(0)
    u = rng.random((6, 200))
    table = pd.DataFrame(u.T).assign(z=relation(u, rng.normal(size=200)))
    assert find_dependent_sets(build_dataset(table)) == [DependentSet((*sources, 6), is_exact)]


def test_dependence_test_has_low_false_alarm_rate():
    rng = np.random.default_rng(0)
    kinds = (rng.random, lambda shape: rng.lognormal(0, 1.5, shape), lambda shape: rng.integers(0, 3, shape))
    shapes = [(8, 3), (12, 8), (30, 5), (50, 20)]
    alarms = [
        bool(find_dependent_sets(build_dataset(draw(shape))))
        for draw in kinds
        for shape in shapes
        for _ in range(12)
    ]
    assert np.mean(alarms) < 0.04


def test_dependence_test_ignores_factorials_and_designs():
    levels = np.stack(np.meshgrid([0, 1], [0, 1], [1, 2, 4], [1, 2, 3, 4]), axis=-1).reshape(-1, 4)
    assert find_dependent_sets(build_dataset(np.tile(levels, (3, 1)))) == []
    assert (
        find_dependent_sets(replace(build_dataset(build_correlated_inputs(100, 0.9)), is_observational=False))
        == []
    )


def test_adjustment_keeps_estimate_of_independent_inputs():
    estimate = Estimate(np.array([0.8, 0.2, 0.0]))
    assert (
        adjust_for_dependence(build_dataset(build_correlated_inputs(100, 0)), "total", True, estimate)
        is estimate
    )


@pytest.mark.thorough
def test_correlated_unused_input_gets_no_total_effect():
    x = build_correlated_inputs(250, 0.8)
    total = vitalfew.score(x, x[:, 0])
    np.testing.assert_allclose(total.scores["y"], [1, 0, 0], atol=0.02)
    assert any("x1 and x2 depend on each other (correlation 0.80)" in warning for warning in total.warnings)
    # (1 - r²/2, r²/2) for the Shapley effects, and (1, r²) for what knowing each one explains.
    np.testing.assert_allclose(
        vitalfew.score(x, x[:, 0], index="shapley").scores["y"], [0.68, 0.32, 0], atol=0.03
    )
    np.testing.assert_allclose(vitalfew.score(x, x[:, 0], index="main").indices["y"], [1, 0.64, 0], atol=0.06)


def test_dependent_set_is_scored_by_joint_variance():
    x = build_correlated_inputs(250, 0.8)
    # var(x1 + x2) is 3.6, not the 2 that independence would give.
    result = vitalfew.score(x, x.sum(axis=1))
    np.testing.assert_allclose(result.scores["y"], np.array([1.8, 1.8, 1]) / 4.6, atol=0.04)
    grouped = vitalfew.score(x, x.sum(axis=1), groups={"pair": ["x1", "x2"]})
    np.testing.assert_allclose(grouped.scores["y"], np.array([3.6, 1]) / 4.6, atol=0.03)


def test_duplicate_inputs_share_score_with_full_intervals():
    x = build_correlated_inputs(120, 1.0)
    result = vitalfew.score(x, x[:, 0] + x[:, 2])
    assert any("x1 and x2 are inseparable" in warning for warning in result.warnings)
    np.testing.assert_allclose(result.scores["y"], [0.25, 0.25, 0.5], atol=0.02)
    assert (result.low["y"][:2] < 0.01).all()
    assert (result.high["y"][:2] > 0.48).all()


def test_collinear_inputs_are_not_ranked_under_noise():
    x = build_correlated_inputs(150, 0.997)
    result = vitalfew.score(x, x[:, 0] + np.random.default_rng(1).normal(size=150))
    assert (result.low["y"][:2] < 0.1).all()
    assert (result.high["y"][:2] > 0.8).all()


def test_replicated_rows_keep_dependent_inputs_separable():
    x = np.repeat(build_correlated_inputs(60, 0.8), 4, axis=0)
    x[:, 2] = np.tile([-1.5, -0.5, 0.5, 1.5], 60) / np.sqrt(1.25)
    np.testing.assert_allclose(vitalfew.score(x, x[:, 0] + x[:, 2]).scores["y"], [0.5, 0, 0.5], atol=0.03)


def test_conditional_sampler_avoids_extrapolation():
    x = build_correlated_inputs(300, 0.95)
    dataset = build_dataset(x, x[:, 0] + x[:, 2])

    class DivergingSurrogate:
        def predict(self, points):
            gap = abs(points[:, 0] - points[:, 1])
            return points[:, 0] + points[:, 2] + 100 * (gap > 1.6)

    dataset = FittedOutput(
        **vars(dataset),
        surrogate=DivergingSurrogate(),
        outlier_models=[],
        suspected_singular_inputs=[],
        unsampled_tails=None,
    )
    estimate = adjust_for_dependence(
        dataset, "total", False, Estimate(np.zeros(3), interactions={(0, 1): 0.9})
    )
    np.testing.assert_allclose(estimate.indices, [0.5, 0, 0.5], atol=0.02)
    assert estimate.interactions == {}


def test_shapley_effects_split_interaction_equally():
    design = vitalfew.sample(dict.fromkeys("abcd", (-1, 1)), 60)
    a, b, c, _ = design.points.to_numpy().T
    # a and a·b·√3 and c each have variance 1/3.
    result = vitalfew.score(design, a + np.sqrt(3) * a * b + c, index="shapley")
    np.testing.assert_allclose(result.scores["y"], [1 / 2, 1 / 6, 1 / 3, 0], atol=0.02)


@pytest.mark.parametrize("index", ["total", "shapley"])
def test_groups_are_scored_jointly(index):
    variables = {name: {"range": (0, 1), "group": group} for name, group in zip("abc", "ZAZ", strict=True)}
    design = vitalfew.sample(variables, 40)
    result = vitalfew.score(design, design.points @ [1, 3, 1], index=index)
    assert result.scores["y"].to_dict() == pytest.approx({"Z": 2 / 11, "A": 9 / 11}, abs=0.01)
