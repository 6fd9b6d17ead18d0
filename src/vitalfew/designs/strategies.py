"""Strategies that evaluate a precomputed design."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from vitalfew.data.dataset import Dataset, Points
from vitalfew.utils.progress import log_message

# The stopping criterion is evaluated each time the evaluations have grown by this factor.
GROWTH_FACTOR = 1.25


@dataclass(frozen=True, eq=False)
class FixedDesign:
    """Every point, in one batch."""

    points: Points

    def ask(self, calls: Dataset, pending: Points, count: int) -> Points:
        return self.points.iloc[len(calls) + len(pending) :][:count]


@dataclass(frozen=True, eq=False)
class EarlyStopping:
    """Growing prefixes of a design, until two consecutive ones give the same, complete verdict."""

    points: Points
    input_count: int
    # Returns a dataset's verdict, or None if it has none, and whether that decides every variable.
    evaluate_criterion: Callable[[Dataset], tuple[Hashable, bool]]
    # How many of the first points have results already.
    reused_count: int = 0

    def ask(self, calls: Dataset, pending: Points, count: int) -> Points:
        if len(pending):
            return self.points[:0]
        previous_size, size = 0, max(3 * self.input_count, 20, self.reused_count)
        while size < len(calls):
            previous_size, size = size, int(size * GROWTH_FACTOR)
        if size > len(calls):
            return self.points.iloc[len(calls) : size][:count]
        if previous_size:
            verdict, is_decided = self.evaluate_criterion(calls)
            if is_decided and verdict == self.evaluate_criterion(calls[:previous_size])[0]:
                log_message(
                    f"Stopping after {size:,} of {len(self.points):,} calls: two interim analyses agree."
                )
                return self.points[:0]
        return self.points.iloc[size : int(size * GROWTH_FACTOR)][:count]
