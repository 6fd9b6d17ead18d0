"""A reported design has the simulator's real outputs, and its `feasible` flag is correct."""

import multiprocessing
import pickle

import numpy as np
import pandas as pd
import pytest

from tests.conftest import run_in_process
from vitalfew import InputError, Optimizer

SQUARE = {"a": (0, 1), "b": (0, 1)}
UNIT_AB = "a = { range = [0, 1] }\nb = { range = [0, 1] }"


def run_optimizer(variables, compute_outputs, batch_size=1, **keys):
    optimizer = Optimizer(variables, **keys)
    while len(points := optimizer.ask(batch_size)):
        optimizer.tell(points, compute_outputs(points))
    return optimizer


@pytest.mark.parametrize("constraint", ["f == 1000", "f - 1000 == 0", "f == target"])
@pytest.mark.thorough
def test_equality_is_met_relative_to_its_target(study, constraint):
    """With RC = 1 / (2000 π), the least R / 1e5 + 1e8 C is 2 √(1000 RC)."""
    variables = "R = { range = [10, 1e6], log = true }\nC = { range = [1e-12, 1e-6], log = true }"
    study.write_model("return {'f': 1 / (2 * math.pi * R * C), 'target': 1000}", "R, C", "import math")
    goal = f"[optimize]\nminimize = 'R / 1e5 + 1e8 * C'\nconstraints = ['{constraint}']\nbudget = 40"
    best = study.write_study(variables=variables, rest=goal).run("optimize").best
    assert best["feasible"]
    assert best["outputs"]["f"] == pytest.approx(1000, rel=1e-4)
    assert best["objective"] == pytest.approx(2 / (2 * np.pi) ** 0.5, rel=0.01)


@pytest.mark.parametrize("constraint", ["0.3 <= g <= 0.8", "0.8 >= g >= 0.3"])
@pytest.mark.parametrize(("key", "side"), [("minimize", "lower"), ("maximize", "upper")])
def test_active_two_sided_constraint_names_its_side(constraint, key, side):
    keys = {key: "a", "constraints": [constraint], "total": 10}
    best = run_optimizer({"a": (0, 1)}, lambda points: {"g": points["a"]}, **keys).best
    assert [active["constraint"] for active in best["binding"]] == [f"{constraint}, {side} limit"]


def compute_lead_time(point):
    return 1 + 12 / point["a"] + 8 / point["b"] + 4 / point["c"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.thorough
def test_noise_is_found_among_integers_and_the_design_is_really_feasible(seed):
    """By Lagrange multipliers, no design under the limit costs less than 144 / 3.5."""
    rng = np.random.default_rng(seed)
    best = run_optimizer(
        {name: {"range": (1, 12), "integer": True} for name in "abc"},
        lambda points: {"lead": compute_lead_time(points) * rng.gamma(100, 0.01, len(points))},
        minimize="3 * a + 2 * b + c",
        constraints=["lead <= 4.5"],
        total=100,
        seed=seed,
    ).best
    assert best["feasible"]
    assert compute_lead_time(best["point"]) <= 4.5
    assert best["objective"] < 1.25 * 144 / 3.5
    assert best["noise"]["lead"] == pytest.approx(0.45, rel=0.6)


@pytest.mark.parametrize("optimizer", ["auto", "cobyqa", "evolution"])
@pytest.mark.thorough
def test_tie_of_the_first_replicate_does_not_hide_the_noise_of_counts(optimizer):
    rng, first_counts = np.random.default_rng(0), {}

    def draw_count(point):
        """The first three calls at the nominal point happen to tie."""
        if (point == 0.5).all() and len(first_counts) < 3:
            return first_counts.setdefault(len(first_counts), 6)
        return rng.poisson(5 + 10 * (point["a"] - 0.3) ** 2)

    def compute_outputs(points):
        return points.apply(draw_count, axis=1)

    best = run_optimizer(SQUARE, compute_outputs, minimize="y", total=60, optimizer=optimizer).best
    assert best["repeats"] > 1
    assert best["low"] < 5 + 10 * (best["point"]["a"] - 0.3) ** 2 < best["high"]


def test_replicates_stop_in_an_exhausted_space_although_each_round_restarts():
    """A rig's `pending` restarts the strategy in the same way."""
    rng = np.random.default_rng(0)
    optimizer = Optimizer({"n": {"range": (1, 4), "integer": True}}, minimize="y", total=200)
    while len(points := optimizer.ask(8)):
        optimizer.tell(points, points["n"] + rng.normal(0, 0.1, len(points)))
        optimizer = pickle.loads(pickle.dumps(optimizer))
    assert optimizer.best["point"] == {"n": 1}
    assert len(optimizer.calls) < 45


def test_slight_noise_keeps_the_design_inside_its_constraint():
    rng = np.random.default_rng(0)
    best = run_optimizer(
        SQUARE,
        lambda points: {"g": points["a"] + points["b"] + rng.normal(0, 1e-5, len(points))},
        minimize="a ** 2 + b ** 2",
        constraints=["g >= 0.6"],
        total=30,
    ).best
    assert best["feasible"]
    assert 0.6 <= sum(best["point"].values()) < 0.601


@pytest.mark.parametrize("sentinel", [-999, 0])
def test_sentinel_value_is_no_best_design_through_either_interface(study, sentinel):
    formula = "100 + 5 * a + (b - 0.3) ** 2"
    study.write_model(f"return {sentinel} if a < 0.2 else {formula}", "a, b")
    run = study.write_study(variables=UNIT_AB, rest="[optimize]\nminimize = 'y'\ntotal = 35").run("optimize")
    optimizer = run_optimizer(
        SQUARE,
        lambda points: points.eval(formula).where(points["a"] >= 0.2, sentinel),
        minimize="y",
        total=35,
    )
    assert run.best["objective"] == pytest.approx(101, abs=0.05)
    assert optimizer.best["objective"] == pytest.approx(101, abs=0.05)


@pytest.mark.parametrize(
    "goal", ["maximize = 'y'\ntotal = 20", "maximize = ['y', 'z']\ntotal = 30", "maximize = 'y'\nbudget = 15"]
)
@pytest.mark.thorough(quick_cases=2)
def test_imported_row_is_called_before_it_is_reported(study, goal):
    rows = pd.DataFrame(np.random.default_rng(0).random((20, 2)).round(3), columns=["a", "b"])
    rows = rows.assign(y=rows.a + 2 * rows.b, z=-rows.b, g=50 * (rows.a + rows.b))
    rows.loc[len(rows)] = [0.9814, 0.96, 2.9014, -0.96, 9.707]
    rows.to_csv(study.directory / "old.csv", index=False)
    study.write_model("return {'y': a + 2 * b, 'z': -b, 'g': 50 * (a + b)}", "a, b")
    rest = f"[optimize]\n{goal}\nconstraints = ['g <= 50']"
    run = study.write_study(variables=UNIT_AB, blackbox="earlier = 'old.csv'", rest=rest).run("optimize")
    for point in [run.best["point"]] if run.front is None else run.front[["a", "b"]].to_dict("records"):
        assert repr(point) in study.calls
        assert point["a"] + point["b"] <= 1
    assert (run.best["objective"] if run.front is None else run.front["y"].max()) > 1.9


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.thorough
def test_noisy_front_holds_feasible_designs_with_their_true_outputs(seed):
    rng = np.random.default_rng(seed)

    def compute_outputs(points, std=0.03):
        a, b = points["a"], points["b"]
        outputs = pd.DataFrame({"u": a**2, "v": (1 - a) ** 2 + (1 - b) ** 2, "g": a + b})
        return outputs + rng.normal(0, std, outputs.shape)

    front = run_optimizer(
        SQUARE, compute_outputs, minimize=["u", "v"], constraints=["g <= 1"], total=60, seed=seed
    ).front
    expected = compute_outputs(front, std=0)
    assert len(front) >= 6
    assert 0.9 < expected["g"].max() <= 1
    assert (front[["u", "v"]] - expected[["u", "v"]]).abs().mean(axis=None) < 0.02


@pytest.mark.parametrize("calls", ["total = 30", "budget = 30"])
def test_mean_of_a_scalar_is_rejected_before_optimizing(study, calls):
    variables = f"{UNIT_AB}\nload = {{ range = [0, 1], role = 'condition' }}"
    study.write_model("return {'gain': 4 * a - load, 'curve': [a, b]}", "a, b, load")
    study.write_study(variables=variables, rest=f"[optimize]\nmaximize = 'mean(gain >= 3)'\n{calls}")
    with pytest.raises(InputError, match=r"mean is over a vector's elements.*holds load at nominal"):
        study.run("optimize")
    assert len(study.calls) == 1
    with pytest.raises(InputError, match="mean is over a vector's elements"):
        run_optimizer(SQUARE, lambda points: {"gain": points["a"]}, maximize="mean(gain >= 3)")
    study.edit_file("study.toml", "gain >= 3", "curve")
    assert study.run("optimize").best["objective"] == 1


def test_two_optimizations_of_one_study_at_once_share_the_total(study):
    study.write_model(
        "time.sleep(0.02)\nreturn math.sin(5 * x1 * x2) + (x3 - 0.2) ** 2", before="import math, time"
    )
    study.write_study(blackbox="workers = 3", rest="[optimize]\nminimize = 'y'\ntotal = 30")
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=run_in_process, args=(study.path, "optimize")) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert len(study.calls) == 30


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.thorough
def test_front_in_batches_reaches_its_constraint(seed):
    def compute_outputs(points):
        return {"A": 1e6 * (points**2).sum(axis=1), "distance": np.linalg.norm(points - [1, 1, 0], axis=1)}

    keys = {"minimize": ["A", "distance"], "constraints": ["A <= 0.8e6"], "total": 30, "seed": seed}
    front = run_optimizer(dict.fromkeys("xyz", (0, 1)), compute_outputs, batch_size=10, **keys).front
    assert 0.79e6 < front["A"].max() <= 0.8e6


def test_optimizer_that_can_move_no_variable_still_gives_a_result(study):
    study.write_model("return n", "n").write_study(
        variables="n = { range = [1, 9], integer = true }",
        rest="[optimize]\nminimize = 'y'\ntotal = 12\noptimizer = 'cobyqa'",
    )
    best = study.run("optimize").best
    assert best["objective"] == best["point"]["n"] <= 5


def test_prediction_intervals_cover_every_stored_call(study):
    body = "return {'y': x1 + x2 - 1.5 * math.exp(-40 * (x1 + x2)), 'flag': 7 * (x1 + x2 < 0.01)}"
    study.write_model(body, before="import math").write_study(rest="[optimize]\nminimize = 'y'\nbudget = 20")
    run = study.run("optimize")
    assert run.best["outputs"] == {"y": -1.5, "flag": 7}
    assert run.predict(run.best["point"]).mean.iloc[0].to_dict() == pytest.approx(run.best["outputs"])
    assert run.surrogate("y").predict(pd.DataFrame([run.best["point"]])) == pytest.approx(-1.5)
    calls = pd.concat(map(run.table, ["evaluations", "confirmation", "optimization"]), ignore_index=True)
    prediction, outputs = run.predict(calls), calls[["y", "flag"]]
    assert ((prediction.low <= outputs) & (outputs <= prediction.high)).all(axis=None)
    nearby = run.predict(run.best["point"] | {"x1": 0.001})
    assert nearby.low["y"][0] < 0.001 - 1.5 * np.exp(-0.04) < nearby.high["y"][0]


def test_integers_stay_integers_however_a_row_is_read():
    points = Optimizer({"n": {"range": (1, 9), "integer": True}, "a": (0, 1)}, minimize="y").ask(3)
    rows = [
        points.iloc[0],
        points.loc[0],
        points[1:].iloc[0],
        next(points.iterrows())[1],
        points.to_dict("records")[0],
        next(points.itertuples())._asdict(),
    ]
    assert [type(row["n"]) for row in rows] == [int] * len(rows)
    assert points.apply(lambda row: len(range(row["n"])), axis=1).tolist() == points["n"].tolist()
    assert np.sqrt(points["n"]).dtype == points.to_numpy().dtype == float


def test_integers_stay_integers_after_they_are_told_as_floats():
    optimizer = Optimizer({"n": {"range": (1, 9), "integer": True}, "a": (0, 1)}, minimize="y", total=15)
    while len(points := optimizer.ask(2)):
        assert points["n"].dtype.kind == "i"
        optimizer.tell(points.astype(float), (points["n"] - 3) ** 2 + points["a"])
    assert repr(optimizer.best["point"]["n"]) == "3"
    with pytest.raises(InputError, match="outside the variables' ranges"):
        optimizer.tell({"n": 2.5, "a": 0.1}, 1)


def test_report_draws_calls_at_other_conditions_as_they_are(study, monkeypatch):
    from vitalfew.workflow.stages import optimization_results

    feasibility_masks, draw = [], optimization_results.build_progress_chart

    def record_and_draw(name, values, is_feasible, *args, **keys):
        feasibility_masks.append(is_feasible)
        return draw(name, values, is_feasible, *args, **keys)

    monkeypatch.setattr(optimization_results, "build_progress_chart", record_and_draw)
    variables = f"{UNIT_AB}\nload = {{ range = [0, 1], role = 'condition' }}"
    study.write_model("return {'y': a + b, 'g': a + load}", "a, b, load")
    goal = "[optimize]\nminimize = 'y'\nconstraints = ['g >= 0.8']\nbudget = 10"
    screening = study.write_study(variables=variables, rest=goal).run("optimize").table("evaluations")
    assert feasibility_masks[0][: len(screening)].tolist() == (screening["g"] >= 0.8).tolist()


def test_replicates_go_to_the_reported_design_and_stop_when_its_intervals_settle():
    rng = np.random.default_rng(0)
    optimizer = Optimizer(SQUARE, minimize="y", constraints=["g >= 1"], total=2_000)

    def compute_outputs(points):
        outputs = pd.DataFrame({"y": (points**2).sum(axis=1), "g": points.sum(axis=1)})
        return outputs + rng.normal(0, 0.05, outputs.shape)

    # Calls that it did not ask for count towards the total, and take less time.
    optimizer.tell(points := optimizer.ask(), compute_outputs(points))
    points = pd.DataFrame(rng.random((1_920, 2)), columns=["a", "b"], index=range(100, 2_020))
    optimizer.tell(points, compute_outputs(points))
    while len(points := optimizer.ask(4)):
        optimizer.tell(points, compute_outputs(points))
    best, replicate_counts = optimizer.best, optimizer.calls.groupby(["a", "b"]).size()
    assert best["feasible"]
    assert sum(best["point"].values()) >= 1
    assert best["repeats"] == replicate_counts[tuple(best["point"].values())] >= 20
    assert replicate_counts.max() <= 31
