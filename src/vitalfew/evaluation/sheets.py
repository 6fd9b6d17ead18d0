"""Reading a file of settings and results, from a test rig or an earlier study."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.outputs import get_base_name
from vitalfew.problem.space import Space
from vitalfew.study.schema import Study
from vitalfew.tables.cells import format_cell
from vitalfew.tables.columns import Column
from vitalfew.tables.names import rename_to_expected
from vitalfew.tables.read import read_columns
from vitalfew.utils.errors import InputError, format_list

FALSE_SPELLINGS = ("", "0", "no", "n", "false", "ok", "na", "n/a", "null")


def get_bookkeeping_headers(study: Study) -> tuple[str, str]:
    """Return the headers of a sheet's id and failure columns, prefixed if `study` uses those names."""
    used_names = {name.casefold() for name in (*study.variables, *study.outputs)}

    def make_unique(header: str) -> str:
        return make_unique(f"vitalfew {header}") if header in used_names else header

    return make_unique("call id"), make_unique("call failed")


@dataclass(frozen=True, eq=False)
class ResultSheet:
    """The rows of a sheet that have a result. Its tables are indexed by row number in the file."""

    # The cells of the variables that it has, and of the calls' ids.
    inputs: pd.DataFrame
    outputs: pd.DataFrame
    # By row, the text that replaces a number or marks the row as failed.
    failure_texts: dict[int, str]
    empty_count: int
    warnings: list[str]


def read_sheet(study: Study, space: Space, path: Path, **read_options: Any) -> ResultSheet:
    """Read the sheet at `path`, with the `read_options` of `read_table`, and match its columns to `study`."""
    id_header, failed_header = get_bookkeeping_headers(study)
    declared_outputs = list(study.primary_outputs)
    input_names = [id_header, failed_header, *space.declarations.simulator_names]
    categorical = [id_header, failed_header, *(variable.name for variable in space if variable.choices)]
    table = read_columns(
        path, expected=[id_header, *space.names, *declared_outputs], categorical=categorical, **read_options
    )
    columns = rename_to_expected(
        table.columns, [*input_names, *declared_outputs], space.declarations.resolve_name
    )
    other_names = [name for name in columns if name not in input_names and name not in table.unnamed_columns]
    output_names = [
        name
        for name in other_names
        if not declared_outputs or name in declared_outputs or get_base_name(name) in declared_outputs
    ]
    if missing_names := [
        name
        for name in declared_outputs
        if not any(name in (output, get_base_name(output)) for output in output_names)
    ]:
        raise InputError(
            f"{path.name} has no column for {format_list(missing_names)}. It has {format_list(columns, 16)}."
        )
    for name in filter(columns.__contains__, (*output_names, *space.names)):
        if columns[name].error_message:
            raise InputError(f"{path.name}, {columns[name].error_message}")
        if columns[name].values.dtype.kind == "c":
            raise InputError(f"{path.name}: {name} is complex. Give its parts as two columns.")
    outputs, failure_texts = _parse_results(
        {name: columns[name] for name in output_names}, columns.get(failed_header), table.index
    )
    result_rows = [row for row in table.index if row in failure_texts or outputs.loc[row].notna().any()]
    inputs = pd.DataFrame(
        {name: columns[name].values for name in input_names if name in columns}, table.index
    )
    empty_count = len(table.index) - len(result_rows)
    return ResultSheet(
        inputs.loc[result_rows],
        outputs.loc[result_rows],
        failure_texts,
        empty_count,
        table.diagnostics.warnings,
    )


def group_vector_outputs(outputs: pd.DataFrame) -> dict[str, list[Any]]:
    """Return the columns of `outputs` as a journal record holds them: a vector's elements in one list."""
    vectors: dict[str, list[str]] = {}
    values = {}
    for name in sorted(outputs.columns, key=lambda name: _parse_element_index(name) or 0):
        if _parse_element_index(name) is None:
            values[name] = outputs[name].tolist()
        else:
            vectors.setdefault(get_base_name(name), []).append(name)
    return values | {
        name: outputs[element_names].to_numpy().tolist() for name, element_names in vectors.items()
    }


def _parse_element_index(column: str) -> int | None:
    match = re.search(r"\[(\d+)\]$", column)
    return int(match[1]) if match else None


def _parse_results(
    columns: dict[str, Column], failure_column: Column | None, rows: pd.Index
) -> tuple[pd.DataFrame, dict[int, str]]:
    """Return the numbers in `columns`, and by row the text that replaces one or marks the row as failed."""
    outputs = pd.DataFrame(
        {name: pd.to_numeric(column.values, errors="coerce") for name, column in columns.items()}, rows
    )
    text_cells = [column.unparsed_cells for column in columns.values()]
    text_cells += [column.values[outputs[name].isna()].dropna() for name, column in columns.items()]
    text_cells += [pd.Series("NaN", column.missing_marker_rows) for column in columns.values()]
    failure_texts = {row: str(text) for cells in text_cells for row, text in cells.items()}
    for row, flag in failure_column.values.dropna().items() if failure_column else ():
        if format_cell(flag).lower() not in FALSE_SPELLINGS:
            outputs.loc[row], failure_texts[row] = np.nan, format_cell(flag)
    return outputs.astype(float), failure_texts
