"""Evaluation of a list of requests, with every worker kept busy and every result stored as it arrives."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from math import ceil, inf

from vitalfew.data.requests import EvaluationRequest, PointKey
from vitalfew.evaluation.executors.local import Executor
from vitalfew.evaluation.pacing import BatchSizer, CircuitBreaker
from vitalfew.provenance.dependencies import DependencyManifest
from vitalfew.simulators.blackbox import Blackbox
from vitalfew.simulators.jobs import DISK_FULL, UNUSABLE, Outcome, is_disk_full
from vitalfew.simulators.outputs import OutputReader
from vitalfew.store.journal import JournalRecord, build_input_columns
from vitalfew.utils.errors import InputError, RunError, format_count
from vitalfew.utils.progress import Progress

# The requests of one invocation of the simulator.
type Batch = list[EvaluationRequest]

MAX_SHOWN_LOG_LINES = 12
MAX_SHOWN_LINE_LENGTH = 200
POLL_INTERVAL_SECONDS = 1


def submit_batch(
    executor: Executor, blackbox: Blackbox, batch: Sequence[EvaluationRequest]
) -> Future[Outcome]:
    """Start one invocation of `blackbox` for the requests `batch`."""
    return executor.submit(blackbox.build_request(build_input_columns(sorted(blackbox.input_names), batch)))


def build_record(
    outcome: Outcome, blackbox: Blackbox, batch: Sequence[EvaluationRequest], attempts: list[int]
) -> JournalRecord:
    """Return the journal record of the invocation for `batch` that ended with `outcome`."""
    return JournalRecord.from_requests(
        sorted(blackbox.input_names),
        batch,
        attempts,
        status=outcome.status,
        error=outcome.error,
        values=outcome.values,
        texts=dict(outcome.texts),
        seconds=outcome.seconds,
        timeout=blackbox.spec.timeout,
    )


class Dispatcher:
    """Submits requests to `executor` in batches, retries failures, and appends each result to the journal.

    Parameters
    ----------
    blackbox, dependencies, executor, reader, progress
    breaker : CircuitBreaker or None
        Decides when failures stop the run.
    evaluated_keys : set
        Receives the cache key of each stored result.
    wait_context : callable
        Returns a context manager that encloses each wait for results.
    """

    def __init__(
        self,
        blackbox: Blackbox,
        dependencies: DependencyManifest,
        executor: Executor,
        reader: OutputReader,
        *,
        progress: Progress,
        breaker: CircuitBreaker | None,
        evaluated_keys: set[PointKey],
        wait_context: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._blackbox, self._dependencies, self._executor = blackbox, dependencies, executor
        self._reader, self._journal, self._progress = reader, reader.journal, progress
        self._breaker, self._evaluated_keys, self._wait_context = breaker, evaluated_keys, wait_context
        self._observations = self._journal.get_latest(blackbox.input_names)
        self._batch_sizer = BatchSizer(blackbox.spec, len(blackbox.input_names))
        self._in_flight: dict[Future[Outcome], Batch] = {}
        # Retries and the halves of failed batches, which are submitted before the other requests.
        self._retry_queue: deque[Batch] = deque()
        self._finished_count = 0
        self._error: Exception | None = None
        self._has_checked_names = False
        self._dependency_check_time = -inf

    def run(
        self,
        requests: list[EvaluationRequest],
        fetch_requests: Callable[[set[PointKey]], list[EvaluationRequest]] | None = None,
    ) -> None:
        """Evaluate `requests`, and any more that `fetch_requests` returns for a free worker.

        `fetch_requests` receives the cache keys of the running evaluations. After an error or a streak of
        failures, the running evaluations are still awaited and stored before the error is raised.
        """
        submitted_count = 0
        # `_finished_count` at the last fetch that returned nothing. A fetch needs a new result after that.
        finished_count_at_fetch = -1
        try:
            while True:
                while not self._is_paused() and len(self._in_flight) < (
                    capacity := self._executor.get_capacity()
                ):
                    if self._retry_queue:
                        self._submit_batch(self._retry_queue.popleft())
                    elif submitted_count < len(requests):
                        size = self._batch_sizer.take_size(ceil(len(requests) / capacity))
                        batch = requests[submitted_count : submitted_count + size]
                        submitted_count += len(batch)
                        self._submit_batch(batch)
                    elif fetch_requests and finished_count_at_fetch != self._finished_count:
                        running = {
                            request.cache_key for batch in self._in_flight.values() for request in batch
                        }
                        if fetched := fetch_requests(running):
                            requests = requests + fetched
                        else:
                            finished_count_at_fetch = self._finished_count
                        self._collect_results()
                    else:
                        break
                if not self._in_flight:
                    break
                self._await_results(len(requests) - submitted_count)
        finally:
            self._collect_results()
        self._raise_if_paused()

    def _is_paused(self) -> bool:
        """Return whether submission is paused. A running evaluation may yet end a streak of failures."""
        if self._error:
            return True
        return bool(self._breaker and (self._breaker.is_open or self._breaker.missing_outputs))

    def _raise_if_paused(self) -> None:
        if self._error:
            raise self._error
        if self._breaker and self._breaker.is_open:
            # The cause is not the points, so they are evaluated again by the next run.
            self._journal.mark_retryable(self._breaker.streak_records)
            raise self._build_streak_error(self._breaker)
        if self._breaker and (missing := self._breaker.missing_outputs):
            reasons = " ".join(
                f"No call has given {name}: {reason.rstrip('.')}." for name, reason in missing.items()
            )
            raise InputError(f"{reasons} The calls so far are saved; `vitalfew check` shows what is parsed.")

    def _submit_batch(self, batch: Batch) -> None:
        try:
            self._blackbox.check_unchanged()
            # This only saves an evaluation, which would report the change itself. It is skipped while one is
            # running, since that may be writing files.
            if not self._in_flight and time.monotonic() > self._dependency_check_time + POLL_INTERVAL_SECONDS:
                self._dependencies.check_unchanged()
                self._dependency_check_time = time.monotonic()
            self._in_flight[submit_batch(self._executor, self._blackbox, batch)] = batch
        except (RunError, InputError) as error:
            self._error = error

    def _await_results(self, unsubmitted_count: int) -> None:
        backlog = len(self._retry_queue) + ceil(unsubmitted_count / self._batch_sizer.size)
        self._executor.poll_tasks(0 if self._is_paused() else backlog)
        with self._wait_context():
            wait(self._in_flight, timeout=POLL_INTERVAL_SECONDS, return_when=FIRST_COMPLETED)
        self._collect_results()

    def _collect_results(self) -> None:
        for future in [future for future in self._in_flight if future.done()]:
            try:
                self._store_outcome(self._in_flight[future], future.result())
            except (RunError, InputError, OSError) as error:
                self._error = self._error or error
            del self._in_flight[future]
            self._finished_count += 1

    def _store_outcome(self, batch: Batch, outcome: Outcome) -> None:
        record = build_record(outcome, self._blackbox, batch, [1] * len(batch))
        for row, previous in enumerate(map(self._observations.get, record.keys)):
            if previous:
                record.attempts[row] = previous.attempt + 1
        if not self._reader.get_complete_mask(record).all() and is_disk_full(self._journal.directory):
            raise self._build_disk_full_error()
        if outcome.status == DISK_FULL:
            raise RunError(
                "The disk is full, or was while the program ran, so that call is not a result. Every "
                "call before it is saved: free some space and run again."
            )
        if outcome.status == UNUSABLE:
            raise InputError(outcome.error)
        self._dependencies.record_accesses(outcome.accesses)
        if outcome.status != "ok" and len(batch) > 1:
            # Bisect the batch, so that one failing point does not fail the others.
            middle = len(batch) // 2
            self._retry_queue.extendleft([batch[middle:], batch[:middle]])
            return
        if not self._blackbox.simulator.copies_files and not self._blackbox.spec.scheduler:
            # The simulator read the study's own files while it ran.
            self._blackbox.check_unchanged()
        self._journal.append(record)
        self._evaluated_keys.update(record.keys)
        self._batch_sizer.record_duration(len(batch), outcome.seconds)
        self._reader.check_readable(record)
        self._handle_failures(batch, record)
        if self._journal.is_disk_full:
            raise self._build_disk_full_error()

    def _handle_failures(self, batch: Batch, record: JournalRecord) -> None:
        """Queue the retries of `record`, and report it to the progress display and the circuit breaker."""
        reader, max_retries = self._reader, self._blackbox.spec.retries
        is_usable = reader.get_usable_mask(record)
        retries = [batch[row] for row in (~is_usable).nonzero()[0] if record.attempts[row] <= max_retries]
        if retries:
            self._retry_queue.append(retries)
        failed_count = int((~reader.get_complete_mask(record)).sum())
        self._progress.add_results(len(batch) - len(retries), failed_count - len(retries))
        if not self._breaker:
            return
        if not is_usable.any():
            self._breaker.record_failure(record, is_final=not retries)
            return
        output_names = set(reader.parse_record(record).values)
        self._breaker.record_success(int(is_usable.sum()), output_names, reader.get_missing_outputs(record))
        if not self._has_checked_names:
            self._has_checked_names = True
            reader.check_names(record)

    def _build_disk_full_error(self) -> RunError:
        return RunError(
            f"The disk that holds {self._journal.directory.parents[1]} is full. Every finished call is "
            "saved: free some space and run again."
        )

    def _build_streak_error(self, breaker: CircuitBreaker) -> RunError:
        record = breaker.streak_records[-1]
        log = self._journal.read_text(record, "stderr") or self._journal.read_text(record, "stdout") or ""
        lines = [line for line in log.splitlines() if line.strip()][-MAX_SHOWN_LOG_LINES:]
        lines = self._blackbox.simulator.select_error_lines(lines)
        return RunError(
            f"Stopped because the {'last' if breaker.success_count else 'first'} "
            f"{format_count(breaker.streak_length, 'call')} all failed: "
            f"{self._reader.describe_failure(record)}\n"
            + "".join(f"  | {line[:MAX_SHOWN_LINE_LENGTH]}\n" for line in lines)
            + "These calls will be tried again on the next run. If so many failures are normal, raise "
            "blackbox.stop_after_failures."
        )
