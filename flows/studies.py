"""The flows that screen and optimize one study."""

from pathlib import Path
from typing import Any

import httpx
from prefect import Flow, get_run_logger
from prefect.runtime import flow_run

from vitalfew.flows.cancellation import make_cancellable
from vitalfew.flows.server import (
    ServerLostError,
    connect_to_server,
    discard_pending_reports,
    get_configured_url,
)
from vitalfew.study.file import read_study
from vitalfew.tasks.publish import publish_run
from vitalfew.tasks.stages import PrefectStageExecutor
from vitalfew.utils.errors import InputError
from vitalfew.utils.progress import log_message
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import execute_run, find_cached_run, record_cached_run
from vitalfew.workflow.run import Run


class SelfHostedFlow(Flow):
    """A flow that needs no set-up: with no server configured, it runs on a local one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_convert_path, args))
        kwargs = {name: _convert_path(value) for name, value in kwargs.items()}
        with connect_to_server():
            return super().__call__(*args, **kwargs)

    def with_options(self, **options: Any) -> Any:
        flow = super().with_options(**options)
        flow.__class__ = type(self)  # Prefect makes a plain Flow.
        return flow


class StudyFlow(SelfHostedFlow):
    """A flow that answers an unchanged study from the store, unless a server or a hook must see the run."""

    def __call__(  # type: ignore[override]
        self,
        study: str | Path,
        store: str | Path | None = None,
        retry_failed: bool = False,
        **prefect_options: Any,
    ) -> Any:
        needs_prefect = (
            get_configured_url() or prefect_options or self.on_completion_hooks or self.on_running_hooks
        )
        if not needs_prefect:
            config = RunConfig(study, store, self.fn.__name__, retry_failed=retry_failed)
            if cached_run := find_cached_run(config):
                return record_cached_run(config, cached_run)
        try:
            return super().__call__(study, store, retry_failed, **prefect_options)
        except ServerLostError:
            config = RunConfig(study, store, self.fn.__name__)
            if prefect_options or retry_failed or not (cached_run := find_cached_run(config)):
                raise
            log_message(
                "Warning: the Prefect server was lost, and does not show this run's end. The store does."
            )
            return Run(config.store, cached_run)


def _convert_path(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _get_run_name() -> str:
    study = flow_run.parameters["study"]
    try:
        return read_study(study).study.name
    except InputError:
        return Path(study).name


def _execute_flow(config: RunConfig) -> Run:
    run = execute_run(config, PrefectStageExecutor(), prefect_flow_run=flow_run.id)
    get_run_logger().info("%s: %s", config.study_file.path, run.result_document["headline"])
    try:
        publish_run(run)
    except httpx.TransportError:
        discard_pending_reports()
        raise
    return run


def build_self_hosted_flow(
    function: Any, flow_type: type[SelfHostedFlow] = SelfHostedFlow, **options: Any
) -> Any:
    name = f"vitalfew-{function.__name__}".replace("_", "-")
    return flow_type(make_cancellable(function), name=name, persist_result=False, **options)


def _build_study_flow(function: Any) -> StudyFlow:
    return build_self_hosted_flow(function, StudyFlow, flow_run_name=_get_run_name)


@_build_study_flow
def screen(study: str, store: str | None = None, retry_failed: bool = False) -> Run:
    """Design, evaluate, prepare, validate, confirm, score, select and report, reusing what the store has.

    Parameters
    ----------
    study : str or Path
        The study file, or a directory that holds study.toml.
    store : str or Path, optional
        By default `.vitalfew` beside the study.
    retry_failed : bool
        Make the failed calls again.

    Returns
    -------
    Run

    Examples
    --------
    >>> len(screen("wing/study.toml").selection.keep)
    5
    """
    return _execute_flow(RunConfig(study, store, "screen", retry_failed=retry_failed))


@_build_study_flow
def optimize(study: str, store: str | None = None, retry_failed: bool = False) -> Run:
    """Screen, or reuse the screening, and then optimize. With `total`, optimize from the start.

    Parameters
    ----------
    study, store, retry_failed
        As for `screen`. The study needs `[optimize]`.

    Returns
    -------
    Run
        With the best design in `best`.

    Examples
    --------
    >>> optimize("wing/study.toml").best["feasible"]
    True
    """
    return _execute_flow(RunConfig(study, store, "optimize", retry_failed=retry_failed))
