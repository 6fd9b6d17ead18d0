"""The evaluations that verify any optimizer's result: tests for noise, and replicates of what is reported.

An optimizer only proposes points. Around it, this strategy replicates an early design to detect noise,
evaluates any imported row that would be reported, and reserves the last evaluations to replicate the result.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset, Points
from vitalfew.data.noise import count_required_ties
from vitalfew.data.sentinels import mask_sentinels, mask_suspected_sentinels
from vitalfew.data.strategy import Checkpointable
from vitalfew.optimize.candidates import select_candidate
from vitalfew.optimize.dispatch import get_goal_handler
from vitalfew.optimize.incumbent import estimate_from_replicates
from vitalfew.optimize.interface import OptimizationProblem, get_optimizer_factory
from vitalfew.optimize.models.encoding import Encoding
from vitalfew.optimize.models.history import History, HistoryBuilder
from vitalfew.problem.goal_values import GoalValues
from vitalfew.utils.arrays import Vector
from vitalfew.utils.parallel import limit_blas_threads
from vitalfew.utils.progress import log_message
from vitalfew.utils.records import Document, StoredRecord

STATE_KEY = "verification"


@dataclass(frozen=True)
class VerificationSettings:
    # Detected noise is measured with at least this many degrees of freedom.
    min_degrees_of_freedom: int = 3
    # A search with a smaller budget tests for noise only at its end.
    min_budget_for_early_test: int = 10
    # Under noise, the share of the budget that replicates the result: without constraints, and with them.
    unconstrained_share: float = 0.1
    constrained_share: float = 0.2
    min_replicates: int = 4
    # Beyond this count, one more replicate narrows an interval by under 2%.
    max_replicates: int = 30
    # The maximum shares of the budget that are reserved for replicates, and for imported rows on a front.
    max_reserved_share: float = 0.25
    max_imported_share: float = 0.5
    # A candidate is rejected once it would fail even if its mean were this many standard errors better.
    futility_std: float = 0.5
    # The same before it has `min_replicates`.
    early_futility_std: float = 1.5
    # The random points from which a second design is drawn, if the optimizer could move no variable.
    sample_count: int = 64


SETTINGS = VerificationSettings()


@dataclass
class VerificationState(StoredRecord):
    """A replicate may fail or be evaluated externally, so requests are counted, and not results."""

    early_request_count: int = 0
    # The evaluations whose replicates or real results have been requested, once for each request.
    requested_ids: list[int] = field(default_factory=list)
    # Under noise: the first evaluation of the design under test, and those of the rejected designs.
    candidate_id: int | None = None
    rejected_ids: list[int] = field(default_factory=list)

    SCHEMA: ClassVar = {
        "early_request_count": "early_request_count",
        "requested": "requested_ids",
        "candidate": "candidate_id",
        "rejected": "rejected_ids",
    }


class VerifiedOptimizer:
    """The optimizer that `name`, a value of `optimize.optimizer`, selects, with verification around it."""

    def __init__(self, name: str, problem: OptimizationProblem) -> None:
        self._problem = problem
        self._optimizer = get_optimizer_factory(name)(problem)
        self._handler = get_goal_handler(problem.goal)
        self._history_builder = HistoryBuilder(problem, Encoding(problem.space, problem.fixed_values))
        self._needs_replicates: bool = getattr(self._optimizer, "needs_replicates", True)
        self._state = VerificationState()
        self._reserved_count = 0
        self._is_noise_known = False
        self._is_resumed = False
        # Whether the optimizer stopped by itself, so that a larger budget would not change its result.
        self.has_converged = False

    def get_state(self) -> Document:
        state = self._optimizer.get_state() if isinstance(self._optimizer, Checkpointable) else {}
        return state | {STATE_KEY: self._state.to_document()}

    def set_state(self, checkpoint: Document) -> None:
        self._state = VerificationState.from_document(checkpoint.get(STATE_KEY, {}))
        if isinstance(self._optimizer, Checkpointable):
            self._optimizer.set_state(checkpoint)

    def ask(self, dataset: Dataset, pending: Points, count: int) -> Points:
        dataset = mask_sentinels(dataset.drop_superseded(), placeholders_only=self._problem.placeholders_only)
        budget = int((dataset.points.index >= 0).sum()) + len(pending) + count
        with limit_blas_threads():
            replicates = pending[:0]
            needs_history = dataset.is_imported.any() or not self._is_noise_known
            if needs_history and (history := self._build_history(dataset)):
                # A wrong row misleads the search most where it is the best, or an end of the front.
                if rows := self._find_imported_results(dataset, history, extremes_only=True):
                    return pending[:0] if len(pending) else self._request_evaluations(dataset, rows[:count])
                rows = self._find_imported_results(dataset, history, extremes_only=False)
                imported_count = min(len(rows), int(SETTINGS.max_imported_share * budget))
                self._reserved_count = self._count_reserved_replicates(history, budget) + imported_count
                if budget >= SETTINGS.min_budget_for_early_test and count > self._reserved_count:
                    replicates = self._test_for_noise(dataset, pending, history)
            points, search_count = pending[:0], count - self._reserved_count - len(replicates)
            if search_count > 0 and not self.has_converged:
                masked = dataset if self._problem.placeholders_only else mask_suspected_sentinels(dataset)
                points = self._optimizer.ask(masked, pending, search_count)[:search_count]
                self.has_converged = not (len(points) or len(pending) or len(replicates))
                if len(points):
                    self._state.candidate_id = None
            if tables := [table for table in (points, replicates) if len(table)]:
                return pd.concat(tables, ignore_index=True)
            if len(pending) or not (history := self._build_history(dataset)):
                return pending[:0]
            return self._verify_result(dataset, history, count, budget)[:count]

    def _build_history(self, dataset: Dataset) -> History | None:
        """Return None until a design has succeeded."""
        history = self._history_builder.build_history(dataset)
        return history if history and history.is_design.any() else None

    def _evaluate_designs(self, dataset: Dataset, history: History, *, with_imported: bool) -> GoalValues:
        """Return the designs' goal values. An imported row no longer counts once it has been requested."""
        is_excluded = history.is_imported
        if with_imported:
            is_excluded = is_excluded & np.isin(history.evaluation_ids, self._state.requested_ids)
        return self._problem.goal.evaluate(dataset.columns).keep_rows(history.is_design & ~is_excluded)

    def _find_imported_results(self, dataset: Dataset, history: History, *, extremes_only: bool) -> list[int]:
        """Return the imported rows that would be reported if the simulator had evaluated them."""
        if not history.is_imported.any():
            return []
        values = self._evaluate_designs(dataset, history, with_imported=True)
        rows = self._handler.result_type.find_reported_rows(values, extremes_only=extremes_only)
        return [row for row in dict.fromkeys(rows) if history.is_imported[row] and values.is_finite[row]]

    def _request_evaluations(self, dataset: Dataset, rows: list[int]) -> Points:
        self._state.requested_ids += dataset.points.index[rows].tolist()
        return dataset.build_replicates(rows)

    def _count_reserved_replicates(self, history: History, budget: int) -> int:
        """Return how many evaluations of the whole `budget` the optimizer leaves to replicate its result."""
        if not self._needs_replicates or (history.is_stochastic and not self._handler.replicates_candidate):
            return 0
        if not history.is_stochastic:
            count = _count_required_ties(history)
        elif not history.has_noise:
            count = SETTINGS.min_replicates
        else:
            share, max_count = SETTINGS.unconstrained_share, SETTINGS.max_replicates
            if self._problem.goal.constraints:
                # A rejected candidate needs a successor.
                share, max_count = SETTINGS.constrained_share, 2 * SETTINGS.max_replicates
            count = int(np.clip(share * budget, SETTINGS.min_replicates, max_count))
        return min(count, int(SETTINGS.max_reserved_share * budget))

    def _test_for_noise(self, dataset: Dataset, pending: Points, history: History) -> Points:
        """Return the next replicate of an early design, if one is due."""
        state, groups = self._state, history.replicate_groups
        replicate_count = sum(len(rows) - 1 for rows in groups)
        if len(pending) and state.early_request_count > replicate_count:
            return pending[:0]
        required = SETTINGS.min_degrees_of_freedom if history.is_stochastic else _count_required_ties(history)
        if not self._needs_replicates or replicate_count >= required or state.early_request_count > required:
            # Quantization shows only once several designs have given different values.
            min_row_count = history.x.shape[1] + SETTINGS.min_budget_for_early_test
            self._is_noise_known = history.is_successful.sum() > min_row_count
            return pending[:0]
        values = self._evaluate_designs(dataset, history, with_imported=False)
        if not values.is_finite.any():
            return pending[:0]
        state.early_request_count += 1
        return dataset.build_replicates([groups[0][0] if groups else values.best_row], pending)

    def _verify_result(self, dataset: Dataset, history: History, count: int, budget: int) -> Points:
        """Return the next verifying evaluations, once the optimizer has stopped and nothing is pending."""
        no_points = dataset.points[:0]
        if rows := self._find_imported_results(dataset, history, extremes_only=False):
            return self._request_evaluations(dataset, rows[:count])
        # If the optimizer could move no variable, scores still need a second point.
        if len(np.unique(history.x, axis=0)) == 1 and len(points := self._sample_second_point(history)):
            return points
        values = self._evaluate_designs(dataset, history, with_imported=False)
        if not (self._needs_replicates and values.is_finite.any()):
            return no_points
        if not history.is_stochastic:
            row = values.best_row
            request_count = self._state.requested_ids.count(history.evaluation_ids[row])
            replicate_count = max(len(history.find_replicate_rows(row)) - 1, request_count)
            is_verified = replicate_count >= _count_required_ties(history)
            return no_points if is_verified else self._request_evaluations(dataset, [row])
        reserved_count = self._count_reserved_replicates(history, budget)
        if self.has_converged and not self._is_resumed and count > reserved_count:
            # The optimizer assumed a deterministic simulator when it stopped.
            self._is_resumed, self._reserved_count = True, reserved_count
            points = self._optimizer.ask(dataset, no_points, count - reserved_count)
            self.has_converged = not len(points)
            if len(points):
                return points[: count - reserved_count]
        if not self._handler.replicates_candidate:
            return no_points
        return self._replicate_candidate(dataset, history, count)

    def _sample_second_point(self, history: History) -> Points:
        encoding = history.composite.encoding
        points = encoding.sample_points(SETTINGS.sample_count, np.random.default_rng(self._problem.seed))
        is_new = (encoding.encode_points(points) != history.x[0]).any(axis=1)
        return points[is_new & encoding.space.is_feasible(points)][:1]

    def _replicate_candidate(self, dataset: Dataset, history: History, count: int) -> Points:
        """Replicate the current candidate while it may pass its feasibility test, or else start the next."""
        state, min_batch_size = self._state, SETTINGS.min_replicates - 1
        rows_by_id = {evaluation_id: row for row, evaluation_id in enumerate(history.evaluation_ids.tolist())}
        if state.candidate_id is not None and (row := rows_by_id.get(state.candidate_id)) is not None:
            request_count = state.requested_ids.count(state.candidate_id) + 1
            limit = SETTINGS.max_replicates if history.has_noise else SETTINGS.min_replicates
            remaining = min(count, limit - request_count)
            is_last_candidate = count < SETTINGS.min_replicates
            if history.is_successful[row] and (
                is_last_candidate or _may_pass_test(history, history.find_replicate_rows(row), remaining)
            ):
                if remaining <= 0:
                    log_message(
                        f"The intervals have settled, so stopping with {count:,} of the calls unspent."
                    )
                batch_size = min(remaining, max(min_batch_size, request_count))
                return self._request_evaluations(dataset, [row] * batch_size)
            state.rejected_ids.append(state.candidate_id)
        rejected_rows = [rows_by_id[rejected] for rejected in state.rejected_ids if rejected in rows_by_id]
        candidate = select_candidate(history, min(count, SETTINGS.max_replicates), rejected_rows)
        if isinstance(candidate, int):
            state.candidate_id = history.evaluation_ids[candidate].item()
            return self._request_evaluations(dataset, [candidate] * min(count, min_batch_size))
        state.candidate_id = int((history.evaluation_ids >= 0).sum())
        return dataset.points[:0] if candidate is None else candidate


def _count_required_ties(history: History) -> int:
    return count_required_ties(history.y[history.is_successful])


def _may_pass_test(history: History, rows: Vector, remaining: int) -> bool:
    """Return whether `remaining` more replicates may prove the point of `rows` feasible."""
    estimate = estimate_from_replicates(history, rows)
    if remaining <= 0:
        return estimate.is_feasible(history)
    futility = SETTINGS.early_futility_std if len(rows) < SETTINGS.min_replicates else SETTINGS.futility_std
    factor = estimate.bound_factor * np.sqrt(len(rows) / (len(rows) + remaining)) - futility
    factors = np.where(history.composite.is_equality, -estimate.bound_factor, factor)
    bounds = estimate.terms + factors * estimate.standard_errors
    return bool((history.get_constraint_values(bounds - history.equality_tolerances) <= 0).all())
