"""The goal of an optimization: named objectives and constraints over outputs and variables."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from vitalfew.problem.calibration_data import CalibrationData
from vitalfew.problem.constraints import Comparison, split_comparison_chain
from vitalfew.problem.declarations import Declarations
from vitalfew.problem.expressions import REDUCTIONS, Expression, resolve_negative_index
from vitalfew.utils.errors import InputError, format_list

if TYPE_CHECKING:
    from vitalfew.problem.goal_values import GoalValues

MAX_OBJECTIVES = 4

ObjectiveTexts = str | Sequence[str] | None


def list_objective_texts(texts: ObjectiveTexts) -> list[str]:
    return [texts] if isinstance(texts, str) and texts else list(texts or ())


class GoalKind(Enum):
    """The key of every table that selects an algorithm or a presentation by goal."""

    SINGLE_OBJECTIVE = auto()
    MULTI_OBJECTIVE = auto()
    CALIBRATION = auto()


@dataclass(frozen=True)
class Objective:
    name: str
    expression: Expression
    # 1 to minimize and -1 to maximize: the cost is the value times this.
    sign: float


@dataclass(frozen=True)
class Goal:
    objectives: tuple[Objective, ...]
    constraints: tuple[Comparison, ...]
    match: CalibrationData | None = None

    @classmethod
    def from_texts(
        cls,
        minimize: ObjectiveTexts,
        maximize: ObjectiveTexts,
        constraints: Sequence[str],
        inputs: Declarations | None = None,
        match: CalibrationData | None = None,
    ) -> Goal:
        """Build a goal from expressions, which may name the arrays and derived inputs of `inputs`."""

        def parse_expression(text: str) -> Expression:
            return inputs.expand_expression(Expression(text), is_numeric=True) if inputs else Expression(text)

        objectives = tuple(
            Objective(text, parse_expression(text), sign)
            for texts, sign in ((minimize, 1.0), (maximize, -1.0))
            for text in list_objective_texts(texts)
        )
        if match and not objectives:
            objectives = (Objective("misfit", match.misfit, 1.0),)
        comparisons = tuple(
            comparison for text in constraints for comparison in _parse_comparisons(parse_expression(text))
        )
        return cls(objectives, comparisons, match)

    @property
    def kind(self) -> GoalKind:
        if self.match:
            return GoalKind.CALIBRATION
        return GoalKind.MULTI_OBJECTIVE if self.is_multi_objective else GoalKind.SINGLE_OBJECTIVE

    @property
    def is_multi_objective(self) -> bool:
        return len(self.objectives) > 1

    @property
    def objective(self) -> Objective:
        """The objective of a single-objective goal."""
        (objective,) = self.objectives
        return objective

    @property
    def expressions(self) -> list[Expression]:
        expressions = [objective.expression for objective in self.objectives]
        return expressions + [constraint.expression for constraint in self.constraints]

    def select_referenced(self, names: Sequence[str]) -> list[str]:
        """Return those of `names` that an objective or a constraint reads."""
        return select_referenced_names(self.expressions, names)

    def check_reductions(
        self, columns: Mapping[str, Any], derived: Mapping[str, Expression], conditions: Sequence[str]
    ) -> None:
        """Reject a reduction of a scalar, which the user can only have meant as a statistic.

        `columns` hold at least one successful evaluation, and `derived` the derived outputs that the goal may
        read.
        """
        expressions = list(self.expressions)
        for expression in expressions:
            expressions += [derived[name] for name in expression.names if name in derived]
            for node in ast.walk(expression.tree):
                match node:
                    case ast.Call(ast.Name(function), [argument]) if function in REDUCTIONS:
                        is_scalar = expression.with_tree(argument).evaluate_vector(columns).shape[-1] == 1
                        if is_scalar and (function == "mean" or conditions):
                            raise _build_reduction_error(expression.text, function, argument, conditions)

    def evaluate(self, columns: Mapping[str, Any]) -> GoalValues:
        """Return the costs and margins, from an array or a scalar for each variable and output."""
        from vitalfew.problem.goal_values import GoalValues

        costs = [objective.sign * objective.expression.evaluate(columns) for objective in self.objectives]
        margins = []
        for constraint in self.constraints:
            elements = _compute_margin(constraint, columns)
            margins += [elements[..., index] for index in range(elements.shape[-1])]
        return GoalValues.from_columns(costs, margins)


def _build_reduction_error(
    text: str, function: str, argument: ast.expr, conditions: Sequence[str]
) -> InputError:
    note = f" Optimizing holds {format_list(conditions)} at nominal." if conditions else ""
    return InputError(
        f"In '{text}': {function} is over a vector's elements, and '{ast.unparse(argument)}' is one number a "
        f"call, so this is no statistic over conditions or noise.{note} Remove {function}, or have the black "
        "box return one value for each sample."
    )


def _compute_margin(constraint: Comparison, columns: Mapping[str, Any]) -> Any:
    from vitalfew.problem.equality_tolerance import compute_equality_tolerances

    margin = constraint.compute_margin(columns)
    if constraint.kind == "==" and margin.ndim == 2:
        return margin + compute_equality_tolerances(constraint, columns)
    return margin


def select_referenced_names(expressions: Iterable[Expression], names: Sequence[str]) -> list[str]:
    """Return those of `names` that `expressions` read, by name, by index or as part of a vector."""
    used = {name for expression in expressions for name in expression.names}
    used |= {column for name in used for column in resolve_negative_index(name, names)}
    used |= {name.removesuffix("[0]") for name in used if name not in names}
    return [name for name in names if name in used or name.partition("[")[0] in used]


def _parse_comparisons(constraint: Expression) -> list[Comparison]:
    comparisons = list(split_comparison_chain(constraint)) if isinstance(constraint.tree, ast.Compare) else []
    if not comparisons or any(comparison.kind == "logical" for comparison in comparisons):
        raise InputError(
            f"The constraint '{constraint.text}' should be a comparison, such as 'gain >= 55', "
            "'0.99 <= ratio <= 1.01' or 'lift == 1200'."
        )
    return comparisons
