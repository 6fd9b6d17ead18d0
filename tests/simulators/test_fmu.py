"""FMUs through FMPy, on a real one that PythonFMU builds."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import ROOT
from vitalfew import InputError

VARIABLES = "start = { range = [1, 2] }\nrate = { range = [0.5, 1] }\ncolour = { range = [0, 1] }"


@pytest.fixture(scope="module")
def compiled_fmu(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fmu")
    subprocess.run(
        [sys.executable, "-m", "pythonfmu", "build", "-f", ROOT / "tests/data/tank.py"],
        cwd=directory,
        check=True,
    )
    return directory / "Tank.fmu"


@pytest.fixture
def tank_study(study, compiled_fmu):
    shutil.copy(compiled_fmu, study.directory / "tank.fmu")
    times = "stop_time = 2\noutput_interval = 0.1"
    outputs = "[outputs]\nlevel = {}\npeak = { expression = 'max(`pipe.flow`)' }"
    return study.write_study("budget = 40", VARIABLES, times, outputs, entry='fmu = "tank.fmu"')


def test_series_are_vector_outputs_and_an_early_end_is_a_failure(tank_study):
    run = tank_study.run()
    table = run.table("evaluations")
    failed = table["start"] >= 1.95
    assert (
        failed.any()
        and table["level[0]"].isna().equals(failed)
        and "ended at time 1" in table["_error"].max()
    )
    successful_rows = table[~failed]
    expected = successful_rows[["start"]].to_numpy() * np.exp(
        -np.outer(successful_rows["rate"], np.linspace(0, 2, 21))
    )
    assert successful_rows.filter(like="level[").to_numpy() == pytest.approx(expected)
    assert successful_rows["peak"].to_numpy() == pytest.approx(
        successful_rows["start"] * successful_rows["rate"]
    )
    assert list(run.selection.frozen) == ["colour"]
    assert tank_study.run().calls["new"] == 0
    tank_study.edit_file("study.toml", "stop_time = 2", "stop_time = 1")
    assert tank_study.run().calls["reused"] == 0


def test_measurements_are_matched_on_the_simulations_time(tank_study):
    times = np.array([0.13, 0.4, 0.77, 1.2, 1.55, 1.9])
    rows = "".join(f"{time},{1.4 * np.exp(-0.6 * time)}\n" for time in times)
    tank_study.write("rig.csv", f"time,level\n{rows}")
    goal = "[optimize]\nmatch = { level = { file = 'rig.csv', column = 'level', axis = 'time' } }\ntotal = 25"
    tank_study.write_study(
        "", VARIABLES, "stop_time = 2\noutput_interval = 0.1", goal, entry='fmu = "tank.fmu"'
    )
    point = tank_study.run("optimize").best["point"]
    assert (point["start"], point["rate"]) == pytest.approx((1.4, 0.6), abs=0.005)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("colour =", "color =", "Did you mean 'colour'"),
        ("colour =", '"pipe.flow" =', "computes pipe.flow"),
        ("colour =", "valves =", "integer = true"),
        ("level = {}", "levl = {}", "Did you mean 'level'"),
        ("stop_time = 2", "", "stop_time is required"),
        ("tank.fmu", "model.py", "cannot be read as an FMU"),
    ],
)
def test_invalid_study_is_rejected_before_any_call(tank_study, old, new, message):
    tank_study.edit_file("study.toml", old, new)
    with pytest.raises(InputError, match=message):
        tank_study.run()
    assert not list(tank_study.store.glob("calls/*/*.journal"))
