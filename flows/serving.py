"""Deploying `screen_changed` on a schedule, and running its ticks.

Prefect's own runner would load any entrypoint, and take any target, that the server hands it. Here the
server only says when to run.
"""

import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from itertools import repeat
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import SetStateStatus
from prefect.client.schemas.schedules import construct_schedule
from prefect.exceptions import Abort, ObjectNotFound
from prefect.flow_engine import run_flow
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Cancelling, Failed, Pending
from prefect.types.entrypoint import EntrypointType

from vitalfew.flows.cancellation import request_poll
from vitalfew.flows.local_server import LocalServer, get_server_home
from vitalfew.flows.scheduled import get_tick_directory, screen_changed, validate_tick_parameters
from vitalfew.flows.server import connect_to_server, get_configured_url
from vitalfew.flows.study_process import SHUTDOWN_TIMEOUT_SECONDS
from vitalfew.flows.tick_monitor import hold_tick_lock, mark_crashed_ticks, run_monitor_process
from vitalfew.store.files import hash_json
from vitalfew.tasks.backoff import MIN_INTERVAL_SECONDS, generate_intervals
from vitalfew.utils.errors import InputError
from vitalfew.utils.progress import log_message
from vitalfew.workflow.config import RunConfig

DEFAULT_PORT = 4200


def serve_schedule(
    target: str | Path,
    *,
    cron: str | None = None,
    interval: float | None = None,
    timezone: str | None = None,
    store: str | Path | None = None,
    limit: int | None = None,
    port: int | None = None,
    announce: Callable[[dict[str, Any], str], None] = lambda details, text: print(text, flush=True),
) -> None:
    """Deploy `screen_changed` on a schedule, and run its ticks until interrupted."""
    path = Path(target).expanduser().resolve()
    validate_tick_parameters(path, limit)
    if path.is_file():
        RunConfig(path)  # Rejects an invalid study before anything is deployed.
    schedule = _build_schedule(cron, interval, timezone)
    served_parameters = {
        "target": str(path),
        "store": store and str(Path(store).expanduser().resolve()),
        "limit": limit,
    }
    name = re.sub(r"[^\w-]+", "-", f"{path.stem}-{hash_json(str(path))[:6]}")
    server = None if get_configured_url() else _start_scheduling_server(port)
    with ExitStack() as stack:
        stack.enter_context(connect_to_server(server))
        deployment: Any = screen_changed.to_deployment(
            name,
            schedules=[schedule],
            paused=False,
            parameters=served_parameters,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        runner = TickRunner(
            stack.enter_context(get_client(sync_client=True)), deployment.apply(), served_parameters
        )
        settings = get_current_settings()
        ui = server.address if server else settings.ui_url
        details = {"deployment": f"{screen_changed.name}/{name}", "ui": ui, "api": settings.api.url}
        schedule_text = f"on the schedule '{cron}'" if cron else f"every {interval:g} s"
        text = f"Screening {path} {schedule_text}, until Ctrl-C.\nPrefect's UI: {ui}"
        if server:
            details["password_file"] = stack.enter_context(_write_private_file(server.password))
            # Output that is no terminal often ends in a log that others can read.
            if sys.stdout.isatty():
                text += f"\nIts password: {server.password}"
            text += f"\nThe password is in {details['password_file']}, which only you can read."
        else:
            # Our own server would end with this process. The next `serve` then marks the ticks.
            stack.enter_context(run_monitor_process(runner.lock_directory))
        stack.callback(runner.stop_ticks)
        announce(details, text)
        # Only our own server is known to have no rate limit.
        intervals = repeat(MIN_INTERVAL_SECONDS) if server else generate_intervals()
        while not server or server.is_alive:
            time.sleep(runner.start_due_ticks(next(intervals)))
        raise server.build_error("has stopped")


class TickRunner:
    """One deployment's runs, each in a thread of this process."""

    def __init__(self, client: Any, deployment_id: UUID, served_parameters: dict[str, Any]) -> None:
        self._client, self._deployment_id, self._served_parameters = client, deployment_id, served_parameters
        self._threads: dict[UUID, threading.Thread] = {}
        self._is_connected = True
        tick_directory = get_tick_directory(Path(served_parameters["target"]), served_parameters["store"])
        self.lock_directory = tick_directory / str(deployment_id)

    def start_due_ticks(self, poll_seconds: float) -> float:
        """Start the due ticks, and return the seconds until the next, at most `poll_seconds`."""
        now = datetime.now(UTC)
        next_poll = now + timedelta(seconds=poll_seconds)
        self._threads = {run: thread for run, thread in self._threads.items() if thread.is_alive()}
        try:
            mark_crashed_ticks(self._client, self.lock_directory, self._threads)
            runs = self._client.get_scheduled_flow_runs_for_deployments([self._deployment_id], next_poll)
            due_runs = [run for run in runs if run.next_scheduled_start_time <= now]
            next_poll = min(
                [next_poll, *(run.next_scheduled_start_time for run in runs if run not in due_runs)]
            )
            # After a suspension, one tick does the work of all that were missed.
            last_scheduled = next((run for run in reversed(due_runs) if run.auto_scheduled), None)
            for run in due_runs:
                if run.auto_scheduled and run is not last_scheduled:
                    self._client.set_flow_run_state(run.id, Cancelled(message="A later tick is due."))
                else:
                    self._start_tick(run)
            self._is_connected = True
        except (httpx.HTTPError, ObjectNotFound) as error:
            if self._is_connected:
                log_message(
                    f"Warning: the Prefect server does not answer ({error}). Trying again until it does."
                )
            self._is_connected = False
        return max(0, (next_poll - datetime.now(UTC)).total_seconds())

    def stop_ticks(self) -> None:
        running = {run: thread for run, thread in self._threads.items() if thread.is_alive()}
        with suppress(httpx.HTTPError, ObjectNotFound):
            for run in running:
                self._client.set_flow_run_state(run, Cancelling(message="The server was stopped."))
                request_poll(run)
            self._client.pause_deployment(self._deployment_id)
            for thread in running.values():
                thread.join(3 * SHUTDOWN_TIMEOUT_SECONDS)

    def _start_tick(self, run: FlowRun) -> None:
        # Refused if the run was cancelled meanwhile, or if another process has taken it.
        if self._client.set_flow_run_state(run.id, Pending()).status != SetStateStatus.ACCEPT:
            return
        try:
            parameters = validate_requested_parameters(run.parameters, self._served_parameters)
        except InputError as error:
            self._client.set_flow_run_state(run.id, Failed(message=str(error)))
            return
        self._threads[run.id] = threading.Thread(
            target=copy_context().run, args=(self._run_tick, run.id, parameters), daemon=True
        )
        self._threads[run.id].start()

    def _run_tick(self, flow_run_id: UUID, parameters: dict[str, Any]) -> None:
        with (
            hold_tick_lock(self.lock_directory, flow_run_id),
            suppress(Abort, httpx.HTTPError, ObjectNotFound),
        ):
            run_flow(screen_changed, self._client.read_flow_run(flow_run_id), parameters, return_type="state")


def validate_requested_parameters(requested: dict[str, Any], served: dict[str, Any]) -> dict[str, Any]:
    """Return a tick's parameters. Those `requested` may only narrow the `served` target to a part of it."""
    parameters = served | requested
    for name in parameters.keys() - {"target"}:
        if parameters[name] != served.get(name):
            raise InputError(f"Refused: '{name}' is set by `vitalfew serve`, and a run cannot change it.")
    with suppress(TypeError, ValueError, OSError, RuntimeError):
        target = Path(served["target"], parameters["target"]).resolve()
        if target.is_relative_to(served["target"]):
            return served | {"target": str(target)}
    raise InputError(f"Refused: {parameters['target']!r} is outside {served['target']}, which is served.")


def _build_schedule(cron: str | None, interval: float | None, timezone: str | None) -> Any:
    try:
        return construct_schedule(cron=cron, interval=interval, timezone=timezone)
    except (ValueError, OverflowError) as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ") if hasattr(error, "errors") else error
        raise InputError(f"The schedule is not valid: {reason}") from None


def _start_scheduling_server(port: int | None) -> LocalServer:
    configured_password = get_current_settings().server.api.auth_string
    password = configured_password.get_secret_value() if configured_password else None
    try:
        return LocalServer(DEFAULT_PORT if port is None else port, scheduling=True, password=password)
    except InputError:
        if port is not None:
            raise
        return LocalServer(scheduling=True, password=password)


@contextmanager
def _write_private_file(text: str) -> Iterator[str]:
    directory = get_server_home() if os.access(get_server_home(), os.W_OK) else None
    with tempfile.NamedTemporaryFile("w", prefix="password-", dir=directory) as file:
        file.write(text)
        file.flush()
        yield file.name
