"""The transform between physical points and the unit box in which optimizers search."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.space import Space
from vitalfew.utils.arrays import Matrix, Vector


class BoxTransform:
    """Scale the coordinate of each free variable linearly to [0, 1] between its bounds.

    Parameters
    ----------
    space : Space
    names : sequence of str
        The free variables, in the order of the unit box's axes.
    fixed : mapping, optional
        Values of variables outside `names`. Any other variable is fixed at its nominal value.
    """

    def __init__(self, space: Space, names: Sequence[str], fixed: Mapping[str, Any] | None = None) -> None:
        self.space = space
        self.names = list(names)
        self.variables = [space[name] for name in names]
        values, free_names = space.nominal | dict(fixed or {}), set(names)
        self.fixed = {name: value for name, value in values.items() if name not in free_names}
        bounds = [
            variable.bounds if variable.choices else variable.to_coordinates(variable.bounds)
            for variable in self.variables
        ]
        self.low, self.high = np.array(bounds, float).reshape(-1, 2).T
        self.is_discrete = np.array([variable.is_discrete for variable in self.variables], bool)

    def __len__(self) -> int:
        return len(self.names)

    def to_columns(self, unit: Matrix) -> dict[str, Any]:
        """Return the physical values of every variable at `unit`, of shape (points, free variables)."""
        unit = np.clip(np.atleast_2d(unit), 0, 1)
        coordinates = (self.low * (1 - unit) + self.high * unit).T
        columns = {
            variable.name: variable.from_coordinates(column)
            for variable, column in zip(self.variables, coordinates, strict=True)
        }
        for name, value in self.fixed.items():
            columns[name] = np.full(len(unit), value, object if self.space[name].choices else None)
        return {name: columns[name] for name in self.space.names}

    def to_points(self, unit: Matrix) -> pd.DataFrame:
        return pd.DataFrame(self.to_columns(unit))

    def to_unit(self, points: Any) -> Matrix:
        """Return the unit coordinates of `points`, of shape (points, free variables), without clipping."""
        columns = [variable.to_coordinates(points[variable.name]) for variable in self.variables]
        return (np.array(columns).T - self.low) / (self.high - self.low)

    def point_to_unit(self, point: Mapping[str, Any]) -> Vector:
        """Return the unit coordinates of one `point`, clipped to the box."""
        return np.clip(self.to_unit({name: [point[name]] for name in self.names})[0], 0, 1)


def get_design_variable_names(space: Space) -> list[str]:
    """Return the names of the variables that an optimizer may change."""
    return [variable.name for variable in space.varying if variable.spec.role == "design"]


def extract_point(points: pd.DataFrame, row: int) -> dict[str, Any]:
    """Return the row at index `row` as Python scalars. `points.iloc[row]` would cast integers to floats."""
    return {name: column.iloc[[row]].tolist()[0] for name, column in points.items()}
