"""The code that runs on a Dask worker: it unpacks a black box, and keeps the processes that call it."""

import dataclasses
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from vitalfew.evaluation.executors.worker import Worker
from vitalfew.simulators.jobs import UNUSABLE, Job, Outcome

# A cluster's worker keeps the model loaded this long after its last call.
IDLE_TIMEOUT_SECONDS = 20
# Dask's nanny sets these to 1 unless they are set already.
THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclasses.dataclass(frozen=True)
class JobBundle:
    token: str
    version: str
    job: Job
    # Each file's content and mode, by its path from the study's directory.
    files: dict[str, tuple[bytes, int]]


class _Sandbox:
    """A bundle that is unpacked on one Dask worker, with its idle worker processes."""

    def __init__(self, bundle: JobBundle, parent_directory: str) -> None:
        self.root = Path(tempfile.mkdtemp(dir=parent_directory)).resolve()
        depth = max((Path(name).parts.count("..") for name in bundle.files), default=0)
        study_directory = self.root.joinpath(*["study"] * (depth + 1))
        study_directory.mkdir(parents=True)
        for name, (content, mode) in bundle.files.items():
            (study_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (study_directory / name).write_bytes(content)
            (study_directory / name).chmod(mode)
        self.job = dataclasses.replace(bundle.job, directory=str(study_directory))
        self.idle_workers: list[Worker] = []
        self.active_call_count = 0
        self.timer: threading.Timer | None = None


_sandboxes: dict[str, _Sandbox] = {}
_lock = threading.Lock()


def evaluate_remotely(bundle: JobBundle, request: Any, timeout: float | None) -> Outcome:
    """Evaluate `request` in the sandbox of `bundle`, which the first call on this Dask worker creates."""
    from distributed import get_worker

    if bundle.token not in _sandboxes and bundle.version != metadata.version("vitalfew"):
        versions = f"vitalfew {metadata.version('vitalfew')}, and this machine has {bundle.version}"
        return Outcome(UNUSABLE, f"The cluster's workers have {versions}. Install the same on both.")
    dask_worker = get_worker()
    task = dask_worker.state.tasks[dask_worker.get_current_task()]
    with _lock:
        if bundle.token not in _sandboxes:
            _sandboxes[bundle.token] = _Sandbox(bundle, dask_worker.local_directory)
        sandbox = _sandboxes[bundle.token]
        if sandbox.timer:
            sandbox.timer.cancel()
        if not sandbox.idle_workers:
            sandbox.idle_workers.append(
                Worker(sandbox.job, sandbox.root, _build_worker_environment() if dask_worker.nanny else None)
            )
        worker = sandbox.idle_workers.pop()
        sandbox.active_call_count += 1
    try:
        # Dask cannot stop a running task, but it marks one that no client needs as cancelled.
        return worker.evaluate_request(request, timeout, lambda: task.state == "cancelled")
    finally:
        with _lock:
            sandbox.idle_workers.append(worker)
            sandbox.active_call_count -= 1
            if not sandbox.active_call_count:
                sandbox.timer = threading.Timer(IDLE_TIMEOUT_SECONDS, release_sandbox, [bundle.token])
                sandbox.timer.daemon = True
                sandbox.timer.start()


def get_task_states(keys: list[str], dask_worker: Any) -> dict[str, str]:
    """Return the state of each task of `keys` that the worker has received. A paused worker answers too."""
    tasks = dask_worker.state.tasks
    return {key: tasks[key].state for key in keys if key in tasks}


def release_sandbox(token: str) -> None:
    """Stop the processes and delete the files of the sandbox for `token`, unless a call is running."""
    with _lock:
        if (sandbox := _sandboxes.get(token)) and not sandbox.active_call_count:
            del _sandboxes[token]
            for worker in sandbox.idle_workers:
                worker.close()
            shutil.rmtree(sandbox.root, ignore_errors=True)


def _build_worker_environment() -> dict[str, str]:
    """Return this process's environment, without the thread limits that Dask's nanny added."""
    nanny_environment = {}
    with suppress(psutil.Error):
        nanny_environment = psutil.Process(os.getppid()).environ()
    injected_names = {
        name
        for name in THREAD_LIMIT_VARIABLES
        if os.environ.get(name) == "1" and name not in nanny_environment
    }
    return {name: value for name, value in os.environ.items() if name not in injected_names}
