"""The reader of delimited text, for tables of runs, SALib parameter files and simulators' output files.

The standard `csv` module splits records at a delimiter, and `shlex` splits them at whitespace. Long runs of
unquoted records go to `pyarrow.csv`, which makes no Python object per cell. This module adds the detection of
the delimiter. It imports no large library until a file is opened.
"""

import csv
import io
import re
import shlex
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING

from vitalfew.tables.cells import is_number, is_text
from vitalfew.utils.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

WHITESPACE = "whitespace"
DELIMITER_ALIASES = {"tab": "\t", "\\t": "\t", "space": WHITESPACE, " ": WHITESPACE}
# In order of preference. A comma comes last, since it may be a decimal separator.
DELIMITERS = "\t;|,"
COMMENT_MARKERS = ("#", "%", "!", "//")
COMMENT = re.compile(r"\s*(#(?!N/?[AV]\b|\S+[!?]\s*$|\d+$|[0-9A-Fa-f]{6}$)|%|!|//)")
_JOINED_NUMBERS = re.compile(r"(?=.*\d[\s,;])[-+\d.eE\s,;]+")
_DECIMAL_COMMA_NUMBER = re.compile(r"\s*-?\d+(,\d+)?\s*")
# In Fortran's fixed-width columns, a minus sign may take the only space between two numbers.
_NUMBER_BEFORE_MINUS = re.compile(r"(\.\d+(?:[EeDd]?[-+]\d{2,3})?)(?=-\d*\.\d)")
_NAME_WITH_UNIT = re.compile(r"\S+(?: [(\[][^)\]]*[)\]])?")
_LEADING_QUOTE = re.compile(r"""(^|[\s#%!])["']""")
_UNCLOSED_QUOTE = re.compile(r'(?:^|[\t,;|])\s*"[^"]*$')
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


@dataclass(frozen=True)
class SamplingSettings:
    """How much of a file's start is read to detect its format."""

    head_characters: int = 2**18
    # Read beyond `head_characters`, so that a very wide table has rows of data in its head.
    extra_head_lines: int = 30
    head_rows: int = 200
    # The last lines of the head, from which the delimiter is detected.
    delimiter_sample_lines: int = 60
    # The maximum number of further lines in a quoted cell.
    max_continuation_lines: int = 100


SAMPLING_SETTINGS = SamplingSettings()


@dataclass(frozen=True)
class RowSource:
    """The rows of a text file or a workbook's sheet, each as a list of cells."""

    cells: Iterator[list[str]]
    # None for a workbook.
    delimiter: str | None = None
    # Known or estimated before reading, so that an oversized file is rejected early.
    row_count: int = 0
    # What follows the file's name in messages, such as its sheet.
    source: str = ""
    # Known in advance only where there is no `delimiter`.
    decimal_separator: str | None = None
    # The reader behind `cells`, if that can also read whole blocks.
    reader: RecordReader | None = None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Open the text file at `path`, which may be compressed. `encoding` defaults to UTF-8."""
    import pyarrow as pa

    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding or "utf-8-sig") as lines:
            yield lines
    except UnicodeError:
        raise InputError(
            f"The file is not {encoding or 'UTF-8'} text. Save it as UTF-8, or set encoding: Windows "
            'programs write "cp1252", and their "Unicode text" is "utf-16".'
        ) from None


def read_head(lines: Iterator[str]) -> list[str]:
    """Consume and return enough of `lines` to detect the format. Blank lines do not count."""
    head, character_count = [], 0
    for line in lines:
        head.append(line)
        if line.strip():
            character_count += len(line)
        if character_count >= SAMPLING_SETTINGS.head_characters:
            break
    return [*head, *islice(lines, SAMPLING_SETTINGS.extra_head_lines)]


def read_rows(lines: Iterator[str], byte_count: int, delimiter: str | None) -> RowSource:
    """Split the `lines` of a file of `byte_count` bytes. A `delimiter` of None is detected."""
    head = read_head(lines)
    nonblank = [line for line in head if line.strip()]
    row_count = byte_count * len(nonblank) // max(1, sum(map(len, nonblank)))
    data_lines = [line.rstrip("\n") for line in nonblank if not COMMENT.match(line)]
    sample = data_lines[-SAMPLING_SETTINGS.delimiter_sample_lines :] or head
    delimiter = resolve_delimiter(delimiter, sample, "".join(nonblank[:1]))
    all_lines = map(_remove_invisible_characters, chain(head, lines))
    if delimiter != WHITESPACE:
        reader = RecordReader(all_lines, delimiter)
        return RowSource(iter(reader), delimiter, row_count, reader=reader)
    widths = [len(split_whitespace(line)) for line in sample if any(map(is_number, line.split()))]
    return RowSource(map(partial(_split_to_width, mode(widths or [1])), all_lines), delimiter, row_count)


def _remove_invisible_characters(line: str) -> str:
    return line if line.isascii() and "\x1a" not in line else _INVISIBLE.sub("", line)


class RecordReader:
    """Splits `lines` at `delimiter`. Iteration yields each record's cells, and a quoted cell may span lines.

    Iteration raises `InputError` if an unclosed quote would swallow rows of numbers.
    """

    def __init__(self, lines: Iterable[str], delimiter: str) -> None:
        self._lines, self._delimiter = iter(lines), delimiter
        # Lines that `read_block` took but did not consume.
        self._buffer: deque[str] = deque()
        self._row_count = 0

    def __iter__(self) -> Iterator[list[str]]:
        reader = csv.reader(self._generate_lines(), delimiter=self._delimiter, skipinitialspace=True)
        line_count = 0
        try:
            for cells in reader:
                self._row_count += 1
                if reader.line_num > line_count + 1 and _contains_numeric_rows(cells, self._delimiter):
                    raise InputError(
                        f"Row {self._row_count} opens a quote that runs into the rows below. "
                        "Close or remove it."
                    )
                line_count = reader.line_num
                yield cells
        except csv.Error as error:
            raise InputError(
                f"Row {self._row_count + 1} cannot be split into cells ({error}). Look for an unclosed quote."
            ) from None

    def _generate_lines(self) -> Iterator[str]:
        while (line := self._buffer.popleft() if self._buffer else next(self._lines, None)) is not None:
            yield line

    def read_block(
        self, max_rows: int, width: int, is_acceptable: Callable[[list[pa.Array]], bool]
    ) -> list[pa.Array] | None:
        """Consume up to `max_rows` records, and return them as `width` columns of strings.

        If a line has a quote or another width, or the columns are not acceptable, return None and leave
        the lines to the iteration.
        """
        lines = list(islice(self._generate_lines(), max_rows))
        columns = _parse_unquoted_lines(lines, self._delimiter, width)
        if columns is None or not is_acceptable(columns):
            self._buffer.extendleft(reversed(lines))
            return None
        self._row_count += len(lines)
        return columns


def _parse_unquoted_lines(lines: list[str], delimiter: str, width: int) -> list[pa.Array] | None:
    import pyarrow as pa
    import pyarrow.csv

    content = "".join(lines).encode()
    if not content or b'"' in content or not delimiter.isascii():
        return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    # An empty line gives no row, which would shift the row numbers.
    return [column.combine_chunks() for column in table.columns] if len(table) == len(lines) else None


def parse_records(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Return an iterator over the cells of each record in `lines`."""
    return iter(RecordReader(lines, delimiter))


def _contains_numeric_rows(cells: list[str], delimiter: str) -> bool:
    continuation_lines = (line for cell in cells for line in cell.split("\n")[1:])
    return any(sum(map(is_number, line.split(delimiter))) > 1 for line in continuation_lines)


def split_line(line: str, delimiter: str, width: int = 0) -> list[str]:
    """Return the stripped cells of one `line`. At whitespace, a split into `width` cells is preferred."""
    if delimiter == WHITESPACE:
        return _split_to_width(width, line)
    try:
        cells = next(parse_records([line], delimiter), [])
    except InputError:
        # A cell is too long, or a line break is outside quotes, so `delimiter` is not this line's.
        cells = [line]
    return [cell.strip() for cell in cells]


def format_line(cells: list[str], delimiter: str) -> str:
    """Return the line, with its line break, that `parse_records` splits into `cells`."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerow(cells)
    return text.getvalue()


def join_quoted_lines(lines: Iterator[str]) -> Iterator[str]:
    """Yield the text of each record in `lines`, before the delimiter is known."""
    for line in lines:
        if line.count('"') % 2 and _UNCLOSED_QUOTE.search(line):
            for continuation in islice(lines, SAMPLING_SETTINGS.max_continuation_lines):
                line += continuation
                if not line.count('"') % 2:
                    break
        yield line


# Detection of the delimiter.


def resolve_delimiter(delimiter: str | None, sample: list[str], first_line: str) -> str:
    """Return the user's `delimiter` in canonical form, or if it is None the one that splits `sample`."""
    if not delimiter:
        return _detect_table_delimiter(sample, first_line)
    delimiter = DELIMITER_ALIASES.get(delimiter, delimiter)
    if delimiter != WHITESPACE and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(
            f"delimiter should be 'tab', 'whitespace' or one character other than a quote, not {delimiter!r}."
        )
    return delimiter


def find_delimiter(lines: list[str], candidates: Iterable[str]) -> str | None:
    """Return the first of `candidates` that splits most `lines` and leaves no numbers joined in a cell."""
    for delimiter in candidates:
        rows = _split_lines(lines, delimiter)
        joined_count = sum(any(_has_joined_numbers(cell, delimiter) for cell in row) for row in rows)
        if 2 * len(rows) >= len(lines) and 2 * joined_count < len(rows):
            return delimiter
    return None


def _detect_table_delimiter(sample: list[str], first_line: str) -> str:
    lines = [line for line in sample if re.search(r"\d", line)] or sample
    has_one_name = "," not in first_line and is_text(first_line.strip())
    if has_one_name and len(lines) > 1 and all(map(_DECIMAL_COMMA_NUMBER.fullmatch, lines[1:])):
        # One column with decimal commas, which a tab leaves whole.
        return "\t"
    delimiter = find_delimiter(lines, DELIMITERS)
    if delimiter is None or (delimiter == "\t" and _is_aligned_by_tabs(_split_lines(lines, delimiter))):
        return WHITESPACE
    return delimiter


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    """Return the cells of the `lines` that `delimiter` splits at all."""
    return [cells for line in lines if len(cells := split_line(line, delimiter)) > 1]


def _has_joined_numbers(cell: str, delimiter: str) -> bool:
    if not _JOINED_NUMBERS.fullmatch(cell):
        return False
    # Where commas split the cells, a space between digits is no thousands separator.
    return not is_number(cell) or (delimiter == "," and " " in cell)


def _is_aligned_by_tabs(rows: list[list[str]]) -> bool:
    """Return whether `rows` have equally many values, but different numbers of tabs."""
    return len({sum(map(bool, row)) for row in rows}) == 1 and len({len(row) for row in rows}) > 1


# Columns that whitespace separates.


def split_whitespace(line: str) -> list[str]:
    """Split `line` at whitespace outside quotes."""
    # A quote within a name, as in Z'', opens nothing.
    if ('"' not in line and "'" not in line) or not _LEADING_QUOTE.search(line):
        return line.split()
    try:
        return shlex.split(line.replace("\\", "\\\\"))
    except ValueError:
        return line.split()


def _split_to_width(width: int, line: str) -> list[str]:
    """Split `line` at whitespace, into `width` cells if any convention gives that many."""
    cells = split_whitespace(line)
    if len(cells) == width and cells[0] not in COMMENT_MARKERS:
        return cells
    # Names may contain spaces, be followed by a unit, or be in a comment.
    comment = COMMENT.match(line)
    text = line[comment.end() if comment else 0 :].strip()
    for candidate in (
        split_whitespace(text),
        re.split(r"\s*\t\s*", text),
        re.split(r"\s*\t\s*|\s{2,}", text),
        _NAME_WITH_UNIT.findall(text),
        split_whitespace(text.partition(" #")[0]),
        _NUMBER_BEFORE_MINUS.sub(r"\1 ", text).split(),
    ):
        if len(candidate) == width:
            return [f"# {candidate[0]}", *candidate[1:]] if comment else candidate
    # A comment may be the header of a table of another width.
    if comment and (names := split_whitespace(text)):
        return [f"# {names[0]}", *names[1:]]
    return cells
