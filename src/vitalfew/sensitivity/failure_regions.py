"""Detection of the regions of the input space in which evaluations fail."""

from dataclasses import dataclass
from math import ceil
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import xlogy
from scipy.stats import hypergeom

from vitalfew.problem.space import Space
from vitalfew.problem.variables import Variable
from vitalfew.sensitivity.uncertainty import FALSE_ALARM_RATE
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import format_count, format_list
from vitalfew.utils.records import StoredRecord


@dataclass(frozen=True)
class FailureRegionSettings:
    # A larger table is subsampled.
    max_rows: int = 20_000
    # The times that the most significant region is removed and the search repeated.
    max_passes: int = 6
    # Neighboring thresholds are correlated, so they count as at most this many independent tests.
    max_effective_thresholds: int = 15


SETTINGS = FailureRegionSettings()


@dataclass(frozen=True)
class FailureRegion(StoredRecord):
    """A half-line of one variable's coordinate, or a subset of its choices, in which failures cluster."""

    variable: str
    # Exactly one of these is set: the coordinate is above `low`, below `high`, or among `codes`.
    low: float | None
    high: float | None
    codes: list[int] | None
    # Of the rows in the region.
    failed_count: int
    row_count: int

    SCHEMA: ClassVar = {
        "variable": "variable",
        "low": "low",
        "high": "high",
        "codes": "codes",
        "failed": "failed_count",
        "calls": "row_count",
    }

    def contains_coordinates(self, coordinates: Vector) -> Vector:
        if self.codes is not None:
            return np.isin(coordinates, self.codes)
        return coordinates > self.low if self.low is not None else coordinates < self.high

    def format_description(self, variable: Variable) -> str:
        """Return the region in the physical units of `variable`, as in `x > 0.8 (9 of 10 failed)`."""
        if self.codes is not None:
            condition = "is " + " or ".join(map(str, variable.from_coordinates(np.array(self.codes))))
        else:
            operator, threshold = (">", self.low) if self.low is not None else ("<", self.high)
            assert threshold is not None
            condition = f"{operator} {np.exp(threshold) if variable.spec.log else threshold:.4g}"
        return f"{self.variable} {condition} ({self.failed_count:,} of {self.row_count:,} failed)"


class _Split(NamedTuple):
    p_value: float
    column: int
    region: FailureRegion


def find_failure_regions(space: Space, coordinates: Matrix, is_failed: Vector) -> list[FailureRegion]:
    """Return the regions that hold significantly many failures, the most significant first.

    `coordinates` has shape (rows, variables of `space`). Each pass removes the rows of the most significant
    region, which reveals the causes that it masked.
    """
    stride = ceil(len(is_failed) / SETTINGS.max_rows)
    coordinates, is_failed = coordinates[::stride], is_failed[::stride]
    regions: dict[tuple[str, bool], FailureRegion] = {}
    for _ in range(SETTINGS.max_passes):
        if not is_failed.any() or is_failed.all():
            break
        splits = [
            _find_best_split(variable, column, coordinates, is_failed)
            for column, variable in enumerate(space)
        ]
        significant = sorted(
            split for split in splits if split and split.p_value * len(space) < FALSE_ALARM_RATE
        )
        if not significant:
            break
        for split in significant:
            regions.setdefault((split.region.variable, split.region.low is None), split.region)
        best = significant[0]
        is_outside = ~best.region.contains_coordinates(coordinates[:, best.column])
        coordinates, is_failed = coordinates[is_outside], is_failed[is_outside]
    return list(regions.values())


def find_regions_by_output(
    space: Space, coordinates: Matrix, names: pd.Index, values: Matrix, warnings: list[str]
) -> dict[str, list[FailureRegion]]:
    """Return the failure regions of each output in `names` that has any, and append them to `warnings`.

    `values` has shape (rows, outputs), with NaN for a failure.
    """
    outputs_by_pattern: dict[bytes, list[int]] = {}
    for output in np.flatnonzero(np.isnan(values).any(axis=0)):
        outputs_by_pattern.setdefault(np.isnan(values[:, output]).tobytes(), []).append(int(output))
    regions_by_output: dict[str, list[FailureRegion]] = {}
    for outputs in outputs_by_pattern.values():
        if regions := find_failure_regions(space, coordinates, np.isnan(values[:, outputs[0]])):
            regions_by_output |= dict.fromkeys(names[outputs], regions)
            descriptions = format_list(
                region.format_description(space[region.variable]) for region in regions
            )
            warnings.append(
                f"Failures cluster where {descriptions}. "
                f"The scores of {format_list(names[outputs])} cover only the surviving region."
            )
    return regions_by_output


def format_failure_warnings(names: pd.Index, is_failed: Matrix, noun: str) -> list[str]:
    """Return a warning that counts the failures in `is_failed`, of shape (rows, outputs), if it has any."""
    failed_count = int(is_failed.any(axis=1).sum())
    if not failed_count:
        return []
    row_count = len(is_failed)
    text = f"{failed_count:,} of {format_count(row_count, noun)} failed ({failed_count / row_count:.0%})"
    if is_failed.all(axis=1).sum() != failed_count:
        counts = zip(names, is_failed.sum(axis=0), strict=True)
        text += f", lacking {format_list(f'{name} in {count:,}' for name, count in counts if count)}"
    return [f"{text}. Failures are left out of the scores."]


def _find_best_split(
    variable: Variable, column: int, coordinates: Matrix, is_failed: Vector
) -> _Split | None:
    """Return the maximum-likelihood split of `column` into two failure rates, or None if it is constant.

    Its p-value is that of Fisher's exact test, times the effective number of splits that were compared.
    """
    levels, codes = np.unique(coordinates[:, column], return_inverse=True)
    if len(levels) < 2:
        return None
    total_rows, total_failures = len(is_failed), is_failed.sum()
    row_counts, failure_counts = np.bincount(codes), np.bincount(codes, is_failed)
    order = np.argsort(failure_counts / row_counts) if variable.choices else np.arange(len(levels))
    rows_below, failures_below = np.cumsum(row_counts[order])[:-1], np.cumsum(failure_counts[order])[:-1]
    rows_above, failures_above = total_rows - rows_below, total_failures - failures_below
    log_likelihoods = _compute_log_likelihood(failures_below, rows_below)
    log_likelihoods += _compute_log_likelihood(failures_above, rows_above)
    best = int(log_likelihoods.argmax())
    is_above = failures_above[best] / rows_above[best] > failures_below[best] / rows_below[best]
    failed_count = int(failures_above[best] if is_above else failures_below[best])
    row_count = int(rows_above[best] if is_above else rows_below[best])

    if variable.choices:
        failing_codes = sorted(levels[order[best + 1 :]].astype(int).tolist())
        region = FailureRegion(variable.name, None, None, failing_codes, failed_count, row_count)
        test_count = 2.0 ** min(len(levels), 60)
    else:
        threshold = float(levels[best : best + 2].mean())
        low, high = (threshold, None) if is_above else (None, threshold)
        region = FailureRegion(variable.name, low, high, None, failed_count, row_count)
        test_count = 2 * min(len(levels) - 1, total_failures, SETTINGS.max_effective_thresholds)
    p_value = hypergeom.sf(failed_count - 1, total_rows, total_failures, row_count)
    return _Split(p_value * test_count, column, region)


def _compute_log_likelihood(failure_counts: Vector, row_counts: Vector) -> Vector:
    """Return the Bernoulli log likelihood at the maximum-likelihood failure rate."""
    rates = failure_counts / row_counts
    return xlogy(failure_counts, rates) + xlogy(row_counts - failure_counts, 1 - rates)
