"""Estimates and tests of a simulator's noise from replicates: independent evaluations at one point."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.sets import merge_overlapping_sets


@dataclass(frozen=True)
class NoiseSettings:
    # Replicates that differ by under this share of their magnitude tie, as threads may sum in another order.
    round_off: float = 1e-10
    # An output is quantized if this many last values are all fractions with terms up to these limits.
    quantization_sample_size: int = 6
    max_numerator: int = 100_000
    max_denominator: int = 1_000
    # The replicates that must tie before an output counts as deterministic. A quantized output often ties.
    tie_count: int = 1
    quantized_tie_count: int = 2
    # Noise is negligible under this share of an output's mean absolute deviation in this many first rows.
    negligible_share: float = 3e-3
    negligible_sample_size: int = 50
    # Screening ignores noise whose replicates differ by under this share of the output's standard deviation.
    screening_share: float = 1e-2
    # Store format 1 has no replicates, but evaluations within this share of each range of one another.
    near_replicate_distance: float = 1e-5
    # The share of such pairs that must differ for them to count as replicates.
    min_differing_share: float = 0.6


SETTINGS = NoiseSettings()


@dataclass(frozen=True, eq=False)
class NoiseEstimate:
    """The noise pooled over groups of replicates. Each array has shape (outputs,)."""

    std: Vector
    degrees_of_freedom: Vector

    @classmethod
    def from_replicates(cls, groups: Sequence[Matrix], output_count: int) -> NoiseEstimate:
        """Pool `groups`, each one point's values of shape (evaluations, outputs), with NaN where missing."""
        squares, degrees_of_freedom = np.zeros(output_count), np.zeros(output_count, int)
        for values in groups:
            is_finite = np.isfinite(values)
            counts, finite = is_finite.sum(axis=0), np.where(is_finite, values, 0)
            deviations = (finite - finite.sum(axis=0) / counts.clip(1)) * is_finite
            is_tied = abs(deviations).max(axis=0) <= SETTINGS.round_off * abs(finite).max(axis=0)
            squares += np.where(is_tied, 0, (deviations**2).sum(axis=0))
            degrees_of_freedom += (counts - 1).clip(0)
        return cls(np.sqrt(squares / degrees_of_freedom.clip(1)), degrees_of_freedom)


def find_quantized_outputs(values: Matrix) -> Vector:
    """Return the mask of the columns of `values` that have few levels, as counts and rates do."""
    is_quantized, denominators = np.ones(values.shape[1], bool), np.arange(1, SETTINGS.max_denominator + 1)
    for row in np.nan_to_num(values[::-1][: SETTINGS.quantization_sample_size], posinf=0, neginf=0):
        numerators = abs(row[is_quantized, None]) * denominators
        is_integer = abs(numerators - numerators.round()) <= 1e-12 * numerators
        is_quantized[is_quantized] = (is_integer & (numerators <= SETTINGS.max_numerator)).any(axis=1)
    # A constant output is no evidence of quantization.
    return is_quantized & (np.fmax.reduce(values, initial=-np.inf) > np.fmin.reduce(values, initial=np.inf))


def compute_negligible_noise(values: Matrix) -> Vector:
    """Return each output's largest negligible noise std, from `values` of shape (evaluations, outputs)."""
    first = values[: SETTINGS.negligible_sample_size]
    if not len(first):
        return np.zeros(values.shape[1])
    deviations = abs(first - np.median(first, axis=0)).mean(axis=0)
    return SETTINGS.negligible_share * deviations + 1e-6 * abs(first).min(axis=0)


def is_noise_relevant(differences: Vector, values: Vector) -> bool:
    """Return whether the `differences` between replicates matter for screening an output with `values`."""
    # Scaled, so that no square overflows.
    scale = np.ptp(values) or 1
    return bool(abs(differences).max() / scale > SETTINGS.screening_share * (values / scale).std())


def group_replicates(x: Matrix, y: Matrix, rows: Vector, negligible_stds: Vector) -> list[Vector]:
    """Return the indices, among `rows`, of each point of `x` (in unit coordinates) that has replicates."""
    rows_by_point = defaultdict(list)
    for row in rows.tolist():
        rows_by_point[x[row].tobytes()].append(row)
    if groups := [np.array(group) for group in rows_by_point.values() if len(group) > 1]:
        return groups
    from scipy.spatial import KDTree

    pairs = KDTree(x[rows]).query_pairs(SETTINGS.near_replicate_distance, p=np.inf) if len(rows) else ()
    groups = [rows[list(group)] for group in merge_overlapping_sets(sorted(pairs))]
    if not groups:
        return []
    # A gradient or a jump may separate two such points, but only noise makes most pairs differ.
    differences = np.vstack([np.diff(y[group], axis=0) for group in groups])
    is_noisy = (abs(differences) > negligible_stds).mean(axis=0) > SETTINGS.min_differing_share
    return groups if is_noisy.any() else []


def select_differing_groups(values: Matrix, groups: Sequence[Vector]) -> list[Vector]:
    """Return the `groups` of rows whose `values` differ. Ties say nothing of the noise at other points."""
    return [rows for rows in groups if (values[rows] != values[rows[0]]).any()]


def count_required_ties(values: Matrix) -> int:
    """Return how many replicates must tie before the outputs in `values` count as deterministic."""
    return SETTINGS.quantized_tie_count if find_quantized_outputs(values).any() else SETTINGS.tie_count


def bound_mean_square_difference(differences: Vector, confidence: float) -> float:
    """Return the upper χ² bound on the expected squared difference of two replicates. NaN is ignored."""
    from scipy.special import chdtri

    differences = differences[np.isfinite(differences)]
    if not len(differences):
        return 0.0
    return float((differences**2).sum() / chdtri(len(differences), confidence))
