"""Extended FAST: Sobol' indices from the power spectrum Λ of the output along search curves.

    main   Sᵢ = Σ Λ(harmonics of xᵢ's frequency) / var(y)
    total  Tᵢ = 1 - Σ Λ(frequencies that the other inputs make alone) / var(y)

Saltelli, A., Tarantola, S. and Chan, K. P.-S. (1999). A quantitative model-independent method for global
    sensitivity analysis of model output. Technometrics 41, 39-56.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from vitalfew.designs.fast_curves import MIN_CURVE_LENGTH, SearchCurve, build_search_curves
from vitalfew.sensitivity.design_checks import build_design_error, format_noise_warnings, format_std_warnings
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.spectrum import Spectrum, split_by_curve
from vitalfew.sensitivity.technique import DesignRequest, Estimate, IndexOptions, StructuredDesign, Technique
from vitalfew.sensitivity.uncertainty import compute_jackknife_errors, compute_replicate_errors, draw_indices
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.errors import format_count


@dataclass(frozen=True)
class FastSettings:
    default_curve_count: int = 4
    min_curves_for_std: int = 3
    # Failed calls are imputed if they are at most this fraction of all,
    max_failed_fraction: float = 0.1
    # and at most this many are consecutive.
    max_consecutive_failures: int = 4
    imputation_iterations: int = 20
    # Scales the jackknife, which counts twice the noise in products of two curves: about half of all noise.
    jackknife_factor: float = 0.8


SETTINGS = FastSettings()


class FastOptions(IndexOptions):
    curves: int | None = Field(
        None, ge=1, description="Search curves for each input; by default up to 4, as the budget allows."
    )


def build_design(request: DesignRequest, options: FastOptions) -> tuple[Matrix, dict[str, Any]]:
    input_count = len(request.space)
    affordable_count = request.budget // (MIN_CURVE_LENGTH * input_count)
    curve_count = options.curves or min(SETTINGS.default_curve_count, affordable_count)
    if request.with_std:
        curve_count = max(curve_count, SETTINGS.min_curves_for_std)
    max_length = request.budget // (input_count * curve_count)
    points, curves = build_search_curves(input_count, curve_count, max_length, request.seed)
    return points, {"curves": [curve.to_document() for curve in curves]}


def estimate_indices(dataset: OutputDataset, options: FastOptions, with_std: bool) -> Estimate:
    assert dataset.layout is not None
    curves = [SearchCurve.from_document(document) for document in dataset.layout["curves"]]
    outputs = split_by_curve(dataset.y, curves)
    warnings: list[str] = []
    if failed_count := int(np.isnan(dataset.y).sum()):
        _check_failures(dataset, outputs)
        outputs = [_impute_failures(values) for values in outputs]
        warnings.append(
            f"Imputed {format_count(failed_count, 'failed call')} from the rest of the search curve."
        )
    if std_warnings := format_std_warnings(with_std, len(curves), SETTINGS.min_curves_for_std, "curves"):
        warnings += std_warnings
        with_std = False

    spectrum = Spectrum(outputs, curves)
    indices, draws = spectrum.compute_indices(options.index), None
    if options.index == "total":
        is_detected = bool(indices.any())
        warnings += format_noise_warnings(indices)
    else:
        is_detected = spectrum.has_main_effect(indices)
    if with_std:
        draws = draw_indices(indices, _compute_errors(spectrum, options.index), dataset.seed)
    return Estimate(indices, draws, is_detected, tuple(warnings))


def compute_min_rows(input_count: int, options: FastOptions, with_std: bool) -> int:
    curve_count = max(options.curves or 1, SETTINGS.min_curves_for_std if with_std else 1)
    return MIN_CURVE_LENGTH * input_count * curve_count


def _compute_errors(spectrum: Spectrum, index: str) -> Matrix:
    if index == "total":
        return compute_replicate_errors(spectrum.total_indices_by_curve)
    return SETTINGS.jackknife_factor * compute_jackknife_errors(spectrum.compute_jackknife_main_indices())


def _check_failures(dataset: OutputDataset, outputs: list[Matrix]) -> None:
    """Raise `InputError` unless the failed calls are few and isolated enough to impute."""
    is_failed = np.isnan(dataset.y)
    if is_failed.mean() > SETTINGS.max_failed_fraction:
        raise build_design_error(
            "fast", dataset, f"{is_failed.mean():.0%} of the calls failed, too many to impute"
        )
    has_long_gap = sliding_window_view(is_failed, SETTINGS.max_consecutive_failures + 1).all(axis=1).any()
    if has_long_gap or any((np.isfinite(values).sum(axis=1) < 2).any() for values in outputs):
        raise build_design_error(
            "fast", dataset, "failed calls cluster on its search curves, and cannot be imputed"
        )


def _impute_failures(values: Matrix) -> Matrix:
    """Replace NaN in one curve's `values` by the other inputs' effect plus the focus's first harmonics."""
    is_failed = np.isnan(values)
    input_count, spacing, _ = values.shape
    imputed = np.where(is_failed, np.nanmedian(values, axis=1, keepdims=True), values)
    for _ in range(SETTINGS.imputation_iterations):
        other_effect = imputed[:, :1] + (imputed - imputed[:, :1]).mean(axis=1, keepdims=True)
        residuals = (imputed - other_effect).reshape(input_count, -1)
        focus_effect = np.fft.irfft(np.fft.rfft(residuals)[:, :spacing], residuals.shape[1])
        imputed = np.where(is_failed, other_effect + focus_effect.reshape(values.shape), values)
    return imputed


TECHNIQUE = Technique(
    name="fast",
    summary="Sobol' indices by extended FAST: no model, many calls",
    estimate=estimate_indices,
    min_rows=compute_min_rows,
    min_rows_text="65p · max(3, curves); 65p · curves without std",
    index_name="Sobol' index",
    options=FastOptions,
    structured_design=StructuredDesign(build_design, ("curves",)),
    failure_effect="nothing if isolated, as it is imputed; else the whole design",
    categories="refused",
    classic_case="many calls",
)
