"""The interaction kernels of the global GPs, on basis features. Each can also sample from its prior."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaincinv

from vitalfew.surrogates.gp.posterior import dot_columns
from vitalfew.utils.arrays import Matrix, Vector

# The long length scale of `MaternKernel` over its short one. `_compute_short_decay` depends on this value.
SHORT_RANGE_RATE = 4


@dataclass(frozen=True)
class KernelSettings:
    # The random features in a function that is sampled from the prior.
    random_feature_count: int = 256
    # The variance of the Matérn kernel's short-range component, relative to the long-range one.
    short_range_share: float = 0.05


SETTINGS = KernelSettings()


class FeatureKernel(ABC):
    """A kernel on the coordinates z = feature / length scale, where length scale² = amplitude / variance.

    A function under this kernel is a weighted sum of terms: one per training row, and one per random feature
    after `add_random_features`. The terms are computed from a state, in which one input is cheap to replace.

    Parameters
    ----------
    features : ndarray of shape (features, rows)
        The basis at the training rows.
    input_indices : ndarray of shape (features,)
        The input of each feature.
    variances : ndarray of shape (features,)
        A feature with variance 0 is inactive.
    amplitude : float
    """

    def __init__(self, features: Matrix, input_indices: Vector, variances: Vector, amplitude: float) -> None:
        self.active_features, self.amplitude = np.flatnonzero(variances), amplitude
        self.inverse_length_scales = np.sqrt(variances[self.active_features] / amplitude)[:, None]
        inputs, starts, counts = np.unique(
            input_indices[self.active_features], return_index=True, return_counts=True
        )
        # By input, its rows among the coordinates.
        self.input_slices = {
            int(i): slice(start, start + count)
            for i, start, count in zip(inputs, starts, counts, strict=True)
        }
        self.training_coordinates = self.compute_coordinates(features)
        # One column per term: the training rows, and then the random features.
        self.centers = self.training_coordinates

    def compute_coordinates(self, features: Matrix) -> Matrix:
        """Return z, of shape (active features, points)."""
        return features[self.active_features] * self.inverse_length_scales

    @abstractmethod
    def compute_gram(self) -> Matrix:
        """Return the covariance of the training rows."""

    @abstractmethod
    def compute_diagonal(self, coordinates: Matrix) -> Vector:
        """Return k(z, z) for each column z of `coordinates`."""

    @abstractmethod
    def compute_gradient_terms(self, precision: Matrix, alpha: Vector) -> Matrix:
        """Return the gradient terms of each log variance, of shape (2, active features)."""

    @abstractmethod
    def add_random_features(self, rng: np.random.Generator) -> Vector:
        """Append random features to the terms, and return the standard deviations of their weights."""

    @abstractmethod
    def compute_state(self, coordinates: Matrix) -> Matrix:
        """Return the state of the points `coordinates`, of shape (points, terms)."""

    @abstractmethod
    def update_state(self, state: Matrix, old: Matrix, new: Matrix, inputs: Iterable[int]) -> Matrix:
        """Return the state after `inputs` change from the coordinates `old` to `new`."""

    @abstractmethod
    def compute_terms(self, state: Matrix) -> Matrix:
        """Return the values of the terms, of shape (points, terms)."""

    def compute_main_effects(self, weights: Matrix) -> tuple[Vector, Matrix]:
        """Return the constant and the active features' coefficients to subtract from a sum of terms.

        `weights` has the shape (terms, functions).
        """
        return np.zeros(weights.shape[1]), np.zeros((len(self.active_features), weights.shape[1]))


class AnovaKernel(FeatureKernel):
    """k = amplitude · (Π(1 + zᵢ·zᵢ') - 1 - Σ zᵢ·zᵢ') over inputs i: every interaction, and no main effect.

    Durrande, Ginsbourger, Roustant and Carraro, "ANOVA kernels and RKHS of zero mean functions for
    model-based sensitivity analysis", Journal of Multivariate Analysis 115, 2013.
    """

    @cached_property
    def _training_product(self) -> Matrix:
        return self._multiply_factors(self.training_coordinates, self.training_coordinates)

    def _multiply_factors(self, coordinates: Matrix, centers: Matrix) -> Matrix:
        product = np.ones((coordinates.shape[1], centers.shape[1]))
        for input_index in self.input_slices:
            product *= self._compute_factor(coordinates, centers, input_index)
        return product

    def _compute_factor(self, coordinates: Matrix, centers: Matrix, input_index: int) -> Matrix:
        rows = self.input_slices[input_index]
        # Copied, because BLAS's symmetric product is the slower one for so few features.
        factor = coordinates[rows].T.copy() @ centers[rows]
        factor += 1
        return factor

    def compute_gram(self) -> Matrix:
        z = self.training_coordinates
        return self.amplitude * (self._training_product - 1 - z.T @ z)

    def compute_diagonal(self, coordinates: Matrix) -> Vector:
        squares = np.array(
            [dot_columns(coordinates[rows], coordinates[rows]) for rows in self.input_slices.values()]
        )
        squares = squares.reshape(-1, coordinates.shape[1])
        return self.amplitude * ((1 + squares).prod(axis=0) - 1 - squares.sum(axis=0))

    def compute_gradient_terms(self, precision: Matrix, alpha: Vector) -> Matrix:
        # For a feature z of input i, D = amplitude · zzᵀ ∘ (the other inputs' factors - 1).
        z = self.training_coordinates
        weighted = z * alpha
        terms = -np.array([((z @ precision) * z).sum(axis=1), weighted.sum(axis=1) ** 2])
        for input_index, rows in self.input_slices.items():
            other_factors = self._compute_factor(z, z, input_index)
            np.divide(self._training_product, other_factors, out=other_factors)
            terms[1, rows] += ((weighted[rows] @ other_factors) * weighted[rows]).sum(axis=1)
            other_factors *= precision
            terms[0, rows] += ((z[rows] @ other_factors) * z[rows]).sum(axis=1)
        return self.amplitude * terms

    def add_random_features(self, rng: np.random.Generator) -> Vector:
        # A product of independent random univariate functions has exactly this covariance.
        count = SETTINGS.random_feature_count
        signs = rng.choice([-1.0, 1.0], (len(self.active_features), count))
        self.centers = np.hstack([self.training_coordinates, signs])
        return np.full(count, np.sqrt(self.amplitude / count))

    def compute_state(self, coordinates: Matrix) -> Matrix:
        return self._multiply_factors(coordinates, self.centers)

    def update_state(self, state: Matrix, old: Matrix, new: Matrix, inputs: Iterable[int]) -> Matrix:
        for input_index in inputs:
            ratio = self._compute_factor(new, self.centers, input_index)
            ratio /= self._compute_factor(old, self.centers, input_index)
            state = np.multiply(ratio, state, out=ratio)
        return state

    def compute_terms(self, state: Matrix) -> Matrix:
        return state

    def compute_main_effects(self, weights: Matrix) -> tuple[Vector, Matrix]:
        return weights.sum(axis=0), self.inverse_length_scales * (self.centers @ weights)


class MaternKernel(FeatureKernel):
    """k = amplitude · (m(r) + 0.05 m(4r)), with r = |z - z'| and the Matérn 3/2 form m(r) = (1 + r) exp(-r).

    The short-range component follows the local, high-dimensional structure of real simulators. The state
    holds the squared distances to the training rows, and then the random features' phases.
    """

    @property
    def gradient_variance(self) -> float:
        """The variance of a function's derivative by a feature, per unit of that feature's variance."""
        return 1 + SETTINGS.short_range_share * SHORT_RANGE_RATE**2

    @cached_property
    def _training_distances(self) -> Matrix:
        z = self.training_coordinates
        return np.sqrt(abs(self._multiply_centers(_augment_coordinates(z), slice(None), z)))

    @cached_property
    def _radial_derivatives(self) -> Matrix:
        """-k'(r) / (amplitude · r) between the training rows."""
        decay = np.exp(-self._training_distances)
        return decay + SETTINGS.short_range_share * SHORT_RANGE_RATE**2 * _compute_short_decay(decay)

    def _multiply_centers(self, augmented: Matrix, rows: slice, centers: Matrix) -> Matrix:
        """Return the part of the state that the coordinates `rows` contribute, as one matrix product."""
        row_count = self.training_coordinates.shape[1]
        right = np.zeros((len(augmented), centers.shape[1]))
        right[0, :row_count] = (self.training_coordinates[rows] ** 2).sum(axis=0)
        right[1, :row_count] = 1
        right[2:] = centers[rows]
        return augmented.T @ right

    @staticmethod
    def _compute_correlations(distances: Matrix) -> Matrix:
        share = SETTINGS.short_range_share
        long_range = np.exp(-distances)
        short_range = _compute_short_decay(long_range)
        short_range *= share + share * SHORT_RANGE_RATE * distances
        long_range *= 1 + distances
        return np.add(long_range, short_range, out=long_range)

    def compute_gram(self) -> Matrix:
        return self.amplitude * self._compute_correlations(self._training_distances)

    def compute_diagonal(self, coordinates: Matrix) -> Vector:
        return np.full(coordinates.shape[1], self.amplitude * (1 + SETTINGS.short_range_share))

    def compute_gradient_terms(self, precision: Matrix, alpha: Vector) -> Matrix:
        return (self.compute_coordinate_terms(precision, alpha) * self.training_coordinates).sum(axis=2)

    def compute_coordinate_terms(self, precision: Matrix, alpha: Vector) -> Matrix:
        """Return half the gradient terms of each training coordinate, of shape (2, active features, rows)."""
        z, derivatives = self.training_coordinates, self._radial_derivatives
        matrices = derivatives * precision, derivatives * np.outer(alpha, alpha)
        return self.amplitude * np.array([z @ matrix - z * matrix.sum(axis=1) for matrix in matrices])

    def compute_mean_gradient_moments(self, row_count: int) -> tuple[Matrix, Vector]:
        """Return the prior moments of the mean derivative by each feature over the first `row_count` rows.

        They are its covariances with the rows, of shape (active features, rows), and its variances.
        """
        z, scales = self.training_coordinates, self.inverse_length_scales
        derivatives = self._radial_derivatives[:row_count]
        covariances = z * derivatives.mean(axis=0) - z[:, :row_count] @ derivatives / row_count
        z, distances = z[:, :row_count], self._training_distances[:row_count, :row_count]
        decay = np.exp(-distances)
        curvatures = decay + SETTINGS.short_range_share * SHORT_RANGE_RATE**3 * _compute_short_decay(decay)
        curvatures /= distances + 1e-9
        np.fill_diagonal(curvatures, 0)
        # The mean over pairs of rows of curvature · (z - z')².
        corrections = 2 * (z**2 @ curvatures.sum(axis=1) - ((z @ curvatures) * z).sum(axis=1)) / row_count**2
        variances = scales[:, 0] ** 2 * (derivatives[:, :row_count].mean() - corrections)
        return self.amplitude * scales * covariances, self.amplitude * variances

    def add_random_features(self, rng: np.random.Generator) -> Vector:
        # Rahimi and Recht, "Random features for large-scale kernel machines", NIPS 2007. The spectral
        # density is Student's t with 3 degrees of freedom. Half of the features serve each range.
        count = SETTINGS.random_feature_count
        is_short_range = np.arange(count) % 2 == 1
        # The rows determine the low frequencies, so stratified importance sampling favours the tail.
        strata = (np.arange(count) + 0.5) / count
        quantiles, weights = strata**2, 2 * strata
        rates = np.where(is_short_range, SHORT_RANGE_RATE, 1) / np.sqrt(2 * gammaincinv(1.5, quantiles))
        frequencies = rates * rng.normal(size=(count, len(self.active_features))).T
        self.centers = np.hstack([self.training_coordinates, frequencies / 2])
        self._phases = rng.uniform(0, 2 * np.pi, count)
        shares = np.where(is_short_range, SETTINGS.short_range_share, 1)
        return np.sqrt(4 * self.amplitude / count * weights * shares)

    def compute_state(self, coordinates: Matrix) -> Matrix:
        return self._multiply_centers(_augment_coordinates(coordinates), slice(None), self.centers)

    def update_state(self, state: Matrix, old: Matrix, new: Matrix, inputs: Iterable[int]) -> Matrix:
        for input_index in inputs:
            rows = self.input_slices[input_index]
            difference = _augment_coordinates(new[rows]) - _augment_coordinates(old[rows])
            change = self._multiply_centers(difference, rows, self.centers)
            state = np.add(change, state, out=change)
        return state

    def compute_terms(self, state: Matrix) -> Matrix:
        row_count = self.training_coordinates.shape[1]
        correlations = self._compute_correlations(np.sqrt(abs(state[:, :row_count])))
        if state.shape[1] == row_count:
            return correlations
        # Single precision is several times faster, and sufficient for a random feature.
        return np.hstack([correlations, np.cos((state[:, row_count:] + self._phases).astype(np.float32))])


def _augment_coordinates(z: Matrix) -> Matrix:
    """Return the rows (1, |z|², -2z), whose product with (|z'|², 1, z') is |z - z'|²."""
    return np.vstack([np.ones(z.shape[1]), (z**2).sum(axis=0), -2 * z])


def _compute_short_decay(decay: Matrix) -> Matrix:
    """Return exp(-4r) from `decay` = exp(-r). Two squarings are faster than an exponential."""
    return np.square(np.square(decay))
