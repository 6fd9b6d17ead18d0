"""What must hold of any study after any edits, checked against its true function.

By default a few seeded examples run. `--examples N` draws N fresh ones for each case.
"""

import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import vitalfew
from tests.support.generated_studies import NOISE_STD, GeneratedStudy, apply_edits, draw_study, edit_sequences
from vitalfew.audit.verify import verify_run
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import execute_run
from vitalfew.workflow.runner import run_cached_stage

# In standard deviations of the noise: no draw goes this far, and a design that is feasible with 95%
# confidence is almost never this far outside.
MAX_NOISE = 6.0
MAX_VIOLATION = 1.0
NOISY_STUDY = GeneratedStudy(
    ("integer", "words"), ((1.0, 0.1), (0.3, 0.5)), (1.0, 0.5), "normal", "sentinel", "unseen", "inequality"
)


def get_flow_name(study):
    return "screen" if study.goal == "none" else "optimize"


def run_stages(study, path):
    return execute_run(RunConfig(path, None, get_flow_name(study)), run_cached_stage)


def run_command(study, path):
    command = [
        sys.executable,
        "-m",
        "vitalfew.cli",
        "run" if study.goal == "none" else "optimize",
        path,
        "--json",
    ]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def run_flow(study, path):
    from vitalfew import flows

    return json.loads(json.dumps(getattr(flows, get_flow_name(study))(path).summary()))


def run_optimizer(study):
    """With the calls one at a time, and the noise that the model's file would draw for each."""
    optimizer = vitalfew.Optimizer(
        study.variables, require=study.rules, seed=study.seed, **study.optimizer_keys
    )
    while len(points := optimizer.ask()):
        optimizer.tell(points, study.evaluate(points.to_dict("records")[0], noise_seed=len(optimizer.calls)))
    return optimizer


def count_calls(path):
    log = path.with_name("calls.log")
    return log.stat().st_size if log.exists() else 0


def assert_point_is_in_study(study, point):
    low, high = study.variables["v0"]["range"]
    assert low <= point["v0"] <= high
    for name, keys in study.variables.items():
        assert "choices" not in keys or point[name] in keys["choices"]
        assert "integer" not in keys or isinstance(point[name], int)
    for rule in study.rules:
        assert eval(rule.replace("1.5", "1.5 + 1e-9"), dict(point))
    if study.derived_factor is not None:
        assert point["derived"] == pytest.approx(eval(study.variables["derived"]["expression"], dict(point)))
    if study.when_share is not None and point["v0"] <= study.when_threshold:
        assert point["switched"] == 0.5


def assert_calls_are_the_present_models(study, run):
    tables = [run.table(name) for name, stage in run.manifest["stages"].items() if stage.get("calls")]
    for call in (call for table in tables for call in table.to_dict("records")):
        assert_point_is_in_study(study, call)
        expected = study.evaluate(call) or dict.fromkeys(("y", "g", "h"), math.nan)
        actual = {name: call.get(name, math.nan) for name in expected}
        assert actual == pytest.approx(
            expected, abs=1e-9 + MAX_NOISE * NOISE_STD[study.noise], nan_ok=True
        ), call


def assert_design_is_as_reported(study, point, outputs, *, is_feasible):
    assert_point_is_in_study(study, point)
    expected, std = study.evaluate(point), NOISE_STD[study.noise]
    assert expected and expected["y"] > 0, f"{point} is a failed call"
    assert {name: outputs[name] for name in expected} == pytest.approx(expected, abs=1e-9 + MAX_NOISE * std)
    if is_feasible:
        assert study.compute_violation(expected) <= 1e-12 + MAX_VIOLATION * std, point
    for name, keys in study.variables.items():
        assert keys.get("role") != "condition" or point[name] == 2


def assert_result_is_true(study, result):
    """`result` is a run or an optimizer."""
    best = result.best
    assert_design_is_as_reported(study, best["point"], best["outputs"], is_feasible=best["feasible"])
    assert study.noise != "none" or "noise" not in best
    for design in [] if result.front is None else result.front.to_dict("records"):
        assert_design_is_as_reported(study, design, design, is_feasible=True)
    if study.noise == "none":
        prediction = result.result.predict(best["point"])
        for name, value in best["outputs"].items():
            assert prediction.low[name][0] <= value <= prediction.high[name][0]


def run_and_check(study, path, stored_study):
    """Return the study whose model made the stored calls: this one, unless its version forbids that."""
    call_count = count_calls(path)
    try:
        run = run_stages(study, path)
    except vitalfew.RunError as error:
        assert study.has_version and study.offsets != stored_study.offsets, error
        assert "Change blackbox.version" in str(error)
        return stored_study
    made_count = count_calls(path) - call_count
    if study.data_reader == "unseen" and not made_count and study.offsets != stored_study.offsets:
        return stored_study
    assert made_count >= run.calls["new"] + run.calls.get("checks", 0)
    assert_calls_are_the_present_models(study, run)
    if study.goal != "none":
        assert_result_is_true(study, run)
    return study


def assert_interface_agrees(study, run, run_interface, path):
    actual, expected = run_interface(study, path), json.loads(json.dumps(run.summary()))
    for key in ("scores", "keep", "frozen", "calls", "best", "front", "fit"):
        assert actual.get(key) == expected.get(key)


def assert_optimizer_agrees(study, run):
    optimizer = run_optimizer(study)
    assert_result_is_true(study, optimizer)
    assert optimizer.best["point"] == pytest.approx(run.best["point"])
    assert optimizer.best["feasible"] == run.best["feasible"]


# Prefect takes seconds to start, so only some examples run through it as well.
@pytest.mark.parametrize("run_interface", [run_command, run_flow])
@given(draw_study(), edit_sequences, st.sampled_from([False] * 7 + [True]))
@example(NOISY_STUDY, [["last offset"]], True)
def test_results_are_true_after_any_edits_through_any_interface(
    run_interface, first_study, edits, uses_prefect
):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as monkeypatch:
        study, path = first_study, first_study.write(Path(root, "study"), monkeypatch)
        stored_study = run_and_check(study, path, study)
        open_latest = partial(vitalfew.open_run, store=path.with_name(".vitalfew"))
        # With several workers, the calls depend on which ends first.
        if study.workers == 1 and uses_prefect:
            other_path = study.write(Path(root, "other", "study"), monkeypatch)
            assert_interface_agrees(study, open_latest(), run_interface, other_path)
        if study.workers == 1 and study.goal != "none" and study.has_total:
            assert_optimizer_agrees(study, open_latest())
        for names in edits:
            study = apply_edits(study, first_study, names)
            stored_study = run_and_check(study, study.write(path.parent, monkeypatch), stored_study)
        if stored_study is study:
            call_count, latest = count_calls(path), open_latest()
            assert run_stages(study, path).best == latest.best
            assert count_calls(path) == call_count
            assert not verify_run(latest, tolerance=1e-3).problems
