"""Adaptive screening and the sequential test: perturbations, interim analyses, and resuming."""

import numpy as np
import pandas as pd
import pytest

from vitalfew.data.dataset import Dataset
from vitalfew.designs.perturbations import NO_BASE_INDEX, find_base_indices
from vitalfew.problem.space import Space
from vitalfew.selection.confidence_bounds import (
    SETTINGS,
    compute_upper_bound_factor,
    estimate_min_gamma_shape,
)
from vitalfew.selection.confirmation import Evidence
from vitalfew.selection.factor_fixing import Proposal
from vitalfew.selection.sequential_test import SequentialTest

ACTIVE_COEFFICIENTS = {7: 5.0, 20: 4.0, 33: -3.0, 61: 2.0, 88: -2.0}
SPARSE_FORMULA = (
    " + ".join(f"{coefficient} * x[{i}]" for i, coefficient in ACTIVE_COEFFICIENTS.items())
    + " + 1e-3 * x.sum()"
)


def write_array_study(study, body, size, top):
    study.write_model(body, "x", before="import numpy as np")
    return study.write_study(top, f"x = {{ range = [0, 1], size = {size} }}")


@pytest.mark.thorough
def test_screening_finds_active_variables_in_fewer_calls_than_variables(study):
    run = write_array_study(study, f"return {SPARSE_FORMULA}", 100, "budget = 80").run()
    variances = np.square([ACTIVE_COEFFICIENTS.get(i, 0) for i in range(100)])
    scores = run.result.scores["y"][[f"x[{i}]" for i in range(100)]]
    assert scores.to_numpy() == pytest.approx(variances / variances.sum(), abs=0.03)
    assert {f"x[{i}]" for i in ACTIVE_COEFFICIENTS} <= set(run.selection.keep)
    assert len(run.selection.keep) <= 8
    assert run.selection.verdict == "reduce"
    assert run.calls["new"] <= 80
    call_count = len(study.calls)
    # This edit makes the stages that evaluate replay their stored batches.
    study.edit_file("study.toml", "[blackbox]", "[blackbox]\ntimeout = 50")
    assert study.run().selection.keep == run.selection.keep
    assert len(study.calls) == call_count
    assert study.run_command("verify")[0] == 0


def test_budget_too_small_for_perturbations_is_rejected_before_any_call(study):
    status, _, error = write_array_study(study, "return x[0]", 100, "budget = 50").run_command(
        "run", "study.toml"
    )
    assert status == 2
    assert "at least 60 calls" in error
    assert not study.calls


@pytest.mark.thorough
def test_interrupted_perturbation_batch_resumes(study, tmp_path, monkeypatch):
    from vitalfew.selection.adaptive_screening import AdaptiveScreening

    write_array_study(study, f"return {SPARSE_FORMULA}", 100, "budget = 80")
    uninterrupted, ask = study.run(store=tmp_path / "whole"), AdaptiveScreening.ask

    def count_calls():
        return sum(line.startswith("{") for line in study.calls)

    call_count = count_calls()

    def ask_or_interrupt(self, *arguments):
        if self.perturbation_ids:
            raise KeyboardInterrupt
        return ask(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AdaptiveScreening, "ask", ask_or_interrupt)
        study.run()
    assert call_count < count_calls() < 2 * call_count
    resumed = study.run()
    assert resumed.result_document["scores"] == uninterrupted.result_document["scores"]
    assert count_calls() == 2 * call_count + resumed.calls.get("checks", 0)


@pytest.mark.thorough
def test_noise_ends_perturbations_after_one_batch(study):
    body = f"return {SPARSE_FORMULA} + np.random.default_rng(len(open('calls.log').read())).normal(0, 0.3)"
    run = write_array_study(study, body, 100, "budget = 100").run()
    points = run.table("evaluations")[[f"x[{i}]" for i in range(100)]].to_numpy()
    shares_a_value = (points[:, None] == points).any(axis=2)
    assert np.tril(shares_a_value, -1).any(axis=1).sum() <= 12
    assert {f"x[{i}]" for i in ACTIVE_COEFFICIENTS} <= set(run.selection.keep)


@pytest.mark.thorough
def test_unexplained_output_is_scored_by_perturbations(study):
    run = write_array_study(study, "return np.sin(900 * x[2] * x[5])", 8, "budget = 120").run()
    scores = run.result.scores["y"]
    assert scores.sum() == pytest.approx(1)
    assert set(scores.nlargest(2).index) == {"x[2]", "x[5]"}
    assert {"x[2]", "x[5]"} <= set(run.selection.keep)


@pytest.mark.parametrize(("top", "max_batch_count"), [("budget = 90", 6), ("budget = 130\nrounds = 1", 4)])
@pytest.mark.thorough
def test_external_screening_needs_few_batches(study, top, max_batch_count):
    variables = "x = { range = [0, 1], size = 100 }"
    study.write_study(top, variables, entry="external = true", rest="[outputs]\ny = {}")
    for number in range(max_batch_count + 1):
        path = study.directory / f"round{number}.csv"
        study.run_command("pending", "study.toml", "--to", path)
        if not path.exists():
            break
        points = pd.read_csv(path)
        points.assign(
            y=sum(coefficient * points[f"x[{i}]"] for i, coefficient in ACTIVE_COEFFICIENTS.items())
        ).to_csv(path, index=False)
        assert study.run_command("submit", "study.toml", path)[0] == 0
    assert not path.exists()
    assert len(study.run().selection.keep) <= 10


def test_base_indices_are_inferred_from_points():
    space = Space.from_mapping(dict.fromkeys("abc", (0, 1)))
    points = pd.DataFrame(np.random.default_rng(0).random((4, 3)), columns=[*"abc"])
    moved = [points.iloc[[2]].assign(a=0.01), points.iloc[[0]].assign(b=0.99, c=0.01)]
    typed = pd.DataFrame({"a": [0.25, 0.25], "b": [0.5, 0.75], "c": [0.1, 0.1]})
    widened = points.iloc[[1]].assign(a=points["a"] / 2)
    bases = find_base_indices(space, pd.concat([points, *moved, typed, widened], ignore_index=True), widened)
    assert bases.tolist() == [NO_BASE_INDEX] * 4 + [2, 0] + [NO_BASE_INDEX] * 3


@pytest.mark.parametrize("pair_count", [4, 12, 40])
def test_upper_bound_of_few_pairs_has_nominal_coverage(pair_count):
    shape = SETTINGS.default_gamma_shape
    squares = np.random.default_rng(pair_count).gamma(shape, 1 / shape, (10_000, pair_count))
    bounds = [
        sample.mean() * compute_upper_bound_factor(pair_count, 0.95, estimate_min_gamma_shape(sample))
        for sample in squares
    ]
    assert np.mean(np.array(bounds) >= 1) == pytest.approx(0.95, abs=0.007)


@pytest.mark.parametrize(("active_name", "pair_count", "has_fallback"), [(None, 14, False), ("x5", 20, True)])
def test_rejected_set_falls_back_and_only_later_pairs_test_the_smaller_set(
    active_name, pair_count, has_fallback
):
    names = [f"x{i}" for i in range(20)]
    space = Space.from_mapping(dict.fromkeys(names, (0, 1)))
    fallback_sets = [(names[start:], {}) for start in (7, 10, 14, 18)]
    proposal = Proposal(["y"], dict.fromkeys(names[4:], 0.5), fallback_sets=fallback_sets)

    def compute_evidence(proposed, evaluations, sample):
        loss = 0.02 * (active_name in proposed.frozen)
        return {"y": Evidence("paired calls", sample.pair_count, loss, 0.0, loss > 0.01)}

    sequential_test = SequentialTest(space, proposal, 0.01, list(range(20)), [], compute_evidence)
    points = pd.DataFrame(np.random.default_rng(0).random((20, 20)), columns=names)
    while len(points) < 40 and len(
        batch := sequential_test.ask(
            Dataset(points, pd.DataFrame(index=points.index)), points[:0], 40 - len(points)
        )
    ):
        points = pd.concat([points, batch], ignore_index=True)
    assert len(points) - 20 == pair_count
    assert bool(sequential_test.state.fallback_count) == has_fallback
    frozen = proposal.get_fallback(sequential_test.state.fallback_count).frozen
    tested = points.iloc[20:].iloc[sequential_test.get_paired_sample(pair_count).evaluation_ids]
    assert active_name not in frozen
    assert len(tested) == 14
    assert (tested == 0.5).all().to_dict() == {name: name in frozen for name in names}
