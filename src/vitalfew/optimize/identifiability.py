"""Practical identifiability: each variable's confidence interval, and which variables are collinear.

With J the Jacobian of the residuals over their noise, and each variable scaled to [0, 1], the fit's
covariance is (JᵀJ + I / ½²)⁻¹. The second term is a prior for the ranges, so wide that a variable on which
the measurements carry no information gets its whole range. The estimation error of J is subtracted from JᵀJ,
since it makes collinear effects seem to differ. Brun, R., Reichert, P. and Künsch, H. R. (2001). Practical
identifiability analysis of large environmental simulation models. Water Resources Research 37, 1015-1030.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from scipy.special import stdtrit

from vitalfew.optimize.models.least_squares import LocalLeastSquares
from vitalfew.optimize.models.residuals import DEFAULT_RELATIVE_NOISE, STATED_NOISE_GROUP
from vitalfew.optimize.residual_analysis import analyze_output, find_poorly_fitted
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import Document
from vitalfew.utils.sets import merge_overlapping_sets

# The standard deviation of the prior, and the widest interval of an identifiable variable, as shares of a
# range.
PRIOR_STD = 0.5
MAX_IDENTIFIABLE_WIDTH = 0.5


@dataclass(frozen=True)
class IdentifiabilitySettings:
    # The smallest noise that is estimated, as a share of an output's magnitude.
    min_relative_noise: float = 1e-6
    # Noise with fewer degrees of freedom than this cannot be estimated.
    min_degrees_of_freedom: float = 0.9
    # The multiple of the Jacobian's error covariance that is subtracted from JᵀJ.
    jacobian_error_factor: float = 3.0
    # An effect is detectable if it is this multiple of the noise, over half a range.
    min_signal_to_noise: float = 2.0
    # Variables are collinear if others can reproduce all but this share of one's effect.
    max_collinear_residual: float = 0.1
    # The maximum number of those others.
    max_partner_count: int = 4
    # The Jacobian is worth measuring again if its error widens an interval by more than this factor.
    max_inflation: float = 1.4
    # Residuals are tested after a predicted step of at most this many difference steps, which removes what is
    # only incomplete convergence.
    refinement_radius: float = 0.3


SETTINGS = IdentifiabilitySettings()


@dataclass(frozen=True, eq=False)
class FisherInformation:
    # Of shape (measurements, variables), in units of the noise.
    jacobian: Matrix
    # The expected EᵀE of the Jacobian's error E.
    jacobian_covariance: Matrix
    # The projection onto the steps that keep the equality input constraints. Both matrices include it.
    projection: Matrix | None = None

    @cached_property
    def conservative_matrix(self) -> Matrix:
        """JᵀJ less a multiple of what the Jacobian's error adds to it, made positive semidefinite."""
        norms = np.sqrt(np.square(self.jacobian).sum(axis=0) + self.jacobian_covariance.diagonal()) + 1e-100
        scales = np.outer(norms, norms)
        matrix = self.jacobian.T @ self.jacobian - SETTINGS.jacobian_error_factor * self.jacobian_covariance
        values, vectors = np.linalg.eigh(matrix / scales)
        return (vectors * np.where(values > 1e-12, values, 0)) @ vectors.T * scales

    @cached_property
    def covariance(self) -> Matrix:
        values, vectors = np.linalg.eigh(self.conservative_matrix)
        vectors = vectors if self.projection is None else self.projection @ vectors
        return vectors / (values.clip(0) + PRIOR_STD**-2) @ vectors.T

    @property
    def stds(self) -> Vector:
        return np.sqrt(self.covariance.diagonal())

    @property
    def leverages(self) -> Vector:
        """The diagonal of the hat matrix."""
        return (self.jacobian @ self.covariance * self.jacobian).sum(axis=1).clip(0, 1)

    @property
    def is_identifiable(self) -> Vector:
        return 4 * self.stds <= MAX_IDENTIFIABLE_WIDTH

    @property
    def is_insensitive(self) -> Vector:
        """By variable: whether its effect is undetectable, even allowing for the Jacobian's error."""
        error_squares = SETTINGS.jacobian_error_factor * self.jacobian_covariance.diagonal()
        return (
            np.sqrt(np.square(self.jacobian).sum(axis=0) + error_squares) / 2 < SETTINGS.min_signal_to_noise
        )

    def find_hidden_direction(self) -> Vector | None:
        """Return the direction in which the Jacobian's error most widens an otherwise narrow interval."""
        exact = replace(self, jacobian_covariance=0 * self.jacobian_covariance)
        if not (exact.is_identifiable & (self.stds > SETTINGS.max_inflation * exact.stds)).any():
            return None
        ratios = np.where(exact.is_identifiable, self.stds / (exact.stds + 1e-100), 0)
        return self.covariance[ratios.argmax()]

    def find_collinear_sets(self) -> list[list[int]]:
        """Return the sets with parallel effects, and for each other unidentifiable variable its partners."""
        norms = np.linalg.norm(self.jacobian, axis=0) + 1e-100
        directions, active = self.jacobian / norms, np.flatnonzero(norms / 2 > SETTINGS.min_signal_to_noise)
        unidentifiable = active[~self.is_identifiable[active]]
        cosines: Matrix = directions[:, unidentifiable].T @ directions[:, active]
        parallel = np.argwhere(cosines**2 > 1 - SETTINGS.max_collinear_residual**2)
        pairs = [
            (int(unidentifiable[i]), int(active[j])) for i, j in parallel if unidentifiable[i] != active[j]
        ]
        sets = [sorted(members) for members in merge_overlapping_sets(pairs)]
        for column in unidentifiable.tolist():
            if any(column in members for members in sets):
                continue
            if partners := _select_partners(directions, norms[column], column, active[active != column]):
                sets.append(sorted([column, *partners]))
        return sets


def describe_identifiability(information: FisherInformation, names: list[str]) -> Document:
    """Return the keys `determined`, `inseparable` and `fixable` for the variables `names`."""
    return {
        "determined": list(compress(names, information.is_identifiable)),
        "inseparable": [[names[index] for index in members] for members in information.find_collinear_sets()],
        "fixable": list(compress(names, information.is_insensitive)),
    }


def _select_partners(directions: Matrix, norm: float, column: int, candidates: Vector) -> list[int]:
    """Return the `candidates` that reproduce the effect of `column`, by forward selection, or none."""
    residuals, partners = directions.copy(), []
    for _ in range(min(SETTINGS.max_partner_count, len(candidates))):
        lengths = np.linalg.norm(residuals[:, candidates], axis=0)
        products = abs(residuals[:, column] @ residuals[:, candidates])
        best = (products / np.where(lengths > 1e-3, lengths, np.inf)).argmax()
        partners.append(int(candidates[best]))
        direction = residuals[:, partners[-1]] / (lengths[best] + 1e-100)
        residuals -= np.outer(direction, direction @ residuals)
        residual = np.linalg.norm(residuals[:, column])
        is_undetectable = residual * norm * MAX_IDENTIFIABLE_WIDTH / 4 < SETTINGS.min_signal_to_noise
        if residual < SETTINGS.max_collinear_residual and is_undetectable:
            return partners
    return []


class NoiseModel:
    """The measurements' errors, if the center of `problem` is the fit.

    Attributes
    ----------
    noise : ndarray of shape (measurements,)
        The stated or estimated standard deviations, in the residuals' units.
    is_default_noise : ndarray of shape (measurements,)
        Where the fit leaves no degrees of freedom to estimate them.
    critical_value : float
        The Student-t factor of a 95% interval.
    unexplained, poorly_fitted : list of int
        The outputs whose residuals are more than noise, and those of which the fit explains little.
    """

    def __init__(self, problem: LocalLeastSquares) -> None:
        self._residuals = residuals = problem.residuals
        is_stated = residuals.noise_groups == STATED_NOISE_GROUP
        groups = residuals.noise_groups - STATED_NOISE_GROUP
        min_stds = SETTINGS.min_relative_noise * residuals.magnitudes
        # The simulator's own errors, which the model has partly averaged out, add to stated noise.
        stds = np.where(is_stated, np.hypot(1, problem.error_stds / 2), np.maximum(problem.noise, min_stds))
        # Leverages take the Jacobian as exact, as they count the directions that the fit has moved along.
        leverages = _build_information(problem, lambda values: values / stds[:, None], np.inf).leverages
        unfitted_shares = residuals.average_over_groups(1 - leverages)
        degrees_of_freedom = unfitted_shares * np.bincount(groups)[groups]
        self.is_default_noise = ~is_stated & (degrees_of_freedom < SETTINGS.min_degrees_of_freedom)
        stds = np.where(is_stated, stds, stds / np.sqrt(unfitted_shares + 1e-9))
        self._stds = stds = np.where(
            self.is_default_noise, DEFAULT_RELATIVE_NOISE * residuals.magnitudes, stds
        )
        self.noise = np.where(is_stated, 1, stds)
        self.critical_value = float(stdtrit(max(degrees_of_freedom[~is_stated].min(initial=1e6), 1), 0.975))

        errors = _estimate_converged_residuals(problem)
        jacobian = problem.compute_jacobian() @ problem.tangent_basis * (problem.noise / stds)[:, None]
        self._masks = [residuals.output_indices == index for index in range(len(residuals.match.outputs))]
        self._outputs = [
            analyze_output(
                (errors / stds)[mask],
                jacobian[mask],
                np.sum(1 - leverages[mask]),
                np.mean((residuals.variations / stds)[mask]),
                len(self._masks),
                is_stated=bool(is_stated[mask].all()),
            )
            for mask in self._masks
        ]
        misfits = [index for index, output in enumerate(self._outputs) if not output.is_explained]
        self.poorly_fitted = find_poorly_fitted(residuals, errors, misfits)
        self.unexplained = sorted({*misfits, *self.poorly_fitted})

    def whiten_rows(self, values: Matrix) -> Matrix:
        """Transform `values`, one row per measurement, to have independent errors of variance 1."""
        values = values / self._stds[:, None]
        blocks = zip(self._outputs, self._masks, strict=True)
        return np.vstack([output.whiten_rows(values[mask]) for output, mask in blocks])

    def compute_information(self, problem: LocalLeastSquares) -> FisherInformation:
        inflations = np.array([output.max_variance for output in self._outputs])[
            self._residuals.output_indices
        ]
        return _build_information(problem, self.whiten_rows, self._stds**2 * inflations)


def _estimate_converged_residuals(problem: LocalLeastSquares) -> Vector:
    radii = SETTINGS.refinement_radius * problem.difference_steps
    step = problem.solve_step(radii, 1e-6)
    if not (abs(step) <= 1.01 * radii).all():
        # A change of a stepped variable's level is no refinement.
        step = 0 * step
    return problem.estimate_residuals(step)


def _build_information(
    problem: LocalLeastSquares, whiten_rows: Callable[[Matrix], Matrix], noise_variances: Vector | float
) -> FisherInformation:
    projection = problem.tangent_basis @ problem.tangent_basis.T
    variances, covariance = problem.compute_jacobian_error()
    covariance = projection @ covariance @ projection * np.sum(variances * problem.noise**2 / noise_variances)
    jacobian = whiten_rows(problem.compute_jacobian() * problem.noise[:, None]) @ projection
    return FisherInformation(jacobian, covariance, projection)
