"""Selecting the rows of the table, in a file that also holds settings or other tables.

A block is a header and the rows of numbers under it. This module only narrows the file down to the rows of
the right blocks. `layout` and `sections` then read those as they read any table.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from vitalfew.tables.cells import is_missing, is_number, is_text, normalize_text, parse_cell
from vitalfew.tables.delimited import (
    COMMENT,
    WHITESPACE,
    format_line,
    join_quoted_lines,
    read_head,
    resolve_delimiter,
    split_line,
)
from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.headers import drop_empty_cells, strip_comment_marker
from vitalfew.tables.names import build_name_matcher
from vitalfew.utils.errors import InputError, format_list


@dataclass(frozen=True)
class BlockSettings:
    # The names may be followed by units, a horizontal rule and comments.
    max_header_rows: int = 5
    # The rows from which a block's delimiter is detected.
    sample_rows: int = 20
    # The start of a row shows whether it holds numbers.
    prefix_characters: int = 300
    # This many rows of numbers above a table are settings, and more are another table.
    max_settings_rows: int = 2


SETTINGS = BlockSettings()

_TOKEN = re.compile(r"""[^\s,;|"']+""")
_NUMBER_START = re.compile(r"[-+−(]?\.?\d")


# A row's number in the file, and its text.
type Line = tuple[int, str]


@dataclass(frozen=True)
class RowRange:
    first: int = 1
    last: int | None = None
    # A header that is not split as its data are, written again with their delimiter.
    rewritten_header: Line | None = None

    def select_rows[Item](self, rows: Iterator[Item], empty: Item) -> Iterator[Item]:
        """Return `rows` up to the range's end. Those above it become `empty`, so that row numbers hold."""
        return (empty if row < self.first else item for row, item in enumerate(islice(rows, self.last), 1))

    def select_lines(self, lines: Iterator[str]) -> Iterator[str]:
        if self == RowRange():
            return lines
        replacements = dict([self.rewritten_header] if self.rewritten_header else [])
        selected = enumerate(self.select_rows(join_quoted_lines(lines), "\n"), 1)
        return (replacements.get(row, text) for row, text in selected)


@dataclass
class _Block:
    header_row: int
    names: list[str]
    expected_count: int
    # Whether there is a name for every column, in a row that is no comment.
    is_full_header: bool
    # Whether the names are split by something other than the data's delimiter.
    is_resplit: bool
    delimiter: str
    width: int
    last_row: int
    # Whether other text stands between the previous numbers and the header.
    has_title: bool = False
    # The rows of numbers above the block, and its own.
    rows_above: int = 0
    row_count: int = 0

    def matches_width(self, text: str) -> bool:
        """Return whether the row `text` has this block's number of cells, some of which may be empty."""
        cells = split_line(text, self.delimiter)
        return len(drop_empty_cells(cells)) <= self.width <= len(cells)

    def is_continued_by(self, later: _Block) -> bool:
        """Return whether the `later` block has the same columns, apart from added or dropped ones."""
        return {*self.names} <= {*later.names} or {*later.names} <= {*self.names}

    def rewrite_header(self) -> Line | None:
        """Return the header with the data's delimiter, or None if it already has that."""
        return (self.header_row, format_line(self.names, self.delimiter)) if self.is_resplit else None


def find_table_rows(
    lines: Iterator[str],
    *,
    header: int | None,
    expected: Sequence[str],
    delimiter: str | None,
    single_table: bool,
    diagnostics: ParseDiagnostics,
) -> RowRange:
    """Return the range of `lines` to read. With `single_table`, only the table with the `expected` names.

    Otherwise later tables are included, to be matched by name, and only the start of the file is searched,
    since a table of runs may be huge.
    """
    if header == 0:
        return RowRange()
    texts, start, is_expected = join_quoted_lines(lines), header or 1, build_name_matcher(expected)
    searched_lines = [*islice(texts, start - 1), *(texts if single_table else read_head(texts))]
    nonblank = [(row, text.rstrip("\n")) for row, text in enumerate(searched_lines, 1) if _TOKEN.search(text)]
    blocks = list(
        _find_blocks([line for line in nonblank if line[0] >= start], delimiter, header, is_expected)
    )
    selected = _select_blocks(blocks, header, single_table)
    if not selected and not header:
        return RowRange()
    header_row, last = header or selected[0].header_row, None
    ends_early = selected and (single_table or (header and selected[-1] is not blocks[-1]))
    if ends_early and next(texts, None) is None and nonblank[-1][0] > selected[-1].last_row:
        last = selected[-1].last_row
        # Rows of the same shape may continue the table, after a note that was taken for a header.
        is_ambiguous = any(
            row > last and selected[-1].matches_width(text) and _is_numeric_row(text)
            for row, text in nonblank
        )
        (diagnostics.add_warning if is_ambiguous else diagnostics.add_note)(
            f"Skipped what follows the table, which ends in row {last}."
        )

    lines_above = [line for line in nonblank if line[0] < header_row]
    # Comments right above the names may be their legend.
    comments = list(takewhile(lambda line: COMMENT.match(line[1]), reversed(lines_above)))
    tokens = [
        token for _, text in lines_above[: len(lines_above) - len(comments)] for token in _TOKEN.findall(text)
    ]
    # With no number above, `layout` tells titles from names. An earlier table of runs may be mostly words.
    has_earlier_runs = not single_table and any(map(is_expected, tokens))
    first = 1
    if tokens and (header or (any(map(is_number, tokens)) and not has_earlier_runs)):
        first = comments[-1][0] if comments else header_row
        if not comments:
            diagnostics.add_note(f"Skipped the text above row {header_row}.")
        if not (header or single_table) and selected[0].rows_above > SETTINGS.max_settings_rows:
            diagnostics.add_warning(
                f"Left out {selected[0].rows_above:,} rows of numbers above the table in row {header_row}."
            )
    return RowRange(first, last, selected[0].rewrite_header() if selected else None)


def _select_blocks(blocks: list[_Block], header: int | None, single_table: bool) -> list[_Block]:
    """Return the `blocks` that make up the table, or none if that is ambiguous."""
    if not blocks or (header and blocks[0].header_row != header):
        return []
    min_count = max(1, *(block.expected_count for block in blocks)) if single_table else 1
    first, matching = blocks[0], [block for block in blocks if block.expected_count >= min_count]
    if header and single_table:
        return [
            first,
            *takewhile(lambda block: first.is_continued_by(block) and not block.has_title, blocks[1:]),
        ]
    if header:
        return [first, *(matching or (block for block in blocks if {*block.names} & {*first.names}))]
    if not matching:
        # A row or two of numbers under a title are settings.
        first = max(
            (block for block in blocks if block.rows_above <= SETTINGS.max_settings_rows),
            key=lambda block: block.row_count,
            default=first,
        )
        # The numbers above a smaller block may be the table, with a summary below.
        return (
            [first]
            if first.row_count > first.rows_above and (first is blocks[-1] or not single_table)
            else []
        )
    span = [
        block for block in blocks if matching[0].header_row <= block.header_row <= matching[-1].header_row
    ]
    if single_table and not all(block in matching and span[0].is_continued_by(block) for block in span):
        rows = format_list(block.header_row for block in matching)
        raise InputError(
            f"Several tables have the column, with their names in row {rows}. Choose one with header."
        )
    return matching


def _find_blocks(
    lines: list[Line], delimiter: str | None, header: int | None, is_expected: Callable[[str], bool]
) -> Iterator[_Block]:
    block, numeric_count = None, 0
    text_rows: list[Line] = []
    for index, (row, text) in enumerate(lines):
        continues_block = block is not None and lines[index - 1][0] == block.last_row
        if row == header or not _is_numeric_row(text):
            if block and row == block.last_row + 1 and _is_labeled_row(text, lines[index - 1][1], block):
                block.last_row = row
            else:
                text_rows.append((row, text))
            continue
        if text_rows:
            sample = list(
                takewhile(_is_numeric_row, (line[1] for line in lines[index : index + SETTINGS.sample_rows]))
            )
            nearest = text_rows[-SETTINGS.max_header_rows :]
            candidates = list(_generate_blocks(nearest, sample, delimiter, row, header, is_expected))
            if block and block.matches_width(text):
                # Among rows of one shape, text is a note unless it clearly is a header.
                candidates = [other for other in candidates if other.expected_count or other.is_full_header]
            if candidates:
                block = max(
                    candidates,
                    key=lambda other: (
                        other.header_row == header,
                        other.expected_count,
                        other.is_full_header,
                    ),
                )
                block.has_title, block.rows_above = text_rows[0][0] < block.header_row, numeric_count
                continues_block = True
                yield block
        if block and (continues_block or block.matches_width(text)):
            block.last_row, block.row_count = row, block.row_count + 1
        text_rows, numeric_count = [], numeric_count + 1


def _generate_blocks(
    text_rows: list[Line],
    sample: list[str],
    delimiter: str | None,
    data_row: int,
    header: int | None,
    is_expected: Callable[[str], bool],
) -> Iterator[_Block]:
    """Yield a block for each of `text_rows` that could name the columns of the `sample` of data below it."""
    delimiter = resolve_delimiter(delimiter, sample, text_rows[-1][1])
    width = max(len(drop_empty_cells(split_line(text, delimiter))) for text in sample)
    # A last column may be empty, or the rows may end in a delimiter.
    cell_count = len(split_line(sample[0], delimiter))
    for row, text in text_rows:
        cells = drop_empty_cells(split_line(text, delimiter, width))
        is_resplit = len(cells) == 1 < width and delimiter != WHITESPACE
        if is_resplit:
            splits = (split_line(cells[0], WHITESPACE, count) for count in (width, cell_count))
            cells = next((split for split in splits if len(split) in (width, cell_count)), [])
        names = drop_empty_cells([strip_comment_marker(normalize_text(cell)) for cell in cells])
        expected_count = sum(map(is_expected, names))
        if is_resplit:
            # A title may have as many words as there are columns, but it is not aligned.
            is_header = bool(names) and (expected_count > 0 or row == header or "  " in text.strip())
        else:
            # A row label may have no name, and a named column no cells.
            is_header = len(names) >= max(width - 1, min(width, 2)) and (
                delimiter != WHITESPACE or len(names) <= width
            )
        # A name such as 2theta reads as a number with a unit.
        text_count = len({name for name in names if is_text(name) or parse_cell(name).unit})
        has_names = text_count > len(names) / 2 and not any(map(_is_bare_number, names))
        if is_header and (row == header or has_names):
            is_full_header = len(names) >= width and not COMMENT.match(text)
            yield _Block(row, names, expected_count, is_full_header, is_resplit, delimiter, width, data_row)


def _is_numeric_row(text: str) -> bool:
    """Return whether the row `text` starts with a number, or most of its cells are numbers or missing."""
    tokens = _TOKEN.findall(text[: SETTINGS.prefix_characters])
    number_count = sum(bool(_NUMBER_START.match(token)) for token in tokens)
    if not tokens or COMMENT.match(text):
        return False
    if 2 * number_count > len(tokens) or _is_bare_number(tokens[0]):
        return True
    return number_count + sum(map(is_missing, tokens)) == len(tokens) and not set(text) <= set("-=_+:| \t")


def _is_bare_number(cell: str) -> bool:
    return is_number(cell) and not parse_cell(cell).unit


def _is_labeled_row(text: str, previous_text: str, block: _Block) -> bool:
    """Return whether a row of mostly text continues `block`, whose previous row has text too."""
    cells, previous = (drop_empty_cells(split_line(line, block.delimiter)) for line in (text, previous_text))
    return block.matches_width(text) and any(map(is_number, cells)) and any(map(is_text, previous))
