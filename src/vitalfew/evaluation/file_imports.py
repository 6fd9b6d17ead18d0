"""Import of the tables of earlier runs that `blackbox.earlier` names."""

from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from vitalfew.evaluation.imports import ImportedDataset
from vitalfew.evaluation.sheets import ResultSheet, read_sheet
from vitalfew.problem.box import BoxTransform
from vitalfew.problem.outputs import find_matching_columns
from vitalfew.problem.space import Space
from vitalfew.problem.variables import Variable
from vitalfew.store.files import hash_json
from vitalfew.study.schema import BOOKKEEPING_COLUMNS, Study
from vitalfew.tables.variable_values import parse_variable_value
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import InputError, format_count, format_list


@dataclass(frozen=True)
class RoundingSettings:
    # A column with at most this many distinct values holds the levels of a design, which are exact.
    max_design_levels: int = 12
    # The number of cells from which a column's precision is inferred.
    sample_size: int = 200
    # The factor by which a local slope may exceed what a linear fit and its residuals suggest.
    slope_factor: float = 3
    # Projection onto the input constraints may move a value by at most this fraction of its range.
    max_projection_fraction: float = 0.01


SETTINGS = RoundingSettings()


def load_file_import(
    study: Study, space: Space, path: Path, name: str, content_hash: str, messages: list[str]
) -> ImportedDataset:
    """Read the table at `path`, which the study calls `name`, and append to `messages` what it leaves out."""
    sheet = read_sheet(study, space, path)
    outputs = sheet.outputs.drop(columns=[*BOOKKEEPING_COLUMNS], errors="ignore").dropna(axis=1, how="all")
    outputs = outputs.where(np.isfinite(outputs))
    if outputs.empty:
        raise InputError(f"{name} has no row with a result.")
    if missing := [
        output for output in study.primary_outputs if not find_matching_columns([output], outputs)
    ]:
        raise InputError(f"{name} has no result for {format_list(missing)}.")

    raw_points, assumed_values = _read_points(sheet, space, name)
    is_incomplete = outputs.isna().all(axis=1) | raw_points.isna().any(axis=1)
    points = _project_rounded_points(space, raw_points[~is_incomplete])
    is_inside = space.contains_points(points)
    messages += [f"{name}: {warning}" for warning in sheet.warnings]
    for reason, count in (
        ("lack a setting or a result", is_incomplete.sum() + sheet.empty_count),
        ("lie outside the ranges or input constraints", (~is_inside).sum()),
    ):
        if count:
            messages.append(f"Left out of {name}, as they {reason}: {format_count(int(count), 'row')}.")
    messages += _describe_unknown_choices(space, points, name)

    index = points.index[is_inside]
    points = space.reset_inactive(space.round_points(space.cast_points(points[is_inside]))).set_axis(index)
    points = points[~points.duplicated()]
    outputs = outputs.loc[points.index]
    rounding_errors = outputs.apply(lambda column: _estimate_rounding_errors(column.to_numpy()))
    if len(points):
        rounding_errors += _propagate_input_rounding(space, raw_points.loc[points.index], outputs)
    input_names = sorted(space.declarations.simulator_names.values())
    fingerprint = hash_json([content_hash, input_names, sorted(study.primary_outputs), assumed_values])
    return ImportedDataset(name, fingerprint, points, outputs, rounding_errors)


def _describe_unknown_choices(space: Space, points: pd.DataFrame, file_name: str) -> list[str]:
    messages = []
    for variable in (variable for variable in space if variable.choices):
        column = points[variable.name]
        if unknown_values := set(column[~variable.contains_values(column.to_numpy())]):
            values = format_list(sorted(map(repr, unknown_values)))
            messages.append(f"Warning: {file_name} has {variable.name} = {values}, which is no choice.")
    return messages


def _read_points(sheet: ResultSheet, space: Space, file_name: str) -> tuple[pd.DataFrame, dict[str, object]]:
    """Return the points of `sheet`, with NaN for an empty cell, and the values assumed for absent columns."""
    present_names = sheet.inputs.dropna(axis=1, how="all").columns
    absent = [variable for variable in space if variable.name not in present_names]
    if missing := [
        variable.name for variable in absent if not variable.is_constant and variable.spec.nominal is None
    ]:
        raise InputError(
            f"{file_name} has no column for {format_list(missing)}. If its runs held that at one value, give "
            "the value as the variable's nominal."
        )
    assumed_values = {variable.name: variable.nominal for variable in absent}
    columns = {
        variable.name: _parse_column(variable, sheet.inputs[variable.name], file_name)
        for variable in space
        if variable.name in present_names
    }
    points = pd.DataFrame(columns, sheet.inputs.index).assign(**assumed_values)[space.names]
    if space.declarations.activation_conditions:
        filled_points = points.where(points.notna(), pd.DataFrame(space.nominal, points.index))
        for name, is_inactive in space.find_inactive(filled_points.infer_objects()).items():
            points.loc[is_inactive, name] = space[name].nominal
    return points, assumed_values


def _parse_column(variable: Variable, cells: pd.Series, file_name: str) -> pd.Series:
    if not variable.choices:
        return pd.to_numeric(cells, errors="coerce").astype(float)
    choices = {cell: parse_variable_value(variable, cell) for cell in cells.dropna().unique()}
    if choices and all(choice is None for choice in choices.values()):
        raise InputError(
            f"{file_name}: {variable.name} holds {format_list(choices)}, none of its choices "
            f"{list(variable.choices)}."
        )
    # A choice that the study no longer has is kept as it is, and so lies outside the space.
    values = [cell if choices.get(cell) is None else choices[cell] for cell in cells]
    return pd.Series(values, cells.index, object)


def _project_rounded_points(space: Space, points: pd.DataFrame) -> pd.DataFrame:
    """Project onto the input constraints those `points` that violate them only by rounding."""
    names = [name for region in space.regions for name in region.names if not space[name].is_discrete]
    is_in_range = np.logical_and.reduce(
        [variable.contains_values(points[variable.name].to_numpy()) for variable in space]
    )
    if not names or not is_in_range.any():
        return points
    candidates = space.cast_points(points[is_in_range]).set_axis(points.index[is_in_range])
    projected = space.project_to_feasible(candidates, [name for name in space.names if name not in names])
    rounding_errors = np.column_stack(
        [_estimate_rounding_errors(candidates[name].to_numpy()) for name in names]
    )
    widths = np.ptp([space[name].bounds for name in names], axis=1)
    max_distances = np.minimum(2 * rounding_errors.max(axis=0), SETTINGS.max_projection_fraction * widths)
    labels = candidates.index[(abs(projected[names] - candidates[names]) <= max_distances).all(axis=1)]
    points = points.copy()
    points.loc[labels, names] = projected.loc[labels, names]
    return points


def _estimate_rounding_errors(values: Vector) -> Vector:
    """Return half a unit in the last digit of each value, for fixed decimals or fixed significant digits."""
    sample = values[np.isfinite(values) & (values != 0)][: SETTINGS.sample_size]
    if not len(sample):
        return np.zeros(len(values))
    decimals = [Decimal(repr(value)).normalize().as_tuple() for value in sample.tolist()]
    min_exponent = min(int(decimal.exponent) for decimal in decimals)
    digit_count = max(len(decimal.digits) for decimal in decimals)
    with np.errstate(divide="ignore", invalid="ignore"):
        return 10.0 ** np.fmax(min_exponent, np.floor(np.log10(abs(values))) + 1 - digit_count) / 2


def _propagate_input_rounding(space: Space, points: pd.DataFrame, outputs: pd.DataFrame) -> Matrix:
    """Return a bound, of shape (rows, outputs), on the effect that rounding `points` has on `outputs`.

    It is each input's rounding error times a generous slope from a linear fit, summed in quadrature.
    """
    box = BoxTransform(space, space.varying.names)
    unit_points = box.to_unit(points)
    unit_errors = np.zeros(unit_points.shape)
    for index, variable in enumerate(box.variables):
        values = points[variable.name].to_numpy()
        if not variable.is_discrete and len(np.unique(values)) > min(
            SETTINGS.max_design_levels, len(values) // 3
        ):
            errors = variable.to_coordinates(
                values + _estimate_rounding_errors(values)
            ) - variable.to_coordinates(values)
            unit_errors[:, index] = errors / (box.high - box.low)[index]
    x, y = unit_points - unit_points.mean(axis=0), np.nan_to_num((outputs - outputs.mean()).to_numpy())
    slopes = np.linalg.lstsq(x, y)[0]
    residual_std = (y - x @ slopes if len(x) > 2 * len(box) else y).std(axis=0)
    # A slope of √12 on a uniform input gives a standard deviation of 1.
    return SETTINGS.slope_factor * np.sqrt(unit_errors**2 @ (slopes**2 + 12 * residual_std**2))
