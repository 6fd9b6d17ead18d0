"""Conditioning predictions on calls that the surrogates were not fitted to, such as an optimizer's.

Such calls are clustered. Refitting with them would make held-out errors, and so every interval, too small
far from the cluster. So the surrogate stays, and its residuals r at those calls are interpolated by simple
kriging,

    correction(x) = k(x)ᵀ (K + g I)⁻¹ r

with a Matérn 3/2 kernel whose length scale and nugget g maximize the marginal likelihood. The correction's
error grows with the distance from the calls at the shortest length scale that the residuals do not reject.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from vitalfew.data.noise import NoiseEstimate
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import StoredRecord

CHUNK_SIZE = 4_096
# Points that agree to this many decimals of each input's standard deviation are identical.
POINT_DECIMALS = 9


@dataclass(frozen=True)
class KrigingSettings:
    # The grid of length scales, in an input's standard deviations times the root of the number of inputs.
    length_scales: tuple[float, ...] = (0.05, 0.15, 0.4)
    # The grid of nuggets.
    nuggets: tuple[float, ...] = (1e-8, 1e-4, 1e-2, 0.1, 1.0, 10.0, 1e3)
    # The smallest nugget of an output that replicates show to be noisy, and the largest of an exact one.
    noise_nugget: float = 1e-2
    # A length scale is rejected if its deviance exceeds the best by this, the 95% quantile of χ²(1).
    max_deviance_excess: float = 3.84
    # Only this many of the latest calls are interpolated.
    max_calls: int = 500


SETTINGS = KrigingSettings()


@dataclass(frozen=True, eq=False)
class StoredCalls(StoredRecord):
    """Every call of a run, as the surrogates see inputs and outputs."""

    # Of shapes (calls, inputs) and (calls, outputs), with NaN for a missing output.
    x: Matrix
    values: Matrix
    # Which of them the surrogates were fitted to, or left out for a reason.
    is_fitted: Vector

    SCHEMA: ClassVar = {"x": "x", "values": "values", "is_fitted": "is_fitted"}


class ResidualModel:
    def __init__(self, calls: StoredCalls, is_choice: Vector, predict: Callable[[Matrix], Matrix]) -> None:
        """`predict` maps points of shape (n, inputs) to the surrogates' means, of shape (n, outputs)."""
        self._is_choice, points = is_choice, _index_points(calls.x)
        groups = pd.DataFrame(calls.values).groupby(points.to_numpy(), sort=False)
        replicates = [calls.values[rows] for rows in groups.indices.values() if len(rows) > 1]
        noise = NoiseEstimate.from_replicates(replicates, calls.values.shape[1])
        self._is_noisy, self._is_exact = noise.std > 0, (noise.std == 0) & (noise.degrees_of_freedom > 0)
        self._points, self._values = points.unique(), groups.mean().to_numpy()
        rows = np.flatnonzero(~calls.is_fitted & np.isfinite(calls.values).any(axis=1))[-SETTINGS.max_calls :]
        self._x = calls.x[rows]
        # By the length scales of the correction and of its error: weights of shape (calls, outputs).
        self._weights: dict[tuple[float, float], Matrix] = {}
        if len(rows):
            self._fit_weights(np.nan_to_num(calls.values[rows] - predict(self._x)))

    def _compute_correlations(self, x: Matrix, length_scale: float) -> Matrix:
        is_choice = self._is_choice
        squares = cdist(x[:, ~is_choice], self._x[:, ~is_choice], "sqeuclidean")
        if is_choice.any():
            squares += 2 * is_choice.sum() * cdist(x[:, is_choice], self._x[:, is_choice], "hamming")
        distances = np.sqrt(3 * squares / x.shape[1]) / length_scale
        return (1 + distances) * np.exp(-distances)

    def _fit_weights(self, residuals: Matrix) -> None:
        """Fit `residuals`, of shape (calls, outputs), with a length scale and a nugget for each output."""
        scales = abs(residuals).max(axis=0) + 1e-300
        spectra = {
            scale: np.linalg.eigh(self._compute_correlations(self._x, scale))
            for scale in SETTINGS.length_scales
        }
        projections = {scale: vectors.T @ (residuals / scales) for scale, (_, vectors) in spectra.items()}
        grid, deviances = list(product(SETTINGS.length_scales, SETTINGS.nuggets)), []
        for scale, nugget in grid:
            variances = spectra[scale][0].clip(0) + nugget
            quadratic_forms = (1 / variances) @ projections[scale] ** 2 + 1e-300
            deviance = len(residuals) * np.log(quadratic_forms) + np.log(variances).sum()
            if nugget < SETTINGS.noise_nugget:
                deviance[self._is_noisy] = np.inf
            elif nugget > SETTINGS.noise_nugget:
                deviance[self._is_exact] = np.inf
            deviances.append(deviance)
        best_indices = np.argmin(deviances, axis=0)
        is_plausible = np.array(deviances) <= np.min(deviances, axis=0) + SETTINGS.max_deviance_excess
        grid_scales = np.array([scale for scale, _ in grid])
        error_scales = np.where(is_plausible, grid_scales[:, None], grid_scales.max()).min(axis=0)
        for index, error_scale in sorted(set(zip(best_indices.tolist(), error_scales.tolist(), strict=True))):
            scale, nugget = grid[index]
            eigenvalues, vectors = spectra[scale]
            weights = vectors @ (projections[scale] / (eigenvalues.clip(0) + nugget)[:, None])
            is_selected, key = (best_indices == index) & (error_scales == error_scale), (scale, error_scale)
            self._weights[key] = self._weights.get(key, 0) + np.where(is_selected, weights * scales, 0)

    def condition_predictions(self, x: Matrix, values: Matrix, outputs: list[int]) -> None:
        """Correct the predictions `values`, of shape (1 or 3, points, outputs), in place."""
        for start in range(0, len(x), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            for (scale, error_scale), weights in self._weights.items():
                correlations = self._compute_correlations(x[chunk], scale)
                correction = correlations @ weights[:, outputs]
                values[:, chunk] += correction
                if error_scale != scale:
                    correlations = self._compute_correlations(x[chunk], error_scale)
                # Away from the calls, the correction's error may be as large as the correction.
                error = abs(correction) * np.sqrt((1 - correlations.max(axis=1, keepdims=True) ** 2).clip(0))
                values[1:, chunk] += np.multiply.outer([-2, 2][: len(values) - 1], error)
        self._match_stored_values(x, values, outputs)

    def _match_stored_values(self, x: Matrix, values: Matrix, outputs: list[int]) -> None:
        """At evaluated points, make intervals contain the stored value, unless the output is noisy.

        If replicates have shown that the output is exact, the prediction also equals that value.
        """
        positions = self._points.get_indexer(_index_points(x))
        rows = np.flatnonzero(positions >= 0)
        stored = np.where(self._is_noisy[outputs], np.nan, self._values[positions[rows]][:, outputs])
        is_exact = self._is_exact[outputs] & np.isfinite(stored)
        values[:, rows] = np.where(is_exact, values[:, rows] - values[0, rows] + stored, values[:, rows])
        if len(values) > 1:
            values[1, rows] = np.fmin(values[1, rows], stored)
            values[2, rows] = np.fmax(values[2, rows], stored)


def _index_points(x: Matrix) -> pd.Index:
    return pd.Index(pd.util.hash_pandas_object(pd.DataFrame(x.round(POINT_DECIMALS) + 0.0), index=False))
