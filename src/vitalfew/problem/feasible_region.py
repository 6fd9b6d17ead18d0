"""The feasible region of coupled input constraints: its membership test, sampling and projection."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations
from typing import Any

import numpy as np

from vitalfew.problem.constraints import Comparison
from vitalfew.problem.equalities import (
    LinearEqualities,
    compute_coefficients,
    compute_linear_form,
    is_conditionally_linear,
    solve_by_point,
)
from vitalfew.problem.expressions import Expression
from vitalfew.problem.projection import project_points
from vitalfew.problem.subset_simulation import TargetDistribution, WalkerState, run_subset_simulation
from vitalfew.problem.switches import Switch, find_switches, release_switches
from vitalfew.problem.variables import Columns, Variable
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import InputError, format_list
from vitalfew.utils.sets import merge_overlapping_sets

# The number of points in `FeasibleRegion.pool`, and of the walkers that sample a region.
POOL_SIZE = 2_048


@dataclass(frozen=True)
class FeasibleRegionSettings:
    # The random points on which constraints are analyzed, and the walkers that test a region for emptiness.
    probe_count: int = 256
    # The relative tolerance of a constraint, for floating-point round-off.
    roundoff_rtol: float = 1e-14
    # The relative tolerance of a linear equality, whose variables are rounded to a few decimals.
    equality_rtol: float = 1e-9
    # The scaled margin of a constraint that evaluates to NaN.
    undefined_margin: float = -1e3
    # The pool points that are tried as replacements for each point whose projection failed.
    anchor_count: int = 64
    # With at most this many failed points, the whole pool is tried.
    max_rows_for_full_pool: int = 4


SETTINGS = FeasibleRegionSettings()


def reset_inactive_columns(
    columns: Mapping[str, Any], variables: Mapping[str, Variable], conditions: Mapping[str, Expression]
) -> tuple[Columns, dict[str, Vector]]:
    """Return `columns` with inactive values set to nominal, and a mask of those values by variable.

    A variable is inactive where its entry in `conditions` is false, or reads only inactive variables.
    """
    columns = dict(columns)
    masks: dict[str, Vector] = {}
    for name, condition in conditions.items():
        values = np.array(columns[name])
        is_inactive = np.broadcast_to(~condition.evaluate(columns).astype(bool), len(values))
        if condition.names and masks.keys() >= set(condition.names):
            is_inactive = is_inactive | np.logical_and.reduce([masks[operand] for operand in condition.names])
        values[is_inactive] = variables[name].nominal
        columns[name], masks[name] = values, is_inactive
    return columns, masks


def build_feasible_regions(
    variables: Mapping[str, Variable], constraints: Sequence[Comparison], conditions: Mapping[str, Expression]
) -> list[FeasibleRegion]:
    """Return one region for each set of `variables` that `constraints` couple, also through `conditions`."""
    names = list(variables)
    index_by_name = {name: index for index, name in enumerate(names)}

    def find_dependencies(expression: Expression) -> set[int]:
        indices = {index_by_name[name] for name in expression.names if name in variables}
        for name in expression.names:
            if name in conditions:
                indices |= find_dependencies(conditions[name])
        return indices

    dependencies = {constraint: find_dependencies(constraint.expression) for constraint in constraints}
    for constraint, indices in dependencies.items():
        if not indices:
            raise InputError(f"The constraint '{constraint.name}' names no variable.")
    return [
        FeasibleRegion(
            {names[index]: variables[names[index]] for index in members},
            [constraint for constraint, indices in dependencies.items() if indices <= set(members)],
            conditions,
        )
        for members in merge_overlapping_sets([tuple(indices) for indices in dependencies.values()])
    ]


class FeasibleRegion:
    """The joint distribution of independent variables, conditioned on their input constraints.

    Parameters
    ----------
    variables : dict of str to Variable
    constraints : list of Comparison
        An equality must be linear in its continuous variables, unless those are all switches.
    conditions : mapping of str to Expression
        The activation conditions of the space.

    Attributes
    ----------
    names : list of str
        The variables that are not constant.
    equalities : LinearEqualities
        The equalities that are linear in all their variables.
    switches : dict of str to Switch
        The numeric variables that are either on or off, which optimizers treat like a choice.
    """

    def __init__(
        self,
        variables: dict[str, Variable],
        constraints: list[Comparison],
        conditions: Mapping[str, Expression],
    ) -> None:
        self.variables = variables
        self.constraints = constraints
        self.names = [name for name, variable in variables.items() if not variable.is_constant]
        self._conditions = {name: condition for name, condition in conditions.items() if name in variables}
        self._continuous = [variables[name] for name in self.names if not variables[name].is_discrete]
        unit = np.random.default_rng(0).random((len(variables), SETTINGS.probe_count))
        self._probes = {
            name: variable.compute_quantiles(probabilities)
            for (name, variable), probabilities in zip(variables.items(), unit, strict=True)
        }

        self._linear_forms: dict[Comparison, Vector] = {}
        conditionally_linear, nonlinear = [], []
        for equality in (constraint for constraint in constraints if constraint.kind == "=="):
            form = compute_linear_form(equality, variables, self._probes)
            if form is not None and form[:-1].any():
                self._linear_forms[equality] = form
            elif not self._get_continuous_operands(equality):
                continue
            elif is_conditionally_linear(equality, self._continuous, self._probes):
                conditionally_linear.append(equality)
            else:
                nonlinear.append(equality)
        self.equalities = LinearEqualities(list(self._linear_forms.values()), variables, self._conditions)
        # Any other equality is only tested, as an inequality is.
        self._solved_equalities = [*self._linear_forms, *conditionally_linear]

        tested = [constraint for constraint in constraints if constraint not in self._solved_equalities]
        switches = find_switches(tested, variables, self._probes)
        self.switches = {name: switch for name, switch in switches.items() if switch.is_explicit}
        # Walkers stay on an equality of discrete variables only if its pivot is the same at every point.
        has_discrete_pivot = any(variables[name].is_discrete for name in self.equalities.solved_names)
        self._rare_switches = {
            name: switch
            for name, switch in switches.items()
            if switch.is_rare and not (has_discrete_pivot and switch.variable.is_discrete)
        }
        self._has_pointwise_pivots = bool(conditionally_linear or self._rare_switches)
        for equality in nonlinear:
            if any(variable.name not in switches for variable in self._get_continuous_operands(equality)):
                raise InputError(
                    f"The constraint '{equality.name}' is an equality that is not linear. Solve it for one "
                    'variable, and declare that one as { expression = "..." }.'
                )
        self._scales = [_compute_scale(constraint.compute_margin(self._probes)) for constraint in constraints]

    @property
    def constraint_labels(self) -> list[str]:
        """The distinct source texts of the constraints, quoted for messages."""
        return _quote_constraints(self.constraints)

    @cached_property
    def is_equality(self) -> Vector:
        """For each constraint, whether it is an equality that is solved for a variable."""
        return np.array([constraint in self._solved_equalities for constraint in self.constraints])

    @cached_property
    def pool(self) -> Columns:
        """A fixed sample of the region, independent of any study's seed."""
        return self.sample_points(POOL_SIZE, 0)

    @cached_property
    def nominal(self) -> dict[str, Any]:
        """The variables' nominal values. If those are infeasible, the undeclared ones move to the center."""
        point = {
            name: np.array([variable.nominal], object if variable.choices else None)
            for name, variable in self.variables.items()
        }
        if not self.is_feasible(point)[0]:
            # Sampled first, since an empty region has a more specific error than the one below.
            pool = self.pool
            declared = [
                name for name, variable in self.variables.items() if variable.spec.nominal is not None
            ]
            for name in self.names:
                if name not in declared:
                    point[name] = _compute_center(self.variables[name], pool[name])
            point = self.project_to_feasible(point, declared)
            margins = zip(self.constraints, self.compute_margins(point)[0], strict=True)
            if violated := _quote_constraints(constraint for constraint, margin in margins if margin < 0):
                raise InputError(
                    f"The nominal values of {format_list(declared)} violate the constraint "
                    f"{format_list(violated)}."
                )
        return {name: column.tolist()[0] for name, column in point.items()}

    def compute_margins(self, columns: Mapping[str, Any]) -> Matrix:
        """Return the margins, of shape (points, constraints), in units of their spread over the box.

        A constraint that evaluates to NaN is violated.
        """
        columns = self._reset_inactive(columns)
        margins = []
        for constraint, scale in zip(self.constraints, self._scales, strict=True):
            if constraint in self._solved_equalities:
                rtol = SETTINGS.equality_rtol
                margins.append(constraint.compute_margin(columns, rtol) / scale + rtol)
            else:
                margins.append(constraint.compute_margin(columns, SETTINGS.roundoff_rtol) / scale)
        stacked = np.concatenate(margins, axis=-1)
        return np.where(np.isnan(stacked), SETTINGS.undefined_margin, stacked)

    def is_feasible(self, columns: Mapping[str, Any]) -> Vector:
        return np.asarray((self.compute_margins(columns) >= 0).all(axis=1))

    def compute_residuals(self, columns: Mapping[str, Any]) -> Matrix:
        """Return `compute_margins`, but with the signed difference of the sides where `is_equality`."""
        residuals = self.compute_margins(columns)
        columns = self._reset_inactive(columns)
        for index in np.flatnonzero(self.is_equality):
            differences = self.constraints[index].compute_difference(columns)[:, 0]
            residuals[:, index] = differences / self._scales[index]
        return residuals

    def sample_points(self, count: int, seed: int) -> Columns:
        """Draw `count` points of the region. Raise `InputError` if it is empty."""
        points = self._try_sampling(count, seed, POOL_SIZE)
        if points is None:
            raise InputError(self._describe_conflict())
        return points

    def project_to_feasible(self, columns: Mapping[str, Any], fixed_names: Collection[str] = ()) -> Columns:
        """Return the region's variables at the feasible points nearest to `columns`.

        The variables in `fixed_names` never change. Discrete variables change only as a last resort.
        """
        points = {name: np.array(columns[name]) for name in self.variables}
        free_names = [name for name in self.names if name not in fixed_names]
        switches = [self.switches[name] for name in free_names if name in self.switches]
        is_infeasible = self._project_inplace(points, free_names)
        if is_infeasible.any() and switches:
            self._turn_off_switches(points, free_names, switches, np.flatnonzero(is_infeasible))
            is_infeasible = ~self.is_feasible(points)
        if is_infeasible.any() and free_names:
            self._move_to_anchors(points, free_names, np.flatnonzero(is_infeasible))
        return points

    def find_neighbors(self, point: Mapping[str, Any], fixed_names: Collection[str]) -> Columns:
        """Return the feasible points that differ from `point`, a table of one row, in one choice or switch.

        Where one change alone is infeasible, pairs of changes are tried too. The continuous variables then
        move as little as the constraints require.
        """
        point = {name: np.asarray(point[name]) for name in self.variables}
        free_names = [name for name in self.names if name not in fixed_names]
        changes = [
            (name, value) for name in free_names for value in self._list_alternatives(name, point[name])
        ]
        singles, is_infeasible = self._apply_changes(
            point, free_names, [dict([change]) for change in changes]
        )
        pairs = [
            dict([changes[first], changes[second]])
            for first, second in combinations(range(len(changes)), 2)
            if changes[first][0] != changes[second][0] and (is_infeasible[first] or is_infeasible[second])
        ]
        is_off = {name: switch.is_off(point[name])[0] for name, switch in self.switches.items()}
        for pair in (pair for pair in pairs if pair.keys() <= is_off.keys()):
            # When two switches exchange states, the one that turns on takes the other's relative position.
            for name, other in permutations(pair):
                if is_off[name] and not is_off[other]:
                    value = np.interp(point[other], self.variables[other].bounds, self.variables[name].bounds)
                    pair[name] = self.switches[name].turn_on(self.variables[name].snap_values(value))[0]
        doubles, is_pair_infeasible = self._apply_changes(point, free_names, pairs)
        return {
            name: np.r_[singles[name][~is_infeasible], doubles[name][~is_pair_infeasible]] for name in point
        }

    def _get_continuous_operands(self, constraint: Comparison) -> list[Variable]:
        return [variable for variable in self._continuous if variable.name in constraint.expression.names]

    def _reset_inactive(self, columns: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._conditions:
            return columns
        return reset_inactive_columns(columns, self.variables, self._conditions)[0]

    def _compute_violation(self, columns: Columns) -> Vector:
        return np.maximum(-self.compute_margins(columns).min(axis=1), 0)

    def _try_sampling(self, count: int, seed: int, walker_count: int) -> Columns | None:
        rng = np.random.default_rng(seed)
        if self._has_pointwise_pivots:
            return self._sample_with_pointwise_pivots(count, walker_count, rng)

        def evaluate(columns: Columns) -> WalkerState:
            solution, log_density = self.equalities.solve_pivots(self._reset_inactive(columns))
            columns = columns | solution
            return WalkerState(columns, self._compute_violation(columns), log_density)

        solved_names = self.equalities.solved_names
        free_variables = [variable for name, variable in self.variables.items() if name not in solved_names]
        solved_columns = {name: self._probes[name][:1] for name in solved_names}
        target = TargetDistribution(free_variables, solved_columns, evaluate)
        return run_subset_simulation(target, count, walker_count, rng)

    def _sample_with_pointwise_pivots(
        self, count: int, walker_count: int, rng: np.random.Generator
    ) -> Columns | None:
        """Sample with every variable free, since the pivots of the equalities differ from point to point."""

        def evaluate(columns: Columns) -> WalkerState:
            solution, log_density = self._solve_equalities(columns, self.variables)
            return WalkerState(columns, self._compute_violation(solution), log_density)

        marginals: dict[str, Variable | Switch] = {**self.variables, **self._rare_switches}
        target = TargetDistribution(list(marginals.values()), {}, evaluate)
        points = run_subset_simulation(target, count, walker_count, rng)
        if points is None:
            return None
        switches = list(self._rare_switches.values())
        points = release_switches(points, switches, lambda columns: evaluate(columns).violation == 0, rng)
        return self._solve_equalities(points, self.variables)[0]

    def _solve_equalities(self, columns: Columns, free_names: Collection[str]) -> tuple[Columns, Vector]:
        """Solve at each point for pivots among the `free_names` that are active and on.

        Return the updated columns and the log density of the pivot variables.
        """
        equalities = [
            equality for equality in self._solved_equalities if self._get_continuous_operands(equality)
        ]
        row_count = len(columns[self.names[0]])
        if not equalities:
            return columns, np.zeros(row_count)
        effective, is_fixed = reset_inactive_columns(columns, self.variables, self._conditions)
        for name, switch in self._rare_switches.items():
            is_fixed[name] = is_fixed.get(name, False) | switch.is_off(effective[name])
        names = [variable.name for variable in self._continuous]
        is_movable = np.column_stack(
            [~is_fixed.get(name, np.zeros(row_count, bool)) & (name in free_names) for name in names]
        )
        indices = [list(self.variables).index(name) for name in names]
        coefficients = [
            self._linear_forms[equality][indices]
            if equality in self._linear_forms
            else compute_coefficients(equality, self._continuous, effective)
            for equality in equalities
        ]
        solution, log_density = solve_by_point(
            self._continuous,
            np.column_stack([columns[name] for name in names]),
            np.stack([rows * is_movable for rows in coefficients], axis=1),
            np.hstack([equality.compute_difference(effective) for equality in equalities]),
        )
        return columns | solution, log_density

    def _describe_conflict(self) -> str:
        """Return an error message with an irreducible infeasible subset, found by a deletion filter."""
        conflict = self.constraints
        for text in dict.fromkeys(constraint.name for constraint in self.constraints):
            remaining = [constraint for constraint in conflict if constraint.name != text]
            if remaining:
                relaxed = FeasibleRegion(self.variables, remaining, self._conditions)
                if relaxed._try_sampling(1, 0, SETTINGS.probe_count) is None:
                    conflict = remaining
        labels = _quote_constraints(conflict)
        operands = {name for constraint in conflict for name in constraint.expression.names}
        names = format_list(name for name in self.variables if name in operands)
        subject = (
            f"constraint {labels[0]}"
            if len(labels) == 1
            else f"constraints {format_list(labels, 20)} together"
        )
        return f"No point within the ranges of {names} satisfies the {subject}."

    def _turn_off_switches(
        self, points: Columns, free_names: list[str], switches: list[Switch], rows: Vector
    ) -> None:
        """Turn off `switches` at `rows` in place, nearest to off first, until the projection succeeds."""
        trial = {name: column[rows] for name, column in points.items()}
        distances = np.column_stack(
            [
                abs(trial[switch.name] - switch.turn_off(trial[switch.name])) / switch.offset
                for switch in switches
            ]
        )
        is_infeasible = np.ones(len(rows), bool)
        for nearest in np.where(distances > 0, distances, np.inf).argsort(axis=1, kind="stable").T:
            for index, switch in enumerate(switches):
                values = trial[switch.name]
                trial[switch.name] = np.where(nearest == index, switch.turn_off(values), values)
            candidates = {name: column[is_infeasible] for name, column in trial.items()}
            is_still_infeasible = self._project_inplace(candidates, free_names)
            self._accept_feasible(points, rows[is_infeasible], candidates)
            is_infeasible[is_infeasible] = is_still_infeasible
            if not is_infeasible.any():
                break

    def _list_alternatives(self, name: str, column: Vector) -> list[Any]:
        """Return the choices of `name` other than `column[0]`, or a value in its switch's other state."""
        if switch := self.switches.get(name):
            if not switch.is_off(column)[0]:
                return [switch.turn_off(column)[0]]
            on_values = np.sort(self.pool[name][~switch.is_off(self.pool[name])])
            return [on_values[len(on_values) // 2].item()] if len(on_values) else []
        return [choice for choice in self.variables[name].choices or () if choice != column[0]]

    def _apply_changes(
        self, point: Columns, free_names: list[str], changes: list[dict[str, Any]]
    ) -> tuple[Columns, Vector]:
        """Return one projected copy of `point` for each of `changes`, and a mask of the infeasible ones."""
        points = {
            name: np.array(
                [change.get(name, column[0]) for change in changes],
                object if self.variables[name].choices else column.dtype,
            )
            for name, column in point.items()
        }
        if not changes:
            return points, np.zeros(0, bool)
        return points, self._project_inplace(points, free_names)

    def _project_inplace(self, points: Columns, free_names: list[str]) -> Vector:
        """Project `points` along the continuous `free_names`. Return a mask of those still infeasible."""
        continuous = [variable for variable in self._continuous if variable.name in free_names]
        is_infeasible = ~self.is_feasible(points)
        if not continuous:
            return is_infeasible
        if is_infeasible.any():
            start = {name: column[is_infeasible] for name, column in points.items()}
            projected = project_points(
                start, continuous, self.compute_residuals, self.is_equality, self.switches
            )
            self._accept_feasible(points, np.flatnonzero(is_infeasible), projected)
        if self._solved_equalities:
            self._refine_equalities(points, [variable.name for variable in continuous])
        return ~self.is_feasible(points)

    def _refine_equalities(self, points: Columns, free_names: list[str]) -> None:
        """Remove in place the residuals that rounding leaves, trying other pivots where one is at a bound."""
        for first in range(len(free_names)):
            residuals = self.compute_residuals(points)[:, self.is_equality]
            is_inexact = (abs(residuals) > 100 * SETTINGS.roundoff_rtol).any(axis=1)
            rows = np.flatnonzero(is_inexact & self.is_feasible(points))
            if not rows.size:
                break
            start = {name: column[rows] for name, column in points.items()}
            if self._has_pointwise_pivots:
                refined = self._solve_equalities(start, free_names[first:])[0]
            else:
                refined = start | self.equalities.solve_among(start, free_names[first:])
            self._accept_feasible(points, rows, refined)

    def _accept_feasible(self, points: Columns, rows: Vector, candidates: Columns) -> None:
        """Overwrite the `rows` of `points` with those of `candidates` that are feasible."""
        is_feasible = self.is_feasible(candidates)
        for name in self.names:
            points[name][rows[is_feasible]] = candidates[name][is_feasible]

    def _move_to_anchors(self, points: Columns, free_names: list[str], rows: Vector) -> None:
        """Set `free_names` at `rows` to the nearest pool point that is feasible with the fixed values."""
        count = SETTINGS.anchor_count if len(rows) > SETTINGS.max_rows_for_full_pool else POOL_SIZE
        anchors = {
            name: np.tile(self.pool[name][:count], len(rows))
            if name in free_names
            else np.repeat(column[rows], count)
            for name, column in points.items()
        }
        is_infeasible = ~self.is_feasible(anchors)
        if is_infeasible.reshape(len(rows), count).all(axis=1).any():
            is_infeasible = self._project_inplace(anchors, free_names)
        distances = np.zeros(len(rows) * count)
        for name in free_names:
            variable = self.variables[name]
            origins = np.repeat(variable.to_coordinates(points[name][rows]), count)
            offsets = variable.to_coordinates(anchors[name]) - origins
            width = np.ptp(variable.to_coordinates(self._probes[name])) or 1.0
            distances += (offsets != 0) if variable.choices else (offsets / width) ** 2
        nearest = np.where(is_infeasible, np.inf, distances).reshape(len(rows), count).argmin(axis=1)
        nearest += np.arange(len(rows)) * count
        has_anchor = ~is_infeasible[nearest]
        for name in free_names:
            points[name][rows[has_anchor]] = anchors[name][nearest[has_anchor]]


def _quote_constraints(constraints: Iterable[Comparison]) -> list[str]:
    return list(dict.fromkeys(f"'{constraint.name}'" for constraint in constraints))


def _compute_center(variable: Variable, values: Vector) -> Vector:
    """Return the mode of choices, or the mean of `values` rounded to two digits of their std."""
    coordinates = variable.to_coordinates(values)
    if variable.choices:
        return variable.from_coordinates(np.array([np.bincount(coordinates.astype(int)).argmax()]))
    std = values.std()
    if not std:
        return values[:1]
    mean = variable.from_coordinates(coordinates.mean(keepdims=True))
    return variable.snap_values(mean.round(1 - int(np.floor(np.log10(std)))))


def _compute_scale(margins: Matrix) -> float:
    """Return the interquartile range of `margins`, which is robust to poles, or else their magnitude."""
    finite = margins[np.isfinite(margins)]
    if not len(finite):
        return 1.0
    return float(np.ptp(np.quantile(finite, [0.25, 0.75])) or abs(finite).max() or 1.0)
