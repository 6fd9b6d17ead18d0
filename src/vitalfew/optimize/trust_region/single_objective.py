"""The step policy for one objective: a step to the local models' constrained optimum, or an exploration step.

Steps back off from the constraints by their predictive uncertainty, and by more as the budget runs out.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from vitalfew.optimize.models.local_model import LocalModel
from vitalfew.optimize.trust_region import state as shared
from vitalfew.optimize.trust_region.exploration import ExplorationStep
from vitalfew.optimize.trust_region.policy import PolicyState, StepPolicy
from vitalfew.optimize.trust_region.radius import MeritRadiusPolicy, StepOutcome
from vitalfew.optimize.trust_region.state import PendingStep
from vitalfew.optimize.trust_region.subproblem import Subproblem, solve_with_backoff
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class SingleObjectiveSettings:
    """Tuned constants."""

    # A step under this many radii adds little information to the models.
    short_step_norm: float = 0.2
    # The constraint backoff in standard deviations: by default, in the final phase, and in restoration.
    backoff: float = 0.3
    final_backoff: float = 1.0
    restoration_backoff: float = 1.5
    # Feasibility is restored after this many infeasible iterations, so that an interrupted run has a design.
    max_infeasible_count: int = 12
    max_final_infeasible_count: int = 2
    # It is always restored in this many last evaluations.
    restoration_budget: int = 3
    # The stall window has this many evaluations per variable, plus a constant.
    stall_evaluations_per_variable: float = 1.5
    extra_stall_evaluations: int = 10
    # A local search has converged when that window adds under this share of its total reduction.
    convergence_tolerance: float = 1e-6
    # A restart samples up to this many points, and at most one per this many remaining evaluations.
    max_restart_points: int = 8
    budget_per_restart_point: int = 8
    # A restart succeeds if it lowers the merit by this share of the cost's standard deviation.
    min_restart_improvement: float = 1e-3
    max_unsuccessful_restarts: int = 2


SETTINGS = SingleObjectiveSettings()


class SingleObjectivePolicy(StepPolicy[PolicyState]):
    """Minimizes the merit function. It is also the fallback of the other policies."""

    radius_policy = MeritRadiusPolicy()

    def has_converged(self) -> bool:
        history, window = self.context.history, self._stall_window
        if history.has_noise:
            return False
        evaluation_count = (history.evaluation_ids >= (self.region.state.restart_id or 0)).sum()
        if evaluation_count <= window + len(self.context.encoding):
            return False
        best_merits = np.minimum.accumulate(self.region.compute_design_merits(history))
        total_reduction = best_merits[np.isfinite(best_merits)][0] - best_merits[-1] + self._cost_std
        recent_reduction = best_merits[-window] - best_merits[-1]
        return bool(recent_reduction <= SETTINGS.convergence_tolerance * total_reduction)

    def collect_outcomes(self) -> list[StepOutcome]:
        context, history = self.context, self.context.history
        pending_steps, encoding = self.region.state.pending_steps, context.encoding
        outcomes = []
        for row in history.find_rows(map(int, pending_steps)):
            step = pending_steps.pop(str(history.evaluation_ids[row]))
            reduction = -np.inf
            if history.is_successful[row]:
                reduction = step.center_merit - float(self.region.compute_merits(history, history.terms[row]))
            outcome = StepOutcome(
                reduction,
                step.predicted_reduction,
                step.max_norm,
                step.rms_norm,
                step.configuration,
                dimension=max(int((encoding.is_movable & ~encoding.is_choice).sum()), 1),
                is_failed=not history.is_successful[row],
                is_final_phase=context.remaining_budget < context.final_phase_budget,
            )
            outcomes.append(outcome)
        return outcomes

    def get_radius(self, outcome: StepOutcome) -> float:
        return self.region.state.radii.get(outcome.configuration, shared.SETTINGS.initial_radius)

    def record_outcome(self, outcome: StepOutcome, radius: float) -> None:
        state = self.region.state
        state.radii[outcome.configuration] = radius
        if outcome.actual_reduction <= 0 or outcome.rms_norm < SETTINGS.short_step_norm:
            state.is_exploration_due = True

    def propose_points(self) -> Matrix:
        """Explore after a poor or short step and for each further worker. Otherwise take a step."""
        context, region, state = self.context, self.region, self.region.state
        model, center_terms = region.fit_center_model(context.history)
        is_restoration = self._update_restoration(center_terms)
        has_new_results = len(context.history) != region.last_step_row_count
        can_explore = not is_restoration and context.remaining_budget > context.final_phase_budget / 2
        should_explore = can_explore and (state.is_exploration_due or not has_new_results)
        state.is_exploration_due = False
        point = None
        if not should_explore:
            region.last_step_row_count = len(context.history)
            point = self._compute_step(model, center_terms, is_restoration=is_restoration)
        if point is None:
            point = ExplorationStep(region, context).propose_point(model, center_terms)
        return context.no_points if point is None else point[None]

    def restart_search(self) -> Matrix | None:
        """Sample maximin points, far from all evaluations. The best of them becomes the next center."""
        context, encoding = self.context, self.context.encoding
        self._assess_last_restart()
        if (
            self.region.state.unsuccessful_restart_count >= SETTINGS.max_unsuccessful_restarts
            or context.remaining_budget < self._stall_window // 2 + len(encoding)
        ):
            return None
        samples = encoding.sample_points(shared.SETTINGS.start_candidate_count, context.rng)
        candidates, points = encoding.encode_points(samples), context.history.x
        affordable_count = max(context.remaining_budget // SETTINGS.budget_per_restart_point, 1)
        for _ in range(min(SETTINGS.max_restart_points, affordable_count)):
            points = np.vstack([points, candidates[cdist(candidates, points).min(axis=1).argmax()]])
        self.region.reset_for_restart(context.evaluation_id)
        return points[len(context.history) :]

    @property
    def _stall_window(self) -> int:
        encoding = self.context.encoding
        variable_count = len(np.unique(encoding.variable_indices[encoding.is_movable]))
        window = int(SETTINGS.stall_evaluations_per_variable * variable_count)
        return window + SETTINGS.extra_stall_evaluations

    @property
    def _cost_std(self) -> float:
        history = self.context.history
        return history.compute_costs(history.terms[history.is_successful]).std()

    def _assess_last_restart(self) -> None:
        history, state = self.context.history, self.region.state
        if state.restart_id is None:
            return
        merits = self.region.compute_merits(history, np.nan_to_num(history.terms))
        merits = np.where(history.is_design, merits, np.inf)
        previous_best = merits[history.evaluation_ids < state.restart_id].min()
        if merits.min() < previous_best - SETTINGS.min_restart_improvement * self._cost_std:
            state.unsuccessful_restart_count = 0
        else:
            state.unsuccessful_restart_count += 1

    def _update_restoration(self, center_terms: Vector) -> bool:
        """Count an infeasible center, and return whether this step must only restore feasibility."""
        context, state = self.context, self.region.state
        is_infeasible = bool((context.history.get_constraint_values(center_terms) > 0).any())
        is_final_phase = context.remaining_budget < context.final_phase_budget
        limit = SETTINGS.max_final_infeasible_count if is_final_phase else SETTINGS.max_infeasible_count
        is_due = context.remaining_budget <= SETTINGS.restoration_budget or state.infeasible_count >= limit
        state.infeasible_count = state.infeasible_count + 1 if is_infeasible and not is_due else 0
        return is_infeasible and is_due

    def _compute_backoff(self, *, is_restoration: bool) -> float:
        context = self.context
        if is_restoration:
            backoff = SETTINGS.restoration_backoff
        elif context.remaining_budget <= context.final_phase_budget:
            backoff = SETTINGS.final_backoff
        else:
            backoff = SETTINGS.backoff
        if context.remaining_budget <= context.final_phase_budget / 2:
            # Concurrent last steps use different backoffs, so that one is likely to be feasible.
            backoff *= 1 + len(context.pending)
        return backoff

    def _compute_step(
        self, model: LocalModel, center_terms: Vector, *, is_restoration: bool
    ) -> Vector | None:
        """Return the point that solves the subproblem, or None if it is not new."""
        context, region, center = self.context, self.region, model.center
        radii = region.compute_radii(context, center)
        backoff = self._compute_backoff(is_restoration=is_restoration)
        subproblem = Subproblem(model, 0 * center, radii, is_restoration=is_restoration)
        solution = solve_with_backoff(subproblem, backoff)
        if not is_restoration:
            region.update_penalty_weights(model, solution)
            is_short = (abs(solution.step) <= SETTINGS.short_step_norm * radii).all()
            if is_short and (weak_radii := radii * model.is_weak_input).any():
                # The dominant variables have converged, and their curvature masks the weak ones from SLSQP.
                solution = solve_with_backoff(Subproblem(model, solution.step, weak_radii), backoff)
        point = context.encoding.snap_point(center + solution.step)
        if not context.is_new(point):
            return None
        if not is_restoration:
            center_merit = float(region.compute_merits(context.history, center_terms))
            lengths = abs(solution.step[radii > 0] / radii[radii > 0])
            region.state.pending_steps[str(context.evaluation_id)] = PendingStep(
                region.get_configuration_key(center),
                center_merit,
                predicted_reduction=center_merit - region.predict_merit(model, center_terms, solution.step),
                max_norm=lengths.max(initial=0),
                rms_norm=float(np.sqrt(np.mean(lengths**2))),
            )
        return point
