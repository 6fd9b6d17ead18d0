"""A goal as the objective function that SciPy's and Optuna's optimizers call, within a budget."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset, PointKey, Points, build_point_keys
from vitalfew.optimize.interface import OptimizationProblem, match_fixed_values
from vitalfew.problem.box import BoxTransform
from vitalfew.problem.goal_values import GoalValues
from vitalfew.utils.arrays import Matrix, Vector


class BudgetExhaustedError(Exception):
    """The optimizer has requested more evaluations than its limit allows."""


class CallbackObjective:
    """Evaluates and caches points of the unit box of all the varying variables.

    Parameters
    ----------
    problem : OptimizationProblem
    initial : Dataset
        The evaluations that the optimizer starts from.
    replayed : Dataset
        A resumed search's earlier evaluations. They are revealed only as it requests them again, so that it
        repeats its path. If it deviates, as after an upgrade, it gets the rest at once.
    budget : int
        It includes `replayed`.
    simulate : callable
        Evaluates new points.

    Attributes
    ----------
    x, goal_values, is_eligible
        By evaluation: its point, its values (NaN if it failed), and whether it has the fixed values.
    limit : int
        The value of `evaluation_count` at which the current phase ends.
    """

    def __init__(
        self,
        problem: OptimizationProblem,
        initial: Dataset,
        replayed: Dataset,
        budget: int,
        simulate: Callable[[Points], Dataset],
    ) -> None:
        self.goal, self.space = problem.goal, problem.space
        self.box = BoxTransform(self.space, self.space.varying.names)
        self.budget = self.limit = budget
        self.evaluation_count = 0
        self._fixed_values, self._simulate = problem.fixed_values, simulate
        self._output_names = initial.outputs.columns
        self._replayed = replayed
        self._unrevealed_rows = {key: row for row, key in enumerate(self._build_keys(replayed.points))}
        self.x: Matrix = np.empty((0, len(self.box)))
        self.goal_values = self._evaluate_goal(initial)[:0]
        self.is_eligible: Vector = np.empty(0, bool)
        self._rows_by_key: dict[PointKey, int] = {}
        # By variable, the physical value of each unit coordinate seen, since a round trip may not be exact.
        self._exact_values: list[dict[float, Any]] = [{} for _ in self.box.names]
        self._append_rows(initial)

        finite = self.goal_values[self.goal_values.is_finite].stacked
        if not len(finite):
            finite = np.ones((1, finite.shape[1]))
        observed, stds = self.goal_values.with_values(finite), finite.std(axis=0)
        self._scales = observed.with_values(np.where(stds > 0, stds, 1))
        self._failure_values = GoalValues(
            observed.costs.max(axis=0) + self._scales.costs,
            observed.margins.min(axis=0).clip(max=0) - self._scales.margins,
        )

    @property
    def remaining_budget(self) -> int:
        return min(self.limit, self.budget) - self.evaluation_count

    @property
    def best_row(self) -> int:
        return self.goal_values.keep_rows(self.is_eligible).best_row

    def to_unit(self, points: Points) -> Matrix:
        """Return the unit coordinates of `points`, and record the exact values behind them."""
        unit = self.box.to_unit(points)
        for exact, name, column in zip(self._exact_values, self.box.names, unit.T, strict=True):
            exact.update(zip(column.tolist(), points[name].tolist(), strict=True))
        return unit

    def evaluate(self, unit: Matrix) -> GoalValues:
        """Return the goal's values at the points `unit`, evaluated as one batch.

        Raises BudgetExhaustedError after evaluating those that fit, if the others exceed the limit.
        """
        points = self._build_points(np.atleast_2d(unit))
        keys = self._build_keys(points)
        if self._unrevealed_rows and (batch := self._select_new_points(keys)):
            is_repeated_path = batch.keys() <= self._unrevealed_rows.keys()
            revealed = list(batch if is_repeated_path else self._unrevealed_rows)
            self._charge_rows(self._replayed[[self._unrevealed_rows.pop(key) for key in revealed]])
        if batch := self._select_new_points(keys):
            # An external evaluation may return other settings than those requested.
            self._rows_by_key |= {key: len(self.x) + offset for offset, key in enumerate(batch)}
            self._charge_rows(self._simulate(points.iloc[list(batch.values())]))
        if not self._rows_by_key.keys() >= set(keys):
            raise BudgetExhaustedError
        return self.goal_values[[self._rows_by_key[key] for key in keys]]

    def evaluate_penalized(self, unit: Matrix) -> GoalValues:
        """Like `evaluate`, on a common scale, and with a failure worse than any initial evaluation."""
        values = self.evaluate(unit).stacked
        penalized = np.where(np.isnan(values), self._failure_values.stacked, values)
        return self.goal_values.with_values(penalized / self._scales.stacked)

    def _build_points(self, unit: Matrix) -> Points:
        columns = self.box.to_columns(unit)
        for exact, name, column in zip(self._exact_values, self.box.names, unit.T.tolist(), strict=True):
            columns[name][:] = [exact.get(u, value) for u, value in zip(column, columns[name], strict=True)]
        return self.space.reset_inactive(
            self.space.project_to_feasible(pd.DataFrame(columns), self._fixed_values)
        )

    def _build_keys(self, points: Points) -> list[PointKey]:
        return build_point_keys(self.space.round_points(points))

    def _select_new_points(self, keys: list[PointKey]) -> dict[PointKey, int]:
        """Return the index in `keys` of each unevaluated point, as far as the budget allows."""
        indices = {key: index for index, key in enumerate(keys) if key not in self._rows_by_key}
        return dict(list(indices.items())[: max(self.remaining_budget, 0)])

    def _evaluate_goal(self, dataset: Dataset) -> GoalValues:
        outputs = dataset.outputs.reindex(columns=self._output_names)
        values = self.goal.evaluate(Dataset(dataset.points, outputs).columns)
        return values.keep_rows(values.is_finite)

    def _append_rows(self, dataset: Dataset) -> None:
        keys = self._build_keys(dataset.points)
        self._rows_by_key |= {key: len(self.x) + offset for offset, key in enumerate(keys)}
        self.x = np.vstack([self.x, self.to_unit(dataset.points)])
        values = np.vstack([self.goal_values.stacked, self._evaluate_goal(dataset).stacked])
        self.goal_values = self.goal_values.with_values(values)
        self.is_eligible = np.r_[self.is_eligible, match_fixed_values(dataset.points, self._fixed_values)]

    def _charge_rows(self, dataset: Dataset) -> None:
        self._append_rows(dataset)
        self.evaluation_count += len(dataset)
