"""A run's failed evaluations, with their logs and the regions in which they cluster."""

from typing import Any

import numpy as np

from vitalfew.problem.box import extract_point
from vitalfew.sensitivity.failure_regions import find_failure_regions
from vitalfew.study.schema import ATTEMPT_COLUMN, ERROR_COLUMN, STATUS_COLUMN
from vitalfew.utils.errors import InputError
from vitalfew.workflow.run import Run

MAX_LISTED_FAILURES = 1_000
MAX_LOG_CHARACTERS = 4_000


def list_failures(run: Run) -> dict[str, Any]:
    """Return what `vitalfew failures --json` prints for `run`."""
    context = run.context
    if not context.study.blackbox:
        raise InputError(
            f"Run {run.id} screened a table, so it made no calls. `vitalfew show` lists what was left out."
        )
    evaluator, space = context.evaluator, context.space
    evaluator.journal.load_new_records()
    if "evaluations" in context.stages:
        table = context.collect_evaluations()
    else:
        # The run stopped early, so its evaluations are those of its points that the journal has.
        points = run.table("design") if "design" in context.stages else evaluator.get_stored_points()
        if not len(table := evaluator.get_finished(points).reset_index(drop=True)):
            raise InputError(f"Run {run.id} ended before it made any call.")
    is_failed = (table[STATUS_COLUMN] != "ok").to_numpy()
    coordinates = np.column_stack([variable.to_coordinates(table[variable.name]) for variable in space])
    regions = find_failure_regions(space, coordinates, is_failed) if len(table) else []
    failures, rows = [], np.flatnonzero(is_failed)[:MAX_LISTED_FAILURES].tolist()
    for row, key in zip(rows, evaluator.resolve_cache_keys(table.iloc[rows])[1], strict=True):
        evaluation = extract_point(table, row)
        point = {name: evaluation[name] for name in space.names}
        observation = evaluator.journal.get_observation(evaluator.names, key, evaluation[ATTEMPT_COLUMN])
        logs = {
            name: evaluator.journal.read_text(observation.record, name) if observation else None
            for name in ("stdout", "stderr")
        }
        failures.append(
            {
                "call": row,
                "status": evaluation[STATUS_COLUMN],
                "error": evaluation[ERROR_COLUMN],
                "attempt": evaluation[ATTEMPT_COLUMN],
                "point": point,
            }
            | {name: (text or "")[-MAX_LOG_CHARACTERS:] for name, text in logs.items()}
        )
    return {
        "run": run.id,
        "calls": len(table),
        "failed": int(is_failed.sum()),
        "clusters": [region.format_description(space[region.variable]) for region in regions],
        "errors": table.loc[is_failed, ERROR_COLUMN].value_counts().to_dict(),
        "failures": failures,
    }
