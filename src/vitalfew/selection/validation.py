"""Two checks of a ranking, from DATADVANCE (2013). MACROS Generic Tool for Important Variable Extraction.

approximation-error ratio  RMS(held-out errors without xᵢ) / RMS(held-out errors with every input)
index of variability       100% · RMS[f(x) - f(x with the others at their averages)] / (max f - min f)
"""

from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from vitalfew.selection.models import OutputModel
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset, is_constant
from vitalfew.surrogates.marginal import Marginal
from vitalfew.utils.arrays import Matrix


@dataclass(frozen=True)
class ValidationSettings:
    # Errors under this share of the output's standard deviation count as 0, so that an exact fit gives a
    # ratio near 1 for an unused input, and not the ratio of two round-off errors.
    error_floor: float = 1e-3
    # A variability curve has at most this many counts of variables from each end, on this many points.
    curve_step_count: int = 16
    curve_point_count: int = 256


SETTINGS = ValidationSettings()


def compute_error_ratios(dataset: PreprocessedDataset, models: list[OutputModel]) -> pd.DataFrame:
    """Return, by variable and output, the held-out RMS error without the variable over that with all."""
    ratios = pd.DataFrame(np.nan, list(dataset.space.group_members), list(dataset.outputs))
    constant_outputs = list(compress(dataset.outputs, map(is_constant, dataset.values.T)))
    ratios.loc[list(dataset.varying.group_members), constant_outputs] = 1.0
    for model in models:
        reduced_errors = [
            model.compute_squared_errors(dataset.space.group_members[label]).mean(axis=0)
            for label in model.groups
        ]
        squared_ratios = (np.array(reduced_errors) + SETTINGS.error_floor**2) / (
            model.unexplained_variance + SETTINGS.error_floor**2
        )
        ratios.loc[list(model.groups), list(model.outputs)] = np.sqrt(squared_ratios)
    return ratios


def compute_variability_curves(models: list[OutputModel], scores: pd.DataFrame) -> pd.DataFrame:
    """Return the index of variability, in percent, as variables are added best first and worst first."""
    empty = pd.DataFrame(columns=["output", "kept", "best_first", "worst_first"])
    return pd.concat([_compute_model_curves(model, scores) for model in models] or [empty], ignore_index=True)


def _compute_model_curves(model: OutputModel, scores: pd.DataFrame) -> pd.DataFrame:
    ranking = scores.loc[list(model.groups), list(model.outputs)].mean(axis=1)
    order = list(ranking.sort_values(ascending=False, kind="stable").index)
    group_count = len(order)
    steps = (
        np.rint(np.geomspace(1, group_count, SETTINGS.curve_step_count))
        if group_count > SETTINGS.curve_step_count
        else np.arange(group_count)
    )
    counts = np.unique([0, *steps, *(group_count - steps), group_count]).astype(int)
    x = model.base_points[: SETTINGS.curve_point_count]
    average = np.array([_compute_average(marginal) for marginal in model.first_component.marginals])
    predictions = model.predict(x)
    ranges = np.ptp(np.vstack([predictions, model.output_group.values]), axis=0)

    def fix_other_inputs(labels: list[str]) -> Matrix:
        free_columns = [column for label in labels for column in model.groups[label]]
        return np.where(np.isin(np.arange(len(average)), free_columns), x, average)

    columns = {"output": np.repeat(model.outputs, len(counts)), "kept": np.tile(counts, len(model.outputs))}
    for name, labels in (("best_first", order), ("worst_first", order[::-1])):
        reduced = model.predict(np.vstack([fix_other_inputs(labels[:count]) for count in counts]))
        changes = (reduced.reshape(len(counts), *predictions.shape) - predictions) / ranges
        columns[name] = 100 * np.sqrt(np.square(changes).mean(axis=1)).T.ravel()
    return pd.DataFrame(columns)


def _compute_average(marginal: Marginal) -> float:
    """Return the mean, or the level nearest to it, or for categories the mode."""
    if marginal.levels is None or marginal.weights is None:
        return float(marginal.quantile((np.arange(1024) + 0.5) / 1024).mean())
    distance = abs(marginal.levels - marginal.levels @ marginal.weights)
    return float(marginal.levels[(distance if marginal.is_ordered else -marginal.weights).argmin()])
