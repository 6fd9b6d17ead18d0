"""The radius policies, and the checkpoint keys of the trust-region iteration."""

import numpy as np
import pandas as pd
import pytest

from vitalfew.data.dataset import Dataset
from vitalfew.optimize.dispatch import GOAL_HANDLERS
from vitalfew.optimize.interface import OptimizationProblem, get_optimizer_factory
from vitalfew.optimize.trust_region.radius import (
    LeastSquaresRadiusPolicy,
    MeritRadiusPolicy,
    ParetoRadiusPolicy,
    StepOutcome,
)
from vitalfew.problem.calibration_data import CalibrationData, MeasuredOutput
from vitalfew.problem.objectives import Goal, GoalKind
from vitalfew.problem.space import Space

MEASUREMENTS = CalibrationData((MeasuredOutput("u", (0.3,)), MeasuredOutput("v", (0.5,))))
COMMON_CHECKPOINT = {
    "format": 1,
    "state": {
        "radii": {"": 0.2},
        "weights": [3.0],
        "trials": {"7": {"choices": "", "merit": 1.0, "hope": 0.5, "longest": 0.9, "rms": 0.4}},
        "survey_next": True,
        "outside": 2,
        "since": 5,
    },
    "search": [True, 1],
}
CALIBRATION_CHECKPOINT = {
    "fit": {
        "radius": 0.25,
        "bad_steps": 1.5,
        "trial": [7, 2.0, 0.5],
        "ended_at": 0.1,
        "is_finished": True,
        "weak_probe_count": 2,
    },
    "multistart": {
        "origins": [4],
        "minima": [3],
        "samples": [4, 5],
        "sequence_index": 2,
        "sampled_after": 1,
        "bounds": [[0.1, 0.2], [0.3, 0.4]],
        "changed_at": [1, 6],
    },
}


def create_optimizer(goal):
    space = Space.from_mapping({"a": (0, 1), "b": (0, 1)})
    return get_optimizer_factory("auto")(OptimizationProblem(goal, space, {}, 0, {}, {}, 0))


@pytest.mark.parametrize(
    ("outcome", "expected_factor"),
    [
        (StepOutcome(0.6, 1.0), 1.4),
        (StepOutcome(0.6, 1.0, max_norm=0.5), 1.0),
        (StepOutcome(0.4, 1.0), 1.0),
        (StepOutcome(0.0, 1.0), 0.8),
        (StepOutcome(-0.1, -1.0), 0.8),
        (StepOutcome(0.0, 1.0, dimension=20), 0.8**0.5),
        (StepOutcome(0.0, 1.0, is_final_phase=True), 0.7),
        (StepOutcome(-np.inf, 1.0, is_failed=True), 0.7),
    ],
)
def test_merit_radius_follows_the_reduction_ratio(outcome, expected_factor):
    assert MeritRadiusPolicy().update_radius(0.1, outcome) == pytest.approx(0.1 * expected_factor)


@pytest.mark.parametrize(
    ("reduction", "max_norm", "expected_factor"),
    [(0.6, 1.0, 1.6), (0.6, 0.1, 1.0), (0.3, 1.0, 1.0), (0.1, 1.0, 0.6), (0.0, 0.1, 0.3)],
)
def test_least_squares_radius_follows_the_step_length(reduction, max_norm, expected_factor):
    radius = LeastSquaresRadiusPolicy().update_radius(0.1, StepOutcome(reduction, 1.0, max_norm))
    assert radius == pytest.approx(0.1 * expected_factor)


@pytest.mark.parametrize(("reduction", "expected_factor"), [(1.0, 1.3), (0.0, 0.85)])
def test_pareto_radius_counts_a_batch_as_one_step(reduction, expected_factor):
    radius = 0.1
    for _ in range(4):
        radius = ParetoRadiusPolicy().update_radius(radius, StepOutcome(reduction, 1.0, batch_size=4))
    assert radius == pytest.approx(0.1 * expected_factor)


def test_radius_stays_within_its_limits():
    assert ParetoRadiusPolicy().update_radius(0.45, StepOutcome(1.0, 1.0)) == 0.5
    assert ParetoRadiusPolicy().update_radius(0.021, StepOutcome(0.0, 1.0)) == 0.02


def test_goal_handlers_cover_every_kind():
    assert set(GOAL_HANDLERS) == set(GoalKind)


@pytest.mark.parametrize(
    ("goal", "policy_checkpoint"),
    [
        (Goal.from_texts("u", None, []), {}),
        (Goal.from_texts(["u", "v"], None, []), {"front": [0.1, True, {"7": [1.0, 2.0]}]}),
        (Goal.from_texts(None, None, [], match=MEASUREMENTS), CALIBRATION_CHECKPOINT),
        (Goal.from_texts(None, None, ["u == 0.3"], match=MEASUREMENTS), {}),
    ],
)
def test_checkpoint_keeps_its_stored_keys(goal, policy_checkpoint):
    optimizer = create_optimizer(goal)
    optimizer.set_state(COMMON_CHECKPOINT | policy_checkpoint)
    assert optimizer.get_state() == COMMON_CHECKPOINT | policy_checkpoint


def test_checkpoint_of_unknown_format_is_ignored():
    optimizer = create_optimizer(Goal.from_texts("u", None, []))
    optimizer.set_state({"format": 99, "state": None})
    no_points = pd.DataFrame({"a": [], "b": []})
    points = optimizer.ask(Dataset(no_points, pd.DataFrame()), no_points, 10)
    assert points.to_dict("records") == [{"a": 0.5, "b": 0.5}]
