"""A fast forward-selection regression, which measures how well some columns predict another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.polynomial.legendre import legvander

from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.ranks import compute_standardized_ranks

# A fit uses only the first rows, which bounds its cost.
MAX_ROWS = 500


@dataclass(frozen=True)
class StepwiseSettings:
    # These bound the cost of one fit.
    max_predictors: int = 30
    max_terms: int = 40
    # A numeric column with at most this many values also gets an indicator for each.
    max_indicator_levels: int = 12
    # Twice the penalized log likelihood ratio. Independent columns exceed it in under 1% of tables.
    min_evidence: float = 6.0
    # The values themselves are fitted only where their ranks are explained this well.
    min_rank_r_squared: float = 0.5
    # The search ends when the evidence has fallen this far below its maximum.
    max_evidence_deficit: float = 15.0


SETTINGS = StepwiseSettings()

# The columns that a term depends on, and its values.
type Term = tuple[frozenset[int], Vector]


@dataclass(frozen=True)
class StepwiseFit:
    is_significant: bool
    # The share of the target's variance that leave-one-out predictions explain.
    r_squared: float
    # By predictor, the share of the target's variance in the terms that depend on it.
    shares: dict[int, float]
    # In standard deviations of the target.
    residuals: Vector


def standardize_column(column: Vector) -> Vector:
    """Return `column` with mean 0 and standard deviation 1, and 0 where it is missing or constant."""
    is_finite = np.isfinite(column)
    if not is_finite.any():
        return np.zeros(len(column))
    centered = np.where(is_finite, column - column[is_finite].mean(), 0.0)
    centered /= abs(centered).max() or 1.0
    return centered / (centered.std() or 1.0)


def compute_rank_scores(column: Vector) -> Vector:
    """Return the ranks of `column` with mean 0 and standard deviation 1, and 0 for a missing value."""
    is_finite, ranks = np.isfinite(column), np.zeros(len(column))
    if is_finite.any():
        ranks[is_finite] = compute_standardized_ranks(column[is_finite])
    return ranks


def compute_r_squared(target: Vector, features: Matrix) -> float:
    """Return the training R² of a least-squares fit of `target` to `features` with an intercept."""
    design, target = np.c_[np.ones(len(target)), features], standardize_column(target)
    return 1 - float(np.mean((target - design @ np.linalg.lstsq(design, target)[0]) ** 2))


class ColumnRegression:
    """Fits any column of `values` to others. A column that is not `is_numeric` holds category codes."""

    def __init__(self, values: Matrix, is_numeric: Iterable[bool]) -> None:
        self.values, self.is_numeric = values[:MAX_ROWS], list(is_numeric)
        self._main_effects: dict[int, Matrix] = {}

    @cached_property
    def ranks(self) -> Matrix:
        return np.column_stack([compute_rank_scores(column) for column in self.values.T])

    @cached_property
    def associations(self) -> Matrix:
        """For each pair of columns, the squared correlations of their ranks and squared ranks, summed."""
        squares = np.column_stack([standardize_column(column**2) for column in self.ranks.T])
        linear, curved = (
            np.square(self.ranks.T @ features / len(features)) for features in (self.ranks, squares)
        )
        total = linear + curved + curved.T
        np.fill_diagonal(total, 0)
        return total

    def get_main_effects(self, index: int) -> Matrix:
        """Return standardized basis functions of the column `index`. The first is the column itself."""
        if index not in self._main_effects:
            column = self.values[:, index]
            levels, counts = np.unique(column[np.isfinite(column)], return_counts=True)
            linear = standardize_column(column)
            features = [linear]
            if self.is_numeric[index] and len(levels) > 2:
                features += [linear**2, *legvander(self.ranks[:, index] / np.sqrt(3), 4).T[1:]]
            if len(levels) > 2 and (
                len(levels) <= SETTINGS.max_indicator_levels or not self.is_numeric[index]
            ):
                common_levels = levels[np.argsort(-counts, kind="stable")[: SETTINGS.max_indicator_levels]]
                features += [(column == level).astype(float) for level in common_levels]
            self._main_effects[index] = np.column_stack([standardize_column(feature) for feature in features])
        return self._main_effects[index]

    def fit_column(self, target: int, predictors: Iterable[int]) -> StepwiseFit:
        """Fit the column `target`. Significance is tested on its ranks, which are robust to outliers."""
        closest = sorted(predictors, key=lambda index: -self.associations[target, index])[
            : SETTINGS.max_predictors
        ]
        rows = np.isfinite(self.values[:, target])
        by_rank = self._fit_values(self.ranks[:, target], rows, closest)
        if by_rank.r_squared < SETTINGS.min_rank_r_squared:
            return by_rank
        by_value = self._fit_values(self.values[:, target], rows, closest)
        return by_value if by_value.is_significant and by_value.r_squared > by_rank.r_squared else by_rank

    def _generate_terms(self, predictors: list[int]) -> Iterator[Term]:
        """Yield the linear terms of `predictors`, then other main effects, then pairwise products."""
        effects = {index: self.get_main_effects(index).T for index in predictors}
        yield from ((frozenset([index]), features[0]) for index, features in effects.items())
        yield from ((frozenset([index]), row) for index, features in effects.items() for row in features[1:])
        yield from ((frozenset([i, j]), effects[i][0] * effects[j][0]) for i, j in combinations(effects, 2))

    def _fit_values(self, values: Vector, rows: Vector, predictors: list[int]) -> StepwiseFit:
        residuals, row_count = standardize_column(values[rows]), int(rows.sum())
        best_fit, best_evidence = StepwiseFit(False, 0.0, {}, np.zeros(len(rows))), SETTINGS.min_evidence
        if not predictors or not residuals.any():
            return best_fit
        terms = [(columns, feature[rows]) for columns, feature in self._generate_terms(predictors)]
        linear_terms = terms[: len(predictors)]
        basis, candidates = np.full((1, row_count), row_count**-0.5), np.empty((0, row_count))
        shares: dict[int, float] = {}
        evidence = peak_evidence = 0.0
        for term_count in range(1, min(SETTINGS.max_terms, row_count // 2) + 1):
            # Each candidate is kept orthogonal to the chosen terms.
            new_candidates = np.reshape([feature for _, feature in terms[len(candidates) :]], (-1, row_count))
            candidates -= np.outer(candidates @ basis[-1], basis[-1])
            candidates = np.vstack([candidates, new_candidates - new_candidates @ basis.T @ basis])
            norms, squared_error = np.einsum("ij,ij->i", candidates, candidates), residuals @ residuals
            gains = np.where(norms > 1e-6, (candidates @ residuals) ** 2 / np.maximum(norms, 1e-6), 0)
            remaining_errors = np.maximum(squared_error - gains, 1e-9 * row_count)
            # A term pays for the number of candidates of its kind.
            choice_counts = np.where(np.arange(len(terms)) < len(predictors), len(predictors), 2 * len(terms))
            scores = (row_count - term_count - 2) * np.log(squared_error / remaining_errors)
            scores = np.where(gains > 0, scores - 2 * np.log(choice_counts) - 2, -np.inf)
            best_index = int(scores.argmax())
            evidence += scores[best_index]
            if evidence < peak_evidence - SETTINGS.max_evidence_deficit:
                break
            basis = np.vstack([basis, candidates[best_index] / np.sqrt(norms[best_index])])
            residuals = residuals - (residuals @ basis[-1]) * basis[-1]
            columns, feature = terms[best_index]
            shares = shares | {
                index: shares.get(index, 0) + gains[best_index] / row_count for index in columns
            }
            terms += [(columns | other, standardize_column(feature * row)) for other, row in linear_terms]
            peak_evidence = max(peak_evidence, evidence)
            if evidence > best_evidence:
                loo_residuals = residuals / np.maximum(1 - np.square(basis).sum(axis=0), 0.05)
                padded = np.zeros(len(rows))
                padded[rows] = residuals
                best_fit = StepwiseFit(True, 1 - float(np.mean(loo_residuals**2)), shares, padded)
                best_evidence = evidence
            if np.mean(residuals**2) < 1e-4:
                break
        return best_fit
