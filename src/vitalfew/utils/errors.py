"""The exceptions that users see, and the formatting that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input, or too little data. Commands exit with status 2."""


class RunError(RuntimeError):
    """Valid input whose execution failed. Commands exit with status 1."""


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Return 'a, b and c', or 'a, b and 3 more' if there are more than `max_items`."""
    words = [str(item) for item in items]
    if len(words) > max_items:
        words = [*words[: max_items - 1], f"{len(words) - max_items + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_count(count: int, noun: str) -> str:
    """Return '1 row' or '1,200 rows'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_unknown_name(kind: str, name: object, valid_names: Iterable[object]) -> str:
    """Return the message for a `name` that is not among `valid_names`, with the closest match."""
    names = {str(valid_name).casefold(): str(valid_name) for valid_name in valid_names}
    matches = get_close_matches(str(name).casefold(), names, n=1, cutoff=0.5)
    hint = f" Did you mean '{names[matches[0]]}'?" if matches else ""
    alternatives = f"Valid: {format_list(names.values(), 16)}." if names else f"No {kind} applies here."
    return f"Unknown {kind} '{name}'.{hint} {alternatives}"
