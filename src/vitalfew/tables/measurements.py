"""Reading one output's measurements from a file in any of the table formats."""

from collections.abc import Iterable
from math import isfinite
from pathlib import Path
from typing import Any, Literal

from pandas.api.types import is_complex_dtype, is_numeric_dtype

from vitalfew.problem.calibration_data import FileValues, Values
from vitalfew.tables.names import build_name_matcher, strip_unit
from vitalfew.tables.read import FileTable, read_columns
from vitalfew.tables.roles import convert_output
from vitalfew.utils.config import ConfigModel
from vitalfew.utils.errors import InputError, format_list
from vitalfew.utils.progress import log_message


class MeasurementFileSpec(ConfigModel):
    file: str
    column: str | None = None
    axis: str | None = None
    transform: Literal["log", "log10"] | None = None
    sheet: str | int | None = None
    header: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None


def read_measurements(spec: MeasurementFileSpec, directory: Path, output: str) -> Values | dict[str, Any]:
    """Return the entry of `match` or `noise` that the file of `spec` holds for `output`.

    Values are in the file's order, with None for a missing one. A one-row file may have a column per point.
    """
    read_options = (spec.sheet, spec.header, spec.delimiter, spec.decimal, spec.encoding)
    table = read_columns(directory / spec.file, *read_options, [spec.column or output], single_table=True)
    axis_columns = table.find_columns([spec.axis]) if spec.axis else []
    columns = (
        table.find_columns([spec.column])
        if spec.column
        else _find_output_columns(table, output, axis_columns)
    )
    if len(columns) > 1 and len(table.index) > 1:
        raise InputError(
            f"{table.source} has several rows of {format_list(columns, 3)}. Give one measured curve."
        )
    values = FileValues(_read_values(table, columns))
    values.other_columns = {
        name: _replace_nonfinite(column.values.astype(float))
        for name, column in table.columns.items()
        if name not in {*columns, *table.unnamed_columns}
        and column.values.dtype.kind in "fiu"
        and len(table.index) > 1
    }
    options = spec.model_dump(include={"axis", "transform"}, exclude_none=True)
    if spec.axis:
        options["coordinates"] = _read_values(table, axis_columns)
    for warning in table.diagnostics.warnings:
        log_message(f"Warning: {table.source}: {warning}")
    return {"values": values, **options} if options else values


def _read_values(table: FileTable, columns: list[str]) -> Values:
    series = [convert_output(name, table.columns[name], table.diagnostics) for name in columns]
    for name, values in zip(columns, series, strict=True):
        if is_complex_dtype(values):
            raise InputError(
                f"{table.source} holds complex numbers in {name}, such as {values.iloc[0]}. Match their real "
                "and imaginary parts as two outputs."
            )
    return _replace_nonfinite(value for values in series for value in values.tolist())


def _replace_nonfinite(values: Iterable[float]) -> Values:
    return tuple(value if isfinite(value) else None for value in values)


def _find_output_columns(table: FileTable, output: str, axis_columns: list[str]) -> list[str]:
    if any(map(build_name_matcher([output]), [*table.columns, *table.legend.values()])):
        return table.find_columns([output])
    numeric_names = [name for name, column in table.columns.items() if is_numeric_dtype(column.values)]
    numeric_names = [name for name in numeric_names if name not in axis_columns]
    if table.is_headerless and len(table.index) == 1:
        return list(table.columns)
    if len(numeric_names) == 1 and strip_unit(numeric_names[0]) not in ("time", "index"):
        return numeric_names
    raise InputError(
        f"{table.source} has no column {output}, and could mean {format_list(table.columns)}. "
        "Say which, as in "
        f'{{ file = "{table.source}", column = "{list(table.columns)[-1]}" }}.'
    )
