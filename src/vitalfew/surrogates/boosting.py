"""A surrogate for large tables: gradient-boosted trees on the residuals of a sparse quadratic trend.

Friedman, "Greedy function approximation: a gradient boosting machine", Annals of Statistics 29, 2001.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.marginal import MAX_DISCRETE_LEVELS, Marginal
from vitalfew.surrogates.polynomial import PolynomialRegression
from vitalfew.surrogates.ridge import RidgeFit, build_linear_terms
from vitalfew.utils.arrays import Matrix, Vector

# scikit-learn's limit on the categories of one input.
MAX_CATEGORIES = 255


@dataclass(frozen=True)
class BoostingSettings:
    # The ensemble's members train on different rows, so their disagreement measures the error of their mean.
    member_count: int = 3
    # The most training rows of one member.
    max_member_rows: int = 40_000
    # The most held-out rows.
    max_held_out_rows: int = 5_000
    # The most boosting iterations of a member.
    max_iterations: int = 200
    # The shrinkage of each tree.
    learning_rate: float = 0.2
    # The most leaves of a tree.
    max_leaf_nodes: int = 48
    # The most product terms in the trend.
    max_products: int = 100
    # The rows from which the trend takes its inputs' ranges.
    range_row_count: int = 10_000
    # Removing inputs is followed by a correction if it raises the squared error by more than this fraction.
    max_uncorrected_loss: float = 0.005
    # The training rows of that correction.
    correction_row_count: int = 10_000
    # Its most boosting iterations.
    max_correction_iterations: int = 60


SETTINGS = BoostingSettings()


class BoostedTrees(Surrogate):
    """An ensemble on random subsets of the rows, so its cost stops growing at about 125,000 rows."""

    def __init__(self, x: Matrix, y: Vector, marginals: Sequence[Marginal], seed: int) -> None:
        self._marginals, self._seed, member_count = marginals, seed, SETTINGS.member_count
        held_out_count = min(SETTINGS.max_held_out_rows, max(len(y) // 5, 1))
        used_count = min(len(y), held_out_count + member_count * SETTINGS.max_member_rows)
        used_rows = np.random.default_rng(seed).choice(len(y), used_count, replace=False)
        self.held_out_rows, training_rows = np.sort(used_rows[:held_out_count]), used_rows[held_out_count:]
        self._center = float(y[training_rows].mean())
        self._scale = float(abs(y[training_rows] - self._center).max()) or 1.0
        self._test_x, self._test_y = (
            x[self.held_out_rows],
            (y[self.held_out_rows] - self._center) / self._scale,
        )
        x, y = x[training_rows], (y[training_rows] - self._center) / self._scale
        self._correction_x = x[: SETTINGS.correction_row_count].copy()
        self._correction_y = y[: SETTINGS.correction_row_count]

        # With few rows the members overlap, and each omits only one fold.
        size = min(SETTINGS.max_member_rows, len(y) * (member_count - 1) // member_count)
        subsets = [(np.arange(size) + k * len(y) // member_count) % len(y) for k in range(member_count)]
        self._members = [
            _TrendAndTrees(x[rows], y[rows], marginals, seed, SETTINGS.max_iterations) for rows in subsets
        ]
        # The delete-d jackknife's variance is (n - d) / d times the members' variance. Shao and Wu, "A
        # general theory for jackknife variance estimation", Annals of Statistics 17, 1989.
        self._jackknife_scale = np.sqrt(size / (len(y) - size) / member_count)
        self.held_out_predictions = self.predict(self._test_x)

    def _predict_members(self, x: Matrix) -> Matrix:
        return np.array([member.predict(x) for member in self._members])

    def predict(self, x: Matrix) -> Vector:
        return self._center + self._scale * self._predict_members(x).mean(axis=0)

    def sample_posterior(self, x: Matrix, count: int) -> Matrix:
        predictions = self._predict_members(x)
        mean = predictions.mean(axis=0)
        weights = self._jackknife_scale * np.random.default_rng(self._seed).normal(
            size=(count, len(predictions))
        )
        return self._center + self._scale * (mean + weights @ (predictions - mean))

    def predict_held_out_without(self, columns: Sequence[int]) -> Vector:
        """Fix `columns` at their medians, and fit a correction on the other inputs."""

        def predict_at_medians(x: Matrix) -> Vector:
            x = x.copy()
            x[:, list(columns)] = [self._marginals[i].quantile(np.array([0.5]))[0] for i in columns]
            return self._predict_members(x).mean(axis=0)

        x, y, test_y = self._correction_x, self._correction_y, self._test_y
        remaining = [i for i in range(x.shape[1]) if i not in columns]
        if not remaining:
            return np.full(len(test_y), self._center)
        predictions = predict_at_medians(self._test_x)
        full_mse = np.mean(((self.held_out_predictions - self._center) / self._scale - test_y) ** 2)
        if np.mean((predictions - test_y) ** 2) > (1 + SETTINGS.max_uncorrected_loss) * full_mse:
            marginals, residuals = [self._marginals[i] for i in remaining], y - predict_at_medians(x)
            correction = _TrendAndTrees(
                x[:, remaining], residuals, marginals, self._seed, SETTINGS.max_correction_iterations
            )
            predictions = predictions + correction.predict(self._test_x[:, remaining])
        return self._center + self._scale * predictions

    def get_state(self) -> dict[str, Any]:
        return {"kind": "trees"}


class _TrendAndTrees:
    """The trend supplies what trees fit poorly: linear effects, and interactions without main effects."""

    def __init__(
        self, x: Matrix, y: Vector, marginals: Sequence[Marginal], seed: int, max_iterations: int
    ) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor

        self._trend_inputs = [
            i
            for i, marginal in enumerate(marginals)
            if marginal.is_ordered or _has_few_levels(marginal, MAX_DISCRETE_LEVELS)
        ]
        trend_marginals = [marginals[i] for i in self._trend_inputs]
        self._bounds = np.quantile(x[: SETTINGS.range_row_count, self._trend_inputs], [0, 1], axis=0)
        trend_x = self._clip_trend_inputs(x)
        pairs = _select_products(build_linear_terms(trend_x, trend_marginals)[0], y)
        self._trend = PolynomialRegression(trend_x, y, trend_marginals, seed, degree=2, pairs=pairs)
        residuals = y - self._trend.predict(trend_x)
        self._residual_std = float(residuals.std()) or 1.0
        self._trees = None
        if self._residual_std > 1e-6 * y.std():
            self._trees = HistGradientBoostingRegressor(
                learning_rate=SETTINGS.learning_rate,
                max_iter=max_iterations,
                max_leaf_nodes=SETTINGS.max_leaf_nodes,
                min_samples_leaf=int(np.clip(len(y) // 50, 2, 20)),
                categorical_features=[
                    not marginal.is_ordered and _has_few_levels(marginal, MAX_CATEGORIES)
                    for marginal in marginals
                ],
                early_stopping=len(y) >= 50,
                n_iter_no_change=6,
                # Gains far below the output's variance change no score.
                tol=1e-5 * y.var() / self._residual_std**2,
                random_state=seed % 2**32,
            ).fit(x, residuals / self._residual_std)

    def _clip_trend_inputs(self, x: Matrix) -> Matrix:
        """Return the trend's columns of `x`, clipped so that it does not extrapolate."""
        low, high = self._bounds
        return np.clip(x[:, self._trend_inputs], low - 0.01 * (high - low), high + 0.01 * (high - low))

    def predict(self, x: Matrix) -> Vector:
        trend = self._trend.predict(self._clip_trend_inputs(x))
        return trend if self._trees is None else trend + self._residual_std * self._trees.predict(x)


def _has_few_levels(marginal: Marginal, max_levels: int) -> bool:
    return marginal.levels is not None and len(marginal.levels) <= max_levels


def _select_products(terms: Matrix, y: Vector) -> Matrix:
    """Return the pairs of `terms` whose product correlates significantly with the linear fit's residuals."""
    residuals = y - RidgeFit.from_terms(terms, y).predict(terms)
    weighted = terms * residuals[:, None]
    standard_errors = np.sqrt((weighted**2).T @ terms**2)
    z_scores = np.triu(abs(weighted.T @ terms) / np.where(standard_errors > 0, standard_errors, np.inf))
    strongest = np.argsort(-z_scores, axis=None)[: min(SETTINGS.max_products, len(y) // 10)]
    # The largest of N standard normal variables is about √(2 log N).
    threshold = np.sqrt(2 * np.log(z_scores.size + 1)) + 1
    return np.array(np.unravel_index(strongest[z_scores.flat[strongest] > threshold], z_scores.shape))
