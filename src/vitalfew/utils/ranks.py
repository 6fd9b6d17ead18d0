"""Ranks and jitter, for the measures that should not depend on how values are spaced."""

import numpy as np

from vitalfew.utils.arrays import Vector

JITTER = 1e-10


def compute_ranks(column: Vector) -> Vector:
    """Return ranks from 0. Tied values share their mean rank, so that the row order cannot affect a score."""
    order = np.argsort(column)
    ordered = column[order]
    changes = ordered[1:] != ordered[:-1]
    result = np.empty(len(column))
    if changes.all():
        result[order] = np.arange(len(column))
    else:
        starts = np.flatnonzero(np.r_[True, changes])
        sizes = np.diff(starts, append=len(column))
        result[order] = np.repeat(starts + (sizes - 1) / 2, sizes)
    return result


def compute_standardized_ranks(column: Vector) -> Vector:
    """Return ranks with mean 0 and standard deviation 1."""
    centered = compute_ranks(column) - (len(column) - 1) / 2
    return centered / (centered.std() or 1.0)


def add_jitter(column: Vector, rng: np.random.Generator) -> Vector:
    """Break the ties of a standardized `column`. On larger values the jitter would be lost to rounding."""
    return column + rng.uniform(-JITTER, JITTER, len(column))
