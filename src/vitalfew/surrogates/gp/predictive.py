"""The predictive distribution of one GP, and the calibration of its intervals.

The posterior variance gives an interval only its shape. Its scale comes from the z-scores of held-out rows.
Bachoc, "Cross validation and maximum likelihood estimations of hyper-parameters of Gaussian processes with
model misspecification", Computational Statistics & Data Analysis 66, 2013.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from vitalfew.surrogates.gp.feature_model import FeaturePosterior
from vitalfew.surrogates.gp.input_warping import WarpedBasis
from vitalfew.surrogates.gp.warped_ard import WarpedArdGP
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.parallel import map_parallel


@dataclass(frozen=True)
class CalibrationSettings:
    # The folds of the cross-validation that repeats the hyperparameter fit.
    fold_count: int = 10
    # Folds are fitted until they have held out this many rows.
    min_test_rows: int = 200
    # A standard deviation over a mean absolute value. It is 1.25 for normal errors; real tails are heavier.
    std_per_mean_absolute: float = 1.3
    # The weight of the folds' z-scores, which are unbiased but noisy, against the leave-one-out ones.
    fold_weight: float = 0.4
    # The largest inflation of leave-one-out z-scores that no folds check.
    max_loo_inflation: float = 2.0


SETTINGS = CalibrationSettings()


class PredictiveDistribution:
    def __init__(self, posterior: FeaturePosterior) -> None:
        self.posterior, kernel = posterior, posterior.kernel
        # A point's covariance with the rows is its regressors times these, plus amplitude · its kernel terms.
        self._regressor_weights = posterior.regressors * posterior.regressor_variances[:, None]
        constant, main_effects = kernel.compute_main_effects(kernel.amplitude * np.eye(len(posterior.y)))
        self._regressor_weights[0] -= constant
        self._regressor_weights[kernel.active_features] -= main_effects

    def predict(self, x: Matrix) -> tuple[Vector, Vector]:
        """Return the mean and the standard deviation of the transformed output at `x`, noise included."""
        posterior, params, kernel = self.posterior, self.posterior.params, self.posterior.kernel
        regressors = features = params.basis.evaluate(x)
        if len(params.terms):
            regressors = np.vstack([features, features[params.terms].prod(axis=1)])
        coordinates = kernel.compute_coordinates(features)
        covariances = kernel.compute_terms(kernel.compute_state(coordinates))
        covariances *= kernel.amplitude
        covariances += regressors.T @ self._regressor_weights
        prior_variances = kernel.compute_diagonal(coordinates)
        prior_variances += posterior.regressor_variances @ np.square(regressors)
        mean = covariances @ posterior.alpha
        variances = posterior.predict_variances(covariances, prior_variances)
        return mean, np.sqrt(variances + posterior.noise_variance)


def estimate_scale_by_loo(posterior: FeaturePosterior, loo_inflation: float) -> float:
    """Return the standard deviation of held-out z-scores, from the leave-one-out ones.

    Those are too small by about `loo_inflation`, since the hyperparameters were fitted to the same rows.
    """
    return min(loo_inflation, SETTINGS.max_loo_inflation) * _estimate_loo_std(posterior)


def estimate_scale_by_refitting(
    posterior: FeaturePosterior, loo_inflation: float, basis: WarpedBasis, x: Matrix
) -> float:
    """As `estimate_scale_by_loo` for a warped ARD GP on the rows `x`, combined with k-fold refits."""
    row_count, y, base_indices = posterior.design_row_count, posterior.y, posterior.base_indices
    fold_count = SETTINGS.fold_count
    if row_count < fold_count:
        return estimate_scale_by_loo(posterior, loo_inflation)

    def compute_fold_z_scores(fold: int) -> Vector:
        # A design row is held out with its perturbations.
        is_training = np.arange(row_count) % fold_count != fold
        rows, test_rows = np.r_[is_training, is_training[base_indices]], np.flatnonzero(~is_training)
        training_bases = (is_training.cumsum() - 1)[base_indices[is_training[base_indices]]]
        refitted = WarpedArdGP(basis, x[rows], y[rows], training_bases).posterior
        mean, std = PredictiveDistribution(refitted).predict(x[test_rows])
        return (refitted.transform.transform(y[test_rows]) - mean) / std

    folds = range(min(fold_count, ceil(fold_count * SETTINGS.min_test_rows / row_count)))
    fold_std = _estimate_std(np.concatenate(map_parallel(compute_fold_z_scores, folds, row_count)))
    loo_std = loo_inflation**2 * _estimate_loo_std(posterior)
    return SETTINGS.fold_weight * fold_std + (1 - SETTINGS.fold_weight) * loo_std


def _estimate_loo_std(posterior: FeaturePosterior) -> float:
    return _estimate_std(posterior.loo_residuals / np.sqrt(posterior.loo_variances))


def _estimate_std(z_scores: Vector) -> float:
    """By the mean absolute value, which is less sensitive to one outlier than the RMS."""
    return SETTINGS.std_per_mean_absolute * float(abs(z_scores).mean())
