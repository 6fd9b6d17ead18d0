"""A stage's rounds, progress and messages in Prefect's UI, at a cost that is small beside the calls'."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

from prefect import Task, get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE

from vitalfew.tasks.backoff import MIN_INTERVAL_SECONDS, generate_intervals
from vitalfew.utils.errors import format_count
from vitalfew.utils.progress import Progress, ProgressListener


def create_uncached_task(function: Callable[[], Any], name: str, run_name: str) -> Task:
    """Return `function` as a task without Prefect's cache, since the store does the caching."""
    return Task(function, name=name, task_run_name=run_name, cache_policy=NO_CACHE, persist_result=False)


class PrefectProgressListener(ProgressListener):
    def __init__(self) -> None:
        self._round_count = 0
        # A task costs tens of milliseconds and several events, so not every quick round gets one.
        self._next_task_time, self._task_intervals = -float("inf"), generate_intervals()

    def on_message(self, message: str) -> None:
        get_run_logger().info("%s", message)

    def run_batch(self, label: str, size: int, run_evaluations: Callable[[], None]) -> None:
        self._round_count += 1
        name = f"{label}, round {self._round_count}"
        if time.monotonic() < self._next_task_time:
            return run_evaluations()
        self.on_message(f"{name}: {format_count(size, 'point')}.")
        # The first round has its stage's task.
        if self._round_count == 1:
            return run_evaluations()
        self._next_task_time = time.monotonic() + next(self._task_intervals)
        create_uncached_task(lambda: run_evaluations(), "round", name)()

    @contextmanager
    def track_progress(self, progress: Progress) -> Iterator[None]:
        """Report `progress` from a thread, so that a slow or lost server never delays an evaluation."""
        stop_event = threading.Event()

        def report_progress() -> None:
            with suppress(Exception):
                reported_counts = progress.done_count, progress.total
                artifact_id: Any = create_progress_artifact(progress.percent, description=str(progress))
                for interval in generate_intervals():
                    has_ended = stop_event.wait(interval)
                    if (counts := (progress.done_count, progress.total)) != reported_counts:
                        reported_counts = counts
                        update_progress_artifact(artifact_id, progress.percent, str(progress))
                    if has_ended:
                        return

        reporter = threading.Thread(target=copy_context().run, args=[report_progress], daemon=True)
        reporter.start()
        try:
            yield
        finally:
            stop_event.set()
            reporter.join(MIN_INTERVAL_SECONDS)
