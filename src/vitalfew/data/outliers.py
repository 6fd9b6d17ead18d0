"""Detection of gross outliers and of placeholder values."""

import re
from dataclasses import dataclass

import numpy as np

from vitalfew.utils.arrays import Vector

# The `repr` of a float made of nines, or of a large power of ten.
PLACEHOLDER_PATTERN = re.compile(r"-?(99+\.(0|9+)|1e\+\d+|10{9,}\.0)")
# No measurement is this large beside ordinary ones: it is a diverged run or a placeholder.
MAX_PLAUSIBLE_MAGNITUDE = 1e15


@dataclass(frozen=True)
class OutlierSettings:
    # A gross outlier is this many times farther from the median than all the regular values.
    gap_ratio: int = 100
    # At most one in this many values is a gross outlier. More are a second regime, unless implausible.
    rows_per_outlier: int = 50
    # The finite values that are needed to detect an implausible outlier.
    min_rows: int = 5
    # The finite values that are needed to detect a plausible one.
    min_rows_for_plausible: int = 10
    # Implausible values are outliers in any number if the others lie this many times under the limit.
    implausible_gap_ratio: float = 1e6
    # The size of the subsample on which a long column is tested first.
    probe_size: int = 5_000
    # The finite values that such a subsample needs.
    min_probe_size: int = 100


SETTINGS = OutlierSettings()


def is_placeholder(value: float) -> bool:
    """Return whether `value` is a typical code for a failed run, such as -1, 9999 or 1e30."""
    return value == -1 or bool(PLACEHOLDER_PATTERN.fullmatch(repr(float(value))))


def find_gross_outliers(column: Vector) -> Vector:
    """Return the indices of the few values in `column` that a wide gap separates from all the others."""
    no_indices = np.empty(0, int)
    if len(column) > SETTINGS.probe_size:
        low, high = float(np.fmin.reduce(column)), float(np.fmax.reduce(column))
        if is_compact(column, low, high):
            return no_indices
    finite = column[np.isfinite(column)]
    if len(finite) < SETTINGS.min_rows:
        return no_indices
    median = np.median(finite)
    distances = np.sort(abs(finite - median))
    inner, outer = distances[:-1], distances[1:]
    with np.errstate(over="ignore"):
        is_gap = (outer > SETTINGS.gap_ratio * inner) & (inner > 0)
    max_count = 0
    if len(finite) >= SETTINGS.min_rows_for_plausible:
        max_count = max(1, len(finite) // SETTINGS.rows_per_outlier)
    is_rare = np.arange(len(finite) - 1, 0, -1) <= max_count
    is_implausible = outer >= MAX_PLAUSIBLE_MAGNITUDE
    is_implausible &= inner < MAX_PLAUSIBLE_MAGNITUDE / SETTINGS.implausible_gap_ratio
    is_gap &= is_rare | is_implausible
    if not is_gap.any():
        return no_indices
    return np.flatnonzero(np.isfinite(column) & (abs(column - median) >= outer[is_gap.argmax()]))


def is_compact(column: Vector, low: float, high: float) -> bool:
    """Return whether a subsample shows that `column`, with extremes `low` and `high`, has no outlier."""
    probe = column[:: len(column) // SETTINGS.probe_size + 1]
    probe = np.sort(probe[np.isfinite(probe)])
    if len(probe) < SETTINGS.min_probe_size:
        return False
    interdecile_range = probe[-len(probe) // 10] - probe[len(probe) // 10]
    return bool(high / SETTINGS.gap_ratio - low / SETTINGS.gap_ratio < interdecile_range / 2)
