"""Calibration in a study. On a linear model, least squares gives the fit and its intervals exactly."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from vitalfew import InputError
from vitalfew.workflow.config import RunConfig

TIME = np.linspace(0, 2, 30)
NOISE = np.random.default_rng(0).normal(0, 0.01, 30)
LINE = "return {'v': x1 + x2 * t + x3 * t**2}"
POWERS = np.vander(TIME, 3, increasing=True)
MEASURED = POWERS @ [0.3, 0.6, 0.8] + NOISE


def write_calibration_study(
    study, goal, body=LINE, names=("x1", "x2", "x3"), extra_variables="", top="", point_count=30
):
    study.write_model(
        body, ", ".join(names), before=f"import numpy as np\nt = np.linspace(0, 2, {point_count})"
    )
    variables = "".join(
        f"{name} = {{ range = [0, 1] }}\n" for name in names if f"{name} =" not in extra_variables
    )
    return study.write_study(top, variables + extra_variables, rest=f"[optimize]\n{goal}")


def build_match_goal(values, total=40):
    return f"match = {{ v = {np.asarray(values).tolist()} }}\ntotal = {total}\n"


def get_intervals(fit):
    return np.array([list(fit[key].values()) for key in ("low", "high")])


@pytest.mark.parametrize("is_stated", [False, True])
def test_linear_fit_and_intervals_match_regression(study, is_stated):
    noise_entry = "noise = { v = 0.01 }" if is_stated else ""
    run = write_calibration_study(study, build_match_goal(MEASURED) + noise_entry).run("optimize")
    best, (squares,), *_ = np.linalg.lstsq(POWERS, MEASURED)
    noise, factor = (0.01, 1.96) if is_stated else (np.sqrt(squares / 27), stats.t.ppf(0.975, 27))
    half_widths = factor * noise * np.sqrt(np.linalg.inv(POWERS.T @ POWERS).diagonal())
    assert get_intervals(run.fit) == pytest.approx(
        np.array([best - half_widths, best + half_widths]), abs=0.003
    )
    assert run.fit["rmse"]["v"] == pytest.approx(np.sqrt(squares / 30), rel=0.01)
    assert run.fit["inseparable"] == run.fit["fixable"] == run.fit["unexplained"] == []
    assert len(study.calls) <= 15
    assert study.run_command("verify")[0] == 0
    assert run.table("fit")["measured"].tolist() == MEASURED.tolist()
    assert all(item in run.report.read_text("utf-8") for item in ("Calibration", "fitted - measured"))
    assert "95% interval" in study.run_command("show")[1]


NAMES = ("a", "b", "c", "d", "e", "f", "g")
# Only (1 + a)(1 + b), c, d + e and e + f are identifiable, and the effect of g is negligible.
COLLINEAR_MODEL = """
    v = (1 + a) * (1 + b) * np.exp(-t) + c * np.sin(9 * t) + (d + e) * np.sin(5 * t)
    return {'v': v + (e + f) * np.cos(14 * t) + 1e-4 * g * t}
"""
COLLINEAR_CURVE = (
    2.1 * np.exp(-TIME) + 0.2 * np.sin(9 * TIME) + 0.9 * np.sin(5 * TIME) + 1.2 * np.cos(14 * TIME)
)


def test_fit_and_screening_report_collinear_and_insensitive_variables(study):
    write_calibration_study(
        study, build_match_goal(COLLINEAR_CURVE + NOISE, 140) + "noise = { v = 0.01 }", COLLINEAR_MODEL, NAMES
    )
    fit = study.run("optimize").fit
    for document in (fit, study.run(store=study.directory / "other").result_document["prospects"]):
        assert sorted(document["inseparable"]) == [["a", "b"], ["d", "e", "f"]]
        assert (document["determined"], document["fixable"]) == (["c"], ["g"])
    assert fit["low"]["c"] < 0.2 < fit["high"]["c"] < 0.22
    assert (fit["low"]["g"], fit["high"]["g"]) == (0, 1)
    assert "should determine c" in " ".join(study.run_command("show", "--store", "other")[1].split())


@pytest.mark.parametrize("noise", ["noise = { v = 0.01 }", ""])
@pytest.mark.thorough
def test_misfit_beyond_noise_is_reported_and_widens_intervals(study, noise):
    run = write_calibration_study(study, build_match_goal(MEASURED + 0.1 * np.sin(7 * TIME)) + noise).run(
        "optimize"
    )
    assert run.fit["unexplained"] == ["v"]
    assert "larger than noise explains" in run.best["headline"]
    assert (get_intervals(run.fit)[0] <= [0.3, 0.6, 0.8]).all()
    assert (get_intervals(run.fit)[1] >= [0.3, 0.6, 0.8]).all()


@pytest.mark.thorough
def test_multistart_escapes_a_local_minimum(study):
    body = "return {'v': np.sin((2 + 14 * x1) * t) * (1 + x2)}"
    run = write_calibration_study(
        study, build_match_goal(1.4 * np.sin(14.6 * TIME) + NOISE, 90), body, ("x1", "x2")
    ).run("optimize")
    assert run.best["point"] == pytest.approx({"x1": 0.9, "x2": 0.4}, abs=0.01)


def test_curves_and_scalars_are_weighted_by_their_noise(study):
    body = "return {'v': x1 + 0 * t, 'w': 1e3 * x1 + x2 * t, 'z': x3 + x1}"
    noisy, exact = 0.6 + 30 * NOISE, 400 + 0.7 * TIME + NOISE[::-1]
    goal = f"match = {{ v = {noisy.tolist()}, w = {exact.tolist()}, z = 1.3 }}\ntotal = 40"
    run = write_calibration_study(study, goal, body).run("optimize")
    assert run.best["point"] == pytest.approx({"x1": 0.4, "x2": 0.7, "x3": 0.9}, abs=0.01)
    assert run.fit["noise"]["w"] == pytest.approx(NOISE.std(), rel=0.15)
    assert list(run.fit["rmse"]) == [*"vwz"]


def test_exact_fit_without_stated_noise_gives_whole_ranges(study):
    body = "return {'p': x1 + x2, 'q': x1 * x3}"
    run = write_calibration_study(study, "match = { p = 1.2, q = 0.1 }\ntotal = 30", body).run("optimize")
    assert run.best["outputs"] == pytest.approx({"p": 1.2, "q": 0.1}, rel=1e-4)
    assert get_intervals(run.fit).tolist() == [[0] * 3, [1] * 3]
    assert "optimize.noise" in study.run_command("show")[1]


@pytest.mark.thorough
def test_fit_respects_choices_and_constraints(study):
    body = "return {'v': x1 + x2 * t + {'p': 0, 'q': 0.8}[x3] * t**2, 'top': x1 + x2}"
    goal = build_match_goal(MEASURED, 45) + "constraints = ['top <= 0.85']"
    run = write_calibration_study(study, goal, body, extra_variables="x3 = { choices = ['p', 'q'] }").run(
        "optimize"
    )
    assert run.best["point"]["x3"] == "q"
    assert run.best["outputs"]["top"] == pytest.approx(0.845, abs=0.005)
    assert list(run.fit["low"]) == ["x1", "x2"]


@pytest.mark.thorough
def test_long_curve_with_failed_calls_is_fitted_after_screening(study):
    time = np.linspace(0, 2, 600)
    body = "if x1 > 0.8: raise ValueError('stalls')\nreturn {'v': x1 * np.exp(-x2 * t) + x3 * t}"
    measured = 0.7 * np.exp(-0.9 * time) + 0.2 * time + np.random.default_rng(1).normal(0, 0.002, 600)
    goal = f"match = {{ v = {measured.tolist()} }}\nbudget = 25"
    run = write_calibration_study(study, goal, body, point_count=600).run("optimize")
    assert run.best["point"] == pytest.approx({"x1": 0.7, "x2": 0.9, "x3": 0.2}, abs=0.02)


@pytest.mark.parametrize("values", [MEASURED[:-1], [1.0]])
def test_curve_of_wrong_length_is_rejected_at_first_call(study, values):
    with pytest.raises(InputError, match=rf"{len(values)} measurements? of v, but the black box gives 30"):
        write_calibration_study(study, build_match_goal(values)).run("optimize")
    assert len(study.calls) == 1
    run = write_calibration_study(study, build_match_goal(MEASURED)).run("optimize")
    assert run.calls["reused"] == 1


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ("v\n1.5\n2\n3\n", "'m.csv'"),
        ("1.5\n2\n3\n", "'m.csv'"),
        ("time;V (mV)\n0;1,5\n1;2\n2;3\n", "'m.csv'"),
        ("v[0],v[1],v[2]\n1.5,2,3\n", "'m.csv'"),
        ("# rig 4\ntime\tvolts\n0\t1.5\n1\t2\n2\t3\n", "{ file = 'm.csv', column = 'volts' }"),
    ],
)
def test_measurement_file_is_parsed_as_a_table(study, text, entry):
    study.write("m.csv", text)
    assert RunConfig(
        write_calibration_study(study, f"match = {{ v = {entry} }}").path
    ).study.optimize.match == {"v": (1.5, 2, 3)}


def test_measurement_file_keeps_gap_indices_and_edits_are_detected(study):
    write_calibration_study(
        study, "match = { v = 'm.csv' }\nnoise = { v = { file = 'm.csv', column = 'sd' } }\ntotal = 30"
    )
    for shift in (0, 0.1):
        values = np.where(np.arange(30) == 4, np.nan, MEASURED + shift)
        pd.DataFrame({"t": TIME, "v": values, "sd": 0.01 + 0 * values}).to_csv("m.csv", index=False)
        run = study.run("optimize")
        assert run.best["point"]["x1"] == pytest.approx(0.3 + shift, abs=0.01)
        assert len(run.table("fit")) == 29
    (study.directory / "m.csv").unlink()
    assert study.run_command("verify")[0] == 0
    study.write("again.toml", study.run_command("export")[1])
    assert RunConfig("again.toml").study.optimize.match == run.context.study.optimize.match


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ("match = { v = 'none.csv' }", "no file"),
        ("match = { v = 'two.csv' }", "Say which"),
        ("match = { v = [] }", "no measurement"),
        ("match = { v = [1, true] }", "should be a number"),
        ("match = { v = 1 }\nnoise = { w = 1 }", "Unknown matched output 'w'"),
        ("match = { v = [1, 2] }\nnoise = { v = [1, 0] }", "positive"),
        ("match = { v = 1 }\nminimize = 'v'", "or else"),
        ("minimize = 'v'\nnoise = { v = 1 }", "goes with match"),
    ],
)
def test_invalid_match_is_rejected_before_any_call(study, goal, message):
    study.write("two.csv", "time,volts\n0,1.5\n1,2\n")
    status, _, error = write_calibration_study(study, goal).run_command("optimize", "study.toml")
    assert status == 2
    assert message in error
    assert not study.calls


@pytest.mark.thorough
def test_cell_example_fits_to_noise_with_collinear_resistances(study):
    pytest.importorskip("pybamm")
    study.copy_example("cell").run("optimize")
    document = json.loads(study.run_command("show", "--json")[1])
    assert document["fit"]["rmse"]["V"] < 0.0008
    assert document["calls"]["new"] <= 60
    assert any({"kn", "kp", "kappa", "Rc"} <= set(item) for item in document["fit"]["inseparable"])
