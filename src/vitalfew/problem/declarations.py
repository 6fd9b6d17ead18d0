"""Expansion of declared variables into scalars, derived inputs, activation conditions and constraints.

This module does not import NumPy, so that validating a study file stays fast.
"""

import ast
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from vitalfew.problem.constraints import Comparison, split_conjunction
from vitalfew.problem.expressions import CONSTANTS, ArrayNode, Expression, get_node_name
from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.utils.errors import InputError, format_list, format_unknown_name
from vitalfew.utils.limits import check_limits


class Declarations:
    """The inputs of a study, with arrays and derived inputs expanded in every expression.

    Parameters
    ----------
    specs : mapping of str to VariableSpec
        The variables and derived inputs, in declaration order.
    require : sequence of str
        The input constraints.

    Attributes
    ----------
    scalars : dict of str to VariableSpec
        The scalar variables, by the names that results show, such as `k[H+O2]`.
    derived : dict of str to Expression
        The scalar derived inputs.
    arrays : dict of str to list of str
        The element names of each array, whether variable or derived.
    simulator_names : dict of str to str
        For every scalar input in order, the name under which it is evaluated and stored, such as `k[3]`.
    activation_conditions : dict of str to Expression
        The `when` expression of each conditional variable, in dependency order.
    input_constraints : list of Comparison
    """

    def __init__(self, specs: Mapping[str, VariableSpec], require: Sequence[str] = ()) -> None:
        self.specs = specs
        self.constraint_texts = require
        check_limits(variables=sum(spec.length or 1 for spec in specs.values()))
        self.scalars: dict[str, VariableSpec] = {}
        self.derived: dict[str, Expression] = {}
        self.arrays: dict[str, list[str]] = {}
        self._substitutions: dict[str, ast.expr] = {}
        for name, spec in specs.items():
            if not spec.expression:
                self._add_variable(name, spec)
        for name in self._sort_derived_inputs():
            expression = self.parse_input_expression(str(specs[name].expression), f"Variable '{name}'")
            self._add_derived_input(name, expression)
        self.simulator_names = {
            element: f"{name}[{index}]" if name in self.arrays else name
            for name in specs
            for index, element in enumerate(self.arrays.get(name, [name]))
        }
        self.activation_conditions = self._parse_activation_conditions()
        self.input_constraints = [
            comparison for text in require for comparison in self._parse_constraint(text)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Declarations, (self.specs, self.constraint_texts)

    def expand_expression(self, expression: Expression, *, is_numeric: bool = False) -> Expression:
        """Return `expression` with its arrays and derived inputs replaced by their definitions.

        Arithmetic on string choices raises `InputError`. With `is_numeric`, as for an objective or a
        constraint, so does a string as the expression's value or as a side of its comparison.
        """
        if self._substitutions:
            expression = expression.substitute_names(self._substitutions)
        expression.check_string_operands(self._get_choices(expression.names), is_numeric=is_numeric)
        return expression

    def parse_input_expression(self, text: str, context: str) -> Expression:
        """Parse and expand `text`, which may name only inputs. `context` prefixes the error message."""
        expression = self.expand_expression(Expression(text))
        for name in expression.names:
            if name not in self.scalars and name not in CONSTANTS:
                message = format_unknown_name("input", name, [*self.specs, *self.scalars])
                raise InputError(f"{context}: in '{text}', {message}")
        return expression

    def select_input_constraints(self, constraints: Sequence[str]) -> list[str]:
        """Return the `constraints` that name only inputs and are not in `require` yet."""
        return [
            text for text in constraints if self._has_only_inputs(text) and text not in self.constraint_texts
        ]

    def resolve_name(self, name: str) -> list[str]:
        """Return the scalar variables that `name` denotes: a variable, an array, or an index or label."""
        if name in self.scalars or name in self.arrays:
            return [element for element in self.arrays.get(name, [name]) if element in self.scalars]
        return [
            element
            for array, elements in self.arrays.items()
            for element in elements
            if element in self.scalars
            and (self.simulator_names[element] == name or element == f"{array}[{name}]")
        ]

    @property
    def auxiliary_names(self) -> set[str]:
        """The simulator names of the inputs that a simulator may ignore.

        These are the derived inputs, and the variables that a derived input, condition or constraint reads.
        """
        expressions = [
            *self.derived.values(),
            *self.activation_conditions.values(),
            *(constraint.expression for constraint in self.input_constraints),
        ]
        names = {*self.derived, *(name for expression in expressions for name in expression.names)}
        return {simulator_name for name, simulator_name in self.simulator_names.items() if name in names}

    def _get_choices(self, names: Iterable[str]) -> dict[str, tuple[Any, ...]]:
        return {name: self.scalars[name].choices or () for name in names if name in self.scalars}

    def _has_only_inputs(self, text: str) -> bool:
        names = set(self.expand_expression(Expression(text)).names)
        return names <= self.scalars.keys() | CONSTANTS.keys() and bool(names & self.scalars.keys())

    def _add_variable(self, name: str, spec: VariableSpec) -> None:
        if not spec.length:
            self.scalars[name] = spec
            return
        elements = [f"{name}[{label}]" for label in _disambiguate_labels(spec.labels) or range(spec.length)]
        self.scalars |= {element: spec.get_element(index) for index, element in enumerate(elements)}
        self._add_array(name, elements, [ast.Name(element) for element in elements])

    def _add_derived_input(self, name: str, expression: Expression) -> None:
        element_expressions = expression.split_by_element()
        if element_expressions is None:
            self.derived[name] = expression
            self._substitutions[name] = expression.tree
            return
        elements = [f"{name}[{index}]" for index in range(len(element_expressions))]
        self.derived |= dict(zip(elements, element_expressions, strict=True))
        self._add_array(name, elements, [element.tree for element in element_expressions])

    def _add_array(self, name: str, elements: list[str], trees: list[ast.expr]) -> None:
        subscripts = {f"{name}[{index}]": tree for index, tree in enumerate(trees)}
        if clashes := self.specs.keys() & {*elements, *subscripts}:
            raise InputError(
                f"{format_list(sorted(clashes))} names both a variable and an element of {name}."
            )
        self.arrays[name] = elements
        subscripts |= {f"{name}[{index - len(trees)}]": tree for index, tree in enumerate(trees)}
        self._substitutions |= subscripts | {name: ArrayNode(trees)}

    def _sort_derived_inputs(self) -> list[str]:
        texts = {name: spec.expression for name, spec in self.specs.items() if spec.expression}
        dependencies = {
            name: [used if used in texts else used.partition("[")[0] for used in Expression(text).names]
            for name, text in texts.items()
        }
        return _sort_topologically(dependencies, "are derived from each other")

    def _parse_activation_conditions(self) -> dict[str, Expression]:
        conditions: dict[str, Expression] = {}
        for name, spec in self.specs.items():
            if not spec.when:
                continue
            condition = self.parse_input_expression(spec.when, f"Variable '{name}'")
            elements = self.arrays.get(name, [name])
            element_conditions = condition.split_by_element() or [condition] * len(elements)
            if len(element_conditions) != len(elements):
                raise InputError(
                    f"Variable '{name}': when = '{spec.when}' is an array of size {len(element_conditions)}, "
                    f"but the variable has size {len(elements)}."
                )
            conditions |= dict(zip(elements, element_conditions, strict=True))
        dependencies = {name: condition.names for name, condition in conditions.items()}
        return {name: conditions[name] for name in _sort_topologically(dependencies, "activate each other")}

    def _parse_constraint(self, text: str) -> list[Comparison]:
        constraint = self.parse_input_expression(text, "require")
        comparisons = []
        for element in constraint.split_by_element() or [constraint]:
            for comparison in split_conjunction(element):
                # Strings have no distance, so their comparison is only true or false.
                is_logical = self._has_string_side(comparison)
                comparisons.append(replace(comparison, kind="logical") if is_logical else comparison)
        return comparisons

    def _has_string_side(self, comparison: Comparison) -> bool:
        names = [get_node_name(side.tree) or "" for side in (comparison.smaller, comparison.larger)]
        choices = self._get_choices(names)
        return any(isinstance(choice, str) for values in choices.values() for choice in values)


def _sort_topologically(dependencies: Mapping[str, Iterable[str]], relation: str) -> list[str]:
    """Return the keys of `dependencies`, each after those it depends on. `relation` describes a cycle."""
    try:
        return [name for name in TopologicalSorter(dependencies).static_order() if name in dependencies]
    except CycleError as error:
        raise InputError(f"These variables {relation}, in a cycle: {' -> '.join(error.args[1])}.") from None


def _disambiguate_labels(labels: Sequence[str] | None) -> list[str]:
    """Number the repeated `labels`, and quote those that could be read as an index."""
    counts: Counter[str] = Counter()
    unique_labels = []
    for label in labels or ():
        while counts[label]:
            counts[label] += 1
            label = f"{label} #{counts[label]}"
        counts[label] += 1
        unique_labels.append(f"'{label}'" if label.isdigit() else label)
    return unique_labels
