"""Pareto dominance, the knee of a front, and its hypervolume. Costs have shape (points, objectives)."""

import moocore
import numpy as np

from vitalfew.utils.arrays import Matrix, Vector

# A front has a knee if it bulges towards the ideal point by this share of its ranges.
MIN_KNEE_BULGE = 0.05
# A hypervolume's reference point lies this share of the front's ranges beyond its worst costs.
REFERENCE_OFFSET = 0.1


def find_pareto_rows(costs: Matrix, is_candidate: Vector) -> Vector:
    """Return the nondominated rows in `is_candidate`, by first cost. Of equal rows, keep the first."""
    rows = np.flatnonzero(is_candidate)
    rows = rows[moocore.is_nondominated(costs[rows])] if len(rows) else rows
    return rows[np.argsort(costs[rows, 0], kind="stable")]


def normalize_costs(costs: Matrix, front: Matrix) -> Matrix:
    """Scale `costs` so that each objective's best value in `front` is 0 and its worst is 1."""
    ranges = np.ptp(front, axis=0)
    return (costs - front.min(axis=0)) / np.where(ranges > 0, ranges, 1)


def find_knee(front: Matrix) -> int:
    """Return the row with the least sum of normalized costs, or the minimax row if `front` has no knee."""
    normalized = normalize_costs(front, front)
    totals = normalized.sum(axis=1)
    if totals.min() < totals[normalized.argmin(axis=0)].min() - MIN_KNEE_BULGE:
        return int(totals.argmin())
    return int((normalized.max(axis=1) + 1e-6 * totals).argmin())


def compute_pareto_ranks(costs: Matrix) -> Vector:
    """Return sort keys: the knee first, then by dominance layer, and within one by distance to the ideal."""
    layers = moocore.pareto_rank(costs)
    front = np.flatnonzero(layers == layers.min())
    distances = np.linalg.norm(normalize_costs(costs, costs[front]), axis=1)
    distances[front[find_knee(costs[front])]] = 0
    return layers + distances / (1 + distances)


def compute_hypervolume_history(costs: Matrix, is_candidate: Vector) -> Vector:
    """Return the hypervolume of the candidate rows up to each row, as a share of the final one."""
    normalized = normalize_costs(costs, costs[find_pareto_rows(costs, is_candidate)])
    volumes, front = np.zeros(len(costs)), normalized[:0]
    for row in np.flatnonzero(is_candidate):
        if not (front <= normalized[row]).all(axis=1).any():
            front = moocore.filter_dominated(np.vstack([front, normalized[row]]))
            volumes[row] = moocore.hypervolume(front, ref=1 + REFERENCE_OFFSET)
    return np.maximum.accumulate(volumes) / volumes.max()
