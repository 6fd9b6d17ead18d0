"""The one table that selects, by the kind of goal, how it is searched, verified and reported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vitalfew.data.dataset import Dataset
from vitalfew.optimize.fit_result import FitResult
from vitalfew.optimize.result import MultiObjectiveResult, OptimizationResult, SingleObjectiveResult
from vitalfew.optimize.trust_region.gauss_newton import GaussNewtonPolicy
from vitalfew.optimize.trust_region.multi_objective import MultiObjectivePolicy
from vitalfew.optimize.trust_region.policy import StepPolicy
from vitalfew.optimize.trust_region.single_objective import SingleObjectivePolicy
from vitalfew.problem.objectives import Goal, GoalKind
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.problem.space import Space


@dataclass(frozen=True)
class GoalHandler:
    policy_type: type[StepPolicy[Any]]
    result_type: type[OptimizationResult]
    # Whether the last evaluations of a noisy search replicate one candidate. A front has too many designs.
    replicates_candidate: bool = True


GOAL_HANDLERS = {
    GoalKind.SINGLE_OBJECTIVE: GoalHandler(SingleObjectivePolicy, SingleObjectiveResult),
    GoalKind.MULTI_OBJECTIVE: GoalHandler(
        MultiObjectivePolicy, MultiObjectiveResult, replicates_candidate=False
    ),
    GoalKind.CALIBRATION: GoalHandler(GaussNewtonPolicy, FitResult),
}


def get_goal_handler(goal: Goal) -> GoalHandler:
    return GOAL_HANDLERS[goal.kind]


def build_result(
    goal: Goal,
    space: Space,
    outputs: Mapping[str, OutputSpec],
    fixed_values: dict[str, Any],
    dataset: Dataset,
) -> OptimizationResult:
    """Return the result of optimizing `goal`, from a `dataset` whose sentinel values are already masked."""
    return get_goal_handler(goal).result_type(goal, space, outputs, fixed_values, dataset)
