"""The step policy for several objectives: each step targets a gap in the Pareto front, or extends an end.

With costs z scaled so that the ideal point is 0 and the reference point is 1, a target t gives the Chebyshev
scalarization max (zₖ - 1) / (1 - tₖ), whose minimum is where the line from the reference point through t
meets the front. Each target thus gives a single-objective step, from the evaluation that is best for it. Of a
few such steps, the one with the largest predicted hypervolume gain is evaluated.

Golovin, D. and Zhang, Q. (2020). Random hypervolume scalarizations for provable multi-objective black box
optimization. Proceedings of the 37th International Conference on Machine Learning.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import moocore
import numpy as np
from scipy.spatial.distance import cdist

from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.local_model import LocalModel
from vitalfew.optimize.trust_region.exploration import ExplorationStep
from vitalfew.optimize.trust_region.policy import PolicyState, StepPolicy
from vitalfew.optimize.trust_region.radius import ParetoRadiusPolicy, StepOutcome
from vitalfew.optimize.trust_region.single_objective import SingleObjectivePolicy
from vitalfew.optimize.trust_region.subproblem import Subproblem, solve_with_backoff
from vitalfew.problem.pareto import find_pareto_rows
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import Document

STATE_KEY = "front"


@dataclass(frozen=True)
class MultiObjectiveSettings:
    """Tuned constants."""

    # A front crosses much of the space, so the initial design has long steps.
    initial_step: float = 0.3
    initial_radius: float = 0.25
    # The reference point's distance beyond the front, in the front's ranges. It starts large to favour the
    # ends, and decays to its minimum over this share of the budget.
    initial_reference_offset: float = 4.0
    min_reference_offset: float = 0.25
    reference_decay_share: float = 0.5
    # The minimum of 1 - t in the scalarization.
    min_target_distance: float = 0.02
    # The gaps that are targeted in each iteration, and the random pairs of points that locate them.
    gap_count: int = 2
    pair_count: int = 200
    # The log-normal noise on the gaps' widths, which varies the selection.
    gap_width_log_std: float = 0.7
    # The LCB weight of the step after a dominated result. Other steps use the posterior means.
    lcb_kappa: float = 1.5
    # The constraint backoff in standard deviations. Under noise it must outlast the final feasibility test.
    backoff: float = 1.0
    noisy_backoff: float = 3.0
    # With concurrent evaluations, a step has priority if it extends the front by this share of its range.
    min_extension: float = 1e-3


SETTINGS = MultiObjectiveSettings()


@dataclass
class MultiObjectiveState(PolicyState):
    radius: float
    # Set by a dominated result, unless that step was itself exploring.
    is_exploring: bool = False
    # The predicted costs of the pending steps, by evaluation id.
    pending_costs: dict[str, list[float]] = field(default_factory=dict)
    # Whether any step was proposed while others were pending. It is not stored.
    is_concurrent: bool = False

    def to_document(self) -> Document:
        return {STATE_KEY: [self.radius, self.is_exploring, dict(self.pending_costs)]}

    @classmethod
    def from_checkpoint(cls, checkpoint: Document) -> MultiObjectiveState:
        radius, is_exploring, pending_costs = checkpoint.get(STATE_KEY, (SETTINGS.initial_radius, False, {}))
        return cls(radius, is_exploring, dict(pending_costs))


@dataclass(frozen=True, eq=False)
class _Candidate:
    point: Vector
    predicted_costs: Vector
    # The costs' lower confidence bounds, or huge values if the point is predicted to be infeasible.
    lower_costs: Vector
    model: LocalModel


class MultiObjectivePolicy(StepPolicy[MultiObjectiveState]):
    state_type = MultiObjectiveState
    radius_policy = ParetoRadiusPolicy()

    @classmethod
    def get_initial_step(cls) -> float:
        return SETTINGS.initial_step

    def select_policy(self) -> StepPolicy[Any]:
        """Until a design is feasible, minimize one scalarization, scaled by the first evaluations."""
        if len(self._front_rows):
            return self
        history = self.context.history
        first_terms = history.terms[history.is_successful][: len(self.context.encoding) + 2]
        costs = history.compute_objectives(first_terms)
        weights = 1 / (costs.std(axis=0) + 1e-3 * abs(costs[0]) + 1e-100)
        context = replace(self.context, history=history.scalarize_objectives(weights, costs[0]))
        return SingleObjectivePolicy(context, self.region, PolicyState())

    def collect_outcomes(self) -> list[StepOutcome]:
        history, pending_costs = self.context.history, self.state.pending_costs
        rows = history.find_rows(map(int, pending_costs))
        for row in rows:
            del pending_costs[str(history.evaluation_ids[row])]
        return [StepOutcome(float(row in self._front_rows), 1.0, batch_size=len(rows)) for row in rows]

    def get_radius(self, outcome: StepOutcome) -> float:
        return self.state.radius

    def record_outcome(self, outcome: StepOutcome, radius: float) -> None:
        self.state.radius = radius
        self.state.is_exploring = outcome.actual_reduction <= 0 and not self.state.is_exploring

    def propose_points(self) -> Matrix:
        context, encoding, state = self.context, self.context.encoding, self.state
        if len(context.pending):
            state.is_concurrent = True
        front_costs = np.vstack([self._costs[self._front_rows], *state.pending_costs.values()])
        ideal, ranges = front_costs.min(axis=0), self._compute_front_ranges()
        spent_share = context.evaluation_id / context.total_budget
        offset = max(
            SETTINGS.initial_reference_offset * (1 - spent_share / SETTINGS.reference_decay_share),
            SETTINGS.min_reference_offset,
        )
        scales = ranges * (1 + offset)
        front = (front_costs - ideal) / scales
        targets = [(target, scales) for target in self._select_targets(front, offset)]
        if state.is_concurrent:
            # Only results extend an end, and concurrent evaluations give few sequential results: aim far.
            far_offset = SETTINGS.initial_reference_offset
            far_scales = ranges * (1 + far_offset)
            targets[0] = self._build_end_target((front_costs - ideal) / far_scales, far_offset), far_scales
        candidates = []
        for target, target_scales in targets:
            candidates += self._compute_candidates(target, ideal, target_scales)

        lower_costs = np.array([candidate.lower_costs for candidate in candidates])
        gains = _compute_hypervolume_gains(front, (lower_costs - ideal) / scales)
        end = candidates[0]
        extensions = (ideal - np.maximum(end.predicted_costs, end.lower_costs)) / ranges
        if state.is_concurrent and extensions[self._end_objective] > SETTINGS.min_extension:
            gains[0] = np.inf
        for index in np.argsort(-gains, kind="stable"):
            point = candidates[index].point
            if context.is_new(point) and encoding.is_feasible(point):
                state.pending_costs[str(context.evaluation_id)] = candidates[index].predicted_costs.tolist()
                return point[None]
        history = end.model.history
        exploration = ExplorationStep(self.region, replace(context, history=history))
        sample = exploration.sample_new_point(end.model, history.terms[end.model.rows[0]])
        return context.no_points if sample is None else sample[None]

    @cached_property
    def _costs(self) -> Matrix:
        return self.context.history.compute_objectives(self.context.history.terms)

    @cached_property
    def _front_rows(self) -> Vector:
        return find_pareto_rows(self._costs, self.context.history.is_feasible)

    @property
    def _end_objective(self) -> int:
        """The index of the objective whose end this iteration extends. The objectives alternate."""
        return self.context.evaluation_id % self._costs.shape[1]

    def _compute_front_ranges(self) -> Vector:
        """Return each cost's range on the front, or half its standard deviation if that is larger."""
        costs = self._costs[self.context.history.is_successful]
        stds = costs.std(axis=0) + 1e-12 * abs(costs).max(axis=0) + 1e-100
        return np.maximum(np.ptp(self._costs[self._front_rows], axis=0), stds / 2)

    def _build_end_target(self, front: Matrix, reference_offset: float) -> Vector:
        """Return a target beyond one end of the scaled `front`."""
        margin = reference_offset / (1 + reference_offset)
        target = front[front[:, self._end_objective].argmin()] + margin / 2
        target[self._end_objective] = -margin
        return target

    def _select_targets(self, front: Matrix, reference_offset: float) -> list[Vector]:
        """Return targets for the scaled `front`: first beyond an end, and last in its widest gaps."""
        rng, objective_count = self.context.rng, front.shape[1]
        targets = [self._build_end_target(front, reference_offset)]
        first, second = rng.integers(len(front), size=(2, SETTINGS.pair_count))
        if objective_count == 2:
            first = np.argsort(front[:, 0])
            second = np.r_[first[1:], first[-1]]
        else:
            # A corner where one cost is worst is not the minimum of any other single cost.
            margin = reference_offset / (1 + reference_offset)
            targets.append(np.where(np.arange(objective_count) == self._end_objective, 1 - margin / 2, 0))
        midpoints = (front[first] + front[second]) / 2
        for _ in range(min(SETTINGS.gap_count, len(front))):
            widths = cdist(midpoints, np.vstack([front, *targets])).min(axis=1)
            factors = rng.lognormal(0, SETTINGS.gap_width_log_std, len(widths))
            targets.append(midpoints[(widths * factors).argmax()])
        return targets

    def _compute_candidates(self, target: Vector, ideal: Vector, scales: Vector) -> list[_Candidate]:
        """Return steps towards `target`: from its best design, and from an adjacent configuration."""
        context, rows = self.context, self._front_rows
        weights = 1 / (scales * (1 - target).clip(SETTINGS.min_target_distance))
        history = context.history.scalarize_objectives(weights, ideal + scales)
        centers = [history.x[rows[history.compute_costs(history.terms[rows]).argmin()]]]
        if alternatives := context.encoding.list_adjacent_configurations(centers[0]):
            alternative = alternatives[context.rng.integers(len(alternatives))]
            centers.append(self.region.find_configuration_center(history, alternative))
        return [self._compute_step(history, center) for center in centers]

    def _compute_step(self, history: History, center: Vector) -> _Candidate:
        """Solve the subproblem of the scalarized `history` about `center`."""
        model = LocalModel(history, self.region.models, center)
        posterior_std = model.build_posterior_std(model.is_cost / model.is_cost.sum(), self.context.pending)
        radii = self.region.expand_radius(self.state.radius, center)
        kappa = SETTINGS.lcb_kappa if self.state.is_exploring else 0.0
        backoff = SETTINGS.noisy_backoff if history.has_noise else SETTINGS.backoff
        subproblem = Subproblem(model, 0 * center, radii, lcb_kappa=kappa, posterior_std=posterior_std)
        point = self.context.encoding.snap_point(center + solve_with_backoff(subproblem, backoff).step)
        step = point - center
        terms = history.composite.compute_terms(point[None], model.predict_outputs(step)[0][None])[0]
        costs = np.nan_to_num(history.compute_objectives(terms), nan=1e100)
        lower_costs = costs - kappa / 2 * posterior_std(step)[0] / history.compute_objectives(history.weights)
        if (model.predict(step).values > model.predict_stds(step))[~model.is_cost].any():
            lower_costs = lower_costs + 1e100
        return _Candidate(point, costs, lower_costs, model)


def _compute_hypervolume_gains(front: Matrix, candidates: Matrix) -> Vector:
    """Return each candidate's hypervolume gain, or if it has none, minus its distance behind `front`."""
    volumes = np.array([moocore.hypervolume(np.vstack([front, costs]), ref=1) for costs in candidates])
    gains = volumes - moocore.hypervolume(front, ref=1)
    distances = (candidates[:, None] - front).min(axis=2).max(axis=1)
    return np.where(gains > 0, gains, -abs(distances))
