"""Reading a workbook's sheet, as the cells that a text file would hold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from vitalfew.tables.cells import format_cell, infer_file_decimal_separator
from vitalfew.tables.delimited import SAMPLING_SETTINGS, RowSource
from vitalfew.tables.names import build_name_matcher
from vitalfew.utils.errors import InputError, format_list, format_unknown_name


def read_sheet_rows(
    path: Path, sheet: str | int | None, decimal: str | None, expected: Sequence[str]
) -> RowSource:
    """Return the rows of `sheet` in the workbook at `path`, with the options of `read_table`."""
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        sheet_name = _select_sheet(workbook, sheet, expected)
        grid = _read_grid(workbook, sheet_name, fills_merged_cells=path.suffix.lower() != ".ods")
    except CalamineError as error:
        raise InputError(f"The file cannot be read as a workbook ({error}).") from None
    # Only numbers stored as text have a decimal separator. True numbers are formatted to match them.
    text_cells = [
        cell for row in grid[: SAMPLING_SETTINGS.head_rows] for cell in row if isinstance(cell, str)
    ]
    separator = decimal or infer_file_decimal_separator(text_cells)

    def format_value(value: object) -> str:
        text = format_cell(value)
        return text.replace(".", ",") if separator == "," and isinstance(value, float) else text

    source = f" (sheet '{sheet_name}')" if len(workbook.sheet_names) > 1 else ""
    return RowSource((list(map(format_value, row)) for row in grid), None, len(grid), source, separator)


def _select_sheet(workbook: CalamineWorkbook, sheet: str | int | None, expected: Sequence[str]) -> str:
    names = workbook.sheet_names
    if sheet is None:
        return names[0] if len(names) == 1 else _find_table_sheet(workbook, expected)
    if matches := list(filter(build_name_matcher([str(sheet)]), names)):
        return str(sheet) if sheet in matches else matches[0]
    if str(sheet).isdigit() and 1 <= int(sheet) <= len(names):
        return names[int(sheet) - 1]
    raise InputError(format_unknown_name("sheet", sheet, names))


def _read_grid(workbook: CalamineWorkbook, name: str, *, fills_merged_cells: bool) -> list[list[Any]]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=fills_merged_cells)
    grid = sheet.to_python(skip_empty_area=False)
    # A cell that is merged down a column holds the value of each of those rows.
    for (top, left), (bottom, right) in sheet.merged_cell_ranges if fills_merged_cells else ():
        for row in grid[top + 1 : bottom + 1]:
            if left == right < len(row):
                row[left] = grid[top][left]
    return grid


def _find_table_sheet(workbook: CalamineWorkbook, expected: Sequence[str]) -> str:
    """Return the only sheet with a table of numbers, or of several the one with an `expected` name."""
    heads: dict[str, list[list[Any]]] = {
        name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
            nrows=SAMPLING_SETTINGS.head_rows
        )
        for name in workbook.sheet_names
    }
    is_expected = build_name_matcher(expected)
    # Each narrows the candidates, unless it would leave none.
    predicates = (
        lambda rows: any(cell != "" for row in rows for cell in row),
        lambda rows: sum(sum(cell != "" for cell in row) > 1 for row in rows) > 2,
        lambda rows: any(is_expected(cell) for row in rows for cell in row if isinstance(cell, str)),
        lambda rows: sum(any(isinstance(cell, float | int) for cell in row) for row in rows) > 2,
    )
    names = list(heads)
    for predicate in predicates:
        names = [name for name in names if predicate(heads[name])] or names
    if len(names) > 1 and any(heads.values()):
        raise InputError(f"Several sheets hold tables: {format_list(names)}. Choose one with sheet.")
    return names[0]
