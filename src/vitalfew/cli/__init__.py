"""The `vitalfew` command. Each command imports what it needs when it runs, so that all start quickly."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from vitalfew.cli.parser import build_parser
from vitalfew.utils.errors import InputError, RunError
from vitalfew.utils.progress import log_message


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return 0 on success, 2 for invalid input, or 1 for any other failure."""
    argv = sys.argv[1:] if argv is None else list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    parser = build_parser(argv[0] if argv else "")
    arguments = parser.parse_args(argv or ["--help"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = resolve_name(f"vitalfew.cli.{arguments.handler}")(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, RunError, OSError) as error:
        # An error with a run status, such as "waiting" for external calls, is a normal outcome.
        log_message(str(error) if hasattr(error, "status") else f"Error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        log_message("Interrupted. Every finished call is saved, and running again resumes.")
        return 1
    return status or 0
