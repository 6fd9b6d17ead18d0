"""The trust-region iteration, as a strategy.

After a starting point and an initial design, each iteration

1. compares the evaluated steps with their predictions, and updates the radius by the `RadiusPolicy`;
2. asks the `StepPolicy` for the next points;
3. once a local search has converged, restarts or stops.
"""

from typing import Any

import numpy as np

from vitalfew.data.dataset import Dataset, Points
from vitalfew.optimize.interface import OptimizationProblem
from vitalfew.optimize.models.encoding import Encoding
from vitalfew.optimize.models.history import HistoryBuilder
from vitalfew.optimize.trust_region.initial_design import build_initial_design, find_starting_point
from vitalfew.optimize.trust_region.policy import StepPolicy
from vitalfew.optimize.trust_region.region import TrustRegion
from vitalfew.optimize.trust_region.single_objective import SingleObjectivePolicy
from vitalfew.optimize.trust_region.state import IterationContext, TrustRegionState
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.parallel import limit_blas_threads
from vitalfew.utils.progress import log_message
from vitalfew.utils.records import Document

CHECKPOINT_FORMAT = 1


def run_iteration(policy: StepPolicy[Any]) -> Matrix:
    """Return the next encoded points, or none to wait for pending results or to stop."""
    context = policy.context
    if policy.must_wait():
        return context.no_points
    while True:
        if not policy.has_converged():
            for outcome in policy.collect_outcomes():
                radius = policy.radius_policy.update_radius(policy.get_radius(outcome), outcome)
                policy.record_outcome(outcome, radius)
            if (points := policy.propose_points()) is not None:
                return points
        # A pending result may still improve on the converged point.
        if len(context.pending):
            return context.no_points
        if (points := policy.restart_search()) is None:
            log_message(f"Converged, so stopping with {context.remaining_budget:,} of the calls unspent.")
            return context.no_points
        if len(points):
            return points


class TrustRegionOptimizer:
    """A derivative-free trust-region optimizer on local models of the raw outputs.

    Parameters
    ----------
    problem : OptimizationProblem
    policy_type : type of StepPolicy
        The step policy for the kind of `problem.goal`.
    """

    def __init__(self, problem: OptimizationProblem, policy_type: type[StepPolicy[Any]]) -> None:
        if not policy_type.supports_goal(problem.goal):
            policy_type = SingleObjectivePolicy
        self.needs_replicates = policy_type.requires_replicates(problem.goal)
        self._problem = problem
        self._policy_type = policy_type
        self._encoding = Encoding(problem.space, problem.fixed_values)
        self._history_builder = HistoryBuilder(problem, self._encoding)
        self._state = TrustRegionState()
        self._policy_state = policy_type.state_type.from_checkpoint({})
        self._region: TrustRegion | None = None

    def get_state(self) -> Document:
        state = self._state
        return {
            "format": CHECKPOINT_FORMAT,
            "state": state.to_document(),
            "search": [state.has_initial_design, state.unsuccessful_restart_count],
            **self._policy_state.to_document(),
        }

    def set_state(self, checkpoint: Document) -> None:
        if checkpoint.get("format") == CHECKPOINT_FORMAT:
            has_initial_design, restart_count, *_ = checkpoint["search"]
            self._state = TrustRegionState.from_checkpoint(
                checkpoint["state"],
                has_initial_design=has_initial_design,
                unsuccessful_restart_count=restart_count,
            )
        self._policy_state = self._policy_type.state_type.from_checkpoint(checkpoint)

    def ask(self, dataset: Dataset, pending: Points, count: int) -> Points:
        problem, encoding = self._problem, self._encoding
        # Concurrency falls with the remaining budget, since each late step may have to correct the last.
        if len(pending) >= min(problem.workers, max(count * 2 // 3, 1)):
            return pending[:0]
        evaluation_id = int((dataset.points.index >= 0).sum()) + len(pending)
        rng = np.random.default_rng([problem.seed, evaluation_id])
        initial_step = self._policy_type.get_initial_step()
        with limit_blas_threads():
            history = self._history_builder.build_history(dataset)
            if history is None or not history.is_design.any():
                return find_starting_point(
                    problem.goal, encoding, dataset, pending, history, count, rng, initial_step
                )
            context = IterationContext(
                problem, dataset, history, encoding.encode_points(pending), evaluation_id, count, rng
            )
            if self._region is None:
                is_screened = problem.initial_evaluation_count > 2 * len(encoding)
                self._region = TrustRegion(history, self._state, is_screened=is_screened)
            if not self._state.has_initial_design:
                self._state.has_initial_design = True
                center = history.x[self._region.compute_design_merits(history).argmin()]
                if len(design := build_initial_design(context, center, initial_step)):
                    return design[:count]
            # With most of the initial design pending, the models have too few rows.
            if 2 * history.is_successful.sum() < len(pending) and len(history) < len(encoding):
                return pending[:0]
            policy = self._policy_type(context, self._region, self._policy_state).select_policy()
            if not len(x := run_iteration(policy)):
                return pending[:0]
            points = encoding.decode_points(x[:count])
            return points[encoding.space.is_feasible(points)]
