"""Matching of the rows of a submitted file to the exported points, and the settings that were actually used.

Distances are maximum norms in the unit box, and so fractions of a variable's range.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.box import BoxTransform
from vitalfew.problem.space import Space
from vitalfew.problem.variables import Variable
from vitalfew.store.migrations import FORMAT_1_REPLICATE_OFFSET
from vitalfew.tables.variable_values import parse_variable_value
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import InputError

POINT_ID_PATTERN = re.compile(r"k[0-9a-f]{6,}")


@dataclass(frozen=True)
class MatchingSettings:
    # Values within this distance of their points were only rounded.
    max_rounding_error: float = 0.002
    # A test rig may miss a point, or exceed a bound, by this distance without the row being a mistake.
    max_setting_error: float = 0.05
    # Exported points within this distance of each other are replicates.
    replicate_distance: float = 2 * FORMAT_1_REPLICATE_OFFSET
    # A point is no candidate for a row if another one is this many times nearer.
    max_distance_ratio: float = 10
    # An integer below this magnitude is never rounded when it is displayed.
    max_exact_integer: float = 1e5


MATCHING_SETTINGS = MatchingSettings()


@dataclass(frozen=True)
class RowMatch:
    # The exported points that the row may answer: none, one, or several replicates or near neighbors.
    point_ids: list[str]
    # The settings that were actually used, or None if they are those of the exported point.
    actual_point: dict[str, Any] | None = None


@dataclass(frozen=True)
class _Row:
    # The file and row number, for messages.
    location: str
    point_id: str
    values: dict[str, Any]


def match_rows(
    inputs: pd.DataFrame, exported_points: pd.DataFrame, space: Space, id_header: str, file_name: str
) -> list[RowMatch]:
    """Return a match for each row of `inputs` among `exported_points`, which are labelled by id.

    Raises `InputError` for a row that is ambiguous or appears to be a typing error.
    """
    matcher = _RowMatcher(exported_points, space)
    rows = [
        _parse_row(space, cells, id_header, f"{file_name}, row {label}")
        for label, cells in inputs.astype(object).iterrows()
    ]
    pairs = [(row, matcher.find_candidates(row)) for row in rows]
    is_rounded = [matcher.is_rounding(row, candidates[0]) for row, candidates in pairs if len(candidates)]
    if 2 * sum(is_rounded) > len(is_rounded):
        for row, candidates in pairs:
            matcher.check_not_outlier(row, candidates)
    is_file_exact, matches = all(is_rounded), []
    for row, candidates in pairs:
        actual_point = (
            None if len(candidates) and is_file_exact else matcher.build_actual_point(row, candidates)
        )
        matches.append(RowMatch(exported_points.index[candidates].tolist(), actual_point))
    return matches


def _parse_row(space: Space, cells: pd.Series, id_header: str, location: str) -> _Row:
    values = {}
    for variable in (variable for variable in space if pd.notna(cells.get(variable.name))):
        value = values[variable.name] = parse_variable_value(variable, cells[variable.name])
        if value is None or (variable.is_integer and value % 1) or (variable.spec.log and value <= 0):
            raise InputError(
                f"{location}: {variable.name} = {cells[variable.name]} does not fit that variable."
            )
    return _Row(location, str(cells.get(id_header)).lower(), values)


class _RowMatcher:
    """Compares rows with `exported_points`. Every `indices` here holds positions among those points."""

    def __init__(self, exported_points: pd.DataFrame, space: Space) -> None:
        self._space, self._ids = space, exported_points.index.to_numpy()
        self._box = BoxTransform(space, space.varying.names)
        self._columns = {name: exported_points[name].to_numpy() for name in space.names}
        self._unit_points = self._box.to_unit(exported_points)
        self._all_indices = np.arange(len(exported_points))

    def find_candidates(self, row: _Row) -> Vector:
        """Return the points that `row` may answer: by its id, else by rounded values, else by proximity."""
        indices = np.flatnonzero(self._ids == row.point_id)
        if len(indices):
            self._check_id_consistent(row, indices)
            return indices
        if POINT_ID_PATTERN.fullmatch(row.point_id):
            raise InputError(
                f"{row.location}: '{row.point_id}' is not the id of a point written out for this study."
            )
        indices = self._select_rounding_matches(row, self._all_indices)
        if not len(indices):
            distances = self._compute_distances(row, self._all_indices)
            indices = np.flatnonzero(distances <= MATCHING_SETTINGS.max_setting_error)
            return indices[np.argsort(distances[indices])]
        # A round value, such as a frozen 0.5, is also a rounding of its neighbors, which are much farther.
        distances, tolerance = self._compute_distances(row, indices), MATCHING_SETTINGS.replicate_distance
        indices = indices[distances <= MATCHING_SETTINGS.max_distance_ratio * (distances.min() + tolerance)]
        if np.ptp(self._unit_points[indices], axis=0).max() > tolerance:
            raise InputError(
                f"{row.location} fits {len(indices)} points. Keep the column of ids, or more digits."
            )
        return indices

    def is_rounding(self, row: _Row, index: int) -> bool:
        """Return whether `row` differs from the point `index` by rounding alone."""
        indices = self._select_rounding_matches(row, np.array([index]))
        return bool(
            len(indices) and self._compute_distances(row, indices)[0] <= MATCHING_SETTINGS.max_rounding_error
        )

    def build_actual_point(self, row: _Row, indices: Vector) -> dict[str, Any]:
        """Return the values of `row`, completed by those of its first candidate or by nominal ones."""
        if len(indices):
            return {name: column[indices[0]] for name, column in self._columns.items()} | row.values
        space = self._space
        point = space.nominal | row.values
        is_inactive = space.find_inactive(space.cast_points(pd.DataFrame([point])))
        for name in space.varying.names:
            if name not in row.values and not (name in is_inactive and is_inactive[name][0]):
                raise InputError(
                    f"{row.location} fits no point that was written out, and has no value for {name}."
                )
        return point

    def check_not_outlier(self, row: _Row, indices: Vector) -> None:
        """Reject a row that is far from its point, which in a mostly exact file may be a typing error."""
        if (
            len(indices)
            and self._compute_distances(row, indices)[0] > 2 * MATCHING_SETTINGS.max_setting_error
        ):
            raise InputError(
                f"{self._describe_mismatch(row, indices)}. If the rig really used that, empty the row's id: "
                "it then counts as a call of its own."
            )

    def _check_id_consistent(self, row: _Row, indices: Vector) -> None:
        """Reject a row whose values are those of another point than its id names, or far out of range."""
        if len(self._select_rounding_matches(row, indices)):
            return
        settings = MATCHING_SETTINGS
        is_far = self._compute_differences(row, indices)[0] > settings.max_setting_error
        other_indices = self._select_rounding_matches(row, self._all_indices)
        is_other_point = (self._compute_distances(row, other_indices) <= settings.max_rounding_error).any()
        # Where all variables are discrete, a rig may well land on another point.
        has_continuous = not all(variable.is_discrete for variable in self._box.variables)
        if has_continuous and is_far.any() and is_other_point:
            raise InputError(
                f"{self._describe_mismatch(row, indices)}. The row's settings are those of "
                f"{self._ids[other_indices[0]]}."
            )
        is_outside = abs(np.nan_to_num(self._to_unit(row) - 0.5)) > 0.5 + settings.max_setting_error
        if (is_invalid := is_outside & is_far).any():
            name = self._box.names[int(is_invalid.argmax())]
            raise InputError(
                f"{row.location}: {name} = {row.values[name]} does not fit {row.point_id}, and is far "
                "outside its range."
            )

    def _describe_mismatch(self, row: _Row, indices: Vector) -> str:
        name, index = self._box.names[int(self._compute_differences(row, indices)[0].argmax())], indices[0]
        return (
            f"{row.location}: {name} = {row.values[name]} does not fit {self._ids[index]}, where it is "
            f"{self._columns[name][index]}"
        )

    def _select_rounding_matches(self, row: _Row, indices: Vector) -> Vector:
        for name, value in row.values.items():
            indices = indices[_is_rounding_of(self._space[name], value, self._columns[name][indices])]
        return indices

    def _to_unit(self, row: _Row) -> Vector:
        return self._box.to_unit({name: [row.values.get(name, np.nan)] for name in self._box.names})[0]

    def _compute_differences(self, row: _Row, indices: Vector) -> Matrix:
        """Return differences of shape (indices, variables): 1 between choices, and 0 for an empty cell."""
        differences = np.nan_to_num(abs(self._unit_points[indices] - self._to_unit(row)))
        is_choice = [bool(variable.choices) for variable in self._box.variables]
        return np.where(is_choice, differences > 0, differences)

    def _compute_distances(self, row: _Row, indices: Vector) -> Vector:
        return self._compute_differences(row, indices).max(axis=1)


def _is_rounding_of(variable: Variable, value: Any, exact_values: Vector) -> Vector:
    """Return a mask of the `exact_values` of `variable` that may have been rounded to `value`."""
    if variable.choices:
        return variable.to_coordinates(exact_values) == variable.to_coordinates([value])
    last_digit = 10.0 ** int(Decimal(repr(float(value))).normalize().as_tuple().exponent)
    # Trailing zeros overstate the rounding: 100 may be a rounded 100.2, but should not pass for 149.
    tolerance = min(
        0.51 * last_digit, MATCHING_SETTINGS.max_setting_error * np.ptp(variable.bounds) or np.inf
    )
    if variable.is_integer and abs(value) < MATCHING_SETTINGS.max_exact_integer:
        tolerance = 0
    return abs(exact_values.astype(float) - value) <= tolerance + 1e-13 * abs(value)
