"""The arguments of `Optimizer.tell`: parsing them into a dataset, and matching them to the pending points."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from vitalfew.data.dataset import Dataset, Points, build_point_keys
from vitalfew.evaluation.row_matching import MATCHING_SETTINGS
from vitalfew.prediction.points import complete_points, convert_to_table
from vitalfew.problem.box import BoxTransform
from vitalfew.problem.expressions import CONSTANTS
from vitalfew.problem.objectives import Goal
from vitalfew.problem.outputs import get_base_name
from vitalfew.problem.space import Space
from vitalfew.sensitivity.arguments import align_tables, build_table
from vitalfew.simulators.alignment import AxisRangeError, align_outputs
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError, format_list

# The request number of a told point that answers no pending one.
UNSOLICITED = -1
# A cost of assignment that exceeds every distance in the unit box.
FORBIDDEN_COST = 2


def parse_observations(
    points: Any, outputs: Any, space: Space, goal: Goal, output_names: pd.Index
) -> Dataset:
    """Return the `points` and `outputs` of `Optimizer.tell` as a dataset, or raise `InputError`.

    The outputs get the columns `output_names`, unless that is empty because no evaluation has succeeded yet.
    """
    table = convert_to_table(points, space.names)
    if not len(table):
        return Dataset(pd.DataFrame([space.nominal])[:0], pd.DataFrame(columns=output_names, dtype=float))
    if missing := [name for name in space.varying.names if name not in table]:
        raise InputError(f"The points have no column for {format_list(missing)}.")
    points = space.cast_points(complete_points(table, space, space.nominal, table.columns)).set_axis(
        table.index
    )
    if not (is_inside := space.contains_points(points)).all():
        label = points.index[is_inside.argmin()]
        raise InputError(
            f"Point {label} lies outside the variables' ranges, or violates an input constraint."
        )

    values = _parse_outputs(outputs, points, space, goal, is_first=output_names.empty)
    if values is None:
        return Dataset(points, pd.DataFrame(index=points.index, columns=output_names, dtype=float))
    for expression in goal.expressions:
        expression.check_names([*values, *space.names])
    if values.notna().all(axis=1).any():
        conditions = [variable.name for variable in space if variable.spec.role == "condition"]
        goal.check_reductions(Dataset(points, values).columns, {}, conditions)
    return Dataset(points, values if output_names.empty else values.reindex(columns=output_names))


def _parse_outputs(
    outputs: Any, points: Points, space: Space, goal: Goal, *, is_first: bool
) -> pd.DataFrame | None:
    """Return `outputs` as a table with named columns and the index of `points`, or None if all failed."""
    if len(points) == 1 and _is_single_result(outputs):
        outputs = [dict(outputs) if isinstance(outputs, pd.Series | Mapping) else outputs]
    has_names = isinstance(outputs, pd.DataFrame | Mapping) or _has_mapping_rows(outputs)
    is_aligned = bool(goal.match and goal.match.alignment_key)
    if is_aligned:
        outputs = _align_with_measurements(outputs, has_names, space, goal, is_first=is_first)
        has_names = True
    # A newly built table is labelled from 0 whatever the labels of the points, and is matched by position.
    is_relabelled = isinstance(outputs, pd.DataFrame | pd.Series) and set(outputs.index) != set(points.index)
    if is_relabelled and outputs.index.equals(pd.RangeIndex(len(points))):
        outputs = outputs.set_axis(points.index)
    values = align_tables(points, outputs, ParseDiagnostics())[1]
    # An unnamed Series is kept, although it may bear the name of the input that it was computed from.
    if has_names:
        values = values.drop(columns=[*space.declarations.simulator_names], errors="ignore")
    values = values.where(np.isfinite(values))
    if not values.notna().any(axis=None):
        return None
    if not has_names:
        values = _name_columns(values, space, goal)
    if goal.match and not is_aligned:
        goal.match.check_lengths(list(values))
    return values


def _align_with_measurements(
    outputs: Any, has_names: bool, space: Space, goal: Goal, *, is_first: bool
) -> Any:
    """Return `outputs` with each matched vector reduced to its measured points, as a study parses it."""
    assert goal.match
    match, table = goal.match, build_table(_pad_vectors(outputs), "y", "outputs")
    if not table.notna().any(axis=None):
        return outputs
    if not has_names:
        table = _name_columns(table, space, goal)
    columns: dict[str, list[str]] = {}
    for column in table:
        columns.setdefault(get_base_name(column), []).append(column)
    values = {name: table[names].to_numpy() for name, names in columns.items()}
    vectors = {name: values[name].astype(float) for name in values if name not in table}
    interpolated, errors = align_outputs(match, vectors)
    for error in errors.values():
        if is_first or not isinstance(error, AxisRangeError):
            raise error
    match.check_lengths(list(table))
    for name, matrix in interpolated.items():
        values[name], columns[name] = matrix, [f"{name}[{index}]" for index in range(matrix.shape[1])]
    aligned = {
        names[index]: values[name][:, index]
        for name, names in columns.items()
        if name not in match.unused_axes
        for index in match.get_measured_indices(name, len(names)) or range(len(names))
    }
    return pd.DataFrame(aligned, table.index) if isinstance(outputs, pd.DataFrame | pd.Series) else aligned


def _pad_vectors(outputs: Any) -> Any:
    """Return `outputs` with each vector padded with NaN to the longest of the same output."""
    if _has_mapping_rows(outputs):
        records = [row if isinstance(row, Mapping) else {} for row in outputs]
        outputs = {name: [record.get(name) for record in records] for names in records for name in names}
    if not isinstance(outputs, Mapping):
        return outputs
    padded = dict(outputs)
    for name, rows in outputs.items():
        if width := max((len(row) for row in _get_rows(rows) if np.ndim(row) == 1), default=0):
            padded[name] = [[*row, *[np.nan] * (width - len(row))] if np.ndim(row) else row for row in rows]
    return padded


def _get_rows(outputs: Any) -> Sequence[Any]:
    return outputs if isinstance(outputs, list | tuple) else ()


def _has_mapping_rows(outputs: Any) -> bool:
    return any(isinstance(row, Mapping) for row in _get_rows(outputs))


def _is_single_result(outputs: Any) -> bool:
    """Return whether `outputs` is one evaluation's number or named values, and not a table of one row."""
    if isinstance(outputs, pd.Series):
        return all(isinstance(label, str) for label in outputs.index)
    if isinstance(outputs, Mapping):
        return any(np.shape(value)[:1] != (1,) for value in outputs.values())
    return outputs is None or np.isscalar(outputs)


def _name_columns(values: pd.DataFrame, space: Space, goal: Goal) -> pd.DataFrame:
    """Return `values` named as the only output of `goal`, which is a vector if there are several columns."""
    referenced = (name for expression in goal.expressions for name in expression.names)
    outputs = (
        name for name in referenced if name not in space.declarations.scalars and name not in CONSTANTS
    )
    names = list(dict.fromkeys(name.partition("[")[0] for name in outputs))
    if len(names) != 1:
        raise InputError(f"Give the outputs by name, as the goal reads {format_list(names) or 'none'}.")
    width = values.shape[1]
    return values.set_axis(
        names if width == 1 else [f"{names[0]}[{index}]" for index in range(width)], axis=1
    )


def match_pending_points(points: Points, pending: Points, evaluated: Points, space: Space) -> Vector:
    """Return the label of the row of `pending` that each of `points` answers, or `UNSOLICITED`.

    Equal points are matched first, and the rest by a minimum-distance assignment within a tolerance. A point
    that is among `evaluated` and not pending raises `InputError`.
    """
    numbers, seen_keys = np.full(len(points), UNSOLICITED), set(build_point_keys(evaluated))
    numbers_by_key = defaultdict(list)
    for key, number in zip(build_point_keys(pending), pending.index, strict=True):
        numbers_by_key[key].append(number)
    for row, (label, key) in enumerate(zip(points.index, build_point_keys(points), strict=True)):
        # Replicates have equal values, so among them the label decides.
        if candidates := numbers_by_key[key]:
            numbers[row] = label if label in candidates else candidates[0]
            candidates.remove(numbers[row])
        elif key in seen_keys:
            raise InputError(f"Point {label} has been told already.")
        seen_keys.add(key)

    unmatched_rows = np.flatnonzero(numbers == UNSOLICITED)
    pending = pending.drop(numbers[numbers != UNSOLICITED])
    if len(unmatched_rows) and len(pending):
        box = BoxTransform(space, space.varying.names)
        distances = cdist(box.to_unit(points.iloc[unmatched_rows]), box.to_unit(pending), "chebyshev")
        has_same_label = points.index[unmatched_rows].to_numpy()[:, None] == pending.index.to_numpy()
        tolerances = np.where(
            has_same_label, MATCHING_SETTINGS.max_setting_error, MATCHING_SETTINGS.max_rounding_error
        )
        costs = np.where(distances <= tolerances, distances, FORBIDDEN_COST)
        rows, columns = linear_sum_assignment(costs)
        is_matched = costs[rows, columns] < FORBIDDEN_COST
        numbers[unmatched_rows[rows[is_matched]]] = pending.index[columns[is_matched]]
    return numbers
