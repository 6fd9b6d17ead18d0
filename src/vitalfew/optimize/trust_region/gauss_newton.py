"""The step policy for calibration: Gauss-Newton steps on a model of every residual.

A descent ends with a finite-difference step of each variable about its minimum, since the confidence
intervals need the Jacobian there. `Multistart` then selects where the next descent begins.

Cartis, C. and Roberts, L. (2019). A derivative-free Gauss-Newton method. Mathematical Programming Computation
11, 631-674.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from vitalfew.data.scaling import compute_rms
from vitalfew.optimize import confidence_region
from vitalfew.optimize.confidence_region import ConfidenceRegion
from vitalfew.optimize.identifiability import NoiseModel
from vitalfew.optimize.models import least_squares
from vitalfew.optimize.models.encoding import POINT_TOLERANCE
from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.least_squares import LocalLeastSquares
from vitalfew.optimize.models.residuals import STATED_NOISE_GROUP, Residuals
from vitalfew.optimize.trust_region.initial_design import find_unspanned_coordinates
from vitalfew.optimize.trust_region.multistart import Multistart, MultistartState
from vitalfew.optimize.trust_region.policy import PolicyState, StepPolicy
from vitalfew.optimize.trust_region.radius import LeastSquaresRadiusPolicy, StepOutcome, StepQuality
from vitalfew.optimize.trust_region.single_objective import SingleObjectivePolicy
from vitalfew.problem.objectives import Goal
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import Document, StoredRecord


@dataclass(frozen=True)
class GaussNewtonSettings:
    """Tuned constants. Radii are shares of each variable's range."""

    initial_radius: float = 0.5
    # Later descents start with a smaller radius, so that they stay in their own basins.
    restart_radius: float = 0.25
    # A descent has converged below this radius.
    final_radius: float = 1e-6
    # A step of one radius adds this share of χ² to the objective, so that insensitive variables stay still.
    damping: float = 0.003
    # The Jacobian is measured again after this many consecutive poor steps.
    max_poor_steps: int = 3
    # A fair step also suggests a stale Jacobian, and counts as this much of a poor one.
    fair_step_weight: float = 0.5
    # A descent has converged if the predicted reduction of χ² is under this value, or this share of χ².
    min_reduction: float = 0.05
    min_relative_reduction: float = 1e-4
    # A fit is exact below this χ², or if every residual is under this share of its output's magnitude.
    exact_chi_square: float = 1e-6
    exact_residual: float = 1e-7
    # A converged descent is reset to this radius, as long as that cuts its RMS residual to this share.
    reset_radius: float = 0.1
    max_reset_residual_ratio: float = 0.98
    # The maximum number of pairs of steps that refine the Jacobian at a minimum.
    max_refinement_count: int = 3
    # An offset spans a coordinate from this many difference steps.
    min_spanning_offset: float = 1 / 3
    # An evaluation informs the Jacobian within this many difference steps, or the second if they are widened.
    max_offset: float = 4.0
    max_widened_offset: float = 1.5


SETTINGS = GaussNewtonSettings()


@dataclass
class DescentState(StoredRecord):
    radius: float
    poor_step_count: float = 0
    # The evaluation id, the predicted reduction of χ², and the maximum norm in radii.
    pending_step: tuple[int, float, float] | None = None
    # The RMS residual at the last reset of the radius.
    residual_at_reset: float | None = None
    # After convergence, evaluations are samples for the next start.
    has_converged: bool = False
    refinement_count: int = 0

    SCHEMA: ClassVar = {
        "radius": "radius",
        "bad_steps": "poor_step_count",
        "trial": "pending_step",
        "ended_at": "residual_at_reset",
        "is_finished": "has_converged",
        "weak_probe_count": "refinement_count",
    }


@dataclass
class GaussNewtonState(PolicyState):
    descent: DescentState
    multistart: MultistartState = field(default_factory=MultistartState)

    SCHEMA: ClassVar = {"fit": "descent", "multistart": "multistart"}

    @classmethod
    def from_checkpoint(cls, checkpoint: Document) -> GaussNewtonState:
        return cls(
            DescentState.from_document({"radius": SETTINGS.initial_radius} | checkpoint.get("fit", {})),
            MultistartState.from_document(checkpoint.get("multistart", {})),
        )


class GaussNewtonPolicy(StepPolicy[GaussNewtonState]):
    state_type = GaussNewtonState
    radius_policy = LeastSquaresRadiusPolicy()

    @classmethod
    def supports_goal(cls, goal: Goal) -> bool:
        return all(constraint.kind != "==" for constraint in goal.constraints)

    @classmethod
    def requires_replicates(cls, goal: Goal) -> bool:
        """The residual model estimates noise from ordinary evaluations, but feasibility needs a replicate."""
        return bool(goal.constraints)

    def select_policy(self) -> StepPolicy[Any]:
        if self.context.problem.goal.constraints and self.context.history.has_noise:
            return SingleObjectivePolicy(self.context, self.region, PolicyState())
        return self

    def must_wait(self) -> bool:
        return len(self.context.pending) > 0

    def has_converged(self) -> bool:
        return self.state.descent.has_converged

    def collect_outcomes(self) -> list[StepOutcome]:
        descent, history, residuals = self.state.descent, self.context.history, self._residuals
        if not descent.pending_step:
            return []
        evaluation_id, predicted_reduction, max_norm = descent.pending_step
        descent.pending_step = None
        ranked = self._rank_descent_rows()
        row = int((history.evaluation_ids == evaluation_id).argmax())
        previous_row = int(np.r_[ranked[ranked != row], row][0])
        if not history.is_feasible[[previous_row, row]].all():
            # χ² does not order infeasible points, so the step is good if it ranks first.
            return [StepOutcome(float(ranked[0] == row), 1.0, max_norm)]
        noise = residuals.estimate_noise_from_fit(previous_row)
        squares = np.square(residuals.values[[previous_row, row]] / noise)
        reduction = np.nan_to_num(squares[0].sum() - squares[1].sum(), nan=-np.inf)
        return [StepOutcome(reduction, predicted_reduction, max_norm)]

    def get_radius(self, outcome: StepOutcome) -> float:
        return self.state.descent.radius

    def record_outcome(self, outcome: StepOutcome, radius: float) -> None:
        descent = self.state.descent
        descent.radius = radius
        match self.radius_policy.classify_step(outcome):
            case StepQuality.GOOD:
                descent.poor_step_count = 0
            case StepQuality.FAIR:
                descent.poor_step_count += SETTINGS.fair_step_weight
            case StepQuality.POOR:
                descent.poor_step_count += 1

    def propose_points(self) -> Matrix | None:
        problem = self._build_local_problem()
        if not self._is_redundant(problem) and len(points := self._continue_descent(problem)):
            return points
        self.state.descent.has_converged = True
        self.state.multistart.minimum_ids.append(int(self.context.history.evaluation_ids[problem.row]))
        return None

    def restart_search(self) -> Matrix | None:
        context = self.context
        start = self._multistart.select_start()
        if not isinstance(start, int):
            return start
        self.state.multistart.start_ids.append(int(context.history.evaluation_ids[start]))
        self.state.descent = DescentState(SETTINGS.restart_radius)
        self.region.state.restart_id = context.evaluation_id
        return context.no_points

    @cached_property
    def _residuals(self) -> Residuals:
        calibration_data = self.context.problem.goal.match
        assert calibration_data
        return Residuals(calibration_data, self.context.dataset.columns)

    @cached_property
    def _multistart(self) -> Multistart:
        history = self.context.history
        best_row = int(_rank_designs(history, history.is_successful)[0])
        region = ConfidenceRegion(history, self._residuals, best_row)
        return Multistart(self.state.multistart, self.context, region)

    def _find_descent_rows(self) -> Vector:
        """Return the mask of the current descent's evaluations."""
        history, start_ids = self.context.history, self.state.multistart.start_ids
        if not start_ids:
            return history.is_successful
        ids = history.evaluation_ids
        return (ids >= self.region.state.restart_id) | (ids == start_ids[-1])

    def _rank_descent_rows(self) -> Vector:
        history, is_in_descent = self.context.history, self._find_descent_rows()
        # A sentinel value may be detected only later, which turns the starting point into a failure.
        has_success = (is_in_descent & history.is_successful).any()
        return _rank_designs(history, is_in_descent if has_success else history.is_successful)

    def _build_local_problem(self) -> LocalLeastSquares:
        """Model the descent's best point. Distant rows of other descents would attract it to their minima."""
        history, row = self.context.history, int(self._rank_descent_rows()[0])
        is_near = confidence_region.find_neighbors(history, row)
        return LocalLeastSquares(history, self._residuals, row, self._find_descent_rows() | is_near)

    def _is_redundant(self, problem: LocalLeastSquares) -> bool:
        restart_id = self.region.state.restart_id
        if not self.state.multistart.start_ids or restart_id is None or not self._has_jacobian(problem):
            return False
        return self._multistart.is_redundant(problem, restart_id)

    def _has_jacobian(self, problem: LocalLeastSquares) -> bool:
        """Return whether the current descent has enough evaluations for its first Jacobian."""
        restart_id = self.region.state.restart_id
        if restart_id is None:
            return True
        return (problem.history.evaluation_ids >= restart_id).sum() >= problem.tangent_basis.shape[1]

    def _continue_descent(self, problem: LocalLeastSquares) -> Matrix:
        """Return the descent's next points, or none if it has converged."""
        context, descent = self.context, self.state.descent
        differences = self._build_difference_points(problem)
        # The final intervals need a Jacobian, so it is measured while the budget still allows.
        is_budget_ending = len(differences) < context.remaining_budget <= len(differences) + 2
        is_jacobian_due = (
            descent.poor_step_count >= SETTINGS.max_poor_steps
            or not self._has_jacobian(problem)
            or (is_budget_ending and context.evaluation_id > 2 * len(problem.free))
        )
        if len(differences) and is_jacobian_due:
            descent.poor_step_count = 0
            descent.radius = max(descent.radius, least_squares.SETTINGS.difference_step)
            return differences
        if (point := self._compute_step(problem)) is not None:
            return point[None]
        if len(differences):
            return differences
        # A radius that poor steps have reduced hides the reduction that a longer step would achieve.
        residual, previous = compute_rms(problem.residuals.values[problem.row]), descent.residual_at_reset
        has_improved = previous is None or residual < SETTINGS.max_reset_residual_ratio * previous
        if descent.radius < SETTINGS.reset_radius and has_improved:
            descent.radius, descent.residual_at_reset = SETTINGS.reset_radius, residual
            if (point := self._compute_step(problem)) is not None:
                return point[None]
        return self._build_refinement_points(problem)

    def _compute_step(self, problem: LocalLeastSquares) -> Vector | None:
        """Return the point after a Gauss-Newton step, or None if no step is worth an evaluation."""
        context, radius, residuals = self.context, self.state.descent.radius, problem.residuals
        is_feasible = context.history.is_feasible[problem.row]
        is_exact = (abs(residuals.values[problem.row]) < SETTINGS.exact_residual * residuals.magnitudes).all()
        if radius < SETTINGS.final_radius or (is_exact and is_feasible):
            return None
        step = problem.solve_step(radius, SETTINGS.damping)
        chi_square = problem.predict_chi_square(0 * step)
        reduction = chi_square - problem.predict_chi_square(step)
        is_negligible = reduction < _compute_min_reduction(problem, chi_square)
        if is_feasible and (is_negligible or chi_square < SETTINGS.exact_chi_square):
            return None
        point = context.encoding.snap_point(problem.build_points(step[None])[0])
        if not self._is_admissible(point):
            return None
        max_norm = float(min(abs(step).max() / radius, 1))
        self.state.descent.pending_step = context.evaluation_id, reduction, max_norm
        return point

    def _is_admissible(self, point: Vector) -> bool:
        return self.context.is_new(point) and self.context.encoding.is_feasible(point)

    def _build_difference_points(self, problem: LocalLeastSquares) -> Matrix:
        """Return a finite-difference point for each variable that nearby evaluations do not span."""
        lengths = problem.widen_to_levels(problem.difference_steps)
        offsets = problem.offsets[problem.is_comparable] / lengths
        # No step can leave an equality input constraint, so its normal counts as spanned.
        constraints = problem.input_constraints
        normals = constraints.gradients[constraints.is_equality] * lengths
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        # Long steps use central differences, which cancel the error from curvature.
        is_central = problem.difference_steps > 2 * least_squares.SETTINGS.difference_step
        is_widened = is_central | (lengths > problem.difference_steps)
        limits = np.where(is_widened, SETTINGS.max_widened_offset, SETTINGS.max_offset)
        offsets = offsets[(abs(offsets) < limits).all(axis=1)]
        min_offset = SETTINGS.min_spanning_offset
        unspanned = find_unspanned_coordinates(np.vstack([offsets, normals]), min_offset, self.context.rng)
        points: list[Vector] = []
        for index in dict.fromkeys([*unspanned, *np.flatnonzero(is_central)]):
            inward = -1 if problem.center[problem.free[index]] > 0.5 else 1
            for sign in (inward, -inward):
                if is_central[index] and _has_axial_step(offsets, index, sign):
                    continue
                step = sign * lengths * (np.arange(len(lengths)) == index)
                point = self.context.encoding.snap_point(problem.build_points(step[None])[0])
                is_spanning = abs((point - problem.center)[problem.free] / lengths).max() > min_offset
                is_duplicate = any(np.allclose(point, other, 0, POINT_TOLERANCE) for other in points)
                if is_spanning and not is_duplicate and self._is_admissible(point):
                    points.append(point)
                    if not is_central[index]:
                        break
        return np.reshape(points, (-1, len(problem.center)))

    def _build_refinement_points(self, problem: LocalLeastSquares) -> Matrix:
        """Return a central difference along a direction whose effect the Jacobian's error still masks."""
        context, descent, noise_model = self.context, self.state.descent, NoiseModel(problem)
        if noise_model.poorly_fitted or descent.refinement_count >= SETTINGS.max_refinement_count:
            return context.no_points
        if (direction := noise_model.compute_information(problem).find_hidden_direction()) is None:
            return context.no_points
        descent.refinement_count += 1
        step = problem.scale_to_difference_step(direction)
        points = [context.encoding.snap_point(x) for x in problem.build_points(np.array([step, -step]))]
        distinct = np.unique(points, axis=0)
        return distinct[np.array([self._is_admissible(point) for point in distinct], bool)]


def _rank_designs(history: History, is_included: Vector) -> Vector:
    """Return the rows of the included designs: feasible ones by misfit, and then the others by violation."""
    rows = np.flatnonzero(is_included & history.is_design)
    return rows[history.rank_terms(history.terms[rows])]


def _compute_min_reduction(problem: LocalLeastSquares, chi_square: float) -> float:
    """Return the smallest predicted reduction of `chi_square` that justifies a step."""
    threshold = SETTINGS.min_reduction
    if (problem.residuals.noise_groups == STATED_NOISE_GROUP).all():
        # With stated noise and a close fit, χ² is small, and what remains of it still matters.
        threshold *= min(chi_square / 2, 1)
    # The simulator's errors alone change χ² by this much, so no evaluation could confirm less.
    error_change = compute_rms(problem.error_stds / problem.noise) ** 2
    return max(threshold, SETTINGS.min_relative_reduction * chi_square, error_change)


def _has_axial_step(offsets: Matrix, index: int, sign: int) -> bool:
    """Return whether any of `offsets`, in difference steps, is mainly along column `index` with `sign`."""
    thresholds = np.maximum(abs(offsets).max(axis=1) - POINT_TOLERANCE, SETTINGS.min_spanning_offset)
    return bool((sign * offsets[:, index] >= thresholds).any())
