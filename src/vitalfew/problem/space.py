"""A design space: its variables, its derived inputs and its input constraints."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.declarations import Declarations
from vitalfew.problem.expressions import Expression
from vitalfew.problem.feasible_region import FeasibleRegion, build_feasible_regions, reset_inactive_columns
from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.problem.variables import Columns, Variable
from vitalfew.utils.arrays import Groups, Matrix, Vector
from vitalfew.utils.errors import InputError, format_list
from vitalfew.utils.rounding import remove_roundoff


@dataclass(frozen=True)
class Space:
    """An ordered collection of scalar variables, which can be iterated over and indexed by name.

    Every `points` argument is a table with one row a point and one column a variable, in physical units.
    """

    variables: tuple[Variable, ...]
    # Empty in a subspace such as `varying`, which therefore has no derived inputs or constraints.
    declarations: Declarations = field(default_factory=lambda: Declarations({}), compare=False)

    @classmethod
    def from_mapping(cls, variables: Mapping[Any, Any], require: Sequence[str] = ()) -> Space:
        """Build a space from the `variables` and `require` arguments of the public functions."""
        if not isinstance(variables, Mapping) or not variables:
            raise InputError("Give the variables as a mapping such as {'a': (0, 1), 'b': (2, 5)}.")
        specs = {
            str(name): VariableSpec.from_mapping(spec, f"Variable '{name}'")
            for name, spec in variables.items()
        }
        return cls.from_declarations(Declarations(specs, [require] if isinstance(require, str) else require))

    @classmethod
    def from_declarations(cls, declarations: Declarations) -> Space:
        specs = declarations.scalars
        group_names = {spec.group for spec in specs.values()}
        for name, spec in specs.items():
            if name in group_names and spec.group != name:
                raise InputError(f"'{name}' names both a group and a variable outside it. Rename one.")
        return cls(tuple(Variable(name, spec) for name, spec in specs.items()), declarations)

    def __reduce__(self) -> tuple[Any, ...]:
        return Space, (self.variables, self.declarations)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    def __getitem__(self, name: str) -> Variable:
        return self._variables_by_name[name]

    @cached_property
    def _variables_by_name(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self}

    @property
    def names(self) -> list[str]:
        return list(self._variables_by_name)

    @cached_property
    def varying(self) -> Space:
        """The subspace of the variables that are not constant."""
        return Space(tuple(variable for variable in self if not variable.is_constant))

    @cached_property
    def group_members(self) -> dict[str, list[str]]:
        """The variable names in each group. A variable with no group is a group under its own name."""
        members: dict[str, list[str]] = {}
        for variable in self:
            members.setdefault(variable.spec.group or variable.name, []).append(variable.name)
        return members

    @cached_property
    def groups(self) -> Groups:
        """The column indices of each group in `group_members`."""
        indices = {name: index for index, name in enumerate(self.names)}
        return tuple(tuple(indices[name] for name in names) for names in self.group_members.values())

    @cached_property
    def regions(self) -> list[FeasibleRegion]:
        """One feasible region for each set of variables that input constraints couple."""
        return build_feasible_regions(
            self._variables_by_name,
            self.declarations.input_constraints,
            self.declarations.activation_conditions,
        )

    @property
    def nominal(self) -> dict[str, Any]:
        """The nominal point: each variable's nominal value, adjusted where that would be infeasible."""
        values = {variable.name: variable.nominal for variable in self}
        for region in self.regions:
            values |= region.nominal
        return values

    def round_points(self, points: pd.DataFrame) -> pd.DataFrame:
        """Apply `Variable.round_values` to each variable's column of `points`."""
        columns = {
            variable.name: variable.round_values(points[variable.name].to_numpy()) for variable in self
        }
        choice_dtypes = {variable.name: points[variable.name].dtype for variable in self if variable.choices}
        return pd.DataFrame(columns, points.index).astype(choice_dtypes)

    def unit_to_points(self, unit: Matrix) -> pd.DataFrame:
        """Return the points at the probabilities `unit`, of shape (points, varying variables)."""
        unit_columns, median = iter(unit.T), np.full(len(unit), 0.5)
        columns = {
            variable.name: variable.compute_quantiles(median if variable.is_constant else next(unit_columns))
            for variable in self
        }
        return pd.DataFrame(columns)

    def find_inactive(self, points: pd.DataFrame | Mapping[str, Any]) -> dict[str, Vector]:
        """Return, for each conditional variable, a mask of the `points` at which it is inactive."""
        conditions = self.declarations.activation_conditions
        return reset_inactive_columns(_to_columns(points), self._variables_by_name, conditions)[1]

    def reset_inactive(self, points: pd.DataFrame) -> pd.DataFrame:
        """Set inactive variables to their nominal values, so that equivalent `points` become equal."""
        conditions = self.declarations.activation_conditions
        columns, masks = reset_inactive_columns(_to_columns(points), self._variables_by_name, conditions)
        return points.assign(**{name: columns[name] for name in masks}) if masks else points

    def add_derived_inputs(self, points: pd.DataFrame) -> pd.DataFrame:
        """Return every input that a simulator receives at `points`, in declaration order."""
        if not self.declarations.derived:
            return points
        columns = _to_columns(points)
        derived = {
            name: _evaluate_derived_input(expression, columns, len(points))
            for name, expression in self.declarations.derived.items()
        }
        inputs = pd.concat([points, pd.DataFrame(derived, points.index)], axis=1)
        return inputs[list(self.declarations.simulator_names)]

    def is_feasible(self, points: pd.DataFrame) -> Vector:
        """Return which `points` satisfy every input constraint."""
        is_feasible = np.ones(len(points), bool)
        if self.regions:
            columns = _to_columns(points)
            for region in self.regions:
                is_feasible &= region.is_feasible(columns)
        return is_feasible

    def contains_points(self, points: pd.DataFrame) -> Vector:
        """Return which `points`, which may come from a file, have allowed values and are feasible."""
        is_contained = np.logical_and.reduce(
            [variable.contains_values(points[variable.name].to_numpy()) for variable in self]
        )
        if self.regions and is_contained.any():
            is_contained[is_contained] = self.is_feasible(self.cast_points(points[is_contained]))
        return is_contained

    def cast_points(self, points: pd.DataFrame) -> pd.DataFrame:
        """Return the variables' columns of `points`, cast from a file's types to the declared ones."""
        points = points[self.names].reset_index(drop=True)
        for variable in self:
            name = variable.name
            if variable.choices:
                points[name] = variable.from_coordinates(variable.to_coordinates(points[name]))
                continue
            if points[name].dtype.kind not in "fi":
                points[name] = points[name].astype(float)
            # A fractional value stays a float, so that `contains_points` rejects it.
            if (
                variable.is_integer
                and points[name].dtype.kind == "f"
                and not (points[name] % 1).any(skipna=False)
            ):
                points[name] = points[name].astype(np.int64)
        return points

    def project_to_feasible(self, points: pd.DataFrame, fixed_names: Collection[str] = ()) -> pd.DataFrame:
        """Return the feasible points nearest to `points`, without changing the variables in `fixed_names`.

        A point stays infeasible if its fixed values allow no feasible point.
        """
        if not self.regions:
            return points
        columns = _to_columns(self.round_points(points))
        for region in self.regions:
            columns |= region.project_to_feasible(columns, fixed_names)
        return pd.DataFrame(columns, points.index)


def _to_columns(points: pd.DataFrame | Mapping[str, Any]) -> Columns:
    return {name: np.asarray(column) for name, column in points.items()}


def _evaluate_derived_input(expression: Expression, columns: Columns, row_count: int) -> Vector:
    """Evaluate `expression`. The result has an integer dtype if it is integral and no operand is a float."""
    values = np.broadcast_to(expression.evaluate(columns), row_count)
    if values.dtype.kind != "f":
        return values
    operands = [name for name in expression.names if name in columns]
    is_finite = np.isfinite(values)
    if not is_finite.all():
        row = int(is_finite.argmin())
        point = format_list(f"{name} = {columns[name][row]}" for name in operands)
        raise InputError(
            f"The derived input '{expression.text}' has no value at {point}. Add a constraint to `require`."
        )
    has_float_operand = any(columns[name].dtype.kind == "f" for name in operands)
    if not has_float_operand and not (values % 1).any() and (abs(values) < 2**53).all():
        return values.astype(np.int64)
    return remove_roundoff(values)
