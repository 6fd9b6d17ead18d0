"""`vitalfew predict`."""

from argparse import Namespace
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.cli.arguments import parse_assignments, split_at_commas
from vitalfew.cli.output import print_result
from vitalfew.cli.parser import TABLE_FORMAT_KEYS
from vitalfew.evaluation.external import write_sheet
from vitalfew.prediction.predictor import Prediction
from vitalfew.provenance.snapshot import record_export
from vitalfew.report.terminal import format_table, wrap_paragraph
from vitalfew.store.store import DEFAULT_DIRECTORY
from vitalfew.tables.names import rename_to_expected
from vitalfew.tables.read import read_columns
from vitalfew.utils.errors import InputError, format_count, format_list, format_unknown_name
from vitalfew.utils.formatting import format_value, sort_scalars_first
from vitalfew.workflow.run import Run, open_run

MAX_SHOWN_ROWS = 40


def predict_outputs(arguments: Namespace) -> None:
    run, path = open_run(arguments.run, arguments.store or DEFAULT_DIRECTORY), Path(arguments.points)
    if arguments.to and arguments.to.exists():
        raise InputError(f"{arguments.to} exists. Remove it, or name another file.")
    if "=" in arguments.points and not (len(path.name) < 256 and path.is_file()):
        points, warnings = _parse_point(arguments.points, run), list[str]()
    else:
        points, warnings = _read_points(
            path, run, {key: getattr(arguments, key) for key in TABLE_FORMAT_KEYS}
        )
    prediction = run.predict(points)
    result: dict[str, Any] = {"run": run.id, "warnings": warnings + prediction.warnings}
    if arguments.json:
        result |= {key: _convert_columns(getattr(prediction, key)) for key in ("mean", "low", "high")}
        result["flags"] = prediction.flags.tolist()
    if arguments.to:
        write_sheet(prediction.to_frame().reset_index(drop=True), arguments.to)
        record_export(run.store, arguments.to)
    confirmation = f"Wrote {format_count(len(points), 'prediction')} to {arguments.to}."
    print_result(arguments, result, confirmation if arguments.to else _format_prediction(prediction, run))


def _convert_columns(values: pd.DataFrame) -> dict[str, list[float | None]]:
    return values.astype(object).where(values.notna(), None).to_dict("list")


def _parse_point(text: str, run: Run) -> pd.DataFrame:
    space, assignments = run.context.space, split_at_commas([text])
    values_by_name = parse_assignments(assignments, "POINTS")
    if len(values_by_name) < len(assignments):
        raise InputError(f"'{text}' gives a variable twice.")
    cells = rename_to_expected(values_by_name, space.names, space.declarations.resolve_name)
    for name in cells:
        if name not in space.names:
            raise InputError(format_unknown_name("variable", name, space.names))
    return pd.DataFrame({name: [cell.strip()] for name, cell in cells.items()}, [1])


def _read_points(path: Path, run: Run, format_options: dict[str, Any]) -> tuple[pd.DataFrame, list[str]]:
    space = run.context.space
    categorical_names = [variable.name for variable in space if variable.choices]
    table = read_columns(path, expected=space.names, categorical=categorical_names, **format_options)
    columns = rename_to_expected(table.columns, space.names, space.declarations.resolve_name)
    for name, column in columns.items():
        if column.error_message and name in space.names:
            raise InputError(f"{path.name}, {column.error_message}")
    point_columns = {
        name: column.values
        for name, column in columns.items()
        if name in space.names or name not in table.unnamed_columns
    }
    if not point_columns.keys() & set(space.names):
        raise InputError(f"{path.name} has no column for any of {format_list(space.names)}.")
    return pd.DataFrame(point_columns, copy=False), table.diagnostics.warnings


def _format_prediction(prediction: Prediction, run: Run) -> str:
    specs, outputs = run.context.study.outputs, sort_scalars_first(prediction.mean.columns, MAX_SHOWN_ROWS)
    shown_cells = list(islice(product(prediction.mean.index[:MAX_SHOWN_ROWS], outputs), MAX_SHOWN_ROWS))
    rows = []
    for row, name in shown_cells:
        unit = getattr(specs.get(name) or specs.get(name.partition("[")[0]), "unit", "")
        mean, low, high = (
            values.at[row, name] for values in (prediction.mean, prediction.low, prediction.high)
        )
        # Enough digits to show two of the interval's width.
        digits = int(np.clip(np.log10(abs(mean) / (high - low)) + 2.5, 3, 8)) if mean and high > low else 6
        mean, low, high = (format_value(value, unit, digits) for value in (mean, low, high))
        rows.append([row, name, mean, f"{low} to {high}", prediction.flags[row]])
    header = ["row", "output", "predicted", "95% of calls", "flags" if prediction.warnings else ""]
    first_column = 1 if len(prediction.mean) == 1 else 0
    lines = [format_table(header[first_column:], (row[first_column:] for row in rows))]
    if hidden_count := prediction.mean.size - len(shown_cells):
        lines.append(wrap_paragraph(f"--to FILE and --json have the other {hidden_count:,}."))
    return "\n".join(lines)
