"""A result describes the present study and the present model, even where no tracer sees a change."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from pydantic import create_model

import vitalfew
from vitalfew import RunError
from vitalfew.data.noise import NoiseEstimate
from vitalfew.evaluation.drift import DriftTest
from vitalfew.study.schema import Study
from vitalfew.workflow.cache_keys import ACCOUNTED_KEYS, compute_stage_keys, dump_study
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import RunEnvironment, StageContext
from vitalfew.workflow.graph import build_stages
from vitalfew.workflow.stages import screening as deciding

UNIT_AB = "a = { range = [0, 1] }\nb = { range = [0, 1] }\n"
METALS = UNIT_AB + "metal = { choices = ['steel', 'alu', 'ti', 'brass', 'zinc'] }"
# Compiled code reads a file outside the study's directory, under a name that no scan of the source finds.
READ_UNSEEN = """
import ctypes, json
def read_unseen():
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(200)
    descriptor = libc.open(bytes([46, 46, 47]) + b"coefficients", 0)
    libc.read(descriptor, buffer, 199), libc.close(descriptor)
    return json.loads(buffer.value)
"""
NOISE = "import random\nnoise = random.Random(len(open('calls.log').readlines())).gauss(0, 1)\n"


def write_unseen(study, value):
    (study.directory.parent / "coefficients").write_text(json.dumps(value))


def test_edited_derived_input_makes_new_calls(study):
    variables = "ro = { range = [2, 3] }\nwall = { range = [0, 1] }\nri = { expression = 'ro - wall' }"
    study.write_model("return ri", "ri").write_study(variables=variables).run()
    study.edit_file("study.toml", "ro - wall", "ro - 2 * wall")
    run = study.run()
    assert run.result.scores["y"].tolist() == pytest.approx([0.2, 0.8], abs=0.01)
    assert study.run_command("verify", run.id)[0] == 0


def test_edited_condition_makes_new_calls(study):
    variables = "a = { range = [0, 1] }\nb = { range = [0, 1], when = 'a > 0.999' }"
    assert (
        "b"
        in study.write_model("return a + 3 * b", "a, b")
        .write_study(variables=variables)
        .run()
        .selection.frozen
    )
    study.edit_file("study.toml", "0.999", "0.1")
    run = study.run()
    assert run.selection.keep == ["a", "b"]
    assert run.result.scores["y"]["b"] > 0.7
    assert study.run_command("verify", run.id)[0] == 0


def test_new_key_of_the_study_joins_every_cache_key(study):
    plan = RunConfig(study.path)
    assert dump_study(plan.study, ACCOUNTED_KEYS) == {}
    extended = create_model("Extended", __base__=Study, mesh_size=(int, 0))
    stages, lineages = build_stages(plan.study), set()
    for mesh_size in (1, 2):
        extended_study = extended(**plan.study.to_dict(), mesh_size=mesh_size)
        context = StageContext(RunEnvironment(extended_study, plan.store, plan.fingerprint))
        lineages.add(compute_stage_keys(context, stages[0]).lineage)
        assert all(
            dump_study(extended_study, stage.ignored_keys)["mesh_size"] == mesh_size for stage in stages
        )
    assert len(lineages) == 2


@pytest.mark.parametrize("metal", ["zinc", "steel", "ti"])
@pytest.mark.thorough
def test_unseen_change_of_one_choice_is_found_before_calls_are_added(study, metal):
    coefficients = dict.fromkeys(["steel", "alu", "ti", "brass", "zinc"], 1)
    write_unseen(study, coefficients)
    study.write_model("return read_unseen()[metal] * a + b", "a, b, metal", READ_UNSEEN).write_study(
        variables=METALS
    ).run()
    write_unseen(study, coefficients := coefficients | {metal: 3})
    run = study.write_study("budget = 50", variables=METALS).run()
    calls = run.table("evaluations")
    assert calls["y"].tolist() == pytest.approx(
        (calls["metal"].map(coefficients) * calls.a + calls.b).tolist()
    )
    assert "something that it reads unseen" in run.summary()["warnings"][0]


def test_unseen_change_is_found_when_an_interrupted_run_resumes(study):
    write_unseen(study, 2)
    body = "assert not 20 < len(open('calls.log').readlines()) < 29\nreturn read_unseen() * x1 + x2"
    with pytest.raises(RunError, match="all failed"):
        study.write_model(body, before=READ_UNSEEN).run()
    write_unseen(study, 3)
    assert study.run().result.scores["y"].tolist() == pytest.approx([0.9, 0.1, 0], abs=0.01)


def test_check_calls_cover_the_choice_whose_file_was_edited(study):
    metals = ["steel", "alu", "ti", "brass", "zinc"]
    for metal in metals:
        pd.DataFrame({"k": [1.0]}).to_parquet(study.directory / f"{metal}.parquet")
    body = "return pq.read_table(f'{metal}.parquet')['k'][0].as_py() * a + b"
    first = (
        study.write_model(body, "a, b, metal", "import pyarrow.parquet as pq")
        .write_study(variables=METALS)
        .run()
    )
    edited = next(metal for metal in metals if metal != first.table("evaluations")["metal"][0])
    pd.DataFrame({"k": [5.0]}).to_parquet(study.directory / f"{edited}.parquet")
    calls = study.run().table("evaluations")
    assert calls["y"].tolist() == pytest.approx(
        (np.where(calls.metal == edited, 5, 1) * calls.a + calls.b).tolist()
    )


def test_file_that_is_edited_unseen_during_a_run_leaves_no_mixed_result(study, monkeypatch):
    def write_coefficient(value):
        pd.DataFrame({"k": [value]}).to_parquet(study.directory / "steel.parquet")

    def edit_and_fit(context, fit=deciding.fit_surrogates):
        write_coefficient(3.0)
        return fit(context)

    write_coefficient(2.0)
    body = "return pq.read_table(METAL + '.parquet')['k'][0].as_py() * x1 + x2"
    monkeypatch.setattr(deciding, "fit_surrogates", edit_and_fit)
    calls = (
        study.write_model(body, before="import pyarrow.parquet as pq\nMETAL = 'steel'")
        .run()
        .table("evaluations")
    )
    assert calls["y"].tolist() == pytest.approx((3 * calls["x1"] + calls["x2"]).tolist())


def test_check_calls_decide_after_a_change_under_a_version(study):
    study.write_study(blackbox="version = 1").run()
    run = study.write_model("return 2 * x1 + x2  # The same model").run()
    assert run.calls == {"new": 0, "reused": 40, "failed": 0, "checks": 4}
    assert "checks" not in study.run().calls
    for _ in range(2):
        with pytest.raises(RunError, match=r"after a change of module model\.py.*Change blackbox\.version"):
            study.write_model("return 2 * x1 + 20 * x2").run()


def test_check_calls_avoid_sentinel_values(study):
    def run_model(coefficient):
        study.write_model(f"return {coefficient} * a + b if 0.2 < a < 0.8 else -999", "a, b")
        return study.write_study(variables=UNIT_AB, blackbox="version = 1").run()

    run_model(1)
    with pytest.raises(RunError, match="differs from the stored one"):
        run_model(2)


def test_failed_calls_are_retried_after_change_that_fixes_them(study):
    assert (
        study.write_model("assert x1 < 0.8\nreturn 2 * x1 + x2")
        .write_study(blackbox="version = 1")
        .run()
        .calls["failed"]
    )
    run = study.write_model("return 2 * x1 + x2").run()
    assert run.calls["failed"] == 0
    assert run.calls["reused"] > 25


def test_change_validated_in_subspace_is_revalidated_in_wider_space(study):
    def run_model(coefficient, choices):
        study.write_model(f"return ({coefficient} if metal == 'alu' else 1) * a + b", "a, b, metal")
        return study.write_study(
            variables=f"{UNIT_AB}metal = {{ choices = {choices} }}", blackbox="version = 1"
        ).run()

    run_model(1, ["steel", "alu", "ti"])
    assert run_model(4, ["steel", "ti"]).calls["reused"]
    with pytest.raises(RunError, match="differs from the stored one"):
        run_model(4, ["steel", "alu", "ti"])


def test_check_calls_are_stored_as_replicates(study):
    study.run()
    assert study.write_study("budget = 50").run().calls["checks"] == 2
    lines = [line for path in study.store.glob("calls/*/*.journal") for line in path.read_text().splitlines()]
    records = [json.loads(line[9:]) for line in lines]
    assert len(records) == len(study.calls)
    assert sum("replicates" in record for record in records) == len(study.calls) - len(set(study.calls))


def test_verify_judges_drift_against_the_noise(study):
    write_unseen(study, 0)
    run = study.write_model(
        NOISE + "return 2 * x1 + x2 + 0.27 * noise + read_unseen()", before=READ_UNSEEN
    ).run()
    assert study.run_command("verify", run.id, "--repeat", 3)[0] == 0
    write_unseen(study, 4)
    status, output, _ = study.run_command("verify", run.id, "--repeat", 3)
    assert status == 1
    assert "drift" in output


DRAWS = {
    "normal": lambda rng: rng.gauss(0, 1),
    "exponential": lambda rng: rng.expovariate(1),
    "counts": lambda rng: rng.binomialvariate(20, 0.25) / 2,
}


def count_drifts(draw, shift, trial_count):
    rng, points = random.Random(0), np.linspace(0, 1, 30)[:, None] ** 1.1
    drift_count = 0
    for _ in range(trial_count):
        stored = pd.DataFrame({"y": [7 * point + draw(rng) for (point,) in points]})

        def replicate_rows(rows):
            return [{"y": 7 * points[row, 0] + draw(rng) + shift} for row in rows]

        test = DriftTest(
            stored, points, np.array([False]), NoiseEstimate.from_replicates([], 1), 0, replicate_rows
        )
        test.call_rows([3, 26])
        drift_count += test.find_drift([3, 26]) is not None
    return drift_count


@pytest.mark.parametrize("noise", DRAWS)
def test_drift_test_has_low_false_positive_and_false_negative_rates(noise):
    assert count_drifts(DRAWS[noise], shift=0, trial_count=300) <= 3
    assert count_drifts(DRAWS[noise], shift=20, trial_count=50) >= 48


def test_drift_of_one_choice_is_confirmed_by_a_call_with_that_choice():
    rng, points = random.Random(0), np.array([[0, 0], [0.1, 1], [0.2, 1], [2, 0]])
    stored = pd.DataFrame({"y": [rng.gauss(0, 1) for _ in points]})

    def replicate_rows(rows):
        return [{"y": rng.gauss(0, 1) + 50 * (points[row, 1] == 0)} for row in rows]

    test = DriftTest(
        stored, points, np.array([False, True]), NoiseEstimate.from_replicates([], 1), 0, replicate_rows
    )
    test.call_rows([0])
    assert test.find_drift([0]).current_value == pytest.approx(50, abs=3)


def test_reduced_problem_adds_no_call_to_those_of_another_model(study):
    write_unseen(study, 2)
    study.write_model("return read_unseen() * x1 + x2", before=READ_UNSEEN).run()
    write_unseen(study, 3)
    with (
        vitalfew.open_run(store=study.store).reduced_problem() as problem,
        pytest.raises(RunError, match="changed"),
    ):
        problem([0.1, 0.2])
