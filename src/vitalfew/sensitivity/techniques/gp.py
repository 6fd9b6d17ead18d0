"""Sobol' indices of the default surrogate f, with intervals from its posterior and from its misfit.

    total  Tᵢ = E[var(f | all inputs but xᵢ)] / var(f)
    main   Sᵢ = var(E[f | xᵢ]) / var(f)

Marrel, A., Iooss, B., Laurent, B. and Roustant, O. (2009). Calculations of Sobol indices for the Gaussian
    process metamodel. Reliability Engineering & System Safety 94, 742-751.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

import numpy as np
from pydantic import Field

from vitalfew.sensitivity.effects import adjust_for_dependence, estimate_group_effects
from vitalfew.sensitivity.fitting import FittedOutput, FittedOutputGroup
from vitalfew.sensitivity.interval_adjustments import estimate_with_adjustments
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.perturbation_indices import estimate_from_perturbations
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.sensitivity.technique import Estimate, Options, Technique, normalize_indices
from vitalfew.sensitivity.uncertainty import (
    RandomStream,
    compute_fit_quality,
    compute_prediction_quality,
    create_rng,
)
from vitalfew.surrogates.levels import is_factorial_design
from vitalfew.surrogates.sobol import Integrand, build_pick_freeze_function, integrate_sobol_indices
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import format_list


@dataclass(frozen=True)
class GpIndexSettings:
    # A surrogate that misses at least this fraction of the variance gets a warning.
    min_unexplained_for_warning: float = 0.1
    # Above this fraction, perturbations of single inputs give the scores, if there are any.
    min_unexplained_for_perturbations: float = 0.6
    # The half-width of an interval at which a score counts as resolved.
    target_half_width: float = 0.05
    # The search for alternative models is not exhaustive, so intervals extend this fraction beyond them.
    alternative_model_margin: float = 0.2
    # The root of an index errs by at most the RMS of the surrogate's misfit, and typically by this fraction.
    misfit_fraction: float = 0.13
    # The standard errors of a coefficient that fitting may credit to an unused input.
    spurious_standard_errors: float = 1.5
    # Smaller interactions are not reported.
    min_interaction: float = 1e-4
    # A main index is significant if it exceeds three standard deviations by this much.
    min_main_index: float = 0.005
    # Main effects are undetected if none is significant and their sum is below this.
    min_main_index_sum: float = 0.1


SETTINGS = GpIndexSettings()


class GpOptions(Options):
    index: Literal["total", "main", "shapley"] = Field(
        "total", description="Total effects, main effects or Shapley effects."
    )


def estimate_indices(dataset: FittedOutput, options: GpOptions, with_std: bool) -> Estimate:
    def estimate_group(group: FittedOutputGroup) -> list[Estimate]:
        return [_estimate_output(group.components[0], options.index, with_std)]

    if _is_exhaustive(dataset):
        return _estimate_output(dataset, options.index, with_std)
    return estimate_with_adjustments(FittedOutputGroup.from_dataset(dataset), options.index, estimate_group)[
        0
    ]


def estimate_series(series: FittedOutputGroup, options: GpOptions, with_std: bool) -> list[Estimate]:
    def estimate_group(group: FittedOutputGroup) -> list[Estimate]:
        templates = []
        for y, predictions in zip(group.values[group.rows].T, group.predict_held_out().T, strict=True):
            unexplained, is_detected = compute_prediction_quality(y, predictions)
            templates.append(Estimate(np.empty(0), is_detected=is_detected, unexplained=unexplained))
        return estimate_group_effects(group, options.index, with_std, templates)

    return estimate_with_adjustments(series, options.index, estimate_group)


def _estimate_output(dataset: FittedOutput, index: str, with_std: bool) -> Estimate:
    is_main = index == "main"
    if _is_exhaustive(dataset):
        estimate = _estimate_from_lookup_table(dataset, is_main)
    else:
        estimate = _estimate_from_surrogate(dataset, is_main)
    assert estimate.draws is not None
    indices, is_detected = estimate.indices, estimate.is_detected
    interactions = {}
    for pair, share in estimate.interactions.items():
        if not is_main:
            # An interaction cannot exceed either total index, whatever the integration error.
            share = min(share, *indices[list(pair)].tolist())
        if is_detected and share > SETTINGS.min_interaction:
            interactions[pair] = min(share, 1.0)
    is_insignificant = indices < 3 * estimate.draws.std(axis=0) + SETTINGS.min_main_index
    if is_main and is_insignificant.all() and indices.sum() < SETTINGS.min_main_index_sum:
        is_detected = False
    draws = estimate.draws if with_std else None
    estimate = replace(estimate, draws=draws, is_detected=is_detected, interactions=interactions)
    if dataset.is_possibly_dependent or index == "shapley":
        return adjust_for_dependence(dataset, index, with_std, estimate)
    return estimate


def _estimate_from_surrogate(dataset: FittedOutput, is_main: bool) -> Estimate:
    model = dataset.surrogate
    row_count = len(model.held_out_rows)
    unexplained, is_detected = compute_fit_quality(dataset)
    indices, draws, interactions = model.compute_sobol_indices(
        dataset.marginals, dataset.groups, main=is_main, seed=dataset.seed
    )
    is_unexplained = unexplained > SETTINGS.min_unexplained_for_perturbations
    if is_unexplained and not is_main and (model_free := estimate_from_perturbations(dataset, indices)):
        warning = (
            "No surrogate explains the output, so the scores rest on perturbations of one variable at a time."
        )
        return Estimate(*model_free, warnings=(warning,), unexplained=unexplained)

    # Noise hides effects about the size of a coefficient's standard error, which a sparse prior sets to 0.
    misfit_variance = SETTINGS.misfit_fraction**2 * (1 - model.noise_share) + model.noise_share / row_count
    root_errors = create_rng(dataset.seed, RandomStream.MISFIT).normal(size=draws.shape)
    draws = np.square(np.sqrt(draws) + np.sqrt(unexplained * misfit_variance) * root_errors)
    warnings = _format_fit_warnings(dataset, draws, unexplained, is_detected, model.noise_share)
    estimate = Estimate(indices, draws, is_detected, warnings, unexplained, interactions=interactions)

    # All the weak effects together may be fitted noise, which independent errors of the draws do not show.
    threshold = SETTINGS.spurious_standard_errors * np.sqrt(unexplained / row_count)
    thresholded = np.maximum(np.sqrt(indices) - threshold, 0) ** 2
    if thresholded.any():
        estimate = estimate.with_alternative_scores(normalize_indices(thresholded))
    if model.is_saturated and is_detected:
        warning = (
            f"The scores are unchecked: the main effects alone use up all {len(dataset.y_raw)} rows, so none "
            "is left to test them. They are those of the simplest explanation."
        )
        estimate = replace(estimate, warnings=(warning,), unexplained=None)
    model_indices = model.compute_alternative_indices(dataset.groups, main=is_main)
    if model_indices is None:
        return estimate
    return _include_alternative_models(estimate, model_indices, dataset.group_names)


def _include_alternative_models(
    estimate: Estimate, model_indices: Matrix, group_names: tuple[str, ...]
) -> Estimate:
    """Widen the intervals for `model_indices`, of shape (models, draws, groups), the reported model first."""
    lows, highs = np.quantile(normalize_indices(model_indices), [0.025, 0.975], axis=1)
    low, high = lows.min(axis=0), highs.max(axis=0)
    widening = np.maximum(lows[0] - low, high - highs[0])
    margin = SETTINGS.alternative_model_margin * widening
    estimate = estimate.with_alternative_scores(*np.clip([low - margin, high + margin], 0, 1))
    confounded = [group_names[group] for group in np.flatnonzero(widening > SETTINGS.target_half_width)]
    if not (estimate.is_detected and confounded):
        return estimate
    return estimate.with_warning(
        f"Other explanations fit these rows as well, and give {format_list(confounded)} other scores. "
        "The simplest is reported, and the intervals hold the others."
    )


def _is_exhaustive(dataset: OutputDataset) -> bool:
    """Return whether `dataset` is a design with exactly one row for each combination of its levels."""
    if dataset.is_possibly_dependent:
        return False
    level_counts = [
        np.inf if marginal.levels is None else float(len(marginal.levels)) for marginal in dataset.marginals
    ]
    row_count = len(dataset.y_raw)
    return prod(level_counts) <= row_count and len(np.unique(dataset.x, axis=0)) == row_count


def _estimate_from_lookup_table(dataset: OutputDataset, is_main: bool) -> Estimate:
    """Integrate the rows of an exhaustive design themselves, with no surrogate."""
    all_levels = [np.asarray(marginal.levels) for marginal in dataset.marginals]

    def find_cells(x: Matrix) -> tuple[Vector, ...]:
        return tuple(abs(x[:, [column]] - levels).argmin(axis=1) for column, levels in enumerate(all_levels))

    cells = find_cells(dataset.x)
    table = np.zeros([codes.max() + 1 for codes in cells])
    table[cells] = dataset.y
    function = build_pick_freeze_function(lambda x: table[find_cells(x)])
    integrand = Integrand(1.0, function, function, np.ones(len(cells)), np.inf)
    indices, draws, interactions = integrate_sobol_indices(
        [integrand],
        dataset.marginals,
        dataset.groups,
        main=is_main,
        seed=dataset.seed,
        row_count=len(dataset.y_raw),
    )
    return Estimate(indices, draws, unexplained=0.0, interactions=interactions)


def _format_fit_warnings(
    dataset: OutputDataset, draws: Matrix, unexplained: float, is_detected: bool, noise_share: float
) -> tuple[str, ...]:
    """Return a warning for a poor fit, with an estimate of the additional rows that would improve it."""
    row_count, noun = len(dataset.y_raw), "rows" if dataset.is_observational else "calls"
    if not is_detected:
        return (
            f"The output cannot be told from noise in {row_count:,} {noun}. If the inputs do act, about "
            f"{_round_count(3 * row_count):,} more {noun} should show effects half the size that these can.",
        )
    if unexplained < SETTINGS.min_unexplained_for_warning:
        return ()
    is_noise = noise_share > 0.5 and not dataset.is_undersampled
    cause = "which looks like noise" if is_noise else "from fine detail or from noise"
    text = f"The surrogate leaves {unexplained:.0%} of the variance unexplained, {cause}."
    half_width, target = 2 * normalize_indices(draws).std(axis=0).max(), SETTINGS.target_half_width
    if half_width > target:
        extra_count = _round_count(row_count * max((half_width / target) ** 2 - 1, 0.5))
        text += f" About {extra_count:,} more {noun} should resolve the scores to ±{target}."
    return (text,)


def _round_count(count: float) -> int:
    """Round `count` to one significant digit."""
    return int(float(f"{count:.1g}"))


def _compute_design_min_rows(dataset: PreprocessedDataset) -> int | None:
    """Return the rows of a full factorial design, or of a saturated one such as Plackett and Burman's."""
    if not dataset.is_observational:
        row_count = len(dataset.row_indices)
        combination_count = prod(float(variable.level_count) for variable in dataset.varying)
        return row_count if combination_count <= row_count else None
    saturated_count = len(dataset.varying) + 1
    if dataset.usable_row_counts.max() == saturated_count and is_factorial_design(dataset.x):
        return saturated_count
    return None


TECHNIQUE = Technique(
    name="gp",
    summary="Sobol' indices of a Gaussian process: the most accurate for each call",
    estimate=estimate_indices,
    min_rows=lambda input_count, options, with_std: input_count + 2,
    min_rows_text="p + 2",
    index_name="Sobol' index",
    options=GpOptions,
    is_joint=True,
    # An exhaustive design is its own lookup table, except for Shapley effects.
    needs_surrogate=lambda dataset, options: options.index == "shapley" or not _is_exhaustive(dataset),
    estimate_series=estimate_series,
    design_min_rows=_compute_design_min_rows,
    is_default=True,
)
