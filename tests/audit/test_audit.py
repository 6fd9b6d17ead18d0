"""The commands that inspect recorded runs from the store alone."""

import json
import shutil
import subprocess
import sys
import tarfile

import pandas as pd
import pytest

import vitalfew
from tests.conftest import ROOT
from vitalfew import RunError


def run_json_command(study, *arguments):
    status, out, error = study.run_command(*arguments, "--json")
    assert status == 0, out + error
    return json.loads(out)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_runs_lists_and_filters_failed_runs(study):
    good = study.run()
    with pytest.raises(RunError):
        study.write_model("raise ValueError('broken')").run()
    first, second = run_json_command(study, "runs")
    assert (first["run"], first["verdict"], second["status"]) == (good.id, "reduce", "failed")
    assert (
        run_json_command(study, "runs", "--status", "failed")
        == run_json_command(study, "runs", "--last", 1)
        == [second]
    )
    assert run_json_command(study, "runs", "--since", "2999-01-01") == []
    assert "broken" in study.run_command("show", second["run"])[1]
    assert run_json_command(study, "failures", second["run"])["errors"] == {"ValueError: broken": 8}
    assert vitalfew.history(study.store)["new"].tolist()[0] == 40


def test_show_prints_settings_fingerprint_commit_and_lineage(study):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Study"]):
        subprocess.run(git + arguments, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    run = study.run()
    document = run_json_command(study, "show", run.id[-6:])
    assert (
        document["git"] == {"commit": commit, "modified": False}
        and document["scores"] == run.result_document["scores"]
    )
    assert document["stages"]["scores"]["needs"] == ["prepared", "surrogate"]
    assert all(
        text in study.run_command("show")[1] for text in ("Reduce:", commit, "module model.py", "scipy")
    )
    assert study.run_command("show", "nonsense")[0] == 2


def test_diff_reports_changed_settings_and_scores(study):
    first, other_seed = study.run(), study.write_study("seed = 1").run()
    difference = run_json_command(study, "diff", first.id, other_seed.id)
    assert difference["settings"] == [{"what": "seed", "before": 100, "after": 1}] and not difference["moved"]
    edited = study.write_model("return 2 * x1 + x3").run()
    difference = run_json_command(study, "diff", other_seed.id, edited.id)
    assert {entry["variable"] for entry in difference["moved"]} == {"x2", "x3"} and difference[
        "now_kept"
    ] == ["x3"]
    assert "module model.py" in study.run_command("diff", other_seed.id, edited.id)[1]
    assert edited.summary()["changed"]["no_longer_kept"] == ["x2"]


def test_verify_reads_copied_store_without_simulator_or_writes(study, tmp_path):
    run = study.run()
    copy = shutil.copytree(study.store, tmp_path / "copy")
    study.write("model.py", "")
    before = read_all_files(copy)
    assert run_json_command(study, "verify", run.id, "--store", copy)["problems"] == []
    assert read_all_files(copy) == before
    assert run_json_command(study, "show", "--store", copy)["artifacts"]["scores"].startswith(str(copy))


@pytest.mark.parametrize("damaged", ["scores", "calls", "manifest"])
@pytest.mark.thorough
def test_verify_reports_damage_and_repairs_nothing(study, damaged):
    run = study.run()
    if damaged == "scores":
        path = run.summary()["artifacts"]["scores"]
        pd.read_parquet(path).assign(scores=0.5).to_parquet(path)
    else:
        (path,) = study.store.glob("calls/*/*.journal" if damaged == "calls" else "runs/*/manifest.json")
        path.write_text(path.read_text().replace("0.5", "0.6", 1))
    before = read_all_files(study.store)
    status, out, error = study.run_command("verify", run.id)
    assert status == 1 and damaged.removesuffix("s") in out + error and read_all_files(study.store) == before


def test_verify_recomputes_stages(study, monkeypatch):
    from vitalfew.sensitivity import scoring

    run = study.run()
    monkeypatch.setattr(scoring, "normalize_indices", lambda indices: indices / 2)
    status, out, _ = study.run_command("verify", run.id)
    assert status == 1 and "scores: scores differs" in out


def test_verify_repeat_detects_drift(study):
    run = study.write_model("return 2 * x1 + x2 + pathlib.Path('drift').exists()").run()
    assert study.run_command("verify", run.id, "--repeat", 3)[0] == 0 and len(study.calls) == 43
    study.write("drift", "")
    status, out, _ = study.run_command("verify", run.id, "--repeat", 3)
    assert status == 1 and "drift: y differs in 3 of 3" in out


@pytest.mark.thorough
def test_clean_keeps_needed_artifacts_and_journals_by_default(study):
    study.run()
    kept = study.write_model("return x1 + x2").run()
    assert run_json_command(study, "clean")["artifacts"] == 0
    before = read_all_files(study.store)
    assert (
        run_json_command(study, "clean", "--keep-last", 1, "--dry-run")["artifacts"]
        and read_all_files(study.store) == before
    )
    run_json_command(study, "clean", "--keep-last", 1)
    assert [entry["run"] for entry in run_json_command(study, "runs")] == [kept.id]
    again = study.write_model().run()
    assert again.calls["new"] == 0
    run_json_command(study, "clean", "--remove", again.id, "--calls")
    assert run_json_command(study, "verify", kept.id)["ok"] and study.run().calls["new"] == 40


def test_format_1_store_opens_completely(study):
    with tarfile.open(ROOT / "tests/data/store-format-1.tar.gz") as archive:
        archive.extractall("released", filter="data")
    store = study.directory / "released/.vitalfew"
    (entry,) = run_json_command(study, "runs", "--store", store)
    run = vitalfew.open_run(entry["run"], store)
    assert run.result.scores["y"].tolist() == pytest.approx([0.8, 0.2, 0], abs=0.01)
    assert run.selection.frozen == {"x3": 0.5} and run.reduced_problem().names == ["x1", "x2"]
    assert len(run_json_command(study, "failures", "--store", store)["failures"]) == 2
    assert run_json_command(study, "verify", "--store", store, "--tolerance", 0.05)["ok"]
    study.path = study.directory / "released/study.toml"
    assert study.run().calls == {"new": 0, "reused": 40, "failed": 2}


def test_fast_commands_import_no_large_library(study):
    study.run()
    script = """if True:
        import sys
        from vitalfew.cli import main
        assert main(["runs"]) == main(["show"]) == 0 and "pydantic" not in sys.modules
        assert main(["run", "study.toml"]) == 0
        assert not {"prefect", "numpy", "pandas", "scipy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    assert run_json_command(study, "runs")[-1]["calls"] == {"new": 0, "reused": 40, "failed": 0}
