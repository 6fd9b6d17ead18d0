"""The default technique and its design, against exact indices."""

import itertools
import json

import numpy as np
import pytest
from scipy.stats import qmc, sobol_indices, uniform

import vitalfew
from vitalfew.designs.hypercube import build_latin_hypercube, compute_block_ends
from vitalfew.surrogates.fit import fit_surrogate
from vitalfew.surrogates.marginal import Marginal


def sample_unit_design(input_count, budget, seed=100):
    design = vitalfew.sample({f"x{i}": (0, 1) for i in range(input_count)}, budget, seed=seed)
    return design, design.points.to_numpy()


def evaluate_product(x, a):
    """Return a product of factors with mean 1, and its normalized total indices in closed form."""
    shapes = np.column_stack([np.exp(x[:, ::2]) - np.e + 1, np.sin(np.pi * x[:, 1::2]) - 2 / np.pi])
    order = np.r_[0 : len(a) : 2, 1 : len(a) : 2]
    variances = np.where(np.arange(len(a)) % 2, 0.5 - 4 / np.pi**2, (np.e**2 - 1) / 2 - (np.e - 1) ** 2)
    totals = a**2 * variances / (1 + a**2 * variances)
    return np.prod(1 + a[order] * shapes, axis=1), totals / totals.sum()


@pytest.mark.parametrize("dimension", [1, 3, 12])
def test_hypercube_is_latin_at_every_block_and_extensible(dimension):
    points = build_latin_hypercube(dimension, 250, seed=dimension)
    for end in compute_block_ends(dimension, 250)[:-1]:
        assert (np.sort((points[:end] * end).astype(int), axis=0) == np.arange(end)[:, None]).all()
    assert np.array_equal(build_latin_hypercube(dimension, 37, seed=dimension), points[:37])


def test_hypercube_has_lower_discrepancy_than_random_ones():
    random = [qmc.discrepancy(qmc.LatinHypercube(8, rng=seed).random(40)) for seed in range(20)]
    assert qmc.discrepancy(build_latin_hypercube(8, 40, 0)) < min(random)


def test_ishigami_indices_match_from_100_calls():
    design, unit = sample_unit_design(3, 100)
    a, b, c = (2 * np.pi * unit - np.pi).T
    y = np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2
    for index, exact in (("total", [0.5576, 0.4424, 0.2437]), ("main", [0.3139, 0.4424, 0])):
        assert vitalfew.score(design, y, index=index).indices["y"].tolist() == pytest.approx(exact, abs=0.02)


@pytest.mark.thorough
def test_intervals_cover_the_truth_and_are_narrow_where_the_fit_is_good():
    covered, widths = [], []
    for seed in range(12):
        design, x = sample_unit_design(6, 60, seed)
        y, exact = evaluate_product(x, np.random.default_rng(seed).uniform(0, 1.5, 6))
        result = vitalfew.score(design, y)
        low, high = result.low["y"], result.high["y"]
        covered += ((low - 0.001 <= exact) & (exact <= high + 0.001)).tolist()
        widths += (high - low).tolist()
    assert np.mean(covered) >= 0.88 and np.median(widths) < 0.02


def test_scores_identify_4_active_inputs_among_60():
    design, x = sample_unit_design(60, 120)
    y, exact = evaluate_product(x[:, [7, 19, 33, 58]], np.array([1, 1.5, 0.6, 0.8]))
    assert vitalfew.score(design, y).scores["y"].iloc[[7, 19, 33, 58]].tolist() == pytest.approx(
        exact, abs=0.02
    )


@pytest.mark.thorough
def test_pure_noise_scores_zero_and_suggests_more_calls():
    design, _ = sample_unit_design(5, 60)
    results = [vitalfew.score(design, np.random.default_rng(seed).normal(size=60)) for seed in range(10)]
    undetected = [result for result in results if not result.scores["y"].any()]
    assert len(undetected) >= 9 and "more calls" in undetected[0].warnings[0]


def test_pure_interaction_has_no_main_effect():
    design, x = sample_unit_design(3, 60)
    y = (2 * x[:, 0] - 1) * (2 * x[:, 1] - 1)
    total, main = (vitalfew.score(design, y, index=index) for index in ("total", "main"))
    assert total.indices["y"].tolist() == pytest.approx([1, 1, 0], abs=0.02)
    assert total.interactions.iloc[0].tolist() == ["y", "x0", "x1", pytest.approx(1, abs=0.1)]
    assert main.indices["y"].max() < 0.02 and not main.scores["y"].any()


def test_small_factorial_scores_match_its_effects():
    x = np.array(list(itertools.product([-1.0, 1.0], repeat=4)))
    a, b, c, d = x.T
    y = 10 * a + 5 * c + 7 * d - 9 * a * c + 8 * a * d + 1.5 * b + np.random.default_rng(0).normal(0, 2, 16)
    exact = np.array([100 + 81 + 64, 2.25, 25 + 81, 49 + 64])
    assert vitalfew.score(x, y).scores["y"].tolist() == pytest.approx(exact / exact.sum(), abs=0.05)


def test_restored_gp_has_same_predictions():
    rng = np.random.default_rng(0)
    x, test_x = rng.uniform(-1.7, 1.7, (2, 60, 4))
    y = np.exp(x[:, 0]) * (2 + x[:, 1]) + 3 * (x[:, 2] > 0.3)
    marginals = [Marginal.from_values(column) for column in x.T]
    fitted = fit_surrogate(x, y, marginals, 0)
    restored = fit_surrogate(x, y, marginals, 0, json.loads(json.dumps(fitted.get_state())))
    assert restored.predict(test_x) == pytest.approx(fitted.predict(test_x), abs=1e-4)


def test_assess_validates_the_scores_and_gives_a_verdict():
    design, x = sample_unit_design(3, 40)
    assessment = vitalfew.assess(design, 2 * x[:, 0] + x[:, 1])
    first, second, unused = assessment.error_ratio["y"]
    assert first / second == pytest.approx(2, rel=0.2) and unused == pytest.approx(1, abs=0.05)
    assert assessment.selection.frozen == {"x2": 0.5} and assessment.variability["best_first"].iloc[2] < 0.1
    assert assessment.coefficients["y"].at["x0", "pearson"] == pytest.approx(0.8**0.5, abs=0.02)
    with pytest.raises(vitalfew.InputError, match="tolerance"):
        vitalfew.assess(design, x[:, 0], tolerance=2)


def test_sum_of_many_equal_products_is_recovered():
    design, x = sample_unit_design(16, 80)
    y = ((x[:, 1:] - 0.5) * (x[:, :-1] - 0.5)).sum(axis=1)
    assert vitalfew.score(design, y).scores["y"].tolist() == pytest.approx(
        np.r_[1, [2] * 14, 1] / 30, abs=0.005
    )


@pytest.mark.thorough
def test_intervals_allow_for_rarely_sampled_discontinuity():
    def evaluate_function(x):
        return 2 * x[0] + x[1] ** 2 + 0.1 * x[2:6].sum(axis=0) - 3 * (x[2] + x[3] - x[4] + x[5] > 2.1)

    totals = sobol_indices(func=evaluate_function, n=2**15, dists=[uniform()] * 10, rng=0).total_order
    exact, covered = totals / totals.sum(), []
    for seed in range(4):
        design, x = sample_unit_design(10, 100, seed)
        result = vitalfew.score(design, evaluate_function(x.T))
        covered += ((result.low["y"] <= exact) & (exact <= result.high["y"]))[:6].tolist()
    assert np.mean(covered) >= 0.85
