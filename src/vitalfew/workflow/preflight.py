"""The preflight check of `vitalfew check`: one evaluation at the nominal point, and the cost of the study."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from vitalfew.problem.box import extract_point
from vitalfew.study.schema import ERROR_COLUMN
from vitalfew.utils.records import Document
from vitalfew.workflow.cache_keys import compute_longest_design_key, compute_stage_keys
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.execution import run_with_valid_cache
from vitalfew.workflow.graph import build_stages
from vitalfew.workflow.manifest import report_simulator_changes
from vitalfew.workflow.results import TableRowsResult
from vitalfew.workflow.reuse import ReusePlan, build_reuse_plan, load_imports, load_reuse_plan
from vitalfew.workflow.runner import (
    compute_stage,
    find_cached_artifact,
    run_cached_stage,
    run_stages,
    select_required_stages,
)
from vitalfew.workflow.screening_plan import ScreeningPlan
from vitalfew.workflow.validation import validate_config

MAX_LOG_CHARACTERS = 2_000


def run_preflight_check(config: RunConfig) -> Document:
    """Validate `config`, and return what `vitalfew check --json` prints."""
    validate_config(config)
    notices = report_simulator_changes(config) if config.blackbox else []
    report = run_with_valid_cache(config, _check_simulator if config.blackbox else _check_table, notices)
    return {"name": config.study.name, "ok": True} | report | {"notices": notices}


def _check_table(context: StageContext) -> Document:
    stages = select_required_stages(build_stages(context.study), "prepared", context.stages)
    context = run_stages(context, stages, compute_stage)
    assert isinstance(context.evaluations, TableRowsResult)
    return {"read": context.evaluations.messages, "warnings": context.prepared.warnings}


def _check_simulator(context: StageContext) -> Document:
    study, space, spec = context.study, context.space, context.evaluator.spec
    plan, worker_count = ScreeningPlan(study, space), spec.workers or 1
    reuse_plan = _preview_reuse_plan(context, plan)
    nominal_point = extract_point(
        space.add_derived_inputs(space.reset_inactive(pd.DataFrame([space.nominal]))), 0
    )
    cost: dict[str, float] = {
        "budget": plan.budget,
        "design": plan.design_size,
        "confirmation": plan.confirmation_size,
        "stored": reuse_plan.evaluated_count - reuse_plan.file_row_count,
        "earlier": reuse_plan.file_row_count,
        "new": reuse_plan.new_count,
        "workers": worker_count,
    }
    if study.total:
        cost["total"] = study.total
    report: Document = {
        "variables": len(space),
        "technique": plan.technique.name,
        "point": nominal_point,
        "cost": cost,
    }
    if not spec.external:
        report |= _evaluate_nominal_point(context)
        evaluation_count = study.total or reuse_plan.new_count + plan.confirmation_size
        cost["seconds"] = report["seconds"] * evaluation_count / worker_count
    return report


def _preview_reuse_plan(context: StageContext, plan: ScreeningPlan) -> ReusePlan:
    """Return the rows that a run would start from.

    A design may be huge, so it is drawn only if other evaluations could replace some of its points.
    """
    evaluator, is_structured = context.evaluator, bool(plan.technique.structured_design)
    design_count = _count_evaluated_design_points(context, plan)
    imports = [] if is_structured else load_imports(context)
    # The last item of a key is its replicate index.
    other_count = sum(not key[-1] for key in evaluator.journal.get_latest(evaluator.names)) - design_count
    is_count_exact = not (context.space.declarations.activation_conditions or evaluator.get_actual_keys())
    has_reusable_rows = other_count > 1 and design_count != plan.design_size and not is_structured
    if is_count_exact and not imports and not has_reusable_rows:
        return ReusePlan(pd.DataFrame(index=range(plan.design_size)), design_count)
    design_stage, evaluation_stage, *_ = build_stages(context.study)
    context = run_stages(context, [design_stage], run_cached_stage)
    context = replace(context, lineage=compute_stage_keys(context, evaluation_stage).lineage)
    design = context.design.table
    if recorded_plan := load_reuse_plan(context, design):
        return recorded_plan
    return build_reuse_plan(context, design, imports, may_reuse=not is_structured)[0]


def _count_evaluated_design_points(context: StageContext, plan: ScreeningPlan) -> int:
    """Return how many points of the stored design are in the journal, reading one column at a time."""
    store, space, evaluator = context.store, context.space, context.evaluator
    artifact = find_cached_artifact(context, build_stages(context.study)[0])
    if not (artifact or plan.technique.structured_design):
        artifact = store.get_cache_entry(compute_longest_design_key(context.study))
    evaluator.journal.load_new_records()
    evaluated_points = [key[:-1] for key in evaluator.journal.get_latest(evaluator.names) if not key[-1]]
    if not (artifact and evaluated_points and store.is_intact(artifact)):
        return 0
    file = pq.ParquetFile(store.get_path(artifact))
    size = min(plan.design_size, file.metadata.num_rows)
    variable_names = {
        simulator_name: name
        for name, simulator_name in space.declarations.simulator_names.items()
        if name in space.declarations.scalars
    }
    # Two points share a label while they agree in every column so far.
    labels = np.zeros(size + len(evaluated_points), int)
    for simulator_name, evaluated in zip(evaluator.names, zip(*evaluated_points, strict=True), strict=True):
        if (name := variable_names.get(simulator_name)) is None:
            continue
        design_values = file.read([name], use_threads=False).column(0)[:size].to_numpy()
        values = np.concatenate([design_values, pd.Series(evaluated).to_numpy()])
        codes = pd.factorize(space[name].to_coordinates(values) if space[name].choices else values)[0]
        labels = pd.factorize(labels * (len(labels) + 1) + codes)[0]
    return int(np.isin(labels[:size], labels[size:]).sum())


def _evaluate_nominal_point(context: StageContext) -> Document:
    study, evaluator, blackbox = context.study, context.evaluator, context.environment.blackbox
    assert blackbox
    # A successful evaluation is reused. A failed one is repeated, since the user is working on that failure.
    evaluator.retry_failed = True
    table = evaluator.evaluate(pd.DataFrame({name: [value] for name, value in context.space.nominal.items()}))
    (key,) = evaluator.resolve_cache_keys(table)[1]
    record = evaluator.journal.get_latest(evaluator.names)[key].record
    row, parsed = extract_point(table, 0), evaluator.reader.parse_record(record)
    outputs = {name: row[name] if pd.notna(row[name]) else None for name in context.get_output_names(table)}
    if any(value is not None for value in outputs.values()):
        evaluator.reader.check_names(record)
    report = {
        "ok": not row[ERROR_COLUMN],
        "error": row[ERROR_COLUMN],
        "outputs": outputs,
        "matched": parsed.sources,
        "seconds": record.seconds,
        "reused": key not in evaluator.evaluated_keys | evaluator.check_keys,
        "reads": sorted(evaluator.dependencies.read_states) if evaluator.dependencies else [],
        "unused": [name for name in parsed.values if study.primary_outputs and name not in study.outputs],
    }
    report |= blackbox.simulator.describe_request(evaluator.build_columns(table))
    log_text = "".join(evaluator.journal.read_text(record, name) or "" for name in ("stdout", "stderr"))
    return report | {"log": log_text[-MAX_LOG_CHARACTERS:]}
