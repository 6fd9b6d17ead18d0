"""The inputs of a table that may act through another input, such as a saved prediction or a second result.

A surrogate that is given both finds no use for the real factor. Yet freezing the factor would change the
other column, and the output with it.
"""

import numpy as np
import pandas as pd

from vitalfew.sensitivity.dependence import MIN_SHARED_VARIANCE
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.tables.result_columns import is_designed_column, is_output_function
from vitalfew.tables.stepwise import ColumnRegression, StepwiseFit, compute_r_squared, standardize_column
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.parallel import limit_blas_threads

# Two undesigned inputs that share less of their variance than this are only correlated.
MIN_R_SQUARED = 0.7
# This bounds the cost on a wide table.
MAX_FITS = 40


def find_mediated_inputs(dataset: PreprocessedDataset, scores: pd.Series, tolerance: float) -> dict[str, str]:
    """Return each such input with its reason. `scores` holds the upper bound of each input's score."""
    names = dataset.varying.names
    regression = ColumnRegression(dataset.x, (variable.choices is None for variable in dataset.varying))
    values, outputs = regression.values, dataset.values[: len(regression.values)]
    designed = {
        index
        for index, is_numeric in enumerate(regression.is_numeric)
        if not is_numeric
        or is_designed_column(dataset.decode_column(names[index], values[:, index]).astype(float))
    }
    centered = {index for index, (mean, std) in enumerate(dataset.scaling.values()) if abs(mean) < 0.1 * std}
    weights = {index: scores[name] for index, name in enumerate(names) if scores[name] > tolerance}
    predictors, examined, reasons = set(range(len(names))), set[int](), dict[str, str]()
    with limit_blas_threads():
        while (pending := weights.keys() - examined) and len(examined) < MAX_FITS:
            target = max(sorted(pending), key=lambda index: (index not in designed, weights[index]))
            examined.add(target)
            others = sorted(predictors - {target})
            fit = regression.fit_column(target, others)
            if target in designed:
                is_mediator = _is_finer_function(values, target, fit)
            elif is_output_function(values[:, target], outputs):
                is_mediator = fit.is_significant or designed.issuperset(others)
            else:
                # A residual is centered, and holds the effect of any factor that its fit left out.
                is_residual = target in centered and centered.isdisjoint(fit.shares)
                is_correlated_pair = (
                    len(fit.shares) == 1 and designed.isdisjoint(fit.shares) and not is_residual
                )
                is_mediator = fit.r_squared >= (MIN_R_SQUARED if is_correlated_pair else MIN_SHARED_VARIANCE)
            if not is_mediator:
                continue
            predictors.remove(target)
            for index in others:
                weight = weights[target] * _compute_share_bound(regression, target, index, fit)
                if weight > tolerance:
                    weights[index] = max(weights.get(index, 0), weight)
                    reasons.setdefault(
                        names[index], f"it may act through {names[target]}, which depends on it"
                    )
    return reasons


def _is_finer_function(values: Matrix, target: int, fit: StepwiseFit) -> bool:
    """A factor of a fractional design also follows from the others, but has no more levels than they do."""
    level_counts = {index: len(np.unique(values[:, index])) for index in (target, *fit.shares)}
    is_finest = all(level_counts[target] > level_counts[index] for index in fit.shares)
    return fit.r_squared >= MIN_R_SQUARED and is_finest


def _compute_share_bound(regression: ColumnRegression, target: int, index: int, fit: StepwiseFit) -> float:
    """Return an upper bound on the share of the variance of column `target` that column `index` causes."""
    residuals = fit.residuals if fit.is_significant else standardize_column(regression.values[:, target])
    unexplained = float(np.mean(residuals**2))
    remaining_share = unexplained * compute_r_squared(residuals, regression.get_main_effects(index)[:, :2])
    share = fit.shares.get(index, 0) + max(remaining_share, 0)
    return min(1.0, (np.sqrt(share) + np.sqrt(unexplained / len(residuals))) ** 2)
