"""Mutual information from nearest neighbors, by the first estimator of Kraskov and others.

    I(x; y) = ψ(k) + ψ(K) - mean[ψ(n_x + 1) + ψ(n_y + 1)]

Of the K rows, n_x and n_y lie nearer along each axis than a row's k-th neighbor in the maximum norm.

Kraskov, A., Stögbauer, H. and Grassberger, P. (2004). Estimating mutual information. Physical Review E 69,
    066138.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np
from pydantic import Field
from scipy.special import digamma, ndtr

from vitalfew.data.large_tables import map_columns
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.technique import Estimate, Options, Technique
from vitalfew.sensitivity.uncertainty import (
    compute_batch_errors,
    create_rng,
    draw_indices,
    has_significant_effect,
)
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError
from vitalfew.utils.ranks import add_jitter, compute_standardized_ranks


@dataclass(frozen=True)
class KraskovSettings:
    min_rows: int = 20
    # A std needs this many times the rows that the neighbors need.
    std_row_factor: float = 1.25
    # Neighboring rows have correlated terms, which inflates the standard error of their mean by this factor.
    # It was measured on independent columns, for 1 to 30 neighbors.
    error_inflation: float = 1.3


SETTINGS = KraskovSettings()


class KraskovOptions(Options):
    neighbors: int = Field(5, ge=1, description="Neighbours of each row, up to 0.8 K - 1. More is smoother.")
    rank_transform: bool = Field(True, description="Use ranks in place of values.")


def estimate_indices(dataset: OutputDataset, options: KraskovOptions, with_std: bool) -> Estimate:
    row_count, neighbor_count = len(dataset.y), options.neighbors
    if neighbor_count >= row_count:
        raise InputError(
            f"kraskov: neighbors = {neighbor_count:,} must be below the {row_count:,} usable rows."
        )

    def transform(column: Vector) -> Vector:
        return compute_standardized_ranks(column) if options.rank_transform else column

    y = add_jitter(transform(dataset.y), create_rng(dataset.seed, 0))
    y_order = np.argsort(y)
    digammas = digamma(np.arange(1, row_count + 1))

    def analyze_column(index: int) -> tuple[float, Vector]:
        column = dataset.x[:, index]
        # Categories are placed farther apart than any two outputs, so that their order has no effect.
        x = transform(column) if dataset.marginals[index].is_ordered else column * (np.ptp(y) + 1)
        x = add_jitter(x, create_rng(dataset.seed, index + 1))
        radii = _compute_neighbor_distances(x, y, neighbor_count)
        x_counts, y_counts = _count_neighbors(x, np.argsort(x), radii), _count_neighbors(y, y_order, radii)
        terms = (
            digammas[neighbor_count - 1] + digammas[row_count - 1] - (digammas[x_counts] + digammas[y_counts])
        )
        return float(terms.mean()), compute_batch_errors(terms)

    means, batch_errors = zip(*map_columns(analyze_column, dataset.x), strict=True)
    indices, errors = np.array(means), SETTINGS.error_inflation * np.column_stack(batch_errors)
    # With very many neighbors, the terms are nearly equal even where the estimate is uncertain.
    min_standard_error = SETTINGS.error_inflation / np.sqrt(row_count * neighbor_count)
    p_values = ndtr(-indices / np.maximum(np.linalg.norm(errors, axis=0), min_standard_error))
    draws = draw_indices(indices, errors, dataset.seed) if with_std else None
    return Estimate(indices, draws, has_significant_effect(p_values))


def compute_min_rows(input_count: int, options: KraskovOptions, with_std: bool) -> int:
    row_count = options.neighbors + 1
    return max(SETTINGS.min_rows, ceil(SETTINGS.std_row_factor * row_count) if with_std else row_count)


def _compute_neighbor_distances(x: Vector, y: Vector, neighbor_count: int) -> Vector:
    """Return each row's distance to its `neighbor_count`-th nearest neighbor in the maximum norm."""
    from scipy.spatial import cKDTree

    # Sorting by vertical strips puts nearby rows close in memory, which speeds up the tree's queries.
    strips_per_unit = np.sqrt(len(x) / 64) / np.ptp(x)
    order = np.argsort(np.floor((x - x.min()) * strips_per_unit) * (np.ptp(y) + 1) + y)
    points = np.column_stack([x[order], y[order]])
    tree = cKDTree(points, balanced_tree=False, compact_nodes=False)
    distances = np.empty(len(x))
    distances[order] = tree.query(points, k=[neighbor_count + 1], p=np.inf)[0][:, 0]
    return distances


def _count_neighbors(values: Vector, order: Vector, radii: Vector) -> Vector:
    """Count the other `values` strictly within each of `radii`. `order` sorts `values`."""
    values, radii = values[order], radii[order]
    # The neighbor that set a radius must stay outside it despite round-off.
    radii = np.maximum(radii - 2 * np.spacing(abs(values) + radii), 0)
    counts = np.empty(len(values), int)
    counts[order] = values.searchsorted(values + radii, "right") - values.searchsorted(values - radii) - 1
    return counts


TECHNIQUE = Technique(
    name="kraskov",
    summary="Mutual information from nearest neighbours: any shape of effect, one input at a time",
    estimate=estimate_indices,
    min_rows=compute_min_rows,
    min_rows_text="20, or (neighbors + 1) / 0.8; 20, or neighbors + 1 without std",
    index_name="mutual information",
    options=KraskovOptions,
    classic_case="medium table",
)
