"""Check calls: replicates of cached evaluations, which reveal an untraced change of the simulator."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Points
from vitalfew.data.noise import NoiseEstimate
from vitalfew.data.outliers import is_placeholder
from vitalfew.data.requests import EvaluationRequest, PointKey, Role
from vitalfew.evaluation.cache import EvaluationCache
from vitalfew.evaluation.check_points import select_check_points
from vitalfew.evaluation.dispatcher import POLL_INTERVAL_SECONDS, build_record, submit_batch
from vitalfew.evaluation.drift import Drift, DriftTest
from vitalfew.evaluation.executors.local import Executor
from vitalfew.problem.box import BoxTransform
from vitalfew.provenance.accesses import CallAccesses
from vitalfew.provenance.changes import find_unverified_changes, record_verified_changes
from vitalfew.provenance.dependencies import DependencyManifest, StaleCacheError
from vitalfew.provenance.fingerprint import find_related_manifests
from vitalfew.provenance.labels import compute_label_state
from vitalfew.simulators.blackbox import Blackbox
from vitalfew.simulators.jobs import DISK_FULL, UNUSABLE, Outcome
from vitalfew.simulators.outputs import OutputReader
from vitalfew.store.journal import JournalRecord, Observation
from vitalfew.utils.errors import RunError, format_list
from vitalfew.utils.progress import log_message

# The documented numbers of check calls: before a run adds to the cache, and after a change that may matter.
# Covering the choices can take more.
ROUTINE_CHECK_COUNT = 2
CHANGE_CHECK_COUNT = 4


@dataclass(frozen=True)
class RevalidationSettings:
    # Of many cached points, an even sample of at least this size is parsed.
    min_candidate_count: int = 300
    # The noise is estimated from at most this many of the latest replicated points.
    max_replicate_groups: int = 300
    # After a change, every value of a discrete variable with at most this many is covered, as a choice is.
    max_covered_levels: int = 6
    # The number of validated sessions that the journal remembers.
    max_sessions: int = 16


SETTINGS = RevalidationSettings()


class CheckCall(NamedTuple):
    """An evaluation of one point that is not stored yet, and the dependencies that it accessed."""

    record: JournalRecord
    accesses: CallAccesses


class ResultMismatchError(StaleCacheError):
    """The simulator has changed. `check_calls` are the first evaluations of the changed one."""

    def __init__(self, message: str, check_calls: list[CheckCall]) -> None:
        super().__init__(message)
        self.check_calls = check_calls


class CheckCaller:
    """Evaluates `blackbox` at cache keys, concurrently, without storing the results."""

    def __init__(self, blackbox: Blackbox, get_executor: Callable[[], Executor], source: str) -> None:
        self._blackbox, self._get_executor, self._source = blackbox, get_executor, source

    def __call__(self, keys: list[PointKey]) -> list[CheckCall]:
        requests = [EvaluationRequest(key[:-1], self._source, key[-1], role=Role.CHECK) for key in keys]
        executor, futures = self._get_executor(), list[Future[Outcome]]()
        while (in_flight := [future for future in futures if not future.done()]) or len(futures) < len(keys):
            if len(futures) < len(keys) and len(in_flight) < max(executor.get_capacity(), 1):
                futures.append(submit_batch(executor, self._blackbox, [requests[len(futures)]]))
            elif not wait(in_flight, timeout=POLL_INTERVAL_SECONDS, return_when=FIRST_COMPLETED).done:
                executor.poll_tasks(len(keys) - len(futures))
        check_calls = []
        for request, future in zip(requests, futures, strict=True):
            outcome = future.result()
            if outcome.status in (UNUSABLE, DISK_FULL):
                raise RunError(outcome.error or "The disk is full. Free some space and run again.")
            check_calls.append(
                CheckCall(build_record(outcome, self._blackbox, [request], [1]), outcome.accesses)
            )
        return check_calls


class Revalidation:
    """One comparison of a simulator with its cached results. It collects check calls, and stores none.

    Parameters
    ----------
    cache : EvaluationCache
    points, keys
        The cached evaluations that may be repeated, the oldest first.
    caller : CheckCaller
    min_candidate_count : int
        Raises the size of the sample of `points` among which check points are selected.

    Attributes
    ----------
    test : DriftTest
        Its rows, like those of the methods here, are positions among the sampled points that have outputs.
    check_calls : list of CheckCall
    """

    def __init__(
        self,
        cache: EvaluationCache,
        points: Points,
        keys: list[PointKey],
        caller: CheckCaller,
        min_candidate_count: int = 0,
    ) -> None:
        self._cache, self._reader, self._caller = cache, cache.reader, caller
        self.check_calls: list[CheckCall] = []
        replicate_keys = defaultdict(list)
        for key in keys:
            if key[-1]:
                replicate_keys[key[:-1]].append(key)

        first_rows = [row for row, key in enumerate(keys) if not key[-1]]
        stride = max(len(first_rows) // max(min_candidate_count, SETTINGS.min_candidate_count), 1)
        sampled_rows = np.union1d(first_rows[::stride], first_rows[-1:]).astype(int).tolist()
        outputs = {row: self._read_outputs(keys[row]) for row in sampled_rows}
        rows = [row for row in sampled_rows if outputs[row]]
        self._failed_keys = [keys[row] for row in sampled_rows if not outputs[row]]
        self._points, self._keys = points.iloc[rows], [keys[row] for row in rows]
        self._replicate_counts = np.array([len(replicate_keys.get(key[:-1], ())) for key in self._keys])

        stored = pd.DataFrame([outputs[row] for row in rows])
        # A sentinel value or a plateau would stay the same under most changes of the simulator.
        is_sentinel = stored.isin(
            [value for value in {*stored.min(), *stored.max()} if is_placeholder(value)]
        )
        self._is_informative = ~(is_sentinel.any(axis=1) | stored.duplicated(keep=False)).to_numpy(bool)

        groups = [
            pd.DataFrame(map(self._read_outputs, [(*point, 0), *others]), columns=stored.columns).to_numpy(
                float
            )
            for point, others in list(replicate_keys.items())[-SETTINGS.max_replicate_groups :]
        ]
        varying = cache.space.varying
        self.test = DriftTest(
            stored,
            BoxTransform(cache.space, varying.names).to_unit(self._points),
            np.array([bool(variable.choices) for variable in varying], bool),
            NoiseEstimate.from_replicates(groups if rows else [], stored.shape[1]),
            1 - len(rows) / max(len(sampled_rows), 1),
            self._replicate_rows,
        )

    def __len__(self) -> int:
        """Return the number of sampled points that have outputs."""
        return len(self._keys)

    def _read_outputs(self, key: PointKey) -> dict[str, float]:
        observation = self._cache.observations.get(key)
        return self._reader.get_finite_outputs(observation) if observation else {}

    def _replicate_rows(self, rows: Sequence[int]) -> list[dict[str, float]]:
        check_calls = self._caller([self._keys[row] for row in rows])
        self.check_calls += check_calls
        return [self._reader.get_finite_outputs(Observation(record, 0)) for record, _ in check_calls]

    def select_rows(self, min_count: int, *, cover_levels: bool = True) -> list[int]:
        """Return at least `min_count` rows that cover every choice, and with `cover_levels` each level."""
        max_levels = SETTINGS.max_covered_levels if cover_levels else 0
        return select_check_points(
            self._cache.space,
            self._points,
            self._replicate_counts,
            self._is_informative,
            min_count,
            max_levels,
        )

    def call_rows(self, rows: list[int]) -> None:
        """Repeat `rows`. Raise `RunError` if they and one more all fail, which indicates an outage."""
        self.test.call_rows(rows)
        if self._has_usable_call():
            return
        other_rows = [row for row in range(len(self)) if row not in rows]
        self.test.call_rows((other_rows or rows)[:1])
        if not self._has_usable_call():
            reason = self._reader.describe_failure(self.check_calls[-1].record)
            raise RunError(f"Calls that worked before now fail: {reason}")

    def _has_usable_call(self) -> bool:
        return any(self._reader.get_usable_mask(record).any() for record, _ in self.check_calls)

    def retry_failure(self) -> bool:
        """Repeat one evaluation that failed, if there is one, and return whether it now succeeds."""
        if not self._failed_keys:
            return False
        self.check_calls += self._caller(self._failed_keys[:1])
        return bool(self._reader.get_usable_mask(self.check_calls[-1].record).any())

    def matches_journal(self, reader: OutputReader) -> bool:
        """Return whether the journal of `reader`, of another fingerprint, holds the check calls' results."""
        observations = reader.journal.get_latest(self._cache.names)
        for record, _ in self.check_calls:
            if not (observation := observations.get(record.keys[0])):
                return False
            new = self._reader.get_finite_outputs(Observation(record, 0))
            old = reader.get_finite_outputs(observation)
            if new.keys() != old.keys() or not np.allclose(list(new.values()), list(old.values()), 1e-9, 0):
                return False
        return True


class CacheValidator:
    """Decides by check calls whether `cache` still describes the simulator, and records the decision.

    Validators with the same `session_id` share one validation. The caller holds the journal's write lock for
    `validate_cache` and `initialize_cache`.
    """

    def __init__(
        self,
        cache: EvaluationCache,
        dependencies: DependencyManifest,
        caller: CheckCaller,
        session_id: str | None,
    ) -> None:
        self._cache, self._journal, self._study = cache, cache.journal, cache.reader.study
        self._dependencies, self._caller, self._session_id = dependencies, caller, session_id
        self.is_validated = False

    def detect_changes(self) -> bool:
        """Return whether a change since the last validation calls for another."""
        if not self._dependencies.is_recorded:
            return False
        self._dependencies.check_concurrent_runs()
        if not find_unverified_changes(self._dependencies, self._study):
            return False
        self.is_validated = False
        return True

    def validate_cache(self, *, has_new_results: bool) -> list[PointKey]:
        """Make and store the check calls, and return their cache keys.

        `has_new_results` is whether this run has added to the cache, which may then mix two simulators.

        Raises
        ------
        ResultMismatchError
            If the simulator has changed.
        RunError
            If it has changed although its `version` has not, or if it no longer works.
        """
        dependencies, journal = self._dependencies, self._journal
        sessions = journal.read_metadata("sessions") or []
        changes = find_unverified_changes(dependencies, self._study) if dependencies.is_recorded else []
        if self._session_id in sessions and not changes:
            self.is_validated = True
            return []
        points, check_keys = self._cache.get_stored_points(), []
        keys = self._cache.resolve_cache_keys(points, exact=True)[1] if len(points) else []
        if len(revalidation := Revalidation(self._cache, points, keys, self._caller)):
            with journal.reserve_disk_space():
                dependencies.begin_calls()
                self._compare_results(revalidation, changes, has_new_results)
                if changes and revalidation.retry_failure():
                    log_message("A call that failed now works, so the failed calls will be made again.")
                    is_usable, records = self._cache.reader.get_usable_mask, self._cache.get_records(keys)
                    journal.mark_retryable(record for record in records if not is_usable(record).all())
                check_keys = self._store_check_calls(revalidation.check_calls)
        if changes:
            stored_count = sum(len(journal.get_latest(names)) for names in journal.variable_sets)
            is_complete = stored_count == len(points) + len(check_keys)
            record_verified_changes(dependencies, self._study, changes, is_complete=is_complete)
        if self._session_id:
            journal.write_metadata("sessions", [*sessions[-SETTINGS.max_sessions :], self._session_id])
        self.is_validated = True
        return check_keys

    def initialize_cache(self, check_calls: list[CheckCall]) -> list[PointKey]:
        """Store `check_calls` in the empty cache, which is then valid, and return their cache keys."""
        self._dependencies.begin_calls()
        keys = self._store_check_calls(check_calls)
        self.is_validated = True
        return keys

    def _compare_results(self, revalidation: Revalidation, changes: list[str], has_new_results: bool) -> None:
        """Return if the cached results hold after `changes`, and otherwise invalidate them and raise."""
        if changes:
            rows, reason = (
                revalidation.select_rows(CHANGE_CHECK_COUNT),
                f"since {format_list(changes)} changed",
            )
        else:
            rows = revalidation.select_rows(ROUTINE_CHECK_COUNT, cover_levels=False)
            reason = "before adding to them"
        log_message(f"Repeating {len(rows)} of the stored calls to check that they still hold, {reason}.")
        revalidation.call_rows(rows)

        dependencies, test = self._dependencies, revalidation.test
        is_pinned = dependencies.blackbox.spec.version is not None
        suspected_labels = []
        if not is_pinned:
            suspected_labels = [label for label in dependencies.find_suspected_changes() if label in changes]
        read_labels = [label for label in suspected_labels if self._was_read(label, revalidation.check_calls)]
        drift: Drift | None
        if read_labels:
            # Reading a changed dependency proves the change. A differing output only illustrates it.
            cells = ((row, column) for row in rows for column in test.find_unequal_outputs(row))
            drift = next((test.describe_drift(row, column) for row, column in cells), None)
        elif not (drift := test.find_drift(rows)):
            return

        if is_pinned:
            cause = f" after a change of {format_list(changes)}" if changes else ""
            raise RunError(
                f"A repeated call differs from the stored one{cause}: {drift}. The stored calls are those of "
                "another black box. Change blackbox.version, or undo the change."
            )
        if suspected_labels and not has_new_results:
            dependencies.confirm_dependencies(read_labels or suspected_labels)
        else:
            self._invalidate_cache(revalidation)
        cause = format_list(read_labels or suspected_labels) or "something that it reads unseen"
        evidence = f" (in a repeated call, {drift})" if drift else ""
        message = f"The black box has changed, so its earlier calls are kept but unused: {cause}{evidence}."
        raise ResultMismatchError(message, revalidation.check_calls)

    def _was_read(self, label: str, check_calls: list[CheckCall]) -> bool:
        """Return whether a check call read the dependency `label` as it is now, without modifying it."""
        for _, accesses in check_calls:
            modified = (accesses.written, accesses.modified_before_read, accesses.modified_after_read)
            if label not in accesses.confirmed or any(label in labels for labels in modified):
                continue
            if accesses.states[label] == compute_label_state(label, self._dependencies.blackbox.directory):
                return True
        return False

    def _invalidate_cache(self, revalidation: Revalidation) -> None:
        """Mark the cache as stale. If the change reverted an earlier one, restore the previous cache."""
        dependencies = self._dependencies
        for related in find_related_manifests(dependencies.blackbox, dependencies.store):
            if related.has_drifted and not related.find_changed_labels():
                related.journal.load_new_records()
                if revalidation.matches_journal(OutputReader(self._study, related.journal)):
                    related.has_drifted = False
                    related.save()
        dependencies.has_drifted = True
        dependencies.save()

    def _store_check_calls(self, check_calls: list[CheckCall]) -> list[PointKey]:
        """Store each check call under its point's next replicate index, and return the cache keys."""
        next_indices, keys = Counter[PointKey](), []
        for record, accesses in check_calls:
            point = record.keys[0][:-1]
            while (*point, next_indices[point]) in self._cache.observations:
                next_indices[point] += 1
            index = next_indices[point]
            self._dependencies.record_accesses(accesses)
            self._journal.append(replace(record, replicates=[index] if index else []))
            keys.append((*point, index))
        return keys
