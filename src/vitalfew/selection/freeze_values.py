"""The values at which variables are frozen."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.box import BoxTransform, extract_point, get_design_variable_names
from vitalfew.problem.goal_values import GoalValues
from vitalfew.problem.space import Space
from vitalfew.selection.predicted_goal import PredictedGoal, minimize_model
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.utils.arrays import Matrix, Vector

# With `freeze_at = "auto"`, a value replaces the nominal one if it is better in this many posterior draws.
DRAW_COUNT = 64
MIN_AGREEING_DRAWS = 63
# A table's medians come from this many rows.
MAX_MEDIAN_ROWS = 100_000


def get_default_values(dataset: PreprocessedDataset) -> dict[str, Any]:
    """Return the nominal values. A table's are its medians and modes, unless the study gives them."""
    values = dataset.space.nominal
    if not dataset.is_observational:
        return values
    for variable, column in zip(dataset.varying, dataset.x.T, strict=True):
        if variable.spec.nominal is not None:
            continue
        if variable.choices:
            encoded = np.bincount(column.astype(int)).argmax()
        else:
            encoded = np.quantile(column[:MAX_MEDIAN_ROWS], 0.5, method="lower")
        value = dataset.decode_column(variable.name, np.array([encoded])).tolist()[0]
        if isinstance(value, float):
            # Undoing the standardization leaves round-off errors, even on a zero.
            value = round(value, 12 - int(np.log10(max(map(abs, variable.bounds))))) + 0.0
        values[variable.name] = value
    return values


class FreezeValues:
    """Values of the design variables that favour a study's goal. Conditions stay at their nominal values.

    `rows` holds the inputs and outputs of the evaluations, in physical units.
    """

    def __init__(self, predicted: PredictedGoal, space: Space, rows: pd.DataFrame) -> None:
        self.predicted, self.goal, self.rows = predicted, predicted.goal, rows
        self.box = BoxTransform(space, get_design_variable_names(space))

    def apply_rule(self, freeze_at: str, defaults: dict[str, Any]) -> dict[str, Any]:
        """Return `defaults`, updated as `selection.freeze_at` says, and within the input constraints."""
        values, space = defaults, self.box.space
        if freeze_at == "best":
            values = defaults | self.get_best_observed()
        elif freeze_at == "surrogate":
            values = defaults | self.predicted_optimum
        return (
            extract_point(space.project_to_feasible(pd.DataFrame([values])), 0) if space.regions else values
        )

    def split_by_objective(self) -> list[FreezeValues]:
        """Return a single-objective copy for each objective."""
        copies = []
        for objective in self.goal.objectives:
            predicted = copy(self.predicted)
            predicted.goal = replace(self.goal, objectives=(objective,))
            copies.append(FreezeValues(predicted, self.box.space, self.rows))
        return copies

    def predict_goal_values(self, unit: Matrix) -> GoalValues:
        return self.predicted.predict_goal_values(self.box.to_columns(unit))

    def get_best_observed(self) -> dict[str, Any]:
        """Return the design variables of the best row."""
        row = self.goal.evaluate({name: column.to_numpy() for name, column in self.rows.items()}).best_row
        # A table's best row may have inactive or missing cells.
        values = {name: value for name, value in extract_point(self.rows, row).items() if pd.notna(value)}
        return self._decode_point(self.box.point_to_unit(self.box.space.nominal | values))

    @cached_property
    def predicted_optimum(self) -> dict[str, Any]:
        """The design variables at the surrogates' optimum."""
        start = self.box.point_to_unit(self.get_best_observed())
        return self._decode_point(minimize_model(self.predict_goal_values, self.box, start))

    def find_significant_improvements(self, names: list[str]) -> dict[str, Any]:
        """Return the optimal values of those `names` for which nearly all draws prefer them to nominal.

        With several objectives, no value is better in general.
        """
        if self.goal.is_multi_objective:
            return {}
        names = [name for name in names if name in self.box.names]
        optimum, nominal = self.predicted_optimum, self.box.space.nominal
        points = [optimum, *(optimum | {name: nominal[name]} for name in names)]
        columns = self.box.to_columns(np.array([self.box.point_to_unit(point) for point in points]))
        costs = self.predicted.predict_goal_values(columns, DRAW_COUNT).cost
        costs = np.broadcast_to(costs, (DRAW_COUNT, len(points)))
        counts = (costs[:, 1:] > costs[:, :1]).sum(axis=0)
        return {
            name: optimum[name]
            for name, count in zip(names, counts, strict=True)
            if count >= MIN_AGREEING_DRAWS
        }

    def _decode_point(self, unit: Vector) -> dict[str, Any]:
        return extract_point(self.box.to_points(unit)[self.box.names], 0)
