"""The "result" entry of a finished run's manifest, which `--json` prints."""

import numpy as np
import pandas as pd

from vitalfew.evaluation.imports import ImportRegistry
from vitalfew.report.findings import build_findings
from vitalfew.simulators.templates import WIDE_FIELD_WIDTH
from vitalfew.store.migrations import find_overlong_values
from vitalfew.study.schema import ATTEMPT_COLUMN, ERROR_COLUMN, STATUS_COLUMN
from vitalfew.utils.errors import format_count
from vitalfew.utils.records import Document
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.results import ParetoFrontResult, TableRowsResult


def build_result_document(context: StageContext) -> Document:
    """Return the results of the stages in `context` as JSON data."""
    scores = context.adjusted_scores
    document = build_findings(scores, context.error_ratio, context.selection, context.study.options)
    variables = context.study.variables
    if descriptions := {name: spec.description for name, spec in variables.items() if spec.description}:
        document["descriptions"] = descriptions
    if "prospects" in context.stages:
        document["prospects"] = context.identifiability.to_document()
    if isinstance(context.evaluations, TableRowsResult):
        document["read"] = context.evaluations.messages
        document["calls"] = {"new": 0, "reused": 0, "failed": scores.failed}
        return document

    table = context.collect_evaluations()
    document["calls"] = _count_evaluations(context, table)
    document["warnings"] += _build_evaluation_warnings(context, table)
    if "best" in context.stages:
        document["best"] = context.best.to_document()
    if "front" in context.stages:
        document["front"] = _list_front_points(context.front)
        document["along_front"] = context.front.variable_trends
    if "fit" in context.stages:
        document["fit"] = context.fit.to_document()
    return document


def _count_evaluations(context: StageContext, table: pd.DataFrame) -> dict[str, int]:
    """Count the rows of `table` by origin, and the check evaluations that are not among them."""
    evaluator = context.evaluator
    # A check evaluation that the result uses counts as a new evaluation.
    unused_checks = set(evaluator.check_keys)
    if unused_checks:
        unused_checks -= set(evaluator.resolve_cache_keys(table[table[ATTEMPT_COLUMN] > 0])[1])
    new_count = len(evaluator.evaluated_keys | evaluator.check_keys) - len(unused_checks)
    imported_count = int(table[ATTEMPT_COLUMN].isin(ImportRegistry(evaluator).get_file_attempts()).sum())
    counts = {
        "new": new_count,
        "reused": max(0, len(table) - new_count - imported_count),
        "failed": int((table[STATUS_COLUMN] != "ok").sum()),
    }
    if unused_checks:
        counts["checks"] = len(unused_checks)
    if evaluator.spec.earlier:
        counts["earlier"] = imported_count
    return counts


def _build_evaluation_warnings(context: StageContext, table: pd.DataFrame) -> list[str]:
    warnings = []
    error_counts = table.loc[table[STATUS_COLUMN] != "ok", ERROR_COLUMN].value_counts()
    if len(error_counts):
        warnings.append(
            f"{format_count(int(error_counts.iloc[0]), 'call')} failed with: "
            f"{error_counts.index[0].rstrip('.')}. "
            "`vitalfew failures` shows every failure, and `--retry-failed` tries them again."
        )
    if overlong_count := _count_overlong_rows(context, table):
        warnings.append(
            f"{format_count(overlong_count, 'call')} that version 0.1.0 made gave the program numbers "
            "of over "
            f"{WIDE_FIELD_WIDTH} characters, which CalculiX and other readers of fixed width cut short. "
            "`vitalfew verify --repeat 5` tells; if it finds drift, set a new blackbox.version."
        )
    return warnings


def _count_overlong_rows(context: StageContext, table: pd.DataFrame) -> int:
    """Count the rows of `table` that put a number wider than a fixed-width field into a template."""
    blackbox = context.environment.blackbox
    templates = blackbox.simulator.get_templates() if blackbox else ()
    unformatted_names = {name for template in templates for name in template.unformatted_names}
    is_overlong = np.zeros(len(table), bool)
    for variable in context.space:
        if variable.name in unformatted_names and not variable.is_discrete:
            values = table[variable.name].to_numpy()
            is_overlong |= find_overlong_values(values, variable.round_values(values), WIDE_FIELD_WIDTH)
    return int(is_overlong.sum())


def _list_front_points(front: ParetoFrontResult) -> list[Document]:
    points = front.table[front.input_names].astype(object).to_dict("records")
    outputs = front.table[front.output_names].astype(object)
    output_rows = outputs.where(outputs.notna(), None).to_dict("records")
    return [{"point": point, "outputs": row} for point, row in zip(points, output_rows, strict=True)]
