"""The tolerance within which the two sides of an equality constraint must agree."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitalfew.problem.constraints import Comparison
from vitalfew.utils.arrays import Matrix


@dataclass(frozen=True)
class EqualityToleranceSettings:
    relative_tolerance: float = 1e-4
    # No tolerance is under this share of the sides' magnitude, which is their round-off.
    min_relative_tolerance: float = 1e-9
    # This many first evaluations show the sides' difference before a search has reduced it.
    first_row_count: int = 9
    # Sides that vanish together count as this share of their smallest magnitude in those evaluations.
    min_magnitude_share: float = 1e-3


SETTINGS = EqualityToleranceSettings()


def compute_equality_tolerances(constraint: Comparison, columns: Mapping[str, Any]) -> Matrix:
    """Return the tolerances, of shape (rows, elements), for `columns` of shape (rows,).

    Each is relative to the magnitude of the sides in that row, or to their typical difference if that is
    less. Only that difference gives a scale to `output == 0`.
    """
    differences = abs(constraint.compute_difference(columns))
    is_first = np.isfinite(differences).all(axis=1)
    is_first &= is_first.cumsum() <= SETTINGS.first_row_count
    if not is_first.any():
        return np.zeros(differences.shape)
    first_differences = np.where(differences[is_first] > 0, differences[is_first], np.inf)
    typical_difference = np.quantile(first_differences, 0.25, axis=0, method="lower")
    terms = [
        abs(side.with_tree(term).evaluate_vector(columns) * 1.0)
        for side in (constraint.smaller, constraint.larger)
        for term in _split_sum(side.tree)
    ]
    terms = [np.broadcast_to(term, differences.shape) for term in terms if term.ndim == 2 or term.any()]
    if len(terms) == 1:
        return np.broadcast_to(
            SETTINGS.relative_tolerance * np.where(np.isinf(typical_difference), 0, typical_difference),
            differences.shape,
        )
    # Where the equality holds, the second largest term is as large as the largest, to within their number.
    magnitudes = np.sort(terms, axis=0)[-2]
    magnitudes = np.fmax(magnitudes, SETTINGS.min_magnitude_share * magnitudes[is_first].min(axis=0))
    return np.fmax(
        SETTINGS.relative_tolerance * np.fmin(magnitudes, typical_difference),
        SETTINGS.min_relative_tolerance * magnitudes,
    )


def _split_sum(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        yield from _split_sum(node.left)
        yield from _split_sum(node.right)
    else:
        yield node
