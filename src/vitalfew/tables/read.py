"""Reading a file of rows, in any supported format, into typed columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from vitalfew.tables.blocks import find_table_rows
from vitalfew.tables.cells import infer_file_decimal_separator, normalize_text
from vitalfew.tables.columns import Column, ColumnBuilder, format_unparsed_warning
from vitalfew.tables.delimited import (
    SAMPLING_SETTINGS,
    WHITESPACE,
    RecordReader,
    RowSource,
    open_text,
    read_rows,
)
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.headers import Row, is_comment
from vitalfew.tables.layout import find_layout
from vitalfew.tables.names import build_name_matcher, find_columns, format_duplicate_names
from vitalfew.tables.sections import SectionReader
from vitalfew.tables.step_logs import read_step_log
from vitalfew.tables.workbook import read_sheet_rows
from vitalfew.utils.errors import InputError, format_list
from vitalfew.utils.limits import check_limits

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
# The number of cells that are held as Python strings at a time.
BLOCK_CELLS = 200_000

# The numbers of some rows of data, and their cells by column.
type Block = tuple[np.ndarray, list[pa.Array]]


@dataclass(frozen=True)
class ReadSettings:
    # The columns from which the file's decimal separator is inferred.
    max_separator_columns: int = 200
    # An unlabeled last row is a row of totals if the table has this many rows, if one of its values is this
    # many times the largest above it, and if each equals its column's sum to this relative tolerance.
    min_rows_for_totals: int = 8
    min_total_ratio: float = 2.0
    total_rtol: float = 1e-3


SETTINGS = ReadSettings()


@dataclass
class FileTable:
    """A file's columns by name, each indexed by row number in the file."""

    columns: dict[str, Column]
    # The columns that have no name in the file, and are called c1, c2, ... by position.
    unnamed_columns: set[str] = field(default_factory=set)
    diagnostics: ParseDiagnostics = field(default_factory=ParseDiagnostics)
    # The name of the file in messages.
    source: str = ""
    # By column, the longer label that the file gives it, which also selects it.
    legend: dict[str, str] = field(default_factory=dict)
    # The columns that the file itself marks as results.
    result_columns: set[str] = field(default_factory=set)

    def find_columns(self, names: Iterable[str]) -> list[str]:
        """Return the columns that the user's `names` select."""
        return find_columns(names, self.columns, legend=self.legend)

    @property
    def index(self) -> pd.Index:
        return next(iter(self.columns.values())).values.index

    @property
    def is_headerless(self) -> bool:
        return self.unnamed_columns == set(self.columns)

    def rename_first_columns(self, names: list[str]) -> None:
        self.columns = dict(zip(names + list(self.columns)[len(names) :], self.columns.values(), strict=True))
        self.unnamed_columns = self.unnamed_columns.intersection(self.columns).difference(names)

    def drop_rows(self, rows: pd.Index) -> None:
        for name, column in self.columns.items():
            self.columns[name] = replace(column, values=column.values.drop(rows, errors="ignore"))


def read_table(
    path: str | PathLike[str],
    *,
    sheet: str | int | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    expected: Sequence[str] = (),
) -> pd.DataFrame:
    """Read CSV, whitespace-separated text, a workbook or Parquet, indexed by row number in the file.

    Parameters
    ----------
    path : str or path
    sheet : str or int, optional
        A workbook's sheet, by name or by position from 1. By default, the only one that holds the table.
    header : int, optional
        The row that holds the names, or 0 for none. Detected by default.
    delimiter, decimal : str, optional
        One character, "tab" or "whitespace"; and the decimal separator, "." or ",". Detected by default.
    encoding : str, optional
        A text file's encoding, where it is not UTF-8.
    expected : sequence of str
        The names of some columns, which help to find the header.

    Returns
    -------
    DataFrame
        A cell that is not a number, in a column of numbers, becomes NaN. ``attrs["warnings"]`` names such
        cells and any run left out, ``attrs["notes"]`` the text that was skipped, and ``attrs["legend"]`` the
        labels of an Ansys file's columns.

    Examples
    --------
    >>> _ = pathlib.Path("runs.csv").write_text("span;mass\\n8,5;120\\n9,25;131\\n")
    >>> vitalfew.read_table("runs.csv")["span"].to_dict()
    {2: 8.5, 3: 9.25}
    """
    table = read_columns(Path(path), sheet, header, delimiter, decimal, encoding, expected)
    warnings = table.diagnostics.warnings
    notes = [note for note in table.diagnostics.notes if note not in warnings]
    for name, column in table.columns.items():
        if column.error_message:
            raise InputError(f"{table.source}, {column.error_message}")
        if len(column.unparsed_cells):
            warnings.append(format_unparsed_warning(name, column.unparsed_cells))
    frame = pd.DataFrame({name: column.values for name, column in table.columns.items()}, copy=False)
    frame.attrs |= {"warnings": warnings, "notes": notes, "legend": table.legend}
    return frame


def read_columns(
    path: Path,
    sheet: str | int | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    expected: Sequence[str] = (),
    categorical: Sequence[str] = (),
    *,
    single_table: bool = False,
) -> FileTable:
    """Read the file at `path`, with the options of `read_table`.

    The `categorical` columns are read as text. With `single_table`, only the table that has the `expected`
    names is read, and not the tables around it.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory, not a table.")
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal should be "." or ",", not {decimal!r}.')
    suffix, diagnostics = path.suffix.lower(), ParseDiagnostics()
    find_rows = partial(
        find_table_rows, header=header, expected=expected, single_table=single_table, diagnostics=diagnostics
    )
    build_table = partial(
        _build_table, decimal=decimal, expected=expected, categorical=categorical, diagnostics=diagnostics
    )
    try:
        if suffix in WORKBOOK_SUFFIXES:
            rows = read_sheet_rows(path, sheet, decimal, expected)
            grid = list(rows.cells)
            row_range = find_rows(("\t".join(map(normalize_text, cells)) for cells in grid), delimiter="\t")
            table = build_table(replace(rows, cells=row_range.select_rows(iter(grid), [])), header)
        elif sheet is not None:
            raise InputError(f"sheet is {sheet!r}, but the file is not a workbook.")
        elif suffix in PARQUET_SUFFIXES:
            table = _read_parquet(path)
        elif header is None and (log := read_step_log(path, encoding)):
            table = build_table(log.rows, log.header)
            diagnostics.add_note(
                f"Each .step line is a run, and each measurement a column: {format_list(log.expressions)}."
            )
            table.legend, table.result_columns = log.expressions, set(log.expressions)
        else:
            with open_text(path, encoding) as lines:
                row_range = find_rows(lines, delimiter=delimiter)
            with open_text(path, encoding) as lines:
                rows = read_rows(row_range.select_lines(lines), path.stat().st_size, delimiter)
                table = build_table(rows, header)
    except (InputError, OSError, LookupError, pa.ArrowException) as error:
        raise InputError(f"{path.name}: {error}") from None
    table.source = path.name + table.source
    return table


def _read_parquet(path: Path) -> FileTable:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        row_count, names = file.metadata.num_rows, file.schema_arrow.names
        check_limits(rows=row_count, columns=len(names), cells=row_count * len(names))
        if not row_count or not names:
            raise InputError("The file has no rows.")
        index, columns = pd.RangeIndex(1, row_count + 1, name="row"), {}
        _check_distinct_names(names)
        for name in names:
            # One column at a time, so that the table is never in memory twice.
            values = file.read([name]).column(0).to_pandas().set_axis(index)
            columns[" ".join(name.split())] = Column(values)
    return FileTable(columns)


def _build_table(
    rows: RowSource,
    header: int | None,
    decimal: str | None,
    expected: Sequence[str],
    categorical: Sequence[str],
    diagnostics: ParseDiagnostics,
) -> FileTable:
    row_numbers = count(1)
    numbered_rows = zip(row_numbers, rows.cells, strict=False)
    head = _read_head_rows(numbered_rows)
    check_limits(columns=max((sum(map(bool, cells)) for _, cells in head), default=0))
    layout = find_layout(
        head, header, build_name_matcher(expected), rows.delimiter == WHITESPACE, diagnostics
    )
    # The estimate is rough, so it rejects only a file that is well past a limit.
    check_limits(is_estimate=True, rows=rows.row_count, cells=rows.row_count * layout.width)
    head = [(row, cells) for row, cells in head if row >= layout.first_data_row]
    separator = decimal or rows.decimal_separator
    if not decimal and rows.delimiter:
        sample = [cell for _, cells in head for cell in cells[: SETTINGS.max_separator_columns]]
        separator = infer_file_decimal_separator(sample, is_ambiguous=rows.delimiter == ";")
    sections = SectionReader(layout, diagnostics)
    blocks = _generate_blocks(sections, chain(head, numbered_rows), row_numbers, rows.reader)
    index, builders = _parse_blocks(sections, blocks, separator, is_explicit=bool(decimal))
    table = FileTable({}, set(), diagnostics, rows.source, sections.legend)

    matches_categorical, columns = build_name_matcher(categorical), []
    for position, (name, builder) in enumerate(zip(sections.names, builders, strict=False)):
        is_categorical = any(map(matches_categorical, (builder.name, table.legend.get(builder.name, ""))))
        column = builder.build_column(index, is_numeric=False if is_categorical else None)
        if name or len(column.unparsed_cells) or column.values.notna().any():
            absent_rows = sections.find_absent_rows(position, index)
            columns.append((builder.name, replace(column, absent_rows=absent_rows)))
            if not name:
                table.unnamed_columns.add(builder.name)
    if not columns:
        raise InputError("The file has no values.")
    _check_distinct_names(name for name, _ in columns)
    table.columns = dict(columns)
    if _ends_in_totals(table):
        diagnostics.add_warning(f"Left out as the sum of the others: row {index[-1]}.")
        table.drop_rows(index[-1:])
    return table


def _generate_blocks(
    sections: SectionReader, rows: Iterable[Row], row_numbers: Iterator[int], reader: RecordReader | None
) -> Iterator[Block]:
    """Yield the data among `rows` in blocks. `reader` is their source, and `row_numbers` numbers them."""
    data_rows = sections.generate_data_rows(rows)
    while True:
        block_size = max(SAMPLING_SETTINGS.head_rows, BLOCK_CELLS // len(sections.names))
        irregular_count = sections.irregular_row_count
        if not (block := list(islice(data_rows, block_size))):
            return
        width = len(sections.names)
        padded = [cells if len(cells) == width else cells + [""] * (width - len(cells)) for _, cells in block]
        flat = pa.array(padded, pa.list_(pa.string())).flatten()
        yield (
            np.array([row for row, _ in block]),
            [flat.take(np.arange(i, len(flat), width)) for i in range(width)],
        )
        # After a full block of regular rows, `data_rows` holds none back, so the reader may be used directly.
        if reader and len(block) == block_size and sections.irregular_row_count == irregular_count:
            while columns := reader.read_block(block_size, width, sections.is_regular_block):
                sections.add_data_rows(len(columns[0]))
                yield np.fromiter(row_numbers, int, len(columns[0])), columns


def _parse_blocks(
    sections: SectionReader, blocks: Iterable[Block], decimal_separator: str | None, *, is_explicit: bool
) -> tuple[pd.Index, list[ColumnBuilder]]:
    """Feed `blocks` to one builder per column. Return the row numbers and the builders."""
    row_count = 0
    block_numbers: list[np.ndarray] = []
    builders: list[ColumnBuilder] = []
    for numbers, columns in blocks:
        row_count += len(numbers)
        check_limits(rows=row_count, columns=len(columns), cells=row_count * len(columns))
        # A later header may add columns, which are empty in the earlier blocks.
        for position in range(len(builders), len(columns)):
            name = sections.names[position] or f"c{position + 1}"
            builders.append(ColumnBuilder(name, decimal_separator, is_explicit))
            for earlier_numbers in block_numbers:
                builders[position].add_block(pa.repeat("", len(earlier_numbers)), earlier_numbers)
        block_numbers.append(numbers)
        for builder, cells in zip(builders, columns, strict=True):
            builder.add_block(cells, numbers)
    if not row_count:
        raise InputError("The file has no rows of data.")
    return pd.Index(np.concatenate(block_numbers), name="row"), builders


def _read_head_rows(rows: Iterator[Row]) -> list[Row]:
    """Consume and return the first nonempty `rows`, stripped. Comments do not count toward the limit."""
    head, row_count = [], 0
    for row, raw_cells in rows:
        cells = [cell.strip() for cell in raw_cells]
        if not any(cells):
            continue
        head.append((row, cells))
        if not is_comment(cells):
            row_count += 1
        if row_count == SAMPLING_SETTINGS.head_rows:
            break
    return head


def _ends_in_totals(table: FileTable) -> bool:
    """Return whether the unlabeled last row of `table` holds the sum of each column that it fills."""
    numeric = (column.values for column in table.columns.values() if column.values.dtype.kind in "if")
    columns = [values.to_numpy() for values in numeric if pd.notna(values.iloc[-1])]
    if len(table.index) < SETTINGS.min_rows_for_totals or not columns:
        return False
    is_outlier = any(
        abs(values[-1]) > SETTINGS.min_total_ratio * np.nanmax(abs(values[:-1]), initial=0)
        for values in columns
    )
    return is_outlier and all(
        np.isclose(np.nansum(values[:-1]), values[-1], rtol=SETTINGS.total_rtol) for values in columns
    )


def _check_distinct_names(names: Iterable[str]) -> None:
    if duplicates := format_duplicate_names(names):
        raise InputError(f"Several columns are named {duplicates}. Rename them.")
