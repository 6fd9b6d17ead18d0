"""Discovery and selection of techniques. Validation, errors, `--help` and the manual all use their records.

`classic` selects as in DATADVANCE (2013), "MACROS Generic Tool for Important Variable Extraction", the user
manual of GTIVE, by the numbers of inputs (p) and of rows or calls (K).
"""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from vitalfew.problem.space import Space
from vitalfew.sensitivity import techniques as techniques_package
from vitalfew.sensitivity.technique import ClassicCase, Technique
from vitalfew.utils.errors import InputError, format_list, format_unknown_name

# These names select among the techniques.
AUTO = "auto"
CLASSIC = "classic"
# The limits between the cases of `classic`.
MAX_SMALL_TABLE_INPUTS = 10
MIN_MEDIUM_TABLE_ROWS = 300
MAX_MEDIUM_TABLE_ROWS = 500


def list_technique_names() -> list[str]:
    """Return the sorted names of the modules in `techniques`, without importing them."""
    return _list_modules(*techniques_package.__path__)


def get_technique(name: str) -> Technique:
    if name not in list_technique_names():
        raise InputError(format_unknown_name("technique", name, [AUTO, CLASSIC, *list_technique_names()]))
    return import_module(f"{techniques_package.__name__}.{name}").TECHNIQUE


def list_techniques() -> list[Technique]:
    """Return the default, then those for any table, then those with a structured design, each by name."""
    return sorted(
        _iterate_techniques(),
        key=lambda technique: (not technique.is_default, technique.structured_design is not None),
    )


def list_table_techniques() -> list[str]:
    """Return the names of the techniques that need no structured design."""
    return [technique.name for technique in list_techniques() if technique.structured_design is None]


def get_default_technique() -> Technique:
    return next(technique for technique in _iterate_techniques() if technique.is_default)


def select_technique(
    name: str, input_count: int, row_count: int, *, is_black_box: bool
) -> tuple[Technique, str]:
    """Return the technique that `name` selects for this many inputs and rows or calls, and the reason."""
    if name == AUTO:
        return (
            get_default_technique(),
            "the default: the most accurate for each call, and it sees interactions",
        )
    if name == CLASSIC:
        case, description = _find_classic_case(input_count, row_count, is_black_box)
        technique = next(technique for technique in _iterate_techniques() if technique.classic_case == case)
        return technique, f"the classic choice for {description}"
    return get_technique(name), "asked for by name"


def check_categories(technique: Technique, space: Space) -> None:
    """Raise `InputError` if `space` has a variable with over two choices that `technique` cannot score."""
    categorical = [variable.name for variable in space if len(variable.choices or ()) > 2]
    if categorical and technique.categories == "refused":
        alternatives = [other.name for other in list_techniques() if other.categories == "scored"]
        raise InputError(
            f"{technique.name} cannot score the categorical {format_list(categorical)}. "
            f"These can: {format_list(alternatives, 16)}."
        )


@cache
def _list_modules(*directories: str) -> list[str]:
    return sorted(module.name for module in iter_modules(directories))


def _iterate_techniques() -> Iterator[Technique]:
    """Import the techniques lazily, so that a search stops importing at its match."""
    return map(get_technique, list_technique_names())


def _find_classic_case(input_count: int, row_count: int, is_black_box: bool) -> tuple[ClassicCase, str]:
    """Return the case of the GTIVE manual, and its description."""
    if is_black_box:
        threshold = 4 * (72 * input_count + 1)
        if row_count < threshold:
            return "few calls", f"a black box with fewer than 4(72p + 1) = {threshold:,} calls"
        return "many calls", f"a black box with at least 4(72p + 1) = {threshold:,} calls"
    if input_count <= MAX_SMALL_TABLE_INPUTS and row_count < MIN_MEDIUM_TABLE_ROWS:
        threshold = 2 * (2 * input_count + 3)
        table = f"a small table (up to {MAX_SMALL_TABLE_INPUTS} inputs, under {MIN_MEDIUM_TABLE_ROWS} rows)"
        if row_count < threshold:
            return "tiny table", f"{table} with fewer than 2(2p + 3) = {threshold} rows"
        return "small table", f"{table} with at least 2(2p + 3) = {threshold} rows"
    if row_count <= MAX_MEDIUM_TABLE_ROWS:
        return "medium table", (
            f"a table of up to {MAX_MEDIUM_TABLE_ROWS} rows that has over {MAX_SMALL_TABLE_INPUTS} inputs or "
            f"at least {MIN_MEDIUM_TABLE_ROWS} rows"
        )
    return "large table", f"a table of over {MAX_MEDIUM_TABLE_ROWS} rows"
