"""Flow control of the dispatcher: the number of points in a batch, and when failures stop a run."""

import math
from collections import Counter
from dataclasses import dataclass

from vitalfew.store.journal import JournalRecord
from vitalfew.study.schema import BlackboxSpec


@dataclass(frozen=True)
class PacingSettings:
    initial_batch_size: int = 4
    # A batch grows until it takes about this long, which bounds what a killed run can lose.
    target_batch_seconds: float = 2.0
    # The longest target duration, as a fraction of the timeout.
    max_timeout_fraction: float = 0.25
    max_growth_factor: int = 64
    # The maximum product of points and inputs in a batch.
    max_batch_cells: int = 1_000_000
    # A slow batch keeps doubling while that multiplies its time for each point by less than this.
    max_doubling_time_ratio: float = 0.7
    # A streak of failures stops the run once it is this improbable at the failure rate so far.
    streak_probability: float = 1e-6


SETTINGS = PacingSettings()


class BatchSizer:
    """The batch size, which adapts to the measured durations for a matrix function that states none."""

    def __init__(self, spec: BlackboxSpec, input_count: int) -> None:
        self._is_adaptive = spec.takes == "matrix" and spec.batch is None
        self.size = SETTINGS.initial_batch_size if self._is_adaptive else spec.batch or 1
        max_seconds = SETTINGS.max_timeout_fraction * (spec.timeout or math.inf)
        self._target_seconds = min(SETTINGS.target_batch_seconds, max_seconds)
        self._max_size = max(1, SETTINGS.max_batch_cells // input_count)
        self._can_double = spec.timeout is None
        self._seconds_per_point = math.inf
        self._used_sizes: set[int] = set()

    def take_size(self, max_size: int) -> int:
        """Return the size of the next batch, which exceeds `max_size` by at most one."""
        size = min(self.size, max_size)
        # The orientation of a square result is ambiguous. Of two different sizes, one is not square.
        if self._is_adaptive and size > 1 and self._used_sizes == {size}:
            size += 1
        self._used_sizes.add(size)
        return size

    def record_duration(self, point_count: int, seconds: float) -> None:
        """Adapt the size, given that a batch of `point_count` points took `seconds`."""
        if not self._is_adaptive or point_count < self.size:
            return
        growth_factor = min(SETTINGS.max_growth_factor, self._target_seconds / max(seconds, 1e-6))
        # A function with a long start-up is slow at any size, and still gains from doubling.
        has_gained = seconds / point_count < SETTINGS.max_doubling_time_ratio * self._seconds_per_point
        if seconds >= self._target_seconds and not has_gained:
            self._can_double = False
        self._seconds_per_point = seconds / point_count
        min_size = 2 * self.size if self._can_double else self.size
        self.size = min(max(int(self.size * growth_factor), min_size), self._max_size)


class CircuitBreaker:
    """Distinguishes a simulator that has stopped working from one that fails at some points.

    Parameters
    ----------
    max_failures : int
        The shortest streak of failures that opens the breaker after any success.
    max_initial_failures : int
        The streak that opens it before any success.
    success_count, failure_count : int
        The evaluations so far.
    """

    def __init__(
        self, max_failures: int, max_initial_failures: int, success_count: int, failure_count: int
    ) -> None:
        self._max_failures, self._max_initial_failures = max_failures, max_initial_failures
        self.success_count, self._failure_count = success_count, failure_count
        # The records since the last success, and the number of their points that will not be retried.
        self.streak_records: list[JournalRecord] = []
        self.streak_length = 0
        self._returned_outputs: set[str] = set()
        # By output: the number of successful records that lacked it, and the last reason.
        self._missing_counts: Counter[str] = Counter()
        self._missing_reasons: dict[str, str] = {}

    def record_failure(self, record: JournalRecord, *, is_final: bool) -> None:
        self.streak_records.append(record)
        if is_final:
            self.streak_length += len(record.attempts)

    def record_success(
        self, point_count: int, output_names: set[str], missing_reasons: dict[str, str]
    ) -> None:
        """End the streak, with `point_count` points that gave `output_names` but not `missing_reasons`."""
        self.success_count += point_count
        self._failure_count += self.streak_length
        self.streak_records, self.streak_length = [], 0
        self._returned_outputs |= output_names
        self._missing_counts.update(missing_reasons.keys())
        self._missing_reasons |= missing_reasons

    @property
    def is_open(self) -> bool:
        """Whether the streak is too long for the failure rate, as estimated by Laplace's rule."""
        if not self.success_count:
            return self.streak_length >= self._max_initial_failures
        failure_rate = (self._failure_count + 1) / (self._failure_count + self.success_count + 2)
        improbable_length = math.log(SETTINGS.streak_probability) / math.log(failure_rate)
        return self.streak_length >= max(self._max_failures, improbable_length)

    @property
    def missing_outputs(self) -> dict[str, str]:
        """The reason for each output that `max_failures` successful records lacked, and none gave."""
        return {
            name: self._missing_reasons[name]
            for name, count in self._missing_counts.items()
            if count >= self._max_failures and name not in self._returned_outputs
        }
