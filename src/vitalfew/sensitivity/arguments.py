"""Conversion of the arrays and pandas objects that users pass to `score` into aligned tables."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Number
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.types import is_numeric_dtype

from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.tables.bookkeeping import (
    find_block_columns,
    find_none_choice_columns,
    find_parameter_columns,
    find_program_columns,
    find_unfinished_rows,
    is_row_id,
)
from vitalfew.tables.columns import Column
from vitalfew.tables.design_columns import DesignColumns, find_design_columns
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.result_columns import drop_result_columns
from vitalfew.tables.roles import convert_inputs, convert_output
from vitalfew.tables.space import infer_space, resolve_groups
from vitalfew.utils.errors import InputError, format_list
from vitalfew.utils.limits import check_limits

_GROUPS_HINT = "To score such a column, list it in groups, as in groups={'name': ['name']}."

# Columns by name, an array, or rows. A row that is None has failed.
type TableLike = (
    pd.DataFrame | Mapping[str, ArrayLike] | ArrayLike | Iterable[Mapping[str, ArrayLike] | ArrayLike | None]
)


def preprocess_table(
    x: TableLike, y: TableLike, groups: Mapping[str, Sequence[str]], seed: int, *, factors_only: bool = False
) -> tuple[PreprocessedDataset, list[str]]:
    """Return the preprocessed rows of `x` and `y`, and the name of every group in the table's order.

    With `factors_only`, named columns whose values show them to be results or a design's bookkeeping are left
    out, unless one of `groups` contains them. The columns of an array were chosen explicitly, so all stay.
    """
    diagnostics = ParseDiagnostics()
    raw_inputs, outputs = align_tables(x, y, diagnostics)
    names = list(raw_inputs)
    is_array = not isinstance(x, pd.DataFrame | Mapping) and names == [f"x{i + 1}" for i in range(len(names))]
    protected = set(names)
    if factors_only and not is_array:
        protected &= {*resolve_groups(groups, names), *find_parameter_columns([*names, *outputs])}
    inputs, outputs = _select_usable_columns(raw_inputs, outputs, diagnostics, protected)
    declarations = resolve_groups(groups, list(inputs.columns))
    group_names = dict.fromkeys(
        declarations[name]["group"] if name in declarations else name for name in raw_inputs.columns
    )
    space = infer_space(inputs, declarations)
    dataset = preprocess_dataset(
        space, inputs, outputs, seed=seed, is_observational=True, warnings=diagnostics.warnings
    )
    return dataset, list(group_names)


def align_tables(
    x: TableLike, y: TableLike, diagnostics: ParseDiagnostics
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the inputs `x` unchanged and the outputs `y` as floats, both with the index of the inputs.

    Two pandas objects are matched by index, and anything else by position.
    """
    inputs, outputs = build_table(x, "x", "inputs"), build_table(y, "y", "outputs")
    check_limits(
        rows=len(inputs),
        variables=inputs.shape[1],
        outputs=outputs.shape[1],
        cells=inputs.size + outputs.size,
    )
    has_index = all(isinstance(table, pd.DataFrame | pd.Series) for table in (x, y))
    if has_index and not inputs.index.equals(outputs.index):
        unmatched = inputs.index.symmetric_difference(outputs.index, sort=False)
        if len(unmatched) or inputs.index.has_duplicates or outputs.index.has_duplicates:
            reason = f"only one has {format_list(unmatched)}" if len(unmatched) else "labels repeat"
            raise InputError(
                f"Inputs and outputs are matched by index, but {reason}. Pass arrays to match by position."
            )
        outputs = outputs.loc[inputs.index]
    if len(inputs) != len(outputs):
        hint = " Transpose the outputs." if outputs.shape[1] == len(inputs) else ""
        raise InputError(f"There are {len(inputs):,} rows of inputs but {len(outputs):,} of outputs.{hint}")
    for name in inputs.columns.intersection(outputs.columns):
        if inputs[name].reset_index(drop=True).equals(outputs[name].reset_index(drop=True)):
            diagnostics.add_warning(
                f"{name} is among both the inputs and the outputs, so it explains itself."
            )
    _check_repeated_header(inputs, outputs)
    columns = _wrap_columns(outputs.set_axis(inputs.index))
    output_values = {
        name: convert_output(name, column, diagnostics).to_numpy() for name, column in columns.items()
    }
    for name, values in output_values.items():
        if np.iscomplexobj(values):
            raise InputError(f"Output '{name}' is complex. Score a part of it: np.real, np.imag or np.abs.")
    return inputs, pd.DataFrame(output_values, inputs.index)


def _check_repeated_header(inputs: pd.DataFrame, outputs: pd.DataFrame) -> None:
    """Reject a second header line, which pandas reads as a row, if it names different columns."""
    if any(map(is_numeric_dtype, (*inputs.dtypes, *outputs.dtypes))):
        return
    names = [*inputs, *outputs]
    cells = pd.concat([inputs, outputs.set_axis(inputs.index)], axis=1)
    for row, header in cells[cells.isin(names).mean(axis=1).to_numpy() > 0.5].iterrows():
        # An array's outputs have no names of their own.
        if any(cell != name for name, cell in header.items() if name != "y" or cell in inputs):
            raise InputError(
                f"Row {row} is another header ({format_list(header)}), so the rows below are in other "
                "columns. vitalfew.read_table reads such a file by name."
            )


def _select_usable_columns(
    inputs: pd.DataFrame, outputs: pd.DataFrame, diagnostics: ParseDiagnostics, protected: Collection[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the inputs that can be scored, as numbers, booleans or text, and the outputs of finished runs.

    A column in `protected` is never classified by its values as a result or as a design's bookkeeping.
    """
    for name, dtype in inputs.dtypes.items():
        if dtype.kind == "c":
            raise InputError(f"Input '{name}' is complex. Give its parts as two columns.")
    input_columns = _wrap_columns(inputs)
    if (is_unfinished := find_unfinished_rows(input_columns, len(inputs), diagnostics)).any():
        outputs = outputs.mask(np.broadcast_to(is_unfinished[:, None], outputs.shape))
    if bookkeeping := _find_bookkeeping_columns(input_columns, list(outputs)):
        diagnostics.add_warning(
            f"Left out as bookkeeping: {format_list(bookkeeping)}. To score such a column, rename it."
        )
    output_columns, has_unprotected = dict(outputs.items()), len(protected) < len(input_columns)
    design = (
        find_design_columns(dict(inputs.items()), output_columns.values())
        if has_unprotected
        else DesignColumns()
    )
    if design_columns := [name for name in design.bookkeeping if name not in {*bookkeeping, *protected}]:
        diagnostics.add_warning(
            f"Left out as a design's run order or point type: {format_list(design_columns)}. {_GROUPS_HINT}"
        )
    columns = convert_inputs(
        {name: column for name, column in input_columns.items() if name not in bookkeeping + design_columns},
        output_columns.values(),
        diagnostics,
        is_explicit=False,
        categorical=[*find_block_columns(input_columns), *design.blocks],
        empty_is_none=find_none_choice_columns(input_columns),
    )
    if has_unprotected:
        columns = drop_result_columns(columns, output_columns, protected, diagnostics, _GROUPS_HINT)
    dtypes = {*inputs.dtypes, *(values.dtype for values in columns.values())}
    if len(columns) == inputs.shape[1] and dtypes == {np.dtype(float)}:
        return inputs, outputs
    arrays = {name: column.to_numpy() for name, column in columns.items()}
    return pd.DataFrame(arrays, inputs.index, copy=False), outputs


def _find_bookkeeping_columns(columns: dict[str, Column], outputs: list[str]) -> list[str]:
    """Return the columns that a program added. The caller chose them, so an id-like name is not enough."""
    program_names = find_program_columns(columns, outputs)
    label_names = {name for name in columns if name.startswith("Unnamed: ") or name == "Design"}
    # `read_table` calls an unnamed row label c1.
    if next(iter(columns)) == "c1" and "c2" not in columns:
        label_names.add("c1")
    return [
        name
        for name in columns
        if name in program_names or (name in label_names and is_row_id("", columns[name].values))
    ]


def _wrap_columns(table: pd.DataFrame) -> dict[str, Column]:
    return {name: Column(values) for name, values in table.items()}


def build_table(data: Any, prefix: str, description: str) -> pd.DataFrame:
    """Convert `data` to a nonempty table with unique string column names.

    Unnamed columns are numbered after `prefix`, as x1, x2, ... Error messages call the table `description`.
    """
    if isinstance(data, str | PathLike):
        raise InputError(
            f"The {description} should be a table, not {str(data)!r}. vitalfew.read_table reads a file."
        )
    try:
        table = _convert_to_frame(data, prefix, description)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The {description} do not form a table: {error}") from None
    table = table.set_axis([str(name) for name in table.columns], axis=1)
    if table.columns.has_duplicates:
        duplicates = table.columns[table.columns.duplicated()].unique()
        raise InputError(f"Names repeat among the {description}: {format_list(duplicates)}.")
    if table.empty:
        raise InputError(f"The {description} are empty.")
    return table


def _convert_to_frame(data: Any, prefix: str, description: str) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        name = prefix if data.name is None else str(data.name)
        if data.dtype == object and any(map(_is_nested, data)):
            return _convert_to_frame(list(data), prefix, description).set_axis(data.index)
        return data.to_frame(name)
    if isinstance(data, Mapping):
        return pd.DataFrame(
            {
                key: column
                for name, values in data.items()
                for key, column in _expand_vector_column(name, values)
            }
        )
    if hasattr(data, "to_pandas"):
        return _convert_to_frame(data.to_pandas(), prefix, description)
    if not hasattr(data, "__array__") and hasattr(data, "__iter__"):
        rows = list(data)
        if any(isinstance(row, Mapping) for row in rows):
            records = [row if isinstance(row, Mapping) else {} for row in rows]
            names = dict.fromkeys(name for record in records for name in record)
            return _convert_to_frame(
                {name: [record.get(name) for record in records] for name in names}, prefix, description
            )
        table = _convert_rows(rows)
    elif (array := np.asanyarray(data)).dtype.names:
        return pd.DataFrame(array)
    elif array.ndim in (1, 2):
        table = pd.DataFrame(array, copy=False)
    else:
        raise InputError(f"The {description} should have 1 or 2 dimensions, not {array.ndim}.")
    is_single_output = prefix == "y" and table.shape[1] == 1
    return table.set_axis(
        ["y"] if is_single_output else [f"{prefix}{i + 1}" for i in range(table.shape[1])], axis=1
    )


def _is_nested(value: Any) -> bool:
    return not isinstance(value, Number | str) and (
        isinstance(value, Sequence | Mapping) or np.ndim(value) > 0
    )


def _convert_rows(rows: list[Any]) -> pd.DataFrame:
    """Convert `rows`, each a value or a sequence of values. None or NaN represents a failed row."""
    widths = {len(row) for row in rows if _is_nested(row)}
    if not widths:
        return pd.DataFrame({0: [row.item() if isinstance(row, np.ndarray) else row for row in rows]})
    if len(widths) > 1 or not all(_is_nested(row) or pd.isna(row) for row in rows):
        raise ValueError("their rows differ in length.")
    failed_row = [None] * widths.pop()
    return pd.DataFrame([list(row) if _is_nested(row) else failed_row for row in rows])


def _expand_vector_column(name: Any, values: Any) -> list[tuple[str, Any]]:
    """Return the column `values` under `name`, or one column for each element of a vector: y[0], y[1], ..."""
    if not _is_nested(values):
        raise ValueError(f"'{name}' should have one value for each row.")
    if isinstance(values, pd.Series | Mapping) or not any(map(_is_nested, values)):
        return [(str(name), values)]
    # Arrays are matched by position, whatever the index of a Series beside them.
    return [(f"{name}[{index}]", column.to_numpy()) for index, column in _convert_rows(list(values)).items()]
