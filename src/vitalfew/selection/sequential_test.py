"""The strategy that repeats earlier points with variables frozen, so that a pair costs one evaluation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import pandas as pd

from vitalfew.data.dataset import Dataset, Points
from vitalfew.problem.space import Space
from vitalfew.selection.confidence_bounds import (
    MAX_BOUND_TO_TOLERANCE,
    compute_analysis_confidence,
    compute_upper_bound_factor,
    count_analyses,
)
from vitalfew.selection.confirmation import PAIRED_METHOD, Evidence
from vitalfew.selection.factor_fixing import Proposal
from vitalfew.utils.progress import log_message
from vitalfew.utils.records import Document, StoredRecord

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class SequentialTestSettings:
    """Tuned constants."""

    # The shares of the pairs before each interim analysis, for one, two and three analyses in all.
    interim_shares: tuple[tuple[float, ...], ...] = ((), (0.4,), (0.3, 0.72))
    # A fallback set aims at this share of the largest loss that could still pass.
    fallback_loss_share: float = 0.6
    # The loss is assumed to grow with this power of the ratio of frozen to kept variables.
    loss_exponent: float = 1.6


SETTINGS = SequentialTestSettings()


@dataclass
class SequentialTestState(StoredRecord):
    # The set under test: 0 for the proposal, and otherwise the position of its fallback set, from 1.
    fallback_count: int = 0
    # The index of the first pair that tests this set.
    first_pair: int = 0
    # The analyses completed so far.
    analysis_count: int = 0

    SCHEMA: ClassVar = {"retreats": "fallback_count", "first_pair": "first_pair", "looks": "analysis_count"}


class PairedSample(NamedTuple):
    """The evaluations that test one set: its pairs, and then the replicates."""

    # Their indices among the test's own evaluations, and the rows that they start from.
    evaluation_ids: list[int]
    base_rows: list[int]
    pair_count: int
    # The number of sets that may be tested, and the number of pairs that will decide this one.
    analysis_count: int
    planned_pair_count: int


@dataclass(eq=False)
class SequentialTest:
    """Evaluates the first analysis's pairs, then replicates that detect noise, and then the other pairs."""

    space: Space
    proposal: Proposal
    tolerance: float
    # Rows of the screening's dataset.
    pair_rows: list[int]
    replicate_rows: list[int]
    # Tests a proposal with this strategy's own evaluations.
    compute_evidence: Callable[[Proposal, Dataset, PairedSample], dict[str, Evidence]]
    state: SequentialTestState = field(default_factory=SequentialTestState)

    def get_state(self) -> Document:
        return {"format": CHECKPOINT_FORMAT, "course": self.state.to_document()}

    def set_state(self, checkpoint: Document) -> None:
        if checkpoint.get("format") == CHECKPOINT_FORMAT:
            self.state = SequentialTestState.from_document(checkpoint["course"])

    @property
    def max_analysis_count(self) -> int:
        return min(count_analyses(len(self.pair_rows)), 1 + len(self.proposal.fallback_sets))

    def ask(self, dataset: Dataset, pending: Points, count: int) -> Points:
        if len(pending):
            return pending[:0]
        state, completed_count = self.state, max(len(self.pair_rows) - count, 0)
        if completed_count and completed_count == self._analysis_pair_counts[state.analysis_count]:
            state.analysis_count += 1
            first_row = len(dataset) - completed_count - len(self.replicate_rows)
            self._run_interim_analysis(dataset[first_row:], completed_count)
        if completed_count == self._final_pair_count:
            return pending[:0]
        frozen = self.proposal.get_fallback(state.fallback_count).frozen
        rows = self.pair_rows[completed_count : self._analysis_pair_counts[state.analysis_count]]
        points = self.space.project_to_feasible(dataset.points.iloc[rows].assign(**frozen), frozen)
        if self.replicate_rows and not completed_count:
            points = pd.concat([points, dataset.build_replicates(self.replicate_rows)])
        return points.iloc[-count:].reset_index(drop=True)

    def get_paired_sample(self, completed_count: int) -> PairedSample:
        """Return the sample for the set under test, once `completed_count` pairs have been evaluated."""
        pairs = range(self.state.first_pair, completed_count)
        first_batch_size, replicate_count = self._analysis_pair_counts[0], len(self.replicate_rows)
        ids = [pair if pair < first_batch_size else pair + replicate_count for pair in pairs]
        return PairedSample(
            evaluation_ids=[*ids, *range(first_batch_size, first_batch_size + replicate_count)],
            base_rows=[self.pair_rows[pair] for pair in pairs] + self.replicate_rows,
            pair_count=len(pairs),
            analysis_count=self.max_analysis_count,
            planned_pair_count=self._final_pair_count - pairs.start,
        )

    @property
    def _analysis_pair_counts(self) -> list[int]:
        """The cumulative number of pairs at each analysis. The pairs from outliers come first."""
        outlier_count = len(set(self.pair_rows) & set(self.proposal.outlier_rows))
        shares = (*SETTINGS.interim_shares[self.max_analysis_count - 1], 1)
        return [outlier_count + round(share * (len(self.pair_rows) - outlier_count)) for share in shares]

    @property
    def _final_pair_count(self) -> int:
        """Of three analyses, the second decides the first set, so that pairs remain if it is rejected."""
        if self.max_analysis_count == 3 and not self.state.fallback_count:
            return self._analysis_pair_counts[1]
        return len(self.pair_rows)

    def _run_interim_analysis(self, evaluations: Dataset, completed_count: int) -> None:
        """If the current set is rejected, fall back to one that the remaining pairs should confirm."""
        proposal = self.proposal.get_fallback(self.state.fallback_count)
        evidence = self.compute_evidence(proposal, evaluations, self.get_paired_sample(completed_count))
        rejections = [result for result in evidence.values() if result.is_rejected]
        if not rejections or not proposal.fallback_sets:
            return
        # A smaller set is no remedy for failed evaluations or for an outlier that vanished.
        if any(result.method != PAIRED_METHOD for result in rejections):
            return
        confidence = compute_analysis_confidence(self.max_analysis_count)
        bound_factor = compute_upper_bound_factor(len(self.pair_rows) - completed_count, confidence)
        target_loss = (
            SETTINGS.fallback_loss_share * self.tolerance * min(MAX_BOUND_TO_TOLERANCE / bound_factor, 1)
        )
        loss_ratio = target_loss / max(target_loss, *(result.loss for result in rejections))
        max_odds = self._compute_frozen_odds(proposal.frozen) * loss_ratio ** (1 / SETTINGS.loss_exponent)
        skipped_count = sum(
            self._compute_frozen_odds(names) > max_odds for names, _ in proposal.fallback_sets
        )
        self.state.fallback_count += min(skipped_count + 1, len(proposal.fallback_sets))
        self.state.first_pair = completed_count
        log_message("The pairs so far lost more than the surrogate expected, so the rest test a smaller set.")

    def _compute_frozen_odds(self, frozen: Iterable[str]) -> float:
        """Return the ratio of frozen to kept variables."""
        kept_count = len(set(self.space.varying.names).difference(frozen))
        return len(self.space.varying) / max(kept_count, 1) - 1
