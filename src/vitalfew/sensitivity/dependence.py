"""Detection of the sets of inputs that depend on each other, exactly or statistically."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.special import chdtrc, stdtr

from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.uncertainty import FALSE_ALARM_RATE
from vitalfew.surrogates.levels import is_factorial_design
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.ranks import compute_ranks
from vitalfew.utils.sets import merge_overlapping_sets

# By default, inputs are dependent if they share this fraction of their variance: a correlation of 0.5.
MIN_SHARED_VARIANCE = 0.25


@dataclass(frozen=True)
class DependenceSettings:
    max_rows: int = 2_000
    # A dependence is exact if it leaves under this fraction of an input's variance, to allow for rounding.
    max_exact_residual: float = 1e-3
    # An input with at most this many values also gets one indicator feature for each.
    max_indicator_levels: int = 16
    # The features of all inputs together, in the test of pairs.
    max_features: int = 2_000
    # The degree of each input's polynomial features in that test, and the rows that each degree needs.
    max_pair_degree: int = 4
    rows_per_pair_degree: int = 15
    # Relations that involve products are sought among at most this many inputs.
    max_inputs_for_products: int = 12
    # The rows that the test of products needs.
    min_rows_for_products: int = 30
    # The rows on which an input is regressed on others, to find exact nonlinear relations.
    max_regression_rows: int = 500
    # The degree of each input's polynomial features in that regression.
    max_regression_degree: int = 8


SETTINGS = DependenceSettings()

ColumnSet = tuple[int, ...]


@dataclass(frozen=True)
class DependentSet:
    columns: ColumnSet
    # Whether one of the inputs is a function of the others.
    is_exact: bool
    # The input constraints that couple the set. Empty if it was detected in the rows.
    constraint_labels: tuple[str, ...] = ()


def find_dependent_sets(
    dataset: OutputDataset, min_shared_variance: float = MIN_SHARED_VARIANCE
) -> list[DependentSet]:
    """Return the sets that input constraints declare, then those detected in observational rows.

    Within each part the exact sets come first. An exact set may also be a subset of a later, inexact one.
    """
    declared = [
        DependentSet(constrained.equality_columns, True, constrained.constraint_labels)
        for constrained in dataset.constrained_inputs
        if len(constrained.equality_columns) > 1
    ]
    declared += [
        DependentSet(constrained.columns, False, constrained.constraint_labels)
        for constrained in dataset.constrained_inputs
        if len(constrained.columns) > 1
    ]
    if not dataset.is_observational or len(dataset.names) < 2:
        return declared
    # The rows are in random order, so the first ones are a fair sample.
    detected = _detect_sets(
        dataset.x[: SETTINGS.max_rows].tobytes(),
        tuple(marginal.is_ordered for marginal in dataset.marginals),
        tuple(marginal.center / marginal.scale for marginal in dataset.marginals),
        min_shared_variance,
    )
    return declared + [
        candidate
        for candidate in detected
        if not any(set(candidate.columns) <= set(dependent.columns) for dependent in declared)
    ]


def find_unique_rows(rows: Matrix) -> tuple[Vector, Vector]:
    """Return the id of each row's distinct value, and for each id the index of its first row."""
    row_bytes = np.ascontiguousarray(rows).view(f"V{8 * rows.shape[1]}").ravel()
    _, first_indices, ids = np.unique(row_bytes, return_index=True, return_inverse=True)
    return ids, first_indices


def build_marginal_features(column: Vector, is_ordered: bool, degree: int) -> Matrix:
    """Return orthonormal features of one input: polynomials of its rank, or its most frequent categories."""
    if is_ordered:
        return _orthonormalize_features(legvander(_compute_centered_ranks(column), degree))
    levels, counts = np.unique(column, return_counts=True)
    frequent_levels = levels[np.argsort(-counts)[: SETTINGS.max_indicator_levels]]
    return _orthonormalize_features((column[:, None] == frequent_levels).astype(float))


@lru_cache(maxsize=8)
def _detect_sets(
    x_bytes: bytes, ordered_flags: tuple[bool, ...], offsets: tuple[float, ...], min_shared_variance: float
) -> list[DependentSet]:
    """Test the rows in `x_bytes`. The arguments are hashable, because most outputs share their rows.

    Adding `offsets` to the standardized rows gives values proportional to the inputs' coordinates.
    """
    x = np.frombuffer(x_bytes).reshape(-1, len(ordered_flags))
    # Replicates carry no information on how the inputs were chosen.
    x = x[np.sort(find_unique_rows(x)[1])]
    if len(x) < 4:
        return []
    is_ordered = np.array(ordered_flags)
    numeric = np.flatnonzero((is_ordered | (x.max(axis=0) <= 1)) & (np.ptp(x, axis=0) > 0))
    ranks = np.column_stack([_compute_centered_ranks(column) for column in x.T])
    coordinates = x + np.array(offsets)
    positive = numeric[coordinates[:, numeric].min(axis=0) > 1e-9]

    linear_sets = merge_overlapping_sets(_find_linear_relations(x, numeric))
    exact_sets = linear_sets + _find_linear_relations(np.log(np.maximum(coordinates, 1e-300)), positive)
    exact_sets += _find_monotone_relations(ranks, numeric)
    # In a factorial design, center points correlate the squares and a fraction aliases the products, although
    # each factor was set independently. The design's surrogate reports that confounding.
    is_factorial = is_factorial_design(x)
    links = [*exact_sets, *_find_correlated_pairs(x, ranks, is_ordered, min_shared_variance, is_factorial)]
    links += _find_partially_correlated_pairs(ranks, numeric, min_shared_variance)
    if len(numeric) <= SETTINGS.max_inputs_for_products and not is_factorial:
        links += _find_product_relations(ranks, numeric, min_shared_variance)
    merged_sets = merge_overlapping_sets(links)
    for columns in merged_sets:
        if len(columns) <= SETTINGS.max_inputs_for_products:
            exact_sets += _find_nonlinear_relations(x, is_ordered, columns)
    exact_sets = list(dict.fromkeys(linear_sets + merge_overlapping_sets(exact_sets)))
    return [
        DependentSet(columns, columns in exact_sets) for columns in dict.fromkeys(exact_sets + merged_sets)
    ]


def _compute_centered_ranks(column: Vector) -> Vector:
    """Return ranks scaled to (-1, 1). Equal values share a rank."""
    return (2 * compute_ranks(column) + 1) / len(column) - 1


def _normalize_columns(x: Matrix) -> Matrix:
    """Return the columns of `x` centered and scaled to unit norm, so that their products are correlations."""
    centered = x - x.mean(axis=0)
    return centered / np.maximum(np.linalg.norm(centered, axis=0), 1e-300)


def _orthonormalize_features(features: Matrix) -> Matrix:
    """Return an orthonormal basis of the centered columns of `features`."""
    basis, singular_values, _ = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
    return basis[:, singular_values > 1e-9 * singular_values.max(initial=1e-3)]


def _list_pairs(is_linked: Matrix, columns: Vector) -> list[ColumnSet]:
    """Return the pairs of `columns` for which the upper triangle of `is_linked` is true."""
    return list(map(tuple, columns[np.argwhere(np.triu(is_linked, 1))].tolist()))


def _compute_correlation_p_values(r2: Matrix, degrees_of_freedom: int) -> Matrix:
    """Return the two-sided p-values of the t-test for the squared correlations `r2`."""
    return 2 * stdtr(degrees_of_freedom, -np.sqrt(degrees_of_freedom * r2 / (1 - r2)))


def _compute_partial_correlations(x: Matrix) -> tuple[Matrix, Vector, Matrix]:
    """Return three arrays for the columns of `x`.

    They are the squared partial correlations, the fraction of each column's variance that the others leave
    unexplained, and the Bonferroni-corrected p-values of the partial correlations.
    """
    row_count, column_count = x.shape
    normalized = _normalize_columns(x)
    precision = np.linalg.inv(normalized.T @ normalized + 1e-10 * np.eye(column_count))
    r2 = np.minimum(precision**2 / np.outer(precision.diagonal(), precision.diagonal()), 1 - 1e-15)
    degrees_of_freedom = row_count - column_count
    p_values = _compute_correlation_p_values(r2, degrees_of_freedom)
    unexplained = (row_count - 1) / degrees_of_freedom / precision.diagonal()
    return r2, unexplained, p_values * column_count * (column_count - 1) / 2


def _find_linear_relations(x: Matrix, columns: Vector) -> list[ColumnSet]:
    """Return the pairs of `columns` that take part in an exact linear relation."""
    if not 2 <= len(columns) <= len(x) - 2:
        return []
    x = x[:, columns]
    r2, unexplained, p_values = _compute_partial_correlations(x)
    # One large row can dominate a heavy-tailed column, so the relation must hold among ordinary rows too.
    interdecile_ranges = np.subtract(*np.quantile(x, [0.9, 0.1], axis=0)) / x.std(axis=0)
    is_determined = unexplained < SETTINGS.max_exact_residual * np.clip(interdecile_ranges**2, 1e-4, 1)
    is_significant = (p_values < FALSE_ALARM_RATE / 10) & (r2 > 0.2)
    # Where only round-off is unexplained, partial correlations of 1/k show a relation among k + 1 inputs.
    is_singular = np.outer(unexplained < 1e-6, unexplained < 1e-6) & (r2 > 1e-4)
    return _list_pairs(((is_determined[:, None] | is_determined) & is_significant) | is_singular, columns)


def _find_monotone_relations(ranks: Matrix, columns: Vector) -> list[ColumnSet]:
    # Two of n! orders agree or oppose by chance. Binary inputs do so far more often, which sets this bound.
    p_value = 2.0 ** (1 - len(ranks)) * len(columns) ** 2
    if p_value >= FALSE_ALARM_RATE:
        return []
    normalized = _normalize_columns(ranks[:, columns])
    return _list_pairs(abs(normalized.T @ normalized) > 1 - 1e-5, columns)


def _find_correlated_pairs(
    x: Matrix, ranks: Matrix, is_ordered: Vector, min_shared_variance: float, is_factorial: bool
) -> list[ColumnSet]:
    """Return the pairs with a rank correlation, or with a large sum of squared canonical correlations."""
    row_count, column_count = x.shape
    significance_level = FALSE_ALARM_RATE / 3 / (column_count * (column_count - 1) / 2)
    normalized = _normalize_columns(ranks) * is_ordered
    r2 = np.minimum((normalized.T @ normalized) ** 2, 1 - 1e-15)
    p_values = _compute_correlation_p_values(r2, row_count - 2)
    is_linked = (r2 > 0.9 * min_shared_variance) & (p_values < significance_level / (1 + 30 / row_count) ** 2)

    degree = min(row_count // SETTINGS.rows_per_pair_degree, SETTINGS.max_features // column_count)
    degree = int(np.clip(degree, 1, SETTINGS.max_pair_degree))
    if degree > 1 or not is_ordered.all():
        blocks = [
            build_marginal_features(x[:, index], is_ordered[index], degree) for index in range(column_count)
        ]
        feature_counts = np.array([block.shape[1] for block in blocks])
        membership = np.repeat(np.eye(column_count), feature_counts, axis=0)
        features = np.hstack(blocks)
        canonical_r2 = membership.T @ (features.T @ features) ** 2 @ membership
        degrees_of_freedom = np.maximum(np.outer(feature_counts, feature_counts), 1)
        p_values = chdtrc(degrees_of_freedom, (row_count - 1) * canonical_r2)
        # The chi-squared approximation fails where one row carries a feature, as for a unique value.
        max_leverages = (features**2 @ membership).max(axis=0)
        single_row_r2 = np.minimum.outer(max_leverages, max_leverages) ** 2
        excess_r2 = canonical_r2 - degrees_of_freedom / row_count - single_row_r2
        is_related = (excess_r2 > 1.3 * min_shared_variance) & (p_values < significance_level)
        if is_factorial:
            # Between two numeric factors, the linear term of one must take part.
            linear_r2 = (normalized.T @ features) ** 2 @ membership
            is_related &= (linear_r2 + linear_r2.T > min_shared_variance) | ~np.outer(is_ordered, is_ordered)
        is_linked |= is_related
    return _list_pairs(is_linked, np.arange(column_count))


def _find_partially_correlated_pairs(
    ranks: Matrix, columns: Vector, min_shared_variance: float
) -> list[ColumnSet]:
    """Return the pairs within sets such as a noisy sum and its terms, where no plain correlation is large."""
    if not 3 <= len(columns) <= len(ranks) - 5:
        return []
    r2, unexplained, p_values = _compute_partial_correlations(ranks[:, columns])
    explained = 1 - np.minimum.outer(unexplained, unexplained)
    is_strong = r2 > min_shared_variance
    is_strong |= (explained > 2 * min_shared_variance) & (r2 > min_shared_variance / 5)
    return _list_pairs(is_strong & (p_values < FALSE_ALARM_RATE / 3), columns)


def _find_product_relations(
    ranks: Matrix, columns: Vector, min_shared_variance: float
) -> Iterator[ColumnSet]:
    """Yield triples such as a, b and a·b, which can be pairwise uncorrelated."""
    row_count, pairs = len(ranks), list(combinations(columns.tolist(), 2))
    if row_count < SETTINGS.min_rows_for_products or len(columns) < 3:
        return
    products = np.column_stack([ranks[:, first] * ranks[:, second] for first, second in pairs])
    r2 = (_normalize_columns(products).T @ _normalize_columns(ranks[:, columns])) ** 2
    p_values = chdtrc(1, (row_count - 1) * r2) * r2.size
    is_related = (r2 > max(min_shared_variance, MIN_SHARED_VARIANCE)) & (p_values < FALSE_ALARM_RATE / 10)
    for pair, third in np.argwhere(is_related):
        if columns[third] not in pairs[pair]:
            yield (*pairs[pair], int(columns[third]))


def _find_nonlinear_relations(x: Matrix, is_ordered: Vector, columns: ColumnSet) -> Iterator[ColumnSet]:
    """Yield each of `columns` that is a smooth function of others, with a minimal set of those others."""
    x = x[: SETTINGS.max_regression_rows]
    degree = int(np.clip(len(x) // (4 * len(columns)), 2, SETTINGS.max_regression_degree))
    features = {}
    for column in columns:
        levels = np.unique(x[:, column])
        if len(levels) <= SETTINGS.max_indicator_levels or not is_ordered[column]:
            features[column] = (x[:, column, None] == levels).astype(float)
        else:
            features[column] = legvander(2 * (x[:, column] - levels[0]) / np.ptp(levels) - 1, degree)

    def is_determined(target: int, predictors: list[int]) -> bool:
        products = [
            x[:, [first]] * x[:, [second]]
            for first, second in combinations(predictors, 2)
            if is_ordered[first] and is_ordered[second]
        ]
        basis = _orthonormalize_features(np.hstack([features[column] for column in predictors] + products))
        response = _orthonormalize_features(x[:, [target]] if is_ordered[target] else features[target])
        # On few distinct combinations of several predictors, a flexible fit is exact for any target.
        sample_size = len(x) if len(predictors) == 1 else len(np.unique(x[:, predictors], axis=0))
        if sample_size <= 2 * basis.shape[1]:
            return False
        unexplained = np.square(response - basis @ (basis.T @ response)).sum()
        return unexplained * sample_size / (sample_size - basis.shape[1]) < SETTINGS.max_exact_residual

    for target in columns:
        predictors = [column for column in columns if column != target]
        if single_predictors := [column for column in predictors if is_determined(target, [column])]:
            yield (target, *single_predictors)
        elif len(predictors) > 1 and is_determined(target, predictors):
            for column in list(predictors):
                if len(predictors) > 2 and is_determined(
                    target, [other for other in predictors if other != column]
                ):
                    predictors.remove(column)
            yield (target, *predictors)
