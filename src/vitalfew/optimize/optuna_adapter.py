"""Optuna studies that start from existing evaluations."""

from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.box import BoxTransform, extract_point
from vitalfew.problem.goal_values import GoalValues
from vitalfew.problem.variables import Variable
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError

MAX_INITIAL_TRIALS = 1_000


def import_optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise InputError('That needs Optuna: install vitalfew with its "optuna" extra.') from None
    return optuna


def _build_distribution(variable: Variable) -> Any:
    distributions = import_optuna().distributions
    if variable.choices:
        return distributions.CategoricalDistribution(variable.choices)
    low, high = variable.bounds
    if variable.is_integer:
        return distributions.IntDistribution(int(low), int(high), log=variable.spec.log)
    return distributions.FloatDistribution(low, high, log=variable.spec.log)


def create_seeded_study(box: BoxTransform, points: pd.DataFrame, values: GoalValues, seed: int) -> Any:
    """Return a study over `box`, with a trial for each of the last `points` that lies in it and succeeded."""
    optuna = import_optuna()
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="minimize", sampler=sampler)
    distributions = {variable.name: _build_distribution(variable) for variable in box.variables}
    unit = box.to_unit(points)
    is_usable = values.is_finite & ((unit >= 0) & (unit <= 1)).all(axis=1)
    for row in np.flatnonzero(is_usable)[-MAX_INITIAL_TRIALS:].tolist():
        trial = optuna.trial.create_trial(
            params=extract_point(points[box.names], row),
            distributions=distributions,
            value=float(values.cost[row]),
            constraints=_build_constraint_values(values.margins[row]),
        )
        study.add_trial(trial)
    return study


def _build_constraint_values(margins: Vector) -> dict[str, float]:
    return {f"constraint {number}": -float(margin) for number, margin in enumerate(margins, 1)}


def suggest_point(box: BoxTransform, trial: Any) -> dict[str, Any]:
    point = {}
    for variable in box.variables:
        name, (low, high), log = variable.name, variable.bounds, variable.spec.log
        if variable.choices:
            point[name] = trial.suggest_categorical(name, variable.choices)
        elif variable.is_integer:
            point[name] = trial.suggest_int(name, int(low), int(high), log=log)
        else:
            point[name] = trial.suggest_float(name, low, high, log=log)
    return point


def report_trial(trial: Any, values: GoalValues) -> float:
    """Set the constraints of `trial`, and return its objective value, which is inf for a failure."""
    for name, violation in _build_constraint_values(np.nan_to_num(values.margins, nan=-np.inf)).items():
        trial.set_constraint(name, violation)
    return float(values.cost) if values.is_finite else np.inf
