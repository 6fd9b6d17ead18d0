"""The stages that optimize: after a screening, or under `optimize.total` before it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitalfew.data.dataset import concat_tables
from vitalfew.data.requests import Role
from vitalfew.designs.constrained import fill_feasible_regions
from vitalfew.designs.hypercube import build_latin_hypercube
from vitalfew.evaluation.imports import IMPORT_SETTINGS, ImportRegistry
from vitalfew.evaluation.loop import get_logged_points, open_round_log, run_strategy
from vitalfew.optimize.interface import OptimizationProblem, get_fixed_values
from vitalfew.optimize.verification import VerifiedOptimizer
from vitalfew.problem.box import get_design_variable_names
from vitalfew.problem.space import Space
from vitalfew.report.sentences import describe_planned_calls
from vitalfew.utils.config import compute_default_budget
from vitalfew.utils.progress import log_message
from vitalfew.workflow.cache_keys import compute_longest_design_key, compute_optimization_log_key
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.results import EvaluationsResult, OptimizationRowsResult
from vitalfew.workflow.reuse import complete_design, is_import_rejected, load_imports
from vitalfew.workflow.screening_plan import ScreeningPlan


@dataclass(frozen=True)
class OptimizationStageSettings:
    # Of more stored evaluations than this, the optimizer receives the best half and the oldest half.
    max_reused_rows: int = 2_000
    # The size of the space-filling design against which an optimizer's coverage is measured.
    reference_rows_per_variable: int = 3
    min_reference_rows: int = 20
    # Covering this fraction of that design counts as full coverage.
    full_coverage_fraction: float = 0.8


SETTINGS = OptimizationStageSettings()


def run_optimizer(context: StageContext) -> OptimizationRowsResult:
    """Run the study's optimizer, starting from every stored and imported evaluation."""
    study, evaluator = context.study, context.evaluator
    assert study.optimize and study.goal
    fixed_by_screening = context.selection.frozen if context.has_design else {}
    fixed_by_user = get_fixed_values(context.space, study.selection.freeze, fixed_by_screening)
    log_key = compute_optimization_log_key(context, fixed_by_user)
    screening_rows = context.collect_evaluations() if context.has_design else None
    log = open_round_log(evaluator, log_key)
    resumed_points = get_logged_points(context.space, log)
    check_count = 0
    if study.total and not log.is_finished:
        check_count = _charge_check_evaluations(context, log_key, len(resumed_points))
    reused_rows = _load_reused_rows(context, screening_rows, resumed_points)
    budget = _compute_budget(context, resumed_points, check_count)

    initial_tables = [table for table in (screening_rows, reused_rows) if table is not None and len(table)]
    initial_count = sum(map(len, initial_tables))
    if budget > len(resumed_points):
        log_message(
            describe_planned_calls(
                initial_count + len(resumed_points), 0, budget - len(resumed_points), 0, "up to "
            )
        )
    initial = concat_tables(initial_tables) if initial_tables else None
    if initial is not None and (dataset := context.build_dataset(initial)).outputs.notna().all(axis=1).any():
        study.check_reductions(dataset.columns)
    worker_count = evaluator.spec.workers or (
        np.inf if evaluator.spec.scheduler and evaluator.dependencies else 1
    )
    problem = OptimizationProblem(
        study.goal,
        context.space,
        study.outputs,
        study.seed,
        fixed_by_user,
        fixed_by_screening,
        initial_count,
        worker_count,
        context.has_known_sentinels,
    )
    new_rows = run_strategy(
        evaluator,
        context.build_dataset,
        VerifiedOptimizer(study.optimize.optimizer, problem),
        "Optimizing",
        budget,
        role=Role.OPTIMIZATION,
        initial=initial,
        log_key=log_key,
        monitor_failures=not context.has_design,
        overlap_rounds=worker_count > 1,
    )
    table = concat_tables([table for table in (reused_rows, new_rows) if len(table)] or [new_rows])
    return OptimizationRowsResult(table.reset_index(drop=True), len(new_rows), max(budget - len(new_rows), 0))


def _charge_check_evaluations(context: StageContext, log_key: str, logged_count: int) -> int:
    """Return the number of check evaluations that count against `optimize.total`.

    Those are the ones made before the search began and before each increase of the total. The checks of a
    resumed run are extra, so that an interruption takes nothing from the search.
    """
    evaluator, total, metadata_name = context.evaluator, context.study.total, f"rounds/{log_key}-checks"
    assert total
    charged = evaluator.journal.read_metadata(metadata_name) or {"total": 0, "count": 0}
    if total > max(charged["total"], logged_count + charged["count"]):
        evaluator.ensure_validated()
        charged = {"total": total, "count": charged["count"] + len(evaluator.check_keys)}
        evaluator.journal.write_metadata(metadata_name, charged)
    return charged["count"]


def _compute_budget(context: StageContext, resumed_points: pd.DataFrame, check_count: int) -> int:
    """Return the optimizer's budget, which includes `resumed_points`.

    `optimize.total` also pays for this study's screening, its evaluation at the nominal point, the
    evaluations that validate imported files, and `check_count` check evaluations.
    """
    study, evaluator = context.study, context.evaluator
    assert study.optimize
    if not study.total:
        return study.optimize.budget or compute_default_budget(len(get_design_variable_names(context.space)))
    stored_points = _get_stored_points(context, [resumed_points])
    charged_count = check_count + max(
        len(IMPORT_SETTINGS.validation_quantiles) * len(context.import_hashes), len(evaluator.evaluated_keys)
    )
    if context.store.get_cache_entry(compute_longest_design_key(study)):
        charged_count += ScreeningPlan(study, context.space).budget
    (nominal_key,) = evaluator.resolve_cache_keys(pd.DataFrame([context.space.nominal]))[1]
    if nominal_key in evaluator.resolve_cache_keys(stored_points)[1]:
        charged_count += 1
    return max(study.total - min(len(stored_points), charged_count), 0)


def _get_stored_points(context: StageContext, excluded_tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return the journal's points that are in none of `excluded_tables`."""
    evaluator = context.evaluator
    points = evaluator.get_stored_points()
    excluded_keys = {
        key for table in excluded_tables if len(table) for key in evaluator.resolve_cache_keys(table)[1]
    }
    return points[
        np.array([key not in excluded_keys for key in evaluator.resolve_cache_keys(points)[1]], bool)
    ]


def _load_reused_rows(
    context: StageContext, screening_rows: pd.DataFrame | None, resumed_points: pd.DataFrame
) -> pd.DataFrame:
    """Return the imported and stored evaluations that belong neither to the screening nor to this search."""
    evaluator, registry = context.evaluator, ImportRegistry(context.evaluator)
    tables, excluded_tables = [], [resumed_points]
    if screening_rows is None:
        for imported in load_imports(context):
            if not is_import_rejected(registry, imported):
                attempts = [registry.store_import(imported)] * len(imported.points)
                tables.append(evaluator.replay_attempts(imported.points, attempts))
    else:
        excluded_tables.append(screening_rows)
    tables.append(evaluator.get_finished(_get_stored_points(context, excluded_tables)))
    table = concat_tables([table for table in tables if len(table)] or tables).reset_index(drop=True)
    if len(table) <= SETTINGS.max_reused_rows:
        return table
    assert context.study.goal
    half_count = SETTINGS.max_reused_rows // 2
    best_rows = context.study.goal.evaluate(context.build_dataset(table).columns).rank_rows()[:half_count]
    return table.iloc[np.union1d(best_rows, np.arange(half_count))]


def convert_to_screening_rows(context: StageContext) -> EvaluationsResult:
    """Use the optimizer's evaluations as the rows to screen."""
    table, evaluation_count = context.optimization.table, context.optimization.evaluation_count
    return measure_coverage(context.space, table, evaluation_count)


def measure_coverage(space: Space, points: pd.DataFrame, evaluation_count: int) -> EvaluationsResult:
    """Return `points` with their clusters and coverage. The last `evaluation_count` are an optimizer's."""
    variable_count = len(space.varying)
    size = max(SETTINGS.reference_rows_per_variable * variable_count, SETTINGS.min_reference_rows)
    reference = fill_feasible_regions(
        space, space.unit_to_points(build_latin_hypercube(variable_count, size, 0)), 0
    )
    uncovered_rows, classification = complete_design(
        space, reference, np.zeros(size, bool), space.cast_points(points)
    )
    coverage_fraction = min(1.0, (1 - len(uncovered_rows) / size) / SETTINGS.full_coverage_fraction)
    # Without full coverage the first rows are the only data on most variables, however clustered they are.
    first_row = 0 if coverage_fraction == 1 else len(points) - evaluation_count + size
    clustered_rows = [row for row in classification.clustered_rows if first_row <= row < len(points)]
    return EvaluationsResult(points, clustered_rows=clustered_rows, coverage_fraction=coverage_fraction)
