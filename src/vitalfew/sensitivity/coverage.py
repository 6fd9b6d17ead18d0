"""Diagnostics of how well the rows cover the input space, which do not depend on the outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from vitalfew.surrogates.levels import is_factorial_design
from vitalfew.surrogates.marginal import Marginal
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.ranks import compute_standardized_ranks


@dataclass(frozen=True)
class CoverageSettings:
    max_rows: int = 5_000
    # The range of row counts for the tests that compare every pair of rows.
    min_pairwise_rows: int = 20
    max_pairwise_rows: int = 500
    # Rows are clustered if their nearest neighbors lie within this fraction of the distance by chance,
    max_neighbor_distance_ratio: float = 0.58
    # or if the inputs' distances from their medians exceed this mean rank correlation.
    min_distance_correlation: float = 0.3
    # The multiple correlation above which an input is collinear with the others.
    min_multiple_correlation: float = 0.9
    # A column is determined by the earlier ones if its residual has a smaller RMS.
    min_residual_rms: float = 0.002
    # Two inputs that never move together are unpaired if chance would give more such rows than this.
    min_expected_joint_moves: float = 3
    # The tail probability at which a distribution is taken to end.
    tail_probability: float = 1e-4
    # A tail is unsampled if it extends this many standard deviations beyond the rows.
    min_tail_length: float = 1


SETTINGS = CoverageSettings()


@dataclass(frozen=True)
class Coverage:
    # By column of a categorical input: the total probability of the choices that no row has, if any.
    unsampled_probabilities: dict[int, float] = field(default_factory=dict)
    # The inputs that never move together with some other input, so that no row shows their interaction.
    unpaired_columns: tuple[int, ...] = ()
    # Whether the rows cluster in a small part of their ranges, as an optimizer's do.
    is_clustered: bool = False
    # In clustered rows, the inputs that the others predict, so that the corners of their ranges are empty.
    collinear_columns: tuple[int, ...] = ()


def compute_coverage(x: Matrix, marginals: Sequence[Marginal], *, is_observational: bool) -> Coverage:
    """Diagnose the standardized rows `x`. A design is checked only for unsampled choices."""
    unsampled_probabilities: dict[int, float] = {}
    for column, marginal in enumerate(marginals):
        if not marginal.is_ordered and marginal.levels is not None and marginal.weights is not None:
            probability = marginal.weights[~np.isin(marginal.levels, x[:, column])].sum()
            if probability:
                unsampled_probabilities[column] = float(probability)
    if not is_observational or x.shape[1] < 2:
        return Coverage(unsampled_probabilities)
    x = x[: SETTINGS.max_rows]
    is_ordered = [marginal.is_ordered for marginal in marginals]
    is_clustered = not is_factorial_design(x) and _is_clustered(x[:, is_ordered])
    collinear_columns = _find_collinear_columns(x) if is_clustered else ()
    return Coverage(unsampled_probabilities, _find_unpaired_columns(x), is_clustered, collinear_columns)


def build_uniform_marginals(x: Matrix, marginals: Sequence[Marginal]) -> tuple[Marginal, ...]:
    """Return `marginals` with each ordered input uniform over its range in `x`."""

    def compute_quantiles(low: float, high: float, probabilities: Vector) -> Vector:
        return low + (high - low) * probabilities

    return tuple(
        replace(marginal, quantile=partial(compute_quantiles, low, high), levels=None, weights=None)
        if marginal.is_ordered
        else marginal
        for marginal, low, high in zip(marginals, x.min(axis=0), x.max(axis=0), strict=True)
    )


def truncate_marginals(x: Matrix, marginals: Sequence[Marginal]) -> tuple[Marginal, ...] | None:
    """Return `marginals` clipped to their ranges in `x`, or None if no tail extends far beyond those."""

    def compute_quantiles(marginal: Marginal, low: float, high: float, probabilities: Vector) -> Vector:
        return marginal.quantile(probabilities).clip(low, high)

    lows, highs = x.min(axis=0), x.max(axis=0)
    end_probabilities = np.array([SETTINGS.tail_probability, 1 - SETTINGS.tail_probability])
    ends = np.array([marginal.quantile(end_probabilities) for marginal in marginals])
    tail_lengths = np.maximum(lows - ends[:, 0], ends[:, 1] - highs)
    is_ordered = [marginal.is_ordered for marginal in marginals]
    if not (tail_lengths[is_ordered] > SETTINGS.min_tail_length).any():
        return None
    return tuple(
        replace(marginal, quantile=partial(compute_quantiles, marginal, low, high))
        if marginal.is_ordered
        else marginal
        for marginal, low, high in zip(marginals, lows, highs, strict=True)
    )


def _find_collinear_columns(x: Matrix) -> tuple[int, ...]:
    z = (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-300)
    variance_inflation = np.linalg.inv(z.T @ z / len(z) + 1e-9 * np.eye(z.shape[1])).diagonal()
    r2 = 1 - 1 / variance_inflation
    return tuple(np.flatnonzero(r2 > SETTINGS.min_multiple_correlation**2).tolist())


def _find_unpaired_columns(x: Matrix) -> tuple[int, ...]:
    """Return the columns that leave their mode only alone, or never together with some other column."""
    moves, is_binary = np.empty(x.shape, np.float32), np.empty(x.shape[1], bool)
    for index, column in enumerate(x.T):
        values, counts = np.unique(column, return_counts=True)
        moves[:, index] = column != values[counts.argmax()]
        is_binary[index] = len(values) == 2
    joint_counts = moves.T @ moves
    move_counts = joint_counts.diagonal()
    moves_only_alone = (moves.T @ (moves.sum(axis=1) == 1) == move_counts) & (move_counts > 0)
    # Two mutually exclusive flags encode one choice, and two rare values may miss each other by chance.
    is_expected = np.outer(move_counts, move_counts) / len(x) > SETTINGS.min_expected_joint_moves
    is_expected &= ~np.outer(is_binary, is_binary)
    misses_partner = ((joint_counts == 0) & is_expected).any(axis=1)
    return tuple(np.flatnonzero(moves_only_alone | misses_partner).tolist())


def _is_clustered(x: Matrix) -> bool:
    x = x[np.sort(np.unique(x, axis=0, return_index=True)[1])]
    # A column that others determine, such as a copy, would only repeat their distances.
    residual_norms = abs(np.diagonal(np.linalg.qr(x - x.mean(axis=0), mode="r")))
    is_independent = residual_norms > SETTINGS.min_residual_rms * np.sqrt(len(x))
    x = x[:, : len(is_independent)][:, is_independent]
    if x.shape[1] < 2:
        return False
    subsample = x[: SETTINGS.max_pairwise_rows]
    return _has_close_neighbors(subsample) or _is_converging(x) or _has_finite_differences(subsample)


def _has_finite_differences(x: Matrix) -> bool:
    """Return whether a few rows have a neighbor along every axis, as in a local search's gradients."""
    center_count = 0
    for row in x:
        differs = x != row
        if differs[differs.sum(axis=1) == 1].any(axis=0).all():
            center_count += 1
    # On a grid every row has such neighbors.
    return x.shape[1] > 2 and 0 < center_count <= len(x) / x.shape[1]


def _has_close_neighbors(x: Matrix) -> bool:
    """Return whether the rows lie much nearer to each other than they do with each column shuffled."""
    from scipy.spatial.distance import pdist, squareform

    def compute_neighbor_distance(points: Matrix) -> float:
        # Rows that share most of their values are one specimen tested again, and no evidence of a search.
        is_distinct = squareform(pdist(points, "hamming")) > 0.5
        return float(np.median(np.where(is_distinct, squareform(pdist(points)), np.inf).min(axis=1)))

    if len(x) < SETTINGS.min_pairwise_rows:
        return False
    unit = x / np.maximum(np.ptp(x, axis=0), 1e-300)
    shuffled = np.random.default_rng(0).permuted(unit, axis=0)
    threshold = SETTINGS.max_neighbor_distance_ratio * compute_neighbor_distance(shuffled)
    return compute_neighbor_distance(unit) < threshold


def _is_converging(x: Matrix) -> bool:
    """Return whether a row that is near the median in one input tends to be near it in all."""
    row_count, input_count = x.shape
    distances = np.array([compute_standardized_ranks(abs(column - np.median(column))) for column in x.T])
    pair_count = input_count * (input_count - 1)
    cross_products = np.square(distances.sum(axis=0)).mean() - np.square(distances).mean(axis=1).sum()
    threshold = max(SETTINGS.min_distance_correlation, 3 * np.sqrt(2 / pair_count / row_count))
    return bool(input_count > 2 and cross_products / pair_count > threshold)
