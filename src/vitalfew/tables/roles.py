"""Converting columns to inputs and outputs. Files and DataFrames follow the same rules."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
from pandas.api import types

from vitalfew.tables.cells import format_cell, is_date, normalize_text
from vitalfew.tables.columns import Column, check_not_codes, format_unparsed_warning, parse_series
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.inactive import find_inactive_cells, find_inactive_markers
from vitalfew.tables.names import fold_name
from vitalfew.utils.errors import InputError, format_count, format_list

MAX_CATEGORIES = 100
# A numeric column with more distinct values is not a list of choices.
MAX_NUMERIC_CHOICES = 10
_DATE_NAME = re.compile(r"date|datum|date[ _]?time|time[ _]?stamp", re.IGNORECASE)
_FREE_TEXT_NAME = re.compile(r"(comment|note|remark|description)s?", re.IGNORECASE)
_DATES_REASON = "holds dates; to score a trend, add a column of days"


def convert_inputs(
    columns: dict[str, Column],
    outputs: Collection[pd.Series],
    diagnostics: ParseDiagnostics,
    *,
    is_explicit: bool,
    categorical: Collection[str] = (),
    empty_is_none: Collection[str] = (),
) -> dict[str, pd.Series]:
    """Return the `columns` that can be scored, as numbers, booleans or text, with NaN for an empty cell.

    Parameters
    ----------
    columns : dict of Column
    outputs : collection of Series
        Only rows that have an output count toward a column's missing cells.
    diagnostics : ParseDiagnostics
        Receives a warning for each column that is left out.
    is_explicit : bool
        Whether the user named these columns, so that an unusable one is an error.
    categorical : collection of str
        The columns whose numbers are codes.
    empty_is_none : collection of str
        The columns in which an empty cell may be the choice None.
    """
    inputs, parsed_columns = {}, {}
    for name, column in columns.items():
        column = _parse_input(name, column, name in categorical)
        reason = _find_rejection_reason(name, column.values, is_explicit)
        if reason and is_explicit:
            raise InputError(f"Column '{name}' cannot be an input: it {reason}.")
        if reason:
            diagnostics.add_warning(f"Left out the column {name}, which {reason}.")
            continue
        inputs[name], parsed_columns[name] = _normalize_values(name, column.values, diagnostics), column
    for name, rows in find_inactive_markers(inputs).items():
        inputs[name] = inputs[name].mask(rows)
    for name, (is_missing, expected_count) in _find_missing_cells(inputs, outputs).items():
        missing_count = int(is_missing.sum())
        # A few empty cells are more likely lost values than a choice.
        if (
            name in empty_is_none
            and missing_count > max(2, expected_count / 10)
            and _are_choices(inputs[name])
        ):
            diagnostics.add_warning(
                f"Took {format_count(missing_count, 'empty cell')} of {name} as the choice None."
            )
            inputs[name] = (
                inputs[name].astype(object).map(format_cell, na_action="ignore").mask(is_missing, "None")
            )
        elif not is_explicit and missing_count > expected_count / 2:
            diagnostics.add_warning(
                f"Left out the column {name}, which is empty in {missing_count:,} of "
                f"{format_count(expected_count, 'row')}."
            )
            del inputs[name]
    for name in inputs:
        check_not_codes(name, parsed_columns[name])
        _report_cell_errors(name, parsed_columns[name], diagnostics)
    if not inputs:
        raise InputError(" ".join(["No column is left to be an input.", *diagnostics.notes]))
    return inputs


def _are_choices(values: pd.Series) -> bool:
    return not types.is_numeric_dtype(values) or values.nunique() <= min(
        MAX_NUMERIC_CHOICES, values.count() / 3
    )


def _find_missing_cells(
    inputs: dict[str, pd.Series], outputs: Collection[pd.Series]
) -> dict[str, tuple[np.ndarray, int]]:
    """Return for each input with NaN a mask of its missing cells, and how many rows need a value."""
    incomplete_names = [name for name, values in inputs.items() if values.hasnans]
    if not incomplete_names:
        return {}
    inactive = find_inactive_cells(inputs)
    # Only rows with an output count: a column that is empty in all of them would leave nothing to score.
    has_output = np.any([values.notna() for values in outputs], axis=0)
    missing_cells = {}
    for name in incomplete_names:
        needs_value = has_output & ~inactive[name].rows if name in inactive else has_output
        missing_cells[name] = needs_value & inputs[name].isna().to_numpy(), int(needs_value.sum())
    return missing_cells


def convert_output(name: str, column: Column, diagnostics: ParseDiagnostics) -> pd.Series:
    """Return the values of the output `column` as floats, or as complex numbers if it has any."""
    if types.is_timedelta64_dtype(column.values):
        return column.values.dt.total_seconds()
    if not types.is_numeric_dtype(column.values):
        column = parse_series(column.values.rename(name), is_numeric=True)
    if len(cells := column.unparsed_cells) and column.values.isna().all():
        raise InputError(
            f"Output '{name}' must hold numbers, but row {cells.index[0]} has '{cells.iloc[0]}'."
        )
    _report_cell_errors(name, column, diagnostics)
    return column.values if types.is_complex_dtype(column.values) else _convert_to_float(column.values)


def _convert_to_float(values: pd.Series) -> pd.Series:
    if values.dtype == float:
        return values
    return pd.Series(values.to_numpy(float, na_value=np.nan), values.index)


def _report_cell_errors(name: str, column: Column, diagnostics: ParseDiagnostics) -> None:
    """Raise for an ambiguous cell of `column`, and warn of its unparsed cells."""
    if column.error_message:
        raise InputError(f"In {column.error_message}")
    if len(column.unparsed_cells):
        diagnostics.add_warning(format_unparsed_warning(name, column.unparsed_cells))


def _parse_input(name: str, column: Column, is_categorical: bool) -> Column:
    values = column.values.rename(name)
    if is_categorical or isinstance(values.dtype, pd.CategoricalDtype):
        labels = values.astype(object).map(format_cell, na_action="ignore")
        return Column(labels.astype("category"))
    if types.is_timedelta64_dtype(values):
        return Column(values.dt.total_seconds())
    if types.is_numeric_dtype(values) or types.is_datetime64_any_dtype(values):
        return column
    return parse_series(values)


def _find_rejection_reason(name: str, values: pd.Series, is_explicit: bool) -> str | None:
    """Return why the column cannot be an input, as the predicate of a sentence, or None if it can."""
    if not is_explicit and _DATE_NAME.fullmatch(name):
        return _DATES_REASON
    if types.is_complex_dtype(values):
        return f"is complex; its parts are real({name}) and imag({name})"
    # The first rows usually show that a long numeric column is not empty.
    if types.is_numeric_dtype(values) and values.iloc[:1000].count():
        return None
    count = int(values.count())
    if not count:
        return "is empty"
    if types.is_numeric_dtype(values):
        return None
    if types.is_datetime64_any_dtype(values):
        return None if is_explicit else _DATES_REASON
    if not is_explicit and _FREE_TEXT_NAME.fullmatch(name):
        return "holds free text"
    labels, is_declared = values.dropna().unique(), isinstance(values.dtype, pd.CategoricalDtype)
    if not is_declared and all(map(is_date, labels[:50])) and (not is_explicit or len(labels) > count / 2):
        return _DATES_REASON
    if len(labels) > max(2, count / 2) and (len(labels) == count or not (is_explicit or is_declared)):
        return f"holds labels ({len(labels):,} different in {format_count(count, 'row')})"
    if len(labels) > MAX_CATEGORIES:
        return f"has {len(labels):,} categories, past the limit of {MAX_CATEGORIES}"
    return None


def _normalize_values(name: str, values: pd.Series, diagnostics: ParseDiagnostics) -> pd.Series:
    """Return `values` as NumPy numbers or booleans, or as text with one spelling per category."""
    if types.is_datetime64_any_dtype(values):
        diagnostics.add_note(f"{name} is scored as days since {values.min()}.")
        return (values - values.min()) / pd.Timedelta(days=1)
    if types.is_numeric_dtype(values):
        dtype = getattr(values.dtype, "numpy_dtype", values.dtype)
        return _convert_to_float(values) if dtype.kind == "f" or values.hasnans else values.astype(dtype)
    spellings: dict[str, list[str]] = {}
    counts = values.value_counts()
    for label in sorted(counts.index, key=lambda label: (-counts[label], label)):
        # Case distinguishes short codes, such as Co and CO.
        key = fold_name(normalize_text(label)).rstrip(".") if len(label) > 2 else label
        spellings.setdefault(key, []).append(label)
    for labels in spellings.values():
        if len(labels) > 1:
            diagnostics.add_warning(f"In {name}, took {format_list(map(repr, labels))} as one category.")
    canonical = {
        label: normalize_text(labels[0]) or label for labels in spellings.values() for label in labels
    }
    return values.astype(object).map(canonical)
