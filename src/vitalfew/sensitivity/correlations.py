"""Five correlation coefficients between the output and each input taken alone.

Beside Pearson's, Spearman's and Kendall's, the generalized and the nonlinear one are those of:

Zheng, S., Shi, N.-Z. and Zhang, Z. (2012). Generalized measures of correlation for asymmetry, nonlinearity,
    and beyond. Journal of the American Statistical Association 107, 1239-1252.
Wang, Q., Shen, Y. and Zhang, J. Q. (2005). A nonlinear correlation measure for multivariable data set.
    Physica D 200, 287-295.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np
import pandas as pd
from numpy.polynomial.legendre import legvander
from scipy.special import entr

from vitalfew.data.large_tables import map_columns
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.utils.arrays import Vector
from vitalfew.utils.ranks import compute_ranks

COEFFICIENT_NAMES = ("pearson", "spearman", "kendall", "generalized", "nonlinear")


@dataclass(frozen=True)
class CorrelationSettings:
    # A subsample of this many rows determines a coefficient to about 0.005.
    max_rows: int = 50_000
    # The degree of the polynomial that estimates E(y|x) for the generalized coefficient.
    max_degree: int = 12
    min_rows_per_degree: int = 5


SETTINGS = CorrelationSettings()


def compute_correlations(dataset: OutputDataset) -> pd.DataFrame:
    """Return a table with one row an input and the columns COEFFICIENT_NAMES.

    The first three need an order, so they are NaN for an input with three or more categories.
    """
    from scipy.stats import kendalltau

    dataset = dataset.without_failures
    stride = ceil(len(dataset.y_raw) / SETTINGS.max_rows)
    y = dataset.y[::stride]
    y_ranks = compute_ranks(y)
    bin_count = max(2, int(np.sqrt(len(y))))
    y_bins = _bin_ranks(y_ranks, bin_count)

    def compute_row(column: int) -> list[float]:
        x, marginal = np.ascontiguousarray(dataset.x[::stride, column]), dataset.marginals[column]
        if not np.ptp(x) or not np.ptp(y):
            return [np.nan] * len(COEFFICIENT_NAMES)
        x_ranks = compute_ranks(x)
        pearson = spearman = kendall = np.nan
        if marginal.is_ordered or len(np.unique(x)) == 2:
            pearson, spearman = np.corrcoef(x, y)[0, 1], np.corrcoef(x_ranks, y_ranks)[0, 1]
            if len(y) > 2:
                kendall = kendalltau(x, y, method="asymptotic").statistic
        x_bins = _bin_ranks(x_ranks, bin_count)
        if marginal.levels is None:
            generalized = _compute_continuous_r2(x, x_ranks, y)
        else:
            codes = np.unique(x, return_inverse=True)[1]
            generalized = _compute_discrete_r2(codes, y)
            if not marginal.is_ordered:
                x_bins = codes
        return [
            pearson,
            spearman,
            kendall,
            generalized,
            _compute_nonlinear_coefficient(x_bins, y_bins, bin_count),
        ]

    return pd.DataFrame(map_columns(compute_row, dataset.x[::stride]), dataset.names, COEFFICIENT_NAMES)


def _compute_continuous_r2(x: Vector, x_ranks: Vector, y: Vector) -> float:
    """Return 1 - E[(y - E(y|x))²] / var(y), with E(y|x) a line in x plus a polynomial in its ranks.

    The degree minimizes the Bayesian information criterion.
    """
    row_count = len(y)
    degree = min(SETTINGS.max_degree, row_count // SETTINGS.min_rows_per_degree)
    polynomials = legvander(2 * (x_ranks + 0.5) / row_count - 1, degree)
    terms = np.column_stack([polynomials[:, 0], x, polynomials[:, 1:]])
    gram = terms.T @ terms
    # The Cholesky factor orthogonalizes the terms in order, which gives every nested fit at once.
    cholesky = np.linalg.cholesky(gram + 1e-10 * row_count * np.eye(len(gram)))
    centered = y - y.mean()
    unexplained = 1 - np.cumsum(np.linalg.solve(cholesky, centered @ terms) ** 2) / (centered @ centered)
    term_counts = np.arange(1, len(unexplained) + 1)
    bic = row_count * np.log(np.maximum(unexplained, 1e-9)) + term_counts * np.log(row_count)
    best = int(bic.argmin())
    return _compute_adjusted_r2(unexplained[best], row_count, best + 1)


def _compute_discrete_r2(codes: Vector, y: Vector) -> float:
    means = np.bincount(codes, y) / np.bincount(codes)
    return _compute_adjusted_r2(np.mean((y - means[codes]) ** 2) / y.var(), len(y), len(means))


def _compute_adjusted_r2(unexplained: float, row_count: int, parameter_count: int) -> float:
    if row_count <= parameter_count:
        return np.nan
    return float(np.clip(1 - unexplained * (row_count - 1) / (row_count - parameter_count), 0, 1))


def _bin_ranks(ranks: Vector, bin_count: int) -> Vector:
    return ((ranks + 0.5) * bin_count / len(ranks)).astype(int)


def _compute_nonlinear_coefficient(x_bins: Vector, y_bins: Vector, bin_count: int) -> float:
    """Return H(x) + H(y) - H(x, y) with logarithms to the base `bin_count`, which lies between 0 and 1."""
    x_entropy, y_entropy, joint_entropy = (
        entr(np.bincount(bins) / len(bins)).sum() for bins in (x_bins, y_bins, x_bins * bin_count + y_bins)
    )
    return float((x_entropy + y_entropy - joint_entropy) / np.log(bin_count))
