"""Recognizing header rows, and the comments and legends around them."""

from vitalfew.tables.cells import is_number, is_text, normalize_text
from vitalfew.tables.delimited import COMMENT
from vitalfew.tables.names import parse_legend_id, strip_unit

# A row's number in the file, and its cells.
type Row = tuple[int, list[str]]


def find_second_header(head: list[Row], header: int) -> int | None:
    """Return the index in `head` of a header that follows data. Rows numbered below `header` are ignored."""
    names: list[str] = []
    text_rows: list[list[str]] = []
    data_row_count = 0
    for index, (row, cells) in enumerate(head):
        if row < header:
            continue
        if not is_comment(cells) and any(map(is_number, cells)):
            width = len(drop_empty_cells(cells))
            if not names and width > 1:
                headers = [text for text in text_rows if len(drop_empty_cells(text)) + 1 >= width]
                names = [name for header_cells in headers for name in header_cells]
            text_rows = []
            data_row_count += 1
        elif data_row_count > 1 and names and repeats_names(cells, names):
            return index
        elif not names:
            text_rows.append(parse_header_names(cells, may_be_commented=True))
    return None


def repeats_names(cells: list[str], names: list[str]) -> bool:
    """Return whether `cells` are a header that has some of the `names` of an earlier one."""
    if any(is_number(cell) and cell not in names for cell in cells) or not any(map(is_text, cells)):
        return False
    new_names = drop_empty_cells(parse_header_names(cells, may_be_commented=True))
    old_names = {strip_unit(name) for name in names if name}
    shared_count = sum(strip_unit(name) in old_names for name in new_names)
    if not shared_count or len(new_names) < 2:
        return False
    return not is_comment(cells) or 2 * shared_count > len(new_names)


def parse_legend(cells: list[str]) -> dict[str, str]:
    """Return the labels by id in a comment such as '# ,P1 - width [mm],P2 - height [mm]'."""
    labels = parse_header_names(cells, may_be_commented=True) if is_comment(cells) else []
    return {name: label for label in labels if (name := parse_legend_id(label))}


def parse_header_names(cells: list[str], may_be_commented: bool) -> list[str]:
    """Return the names in a header's `cells`. A comma within brackets, as in f(x, y), does not end one."""
    names: list[str] = []
    for index, cell in enumerate(map(normalize_text, cells)):
        has_open_bracket = bool(names) and names[-1].count("(") > names[-1].count(")")
        if has_open_bracket and any(later.count(")") > later.count("(") for later in cells[index:]):
            names[-1] += f", {cell}"
        else:
            names.append(cell)
    if may_be_commented:
        names[0] = strip_comment_marker(names[0]) or names[0]
    return names


def strip_comment_marker(cell: str) -> str:
    comment = COMMENT.match(cell)
    return cell[comment.end() :].strip() if comment else cell


def is_comment(cells: list[str]) -> bool:
    return bool(cells) and bool(COMMENT.match(cells[0]))


def drop_empty_cells(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]
