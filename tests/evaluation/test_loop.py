"""One loop serves any strategy, on any way of making calls, and never repeats a round."""

import doctest
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.conftest import ROOT
from vitalfew import InputError
from vitalfew.data.requests import Role
from vitalfew.evaluation.evaluator import PendingEvaluationsError
from vitalfew.evaluation.loop import run_strategy
from vitalfew.evaluation.revalidation import ROUTINE_CHECK_COUNT
from vitalfew.optimize.trust_region import exploration
from vitalfew.problem.objectives import Goal
from vitalfew.store.round_log import RoundLog
from vitalfew.workflow import run as runs
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext

GOAL = "[optimize]\nminimize = 'y'\nbudget = 20"
QUADRATIC_MODEL = "return (x1 - 0.3) ** 2 + 2 * (x2 - 0.6) ** 2"


class BisectionStrategy:
    """Bisects x1 for y = 1.2, with two interior points in each round."""

    def ask(self, calls, pending, count):
        if len(pending):
            return pending[:0]
        x, y = (calls.points["x1"], calls.outputs["y"]) if len(calls) else (np.empty(0), np.empty(0))
        low, high = max([0, *x[y < 1.2]]), min([1, *x[y >= 1.2]])
        return pd.DataFrame({"x1": np.linspace(low, high, 4)[1:3], "x2": 0.5, "x3": 0.5})[:count]


class SequentialStrategy:
    """Requests one more point regardless of the pending ones."""

    def ask(self, calls, pending, count):
        return pd.DataFrame({"x1": [(len(calls) + len(pending)) / 10], "x2": 0.5, "x3": 0.5})


def run_loop(study, strategy, budget):
    context = StageContext.from_config(RunConfig(study.path))
    try:
        return run_strategy(
            context.evaluator,
            context.build_dataset,
            strategy,
            "Testing",
            budget,
            role=Role.DESIGN,
            log_key="test",
        )
    finally:
        context.close()


def submit_points(study, points):
    from vitalfew.evaluation.external import export_pending_points

    sheet = export_pending_points(StageContext.from_config(RunConfig(study.path)).evaluator, points)
    sheet.assign(y=2 * sheet.x1 + sheet.x2).to_csv("done.csv", index=False)
    assert study.run_command("submit", "study.toml", "done.csv")[0] == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_loop_runs_strategy_on_workers_within_budget(study, workers):
    table = run_loop(study.write_study(blackbox=f"workers = {workers}"), BisectionStrategy(), 11)
    assert len(table) == len(study.calls) == 11 and table["x1"].iloc[-1] == pytest.approx(0.35, abs=3**-5)


def test_loop_runs_strategy_on_dask_cluster(study):
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        table = run_loop(
            study.write_study(blackbox=f"scheduler = '{cluster.scheduler_address}'"), BisectionStrategy(), 8
        )
    assert table["x1"].iloc[-1] == pytest.approx(0.35, abs=3**-3)


@pytest.mark.parametrize(
    ("strategy", "pending_counts"), [(BisectionStrategy, [2, 2, 2]), (SequentialStrategy, [6])]
)
def test_loop_requests_all_available_points_for_external_simulator(study, strategy, pending_counts):
    study.write_study(entry="external = true", rest="[outputs]\ny = {}")
    for size in pending_counts:
        with pytest.raises(PendingEvaluationsError) as waiting:
            run_loop(study, strategy(), 6)
        assert len(waiting.value.points) == size
        submit_points(study, waiting.value.points)
    table = run_loop(study, strategy(), 6)
    assert table["y"].tolist() == pytest.approx((2 * table["x1"] + 0.5).tolist()) and len(table) == 6


def test_logged_rounds_take_precedence_over_strategy(study):
    first = run_loop(study, BisectionStrategy(), 6)
    pd.testing.assert_frame_equal(run_loop(study, SequentialStrategy(), 6), first)
    assert len(study.calls) == 6


def test_round_is_logged_before_evaluation(study):
    log = "next(pathlib.Path('.vitalfew').rglob('test.jsonl'))"
    study.write_model(f"return {log}.read_text().count('x1')")
    study.write_study(blackbox="version = '1'")
    assert run_loop(study, SequentialStrategy(), 3)["y"].tolist() == [1, 2, 3]


def test_round_log_survives_truncated_line_and_second_writer(tmp_path):
    path = tmp_path / "rounds.jsonl"
    one, other = RoundLog(path), RoundLog(path)
    one.append({"x": [0.1]})
    other.append({"x": [0.1]})
    path.write_text(path.read_text() + "\n" + json.dumps([1, {"x": [0.25]}])[:-4])
    RoundLog(path).append({"x": [0.3]})
    assert RoundLog(path).rounds == [{"x": [0.1]}, {"x": [0.3]}]


def test_optimization_upgraded_midway_keeps_calls_and_budget(study, monkeypatch):
    append = RoundLog.append

    def append_or_interrupt(log, points, state=None):
        if sum(len(batch["x1"]) for batch in log.rounds) == 10:
            raise KeyboardInterrupt
        append(log, points, state)

    study.write_model(QUADRATIC_MODEL).write_study(rest=GOAL)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RoundLog, "append", append_or_interrupt)
        study.run("optimize")
    before = list(study.calls)
    monkeypatch.setattr(exploration, "SETTINGS", replace(exploration.SETTINGS, lcb_kappa=0.5))
    run = study.run("optimize")
    assert len(before) == run.calls["reused"] == 50
    assert study.distinct_call_count == len(study.calls) <= 60 + ROUTINE_CHECK_COUNT
    assert run.best["objective"] < 1e-6


def test_early_stop_is_not_reopened_by_upgrade(study, monkeypatch):
    from vitalfew.workflow import cache_keys as study_keys
    from vitalfew.workflow.stages import sampling

    first = study.write_study("budget = 200\nearly_stop = true").run()
    monkeypatch.setattr(study_keys, "get_versions", lambda: {"code": "newer"})
    monkeypatch.setattr(sampling, "_evaluate_stopping_criterion", lambda *_: (None, False))
    assert len(first.table("evaluations")) < 40 and study.run().calls["new"] == 0


def test_goal_names_its_terms_and_ranks_feasible_designs_first():
    goal = Goal.from_texts(None, "lift", ["0 <= drag <= 2"])
    merits = goal.evaluate({"lift": np.array([9, 3, 5, np.nan, 7]), "drag": np.array([5, 1, 2, 1, 2.5])})
    assert (goal.objective.name, [constraint.name for constraint in goal.constraints]) == (
        "lift",
        ["0 <= drag <= 2"] * 2,
    )
    assert merits.margins[0].tolist() == [5, -3] and merits.rank_rows().tolist() == [2, 1, 4, 0, 3]


@pytest.mark.thorough
def test_run_and_flow_docstring_examples_pass(study):
    from vitalfew.flows import studies

    shutil.copytree(ROOT / "configs/wing", "wing")
    flows = {name: getattr(studies, name) for name in ("screen", "optimize")}
    documented = [
        *(function.fn for function in flows.values()),
        runs.open_run,
        runs.history,
        runs.Run.reduced_problem,
    ]
    runner = doctest.DocTestRunner()
    for function in documented:
        runner.run(
            doctest.DocTestParser().get_doctest(
                function.__doc__, vars(runs) | flows, function.__name__, None, 0
            )
        )
    assert (runner.failures, runner.tries) == (0, len(documented))


def test_documented_strategy_example_needs_only_one_file(study, tmp_path, monkeypatch):
    from vitalfew.optimize import optimizers

    section = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Add a strategy")[2]
    (tmp_path / "scatter.py").write_text(section.split("```python")[1].split("```")[0])
    study.write_model(QUADRATIC_MODEL).write_study(
        blackbox="workers = 2", rest=f"{GOAL}\noptimizer = 'scater'"
    )
    monkeypatch.setattr(optimizers, "__path__", [*optimizers.__path__, str(tmp_path)])
    with pytest.raises(InputError, match="Did you mean 'scatter'"):
        study.run("optimize")
    assert not study.calls
    study.edit_file("study.toml", "scater", "scatter")
    run = study.run("optimize")
    assert len(run.table("optimization")) == 20
    assert run.best["objective"] < run.table("evaluations")["y"].min()
