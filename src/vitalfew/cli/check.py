"""`vitalfew check`."""

import shlex
import textwrap
from argparse import Namespace
from typing import Any

from vitalfew.cli.output import print_result
from vitalfew.report.sentences import describe_planned_calls
from vitalfew.report.terminal import format_table, wrap_paragraph
from vitalfew.utils.errors import RunError, format_count, format_list
from vitalfew.utils.formatting import format_named_values, format_value, sort_scalars_first
from vitalfew.utils.progress import format_duration
from vitalfew.workflow.config import RunConfig

MAX_SHOWN_FILE_LINES = 80
MAX_SHOWN_OUTPUTS = 30


def check_study(arguments: Namespace) -> None:
    config = RunConfig(arguments.study, arguments.store)
    from vitalfew.workflow.preflight import run_preflight_check

    result = run_preflight_check(config)
    units = {name: spec.unit for name, spec in (config.study.variables | config.study.outputs).items()}
    print_result(arguments, result, "\n\n".join(_format_sections(result, units)))
    if not result["ok"]:
        raise RunError(f"The call at the nominal point failed: {result['error']}")


def _format_sections(result: dict[str, Any], units: dict[str, str]) -> list[str]:
    if "read" in result:
        return [f"{result['name']} is valid, and needs no calls.", *map(wrap_paragraph, result["read"])]
    point = format_named_values(result["point"], units, 30)
    sections = [
        f"{result['name']} is valid: {format_count(result['variables'], 'variable')}, "
        f"scored by {result['technique']}.",
        wrap_paragraph(f"Nominal point: {point}."),
    ]
    for name, deck in result.get("decks", {}).items():
        lines = deck.splitlines()
        if len(lines) > MAX_SHOWN_FILE_LINES:
            lines[MAX_SHOWN_FILE_LINES:] = [f"... and {len(lines) - MAX_SHOWN_FILE_LINES:,} more lines"]
        sections.append(f"{name}:\n" + textwrap.indent("\n".join(lines), "  | "))
    if "command" in result:
        sections.append(f"Command: {shlex.join(result['command'])}")
    if result.get("outputs"):
        sections.append(_format_outputs(result["outputs"], result["matched"], units))
    if result.get("reads"):
        sections.append(wrap_paragraph(f"Seen to use: {format_list(result['reads'], 30)}."))
    if result.get("unused"):
        sections.append(
            wrap_paragraph(f"Also returned, but not listed in [outputs]: {format_list(result['unused'])}.")
        )
    if not result["ok"] and result["log"]:
        sections.append("The end of its log:\n" + textwrap.indent(result["log"].rstrip(), "  | "))
    return [*sections, wrap_paragraph(_describe_cost(result))]


def _format_outputs(values: dict[str, Any], sources: dict[str, str], units: dict[str, str]) -> str:
    """Return a table of the output `values`, with the text in `sources` that each was parsed from."""
    rows = []
    for name in sort_scalars_first(values, MAX_SHOWN_OUTPUTS)[:MAX_SHOWN_OUTPUTS]:
        text = "missing" if values[name] is None else format_value(values[name], units.get(name, ""))
        rows.append((name, text, sources.get(name, "")))
    return format_table(["output", "value", "found in" if sources else ""], rows)


def _describe_cost(result: dict[str, Any]) -> str:
    cost = result["cost"]
    text = "To screen only, `run` makes" if "total" in cost else "The study makes"
    text += f" at most {format_count(cost['budget'], 'call')}: {cost['design']:,} for the DOE"
    if cost["stored"]:
        text += f" ({cost['stored']:,} already stored)"
    text += f" and {cost['confirmation']} to confirm. "
    text += describe_planned_calls(cost["stored"], cost["earlier"], cost["new"], cost["confirmation"])
    if "total" in cost:
        text += f" `optimize` makes at most {format_count(cost['total'], 'call')} in all."
    if result["ok"] and "seconds" in result:
        qualifier = " when it was stored" if result["reused"] else ""
        text += f" This one took {format_duration(result['seconds'])}{qualifier}, so expect"
        text += f" about {format_duration(cost['seconds'])} with {format_count(cost['workers'], 'worker')}."
    return text
