"""The executor for a Dask cluster, whose workers need share no disk with this machine.

Each call is pinned to a worker with a free thread. Otherwise Dask would queue calls behind each other, and
count a worker's death against all of them. Dask never moves a pinned task, so this module moves any call
that its worker does not start.
"""

import time
from collections import Counter
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from math import inf
from secrets import token_hex
from typing import Any

from vitalfew.evaluation.executors.dask_worker import (
    JobBundle,
    evaluate_remotely,
    get_task_states,
    release_sandbox,
)
from vitalfew.simulators.blackbox import Blackbox
from vitalfew.simulators.jobs import Outcome
from vitalfew.utils.errors import InputError, RunError
from vitalfew.utils.progress import log_message

# On a Dask worker, the states of a task that waits for a thread, and of one that has had a thread.
QUEUED_STATES = ("ready", "constrained")
STARTED_STATES = ("executing", "long-running", "memory", "error")


@dataclass(frozen=True)
class DaskSettings:
    # The timeout for connecting to the scheduler, and for a query to the workers.
    connect_timeout_seconds: float = 10
    # The minimum time between two refreshes of the worker list.
    refresh_interval_seconds: float = 1
    # A call fails after losing this many workers, as Dask's own tasks do by default.
    max_worker_deaths: int = 4
    # After losing this many workers a call runs alone, so that no other call can be the cause.
    isolation_worker_deaths: int = 2
    # How long a call may wait on a worker before it is moved. It doubles with each move.
    start_timeout_seconds: float = 2
    # The limit on the tasks that only signal demand to an adaptive cluster.
    max_placeholders: int = 1_000
    # By default, an adaptive cluster requests one thread for this many seconds of work.
    adaptive_target_seconds: float = 5.0


SETTINGS = DaskSettings()


@dataclass(eq=False)
class _RemoteCall:
    request: Any
    future: Future[Outcome] = field(default_factory=Future)
    # The worker's address and Dask's future, while it is assigned.
    worker: str | None = None
    task_future: Any = None
    worker_death_count: int = 0
    # When to ask its worker whether it has started, by the monotonic clock.
    start_deadline: float = inf
    # The worker that it was moved from, each time.
    previous_workers: list[str] = field(default_factory=list)

    def cancel_task(self) -> None:
        self.task_future.cancel()
        self.worker, self.task_future, self.start_deadline = None, None, inf

    @property
    def needs_isolation(self) -> bool:
        return self.worker_death_count >= SETTINGS.isolation_worker_deaths

    def set_outcome(self, outcome: Outcome | RunError) -> None:
        # A result can arrive just as its worker is found gone.
        with suppress(InvalidStateError):
            if isinstance(outcome, Outcome):
                self.future.set_result(outcome)
            else:
                self.future.set_exception(outcome)


class DaskExecutor:
    def __init__(self, blackbox: Blackbox) -> None:
        assert blackbox.job and blackbox.spec.scheduler
        self._spec = blackbox.spec
        files = {
            name: (path.read_bytes(), path.stat().st_mode) for name, path in blackbox.cluster_files.items()
        }
        self._client = _connect_client(blackbox.spec.scheduler)
        self._token = token_hex(8)
        # A task, not scattered data, so that the scheduler can send it again after losing a worker.
        bundle = partial(JobBundle, self._token, metadata.version("vitalfew"), blackbox.job, files)
        self._bundle_future = self._client.submit(bundle, pure=False)
        self._calls: list[_RemoteCall] = []
        self._placeholders: list[Any] = []
        self._live_workers: set[str] = set()
        # By address, the threads of each worker that starts tasks: it is neither paused nor closing.
        self._thread_counts: dict[str, int] = {}
        self._refresh_time = -inf
        # Why no call can start, as last reported.
        self._status = ""
        self._has_had_workers = False
        self._mean_call_seconds = SETTINGS.adaptive_target_seconds

    def get_capacity(self) -> int:
        self._refresh_workers()
        return self._spec.workers or max(1, sum(self._thread_counts.values()))

    def submit(self, request: Any) -> Future[Outcome]:
        self._calls.append(_RemoteCall(request))
        return self._calls[-1].future

    def poll_tasks(self, backlog: int) -> None:
        self._refresh_workers()
        if self._client.status != "running":
            for call in self._calls:
                call.set_outcome(self._build_scheduler_error("it closed the connection"))
            return
        for call in self._calls:
            if call.task_future and not call.future.done():
                self._check_task(call)
        self._calls = [call for call in self._calls if not call.future.done()]
        self._move_unstarted_calls()
        self._assign_waiting_calls()
        # Calls that `workers` holds back are no reason for the cluster to grow.
        if self._spec.workers:
            calls_per_worker = max(1, int(SETTINGS.adaptive_target_seconds / self._mean_call_seconds))
            backlog = min(backlog, self._spec.workers * calls_per_worker - len(self._calls))
        self._update_placeholders(backlog + sum(not call.task_future for call in self._calls))

    def close(self) -> None:
        try:
            if self._client.status == "running":
                with suppress(OSError):
                    self._client.run(
                        release_sandbox,
                        self._token,
                        on_error="ignore",
                        callback_timeout=SETTINGS.connect_timeout_seconds,
                    )
        finally:
            self._client.close()

    def _refresh_workers(self) -> None:
        if (
            self._client.status != "running"
            or time.monotonic() < self._refresh_time + SETTINGS.refresh_interval_seconds
        ):
            return
        try:
            thread_counts = self._client.sync(self._client.scheduler.ncores_running)
            live_workers = set(self._client.nthreads())
        # A busy scheduler is no reason to drop calls, and a lost one changes the client's status.
        except OSError, AttributeError:
            return
        status = ""
        if not live_workers:
            prefix = "All workers have left. " if self._has_had_workers else ""
            status = f"{prefix}Waiting for workers to join {self._spec.scheduler}."
        elif not thread_counts:
            status = f"Every worker of {self._spec.scheduler} is paused for lack of memory, or is closing."
        if status and status != self._status:
            log_message(status)
        self._status, self._has_had_workers = status, self._has_had_workers or bool(live_workers)
        self._live_workers, self._refresh_time = live_workers, time.monotonic()
        self._thread_counts = {
            worker: count for worker, count in thread_counts.items() if worker in live_workers
        }

    def _build_scheduler_error(self, reason: str) -> RunError:
        return RunError(
            f"Lost the Dask scheduler at {self._spec.scheduler}: {reason}. Every finished call is saved, and "
            "running again resumes."
        )

    def _check_task(self, call: _RemoteCall) -> None:
        """Handle a task that was cancelled, raised an error or lost its worker."""
        from distributed import KilledWorker

        if call.task_future.status == "cancelled":
            call.set_outcome(self._build_scheduler_error("it dropped a call, as when it stops or restarts"))
            return
        error = call.task_future.exception() if call.task_future.status == "error" else None
        if error and (self._bundle_future.status == "error" or not isinstance(error, KilledWorker)):
            call.set_outcome(RunError(f"The Dask cluster cannot make a call: {_format_cluster_error(error)}"))
        elif error or call.worker not in self._live_workers:
            call.cancel_task()
            call.worker_death_count += 1
            if call.worker_death_count == SETTINGS.max_worker_deaths:
                message = (
                    f"its Dask worker died {call.worker_death_count} times, "
                    "as when memory or the job's time runs out"
                )
                call.set_outcome(Outcome("crash", message))

    def _count_calls_by_worker(self) -> Counter[str]:
        return Counter(call.worker for call in self._calls if call.worker)

    def _get_free_workers(self, load: Counter[str]) -> list[str]:
        return [worker for worker, thread_count in self._thread_counts.items() if load[worker] < thread_count]

    def _move_unstarted_calls(self) -> None:
        """Unassign the unstarted calls of workers that are paused, closing or busy for another client."""
        free_workers = set(self._get_free_workers(self._count_calls_by_worker()))
        now = time.monotonic()
        overdue = [call for call in self._calls if call.start_deadline < now and free_workers - {call.worker}]
        if not overdue:
            return
        states_by_worker = {}
        with suppress(OSError):
            states_by_worker = self._client.run(
                get_task_states,
                [call.task_future.key for call in overdue],
                workers=list({call.worker for call in overdue}),
                on_error="ignore",
                callback_timeout=SETTINGS.connect_timeout_seconds,
            )
        for call in overdue:
            assert call.worker
            if call.worker not in states_by_worker:
                # Asking a frozen worker blocks this thread, so it is asked seldom.
                call.start_deadline = time.monotonic() + 5 * SETTINGS.connect_timeout_seconds
            elif (state := states_by_worker[call.worker].get(call.task_future.key)) in STARTED_STATES:
                call.start_deadline = inf
            elif state in QUEUED_STATES or call.worker not in self._thread_counts:
                call.previous_workers.append(call.worker)
                call.cancel_task()
            else:
                call.start_deadline = now + SETTINGS.start_timeout_seconds

    def _assign_waiting_calls(self) -> None:
        load = self._count_calls_by_worker()
        reserved_workers = {call.worker for call in self._calls if call.needs_isolation}
        waiting_calls = [call for call in self._calls if not call.task_future]
        for call in sorted(waiting_calls, key=lambda call: not call.needs_isolation):
            free_workers = [name for name in self._get_free_workers(load) if name not in reserved_workers]
            worker = min(
                free_workers, key=lambda name: (call.previous_workers.count(name), load[name]), default=None
            )
            if worker is None:
                return
            if call.needs_isolation:
                # Until its other calls have ended, it takes no more.
                reserved_workers.add(worker)
            if not (call.needs_isolation and load[worker]):
                load[worker] += 1
                self._submit_task(call, worker)

    def _submit_task(self, call: _RemoteCall, worker: str) -> None:
        def deliver_result(task_future: Any) -> None:
            # `poll_tasks` handles errors and cancellations.
            with suppress(BaseException):
                outcome = task_future.result()
                # The running mean that Dask keeps too.
                self._mean_call_seconds = (self._mean_call_seconds + max(outcome.seconds, 1e-3)) / 2
                call.set_outcome(outcome)

        # Bound with partial, or Dask would search the request for its own keys.
        task = partial(evaluate_remotely, request=call.request, timeout=self._spec.timeout)
        call.worker = worker
        start_timeout = SETTINGS.start_timeout_seconds * 2 ** len(call.previous_workers)
        call.start_deadline = time.monotonic() + start_timeout
        call.task_future = self._client.submit(
            task, self._bundle_future, key=_create_task_key(), workers=[worker]
        )
        call.task_future.add_done_callback(deliver_result)

    def _update_placeholders(self, count: int) -> None:
        """Keep `count` tasks that never run, since an adaptive cluster scales with its number of tasks."""
        count = min(count, SETTINGS.max_placeholders)
        del self._placeholders[count:]
        if keys := [_create_task_key() for _ in range(count - len(self._placeholders))]:
            self._placeholders += self._client.map(str, keys, key=keys, resources={"vitalfew-never": 1})


def _create_task_key() -> str:
    """Return a unique key with a fixed prefix. Dask estimates a task's duration from its prefix."""
    return f"vitalfew-call-{token_hex(16)}"


def _connect_client(address: str) -> Any:
    try:
        from distributed import Client, Security
    except ImportError:
        raise InputError('A scheduler needs Dask: install vitalfew with its "dask" extra.') from None
    # Made in two steps so that it can be closed: left to the garbage collector, it can deadlock the next one.
    client = Client.__new__(Client)
    try:
        Client.__init__(client, address, timeout=SETTINGS.connect_timeout_seconds, set_as_default=False)
        return client
    except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
        client.close()
        security: Any = Security()
        has_certificates = security.tls_ca_file and security.tls_client_cert
        if address.startswith(("tls://", "wss://")) and not has_certificates:
            raise InputError(
                f"The Dask scheduler at {address} needs certificates. Name their files in Dask's settings, "
                "or in DASK_DISTRIBUTED__COMM__TLS__CA_FILE, DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT and "
                "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY."
            ) from None
        raise RunError(f"Cannot reach the Dask scheduler at {address}: {error}") from None


def _format_cluster_error(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, ImportError) or "deserializ" in text:
        text += f"\nIts scheduler and workers need vitalfew {metadata.version('vitalfew')} and this Python."
    return text
