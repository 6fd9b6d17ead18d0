"""Locating a table among the rows of a file: its title, header, units, data and footer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import eq
from statistics import mode
from typing import NamedTuple

from vitalfew.tables.cells import is_missing, is_number, is_text, normalize_text
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.headers import (
    Row,
    drop_empty_cells,
    find_second_header,
    is_comment,
    parse_header_names,
    parse_legend,
    repeats_names,
    strip_comment_marker,
)
from vitalfew.utils.errors import InputError, format_list

_UNIT = re.compile(
    r"[(\[].*[)\]]|(?!.+ [(\[].*[)\]]$).*[/^°%²³].*|[-–1]|deg\w*|rad|rpm|bar|psi|dB|ft|in|lbf?|min|h|units?"
    r"|[numµckMG]?(m|g|s|N|Nm|Pa|W|Wh|J|Hz|V|A|K|C|F|l|L|mol)[23]?"
)
_SUMMARY_LABEL = re.compile(
    r"(grand |sub)?(totals?|sums?|summe|gesamt|mean|average|avg|mittelwert|moyenne|median|min(imum)?"
    r"|max(imum)?|count|sd|st(an)?d(ard)?\.? ?(dev(iation)?)?|stdev)\.?:?",
    re.IGNORECASE,
)
_HORIZONTAL_RULE = re.compile(r"[-=_+:|]{2,}")
# Minitab writes C1, C2, ... above the names.
_MINITAB_POSITION = re.compile(r"C\d+(-[TD])?")
# The last rows of the file's head, from which the shape of the data is inferred.
MAX_SHAPE_ROWS = 50
# The rows that are compared with a header of the form 0, 1, 2, ...
MAX_DEFAULT_HEADER_ROWS = 20


@dataclass(frozen=True)
class Layout:
    # One per column, "" where there is none. None for a file without a header.
    names: list[str] | None
    first_data_row: int
    width: int
    # The positions of the columns that mostly hold numbers.
    numeric_columns: list[int]
    # If so, no cell can be empty, and any sentence has several cells.
    is_whitespace_delimited: bool
    # The row of units under the header, if there is one.
    units: list[str] = field(default_factory=list)
    # By name, the longer label in a comment above the header, as Ansys writes them.
    legend: dict[str, str] = field(default_factory=dict)
    has_commented_header: bool = False
    # By position of a text column, its values in the first rows of data.
    categories: dict[int, set[str]] = field(default_factory=dict)
    # The text above the first row of data.
    preamble: str = ""


@dataclass(frozen=True)
class _DataShape:
    """The shape of the rows of data, inferred from a sample of them."""

    width: int
    numeric_columns: list[int]
    nonempty_column_count: int
    is_whitespace_delimited: bool

    @classmethod
    def from_rows(cls, rows: list[list[str]], is_whitespace_delimited: bool) -> _DataShape:
        width = mode(map(get_row_width, reversed(rows)))
        columns = [[row[i] for row in rows if i < len(row) and not is_missing(row[i])] for i in range(width)]
        numeric_columns = [
            i for i, cells in enumerate(columns) if 2 * sum(map(is_number, cells)) > len(cells)
        ]
        nonempty_count = width if is_whitespace_delimited else sum(map(bool, columns))
        return cls(width, numeric_columns, nonempty_count, is_whitespace_delimited)

    def starts_with_text(self, cells: list[str]) -> bool:
        """Return whether the first numeric column has text, as in 'x, 0.1, 0.2' or 'Runs:, 40'."""
        return any(map(is_text, _select_cells(cells, self.numeric_columns[:1])))

    def is_data_row(self, cells: list[str]) -> bool:
        if is_comment(cells) or self.starts_with_text(cells):
            return False
        if self.is_whitespace_delimited:
            is_full = get_row_width(cells) == self.width
        else:
            is_full = self.is_mostly_filled(cells)
        number_count = sum(map(is_number, _select_cells(cells, self.numeric_columns)))
        return is_full and 2 * number_count > len(self.numeric_columns)

    def is_mostly_filled(self, cells: list[str]) -> bool:
        return 2 * len(drop_empty_cells(cells)) > self.nonempty_column_count

    def is_spanned_by(self, cells: list[str]) -> bool:
        """Return whether `cells` are enough to name the columns. A column of row labels needs no name."""
        column_count = self.nonempty_column_count
        return len(drop_empty_cells(cells)) >= max(column_count - 1, min(column_count, 2 if cells[0] else 1))

    def is_units_row(self, cells: list[str]) -> bool:
        """Return whether `cells`, under the header, hold units or other text."""
        if not self.numeric_columns:
            return False
        numeric_cells = _select_cells(cells, self.numeric_columns)
        # The unit of a dimensionless quantity is sometimes written as 1.
        has_number = any(is_number(cell) and cell != "1" for cell in numeric_cells)
        has_unit = any(_UNIT.fullmatch(cell) and is_text(cell) for cell in numeric_cells)
        return is_comment(cells) or (not has_number and ("1" not in numeric_cells or has_unit))

    def collect_categories(self, rows: list[list[str]]) -> dict[int, set[str]]:
        """Return the values of each text column in the data among `rows`, by position."""
        categories: dict[int, set[str]] = {}
        for cells in filter(self.is_data_row, rows):
            for position, cell in enumerate(cells[: self.width]):
                if cell and position not in self.numeric_columns:
                    categories.setdefault(position, set()).add(cell)
        return categories


class _HeaderRank(NamedTuple):
    """The evidence that a row is the header, the most decisive first."""

    has_expected_name: bool
    is_not_units: bool
    names_every_column: bool
    is_not_positions: bool
    is_not_comment: bool
    has_distinct_names: bool


def find_layout(
    head: list[Row],
    header: int | None,
    is_expected: Callable[[str], bool],
    is_whitespace_delimited: bool,
    diagnostics: ParseDiagnostics,
) -> Layout:
    """Infer the layout of a table.

    Parameters
    ----------
    head : list of Row
        The first nonempty rows.
    header : int or None
        The number of the header row, 0 for none, or None to detect it.
    is_expected : callable
        Whether a cell is one of the column names that the user gave.
    is_whitespace_delimited : bool
    diagnostics : ParseDiagnostics
        Receives a note for the rows that are skipped.
    """
    head = head[: find_second_header(head, header or 0)]
    uncommented_rows = [cells for _, cells in head if not is_comment(cells)]
    numeric_rows = [cells for cells in uncommented_rows if any(map(is_number, cells))]
    sample = numeric_rows[-MAX_SHAPE_ROWS:] or uncommented_rows
    if not sample:
        raise InputError("The file has no rows.")
    shape = _DataShape.from_rows(sample, is_whitespace_delimited)
    data_index = next(
        (i for i, (_, cells) in enumerate(head) if shape.is_data_row(cells)), min(1, len(head) - 1)
    )
    header_index = _locate_header(head, header, data_index, shape, is_expected)

    start_index = data_index if header_index is None else header_index
    if start_index:
        diagnostics.add_note(f"Skipped the text above row {head[start_index][0]}.")
    skipped_numeric_rows = [
        row for row, cells in head[:start_index] if not is_comment(cells) and sum(map(is_number, cells)) > 1
    ]
    if len(skipped_numeric_rows) > 2 and not header:
        diagnostics.add_warning(
            f"Left out numbers that stand above the table: row {format_list(skipped_numeric_rows)}."
        )
    if header_index is None:
        width = shape.width if is_whitespace_delimited else max(shape.width, mode(map(len, sample)))
        return Layout(None, head[data_index][0], width, shape.numeric_columns, is_whitespace_delimited)
    return _build_layout(head, header_index, shape, shape.collect_categories(uncommented_rows), diagnostics)


def _locate_header(
    head: list[Row],
    header: int | None,
    data_index: int,
    shape: _DataShape,
    is_expected: Callable[[str], bool],
) -> int | None:
    """Return the index of the header in `head`, whose first row of data is at `data_index`."""
    if header is not None:
        index = next((i for i, (row, _) in enumerate(head) if row == header), None)
        if header and index is None:
            raise InputError(f"header is {header}, but that row is empty or too far down.")
        return index
    candidates = [cells for _, cells in head[: data_index + 1]]
    index = _detect_header(candidates, head[data_index + 1 :], shape, is_expected)
    if index is None and data_index:
        row, cells = head[data_index - 1]
        has_several_cells = not is_comment(cells) and len(drop_empty_cells(cells)) > 1
        if (has_several_cells and not shape.is_whitespace_delimited) or any(map(is_expected, cells)):
            raise _build_width_error(row, get_row_width(cells), shape.width)
    return index


def _build_layout(
    head: list[Row],
    header_index: int,
    shape: _DataShape,
    categories: dict[int, set[str]],
    diagnostics: ParseDiagnostics,
) -> Layout:
    """Return the layout of a table whose header is `head[header_index]`."""
    rows_above, rows_below = [cells for _, cells in head[:header_index]], head[header_index + 1 :]
    units: list[str] = []
    while rows_below:
        row, cells = rows_below[0]
        if not shape.is_units_row(cells) or _matches_categories(cells, categories):
            break
        del rows_below[0]
        diagnostics.add_note(f"Skipped row {row}, under the names, which holds units or other text.")
        if not units and not is_comment(cells):
            units = cells
    if not rows_below:
        raise InputError("The file has names but no rows of data.")

    header_row, header_cells = head[header_index]
    # Under other lines that start with %, as COMSOL writes them, that sign is no part of the first name.
    may_be_commented = (
        shape.is_whitespace_delimited
        or header_cells[0].startswith("#")
        or any(cells[0][:1] == header_cells[0][:1] for cells in rows_above)
    )
    names = _align_names(
        (header_row, parse_header_names(header_cells, may_be_commented)),
        [cells for _, cells in rows_below if not is_comment(cells)],
        shape.width,
        shape.is_whitespace_delimited,
    )
    legend = {
        name: label for cells in rows_above for name, label in parse_legend(cells).items() if name in names
    }
    if legend:
        diagnostics.add_note(f"The legend has {format_list(legend.values())}.")
    first_data_row = rows_below[0][0]
    return Layout(
        names,
        first_data_row,
        len(names),
        shape.numeric_columns,
        shape.is_whitespace_delimited,
        units,
        legend,
        has_commented_header=is_comment(header_cells),
        categories=categories,
        preamble=" ".join(cell for row, cells in head if row < first_data_row for cell in cells),
    )


def parse_later_header(header: Row, data_cells: list[str], is_whitespace_delimited: bool) -> list[str]:
    """Return the names in a `header` below the first, given the `data_cells` of the row under it."""
    row, cells = header
    names = parse_header_names(cells, may_be_commented=True)
    return _align_names((row, names), [data_cells], get_row_width(data_cells), is_whitespace_delimited)


def get_row_width(cells: Sequence[str]) -> int:
    """Return the number of `cells` up to the last nonempty one."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1]), 0)


def _select_cells(cells: list[str], positions: list[int]) -> list[str]:
    return [cells[i] for i in positions if i < len(cells)]


def _detect_header(
    rows: list[list[str]], later_rows: list[Row], shape: _DataShape, is_expected: Callable[[str], bool]
) -> int | None:
    """Return the index of the header among `rows`, the last of which is the first that looks like data."""

    def has_expected_name(cells: list[str]) -> bool:
        names = (strip_comment_marker(normalize_text(cell)) for cell in cells)
        return shape.is_spanned_by(cells) and any(map(is_expected, names))

    def is_candidate(cells: list[str]) -> bool:
        # A legend is above the names that it explains.
        if any(name in other_cells for name in parse_legend(cells) for other_cells in rows):
            return False
        if shape.is_whitespace_delimited and is_comment(cells) and len(cells) != shape.width:
            return False
        if has_expected_name(cells):
            return True
        has_number = any(map(is_number, _select_cells(cells, shape.numeric_columns)))
        is_textual = shape.starts_with_text(cells) or not has_number
        is_wide = shape.is_spanned_by(cells) or (
            not shape.is_whitespace_delimited and shape.is_mostly_filled(cells)
        )
        return is_wide and (is_textual or _is_default_header(cells, later_rows))

    def rank_row(index: int) -> _HeaderRank:
        names = drop_empty_cells(rows[index])
        if shape.is_whitespace_delimited:
            names_every_column = len(names) == shape.nonempty_column_count
        else:
            # An empty first cell names a column of row labels.
            name_count = len(names) if rows[index][0] else len(names) + 1
            names_every_column = name_count >= shape.nonempty_column_count
        unit_count = sum(bool(_UNIT.fullmatch(name)) for name in names)
        return _HeaderRank(
            has_expected_name=has_expected_name(rows[index]),
            is_not_units=index == 0 or 2 * unit_count <= len(names),
            names_every_column=names_every_column,
            is_not_positions=not all(map(_MINITAB_POSITION.fullmatch, names)),
            is_not_comment=not is_comment(names),
            has_distinct_names=len(set(names)) == len(names),
        )

    candidates = [index for index, cells in enumerate(rows) if is_candidate(cells)]
    # A tie goes to the first row, but to the last if titles split into cells or all rows are comments.
    if shape.is_whitespace_delimited or all(is_comment(rows[index]) for index in candidates):
        candidates.reverse()
    return max(candidates, key=rank_row, default=None)


def _is_default_header(cells: list[str], later_rows: list[Row]) -> bool:
    """Return whether `cells` are the names 0, 1, 2, ... that pandas gives to unnamed columns."""
    numbers = [cell for cell in cells if is_number(cell)]
    if not numbers or numbers != [str(i) for i in range(len(numbers))]:
        return False
    cells_below = [
        cell
        for _, row_cells in later_rows[:MAX_DEFAULT_HEADER_ROWS]
        for name, cell in zip(cells, row_cells, strict=False)
        if name in numbers
    ]
    return not cells[0] or not all(cell.lstrip("-").isdigit() for cell in cells_below)


def _matches_categories(cells: list[str], categories: dict[int, set[str]]) -> bool:
    """Return whether `cells` have the `categories` of a run. A failed run may have no number at all."""
    matches = [cells[i] in values for i, values in categories.items() if i < len(cells) and cells[i]]
    return bool(matches) and all(matches)


def _align_names(
    header: Row, data_rows: list[list[str]], width: int, is_whitespace_delimited: bool
) -> list[str]:
    """Return one name per column of `data_rows`, or raise if the names in `header` do not fit `width`."""
    row, names = header
    if len(names) == width - 1:
        # R and pandas write no name over the row labels.
        labels = [cells[0] for cells in data_rows]
        if len(set(labels)) == len(labels) and all(label.isdigit() or is_text(label) for label in labels):
            return ["", *names]
    if len(names) < width or (is_whitespace_delimited and len(names) > width):
        raise _build_width_error(row, len(names), width)
    return names


def _build_width_error(row: int, name_count: int, width: int) -> InputError:
    return InputError(
        f"Row {row} has {name_count} names, but the rows below have {width} cells. Give each column one "
        "name, in quotes if it holds the delimiter, or set header, delimiter or decimal."
    )


def is_text_row(cells: list[str], layout: Layout) -> bool:
    """Return whether `cells`, among the data, are a comment, note, horizontal rule or header, and no run."""
    nonempty_cells = drop_empty_cells(cells)
    if is_comment(cells) or all(map(_HORIZONTAL_RULE.fullmatch, nonempty_cells)):
        return True
    if layout.names and all(map(eq, map(normalize_text, cells), layout.names, strict=False)):
        return True
    if _matches_categories(cells, layout.categories):
        return False
    if repeats_names(cells, layout.names or []):
        return True
    if not any(map(is_text, nonempty_cells)) or any(
        map(is_number, _select_cells(cells, layout.numeric_columns))
    ):
        return False
    return len(layout.numeric_columns) > 1 or (len(nonempty_cells) == 1 and layout.width > 2)


def could_be_header(cells: list[str], data_cells: list[str], layout: Layout) -> bool:
    """Return whether the text row `cells` could name the `data_cells` below it."""
    names = {cell for cell in cells if is_text(cell) and not _UNIT.fullmatch(cell)}
    if is_comment(cells) or len(names) < 2 or get_row_width(cells) < get_row_width(data_cells):
        return False
    if get_row_width(cells) == get_row_width(data_cells) == len(names):
        return True
    numeric_names = names.intersection(_select_cells(cells, layout.numeric_columns))
    return len(cells) == layout.width and len(numeric_names) == len(layout.numeric_columns)


def find_summary_label(cells: list[str]) -> str | None:
    """Return the first nonempty cell if it is a label such as "Total" or "Mean"."""
    label = next((cell for cell in cells if cell), "")
    return label if _SUMMARY_LABEL.fullmatch(label) else None
