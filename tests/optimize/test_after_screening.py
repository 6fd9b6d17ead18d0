"""Optimization after a screening, and the reduced problem."""

import json

import numpy as np
import pytest
from scipy.optimize import minimize

from vitalfew import InputError

BOWL = "return {'cost': (x1 - 0.3) ** 2 + 2 * (x2 - 0.6) ** 2 + 0.01 * (x3 - 0.9) ** 2, 'sum': x1 + x2}"
GOAL = "[optimize]\nminimize = 'cost'\nconstraints = ['sum >= 1.2']\nbudget = 60\n"
# By Lagrange multipliers.
OPTIMUM = {"x1": 0.5, "x2": 0.7, "x3": 0.9}


@pytest.fixture
def bowl(study):
    return study.write_model(BOWL).write_study(rest=GOAL)


@pytest.mark.parametrize(
    ("optimizer", "tolerance"), [("auto", 2e-4), ("cobyqa", 2e-4), ("evolution", 0.03), ("optuna", 0.03)]
)
@pytest.mark.thorough
def test_best_design_is_feasible_near_optimal_and_evaluated(bowl, optimizer, tolerance):
    run = bowl.write_study(rest=f"{GOAL}optimizer = '{optimizer}'").run("optimize")
    assert run.selection.keep == ["x1", "x2"]
    assert run.best["feasible"]
    assert run.best["outputs"]["cost"] == pytest.approx(0.06, abs=tolerance)
    assert repr(run.best["point"]) in bowl.calls
    assert run.calls["new"] == len(bowl.calls) == bowl.distinct_call_count <= 100


def test_optimization_reuses_screening_resumes_and_verifies(bowl):
    bowl.run()
    run = bowl.run("optimize")
    assert run.calls["reused"] == 40
    assert run.best["point"] == pytest.approx(OPTIMUM, abs=0.05)
    assert bowl.run_command("verify", run.id)[0] == 0
    (journal,) = sorted(bowl.store.glob("calls/*/*.journal"), key=lambda path: path.stat().st_mtime_ns)[1:]
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:20]))
    run.store.get_path(run.manifest["stages"]["optimization"]).unlink()
    resumed = bowl.run("optimize")
    assert resumed.calls["reused"] == 60
    assert resumed.best == run.best


def test_optimization_continues_after_failed_calls(study):
    study.write_model("assert x1 < 0.7\nreturn x1 - (x2 - 0.5) ** 2").write_study(
        rest="[optimize]\nmaximize = 'y'\nbudget = 50"
    )
    run = study.run("optimize")
    assert 0.68 < run.best["outputs"]["y"] < 0.7
    assert run.calls["failed"]


@pytest.mark.thorough
def test_optimizer_moves_integers_and_choices_but_not_conditions(study):
    variables = """
        k = { range = [1, 9], integer = true }
        metal = { choices = ['steel', 'alu', 'ti'] }
        x = { range = [0.01, 100], log = true }
        load = { distribution = { name = 'norm', loc = 5, scale = 1 }, role = 'condition' }
    """
    body = "import math\nreturn (k - 7) ** 2 / 9 + {'steel': 2, 'alu': 0, 'ti': 1}[metal]"
    body += " + math.log10(x / 3) ** 2 + load"
    run = (
        study.write_model(body, "k, metal, x, load")
        .write_study(variables=variables, rest="[optimize]\nminimize = 'y'")
        .run("optimize")
    )
    assert run.result.scores["y"]["load"] > 0.05
    assert run.best["point"] == {"k": 7, "metal": "alu", "x": pytest.approx(3, rel=0.05), "load": 5}
    assert run.reduced_problem().names == ["k", "metal", "x"]


def test_headline_reports_an_impossible_constraint(bowl):
    best = bowl.write_study(rest=GOAL.replace("1.2", "3").replace("60", "10")).run("optimize").best
    assert not best["feasible"]
    assert best["headline"].startswith("No design met")
    assert best["outputs"]["sum"] > 1.99


def test_reduced_problem_works_with_scipy_and_caches_calls(bowl):
    run = bowl.run()

    def minimize_problem(problem):
        with problem:
            return minimize(
                problem,
                problem.start,
                method="COBYQA",
                bounds=problem.bounds,
                constraints=problem.constraints,
            )

    problem = run.reduced_problem()
    assert (problem.names, problem.bounds, len(problem.calls)) == (["x1", "x2"], [(0, 1), (0, 1)], 40)
    result = minimize_problem(problem)
    assert problem.full_point(result.x) == pytest.approx(OPTIMUM | run.selection.frozen, abs=1e-3)
    call_count = len(bowl.calls)
    assert np.array_equal(minimize_problem(run.reduced_problem()).x, result.x)
    assert len(bowl.calls) == call_count == bowl.distinct_call_count
    bowl.write_model("return 0")
    with pytest.raises(InputError, match="has changed"):
        run.reduced_problem()([0.1, 0.1])


def test_reduced_problem_seeds_optuna_with_earlier_calls(bowl):
    with bowl.run().reduced_problem() as problem:
        study = problem.optuna_study()
        assert len(study.trials) == 40
        study.optimize(problem.optuna_objective, n_trials=30)
    assert sum(study.best_params.values()) >= 1.2
    assert study.best_value < 0.08


def test_exports_are_read_by_vitalfew_and_by_salib(bowl):
    from SALib.util import read_param_file

    bowl.edit_file("study.toml", "x2 = { range = [0, 1] }", "x2 = { range = [0.1, 1], log = true }")
    run = bowl.run()
    exported = json.loads(bowl.run_command("export", run.id, "--as", "json")[1])
    assert (exported["names"], exported["frozen"]) == (["x1", "x2"], run.selection.frozen)
    problem = read_param_file(bowl.write("params.txt", bowl.run_command("export", "--as", "salib")[1]))
    assert (problem["names"], problem["bounds"]) == (["x1", "x2"], [[0, 1], [0.1, 1]])
    assert problem["dists"] == ["unif", "logunif"]
    bowl.path = bowl.write("reduced.toml", bowl.run_command("export", "--as", "study")[1])
    reduced = bowl.run()
    assert reduced.manifest["identity"] == run.manifest["identity"]
    assert set(reduced.table("design")["x3"]) == {run.selection.frozen["x3"]}


def test_optimizer_releases_variable_frozen_by_screening(study):
    variables = "\n".join(f"x{i} = {{ range = [0, 1] }}" for i in range(20))
    body = "return 9 * (x[0] - 0.3) ** 2 + 9 * (x[1] - 0.6) ** 2 + 1e-4 * (x[13] - 0.9) ** 2"
    goal = "[selection]\nfreeze_at = 'nominal'\n[optimize]\nminimize = 'y'\nbudget = 50"
    run = (
        study.write_model(body, "x")
        .write_study("budget = 50", variables, "takes = 'vector'", goal)
        .run("optimize")
    )
    assert "x13" in run.selection.frozen
    assert run.best["point"]["x13"] == pytest.approx(0.9, abs=0.05)
