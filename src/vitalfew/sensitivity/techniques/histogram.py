"""Mutual information from histograms whose bins are chosen by leave-one-out likelihood.

    I(x; y) = Σ pⱼₖ log(pⱼₖ / (pⱼ pₖ)) - bias

The bias is the sum's mean for independent columns. In full bins it is (J - 1)(L - 1) / 2K, for J by L bins:

Miller, G. A. (1955). Note on the bias of information estimates. In Information Theory in Psychology:
    Problems and Methods, 95-100.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from pydantic import Field
from scipy.special import chdtrc, gammaln, softmax, xlogy

from vitalfew.data.large_tables import map_columns
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.technique import Estimate, Options, Technique
from vitalfew.sensitivity.uncertainty import draw_indices, has_significant_effect
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.ranks import compute_ranks

# The bins of the finest histogram, whose index must fit a byte, and the divisors to which they are merged.
FINE_BIN_COUNT = 240
MERGED_BIN_COUNTS = (3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 30, 40, 60, 80, 120, 240)
LOW_BYTE_MASK = np.uint64(255)


@dataclass(frozen=True)
class HistogramSettings:
    # From this many rows, one fine histogram is counted, and coarser ones are made by merging its bins.
    min_rows_for_merging: int = 20_000
    # With fewer rows, up to this many bin counts are tried.
    candidate_count: int = 24
    # The effective number of independent histograms among the candidates, which corrects the p-values.
    effective_test_count: int = 4
    # A histogram's weight falls by a factor of e for each loss of this much log likelihood.
    temperature: float = 6.0


SETTINGS = HistogramSettings()


class HistogramOptions(Options):
    rank_transform: bool = Field(True, description="Use ranks in place of values: bins of equal counts.")


def estimate_indices(dataset: OutputDataset, options: HistogramOptions, with_std: bool) -> Estimate:
    row_count, use_ranks = len(dataset.y), options.rank_transform
    y = _scale_to_unit(dataset.y, use_ranks)
    y_fine_bins = (y * FINE_BIN_COUNT).astype(np.uint8)
    max_bins = max(2, int(np.sqrt(row_count / 2)))

    def analyze_column(index: int) -> Matrix:
        column, is_ordered = dataset.x[:, index], dataset.marginals[index].is_ordered
        if row_count < SETTINGS.min_rows_for_merging:
            x = _scale_to_unit(column, use_ranks) if is_ordered else column
            tables = _count_candidate_tables(x, is_ordered, y, max_bins)
        else:
            fine_table = _count_fine_table(column, is_ordered, y_fine_bins, use_ranks)
            tables = _merge_fine_table(fine_table, is_ordered, max_bins)
        return np.array(
            [
                (_compute_loo_gain(table), *_compute_information(table))
                for table in map(_drop_empty_bins, tables)
            ]
        )

    # Each has shape (histograms, inputs).
    gains, informations, standard_errors, p_values = np.array(map_columns(analyze_column, dataset.x)).T
    # The most informative input sets the bins for all, since a weak input would choose coarse bins and lose
    # more of its information. Averaging over nearly as good histograms reduces the effect of their edges.
    weights = softmax(gains[:, gains.max(axis=0).argmax()] / SETTINGS.temperature)
    indices, errors = weights @ informations, weights @ standard_errors
    best_p_values = np.take_along_axis(p_values, gains.argmax(axis=0)[None], axis=0)[0]
    draws = draw_indices(indices, np.diag(errors), dataset.seed) if with_std else None
    return Estimate(indices, draws, has_significant_effect(best_p_values * SETTINGS.effective_test_count))


def _scale_to_unit(column: Vector, use_ranks: bool) -> Vector:
    """Map `column` to [0, 1), in which the bins have equal widths."""
    if use_ranks:
        return (compute_ranks(column) + 0.5) / len(column)
    # Rounding keeps a change of units from moving a value across a bin edge on which it lies.
    return np.minimum(((column - column.min()) / np.ptp(column)).round(12), 1 - 1e-12)


def _count_table(x_bins: Vector, y_bins: Vector, y_bin_count: int, min_x_bin_count: int = 0) -> Matrix:
    """Return the contingency table of `x_bins` and `y_bins`, of shape (x bins, y bins)."""
    cell_count = max(min_x_bin_count, int(x_bins.max()) + 1) * y_bin_count
    return np.bincount(x_bins * y_bin_count + y_bins, minlength=cell_count).reshape(-1, y_bin_count)


def _count_candidate_tables(x: Vector, is_ordered: bool, y: Vector, max_bins: int) -> Iterator[Matrix]:
    # Two bins cannot show an effect that is symmetric about the median, so three are the minimum.
    candidates = np.geomspace(min(3, max_bins), max_bins, SETTINGS.candidate_count)
    for bin_count in np.unique(candidates.round().astype(int)):
        x_bins = (x * bin_count if is_ordered else x).astype(int)
        yield _count_table(x_bins, (y * bin_count).astype(int), bin_count)


def _count_fine_table(column: Vector, is_ordered: bool, y_bins: Vector, use_ranks: bool) -> Matrix:
    if not is_ordered:
        return _count_table(column.astype(int), y_bins, FINE_BIN_COUNT)
    if use_ranks:
        return _count_fine_rank_table(column, y_bins)
    x_bins = (_scale_to_unit(column, use_ranks) * FINE_BIN_COUNT).astype(int)
    return _count_table(x_bins, y_bins, FINE_BIN_COUNT, FINE_BIN_COUNT)


def _count_fine_rank_table(column: Vector, y_bins: Vector) -> Matrix:
    """Count the fine table of the ranks of `column`, without an argsort.

    The lowest byte of each value is replaced by its output's bin, so a plain sort orders those bins too.
    """
    # The values are made positive, since the bits of positive floats sort as the floats do.
    keys = (column + (1 - column.min())).view(np.uint64)
    keys &= ~LOW_BYTE_MASK
    keys |= y_bins
    keys.view(float).sort()
    # Tied values stay together, on the side of an edge where their mean rank falls.
    ideal_edges = np.arange(1, FINE_BIN_COUNT) * len(keys) // FINE_BIN_COUNT
    tie_starts = keys.searchsorted(keys[ideal_edges] & ~LOW_BYTE_MASK)
    tie_ends = keys.searchsorted(keys[ideal_edges] | LOW_BYTE_MASK, "right")
    edges = np.where(tie_starts + tie_ends > 2 * ideal_edges, tie_starts, tie_ends)
    segments = np.split(keys.astype(np.uint8), edges)
    return np.array([np.bincount(segment, minlength=FINE_BIN_COUNT) for segment in segments])


def _merge_fine_table(fine_table: Matrix, is_ordered: bool, max_bins: int) -> Iterator[Matrix]:
    for bin_count in MERGED_BIN_COUNTS:
        if bin_count <= max_bins:
            starts = np.arange(0, FINE_BIN_COUNT, FINE_BIN_COUNT // bin_count)
            table = np.add.reduceat(fine_table, starts) if is_ordered else fine_table
            yield np.add.reduceat(table, starts, axis=1)


def _drop_empty_bins(table: Matrix) -> Matrix:
    return table[table.any(axis=1)][:, table.any(axis=0)]


def _compute_loo_gain(table: Matrix) -> float:
    """Return the leave-one-out log likelihood that the input's bin adds to that of the output's bin."""
    if min(table.shape) < 2:
        # A single bin must lose to any histogram that shows something, however little.
        return -1e300
    x_counts, y_counts, prior_count = table.sum(axis=1, keepdims=True), table.sum(axis=0), table.shape[1]
    marginal = (y_counts - 0.5) / (y_counts.sum() - 1 + prior_count / 2)
    conditional = (np.maximum(table - 1, 0) + prior_count * marginal) / (x_counts - 1 + prior_count)
    return float((table * np.log(conditional / marginal)).sum())


def _compute_information(table: Matrix) -> tuple[float, float, float]:
    """Return the bias-corrected mutual information, its standard error, and the p-value of the G-test."""
    x_counts, y_counts, row_count = table.sum(axis=1), table.sum(axis=0), table.sum()
    degrees_of_freedom = (len(x_counts) - 1) * (len(y_counts) - 1)
    if not degrees_of_freedom:
        return 0.0, 0.0, 1.0
    expected = np.outer(x_counts, y_counts) / row_count
    pointwise = np.log(np.maximum(table, 1) / expected)
    plug_in = (table * pointwise).sum() / row_count
    bias = (
        _sum_bias(expected) - _sum_bias(x_counts) - _sum_bias(y_counts) + _sum_bias(row_count)
    ) / row_count
    information = plug_in - bias
    # Sampling noise inflates the variance of the pointwise terms by twice its own variance.
    variance = (table * (pointwise - plug_in) ** 2).sum() / row_count**2
    standard_error = np.sqrt(max(variance - bias / row_count, bias / row_count, 0))
    g_statistic = max(2 * row_count * information + degrees_of_freedom, 0)
    return information, standard_error, chdtrc(degrees_of_freedom, g_statistic)


def _sum_bias(means: Matrix) -> float:
    """Return the sum of E[n log(n / mean)] over Poisson counts n. Each tends to Miller and Madow's 1/2."""
    return float(np.interp(np.log(means), *_tabulate_bias(), right=0.5).sum())


@cache
def _tabulate_bias() -> tuple[Vector, Vector]:
    """Return a grid of log(mean), and E[n log(n / mean)] on it."""
    means, counts = np.geomspace(1e-8, 200, 500)[:, None], np.arange(400)
    probabilities = np.exp(xlogy(counts, means) - means - gammaln(counts + 1))
    return np.log(means[:, 0]), (probabilities * xlogy(counts, counts / means)).sum(axis=1)


TECHNIQUE = Technique(
    name="histogram",
    summary="Mutual information from histograms: any shape of effect, for large tables",
    estimate=estimate_indices,
    min_rows=lambda input_count, options, with_std: 3,
    min_rows_text="3",
    index_name="mutual information",
    options=HistogramOptions,
    classic_case="large table",
)
