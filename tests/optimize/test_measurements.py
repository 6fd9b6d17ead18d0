"""How measurements are paired with a black box's outputs: on an axis, with gaps, and on a declared scale."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from vitalfew import InputError, Optimizer, RunError
from vitalfew.optimize.models.resolution import estimate_resolution
from vitalfew.report.findings import merge_warnings
from vitalfew.workflow.config import RunConfig

VARIABLES = "A = { range = [1, 3] }\nk = { range = [0.1, 1] }"
MEASURED_TIME = np.linspace(0.3, 8, 20)
MEASURED = np.random.default_rng(0).normal(2 * np.exp(-0.3 * MEASURED_TIME), 0.005)
ON_AXIS = "match = { V = { file = 'rig.csv', column = 'volts', axis = 'time' } }"


def write_study(
    study, goal, time="np.linspace(0, 10, 200)", values="A * np.exp(-k * t)", outputs="", total=9
):
    study.write_model(f"t = {time}\nreturn {{'time': t, 'V': {values}}}", "A, k", before="import numpy as np")
    pd.DataFrame({"Time (s)": MEASURED_TIME, "volts": MEASURED}).to_csv(
        study.directory / "rig.csv", index=False
    )
    return study.write_study(variables=VARIABLES, rest=f"{outputs}\n[optimize]\n{goal}\ntotal = {total}")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "time",
    ["np.linspace(0, 10, int(100 + 90 * k))", "np.linspace(10, 0, 200)", "np.linspace(0, 10, 20_000)"],
)
def test_output_is_interpolated_on_its_axis(study, time):
    run = write_study(study, ON_AXIS, time).run("optimize")
    assert run.best["point"] == pytest.approx({"A": 2, "k": 0.3}, abs=0.005)
    assert run.calls["failed"] == 0
    assert run.fit["determined"] == ["A", "k"]
    assert run.table("fit")["measured"].tolist() == pytest.approx(MEASURED)
    assert study.run_command("verify")[0] == 0
    study.write("exported.toml", study.run_command("export")[1])
    assert RunConfig("exported.toml").study.measurements == run.context.study.measurements


@pytest.mark.thorough
@pytest.mark.parametrize("is_inline", [False, True])
def test_optimizer_interpolates_vectors_of_any_length(tmp_path, is_inline):
    pd.DataFrame({"time": MEASURED_TIME, "V": MEASURED}).to_csv(tmp_path / "rig.csv", index=False)
    source = (
        {"values": MEASURED, "coordinates": MEASURED_TIME}
        if is_inline
        else {"file": str(tmp_path / "rig.csv")}
    )
    optimizer = Optimizer({"A": (1, 3), "k": (0.1, 1)}, match={"V": source | {"axis": "time"}}, total=12)
    while len(points := optimizer.ask(4)):
        times = [np.linspace(0, 10, int(100 + 90 * k)) for k in points["k"]]
        curves = [A * np.exp(-k * time) for A, k, time in zip(points["A"], points["k"], times, strict=True)]
        optimizer.tell(points, {"time": times, "V": curves})
    assert optimizer.best["point"] == pytest.approx({"A": 2, "k": 0.3}, abs=0.005)


def test_constraint_reads_the_whole_curve_and_not_the_interpolated_one(study):
    outputs = "[outputs]\nV = {}\npeak = { expression = 'max(V)' }"
    write_study(study, f"{ON_AXIS}\nconstraints = ['peak <= 1.9']", "np.linspace(0, 10, 30)", outputs=outputs)
    run = study.run("optimize")
    assert run.best["feasible"]
    assert run.best["point"]["A"] == pytest.approx(1.8975, abs=0.0025)


@pytest.mark.thorough(quick_cases=3)
@pytest.mark.parametrize(
    ("entry", "time", "message", "call_count"),
    [
        ("column = 'volts'", "np.linspace(0, 10, 20)", "time is 0.3 at point 0 of the file and 0 in", 1),
        ("column = 'volts'", "np.linspace(0, 10, 50)", "time has 20 values in the file and 50 in", 1),
        (
            "axis = 'time'",
            "np.linspace(0, 5, 50)",
            "time = 0.3 to 8, but the black box's time spans only 0 to 5",
            2,
        ),
        ("axis = 'time'", "np.array([0, 6, 4, 10])", "should be monotonic, but it reverses at 6", 1),
        ("axis = 'depth'", "np.linspace(0, 10, 50)", "Unknown column 'depth'", 0),
    ],
)
def test_axis_that_cannot_be_aligned_is_rejected(study, entry, time, message, call_count):
    with pytest.raises(InputError, match=message):
        write_study(study, f"match = {{ V = {{ file = 'rig.csv', {entry} }} }}", time).run("optimize")
    assert len(study.calls) == call_count


def test_rounded_coordinates_pair_by_position_until_they_are_edited(study):
    write_study(study, "match = { V = 'rig.csv' }", "np.linspace(0.3, 8, 20)")
    pd.DataFrame({"time": MEASURED_TIME.round(1), "V": MEASURED}).to_csv("rig.csv", index=False)
    assert study.run("optimize").best["point"]["k"] == pytest.approx(0.3, abs=0.005)
    fingerprint = RunConfig(study.path, None, "optimize").compute_run_key()
    pd.DataFrame({"time": 2 * MEASURED_TIME, "V": MEASURED}).to_csv("rig.csv", index=False)
    assert RunConfig(study.path, None, "optimize").compute_run_key() != fingerprint
    with pytest.raises(InputError, match=r"time is 0\.6 at point 0"):
        study.run("optimize")


@pytest.mark.thorough
@pytest.mark.parametrize("length", [12_000, 40])
def test_only_measured_points_count(study, length):
    time, measured = np.linspace(0, 10, length), np.full(length, np.nan)
    indices = np.arange(1, length, length // 20)
    measured[indices] = np.random.default_rng(0).normal(2 * np.exp(-0.3 * time[indices]), 0.005)
    study.write_model(
        f"t = np.linspace(0, 10, {length})\nreturn A * np.exp(-k * t) * t / t", "A, k", "import numpy as np"
    )
    run = study.write_study(
        variables=VARIABLES, rest=f"[optimize]\nmatch = {{ y = {measured.tolist()} }}\ntotal = 9"
    ).run("optimize")
    assert run.best["point"] == pytest.approx({"A": 2, "k": 0.3}, abs=0.01)
    assert run.calls["failed"] == 0
    assert list(run.best["outputs"]) == [f"y[{index}]" for index in indices]


def test_optimizer_ignores_nan_at_unmeasured_points():
    optimizer = Optimizer({"a": (0, 1)}, match={"y": [np.nan, 0.3, 0.6]}, noise={"y": 0.01}, total=10)
    while len(points := optimizer.ask()):
        optimizer.tell(points, points[["a"]].to_numpy() * [np.nan, 1, 2])
    assert optimizer.best["point"]["a"] == pytest.approx(0.3, abs=1e-3)


def test_nan_at_a_measured_point_of_every_call_stops_the_run_early(study):
    write_study(
        study, f"match = {{ V = {MEASURED.tolist()} }}", "np.linspace(0, 8, 20)", "A * t / t", total=30
    )
    with pytest.raises(RunError, match=r"no finite value for the measured V\[0\]"):
        study.run("optimize")
    assert len(study.calls) <= 8


@pytest.mark.thorough
@pytest.mark.parametrize(("transform", "scale"), [("log", np.log), ("log10", np.log10)])
def test_residuals_are_on_the_declared_scale(study, transform, scale):
    time = np.linspace(0, 30, 25)
    measured = 2 * np.exp(-0.6 * time + np.random.default_rng(0).normal(0, 0.05, 25))
    outputs = f"[outputs]\nV = {{ transform = '{transform}' }}"
    run = write_study(
        study, f"match = {{ V = {measured.tolist()} }}", "np.linspace(0, 30, 25)", outputs=outputs
    ).run("optimize")
    line = stats.linregress(time, np.log(measured))
    half_width = stats.t.ppf(0.975, 23) * line.stderr
    expected = (-line.slope - half_width, -line.slope + half_width)
    assert (run.fit["low"]["k"], run.fit["high"]["k"]) == pytest.approx(expected, abs=0.2 * half_width)
    table = run.table("fit")
    assert table["residual"].tolist() == pytest.approx(scale(table["fitted"] / table["measured"]).tolist())


def test_nonpositive_measurement_with_log_transform_is_rejected_before_any_call(study):
    write_study(study, "match = { V = [1, -0.5] }", outputs="[outputs]\nV = { transform = 'log' }")
    status, _, error = study.run_command("optimize", "study.toml")
    assert status == 2
    assert "V[1] is -0.5" in error
    assert not study.calls


@pytest.mark.parametrize(
    ("measured", "noise", "message"),
    [
        (np.array([1, 2 + 3j]), None, r"match.y: has the complex number \(1\+0j\) at index 0"),
        (np.ones((2, 3)), None, "match.y: should be one curve, but is a matrix, with a row of 3 values"),
        ([1, 2], np.inf, "noise.y: should be finite, but has inf"),
        ([1, 2], [0.1, -2], r"noise.y\[1\] is -2"),
        (
            {"values": [1, 2], "axis": "t", "coordinates": [0]},
            None,
            "2 values, but 1 coordinate on the axis t",
        ),
        ({"values": [1, 2], "axis": "t"}, None, "give both axis and coordinates"),
    ],
)
def test_invalid_value_is_named_in_the_message(measured, noise, message):
    with pytest.raises(InputError, match=message):
        Optimizer({"a": (0, 1)}, match={"y": measured}, noise=noise and {"y": noise})


def test_warnings_that_differ_only_in_points_and_numbers_are_merged():
    others = ["3 of 40 calls failed.", "4 of 40 calls failed.", "W[0]: The surrogate leaves 5% unexplained."]
    similar = [f"V[{index}]: The surrogate leaves {20 + index}% unexplained." for index in range(57)]
    similar.append("V[57], V[58] and V[59]: The surrogate leaves 9% unexplained.")
    expected = f"{similar[0]} Other points have 57 similar warnings."
    assert merge_warnings([*similar, *others]) == [expected, *others]


@pytest.mark.parametrize(
    ("round_values", "compute_expected"),
    [
        (lambda values: values.round(1), lambda values: 0.1),
        (lambda values: values.round(2).astype(np.float32).astype(float), lambda values: 0.01),
        (lambda values: (4 * values).round() / 4, lambda values: 0.25),
        (
            np.vectorize(lambda value: float(f"{value:.2e}")),
            lambda values: 10 ** np.floor(np.log10(values) - 2),
        ),
        (lambda values: values, lambda values: 0),
    ],
)
def test_resolution_is_that_of_the_rounding(round_values, compute_expected):
    values = round_values(np.random.default_rng(0).lognormal(1, 1, (10, 20)))
    assert estimate_resolution(values) == pytest.approx(compute_expected(values) + 0 * values, rel=0.01)
