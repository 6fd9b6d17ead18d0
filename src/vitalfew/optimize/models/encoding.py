"""The local models' coordinates: ordered variables scaled to [0, 1], and one-hot columns for choices."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Points
from vitalfew.problem.box import BoxTransform
from vitalfew.problem.feasible_region import POOL_SIZE
from vitalfew.problem.space import Space
from vitalfew.utils.arrays import Matrix, Vector

# The coordinate of a selected choice, so that a change of choice is as far as a long step of a number.
ONE_HOT_VALUE = 0.4
# Encoded points that differ by less in every column are the same point.
POINT_TOLERANCE = 1e-9


def is_among(x: Vector, points: Matrix) -> bool:
    """Return whether the encoded point `x` is a row of `points`."""
    return bool((abs(points - x).max(axis=1, initial=0) < POINT_TOLERANCE).any())


class Encoding:
    """Converts between tables of physical values and arrays `x` of shape (points, columns).

    The variables in `fixed_values` never move, although evaluations at other values of theirs inform the
    models.
    """

    def __init__(self, space: Space, fixed_values: Mapping[str, Any]) -> None:
        self.space, self.fixed_values = space, dict(fixed_values)
        self.box = box = BoxTransform(space, space.varying.names)
        widths = [len(variable.choices) if variable.choices else 1 for variable in box.variables]
        self._first_columns = dict(zip(box.names, np.cumsum([0, *widths]).tolist(), strict=False))
        # By column: the index of its variable, and that variable's kind.
        self.variable_indices = indices = np.repeat(np.arange(len(box)), widths)
        self.is_choice = np.array([bool(variable.choices) for variable in box.variables])[indices]
        self.is_stepped = box.is_discrete[indices] & ~self.is_choice
        self.is_movable = ~np.isin(box.names, list(fixed_values))[indices]
        # By column: the unit coordinate that `box` gives its choice.
        self._choice_coordinates = np.concatenate([np.linspace(0, 1, width) for width in widths])
        self._switches = {
            self._first_columns[name]: switch
            for region in space.regions
            for name, switch in region.switches.items()
        }

    def __len__(self) -> int:
        return len(self.variable_indices)

    def select_columns(self, names: Iterable[str]) -> Vector:
        """Return the mask of the columns of the variables `names`."""
        return np.isin(self.variable_indices, np.flatnonzero(np.isin(self.box.names, list(names))))

    def encode_points(self, points: Any) -> Matrix:
        unit = self.box.to_unit(points)[:, self.variable_indices]
        return np.where(
            self.is_choice, ONE_HOT_VALUE * (abs(unit - self._choice_coordinates) < POINT_TOLERANCE), unit
        )

    def decode_points(self, x: Matrix) -> Points:
        """Return valid points: on their levels, within the input constraints, and nominal where inactive."""
        x = np.atleast_2d(x)
        unit = np.zeros((len(x), len(self.box)))
        np.add.at(
            unit.T, self.variable_indices, np.where(self.is_choice, (x > 0) * self._choice_coordinates, x).T
        )
        columns = self.box.to_columns(unit)
        for name, value in self.fixed_values.items():
            columns[name] = np.full(len(x), value, object if self.space[name].choices else None)
        return self.space.reset_inactive(
            self.space.project_to_feasible(pd.DataFrame(columns), self.fixed_values)
        )

    def snap_point(self, x: Vector) -> Vector:
        """Return the encoded point that would be evaluated for `x`, apart from the rounding of decimals."""
        if self.is_stepped.any() or self.space.regions or self.space.declarations.activation_conditions:
            return self.encode_points(self.decode_points(x))[0]
        return np.where(self.is_movable, x.clip(0, 1), x)

    def is_feasible(self, x: Vector) -> bool:
        """Return whether the point that `x` decodes to meets the input constraints."""
        return not self.space.regions or bool(self.space.is_feasible(self.decode_points(x))[0])

    def sample_points(self, count: int, rng: np.random.Generator) -> Points:
        """Return `count` random designs from the declared distributions."""
        points = self.space.unit_to_points(rng.random((count, len(self.box))))
        rows = rng.integers(POOL_SIZE, size=count)
        constrained = {
            name: region.pool[name][rows] for region in self.space.regions for name in region.names
        }
        return self.decode_points(self.encode_points(points.assign(**constrained)))

    def decode_columns(self, x: Matrix, names: Iterable[str], *, snap: bool = False) -> dict[str, Any]:
        """Return the physical values of `names`. Stepped variables are continuous, unless `snap` is set."""
        columns = {}
        for name in names:
            variable, first = self.space[name], self._first_columns.get(name)
            if first is None:
                columns[name] = np.full(len(x), variable.nominal)
            elif variable.choices:
                codes = x[:, first : first + len(variable.choices)].argmax(axis=1)
                columns[name] = variable.from_coordinates(codes)
            else:
                low, high = self._get_coordinate_range(first)
                coordinates = low + (high - low) * x[:, first]
                values = np.exp(coordinates) if variable.spec.log else coordinates
                columns[name] = variable.snap_values(values) if snap else values
        return columns

    def get_configuration(self, x: Matrix) -> Matrix:
        """Return, for each column, whether it is a selected choice or a switch that is off."""
        configuration = self.is_choice & (x > 0)
        for column, switch in self._switches.items():
            values = self.decode_columns(np.atleast_2d(x), [switch.name], snap=True)[switch.name]
            configuration[..., column] = switch.is_off(values).reshape(x.shape[:-1])
        return configuration

    def get_bounds(self, x: Vector) -> Matrix:
        """Return the bounds, of shape (2, columns), within which each switch stays as it is at `x`."""
        bounds = np.repeat([[0.0], [1.0]], len(self), axis=1)
        for column, switch in self._switches.items():
            ends = switch.get_bounds(self.decode_columns(x[None], [switch.name], snap=True)[switch.name])
            low, high = self._get_coordinate_range(column)
            bounds[:, column] = (switch.variable.to_coordinates(ends)[:, 0] - low) / (high - low)
        return bounds

    def find_active_columns(self, x: Vector) -> Vector:
        """Return the mask of the columns whose variables are switched on at `x`."""
        has_range = np.ptp(self.get_bounds(x), axis=0) > 0
        conditions = self.space.declarations.activation_conditions
        if not conditions:
            return has_range
        names = {name for condition in conditions.values() for name in condition.names} | set(conditions)
        values = self.decode_columns(x[None], names.intersection(self.space.names), snap=True)
        inactive = [name for name, is_inactive in self.space.find_inactive(values).items() if is_inactive[0]]
        return has_range & ~self.select_columns(inactive)

    def find_free_columns(self, x: Vector) -> Vector:
        """Return the mask of the ordered columns that a step from `x` may move."""
        return self.is_movable & ~self.is_choice & self.find_active_columns(x)

    def get_adjacent_levels(self, x: Vector, column: int) -> Vector:
        """Return the next lower and higher levels of a stepped `column`. At a bound, one is its own value."""
        variable = self.box.variables[self.variable_indices[column]]
        low, high = self._get_coordinate_range(column)
        value = variable.from_coordinates(np.array([low + (high - low) * x[column]]))[0]
        return (variable.to_coordinates(variable.get_adjacent_levels(value)) - low) / (high - low)

    def list_adjacent_configurations(self, x: Vector) -> list[Vector]:
        """Return the points that differ from `x` in one choice or switch, or two if constraints require."""
        is_alternative = self.is_choice & self.is_movable & self.find_active_columns(x) & (x == 0)
        points: list[Vector] = []
        for region in self.space.regions:
            if region.switches or is_alternative[self.select_columns(region.names)].any():
                is_alternative &= ~self.select_columns(region.names)
                values = self.decode_columns(x[None], self.space.names, snap=True)
                neighbors = pd.DataFrame(region.find_neighbors(values, self.fixed_values))
                unchanged = {name: value[0] for name, value in values.items() if name not in neighbors}
                encoded = self.encode_points(self.space.reset_inactive(neighbors.assign(**unchanged)))
                is_different = (self.get_configuration(encoded) != self.get_configuration(x)).any(axis=1)
                points.extend(encoded[is_different])
        for column in np.flatnonzero(is_alternative):
            point = np.where(self.variable_indices == self.variable_indices[column], 0, x)
            point[column] = ONE_HOT_VALUE
            points.append(point)
        return points

    def _get_coordinate_range(self, column: int) -> tuple[float, float]:
        index = self.variable_indices[column]
        return self.box.low[index], self.box.high[index]
