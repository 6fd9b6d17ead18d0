"""Matching the names that users give to columns, regardless of case, spacing and unit."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from vitalfew.utils.errors import InputError, format_list, format_unknown_name

_LEGEND_ID = re.compile(r"^(P\d+) - ")
# What programs put before a name: Optuna's params_, Design-Expert's A:, a comment marker and Ansys's P1 -.
_PREFIX = re.compile(rf"^(params_|values_|user_attrs_|[A-Z]:|[%#]\s*)|{_LEGEND_ID.pattern}")
_ELEMENT_INDEX = re.compile(r"\[\d+\]$")


def fold_name(name: str) -> str:
    """Return `name` case-folded, with single spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _compact_name(name: str) -> str:
    return re.sub(r"[\s_]+", "", fold_name(name))


def strip_unit(name: str) -> str:
    """Return `name` case-folded, without spaces, underscores and a final unit in brackets."""
    return _compact_name(re.sub(r"\s*[(\[].*[)\]]\s*$", "", fold_name(name)))


def parse_legend_id(label: str) -> str | None:
    """Return P1 for the `label` 'P1 - width [mm]'."""
    match = _LEGEND_ID.match(label)
    return match[1] if match else None


def strip_legend_id(label: str) -> str:
    return _LEGEND_ID.sub("", label)


def format_duplicate_names(names: Iterable[str]) -> str:
    """Return a list of the nonempty `names` that occur more than once, or "" if there are none."""
    return format_list(repr(name) for name, count in Counter(filter(None, names)).items() if count > 1)


def _has_wildcard(name: str) -> bool:
    return "*" in name or "?" in name


def _build_predicates(query: str) -> list[Callable[[str], object]]:
    """Return the tests of whether a column's name matches `query`, the strictest first."""
    if _has_wildcard(query):
        # The brackets of fnmatch would not match the elements of a vector, y[0], y[1], ...
        pattern = re.escape(" ".join(query.split())).replace(r"\*", ".*").replace(r"\?", ".")
        return [query.__eq__, re.compile(pattern).fullmatch, re.compile(pattern, re.IGNORECASE).fullmatch]
    folded, compact = fold_name(query), _compact_name(query)
    return [
        query.__eq__,
        lambda name: fold_name(name) == folded,
        lambda name: _compact_name(name) == compact,
        lambda name: strip_unit(name) == compact,
        lambda name: compact in (_compact_name(unprefixed := _PREFIX.sub("", name)), strip_unit(unprefixed)),
        lambda name: compact == (parse_legend_id(name) or "?").casefold(),
        lambda name: compact in (f"%{_compact_name(name)}", f"%{strip_unit(name)}"),
    ]


def build_name_matcher(queries: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether a column's name matches any of `queries`."""
    predicates = [predicate for query in queries for predicate in _build_predicates(query)]
    return lambda name: bool(name) and any(predicate(name) for predicate in predicates)


def find_columns(
    queries: Iterable[str],
    columns: Collection[str],
    kind: str = "column",
    legend: Mapping[str, str] | None = None,
) -> list[str]:
    """Return the distinct `columns` that `queries` select, by name or by their label in `legend`.

    Only a wildcard or the name of a vector may select several. `kind` is the noun in error messages.
    """
    selected: list[str] = []
    labels = {name: label for name, label in (legend or {}).items() if name in columns}
    short_labels = {name: strip_legend_id(label) for name, label in labels.items()}
    for query in queries:
        if query in columns:
            selected.append(query)
            continue
        candidates = (
            [name for name, alias in aliases.items() if predicate(alias)]
            for aliases in ({name: name for name in columns}, labels, short_labels)
            for predicate in _build_predicates(query)
        )
        matches = next(filter(None, candidates), [])
        if not matches:
            raise InputError(format_unknown_name(kind, query, [*columns, *short_labels.values()]))
        if len(matches) > 1 and not (_has_wildcard(query) or all(map(_ELEMENT_INDEX.search, matches))):
            raise InputError(
                f"'{query}' could be {format_list(map(repr, matches))}. Write one of these names."
            )
        selected += matches
    return list(dict.fromkeys(selected))


def rename_to_expected[Cells](
    columns: Mapping[str, Cells], expected: Collection[str], resolve_name: Callable[[str], list[str]]
) -> dict[str, Cells]:
    """Return `columns`, with each that unambiguously matches an `expected` name under that name.

    `resolve_name` returns the variables that a header may refer to.
    """
    columns = {name.removeprefix("'"): column for name, column in columns.items()}
    for header in [header for header in columns if header not in expected]:
        if len(names := resolve_name(header)) == 1 and names[0] not in columns:
            columns[names[0]] = columns.pop(header)
    for name in (name for name in expected if name not in columns):
        is_match = build_name_matcher([name])
        matches = [header for header in columns if header not in expected and is_match(header)]
        if len(matches) == 1:
            columns[name] = columns.pop(matches[0])
    return columns
