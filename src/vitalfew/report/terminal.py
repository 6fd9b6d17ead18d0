"""Results as text. Plain strings only, so that users' names are never read as markup."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from vitalfew.report.sentences import (
    describe_best_design,
    describe_call_counts,
    describe_front_trends,
    describe_identifiability,
    describe_selection_change,
    format_interval,
    format_score_heading,
    select_shown_outputs,
    sort_by_score,
)
from vitalfew.utils.errors import format_list
from vitalfew.utils.formatting import format_named_values, format_value
from vitalfew.utils.progress import escape_control_characters

BAR_WIDTH = 20
MAX_SHOWN_VARIABLES = 25
MIN_SHOWN_INTERACTION = 0.02


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Sequence[int] = ()
) -> str:
    """Return `rows` as aligned columns. Those whose indices are in `right_aligned` are right-aligned."""
    cells = [
        [escape_control_characters(" ".join(str(cell).split())) for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        (
            cell.rjust(width) if i in right_aligned else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    )
    return "\n".join(("  " + "  ".join(row)).rstrip() for row in aligned)


def wrap_paragraph(text: str) -> str:
    width = min(shutil.get_terminal_size((110, 0)).columns, 110)
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


def _format_score(score: float | None) -> str:
    """Return `score` with a bar of that length, or "-" for a variable that was not scored."""
    if score is None:
        return "-"
    full_blocks, eighths = divmod(round(score * BAR_WIDTH * 8), 8)
    return f"{score:.3f} " + "█" * full_blocks + " ▏▎▍▌▋▊▉"[eighths].strip()


def format_findings(findings: dict[str, Any]) -> str:
    """Return the terminal's view of `findings`: the verdict, and then each output's scores."""
    sections = [wrap_paragraph(findings["headline"])] if "headline" in findings else []
    if findings.get("best"):
        sections.insert(0, _format_best_design(findings))
    if "prospects" in findings:
        sections.append(
            wrap_paragraph(" ".join(describe_identifiability(findings["prospects"], fitted=False)))
        )
    if findings.get("changed"):
        sections.append(wrap_paragraph(describe_selection_change(findings["changed"])))
    shown_outputs = select_shown_outputs(findings)
    sections += [_format_scores(findings, output, scores) for output, scores in shown_outputs.items()]
    if hidden_outputs := [name for name in findings["scores"] if name not in shown_outputs]:
        sections.append(wrap_paragraph(f"--json has the scores of {format_list(hidden_outputs, 4)}."))
    if findings.get("frozen"):
        frozen_values = format_named_values(findings["frozen"], _get_units(findings), MAX_SHOWN_VARIABLES)
        sections.append(wrap_paragraph(f"Frozen: {frozen_values}."))
    return "\n\n".join([*sections, _format_footer(findings)])


def _format_footer(findings: dict[str, Any]) -> str:
    lines = [wrap_paragraph(note) for note in findings.get("read", ()) if note not in findings["warnings"]]
    lines.append(wrap_paragraph(f"Technique: {findings['technique']} ({findings['reason'].rstrip('.')})."))
    if "run" in findings:
        calls = "" if "read" in findings else f", {describe_call_counts(findings['calls'])}"
        lines += [f"Run {findings['run']}{calls}.", f"Report: {findings['report']}"]
        if "front_csv" in findings:
            lines.append(f"Front: {findings['front_csv']}")
    return "\n".join(lines)


def _format_scores(findings: dict[str, Any], output: str, scores: dict[str, float | None]) -> str:
    def format_column(quantity: str, format_spec: str) -> list[str]:
        values = findings.get(quantity, {}).get(output, {})
        return ["" if values.get(name) is None else format(values[name], format_spec) for name in names]

    names = sort_by_score(scores)[:MAX_SHOWN_VARIABLES]
    columns = {
        "variable": names,
        format_score_heading(findings): [_format_score(scores[name]) for name in names],
        "95% interval": [
            f"{low} to {high}" if low else ""
            for low, high in zip(format_column("low", ".3f"), format_column("high", ".3f"), strict=True)
        ],
        "p-value": format_column("p_values", ".2g"),
        "error ratio": format_column("error_ratio", ".2f"),
        "decision": [findings.get("decisions", {}).get(name, {}).get("decision", "") for name in names],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    numeric_indices = [i for i, title in enumerate(columns) if title in ("p-value", "error ratio")]
    title = f"{output}, over all its points" if output in findings["aggregate"] else output
    if (unexplained := findings["unexplained"].get(output)) is not None:
        title += f" (cross-validation leaves {unexplained:.1%} of its variance unexplained)"
    lines = [title, format_table(list(columns), zip(*columns.values(), strict=True), numeric_indices)]
    if hidden_names := sort_by_score(scores)[MAX_SHOWN_VARIABLES:]:
        hidden_total = sum(scores[name] or 0 for name in hidden_names)
        lines.append(f"  and {len(hidden_names)} more, with {hidden_total:.3f} between them")
    interactions = [
        "{first} with {second} {strength:.2f}".format(**interaction)
        for interaction in findings["interactions"]
        if interaction["output"] == output and interaction["strength"] >= MIN_SHOWN_INTERACTION
    ]
    if interactions:
        lines.append(f"  Interactions: {', '.join(interactions)}")
    return "\n".join(lines)


def _get_units(findings: dict[str, Any]) -> dict[str, str]:
    return {name: decision["unit"] for name, decision in findings["decisions"].items()}


def _format_best_design(findings: dict[str, Any]) -> str:
    best, fit = findings["best"], findings.get("fit")
    units = _get_units(findings)
    header = ["variable", "value"]
    rows = [[name, format_value(value, units.get(name, ""))] for name, value in best["point"].items()]
    outputs = format_named_values(best["outputs"], best.get("units", {}), 12)
    sentences = [f"{best['headline']} It gives {outputs}.", *describe_best_design(best)]
    if fit:
        sentences[:1] = [best["headline"], *describe_identifiability(fit, fitted=True)]
        header, rows = [*header, "95% interval"], [[*row, format_interval(fit, row[0])] for row in rows]
    if findings.get("front"):
        sentences[:1] = [best["headline"], *describe_front_trends(findings["along_front"])]
        header[1] = "at the knee"
    return "\n".join([*map(wrap_paragraph, sentences), format_table(header, rows)])
