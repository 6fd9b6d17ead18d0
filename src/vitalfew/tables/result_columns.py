"""Columns that hold results and not factors, recognized by their values.

Factors are set independently of each other, and a result follows from them. A column is left out only where
the rows show that direction. Otherwise it stays an input, and `selection.mediation` guards the verdict.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy.special import chdtrc

from vitalfew.tables.diagnostics import ParseDiagnostics
from vitalfew.tables.stepwise import (
    MAX_ROWS,
    ColumnRegression,
    StepwiseFit,
    compute_r_squared,
    compute_rank_scores,
    standardize_column,
)
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import format_list
from vitalfew.utils.parallel import limit_blas_threads


@dataclass(frozen=True)
class ResultColumnSettings:
    # The rows needed to recognize any result, and one whose factors are not a designed experiment.
    min_rows: int = 6
    min_undesigned_rows: int = 25
    # These bound the cost on a large table.
    max_candidates: int = 30
    max_outputs: int = 20
    max_screened_pairs: int = 500
    max_checked_cells: int = 2_000_000
    # A rotatable central composite design has five levels, the most of any classical one.
    max_factor_levels: int = 5
    # Factors determine a column of which they explain this share of the variance.
    determined_r_squared: float = 0.9
    # A column is a monotone function of an output from this squared rank correlation.
    monotone_r_squared: float = 0.99
    # The direction of a relation shows only in the share of all predictors but the main one.
    min_minor_share: float = 0.05
    # An exact formula leaves this share of the variance, which allows for rounding.
    max_formula_error: float = 1e-3


SETTINGS = ResultColumnSettings()


def drop_result_columns(
    inputs: Mapping[str, pd.Series],
    outputs: Mapping[str, pd.Series],
    declared_names: Collection[str],
    diagnostics: ParseDiagnostics,
    remedy: str,
) -> dict[str, pd.Series]:
    """Return `inputs` without the results, except those in `declared_names`. `remedy` ends the warning."""
    real_outputs = [values for values in outputs.values() if values.dtype.kind == "f"][: SETTINGS.max_outputs]
    if len(inputs) < 2 or not real_outputs or len(real_outputs[0]) < SETTINGS.min_rows:
        return dict(inputs)
    with limit_blas_threads():
        indices = _ResultSearch(inputs, real_outputs, declared_names).find_results()
    results = [name for index, name in enumerate(inputs) if index in indices]
    if results:
        diagnostics.add_warning(
            "Left out as results, which the other inputs or the outputs determine: "
            f"{format_list(results, 20)}. "
            f"{remedy}"
        )
    return {name: values for name, values in inputs.items() if name not in results}


def is_designed_column(column: Vector) -> bool:
    """Return whether `column` has few levels, or is a grid or hypercube strata on a linear or log scale."""
    levels = np.unique(column[np.isfinite(column)])
    if len(levels) <= SETTINGS.max_factor_levels:
        return True
    # A rounded result lies on a grid too, but its extremes are rare.
    if not _is_balanced(column):
        return False
    # A grid is exact. A hypercube has one value anywhere in each stratum.
    tolerance = 1.0 if len(levels) == len(column) >= 30 else 0.1
    scales = [levels, np.log(levels)] if levels[0] > 0 else [levels]
    positions = ((len(levels) - 1) * (scale - scale[0]) / (np.ptp(scale) or 1) for scale in scales)
    return any(abs(position - np.arange(len(levels))).max() <= tolerance for position in positions)


def _is_balanced(column: Vector) -> bool:
    counts = np.unique(column[np.isfinite(column)], return_counts=True)[1]
    return bool(counts.max() <= 2 * counts.min())


def is_output_function(column: Vector, outputs: Matrix) -> bool:
    """Return whether `column` is monotone in one of `outputs`, as a signal-to-noise ratio is."""
    for output in outputs.T:
        rows = np.isfinite(column) & np.isfinite(output)
        if rows.sum() >= SETTINGS.min_rows:
            correlation = np.mean(compute_rank_scores(column[rows]) * compute_rank_scores(output[rows]))
            if correlation**2 >= SETTINGS.monotone_r_squared:
                return True
    return False


class _ResultSearch:
    def __init__(
        self, inputs: Mapping[str, pd.Series], outputs: list[pd.Series], declared_names: Collection[str]
    ) -> None:
        self.all_inputs, self.all_outputs = list(inputs.values()), outputs
        rows = _sample_rows([outputs[0], *self.all_inputs[:4]])
        self.outputs = np.column_stack([values.to_numpy()[rows] for values in outputs])
        self.is_numeric = [is_numeric_dtype(values) for values in self.all_inputs]
        self.values = np.column_stack([_encode_column(values.iloc[rows]) for values in self.all_inputs])
        self.regression = ColumnRegression(self.values, self.is_numeric)
        self.level_counts = [len(np.unique(column[np.isfinite(column)])) for column in self.values.T]
        self.designed = {
            index
            for index, name in enumerate(inputs)
            if name in declared_names
            or not self.is_numeric[index]
            or is_designed_column(self.values[:, index])
        }

    def find_results(self) -> set[int]:
        varying = [index for index, count in enumerate(self.level_counts) if count > 1]
        candidates = [index for index in varying if index not in self.designed]
        if not candidates:
            return set()
        saved_fits = set(self._find_saved_fits(candidates))
        remaining = [index for index in varying if index not in saved_fits]
        # A factor is associated with the results alone, and a result with the factors too.
        totals = self.regression.associations[:, remaining].sum(axis=1).round(9)
        candidates = sorted(set(candidates) - saved_fits, key=lambda index: (totals[index], index))
        candidates = candidates[-SETTINGS.max_candidates :]
        factors = [index for index in remaining if index not in candidates]
        dependents: list[int] = []
        for index in candidates:
            is_dependent = self.regression.fit_column(index, factors).is_significant
            if is_dependent or self._follows_design(index, factors):
                dependents.append(index)
            else:
                factors.append(index)
        if not factors:
            return set()
        return saved_fits | {
            index for index in dependents if self._is_result(index, factors, bool(saved_fits))
        }

    def _find_saved_fits(self, candidates: list[int]) -> Iterator[int]:
        """Yield the `candidates` that are an output's least-squares predictions or residuals."""
        residuals = []
        # A sample of a large table only shows which pairs are worth a pass over all rows.
        pairs = islice(product(range(len(self.all_outputs)), candidates), SETTINGS.max_screened_pairs)
        plausible = (
            (self.all_outputs[output_index], index)
            for output_index, index in pairs
            if list(_find_fit_signs(self.values[:, index], self.outputs[:, output_index], is_exact=False))
        )
        for output, index in islice(plausible, SETTINGS.max_checked_cells // len(self.all_outputs[0])):
            for sign in _find_fit_signs(
                self.all_inputs[index].to_numpy(float), output.to_numpy(), is_exact=True
            ):
                if sign != 0:
                    residuals.append(self.values[:, index])
                yield index
        for index in candidates if residuals else ():
            column = self.values[:, index]
            is_standardized = abs(np.nanmean(column)) < 0.1 and 0.8 < np.nanstd(column) < 1.5
            correlations = (
                np.mean(standardize_column(column) * standardize_column(residual)) for residual in residuals
            )
            if is_standardized and max(map(abs, correlations)) > 0.9:
                yield index

    def _follows_design(self, index: int, factors: list[int]) -> bool:
        """Whether a function of the output is explained by a design too small for a test of significance."""
        if not factors or not self._is_orthogonal_design(factors):
            return False
        column = self.values[:, index]
        rows = np.isfinite(column)
        effects = np.hstack([self.regression.get_main_effects(factor) for factor in factors])
        return is_output_function(column, self.outputs) and (
            compute_r_squared(column[rows], effects[rows]) >= SETTINGS.determined_r_squared
        )

    def _is_orthogonal_design(self, factors: list[int]) -> bool:
        if any(self.level_counts[factor] > len(self.values) / 2 for factor in factors):
            return False
        ranks = self.regression.ranks[:, factors]
        return len(factors) > 1 and abs(np.triu(ranks.T @ ranks, 1)).max() < 0.25 * len(ranks)

    def _is_result(self, index: int, factors: list[int], has_saved_fits: bool) -> bool:
        if self._follows_design(index, factors):
            return True
        fit = self.regression.fit_column(index, factors)
        if not fit.is_significant or not self._has_clear_direction(index, factors, fit):
            return False
        # What the factors leave of the column may be a setting of its own, which the output depends on.
        residuals = standardize_column(fit.residuals)
        share = max(np.mean(residuals * standardize_column(output)) ** 2 for output in self.outputs.T)
        if share > 0.5 and fit.r_squared < 1 - SETTINGS.max_formula_error:
            return False
        if is_output_function(self.values[:, index], self.outputs):
            return True
        if fit.r_squared < SETTINGS.determined_r_squared:
            return False
        if has_saved_fits or self._is_orthogonal_design(factors):
            return True
        # Among a few specimens that are each tested many times, any property is a function of the others.
        is_repeated = self.level_counts[index] <= len(self.values) / 2
        return not (
            is_repeated
            or any(self._is_solvable(index, predictors) for predictors in (list(fit.shares), factors))
        )

    def _has_clear_direction(self, index: int, factors: list[int], fit: StepwiseFit) -> bool:
        """Return False if the column could swap roles with its main predictor, keeping independence."""
        main_predictor = max(fit.shares, key=fit.shares.__getitem__)
        others = [factor for factor in factors if factor != main_predictor]
        column = self.values[:, main_predictor]
        if main_predictor in self.designed and (_is_balanced(column) or self._is_orthogonal_design(factors)):
            return True
        # Along an optimizer's path, two inputs may be uncorrelated and still fix all the others.
        pairs = (
            self.regression.ranks[:, [main_predictor, predictor]]
            for predictor in fit.shares
            if predictor != main_predictor
        )
        if _count_distinct_points(self.values[:, factors]) < SETTINGS.min_undesigned_rows or not all(
            map(_is_independent_pair, pairs)
        ):
            return False
        minor_share = sum(fit.shares.values()) - fit.shares[main_predictor]
        if (
            minor_share < SETTINGS.min_minor_share
            or not self.regression.fit_column(index, others).is_significant
        ):
            return False
        # Of two columns that nearly agree, the result is the one that is closer to an output.
        output_ranks = np.column_stack([compute_rank_scores(output) for output in self.outputs.T])
        strength, swapped_strength = abs(
            self.regression.ranks[:, [index, main_predictor]].T @ output_ranks
        ).max(axis=1)
        if fit.shares[main_predictor] > 0.5 and strength < swapped_strength:
            return False
        strength, swapped_strength = self.regression.associations[
            np.ix_([index, main_predictor], others)
        ].sum(axis=1)
        return bool(strength > swapped_strength)

    def _is_solvable(self, index: int, predictors: list[int]) -> bool:
        """Whether a sum, a mixture or a power law ties the columns, so that any of them may have been set."""
        table = self.values[
            :, [index, *(predictor for predictor in predictors if self.is_numeric[predictor])]
        ]
        table = table[np.isfinite(table).all(axis=1)]
        if table.shape[1] < 2 or len(table) < table.shape[1] + 2:
            return False
        if table.sum(axis=1).var() < (1 - SETTINGS.determined_r_squared) * table[:, 0].var():
            return True
        scales = [table, np.log(table)] if table.min() > 0 else [table]
        return any(
            1 - compute_r_squared(scaled[:, 0], scaled[:, 1:]) < SETTINGS.max_formula_error
            for scaled in scales
        )


def _count_distinct_points(values: Matrix) -> int:
    """Count the distinct rows of `values`. Rows that differ by a finite-difference step count as one."""
    return len(
        np.unique(np.column_stack([standardize_column(column).round(2) for column in values.T]), axis=0)
    )


def _is_independent_pair(ranks: Matrix) -> bool:
    """Pearson's test of independence for two columns, on a grid with about three rows in each cell."""
    counts = np.histogram2d(ranks[:, 0], ranks[:, 1], bins=min(8, int(np.sqrt(len(ranks) / 3))))[0]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(ranks)
    statistic = np.sum((counts - expected) ** 2 / np.maximum(expected, 1e-9))
    return bool(chdtrc((len(counts) - 1) ** 2, statistic) > 1e-3)


def _sample_rows(columns: list[pd.Series]) -> Vector:
    """Return the positions of at most `MAX_ROWS` rows, chosen by content and not by order."""
    if len(columns[0]) <= MAX_ROWS:
        return np.arange(len(columns[0]))
    table = pd.DataFrame({index: values.to_numpy() for index, values in enumerate(columns)}, copy=False)
    hashes = pd.util.hash_pandas_object(table, index=False).to_numpy()
    return np.argpartition(hashes, MAX_ROWS)[:MAX_ROWS]


def _encode_column(values: pd.Series) -> Vector:
    if is_numeric_dtype(values):
        return values.to_numpy(float, na_value=np.nan)
    codes = pd.factorize(values, sort=True)[0]
    return np.where(codes < 0, np.nan, codes)


def _find_fit_signs(column: Vector, output: Vector, *, is_exact: bool) -> Iterator[int]:
    """0 if the column is a least-squares prediction of the output, and 1 or -1 if it is ± its residual.

    A residual has a mean of 0 and is orthogonal to the prediction: up to rounding if `is_exact`, and
    otherwise up to sampling error.
    """
    rows = np.isfinite(column) & np.isfinite(output)
    scale = abs(output[rows]).max(initial=0)
    if rows.sum() < SETTINGS.min_rows or not scale or abs(column[rows]).max() > 10 * scale:
        return
    rounding_error = _estimate_rounding_error(column[rows]) / scale if is_exact else 0
    column, output = column[rows] / scale, output[rows] / scale
    # If all is centered, any term of a sum of orthogonal inputs has these properties.
    if abs(output.mean()) < 1e-9 * output.std():
        return
    for sign in (0, 1, -1):
        residual = sign * column if sign else output - column
        prediction = output - residual
        smaller_std = min(residual.std(), prediction.std())
        # Coarser rounding would let an unrelated column pass by chance.
        if smaller_std <= max(30 * rounding_error, 1e-9 * output.std()):
            continue
        tolerance = 4 * (rounding_error / smaller_std if is_exact else 1) / np.sqrt(len(column))
        correlation = np.mean(standardize_column(residual) * standardize_column(prediction))
        if max(abs(residual.mean()) / residual.std(), abs(correlation)) <= tolerance + 1e-7:
            yield sign


def _estimate_rounding_error(values: Vector) -> float:
    """The standard deviation of the error from the decimal places that the values were written with."""
    values = values[:MAX_ROWS]
    for decimal_places in range(12):
        if np.allclose(values.round(decimal_places), values, rtol=1e-13, atol=0):
            return 10.0**-decimal_places / np.sqrt(12)
    return 0.0
