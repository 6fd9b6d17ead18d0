"""Widening of score intervals for what the estimator cannot measure.

Some adjustments need a surrogate: those for residual outliers, suspected singularities, unsampled tails,
clustered rows and redundant inputs. Those for unsampled choices and for inputs that only move one at a time
apply to every technique.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from vitalfew.data.scaling import standardize_column
from vitalfew.sensitivity.coverage import build_uniform_marginals
from vitalfew.sensitivity.dependence import find_dependent_sets
from vitalfew.sensitivity.fitting import FittedOutput, FittedOutputGroup, UnsampledTails
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.technique import Estimate, normalize_indices
from vitalfew.sensitivity.uncertainty import DRAW_COUNT, RandomStream, create_rng
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.outlier_regions import OutlierRegionModel
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import format_count, format_list

# Computes each output's estimate from the surrogates of a group's components.
Estimator = Callable[[FittedOutputGroup], list[Estimate]]


@dataclass(frozen=True)
class IntervalSettings:
    # The probability of each tail outside a 95% interval.
    tail_probability: float = 0.025
    # The same for an adjustment that rests on few rows or on extrapolation.
    wide_tail_probability: float = 0.005
    # With this many outliers, a surrogate that interpolates them locates them as well as a box model does.
    equal_weight_outlier_count: int = 15
    # The posterior probability above which an input clearly causes outliers.
    clear_cause_probability: float = 0.75
    # Beside such a cause, an input with a lower probability than this gets none of their variance.
    max_cleared_probability: float = 0.025
    # A component's outliers are ignored in an output where their scale is below this many of its deviations.
    min_outlier_scale: float = 1e-2
    # Outliers or dependent inputs with less of the variance than this need no warning or test.
    min_notable_share: float = 0.02
    # If the tails beyond the rows multiply a surrogate's variance by more, the scores omit those tails.
    max_tail_variance_ratio: float = 5.0
    # The log likelihood that a dependent input must add. It is high, as the fit without it is not retuned.
    min_log_likelihood_ratio: float = 10.0
    # The standard deviation of the logarithm of an index that a surrogate extrapolates far from its rows.
    extrapolation_log_std: float = 0.4
    # An unsampled choice may differ from the others by this many standard deviations of the output.
    unsampled_effect_size: float = 10.0


SETTINGS = IntervalSettings()


def estimate_with_adjustments(
    output_group: FittedOutputGroup, index: str, estimator: Estimator
) -> list[Estimate]:
    """Run `estimator` on `output_group`, and apply each adjustment that needs a surrogate.

    `index` is the kind of index that `estimator` computes: "total", "main" or "shapley".
    """
    estimates, dataset = estimator(output_group), output_group.components[0]
    if dataset.unsampled_tails:
        estimates = _adjust_for_tails(output_group, dataset.unsampled_tails, estimates, estimator)
    if any(component.outlier_models for component in output_group.components):
        estimates = _adjust_for_outliers(output_group, index, estimates, estimator)
    singular_columns = [
        column for component in output_group.components for column in component.suspected_singular_inputs
    ]
    if singular_columns:
        # The unsampled part of a peak or a pole may hold as much variance as all that was sampled.
        estimates = [
            _allow_extra_variance(estimate, dataset, singular_columns, 1.0) for estimate in estimates
        ]
    if dataset.coverage.is_clustered:
        estimates = _adjust_for_clustering(output_group, estimates, estimator)
    if len(output_group.outputs) == 1:
        estimates = [_adjust_for_redundancy(dataset, estimates[0])]
    return estimates


def adjust_for_alternative_models(dataset: FittedOutput, estimate: Estimate, power: float = 1) -> Estimate:
    """Allow for outliers and aliased effects, in indices that scale as the total index to this `power`."""
    variance_shares = normalize_indices(np.maximum(_get_draws(estimate), 0) ** (1 / power))
    groups = dataset.singleton_groups
    for outliers in dataset.outlier_models:
        rng = create_rng(dataset.seed, RandomStream.OUTLIERS)
        draws = outliers.sample_indices(variance_shares, groups, outliers.residuals, "total", rng)
        estimate = _include_quantiles(estimate, draws**power, SETTINGS.wide_tail_probability)
    model_indices = dataset.surrogate.compute_alternative_indices(groups)
    if model_indices is not None:
        estimate = estimate.with_alternative_scores(
            *normalize_indices(model_indices[1:].mean(axis=1) ** power)
        )
    return estimate


def adjust_for_coverage(dataset: OutputDataset, estimate: Estimate) -> Estimate:
    """Allow for choices that no row has, and for interactions that no row could show."""
    for column, probability in dataset.coverage.unsampled_probabilities.items():
        variance = SETTINGS.unsampled_effect_size**2 * probability * (1 - probability)
        estimate = _allow_extra_variance(estimate, dataset, [column], variance).with_warning(
            f"Some choices of {dataset.names[column]} have no call, so it may matter more than it seems."
        )
    if not dataset.coverage.unpaired_columns:
        return estimate
    is_unpaired = dataset.find_groups_containing(dataset.coverage.unpaired_columns)
    interactions = {
        pair: share for pair, share in estimate.interactions.items() if not is_unpaired[list(pair)].all()
    }
    # An interaction of any size gives each of its two inputs up to half of the scores.
    estimate = estimate.with_alternative_scores(is_unpaired / 2, np.zeros(len(is_unpaired)))
    estimate = replace(estimate, interactions=interactions)
    return estimate.with_warning(f"These rows {describe_unpaired_inputs(dataset)}.")


def describe_unpaired_inputs(dataset: OutputDataset) -> str:
    """Return the predicate of a sentence about the rows, naming the inputs that only move one at a time."""
    names = format_list(dataset.names[column] for column in dataset.coverage.unpaired_columns)
    return f"cannot show interactions of {names}, which they move one at a time"


def _allow_extra_variance(
    estimate: Estimate, dataset: OutputDataset, columns: list[int], variance: float
) -> Estimate:
    """Allow for any one of `columns` to add `variance`, a multiple of the measured variance."""
    scores = normalize_indices(estimate.indices)
    total = scores.sum() + variance
    increased = scores + variance * dataset.find_groups_containing(columns)
    return estimate.with_alternative_scores(scores / total, increased / total)


def _include_quantiles(estimate: Estimate, draws: Matrix, tail_probability: float) -> Estimate:
    """Widen the intervals of `estimate` to include the central interval of the scores of `draws`."""
    quantiles = np.quantile(normalize_indices(draws), [tail_probability, 1 - tail_probability], axis=0)
    return estimate.with_alternative_scores(*quantiles)


def _get_draws(estimate: Estimate) -> Matrix:
    """Return the draws of `estimate`, or else its indices, repeated to shape (DRAW_COUNT, groups)."""
    draws = estimate.indices if estimate.draws is None else estimate.draws
    return np.resize(draws, (DRAW_COUNT, len(estimate.indices)))


def _replace_marginals(output_group: FittedOutputGroup, marginals: tuple[Marginal, ...]) -> FittedOutputGroup:
    """Return the same surrogates over independent inputs with `marginals`."""
    components = [
        replace(component, marginals=marginals, is_observational=False)
        for component in output_group.components
    ]
    return replace(output_group, components=tuple(components))


def _adjust_for_outliers(
    output_group: FittedOutputGroup, index: str, estimates: list[Estimate], estimator: Estimator
) -> list[Estimate]:
    robust_estimates = estimates
    if any(component.surrogate.get_robust_model() for component in output_group.components):
        robust_estimates = estimator(
            output_group.map_surrogates(lambda model: model.get_robust_model() or model)
        )
    estimates = list(estimates)
    for component, loadings in zip(output_group.components, output_group.loadings, strict=True):
        for outliers in component.outlier_models:
            for output, loading in enumerate(loadings):
                scale = _compute_outlier_scale(outliers, loading, output_group.values[:, output])
                if abs(scale) > SETTINGS.min_outlier_scale:
                    estimates[output] = _apply_outlier_model(
                        outliers, scale, component, index, estimates[output], robust_estimates[output]
                    )
    return estimates


def _compute_outlier_scale(outliers: OutlierRegionModel, loading: float, values: Vector) -> float:
    """Return the factor from a component's residuals to standard deviations of an output without them."""
    inlier_values, is_scored = values.copy(), outliers.rows < len(values)
    unit = loading * outliers.inlier_std
    inlier_values[outliers.rows[is_scored]] -= unit * outliers.residuals[is_scored]
    return unit / max(standardize_column(inlier_values)[2], abs(unit))


def _apply_outlier_model(
    outliers: OutlierRegionModel,
    scale: float,
    dataset: FittedOutput,
    index: str,
    estimate: Estimate,
    robust_estimate: Estimate,
) -> Estimate:
    """Combine `estimate` with the indices of `robust_estimate` plus a box that holds the `outliers`."""

    def sample_indices(base: Estimate, residuals: Vector) -> Matrix:
        rng = create_rng(dataset.seed, RandomStream.OUTLIERS)
        return outliers.sample_indices(_get_draws(base), dataset.groups, scale * residuals, index, rng)

    box_draws = sample_indices(robust_estimate, outliers.residuals)
    has_clear_cause = outliers.cause_probabilities.max() > SETTINGS.clear_cause_probability
    if has_clear_cause:
        suspects = np.flatnonzero(outliers.cause_probabilities >= SETTINGS.max_cleared_probability)
        is_cleared = ~dataset.find_groups_containing(suspects.tolist())
        box_draws = np.where(is_cleared, np.minimum(box_draws, _get_draws(robust_estimate)), box_draws)
    original_draws, indices = _get_draws(estimate), estimate.indices
    if dataset.surrogate.get_robust_model():
        box_weight = 1 / (1 + len(outliers.rows) / SETTINGS.equal_weight_outlier_count)
        indices = indices + box_weight * (box_draws.mean(axis=0) - indices)
    elif has_clear_cause:
        indices = sample_indices(estimate, outliers.training_residuals).mean(axis=0)
    # Few rows decide which input causes the outliers, so the intervals extend far into the tails.
    estimate = _include_quantiles(
        replace(estimate, indices=indices), box_draws, SETTINGS.wide_tail_probability
    )
    estimate = _include_quantiles(estimate, original_draws, SETTINGS.tail_probability)
    variance = float(outliers.probabilities @ (scale * outliers.residuals) ** 2)
    share = variance / (1 + variance)
    if share < SETTINGS.min_notable_share:
        return estimate
    estimate = replace(estimate, unexplained=max(estimate.unexplained or 0, share))
    return estimate.with_warning(_format_outlier_warning(outliers, share, dataset))


def _format_outlier_warning(outliers: OutlierRegionModel, share: float, dataset: FittedOutput) -> str:
    count = format_count(len(outliers.rows), "row" if dataset.is_observational else "call")
    causes = format_list(
        compress(dataset.names, outliers.cause_probabilities > SETTINGS.clear_cause_probability)
    )
    if causes:
        attribution = f"These outliers cluster at some values of {causes}"
    else:
        attribution = "The rows do not show which inputs cause that"
    return (
        f"About {min(share, 0.95):.0%} of the variance comes from {count} far off the trend of the rest. "
        f"{attribution}, and the intervals allow for it."
    )


def _adjust_for_clustering(
    output_group: FittedOutputGroup, estimates: list[Estimate], estimator: Estimator
) -> list[Estimate]:
    """Include the scores for independent and for uniform inputs, as clustered rows define no distribution."""
    dataset = output_group.components[0]
    for marginals in (dataset.marginals, build_uniform_marginals(dataset.x, dataset.marginals)):
        alternatives = estimator(_replace_marginals(output_group, marginals))
        estimates = [
            _include_quantiles(
                estimate,
                _add_extrapolation_error(_get_draws(alternative), dataset.seed),
                SETTINGS.wide_tail_probability,
            )
            for estimate, alternative in zip(estimates, alternatives, strict=True)
        ]
    is_collinear = dataset.find_groups_containing(dataset.coverage.collinear_columns)
    warning = (
        "The rows cluster in a small part of their ranges, as an optimizer's do. The scores describe these "
        "rows, and the intervals also hold those for inputs that fill their ranges."
    )
    return [_allow_any_split(estimate, is_collinear).with_warning(warning) for estimate in estimates]


def _allow_any_split(estimate: Estimate, is_member: Vector) -> Estimate:
    """Allow for each member to hold all of the members' joint score, or none of it."""
    scores = normalize_indices(estimate.indices)
    lowest, highest = np.where(is_member, 0, scores), np.where(is_member, scores[is_member].sum(), scores)
    return estimate.with_alternative_scores(lowest, highest)


def _add_extrapolation_error(draws: Matrix, seed: int) -> Matrix:
    # The error is multiplicative: far from its rows, a surrogate knows which inputs act, but not how much.
    rng = create_rng(seed, RandomStream.EXTRAPOLATION)
    return draws * rng.lognormal(0, SETTINGS.extrapolation_log_std, draws.shape)


def _adjust_for_tails(
    output_group: FittedOutputGroup, tails: UnsampledTails, estimates: list[Estimate], estimator: Estimator
) -> list[Estimate]:
    """Include the scores with and without the `tails` that lie beyond the rows."""
    truncated_estimates = estimator(_replace_marginals(output_group, tails.truncated_marginals))
    adjusted = []
    for full, truncated in zip(estimates, truncated_estimates, strict=True):
        if tails.variance_ratio > SETTINGS.max_tail_variance_ratio:
            reported, alternative = truncated, full
        else:
            reported, alternative = full, truncated
        reported = replace(
            reported, alternative_scores=full.alternative_scores + truncated.alternative_scores
        )
        adjusted.append(_include_quantiles(reported, _get_draws(alternative), SETTINGS.tail_probability))
    return adjusted


def _adjust_for_redundancy(dataset: FittedOutput, estimate: Estimate) -> Estimate:
    """Where the rows are predicted as well without a dependent input, let its set take over its score."""
    scores = normalize_indices(estimate.indices)
    for dependent_set in find_dependent_sets(dataset):
        is_member = dataset.find_groups_containing(dependent_set.columns)
        notable = np.flatnonzero(is_member & (scores > SETTINGS.min_notable_share))
        redundant = [group for group in notable if _is_redundant(dataset, dataset.groups[group])]
        if redundant:
            lowest = np.where(np.isin(np.arange(len(scores)), redundant), 0, scores)
            highest = np.minimum(scores + scores[redundant].sum(), scores[is_member].sum())
            estimate = estimate.with_alternative_scores(lowest, np.where(is_member, highest, scores))
    return estimate


def _is_redundant(dataset: FittedOutput, columns: tuple[int, ...]) -> bool:
    """Test the log likelihood ratio of n held-out errors: n/2 log(MSE without `columns` / MSE with them)."""
    model = dataset.surrogate
    y = dataset.y_raw[model.held_out_rows]
    full_mse = np.mean(((y - model.held_out_predictions) / dataset.y_std) ** 2) + 1e-12
    reduced_mse = np.mean(((y - model.predict_held_out_without(columns)) / dataset.y_std) ** 2) + 1e-12
    return bool(len(y) / 2 * np.log(reduced_mse / full_mse) < SETTINGS.min_log_likelihood_ratio)
