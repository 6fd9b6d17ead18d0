"""The parent's handle on one worker process, which evaluates one request at a time."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from vitalfew.provenance.observer import AccessObserver
from vitalfew.simulators.excerpts import BLOCK_BYTES, ExcerptBuilder
from vitalfew.simulators.jobs import (
    DISK_FULL,
    UNUSABLE,
    Job,
    Outcome,
    extract_error_line,
    format_exit_status,
    is_disk_full,
)
from vitalfew.store.locks import ProcessLock
from vitalfew.utils.posix import kill_process_tree, start_process_group

STREAMS = ("stdout", "stderr")
POLL_INTERVAL_SECONDS = 0.2


class CallCancelledError(Exception):
    """The run no longer needs the call's result."""


class Worker:
    def __init__(self, job: Job, scratch_root: Path, environment: dict[str, str] | None = None) -> None:
        self.job, self.scratch_root, self._environment = job, scratch_root, environment
        self._process: subprocess.Popen[bytes] | None = None

    def evaluate_request(
        self, request: Any, timeout: float | None, is_cancelled: Callable[[], bool]
    ) -> Outcome:
        """Return the outcome of `request`, starting the process if necessary.

        A call that exceeds `timeout` seconds kills the process group. Once `is_cancelled()` holds, the
        process is killed and `CallCancelledError` is raised.
        """
        # Loading the model does not count against a call's time.
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._start_process()
            load_outcome = self._exchange_message(self.job, None, is_cancelled)
            if load_outcome.status != "ok":
                self.close()
                if load_outcome.status == UNUSABLE:
                    return Outcome(UNUSABLE, load_outcome.error)
                return Outcome(UNUSABLE, f"The black box crashed while loading: {load_outcome.error}")
        else:
            self._observer.begin_call()
        outcome = self._exchange_message(request, timeout, is_cancelled)
        if self.job.requires_restart(outcome):
            self.close()
        return outcome

    def _start_process(self) -> None:
        self.scratch_root.mkdir(parents=True, exist_ok=True)
        self._scratch_directory = Path(tempfile.mkdtemp(dir=self.scratch_root))
        # Keeps `clean` from removing the directory.
        self._scratch_lock = ProcessLock(self._scratch_directory / "lock")
        self._scratch_lock.acquire()
        self._observer = AccessObserver(self.job.directory, self._scratch_directory, self.job.polled_paths)
        self._observer.begin_call()
        self._connection, child_connection = Pipe()
        lifeline_reader, self._lifeline = os.pipe()
        self._process = start_process_group(
            "vitalfew.evaluation.executors.worker_process",
            [child_connection.fileno(), lifeline_reader, self._scratch_directory],
            [child_connection.fileno(), lifeline_reader],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            # Pipes, since a full disk would truncate a file, and a long log would fill the disk.
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        child_connection.close()
        os.close(lifeline_reader)
        assert self._process.stdout and self._process.stderr
        self._pipes = dict(zip(STREAMS, (self._process.stdout, self._process.stderr), strict=True))
        for pipe in self._pipes.values():
            os.set_blocking(pipe.fileno(), False)

    def _exchange_message(
        self, message: Any, timeout: float | None, is_cancelled: Callable[[], bool]
    ) -> Outcome:
        assert self._process
        start_time, has_response, was_disk_full = time.monotonic(), False, False
        deadline = start_time + (timeout or float("inf"))
        buffers = {name: self.job.create_stream_buffer(name) for name in self._pipes}
        try:
            self._connection.send(message)
            while not self._wait_for_response(
                min(POLL_INTERVAL_SECONDS, deadline - time.monotonic()), buffers
            ):
                if is_cancelled():
                    self.close()
                    raise CallCancelledError
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() >= deadline:
                    raise TimeoutError
                # A solver may fill the disk, and free it again as it ends.
                was_disk_full = was_disk_full or self._is_disk_full()
            outcome, has_response = self._connection.recv(), True
        except TimeoutError:
            outcome = Outcome("timeout", f"no result after {timeout:g} s")
        except EOFError, ConnectionError:
            outcome = Outcome("crash", format_exit_status(self._process.wait()))
        outcome.seconds = time.monotonic() - start_time
        self._attach_stream_texts(outcome, buffers)
        # What the model read as it loaded counts towards its first call.
        if message is not self.job:
            outcome.accesses = self._observer.end_call(self._process.pid)
            outcome.accesses.ran_program |= self.job.runs_program
        # Python raises an error on a full disk, whereas a program may continue with truncated files.
        if outcome.accesses.ran_program and (was_disk_full or self._is_disk_full()):
            outcome = Outcome(DISK_FULL)
        if not has_response:
            self.close()
        return outcome

    def _attach_stream_texts(self, outcome: Outcome, buffers: dict[str, ExcerptBuilder]) -> None:
        """Add what the call printed to `outcome.texts`, and its error line to an incomplete error."""
        self._drain_pipes(buffers)
        texts = {name: text for buffer in buffers.values() for name, text in buffer.build_texts().items()}
        outcome.texts |= {name: text for name, text in texts.items() if text or name not in STREAMS}
        needs_cause = outcome.status == "crash" or (
            outcome.status == "error" and not self.job.has_complete_errors
        )
        if needs_cause and (error_line := extract_error_line(*(texts.get(name, "") for name in STREAMS))):
            outcome.error += f": {error_line}"

    def _is_disk_full(self) -> bool:
        return is_disk_full(self.job.get_working_directory(self._scratch_directory))

    def _wait_for_response(self, timeout: float, buffers: dict[str, ExcerptBuilder]) -> bool:
        ready = wait([self._connection, *(pipe.fileno() for pipe in self._pipes.values())], max(0, timeout))
        self._drain_pipes(buffers)
        return self._connection in ready

    def _drain_pipes(self, buffers: dict[str, ExcerptBuilder]) -> None:
        """Move the pipes' content to `buffers`. One read suffices, since no pipe holds more than a block."""
        for name, pipe in list(self._pipes.items()):
            with suppress(BlockingIOError):
                if content := os.read(pipe.fileno(), BLOCK_BYTES):
                    buffers[name].add_bytes(content)
                else:
                    self._pipes.pop(name).close()

    def close(self) -> None:
        if self._process is None:
            return
        kill_process_tree(self._process.pid)
        self._process.wait()
        self._process = None
        self._connection.close()
        for pipe in self._pipes.values():
            pipe.close()
        self._scratch_lock.release()
        shutil.rmtree(self._scratch_directory, ignore_errors=True)
        # Tells the watchdog that the cleanup is done.
        with os.fdopen(self._lifeline, "wb", buffering=0) as lifeline, suppress(BrokenPipeError):
            lifeline.write(b"x")
