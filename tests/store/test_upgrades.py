"""Calls outlive a renamed folder, reordered variables and an upgrade."""

import shutil
import tarfile

import pandas as pd
import pytest

from tests.conftest import ROOT, UNIT_VARIABLES
from vitalfew import InputError
from vitalfew.evaluation.revalidation import CHANGE_CHECK_COUNT

REVERSED = "\n".join(reversed(UNIT_VARIABLES.splitlines()))


def rename_directory(study, name):
    study.directory = study.directory.rename(study.directory.with_name(name))
    study.path, study.store = study.directory / "study.toml", study.directory / ".vitalfew"


@pytest.mark.parametrize("is_store_shared", [False, True])
@pytest.mark.thorough
def test_versioned_study_keeps_calls_after_directory_renames(study, tmp_path, is_store_shared):
    store = tmp_path / "store" if is_store_shared else None
    study.write_study(blackbox="version = 1").run(store=store)
    for name in ("second", "third", "study folder"):
        rename_directory(study, name)
        run = study.run(store=store)
        assert run.calls["new"] == 0 and run.manifest["name"] == name and not run.manifest["notices"]
    rename_directory(study, "last")
    with study.run(store=store).reduced_problem() as problem:
        assert problem([1, 1]) == 3
    assert study.write_study(blackbox="version = 2").run(store=store).calls["reused"] == 0


def test_versioned_calls_are_not_shared_with_other_studies(study, tmp_path):
    store = tmp_path / "store"
    study.write_study(blackbox="version = 1").run(store=store)
    study.path = shutil.copytree(study.directory, tmp_path / "another rig") / "study.toml"
    assert study.run(store=store).calls["reused"] == 0


def test_copied_external_study_does_not_share_calls(study, tmp_path):
    fill_pending_points(study.write_study(entry="external = true", rest="[outputs]\ny = {}"))
    study.run_command("submit", study.path, "points.csv")
    study.path = shutil.copytree(study.directory, tmp_path / "another rig") / "study.toml"
    with pytest.raises(InputError, match="Waiting for 36 calls"):
        study.run()


def test_function_calls_can_be_submitted_externally(study):
    fill_pending_points(study)
    assert study.run_command("submit", study.path, "points.csv")[0] == 0
    assert "(36 already stored)" in study.run_command("check", study.path)[1]
    # A check call of `check` serves as the confirmation's replicate.
    assert study.run().calls["reused"] == 37
    # With the three paired calls, and the nominal call of `check`.
    assert "(40 already stored)" in study.write_study("budget = 80").run_command("check", study.path)[1]


def fill_pending_points(study):
    study.run_command("pending", study.path, "--to", study.directory / "points.csv")
    sheet = pd.read_csv(study.directory / "points.csv")
    sheet.assign(y=2 * sheet["x1"] + sheet["x2"]).to_csv(study.directory / "points.csv", index=False)


def test_submit_accepts_points_exported_before_rename_and_reordering(study):
    study.write_study(entry="external = true", rest="[outputs]\ny = {}")
    for name, variables in (("second", REVERSED), ("third", UNIT_VARIABLES)):
        fill_pending_points(study)
        rename_directory(study, name)
        study.write_study(variables=variables, entry="external = true", rest="[outputs]\ny = {}")
        assert study.run_command("submit", study.path, study.directory / "points.csv")[0] == 0
        (study.directory / "points.csv").unlink()
    assert study.run().calls["reused"] == 40


@pytest.mark.parametrize("technique", ["auto", "morris"])
@pytest.mark.thorough
def test_reordered_variables_cost_no_call_and_results_follow_the_new_order(study, technique):
    top, goal = f"technique = '{technique}'", "[optimize]\nminimize = '(y - 1) ** 2'\nbudget = 6"
    before = study.write_study(top, rest=goal).run("optimize")
    after = study.write_study(top, REVERSED, rest=goal).run("optimize")
    assert after.calls["new"] == 0 and after.result.scores.equals(before.result.scores[::-1])
    assert list(after.result_document["scores"]["y"]) == list(after.best["point"]) == ["x3", "x2", "x1"]
    assert (
        after.selection.keep == after.result_document["keep"] == after.reduced_problem().names == ["x2", "x1"]
    )
    assert study.run_command("verify", after.id)[0] == 0
    with after.reduced_problem(minimize="y") as problem:
        assert problem([0, 1]) == 2
    assert study.write_study(f"{top}\nbudget = 80", REVERSED).run().calls["reused"] >= 36 * (
        technique == "auto"
    )


def test_reordered_variables_change_fingerprint_of_vector_function(study):
    study.write_model("return 2 * x[0] + x[1]", "x").write_study(blackbox="takes = 'vector'").run()
    run = study.write_study(variables=REVERSED, blackbox="takes = 'vector'").run()
    assert run.result.scores["y"].to_dict() == pytest.approx({"x3": 0.8, "x2": 0.2, "x1": 0}, abs=0.01)


@pytest.fixture
def open_released_study(study, tmp_path):
    """Opens one of several studies, each with the store that version 0.1.0 wrote for it."""

    def open_study(name):
        with tarfile.open(ROOT / "tests/data/studies-0.1.0.tar.xz") as archive:
            archive.extractall(
                tmp_path, [member for member in archive if member.name.startswith(name)], filter="data"
            )
        study.directory = tmp_path / name
        rename_directory(study, study.directory.name)
        return study

    return open_study


@pytest.mark.parametrize(
    "name", ["python", "command", "version", "external", "unrun/external", "morris", "early-stop", "plugin"]
)
def test_version_0_1_0_calls_are_all_reused(open_released_study, name):
    study = open_released_study(name)
    call_count, has_optimization = len(study.calls), "[optimize]" in study.path.read_text()
    for flow in ["screen", "optimize"][: 1 + has_optimization]:
        run = study.run(flow)
        assert run.calls["new"] == 0 and not run.manifest["notices"]
    assert study.run_command("verify", run.id, "--store", study.store)[0] == 0
    assert any("over 20 characters" in warning for warning in run.summary()["warnings"]) == (
        name == "command"
    )
    if has_optimization:
        assert (
            run.best["point"]["load"] == pytest.approx(0.4) and study.run_command("check", study.path)[0] == 0
        )
    assert len(study.calls) == call_count


@pytest.mark.parametrize("name", ["version", "external"])
def test_version_0_1_0_calls_are_reused_after_rename_and_reordering(open_released_study, name):
    study = open_released_study(name)
    line = "a = { range = [7e-5, 9e-5] }\n"
    study.edit_file("study.toml", line, "")
    study.edit_file("study.toml", "\n\n[blackbox]", f"\n{line}\n[blackbox]")
    rename_directory(study, "renamed")
    assert study.run("optimize" if name == "version" else "screen").calls["new"] == 0


@pytest.mark.parametrize(
    ("name", "file"), [("python", "k.json"), ("command", "k.txt"), ("plugin", "plugin.py")]
)
@pytest.mark.thorough
def test_dependency_change_after_upgrade_is_detected(open_released_study, name, file):
    study = open_released_study(name)
    study.run()
    study.edit_file(file, "2", "5")
    run = study.run()
    assert run.calls["reused"] == 0 and file in run.summary()["warnings"][0]
    # After the check calls, the stored design is called anew, with short decimals.
    assert (
        max(len(repr(value)) for value in run.table("evaluations")["a"].tolist()[CHANGE_CHECK_COUNT:]) <= 16
    )
    study.edit_file(file, "5", "2")
    assert study.run().calls["new"] == 0
