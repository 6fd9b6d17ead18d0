"""A run's kept variables as a problem for any optimizer."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset, Points
from vitalfew.optimize.interface import match_fixed_values
from vitalfew.optimize.optuna_adapter import create_seeded_study, report_trial, suggest_point
from vitalfew.problem.box import BoxTransform, extract_point, get_design_variable_names
from vitalfew.problem.goal_values import GoalValues
from vitalfew.problem.objectives import Goal
from vitalfew.problem.space import Space
from vitalfew.problem.variables import Variable
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError, format_list

if TYPE_CHECKING:
    import optuna
    from scipy.optimize import NonlinearConstraint

# The values of the kept variables, in the order of their names or by name.
Values = Sequence[float] | Vector | Mapping[str, Any]
# An optimizer's round-off may exceed a bound by this share of the range.
BOUND_TOLERANCE = 1e-9


class PointEvaluator(Protocol):
    def call(self, point: Points) -> Dataset: ...

    def close(self) -> None: ...


class ReducedProblem:
    """`problem(x)` is the cost to minimize at `x`, the values of `names`: the objective, negated to maximize.

    A choice is given by its position. Every call goes through the store. A failed one costs infinity.
    It pickles, and threads or processes may call it side by side.

    Attributes
    ----------
    names, bounds, integrality
        The kept design variables, their (low, high), and which of them take whole numbers.
    frozen : dict
        The value of each frozen variable.
    calls : DataFrame
        The run's calls, with all their variables and outputs.
    """

    def __init__(
        self,
        space: Space,
        frozen: dict[str, Any],
        goal: Goal | None,
        table: pd.DataFrame,
        dataset: Dataset,
        evaluator: PointEvaluator,
        seed: int,
        order: Sequence[str],
    ) -> None:
        self.space, self.frozen, self.calls = space, frozen, table
        self._goal, self._dataset, self._evaluator, self._seed = goal, dataset, evaluator, seed
        free = set(get_design_variable_names(space)) - frozen.keys()
        self.names = [name for name in order if name in free]
        self._box = BoxTransform(space, self.names, frozen)
        self.bounds = [variable.bounds for variable in self._box.variables]
        self.integrality = self._box.is_discrete
        self._order = order
        self._cached_outputs: dict[tuple[Any, ...], dict[str, float]] = {}

    @property
    def goal(self) -> Goal:
        if self._goal is None:
            names = format_list(self._dataset.outputs)
            raise InputError(f"Say which of {names} to optimize: reduced_problem(minimize=...).")
        if self._goal.is_multi_objective:
            names = format_list(objective.name for objective in self._goal.objectives)
            raise InputError(f"Say which of {names} to optimize: reduced_problem(minimize=...).")
        return self._goal

    @property
    def start(self) -> Vector:
        """The kept values of the best call so far, or with no objective the nominal ones."""
        point = self.space.nominal
        if self._goal:
            point = extract_point(self._dataset.points, self._goal.evaluate(self._dataset.columns).best_row)
        values = [
            variable.to_coordinates([point[variable.name]])[0] if variable.choices else point[variable.name]
            for variable in self._box.variables
        ]
        return np.clip(np.array(values, float), *np.array(self.bounds, float).T)

    def full_point(self, x: Values) -> dict[str, Any]:
        """Return every input's value, as the black box gets it. Values outside the bounds are rejected.

        A point that violates an input constraint is projected to the nearest feasible one.
        """
        point, space = self._parse_point(x), self.space
        if space.regions or space.declarations.activation_conditions or space.declarations.derived:
            table = pd.DataFrame([point])
            if not space.is_feasible(table)[0]:
                table = space.project_to_feasible(table, self._box.fixed)
            point |= extract_point(space.add_derived_inputs(space.reset_inactive(table)), 0)
        return point

    def _parse_point(self, x: Values) -> dict[str, Any]:
        if isinstance(x, Mapping):
            self._check_names(x)
        values = [x[name] for name in self.names] if isinstance(x, Mapping) else list(x)
        if len(values) != len(self.names):
            raise InputError(
                f"Give one value for each of {format_list(self.names)}, not {len(values)} values."
            )
        point = dict(self._box.fixed)
        for variable, value in zip(self._box.variables, values, strict=True):
            if variable.choices and (isinstance(x, Mapping) or isinstance(value, str)):
                value = variable.to_coordinates([value])[0]
            if not np.isfinite(value):
                raise InputError(f"{variable.name} has no usable value in {x}.")
            point[variable.name] = _snap_to_bounds(variable, float(value))
        return {name: point[name] for name in self._order}

    def _check_names(self, x: Mapping[str, Any]) -> None:
        if missing := [name for name in self.names if name not in x]:
            raise InputError(f"Give a value for {format_list(missing)}.")
        for name, value in self._box.fixed.items():
            if x.get(name, value) != value:
                raise InputError(f"{name} is fixed at {value} in this problem, so it cannot be {x[name]}.")

    def outputs(self, x: Values) -> dict[str, float]:
        """Return every output at `x`, with NaN where the call failed."""
        point = self.full_point(x)
        if (key := tuple(point.values())) not in self._cached_outputs:
            outputs = self._evaluator.call(pd.DataFrame([point])).outputs
            self._cached_outputs[key] = extract_point(
                outputs.reindex(columns=self._dataset.outputs.columns), 0
            )
        return self._cached_outputs[key]

    def _evaluate_goal(self, x: Values) -> GoalValues:
        return self.goal.evaluate(self.full_point(x) | self.outputs(x))

    def __call__(self, x: Values) -> float:
        cost = float(self._evaluate_goal(x).cost)
        return cost if np.isfinite(cost) else np.inf

    def margins(self, x: Values) -> Vector:
        """Return each constraint's margin, and then those of `require`'s inequalities: < 0 if violated."""
        margins = np.nan_to_num(self._evaluate_goal(x).margins, nan=-np.inf)
        return np.r_[margins, self._compute_input_residuals(x, is_equality=False)]

    def _compute_input_residuals(self, x: Values, *, is_equality: bool) -> Vector:
        columns = {name: np.array([value]) for name, value in self._parse_point(x).items()}
        residuals = [
            region.compute_residuals(columns)[0, region.is_equality == is_equality]
            for region in self.space.regions
        ]
        return np.concatenate([np.empty(0), *residuals])

    @property
    def constraints(self) -> list[NonlinearConstraint]:
        """The value for the `constraints` argument of scipy.optimize."""
        from scipy.optimize import NonlinearConstraint

        is_equality = [flag for region in self.space.regions for flag in region.is_equality]
        constraints = []
        if self.goal.constraints or not all(is_equality):
            constraints.append(NonlinearConstraint(self.margins, 0, np.inf))
        if any(is_equality):
            constraints.append(
                NonlinearConstraint(partial(self._compute_input_residuals, is_equality=True), 0, 0)
            )
        return constraints

    def optuna_study(self, seed: int | None = None) -> optuna.Study:
        """Return a study that has the run's calls as trials, in which to minimize `optuna_objective`."""
        conditions = {
            variable.name: self._box.fixed[variable.name]
            for variable in self.space
            if variable.spec.role == "condition"
        }
        dataset = self._dataset[match_fixed_values(self._dataset.points, conditions)] or self._dataset
        values = self.goal.evaluate(dataset.columns)
        return create_seeded_study(self._box, dataset.points, values, self._seed if seed is None else seed)

    def optuna_objective(self, trial: optuna.Trial) -> float:
        return report_trial(trial, self._evaluate_goal(suggest_point(self._box, trial)))

    def close(self) -> None:
        """Stop the worker processes now, and not when this object is collected."""
        self._evaluator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _snap_to_bounds(variable: Variable, value: float) -> Any:
    low, high = variable.bounds
    is_rounded = variable.is_integer or variable.choices
    tolerance = 0.5 if is_rounded else max(BOUND_TOLERANCE * (high - low), 4 * np.spacing(abs(value)))
    if not low - tolerance <= value <= high + tolerance:
        raise InputError(
            f"{variable.name} = {value!r} is outside its bounds [{low:.12g}, {high:.12g}]. "
            "Give the optimizer `problem.bounds`, and use a method that keeps to them."
        )
    value = min(max(value, low), high)
    if variable.choices:
        return variable.choices[round(value)]
    return variable.snap_values(value).item() if variable.is_discrete else value
