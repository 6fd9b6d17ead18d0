"""Parsing and classifying single cells, in the notations that people and spreadsheets use."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import isnan, nan
from typing import NamedTuple

# These mean "no value" in any column.
MISSING_MARKERS = frozenset({"", "#N/A", "#NV", "NaN", "nan", "<NA>", "\\N"})
# The others mean it only in a numeric column. In a text column, NA may be a naturally aspirated engine.
NUMERIC_MISSING_MARKERS = MISSING_MARKERS | {"NA", "N/A", "n/a", "NULL", "null"}
_MISSING = re.compile(
    r"[-–—?.]+|[-+]?nan(\(ind\))?|n\.?[/ ]?[ad]\.?|none|null|missing|#\S+[!?]", re.IGNORECASE
)
_ASCII_PUNCTUATION = str.maketrans("−–’", "--'")
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x1a\u200b\ufeff]")
_QUOTED = re.compile(r"""'(.*?)'?|="(.*)"|"(.*)\"""")
_NUMBER = re.compile(
    r"(?P<open>\()?(?P<sign>[-+]?) ?(?P<currency>[$€£¥]?) ?(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?\d+(?:[.,' ]\d+)*\.?)"
    r"(?:[edq](?P<exponent>[-+]?\d+))?"
    r"(?P<trailing_sign>-(?!\w))?(?: ?(?P<unit>[%$€£¥°]|°?[^\W\d_][^\s\d()]*[23]?))?(?(open)\))",
    re.IGNORECASE | re.UNICODE,
)
# Fortran drops the letter before an exponent of three digits. Without a point, 2024-105 is a code.
_BARE_EXPONENT = re.compile(r"([-+]?(?:\d{1,3}[.,]\d*|\.\d+))([-+]\d{3})")
_UNSIGNED = r"(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d+)?"
_COMPLEX = re.compile(rf"\(?(?:([-+]?{_UNSIGNED}) ?(?=[-+]))?([-+]? ?{_UNSIGNED}) ?\*?[ij]\)?", re.IGNORECASE)
# By decimal separator, the valid mantissas, with or without thousands separators.
_MANTISSAS = {
    separator: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{thousands}' ]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})([{separator}]\d*)?",
        re.ASCII,
    )
    for separator, thousands in (".,", ",.")
}
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})|\d\d?[- ][a-z]{3,9}[- ]\d{2,4}"
    r"|[a-z]{3,9}\.? \d\d?, \d{4})([ t,]+\d\d?:.*)?|\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?",
    re.IGNORECASE,
)


class CellNumber(NamedTuple):
    """A cell's value under each decimal separator, or NaN where it is invalid under that one."""

    point: float = nan
    comma: float = nan
    unit: str = ""

    @property
    def is_valid(self) -> bool:
        return not (isnan(self.point) and isnan(self.comma))


@lru_cache(maxsize=2**12)
def parse_cell(cell: str) -> CellNumber:
    """Parse `cell` as a real number, with any thousands separators, currency, percent sign or unit."""
    text = unicodedata.normalize("NFKC", cell).translate(_ASCII_PUNCTUATION).strip()
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[quoted.lastindex or 0]
    if text.lower().lstrip("+-") in ("inf", "infinity") and text[1] not in "+-":
        return CellNumber(float(text), float(text))
    if bare_exponent := _BARE_EXPONENT.fullmatch(text):
        text = "e".join(bare_exponent.groups())
    if not (match := _NUMBER.fullmatch(text)):
        return CellNumber()
    is_negative = match["open"] or "-" in (match["sign"], match["inner_sign"], match["trailing_sign"])
    unit = match["currency"] + (match["unit"] or "")
    exponent = int((match["exponent"] or "0")[:9])
    if unit == "%":
        exponent -= 2

    def compute_value(separator: str) -> float:
        is_grouped = re.search(rf"[^\d{separator}]", match["digits"])
        if not _MANTISSAS[separator].fullmatch(match["digits"]) or (is_grouped and match["exponent"]):
            return nan
        digits = re.sub(rf"[^\d{separator}]", "", match["digits"]).replace(",", ".")
        return float(f"{'-' if is_negative else ''}{digits}e{exponent}")

    return CellNumber(compute_value("."), compute_value(","), unit)


def _match_complex(cell: str) -> re.Match[str] | None:
    return _COMPLEX.fullmatch(cell.translate(_ASCII_PUNCTUATION).strip())


def is_complex(cell: str) -> bool:
    """Return whether `cell` has the form a+bi or (a+bj). A lone 2i may be a code."""
    match = _match_complex(cell)
    return bool(match and match[1])


def parse_complex(cell: str) -> complex:
    """Parse a `cell` of a complex column, which may be purely real or imaginary. An invalid one is NaN."""
    match = _match_complex(cell)
    parts = match.groups("0") if match else (cell.translate(_ASCII_PUNCTUATION), "0")
    try:
        return complex(*(float(part.replace(" ", "").replace(",", ".")) for part in parts))
    except ValueError:
        return complex(nan, nan)


def _count_separators(cells: Iterable[str]) -> Counter[str]:
    """Count for each decimal separator the `cells` that are valid only under it."""
    numbers = (number for number in map(parse_cell, cells) if isnan(number.point) != isnan(number.comma))
    return Counter("," if isnan(number.point) else "." for number in numbers)


def infer_decimal_separator(cells: Iterable[str]) -> str | None:
    """Return the decimal separator of most unambiguous `cells`, or None for a tie."""
    counts = _count_separators(cells)
    return None if counts["."] == counts[","] else max(counts, key=counts.__getitem__)


def infer_file_decimal_separator(cells: Sequence[str], *, is_ambiguous: bool = False) -> str | None:
    """Return the separator for a cell such as 1,234 that its own column leaves open, or None if unknown.

    If no number among `cells` has a comma it is the point, unless the file `is_ambiguous` for another reason.
    """
    counts = _count_separators(cells)
    # A few typing errors do not make a file mixed, but a column with the other separator does.
    if min(counts["."], counts[","]) > max(2, counts.total() / 50):
        return None
    if separator := infer_decimal_separator(cells):
        return separator
    return None if is_ambiguous or any("," in cell and is_number(cell) for cell in cells) else "."


def is_number(cell: str) -> bool:
    return parse_cell(cell).is_valid or is_complex(cell)


def is_missing(cell: str) -> bool:
    """Return whether `cell`, in a numeric column, is empty or a missing-value marker."""
    return cell in NUMERIC_MISSING_MARKERS or bool(_MISSING.fullmatch(cell))


def is_text(cell: str) -> bool:
    return not (is_missing(cell) or is_number(cell))


def is_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))


def format_cell(value: object) -> str:
    """Return `value` as the text of a cell."""
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    return "" if value is None else str(value)


def normalize_text(cell: str) -> str:
    """Return `cell` with single spaces, composed accents and no control characters."""
    return " ".join(unicodedata.normalize("NFC", _CONTROL_CHARACTERS.sub("", cell)).split())
