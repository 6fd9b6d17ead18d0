"""How finely a simulator resolves its outputs: it may print few digits, or add random errors."""

from dataclasses import dataclass

import numpy as np

from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class ResolutionSettings:
    # Rounding to more significant digits than this is too fine to affect a finite difference.
    max_digits: int = 5
    # Fewer distinct values may lie on a grid by chance.
    min_distinct_values: int = 4
    max_sample_size: int = 2_000
    # In grid steps. It admits values that were stored in single precision.
    grid_tolerance: float = 0.01
    # Within this share of each range, a smooth output is nearly linear.
    linear_radius: float = 0.05


SETTINGS = ResolutionSettings()


def estimate_resolution(values: Matrix) -> Matrix:
    """Return the rounding step at each of `values`: a fixed step, that of some significant digits, or 0."""
    sample = np.unique(values[np.isfinite(values)][-SETTINGS.max_sample_size :])
    if len(sample) < SETTINGS.min_distinct_values:
        return np.zeros(values.shape)
    resolution = np.full(values.shape, _find_fixed_step(sample))
    for digit_count in range(1, SETTINGS.max_digits + 1):
        if _are_integers(sample / _compute_digit_steps(sample, digit_count)):
            return np.maximum(resolution, _compute_digit_steps(values, digit_count))
    return resolution


def estimate_random_error(offsets: Matrix, changes: Matrix, output_indices: Vector) -> Vector:
    """Return the standard deviation of the simulator's random error for each column of `changes`, or 0.

    `offsets` and `changes` are relative to one evaluation, and `output_indices` gives each column's output.
    Random errors show where nearby rows scatter about a plane by as much as the most similar row differs from
    that evaluation. Curvature scatters them by less, or by far more.
    """
    is_near = abs(offsets).max(axis=1, initial=0) <= SETTINGS.linear_radius
    design, changes = np.c_[offsets[is_near], np.ones(is_near.sum())], changes[is_near]
    coefficients, _, rank, _ = np.linalg.lstsq(design, changes)
    if len(design) < rank + 2:
        return np.zeros(len(output_indices))
    variances = np.square(changes - design @ coefficients).sum(axis=0) / (len(design) - rank)
    neighbor_variance = np.sort(np.square(changes).mean(axis=1))[1] / 2
    if not neighbor_variance / 2 < variances.mean() < 2 * neighbor_variance:
        return np.zeros(len(output_indices))
    return np.sqrt(np.bincount(output_indices, variances) / np.bincount(output_indices))[output_indices]


def _find_fixed_step(sorted_values: Vector) -> float:
    """Return the smallest gap if it divides every gap, or else the largest power of ten that does, or 0."""
    gaps = np.diff(sorted_values)
    finest = 10.0 ** (np.floor(np.log10(abs(sorted_values).max())) - SETTINGS.max_digits)
    steps = [gaps.min(), *finest * 10.0 ** np.arange(SETTINGS.max_digits, -1, -1)]
    divisors = (step for step in steps if finest <= step <= 1.01 * gaps.min() and _are_integers(gaps / step))
    return float(next(divisors, 0.0))


def _compute_digit_steps(values: Matrix, digit_count: int) -> Matrix:
    magnitudes = np.nan_to_num(abs(values)).clip(1e-290, 1e290)
    return 10.0 ** (np.floor(np.log10(magnitudes) + 1e-7) + 1 - digit_count)


def _are_integers(values: Vector) -> bool:
    return bool((abs(values - values.round()) < SETTINGS.grid_tolerance).all())
