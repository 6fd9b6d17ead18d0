"""The univariate basis functions (features) from which the GPs and the factorial contrasts are built.

Each input's features fall into feature groups, and the features of one group share a prior variance:

    0 to 3    the orthonormal polynomials of degree 1 to 4
    4 and 5   the higher odd and even polynomials, in tuned shares
    6 to 9    functions that follow distribution tails and steep ends
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.special import ndtri

from vitalfew.surrogates.marginal import Marginal
from vitalfew.utils.arrays import Matrix, Vector

FEATURE_GROUP_COUNT = 10
# By degree from 1: each polynomial's feature group, and its share of that group's variance.
POLYNOMIAL_GROUPS = np.array([0, 1, 2, 3, 4, 5, 4, 5, 4, 5])
POLYNOMIAL_SHARES = np.array([1, 1, 1, 1, 0.7, 0.7, 0.23, 0.23, 0.07, 0.07])
TAIL_GROUPS = np.arange(6, FEATURE_GROUP_COUNT)
# The label of an input's learned shape, which is in no feature group.
SHAPE_GROUP = FEATURE_GROUP_COUNT
# The label of the constant and the change points, each of which has its own variance.
UNGROUPED = FEATURE_GROUP_COUNT + 1


@dataclass(frozen=True)
class BasisSettings:
    # The quantiles at which a continuous input's features are tabulated.
    quantile_count: int = 512
    # Further equally spaced knots, which cover the whole range and every row.
    uniform_knot_count: int = 64
    # Beyond this many categories, the rarest are merged into one.
    max_categories: int = 256
    # In standard deviations. It keeps a far tail's high powers from dominating the variance.
    max_feature_value: float = 12.0


SETTINGS = BasisSettings()


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """One input's features, tabulated at knots and interpolated linearly. The last is its learned shape."""

    # Sorted input values, and their probabilities.
    knots: Vector
    weights: Vector
    # Of shape (features, knots).
    values: Matrix
    feature_groups: Vector
    # Each feature's share of its group's variance.
    variance_shares: Vector
    is_ordered: bool

    @classmethod
    def from_marginal(cls, marginal: Marginal, column: Vector) -> FeatureTable:
        """Tabulate the features of an input with the distribution `marginal` and the rows `column`."""
        knots, weights = _compute_knots(marginal, column)
        if marginal.is_ordered:
            values, groups, shares = _build_ordered_features(knots, weights, len(column))
            shape = values[0]
        else:
            values = _build_indicator_features(weights)
            groups, shares = np.zeros(len(values), int), np.ones(len(values))
            shape = np.zeros(len(knots))
        values, groups, shares = np.vstack([values, shape]), np.r_[groups, SHAPE_GROUP], np.r_[shares, 0]
        return cls(knots, weights, values, groups, shares, marginal.is_ordered)

    def evaluate(self, column: Vector) -> Matrix:
        """Return the features at the values `column`, of shape (features, points)."""
        position = np.interp(column, self.knots, np.arange(len(self.knots)))
        lower_index = np.minimum(position.astype(int), len(self.knots) - 2)
        lower = self.values.take(lower_index, axis=1)
        return lower + (position - lower_index) * (self.values.take(lower_index + 1, axis=1) - lower)

    @cached_property
    def is_linear(self) -> bool:
        """Whether every feature is the straight line through its values at the first and the last knot."""
        fractions = (self.knots - self.knots[0]) / np.ptp(self.knots)
        first, last = self.values[:, :1], self.values[:, -1:]
        return bool(abs(first + fractions * (last - first) - self.values).max() < 1e-9)

    def truncate_groups(self, group_count: int) -> FeatureTable:
        """Keep the first `group_count` feature groups and the shape. With 0, the input has no effect."""
        is_kept = (self.feature_groups < max(group_count, 1)) | (self.feature_groups == SHAPE_GROUP)
        values = self.values[is_kept]
        return replace(
            self,
            values=values if group_count else np.zeros_like(values),
            feature_groups=self.feature_groups[is_kept],
            variance_shares=self.variance_shares[is_kept],
        )

    def replace_shape(self, shape: Vector) -> FeatureTable:
        return replace(self, values=np.vstack([self.values[:-1], shape]))


class ChangePoint(NamedTuple):
    """A standardized jump, 1[x > location], or hinge, |x - location|, in one input's effect.

    States store the fields by position.
    """

    input_index: int
    is_hinge: bool
    location: float
    mean: float
    std: float

    def evaluate(self, column: Vector) -> Vector:
        raw = abs(column - self.location) if self.is_hinge else column > self.location
        return (raw - self.mean) / self.std


@dataclass(frozen=True, eq=False)
class Basis:
    """All features in order: a constant, each input's table, and then the change points."""

    tables: tuple[FeatureTable, ...]
    change_points: tuple[ChangePoint, ...] = ()

    @classmethod
    def from_marginals(cls, marginals: Sequence[Marginal], x: Matrix) -> Basis:
        return cls(tuple(map(FeatureTable.from_marginal, marginals, x.T, strict=True)))

    def truncate_groups(self, group_counts: Sequence[int]) -> Basis:
        """Keep the first `group_counts[i]` feature groups of each input i."""
        return Basis(tuple(map(FeatureTable.truncate_groups, self.tables, group_counts, strict=True)))

    def evaluate(self, x: Matrix) -> Matrix:
        """Return the features at `x` of shape (points, inputs), with the shape (features, points)."""
        features = np.ones((len(self.input_indices), len(x)))
        rows, (low, high, first, last) = self._linear_features
        fractions = ((x.T[self.input_indices[rows]] - low) / (high - low)).clip(0, 1)
        features[rows] = first + fractions * (last - first)
        for table, column, offset in zip(self.tables, x.T, self.offsets, strict=False):
            if not table.is_linear:
                features[offset : offset + len(table.values)] = table.evaluate(column)
        for row, change_point in enumerate(self.change_points, self.offsets[-1]):
            features[row] = change_point.evaluate(x[:, change_point.input_index])
        return features

    @cached_property
    def _linear_features(self) -> tuple[Vector, Matrix]:
        """The indices of the features that need no interpolation, and their end knots and end values."""
        lines = [
            (offset + i, *table.knots[[0, -1]], *values[[0, -1]])
            for table, offset in zip(self.tables, self.offsets, strict=False)
            if table.is_linear
            for i, values in enumerate(table.values)
        ]
        rows, *ends = np.reshape(lines, (-1, 5)).T
        return rows.astype(int), np.array(ends)[..., None]

    @cached_property
    def offsets(self) -> Vector:
        """The index of each input's first feature, and then that of the first change point."""
        return np.cumsum([1, *(len(table.values) for table in self.tables)])

    @cached_property
    def input_indices(self) -> Vector:
        """The input of each feature, which is -1 for the constant."""
        tabulated = np.repeat(np.arange(len(self.tables)), np.diff(self.offsets))
        return np.r_[-1, tabulated, [point.input_index for point in self.change_points]].astype(int)

    @cached_property
    def feature_groups(self) -> Vector:
        tabulated = (table.feature_groups for table in self.tables)
        return np.concatenate([[UNGROUPED], *tabulated, np.full(len(self.change_points), UNGROUPED)])

    @cached_property
    def variance_shares(self) -> Vector:
        tabulated = (table.variance_shares for table in self.tables)
        return np.concatenate([[0], *tabulated, np.zeros(len(self.change_points))])

    def sum_by_group(self, values: Vector) -> Matrix:
        """Sum `values`, one per feature, to the shape (inputs, feature groups)."""
        label_count = UNGROUPED + 1
        cells = (self.input_indices * label_count + self.feature_groups)[1:]
        sums = np.bincount(cells, values[1:], len(self.tables) * label_count)
        return sums.reshape(-1, label_count)[:, :FEATURE_GROUP_COUNT]

    def sum_by_input(self, values: Vector) -> Vector:
        """Sum `values`, one per feature, to the shape (inputs,)."""
        return np.bincount(self.input_indices[1:], values[1:], len(self.tables))


def standardize_rows(values: Matrix, weights: Vector) -> Matrix:
    """Scale each row to mean 0 and variance 1 under the probabilities `weights`. A constant row becomes 0."""
    centered = values - (values @ weights)[..., None]
    std = np.sqrt(centered**2 @ weights)[..., None]
    return centered / np.where(std > 1e-12, std, np.inf)


def clip_features(values: Matrix) -> Matrix:
    return values.clip(-SETTINGS.max_feature_value, SETTINGS.max_feature_value)


def _compute_knots(marginal: Marginal, column: Vector) -> tuple[Vector, Vector]:
    """Return sorted values that span the distribution and `column`, and their probabilities."""
    if marginal.levels is not None and marginal.weights is not None:
        support, weights, extra_knots = marginal.levels, marginal.weights, marginal.levels
    else:
        count = SETTINGS.quantile_count
        support, weights = marginal.quantile((np.arange(count) + 0.5) / count), np.full(count, 1 / count)
        low, high = marginal.quantile(np.array([0.0, 1.0]))
        extra_knots = np.linspace(
            min(low, column.min()), max(high, column.max()), SETTINGS.uniform_knot_count
        )
    if np.ptp(extra_knots) == 0:
        extra_knots = extra_knots + 1
    # Rounded, so that a change of units cannot split one knot in two.
    knots, knot_indices = np.unique(np.r_[support, extra_knots].round(9), return_inverse=True)
    return knots, np.bincount(knot_indices[: len(support)], weights, len(knots))


def _build_indicator_features(weights: Vector) -> Matrix:
    """Return one centered indicator per category, scaled so that their variances sum to 1."""
    ranks = np.minimum(np.argsort(np.argsort(-weights, kind="stable")), SETTINGS.max_categories)
    indicators = ranks == np.unique(ranks)[:, None]
    values = indicators - (indicators @ weights)[:, None]
    return values / (np.sqrt((values**2 @ weights).sum()) or 1)


def _build_ordered_features(knots: Vector, weights: Vector, row_count: int) -> tuple[Matrix, Vector, Vector]:
    """Return the values, groups and variance shares of the polynomial and tail features.

    The polynomials are orthonormal: in the input's value up to degree 3, and in its rank beyond that.
    """
    support = np.flatnonzero(weights)
    degree = min(len(POLYNOMIAL_GROUPS), len(support) - 1)
    if degree == 0:
        line = standardize_rows(knots[None], np.full(len(knots), 1 / len(knots)))
        return line, np.zeros(1, int), np.ones(1)
    # Ranks are interpolated between few knots, because a small table's empirical ranks are irregular.
    stride = min(16, len(support) // 8 + 1)
    anchors = np.unique(np.r_[0, support[::stride], support[-1], len(knots) - 1])
    rank = np.interp(knots, knots[anchors], (weights.cumsum() - weights / 2)[anchors])
    powers = legvander(2 * rank - 1, degree)
    powers[:, :4] = standardize_rows(knots, weights)[:, None] ** np.arange(min(4, degree + 1))
    triangle = np.asarray(np.linalg.qr(powers * np.sqrt(weights)[:, None], mode="r"))
    polynomials = np.linalg.lstsq(triangle.T, powers.T, rcond=1e-10)[0][1:]
    polynomials *= np.sign(triangle.diagonal()[1:, None])
    polynomials[1:] = clip_features(polynomials[1:])
    groups, shares = POLYNOMIAL_GROUPS[:degree], POLYNOMIAL_SHARES[:degree]
    if degree < len(POLYNOMIAL_GROUPS):
        return polynomials, groups, shares
    # Normal scores at the plotting positions of `row_count` rows, as no row informs on the tail beyond it.
    score = ndtri((rank * row_count + 0.5) / (row_count + 1))
    tails = standardize_rows(np.array([score, np.log(rank + 0.03), np.log(1.03 - rank), score**2]), weights)
    return np.vstack([polynomials, tails]), np.r_[groups, TAIL_GROUPS], np.r_[shares, np.ones(len(tails))]
