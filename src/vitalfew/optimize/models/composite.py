"""A goal as smooth functions of the raw outputs and the inputs, so that only the unknown part is modelled.

Astudillo, R. and Frazier, P. I. (2019). Bayesian optimization of composite functions. Proceedings of the 36th
    International Conference on Machine Learning, 354-363.
"""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from vitalfew.optimize.models.branches import is_affine, negate_node, split_smooth_branches
from vitalfew.optimize.models.encoding import Encoding
from vitalfew.problem.constraints import Comparison
from vitalfew.problem.expressions import Expression
from vitalfew.problem.objectives import Goal, select_referenced_names
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.utils.arrays import Matrix, Vector

# The finite-difference step, as a share of an output's scale or of a variable's range.
DIFFERENCE_STEP = 1e-7


@dataclass(frozen=True, eq=False)
class _Branch:
    expression: Expression
    # None for a branch of a cost.
    constraint: Comparison | None
    # Whether it is an affine function of the outputs alone.
    is_affine: bool


class CompositeObjective:
    """The terms of a goal: the costs' smooth branches, and then the constraint values g ≤ 0.

    A cost is the maximum of its branches. A vector-valued branch has one term per element, and an equality
    has one for each sign.

    Parameters
    ----------
    goal : Goal
    specs : mapping of str to OutputSpec
        The declared outputs. Derived ones are replaced by their expressions.
    encoding : Encoding
    columns : sequence of str
        The output columns of the dataset.
    """

    def __init__(
        self, goal: Goal, specs: Mapping[str, OutputSpec], encoding: Encoding, columns: Sequence[str]
    ) -> None:
        self.encoding = encoding
        self._definitions: dict[str, ast.expr] = {}
        for name, spec in specs.items():
            if spec.expression:
                expression = encoding.space.declarations.expand_expression(Expression(spec.expression))
                self._definitions[name] = expression.substitute_names(self._definitions).tree
        costs = [
            self._split_expression(objective.expression, int(objective.sign), None)
            for objective in goal.objectives
        ]
        self._branches = [branch for branches in costs for branch in branches]
        for constraint in goal.constraints:
            tree = ast.BinOp(constraint.smaller.tree, ast.Sub(), constraint.larger.tree)
            for sign in (1, -1) if constraint.kind == "==" else (1,):
                self._branches += self._split_expression(
                    constraint.expression.with_tree(tree), sign, constraint
                )
        expressions = [branch.expression for branch in self._branches]
        raw_outputs = [name for name in columns if name not in self._definitions]
        self.outputs = select_referenced_names(expressions, raw_outputs)
        self._inputs = select_referenced_names(expressions, encoding.space.names)
        self._input_columns = np.flatnonzero(encoding.select_columns(self._inputs) & ~encoding.is_choice)

        # The values at zero and at each unit output give the affine branches' coefficients.
        count = len(self.outputs) if any(branch.is_affine for branch in self._branches) else 0
        basis = self._evaluate_branches(
            self._branches, np.full((count + 1, len(encoding)), 0.5), np.eye(count + 1, len(self.outputs), -1)
        )
        # By term: its branch, its constraint, and their properties.
        self._branch_indices = np.repeat(np.arange(len(basis)), [values.shape[1] for values in basis])
        self.constraints = [self._branches[index].constraint for index in self._branch_indices]
        kinds = [constraint.kind if constraint else None for constraint in self.constraints]
        self.is_cost = np.array([kind is None for kind in kinds])
        self.is_equality = np.array([kind == "==" for kind in kinds])
        self.is_strict = np.array([kind == "<" for kind in kinds])
        self._is_nonlinear = np.array([not self._branches[index].is_affine for index in self._branch_indices])
        # By cost term: the index of its objective.
        branch_objectives = np.repeat(np.arange(len(costs)), list(map(len, costs)))
        self.objective_indices = branch_objectives[self._branch_indices[self.is_cost]]
        self._nonlinear_branches = [branch for branch in self._branches if not branch.is_affine]
        affine_values = np.where(self._is_nonlinear, 0, np.hstack(basis))
        self._offsets = affine_values[0]
        self._coefficients = np.zeros((affine_values.shape[1], len(self.outputs)))
        self._coefficients[:, :count] = _compute_coefficients(affine_values)

    @property
    def is_cost_output(self) -> Vector:
        """By output: whether a cost reads it."""
        expressions = [branch.expression for branch in self._branches if branch.constraint is None]
        return np.isin(self.outputs, select_referenced_names(expressions, self.outputs))

    def compute_terms(self, x: Matrix, y: Matrix) -> Matrix:
        """Return an array of shape (points, terms), from the encoded points `x` and their raw outputs `y`."""
        terms = self._offsets + y @ self._coefficients.T
        if self._nonlinear_branches:
            terms[:, self._is_nonlinear] = np.hstack(self._evaluate_branches(self._nonlinear_branches, x, y))
        return terms

    def linearize_terms(
        self, x: Vector, y: Vector, output_scales: Vector
    ) -> tuple[Vector, Matrix, Matrix | None]:
        """Return the terms at one point, and their Jacobians with respect to `y` and to `x`.

        The last is None if every term is affine in the outputs.
        """
        if not self._nonlinear_branches:
            return self._offsets + self._coefficients @ y, self._coefficients, None
        output_count, columns = len(y), self._input_columns
        steps = DIFFERENCE_STEP * np.r_[output_scales + 0.01 * abs(y), np.where(x[columns] > 0.5, -1, 1)]
        offsets = np.vstack([np.zeros(len(steps)), np.diag(steps)])
        points = np.tile(x, (len(offsets), 1))
        points[:, columns] += offsets[:, output_count:]
        terms = self.compute_terms(points, y + offsets[:, :output_count])
        jacobian = np.nan_to_num((terms[1:] - terms[0]).T / steps, posinf=0, neginf=0)
        output_jacobian = np.where(
            self._is_nonlinear[:, None], jacobian[:, :output_count], self._coefficients
        )
        input_jacobian = np.zeros((len(jacobian), len(x)))
        input_jacobian[:, columns] = jacobian[:, output_count:]
        return terms[0], output_jacobian, input_jacobian

    def get_constraint_label(self, term: int) -> str:
        """Return the constraint of `term` as the user wrote it, with its side and its vector element."""
        constraint = self.constraints[term]
        assert constraint
        label = constraint.name
        # Adjacent comparisons of a chain share the tree of their middle operand.
        chain = [other for other in self.constraints if other and other.name == constraint.name]
        if any(other.smaller.tree is constraint.larger.tree for other in chain):
            label += ", lower limit"
        elif any(other.larger.tree is constraint.smaller.tree for other in chain):
            label += ", upper limit"
        elements = np.flatnonzero(self._branch_indices == self._branch_indices[term])
        return label if len(elements) == 1 else f"{label}, at [{term - elements[0]}]"

    def _split_expression(
        self, expression: Expression, sign: int, constraint: Comparison | None
    ) -> list[_Branch]:
        """Return the smooth branches of `sign` · `expression`, in terms of raw outputs."""
        expression, inputs = expression.substitute_names(self._definitions), set(self.encoding.space.names)
        trees = split_smooth_branches(expression.tree if sign > 0 else negate_node(expression.tree))
        return [
            _Branch(part, constraint, is_affine(part.tree) and inputs.isdisjoint(part.names))
            for part in map(expression.with_tree, trees)
        ]

    def _evaluate_branches(self, branches: list[_Branch], x: Matrix, y: Matrix) -> list[Matrix]:
        columns = self.encoding.decode_columns(x, self._inputs) | dict(zip(self.outputs, y.T, strict=True))
        results = (branch.expression.evaluate_vector(columns) for branch in branches)
        return [np.broadcast_to(values, (len(x), values.shape[-1])).astype(float) for values in results]


def _compute_coefficients(values: Matrix) -> Matrix:
    """Return shape (terms, outputs). Near-integers are rounded, as a large offset cancels their digits."""
    coefficients, round_off = (values[1:] - values[0]).T, np.spacing(abs(values[0]))[:, None]
    is_integer = abs(coefficients - coefficients.round()) <= 2 * round_off
    return np.where(is_integer, coefficients.round(), coefficients)
