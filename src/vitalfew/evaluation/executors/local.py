"""The executor protocol, and the executor that runs calls in worker processes on this machine."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from queue import LifoQueue
from typing import Any, Protocol

from vitalfew.evaluation.executors.worker import Worker
from vitalfew.simulators.blackbox import Blackbox
from vitalfew.simulators.jobs import Outcome


class Executor(Protocol):
    def get_capacity(self) -> int:
        """Return the number of calls that can currently run at once."""

    def submit(self, request: Any) -> Future[Outcome]:
        """Start to evaluate a request from `Blackbox.build_request`."""

    def poll_tasks(self, backlog: int) -> None:
        """Maintain the running calls, about once a second. `backlog` requests are not yet submitted."""

    def close(self) -> None:
        """Stop every running call."""


class LocalExecutor:
    def __init__(self, blackbox: Blackbox, scratch_directory: Path) -> None:
        assert blackbox.job
        self._timeout = blackbox.spec.timeout
        self._workers = [Worker(blackbox.job, scratch_directory) for _ in range(blackbox.spec.workers or 1)]
        self._idle_workers: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)
        self._thread_pool = ThreadPoolExecutor(len(self._workers))
        self._closing = threading.Event()

    def get_capacity(self) -> int:
        return len(self._workers)

    def submit(self, request: Any) -> Future[Outcome]:
        return self._thread_pool.submit(self._evaluate_request, request)

    def poll_tasks(self, backlog: int) -> None:
        pass

    def _evaluate_request(self, request: Any) -> Outcome:
        worker = self._idle_workers.get()
        try:
            return worker.evaluate_request(request, self._timeout, self._closing.is_set)
        finally:
            self._idle_workers.put(worker)

    def close(self) -> None:
        self._closing.set()
        self._thread_pool.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()


def open_executor(blackbox: Blackbox, scratch_directory: Path) -> Executor:
    """Return a Dask executor if `blackbox.scheduler` is set, and otherwise a local one."""
    if not blackbox.spec.scheduler:
        return LocalExecutor(blackbox, scratch_directory)
    from vitalfew.evaluation.executors.dask_executor import DaskExecutor

    return DaskExecutor(blackbox)
