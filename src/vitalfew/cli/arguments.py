"""Parsing of comma-separated lists and NAME=VALUE arguments."""

import re

from vitalfew.utils.errors import InputError


def split_at_commas(arguments: list[str]) -> list[str]:
    """Split at commas, except those in brackets, as in 'Cement (kg, dry)'."""
    names = [part for argument in arguments for part in re.split(r",(?![^(\[]*[)\]])", argument)]
    return [name.strip() for name in names if name.strip()]


def parse_assignments(arguments: list[str], flag: str) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument:
            raise InputError(f"{flag} takes NAME=VALUE, not '{argument}'.")
    return {key.strip(): value for key, _, value in (argument.partition("=") for argument in arguments)}
