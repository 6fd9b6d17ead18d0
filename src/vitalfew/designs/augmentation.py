"""Augmenting existing evaluations: which points of a design are still needed, and which evaluations count.

All points are in rank coordinates of the design, in which the declared distribution is uniform.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform
from scipy.special import pdtr

from vitalfew.designs.herding import MAX_HERDING_POINTS, compute_density, compute_similarities
from vitalfew.utils.arrays import Matrix, Vector

# The equal strata of each variable in which gaps are sought.
STRATUM_COUNT = 16


@dataclass(frozen=True)
class AugmentationSettings:
    # The probability that uniform evaluations appear to leave a gap in some variable.
    false_gap_rate: float = 0.02
    # An interval beyond the outermost evaluation is a gap if the design has this many points in it.
    min_boundary_gap_points: int = 3
    # The design points that each unclustered evaluation saves at least, as it informs on other variables.
    min_saving_per_evaluation: float = 0.35
    # The quantile of a random design's nearest-neighbor distances that defines a cluster's radius.
    neighbor_quantile: float = 0.02
    # The cluster radius, relative to that quantile.
    cluster_radius_factor: float = 0.8
    # With at most this many close pairs per evaluation, the pairs are attributed to chance.
    max_chance_pair_ratio: float = 0.2
    # More evaluations than this are not thinned.
    max_thinned_points: int = 6_000


SETTINGS = AugmentationSettings()


def thin_clusters(design: Matrix, existing: Matrix) -> Vector:
    """Return a mask of `existing` that keeps only separated members of a cluster, such as an optimizer's."""
    is_kept = np.ones(len(existing), bool)
    if not 1 < len(existing) <= SETTINGS.max_thinned_points:
        return is_kept
    reference = np.random.default_rng(0).permuted(design[:1_000], axis=0)
    reference_distances = squareform(pdist(reference))
    nearest = np.where(reference_distances > 0, reference_distances, np.inf).min(axis=1).clip(max=1e3)
    spacing_ratio = (len(reference) / max(len(design), len(existing))) ** (1 / design.shape[1])
    quantile = np.quantile(nearest, SETTINGS.neighbor_quantile, method="lower")
    radius, distances = SETTINGS.cluster_radius_factor * spacing_ratio * quantile, pdist(existing)
    if (distances < radius).sum() <= SETTINGS.max_chance_pair_ratio * len(existing):
        # There is no cluster, so only near-duplicates are removed.
        radius /= 10
    is_close = squareform(distances < radius)
    for row in np.argsort(is_close.sum(axis=1), kind="stable"):
        if is_kept[row]:
            is_kept[is_close[row]] = False
    return is_kept


def thin_overrepresented(design: Matrix, existing: Matrix, max_ratio: float) -> Vector:
    """Return a mask of `existing` under which no quartile of a variable exceeds `max_ratio` times its share.

    Earlier rows are preferred.
    """
    quartiles, design_quartiles = ((points * 4).clip(max=3).astype(np.int8) for points in (existing, design))
    variables = np.arange(existing.shape[1])
    counts, design_counts = (
        np.array([np.bincount(column, minlength=4) for column in labels.T])
        for labels in (quartiles, design_quartiles)
    )
    shares = design_counts / len(design)
    # The size of a uniform sample that has, within sampling error, no more in any quartile than `existing`.
    uniform_size = ((counts + 2 * np.sqrt(counts) + 1) / np.maximum(shares, 1e-9)).min()
    expected = max(min(uniform_size, len(existing)), len(design)) * shares
    capacities = max_ratio * expected + np.sqrt(2 * np.log(4 * len(variables)) * expected) + 1
    is_kept = np.ones(len(existing), bool)
    if (counts > capacities).any():
        for row, labels in enumerate(quartiles):
            is_kept[row] = (capacities[variables, labels] >= 1).all()
            if is_kept[row]:
                capacities[variables, labels] -= 1
    return is_kept


def select_augmenting_rows(
    design: Matrix, candidate_rows: Vector, existing: Matrix, has_few_levels: Vector, perturbation_count: int
) -> tuple[Vector, bool]:
    """Return the `candidate_rows` of `design` to evaluate, and whether `existing` leaves a gap.

    With the existing points and their perturbations, the rows add up to the design's size, or to more while a
    gap remains. `has_few_levels` marks the variables in which any missing level is a gap.
    """
    gaps = _GapTracker(design, existing, has_few_levels)
    is_in_gap = gaps.is_in_gap(candidate_rows)
    has_gap, evaluated_count = bool(is_in_gap.any()), len(existing) + perturbation_count
    min_saving = int(SETTINGS.min_saving_per_evaluation * min(evaluated_count, len(design)))
    min_count, max_count = len(design) - evaluated_count, min(len(candidate_rows), len(design) - min_saving)
    if len(candidate_rows) > MAX_HERDING_POINTS:
        count = min(max(min_count, is_in_gap.sum()), max_count)
        return np.sort(candidate_rows[np.argsort(~is_in_gap, kind="stable")[:count]]), has_gap

    candidates = design[candidate_rows]
    target_density = compute_density(candidates, design) / len(design)
    density = compute_density(candidates, existing)
    is_selected = np.zeros(len(candidates), bool)
    for count in range(max_count):
        is_eligible = gaps.is_in_gap(candidate_rows) & ~is_selected
        if not is_eligible.any():
            if count >= min_count:
                break
            is_eligible = ~is_selected
        excess = density - (len(existing) + count) * target_density
        best = int(np.where(is_eligible, excess, np.inf).round(9).argmin())
        is_selected[best] = True
        density += compute_similarities(candidates, candidates[[best]])[:, 0]
        gaps.add_row(candidate_rows[best])
    return candidate_rows[is_selected], has_gap


class _GapTracker:
    """The intervals of single variables in which `existing` has far fewer points than its share."""

    def __init__(self, design: Matrix, existing: Matrix, has_few_levels: Vector) -> None:
        # The extreme existing values split two more strata.
        size, size_ratio = STRATUM_COUNT + 2, min(1, len(existing) / len(design))
        first, last = np.ogrid[:size, :size]
        is_at_boundary = (first == 0) | (last == size - 1)
        self._strata = np.empty(design.shape, np.int8)
        # The points that each interval lacks, of shape (variables, first stratum, last stratum).
        self._deficits = np.zeros((design.shape[1], size, size))
        for i, (design_values, values) in enumerate(zip(design.T, existing.T, strict=True)):
            extremes = [values.min(initial=1), np.nextafter(values.max(initial=0), np.float32(2))]
            edges = np.sort([*np.arange(1, STRATUM_COUNT) / STRATUM_COUNT, *extremes])
            self._strata[:, i] = np.searchsorted(edges, design_values, "right")
            expected = _count_by_interval(self._strata[:, i], size)
            observed = _count_by_interval(np.searchsorted(edges, values, "right"), size)
            is_gap = pdtr(observed, size_ratio * expected) < SETTINGS.false_gap_rate / design.shape[1] / size
            is_required = has_few_levels[i] | (
                is_at_boundary & (expected >= SETTINGS.min_boundary_gap_points)
            )
            is_gap |= (observed == 0) & is_required
            self._deficits[i] = np.where(is_gap, expected - observed, 0)
        self._variables = np.flatnonzero(self._deficits.any(axis=(1, 2)))
        # Whether each stratum lies in each interval.
        self._is_in_interval = np.array([(first <= stratum) & (stratum <= last) for stratum in range(size)])

    def is_in_gap(self, rows: Vector) -> Vector:
        """Return whether each of the design's `rows` lies in a gap."""
        is_gap_stratum = np.tensordot(
            self._deficits[self._variables] > 0, self._is_in_interval, ((1, 2), (1, 2))
        )
        strata = self._strata[np.ix_(rows, self._variables)]
        return is_gap_stratum[np.arange(len(self._variables)), strata].any(axis=1)

    def add_row(self, row: int) -> None:
        self._deficits[self._variables] -= self._is_in_interval[self._strata[row, self._variables]]


def _count_by_interval(strata: Vector, size: int) -> Matrix:
    """Return the number of `strata` from each first stratum (row) to each last stratum (column)."""
    cumulative = np.r_[0, np.bincount(strata, minlength=size).cumsum()]
    return np.triu(cumulative[None, 1:] - cumulative[:-1, None])
