"""What commit 06602c1 stored opens whole and costs no call. Its fixture is never written again."""

import json
import tarfile

import pandas as pd
import pytest

import vitalfew
from tests.conftest import ROOT

COMPLETED_STUDIES = ["rounds", "imported", "traced", "front", "fit", "noisy", "version", "rig"]


@pytest.fixture
def released(study):
    """The studies, which share one store, and in expected.json what each run gave."""
    with tarfile.open(ROOT / "tests/data/studies-06602c1.tar.xz") as archive:
        archive.extractall(study.directory, filter="data")
    return study


def count_calls(released):
    return sum(len(path.read_text().splitlines()) for path in released.directory.glob("*/calls.log"))


@pytest.mark.parametrize("name", COMPLETED_STUDIES)
def test_released_run_opens_verifies_and_repeats_at_no_call(released, name):
    expected, call_count = (
        json.loads((released.directory / "expected.json").read_text())[name],
        count_calls(released),
    )
    old = vitalfew.open_run(expected["run"], released.store)
    assert old.result.scores.to_dict() == expected["scores"]
    assert old.best == expected.get("best")
    assert old.predict(old.table("evaluations")).mean.notna().all(axis=None)
    assert released.run_command("verify", old.id, "--store", released.store)[0] == 0
    released.path = released.directory / name / "study.toml"
    run = released.run("screen" if expected["flow"] == "run" else "optimize", released.store)
    assert count_calls(released) == call_count
    assert run.calls["reused"] == expected["calls"]["new"] + expected["calls"]["reused"]
    assert run.selection.keep == expected["keep"]
    if "best" in expected:
        # Under noise the calls are judged anew.
        assert run.best["point"] == pytest.approx(expected["best"]["point"], abs=0.05 * (name == "noisy"))
        assert ("noise" in run.best) == (name == "noisy")


def test_released_optimization_resumes_where_it_was_interrupted(released):
    log = released.directory / "unfinished/calls.log"
    before = log.read_text().splitlines()
    released.path = log.with_name("study.toml")
    run = released.run("optimize", released.store)
    assert run.calls["reused"] == len(before) - 1
    assert run.calls["new"] + run.calls["reused"] <= 24
    assert run.best["objective"] == pytest.approx(0.005, abs=1e-3)


def test_points_that_a_released_version_wrote_out_can_be_submitted(released):
    sheet = pd.read_csv("rig-pending/points-1.csv")
    sheet.assign(y=2 * sheet["a"] + sheet["b"]).to_csv("results.csv", index=False)
    assert (
        released.run_command("submit", "rig-pending/study.toml", "results.csv", "--store", released.store)[0]
        == 0
    )
    released.path = released.directory / "rig-pending/study.toml"
    assert released.run(store=released.store).selection.keep == ["a", "b"]


@pytest.mark.parametrize("name", ["optimizer", "optimizer-front", "optimizer-cobyqa", "optimizer-fit"])
def test_released_optimizer_keeps_its_calls_and_goes_on(released, name):
    optimizer = vitalfew.load(released.directory / f"pickles/{name}.pickle")
    for table, stored in ((optimizer.calls, "calls"), (optimizer.pending, "pending")):
        assert table.to_dict() == pd.read_parquet(f"pickles/{name}-{stored}.parquet").to_dict()
    assert optimizer.best["point"]
    optimizer.tell(optimizer.pending, [None] * len(optimizer.pending))
    assert len(optimizer.ask())


@pytest.mark.parametrize("name", ["rounds", "traced"])
def test_released_regressor_predicts_as_it_did(released, name):
    regressor = vitalfew.load(released.directory / f"pickles/regressor-{name}.pickle")
    rows = pd.read_parquet(f"pickles/regressor-{name}.parquet")
    assert regressor.predict(rows.drop(columns="predicted")) == pytest.approx(rows["predicted"].tolist())
