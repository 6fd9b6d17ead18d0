"""Each stage as a Prefect task."""

from typing import Any

from prefect.states import Completed

from vitalfew.tasks.progress import PrefectProgressListener, create_uncached_task
from vitalfew.utils.progress import use_progress_listener
from vitalfew.workflow.context import CompletedStage, StageContext
from vitalfew.workflow.graph import Stage
from vitalfew.workflow.runner import run_cached_stage


class PrefectStageExecutor:
    """A stage executor that runs each stage as a task, with the dependencies of the stage graph."""

    def __init__(self) -> None:
        self._states: dict[str, Any] = {}

    def __call__(self, context: StageContext, stage: Stage) -> CompletedStage:
        # The task returns only the artifact's path, so that Prefect neither inspects nor stores a table.
        completed: list[CompletedStage] = []

        def run_task() -> Any:
            with use_progress_listener(PrefectProgressListener()):
                completed.append(run_cached_stage(context, stage))
            record = completed[-1].record
            return Completed(name="Cached", data=record.file) if record.is_cached else record.file

        task = create_uncached_task(run_task, stage.name, stage.name)
        state = task(wait_for=[self._states[name] for name in stage.dependencies], return_state=True)
        self._states[stage.name] = state
        state.result()
        return completed[-1]
