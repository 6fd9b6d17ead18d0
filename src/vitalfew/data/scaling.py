"""Standardization and the root mean square, without overflow or underflow at any magnitude."""

import numpy as np

from vitalfew.utils.arrays import Vector


def standardize_inplace(column: Vector) -> tuple[float, float]:
    """Scale `column` to mean 0 and standard deviation 1, and return its original mean and deviation."""
    low, high = float(column.min()), float(column.max())
    # Scaling to [-1, 1] first keeps the sums and squares within the range of a float.
    midrange = low / 2 + high / 2
    half_range = (high / 2 - low / 2) or 1.0
    column -= midrange
    column /= half_range
    mean = float(column.mean())
    column -= mean
    std = float(np.sqrt(np.einsum("i,i", column, column) / len(column))) or 1.0
    column /= std
    return midrange + half_range * mean, half_range * std


def standardize_column(column: Vector) -> tuple[Vector, float, float]:
    """Return a standardized copy of `column`, its mean and its standard deviation, ignoring NaN."""
    result, is_finite = np.array(column, float), np.isfinite(column)
    if is_finite.all():
        mean, std = standardize_inplace(result)
    else:
        finite = result[is_finite]
        mean, std = standardize_inplace(finite)
        result[is_finite] = finite
    return result, mean, std


def compute_rms(values: Vector) -> float:
    """Return the root mean square of `values`, using `hypot` so that no square overflows."""
    return float(np.hypot.reduce(values, initial=0) / np.sqrt(len(values)))
