"""Saltelli's (2010) design: pairs of points A and B, and A with each group's columns taken from B."""

import numpy as np

from vitalfew.utils.arrays import Groups, Matrix

# One low-discrepancy sequence gives no estimate of its own error. Independently scrambled replicates do.
MIN_REPLICATES = 4


def build_pick_freeze_design(
    groups: Groups, pair_count: int, seed: int, *, is_replicated: bool
) -> tuple[Matrix, int]:
    """Return points in the unit cube, and the number of pairs in a replicate.

    Each pair has the consecutive rows A, B and one per group.
    """
    from scipy.stats import qmc

    dimension, rng = sum(map(len, groups)), np.random.default_rng(seed)
    # Sobol' points are balanced in powers of two.
    power = max(pair_count // (MIN_REPLICATES if is_replicated else 1), 1).bit_length() - 1
    if is_replicated:
        replicate_size = 2**power
        replicates = range(pair_count // replicate_size)
        pairs = np.vstack([qmc.Sobol(2 * dimension, rng=rng).random_base2(power) for _ in replicates])
    else:
        replicate_size = pair_count
        pairs = qmc.Sobol(2 * dimension, rng=rng).random_base2(power + 1)[:pair_count]
    a, b = pairs[:, :dimension], pairs[:, dimension:]
    points = np.empty((dimension, len(pairs), len(groups) + 2))
    points[:] = a.T[:, :, None]
    points[:, :, 1] = b.T
    for index, group in enumerate(groups):
        points[list(group), :, index + 2] = b.T[list(group)]
    return points.reshape(dimension, -1).T, replicate_size
