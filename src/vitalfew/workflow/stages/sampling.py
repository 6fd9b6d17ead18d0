"""The stages that draw a design of experiments, evaluate it, and evaluate the pairs that test a proposal."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset, concat_tables
from vitalfew.data.requests import Role
from vitalfew.data.strategy import Strategy
from vitalfew.designs.strategies import EarlyStopping, FixedDesign
from vitalfew.evaluation.loop import open_round_log, run_strategy
from vitalfew.selection.adaptive_screening import AdaptiveScreening
from vitalfew.selection.factor_fixing import propose_frozen_set, select_relevant_outputs
from vitalfew.selection.models import fit_models
from vitalfew.sensitivity.design import build_design
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.utils.errors import InputError
from vitalfew.workflow.cache_keys import (
    compute_confirmation_log_key,
    compute_longest_design_key,
    compute_screening_log_key,
)
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.results import ConfirmationResult, DesignResult, EvaluationsResult
from vitalfew.workflow.reuse import ReusePlan, resolve_reuse_plan
from vitalfew.workflow.screening_plan import ScreeningPlan, is_adaptive_screening
from vitalfew.workflow.stages.preprocessing import preprocess_evaluations
from vitalfew.workflow.stages.screening import build_paired_test


@dataclass(frozen=True)
class BatchSettings:
    # The default limit on batches before confirmation, and the variable count from which it applies.
    max_batches: int = 5
    min_variables: int = 5
    # The same for an external simulator, where each batch costs the user a round trip.
    max_external_batches: int = 3
    min_external_variables: int = 20
    # A larger design is evaluated in one batch, since a Gaussian process uses no more rows.
    max_adaptive_design_size: int = 2_400
    # Adaptive screening may leave confirmation this many more evaluations, relative to its own share.
    spare_fraction: float = 0.75


SETTINGS = BatchSettings()


def draw_design(context: StageContext) -> DesignResult:
    """Draw the technique's own design, or a Latin hypercube that extends the stored one."""
    study, plan = context.study, ScreeningPlan(context.study, context.space)
    if study.total and plan.budget > study.total:
        raise InputError(
            f"Screening alone needs {plan.budget:,} calls, more than optimize.total = {study.total:,}. Raise "
            "that, or use `vitalfew optimize`, which does not screen first."
        )
    size = len(context.space.varying) + 2 if plan.is_supersaturated else plan.design_size
    design = build_design(
        context.space, size, plan.technique.name, study.options, seed=study.seed, std=study.std
    )
    points = design.raw_points
    if not plan.technique.structured_design:
        points = _extend_stored_design(context, points[: plan.design_size])
    return DesignResult(points, design.layout, study.early_stop)


def _extend_stored_design(context: StageContext, points: pd.DataFrame) -> pd.DataFrame:
    """Replace the first `points` by the longest stored design, which another version may have drawn."""
    store, key = context.store, compute_longest_design_key(context.study)
    artifact = store.get_cache_entry(key)
    stored = points.iloc[:0]
    if artifact and store.is_intact(artifact):
        stored = context.space.cast_points(store.read_table(artifact)[0])
        points = pd.concat([stored, points.iloc[len(stored) :]], ignore_index=True).iloc[: len(points)]
    if len(points) > len(stored):
        store.put_cache_entry(key, store.put_table("design", DesignResult(points).to_table()))
    return points


def evaluate_design(context: StageContext) -> EvaluationsResult:
    """Evaluate the design, reusing stored and imported evaluations where they can replace its points."""
    design = context.design
    is_structured = design.layout is not None
    is_adaptive = is_adaptive_screening(context.study) and not is_structured
    log_key = None
    if design.is_early_stopping:
        log_key = context.lineage
    elif is_adaptive:
        log_key = compute_screening_log_key(context)

    # A strategy with logged batches has chosen its points, even if the design has more.
    may_reuse = not is_structured and not _has_logged_batches(context, log_key)
    confirmation_size = ScreeningPlan(context.study, context.space).confirmation_size
    reuse_plan = resolve_reuse_plan(context, design.table, confirmation_size, may_reuse=may_reuse)
    points, import_count = reuse_plan.points, len(reuse_plan.import_attempts)
    row_roles = asdict(reuse_plan.classification) if reuse_plan.classification else {}
    planned = EvaluationsResult(points, design.layout, **row_roles)
    tables = (
        [context.evaluator.replay_attempts(points[:import_count], reuse_plan.import_attempts)]
        if import_count
        else []
    )

    if is_adaptive and reuse_plan.classification:
        log_key = context.lineage
    strategy: Strategy
    if is_adaptive and (_has_logged_batches(context, log_key) or _can_adapt(context, reuse_plan, planned)):
        strategy = _build_adaptive_screening(context, reuse_plan, planned, confirmation_size)
    elif design.is_early_stopping:
        criterion = partial(_evaluate_stopping_criterion, context, planned, {})
        strategy = EarlyStopping(points, len(context.space.varying), criterion, planned.reused_count or 0)
    else:
        strategy, log_key = FixedDesign(points), None
    tables.append(
        run_strategy(
            context.evaluator,
            context.build_dataset,
            strategy,
            "Screening",
            len(points) - import_count,
            role=Role.DESIGN,
            initial=tables[0] if tables else None,
            log_key=log_key,
            monitor_failures=True,
            shuffle=is_structured,
        )
    )
    result = replace(
        planned, table=concat_tables([table for table in tables if len(table)]).reset_index(drop=True)
    )
    if isinstance(strategy, AdaptiveScreening) and strategy.perturbation_ids:
        result = _renumber_rows(result, np.add(strategy.perturbation_ids, import_count).tolist())
        result = replace(result, spare_count=len(points) - len(result.table))
    return result


def _renumber_rows(result: EvaluationsResult, perturbation_rows: list[int]) -> EvaluationsResult:
    """Map the row lists from the planned points to the table, which also has `perturbation_rows`."""
    positions = np.delete(np.arange(len(result.table)), perturbation_rows).tolist()

    def map_rows(rows: list[int] | None) -> list[int] | None:
        return None if rows is None else [positions[row] for row in rows if row < len(positions)]

    return replace(
        result,
        clustered_rows=map_rows(result.clustered_rows),
        oversampled_rows=map_rows(result.oversampled_rows),
        representative_rows=map_rows(result.representative_rows),
    )


def _has_logged_batches(context: StageContext, log_key: str | None) -> bool:
    return log_key is not None and bool(open_round_log(context.evaluator, log_key).rounds)


def _get_max_batches(context: StageContext) -> int:
    if context.study.rounds:
        return context.study.rounds
    if context.evaluator.spec.external:
        max_batches, min_variables = SETTINGS.max_external_batches, SETTINGS.min_external_variables
    else:
        max_batches, min_variables = SETTINGS.max_batches, SETTINGS.min_variables
    return max_batches if len(context.space.varying) >= min_variables else 1


def _can_adapt(context: StageContext, reuse_plan: ReusePlan, planned: EvaluationsResult) -> bool:
    """Return whether there are unevaluated points that perturbations could replace."""
    has_free_points = reuse_plan.evaluated_count < len(reuse_plan.points) <= SETTINGS.max_adaptive_design_size
    return has_free_points and _get_max_batches(context) > 1 and not planned.has_gaps


def _build_adaptive_screening(
    context: StageContext, reuse_plan: ReusePlan, planned: EvaluationsResult, confirmation_size: int
) -> AdaptiveScreening:
    study, points = context.study, reuse_plan.points
    spare_count = int(SETTINGS.spare_fraction * confirmation_size)
    if not reuse_plan.classification:
        # The points that are already evaluated come first.
        points = points.iloc[np.argsort(~context.evaluator.contains_points(points), kind="stable")]

    def preprocess_batches(dataset: Dataset) -> tuple[PreprocessedDataset, list[str]] | None:
        table = dataset.to_frame().reset_index(drop=True)
        try:
            preprocessed = preprocess_evaluations(context, replace(planned, table=table))
        except InputError:
            return None
        return preprocessed, select_relevant_outputs(preprocessed, study.selection, study.goal)

    return AdaptiveScreening(
        context.space,
        points,
        reuse_plan.evaluated_count,
        preprocess_batches,
        context.find_base_rows,
        study.selection.tolerance,
        _get_max_batches(context),
        context.evaluator.spec.workers or 1,
        reserved_base_count=confirmation_size + spare_count,
        extra_confirmation_budget=spare_count,
        seed=study.seed,
    )


def _evaluate_stopping_criterion(
    context: StageContext,
    planned: EvaluationsResult,
    cache: dict[int, tuple[Hashable, bool]],
    dataset: Dataset,
) -> tuple[Hashable, bool]:
    """Return the variables that `dataset` would fix, and whether it decides every variable.

    `cache` holds earlier answers by row count, which saves a second fit.
    """
    if len(dataset) not in cache:
        study, table = context.study, dataset.to_frame()
        try:
            preprocessed = preprocess_evaluations(context, replace(planned, table=table))
        except InputError:
            return None, False
        models = fit_models(preprocessed, specs=study.outputs)
        pair_count = ScreeningPlan(study, context.space).confirmation_size
        proposal = propose_frozen_set(
            preprocessed, models, study.selection, study, table, pair_count=pair_count
        )
        is_decided = all(decision != "undecided" for decision, _ in proposal.decisions.values())
        cache[len(dataset)] = tuple(proposal.frozen), is_decided
    return cache[len(dataset)]


def evaluate_pairs(context: StageContext) -> ConfirmationResult:
    """Test the proposal by repeating evaluations with its variables fixed."""
    proposal, paired_test = context.proposal, build_paired_test(context)
    budget = len(proposal.pair_rows) + len(proposal.replicate_rows)
    strategy: Strategy
    if proposal.has_points:
        strategy, initial = FixedDesign(proposal.table), None
    else:
        strategy, initial = paired_test, context.evaluations.table
    log_key = compute_confirmation_log_key(context) if budget else None
    table = run_strategy(
        context.evaluator,
        context.build_dataset,
        strategy,
        "Confirming",
        budget,
        role=Role.CONFIRMATION,
        initial=initial,
        log_key=log_key,
    )
    return ConfirmationResult(table, paired_test.state if paired_test.state.fallback_count else None)
