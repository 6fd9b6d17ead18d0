"""Outputs at any points: from the cache where it has them, and otherwise from the simulator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.dataset import ROLE, Points
from vitalfew.data.requests import EvaluationRequest, PointKey, Role
from vitalfew.evaluation.cache import EvaluationCache
from vitalfew.evaluation.dispatcher import Dispatcher
from vitalfew.evaluation.executors.local import Executor, open_executor
from vitalfew.evaluation.pacing import CircuitBreaker
from vitalfew.evaluation.revalidation import CacheValidator, CheckCaller, ResultMismatchError
from vitalfew.problem.space import Space
from vitalfew.provenance.dependencies import DependencyManifest
from vitalfew.simulators.blackbox import Blackbox
from vitalfew.store.journal import Journal, JournalRecord
from vitalfew.store.store import Store
from vitalfew.study.schema import Study
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError, RunError, format_count
from vitalfew.utils.progress import Progress, log_message

# Returns further points for a free worker. Its argument returns the results of the finished ones among some
# points.
type PointFetcher = Callable[[Callable[[Points], pd.DataFrame]], Points]

BUSY_MESSAGE = "Waiting for another run that is calling this black box."


class PendingEvaluationsError(InputError):
    """The study cannot continue until the results of `points` are submitted."""

    status = "waiting"

    def __init__(self, points: Points) -> None:
        super().__init__(
            f"Waiting for {format_count(len(points), 'call')} made elsewhere. "
            "`vitalfew pending STUDY --to points.csv` writes the points, "
            "and `vitalfew submit STUDY points.csv` takes the results back."
        )
        self.points = points


class Evaluator(EvaluationCache):
    """A cache that evaluates the simulator at the points that it lacks.

    Parameters
    ----------
    study, space, store
    identity : dict
        The simulator's fingerprint: its `id` and its `parts`.
    blackbox : Blackbox or None
        With None, or an external one, a point that the cache lacks raises `PendingEvaluationsError`.
    retry_failed : bool
        Evaluate again every requested point that lacks an output.
    session_id : str, optional
        Evaluators with the same one work concurrently, and only the first of them makes check calls.

    Attributes
    ----------
    evaluated_keys, check_keys : set
        The cache keys of the evaluations that this object made on request, and of its check calls.
    dependencies : DependencyManifest or None
        None if the simulator cannot be evaluated from here.
    """

    def __init__(
        self,
        study: Study,
        space: Space,
        store: Store,
        identity: dict[str, Any],
        blackbox: Blackbox | None,
        *,
        retry_failed: bool = False,
        session_id: str | None = None,
    ) -> None:
        assert study.blackbox
        super().__init__(study, space, Journal(store, identity["id"]))
        self.spec, self.store, self.identity = study.blackbox, store, identity
        self.blackbox, self.retry_failed = blackbox, retry_failed
        self.evaluated_keys: set[PointKey] = set()
        self.check_keys: set[PointKey] = set()
        self.dependencies: DependencyManifest | None = None
        self._validator: CacheValidator | None = None
        if blackbox and not self.spec.external:
            self.dependencies = DependencyManifest(blackbox, store, identity["id"])
            caller = CheckCaller(blackbox, self._get_executor, identity["id"])
            self._validator = CacheValidator(self, self.dependencies, caller, session_id)
        self._executor: Executor | None = None
        self._circuit_breaker: CircuitBreaker | None = None
        self._is_concurrent = False

    @property
    def has_other_exit_codes(self) -> bool:
        """Whether the study accepts other exit codes than it did when its first evaluations were made."""
        first_codes = (self.journal.read_metadata("inputs") or {}).get("exit_codes", self.spec.exit_codes)
        return not self.reader.simulator.has_same_exit_codes(first_codes)

    def evaluate(
        self,
        points: Points,
        progress: Progress | None = None,
        *,
        role: Role = Role.UNKNOWN,
        monitored_count: int = 0,
        shuffle: bool = False,
        exact: bool = False,
        fetch_points: PointFetcher | None = None,
    ) -> pd.DataFrame:
        """Return the inputs, outputs and status of each of `points`, evaluating those that are not cached.

        Parameters
        ----------
        points : DataFrame
            The variables, and optionally the columns REPLICATE and ROLE.
        progress : Progress, optional
        role : Role
            The role of the points that have none of their own.
        monitored_count : int
            If positive, the total number of evaluations that will be requested, which are then stopped by
            too many consecutive failures.
        shuffle : bool
            Evaluate the points in random order.
        exact : bool
            Do not round new points to short decimals.
        fetch_points : callable, optional
            Supplies further points while workers are free. Their results are stored, but not returned.
        """
        with self._lock_journal():
            inputs, keys = self.resolve_cache_keys(points, exact=exact)
            distinct_keys = list(dict.fromkeys(keys))
            cached_keys = self._select_cached_keys(distinct_keys)
            new_keys = [key for key in distinct_keys if key not in self.observations]
            self._check_feasible(new_keys)
            if shuffle:
                new_keys = [new_keys[index] for index in np.random.default_rng(0).permutation(len(new_keys))]
            # Retries come last, so that a run that stopped on failures gets further the next time.
            needed_keys = new_keys + self._select_retry_keys(cached_keys)
            progress = progress or Progress()
            progress.total -= len(keys) - len(needed_keys)
            if needed_keys:
                if damaged_count := self.journal.pop_damaged_line_count():
                    log_message(
                        f"Warning: {format_count(damaged_count, 'line')} of the stored calls cannot be read."
                    )
                if monitored_count and not self._circuit_breaker:
                    distinct_count = monitored_count - len(keys) + len(distinct_keys)
                    self._circuit_breaker = self._build_circuit_breaker(cached_keys, distinct_count)
                self._dispatch_requests(
                    self._build_requests(needed_keys, points, keys, role),
                    progress,
                    self._circuit_breaker if monitored_count else None,
                    partial(self._fetch_requests, fetch_points, role) if fetch_points else None,
                )
        return self.reader.build_table(inputs, [self.observations[key] for key in keys])

    def evaluate_concurrently(self, point: Points) -> pd.DataFrame:
        """Evaluate the single, exact `point` while other threads and processes evaluate other points."""
        with self.journal.lock_point(self.resolve_cache_keys(point, exact=True)[1][0]):
            self._is_concurrent = True
            try:
                return self.evaluate(point, role=Role.OPTIMIZATION, exact=True)
            finally:
                self._is_concurrent = False

    def _select_cached_keys(self, keys: list[PointKey]) -> list[PointKey]:
        """Return those of `keys` that are cached, after validating the cache if any will be added to it."""
        cached_keys = [key for key in keys if key in self.observations]
        for record in self.get_records(cached_keys):
            self.reader.check_readable(record)
        if self._validator is None or self._validator.is_validated:
            return cached_keys
        if len(cached_keys) == len(keys) and not self._select_retry_keys(cached_keys):
            return cached_keys
        self._run_check_calls(self._validator)
        return [key for key in keys if key in self.observations]

    def _select_retry_keys(self, cached_keys: list[PointKey]) -> list[PointKey]:
        """Return those of `cached_keys` whose failed evaluations are due for another attempt."""
        retryable_end_times = set(self.journal.get_retryable_end_times())
        is_due: dict[JournalRecord, Vector] = {}
        for record in self.get_records(cached_keys):
            has_more_time = record.status == "timeout" and (self.spec.timeout or np.inf) > (
                record.timeout or 0
            )
            has_retries_left = np.array(record.attempts) <= self.spec.retries
            is_retryable = has_retries_left | has_more_time | (record.end_time in retryable_end_times)
            is_due[record] = ~self.reader.get_usable_mask(record) & is_retryable
            if self.retry_failed:
                is_due[record] |= ~self.reader.get_complete_mask(record)
        candidates = ((key, *self.observations[key]) for key in cached_keys if key not in self.evaluated_keys)
        return [key for key, record, row in candidates if is_due[record][row]]

    def _check_feasible(self, keys: list[PointKey]) -> None:
        """Raise `RunError` if any of `keys` violates an input constraint, whichever strategy chose it."""
        if not keys or not self.space.regions:
            return
        points = self.space.cast_points(self.build_points(keys))
        is_feasible = self.space.is_feasible(points)
        if not is_feasible.all():
            point = points[~is_feasible].to_dict("records")[0]
            raise RunError(
                f"The requested point {point} violates a constraint of `require`. It was not called."
            )

    def _build_requests(
        self, needed_keys: list[PointKey], points: Points, keys: Sequence[PointKey], role: Role
    ) -> list[EvaluationRequest]:
        """Return a request for each of `needed_keys`, which are among the `keys` of `points`."""
        source, roles = self.journal.source, dict[PointKey, Role]()
        if ROLE in points:
            roles = dict(zip(keys, map(Role, points[ROLE].fillna(role.value)), strict=True))
        return [
            EvaluationRequest(key[:-1], source, key[-1], None, roles.get(key, role) if roles else role)
            for key in needed_keys
        ]

    def _fetch_requests(
        self, fetch_points: PointFetcher, role: Role, running_keys: set[PointKey]
    ) -> list[EvaluationRequest]:
        while len(points := fetch_points(partial(self.get_finished, running_keys=running_keys))):
            keys = self.resolve_cache_keys(points)[1]
            new_keys = [
                key for key in dict.fromkeys(keys) if key not in self.observations and key not in running_keys
            ]
            if new_keys:
                self._check_feasible(new_keys)
                return self._build_requests(new_keys, points, keys, role)
        return []

    def _build_circuit_breaker(self, cached_keys: list[PointKey], total_count: int) -> CircuitBreaker:
        """Return a circuit breaker that has seen the results of `cached_keys`, of `total_count` in all."""
        records, limit = self.get_records(cached_keys), self.spec.stop_after_failures
        success_count = sum(int(self.reader.get_usable_mask(record).sum()) for record in records)
        failure_count = max(0, len(cached_keys) - success_count)
        breaker = CircuitBreaker(limit, min(limit, total_count), success_count, failure_count)
        for record in records:
            if self.reader.get_usable_mask(record).any():
                breaker.record_success(0, set(self.reader.parse_record(record).values), {})
            elif not success_count:
                breaker.record_failure(record, is_final=False)
        return breaker

    def _dispatch_requests(
        self,
        requests: list[EvaluationRequest],
        progress: Progress,
        breaker: CircuitBreaker | None,
        fetch_requests: Callable[[set[PointKey]], list[EvaluationRequest]] | None,
    ) -> None:
        if self.blackbox is None or self.dependencies is None:
            raise PendingEvaluationsError(self.build_points([request.cache_key for request in requests]))
        with self.journal.reserve_disk_space():
            self.dependencies.begin_calls()
            progress.start_display()
            dispatcher = Dispatcher(
                self.blackbox,
                self.dependencies,
                self._get_executor(),
                self.reader,
                progress=progress,
                breaker=breaker,
                evaluated_keys=self.evaluated_keys,
                wait_context=self._allow_other_writers,
            )
            dispatcher.run(requests, fetch_requests)

    def validate_cached_results(self) -> None:
        """Raise `StaleCacheError` if the cached results are another simulator's.

        Call this before and after using them. It makes check calls only if a dependency may have changed.
        """
        if self._validator and self._validator.detect_changes():
            self.ensure_validated()

    def ensure_validated(self) -> None:
        """Make the check calls that must precede any new evaluation, unless they have been made."""
        if self._validator and not self._validator.is_validated:
            with self._lock_journal():
                self._run_check_calls(self._validator)

    def _run_check_calls(self, validator: CacheValidator) -> None:
        self.check_keys.update(validator.validate_cache(has_new_results=bool(self.evaluated_keys)))

    def adopt_check_calls(self, error: ResultMismatchError) -> None:
        """Store the check calls that revealed a changed simulator as the first results of its new cache."""
        assert self._validator
        with self._lock_journal():
            if not self.observations:
                self.check_keys.update(self._validator.initialize_cache(error.check_calls))

    @contextmanager
    def _lock_journal(self) -> Iterator[None]:
        with self.journal.lock_for_writing(partial(log_message, BUSY_MESSAGE)):
            try:
                if self.dependencies:
                    self.dependencies.check_concurrent_runs()
                yield
            except BaseException:
                self.close()
                raise

    @contextmanager
    def _allow_other_writers(self) -> Iterator[None]:
        with self.journal.suspend_write_lock() if self._is_concurrent else nullcontext():
            yield
        if self._is_concurrent and self.dependencies:
            self.dependencies.check_concurrent_runs()

    def _get_executor(self) -> Executor:
        assert self.blackbox
        if self._executor is None:
            self._executor = open_executor(self.blackbox, self.store.directory / "scratch")
        return self._executor

    def close(self) -> None:
        """Stop the workers. A later evaluation starts them again."""
        executor, self._executor = self._executor, None
        if executor:
            executor.close()
        if self.dependencies:
            self.dependencies.end_calls()
