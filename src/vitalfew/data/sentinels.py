"""Sentinel values: the constants that programs return in place of a result, such as -999, 0 or 1e6."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isnan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset
from vitalfew.data.outliers import find_gross_outliers, is_placeholder
from vitalfew.data.scaling import standardize_column
from vitalfew.utils.arrays import Vector


@dataclass(frozen=True)
class SentinelSettings:
    """A gap is the distance to the nearest regular value, in standard deviations of the regular values."""

    # The gap of a sentinel that repeats.
    repeated_gap: float = 3.0
    # The gap of one that fills most rows, as the true floor of a rare event may.
    majority_gap: float = 10.0
    # The gap of a round number that does not repeat.
    single_gap: float = 10.0
    # The gap of a round number first seen by an optimizer, which goes far beyond the screening's values.
    unseen_gap: float = 30.0
    # The gap of a repeated placeholder such as -999, as a fraction of the regular values' range.
    placeholder_gap: float = 0.25
    # The distinct regular values that are needed to detect a sentinel.
    min_distinct_values: int = 8
    # Such a repeated placeholder needs more distinct regular values than this.
    min_values_for_placeholder: int = 10
    # The sentinels that are sought at each end of a column.
    max_sentinels_per_end: int = 3
    # A value repeats if its count is over this multiple of the upper quartile of the counts.
    repeat_ratio: float = 1.5
    # A round number that occurs a few times must be rarer than one in this many rows.
    rows_per_rare_value: int = 50


SETTINGS = SentinelSettings()


def is_round_number(value: float) -> bool:
    """Return whether `value` is a placeholder or has one significant digit."""
    return is_placeholder(value) or float(f"{value:.0e}") == value


def find_sentinels(column: Vector, *, placeholders_only: bool = False) -> list[float]:
    """Return the values at either end of `column` that represent no measurement.

    With `placeholders_only`, only values that satisfy `is_placeholder` are candidates.
    """
    extremes = float(np.fmin.reduce(column)), float(np.fmax.reduce(column))
    if not any(
        np.isfinite(extreme) and (is_round_number(extreme) or np.count_nonzero(column == extreme) > 1)
        for extreme in extremes
    ):
        return []
    values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    if len(values) <= SETTINGS.min_distinct_values:
        return []
    # Repetition is relative, because every value repeats in a table with few distinct points.
    is_repeated = counts > SETTINGS.repeat_ratio * np.quantile(counts[1:-1], 0.75)

    def count_candidates(indices: range) -> int:
        for count, index in enumerate(indices):
            is_suspicious = not placeholders_only and (is_repeated[index] or is_round_number(values[index]))
            if not (is_placeholder(values[index]) or is_suspicious):
                return count
        return len(indices)

    max_low_count = count_candidates(range(SETTINGS.max_sentinels_per_end))
    max_high_count = count_candidates(range(-1, -SETTINGS.max_sentinels_per_end - 1, -1))
    # The largest sets come first, since a sentinel among the regular values would mask the next one.
    splits = sorted(np.ndindex(max_low_count + 1, max_high_count + 1), key=lambda split: -sum(split))
    for low_count, high_count in splits[:-1]:
        regular = slice(low_count, len(values) - high_count)
        candidates = np.r_[:low_count, regular.stop : len(values)]
        if len(values[regular]) >= SETTINGS.min_distinct_values and all(
            _is_separated(values[index], counts[index], is_repeated[index], values[regular], counts[regular])
            for index in candidates
        ):
            return values[candidates].tolist()
    return []


def _is_separated(
    value: float, count: int, is_repeated: bool, regular_values: Vector, regular_counts: Vector
) -> bool:
    """Return whether `value` is far enough from the sorted `regular_values` to be a sentinel."""
    lowest, highest = regular_values[0], regular_values[-1]
    gap = max(lowest - value, value - highest) / (highest - lowest)
    if count > 1 and is_placeholder(value):
        has_impossible_sign = value < 0 <= lowest and (regular_values % 1).any()
        if gap > SETTINGS.placeholder_gap or has_impossible_sign:
            return len(regular_values) > SETTINGS.min_values_for_placeholder
    std = np.sqrt(np.cov((regular_values - lowest) / (highest - lowest), fweights=regular_counts))
    regular_count = regular_counts.sum()
    if is_repeated:
        return bool(gap > std * (SETTINGS.majority_gap if count > regular_count else SETTINGS.repeated_gap))
    # A single large round value may be a true peak that was rounded.
    is_typical = (
        value == 0 or is_placeholder(value) or 1 < count < regular_count / SETTINGS.rows_per_rare_value
    )
    return bool(gap > SETTINGS.single_gap * std and is_typical)


def mask_sentinels(dataset: Dataset, *, placeholders_only: bool) -> Dataset:
    """Return `dataset` with NaN for each sentinel that its own rows reveal."""
    values = dataset.outputs.to_numpy(float)
    if len(values) <= SETTINGS.min_distinct_values:
        return dataset
    is_suspect = np.zeros(values.shape[1], bool)
    for extremes in (np.fmin.reduce(values), np.fmax.reduce(values)):
        is_round = [not isnan(value) and is_round_number(value) for value in extremes.tolist()]
        is_suspect |= np.array(is_round, bool)
        if not placeholders_only:
            is_suspect |= np.count_nonzero(values == extremes, axis=0) > 1
    suspects = dataset.outputs.loc[:, is_suspect]
    if suspects.empty:
        return dataset
    # A replicate repeats the value at its point, which is no evidence of a sentinel.
    is_first = ~dataset.points.duplicated().to_numpy()
    detector = SentinelDetector(suspects[is_first], placeholders_only=placeholders_only)
    return replace(dataset, outputs=dataset.outputs.assign(**detector.mask_columns(suspects)))


def mask_suspected_sentinels(dataset: Dataset) -> Dataset:
    """Return `dataset` with NaN for a distant repeated round value, while too few others exist to decide.

    An optimizer would stay on such a plateau. With it masked, the optimizer evaluates other points, whose
    values then decide whether it is a sentinel.
    """
    values = dataset.outputs.to_numpy(float)[~dataset.points.duplicated().to_numpy()]
    masked = {}
    for extremes in (np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)):
        for index in np.flatnonzero(np.count_nonzero(values == extremes, axis=0) > 1).tolist():
            column, extreme = values[:, index], extremes[index]
            regular = np.unique(column[np.isfinite(column) & (column != extreme)])
            if not 2 < len(regular) <= SETTINGS.min_distinct_values:
                continue
            if abs(regular - extreme).min() > SETTINGS.unseen_gap * regular.std() and is_round_number(
                extreme
            ):
                output = dataset.outputs.iloc[:, index]
                masked[output.name] = output.mask(output == extreme)
    return replace(dataset, outputs=dataset.outputs.assign(**masked)) if masked else dataset


class _OutputProfile(NamedTuple):
    sentinels: list[float]
    # Outside these limits, any round number is a sentinel.
    low: float
    high: float


class SentinelDetector:
    """Learn each output's sentinels from the reference table `outputs`, and mask them in later rows."""

    def __init__(self, outputs: pd.DataFrame, *, placeholders_only: bool) -> None:
        self._outputs = outputs
        self._placeholders_only = placeholders_only
        self._profiles: dict[str, _OutputProfile] = {}

    def mask_columns(self, columns: Mapping[str, Any] | pd.DataFrame) -> dict[str, Any]:
        """Return `columns` as arrays, with NaN for each sentinel of an output."""
        return {
            name: self._mask_output(name, column) if name in self._outputs else np.asarray(column)
            for name, column in columns.items()
        }

    def _mask_output(self, name: str, column: Any) -> Vector:
        if name not in self._profiles:
            self._profiles[name] = self._build_profile(self._outputs[name].to_numpy(float))
        sentinels, low, high = self._profiles[name]
        values = np.asarray(column, float)
        distant = np.unique(values[((values < low) | (values > high)) & np.isfinite(values)])
        is_candidate = is_placeholder if self._placeholders_only else is_round_number
        return np.where(
            np.isin(values, [*sentinels, *filter(is_candidate, distant.tolist())]), np.nan, values
        )

    def _build_profile(self, column: Vector) -> _OutputProfile:
        sentinels = find_sentinels(column, placeholders_only=self._placeholders_only)
        regular = np.delete(column, find_gross_outliers(column))
        regular = np.unique(regular[np.isfinite(regular) & ~np.isin(regular, sentinels)])
        if len(regular) < SETTINGS.min_distinct_values:
            return _OutputProfile(sentinels, -np.inf, np.inf)
        gap = SETTINGS.unseen_gap * standardize_column(regular)[2]
        return _OutputProfile(sentinels, regular[0] - gap, regular[-1] + gap)
