"""Properties that hold for any space and function, on seeded random ones."""

import numpy as np
import pytest
from scipy import stats

import vitalfew

VARIABLE_KINDS = [
    (-3, 5),
    {"range": (1e-9, 1e-6), "log": True},
    {"range": (1, 4), "integer": True},
    {"range": (0, 1), "integer": True},
    ["steel", "alu", "ti"],
    stats.norm(10, 2),
    stats.expon(),
]
SHAPES = [lambda u: u, lambda u: np.sin(5 * u), lambda u: np.exp(3 * u) / 9, lambda u: abs(u - 0.3)]
OUTPUT_TRANSFORMS = [
    lambda y, u, rng: y,
    lambda y, u, rng: 1e12 * np.exp(y),
    lambda y, u, rng: np.maximum(y, np.median(y)),
    lambda y, u, rng: np.round(2 * y),
    lambda y, u, rng: y + 0.1 * y.std() * rng.standard_t(3, len(y)),
    lambda y, u, rng: y - 5 * y.std() * (u.mean(axis=1) > np.quantile(u.mean(axis=1), 0.96)),
    lambda y, u, rng: np.where(rng.random(len(y)) < 0.1, np.nan, y),
]


def build_random_case(seed):
    """A design, an output that ignores the last variable, and that variable's name."""
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 7)
    variables = {
        f"v{i}": VARIABLE_KINDS[kind]
        for i, kind in enumerate([0, *rng.integers(len(VARIABLE_KINDS), size=count)])
    }
    design = vitalfew.sample(variables, 12 * len(variables), seed=seed)
    unit = design.points.rank(pct=True).to_numpy(float)[:, :-1]
    shaped = np.column_stack([SHAPES[rng.integers(len(SHAPES))](column) for column in unit.T])
    y = shaped @ rng.normal(size=count) + rng.normal() * shaped[:, 0] * shaped[:, 1]
    return design, OUTPUT_TRANSFORMS[seed % len(OUTPUT_TRANSFORMS)](y, unit, rng), f"v{count}"


@pytest.mark.parametrize("seed", range(len(OUTPUT_TRANSFORMS)))
@pytest.mark.thorough
def test_assess_gives_consistent_scores_and_keeps_leading_variable(seed):
    design, y, unused_name = build_random_case(seed)
    assessment = vitalfew.assess(design, y)
    scores, low, high = (
        table["y"] for table in (assessment.result.scores, assessment.result.low, assessment.result.high)
    )
    assert scores.sum() == pytest.approx(1)
    assert ((low <= scores) & (scores <= high)).all()
    assert low[unused_name] < 0.05
    assert scores.idxmax() != unused_name
    assert scores.idxmax() in assessment.selection.keep
    assert np.isfinite(assessment.error_ratio["y"]).all()
