"""A surrogate is fitted where it is needed, once, and never by reading an attribute."""

import numpy as np
import pytest

import vitalfew
from vitalfew.surrogates import fit

X = np.random.default_rng(0).random((30, 3))
OUTPUTS = {"u": X[:, 0] + X[:, 1], "v": X[:, 2] ** 2}


@pytest.fixture
def fit_log(monkeypatch):
    """A list that records "fit" or "restore" for each call of `fit_surrogate`."""
    operations, fit_surrogate = [], fit.fit_surrogate

    def record_fit(x, y, marginals, seed, state=None, **options):
        operations.append("fit" if state is None else "restore")
        return fit_surrogate(x, y, marginals, seed, state, **options)

    # Imported first, so that no module keeps a reference to the mock.
    for technique in ("rcr", "smbfast"):
        vitalfew.sample({"x": (0, 1)}, 20, technique=technique)
    monkeypatch.setattr(fit, "fit_surrogate", record_fit)
    return operations


@pytest.mark.parametrize("technique", ["ridge", "kraskov", "histogram", "hsic"])
def test_technique_without_surrogate_fits_none(fit_log, technique):
    vitalfew.score(X, OUTPUTS, technique=technique)
    assert fit_log == []


@pytest.mark.parametrize("technique", ["auto", "ridge", "rcr", "smbfast"])
def test_assess_fits_each_output_once(fit_log, technique):
    assessment = vitalfew.assess(X, OUTPUTS, technique=technique, std=False)
    assert assessment.selection.verdict == "keep_all"
    assert assessment.error_ratio.shape == (3, 2) and len(assessment.variability)
    assert fit_log == ["fit", "fit"]


def test_invalid_options_are_rejected_before_any_fit(fit_log):
    with pytest.raises(vitalfew.InputError, match="colour"):
        vitalfew.assess(X, OUTPUTS, colour="red")
    assert fit_log == []


def test_vector_output_fits_only_its_components(fit_log):
    times = np.linspace(0.2, 2, 20)
    vitalfew.assess(X, {"y": np.outer(X[:, 0], times) + np.outer(X[:, 1], times**2)}, std=False)
    assert fit_log == ["fit", "fit"]


def test_study_fits_once_and_edited_study_restores_once(fit_log, study):
    study.run()
    assert fit_log == ["fit"]
    study.write_study("std = false").run()
    assert fit_log == ["fit", "restore"]


def test_exhaustive_design_with_one_failure_is_scored():
    design = vitalfew.sample({name: {"range": (1, 3), "integer": True} for name in "abc"}, 200)
    y = (design.points @ [2, 1, 0]).where(design.points.sum(axis=1) < 9)
    result = vitalfew.score(design, y)
    assert result.rows == 27
    np.testing.assert_allclose(result.scores.iloc[:, 0], [0.8, 0.2, 0], atol=0.03)
