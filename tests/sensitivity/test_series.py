"""Vector outputs are scored element by element, from a few shared models."""

import numpy as np
import pandas as pd
import pytest

import vitalfew
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.sensitivity.scoring import Scorer

TIMES = np.linspace(0.2, 2, 60)


@pytest.fixture(scope="module")
def design():
    return vitalfew.sample(dict.fromkeys(("x1", "x2", "x3"), (0, 1)), 60)


def compute_series(design, times=TIMES):
    return np.outer(design.points["x1"], times) + np.outer(design.points["x2"], times**2)


def preprocess_series(design, values):
    outputs = pd.DataFrame(values).rename(columns=lambda i: f"y[{i}]")
    return preprocess_dataset(design.space, design.points, outputs, seed=1, is_observational=False)


def test_short_vector_is_scored_by_element(design):
    result = vitalfew.score(design, {"y": compute_series(design, np.array([0, 0.5, 1, 2]))})
    assert list(result.scores) == ["y[0]", "y[1]", "y[2]", "y[3]"]
    np.testing.assert_allclose(
        result.scores.T, [[0, 0, 0], [0.8, 0.2, 0], [0.5, 0.5, 0], [0.2, 0.8, 0]], atol=0.01
    )
    assert "Constant output, so every score is 0: y[0]." in result.warnings


@pytest.mark.parametrize("index", ["total", "main", "shapley"])
def test_series_needs_one_fit_per_component(design, index):
    dataset = preprocess_series(design, compute_series(design))
    result = Scorer(dataset, "gp", {"index": index}, std=True).score()
    assert [len(group.components) for group in dataset.output_groups] == [2]
    assert not any("surrogate" in vars(output) for output in dataset.output_datasets.values())
    exact = 1 / (1 + TIMES**2)
    np.testing.assert_allclose(result.scores.loc["x1"], exact, atol=0.015)
    assert (result.low.loc["x1"] <= exact + 1e-3).all()
    assert (exact <= result.high.loc["x1"] + 1e-3).all()
    assert result.unexplained.max() < 1e-3
    assert result.aggregate["x1"] == pytest.approx(sum(TIMES**2) / sum(TIMES**2 + TIMES**4), abs=0.02)


def test_series_noise_is_unexplained_and_adds_few_components(design):
    clean = compute_series(design)
    noisy = clean + 0.25 * clean.std(axis=0) * np.random.default_rng(0).normal(size=clean.shape)
    dataset = preprocess_series(design, noisy)
    result = Scorer(dataset, "gp", {}, std=False).score()
    assert sum(len(group.components) for group in dataset.output_groups) <= 4
    assert result.unexplained.mean() == pytest.approx(0.25**2 / (1 + 0.25**2), abs=0.015)
    assert result.scores.loc["x3"].max() < 0.02


def test_series_scores_dissimilar_output_correctly(design):
    values = np.column_stack([compute_series(design), design.points["x3"]])
    assert Scorer(preprocess_series(design, values), "gp", {}, std=False).score().scores.iloc[2, -1] > 0.99


def test_grouping_skips_unrelated_outputs_and_different_failures(design):
    unrelated = np.random.default_rng(0).random((60, 12))
    assert len(preprocess_series(design, unrelated).output_groups) == 12
    values = compute_series(design)
    values[0, 5] = np.nan
    assert [len(group.outputs) for group in preprocess_series(design, values).output_groups] == [59, 1]


def test_components_reconstruct_outputs_and_round_trip(design):
    dataset = preprocess_series(design, compute_series(design))
    (group,), (stored,) = (
        dataset.output_groups,
        PreprocessedDataset.from_table(*dataset.to_table(), design.space).output_groups,
    )
    np.testing.assert_allclose(
        group.combine_components([component.y_raw for component in group.components]), group.values
    )
    assert len({component.output for component in group.components}) == 2
    for component, restored in zip(group.components, stored.components, strict=True):
        assert component.output == restored.output
        np.testing.assert_allclose(component.y_raw, restored.y_raw)
