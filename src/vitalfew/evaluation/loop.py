"""The ask-and-tell loop, which every strategy runs in: in a study, and in `Optimizer`.

`EvaluationLoop` numbers the points that a strategy requests and logs them. `run_strategy` answers it through
an `Evaluator`, and so on local workers, on a Dask cluster, or by `pending` and `submit`. `Optimizer` answers
it with what its caller tells.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from vitalfew.data.dataset import REPLICATE, ROLE, Dataset, Points, concat_tables, get_replicate_indices
from vitalfew.data.requests import Role
from vitalfew.data.strategy import Checkpointable, Strategy
from vitalfew.evaluation.evaluator import Evaluator, PendingEvaluationsError
from vitalfew.problem.space import Space
from vitalfew.store.round_log import RoundLog
from vitalfew.utils.progress import PROGRESS_LISTENER, Progress
from vitalfew.utils.records import Document


@dataclass(eq=False)
class LoopState:
    """All that a loop needs to continue. Its tables are labelled by request number, from 0.

    Attributes
    ----------
    initial : Dataset
        The evaluations that preceded the loop, with negative labels.
    results : Dataset
        The answered requests.
    pending : DataFrame
        The unanswered requests.
    request_count : int
    strategy_state : dict
        The state of a `Checkpointable` strategy after its last `ask`.
    """

    initial: Dataset
    results: Dataset
    pending: Points
    request_count: int = 0
    strategy_state: Document = field(default_factory=dict)

    @classmethod
    def from_pending(cls, pending: Points) -> LoopState:
        """Return the state of a loop that has requested `pending`, which may be empty, and has no result."""
        empty = Dataset(pending[:0].drop(columns=[REPLICATE, ROLE], errors="ignore"), pd.DataFrame())
        return cls(empty, empty, pending, len(pending))

    @property
    def dataset(self) -> Dataset:
        """The initial evaluations, followed by the results."""
        return self.initial + self.results if len(self.results) else self.initial

    def add_requests(self, points: Points) -> Points:
        """Give `points` the next request numbers, and return them as they are now pending."""
        points = points.set_axis(range(self.request_count, self.request_count + len(points)))
        self.request_count += len(points)
        self.pending = pd.concat([self.pending, points]) if len(self.pending) else points
        return points

    def add_results(self, results: Dataset) -> None:
        """Answer the pending requests whose numbers label `results`."""
        self.pending = self.pending.drop(results.points.index)
        self.results += results
        if not self.results.points.index.is_monotonic_increasing:
            self.results = self.results[np.argsort(self.results.points.index)]


class EvaluationLoop:
    """Asks `strategy` for rounds of points until `state` holds `budget` requests.

    Parameters
    ----------
    strategy : Strategy
        It is restored from `state.strategy_state`.
    budget : int
    state : LoopState
        Updated in place. The caller reports results by `state.add_results`.
    log : RoundLog, optional
        Receives each round before `ask` returns it.
    prepare_points : callable, optional
        Converts the strategy's points before they become pending.
    """

    def __init__(
        self,
        strategy: Strategy,
        budget: int,
        state: LoopState,
        *,
        log: RoundLog | None = None,
        prepare_points: Callable[[Points], Points] | None = None,
    ) -> None:
        self.budget, self.state = budget, state
        self._strategy, self._log, self._prepare_points = strategy, log, prepare_points
        if state.strategy_state and isinstance(strategy, Checkpointable):
            strategy.set_state(state.strategy_state)

    @property
    def is_exhausted(self) -> bool:
        """Whether the budget is spent or the log records the end of the strategy."""
        return self.state.request_count >= self.budget or bool(self._log and self._log.is_finished)

    def ask(self) -> Points:
        """Return the next round. It is empty if the strategy has finished or needs the pending results."""
        state = self.state
        if self.is_exhausted:
            return state.pending[:0]
        points = self._strategy.ask(state.dataset, state.pending, self.budget - state.request_count)
        if isinstance(self._strategy, Checkpointable):
            state.strategy_state = self._strategy.get_state()
        if not len(points):
            return points
        if REPLICATE in points:
            points = points.copy()
            points[REPLICATE] = get_replicate_indices(points)
        if self._prepare_points:
            points = self._prepare_points(points)
        if self._log:
            self._log.append(points.to_dict("list"), state.strategy_state)
        return state.add_requests(points)

    def log_completion(self) -> None:
        """Log the end of a strategy that stopped by itself, so that a larger budget does not resume it."""
        if self._log and not self.is_exhausted and getattr(self._strategy, "has_converged", True):
            self._log.append({})


def run_strategy(
    evaluator: Evaluator,
    build_dataset: Callable[[pd.DataFrame], Dataset],
    strategy: Strategy,
    label: str,
    budget: int,
    *,
    role: Role,
    initial: pd.DataFrame | None = None,
    log_key: str | None,
    monitor_failures: bool = False,
    shuffle: bool = False,
    overlap_rounds: bool = False,
) -> pd.DataFrame:
    """Run `strategy` to its end, and return the table of its evaluations in the order of their requests.

    Parameters
    ----------
    evaluator : Evaluator
    build_dataset : callable
        Extracts the points and outputs from a table of results.
    strategy : Strategy
    label : str
        The title of the progress display.
    budget : int
        The maximum number of requests.
    role : Role
        The role of the requests for which the strategy gives none.
    initial : DataFrame, optional
        Results that the strategy sees besides its own.
    log_key : str or None
        The name of the round log. A resumed or upgraded run evaluates the logged rounds, and asks the
        strategy only for later ones. None where an artifact already holds the points.
    monitor_failures : bool
        Stop if the evaluations fail too many times in a row.
    shuffle : bool
        Evaluate the points of a round in random order.
    overlap_rounds : bool
        Ask for another round whenever a worker is free.

    Raises
    ------
    PendingEvaluationsError
        If the strategy needs results that must be submitted from elsewhere.
    """
    log = open_round_log(evaluator, log_key) if log_key else None
    state = LoopState.from_pending(get_logged_points(evaluator.space, log))
    if log and log.strategy_state:
        state.strategy_state = log.strategy_state
    loop = EvaluationLoop(strategy, budget, state, log=log)
    driver = _LoopDriver(loop, evaluator, build_dataset, label)
    if initial is not None and len(initial):
        state.initial = driver.convert_table(initial).assign_negative_index()
    with Progress(label, max(budget, state.request_count)) as progress:
        evaluate = partial(
            evaluator.evaluate,
            progress=progress,
            role=role,
            monitored_count=budget if monitor_failures else 0,
            shuffle=shuffle,
            fetch_points=driver.fetch_points if overlap_rounds else None,
        )
        if len(state.pending):
            driver.evaluate_round(evaluate, state.pending)
        while len(points := loop.ask()):
            PROGRESS_LISTENER.get().run_batch(
                label, len(points), partial(driver.evaluate_round, evaluate, points)
            )
    if driver.external_points:
        raise PendingEvaluationsError(
            pd.concat(driver.external_points).drop_duplicates().reset_index(drop=True)
        )
    loop.log_completion()
    if not state.request_count:
        return evaluator.evaluate(state.pending)
    return concat_tables(driver.tables).sort_index().reset_index(drop=True)


def open_round_log(evaluator: Evaluator, key: str) -> RoundLog:
    return RoundLog(evaluator.journal.directory / "rounds" / f"{key}.jsonl")


def get_logged_points(space: Space, log: RoundLog | None) -> Points:
    """Return the points of all rounds in `log`, labelled by request number."""
    rounds = [pd.DataFrame(columns, dtype=object) for columns in log.rounds if columns] if log else []
    if not rounds:
        return pd.DataFrame(columns=space.names)
    return pd.concat(rounds, ignore_index=True).infer_objects()


class _LoopDriver:
    """Passes the results of `evaluator` to `loop`, and keeps their tables."""

    def __init__(
        self,
        loop: EvaluationLoop,
        evaluator: Evaluator,
        build_dataset: Callable[[pd.DataFrame], Dataset],
        label: str,
    ) -> None:
        self._loop, self._evaluator, self._build_dataset, self._label = loop, evaluator, build_dataset, label
        self.tables: list[pd.DataFrame] = []
        # The points whose results must be submitted from elsewhere.
        self.external_points: list[Points] = []

    def convert_table(self, table: pd.DataFrame) -> Dataset:
        dataset = self._build_dataset(table)
        if self._loop.is_exhausted:
            # No strategy will read the metadata, whose lookup is slow for a design of a million points.
            return dataset
        return replace(dataset, metadata=self._evaluator.build_metadata(table))

    def evaluate_round(self, evaluate: Callable[[Points], pd.DataFrame], points: Points) -> None:
        state = self._loop.state
        request_count = state.request_count
        try:
            table = evaluate(points)
        except PendingEvaluationsError as error:
            self.external_points.append(error.points)
            if len(error.points) < len(points):
                self._add_results(self._evaluator.get_finished(points))
            return
        if state.request_count > request_count or not points.index.isin(state.pending.index).all():
            # `fetch_points` ran meanwhile, so the pending points are no longer those of this round.
            self._add_results(self._evaluator.get_finished(state.pending))
        else:
            self._add_results(table.set_axis(points.index))

    def fetch_points(self, get_finished: Callable[[Points], pd.DataFrame]) -> Points:
        """Report the finished evaluations to the loop, and return its next points for a free worker."""
        self._add_results(get_finished(self._loop.state.pending))
        points = self._loop.ask()
        if len(points):
            PROGRESS_LISTENER.get().run_batch(self._label, len(points), lambda: None)
        return points

    def _add_results(self, table: pd.DataFrame) -> None:
        if len(table):
            self.tables.append(table)
            self._loop.state.add_results(self.convert_table(table))
