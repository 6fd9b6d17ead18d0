"""Joining a file of inputs and a file of outputs into one table."""

from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from vitalfew.tables.bookkeeping import is_row_id
from vitalfew.tables.read import FileTable
from vitalfew.utils.errors import InputError, format_count, format_list

# A column that both files have may differ by this fraction of its range, since one may be rounded.
MAX_ROUNDING_FRACTION = 1e-2


def join_tables(inputs: FileTable, outputs: FileTable) -> tuple[FileTable, list[str]]:
    """Join the tables on a shared id, or else by position. Also return the columns that `outputs` added."""
    if outputs.is_headerless:
        count = len(outputs.columns)
        outputs.rename_first_columns(["y"] if count == 1 else [f"y{i + 1}" for i in range(count)])
    folded_input_names = {name.casefold(): name for name in inputs.columns}
    id_names = [
        name
        for name, column in outputs.columns.items()
        if is_row_id("" if name in outputs.unnamed_columns else name, column.values)
    ]
    # By name in `outputs`, the name in `inputs`.
    shared_names = {
        name: folded_input_names[name.casefold()]
        for name in outputs.columns
        if name in inputs.columns or (name in id_names and name.casefold() in folded_input_names)
    }
    key = next(
        (name for name in shared_names if name in id_names or _is_unique_text(outputs.columns[name].values)),
        None,
    )
    diagnostics = inputs.diagnostics
    diagnostics.notes += outputs.diagnostics.notes
    diagnostics.warnings += outputs.diagnostics.warnings
    if key is not None:
        rows = _match_rows_by_key(inputs, shared_names[key], outputs, key)
        diagnostics.add_note(f"Matched the two files by {key}.")
    elif len(inputs.index) == len(outputs.index):
        rows = outputs.index
        diagnostics.add_note("Matched the two files row by row.")
    else:
        raise InputError(
            f"{inputs.source} has {format_count(len(inputs.index), 'row')} but {outputs.source} has "
            f"{len(outputs.index):,}. Write nan for a failed run, or give both files an id column."
        )

    added_columns = {}
    for name, column in outputs.columns.items():
        values = column.values.reindex(rows).set_axis(inputs.index)
        if name in shared_names:
            is_different = _find_differences(inputs.columns[shared_names[name]].values, values)
            if is_different.any():
                row = inputs.index[is_different][0]
                raise InputError(f"Both files have {name}, but it differs in row {row} of {inputs.source}.")
        elif name not in id_names:
            absent_rows = inputs.index[rows.isin(column.absent_rows)]
            added_columns[name] = replace(column, values=values, absent_rows=absent_rows)
    if not added_columns:
        raise InputError(f"{outputs.source} has no column that {inputs.source} lacks.")
    source, legend = f"{inputs.source} and {outputs.source}", inputs.legend | outputs.legend
    table = FileTable(inputs.columns | added_columns, inputs.unnamed_columns, diagnostics, source, legend)
    return table, list(added_columns)


def _is_unique_text(values: pd.Series) -> bool:
    return not is_numeric_dtype(values) and values.is_unique


def _match_rows_by_key(inputs: FileTable, input_key: str, outputs: FileTable, output_key: str) -> pd.Index:
    """Return for each row of `inputs` the number of the row of `outputs` with the same key."""
    input_ids, output_ids = inputs.columns[input_key].values, outputs.columns[output_key].values
    for table, ids in ((inputs, input_ids), (outputs, output_ids)):
        if (is_invalid := ids.duplicated() | ids.isna()).any():
            raise InputError(
                f"{table.source}, row {is_invalid.idxmax()}: {output_key} is empty or repeats, so it cannot "
                "match rows."
            )
    if len(extra_ids := output_ids[~output_ids.isin(input_ids)]):
        raise InputError(
            f"{outputs.source} has {output_key} {format_list(extra_ids)}, which {inputs.source} lacks."
        )
    # A run without outputs gets row 0, which no file has, and so counts as failed.
    return pd.Index(
        pd.Series(outputs.index, output_ids.to_numpy()).reindex(input_ids.to_numpy(), fill_value=0)
    )


def _find_differences(first: pd.Series, second: pd.Series) -> np.ndarray:
    """Return a mask of the rows in which `first` and `second` both have a value, and differ."""
    has_both = (first.notna() & second.notna()).to_numpy()
    if not (is_numeric_dtype(first) and is_numeric_dtype(second)):
        return has_both & (first.astype(str) != second.astype(str)).to_numpy()
    left, right = (values.to_numpy(float, na_value=np.nan) for values in (first, second))
    tolerance = MAX_ROUNDING_FRACTION * np.ptp(left[has_both]) if has_both.any() else 0
    return has_both & ~np.isclose(left, right, rtol=0, atol=tolerance)
