"""Exact Gaussian-process inference, which every GP family shares.

For training targets t with the covariance K = LLᵀ, noise included, let α = K⁻¹t. A test point that has the
prior variance k** and the covariances k with the training rows then has

    mean = kᵀα,    variance = k** - kᵀK⁻¹k,

and training row i has the leave-one-out residual αᵢ / K⁻¹ᵢᵢ, of variance 1 / K⁻¹ᵢᵢ.

Rasmussen and Williams, "Gaussian Processes for Machine Learning", MIT Press, 2006, chapters 2 and 5.
"""

from functools import cached_property

import numpy as np
from scipy.linalg.blas import dtrmm
from scipy.linalg.lapack import dpotrf, dpotri, dtrtri, dtrtrs

from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import RunError

# A noise variance of 1e-12 of the prior variance exceeds that variance after this many tenfold increases.
MAX_JITTER_INCREASES = 12


class Posterior:
    """A zero-mean GP, conditioned on training rows. Call `set_targets` before reading `alpha`.

    Parameters
    ----------
    covariance : ndarray of shape (rows, rows)
        The prior covariance of the rows, with any noise that differs between rows on its diagonal.
    noise_variance : float
        Added to the diagonal.

    Attributes
    ----------
    factor : ndarray of shape (rows, rows)
        The lower Cholesky factor L.
    noise_variance : float
        The noise variance that was used. Rounding can leave a nearly singular covariance indefinite, and the
        noise variance is then increased, as jitter.
    targets, alpha : ndarray of shape (rows,)
        The training targets t, and K⁻¹t.

    Raises
    ------
    RunError
        If no jitter makes the covariance positive definite.
    """

    targets: Vector
    alpha: Vector

    def __init__(self, covariance: Matrix, noise_variance: float) -> None:
        for increase_count in range(MAX_JITTER_INCREASES + 1):
            self.noise_variance = noise_variance * 10**increase_count
            noisy_covariance = covariance.copy()
            add_to_diagonal(noisy_covariance, self.noise_variance)
            # The transpose is in Fortran order, so LAPACK factorizes it in place.
            self.factor, error_code = dpotrf(noisy_covariance.T, lower=True, overwrite_a=True)
            if not error_code:
                return
        raise RunError(
            f"The Gaussian process's covariance of {len(covariance)} rows is not positive definite, even "
            f"with {self.noise_variance:.3g} added to its diagonal, which is more than rounding explains. "
            "Check the inputs for extreme values."
        )

    @cached_property
    def precision(self) -> Matrix:
        """K⁻¹."""
        lower = dpotri(self.factor, lower=True)[0]
        precision = np.add(lower, lower.T, order="C")
        np.fill_diagonal(precision, lower.diagonal())
        return precision

    @cached_property
    def log_determinant(self) -> float:
        """log det K."""
        return 2 * np.log(self.factor.diagonal()).sum()

    @cached_property
    def _inverse_factor(self) -> Matrix:
        return dtrtri(self.factor, lower=True)[0]

    def set_targets(self, targets: Vector) -> None:
        self.targets, self.alpha = targets, self.precision @ targets

    def whiten_values(self, values: Matrix) -> Matrix:
        """Return L⁻¹ `values`, for `values` of shape (rows, columns)."""
        return dtrtrs(self.factor, values, lower=True)[0]

    def solve_covariance(self, values: Matrix) -> Matrix:
        """Return K⁻¹ `values`. For an ill-conditioned K, this is more accurate than `precision`."""
        return dtrtrs(self.factor, self.whiten_values(values), lower=True, trans=True)[0]

    def compute_information(self, regressors: Matrix) -> Vector:
        """Return φᵀK⁻¹φ for each row φ of `regressors`: the Fisher information on its coefficient."""
        return dot_rows(regressors @ self.precision, regressors)

    def predict_variances(self, cross_covariances: Matrix, prior_variances: Vector) -> Vector:
        """Return k** - kᵀK⁻¹k for each row k of `cross_covariances`, which is overwritten."""
        whitened = dtrmm(1.0, self._inverse_factor, cross_covariances.T, lower=True, overwrite_b=True)
        return np.maximum(prior_variances - dot_columns(whitened, whitened), 0)

    def extend_precision(
        self, cross_covariances: Matrix, covariance: Matrix, noise_variance: float
    ) -> Matrix:
        """Return K⁻¹ of the training rows followed by new rows, by block inversion.

        `cross_covariances` has the shape (rows, new rows). `covariance` and `noise_variance` are those of
        the new rows.
        """
        solved = self.precision @ cross_covariances
        eigenvalues, eigenvectors = np.linalg.eigh(covariance - cross_covariances.T @ solved)
        corner = eigenvectors / (eigenvalues.clip(0) + noise_variance + 1e-10) @ eigenvectors.T
        side = -solved @ corner
        return np.block([[self.precision - side @ solved.T, side], [side.T, corner]])

    @property
    def loo_residuals(self) -> Vector:
        return self.alpha / self.precision.diagonal()

    @property
    def loo_variances(self) -> Vector:
        return 1 / self.precision.diagonal()

    @property
    def squared_z_scores(self) -> Vector:
        """Each row's squared leave-one-out residual, over its variance."""
        return self.alpha**2 / self.precision.diagonal()


def add_to_diagonal(matrix: Matrix, values: Vector | float) -> None:
    diagonal_view = np.einsum("ii->i", matrix)
    diagonal_view += values


def dot_rows(first: Matrix, second: Matrix) -> Vector:
    return np.einsum("ij,ij->i", first, second)


def dot_columns(first: Matrix, second: Matrix) -> Vector:
    return np.einsum("ij,ij->j", first, second)
