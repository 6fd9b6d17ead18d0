"""The candidate terms for a planned experiment: orthonormal contrasts and their products."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations, product

import numpy as np
from numpy.typing import ArrayLike

from vitalfew.surrogates.basis import Basis, FeatureTable
from vitalfew.utils.arrays import Matrix, Vector

# The number of contrasts in a term, which is also its width in stored states.
TERM_WIDTH = 3
MAX_TERM_DEGREE = 4
# Three-factor products are listed among as many of the leading inputs as give this many terms.
MAX_TRIPLES = 700


class OrthonormalBasis(Basis):
    """Contrast 0 is the constant. A term is a row of `TERM_WIDTH` contrast indices, padded with 0.

    For independent inputs the terms are orthonormal, so a Sobol' index is Σ β² over its terms, divided by
    Σ β² over all terms. Sudret, "Global sensitivity analysis using polynomial chaos expansions", Reliability
    Engineering & System Safety 93, 2008.
    """

    @classmethod
    def from_basis(cls, basis: Basis, max_degrees: Sequence[int]) -> OrthonormalBasis:
        """`max_degrees` limits each ordered input's polynomials."""
        return cls(tuple(map(_orthonormalize_table, basis.tables, max_degrees, strict=True)))

    @cached_property
    def degrees(self) -> Vector:
        """The degree of each contrast. Those of a categorical input have degree 1."""
        return np.r_[0, self.feature_groups[1:] + 1]

    def list_terms(self, input_order: Vector) -> Matrix:
        """Return the main effects, the pairs, and the triples among the first inputs of `input_order`."""
        is_factor = self.degrees < MAX_TERM_DEGREE
        by_input = [np.flatnonzero((self.input_indices == i) & is_factor).tolist() for i in input_order]
        main_effects = [(contrast, 0, 0) for contrast in range(1, len(self.input_indices))]
        pairs = [(*factors, 0) for pair in combinations(by_input, 2) for factors in product(*pair)]
        triples: list[tuple[int, ...]] = []
        for last in range(2, len(by_input)):
            new_triples = [
                factors
                for pair in combinations(by_input[:last], 2)
                for factors in product(*pair, by_input[last])
                if self.degrees[list(factors)].sum() <= MAX_TERM_DEGREE
            ]
            if len(triples) + len(new_triples) > MAX_TRIPLES:
                break
            triples += new_triples
        terms = np.array(main_effects + pairs + triples)
        return terms[self.degrees[terms].sum(axis=1) <= MAX_TERM_DEGREE]

    def involves_inputs(self, terms: Matrix, inputs: ArrayLike) -> Vector:
        """Return whether each of `terms` has a contrast of any of `inputs`."""
        return np.asarray(np.isin(self.input_indices, inputs)[terms].any(axis=1))


def _orthonormalize_table(table: FeatureTable, max_degree: int) -> FeatureTable:
    if table.is_ordered:
        degree = max(min(max_degree, int(np.count_nonzero(table.weights)) - 1), 1)
        values, groups = table.values[:degree], np.arange(degree)
    else:
        # The last row is the learned shape, and the one before it depends linearly on the others.
        indicators = table.values[: max(len(table.values) - 2, 1)]
        gram = (indicators * table.weights) @ indicators.T + 1e-12 * np.eye(len(indicators))
        values, groups = np.linalg.solve(np.linalg.cholesky(gram), indicators), np.zeros(len(indicators), int)
    return FeatureTable(table.knots, table.weights, values, groups, np.ones(len(values)), table.is_ordered)
