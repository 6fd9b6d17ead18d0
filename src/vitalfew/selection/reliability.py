"""Checks of whether the surrogates can be trusted: for the whole verdict, and for single variables."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitalfew.data.scores import Scores
from vitalfew.problem.space import Space
from vitalfew.selection.mediation import find_mediated_inputs
from vitalfew.selection.models import OutputModel
from vitalfew.sensitivity.interval_adjustments import describe_unpaired_inputs
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset, is_constant
from vitalfew.sensitivity.registry import AUTO
from vitalfew.sensitivity.scoring import Scorer
from vitalfew.utils.errors import format_list
from vitalfew.utils.formatting import format_percent


@dataclass(frozen=True)
class ReliabilitySettings:
    # A model whose held-out predictions leave more than this share of the variance supports no decision.
    max_unexplained: float = 0.75
    # Without a test, an input is suspect while it causes the outliers with more than this probability,
    # unless one input has this total index in the outliers' model.
    max_cause_probability: float = 0.02
    min_explaining_index: float = 0.85
    # Rows that span less of a range than this would understate its loss by half.
    min_range_coverage: float = 0.7
    # An input that is missing in more than this share of the rows may have its effect there.
    max_missing_share: float = 0.2
    # An effect of an unexpected shape stays in the residuals until it has about this many rows' share of
    # them.
    undetected_row_count: int = 10
    # The quantile of an input's index among the alternative models that fit the rows.
    alternative_quantile: float = 0.9


SETTINGS = ReliabilitySettings()


def find_inconclusive_reasons(
    dataset: PreprocessedDataset, models: list[OutputModel], outputs: list[str]
) -> list[str]:
    """Return the reasons to freeze nothing."""
    values = dict(zip(dataset.outputs, dataset.values.T, strict=True))
    varying_outputs = [name for name in outputs if not is_constant(values[name])]
    if not varying_outputs:
        return [f"{format_list(outputs)} never changed, so nothing shows what matters"]
    reasons = list(dataset.inconclusive_reasons)
    for model in models:
        if 2 * len(model.first_component.coverage.unpaired_columns) >= len(model.names):
            reasons.append(f"these rows {describe_unpaired_inputs(model.first_component)}")
    validated = {name for model in models if _can_validate(model, dataset.space) for name in model.outputs}
    if unvalidated := [name for name in varying_outputs if name not in validated]:
        reasons.append(f"too few rows have a value for {format_list(unvalidated)} to check a fit")
    return list(dict.fromkeys(reasons)) + describe_poor_fits(models, outputs, SETTINGS.max_unexplained)


def describe_poor_fits(models: list[OutputModel], outputs: list[str], max_unexplained: float) -> list[str]:
    """Return one reason that names the `outputs` with over `max_unexplained` of their variance, or none."""
    shares = {
        name: share
        for model in models
        for name, share in zip(model.outputs, model.unexplained_variance, strict=True)
    }
    clauses = [
        f"{min(shares[name], 1):.0%} of {name}" for name in outputs if shares.get(name, 0) > max_unexplained
    ]
    return [f"the variables leave unexplained {format_list(clauses, 4)}"] if clauses else []


def estimate_undetected_variance(models: list[OutputModel], outputs: list[str]) -> float:
    """Return the share of an output's variance that one variable may have in the residuals beyond noise."""
    shares = []
    for model in models:
        signal_share = max(1 - surrogate.noise_share for surrogate in model.surrogates)
        for name, unexplained in zip(model.outputs, model.unexplained_variance, strict=True):
            if name in outputs:
                shares.append(unexplained * signal_share * SETTINGS.undetected_row_count / len(model.rows))
    return float(max(shares, default=0))


def find_suspect_inputs(
    dataset: PreprocessedDataset, models: list[OutputModel], tolerance: float, *, is_testable: bool
) -> dict[str, str]:
    """Return the variables that may matter in a way that posterior draws do not show, with the reasons.

    `is_testable` says that paired evaluations will test the verdict, at the outliers among other points.
    """
    reasons = dict(_find_undersampled_inputs(dataset))
    for model in models:
        coverage = model.first_component.coverage
        for column in coverage.unpaired_columns:
            reasons[model.names[column]] = "no row shows how it interacts"
        for column in coverage.collinear_columns:
            reasons[model.names[column]] = "the rows move it only in step with others"
        reasons.update(_find_confounded_inputs(model, tolerance))
        reasons.update(_find_outlier_causes(model, tolerance, is_testable=is_testable))
    return reasons


def find_unproven_inputs(
    dataset: PreprocessedDataset,
    models: list[OutputModel],
    outputs: list[str],
    tolerance: float,
    scores: Scores | None,
) -> dict[str, str]:
    """For a verdict that no evaluation will test, return the variables that the scores do not clear, and why.

    `scores` are those of the default technique with intervals, if they have been computed already.
    """
    if scores is None:
        scorer = Scorer(dataset, AUTO, {}, std=True)
        # Any other output would need a new fit.
        scorer.scorable_outputs &= {name for model in models for name in model.outputs}
        scores = scorer.score([model.output_group for model in models])
    upper_bounds = scores.high.fillna(scores.scores)[outputs].fillna(0)
    groups = {name: group for group, members in dataset.varying.group_members.items() for name in members}
    max_bounds = pd.Series({name: upper_bounds.loc[group].max() for name, group in groups.items()})
    reasons = {
        name: f"its interval allows it {format_percent(bound)} of {upper_bounds.loc[groups[name]].idxmax()}"
        for name, bound in max_bounds[max_bounds > tolerance].items()
    }
    if dataset.is_observational:
        reasons |= find_mediated_inputs(dataset, max_bounds, tolerance)
    return reasons


def _can_validate(model: OutputModel, space: Space) -> bool:
    """Return whether the rows exhaust a discrete space, or leave degrees of freedom to check the fit."""
    training, level_counts = model.first_component, [space[name].level_count for name in model.names]
    # The limits keep the product finite.
    if len(training.y_raw) >= np.prod(np.minimum(level_counts, 1e6)[:40]):
        return True
    if any(surrogate.is_saturated for surrogate in model.surrogates):
        return False
    return len(training.y_raw) >= len(model.names) + 2 or bool(training.perturbations)


def _find_undersampled_inputs(dataset: PreprocessedDataset) -> Iterator[tuple[str, str]]:
    for name, share in dataset.missing_fractions.items():
        if share > SETTINGS.max_missing_share:
            yield name, f"{share:.0%} of the rows are excluded because its value is missing"
    if not dataset.is_observational:
        return
    for variable, column in zip(dataset.varying, dataset.x.T, strict=True):
        if variable.choices:
            if len(np.unique(column)) < len(variable.choices):
                yield variable.name, "some of its choices have no usable row"
            continue
        _, std = dataset.scaling[variable.name]
        coverage = np.ptp(column) * std / np.ptp(variable.to_coordinates(variable.bounds))
        if coverage < SETTINGS.min_range_coverage:
            yield variable.name, f"the usable rows span only {coverage:.0%} of its range"


def _find_confounded_inputs(model: OutputModel, tolerance: float) -> Iterator[tuple[str, str]]:
    for surrogate, weight in zip(model.surrogates, model.component_shares, strict=True):
        indices = surrogate.compute_alternative_indices(model.first_component.singleton_groups)
        if indices is not None:
            bounds = np.quantile(indices, SETTINGS.alternative_quantile, axis=1).max(axis=0) * weight
            for column in np.flatnonzero(bounds > tolerance):
                yield model.names[column], f"the rows allow it {bounds[column]:.0%} of {model.outputs[0]}"


def _find_outlier_causes(
    model: OutputModel, tolerance: float, *, is_testable: bool
) -> Iterator[tuple[str, str]]:
    output = model.outputs[0]
    for component, weight in zip(model.output_group.components, model.component_shares, strict=True):
        for column in component.suspected_singular_inputs:
            yield model.names[column], f"a call may lie on the flank of a peak or a pole of {output} along it"
        for outliers in component.outlier_models:
            share = weight * outliers.variance_share
            is_suspect = share * outliers.total_indices > tolerance
            is_explained = outliers.total_indices.max() >= SETTINGS.min_explaining_index
            if share > tolerance and not is_testable and not is_explained:
                is_suspect |= outliers.cause_probabilities > SETTINGS.max_cause_probability
            for column in np.flatnonzero(is_suspect).tolist():
                yield model.names[column], f"it may cause the outliers of {output}"
