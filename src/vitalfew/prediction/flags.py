"""Flags for unreliable predictions: at points outside the region that the training rows cover."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.sensitivity.uncertainty import FALSE_ALARM_RATE
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.formatting import format_value


@dataclass(frozen=True)
class FlagSettings:
    # A larger dataset is subsampled to this many rows.
    max_rows: int = 4_000
    # The nearest rows that vote on whether a point is in a cluster of failures.
    neighbor_count: int = 3
    # A point is far from the rows at this many times their largest leverage.
    max_leverage_ratio: float = 2.0
    # A point is near an isolated failure within this fraction of the median nearest-neighbor distance.
    max_failure_distance: float = 0.25


SETTINGS = FlagSettings()


class PointChecker:
    def __init__(self, dataset: PreprocessedDataset) -> None:
        self._dataset = dataset
        rows = np.linspace(0, len(dataset.x) - 1, min(len(dataset.x), SETTINGS.max_rows)).astype(int)
        self._x = dataset.x[rows]
        self._is_failed = np.isnan(dataset.values[rows][:, dataset.usable_row_counts > 0]).any(axis=1)

    def compute_flags(self, points: pd.DataFrame, x: Matrix) -> pd.Series:
        """Return each point's flags joined by "; ", or "". `x` is `points`, encoded for the surrogates."""
        flags = np.full(len(points), "", object)
        for flag, is_flagged in self._iterate_checks(points, x):
            if is_flagged.any():
                flags[is_flagged] = [f"{text}; {flag}" if text else flag for text in flags[is_flagged]]
        return pd.Series(flags, points.index, "str", "flags")

    def _iterate_checks(self, points: pd.DataFrame, x: Matrix) -> Iterator[tuple[str, Vector]]:
        """Yield each flag with the mask of the points that it applies to."""
        dataset, space = self._dataset, self._dataset.space
        columns = {name: column.to_numpy() for name, column in points.items()}
        is_in_space = np.ones(len(points), bool)
        for variable in space:
            values = columns[variable.name]
            is_valid = variable.contains_values(values)
            if not is_valid.all():
                low, high = variable.bounds
                is_outside = (values < low) | (values > high)
                bounds = " to ".join(format_value(float(bound), variable.spec.unit) for bound in (low, high))
                yield f"{variable.name} is outside {bounds}", ~is_valid & is_outside
                yield f"{variable.name} is not a value that it takes", ~is_valid & ~is_outside
            is_in_space &= is_valid
        for region in space.regions:
            for constraint, margins in zip(
                region.constraints, region.compute_margins(columns).T, strict=True
            ):
                yield f"breaks {constraint.name}", margins < 0
        if self._is_failed.any():
            yield "calls failed near here", self._is_near_failure(x)
        has_partial_coverage = dataset.coverage_fraction is not None and dataset.coverage_fraction < 1
        if dataset.is_observational or has_partial_coverage:
            yield "far from the rows", is_in_space & self._has_high_leverage(x)

    @cached_property
    def _ellipsoid(self) -> tuple[Vector, Matrix, float]:
        """The rows' center, their whitening matrix, and the largest unflagged squared whitened distance.

        Leverage reveals hidden extrapolation. Cook, "Influential observations in linear regression", Journal
        of the American Statistical Association 74, 1979.
        """
        x = self._x[~self._is_failed] if (~self._is_failed).sum() > 1 else self._x
        center = x.mean(axis=0)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(x.T)))
        # Rounding leaves points slightly off an exact relation among the inputs.
        whitening = axes / np.sqrt(variances.clip(0) + 1e-4)
        # A new row has a larger expected distance than the rows that define the ellipsoid.
        factor = SETTINGS.max_leverage_ratio * len(x) / max(len(x) - x.shape[1], len(x) / 4)
        return center, whitening, factor * np.square((x - center) @ whitening).sum(axis=1).max()

    def _has_high_leverage(self, x: Matrix) -> Vector:
        center, whitening, limit = self._ellipsoid
        return np.square((x - center) @ whitening).sum(axis=1) > limit

    def _is_near_failure(self, x: Matrix) -> Vector:
        """Classify by nearest neighbors, in the subspace where failures most often adjoin failures."""
        from sklearn.neighbors import NearestNeighbors

        names, is_failed = self._dataset.varying.names, self._is_failed
        causes = {region.variable for regions in self._dataset.failure_regions.values() for region in regions}
        subspaces = [list(range(len(names)))]
        if causes:
            subspaces.append([i for i, name in enumerate(names) if name in causes])
        neighbor_count = min(SETTINGS.neighbor_count, len(is_failed) - 1)
        searches = [
            NearestNeighbors(n_neighbors=neighbor_count).fit(self._x[:, columns]) for columns in subspaces
        ]
        row_neighbors = [search.kneighbors() for search in searches]
        pair_counts = [is_failed[neighbors[is_failed, 0]].sum() for _, neighbors in row_neighbors]
        best = int(np.argmax(pair_counts))
        distances, neighbors = searches[best].kneighbors(x[:, subspaces[best]])
        is_nearest_failed = is_failed[neighbors[:, 0]]
        # A binomial test of whether the failures cluster.
        if causes or bdtrc(pair_counts[best] - 1, is_failed.sum(), is_failed.mean()) < FALSE_ALARM_RATE:
            return is_nearest_failed | (is_failed[neighbors].mean(axis=1) > 0.5)
        median_distance = np.median(row_neighbors[best][0][:, 0])
        return is_nearest_failed & (distances[:, 0] <= SETTINGS.max_failure_distance * median_distance)
