"""The analysis of a fit's residuals: the noise's size and autocorrelation, and whether noise explains them.

Autocorrelation along a curve is modelled as AR(1). A fit absorbs the slowest part of such noise, so its
coefficient is inferred by restricted maximum likelihood, and averaged over its posterior.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import matmul_toeplitz
from scipy.special import chdtrc, ndtr, softmax

from vitalfew.optimize.models.residuals import STATED_NOISE_GROUP, Residuals
from vitalfew.problem.calibration_data import MIN_MEASUREMENTS_FOR_NOISE
from vitalfew.utils.arrays import Matrix, Vector

# The grid of AR(1) coefficients.
COEFFICIENTS = np.tanh(np.linspace(0, 3, 25))


@dataclass(frozen=True)
class ResidualAnalysisSettings:
    # The probability that noise alone is reported as a misfit.
    false_alarm_rate: float = 0.005
    # The likelihood-ratio statistic of a one-sided test of autocorrelation at 5%.
    min_likelihood_ratio: float = 2.71
    # The prior probability of independent errors.
    independence_prior: float = 0.7
    min_degrees_of_freedom: int = 5
    # Residuals under these shares of the stated noise, or of the measurements' variation, are numerical
    # error.
    negligible_noise_share: float = 0.03
    negligible_variation_share: float = 1e-3
    # A fit that leaves more than this share of the measurements' variance is poor.
    max_unexplained_share: float = 0.5
    # The largest lag in the whiteness test.
    max_lag: int = 4


SETTINGS = ResidualAnalysisSettings()


def compute_autocorrelation(values: Vector, lag: int = 1) -> float:
    return float(values[lag:] @ values[:-lag] / (values @ values + 1e-300))


@dataclass(frozen=True, eq=False)
class OutputNoise:
    """The errors of one output, in units of their standard deviation."""

    # Orthonormal directions that the fit can move along, and the errors' variance along each.
    directions: Matrix
    variances: Vector
    # The variance along any other direction is taken as the maximum of those.
    max_variance: float
    is_explained: bool

    def whiten_rows(self, values: Matrix) -> Matrix:
        """Least squares on whitened rows has the sandwich covariance of least squares on the given rows."""
        factors = self.variances**-0.5 - self.max_variance**-0.5
        return values / self.max_variance**0.5 + (self.directions * factors) @ (self.directions.T @ values)


def analyze_output(
    errors: Vector,
    jacobian: Matrix,
    degrees_of_freedom: float,
    variation: float,
    output_count: int,
    *,
    is_stated: bool,
) -> OutputNoise:
    """Test whether noise explains one output's residuals, and return their covariance.

    `errors`, `jacobian` and the measurements' `variation` are in units of the noise, which `is_stated` or
    estimated. The false alarm rate is divided among `output_count` outputs.
    """
    count, mean_square = len(errors), float(np.mean(errors**2))
    basis, singular_values, _ = np.linalg.svd(jacobian, full_matrices=False)
    basis = basis[:, singular_values > 1]
    negligible_std = SETTINGS.negligible_noise_share if is_stated else 1e-6
    autocovariance = _estimate_autocovariance(errors, basis, negligible_std, is_stated=is_stated)
    if is_stated and autocovariance is None:
        p_value = chdtrc(max(degrees_of_freedom, 1), count * mean_square)
    elif is_stated and autocovariance is not None:
        # Satterthwaite's approximation: correlated squares average as fewer independent ones do.
        effective_count = count / (2 * np.sum((1 - np.arange(count) / count) * autocovariance**2) - 1)
        p_value = chdtrc(effective_count, effective_count * mean_square)
    elif (
        count >= MIN_MEASUREMENTS_FOR_NOISE
        and mean_square > (SETTINGS.negligible_variation_share * variation) ** 2
    ):
        p_value = _test_whiteness(errors)
    else:
        p_value = 1.0
    is_explained, min_variance = bool(p_value >= SETTINGS.false_alarm_rate / output_count), 1.0
    if not is_explained:
        # A misfit counts as noise, and as it is autocorrelated, fewer of its points are independent.
        coefficient = min(max(compute_autocorrelation(errors), 0), 1 - 2 / (count + 1))
        min_variance = max(mean_square * (1 + coefficient) / (1 - coefficient), 1)
    if autocovariance is None or not basis.size:
        return OutputNoise(basis[:, :0], np.zeros(0), min_variance, is_explained)
    variances, rotation = np.linalg.eigh(basis.T @ matmul_toeplitz(autocovariance, basis))
    variances = variances.clip(min_variance)
    return OutputNoise(basis @ rotation, variances, variances.max(), is_explained)


def _test_whiteness(errors: Vector) -> float:
    """Return the p-value of positive autocorrelation at lag 1, or of any at the first lags, by Bonferroni."""
    lags = range(1, SETTINGS.max_lag + 1)
    z_scores = np.array([compute_autocorrelation(errors, lag) for lag in lags]) * np.sqrt(len(errors))
    return float(min(ndtr(-z_scores[0]) / 0.8, 2 * SETTINGS.max_lag * ndtr(-abs(z_scores).max()) / 0.2))


def _estimate_autocovariance(
    errors: Vector, basis: Matrix, negligible_std: float, *, is_stated: bool
) -> Vector | None:
    """Return the autocovariance by lag, given that the fit absorbed the errors along `basis`.

    Return None if the errors may be independent.
    """
    count, degrees_of_freedom = len(errors), len(errors) - basis.shape[1]
    errors = errors - basis @ (basis.T @ errors)
    if (
        count < MIN_MEASUREMENTS_FOR_NOISE
        or degrees_of_freedom < SETTINGS.min_degrees_of_freedom
        or np.mean(errors**2) < negligible_std**2
    ):
        return None
    columns, squares, log_determinants = np.column_stack([basis, errors]), [], []
    for coefficient in COEFFICIENTS:
        innovations = (columns[1:] - coefficient * columns[:-1]) / np.sqrt(1 - coefficient**2)
        diagonal = np.linalg.qr(np.vstack([columns[:1], innovations]), mode="r").diagonal() ** 2
        squares.append(diagonal[-1])
        log_determinants.append((count - 1) * np.log(1 - coefficient**2) + np.log(diagonal[:-1]).sum())
    # Correlation is tested with a free variance, as a stated noise that is too large would also imply it.
    deviances = np.add(log_determinants, degrees_of_freedom * np.log(squares))
    if deviances[0] - deviances.min() < SETTINGS.min_likelihood_ratio:
        return None
    # The rest of the prior is uniform in the coefficient.
    prior = (1 - SETTINGS.independence_prior) * (1 - COEFFICIENTS**2) / np.sum(1 - COEFFICIENTS**2)
    prior[0] += SETTINGS.independence_prior
    variances = np.ones(len(COEFFICIENTS)) if is_stated else np.divide(squares, degrees_of_freedom - 2)
    deviances = np.add(log_determinants, squares) if is_stated else deviances
    weights = softmax(np.log(prior) - deviances / 2)
    return (weights * variances) @ COEFFICIENTS[:, None] ** np.arange(count)


def find_poorly_fitted(residuals: Residuals, errors: Vector, unexplained: list[int]) -> list[int]:
    """Return the indices of the outputs of which a fit with these `errors` explains little.

    An `unexplained` misfit is compared with the measurements' variation. Errors that pass for noise of
    unknown size are compared with the measurements themselves, as a constant may be the right curve.
    """
    counts = np.bincount(residuals.output_indices)
    variation_shares = np.bincount(residuals.output_indices, (errors / residuals.variations) ** 2) / counts
    magnitude_shares = np.bincount(residuals.output_indices, (errors / residuals.magnitudes) ** 2) / counts
    if (residuals.noise_groups != STATED_NOISE_GROUP).all() and (
        magnitude_shares > SETTINGS.max_unexplained_share
    ).all():
        return list(range(len(counts)))
    return [index for index in unexplained if variation_shares[index] > SETTINGS.max_unexplained_share]
