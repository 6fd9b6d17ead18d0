"""`Optimizer` in a loop of the caller's own, and the reduced problem in other programs' loops."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from vitalfew import InputError, Optimizer
from vitalfew.evaluation.revalidation import ROUTINE_CHECK_COUNT

SQUARE = {"a": (-2, 2), "b": (-2, 2)}


def evaluate_disc(points):
    """The least a + b on the unit disc is -√2."""
    return pd.DataFrame({"f": points["a"] + points["b"], "g": points["a"] ** 2 + points["b"] ** 2})


def run_to_completion(optimizer, outputs, batch=1):
    while len(points := optimizer.ask(batch)):
        optimizer.tell(points, outputs(points))
    return optimizer


@pytest.mark.parametrize("name", ["auto", "cobyqa"])
@pytest.mark.thorough
def test_optimizer_finds_constrained_optimum_within_total(name):
    optimizer = Optimizer(SQUARE, minimize="f", constraints=["g <= 1"], total=40, optimizer=name)
    assert optimizer.best is optimizer.front is optimizer.result is None
    best = run_to_completion(optimizer, evaluate_disc).best
    assert best["feasible"] and best["outputs"]["f"] == pytest.approx(-(2**0.5), abs=0.02)
    assert len(optimizer.calls) <= 40
    # Replicates of an early design, whose outputs are round numbers, and of the best one.
    assert optimizer.calls.duplicated(["a", "b"]).sum() <= 3
    assert list(optimizer.result.scores) == ["f", "g"]


def test_optimizer_requests_same_points_as_study(study):
    variables = "a = { range = [-2, 2] }\nb = { range = [-2, 2] }"
    study.write_model("return {'f': a + b, 'g': a * a + b * b}", "a, b")
    goal = "[optimize]\nminimize = 'f'\nconstraints = ['g <= 1']\ntotal = 15"
    run = study.write_study(variables=variables, rest=goal).run("optimize")
    optimizer = run_to_completion(
        Optimizer(SQUARE, minimize="f", constraints=["g <= 1"], total=15), evaluate_disc
    )
    assert optimizer.calls.to_numpy() == pytest.approx(
        run.table("optimization")[["a", "b", "f", "g"]], abs=1e-6
    )


def test_tell_accepts_any_order_failures_and_rounding_across_pickling():
    optimizer, rng, in_flight = (
        Optimizer(SQUARE, minimize="f", constraints="g <= 1", total=50),
        np.random.default_rng(0),
        [],
    )
    while in_flight := in_flight + optimizer.ask(4 - len(in_flight)).to_dict("records"):
        point = in_flight.pop(rng.integers(len(in_flight)))
        point = {name: round(value, 7) for name, value in point.items()}
        optimizer.tell(point, None if point["a"] > 0.5 else evaluate_disc(pd.DataFrame([point])).iloc[0])
        optimizer = pickle.loads(pickle.dumps(optimizer))
    assert optimizer.pending.empty and len(optimizer.calls) <= 50
    assert optimizer.best["outputs"]["f"] == pytest.approx(-(2**0.5), abs=0.03)


def test_tell_aligns_array_with_series_by_position():
    optimizer = Optimizer(SQUARE, minimize="f")
    points = optimizer.ask(3)[::-1]
    optimizer.tell(points, {"f": points["a"], "curve": points.to_numpy()})
    calls = optimizer.calls
    assert calls[["curve[0]", "curve[1]"]].to_numpy().tolist() == calls[["a", "b"]].to_numpy().tolist()


def test_optimizer_handles_input_constraints_choices_and_initial_calls():
    variables = {
        "a": (0, 1),
        "n": {"range": (1, 9), "integer": True},
        "m": ["x", "y"],
        "c": {"expression": "2 * a"},
    }
    optimizer = Optimizer(variables, maximize="y", constraints=["a + n <= 6.5"], total=25)
    optimizer.tell({"a": 0.1, "n": 2, "m": "x"}, 2.2)
    run_to_completion(optimizer, lambda points: points["c"] + points["n"] + (points["m"] == "y"), batch=3)
    calls = optimizer.calls
    assert (calls["a"] + calls["n"] <= 6.5 + 1e-9).all() and len(calls) <= 26
    assert optimizer.best["objective"] == pytest.approx(8, abs=0.05)


def test_optimizer_finds_pareto_front_and_calibration_fit():
    def compute_distances(points):
        return {"p": points["a"] ** 2 + points["b"] ** 2, "q": (points["a"] - 1) ** 2 + points["b"] ** 2}

    front = run_to_completion(
        Optimizer(SQUARE, minimize=["p", "q"], total=30), compute_distances, batch=2
    ).front
    assert len(front) >= 8 and np.median(np.sqrt(front["p"]) + np.sqrt(front["q"])) < 1.05

    time = np.linspace(0, 1, 12)
    calibration = Optimizer(SQUARE, match={"u": 0.5 - 1.5 * time}, noise={"u": 0.01}, total=25)
    run_to_completion(calibration, lambda points: [a + b * time for a, b in points.to_numpy()])
    assert calibration.best["point"] == pytest.approx({"a": 0.5, "b": -1.5}, abs=0.01)
    assert calibration.fit["low"]["a"] < 0.5 < calibration.fit["high"]["a"]


def test_rejected_tell_keeps_pending_points():
    optimizer = Optimizer(SQUARE, minimize="f", constraints=["g <= 1"], total=20)
    points = optimizer.ask(1)
    for invalid_points, outputs, message in [
        (points, {"ff": [1.0], "g": [1.0]}, "'f'"),
        (points, [1.0], "by name"),
        (points[["a"]], evaluate_disc(points), "no column for b"),
        (points + 9, evaluate_disc(points), "outside"),
    ]:
        with pytest.raises(InputError, match=message):
            optimizer.tell(invalid_points, outputs)
    assert optimizer.pending.equals(points)
    optimizer.tell(points, evaluate_disc(points))
    with pytest.raises(InputError, match="already"):
        optimizer.tell(points, evaluate_disc(points))


def test_optimizer_needs_neither_prefect_nor_store(tmp_path):
    script = "import sys, vitalfew; vitalfew.Optimizer({'a': (0, 1)}, minimize='y').ask()"
    script += "; print('prefect' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "False\n"
    assert not list(tmp_path.iterdir())


RENDEZVOUS_MODEL = """
if x3 == x1 == 0.5 or x2 not in (0.25, 0.75):
    return 2 * x1 + x2 + x3
pathlib.Path(f"arrived-{x2}").touch()
deadline = time.monotonic() + 60
while not pathlib.Path(f"arrived-{1 - x2}").exists():
    assert time.monotonic() < deadline
    time.sleep(0.01)
return 2 * x1 + x2 + x3
"""


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, multiprocessing.get_context("spawn").Pool])
def test_reduced_problem_evaluates_concurrently_without_duplicates(study, pool):
    """Each of two calls ends only once the other has begun."""
    run = (
        study.write_model(RENDEZVOUS_MODEL, before="import time")
        .write_study("budget = 12", rest="[selection]\nkeep = ['x1', 'x2', 'x3']")
        .run()
    )
    before, points = len(study.calls), [[0.1, 0.25, 0.2], [0.1, 0.75, 0.2], *[[0.3, 0.3, 0.3]] * 2]
    with run.reduced_problem() as problem, pool(2) as workers:
        assert list(workers.map(problem, points, chunksize=1)) == pytest.approx([0.65, 1.15, 1.2, 1.2])
        assert problem(points[0]) == pytest.approx(0.65)
    assert len(study.calls) == before + 3 + ROUTINE_CHECK_COUNT


def test_objective_accepts_negative_vector_indices():
    optimizer = Optimizer({"k": {"range": (0, 1), "size": 2}}, minimize="u[-2] + k[-1]", total=14)
    run_to_completion(optimizer, lambda points: [[-a, (a - 0.3) ** 2, -b] for a, b in points.to_numpy()])
    assert optimizer.best["point"] == pytest.approx({"k[0]": 0.3, "k[1]": 0}, abs=0.02)
