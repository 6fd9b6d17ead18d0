"""Finding the rows of a table that are failed runs."""

import numpy as np
import pandas as pd
from pandas.api.types import is_complex_dtype, is_numeric_dtype

from vitalfew.data.outliers import is_placeholder
from vitalfew.problem.expressions import CONSTANTS, Expression
from vitalfew.tables.bookkeeping import DAKOTA_RESPONSE, find_unfinished_rows
from vitalfew.tables.cells import NUMERIC_MISSING_MARKERS
from vitalfew.tables.columns import Column
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.read import FileTable
from vitalfew.utils.errors import InputError, format_count, format_list

# A placeholder marks a failure only if at least this many responses hold it in the same row.
MIN_PLACEHOLDER_RESPONSES = 3


def find_failed_rows(
    condition: str | None, table: FileTable, output_names: list[str], input_names: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Return a mask of the rows that failed, by `condition` if given, and the columns that only flag that."""
    diagnostics = table.diagnostics
    condition_names: list[str] = []
    if condition is None:
        is_failed = _find_placeholder_rows(table.columns, output_names, diagnostics)
    else:
        is_failed, condition_names = _evaluate_condition(condition, table, output_names[0])
    flag_names = [
        name
        for name in condition_names
        if name not in output_names and _is_constant(table.columns[name].values[~is_failed])
    ]
    if flag_names:
        diagnostics.add_note(f"Left out as a failure flag: {format_list(flag_names)}.")
    # A column that the study names is never taken for a run's status.
    excluded = {*condition_names, *input_names}
    other_columns = {name: column for name, column in table.columns.items() if name not in excluded}
    return is_failed | find_unfinished_rows(other_columns, len(is_failed), diagnostics), flag_names


def _is_constant(values: pd.Series) -> bool:
    return values[~values.isin(NUMERIC_MISSING_MARKERS)].nunique() <= 1


def _evaluate_condition(condition: str, table: FileTable, example_name: str) -> tuple[np.ndarray, list[str]]:
    """Return a mask of the rows in which `condition` holds, and the columns that it names."""
    expression = Expression(condition)
    arrays: dict[str, np.ndarray] = {}
    column_names = []
    for name in expression.names:
        if name not in CONSTANTS or name in table.columns:
            matches = table.find_columns([name])
            column_names += matches
            for match in matches:
                arrays[name if len(matches) == 1 else match] = _build_operand(table.columns[match], condition)
    is_failed = np.asarray(expression.evaluate(arrays))
    if is_failed.dtype != bool:
        raise InputError(
            f"failed_when should be a comparison, such as '{example_name} == -1', not '{condition}'."
        )
    is_failed = np.broadcast_to(is_failed, len(table.index))
    if is_failed.all():
        raise InputError(f"failed_when, '{condition}', holds in every row, so none is left to score.")
    message = f"'{condition}' marks {format_count(int(is_failed.sum()), 'row')} as failed."
    if is_failed.any():
        table.diagnostics.add_note(message)
    else:
        table.diagnostics.add_warning(message)
    return is_failed, column_names


def _build_operand(column: Column, condition: str) -> np.ndarray:
    """Return the values of `column` in the form in which `condition` compares them."""

    def is_quoted(text: str) -> bool:
        return any(f"{quote}{text}{quote}" in condition for quote in "'\"")

    values = column.values
    if is_complex_dtype(values):
        return values.to_numpy()
    if not is_numeric_dtype(values):
        # In error != '', the NA that R writes counts as empty.
        markers = [marker for marker in NUMERIC_MISSING_MARKERS if not is_quoted(marker)]
        return values.astype(object).mask(values.isin(markers)).fillna("").to_numpy(str)
    numbers = values.to_numpy(float, na_value=np.nan)
    # A comparison with text, as in lift == 'failed', needs the unparsed cells.
    if any(map(is_quoted, column.unparsed_cells.unique())):
        return pd.Series(numbers, values.index, object).fillna(column.unparsed_cells).to_numpy()
    return numbers


def _find_placeholder_rows(
    columns: dict[str, Column], output_names: list[str], diagnostics: ParseDiagnostics
) -> np.ndarray:
    """Return a mask of the rows in which all responses hold the same placeholder, such as -1 or 9999."""
    names = dict.fromkeys([*output_names, *filter(DAKOTA_RESPONSE.fullmatch, columns)])
    numeric = [columns[name].values for name in names if columns[name].values.dtype.kind in "biuf"]
    is_failed = np.zeros(len(columns[output_names[0]].values), bool)
    if len(numeric) < MIN_PLACEHOLDER_RESPONSES:
        return is_failed
    responses = [values.to_numpy(float, na_value=np.nan) for values in numeric]
    is_uniform = np.logical_and.reduce([responses[0] == response for response in responses[1:]])
    for value in filter(is_placeholder, np.unique(responses[0][is_uniform]).tolist()):
        rows = is_uniform & (responses[0] == value)
        # A value that most responses also take in other rows is an ordinary one.
        if 2 * sum(value in response[~rows] for response in responses) < len(responses) and not rows.all():
            is_failed |= rows
            diagnostics.add_warning(
                f"Took {format_count(int(rows.sum()), 'row')} in which every response is {value:g} "
                "as failed. "
                "Set failed_when to decide otherwise."
            )
    return is_failed
