"""The indices of `fast` on a fitted surrogate, with a std from refitting it without each fold of the rows.

DATADVANCE (2013). MACROS Generic Tool for Important Variable Extraction, user manual.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Literal

import numpy as np
from pydantic import Field

from vitalfew.data.scaling import standardize_column
from vitalfew.designs.fast_curves import MIN_CURVE_LENGTH, SearchCurve, build_search_curves
from vitalfew.sensitivity.dependence import find_dependent_sets
from vitalfew.sensitivity.effects import adjust_for_dependence
from vitalfew.sensitivity.fitting import FittedOutput, attach_surrogate
from vitalfew.sensitivity.interval_adjustments import adjust_for_alternative_models
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.spectrum import Spectrum, split_by_curve
from vitalfew.sensitivity.technique import Estimate, IndexOptions, Technique
from vitalfew.sensitivity.uncertainty import (
    compute_fit_quality,
    compute_fold_indices,
    compute_jackknife_errors,
    compute_replicate_errors,
    draw_indices,
)
from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.fit import MIN_BOOSTING_ROWS, fit_surrogate
from vitalfew.surrogates.marginal import Marginal, unit_to_inputs
from vitalfew.surrogates.ridge import build_linear_terms
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import InputError

MAX_QUADRATIC_INPUTS = 70
MAX_POLYNOMIAL_CELLS = 50_000_000


@dataclass(frozen=True)
class SmbfastSettings:
    curve_count: int = 4
    # A coefficient fitted to noise rarely holds more than this many rows' share of the unexplained variance.
    spurious_main_rows: int = 10
    # By accelerator, from 1: the points on all the curves together.
    curve_point_counts: tuple[int, ...] = (160_000, 80_000, 40_000, 20_000, 10_000)
    # Those points are divided among at least this many inputs.
    min_input_count: int = 5
    # By accelerator, from 1: the rows on which the surrogate is fitted.
    max_training_rows: tuple[int, ...] = (10_000_000, 200_000, 50_000, 10_000, 2_000)
    # From this accelerator, the folds keep the hyperparameters that were tuned on all the rows.
    min_accelerator_for_reuse: int = 3


SETTINGS = SmbfastSettings()


class SmbfastOptions(IndexOptions):
    folds: int = Field(5, ge=2, le=100, description="Cross-validation folds behind the std.")
    surrogate: Literal["auto", "linear", "quadratic", "gp", "trees"] = Field(
        "auto", description="The model: `auto` is a Gaussian process, or boosted trees for large tables."
    )
    accelerator: int = Field(3, ge=1, le=5, description="From 1, the most accurate, to 5, the quickest.")


def estimate_indices(dataset: OutputDataset, options: SmbfastOptions, with_std: bool) -> Estimate:
    fitted = _fit_ungrouped(dataset, options)
    unexplained, is_detected = compute_fit_quality(fitted)
    if find_dependent_sets(fitted):
        # Search curves would cross combinations of values that the table never holds.
        template = Estimate(np.empty(0), is_detected=is_detected, unexplained=unexplained)
        return adjust_for_dependence(fitted, options.index, with_std, template)

    input_count = len(fitted.names)
    point_count = SETTINGS.curve_point_counts[options.accelerator - 1]
    length = point_count // (SETTINGS.curve_count * max(input_count, SETTINGS.min_input_count))
    unit, curves = build_search_curves(
        input_count, SETTINGS.curve_count, max(MIN_CURVE_LENGTH, length), fitted.seed
    )
    spectrum = _compute_spectrum(fitted.surrogate, unit_to_inputs(fitted.marginals, unit), curves)
    indices = spectrum.compute_indices(options.index)
    if options.index == "main" and is_detected:
        spurious_index = SETTINGS.spurious_main_rows * unexplained / len(fitted.y_raw)
        is_detected = spectrum.has_main_effect(indices - spurious_index)
    if not with_std:
        return Estimate(indices, None, is_detected, unexplained=unexplained)

    fit_errors = _compute_fit_errors(fitted, options, unit, curves)
    errors = np.vstack([fit_errors, compute_replicate_errors(spectrum.total_indices_by_curve)])
    estimate = Estimate(
        indices, draw_indices(indices, errors, fitted.seed), is_detected, unexplained=unexplained
    )
    return adjust_for_alternative_models(fitted, estimate)


def compute_min_rows(input_count: int, options: SmbfastOptions, with_std: bool) -> int:
    row_count = 2 * input_count + 3
    return ceil(row_count * options.folds / (options.folds - 1)) if with_std else row_count


def _uses_default_surrogate(dataset: OutputDataset, options: SmbfastOptions) -> bool:
    return options.surrogate in ("auto", "gp") and _count_training_rows(dataset, options) >= len(
        dataset.y_raw
    )


def _fit_ungrouped(dataset: OutputDataset, options: SmbfastOptions) -> FittedOutput:
    """Return the training rows with one group for each input, and the surrogate that `options` selects."""
    dataset = replace(dataset, groups=dataset.singleton_groups, group_names=dataset.names)
    if isinstance(dataset, FittedOutput):
        return dataset
    row_count = _count_training_rows(dataset, options)
    training = replace(dataset, x=dataset.x[:row_count], y_raw=dataset.y_raw[:row_count])
    return attach_surrogate(training, _build_fitter(training, options)(training.x, training.y_raw))


def _count_training_rows(dataset: OutputDataset, options: SmbfastOptions) -> int:
    accelerator_limit = SETTINGS.max_training_rows[options.accelerator - 1]
    row_count = min(accelerator_limit, _compute_row_limit(dataset, options.surrogate))
    return max(row_count, compute_min_rows(len(dataset.names), options, True))


def _compute_row_limit(dataset: OutputDataset, kind: str) -> int:
    """Return the number of rows that a surrogate of this `kind` can be fitted to."""
    if kind == "gp":
        return MIN_BOOSTING_ROWS
    if kind != "quadratic":
        return len(dataset.y_raw)
    term_count = build_linear_terms(dataset.x[:1], dataset.marginals)[0].shape[1]
    if term_count > MAX_QUADRATIC_INPUTS:
        raise InputError(
            f"smbfast: a quadratic surrogate takes up to {MAX_QUADRATIC_INPUTS} inputs, counting each "
            f'category as one, and there are {term_count:,}. Use surrogate="auto".'
        )
    return MAX_POLYNOMIAL_CELLS // (term_count * (term_count + 3) // 2)


def _build_fitter(dataset: OutputDataset, options: SmbfastOptions) -> Callable[..., Surrogate]:
    kind = "auto" if options.surrogate == "gp" else options.surrogate
    return partial(fit_surrogate, marginals=dataset.marginals, seed=dataset.seed, kind=kind)


def _compute_fit_errors(
    dataset: FittedOutput, options: SmbfastOptions, unit: Matrix, curves: list[SearchCurve]
) -> Matrix:
    """Return the jackknife error components of the indices over the folds, on the curve points `unit`."""

    def compute_indices(model: Surrogate, x: Matrix) -> Vector:
        # A table's rows also estimate its marginals, so those are refitted too.
        marginals = tuple(map(Marginal.from_values, x.T)) if dataset.is_observational else dataset.marginals
        return _compute_spectrum(model, unit_to_inputs(marginals, unit), curves).compute_indices(
            options.index
        )

    reuses_tuning = options.accelerator >= SETTINGS.min_accelerator_for_reuse
    fit = partial(
        _build_fitter(dataset, options), state=dataset.surrogate.get_state() if reuses_tuning else None
    )
    return compute_jackknife_errors(compute_fold_indices(dataset, options.folds, fit, compute_indices))


def _compute_spectrum(model: Surrogate, x: Matrix, curves: list[SearchCurve]) -> Spectrum:
    return Spectrum(split_by_curve(standardize_column(model.predict(x))[0], curves), curves)


TECHNIQUE = Technique(
    name="smbfast",
    summary="Extended FAST on a surrogate of your choice",
    estimate=estimate_indices,
    min_rows=compute_min_rows,
    min_rows_text="(2p + 3) · folds / (folds - 1); 2p + 3 without std",
    index_name="Sobol' index",
    options=SmbfastOptions,
    needs_surrogate=_uses_default_surrogate,
    classic_case="small table",
)
