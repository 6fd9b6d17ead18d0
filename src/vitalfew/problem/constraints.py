"""Constraints as margins: signed distances that are nonnegative where a comparison is satisfied."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from sys import float_info
from typing import Any, Literal

from vitalfew.problem.expressions import Expression, is_string_constant
from vitalfew.utils.errors import InputError

ComparisonKind = Literal["<=", "<", "==", "logical"]
KIND_BY_OPERATOR: dict[type, ComparisonKind] = {
    ast.LtE: "<=",
    ast.GtE: "<=",
    ast.Lt: "<",
    ast.Gt: "<",
    ast.Eq: "==",
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """One comparison of a chain such as `0 <= x <= 1`, or a logical expression such as `a < 1 or b < 1`.

    `>` and `>=` are normalized by swapping the sides, so that the constraint is `smaller <kind> larger`.
    """

    expression: Expression
    kind: ComparisonKind
    smaller: Expression
    larger: Expression

    @property
    def name(self) -> str:
        """The constraint's source text, which all the comparisons of a chain share."""
        return self.expression.text

    def compute_difference(self, columns: Mapping[str, Any]) -> Any:
        """Return `larger - smaller` at `columns`, of shape (points, vector elements)."""
        return self.larger.evaluate_vector(columns) * 1.0 - self.smaller.evaluate_vector(columns)

    def compute_margin(self, columns: Mapping[str, Any], rtol: float = 0.0) -> Any:
        """Return the margin at `columns`, of shape (points, vector elements).

        The sides count as equal where they differ by at most `rtol * (|smaller| + |larger|)`.
        """
        if self.kind == "logical":
            return _compute_logical_margin(self.expression, columns, rtol)
        smaller = self.smaller.evaluate_vector(columns) * 1.0
        larger = self.larger.evaluate_vector(columns) * 1.0
        tolerance = rtol * (abs(smaller) + abs(larger)) if rtol else 0.0
        if self.kind == "==":
            return tolerance - abs(larger - smaller)
        if self.kind == "<=":
            return larger - smaller + tolerance
        return larger - smaller - (tolerance + float_info.min)


def split_comparison_chain(expression: Expression) -> Iterator[Comparison]:
    """Yield each pairwise comparison of `expression`, whose tree must be an `ast.Compare`."""
    tree = expression.tree
    assert isinstance(tree, ast.Compare)
    for operator, (left, right) in zip(tree.ops, pairwise([tree.left, *tree.comparators]), strict=True):
        pair = expression.with_tree(ast.Compare(left, [operator], [right]))
        kind = KIND_BY_OPERATOR.get(type(operator), "logical")
        if is_string_constant(left) or is_string_constant(right):
            kind = "logical"
        smaller, larger = (right, left) if isinstance(operator, ast.Gt | ast.GtE) else (left, right)
        yield Comparison(pair, kind, expression.with_tree(smaller), expression.with_tree(larger))


def split_conjunction(constraint: Expression) -> Iterator[Comparison]:
    """Yield the comparisons that must all be satisfied for `constraint` to be satisfied."""
    match constraint.tree:
        case ast.BoolOp(ast.And(), operands):
            for operand in operands:
                yield from split_conjunction(constraint.with_tree(operand))
        case ast.Compare():
            yield from split_comparison_chain(constraint)
        case ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Name():
            yield Comparison(constraint, "logical", constraint, constraint)
        case _:
            raise InputError(
                f"The constraint '{constraint.text}' should be a comparison, such as 'ro - ri >= 0.002'."
            )


def _compute_logical_margin(expression: Expression, columns: Mapping[str, Any], rtol: float) -> Any:
    """Return the maximum margin over `or` and the minimum over `and`. A term with no distance gives ±1."""
    import numpy as np

    def compute_node_margin(node: ast.expr) -> Any:
        term = expression.with_tree(node)
        if isinstance(node, ast.BoolOp):
            reduction = np.fmax if isinstance(node.op, ast.Or) else np.minimum
            return reduction.reduce(np.broadcast_arrays(*map(compute_node_margin, node.values)))
        if isinstance(node, ast.Compare):
            comparisons = list(split_comparison_chain(term))
            if all(comparison.kind in ("<", "<=") for comparison in comparisons):
                margins = [comparison.compute_margin(columns, rtol) for comparison in comparisons]
                return np.minimum.reduce(np.broadcast_arrays(*margins))
        return np.where(term.evaluate_vector(columns).astype(bool), 1.0, -1.0)

    return compute_node_margin(expression.tree)
