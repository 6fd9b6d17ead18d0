"""SciPy's COBYQA on the continuous variables."""

from functools import partial

import numpy as np
from scipy.optimize import NonlinearConstraint, minimize

from vitalfew.optimize.coroutine import CoroutineStrategy, Phase
from vitalfew.problem.goal_values import GoalValues
from vitalfew.utils.arrays import Vector


def minimize_phase(phase: Phase) -> None:
    objective, start = phase.objective, phase.get_best_point()
    is_free = phase.is_free & ~objective.box.is_discrete
    if not (is_free.any() and objective.remaining_budget):
        return
    origin = start[is_free].clip(0, 1)

    def evaluate_step(step: Vector) -> GoalValues:
        point = start.copy()
        point[is_free] = (origin + step).clip(0, 1)
        return objective.evaluate_penalized(point)[0]

    # A small backoff, since COBYQA ends on either side of a constraint.
    constraint = NonlinearConstraint(lambda step: evaluate_step(step).margins, 1e-7, np.inf)
    minimize(
        lambda step: evaluate_step(step).cost,
        np.zeros(len(origin)),
        method="COBYQA",
        bounds=np.column_stack([-origin, 1 - origin]),
        constraints=[constraint] if objective.goal.constraints else [],
        options={
            "initial_tr_radius": 0.1,
            "final_tr_radius": 1e-6,
            "maxfev": 3 * objective.remaining_budget + 10,
        },
    )


strategy = partial(CoroutineStrategy, minimize_phase)
