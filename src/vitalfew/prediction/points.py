"""Converting the points that a user passes to a complete, typed table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from vitalfew.problem.space import Space
from vitalfew.problem.variables import Variable
from vitalfew.tables.names import rename_to_expected
from vitalfew.tables.variable_values import parse_variable_value
from vitalfew.utils.errors import InputError, format_list, format_unknown_name
from vitalfew.utils.limits import check_limits

type PointsLike = pd.DataFrame | Mapping[str, ArrayLike] | Sequence[Mapping[str, Any]] | ArrayLike


def convert_to_table(points: Any, names: list[str]) -> pd.DataFrame:
    """Convert a table, a mapping, a list of mappings, or an array with the columns `names`, to a table."""
    try:
        if isinstance(points, pd.Series | Mapping):
            points = pd.DataFrame(dict(points), None if any(map(np.ndim, dict(points).values())) else [0])
        elif isinstance(points, list | tuple) and all(isinstance(row, Mapping) for row in points):
            points = pd.DataFrame(points)
        elif not isinstance(points, pd.DataFrame):
            points = pd.DataFrame(
                np.atleast_2d(np.asarray(points, getattr(points, "dtype", object))), columns=names
            )
    except ValueError as error:
        raise InputError(
            f"Give the points as a table with the columns {format_list(names)}: {error}."
        ) from None
    points = points.rename(columns=str)
    if points.columns.has_duplicates:
        raise InputError(
            f"The points have two columns named {points.columns[points.columns.duplicated()][0]}."
        )
    return points


def complete_points(
    table: pd.DataFrame, space: Space, nominal: Mapping[str, Any], ignored_names: Collection[str]
) -> pd.DataFrame:
    """Return `table` with every variable of `space`, at `nominal` where it has no column.

    If a variable is missing, a column that is not in `ignored_names` may be a misspelling, and is an error.
    """
    check_limits(rows=len(table), cells=len(table) * len(space))
    columns = rename_to_expected(dict(table.items()), space.names, space.declarations.resolve_name)
    missing_names = [name for name in space.varying.names if name not in columns]
    unknown_names = [
        name for name in columns if name not in space.declarations.scalars and name not in ignored_names
    ]
    if not any(space[name].choices for name in missing_names):
        unknown_names = [
            name for name in unknown_names if pd.to_numeric(columns[name], errors="coerce").notna().any()
        ]
    if missing_names and unknown_names:
        message = format_unknown_name("variable", unknown_names[0], missing_names)
        raise InputError(f"{message} Extra columns are allowed only if no variable is missing.")
    points, empty_masks = {}, {}
    for variable in space:
        name = variable.name
        if name in columns:
            empty_masks[name] = columns[name].isna().to_numpy()
            points[name] = _parse_column(variable, columns[name], nominal[name])
        else:
            points[name] = np.repeat(pd.Series([nominal[name]]).to_numpy(), len(table))
    inactive = space.find_inactive(points)
    for name, is_empty in empty_masks.items():
        if (is_empty := is_empty & ~inactive.get(name, np.False_)).any():
            raise InputError(f"Row {table.index[is_empty.argmax()]} has no value for {name}.")
    return space.reset_inactive(pd.DataFrame(points, table.index, copy=False))


def _parse_column(variable: Variable, column: pd.Series, nominal: Any) -> Any:
    if variable.choices or column.dtype.kind not in "fiu":
        codes, cells = pd.factorize(column)
        parsed = [parse_variable_value(variable, cell) for cell in cells]
        values = pd.Series([*parsed, nominal]).to_numpy()[codes]
        is_invalid = pd.isna(values)
    else:
        values = column.to_numpy(float, na_value=nominal)
        is_invalid = np.isinf(values)
    if variable.spec.log:
        is_invalid = is_invalid | (values.astype(float) <= 0)
    if is_invalid.any():
        if variable.choices:
            expected = f"one of {format_list(variable.choices, 16)}"
        else:
            expected = "a number above 0" if variable.spec.log else "a finite number"
        row = int(is_invalid.argmax())
        raise InputError(
            f"Row {column.index[row]}: {variable.name} should be {expected}, not '{column.iloc[row]}'."
        )
    return values
