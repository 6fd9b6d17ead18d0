"""The points that a study needs next, found without running the simulator."""

from dataclasses import replace

import pandas as pd

from vitalfew.evaluation.evaluator import Evaluator, PendingEvaluationsError
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.graph import build_stages
from vitalfew.workflow.runner import run_cached_stage, run_stages
from vitalfew.workflow.validation import validate_config


def find_pending_points(config: RunConfig, *, screening_only: bool = False) -> tuple[Evaluator, pd.DataFrame]:
    """Run the stages of `config` until one lacks evaluations, and return the evaluator and those points.

    With `screening`, the study's [optimize] section adds no points.
    """
    validate_config(config)
    context = StageContext(
        replace(StageContext.from_config(config).environment, blackbox=None, retry_failed=False)
    )
    flow = "optimize" if config.study.optimize and not screening_only else "screen"
    stages = [stage for stage in build_stages(config.study, flow) if not stage.is_html]
    try:
        run_stages(context, stages, run_cached_stage)
    except PendingEvaluationsError as error:
        return context.evaluator, error.points
    return context.evaluator, pd.DataFrame(columns=list(config.study.inputs.simulator_names))
