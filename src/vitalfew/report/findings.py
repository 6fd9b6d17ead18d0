"""Scores and a verdict as JSON data, which `--json` prints and the other views are built from."""

import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vitalfew.data.scores import Scores, compute_weighted_scores
from vitalfew.problem.outputs import get_base_name
from vitalfew.selection.verdict import Selection
from vitalfew.sensitivity.registry import get_technique
from vitalfew.utils.errors import format_count


def _convert_to_mapping(table: pd.DataFrame | pd.Series) -> dict[str, Any]:
    """Return `table` by column and then by row, with None for NaN."""
    return table.astype(object).where(table.notna(), None).to_dict()


def build_findings(
    result: Scores,
    error_ratios: pd.DataFrame | None,
    selection: Selection | None,
    technique_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the JSON document of `result`. The index is named only if `technique_options` are given."""
    findings: dict[str, Any] = {"technique": result.technique, "reason": result.reason, "rows": result.rows}
    if technique_options is not None:
        findings["index_name"] = get_technique(result.technique).format_index_name(technique_options)
    findings |= {
        name: _convert_to_mapping(getattr(result, name))
        for name in ("scores", "indices", "std", "low", "high")
    }
    if result.p_values.notna().any(axis=None):
        findings["p_values"] = _convert_to_mapping(result.p_values)
    findings["unexplained"] = _convert_to_mapping(result.unexplained)
    findings["interactions"] = result.interactions.groupby("output").head(5).to_dict("records")
    findings["aggregate"] = {
        name: _convert_to_mapping(compute_weighted_scores(result.indices[points], result.variance[points]))
        for name, points in group_vector_outputs(result).items()
    }
    if error_ratios is not None:
        findings["error_ratio"] = _convert_to_mapping(error_ratios)
    if selection:
        findings |= selection.to_table()[1]
        findings["decisions"] = (
            selection.decisions.set_index("variable").drop(columns="value").to_dict("index")
        )
    return findings | {
        "warnings": merge_warnings(result.warnings + (selection.warnings if selection else []))
    }


def merge_warnings(warnings: list[str]) -> list[str]:
    """Merge the warnings about elements of one vector that differ only in their numbers into the first."""
    groups: dict[str, list[str]] = {}
    for warning in warnings:
        template = re.sub(r"\[\d+\]((, | and )\S+\[\d+\])*( and [\d,]+ more)?", "[]", warning)
        if template != warning:
            template = re.sub(r"(-?\d[\d.,e+-]*[ ()%]*(and |more)*)+", "#", template)
        groups.setdefault(template, []).append(warning)
    return [
        f"{first} Other points have {format_count(len(others), 'similar warning')}." if others else first
        for first, *others in groups.values()
    ]


def group_vector_outputs(result: Scores) -> dict[str, list[str]]:
    """Return the column names of each vector output."""
    vectors: dict[str, list[str]] = {}
    for name in result.scores:
        if name.removesuffix("]").rpartition("[")[2].isdigit() and name != get_base_name(name):
            vectors.setdefault(get_base_name(name), []).append(name)
    return vectors
