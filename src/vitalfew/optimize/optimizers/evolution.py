"""SciPy's differential evolution from the best evaluations so far. Each generation is one batch."""

from functools import partial

import numpy as np
from scipy.optimize import NonlinearConstraint, differential_evolution

from vitalfew.optimize.coroutine import CoroutineStrategy, Phase
from vitalfew.problem.goal_values import GoalValues
from vitalfew.utils.arrays import Matrix


def minimize_phase(phase: Phase) -> None:
    objective, start, is_free = phase.objective, phase.get_best_point(), phase.is_free
    dimension = is_free.sum()

    def evaluate_population(members: Matrix) -> GoalValues:
        members = members.reshape(dimension, -1).T
        points = np.tile(start, (len(members), 1))
        points[:, is_free] = members
        return objective.evaluate_penalized(points)

    population_size = int(np.clip(objective.remaining_budget // 8, 5, 10 * dimension))
    population = np.random.default_rng(phase.seed).random((population_size, dimension))
    best_points = objective.x[objective.goal_values.rank_rows()[:population_size]][:, is_free].clip(0, 1)
    population[: len(best_points)] = best_points
    constraint = NonlinearConstraint(lambda members: evaluate_population(members).margins.T, 0, np.inf)
    differential_evolution(
        lambda members: evaluate_population(members).cost,
        [(0, 1)] * dimension,
        init=population,
        x0=start[is_free].clip(0, 1),
        constraints=[constraint] if objective.goal.constraints else (),
        maxiter=objective.remaining_budget,
        tol=1e-8,
        polish=False,
        vectorized=True,
        updating="deferred",
        rng=phase.seed,
    )


strategy = partial(CoroutineStrategy, minimize_phase)
