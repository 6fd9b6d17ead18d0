"""The features of the warped ARD GP: orthonormal polynomials of degree 1 to 3 in each warped input.

For an input u that is scaled to [-½, ½], z = (exp(c u) - 1) / c. Its slope changes by the factor exp(c)
across the range, as a power law's does. Beyond the range, which a long tail reaches, z continues linearly.
After Snoek, Swersky, Zemel and Adams, "Input warping for Bayesian optimization of non-stationary functions",
ICML 2014.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from vitalfew.surrogates.basis import Basis, clip_features
from vitalfew.surrogates.marginal import Marginal, unit_to_inputs
from vitalfew.utils.arrays import Matrix, Vector

MAX_DEGREE = 3
# The number of quantiles on which the polynomials are orthonormal.
NODE_COUNT = 64
# The range of a uniform input, in standard deviations.
UNIFORM_RANGE = 12**0.5


@dataclass(frozen=True, eq=False)
class WarpedBasis(Basis):
    """Categorical inputs, and those with too few levels for a cubic, keep their tabulated features."""

    warped_inputs: Vector = field(kw_only=True)
    # Their quantiles, of shape (warped inputs, NODE_COUNT).
    nodes: Matrix = field(kw_only=True)
    # Their parameters c.
    warps: Vector = field(kw_only=True)

    @classmethod
    def from_basis(cls, basis: Basis, marginals: Sequence[Marginal]) -> WarpedBasis:
        """Return the cubic part of `basis`, with every warp at 0."""
        tables = basis.truncate_groups([MAX_DEGREE] * len(marginals)).tables
        probabilities = (np.arange(NODE_COUNT) + 0.5) / NODE_COUNT
        nodes = unit_to_inputs(marginals, np.tile(probabilities, (len(tables), 1)).T)
        level_counts = 1 + (np.diff(nodes, axis=0) > 1e-9).sum(axis=0)
        has_cubic = [MAX_DEGREE - 1 in table.feature_groups for table in tables]
        inputs = np.flatnonzero((level_counts > MAX_DEGREE) & has_cubic)
        return cls(tables, warped_inputs=inputs, nodes=nodes.T[inputs], warps=np.zeros(len(inputs)))

    def replace_warps(self, warps: Vector) -> WarpedBasis:
        basis = replace(self, warps=warps)
        # These cached properties do not depend on the warps, and are slow to compute for hundreds of inputs.
        for name in ("offsets", "input_indices", "feature_groups", "variance_shares"):
            vars(basis)[name] = getattr(self, name)
        return basis

    def evaluate(self, x: Matrix) -> Matrix:
        """As `Basis.evaluate`, but every learned shape is 0."""
        features = np.zeros((len(self.input_indices), len(x)))
        features[0] = 1
        for i in np.delete(np.arange(len(self.tables)), self.warped_inputs):
            features[self.offsets[i] : self.offsets[i + 1] - 1] = self.tables[i].evaluate(x[:, i])[:-1]
        polynomials = self._evaluate_polynomials(self._warp_inputs(x.T[self.warped_inputs]))
        for index, values in enumerate(polynomials):
            features[self.offsets[self.warped_inputs] + index] = values
        return features

    def _warp_inputs(self, values: Matrix) -> Matrix:
        """Return z for `values` of shape (warped inputs, points)."""
        warps = np.where(abs(self.warps) > 1e-9, self.warps, 1e-9)[:, None]
        scaled = values / UNIFORM_RANGE
        clipped = scaled.clip(-0.5, 0.5)
        growth = np.expm1(warps * clipped)
        return growth / warps + (1 + growth) * (scaled - clipped)

    @cached_property
    def _recurrence(self) -> list[tuple[Vector, Vector]]:
        """The coefficients (aₖ, bₖ) of pₖ₊₁ = ((z - aₖ) pₖ - bₖ₋₁ pₖ₋₁) / bₖ, by Stieltjes' procedure."""
        z, coefficients = self._warp_inputs(self.nodes), []
        previous, current, b = np.zeros_like(z), np.ones_like(z), np.zeros((len(z), 1))
        for _ in range(MAX_DEGREE):
            a = (z * current**2).mean(axis=1, keepdims=True)
            unscaled = (z - a) * current - b * previous
            b = unscaled.std(axis=1, keepdims=True)
            previous, current = current, unscaled / b
            coefficients.append((a, b))
        return coefficients

    def _evaluate_polynomials(self, z: Matrix) -> list[Matrix]:
        (a, previous_b), *higher_coefficients = self._recurrence
        values = [np.ones_like(a), (z - a) / previous_b]
        for a, b in higher_coefficients:
            values.append(((z - a) * values[-1] - previous_b * values[-2]) / b)
            previous_b = b
        return [values[1], *map(clip_features, values[2:])]
