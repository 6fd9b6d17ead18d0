"""The marginal distribution of one input, in the standardized coordinates that surrogates receive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from vitalfew.utils.arrays import Matrix, Vector

# An ordered input with more distinct values than this is treated as continuous.
MAX_DISCRETE_LEVELS = 32
# The size of the grid of probabilities on which a distribution is tabulated or integrated.
QUANTILE_COUNT = 2**14


@dataclass(frozen=True)
class Marginal:
    # The inverse of the cumulative distribution function.
    quantile: Callable[[Vector], Vector]
    # The sorted values of a discrete input and their probabilities. None for a continuous input.
    levels: Vector | None = None
    weights: Vector | None = None
    # False for a categorical input, whose levels are the codes 0, 1, ...
    is_ordered: bool = True
    # coordinate = center + scale * standardized value
    center: float = 0.0
    scale: float = 1.0

    @classmethod
    def from_values(
        cls, column: Vector, *, is_ordered: bool = True, center: float = 0.0, scale: float = 1.0
    ) -> Marginal:
        """Return the empirical distribution of the standardized values in `column`."""
        values = np.sort(column)
        level_starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
        levels = weights = None
        if not is_ordered or len(level_starts) <= min(MAX_DISCRETE_LEVELS, len(values) / 2):
            levels = values[level_starts]
            weights = np.diff(level_starts, append=len(values)) / len(values)
        count = min(len(values), QUANTILE_COUNT)
        quantiles = values[((np.arange(count) + 0.5) * len(values) / count).astype(int)]

        def look_up_quantiles(probabilities: Vector) -> Vector:
            return quantiles[np.minimum((probabilities * count).astype(int), count - 1)]

        return cls(look_up_quantiles, levels, weights, is_ordered, center, scale)

    def compute_variance(self) -> float:
        if self.levels is None or self.weights is None:
            return float(self.quantile((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT).var())
        return float(self.weights @ (self.levels - self.weights @ self.levels) ** 2)


def unit_to_inputs(marginals: Sequence[Marginal], unit: Matrix) -> Matrix:
    """Map the probabilities `unit`, of shape (points, inputs), to independent inputs with `marginals`."""
    columns = zip(marginals, unit.T, strict=True)
    return np.column_stack([marginal.quantile(probabilities) for marginal, probabilities in columns])
