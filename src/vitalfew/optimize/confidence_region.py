"""The fits that the measurements allow, and the confidence intervals that cover them all.

The region depends on the evaluations alone, so it serves any optimizer. Each distinct fit contributes the
intervals of its own linearization, and each evaluation whose χ² is within the limit contributes its point.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linprog

from vitalfew.optimize.identifiability import MAX_IDENTIFIABLE_WIDTH, PRIOR_STD, FisherInformation, NoiseModel
from vitalfew.optimize.models import least_squares
from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.least_squares import LocalLeastSquares
from vitalfew.optimize.models.residuals import Residuals
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class ConfidenceRegionSettings:
    # A separate minimum is allowed if its χ² exceeds the best by this many squared critical values. It is
    # above 1 because noise favours the best of several minima.
    minimum_limit: float = 2.0
    # An evaluation belongs to a fit if it lies within this multiple of that fit's joint confidence ellipsoid.
    ellipsoid_factor: float = 2.0
    # The maximum distance of an evaluation's neighbors, as a share of each range.
    neighbor_radius: float = 0.12
    # A local model is trusted within this many difference steps.
    trusted_step_count: int = 2
    # The maximum number of evaluations that are examined as further minima.
    max_candidates: int = 12
    # A descent is abandoned once its predicted reduction is under this share of its excess χ².
    min_reduction_share: float = 0.5


SETTINGS = ConfidenceRegionSettings()


@dataclass(frozen=True, eq=False)
class LinearizedFit:
    problem: LocalLeastSquares
    information: FisherInformation
    # The whitened residuals at the center.
    errors: Vector
    critical_value: float

    @cached_property
    def shift(self) -> Vector:
        """The step to the posterior mean, as the search may have stopped early or drifted along a valley."""
        center = self.problem.center[self.problem.free]
        gradient = self.information.jacobian.T @ self.errors + (center - 0.5) / PRIOR_STD**2
        return -self.information.covariance @ gradient

    def contains_evaluations(self, chi_square_limit: float) -> Vector:
        """Return the mask of the evaluations within this fit's confidence ellipsoid."""
        precision = self.information.conservative_matrix + np.eye(len(self.shift)) / PRIOR_STD**2
        offsets, limit = (
            self.problem.offsets,
            SETTINGS.ellipsoid_factor**2 * (chi_square_limit + len(self.shift)),
        )
        return self.problem.is_comparable & (np.sum(offsets @ precision * offsets, axis=1) <= limit)

    @cached_property
    def bounds(self) -> Matrix:
        """The intervals, of shape (2, columns), within the linear input constraints. NaN if not free."""
        problem, half_widths = self.problem, self.critical_value * self.information.stds
        center, constraints = problem.center[problem.free], problem.input_constraints
        lower = np.maximum(np.minimum(self.shift, 0) - half_widths, -center).clip(max=0)
        upper = np.minimum(np.maximum(self.shift, 0) + half_widths, 1 - center).clip(0)
        is_equality, is_inequality = (
            constraints.is_linear & constraints.is_equality,
            constraints.is_linear & ~constraints.is_equality,
        )
        system = (
            -constraints.gradients[is_inequality],
            constraints.margins[is_inequality],
            constraints.gradients[is_equality],
            np.zeros(is_equality.sum()),
        )
        bounds = np.column_stack([lower, upper])
        for index in np.flatnonzero(constraints.gradients[constraints.is_linear].any(axis=0)):
            for ends, sign in ((lower, 1), (upper, -1)):
                solution = linprog(sign * np.eye(len(center))[index], *system, bounds)
                ends[index] = solution.x[index] if solution.success else ends[index]
        result = np.full((2, len(problem.center)), np.nan)
        result[:, problem.free] = center + lower.clip(max=0), center + upper.clip(0)
        return result


class ConfidenceRegion:
    """The confidence region of a calibration whose best fit is the evaluation `best_row`."""

    def __init__(self, history: History, residuals: Residuals, best_row: int) -> None:
        self.history, self._residuals = history, residuals
        problem = LocalLeastSquares(history, residuals, best_row)
        self.noise_model = NoiseModel(problem)
        # The whitened residuals, of shape (evaluations, measurements).
        self.errors = self.noise_model.whiten_rows(np.nan_to_num(residuals.values).T).T
        chi_squares = np.square(self.errors).sum(axis=1)
        self._best_chi_square = chi_squares[best_row]
        self.excess_chi_squares = np.where(history.is_feasible, chi_squares - self._best_chi_square, np.inf)
        self.chi_square_limit = SETTINGS.minimum_limit * self.noise_model.critical_value**2
        self.best = self.linearize_fit(problem)

    def linearize_fit(self, problem: LocalLeastSquares) -> LinearizedFit:
        errors = problem.estimate_residuals(np.zeros(len(problem.free)))
        return LinearizedFit(
            problem,
            self.noise_model.compute_information(problem),
            self.noise_model.whiten_rows(errors[:, None])[:, 0],
            self.noise_model.critical_value,
        )

    def predict_excess(self, problem: LocalLeastSquares, radius: Vector | float) -> tuple[float, float]:
        """Return χ² less the best fit's: at the center, and at the models' minimum within `radius`."""
        predicted = problem.estimate_residuals(problem.solve_step(radius, 1e-6))
        errors = np.vstack([self.errors[problem.row], self.noise_model.whiten_rows(predicted[:, None]).T])
        current, minimum = np.square(errors).sum(axis=1) - self._best_chi_square
        return float(current), float(min(current, minimum))

    def is_ruled_out(self, problem: LocalLeastSquares) -> bool:
        """Return whether a descent from the center of `problem` would end far from any allowed fit."""
        current, minimum = self.predict_excess(problem, 1.0)
        return minimum > max(self.chi_square_limit, (1 - SETTINGS.min_reduction_share) * current)

    @cached_property
    def fits(self) -> list[LinearizedFit]:
        """The best fit, and then each other minimum that the measurements allow."""
        history, limit, fits = self.history, self.chi_square_limit, [self.best]
        is_covered, candidate_count = self.best.contains_evaluations(limit), 0
        order = np.argsort(self.excess_chi_squares, kind="stable")[: history.is_feasible.sum()]
        for rank, row in enumerate(order.tolist()):
            if is_covered[row]:
                continue
            is_near = find_neighbors(history, row)
            is_allowed = self.excess_chi_squares[row] <= limit
            # An interrupted descent ends at a point that is better than the neighbors that give its Jacobian.
            has_jacobian = (is_near & history.is_successful).sum() > self.best.problem.tangent_basis.shape[1]
            if not is_allowed and (is_near[order[:rank]].any() or not has_jacobian):
                continue
            if (candidate_count := candidate_count + 1) > SETTINGS.max_candidates:
                break
            problem = LocalLeastSquares(history, self._residuals, row)
            if is_allowed or self._predicts_separate_fit(problem, fits):
                fits.append(self.linearize_fit(problem))
                is_covered |= fits[-1].contains_evaluations(limit)
        return fits

    def _predicts_separate_fit(self, problem: LocalLeastSquares, fits: list[LinearizedFit]) -> bool:
        """Return whether `problem` predicts an allowed fit near its center, where none of `fits` is."""
        radii = SETTINGS.trusted_step_count * np.minimum(
            problem.difference_steps, least_squares.SETTINGS.difference_step
        )
        is_near = problem.is_comparable & (abs(problem.offsets) <= 2 * radii).all(axis=1)
        if any(is_near[fit.problem.row] for fit in fits):
            return False
        return self.predict_excess(problem, radii)[1] <= self.chi_square_limit

    @cached_property
    def unresolved_choices(self) -> list[Vector]:
        """The best point with one choice changed, for each choice that is neither fitted nor ruled out."""
        history, unresolved = self.history, []
        encoding = history.composite.encoding
        for point in list_adjacent_choices(history, self.best.problem.center):
            is_same = (history.x[:, encoding.is_choice] == point[encoding.is_choice]).all(
                axis=1
            ) & history.is_eligible
            rows = np.flatnonzero(is_same & history.is_feasible)
            if any(is_same[fit.problem.row] for fit in self.fits) or (is_same.any() and not len(rows)):
                continue
            if len(rows):
                row = rows[self.excess_chi_squares[rows].argmin()]
                problem = LocalLeastSquares(history, self._residuals, row)
                if problem.is_comparable.sum() > problem.tangent_basis.shape[1] and self.is_ruled_out(
                    problem
                ):
                    continue
            unresolved.append(point)
        return unresolved

    @cached_property
    def bounds(self) -> Matrix:
        """The lower and the upper ends of the 95% intervals, for each column of the encoding."""
        noise_model, history = self.noise_model, self.history
        if noise_model.is_default_noise.any() or noise_model.poorly_fitted or self.unresolved_choices:
            return np.outer([0.0, 1.0], np.ones(history.x.shape[1]))
        encoding, ends = history.composite.encoding, []
        # A variable that is inactive in a fit has no value there.
        for point in history.x[self.excess_chi_squares <= noise_model.critical_value**2]:
            ends.append(np.where(encoding.find_active_columns(point), point, np.nan))
        ends += [end for fit in self.fits for end in fit.bounds]
        return np.array([np.fmin.reduce(ends), np.fmax.reduce(ends)])

    def _find_conflicts(self, fit: LinearizedFit) -> Vector:
        """Return the mask of the columns in which `fit` and the best differ in choice or do not overlap."""
        (lower, upper), (best_lower, best_upper) = fit.bounds, self.best.bounds
        is_other_choice = fit.problem.encoding.is_choice & (fit.problem.center != self.best.problem.center)
        return is_other_choice | (lower > best_upper) | (upper < best_lower)

    @property
    def alternatives(self) -> list[LinearizedFit]:
        """The other fits that an evaluation confirms, and that lie outside the best fit's own intervals."""
        lower, upper = self.best.bounds
        return [
            fit
            for fit in ([] if self.noise_model.poorly_fitted else self.fits[1:])
            if self.excess_chi_squares[fit.problem.row] <= self.chi_square_limit
            and (
                self._find_conflicts(fit) | (fit.problem.center < lower) | (fit.problem.center > upper)
            ).any()
        ]

    @property
    def is_identifiable(self) -> Vector:
        """For each free variable: whether the fits explain the data, and agree on a narrow interval."""
        is_narrow = (np.diff(self.bounds, axis=0)[0] <= MAX_IDENTIFIABLE_WIDTH) & (
            not self.noise_model.unexplained
        )
        for fit in self.fits[1:]:
            is_narrow &= ~self._find_conflicts(fit)
        return self.best.information.is_identifiable & is_narrow[self.best.problem.free]


def find_neighbors(history: History, row: int) -> Vector:
    """Return the mask of the evaluations near that of `row`."""
    return abs(history.x - history.x[row]).max(axis=1) <= SETTINGS.neighbor_radius


def list_adjacent_choices(history: History, point: Vector) -> list[Vector]:
    """Return the valid encoded points that differ from `point` in one choice."""
    encoding = history.composite.encoding
    if not (others := encoding.list_adjacent_configurations(point)):
        return []
    points = encoding.decode_points(np.array(others))
    encoded = encoding.encode_points(points[encoding.space.is_feasible(points)])
    return [other for other in encoded if (other != point)[encoding.is_choice].any()]
