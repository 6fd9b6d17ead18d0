"""The error estimates and significance tests that the techniques share.

An error is represented by independent components: an array of shape (components, indices) whose sum of outer
products is the covariance of the indices.
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from vitalfew.data.scaling import standardize_column
from vitalfew.sensitivity.fitting import FittedOutput
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.surrogates.base import Surrogate
from vitalfew.utils.arrays import Matrix, Vector

# The draws of the indices in an estimate.
DRAW_COUNT = 400
# The probability that pure noise passes for an effect of some input.
FALSE_ALARM_RATE = 0.01
# The batches of rows into which the error of a mean is decomposed.
BATCH_COUNT = 256
# Cross-validation uses at most this many rows, since no surrogate trains on more.
MAX_FOLD_ROWS = 200_000


class RandomStream(IntEnum):
    """Independent streams of `create_rng`. Changing a value changes seeded results."""

    TECHNIQUE = 0
    OUTLIERS = 1
    MISFIT = 2
    EXTRAPOLATION = 3
    PERTURBATIONS = 4


def create_rng(seed: int, *stream: int) -> np.random.Generator:
    """Return a generator for `stream`, independent of those that shuffled the rows or drew the design."""
    return np.random.default_rng([seed, 1, *stream])


def draw_indices(indices: Vector, errors: Matrix, seed: int) -> Matrix:
    """Return DRAW_COUNT normal draws with the error components `errors`, around `indices` clipped at 0."""
    return np.maximum(indices, 0) + create_rng(seed).normal(size=(DRAW_COUNT, len(errors))) @ errors


def compute_batch_errors(terms: Vector) -> Vector:
    """Return the error components of the mean of `terms`, one for each of up to BATCH_COUNT batches."""
    batches = np.arange(len(terms)) % BATCH_COUNT
    return np.bincount(batches, terms - terms.mean()) / len(terms)


def compute_replicate_errors(replicates: Matrix) -> Matrix:
    """Return the error components (rⱼ - r̄) / √(n(n - 1)) of the mean of n independent estimates rⱼ."""
    count = len(replicates)
    # A standard deviation from few replicates is uncertain, and more often too small than too large.
    inflation = 1 + 0.5 / (count - 1)
    return inflation * (replicates - replicates.mean(axis=0)) / np.sqrt(count * (count - 1))


def compute_jackknife_errors(estimates: Matrix) -> Matrix:
    """Return the error components (θⱼ - θ̄) √((n - 1) / n) from n leave-one-out `estimates` θⱼ."""
    return (estimates - estimates.mean(axis=0)) * np.sqrt(1 - 1 / len(estimates))


def has_significant_effect(p_values: Vector) -> bool:
    """Return whether any of `p_values` is below FALSE_ALARM_RATE, after Bonferroni's correction."""
    return bool(p_values.min() * len(p_values) < FALSE_ALARM_RATE)


def compute_prediction_quality(y: Vector, predictions: Vector) -> tuple[float, bool]:
    """Return the fraction of var(y) that the held-out `predictions` miss, and whether they beat chance."""
    std = standardize_column(y)[2]
    unexplained = float(np.mean(((y - predictions) / std) ** 2)) if np.ptp(y) else 1.0
    return min(unexplained, 1.0), bool(unexplained < 1 - min(0.5, 3 / np.sqrt(len(y))))


def compute_fit_quality(dataset: FittedOutput) -> tuple[float, bool]:
    """Return `compute_prediction_quality` for the surrogate of `dataset`.

    A surrogate's own test of its evidence takes precedence, since that allows for hyperparameter tuning.
    """
    model = dataset.surrogate
    y = dataset.y_raw[model.held_out_rows]
    unexplained, beats_chance = compute_prediction_quality(y, model.held_out_predictions)
    return unexplained, beats_chance if model.is_signal_detected is None else model.is_signal_detected


def compute_fold_indices(
    dataset: OutputDataset,
    fold_count: int,
    fit: Callable[[Matrix, Vector], Surrogate],
    compute_indices: Callable[[Surrogate, Matrix], Vector],
    max_folds: int | None = None,
) -> Matrix:
    """Return the indices of a model that is fitted without each fold, of shape (folds, inputs).

    `fit` receives the training inputs and outputs, and `compute_indices` the model and those inputs. With
    `max_folds`, only that many of the `fold_count` folds are computed.
    """
    x, y = dataset.x[:MAX_FOLD_ROWS], dataset.y_raw[:MAX_FOLD_ROWS]
    fold_count = min(fold_count, len(y))
    indices = np.zeros((max_folds or fold_count, x.shape[1]))
    for fold in range(len(indices)):
        is_training = np.arange(len(y)) % fold_count != fold
        # If the fold holds the only rows where the output varies, every index stays 0.
        if np.ptp(y[is_training]):
            indices[fold] = compute_indices(fit(x[is_training], y[is_training]), x[is_training])
    return indices
