"""A model of rare, large residuals, as where a transistor saturates or a resonance peaks.

A few such outliers can hold much of the variance without identifying their cause, and a surrogate that
interpolates them attributes them to arbitrary inputs. Here they are assumed to fill a box. Along each causal
input they lie in a window that holds a fraction m of the rows, at one end of its range or inside it.
Resampling that input leaves the box with probability 1 - m, which is its total index in their variance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp

from vitalfew.utils.arrays import Groups, Matrix, Vector


@dataclass(frozen=True)
class OutlierRegionSettings:
    # The prior probability that an input is a cause, if it is otherwise inactive.
    inactive_cause_probability: float = 0.04
    # The same, if it is otherwise active.
    active_cause_probability: float = 0.6
    # The prior probability that a window lies at an end of the range.
    boundary_probability: float = 0.7
    # The probability that an outlier's position is independent of its window.
    contamination_probability: float = 0.25
    # The fraction of the rows in the widest window.
    max_width: float = 0.75
    # The ratio of consecutive window widths.
    width_ratio: float = 0.6
    # The largest outliers, which locate the windows. More add no information.
    max_located_outliers: int = 100
    # The largest outliers, which serve as centers of interior windows.
    max_window_centers: int = 12
    # The rows among which ranks are computed.
    max_ranked_rows: int = 200_000


SETTINGS = OutlierRegionSettings()


@dataclass(frozen=True, eq=False)
class OutlierRegionModel:
    # The outliers' row indices.
    rows: Vector
    # Their held-out residuals, and their residuals from the surrogate as fitted, in units of `inlier_std`.
    residuals: Vector
    training_residuals: Vector
    # The probability that each outlier represents.
    probabilities: Vector
    # From `compute_rank_intervals`.
    rank_intervals: tuple[Matrix, Matrix]
    # The surrogate's linear effects in units of `inlier_std`, of shape (inputs, outliers).
    linear_effects: Matrix
    # Each input's share of the variance without the outliers.
    importance: Vector
    # The output's standard deviation without the outliers.
    inlier_std: float
    # Whether they hold nearly all the squared error of an otherwise close fit.
    is_extreme: bool

    @property
    def variance_share(self) -> float:
        """The outliers' share of the output's variance."""
        variance = float(self.probabilities @ self.residuals**2)
        return variance / (1 + variance)

    @cached_property
    def _widths(self) -> Vector:
        """The window widths, from `max_width` down to about the outliers' fraction of the rows."""
        last_power = np.log(self.probabilities.sum() / SETTINGS.max_width) / np.log(SETTINGS.width_ratio)
        return SETTINGS.max_width * SETTINGS.width_ratio ** np.arange(max(last_power, 0) + 1)

    @cached_property
    def _window_probabilities(self) -> Matrix:
        """For each input, the posterior probability of no window, and then of a window of each width."""
        largest = np.argsort(-abs(self.residuals), kind="stable")[: SETTINGS.max_located_outliers]
        intervals = zip(*(ranks[:, largest] for ranks in self.rank_intervals), strict=True)
        log_ratios = np.array(
            [_compute_window_log_ratios(low, high, self._widths) for low, high in intervals]
        )
        activity = self.importance / (self.importance + 1e-3)
        inactive, active = SETTINGS.inactive_cause_probability, SETTINGS.active_cause_probability
        prior = (inactive + (active - inactive) * activity)[:, None]
        log_posterior = np.c_[np.log1p(-prior), np.log(prior / len(self._widths)) + log_ratios]
        return np.exp(log_posterior - logsumexp(log_posterior, axis=1, keepdims=True))

    @property
    def cause_probabilities(self) -> Vector:
        """The posterior probability that each input is a cause."""
        return 1 - self._window_probabilities[:, 0]

    @property
    def total_indices(self) -> Vector:
        """Each input's expected total index in the outliers' variance alone."""
        return self._window_probabilities[:, 1:] @ (1 - self._widths)

    def sample_indices(
        self, smooth_indices: Matrix, groups: Groups, residuals: Vector, index: str, rng: np.random.Generator
    ) -> Matrix:
        """Sample the indices of the smooth function plus outliers that have these `residuals`.

        `smooth_indices` and the result have the shape (samples, groups). `index` is "total", "main" or
        "shapley".
        """
        count, input_count = len(smooth_indices), len(self._window_probabilities)
        cdfs = self._window_probabilities.cumsum(axis=1)[:, :-1]
        widths = np.r_[1, self._widths][(rng.random((count, input_count, 1)) > cdfs).sum(axis=-1)]
        membership = np.array([np.isin(np.arange(input_count), group) for group in groups]).T
        group_widths = np.exp(np.log(widths) @ membership)
        outlier_indices = 1 - group_widths
        if index == "main":
            outlier_indices *= np.minimum(self.probabilities.sum() / group_widths, 1)
        elif index == "shapley":
            outlier_indices /= np.maximum(outlier_indices.sum(axis=1, keepdims=True), 1)
        # Each outlier's true frequency. Rubin, "The Bayesian bootstrap", Annals of Statistics 9, 1981.
        frequencies = self.probabilities * rng.exponential(size=(count, len(self.probabilities)))
        outlier_variances = frequencies @ residuals**2
        covariances = np.where(widths < 1, 2 * (frequencies * residuals) @ self.linear_effects.T, 0)
        partial_variances = np.maximum(
            smooth_indices + outlier_variances[:, None] * outlier_indices + covariances @ membership, 0
        )
        variances = np.maximum(1 + outlier_variances + covariances.sum(axis=1), partial_variances.max(axis=1))
        return partial_variances / variances[:, None]


def compute_rank_intervals(x: Matrix, points: Matrix) -> tuple[Matrix, Matrix]:
    """Return the fractions of the rows `x` that are < and ≤ `points`, each of shape (inputs, points)."""
    ranked_rows = x[: SETTINGS.max_ranked_rows]
    low, high = np.empty((2, *points.T.shape))
    for i, column in enumerate(ranked_rows.T):
        ordered = np.sort(column)
        low[i], high[i] = (np.searchsorted(ordered, points[:, i], side) for side in ("left", "right"))
    low, high = low / len(ranked_rows), high / len(ranked_rows)
    # A point that is not among those rows still has the width of one row.
    high = np.maximum(high, np.minimum(low + 1 / len(x), 1))
    return np.minimum(low, high - 1 / len(x)), high


def _compute_window_log_ratios(low: Vector, high: Vector, widths: Vector) -> Vector:
    """Return, for each width, the log likelihood ratio of a window at any position over no window.

    `low` and `high` are the outliers' rank intervals in one input.
    """
    width, centers = widths[:, None], (low + high)[: SETTINGS.max_window_centers] / 2
    starts = np.c_[np.zeros_like(width), 1 - width, (centers - width / 2).clip(0, 1 - width)][..., None]
    ends: Matrix = starts + width[..., None]
    coverage = (ends.clip(max=high) - starts.clip(min=low)).clip(0) / (high - low)
    contamination, boundary = SETTINGS.contamination_probability, SETTINGS.boundary_probability
    log_ratios = np.log(contamination + (1 - contamination) * coverage / width[..., None]).sum(axis=-1)
    # Each center represents the windows that contain it, and shares them with the other centers inside.
    center_counts = np.maximum(coverage[:, 2:, : SETTINGS.max_window_centers].sum(axis=-1), 1)
    priors = np.c_[np.full((len(widths), 2), boundary / 2), (1 - boundary) * width / center_counts]
    # A window cannot be narrower than one level of a discrete input.
    is_possible = widths >= min((high - low).min() * SETTINGS.width_ratio, widths[0])
    return np.where(is_possible, logsumexp(log_ratios, b=priors, axis=1), -np.inf)
