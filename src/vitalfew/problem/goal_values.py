"""The values of a goal's objectives and constraints at a set of points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True, eq=False)
class GoalValues:
    """Each objective's cost and each constraint's margin, on the last axis. Feasible is margin ≥ 0."""

    costs: Matrix
    margins: Matrix

    @classmethod
    def from_columns(cls, costs: Sequence[Any], margins: Sequence[Any]) -> GoalValues:
        stacked = np.stack(np.broadcast_arrays(*costs, *margins), axis=-1).astype(float)
        return cls(*np.split(stacked, [len(costs)], axis=-1))

    def __getitem__(self, rows: Any) -> GoalValues:
        return GoalValues(self.costs[rows], self.margins[rows])

    @property
    def cost(self) -> Vector:
        """The cost of a single-objective goal."""
        return self.costs.squeeze(axis=-1)

    @property
    def stacked(self) -> Matrix:
        """The costs and then the margins, as one array."""
        return np.concatenate([self.costs, self.margins], axis=-1)

    def with_values(self, stacked: Matrix) -> GoalValues:
        """Return the values of the same goal that `stacked` holds."""
        return GoalValues(*np.split(stacked, [self.costs.shape[-1]], axis=-1))

    @property
    def is_finite(self) -> Vector:
        return np.asarray(np.isfinite(self.stacked).all(axis=-1))

    @property
    def is_feasible(self) -> Vector:
        return np.asarray((self.margins >= 0).all(axis=-1))

    def keep_rows(self, mask: Vector) -> GoalValues:
        """Return a copy with NaN, as for a failure, in the rows outside `mask`."""
        return self.with_values(np.where(mask[:, None], self.stacked, np.nan))

    def rank_rows(self) -> Vector:
        """Return the rows, best first: feasible ones by cost, then the others by violation, then failures.

        With several objectives, the knee of the Pareto front comes first.
        """
        is_finite = self.is_finite
        stds = self.margins[is_finite].std(axis=0) if is_finite.any() else 1
        violations = (np.maximum(-self.margins, 0) / np.where(stds > 0, stds, 1)).sum(axis=1)
        if self.costs.shape[-1] == 1:
            return np.lexsort((self.cost, violations, ~is_finite))
        from vitalfew.problem.pareto import compute_pareto_ranks

        ranks, is_feasible = np.zeros(len(is_finite)), is_finite & (violations == 0)
        if is_feasible.any():
            ranks[is_feasible] = compute_pareto_ranks(self.costs[is_feasible])
        return np.lexsort((ranks, violations, ~is_finite))

    @property
    def best_row(self) -> int:
        return int(self.rank_rows()[0])
