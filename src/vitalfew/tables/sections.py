"""Reading the rows of data under each of a file's headers, matched to its columns by name."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vitalfew.tables.cells import is_number
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.headers import (
    Row,
    drop_empty_cells,
    is_comment,
    parse_header_names,
    parse_legend,
    repeats_names,
)
from vitalfew.tables.layout import (
    Layout,
    could_be_header,
    find_summary_label,
    get_row_width,
    is_text_row,
    parse_later_header,
)
from vitalfew.tables.names import fold_name, format_duplicate_names, strip_legend_id, strip_unit
from vitalfew.utils.errors import InputError, format_count, format_list

_ASSIGNMENT = re.compile(r"(\w+) ?= ?([-+]?\.?\d[^\s,;]*)")
_NUMBER_START = "0123456789-"


@dataclass(frozen=True)
class _MalformedRow:
    row: int
    cell_count: int
    expected_count: int


class SectionReader:
    """Reads sections, each a header with its rows. A later header may reorder, add or drop columns.

    Attributes
    ----------
    names : list of str
        The columns of all sections so far, with "" for an unnamed one.
    legend : dict
        By name, the longer label that the file gives a column.
    """

    def __init__(self, layout: Layout, diagnostics: ParseDiagnostics) -> None:
        self.names = list(layout.names or [""] * layout.width)
        self.legend = dict(layout.legend)
        self._first_layout, self._diagnostics = layout, diagnostics
        # By name, the last value that the text between the rows assigned to it.
        self._assignments = dict(_ASSIGNMENT.findall(layout.preamble))
        # For each section, its first row, and the index in `names` of each of its cells.
        self._start_rows = [0]
        self._column_indices = [list(range(layout.width))]
        self._layout = layout
        self._data_row_count = 0
        # The rows so far that failed the fast test for a row of data.
        self.irregular_row_count = 0

    def is_regular_block(self, columns: list[pa.Array]) -> bool:
        """Return whether every row of `columns` is plain data, with its cells in the order of `names`."""
        layout = self._layout
        if self._column_indices[-1] != list(range(len(self.names))):
            return False
        # The vectorized form of `_is_regular_row`.
        index = layout.numeric_columns[0] if layout.numeric_columns else 0
        is_regular = pc.and_(
            pc.match_substring_regex(columns[0], r"^ *([-0-9]|$)"),
            pc.match_substring_regex(columns[index], r"^ *([-0-9].*)?[0-9]$"),
        )
        if layout.names:
            is_regular = pc.and_not(
                is_regular, pc.equal(pc.utf8_ltrim_whitespace(columns[index]), layout.names[index])
            )
        return bool(pc.all(is_regular).as_py())

    def add_data_rows(self, row_count: int) -> None:
        """Count rows of data that were read as a block, and not through `generate_data_rows`."""
        self._data_row_count += row_count

    def find_absent_rows(self, column_index: int, rows: pd.Index) -> pd.Index:
        """Return the `rows` whose header lacks the column at `column_index`."""
        is_absent = np.array([column_index not in indices for indices in self._column_indices])
        if not is_absent.any():
            return rows[:0]
        return rows[is_absent[np.searchsorted(self._start_rows, rows, side="right") - 1]]

    def generate_data_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the data among `rows`, with cells in the order of `names`, and report the other rows."""
        layout, is_reordered = self._layout, False
        malformed_rows: list[_MalformedRow] = []
        skipped_rows: list[int] = []
        commented_runs: list[int] = []
        summary_labels: dict[int, str] = {}
        # Since the last row of data.
        summary_rows: list[Row] = []
        text_rows: list[Row] = []
        for row, cells in rows:
            if text_rows or not _is_regular_row(cells, layout):
                self.irregular_row_count += 1
                cells = [cell.strip() for cell in cells]
                if not any(cells):
                    continue
                if is_text_row(cells, layout):
                    (commented_runs if _is_commented_run(cells, layout) else skipped_rows).append(row)
                    text_rows.append((row, cells))
                    continue
                if text_rows:
                    self._check_assignments(text_rows)
                    self._layout = layout = self._update_layout(text_rows, cells, layout)
                    text_rows = []
                    is_reordered = self._column_indices[-1] != list(range(layout.width))
                if any(cells[layout.width :]) or (
                    layout.is_whitespace_delimited and len(cells) < layout.width
                ):
                    malformed_rows.append(_MalformedRow(row, len(cells), layout.width))
                    continue
                cells = cells[: layout.width] + [""] * (layout.width - len(cells))
                # "Mean" labels a summary only at the very end, and only if no run above has that label.
                if (label := find_summary_label(cells)) and label not in summary_labels.values():
                    summary_labels[row] = label
                    summary_rows.append((row, self._reorder_cells(cells)))
                    continue
            if summary_rows:
                yield from summary_rows
                summary_rows = []
            self._data_row_count += 1
            yield row, self._reorder_cells(cells) if is_reordered else cells

        diagnostics = self._diagnostics
        if commented_runs:
            diagnostics.add_warning(
                f"Left out as a comment, though it looks like a run: row {format_list(commented_runs)}."
            )
        if malformed_rows:
            self._report_malformed_rows(malformed_rows)
        if skipped_rows:
            diagnostics.add_note(
                f"Skipped {format_count(len(skipped_rows), 'row')} of text: row {format_list(skipped_rows)}."
            )
        if summary_rows:
            labels = format_list(f"{row} ({summary_labels[row]})" for row, _ in summary_rows)
            diagnostics.add_warning(f"Left out as a summary of the others: row {labels}.")

    def _check_assignments(self, text_rows: list[Row]) -> None:
        """Report a setting that changes between blocks of rows, which is an input that no column holds."""
        for row, cells in text_rows:
            for name, value in _ASSIGNMENT.findall(" ".join(cells)):
                previous = self._assignments.get(name, value)
                self._assignments[name] = value
                if previous == value or name in self.names:
                    continue
                message = f"Row {row} changes {name} from {previous} to {value}, but no column holds {name}."
                if not is_comment(cells):
                    raise InputError(f"{message} Add that column. If the row is a note, start it with #.")
                if not any(f"no column holds {name}." in warning for warning in self._diagnostics.warnings):
                    self._diagnostics.add_warning(message)

    def _reorder_cells(self, cells: list[str]) -> list[str]:
        reordered = [""] * len(self.names)
        for index, cell in zip(self._column_indices[-1], cells, strict=True):
            reordered[index] = cell
        return reordered

    def _update_layout(self, text_rows: list[Row], data_cells: list[str], layout: Layout) -> Layout:
        """Return the layout of the `data_cells` below `text_rows`, starting a section if one is a header."""
        candidates = [i for i, (_, cells) in enumerate(text_rows) if self._is_header(cells, data_cells)]
        if not candidates:
            _check_no_other_table(text_rows, data_cells, layout)
            return layout

        def rank_row(index: int) -> tuple[bool, float, int]:
            # A unit under the names may be spelled like one of them.
            cells = text_rows[index][1]
            return not is_comment(cells), self._compute_name_overlap(cells), index

        header_index = max(candidates, key=rank_row)
        row = text_rows[header_index][0]
        names = parse_later_header(text_rows[header_index], data_cells, layout.is_whitespace_delimited)
        legend = {
            name: label
            for _, cells in text_rows[:header_index]
            for name, label in parse_legend(cells).items()
        }
        indices = self._match_columns(row, names, legend)
        units = next((cells for _, cells in text_rows[header_index + 1 :] if not is_comment(cells)), [])
        if len(units) == len(indices):
            self._check_units(row, indices, units)
        if indices != self._column_indices[-1]:
            self._report_new_header(row, indices)
            self._start_rows.append(row)
            self._column_indices.append(indices)
        first = self._first_layout
        return replace(
            layout,
            names=names,
            width=len(names),
            numeric_columns=[i for i, index in enumerate(indices) if index in first.numeric_columns],
            categories={
                i: first.categories[index] for i, index in enumerate(indices) if index in first.categories
            },
        )

    def _check_units(self, row: int, column_indices: list[int], units: list[str]) -> None:
        first_units = dict(enumerate(self._first_layout.units))
        for index, unit in zip(column_indices, units, strict=True):
            if unit and (first_unit := first_units.get(index)) and unit != first_unit:
                name = self.names[index]
                raise _build_unit_error(row, f"{name} in {unit}", f"{name} in {first_unit}")

    def _is_header(self, cells: list[str], data_cells: list[str]) -> bool:
        if not repeats_names(cells, self.names):
            return False
        has_no_new_name = self._compute_name_overlap(cells) == 1
        if not is_comment(cells):
            return has_no_new_name or get_row_width(cells) >= get_row_width(data_cells)
        # A comment may merely mention some names.
        return (has_no_new_name or self._first_layout.has_commented_header) and len(cells) == len(data_cells)

    def _compute_name_overlap(self, cells: list[str]) -> float:
        """Return the fraction of the names in `cells` that are already in `names`."""
        names = set(drop_empty_cells(parse_header_names(cells, may_be_commented=True)))
        return len(names.intersection(self.names)) / len(names)

    def _match_columns(self, row: int, names: list[str], legend: dict[str, str]) -> list[int]:
        """Return the column index of each of the `names` in the header at `row`, adding the new ones."""
        if duplicates := format_duplicate_names(names):
            raise InputError(f"Row {row} names several columns {duplicates}. Rename them.")
        old_labels, new_labels = list(self.names), names
        if legend and self.legend:
            # The legends say what a column holds, since P1 may have been reassigned to another quantity.
            old_labels = [strip_legend_id(self.legend.get(name, name)) for name in self.names]
            new_labels = [strip_legend_id(legend.get(name, name)) for name in names]
        unmatched = dict(enumerate(old_labels))
        indices: dict[int, int] = {}
        for normalize in (str, fold_name, strip_unit):
            for position, label in enumerate(new_labels):
                if position in indices:
                    continue
                matches = [
                    index for index, other in unmatched.items() if normalize(other) == normalize(label)
                ]
                if not matches:
                    continue
                indices[position] = next((i for i in matches if self.names[i] == names[position]), matches[0])
                old_label = unmatched.pop(indices[position])
                if normalize is strip_unit and all(text.endswith((")", "]")) for text in (old_label, label)):
                    raise _build_unit_error(row, label, old_label)
        for position, name in enumerate(names):
            if position in indices:
                continue
            matches = [index for index in unmatched if self.names[index] == name]
            if matches and not (name in legend and name in self.legend):
                indices[position] = matches[0]
                continue
            indices[position] = len(self.names)
            self.names.append(legend.get(name, name) if name in self.names else name)
            if name in legend:
                self.legend[self.names[-1]] = legend[name]
        return [indices[position] for position in range(len(names))]

    def _report_new_header(self, row: int, column_indices: list[int]) -> None:
        changed_indices = sorted(set(column_indices) ^ set(self._column_indices[-1]))
        message = f"Row {row} is another header, and the rows below it were read by its names."
        if changed_names := [self.names[index] for index in changed_indices if self.names[index]]:
            self._diagnostics.add_warning(f"{message} Only some rows have {format_list(changed_names)}.")
        else:
            self._diagnostics.add_note(message)

    def _report_malformed_rows(self, malformed_rows: list[_MalformedRow]) -> None:
        first = malformed_rows[0]
        if len(malformed_rows) > max(2, self._data_row_count / 10):
            raise InputError(
                f"Row {first.row} has {first.cell_count} cells, not {first.expected_count}, and "
                f"{len(malformed_rows) - 1:,} more rows do not fit either. Write nan for a missing value, "
                "quote cells that hold the delimiter, or set delimiter."
            )
        rows = format_list(malformed.row for malformed in malformed_rows)
        self._diagnostics.add_warning(
            f"Left out {format_count(len(malformed_rows), 'row')} without {first.expected_count} cells: "
            f"row {rows}."
        )


def _check_no_other_table(text_rows: list[Row], data_cells: list[str], layout: Layout) -> None:
    for row, cells in text_rows:
        if could_be_header(cells, data_cells, layout):
            names = format_list(filter(None, cells), 4)
            raise InputError(
                f"Row {row} starts a second table, with other names ({names}). Give it the names of the "
                "first, or a file of its own. If the row is a note, start it with #."
            )


def _is_regular_row(cells: list[str], layout: Layout) -> bool:
    """A fast test that most rows of data pass, and that no header or note does."""
    if len(cells) != layout.width or cells == layout.names or cells[0].lstrip()[:1] not in _NUMBER_START:
        return False
    cell = cells[layout.numeric_columns[0] if layout.numeric_columns else 0].lstrip()
    return cell[-1:].isdigit() and cell[0] in _NUMBER_START


def _is_commented_run(cells: list[str], layout: Layout) -> bool:
    has_numbers = 2 * sum(map(is_number, cells)) >= max(len(layout.numeric_columns), 1)
    return is_comment(cells) and len(cells) == layout.width and has_numbers


def _build_unit_error(row: int, label: str, earlier_label: str) -> InputError:
    return InputError(f"Row {row} has '{label}' where the rows above have '{earlier_label}'. Use one unit.")
