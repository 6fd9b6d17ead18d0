"""What an optimization's evaluations show: the best design, and for several objectives the Pareto front.

A result depends on the evaluations alone, so it serves any optimizer. `dispatch.build_result` selects the
class for a goal.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset
from vitalfew.optimize.incumbent import DesignEstimate, estimate_pareto_front, select_incumbent
from vitalfew.optimize.interface import match_fixed_values
from vitalfew.optimize.models.composite import CompositeObjective
from vitalfew.optimize.models.encoding import Encoding
from vitalfew.optimize.models.history import History
from vitalfew.optimize.pareto_analysis import classify_pareto_variables
from vitalfew.optimize.post_optimality import analyze_optimum, find_active_bounds
from vitalfew.problem.box import BoxTransform, extract_point, get_design_variable_names
from vitalfew.problem.goal_values import GoalValues
from vitalfew.problem.objectives import Goal
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.problem.outputs import compute_derived_outputs
from vitalfew.problem.pareto import find_knee, find_pareto_rows
from vitalfew.problem.space import Space
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.parallel import limit_blas_threads
from vitalfew.utils.records import Document


class SelectedDesign(NamedTuple):
    row: int
    # A table of one row.
    outputs: pd.DataFrame
    is_feasible: bool
    # Under noise, the estimate that `outputs` and `is_feasible` come from.
    estimate: DesignEstimate | None = None


@dataclass(frozen=True, eq=False)
class OptimizationResult(ABC):
    goal: Goal
    space: Space
    outputs: Mapping[str, OutputSpec]
    fixed_values: dict[str, Any]
    dataset: Dataset

    @classmethod
    def find_reported_rows(cls, values: GoalValues, *, extremes_only: bool) -> list[int]:
        """Return the rows of `values` that would be reported. `extremes_only` selects a front's ends."""
        return [values.best_row]

    @cached_property
    def history(self) -> History:
        encoding = Encoding(self.space, self.fixed_values)
        composite = CompositeObjective(self.goal, self.outputs, encoding, list(self.dataset.outputs))
        return History(self.dataset, composite)

    @cached_property
    def goal_values(self) -> GoalValues:
        """By row. NaN unless it is a design that the simulator itself evaluated."""
        values = self.goal.evaluate(self.dataset.columns)
        if not values.is_finite.any():
            return values
        return values.keep_rows(self.history.is_design & ~self.history.is_imported)

    @property
    def nominal_objective(self) -> float:
        """The first objective's mean at the nominal point, or NaN if that was not evaluated."""
        costs = self.goal_values.costs[match_fixed_values(self.dataset.points, self.space.nominal), 0]
        return float(pd.Series(self.goal.objectives[0].sign * costs).mean())

    @property
    def analysis(self) -> tuple[pd.DataFrame, Document] | None:
        """The table and the metadata of the front or the fit, if the goal has one."""
        return None

    @abstractmethod
    def select_design(self) -> SelectedDesign:
        """Return the design to report."""

    def describe_best(self, spent: int, unspent: int) -> Document:
        """Return the keys of `Run.best`, except the headline.

        `spent` counts the optimizer's own evaluations, which are the last rows. `unspent` is its remaining
        budget.
        """
        with limit_blas_threads():
            design = self.select_design()
            signs = [objective.sign for objective in self.goal.objectives]
            values = (self._compute_costs(np.array([design.row]), design.outputs)[0] * signs).tolist()
            outputs = extract_point(design.outputs, 0)
            best: Document = {
                "point": extract_point(
                    self.space.add_derived_inputs(self.dataset.points.iloc[[design.row]]), 0
                ),
                "outputs": {name: None if pd.isna(value) else value for name, value in outputs.items()},
                "feasible": design.is_feasible,
                **self._describe_objectives(values),
            }
            if design.estimate:
                half_width = design.estimate.compute_half_width(self.history)
                best["low"], best["high"] = values[0] - half_width, values[0] + half_width
                best["repeats"] = len(design.estimate.replicate_rows)
            best |= self._describe_noise() | self._describe_optimality(design, spent)
        best["unspent"] = unspent
        if units := {name: spec.unit for name, spec in self.outputs.items() if spec.unit}:
            best["units"] = units
        return best

    def _describe_objectives(self, values: list[float]) -> Document:
        return {"objective": values[0]}

    def _describe_noise(self) -> Document:
        history = self.history
        if not history.is_stochastic:
            return {}
        stds = zip(history.composite.outputs, history.output_noise.std.tolist(), strict=True)
        return {"noise": {name: std for name, std in stds if std}}

    def _describe_optimality(self, design: SelectedDesign, spent: int) -> Document:
        return {"bounds": find_active_bounds(self.history, design.row), "binding": []}

    def _select_best_observation(self) -> SelectedDesign:
        row = self.goal_values.best_row
        return SelectedDesign(row, self.dataset.outputs.iloc[[row]], bool(self.goal_values.is_feasible[row]))

    def _select_best_estimate(self) -> SelectedDesign:
        estimate = select_incumbent(self.history)
        outputs = self._estimate_outputs([estimate])
        return SelectedDesign(estimate.row, outputs, estimate.is_feasible(self.history), estimate)

    def _estimate_outputs(self, estimates: Sequence[DesignEstimate]) -> pd.DataFrame:
        """Return every output of each design: as estimated, derived from those, or its replicates' mean."""
        dataset, rows = self.dataset, [estimate.row for estimate in estimates]
        means = [dataset.outputs.iloc[estimate.replicate_rows].mean() for estimate in estimates]
        outputs = pd.DataFrame(means, dataset.outputs.index[rows], dataset.outputs.columns, float)
        if estimates and (names := self.history.composite.outputs):
            outputs[names] = np.array([estimate.outputs for estimate in estimates])
        inputs = self.space.add_derived_inputs(dataset.points.iloc[rows])
        inputs = inputs.rename(columns=self.space.declarations.simulator_names)
        return outputs.assign(
            **compute_derived_outputs(self.outputs, Dataset(inputs, outputs).columns, len(rows))
        )

    def _compute_costs(self, rows: Vector, outputs: pd.DataFrame) -> Matrix:
        """Return shape (rows, objectives), at the points of `rows` with these `outputs`."""
        columns = Dataset(self.dataset.points.iloc[rows], outputs).columns
        costs = [
            objective.sign * objective.expression.evaluate(columns) for objective in self.goal.objectives
        ]
        return np.column_stack([np.broadcast_to(cost, len(rows)) for cost in costs])


class SingleObjectiveResult(OptimizationResult):
    def select_design(self) -> SelectedDesign:
        return self._select_best_estimate() if self.history.is_stochastic else self._select_best_observation()

    def _describe_optimality(self, design: SelectedDesign, spent: int) -> Document:
        return analyze_optimum(self.history, design.row, spent, is_feasible=design.is_feasible)


class MultiObjectiveResult(OptimizationResult):
    @classmethod
    def find_reported_rows(cls, values: GoalValues, *, extremes_only: bool) -> list[int]:
        rows = find_pareto_rows(values.costs, values.is_finite & values.is_feasible)
        if extremes_only and len(rows):
            rows = rows[values.costs[rows].argmin(axis=0)]
        return [values.best_row, *rows.tolist()]

    @cached_property
    def analysis(self) -> tuple[pd.DataFrame, Document]:
        """The front's inputs, outputs and objectives, sorted by the first cost, and its metadata."""
        rows, outputs = self._front
        points = self.space.add_derived_inputs(self.dataset.points.iloc[rows])
        costs = self._compute_costs(rows, outputs)
        table = pd.concat([points, outputs], axis=1).reset_index(drop=True)
        for objective, column in zip(self.goal.objectives, costs.T, strict=True):
            table[objective.name] = table.get(objective.name, objective.sign * column)
        names = [name for name in get_design_variable_names(self.space) if name not in self.fixed_values]
        return table, {
            "inputs": list(points),
            "outputs": list(outputs),
            "knee": find_knee(costs) if len(rows) else None,
            "roles": classify_pareto_variables(BoxTransform(self.space, names), points, costs),
        }

    def select_design(self) -> SelectedDesign:
        """Return the knee of the front, or the least infeasible design if the front is empty."""
        rows, outputs = self._front
        if not len(rows):
            return self._select_best_observation()._replace(is_feasible=False)
        index = find_knee(self._compute_costs(rows, outputs))
        return SelectedDesign(int(rows[index]), outputs.iloc[[index]], is_feasible=True)

    @cached_property
    def _front(self) -> tuple[Vector, pd.DataFrame]:
        """The rows of the front by their first cost, and their outputs without noise."""
        if not self.history.is_stochastic:
            values = self.goal_values
            rows = find_pareto_rows(values.costs, values.is_finite & values.is_feasible)
            return rows, self.dataset.outputs.iloc[rows]
        with limit_blas_threads():
            estimates = estimate_pareto_front(self.history)
        return np.array([estimate.row for estimate in estimates], int), self._estimate_outputs(estimates)

    def _describe_objectives(self, values: list[float]) -> Document:
        names = [objective.name for objective in self.goal.objectives]
        return {"objectives": dict(zip(names, values, strict=True))}
