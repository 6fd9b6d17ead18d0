"""A calibration's local least-squares problem: models of the residuals and constraints, and their minimum.

Steps are in the encoding's unit coordinates, over the numeric variables that are active at the center.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import least_squares, minimize

from vitalfew.optimize.models.encoding import POINT_TOLERANCE
from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.residuals import Residuals
from vitalfew.optimize.models.resolution import estimate_random_error
from vitalfew.optimize.models.shared_kernel_gp import SharedKernelGP
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class LeastSquaresSettings:
    # Tuned. The default and the extremes of a finite-difference step, as shares of a range.
    difference_step: float = 0.03
    min_difference_step: float = 3e-5
    max_difference_step: float = 0.3
    # A difference step changes the residuals by at most this share of the measurements' variation.
    max_relative_change: float = 0.15
    # It changes them by at least this many standard deviations of the simulator's own error.
    min_signal_to_error: float = 5.0
    # A step ends inside each constraint by this distance, plus this multiple of its squared length.
    min_backoff: float = 2e-5
    quadratic_backoff: float = 0.05
    # A step along a combination of variables is at most this many difference steps.
    max_step_factor: float = 1.5
    # The finite-difference step for input constraints.
    constraint_difference_step: float = 1e-6
    # A distant row is excluded from the model if the local Jacobian mispredicts its change by over this
    # share.
    max_nonlinearity: float = 0.75


SETTINGS = LeastSquaresSettings()


@dataclass(frozen=True, eq=False)
class LinearizedConstraints:
    """Each input constraint's margin is `margins + gradients @ step`: 0 for an equality, else 0 or more."""

    margins: Vector
    gradients: Matrix
    is_equality: Vector
    # Whether the linearization is exact over the whole box.
    is_linear: Vector


class LocalLeastSquares:
    """The least-squares problem about the evaluation `row`.

    Parameters
    ----------
    history : History
    residuals : Residuals
    row : int
    is_included : ndarray of bool, optional
        The evaluations that the residuals' model may use.

    Attributes
    ----------
    free : ndarray of int
        The columns that a step moves.
    is_comparable : ndarray of bool
        The successful evaluations that differ from `center` only in those columns.
    noise : ndarray of shape (measurements,)
        The maximum-likelihood noise if the center is the fit. The model's residuals are divided by it.
    error_stds : ndarray of shape (measurements,)
        The standard deviations of the simulator's own rounding and random errors.
    difference_steps : ndarray of shape (free,)
        The finite-difference step that suits each free column.
    """

    def __init__(
        self, history: History, residuals: Residuals, row: int, is_included: Vector | None = None
    ) -> None:
        self.history, self.residuals, self.row = history, residuals, row
        self.encoding = encoding = history.composite.encoding
        self.center = history.x[row]
        self.free = np.flatnonzero(encoding.find_free_columns(self.center))
        offsets = history.x - self.center
        has_same_rest = (abs(np.delete(offsets, self.free, axis=1)) < POINT_TOLERANCE).all(axis=1)
        self.is_comparable = history.is_successful & has_same_rest
        self.offsets = offsets[:, self.free]
        self.noise = np.maximum(residuals.estimate_noise_from_fit(row), 1e-9 * residuals.magnitudes)
        is_included = self.is_comparable if is_included is None else self.is_comparable & is_included
        offsets, values = self.offsets[is_included], residuals.values[is_included]
        changes = (values - residuals.values[row]) / self.noise
        self.error_stds = estimate_random_error(offsets, changes, residuals.output_indices) * self.noise
        # Outputs of discrete variables alone lie on a grid without any rounding.
        if not encoding.is_stepped[self.free].all():
            self.error_stds = np.maximum(residuals.rounding_stds[row], self.error_stds)
        self.difference_steps, is_used = self._fit_difference_steps(offsets, changes)
        # The kernel is tuned to variables that suit the default step, so steeper ones are stretched.
        self._scales = np.minimum(self.difference_steps / SETTINGS.difference_step, 1)
        self._model = SharedKernelGP(
            offsets[is_used] / self._scales, values[is_used] / self.noise, self.error_stds / self.noise
        )

    def predict_residuals(self, step: Vector) -> Vector:
        return self._model(step / self._scales)

    def estimate_residuals(self, step: Vector) -> Vector:
        """Return unscaled residuals: exact at the center, unless there are errors to average out."""
        predicted, at_center = (self.predict_residuals(x) * self.noise for x in (step, 0 * step))
        return predicted if self.error_stds.any() else self.residuals.values[self.row] + predicted - at_center

    def predict_chi_square(self, step: Vector) -> float:
        return float(np.square(self.predict_residuals(step)).sum())

    def compute_jacobian(self, step: Vector | float = 0.0) -> Matrix:
        return self._model.predict_jacobian(step / self._scales) / self._scales

    def compute_jacobian_error(self) -> tuple[Vector, Matrix]:
        """Return variances and a matrix, whose product is the covariance of each row of the Jacobian."""
        variances, covariance = self._model.compute_jacobian_covariance()
        return variances, covariance / np.outer(self._scales, self._scales)

    def _fit_difference_steps(self, offsets: Matrix, changes: Matrix) -> tuple[Vector, Vector]:
        """Return the difference steps, and the mask of the rows that are near or nearly linear.

        The steps weight the regression of the Jacobian and depend on it, so they are found by iteration.
        """
        error_stds = self.error_stds / self.noise
        steps = np.full(len(self.free), SETTINGS.difference_step * (3 if error_stds.any() else 1))
        for _ in range(3):
            jacobian = _regress_jacobian(offsets / steps, changes) / steps
            predicted = offsets @ jacobian.T
            norms = np.linalg.norm([changes, predicted], axis=2).max(axis=0)
            limits = SETTINGS.max_nonlinearity * norms + 3 * np.linalg.norm(error_stds)
            is_linear = np.linalg.norm(changes - predicted, axis=1) <= limits
            steps = self._compute_difference_steps(jacobian, is_curved=not is_linear.all())
        return steps, is_linear | (abs(offsets) <= 2 * steps).all(axis=1)

    def _compute_difference_steps(self, jacobian: Matrix, *, is_curved: bool) -> Vector:
        """Return steps that are short relative to the curvature, and long relative to the errors."""
        default = SETTINGS.difference_step
        steps = np.full(len(self.free), default)
        if is_curved:
            variations = self.residuals.variations / self.noise
            relative_gradients = np.sqrt(np.mean((jacobian / variations[:, None]) ** 2, axis=0))
            steps = np.minimum(SETTINGS.max_relative_change / (relative_gradients + 1e-100), default)
            # Powers of two keep the steps the same while the model is refined.
            steps = default * 2 ** np.round(np.log2(steps / default))
        gradient_norms = np.linalg.norm(jacobian, axis=0) + 1e-100
        min_steps = (
            SETTINGS.min_signal_to_error * np.linalg.norm(self.error_stds / self.noise) / gradient_norms
        )
        return np.maximum(steps, min_steps).clip(SETTINGS.min_difference_step, SETTINGS.max_difference_step)

    def scale_to_difference_step(self, direction: Vector) -> Vector:
        """Return a difference step along `direction`, lengthened where the variables' effects cancel."""
        step = direction / abs(direction / self.difference_steps).max()
        change = np.linalg.norm(self.compute_jacobian() @ step) + 1e-100
        factor = max(SETTINGS.min_signal_to_error * np.linalg.norm(self.error_stds / self.noise) / change, 1)
        return step * min(factor, SETTINGS.max_step_factor)

    def widen_to_levels(self, lengths: Vector | float) -> Vector:
        """Return `lengths` by free column, increased to reach a stepped variable's adjacent levels."""
        lengths = np.full(len(self.free), lengths)
        for index in np.flatnonzero(self.encoding.is_stepped[self.free]):
            column = int(self.free[index])
            gaps = abs(self.encoding.get_adjacent_levels(self.center, column) - self.center[column])
            lengths[index] = max(lengths[index], gaps.max())
        return lengths

    def build_points(self, steps: Matrix) -> Matrix:
        points = np.tile(self.center, (len(steps), 1))
        points[:, self.free] += steps
        return points

    @cached_property
    def input_constraints(self) -> LinearizedConstraints:
        count, regions = len(self.free), self.encoding.space.regions
        if not regions:
            return LinearizedConstraints(
                np.zeros(0), np.zeros((0, count)), np.zeros(0, bool), np.zeros(0, bool)
            )
        differences = np.where(
            self.center[self.free] > 0.5,
            -SETTINGS.constraint_difference_step,
            SETTINGS.constraint_difference_step,
        )
        far_steps = np.random.default_rng(0).random((8, count)) - self.center[self.free]
        points = self.build_points(np.vstack([np.zeros(count), np.diag(differences), far_steps]))
        columns = self.encoding.decode_columns(points, self.encoding.space.names)
        values = np.hstack([region.compute_residuals(columns) for region in regions])
        gradients = (values[1 : count + 1] - values[0]).T / differences
        is_linear = (abs(values[0] + far_steps @ gradients.T - values[count + 1 :]) < 1e-6).all(axis=0)
        is_equality = np.concatenate([region.is_equality for region in regions])
        norms = np.linalg.norm(gradients, axis=1)
        is_affected = norms > 1e-9
        margins, gradients = (
            values[0, is_affected] / norms[is_affected],
            gradients[is_affected] / norms[is_affected, None],
        )
        return LinearizedConstraints(margins, gradients, is_equality[is_affected], is_linear[is_affected])

    @cached_property
    def tangent_basis(self) -> Matrix:
        """Orthonormal columns that span the steps which keep every equality input constraint."""
        normals = self.input_constraints.gradients[self.input_constraints.is_equality]
        return null_space(normals, rcond=1e-6) if len(normals) else np.eye(len(self.free))

    @cached_property
    def _constraint_model(self) -> SharedKernelGP | None:
        """The model of each constraint over its gradient's norm: about the distance past its limit."""
        values = self.history.get_constraint_values(self.history.terms)[self.is_comparable]
        values, offsets = values[:, np.ptp(values, axis=0) > 0], self.offsets[self.is_comparable]
        if not values.size:
            return None
        values = values / values.std(axis=0)
        gradients = SharedKernelGP(offsets, values).predict_jacobian(np.zeros(len(self.free)))
        return SharedKernelGP(offsets, values / np.linalg.norm(gradients, axis=1).clip(0.01))

    def _predict_margins(self, step: Vector) -> tuple[Vector, Matrix]:
        """Return the margins of the input inequalities and the output constraints, and their Jacobian."""
        linear, model = self.input_constraints, self._constraint_model
        jacobian = linear.gradients[~linear.is_equality]
        margins = linear.margins[~linear.is_equality] + jacobian @ step
        if model:
            margins = np.r_[
                margins, -model(step) - SETTINGS.min_backoff - SETTINGS.quadratic_backoff * step @ step
            ]
            jacobian = np.vstack(
                [jacobian, -model.predict_jacobian(step) - 2 * SETTINGS.quadratic_backoff * step]
            )
        return margins, jacobian

    def solve_step(self, radius: Vector | float, damping: float) -> Vector:
        """Return the step to the models' minimum, within `radius` and with stepped variables on their levels.

        A step of one radius adds `damping` times the current χ² to the objective.
        """
        start, radii = np.zeros(len(self.free)), self.widen_to_levels(radius)
        weights = np.sqrt(damping * self.predict_chi_square(start)) / radii
        lower = np.maximum(-self.center[self.free], -radii).clip(max=0)
        upper = np.minimum(1 - self.center[self.free], radii).clip(1e-12)
        is_stepped = self.encoding.is_stepped[self.free]
        step = self._minimize_model(start, np.ones(len(start), bool), (lower, upper), weights)
        if is_stepped.any():
            rounded = (self.encoding.snap_point(self.build_points(step[None])[0]) - self.center)[self.free]
            step = self._minimize_model(
                np.where(is_stepped, rounded, 0), ~is_stepped, (lower, upper), weights
            )
        return step

    def _minimize_model(
        self, start: Vector, is_moving: Vector, bounds: tuple[Vector, Vector], weights: Vector
    ) -> Vector:
        """Minimize over the variables in the mask `is_moving`, with the others as in `start`.

        With constraints, least squares first finds a feasible step, and SLSQP continues from there.
        """
        if not is_moving.any():
            return start
        embedding, (lower, upper) = np.eye(len(start))[:, is_moving], bounds

        def compute_terms(step: Vector) -> tuple[Vector, Matrix]:
            values = np.r_[self.predict_residuals(step), weights * step]
            return values, np.vstack([self.compute_jacobian(step), np.diag(weights)])

        def compute_violations(step: Vector) -> tuple[Vector, Matrix]:
            margins, jacobian = self._predict_margins(step)
            normals = self.input_constraints.gradients[self.input_constraints.is_equality]
            values = np.r_[np.minimum(margins, 0), normals @ step, 1e-4 * (step - start)]
            return values, np.vstack([jacobian * (margins < 0)[:, None], normals, 1e-4 * np.eye(len(step))])

        is_constrained = bool(len(self.input_constraints.margins) or self._constraint_model)
        compute_residuals = compute_violations if is_constrained else compute_terms
        # SciPy's first step is no longer than its starting vector, so that is shifted away from zero.
        shift = np.maximum(-lower, upper)[is_moving]
        solution = least_squares(
            lambda x: compute_residuals(start + embedding @ (x - shift))[0],
            shift,
            lambda x: compute_residuals(start + embedding @ (x - shift))[1] @ embedding,
            (lower[is_moving] + shift, upper[is_moving] + shift),
            max_nfev=30,
        )
        initial_step = start + embedding @ (solution.x - shift)
        if (
            not is_constrained
            or self._predict_margins(initial_step)[0].min(initial=0) < -SETTINGS.min_backoff / 2
        ):
            return initial_step

        # SLSQP starts from an identity Hessian, so it works in coordinates in which that is right.
        normals = self.input_constraints.gradients[self.input_constraints.is_equality] @ embedding
        basis = embedding @ null_space(normals, rcond=1e-6) if len(normals) else embedding
        if not basis.size:
            return initial_step
        values, jacobian = compute_terms(initial_step)
        norm = np.linalg.norm(values) + 1e-100
        _, singular_values, directions = np.linalg.svd(jacobian @ basis / norm, full_matrices=False)
        basis = basis @ directions.T / singular_values.clip(1e-2)

        def compute_objective(x: Vector) -> tuple[float, Vector]:
            values, jacobian = compute_terms(initial_step + basis @ x)
            return values @ values / norm**2 / 2, values @ jacobian @ basis / norm**2

        def compute_margins(x: Vector) -> tuple[Vector, Matrix]:
            margins, jacobian = self._predict_margins(step := initial_step + basis @ x)
            margins = np.r_[margins, (step - lower)[is_moving], (upper - step)[is_moving]]
            return margins, np.vstack([jacobian @ basis, basis[is_moving], -basis[is_moving]])

        inequalities = {
            "type": "ineq",
            "fun": lambda x: compute_margins(x)[0],
            "jac": lambda x: compute_margins(x)[1],
        }
        x = minimize(
            compute_objective,
            np.zeros(basis.shape[1]),
            jac=True,
            method="SLSQP",
            constraints=[inequalities],
            options={"maxiter": 40, "ftol": 1e-9},
        ).x
        return (
            initial_step + basis @ x if compute_margins(x)[0].min() > -SETTINGS.min_backoff else initial_step
        )


def _regress_jacobian(offsets: Matrix, changes: Matrix) -> Matrix:
    """Regress `changes` on `offsets`, in difference steps, with weights that fall as the cubed distance."""
    weights = (np.square(offsets).sum(axis=1, keepdims=True) + 0.25) ** -1.5
    weighted = np.vstack([weights * offsets, 1e-8 * np.eye(offsets.shape[1])])
    return (np.linalg.pinv(weighted)[:, : len(offsets)] @ (weights * changes)).T
