"""The Hilbert-Schmidt independence criterion of Gretton and others, normalized as by Da Veiga.

    indexᵢ = (HSIC(xᵢ, y) - its mean under independence) / √(HSIC(xᵢ, xᵢ) HSIC(y, y))

HSIC(x, y) = ‖cov(φ(x), φ(y))‖², where φ are the kernel's features. A Gaussian kernel on ranks has only a few
significant eigenvalues, so a few features suffice and no matrix of rows by rows is formed.

Gretton, A., Bousquet, O., Smola, A. and Schölkopf, B. (2005). Measuring statistical dependence with
    Hilbert-Schmidt norms. Algorithmic Learning Theory, 63-77.
Da Veiga, S. (2015). Global sensitivity analysis with dependence measures. Journal of Statistical Computation
    and Simulation 85, 1283-1305.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import chdtrc

from vitalfew.data.large_tables import map_columns
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.technique import Estimate, Options, Technique
from vitalfew.sensitivity.uncertainty import compute_batch_errors, draw_indices, has_significant_effect
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.ranks import compute_standardized_ranks

# The range of untied ranks with standard deviation 1.
RANK_RANGE = np.sqrt(12)


@dataclass(frozen=True)
class HsicSettings:
    feature_count: int = 8
    # The landmarks of the Nyström approximation.
    landmark_count: int = 32
    # Ranks are rounded to a grid of this size, on which the features are tabulated.
    grid_size: int = 2**12


SETTINGS = HsicSettings()


def estimate_indices(dataset: OutputDataset, options: Options, with_std: bool) -> Estimate:
    row_count = len(dataset.y)
    y = _compute_features(dataset.y, is_ordered=True)
    y_eigenvalues = np.linalg.eigvalsh(y.T @ y / row_count)

    def analyze_column(index: int) -> tuple[float, float, Vector]:
        x = _compute_features(dataset.x[:, index], dataset.marginals[index].is_ordered)
        covariance = x.T @ y / row_count
        # Under independence, the criterion is a sum of chi-squared variables with these weights.
        weights = np.outer(np.linalg.eigvalsh(x.T @ x / row_count), y_eigenvalues) / (row_count - 1)
        excess = np.square(covariance).sum() - weights.sum()
        scale = np.linalg.norm(weights) * (row_count - 1)
        errors = (
            compute_batch_errors(2 * np.einsum("ij,ij->i", x @ covariance, y)) if with_std else np.empty(0)
        )
        return excess / scale, _compute_p_value(excess, weights), errors / scale

    indices, p_values, errors = map(np.array, zip(*map_columns(analyze_column, dataset.x), strict=True))
    draws = draw_indices(indices, np.column_stack(list(errors)), dataset.seed) if with_std else None
    return Estimate(indices, draws, has_significant_effect(p_values), p_values=p_values)


def _compute_features(column: Vector, is_ordered: bool) -> Matrix:
    """Return centered features whose inner products are the kernel. Categories have the delta kernel."""
    if is_ordered:
        ranks = compute_standardized_ranks(column)
        grid_indices = np.rint(
            (ranks - ranks.min()) / max(np.ptp(ranks), RANK_RANGE) * (SETTINGS.grid_size - 1)
        )
        features = _tabulate_features().take(grid_indices.astype(int), axis=0)
    else:
        features = (column[:, None] == np.unique(column)).astype(float)
    features -= np.ones(len(column)) @ features / len(column)
    return features


@cache
def _tabulate_features() -> Matrix:
    """Return the Nyström features of the kernel exp(-distance² / 2), of shape (grid points, features)."""
    grid = np.linspace(0, RANK_RANGE, SETTINGS.grid_size)
    landmarks = np.linspace(0, RANK_RANGE, SETTINGS.landmark_count)
    eigenvalues, eigenvectors = np.linalg.eigh(np.exp(-((landmarks[:, None] - landmarks) ** 2) / 2))
    kernel = np.exp(-((grid[:, None] - landmarks) ** 2) / 2)
    leading = slice(-SETTINGS.feature_count, None)
    return kernel @ eigenvectors[:, leading] / np.sqrt(eigenvalues[leading])


def _compute_p_value(excess: float, weights: Matrix) -> float:
    """Return the upper tail of the chi-squared distribution that matches the first three moments."""
    second_moment, third_moment = np.sum(weights**2), np.sum(weights**3)
    degrees_of_freedom = second_moment**3 / third_moment**2
    statistic = max(degrees_of_freedom + excess * second_moment / third_moment, 0)
    return float(chdtrc(degrees_of_freedom, statistic))


TECHNIQUE = Technique(
    name="hsic",
    summary="A kernel test of dependence, with p-values: a cross-check that fits no model",
    estimate=estimate_indices,
    min_rows=lambda input_count, options, with_std: 10,
    min_rows_text="10",
    index_name="HSIC index",
)
