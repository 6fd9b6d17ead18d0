"""The stage that renders the screening's part of the HTML report."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.scores import compute_weighted_scores
from vitalfew.report import screening_charts as figures
from vitalfew.report.findings import group_vector_outputs
from vitalfew.report.page import render_template
from vitalfew.report.sentences import select_shown_outputs
from vitalfew.sensitivity.correlations import compute_correlations
from vitalfew.study.schema import ERROR_COLUMN
from vitalfew.utils.errors import format_list
from vitalfew.utils.formatting import format_percent
from vitalfew.workflow.context import StageContext

# The variables of a Jinja template, by name.
type TemplateValues = dict[str, Any]

DECISION_ORDER = {"kept": 0, "undecided": 1, "frozen": 2}


@dataclass(frozen=True)
class ReportSettings:
    # The highest-scoring variables that get charts of their own.
    max_charted_variables: int = 4
    # The interactions that are listed for an output.
    max_interactions: int = 3
    min_interaction_strength: float = 0.01
    # The variables and the error messages that the section on failures shows.
    max_failure_variables: int = 6
    max_error_messages: int = 8


SETTINGS = ReportSettings()


def render_screening_report(context: StageContext) -> str:
    """Return the HTML of the selection, and of each output's scores and diagnostics."""
    scores, selection = context.adjusted_scores, context.selection
    series = group_vector_outputs(scores)
    output_names = select_shown_outputs({"scores": dict.fromkeys(scores.scores), "aggregate": series})
    sections = [
        _build_series_section(context, name, series[name])
        if name in series
        else _build_output_section(context, name)
        for name in output_names
    ]
    order = selection.decisions["decision"].map(DECISION_ORDER).argsort(kind="stable")
    return render_template(
        "findings.html",
        sections=sections,
        hidden=format_list((name for name in scores.scores if name not in output_names), 4),
        selection=selection,
        decisions=selection.decisions.iloc[order].to_dict("records"),
        failures=_build_failure_section(context),
        rules=context.study.require,
        remarks=_describe_variables(context),
        percent=format_percent,
    )


def _describe_variables(context: StageContext) -> dict[str, str]:
    """Return the description and the activation condition of each variable that has either."""
    descriptions = {}
    for name, spec in context.study.inputs.scalars.items():
        sentences = [spec.description] if spec.description else []
        if spec.when:
            sentences.append(f"Only when {spec.when}")
        if sentences:
            descriptions[name] = ". ".join(sentence.rstrip(".") for sentence in sentences)
    return descriptions


def _build_score_section(context: StageContext, title: str, table: pd.DataFrame) -> TemplateValues:
    """Return a section without charts. `table` has a row per label, with its score and interval."""
    table = table.sort_values("score", ascending=False, kind="stable")
    fixed_names = context.selection.frozen.keys()
    is_fixed = [set(context.space.group_members[label]) <= fixed_names for label in table.index]
    table = table.assign(name=table.index, decision=np.where(is_fixed, "frozen", ""))
    return {
        "title": title,
        "rows": table.to_dict("records"),
        "top": list(table.index[table["score"] > 0][: SETTINGS.max_charted_variables]),
        "widest": table[["score", "high"]].max(axis=None) or 1.0,
        "unexplained": np.nan,
        **dict.fromkeys(("series", "checks", "effects", "coefficients", "interactions"), ()),
    }


def _build_series_section(context: StageContext, name: str, element_names: list[str]) -> TemplateValues:
    scores = context.adjusted_scores
    aggregate = compute_weighted_scores(scores.indices[element_names], scores.variance[element_names])
    table = pd.DataFrame({"score": aggregate, "low": np.nan, "high": np.nan, "ratio": np.nan})
    section = _build_score_section(context, f"{name}, over all its points", table)
    return section | {
        "series": figures.build_series_chart(name, scores.scores[element_names], section["top"])
    }


def _build_output_section(context: StageContext, name: str) -> TemplateValues:
    scores, spec = context.adjusted_scores, context.study.outputs.get(name)
    title = f"{spec.transform}({name})" if spec and spec.transform else name
    columns = {"score": scores.scores, "low": scores.low, "high": scores.high, "ratio": context.error_ratio}
    table = pd.DataFrame({key: values[name] for key, values in columns.items()})
    model = next((model for model in context.models if name in model.outputs), None)
    if model is None:
        return _build_score_section(context, title, table)

    correlations = compute_correlations(context.prepared.output_datasets[name].without_failures)
    section = _build_score_section(context, title, table.join(correlations))
    output_figures = figures.OutputCharts(model, name, title, section["top"])
    curves, interactions = context.variability.table, scores.interactions
    is_strong = interactions["strength"] >= SETTINGS.min_interaction_strength
    strongest = interactions[is_strong & (interactions["output"] == name)].head(SETTINGS.max_interactions)
    complete_rows = table.dropna(subset=["score", "ratio"])
    return section | {
        "coefficients": list(correlations),
        "unexplained": np.fmax(
            min(model.unexplained_variance[output_figures.column], 1), scores.unexplained[name]
        ),
        "interactions": [
            "{first} with {second} ({strength:.2f})".format(**row) for row in strongest.to_dict("records")
        ],
        "checks": [
            output_figures.build_prediction_chart(),
            figures.build_error_ratio_chart(complete_rows["score"], complete_rows["ratio"]),
            figures.build_variability_chart(curves[curves["output"] == name]),
        ],
        "effects": output_figures.build_effect_charts(),
        "absent": [output_figures.build_prediction_chart(label) for label in section["top"]],
        "pairs": output_figures.build_scatter_charts(),
    }


def _build_failure_section(context: StageContext) -> TemplateValues | None:
    table, space = context.evaluations.table, context.space
    is_failed = context.build_dataset(table).outputs.isna().any(axis=1).to_numpy()
    if not is_failed.any():
        return None
    regions = [region for regions in context.prepared.failure_regions.values() for region in regions]
    labels = context.adjusted_scores.scores.max(axis=1).sort_values(ascending=False, kind="stable").index
    names = [region.variable for region in regions]
    names += [name for label in labels for name in space.group_members[label]]
    variables = [space[name] for name in dict.fromkeys(names) if not space[name].is_constant]
    variables = variables[: SETTINGS.max_failure_variables]
    axis_pairs = zip(variables[::2], [*variables[1::2], None], strict=False)
    error_counts = {}
    if context.study.blackbox:
        errors = table.loc[is_failed, ERROR_COLUMN].replace("", "a sentinel value")
        error_counts = errors.value_counts().head(SETTINGS.max_error_messages).to_dict()
    return {
        "failed": int(is_failed.sum()),
        "total": len(is_failed),
        "regions": list(
            dict.fromkeys(region.format_description(space[region.variable]) for region in regions)
        ),
        "charts": [figures.build_failure_chart(*axes, table, is_failed) for axes in axis_pairs],
        "errors": error_counts,
    }
