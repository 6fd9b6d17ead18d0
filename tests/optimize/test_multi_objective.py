"""Several objectives, on problems whose fronts are known."""

import json

import moocore
import numpy as np
import pandas as pd
import pytest

from tests.conftest import needs_program
from vitalfew import InputError
from vitalfew.problem.pareto import compute_hypervolume_history, find_knee, find_pareto_rows

NAMES = [f"x{i}" for i in range(1, 7)]
SIX_VARIABLES = "\n".join(f"{name} = {{ range = [0, 1] }}" for name in NAMES)
# The front is a = x1, b = (1 - x1)² at x2 = 0.3, x3 = 0.7 and x4 = 1. Nothing reads x5 or x6.
CONVEX = "g = (x2 - 0.3) ** 2 + (x3 - 0.7) ** 2 + (1 - x4) / 4\nreturn {'a': x1 + g, 'b': (1 - x1) ** 2 + g}"
TWO_OBJECTIVES = "minimize = ['a', 'b']\n"


def run_optimization(study, goal, body=CONVEX, variables=SIX_VARIABLES, names=NAMES, top="", blackbox=""):
    study.write_model(body, ", ".join(names), before="from math import *")
    return study.write_study(top, variables, blackbox, f"[optimize]\n{goal}").run("optimize")


def compute_hypervolume(front, reference=1):
    return moocore.hypervolume(np.array(front), ref=reference)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.thorough
def test_convex_front_is_covered_along_its_length(study, workers):
    run = run_optimization(study, TWO_OBJECTIVES + "total = 60", blackbox=f"workers = {workers}")
    front, calls = run.front, run.table("optimization")
    # The area above (1 - a)² in the unit square is 2/3.
    assert compute_hypervolume(front[["a", "b"]]) > 0.93 * 2 / 3
    assert len(study.calls) == study.distinct_call_count <= 60
    assert np.diff(np.r_[0, front["x1"], 1]).max() < 0.2
    is_dominated = (calls[["a", "b"]].to_numpy()[:, None] < front[["a", "b"]].to_numpy()).all(axis=2)
    assert not is_dominated.any()
    assert len(front.merge(calls[calls["_replicate"] == 0], on=[*NAMES, "a", "b"])) == len(front)
    # a + b is least at x1 = ½.
    assert run.best["point"]["x1"] == pytest.approx(0.5, abs=0.15)
    roles = {name: trend["role"] for name, trend in run.result_document["along_front"].items()}
    assert (roles["x1"], roles["x4"]) == ("moves", "same")
    assert study.run_command("verify")[0] == 0


def test_front_is_written_to_json_csv_parquet_and_report(study):
    body = CONVEX.replace("'b': (", "'=b': -(").replace("2 + g}", "2 - g}")
    run = run_optimization(study, "minimize = 'a'\nmaximize = '`=b`'\ntotal = 30", body)
    status, output, _ = study.run_command("show", "--json")
    document = json.loads(output)
    assert status == 0
    assert {"point": run.best["point"], "outputs": run.best["outputs"]} in document["front"]
    assert [item["outputs"]["a"] for item in document["front"]] == run.front["a"].tolist()
    table = pd.read_csv(document["front_csv"])
    assert table["'=b"].tolist() == pytest.approx(
        pd.read_parquet(document["artifacts"]["front"])["=b"].tolist()
    )
    assert run.front["=b"].is_monotonic_increasing
    assert "at the knee" in study.run_command("show")[1]
    page = run.report.read_text("utf-8")
    assert all(item in page for item in ("The front", "hypervolume", "Parallel coordinates"))
    with pytest.raises(InputError, match="Say which of a and"):
        run.reduced_problem()([0.5] * 6)


@pytest.mark.thorough
def test_three_objectives_with_a_constraint_cover_their_sphere(study):
    body = (
        "r, u, v = 1 + (x3 - 0.4) ** 2 + (x4 - 0.6) ** 2, x1 * pi / 2, x2 * pi / 2\n"
        "return {'a': r * cos(u) * cos(v), 'b': r * cos(u) * sin(v), 'c': r * sin(u), 'room': x5 + x6}"
    )
    front = run_optimization(
        study, "minimize = ['a', 'b', 'c']\nconstraints = ['room >= 1.6']\ntotal = 70", body
    ).front
    assert (front["room"] >= 1.6).all()
    assert len(front) >= 25
    assert (front[["a", "b", "c"]].max() > 0.9).all()
    # A cube of 1.1, less an eighth of the unit ball.
    assert compute_hypervolume(front[["a", "b", "c"]], 1.1) > 0.75 * (1.1**3 - np.pi / 6)


@pytest.mark.thorough
def test_front_segments_select_their_best_choice(study):
    variables = (
        "t = { range = [0, 1] }\nn = { range = [0, 6], integer = true }\nm = { choices = ['p', 'q', 'r'] }"
    )
    body = (
        "if t > 0.95 and m == 'r': raise ValueError('melts')\n"
        "b = {'p': 1 - t / 2, 'q': 1.3 - 1.3 * t, 'r': 1.5 - t}[m]\n"
        "return {'a': t + abs(n - 5) / 9, 'b': b}"
    )
    front = run_optimization(study, TWO_OBJECTIVES + "total = 50", body, variables, "tnm").front
    # The lines of p and q cross at t = 0.375.
    assert set(front["m"][front["t"] < 0.25]) == {"p"}
    assert set(front["m"][front["t"] > 0.6]) == {"q"}
    assert front["n"].median() == 5


def test_budget_screens_before_the_front_search(study):
    run = run_optimization(
        study, TWO_OBJECTIVES + "constraints = ['a <= 0.9']\nbudget = 25", top="budget = 50"
    )
    assert set(run.selection.frozen) == {"x5", "x6"}
    assert compute_hypervolume(run.front[["a", "b"]]) > 0.85 * 2 / 3


def test_front_is_empty_without_a_feasible_design(study):
    run = run_optimization(study, TWO_OBJECTIVES + "constraints = ['a <= -1']\ntotal = 25")
    assert run.front.empty
    assert run.result_document["front"] == []
    assert not run.best["feasible"]
    assert "no front" in study.run_command("show")[1]
    assert run.best["outputs"]["a"] < 0.3


def test_agreeing_objectives_leave_one_design(study):
    run = run_optimization(study, "minimize = ['y', '2 * y']\ntotal = 25", "return x1 + x2")
    assert len(run.front) == 1
    assert run.best["objectives"] == {"y": 0, "2 * y": 0}


def test_larger_total_resumes_with_external_batches(study):
    rest = f"[outputs]\na = {{}}\nb = {{}}\n[optimize]\n{TWO_OBJECTIVES}total = 20"
    study.write_study(entry="external = true", blackbox="workers = 4", rest=rest)
    for total in (20, 28):
        study.edit_file("study.toml", "total = 20", f"total = {total}")
        while (
            not study.run_command("pending", "study.toml", "--to", "p.csv")[0]
            and (study.directory / "p.csv").exists()
        ):
            table = pd.read_csv("p.csv")
            table.assign(a=table["x1"] + table["x2"], b=1 - table["x1"]).to_csv("p.csv", index=False)
            assert study.run_command("submit", "study.toml", "p.csv")[0] == 0
            (study.directory / "p.csv").unlink()
        run = study.run("optimize")
        # The last call is kept for a replicate of the knee, unless that has one.
        assert total - 1 <= len(run.table("optimization")) <= total
    assert compute_hypervolume(run.front[["a", "b"]]) > 0.85 / 2


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ("minimize = ['y', 'x1', 'x2', 'x3', '-y']", "at most 4"),
        ("minimize = 'y'\nmaximize = ['y']", "twice"),
        ("minimize = ['y', 3]", "in quotes"),
        ("minimize = []", "give objectives"),
        ("minimize = ['y', 'x1']\noptimizer = 'cobyqa'", '"auto"'),
        ("minimize = ['y', 'x1']\n[selection]\nfreeze_at = 'surrogate'", "needs one objective"),
    ],
)
def test_invalid_goal_is_rejected_before_any_call(study, goal, message):
    status, _, error = study.write_study(rest=f"[optimize]\n{goal}").run_command("optimize", "study.toml")
    assert status == 2
    assert message in error
    assert not study.calls


@pytest.mark.parametrize("seed", range(5))
def test_front_is_nondominated_and_hypervolume_is_monotonic(seed):
    rng = np.random.default_rng(seed)
    costs, is_candidate = rng.random((60, 2 + seed % 3)), rng.random(60) < 0.7
    is_dominated = ((costs[is_candidate][:, None] < costs).all(axis=2)).any(axis=0)
    assert set(find_pareto_rows(costs, is_candidate)) == set(np.flatnonzero(is_candidate & ~is_dominated))
    shares = compute_hypervolume_history(costs, is_candidate)
    assert (np.diff(shares) >= 0).all()
    assert shares[-1] == 1
    assert not shares[: is_candidate.argmax()].any()


def test_knee_is_scale_invariant_or_else_minimax():
    t = np.linspace(0, 1, 11)
    assert find_knee(np.c_[1e6 * t, np.maximum(1 - 4 * t, 0.25 - t / 4)]) == 2
    assert find_knee(np.c_[t, 1 - t]) == 5
    assert find_knee(np.c_[t, np.sqrt(1 - t**2)]) == 7


@needs_program("ccx")
@pytest.mark.thorough
def test_boom_example_trades_mass_against_deflection(study):
    study.copy_example("boom").path = study.directory / "front.toml"
    study.edit_file("front.toml", "total = 80", "total = 40")
    front = study.run("optimize").front
    assert len(front) >= 5
    assert (front["freq"] >= 25).all()
    assert front["deflection"].is_monotonic_decreasing
