"""Where a calibration restarts after a descent, to find a better minimum or an equally good one.

A descent costs a Jacobian and several steps, so each start is first screened with one evaluation: a point
from which the Gauss-Newton step of a known minimum leads back to that minimum is assigned to its basin.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.stats import qmc

from vitalfew.optimize.confidence_region import ConfidenceRegion, LinearizedFit, list_adjacent_choices
from vitalfew.optimize.identifiability import MAX_IDENTIFIABLE_WIDTH
from vitalfew.optimize.models.least_squares import LocalLeastSquares
from vitalfew.optimize.trust_region.state import IterationContext
from vitalfew.problem.calibration_data import MIN_MEASUREMENTS_FOR_NOISE
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import StoredRecord


@dataclass(frozen=True)
class StallLimits:
    """The search ends after this many consecutive starts, or evaluations, that change no interval."""

    start_count: int
    evaluation_count: float


@dataclass(frozen=True)
class MultistartSettings:
    """Tuned constants."""

    # A point is in a minimum's basin if both its contraction and its linear error are at most this.
    max_contraction: float = 0.3
    # The thresholds of `BasinTest.is_folded`.
    max_progress: float = 0.55
    max_orthogonal_share: float = 0.15
    max_saturation: float = 0.4
    # The response is linear if the Jacobian predicts each sample to this share of its change.
    max_linear_error: float = 0.05
    # The samples that screen a linear response.
    linear_sample_count: int = 3
    # The samples that screen a fit that explains the data, with more after each start.
    screening_sample_count: int = 6
    samples_per_start: int = 2
    # The size limits of one batch for a fit that leaves a misfit. A poor fit has only the first.
    max_samples_per_variable: int = 6
    max_unexplained_samples: int = 20
    # For a fit that explains the data, one that leaves a misfit, and one that explains little.
    explained_limits: StallLimits = StallLimits(3, 30)
    unexplained_limits: StallLimits = StallLimits(6, 80)
    poor_fit_limits: StallLimits = StallLimits(30, np.inf)
    # A descent has stalled if this many evaluations have left this share of its excess χ².
    stall_evaluation_count: int = 2
    stall_ratio: float = 0.7
    # An interval has changed if an end has moved by this share of the range.
    min_bound_change: float = 0.05
    # Up to this many combinations of choices are all fitted, and then only those adjacent to an allowed fit.
    max_choice_combinations: int = 12
    # The valley is the weakest direction of the whitened Jacobian with a singular value above this.
    min_valley_singular_value: float = 4.0
    # A step along it covers this share of the distance to the bounds, and has this minimum length.
    valley_step_share: float = 0.7
    min_valley_step: float = 0.1


SETTINGS = MultistartSettings()


@dataclass
class MultistartState(StoredRecord):
    # The evaluations at which each descent after the first began, and at which each descent ended.
    start_ids: list[int] = field(default_factory=list)
    minimum_ids: list[int] = field(default_factory=list)
    sample_ids: list[int] = field(default_factory=list)
    # The number of points of the Sobol' sequence that have been used.
    sequence_index: int = 0
    # `len(minimum_ids)` when a batch was last drawn.
    sampled_after: int = 0
    # The intervals when they last changed, with `len(start_ids)` and the evaluation id at that time.
    bounds: list[list[float]] = field(default_factory=list)
    changed_at: tuple[int, int] = (0, 0)

    SCHEMA: ClassVar = {
        "origins": "start_ids",
        "minima": "minimum_ids",
        "samples": "sample_ids",
        "sequence_index": "sequence_index",
        "sampled_after": "sampled_after",
        "bounds": "bounds",
        "changed_at": "changed_at",
    }


@dataclass(frozen=True, eq=False)
class BasinTest:
    """By evaluation, how its residuals compare with those that one minimum's Jacobian predicts there."""

    # The distance from the minimum after a Gauss-Newton step, over that before it.
    contraction: Vector
    # The share of the prediction's error that no step could cause.
    orthogonal_share: Vector
    # The change in the residuals over the predicted change.
    saturation: Vector
    # The prediction's error over the change.
    linear_error: Vector
    # The offset that the residuals imply, projected on the true offset and as a share of it.
    progress: Vector

    @property
    def is_in_basin(self) -> Vector:
        return np.maximum(self.contraction, self.linear_error) <= SETTINGS.max_contraction

    @property
    def is_folded(self) -> Vector:
        """Where the response resembles one much nearer to the minimum, as near an equally good fit."""
        is_reversed = self.progress < SETTINGS.max_progress
        is_in_range = self.orthogonal_share < SETTINGS.max_orthogonal_share
        return (is_reversed & is_in_range) | (self.saturation < SETTINGS.max_saturation)

    @classmethod
    def from_fit(cls, fit: LinearizedFit, errors: Matrix) -> BasinTest:
        """`errors` holds the whitened residuals, of shape (evaluations, measurements)."""
        jacobian, offsets = fit.information.jacobian, fit.problem.offsets
        changes, predicted = errors - fit.errors, offsets @ jacobian.T
        # The ridge damps the directions that the measurements do not determine.
        ridge = np.eye(jacobian.shape[1]) * max(100.0, 1e-10 * np.square(jacobian).sum())
        inverse = jacobian @ np.linalg.inv(jacobian.T @ jacobian + ridge)

        def divide_norms(numerator: Matrix, denominator: Matrix) -> Vector:
            ratios = np.linalg.norm(numerator, axis=1) / (np.linalg.norm(denominator, axis=1) + 1e-100)
            return np.where(fit.problem.is_comparable, ratios, np.inf)

        projection = np.sum(changes @ inverse * offsets, axis=1)
        predicted_projection = np.sum(predicted @ inverse * offsets, axis=1)
        return cls(
            contraction=divide_norms((changes - predicted) @ inverse, offsets),
            orthogonal_share=divide_norms(changes - changes @ inverse @ jacobian.T, changes - predicted),
            saturation=divide_norms(changes, predicted),
            linear_error=divide_norms(changes - predicted, changes),
            progress=projection / (predicted_projection + 1e-100),
        )


class Multistart:
    """The restart decisions of one iteration, given the confidence `region` of the best fit so far."""

    def __init__(self, state: MultistartState, context: IterationContext, region: ConfidenceRegion) -> None:
        self._state, self._context, self._region = state, context, region
        self._history, self._encoding = context.history, context.encoding
        self._residuals = region.best.problem.residuals

    def is_redundant(self, problem: LocalLeastSquares, restart_id: int) -> bool:
        """Return whether the descent from `restart_id` on approaches the best fit, or stalls far above it."""
        region, history, best_row = self._region, self._history, self._region.best.problem.row
        if history.evaluation_ids[best_row] >= restart_id or not history.is_feasible[problem.row]:
            return False
        if problem.row == best_row:
            return False
        if self._best_test.is_in_basin[problem.row]:
            return True
        excesses = region.excess_chi_squares[history.evaluation_ids >= restart_id]
        window = SETTINGS.stall_evaluation_count
        if len(excesses) < problem.tangent_basis.shape[1] + window:
            return False
        has_stalled = excesses.min() > SETTINGS.stall_ratio * excesses[:-window].min(initial=np.inf)
        return bool(has_stalled) and region.is_ruled_out(problem)

    def select_start(self) -> int | Matrix | None:
        """Return the row to descend from, or points to evaluate first, or None if the search is over."""
        state, best = self._state, self._region.best
        is_at_minimum = best.contains_evaluations(self._region.chi_square_limit)[self._minimum_rows].any()
        is_visited = self._history.evaluation_ids[best.problem.row] in state.minimum_ids + state.start_ids
        # A sample may be better than every minimum.
        if not (is_at_minimum and self._is_explained) and not is_visited:
            return best.problem.row
        if (start := self._select_combination()) is not None:
            return start
        if self._is_exhausted():
            return None
        points = self._context.no_points if state.sample_ids else self._build_valley_points()
        if not len(points):
            points = self._draw_samples(self._count_due_samples())
        state.sample_ids += range(self._context.evaluation_id, self._context.evaluation_id + len(points))
        return points if len(points) else self._select_sample()

    @property
    def _minimum_rows(self) -> Vector:
        return self._history.find_rows(self._state.minimum_ids)

    @property
    def _is_explained(self) -> bool:
        return not self._region.noise_model.unexplained and bool(self._history.is_feasible.any())

    @property
    def _is_sample(self) -> Vector:
        """The evaluations from before the search also serve as samples."""
        ids = self._history.evaluation_ids
        return np.isin(ids, self._state.sample_ids) | (ids < 0)

    @cached_property
    def _best_test(self) -> BasinTest:
        return BasinTest.from_fit(self._region.best, self._region.errors)

    def _test_basin(self, row: int) -> BasinTest:
        if row == self._region.best.problem.row:
            return self._best_test
        fit = self._region.linearize_fit(LocalLeastSquares(self._history, self._residuals, row))
        return BasinTest.from_fit(fit, self._region.errors)

    def _count_due_samples(self) -> int:
        state, best, sample_count = self._state, self._region.best, int(self._is_sample.sum())
        errors = self._best_test.linear_error[self._is_sample & best.problem.is_comparable]
        # A zero Jacobian may be that of a plateau, so it does not show a linear response.
        if len(errors) and errors.max() < SETTINGS.max_linear_error and best.information.jacobian.any():
            return SETTINGS.linear_sample_count - sample_count
        if self._is_explained:
            extra_count = SETTINGS.samples_per_start * len(state.start_ids)
            return SETTINGS.screening_sample_count + extra_count - sample_count
        if state.sampled_after == len(state.minimum_ids):
            return 0
        max_count = SETTINGS.max_samples_per_variable * max(len(best.problem.free), 1)
        count = min(self._context.remaining_budget // 3, max_count)
        if not self._region.noise_model.poorly_fitted:
            count = min(count, SETTINGS.max_unexplained_samples)
        if state.sampled_after:
            count //= 3
        state.sampled_after = len(state.minimum_ids)
        return max(count, SETTINGS.samples_per_start)

    def _select_sample(self) -> int | None:
        """Return the row of the sample with the best curve shape that lies in no known basin."""
        history, region, test = self._history, self._region, self._best_test
        is_candidate = self._is_sample & history.is_design
        is_candidate &= ~np.isin(history.evaluation_ids, self._state.start_ids + self._state.minimum_ids)
        # A sample with the same residuals as the best fit lies on the same plateau.
        is_candidate &= (region.errors != region.errors[region.best.problem.row]).any(axis=1)
        if self._is_explained:
            is_candidate &= test.is_folded | ~region.best.problem.is_comparable
        if history.is_feasible.any():
            for row in self._minimum_rows.tolist():
                if is_candidate.any():
                    is_candidate &= ~self._test_basin(row).is_in_basin
        is_reversed = is_candidate & (test.progress < SETTINGS.max_progress / 4)
        if self._is_explained and is_reversed.any():
            is_candidate = is_reversed
        if not is_candidate.any():
            return None
        return int(np.where(is_candidate, self._compute_shape_errors(), np.inf).argmin())

    def _is_exhausted(self) -> bool:
        """Record any change of the intervals, and return whether they have stalled."""
        state, region, evaluation_id = self._state, self._region, self._context.evaluation_id
        bounds, problem = np.nan_to_num(region.bounds), region.best.problem
        previous = np.array(state.bounds or bounds)
        # An interval that was already wide claimed little, so its change does not prolong the search.
        was_narrow = previous[1] - previous[0] <= MAX_IDENTIFIABLE_WIDTH
        changes = abs(bounds - previous)[:, was_narrow | bool(region.noise_model.unexplained)]
        if not state.bounds or (changes > SETTINGS.min_bound_change).any():
            state.bounds, state.changed_at = bounds.tolist(), (len(state.start_ids), evaluation_id)
        if self._is_explained:
            if (np.diff(bounds[:, problem.free], axis=0) > 1 - SETTINGS.min_bound_change).all():
                return True
            limits = SETTINGS.explained_limits
        elif region.noise_model.poorly_fitted:
            limits = SETTINGS.poor_fit_limits
        else:
            limits = SETTINGS.unexplained_limits
        start_count = len(state.start_ids) - state.changed_at[0]
        # The next start would first spend one evaluation per variable.
        evaluation_count = evaluation_id + problem.tangent_basis.shape[1] - state.changed_at[1]
        return start_count >= limits.start_count or evaluation_count >= limits.evaluation_count

    def _select_combination(self) -> int | Matrix | None:
        """Return a start with a combination of choices that no descent has had."""
        history, is_choice, rows = self._history, self._encoding.is_choice, self._minimum_rows
        excesses = self._region.excess_chi_squares
        fitted = {history.x[row, is_choice].tobytes() for row in rows}
        for row in rows[np.argsort(excesses[rows], kind="stable")]:
            is_allowed = excesses[row] <= self._region.chi_square_limit
            if len(fitted) >= SETTINGS.max_choice_combinations and not is_allowed:
                break
            for point in list_adjacent_choices(history, history.x[row]):
                if point[is_choice].tobytes() in fitted:
                    continue
                if self._context.is_new(point):
                    return point[None]
                is_same = (history.x[:, is_choice] == point[is_choice]).all(axis=1) & history.is_design
                if is_same.any():
                    return int(np.flatnonzero(is_same)[excesses[is_same].argmin()])
        return None

    def _build_valley_points(self) -> Matrix:
        """Return points both ways along the least determined direction, where a fold is nearest."""
        fit = self._region.best
        basis, center = fit.problem.tangent_basis, fit.problem.center[fit.problem.free]
        _, singular_values, directions = np.linalg.svd(fit.information.jacobian @ basis, full_matrices=False)
        directions = directions[singular_values > SETTINGS.min_valley_singular_value] @ basis.T
        if not len(directions):
            return self._context.no_points
        steps = []
        for direction in (directions[-1], -directions[-1]):
            distances = np.where(direction > 0, 1 - center, center) / (abs(direction) + 1e-100)
            length = max(SETTINGS.valley_step_share * distances.min(), SETTINGS.min_valley_step)
            steps.append(direction * length)
        return self._filter_new_points(fit.problem.build_points(np.array(steps)))

    def _draw_samples(self, count: int) -> Matrix:
        if count <= 0:
            return self._context.no_points
        start, encoding = self._state.sequence_index, self._encoding
        self._state.sequence_index += int(count)
        sampler = qmc.Sobol(len(encoding.box), rng=self._context.problem.seed)
        unit = sampler.random_base2(int(start + count).bit_length())[start : start + count]
        return self._filter_new_points(encoding.encode_points(encoding.space.unit_to_points(unit)))

    def _filter_new_points(self, x: Matrix) -> Matrix:
        points = self._encoding.decode_points(x).drop_duplicates()
        x = self._encoding.encode_points(points[self._encoding.space.is_feasible(points)])
        return x[np.array([self._context.is_new(point) for point in x], bool)]

    def _compute_shape_errors(self) -> Vector:
        """Return each evaluation's misfit after the best positive gain and offset of each curve.

        A descent soon corrects those two, and the plain misfit would prefer a flat curve to one of the right
        shape.
        """
        residuals, total = self._residuals, np.zeros(len(self._history))
        for index, output in enumerate(residuals.match.outputs):
            mask = residuals.output_indices == index
            errors = np.nan_to_num(residuals.values[:, mask]) * residuals.units[mask]
            if mask.sum() >= MIN_MEASUREMENTS_FOR_NOISE:
                measured = np.subtract(output.scaled_values, np.mean(output.scaled_values))
                predicted = errors + output.scaled_values
                predicted -= predicted.mean(axis=1, keepdims=True)
                gains = (predicted @ measured / (np.square(predicted).sum(axis=1) + 1e-300)).clip(0)
                errors = gains[:, None] * predicted - measured
            total += np.square(errors / (residuals.variations * residuals.units)[mask]).sum(axis=1)
        return total
