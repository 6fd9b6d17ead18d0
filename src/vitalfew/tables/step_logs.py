"""Logs that list each run's settings, and then each result in a block of its own, as LTspice writes them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from vitalfew.tables.delimited import RowSource, open_text
from vitalfew.utils.errors import InputError, format_list

# The start of the line that holds one run's settings, and the title of a result's block.
_STEP_LINE = re.compile(r"\s*\.step\s+(?=\S+=)", re.IGNORECASE)
_TITLE = re.compile(r"\s*Measurement:\s*(\S+)\s*", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(\S+?)=(\S+)")
_NUMBERED_ROW = re.compile(r"\s*(\d+)\s+(\S+).*", re.DOTALL)
# An AC analysis gives a magnitude and a phase.
_POLAR = re.compile(r"\((\S+?)(?:dB)?,(\S+?)°?\)")
# The settings come after the simulator's messages, within this many lines.
MAX_PREAMBLE_LINES = 500


@dataclass(frozen=True)
class StepLog:
    # A header, and then one row a run, on the line that holds its settings.
    rows: RowSource
    header: int
    # By result, the expression that was measured.
    expressions: dict[str, str]


def read_step_log(path: Path, encoding: str | None) -> StepLog | None:
    """Return the runs in the log at `path`, or None if it is another kind of file."""
    with open_text(path, encoding) as lines:
        head = list(islice(lines, MAX_PREAMBLE_LINES))
        has_block = any(
            _TITLE.fullmatch(line) and next_line.split()[:1] == ["step"] for line, next_line in pairwise(head)
        )
        return _parse_log(chain(head, lines)) if has_block or any(map(_STEP_LINE.match, head)) else None


def _parse_log(lines: Iterator[str]) -> StepLog:
    runs: list[dict[str, str]] = []
    expressions: dict[str, str] = {}
    first_row, name = 0, None
    for row, line in enumerate(lines, 1):
        if _STEP_LINE.match(line):
            first_row = first_row or row
            runs.append(dict(_ASSIGNMENT.findall(line)))
        elif title := _TITLE.fullmatch(line):
            name = title[1]
            if name in expressions or any(name in run for run in runs):
                raise InputError(f"Row {row} has a second column named {name}. Rename that measurement.")
        elif not line.strip():
            continue
        elif name and name not in expressions:
            cells = line.strip().split("\t") if "\t" in line else line.split()
            expressions[name] = cells[1].strip() if len(cells) > 1 else name
        elif name and (step_match := _NUMBERED_ROW.fullmatch(line)):
            step = int(step_match[1])
            if not 1 <= step <= len(runs):
                raise InputError(
                    f"Row {row} has {name} for step {step}, but the log has {len(runs)} .step lines. "
                    "Keep those lines: they hold the inputs, and a step's number is not one."
                )
            if polar := _POLAR.fullmatch(step_match[2]):
                expressions[f"{name}_phase"] = f"{name}_phase"
                runs[step - 1] |= {name: polar[1], f"{name}_phase": polar[2]}
            else:
                runs[step - 1][name] = step_match[2]
        else:
            name = None
    names = list(dict.fromkeys(column for run in runs for column in run))
    if not expressions:
        raise InputError(
            f"It steps {format_list(names)}, but has no 'Measurement:' block. Add a .meas line for each "
            "output."
        )
    header = max(first_row - 1, 1)
    rows: list[list[str]] = [[] for _ in range(header - 1)]
    rows += [names, *([run.get(column, "") for column in names] for run in runs)]
    return StepLog(RowSource(iter(rows), row_count=len(runs), decimal_separator="."), header, expressions)
