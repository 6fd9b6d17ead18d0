"""The registry's techniques and options as Markdown tables, for `--help` and the manual."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from vitalfew.sensitivity.registry import list_techniques
from vitalfew.sensitivity.technique import Technique

TECHNIQUE_HEADER = (
    "Technique",
    "What it is",
    "Input",
    "Minimum rows",
    "A failed call invalidates",
    "Categories",
    "Groups",
)
OPTION_HEADER = ("Technique", "Option", "Values (default first)", "Meaning")


def format_technique_table() -> str:
    """Return two Markdown tables: the techniques, and their options."""
    techniques = list_techniques()
    option_rows = [
        (f"`{technique.name}`", f"`{name}`", _format_option_values(field), field.description or "")
        for technique in techniques
        for name, field in technique.options.model_fields.items()
    ]
    technique_table = _format_markdown(TECHNIQUE_HEADER, map(_build_technique_row, techniques))
    return f"{technique_table}\n\n{_format_markdown(OPTION_HEADER, option_rows)}"


def _build_technique_row(technique: Technique) -> tuple[str, ...]:
    return (
        f"`{technique.name}`",
        technique.summary,
        "its own design" if technique.structured_design else "any rows",
        technique.min_rows_text,
        technique.failure_effect,
        technique.categories,
        "as one" if technique.is_joint else "summed",
    )


def _format_option_values(field: FieldInfo) -> str:
    if field.annotation is bool:
        return "true, false" if field.default else "false, true"
    if get_origin(field.annotation) is Literal:
        return ", ".join(map(str, dict.fromkeys([field.default, *get_args(field.annotation)])))
    default = "automatic" if field.default is None else str(field.default)
    bounds = [f"from {constraint.ge:,}" for constraint in field.metadata if hasattr(constraint, "ge")]
    bounds += [f"to {constraint.le:,}" for constraint in field.metadata if hasattr(constraint, "le")]
    return f"{default}; {' '.join(bounds)}" if bounds else default


def _format_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header_line, *row_lines = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([header_line, "|" + "---|" * len(header), *row_lines])
