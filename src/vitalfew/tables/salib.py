"""Reading SALib's parameter files: a name, two numbers, and optionally a group and a distribution."""

import re
from math import exp, isnan, log
from os import PathLike
from pathlib import Path
from typing import Any

from vitalfew.tables.cells import is_number, normalize_text, parse_cell
from vitalfew.tables.delimited import open_text, split_line, split_whitespace
from vitalfew.utils.errors import InputError, format_unknown_name

# The minimum and maximum number of parameters of each of SALib's distributions.
PARAMETER_COUNTS = {
    "unif": (2, 2),
    "logunif": (2, 2),
    "norm": (2, 2),
    "lognorm": (2, 2),
    "triang": (2, 3),
    "truncnorm": (4, 4),
    "weibull": (2, 3),
}


def read_salib(path: str | PathLike[str]) -> dict[str, dict[str, Any]]:
    """Return each variable in the file at `path`, with the keys of a study file."""
    file = Path(path)
    if not file.is_file():
        raise InputError(f"There is no parameter file {file}.")
    variables: dict[str, dict[str, Any]] = {}
    location = file.name
    try:
        with open_text(file) as lines:
            rows = list(map(_split_cells, lines))
        for row, cells in enumerate(rows, 1):
            # Before the first variable, a line without bounds is a title or a header.
            if not cells or (not variables and not any(map(is_number, cells[1:3]))):
                continue
            location = f"{file.name}, line {row}"
            if cells[0] in variables:
                raise InputError(f"'{cells[0]}' is listed twice.")
            variables[cells[0]] = _parse_variable(cells)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    if not variables:
        raise InputError(f"{file.name} has no line of the form 'name lower upper'.")
    return variables


def _split_cells(line: str) -> list[str]:
    """Split `line` at the first delimiter that makes its second and third cells numbers."""
    text = re.sub(r"(^|\s)#.*", "", line).replace("\u00a0", " ").strip()
    candidates = [*(split_line(text, delimiter) for delimiter in ";,\t"), split_whitespace(text)]
    candidates = [list(map(normalize_text, cells)) for cells in candidates]
    valid_candidates = (cells for cells in candidates if len(cells) > 2 and all(map(is_number, cells[1:3])))
    cells = next(valid_candidates, max(candidates, key=len))
    return cells if any(cells) else []


def _parse_variable(cells: list[str]) -> dict[str, Any]:
    fields = cells[1:]
    while fields and not fields[-1]:
        fields.pop()
    distribution = "unif"
    if len(fields) > 3 or (len(fields) == 3 and fields[-1].lower() in PARAMETER_COUNTS):
        distribution = fields.pop().lower()
        if distribution not in (*PARAMETER_COUNTS, "na"):
            raise InputError(format_unknown_name("distribution", distribution, PARAMETER_COUNTS))
        if len(fields) == 2:
            raise InputError(
                f"SALib would take '{distribution}' as a group. For a distribution, write NA before it."
            )
    min_count, max_count = PARAMETER_COUNTS.get(distribution, PARAMETER_COUNTS["unif"])
    # The cell before the distribution is the group, even if it is a number.
    count = max(min_count, min(max_count, len(fields) - 1))
    if not min_count <= len(fields) <= count + 1 or not all(map(is_number, fields[:count])):
        raise InputError(
            f"expected a name, {min_count} numbers, and optionally a group and a distribution, "
            f"not '{' '.join(cells)}'."
        )
    spec = _build_spec(distribution, *map(_parse_number, fields[:count]))
    if len(fields) > count and fields[count] not in ("", "NA"):
        spec["group"] = fields[count]
    return spec


def _parse_number(cell: str) -> float:
    point, comma, unit = parse_cell(cell)
    if unit or ("," in cell and not isnan(point + comma)):
        raise InputError(
            f"'{cell}' is not clearly one number. Write it with a decimal point and nothing else."
        )
    return comma if isnan(point) else point


def _build_spec(distribution: str, first: float, second: float, *others: float) -> dict[str, Any]:
    """Return the variable keys for SALib's `distribution` with these parameters."""

    def build_keys(scipy_name: str, **parameters: float) -> dict[str, Any]:
        return {"distribution": {"name": scipy_name, **parameters}}

    match distribution:
        case "norm":
            return build_keys("norm", loc=first, scale=second)
        case "lognorm":
            if abs(first) > log(1e300):
                raise InputError(f"lognorm takes the mean of the logarithm, and {first:g} is too large.")
            return build_keys("lognorm", s=second, scale=exp(first))
        case "triang":
            # With two numbers, SALib takes the width from 0, and the peak as a fraction of it.
            low, high, peak = (first, second, others[0]) if others else (0.0, first, second)
            return build_keys("triang", c=peak, loc=low, scale=high - low)
        case "truncnorm":
            return {"range": [first, second]} | build_keys("norm", loc=others[0], scale=others[1])
        case "weibull":
            return build_keys("weibull_min", c=first, scale=second, loc=others[0] if others else 0.0)
        case "logunif":
            return {"range": [first, second], "log": True}
    return {"range": [first, second]}
