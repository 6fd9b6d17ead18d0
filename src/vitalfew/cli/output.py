"""Results go to standard output, and warnings to standard error."""

from argparse import Namespace
from typing import Any

from vitalfew.store.runs import format_json
from vitalfew.utils.progress import escape_control_characters, log_message


def print_result(arguments: Namespace, data: Any, text: str) -> None:
    """Print `data` as JSON if `--json` is set, and otherwise `text`. Then log the warnings in `data`."""
    print(format_json(data) if arguments.json else escape_control_characters(text), flush=True)
    for warning in data.get("warnings", ()) if isinstance(data, dict) else ():
        log_message(f"Warning: {warning}")
