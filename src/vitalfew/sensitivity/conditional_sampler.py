"""Pick-freeze sampling of dependent inputs, which keeps every point close to the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from scipy.stats import qmc

from vitalfew.sensitivity.dependence import find_unique_rows
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.surrogates.marginal import unit_to_inputs
from vitalfew.surrogates.sobol import ColumnSets, PickFreezeFunction, PickFreezeSampler, evaluate_points
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class ConditionalSamplerSettings:
    # The rows of a table that represent its joint distribution.
    max_pool_rows: int = 2_000
    # The nearest rows from which a resampled value is chosen.
    neighbor_count: int = 3
    # Two rows are close up to this mean squared distance: half a standard deviation in each input.
    max_squared_distance: float = 0.25


SETTINGS = ConditionalSamplerSettings()


class ConditionalSampler(PickFreezeSampler):
    """Draw independent inputs from their marginals, and each dependent block from one row of a pool.

    The pool is the dataset's rows, or for a design under input constraints a sample of the feasible region.
    Part of a block is resampled from a row that is near in the rest of the block, corrected for the remaining
    distance by a linear fit, as in the regression adjustment of Beaumont, M. A., Zhang, W. and Balding, D. J.
    (2002). Approximate Bayesian computation in population genetics. Genetics 162, 2025-2035.

    Parameters
    ----------
    dataset : OutputDataset
    blocks : list of tuple of int
        Disjoint sets of mutually dependent columns.
    count : int
        The number of points, preferably a power of two.
    """

    def __init__(self, dataset: OutputDataset, blocks: list[tuple[int, ...]], count: int) -> None:
        self._blocks = blocks
        self._marginals = dataset.marginals
        self._rng = np.random.default_rng(dataset.seed)
        if dataset.constrained_inputs and not dataset.is_observational:
            self._pool = np.zeros((len(dataset.constrained_inputs[0].pool), len(dataset.names)))
            for constrained in dataset.constrained_inputs:
                self._pool[:, constrained.columns] = constrained.pool
        else:
            self._pool = np.array(dataset.x[: SETTINGS.max_pool_rows])
        self._is_ordered = np.array([marginal.is_ordered for marginal in dataset.marginals])
        self._is_continuous = np.array([marginal.levels is None for marginal in dataset.marginals])
        base_unit, other_unit = np.hsplit(qmc.Sobol(2 * len(dataset.names), rng=self._rng).random(count), 2)
        self.base, self._base_rows = self._build_points(base_unit)
        self.other, _ = self._build_points(other_unit)
        self._weights = np.full((1, count), 1 / count)
        self._conditional_variances: dict[tuple[int, ...], float] = {}

    def draw_bootstrap_weights(self, replicate_count: int, rng: np.random.Generator) -> None:
        """Weight the points uniformly for the first function, and by a Bayesian bootstrap for each other.

        A dependent block is known only as well as the pool's rows allow, so those set the sample size.
        """
        count = len(self.base)
        sample_size = min(count, len(self._pool)) if self._blocks else count
        weights = np.vstack([np.ones(count), rng.gamma(sample_size / count, size=(replicate_count, count))])
        self._weights = weights / weights.sum(axis=1, keepdims=True)

    def compute_weights(self, column_sets: ColumnSets) -> Iterator[Matrix]:
        return repeat(self._weights, len(column_sets))

    def resample_columns(self, columns: Sequence[int], rows: slice = slice(None)) -> Matrix:
        is_resampled = np.zeros(self.base.shape[1], bool)
        is_resampled[list(columns)] = True
        points = np.where(is_resampled, self.other[rows], self.base[rows])
        for block, pool_rows in zip(map(np.array, self._blocks), self._base_rows, strict=True):
            targets, conditioning = block[is_resampled[block]], block[~is_resampled[block]]
            if len(targets) and len(conditioning):
                points[:, targets] = self._sample_conditionally(targets, conditioning, pool_rows[rows])
        return points

    def evaluate_resampled(self, function: PickFreezeFunction, column_sets: ColumnSets) -> Iterator[Matrix]:
        for columns in column_sets:
            points = self.resample_columns(columns)
            independent_distance = self._compute_squared_distance(columns, self.other) or 1
            ratio = self._compute_squared_distance(columns, points) / independent_distance
            self._conditional_variances[tuple(columns)] = min(1.0, ratio)
            yield evaluate_points(function, points)

    def get_conditional_variance(self, columns: Sequence[int]) -> float:
        """Return the variance of `columns` given the other inputs, as a fraction of their marginal variance.

        It is measured on the points of `evaluate_resampled`, which must have resampled these columns.
        """
        return self._conditional_variances[tuple(columns)]

    def _compute_squared_distance(self, columns: Sequence[int], points: Matrix) -> float:
        indices = list(columns)
        steps = points[:, indices] - self.base[:, indices]
        return float(np.where(self._is_ordered[indices], steps**2, 2.0 * (steps != 0)).sum())

    def _build_points(self, unit: Matrix) -> tuple[Matrix, list[Vector]]:
        """Return the points at the probabilities `unit`, and for each block the pool rows that they use."""
        points = unit_to_inputs(self._marginals, unit)
        pool_rows = []
        for block in map(list, self._blocks):
            order = np.argsort(self._pool[:, block[0]], kind="stable")
            rows = order[(unit[:, block[0]] * len(order)).astype(int)]
            points[:, block] = self._pool[np.ix_(rows, block)]
            pool_rows.append(rows)
        return points, pool_rows

    def _sample_conditionally(self, targets: Vector, conditioning: Vector, rows: Vector) -> Matrix:
        """Draw the columns `targets`, given the values of the columns `conditioning` at the pool's `rows`."""
        values = self._pool[:, targets]
        features = np.column_stack([self._encode_column(column) for column in conditioning])
        neighbors = self._draw_neighbors(features, values, rows)
        centered = features - features.mean(axis=0)
        gram = centered.T @ centered
        coefficients = np.linalg.solve(gram + 1e-9 * len(features) * np.eye(len(gram)), centered.T @ values)
        adjustments = (features[rows] - features[neighbors]) @ coefficients * self._is_continuous[targets]
        return np.clip(values[neighbors] + adjustments, values.min(axis=0), values.max(axis=0))

    def _encode_column(self, column: int) -> Matrix:
        """Return a pool column as features for distances: itself, or a scaled one-hot encoding."""
        values = self._pool[:, [column]]
        return values if self._is_ordered[column] else 2.0 * (values == np.unique(values))

    def _draw_neighbors(self, features: Matrix, values: Matrix, rows: Vector) -> Vector:
        """For each of `rows`, draw a pool row with equal `features`, or else one of the few nearest."""
        queries, query_indices = np.unique(rows, return_inverse=True)
        distances = np.square(features).sum(axis=1) - 2 * features[queries] @ features.T
        distances += np.square(features[queries]).sum(axis=1, keepdims=True)
        is_equal = distances < 1e-10
        point_ids, unique_rows = find_unique_rows(np.hstack([features, values]))
        is_replicate = point_ids[queries, None] == point_ids

        # The replicates of a point count as one neighbor, and are no neighbors of each other.
        distances = np.where(is_equal, np.inf, distances)[:, unique_rows]
        count = min(SETTINGS.neighbor_count, len(unique_rows))
        nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
        selected = nearest[query_indices, self._rng.integers(count, size=len(rows))]
        near_rows, near_distances = unique_rows[selected], distances[query_indices, selected]

        equal_counts = is_equal.sum(axis=1)
        starts, counts = (np.cumsum(equal_counts) - equal_counts)[query_indices], equal_counts[query_indices]
        equal_rows = np.nonzero(is_equal)[1][(starts + self._rng.random(len(rows)) * counts).astype(int)]

        has_distinct_equal = (is_equal & ~is_replicate).any(axis=1)[query_indices]
        # Features that repeat and are far from all others are taken to determine the rest of the block.
        is_far = near_distances > SETTINGS.max_squared_distance * features.shape[1]
        is_isolated = np.isinf(near_distances) | ((counts > 1) & is_far)
        return np.where(has_distinct_equal | is_isolated, equal_rows, near_rows)
