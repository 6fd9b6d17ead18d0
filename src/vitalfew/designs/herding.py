"""Kernel herding: selecting points one at a time so that their kernel density follows a target's.

Chen, Y., Welling, M. and Smola, A. (2010). Super-samples from kernel herding. Proceedings of the 26th
    Conference on Uncertainty in Artificial Intelligence, 109-116.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from vitalfew.problem.variables import Variable
from vitalfew.utils.arrays import Matrix, Vector

# Larger sets of points are subsampled to this size.
MAX_HERDING_POINTS = 2_048


def compute_rank_coordinates(
    variables: Sequence[Variable], reference: pd.DataFrame, points: pd.DataFrame
) -> Matrix:
    """Return the rank in [0, 1] of each value of `points` within `reference`, for any distribution."""
    ranks = np.empty((len(points), len(variables)), np.float32)
    for i, variable in enumerate(variables):
        levels, counts = np.unique(variable.to_coordinates(reference[variable.name]), return_counts=True)
        midranks = (counts.cumsum() - counts / 2) / len(reference)
        ranks[:, i] = np.interp(
            variable.to_coordinates(points[variable.name]), levels, midranks, left=0, right=1
        )
    return ranks


def compute_similarities(first: Matrix, second: Matrix, dimension: int | None = None) -> Matrix:
    """Return the kernel exp(-‖a - b‖₁ / √d) between the rows of `first` and those of `second`.

    In many dimensions it measures mostly one-dimensional projections, and then two-dimensional ones.
    """
    return np.exp(-cdist(first, second, "cityblock") / np.sqrt(dimension or first.shape[1]))


def compute_density(locations: Matrix, points: Matrix) -> Vector:
    """Return the sum over `points` of the kernel at each of `locations`."""
    if not len(points):
        return np.zeros(len(locations))
    subsample = points[:: ceil(len(points) / MAX_HERDING_POINTS)]
    return compute_similarities(locations, subsample).mean(axis=1) * len(points)


def select_representatives(points: Matrix, target: Matrix, count: int) -> list[int]:
    """Return the indices of `count` of `points`, every prefix of which is distributed like `target`."""
    points = points[:MAX_HERDING_POINTS]
    target_density, density = compute_density(points, target) / len(target), np.zeros(len(points))
    selected: list[int] = []
    while len(selected) < min(count, len(points)):
        # Centered, since the first point would otherwise always be the most central one.
        excess = density - len(selected) * target_density
        excess[selected] = np.inf
        selected.append(int(excess.round(9).argmin()))
        density += compute_similarities(points, points[selected[-1:]])[:, 0]
    return selected
