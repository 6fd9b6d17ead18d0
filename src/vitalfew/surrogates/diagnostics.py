"""Residual diagnostics: checking a surrogate against every row, including those it was not fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from vitalfew.data.scaling import standardize_column
from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.outlier_regions import OutlierRegionModel, compute_rank_intervals
from vitalfew.surrogates.ridge import RidgeFit
from vitalfew.surrogates.sobol import build_pick_freeze_function, estimate_total_variance
from vitalfew.utils.arrays import Matrix, Vector

# The upper quartile of a standard normal variable's absolute value: Φ⁻¹(7/8).
NORMAL_ABSOLUTE_QUARTILE = 1.15


@dataclass(frozen=True)
class DiagnosticSettings:
    # The robust z-score of an outlier. Normal noise exceeds it once in 10¹⁰ rows.
    min_outlier_z: float = 6.5
    # Outliers are reported if they have this share of the output's variance, or if they are extreme.
    min_variance_share: float = 2e-3
    # The robust z-score of an extreme outlier.
    min_extreme_z: float = 25.0
    # The share of the squared error that extreme outliers have.
    min_extreme_error_share: float = 0.85
    # Errors under this fraction of the output's standard deviation are the fit's numerical error.
    negligible_error: float = 3e-3
    # In a large table, the random rows at which the surrogate is checked.
    random_row_count: int = 4_000
    # In a large table, the rows with the largest linear-regression residuals, at which it is also checked.
    suspect_row_count: int = 2_000
    # More outliers than this are split into tiers by magnitude, since they may have several causes.
    max_single_tier_outliers: int = 12
    # The ratio of magnitudes within a tier.
    tier_ratio: float = 4.0
    # The most tiers.
    max_tiers: int = 3
    # The rows at which the inputs' effects are estimated.
    probe_row_count: int = 128
    # An input with a smaller share of the variance appears inactive.
    max_inactive_share: float = 0.02
    # The probability at which an input is a suspected cause of outliers.
    min_cause_probability: float = 0.2
    # The last row of a range suggests a singularity if its residual has this robust z-score.
    min_boundary_z: float = 5.0
    # That residual must also be this many times any other.
    min_boundary_residual_ratio: float = 1.4
    # The end of the range must lie within this many of the input's standard deviations from that row.
    max_boundary_distance: float = 0.5


SETTINGS = DiagnosticSettings()


def find_residual_outliers(
    model: Surrogate, x: Matrix, y: Vector, excluded_rows: tuple[Matrix, Vector] | None
) -> list[OutlierRegionModel]:
    """Return the rows with outlying held-out residuals, as one model for each tier of magnitude.

    `excluded_rows` holds the inputs and outputs of rows that preprocessing removed, with NaN for a missing
    input. Their indices follow those of `x`.
    """
    rows, probabilities = _select_checked_rows(model, x, y)
    points, values, std = x[rows], y[rows], standardize_column(y)[2]
    estimate_effects = cache(partial(_estimate_effects, model, x, std))
    if excluded_rows and len(excluded_rows[1]):
        excluded_x, excluded_y = excluded_rows
        # A row can be predicted without an input only if that input appears inactive.
        is_missing, is_active = np.isnan(excluded_x), estimate_effects()[1] > SETTINGS.max_inactive_share
        usable = np.flatnonzero(~(is_missing & is_active).any(axis=1))
        medians = np.quantile(x[: SETTINGS.random_row_count], 0.5, axis=0, method="lower")
        points = np.vstack([points, np.where(is_missing, medians, excluded_x)[usable]])
        values, rows = np.r_[values, excluded_y[usable]], np.r_[rows, len(y) + usable]
        probabilities = np.r_[probabilities, np.full(len(usable), 1 / len(y))]

    unseen_points = points[len(model.held_out_rows) :]
    predictions = np.r_[
        model.held_out_predictions, model.predict(unseen_points) if len(unseen_points) else ()
    ]
    errors = (values - predictions) / std
    # Errors that grow with the output, as a power law's do, are not outliers.
    relative_errors = errors / model.compute_error_scale(predictions)
    z_scores = np.minimum(
        _compute_robust_z(errors, probabilities), _compute_robust_z(relative_errors, probabilities)
    )
    is_outlier = (z_scores > SETTINGS.min_outlier_z) & (abs(errors) > SETTINGS.negligible_error)
    # The output's standard deviation without the outliers, as a fraction of `std`.
    cleaned = np.where(is_outlier, predictions, values) / std
    inlier_scale = max(float(np.cov(cleaned, aweights=probabilities)) ** 0.5, SETTINGS.negligible_error)

    squares, outlier_models = probabilities * errors**2, []
    for tier in _split_into_tiers(np.flatnonzero(is_outlier), abs(errors[is_outlier])):
        is_extreme = (
            z_scores[tier].max() > SETTINGS.min_extreme_z
            and squares[tier].sum() > SETTINGS.min_extreme_error_share * squares.sum()
        )
        if not is_extreme and squares[tier].sum() <= SETTINGS.min_variance_share:
            continue
        training_errors = np.where(rows[tier] < len(y), values[tier] - model.predict(points[tier]), 0) / std
        slopes, importance = estimate_effects()
        outlier_models.append(
            OutlierRegionModel(
                rows=rows[tier],
                residuals=errors[tier] / inlier_scale,
                training_residuals=training_errors / inlier_scale,
                probabilities=probabilities[tier],
                rank_intervals=compute_rank_intervals(x, points[tier]),
                linear_effects=slopes[:, None] * points[tier].T / inlier_scale,
                importance=importance,
                inlier_std=std * inlier_scale,
                is_extreme=bool(is_extreme),
            )
        )
    return outlier_models


def find_suspected_singular_inputs(
    model: Surrogate,
    x: Matrix,
    y: Vector,
    marginals: Sequence[Marginal],
    outlier_models: list[OutlierRegionModel],
) -> list[int]:
    """Return the inputs that appear inactive, but may have a peak or a pole that the rows barely sample."""
    std = standardize_column(y)[2]
    is_suspected = _detect_boundary_jumps(model, x, y, marginals, std)
    for outliers in outlier_models:
        if outliers.is_extreme:
            is_suspected |= outliers.cause_probabilities > SETTINGS.min_cause_probability
    if not is_suspected.any():
        return []
    max_share = SETTINGS.max_inactive_share + sum(outliers.variance_share for outliers in outlier_models)
    return np.flatnonzero(is_suspected & (_estimate_effects(model, x, std)[1] < max_share)).tolist()


def _detect_boundary_jumps(
    model: Surrogate, x: Matrix, y: Vector, marginals: Sequence[Marginal], std: float
) -> Vector:
    """Return, for each input, whether it is continuous and the output jumps at its first or last row."""
    errors = np.zeros(len(y))
    errors[model.held_out_rows] = abs(y[model.held_out_rows] - model.held_out_predictions) / std
    upper_quartile = float(np.quantile(errors[model.held_out_rows], 0.75))
    min_jump = max(
        SETTINGS.min_boundary_z * upper_quartile / NORMAL_ABSOLUTE_QUARTILE, SETTINGS.negligible_error
    )
    second_largest = np.partition(errors, -2)[-2]
    is_unpredicted = errors > max(min_jump, SETTINGS.min_boundary_residual_ratio * second_largest)
    inputs, order = np.arange(x.shape[1]), np.argsort(x, axis=0)
    bounds = np.array([marginal.quantile(np.array([0.0, 1.0])) for marginal in marginals]).T
    has_jump = np.zeros(len(inputs), bool)
    for bound, (last_rows, neighbor_rows) in zip(bounds, (order[:2], order[:-3:-1]), strict=True):
        # The fit may instead have followed the jump, which is then most of that input's effect.
        at_last, at_neighbor, at_median = (
            model.predict(np.where(np.eye(len(inputs), dtype=bool), x[rows, inputs], x[last_rows])) / std
            for rows in (last_rows, neighbor_rows, order[len(x) // 2])
        )
        is_fitted_jump = abs(at_last - at_neighbor) > np.maximum(abs(at_neighbor - at_median), min_jump)
        is_near_bound = abs(bound - x[last_rows, inputs]) < SETTINGS.max_boundary_distance
        has_jump |= (is_unpredicted[last_rows] | is_fitted_jump) & is_near_bound
    return has_jump & [marginal.levels is None for marginal in marginals]


def _estimate_effects(model: Surrogate, x: Matrix, std: float) -> tuple[Vector, Vector]:
    """Return each input's mean slope in units of `std`, and its approximate share of the variance."""
    probes = x[: SETTINGS.probe_row_count]
    partners = np.roll(probes, len(probes) // 2, axis=0)
    original, *swapped = build_pick_freeze_function(model.predict)(
        probes, partners, [(), *((i,) for i in range(x.shape[1]))]
    )
    changes, steps = (np.vstack(swapped) - original) / std, (partners - probes).T
    slopes = (changes * steps).sum(axis=1) / np.maximum(np.square(steps).sum(axis=1), 1e-300)
    importance = estimate_total_variance(changes).mean(axis=1)
    return slopes, importance / (importance.sum() or 1)


def _select_checked_rows(model: Surrogate, x: Matrix, y: Vector) -> tuple[Vector, Vector]:
    """Return the held-out rows followed by other rows to check, and the probability that each represents.

    An outlier too rare for a few thousand random rows has 1% of the variance only if it is several standard
    deviations in size. So it is among the largest residuals of a linear regression.
    """
    random_count, suspect_count = SETTINGS.random_row_count, SETTINGS.suspect_row_count
    is_remaining = np.ones(len(y), bool)
    is_remaining[model.held_out_rows] = False
    if is_remaining.sum() <= random_count + suspect_count:
        return np.r_[model.held_out_rows, np.flatnonzero(is_remaining)], np.full(len(y), 1 / len(y))
    y = standardize_column(y)[0]
    linear_fit = RidgeFit.from_terms(x[:random_count], y[:random_count])
    residuals = np.where(is_remaining, abs(y - linear_fit.predict(x)), 0)
    suspect_rows = np.sort(np.argpartition(residuals, -suspect_count)[-suspect_count:])
    is_remaining[suspect_rows] = False
    random_rows = np.flatnonzero(is_remaining)[-random_count:]
    rows = np.r_[model.held_out_rows, suspect_rows, random_rows]
    probabilities = np.full(len(rows), 1 / len(y))
    probabilities[-len(random_rows) :] *= is_remaining.sum() / len(random_rows)
    return rows, probabilities


def _compute_robust_z(errors: Vector, probabilities: Vector) -> Vector:
    """Return |errors| over the standard deviation of a normal distribution with the same upper quartile."""
    quartile = np.quantile(abs(errors), 0.75, weights=probabilities, method="inverted_cdf")
    return abs(errors) / (quartile / NORMAL_ABSOLUTE_QUARTILE + 1e-300)


def _split_into_tiers(indices: Vector, magnitudes: Vector) -> list[Vector]:
    if len(indices) <= SETTINGS.max_single_tier_outliers:
        return [indices] if len(indices) else []
    tiers = np.log(magnitudes.max() / magnitudes) // np.log(SETTINGS.tier_ratio)
    tiers = np.minimum(tiers, SETTINGS.max_tiers - 1)
    return [indices[tiers == tier] for tier in np.unique(tiers)]
