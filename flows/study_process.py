"""A tick's study as a subflow in its own process, so that its hang or crash blocks no other study."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
from prefect import Task
from prefect.client.orchestration import get_client
from prefect.context import SettingsContext, get_settings_context
from prefect.exceptions import Abort, ObjectNotFound
from prefect.flow_engine import run_flow
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed, Pending, State

from vitalfew.flows.local_server import wait_or_kill
from vitalfew.flows.server import flush_reports
from vitalfew.flows.studies import screen
from vitalfew.simulators.jobs import format_exit_status
from vitalfew.utils.posix import start_process_group

# The time that a study has to stop, after it is asked to.
SHUTDOWN_TIMEOUT_SECONDS = 10


class StudyProcess:
    """Started inside a flow. It ends with its standard input, so it cannot outlive its tick."""

    def __init__(self, study: Path, store: str | None) -> None:
        self._client = get_client(sync_client=True)
        parameters = {"study": str(study), "store": store, "retry_failed": False}
        # Prefect ties a subflow to its parent through a task.
        parent_task_run = self._client.create_task_run(
            Task(lambda: None, name=screen.name), flow_run.id, dynamic_key=str(study), state=Pending()
        )
        self._flow_run = self._client.create_flow_run(
            screen, parameters=parameters, parent_task_run_id=parent_task_run.id, state=Pending()
        )
        self._process = start_process_group("vitalfew.flows.study_process", [], [], stdin=subprocess.PIPE)
        assert self._process.stdin
        self._stdin = self._process.stdin
        # The settings hold the server's password, which the model's environment should not.
        context = get_settings_context()
        pickle.dump((context.profile, context.settings, self._flow_run, parameters), self._stdin)
        self._stdin.flush()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def request_stop(self) -> None:
        self._stdin.close()

    def wait_for_state(self) -> State:
        """Return the final state, and set it on the server if the process could not."""
        was_stopped = self._stdin.closed
        exit_code = wait_or_kill(self._process, 2 * SHUTDOWN_TIMEOUT_SECONDS)
        self._stdin.close()
        try:
            return self._finalize_state(exit_code, was_stopped)
        except ObjectNotFound:
            return Cancelled(message="Its run was deleted.")
        # No reason to stop the tick, and with it the calls of its other studies.
        except httpx.HTTPError as error:
            return Crashed(message=f"The Prefect server cannot say how it ended: {error}")

    def _finalize_state(self, exit_code: int, was_stopped: bool) -> State:
        state = self._client.read_flow_run(self._flow_run.id).state
        assert state
        if state.is_cancelling() or (was_stopped and not state.is_completed()):
            state = Cancelled(message="Stopped. Every finished call is saved.")
        elif not state.is_final():
            state = Crashed(message=f"Its process ended: {format_exit_status(exit_code)}.")
        else:
            return state
        self._client.set_flow_run_state(self._flow_run.id, state, force=True)
        return state


def main() -> None:
    profile, settings, run, parameters = pickle.load(sys.stdin.buffer)

    def watch_tick() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
        os._exit(1)

    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=watch_tick, daemon=True).start()
    with SettingsContext(profile=profile, settings=settings), suppress(KeyboardInterrupt):
        with suppress(Abort, httpx.HTTPError):
            run_flow(screen, run, parameters, return_type="state")
        flush_reports()


if __name__ == "__main__":
    main()
