"""The stages after an optimization: its front or fit, its best design point, and its part of the report.

`GOAL_PRESENTATIONS` selects what each kind of goal shows. `optimize.result` computes it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from vitalfew.data.sentinels import mask_sentinels
from vitalfew.optimize.dispatch import build_result
from vitalfew.optimize.interface import get_fixed_values
from vitalfew.optimize.result import OptimizationResult
from vitalfew.problem.box import extract_point
from vitalfew.problem.goal_values import GoalValues
from vitalfew.problem.objectives import MAX_OBJECTIVES, GoalKind
from vitalfew.problem.pareto import compute_hypervolume_history
from vitalfew.report.chart import Chart
from vitalfew.report.optimization_charts import (
    build_calibration_charts,
    build_front_charts,
    build_hypervolume_chart,
    build_parallel_coordinates,
    build_progress_chart,
)
from vitalfew.report.page import render_template
from vitalfew.report.sentences import MAX_SHOWN_OUTPUTS, build_fit_headline
from vitalfew.store.store import StoredTable
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import RunError, format_count
from vitalfew.utils.formatting import format_named_values, format_value
from vitalfew.utils.records import Document
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.results import BestDesignResult, CalibrationResult, ParetoFrontResult, TableResult

# The order of the variables' axes in the parallel coordinates, by their trend along the front.
TREND_ORDER = {"moves": 0, "same": 1, "unsettled": 2}


def analyze_goal(context: StageContext) -> TableResult:
    """Compute the Pareto front, or the calibration's residuals, intervals and identifiability."""
    result = _load_optimization_result(context)
    analysis_type = GOAL_PRESENTATIONS[result.goal.kind].analysis_type
    assert result.analysis
    return analysis_type.from_table(*result.analysis)


def find_best_design(context: StageContext) -> BestDesignResult:
    """Select the best design point, and find its active bounds and constraints."""
    result, rows = _load_optimization_result(context), context.optimization
    stage_name = GOAL_PRESENTATIONS[result.goal.kind].analysis_stage
    analysis = context.read_artifact(stage_name) if stage_name else None
    return build_best_design(result, rows.evaluation_count, rows.remaining_budget, analysis)


def build_best_design(
    result: OptimizationResult, evaluation_count: int, remaining_budget: int, analysis: StoredTable | None
) -> BestDesignResult:
    """Return the best design point of `result`, whose last `evaluation_count` rows are the optimizer's.

    `analysis` is `result.analysis`, or the artifact that stores it.
    """
    document = result.describe_best(evaluation_count, remaining_budget)
    table = pd.DataFrame(document["binding"], columns=["constraint", "gain"])
    best = BestDesignResult.from_document(document, table=table, headline="")
    return replace(
        best, headline=GOAL_PRESENTATIONS[result.goal.kind].format_headline(best, result, analysis)
    )


def render_optimization_report(context: StageContext) -> str:
    """Return the HTML of the best design point, with the optimization's progress, front or fit."""
    result = _load_optimization_result(context)
    return GOAL_PRESENTATIONS[result.goal.kind].render_html(context, result)


def _load_optimization_result(context: StageContext) -> OptimizationResult:
    study = context.study
    assert study.goal
    fixed_by_screening = context.selection.frozen if context.has_design else {}
    fixed_values = get_fixed_values(context.space, study.selection.freeze, fixed_by_screening)
    dataset = context.build_dataset(context.collect_evaluations()).drop_superseded()
    dataset = mask_sentinels(dataset, placeholders_only=context.has_known_sentinels)
    result = build_result(study.goal, context.space, study.outputs, fixed_values, dataset)
    if not result.goal_values.is_finite.any():
        raise RunError(
            "No call gave a value for the objective and every constraint, so there is no best design."
        )
    return result


# Headlines.


def _format_objective_headline(
    best: BestDesignResult, result: OptimizationResult, analysis: StoredTable | None
) -> str:
    name, is_noisy = result.goal.objective.name, best.noise_std is not None
    format_objective = partial(format_value, unit=(best.units or {}).get(name, ""))
    subject = "Best design"
    if not best.is_feasible:
        subject = f"No design {'surely met' if is_noisy else 'met'} the constraints. The nearest"
    text = f"{subject}: {name} = {format_objective(best.objective)}"
    if is_noisy:
        low, high = map(format_objective, (best.lower_bound, best.upper_bound))
        text += f" ({low} to {high}, with 95% confidence)"
    if np.isfinite(result.nominal_objective):
        text += f", against {format_objective(result.nominal_objective)} at the nominal point"
    if is_noisy:
        source = "a model of the calls"
        if best.replicate_count and best.replicate_count > 1:
            source = f"{format_count(best.replicate_count, 'call')} there"
        text += f". The black box is noisy, so this is judged by {source}"
    return f"{text}."


def _format_front_headline(
    best: BestDesignResult, result: OptimizationResult, analysis: StoredTable | None
) -> str:
    assert analysis and best.objectives
    front_size, is_noisy = len(analysis[0]), best.noise_std is not None
    values = format_named_values(best.objectives, best.units or {}, MAX_OBJECTIVES)
    if not front_size:
        verb = "surely met" if is_noisy else "met"
        return f"No design {verb} the constraints, so there is no front. The nearest: {values}."
    text = f"The front has {format_count(front_size, 'design')}. At its knee: {values}."
    return f"{text} The black box is noisy, so these are the models' estimates." if is_noisy else text


def _format_fit_headline(
    best: BestDesignResult, result: OptimizationResult, analysis: StoredTable | None
) -> str:
    assert analysis
    return build_fit_headline(analysis[1], is_feasible=best.is_feasible)


# Parts of the report.


def _evaluate_all_rows(result: OptimizationResult) -> tuple[GoalValues, Vector, Vector]:
    """Return every row's goal values, a mask of the feasible rows, and of those that may be the best.

    An imported row, or one at other conditions, is drawn but is never the best so far.
    """
    values = result.goal.evaluate(result.dataset.columns)
    is_feasible = values.is_finite & values.is_feasible
    return values, is_feasible, is_feasible & result.goal_values.is_finite


def _build_shared_variables(context: StageContext) -> Document:
    """Return the variables that each of the three templates uses."""
    space, specs = context.space, context.study.variables
    nominal_point = extract_point(space.add_derived_inputs(pd.DataFrame([space.nominal])), 0)
    inputs = [
        {"name": name, "nominal": value, "unit": (specs.get(name) or specs[name.partition("[")[0]]).unit}
        for name, value in nominal_point.items()
    ]
    fit = context.fit.to_document() if "fit" in context.stages else None
    return {"best": context.best.to_document(), "inputs": inputs, "fit": fit}


def _draw_progress(context: StageContext, result: OptimizationResult, *, prefers_log_scale: bool) -> Chart:
    objective = result.goal.objective
    values, is_feasible, is_candidate = _evaluate_all_rows(result)
    best_costs = np.fmin.accumulate(np.where(is_candidate, values.cost, np.nan))
    return build_progress_chart(
        objective.name,
        objective.sign * values.cost,
        is_feasible,
        objective.sign * best_costs,
        len(result.dataset) - context.optimization.evaluation_count,
        log=prefers_log_scale and bool((values.cost[values.is_finite] > 0).all()),
    )


def _render_progress(context: StageContext, result: OptimizationResult) -> str:
    chart = _draw_progress(context, result, prefers_log_scale=False)
    return render_template("progress.html", chart=chart, **_build_shared_variables(context))


def _render_fit(context: StageContext, result: OptimizationResult) -> str:
    chart = _draw_progress(context, result, prefers_log_scale=True)
    charts = build_calibration_charts(context.fit.table, MAX_SHOWN_OUTPUTS)
    return render_template("fit.html", charts=charts, chart=chart, **_build_shared_variables(context))


def _render_front(context: StageContext, result: OptimizationResult) -> str:
    front, objectives = context.front, result.goal.objectives
    values, is_feasible, is_candidate = _evaluate_all_rows(result)
    names = [objective.name for objective in objectives]
    objective_values = values.costs * [objective.sign for objective in objectives]
    charts = build_front_charts(names, objective_values, is_feasible, front.table, front.knee_row)
    parallel_chart = None
    if front.knee_row is not None:
        if is_candidate.any():
            charts.append(build_hypervolume_chart(compute_hypervolume_history(values.costs, is_candidate)))
        trends = front.variable_trends
        variables = [
            context.space[name] for name in sorted(trends, key=lambda name: TREND_ORDER[trends[name]["role"]])
        ]
        parallel_chart = build_parallel_coordinates(front.table, names, variables, front.knee_row)
    return render_template(
        "front.html",
        charts=charts,
        parallel=parallel_chart,
        roles=front.variable_trends,
        objectives=names,
        table=front.table,
        **_build_shared_variables(context),
    )


@dataclass(frozen=True)
class GoalPresentation:
    format_headline: Callable[[BestDesignResult, OptimizationResult, StoredTable | None], str]
    render_html: Callable[[StageContext, OptimizationResult], str]
    # The stage that stores `OptimizationResult.analysis`, if the goal has one, and the type of its result.
    analysis_stage: str | None = None
    analysis_type: type[TableResult] = TableResult


GOAL_PRESENTATIONS = {
    GoalKind.SINGLE_OBJECTIVE: GoalPresentation(_format_objective_headline, _render_progress),
    GoalKind.MULTI_OBJECTIVE: GoalPresentation(
        _format_front_headline, _render_front, "front", ParetoFrontResult
    ),
    GoalKind.CALIBRATION: GoalPresentation(_format_fit_headline, _render_fit, "fit", CalibrationResult),
}
