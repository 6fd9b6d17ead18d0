"""What is reused, what is recomputed, and what survives damage."""

import json
import shutil

import pandas as pd
import pytest

from vitalfew import InputError, RunError
from vitalfew.store.store import STORE_FORMAT
from vitalfew.workflow import cache_keys as study_keys
from vitalfew.workflow import config as plan
from vitalfew.workflow.execution import find_cached_run


def get_recomputed_stages(run):
    return {name for name, stage in run.manifest["stages"].items() if not stage["cached"]}


def simulate_upgrade(monkeypatch):
    newer = plan.get_versions() | {"vitalfew": "99", "scipy": "99", "code": "new"}
    for module in (study_keys, plan):
        monkeypatch.setattr(module, "get_versions", lambda: newer)


def test_every_stage_is_plain_parquet_and_a_second_run_reuses_them_all(study):
    first, second = study.run(), study.run()
    artifacts = first.summary()["artifacts"]
    assert {"design", "evaluations", "prepared", "scores", "validation", "confirmation", "selection"} <= set(
        artifacts
    )
    assert all(len(pd.read_parquet(path)) for path in artifacts.values())
    assert not get_recomputed_stages(second) and second.calls == {"new": 0, "reused": 40, "failed": 0}
    assert first.id != second.id and find_cached_run(plan.RunConfig(study.path))["run"] == second.id


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ({"rest": "[selection]\ntolerance = 0.02"}, {"proposal", "selection", "report"}),
        ({"top": "technique = 'ridge'"}, {"scores", "variability", "report"}),
        ({"blackbox": "workers = 2"}, set()),
        ({"blackbox": "timeout = 50"}, {"evaluations", "confirmation"}),
    ],
)
@pytest.mark.thorough
def test_changed_setting_recomputes_only_dependent_stages(study, change, stages):
    study.run()
    run = study.write_study(**change).run()
    assert get_recomputed_stages(run) == stages and run.calls["new"] == 0


def test_changing_how_outputs_are_derived_reuses_the_calls(study):
    study.run()
    run = study.write_study(
        rest="[outputs]\ny = { transform = 'log' }\nsquare = { expression = 'y ** 2 + x1' }"
    ).run()
    table = run.table("evaluations")
    assert run.calls["new"] == 0 and table["square"].tolist() == pytest.approx(
        (table.y**2 + table.x1).tolist()
    )


def test_doubled_budget_reuses_whole_design(study):
    small = study.run().table("design")
    run = study.write_study("budget = 80").run()
    pd.testing.assert_frame_equal(run.table("design").iloc[: len(small)], small)
    assert run.calls["reused"] >= len(small) and len(study.calls) == study.distinct_call_count <= 80 + 2


def test_upgrade_costs_no_call_even_if_sampler_changes(study, monkeypatch):
    from vitalfew.sensitivity import design
    from vitalfew.workflow.stages import screening as deciding

    before = study.run()
    simulate_upgrade(monkeypatch)
    sampler = design.build_latin_hypercube
    monkeypatch.setattr(
        design, "build_latin_hypercube", lambda dimension, count, seed: sampler(dimension, count, seed + 1)
    )
    with monkeypatch.context() as changed:
        changed.setattr(deciding, "propose_frozen_set", None)
        after = study.run()
    assert after.calls["new"] == 0 and {"prepared", "scores", "selection"} <= get_recomputed_stages(after)
    assert study.write_study("budget = 80").run().calls["reused"] >= len(before.table("design"))


@pytest.mark.parametrize(
    "importing",
    [
        "from helpers.weights import W",
        "def late():\n    from helpers import weights\n    return weights.W\nW = late()",
        "import runpy, importlib\nW = importlib.import_module('helpers' + '.weights').W",
        "import sys\nsys.path.insert(0, 'helpers')\nfrom weights import W",
    ],
)
@pytest.mark.thorough
def test_edited_helper_module_invalidates_results(study, importing):
    study.write("helpers/weights.py", "W = 2")
    study.write_model("return W * x1 + x2", before=importing).run()
    study.write("helpers/weights.py", "W = 3")
    run = study.run()
    assert run.calls["new"] == 40 and run.result.scores["y"]["x1"] == pytest.approx(0.9, abs=0.01)
    assert "helpers/weights.py" in run.summary()["warnings"][0]
    study.write("helpers/weights.py", "W = 2")
    assert study.run().calls["new"] == 0


def test_cached_bytecode_does_not_hide_an_edit(study):
    import os
    import py_compile

    helper = study.write("helper.py", "W = 2")
    py_compile.compile(str(helper), invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    stamp = helper.stat().st_mtime_ns
    os.utime(study.write("helper.py", "W = 3"), ns=(stamp, stamp))
    run = study.write_model("return W * x1 + x2", before="from helper import W").run()
    assert run.result.scores["y"]["x1"] == pytest.approx(0.9, abs=0.01)


def test_edited_file_invalidates_results_unless_version_is_pinned_and_checks_agree(study):
    study.write_model("return float(open('w.txt').read()) * x1 + x2")
    for setting, new in (("", 40), ("version = 2", 0)):
        study.write("w.txt", "2")
        study.write_study(blackbox=f"files = ['w.txt']\n{setting}").run()
        study.write("w.txt", "2.0")
        assert study.run().calls["new"] == new


def test_file_edited_during_run_raises_error(study):
    study.write("w.txt", "2")
    study.write_model("if len(open('calls.log').readlines()) == 5: open('w.txt', 'w').write('3')\nreturn x1")
    with pytest.raises(RunError, match=r"w\.txt changed during the run"):
        study.write_study(blackbox="files = ['w.txt']").run()


def test_upgraded_package_invalidates_results(study, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (site / "solver").mkdir(parents=True)
    (site / "solver/__init__.py").write_text("")
    (info := site / "fancy_solver-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("solver/__init__.py,,\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    study.write_model(before="import solver")
    for version in ("1.0", "1.1"):
        (info / "METADATA").write_text(f"Name: fancy-solver\nVersion: {version}\n")
        run = study.run()
    assert run.calls["new"] == 40 and "package solver (1.0 to 1.1)" in run.summary()["warnings"][0]


def test_damaged_or_missing_artifacts_are_rebuilt_without_a_call(study):
    first = study.run()
    for i, record in enumerate(first.manifest["stages"].values()):
        path = first.store.get_path(record)
        path.unlink() if i % 2 else path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    assert find_cached_run(plan.RunConfig(study.path)) is None
    again = study.run()
    assert again.calls["new"] == 0 and all(map(first.store.is_intact, first.manifest["stages"].values()))


def test_damaged_journal_loses_only_damaged_calls(study):
    study.run()
    (journal,) = study.store.glob("calls/*/*.journal")
    lines = journal.read_bytes().splitlines(keepends=True)
    lines[3] = lines[3].replace(b"0.", b"1.", 1)
    journal.write_bytes(b"".join(lines)[:-10])
    shutil.rmtree(study.store / "artifacts")
    assert study.run().calls.items() >= {"new": 2, "reused": 38, "failed": 0}.items()
    assert "1 line of the stored calls" in study.capsys.readouterr().err


def test_moved_study_keeps_its_calls(study, tmp_path):
    study.run()
    study.path = shutil.copytree(study.directory, tmp_path / "elsewhere") / "study.toml"
    assert not get_recomputed_stages(study.run())


def test_newer_store_format_is_rejected(study):
    study.write(".vitalfew/format.json", json.dumps({"format": STORE_FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade vitalfew"):
        study.run()
    assert not study.calls


@pytest.mark.thorough
def test_table_is_screened_again_only_after_change(study):
    study.copy_example("beam")
    first = study.run()
    assert not get_recomputed_stages(study.run())
    (table,) = study.directory.glob("*.csv")
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-5]))
    assert study.run().result.rows < first.result.rows
