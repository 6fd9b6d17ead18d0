"""Recognizing a factorial or response-surface design by the few levels of its inputs."""

from dataclasses import dataclass

import numpy as np

from vitalfew.utils.arrays import Matrix, Vector

# A rotatable central composite design has five levels, the most of any classical design.
MAX_LEVELS = 5


@dataclass(frozen=True)
class DesignDetectionSettings:
    # The most contrasts, which bounds the cost of the model search.
    max_contrasts: int = 130
    # The most rows, for the same reason.
    max_rows: int = 1_200
    # Measured settings scatter about their levels, in total by up to this fraction of the range.
    max_scatter: float = 0.1
    # A long tail also leaves wide gaps, but with more than this fraction of the rows at one apparent level.
    max_level_fraction: float = 0.75
    # The fraction of the inputs that must have few levels. The others are covariates.
    min_factor_fraction: float = 2 / 3


SETTINGS = DesignDetectionSettings()


def count_levels(column: Vector) -> int:
    """Return the number of settings in `column`, counting nearly equal values as one."""
    distinct = np.unique(column)
    gaps = np.diff(distinct) / (np.ptp(distinct) or 1)
    is_wide = gaps > SETTINGS.max_scatter
    cluster_sizes = np.bincount(np.searchsorted(distinct[1:][is_wide], column, side="right"))
    is_clustered = gaps[
        ~is_wide
    ].sum() <= SETTINGS.max_scatter and cluster_sizes.max() <= SETTINGS.max_level_fraction * len(column)
    return len(cluster_sizes) if is_clustered and len(distinct) > MAX_LEVELS else len(distinct)


def is_factorial_design(x: Matrix) -> bool:
    """Return whether the inputs of `x`, except for a few covariates, were each set to a few levels."""
    if len(x) > SETTINGS.max_rows:
        return False
    level_counts = np.array([count_levels(column) for column in x.T])
    is_factor = level_counts <= min(MAX_LEVELS, len(x) / 2)
    contrast_count = (np.minimum(level_counts, MAX_LEVELS) - 1).sum()
    return bool(is_factor.mean() >= SETTINGS.min_factor_fraction and contrast_count <= SETTINGS.max_contrasts)
