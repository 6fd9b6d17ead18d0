"""Converting a column of text cells to numbers, booleans or categories."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from vitalfew.tables.cells import (
    MISSING_MARKERS,
    NUMERIC_MISSING_MARKERS,
    format_cell,
    infer_decimal_separator,
    infer_file_decimal_separator,
    is_complex,
    is_missing,
    parse_cell,
    parse_complex,
)
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError, format_count, format_list

BOOLEAN_WORDS = {"true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False}
_NO_CELLS = pd.Series([], pd.Index([], int), str)


@dataclass(frozen=True)
class ColumnSettings:
    # A column with more distinct numbers than this is numeric, however many of its cells say "failed".
    max_code_count: int = 20
    # A cell read with a thousands separator is ambiguous if it is this many times all unambiguous cells.
    max_grouped_ratio: float = 100.0
    # A percentage is ambiguous if a plain number in its column is this many times larger, and over 1.
    max_percentage_ratio: float = 3.0
    # Suffixes are units, and not parts of codes, if this fraction of the cells have distinct values.
    min_distinct_fraction: float = 0.8
    # The cells that are examined for distinct numbers, for complex numbers and for the decimal separator.
    distinct_sample_size: int = 10_000
    complex_sample_size: int = 1_000
    separator_sample_size: int = 200


SETTINGS = ColumnSettings()


@dataclass(frozen=True)
class Column:
    """A column's values, and the cells that did not give one. All are indexed by row number."""

    values: pd.Series
    # In a numeric column, the text of the cells that are not numbers.
    unparsed_cells: pd.Series = field(default_factory=lambda: _NO_CELLS)
    # Why the numbers are ambiguous. It is raised only if the column is used.
    error_message: str | None = None
    # The rows whose cell is a missing-value marker such as NaN or #N/A, and not empty.
    missing_marker_rows: pd.Index = field(default_factory=lambda: _NO_CELLS.index)
    # The rows under a header that does not have this column.
    absent_rows: pd.Index = field(default_factory=lambda: _NO_CELLS.index)


@dataclass
class ColumnBuilder:
    """Parses a column one block at a time, and retains the text only of blocks that are not all numbers."""

    name: str
    # The file's decimal separator, if known. The column's own cells override it, unless the user gave it.
    decimal_separator: str | None = "."
    is_separator_explicit: bool = False
    # One buffer that grows in place: many small arrays would hold their memory after concatenation.
    _buffer: bytearray = field(default_factory=bytearray)
    # Each block's size, and its cells if they are retained.
    _blocks: list[tuple[int, pa.Array | None]] = field(default_factory=list)
    # The positions of the cells that are neither empty nor numbers.
    _non_numeric_positions: list[int] = field(default_factory=list)
    _unit: str | None = None
    _error_message: str | None = None

    def add_block(self, cells: pa.Array, rows: Vector | pd.Index) -> None:
        """Append `cells`, whose row numbers in messages are `rows`."""
        numbers = self._cast_cells(cells)
        if numbers is None:
            cells = pc.utf8_trim_whitespace(cells)
            is_marker = pc.is_in(cells, pa.array(sorted(NUMERIC_MISSING_MARKERS)))
            numbers = self._cast_cells(pc.if_else(is_marker, None, cells))
        # A block that has only NA may belong to a text column.
        may_be_text = numbers is None or np.isnan(numbers).all()
        self._blocks.append((len(cells), cells if may_be_text else None))
        if numbers is None:
            numbers = self._parse_cells(cells, rows)
        if (is_nan := np.isnan(numbers)).any():
            positions = np.flatnonzero(is_nan & (pc.binary_length(cells).to_numpy() > 0))
            self._non_numeric_positions += (positions + len(self._buffer) // numbers.itemsize).tolist()
        self._buffer += numbers.tobytes()

    def _cast_cells(self, cells: pa.Array) -> Vector | None:
        """The fast path: return the numbers, or None unless every cell is an unambiguous plain number."""
        if self.decimal_separator != ".":
            ambiguous_pattern = r"\." if self.decimal_separator else r"[.,]"
            if pc.any(pc.match_substring_regex(cells, ambiguous_pattern)).as_py():
                return None
            cells = pc.replace_substring(cells, ",", ".")
        try:
            return np.array(pc.cast(cells, pa.float64()))
        except pa.ArrowInvalid:
            return None

    def _parse_cells(self, cells: pa.Array, rows: Vector | pd.Index) -> Vector:
        """Parse each distinct cell, with its separators and unit, and record the first ambiguous one."""
        encoded = cells.dictionary_encode()
        texts, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        parsed = [parse_cell(text) for text in texts]
        point_values, comma_values = np.array([number[:2] for number in parsed]).T
        is_valid = ~(np.isnan(point_values) & np.isnan(comma_values))

        def record_error(position: int, reason: str) -> None:
            if self._error_message is None:
                row = rows[int(np.argmax(codes == position))]
                self._error_message = f"row {row}, column '{self.name}': '{texts[position]}' {reason}"

        values, is_ambiguous = self._select_values(texts, point_values, comma_values)
        if is_ambiguous.any():
            position = int(is_ambiguous.argmax())
            options = f"{format_cell(point_values[position])} or {format_cell(comma_values[position])}"
            record_error(position, f'may be {options}. Set decimal to "." or ",", or correct the cell.')

        units = np.array([number.unit for number in parsed])
        is_plain, is_percentage = is_valid & (units == ""), units == "%"
        # 5% among fractions is 0.05, but among numbers such as 7 and 12 it may be meant as 5.
        max_plain = max(1, SETTINGS.max_percentage_ratio * np.abs(values[is_percentage]).max(initial=0))
        if is_percentage.any() and np.abs(values[is_plain]).max(initial=0) > max_plain:
            reason = "is a percentage among plain numbers. Write them all one way."
            record_error(int(is_percentage.argmax()), reason)
        units[is_percentage] = ""
        if self._unit is None and is_valid.any():
            self._unit = str(Counter(units[is_valid]).most_common(1)[0][0])
        has_other_unit = is_valid & (units != self._unit) & (values != 0)
        # "2 kg" among grams is an error, "2x" among plain numbers is a bad cell, and "2A, 2B" are codes.
        if self._unit and has_other_unit.any():
            distinct_count = len(set(values[is_valid]))
            if distinct_count > SETTINGS.min_distinct_fraction * is_valid.sum():
                record_error(
                    int(has_other_unit.argmax()), f"is not in {self._unit} like the rest. Use one unit."
                )
        return np.where(has_other_unit, np.nan, values)[codes]

    def _select_values(
        self, texts: list[str], point_values: Vector, comma_values: Vector
    ) -> tuple[Vector, Vector]:
        """Return each text's value under the column's decimal separator, and whether it is ambiguous."""
        separator = self.decimal_separator
        if not self.is_separator_explicit:
            separator = infer_decimal_separator(texts) or separator
        values, other_values = (
            (comma_values, point_values) if separator == "," else (point_values, comma_values)
        )
        if self.is_separator_explicit:
            return values, np.zeros(len(values), bool)
        values = np.where(np.isnan(values), other_values, values)
        has_two_values = (
            np.isfinite(point_values) & np.isfinite(comma_values) & (point_values != comma_values)
        )
        if not separator:
            return values, has_two_values
        # A few cells read as thousands that dwarf all unambiguous ones more likely have the wrong separator.
        magnitudes = np.abs(values[np.isfinite(values) & ~has_two_values])
        is_grouped = has_two_values & (np.abs(values) > np.abs(other_values))
        if len(magnitudes) <= 2 * is_grouped.sum() or not magnitudes.any():
            return values, np.zeros(len(values), bool)
        return values, is_grouped & (np.abs(values) > SETTINGS.max_grouped_ratio * magnitudes.max())

    def build_column(self, index: pd.Index, *, is_numeric: bool | None = None) -> Column:
        """Return the column, with `index`. Its type is inferred unless `is_numeric` is given."""
        numbers, marker_rows = np.frombuffer(self._buffer), index[self._non_numeric_positions]
        self._buffer = bytearray()
        if is_numeric is False:
            text = self._build_text(numbers, index, includes_numbers=False)
            return self._build_text_column(numbers, index, _select_non_numeric_cells(text, numbers))
        if all(cells is None for _, cells in self._blocks):
            values = pd.Series(_downcast_integers(numbers), index, copy=False)
            return Column(values, missing_marker_rows=marker_rows)

        text = self._build_text(numbers, index, includes_numbers=False)
        text_cells, valid_numbers = _select_non_numeric_cells(text, numbers), numbers[~np.isnan(numbers)]
        if any(map(is_complex, text_cells.unique()[: SETTINGS.complex_sample_size])):
            complex_numbers = [parse_complex(cell) for cell in text.fillna("")]
            values = pd.Series(np.where(text.isna(), numbers, complex_numbers), index)
            unparsed_cells = text_cells[values[text_cells.index].isna()]
            if is_numeric or values.count() > unparsed_cells.nunique():
                return Column(values, unparsed_cells, None, marker_rows.intersection(index[values.isna()]))
        if not len(valid_numbers) and len(text_cells):
            booleans = text_cells.str.lower().map(BOOLEAN_WORDS)
            # None is a third category, whereas NA is a missing boolean.
            if booleans.notna().all() and not (text == "None").any():
                return Column(booleans.astype("boolean").reindex(index))
        if is_numeric or _is_mostly_numeric(valid_numbers, text_cells):
            values = pd.Series(_downcast_integers(numbers), index, copy=False)
            return Column(values, text_cells, self._error_message, marker_rows.difference(text_cells.index))
        return self._build_text_column(numbers, index, text_cells)

    def _build_text_column(self, numbers: Vector, index: pd.Index, text_cells: pd.Series) -> Column:
        text = self._build_text(numbers, index, includes_numbers=True)
        return Column(text.mask(text.isin(MISSING_MARKERS if len(text_cells) else NUMERIC_MISSING_MARKERS)))

    def _build_text(self, numbers: Vector, index: pd.Index, *, includes_numbers: bool) -> pd.Series:
        """Return the retained cells. The other blocks are null, or if `includes_numbers` formatted again."""
        chunks, start = [], 0
        for size, cells in self._blocks:
            if cells is not None:
                chunks.append(cells)
            elif includes_numbers:
                chunks.append(pa.array(map(format_cell, numbers[start : start + size]), pa.string()))
            else:
                chunks.append(pa.nulls(size, pa.string()))
            start += size
        return pa.chunked_array(chunks).to_pandas().set_axis(index)


def _select_non_numeric_cells(text: pd.Series, numbers: Vector) -> pd.Series:
    """Return the cells of `text` that are neither numbers nor missing-value markers."""
    cells = text[np.isnan(numbers)].dropna()
    return cells[~cells.isin(list(filter(is_missing, cells.unique())))]


def _is_mostly_numeric(numbers: Vector, text_cells: pd.Series) -> bool:
    if len(numbers) > len(text_cells) or not len(text_cells):
        return True
    distinct_count = len(np.unique(numbers[: SETTINGS.distinct_sample_size]))
    return distinct_count > SETTINGS.max_code_count + text_cells.nunique()


def _downcast_integers(numbers: Vector) -> Vector:
    def is_integral(values: Vector) -> bool:
        return bool(((values == np.rint(values)) & (abs(values) < 2**53)).all())

    # The first values usually decide, without a pass over the column.
    return numbers.astype(np.int64) if is_integral(numbers[:100]) and is_integral(numbers) else numbers


def parse_series(values: pd.Series, *, is_numeric: bool | None = None) -> Column:
    """Parse a series of any objects as the same cells in a file would be parsed."""
    cells = list(map(format_cell, values.astype(object).where(values.notna(), None)))
    separator = infer_file_decimal_separator(cells[: SETTINGS.separator_sample_size])
    builder = ColumnBuilder(str(values.name), separator)
    builder.add_block(pa.array(cells, pa.string()), values.index)
    column = builder.build_column(pd.RangeIndex(len(values)), is_numeric=is_numeric)
    unparsed_cells = column.unparsed_cells.set_axis(values.index[column.unparsed_cells.index])
    return Column(
        column.values.set_axis(values.index).rename(values.name), unparsed_cells, column.error_message
    )


def format_unparsed_warning(name: str, cells: pd.Series) -> str:
    """Return the warning about the unparsed `cells` of the column `name`."""
    examples = format_list((f"'{text[:40]}' in row {row}" for row, text in cells[:3].items()), 4)
    return f"{name} has {format_count(len(cells), 'cell')} with no number, such as {examples}."


def check_not_codes(name: str, column: Column) -> None:
    """Reject an input such as the steel grades 304, 316 and 316L, which may be numeric or categorical."""
    cells = column.unparsed_cells
    if len(cells) > max(2, len(column.values) / 10) and column.values.nunique() <= SETTINGS.max_code_count:
        raise InputError(
            f"Column '{name}' mixes a few numbers with text, such as '{cells.iloc[0]}' in row "
            f"{cells.index[0]}. If these are categories, list it under categorical; if not, empty "
            "those cells."
        )
