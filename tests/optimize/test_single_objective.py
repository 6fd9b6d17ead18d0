"""The default optimizer under `total`: composite goals, kinds of variable, noise, restarts and batches."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.conftest import needs_program
from vitalfew.optimize.models.branches import split_smooth_branches
from vitalfew.problem.expressions import Expression

BOWL = "return {'cost': (x1 - 0.3) ** 2 + 2 * (x2 - 0.6) ** 2 + 0.01 * (x3 - 0.9) ** 2, 'sum': x1 + x2}"
# So that each call is one line of calls.log, with all its digits.
WIDE_LINES = "import numpy as np\nnp.set_printoptions(linewidth=9999, precision=17)"


def declare_array(size, keys="range = [0, 1]"):
    return f"x = {{ {keys}, size = {size} }}"


def run_optimization(study, body, goal, variables=None, arguments=None, before="", **sections):
    study.write_model(body, arguments or ("x" if variables else "x1, x2, x3"), f"{WIDE_LINES}\n{before}")
    return study.write_study(
        **sections | ({"variables": variables} if variables else {}), rest=f"[optimize]\n{goal}"
    ).run("optimize")


def test_total_bounds_all_calls_and_result_lists_active_constraints(study):
    """By Lagrange multipliers: the optimum is 0.06 at (0.5, 0.7), where relaxing the sum gains 0.4."""
    variables = "x1 = { range = [0, 1] }\nx2 = { range = [0, 1] }\nx3 = { range = [0, 0.8] }"
    goal = "minimize = 'cost'\nconstraints = ['sum >= 1.2', 'sum <= 1.9']\ntotal = 30"
    run = run_optimization(study, BOWL, goal, variables, "x1, x2, x3")
    best = run.best
    assert study.distinct_call_count == len(study.calls) == run.calls["new"] <= 30
    assert best["feasible"]
    assert best["objective"] == pytest.approx(0.0601, abs=2e-5)
    assert best["binding"] == [{"constraint": "sum >= 1.2", "gain": pytest.approx(0.4, abs=0.01)}]
    assert (best["bounds"], best["more_calls"]) == ({"x3": "upper"}, "unlikely")
    assert "sum &gt;= 1.2 (0.4)" in run.report.read_text()
    assert study.run_command("verify", run.id)[0] == 0
    assert study.run("optimize").best == best
    assert len(study.calls) == run.calls["new"]


def test_scores_from_optimizer_calls_warn_of_low_coverage(study):
    """The last variable acts only where the search never goes, and holds most of the variance."""
    body = "return ((x[:7] - 0.7) ** 2).sum() + 40 * max(0.3 - x[0], 0) * x[7]"
    run = run_optimization(study, body, "minimize = 'y'\ntotal = 40", declare_array(8))
    assert run.selection.verdict == "inconclusive"
    assert not run.selection.frozen
    assert any("rest on little" in warning for warning in run.summary()["warnings"])
    assert run.result.high.at["x[7]", "y"] > 0.5
    assert run.best["objective"] < 1e-4


@pytest.mark.thorough
def test_total_counts_screening_and_earlier_optimization(study):
    goal = "[optimize]\nminimize = 'y'\ntotal = 50"
    study.write_model("return sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (0.8 - x[:-1]) ** 2)", "x", WIDE_LINES)
    assert study.write_study(variables=declare_array(6), rest=goal).run().calls["new"] <= 25
    first = study.run("optimize")
    assert len(study.calls) == 50
    assert first.best["more_calls"] != "unlikely"
    study.edit_file("study.toml", "total = 50", "total = 70")
    assert study.run("optimize").best["objective"] < first.best["objective"]
    assert study.distinct_call_count == 70
    assert (
        "both budget keys" in study.write_study("budget = 40", rest=goal).run_command("check", study.path)[2]
    )


@pytest.mark.parametrize("constraint", ["min(margin) >= 0", "margin >= 0", "max(abs(1 - margin)) <= 1"])
@pytest.mark.thorough
def test_optimizer_handles_hundreds_of_constraints(study, constraint):
    """300 tangents bound each pair of variables by a unit circle, on which their sum is at most √2."""
    body = """
        angles = np.linspace(0, np.pi / 2, 101)
        reach = np.outer(x[:3], np.cos(angles)) + np.outer(x[3:], np.sin(angles))
        return {'gain': x.sum(), 'margin': 1 - reach.ravel()}"""
    run = run_optimization(
        study, body, f"maximize = 'gain'\nconstraints = ['{constraint}']\ntotal = 30", declare_array(6)
    )
    assert run.best["feasible"]
    assert run.best["objective"] == pytest.approx(3 * 2**0.5, abs=0.005)


@pytest.mark.parametrize(
    ("goal", "outputs", "optimum"),
    [
        ("minimize = 'sum(r ** 2)'", "", 0),
        ("minimize = 'squares'", "r = {}\nsquares = { expression = 'sum(r ** 2)' }", 0),
        ("minimize = 'max(abs(r))'", "", 0),
    ],
)
@pytest.mark.thorough
def test_composite_objective_needs_few_more_calls_than_variables(study, goal, outputs, optimum):
    before = "A = np.random.default_rng(0).normal(size=(14, 10)) * np.geomspace(1, 0.05, 10)"
    goal += f"\ntotal = 35\n[outputs]\n{outputs}"
    run = run_optimization(
        study, "return {'r': A @ (np.exp(x) - 1.4)}", goal, declare_array(10), before=before
    )
    assert run.best["objective"] == pytest.approx(optimum, abs=2e-3 if "max" in goal else 1e-5)


@pytest.mark.parametrize(
    "text",
    ["max(a) + max(b) - 2", "1 - min(a, b[0]) / 3", "-min(-abs(a - 1))", "2 * max(a) - min(b)", "max(a) * c"],
)
def test_branches_have_the_expression_as_their_maximum(text):
    rng, expression = np.random.default_rng(0), Expression(text)
    columns = {name: rng.normal(size=50) for name in ("a[0]", "a[1]", "a[2]", "b[0]", "b[1]", "c")}
    branch_values = np.hstack(
        [
            expression.with_tree(branch).evaluate_vector(columns)
            for branch in split_smooth_branches(expression.tree)
        ]
    )
    assert branch_values.max(axis=1) == pytest.approx(expression.evaluate(columns))


@pytest.mark.thorough
def test_equality_is_met_from_an_infeasible_start(study):
    """The minimum sum with a product of 0.027 has all three at 0.3."""
    goal = "minimize = 'x1 + x2 + x3'\nconstraints = ['y == 0.027']\ntotal = 40"
    best = run_optimization(study, "return x1 * x2 * x3", goal).best
    assert best["feasible"]
    assert best["outputs"]["y"] == pytest.approx(0.027, abs=1e-5)
    assert best["objective"] == pytest.approx(0.9, abs=0.002)


@pytest.mark.thorough
def test_optimizer_avoids_failing_start_and_failure_region(study):
    body = "assert x1 + x2 < 0.9\nreturn -999 if x3 > 0.8 else "
    body += "(x1 - 0.6) ** 2 + (x2 - 0.5) ** 2 + (x3 - 0.4) ** 2"
    run = run_optimization(study, body, "minimize = 'y'\ntotal = 70")
    assert run.calls["failed"]
    assert 0.02 <= run.best["objective"] < 0.03


def test_broken_simulator_does_not_exhaust_the_total(study):
    with pytest.raises(RuntimeError, match="all failed"):
        run_optimization(study, "raise OSError('no licence')", "minimize = 'y'\ntotal = 70")
    assert len(study.calls) == 8


def test_integer_search_repeats_no_point_except_replicates(study):
    body = "return {'cost': ((x - [2.2, 7.7, 4.1, 0.4]) ** 2).sum(), 'sum': x.sum()}"
    goal = "minimize = 'cost'\nconstraints = ['sum <= 13']\ntotal = 40"
    run = run_optimization(study, body, goal, declare_array(4, "range = [0, 9], integer = true"))
    assert list(run.best["point"].values()) == [2, 7, 4, 0]
    assert study.distinct_call_count == len(study.calls)
    small_run = run_optimization(
        study, "return x.sum()", "maximize = 'y'\ntotal = 40", declare_array(2, "values = [1, 2, 4]")
    )
    assert small_run.best["objective"] == 8
    assert small_run.calls["new"] <= 9 + 4


@pytest.mark.parametrize("sign", ["<=", "=="])
@pytest.mark.thorough
def test_mixture_is_optimized_within_its_input_constraint(study, sign):
    """The maximum of Σ wᵢ √(xᵢ + 0.01) with Σ xᵢ = 1 is √1.07 times the length of w."""
    body = "assert x.sum() <= 1 + 1e-12\nreturn np.sqrt(x + 0.01) @ [6, 5, 4, 3, 3, 2, 1]"
    run = run_optimization(
        study, body, "maximize = 'y'\ntotal = 60", declare_array(7), top=f"require = ['sum(x) {sign} 1']"
    )
    assert not run.calls["failed"]
    assert run.best["objective"] == pytest.approx(10 * 1.07**0.5, abs=0.02)


@pytest.mark.thorough
def test_converged_search_restarts_and_then_stops_early(study):
    """The nominal point lies in the shallower of two wells."""
    body = "return -np.exp(-30 * ((x - 0.55) ** 2).sum()) - 2 * np.exp(-8 * ((x - [0.05, 0.1]) ** 2).sum())"
    run = run_optimization(study, body, "minimize = 'y'\ntotal = 400", declare_array(2))
    assert run.best["objective"] < -1.99
    assert run.best["unspent"] == 400 - len(study.calls) > 100
    assert "unspent, having converged" in run.report.read_text()


@needs_program("ccx")
@pytest.mark.parametrize("form", ["study.toml", "rules.toml"])
@pytest.mark.thorough
def test_boom_example_selects_aluminium_with_load_as_a_condition(study, form):
    """SLSQP reaches 3.071 kg when it is given the metal and the wires."""
    study.copy_example("boom").path = study.directory / form
    best = study.run("optimize").best
    assert best["feasible"]
    assert best["objective"] < 3.15
    assert (best["point"]["metal"], best["point"]["load"]) == ("alu", 1000)


@pytest.mark.parametrize("calls", ["total = 40", "budget = 20", "budget = 20\noptimizer = 'cobyqa'"])
@pytest.mark.thorough
def test_variable_in_selection_freeze_stays_fixed(study, calls):
    goal = f"minimize = 'y'\n{calls}\n[selection]\nfreeze = ['x1']"
    point = run_optimization(study, "return 4 * (x1 - 0.9) ** 2 + (x2 - 0.3) ** 2", goal).best["point"]
    assert (point["x1"], point["x2"]) == (0.5, pytest.approx(0.3, abs=0.01))


@pytest.mark.parametrize("calls", ["total = 25", "budget = 15"])
@pytest.mark.thorough
def test_constant_output_is_predicted_as_its_value(study, calls):
    body = "return {'mass': 400 * x1 + 300 * x2, 'limit': 500, 'worth': 2 * x1 + x2}"
    run = run_optimization(study, body, f"maximize = 'worth'\nconstraints = ['mass <= limit']\n{calls}")
    assert run.best["objective"] == pytest.approx(2 + 1 / 3, abs=1e-3)
    assert run.selection.keep[:2] == [
        "x1",
        "x2",
    ]


@pytest.mark.parametrize("calls", ["total = 80", "budget = 40"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.thorough
def test_noise_is_detected_and_best_design_has_an_interval(study, calls, seed):
    body = """
        noise = np.random.default_rng(len(open('calls.log').read())).normal(size=2)
        y = 1 + 4 * (x1 - 0.3) ** 2 + 4 * (x2 - 0.6) ** 2
        return {'y': y + 0.1 * noise[0], 'g': x1 + 0.03 * noise[1]}"""
    best = run_optimization(
        study, body, f"minimize = 'y'\nconstraints = ['g >= 0.4']\n{calls}", top=f"seed = {seed}"
    ).best
    x1, x2, _ = best["point"].values()
    true_objective = 1 + 4 * (x1 - 0.3) ** 2 + 4 * (x2 - 0.6) ** 2
    assert best["feasible"]
    assert x1 >= 0.4
    assert true_objective < 1.13
    assert "noisy" in best["headline"]
    assert best["low"] < true_objective < best["high"]
    assert best["high"] - best["low"] < 0.4


@pytest.mark.parametrize("calls", ["total = 30", "budget = 15"])
def test_strict_inequality_excludes_its_limit(study, calls):
    goal = f"minimize = 'y'\nconstraints = ['g > 0']\n{calls}"
    best = run_optimization(study, "return {'y': x1 + x2, 'g': max(0, x1 - 0.3)}", goal).best
    assert best["feasible"]
    assert 0 < best["outputs"]["g"] < 0.15
    assert best["point"]["x2"] < 0.01


def test_jump_at_nominal_point_is_not_detected_as_noise(study):
    best = run_optimization(study, "return (x1 > 0.5) + (x2 - 0.3) ** 2", "minimize = 'y'\ntotal = 30").best
    assert "noise" not in best
    assert best["objective"] < 1e-3


def test_optimization_continues_with_too_few_rows_for_scores(study):
    body = "assert x[0] < 0.68\nreturn ((x[:3] - 0.3) ** 2).sum()"
    run = run_optimization(study, body, "minimize = 'y'\nbudget = 50", declare_array(31), top="budget = 45")
    assert run.result.rows - run.result.failed < 33
    assert run.selection.verdict == "inconclusive"
    assert run.best["objective"] < 1e-3
    assert any("rest on little" in warning for warning in run.summary()["warnings"])


@pytest.mark.parametrize("executor", ["workers", "dask"])
@pytest.mark.thorough
def test_slow_call_blocks_no_other_worker(study, executor):
    """The twelfth call waits until ten more have begun, which synchronous batches would never allow."""
    body = """
        log, deadline = pathlib.Path(LOG), time.time() + 60
        if len(log.read_text().splitlines()) >= 12 and not pathlib.Path(LOG + '.held').exists():
            pathlib.Path(LOG + '.held').touch()
            while len(log.read_text().splitlines()) < 22:
                assert time.time() < deadline
                time.sleep(0.05)
        return ((x - 0.3) ** 2).sum() + np.sin(3 * x[0] * x[1])"""
    log = str(study.directory / "begun.log")
    body = f"\n        print(1, file=open(LOG, 'a'), flush=True){body}"
    arguments = (
        study,
        body,
        "minimize = 'y'\ntotal = 50",
        declare_array(5),
        "x",
        f"import time\nLOG = {log!r}",
    )
    if executor == "workers":
        run = run_optimization(*arguments, blackbox="workers = 3\nversion = '1'")
    else:
        from distributed import LocalCluster

        options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=1, threads_per_worker=3, **options) as cluster:
            run = run_optimization(
                *arguments, blackbox=f"scheduler = '{cluster.scheduler_address}'\nversion = '1'"
            )
    assert 22 < run.calls["new"] <= 50
    assert not run.calls["failed"]
    assert run.best["objective"] < 0.095


def test_external_batches_can_be_submitted_in_part(study):
    goal = "[outputs]\ny = {}\n[optimize]\nminimize = 'y'\ntotal = 36"
    study.write_study(entry="external = true", blackbox="workers = 4", rest=goal)
    batch_sizes = []
    while len(batch := pd.DataFrame(json.loads(study.run_command("pending", study.path, "--json")[1]))):
        batch_sizes.append(len(batch))
        batch[-3:].eval("y = (x1 - 0.3) ** 2 + (x2 - x1) ** 2 + (x3 - 0.8) ** 4").to_csv(
            "done.csv", index=False
        )
        assert study.run_command("submit", study.path, "done.csv")[0] == 0
    run = study.run("optimize")
    assert max(batch_sizes) == 4
    assert len(batch_sizes) < 18
    assert run.calls["reused"] <= 36
    assert run.best["objective"] < 1e-3


@pytest.mark.parametrize("optimizer", ["cobyqa", "evolution", "optuna"])
@pytest.mark.thorough
def test_other_optimizers_accept_a_total(study, optimizer):
    run = run_optimization(study, BOWL, f"minimize = 'cost'\ntotal = 50\noptimizer = '{optimizer}'")
    assert len(study.calls) <= 50
    assert run.best["objective"] < 0.02
