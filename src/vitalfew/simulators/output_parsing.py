"""Parsing an output's value from a program's text: by regex, from JSON, or from delimited text."""

import json
import re
from dataclasses import dataclass
from typing import Any

from vitalfew.problem.output_spec import OutputSpec
from vitalfew.simulators.regex_matching import (
    LineMatch,
    find_line_matches,
    is_partial_number,
    normalize_line_endings,
)
from vitalfew.tables.delimited import find_delimiter, parse_records
from vitalfew.utils.errors import InputError, format_list

# Fortran writes 1.0D+00, and drops the letter from a three-digit exponent: 1.0-100.
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])(?:[dDqQ]|(?=[-+]\d{3}$))")
_UNIT = re.compile(r" *([^\W\d]+)")
_DECIMAL_POINT_NUMBER = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_NUMBER_START = re.compile(r"[-+.\d].*|nan|inf", re.IGNORECASE)
SI_PREFIXES = "fpnuµμmckKMGT"
OUTPUT_DELIMITERS = ",;\t"
MAX_QUOTED_LINE_LENGTH = 200
MAX_QUOTED_VALUE_LENGTH = 60


class MissingOutputError(Exception):
    """An output has no value. The message says why."""


@dataclass(frozen=True)
class ParsedOutput:
    value: float | list[float]
    # The line or key that the value came from, which `vitalfew check` shows.
    source: str
    # The word after the number, which may be its unit.
    unit: str = ""


def parse_output(name: str, spec: OutputSpec, text: str) -> ParsedOutput:
    """Return the value of the output `name` in `text`, or raise `MissingOutputError`."""
    if spec.regex:
        return _parse_by_regex(spec, text)
    assert spec.file
    key = spec.key or name
    if spec.file.lower().endswith(".json"):
        value = _read_json_value(key, text)
    else:
        value = _read_delimited_value(key, spec.row, text)
    return ParsedOutput(_parse_numbers(value), f"{key} in {spec.file}")


def differ_by_unit_prefix(first: str, second: str) -> bool:
    """Return whether `first` and `second` are one unit with different prefixes, as Hz and kHz are."""
    base_units = [{unit, unit[1:] if unit[:1] in SI_PREFIXES else unit} for unit in (first, second)]
    return first != second and bool(base_units[0] & base_units[1])


def parse_number(value: Any) -> float:
    """Convert a number or its text, in Fortran's notation too, or raise `MissingOutputError`."""
    try:
        if isinstance(value, str):
            return float(_FORTRAN_EXPONENT.sub("e", value.strip().rstrip(",;")))
        return float(value)
    except TypeError, ValueError, OverflowError:
        raise MissingOutputError(f"{str(value)[:MAX_QUOTED_VALUE_LENGTH]!r} is not a number") from None


def _parse_numbers(value: Any) -> float | list[float]:
    if not isinstance(value, list):
        return parse_number(value)
    return parse_number(value[0]) if len(value) == 1 else list(map(parse_number, value))


def _parse_by_regex(spec: OutputSpec, text: str) -> ParsedOutput:
    selected: list[LineMatch] = []
    match_count = 0
    for line_match in find_line_matches(spec.regex or "", normalize_line_endings(text)):
        match_count += 1
        if spec.match == "all" or not selected:
            selected.append(line_match)
        elif spec.match == "last":
            selected[0] = line_match
    if not selected:
        raise MissingOutputError(f"nothing in {spec.file or 'the output'} matches its regex on one line")
    value = _parse_numbers(list(map(_get_captured_text, selected)))
    source, last_match = _format_lines(selected[-1]), selected[-1].match
    if match_count > 1:
        source += f" ({spec.match} of {match_count} matches)"
    unit = _UNIT.match(last_match.string, last_match.end(1)) if last_match else None
    return ParsedOutput(value, source, unit[1] if unit else "")


def _get_captured_text(line_match: LineMatch) -> str:
    match = line_match.match
    if match is None or not match[1]:
        raise MissingOutputError(
            f"the line '{_format_lines(line_match)}' has no number where its regex looks "
            "(a match stays on its line, unless the regex has \\n)"
        )
    if is_partial_number(match):
        raise MissingOutputError(
            f"its regex captures only '{match[1]}', part of the number in '{_format_lines(line_match)}' "
            "(if the rest is a fixed unit or a separator, write it in the regex)"
        )
    return match[1]


def _format_lines(line_match: LineMatch) -> str:
    return line_match.lines.replace("\n", " ").strip()[:MAX_QUOTED_LINE_LENGTH]


def _read_json_value(key: str, text: str) -> Any:
    """Return the value at `key`, which is a top-level key or a path such as `results.modes[0]`."""
    try:
        node = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MissingOutputError(f"the file is not valid JSON ({error})") from None
    path = [key] if isinstance(node, dict) and key in node else re.findall(r"[^.\[\]]+", key)
    for component in path:
        try:
            node = node[int(component) if isinstance(node, list) else component]
        except LookupError, TypeError, ValueError:
            available = f"; it has {format_list(node)}" if isinstance(node, dict) and node else ""
            raise MissingOutputError(f"the file has no key '{key}'{available}") from None
    return node


def _read_delimited_value(key: str, row_index: int | None, text: str) -> str | list[str]:
    """Return the column under the name `key`, or the cell after `key` in a file of name,value lines."""
    rows, delimiter = _read_rows(text)
    if delimiter == ",":
        _check_no_split_number(key, rows)
    else:
        rows = _replace_decimal_commas(rows)
    cells = [row[1] for row in rows if len(row) > 1 and row[0] == key]
    is_name_value_file = bool(cells and _NUMBER_START.fullmatch(cells[0]))
    if rows and key in rows[0] and not is_name_value_file:
        header, *data_rows = rows
        if lengths := {len(row) for row in data_rows} - {len(header)}:
            raise MissingOutputError(
                f"the file's rows differ in length: {len(header)} names, but {min(lengths)} cells"
            )
        cells = [row[header.index(key)] for row in data_rows]
    if not cells:
        raise MissingOutputError(f"the file has no value for '{key}'")
    if row_index is None:
        return cells
    if not -len(cells) <= row_index < len(cells):
        raise MissingOutputError(f"the file has no row {row_index}")
    return cells[row_index]


def _read_rows(text: str) -> tuple[list[list[str]], str]:
    """Return the stripped cells of each line of `text` that is no comment, and their delimiter."""
    lines = [line for line in text.splitlines(keepends=True) if line.strip() and not line.startswith("#")]
    if not lines:
        return [], ","
    # The first line has names, so its most frequent delimiter is the most likely one.
    candidates = sorted(filter(lines[0].count, OUTPUT_DELIMITERS), key=lines[0].count, reverse=True) or [","]
    delimiter = candidates[0]
    if len(candidates) > 1:
        delimiter = find_delimiter(lines[:2], candidates) or delimiter
    try:
        return [[cell.strip() for cell in cells] for cells in parse_records(lines, delimiter)], delimiter
    except InputError as error:
        raise MissingOutputError(f"the file is not valid delimited text ({error})") from None


def _check_no_split_number(key: str, rows: list[list[str]]) -> None:
    """Reject a name,value line whose unquoted value, such as 1,250.5 or 1,5, became two cells."""
    min_length = min(map(len, rows), default=0)
    for row in rows:
        if len(row) > 2 and row[0] == key and row[1].lstrip("+-").isdigit():
            has_extra_digits = len(row) > min_length and row[2].isdigit()
            if has_extra_digits or re.fullmatch(r"\d{3}(\.\d+)?", row[2]):
                raise MissingOutputError(f"'{','.join(row[1:3])}' may be one number or two")


def _replace_decimal_commas(rows: list[list[str]]) -> list[list[str]]:
    """Replace each comma between digits by a point, unless it may group thousands in a file with points."""
    has_points = any(_DECIMAL_POINT_NUMBER.fullmatch(cell) for row in rows for cell in row)
    comma = re.compile(r"(?<=\d),(?!\d{3}$)(?=\d)" if has_points else r"(?<=\d),(?=\d)")
    return [[comma.sub(".", cell) for cell in row] for row in rows]
