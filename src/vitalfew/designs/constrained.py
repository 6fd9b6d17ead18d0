"""Space-filling designs within the feasible regions of input constraints."""

import numpy as np
import pandas as pd

from vitalfew.designs.herding import compute_rank_coordinates, compute_similarities
from vitalfew.problem.feasible_region import POOL_SIZE
from vitalfew.problem.space import Space
from vitalfew.utils.arrays import Matrix

# Later points are used in the order in which they were sampled.
MAX_HERDED_POINTS = POOL_SIZE // 3
# The quantiles that define an unconstrained variable's rank coordinates.
REFERENCE_SIZE = 256


def fill_feasible_regions(space: Space, points: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `points` with each region's variables replaced by values that fill that region.

    Each point depends only on those before it, so a larger design starts with a smaller one.
    """
    constrained_names = {name for region in space.regions for name in region.names}
    unconstrained = [variable for variable in space.varying if variable.name not in constrained_names]
    herded_points = points[:MAX_HERDED_POINTS]
    grid = np.tile((np.arange(REFERENCE_SIZE)[:, None] + 0.5) / REFERENCE_SIZE, len(space.varying))
    assigned = compute_rank_coordinates(unconstrained, space.unit_to_points(grid), herded_points)
    for index, region in enumerate(space.regions):
        samples = pd.DataFrame(
            region.sample_points(POOL_SIZE + len(points) - len(herded_points), seed + index)
        )
        pool = samples[:POOL_SIZE]
        candidates = compute_rank_coordinates([space[name] for name in region.names], pool, pool)
        selected = _select_by_herding(candidates, assigned)
        assigned = np.hstack([assigned, candidates[selected]])
        rows = [*selected, *range(POOL_SIZE, len(samples))]
        points = points.assign(**{name: samples[name].to_numpy()[rows] for name in region.names})
    return points


def _select_by_herding(candidates: Matrix, assigned: Matrix) -> list[int]:
    """Return, for each row of `assigned`, the candidate that gives the lowest joint kernel density.

    `assigned` holds the coordinates of the variables that already have values.
    """
    row_count, assigned_count = assigned.shape
    dimension = candidates.shape[1] + assigned_count
    similarities = compute_similarities(candidates, candidates, dimension)
    similarities -= similarities.mean(axis=1, keepdims=True)
    if assigned_count:
        row_weights = compute_similarities(assigned, assigned, dimension)
    else:
        row_weights = np.ones((row_count, row_count))
    # Uniformity within the region weighs as much as joint uniformity with the other variables.
    row_weights += np.exp(-assigned_count / 3 / np.sqrt(dimension))
    selected: list[int] = []
    contributions = np.empty((row_count, len(candidates)))
    for row in range(row_count):
        density = row_weights[row, :row] @ contributions[:row]
        density[selected] = np.inf
        selected.append(int(density.round(9).argmin()))
        contributions[row] = similarities[:, selected[-1]]
    return selected
