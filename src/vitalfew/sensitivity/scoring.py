"""The steps of scoring that are common to all techniques: size checks, normalization and intervals."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.scores import QUANTITIES, Scores
from vitalfew.sensitivity.fitting import FittedOutputGroup, fit_output, fit_output_group
from vitalfew.sensitivity.interval_adjustments import adjust_for_coverage
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.sensitivity.registry import check_categories, list_table_techniques, select_technique
from vitalfew.sensitivity.technique import Estimate, OptionValue, normalize_indices
from vitalfew.utils.arrays import Groups, Matrix, Vector
from vitalfew.utils.errors import InputError, format_count, format_list
from vitalfew.utils.progress import ComputationProgress

# The rows that the default technique needs if perturbations supplement them, or if its intervals are widened.
MIN_ROWS = 4
NO_SIGNAL_WARNING = "No index can be told from zero, so every score is 0."


class Scorer:
    """A technique with its options, validated against a dataset before anything is fitted.

    Parameters
    ----------
    dataset : PreprocessedDataset
    name : str
        A technique's name, "auto" or "classic".
    options : dict
    std : bool
        Whether to compute standard deviations and intervals. It is turned off if a design is too small.
    reason : str, optional
        Why the technique was selected, if that happened when the design was built.

    Attributes
    ----------
    scorable_outputs : set of str
        The outputs that have enough usable rows.
    surrogate_states : dict
        After `score`, the state of each surrogate that the scores used, by output or component.
    """

    def __init__(
        self,
        dataset: PreprocessedDataset,
        name: str,
        options: dict[str, OptionValue],
        *,
        std: bool,
        reason: str | None = None,
    ) -> None:
        technique, selection_reason = select_technique(
            name, len(dataset.varying), len(dataset.row_indices), is_black_box=False
        )
        self.dataset = dataset
        self.technique = technique
        self.reason = reason or selection_reason
        self.options = technique.options.from_mapping(options, technique.name)
        if technique.structured_design and dataset.layout is None:
            raise InputError(
                f"{technique.name} needs a design of its own, from vitalfew.sample or a black box. "
                f"For a plain table use {format_list(list_table_techniques(), 16)}."
            )
        check_categories(technique, dataset.varying)
        self.warnings = list(dataset.warnings)
        self.scorable_outputs, self.std = self._check_row_counts(std)
        self.surrogate_states: dict[str, Any] = {}

    def score(self, fitted_groups: Sequence[FittedOutputGroup] = ()) -> Scores:
        """Score every scorable output. A surrogate that is not in `fitted_groups` is fitted here."""
        dataset, technique = self.dataset, self.technique
        group_names, outputs = list(dataset.space.group_members), list(dataset.outputs)
        row_by_group = {name: index for index, name in enumerate(group_names)}
        column_by_output = {name: index for index, name in enumerate(outputs)}
        tables = {quantity: np.full((len(group_names), len(outputs)), np.nan) for quantity in QUANTITIES}
        varying_rows = [row_by_group[name] for name in dataset.varying.group_members]
        constant_columns = [
            column_by_output[name] for name in self.scorable_outputs - dataset.output_datasets.keys()
        ]
        for quantity in ("scores", "indices", "std", "low", "high") if self.std else ("scores", "indices"):
            tables[quantity][np.ix_(varying_rows, constant_columns)] = 0

        with ComputationProgress("Scoring", "outputs", len(dataset.output_datasets)) as progress:
            estimates = list(progress.track_items(self._estimate_outputs(fitted_groups)))
        unexplained, variance = pd.Series(np.nan, outputs), pd.Series(0.0, outputs)
        interactions: list[tuple[str, str, str, float]] = []
        outputs_by_warning: dict[str, list[str]] = {}
        for output_dataset, estimate in estimates:
            output, names = output_dataset.output, output_dataset.group_names
            estimate = adjust_for_coverage(output_dataset, estimate)
            rows = [row_by_group[name] for name in names]
            for quantity, values in _summarize_estimate(estimate, dataset.coverage_fraction).items():
                tables[quantity][rows, column_by_output[output]] = values
            unexplained[output] = estimate.unexplained
            variance[output] = np.square(output_dataset.y_std)
            for (first, second), share in sorted(estimate.interactions.items(), key=lambda item: -item[1]):
                interactions.append((output, names[first], names[second], share))
            if not estimate.is_detected:
                estimate = estimate.with_warning(NO_SIGNAL_WARNING)
            for warning in estimate.warnings:
                outputs_by_warning.setdefault(warning, []).append(output)

        warnings = self.warnings + [
            f"{format_list(affected, 4)}: {warning}" for warning, affected in outputs_by_warning.items()
        ]
        if not technique.is_joint and len(dataset.varying.group_members) < len(dataset.varying):
            warnings.append(f"{technique.name} scores a group as the sum of its members' indices.")
        return Scores(
            **{quantity: pd.DataFrame(values, group_names, outputs) for quantity, values in tables.items()},
            unexplained=unexplained,
            variance=variance,
            interactions=pd.DataFrame(interactions, columns=["output", "first", "second", "strength"]),
            technique=technique.name,
            reason=self.reason,
            seed=dataset.seed,
            rows=len(dataset.row_indices),
            failed=int(np.isnan(dataset.values).any(axis=1).sum()),
            warnings=warnings,
        )

    @property
    def _has_low_coverage(self) -> bool:
        return self.dataset.coverage_fraction is not None and self.dataset.coverage_fraction < 1

    def _compute_min_rows(self, with_std: bool) -> int:
        dataset, technique = self.dataset, self.technique
        if technique.is_default and (self._has_low_coverage or dataset.perturbations):
            return MIN_ROWS
        if technique.structured_design:
            # Its budget was checked before the evaluations, and the technique handles failed ones itself.
            return 2
        min_rows = technique.min_rows(len(dataset.varying), self.options, with_std)
        return min(min_rows, technique.design_min_rows(dataset) or min_rows)

    def _check_row_counts(self, with_std: bool) -> tuple[set[str], bool]:
        """Return the outputs that have enough rows, and whether a std is both requested and possible."""
        dataset, name, row_counts = self.dataset, self.technique.name, self.dataset.usable_row_counts
        min_rows, min_rows_with_std = self._compute_min_rows(False), self._compute_min_rows(True)
        required = min_rows_with_std if with_std and dataset.is_observational else min_rows
        if row_counts.max() < required and not self._has_low_coverage:
            alternative = f" ({min_rows:,} with std=False)" if min_rows < required else ""
            raise InputError(
                f"Too few rows: {name} needs at least {required:,}{alternative} for "
                f"{format_count(len(dataset.varying), 'input')}, and {row_counts.max():,} can be used. "
                f"{' '.join(self.warnings)}".strip()
            )
        is_scorable = row_counts >= required
        if unscored := list(compress(dataset.outputs, ~is_scorable)):
            self.warnings.append(
                f"Not scored, with fewer than {required:,} usable rows: {format_list(unscored)}."
            )
        if with_std and (row_counts[is_scorable] < min_rows_with_std).any():
            self.warnings.append(f"Scored without std, for which {name} needs {min_rows_with_std:,} calls.")
            with_std = False
        return set(compress(dataset.outputs, is_scorable)), with_std

    def _estimate_outputs(
        self, fitted_groups: Sequence[FittedOutputGroup]
    ) -> Iterator[tuple[OutputDataset, Estimate]]:
        """Yield each scorable output that varies, with its estimate for each group of inputs."""
        technique = self.technique
        fitted_by_outputs = {group.outputs: group for group in fitted_groups}
        series_estimates: dict[str, Estimate] = {}
        if technique.estimate_series:
            for group in self.dataset.output_groups:
                if len(group.outputs) > 1 and group.outputs[0] in self.scorable_outputs:
                    series = fitted_by_outputs.get(group.outputs) or fit_output_group(group, {})
                    for component in series.components:
                        self.surrogate_states[component.output] = component.surrogate.get_state()
                    estimates = technique.estimate_series(series, self.options, self.std)
                    series_estimates |= zip(group.outputs, estimates, strict=True)
        for name, dataset in self.dataset.output_datasets.items():
            if name in series_estimates:
                yield dataset, series_estimates[name]
            elif name in self.scorable_outputs:
                yield dataset, self._estimate_output(dataset, fitted_by_outputs.get((name,)))

    def _estimate_output(self, dataset: OutputDataset, fitted: FittedOutputGroup | None) -> Estimate:
        technique = self.technique
        argument = dataset if technique.structured_design else dataset.without_failures
        if technique.needs_surrogate(argument, self.options):
            argument = fitted.components[0] if fitted else fit_output(dataset.without_failures)
            self.surrogate_states[dataset.output] = argument.surrogate.get_state()
        estimate = technique.estimate(argument, self.options, self.std)
        return estimate if technique.is_joint else _sum_over_groups(estimate, dataset.groups)


def _sum_over_groups(estimate: Estimate, groups: Groups) -> Estimate:
    """Convert an `estimate` by input into one by group, with Bonferroni's correction of its p-values."""

    def sum_members(values: Matrix) -> Matrix:
        return np.stack([values[..., list(group)].sum(axis=-1) for group in groups], axis=-1)

    p_values = estimate.p_values
    if p_values is not None:
        p_values = np.array([min(1, p_values[list(group)].min() * len(group)) for group in groups])
    return replace(
        estimate,
        indices=sum_members(estimate.indices),
        draws=None if estimate.draws is None else sum_members(estimate.draws),
        alternative_scores=tuple(
            np.minimum(sum_members(scores), 1) for scores in estimate.alternative_scores
        ),
        p_values=p_values,
    )


def _summarize_estimate(estimate: Estimate, coverage_fraction: float | None) -> dict[str, Vector]:
    """Return the values by group of each of QUANTITIES that `estimate` determines."""
    scores = normalize_indices(estimate.indices) if estimate.is_detected else np.zeros(len(estimate.indices))
    summary = {"scores": scores, "indices": estimate.indices}
    if estimate.p_values is not None:
        summary["p_values"] = estimate.p_values
    if estimate.draws is None:
        return summary
    draws = normalize_indices(estimate.draws)
    low, high = np.quantile(draws, [0.025, 0.975], axis=0) if estimate.is_detected else (0, 1)
    low, high = np.minimum(low, scores), np.maximum(high, scores)
    candidates = np.array([low, high, *estimate.alternative_scores])
    # A 95% interval is about four standard deviations wide, so any added width adds a quarter to the std.
    std = draws.std(axis=0) + (np.ptp(candidates, axis=0) - (high - low)) / 4
    low, high = candidates.min(axis=0), candidates.max(axis=0)
    if coverage_fraction is not None and coverage_fraction < 1:
        # Any variable may act in the part of the space that the rows do not cover.
        low, high = coverage_fraction * low, 1 - coverage_fraction * (1 - high)
        std = np.maximum(std, (high - low) / 4)
    return summary | {"std": std, "low": low, "high": high}
