"""The input of every optimizer, and the lookup of optimizers by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import numpy as np

from vitalfew.data.dataset import Points
from vitalfew.data.strategy import Strategy
from vitalfew.optimize import optimizers
from vitalfew.problem.objectives import Goal
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.problem.space import Space
from vitalfew.selection.factor_fixing import resolve_variable_names
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError, format_unknown_name


@dataclass(frozen=True, eq=False)
class OptimizationProblem:
    goal: Goal
    space: Space
    outputs: Mapping[str, OutputSpec]
    seed: int
    # The variables that no optimizer may move: the conditions, and those in `selection.freeze`.
    fixed_values: dict[str, Any]
    # The variables that an earlier screening found safe to freeze. An optimizer may move them.
    frozen: dict[str, Any]
    # The number of rows at the start of the dataset that precede the optimization and cost nothing.
    initial_evaluation_count: int
    # The maximum number of concurrent evaluations.
    workers: float = 1
    # Whether only conventional placeholders, such as -999, may be detected as sentinel values.
    placeholders_only: bool = False


def get_fixed_values(space: Space, freeze: tuple[str, ...], frozen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the conditions at nominal, and the variables in `freeze` at their `frozen` or nominal values."""
    names, nominal = resolve_variable_names(space, freeze, "freeze"), space.nominal
    values = {name: frozen.get(name, nominal[name]) for name in space.varying.names if name in names}
    conditions = [variable.name for variable in space.varying if variable.spec.role == "condition"]
    return values | {name: nominal[name] for name in conditions}


def match_fixed_values(points: Points, fixed_values: Mapping[str, Any]) -> Vector:
    """Return the mask of the `points` that have all of `fixed_values`."""
    matches = [points[name].to_numpy() == value for name, value in fixed_values.items()]
    return np.logical_and.reduce([np.ones(len(points), bool), *matches])


def get_optimizer_factory(name: str) -> Callable[[OptimizationProblem], Strategy]:
    """Return the factory `strategy` of the module `name` in `vitalfew.optimize.optimizers`."""
    names = sorted(module.name for module in iter_modules(optimizers.__path__))
    if name not in names:
        raise InputError(f"optimize.optimizer: {format_unknown_name('optimizer', name, names)}")
    return import_module(f"{optimizers.__name__}.{name}").strategy
