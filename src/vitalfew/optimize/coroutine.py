"""The adapter from an optimizer that calls its objective function to a strategy.

SciPy's optimizers have no ask-and-tell interface. So each runs as a coroutine, which is suspended whenever it
needs evaluations and resumed with their results. It searches the variables that screening kept, and then all.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from greenlet import getcurrent, greenlet

from vitalfew.data.dataset import Dataset, Points
from vitalfew.optimize.callback_objective import BudgetExhaustedError, CallbackObjective
from vitalfew.optimize.interface import OptimizationProblem
from vitalfew.optimize.models.encoding import Encoding
from vitalfew.utils.arrays import Vector
from vitalfew.utils.parallel import limit_blas_threads

# The maximum share of the budget for the first phase, in which the screening's frozen variables stay fixed.
MAX_REDUCED_PHASE_SHARE = 0.6


@dataclass(frozen=True, eq=False)
class Phase:
    """A search of the variables in the mask `is_free`, with the others as in the unit point `start`."""

    objective: CallbackObjective
    start: Vector
    is_free: Vector
    seed: int

    def get_best_point(self) -> Vector:
        """Return `start`, with the free variables of the best design so far."""
        return np.where(self.is_free, self.objective.x[self.objective.best_row], self.start)


class CoroutineStrategy:
    """The strategy that runs `minimize_phase` on each phase of `problem`."""

    def __init__(self, minimize_phase: Callable[[Phase], None], problem: OptimizationProblem) -> None:
        self._minimize_phase, self._problem = minimize_phase, problem
        self._coroutine: greenlet | None = None
        # The id of the first evaluation that the coroutine has not received.
        self._next_id = 0

    def ask(self, dataset: Dataset, pending: Points, count: int) -> Points:
        if len(pending) or (self._coroutine is not None and self._coroutine.dead):
            return pending[:0]
        next_id = int(dataset.points.index.max()) + 1 if len(dataset) else 0
        # These optimizers take one result per point.
        dataset = dataset[np.flatnonzero(~dataset.points.duplicated().to_numpy() | dataset.is_imported)]
        with limit_blas_threads():
            if self._coroutine is not None:
                points = self._coroutine.switch(
                    dataset[np.flatnonzero(dataset.points.index >= self._next_id)]
                )
            elif dataset.outputs.notna().any(axis=None):
                self._coroutine = greenlet(self._run_phases)
                points = self._coroutine.switch(self._build_objective(dataset, count))
            else:
                # The objective needs the outputs' names, which only a successful evaluation gives.
                return self._sample_starting_point(len(dataset))
        self._next_id = next_id
        return pending[:0] if self._coroutine.dead else points

    def _build_objective(self, dataset: Dataset, remaining_budget: int) -> CallbackObjective:
        first_success = int(dataset.outputs.notna().any(axis=1).argmax())
        initial_count = max(int((dataset.points.index < 0).sum()), first_success + 1)
        initial, replayed = dataset[:initial_count], dataset[initial_count:]
        budget = len(replayed) + remaining_budget
        return CallbackObjective(self._problem, initial, replayed, budget, _await_results)

    def _sample_starting_point(self, failure_count: int) -> Points:
        problem = self._problem
        encoding = Encoding(problem.space, problem.fixed_values)
        if failure_count:
            return encoding.sample_points(1, np.random.default_rng([problem.seed, failure_count]))
        return encoding.decode_points(encoding.encode_points(pd.DataFrame([problem.space.nominal])))

    def _run_phases(self, objective: CallbackObjective) -> None:
        problem, names = self._problem, objective.box.names
        is_movable = ~np.isin(names, list(problem.fixed_values))
        is_kept = is_movable & ~np.isin(names, list(problem.frozen))
        values = problem.space.nominal | problem.fixed_values
        frozen_values = values | problem.frozen | problem.fixed_values
        nominal, start = objective.to_unit(pd.DataFrame([values, frozen_values]))
        with suppress(BudgetExhaustedError):
            best = np.where(is_kept, objective.x[objective.goal_values.best_row], start)
            objective.evaluate(np.array([nominal, best]))
            if is_kept.any() and (is_movable & ~is_kept).any():
                phase_budget = int(np.ceil(MAX_REDUCED_PHASE_SHARE * objective.remaining_budget))
                objective.limit = objective.evaluation_count + phase_budget
                with suppress(BudgetExhaustedError):
                    self._minimize_phase(Phase(objective, start, is_kept, problem.seed))
                objective.limit = objective.budget
            self._minimize_phase(Phase(objective, start, is_movable, problem.seed))


def _await_results(points: Points) -> Dataset:
    """Suspend the coroutine, so that `ask` returns `points`, until their results arrive."""
    caller = getcurrent().parent
    assert caller is not None
    return caller.switch(points)
