"""Loading the inputs and outputs of a [table] section, with messages about what was read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_complex_dtype, is_numeric_dtype

from vitalfew.problem.expressions import CONSTANTS, Expression
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.problem.outputs import compute_derived_outputs, get_base_name
from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.tables.bookkeeping import (
    DAKOTA_RESPONSE,
    find_block_columns,
    find_none_choice_columns,
    find_parameter_columns,
    find_program_columns,
    is_row_counter,
    is_row_id,
    may_be_variable,
)
from vitalfew.tables.complex_parts import get_complex_column_name, resolve_complex_parts
from vitalfew.tables.design_columns import find_design_columns
from vitalfew.tables.failed_runs import find_failed_rows
from vitalfew.tables.joining import join_tables
from vitalfew.tables.names import build_name_matcher, find_columns
from vitalfew.tables.read import FileTable, read_columns
from vitalfew.tables.result_columns import drop_result_columns
from vitalfew.tables.roles import convert_inputs, convert_output
from vitalfew.tables.salib import read_salib
from vitalfew.tables.space import resolve_groups
from vitalfew.tables.spec import TableSpec
from vitalfew.utils.errors import InputError, format_count, format_list
from vitalfew.utils.limits import check_limits

# The names that help to find the header.
MAX_EXPECTED_NAMES = 50


@dataclass(frozen=True, eq=False)
class LoadedTable:
    # Both are indexed by row number in the file. A failed run's outputs are NaN.
    inputs: pd.DataFrame
    outputs: pd.DataFrame
    # By input, the variable keys that the rows cannot show, for `infer_space`.
    declared_specs: dict[str, dict[str, Any]]
    notes: list[str]
    # The notes that belong among a result's warnings.
    warnings: list[str]


def load_table(
    spec: TableSpec,
    directory: Path,
    variables: Mapping[str, VariableSpec] | None = None,
    output_specs: Mapping[str, OutputSpec] | None = None,
) -> LoadedTable:
    """Read the files of `spec`, and divide their columns into inputs and outputs.

    Parameters
    ----------
    spec : TableSpec
    directory : Path
        The directory that the paths in `spec` are relative to.
    variables, output_specs : mapping, optional
        A study's [variables] and [outputs] sections.
    """
    variable_keys = {
        name: variable.model_dump(mode="json", exclude_defaults=True)
        for name, variable in (variables or {}).items()
    }
    parameters = read_salib(directory / spec.parameters) if spec.parameters else {}
    categorical = [*spec.categorical, *(name for name, keys in variable_keys.items() if "choices" in keys)]
    table, joined_names = _read_files(spec, directory, list(parameters or variable_keys), categorical)
    diagnostics = table.diagnostics
    try:
        output_names, complex_names = resolve_complex_parts(table, spec.outputs)
    except InputError as error:
        raise InputError(" ".join([f"{table.source}: {error}", *diagnostics.notes])) from None
    output_names = output_names or joined_names
    explicit_inputs, _ = resolve_complex_parts(table, spec.inputs or parameters)
    if overlap := [name for name in spec.inputs or parameters if name in output_names]:
        raise InputError(f"{format_list(overlap)} cannot be both an input and an output.")
    _drop_rows_without_outputs(table, output_names)

    columns = table.columns
    declared_specs = {
        column: keys
        for name, keys in (parameters | variable_keys).items()
        for column in table.find_columns([name])
    }
    outputs = {name: convert_output(name, columns[name], diagnostics) for name in output_names}
    is_failed, flag_names = find_failed_rows(
        spec.failed_when, table, output_names, [*explicit_inputs, *declared_specs]
    )
    if is_failed.any():
        outputs = {name: values.mask(is_failed) for name, values in outputs.items()}

    excluded = {*outputs, *(output_specs or ()), *table.find_columns(spec.ignore)}
    design = find_design_columns(
        {name: column.values for name, column in columns.items() if name not in excluded}, outputs.values()
    )
    declared_inputs = {*declared_specs, *find_parameter_columns(list(columns))}
    input_names = explicit_inputs or _select_default_inputs(
        table, output_names, [*complex_names, *flag_names], declared_inputs, design.bookkeeping
    )
    input_names = [name for name in input_names if name not in excluded]
    check_limits(variables=len(input_names), outputs=len(outputs))
    block_names = {*find_block_columns(columns), *design.blocks}.difference(declared_specs)
    inputs = convert_inputs(
        {name: columns[name] for name in input_names},
        outputs.values(),
        diagnostics,
        is_explicit=bool(explicit_inputs),
        categorical={*table.find_columns(categorical), *block_names},
        empty_is_none=find_none_choice_columns(columns),
    )
    scored_outputs = _add_derived_outputs(table, inputs, outputs, output_specs or {})
    if not explicit_inputs:
        protected_names = {*declared_inputs, *resolve_groups(spec.groups, inputs, table.legend)}
        remedy = "To score such a column, name it in inputs."
        inputs = drop_result_columns(inputs, outputs | scored_outputs, protected_names, diagnostics, remedy)

    declared_specs = {name: keys for name, keys in declared_specs.items() if name in inputs}
    for name, group in resolve_groups(spec.groups, inputs, table.legend).items():
        declared_specs[name] = declared_specs.get(name, {}) | group
    if text_names := [name for name, values in inputs.items() if not is_numeric_dtype(values)]:
        diagnostics.add_note(f"Read as categories: {format_list(text_names)}.")
    summary = (
        f"Read {format_count(len(table.index), 'row')} from {table.source}: "
        f"{format_count(len(inputs), 'input')} ({format_list(inputs)}) and "
        f"{format_count(len(scored_outputs), 'output')} ({format_list(scored_outputs)})."
    )
    return LoadedTable(
        pd.DataFrame(inputs, copy=False),
        pd.DataFrame(scored_outputs, copy=False),
        declared_specs,
        [summary, *diagnostics.notes],
        diagnostics.warnings,
    )


def _read_files(
    spec: TableSpec, directory: Path, variable_names: list[str], categorical: list[str]
) -> tuple[FileTable, list[str]]:
    """Return the table of `spec`, and the columns that `spec.outputs_path` added to it."""
    names = (*spec.outputs, *(spec.inputs or variable_names))
    expected = [
        name for name in dict.fromkeys([*names, *map(get_complex_column_name, names)]) if name.strip("*?")
    ]

    def read_file(path: str, sheet: str | int | None) -> FileTable:
        options = (spec.header, spec.delimiter, spec.decimal, spec.encoding)
        return read_columns(directory / path, sheet, *options, expected[:MAX_EXPECTED_NAMES], categorical)

    table = read_file(spec.path, spec.sheet)
    if table.is_headerless and not all(map(build_name_matcher(table.columns), variable_names)):
        # As in SALib, the variables name the first columns in order.
        extra_count = len(table.columns) - len(variable_names)
        if extra_count < 0 or (spec.outputs_path and extra_count > 0):
            raise InputError(
                f"{table.source} has {format_count(len(table.columns), 'unnamed column')}, "
                f"for {format_count(len(variable_names), 'variable')}."
            )
        table.rename_first_columns(variable_names)
    if not spec.outputs_path:
        return table, []
    return join_tables(table, read_file(spec.outputs_path, None))


def _drop_rows_without_outputs(table: FileTable, output_names: list[str]) -> None:
    """Drop the rows under a header that has none of `output_names`, which are not failed runs."""
    rows = reduce(pd.Index.intersection, (table.columns[name].absent_rows for name in output_names))
    if len(rows):
        table.diagnostics.add_warning(
            f"Left out {format_count(len(rows), 'row')} under a header without {format_list(output_names)}: "
            f"row {format_list(rows, 4)}."
        )
        table.drop_rows(rows)


def _add_derived_outputs(
    table: FileTable,
    inputs: dict[str, pd.Series],
    outputs: dict[str, pd.Series],
    specs: Mapping[str, OutputSpec],
) -> dict[str, pd.Series]:
    """Return the real `outputs` and those that `specs` derive. A complex one may only feed an expression."""
    if missing_names := [name for name, spec in specs.items() if not spec.expression and name not in outputs]:
        raise InputError(f"[outputs] has {format_list(missing_names)}, which table.outputs does not name.")
    arrays = {name: values.to_numpy() for name, values in (inputs | outputs).items()}
    defined_names = {*arrays, *map(get_base_name, arrays), *specs, *CONSTANTS}
    used_names = {
        name for spec in specs.values() if spec.expression for name in Expression(spec.expression).names
    }
    for alias in used_names - defined_names:
        column = find_columns([alias], [*inputs, *outputs], "name", table.legend)[0]
        arrays[alias] = arrays[column]
        used_names.add(column)
    for name, values in outputs.items():
        if is_complex_dtype(values) and name not in used_names and get_base_name(name) not in used_names:
            raise InputError(
                f"Output '{name}' is complex. Score a part of it, by naming 'real({name})', 'imag({name})' "
                f"or 'abs({name})' as the output."
            )
    derived_outputs = compute_derived_outputs(specs, arrays, len(table.index))
    real_outputs = {name: values for name, values in outputs.items() if not is_complex_dtype(values)}
    return real_outputs | {name: pd.Series(values, table.index) for name, values in derived_outputs.items()}


def _select_default_inputs(
    table: FileTable,
    output_names: list[str],
    used_names: list[str],
    declared_inputs: set[str],
    design_names: list[str],
) -> list[str]:
    """Return the columns that are not in `output_names` or `used_names`, and are not bookkeeping.

    `design_names` look like a run order or point type. `declared_inputs` are never bookkeeping.
    """
    excluded, diagnostics = {*output_names, *used_names}, table.diagnostics
    candidates = {name: column.values for name, column in table.columns.items() if name not in excluded}
    first_name, program_names = next(iter(table.columns)), find_program_columns(table.columns, output_names)
    # An unnamed first column holds row labels only if other columns have names.
    has_row_labels = first_name in table.unnamed_columns and not table.unnamed_columns >= set(candidates)
    headers = {first_name: ""} if has_row_labels else {}
    id_names = [
        name
        for name, values in candidates.items()
        if name not in declared_inputs
        and (name in program_names or is_row_id(headers.get(name, name), values))
    ]
    if id_names:
        message = f"Left out as bookkeeping: {format_list(id_names)}."
        if any(may_be_variable(candidates[name]) for name in id_names if name not in program_names):
            diagnostics.add_warning(message)
        else:
            diagnostics.add_note(message)

    result_names = set(table.result_columns)
    if first_name == "eval_id":
        result_names.update(filter(DAKOTA_RESPONSE.fullmatch, candidates))
    if response_names := [name for name in candidates if name in result_names]:
        diagnostics.add_note(f"Left out as other responses: {format_list(response_names)}.")

    order_names = [
        name for name in candidates if name in design_names and name not in {*id_names, *declared_inputs}
    ]
    # Several columns that count the rows are the levels of a Latin hypercube.
    counter_names = [name for name, values in candidates.items() if is_row_counter(values)]
    if order_names:
        diagnostics.add_warning(
            f"Left out as a design's run order or point type: {format_list(order_names)}. If one is a "
            "variable, name it in inputs."
        )
        id_names += order_names
    elif (
        counter_names == [first_name]
        and not id_names
        and first_name not in declared_inputs
        and len(candidates) > 1
    ):
        diagnostics.add_warning(
            f"Left out the column {first_name}, which numbers the rows. If it is a variable, name it in "
            "inputs."
        )
        id_names.append(first_name)
    return [name for name in candidates if name not in id_names and name not in response_names]
