"""The error control of the sequential test: its interim analyses, and the bound on a loss from few pairs.

An analysis that rejects a frozen set falls back to a smaller one, which only later pairs test. Each set can
pass only once, at a sample size that is fixed when its test begins. So the probability of any wrong verdict
is at most the sum over the sets that may be tested, and each gets an equal share of it (Bonferroni).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, gammaincinv

from vitalfew.utils.arrays import Vector

# A measurement must bound the loss below this multiple of the tolerance, with this confidence.
MAX_BOUND_TO_TOLERANCE = 2.0
CONFIDENCE = 0.95


@dataclass(frozen=True)
class BoundSettings:
    # Tuned. The gamma shape of a squared prediction error. A normal error has ½, but a weak variable of a
    # simulator has most of its effect in a few regions.
    default_gamma_shape: float = 0.3
    # Similar pairs may prove a larger shape, up to this, with this confidence.
    max_gamma_shape: float = 2.0
    shape_confidence: float = 0.998
    # The minimum numbers of pairs for two analyses, and for three.
    analysis_thresholds: tuple[int, ...] = (11, 18)


SETTINGS = BoundSettings()


def count_analyses(pair_count: int) -> int:
    return 1 + sum(pair_count >= threshold for threshold in SETTINGS.analysis_thresholds)


def compute_analysis_confidence(analysis_count: int) -> float:
    """Return the confidence level of each of `analysis_count` analyses."""
    return 1 - (1 - CONFIDENCE) / analysis_count


def estimate_min_gamma_shape(squares: Vector) -> float:
    """Return a lower confidence bound on the gamma shape of `squares`, or the default shape if that is more.

    For n variates of shape k, 2nk (log mean - mean log) is at least about χ² with n - 1 degrees of freedom.
    """
    if len(squares) < 2 or not squares.all():
        return SETTINGS.default_gamma_shape
    log_ratio = np.log(squares.mean()) - np.log(squares).mean()
    shape = chdtri(len(squares) - 1, SETTINGS.shape_confidence) / (2 * len(squares) * max(log_ratio, 1e-12))
    return float(np.clip(shape, SETTINGS.default_gamma_shape, SETTINGS.max_gamma_shape))


def compute_upper_bound_factor(pair_count: int, confidence: float, shape: float | None = None) -> float:
    """Return the ratio of the upper bound on a gamma mean to the mean of `pair_count` variates of `shape`."""
    total_shape = (shape or SETTINGS.default_gamma_shape) * max(pair_count, 1)
    return float(total_shape / gammaincinv(total_shape, 1 - confidence))
