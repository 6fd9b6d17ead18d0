"""The relative contribution ratio Vᵢ / Σ Vⱼ.

    residual  Vᵢ = E|f - E[f | all inputs but xᵢ]|
    volume    Vᵢ = E[max f - min f along xᵢ]

The paper fits a model without xᵢ and sums its absolute residuals. The best such model is the mean along xᵢ,
so one surrogate f, evaluated on lines parallel to each axis, serves for every input and both measures.

Luo, C. and others (2015). Relative contribution ratio: A quantitative metrics for multi-parameter analysis.
    Cogent Mathematics, article 1068979.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Literal

import numpy as np
from pydantic import Field

from vitalfew.sensitivity.dependence import find_dependent_sets
from vitalfew.sensitivity.fitting import FittedOutput
from vitalfew.sensitivity.interval_adjustments import adjust_for_alternative_models
from vitalfew.sensitivity.technique import Estimate, Options, Technique
from vitalfew.sensitivity.uncertainty import (
    RandomStream,
    compute_fit_quality,
    compute_fold_indices,
    compute_jackknife_errors,
    compute_replicate_errors,
    create_rng,
    draw_indices,
)
from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.fit import SurrogateKind, fit_surrogate
from vitalfew.surrogates.marginal import Marginal, unit_to_inputs
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import InputError, format_list


@dataclass(frozen=True)
class RcrSettings:
    # The quadrature intervals along a line.
    node_count: int = 24
    # The volume omits this probability at either end, since an unbounded distribution has no ends.
    tail_probability: float = 1e-4
    # The independently scrambled Sobol' sequences through which the lines pass.
    replicate_count: int = 4
    min_lines_per_input: int = 16
    max_lines_per_input: int = 1024
    # The lines of the pilot sample, which the inputs share equally.
    pilot_line_count: int = 400
    # The lines that are then allocated in proportion to each input's standard deviation between lines.
    line_budget: int = 1500
    # The inputs whose lines are stacked into one prediction.
    inputs_per_call: int = 20
    fold_count: int = 5
    # On up to this many rows the hyperparameters are uncertain, so some folds tune them again.
    max_rows_for_retuning: int = 300
    retuned_fold_count: int = 2
    # The weight of that change, which a fold overstates because it has fewer rows.
    retuning_weight: float = 0.35


SETTINGS = RcrSettings()


class RcrOptions(Options):
    measure: Literal["residual", "volume"] = Field(
        "residual",
        description="Mean absolute residual without the input, or mean of max - min along it.",
    )


class _LineIntegrator:
    """Computes `measure` on lines parallel to the axes, through the points `bases`, in units of std(y)."""

    def __init__(self, dataset: FittedOutput, measure: str, bases: Matrix) -> None:
        self._measure = measure
        self._bases = bases
        self._quadratures = [_build_quadrature(marginal, measure) for marginal in dataset.marginals]
        self._y_std = dataset.y_std

    def measure_lines(self, line_counts: dict[int, int], model: Surrogate) -> dict[int, Vector]:
        """Return, for each column in `line_counts`, the measure of `model` on that many of its lines."""
        measures: dict[int, Vector] = {}
        for columns in batched(line_counts, SETTINGS.inputs_per_call, strict=False):
            blocks = [self._build_points(column, line_counts[column]) for column in columns]
            ends = np.cumsum([len(block) for block in blocks])
            predictions = np.split(model.predict(np.vstack(blocks)), ends[:-1])
            for column, y in zip(columns, predictions, strict=True):
                measures[column] = self._reduce_lines(column, y)
        return measures

    def _build_points(self, column: int, line_count: int) -> Matrix:
        nodes = self._quadratures[column][0]
        points = np.repeat(self._bases[:line_count], len(nodes), axis=0)
        points[:, column] = np.tile(nodes, line_count)
        return points

    def _reduce_lines(self, column: int, y: Vector) -> Vector:
        nodes, weights = self._quadratures[column]
        y = y.reshape(-1, len(nodes))
        y = (y - y[:, :1]) / self._y_std
        if self._measure == "volume":
            return np.ptp(y, axis=1)
        return abs(y - (y @ weights)[:, None]) @ weights


def estimate_indices(dataset: FittedOutput, options: RcrOptions, with_std: bool) -> Estimate:
    dependent_residuals = _compute_dependent_residuals(dataset, options.measure)
    bases = _build_base_points(dataset, use_rows=bool(dependent_residuals))
    integrator = _LineIntegrator(dataset, options.measure, bases)
    columns = range(len(dataset.names))
    independent = [column for column in columns if column not in dependent_residuals]

    terms = _measure_adaptively(integrator, dataset, independent)
    terms |= {column: residuals / dataset.y_std for column, residuals in dependent_residuals.items()}
    indices = np.array([terms[column].mean() for column in columns])
    unexplained, is_detected = compute_fit_quality(dataset)
    if not with_std:
        return Estimate(indices, None, is_detected, unexplained=unexplained)

    sampling_errors = [
        _compute_sampling_error(terms[column], dataset, is_row_mean=column in dependent_residuals)
        for column in columns
    ]
    errors = np.vstack([np.diag(sampling_errors), _compute_fit_errors(dataset, integrator, independent)])
    estimate = Estimate(
        indices, draw_indices(indices, errors, dataset.seed), is_detected, unexplained=unexplained
    )
    return adjust_for_alternative_models(dataset, estimate, power=0.5)


def _measure_adaptively(
    integrator: _LineIntegrator, dataset: FittedOutput, columns: list[int]
) -> dict[int, Vector]:
    """Measure a pilot sample of lines for `columns`, then more for those whose lines differ most."""
    pilot_count = _round_down_to_power_of_two(
        max(SETTINGS.min_lines_per_input, SETTINGS.pilot_line_count / len(dataset.names))
    )
    measures = integrator.measure_lines(dict.fromkeys(columns, pilot_count), dataset.surrogate)
    # Where all lines agree, as in an additive function, more would add nothing.
    total_std = sum(values.std() + 1e-3 * values.mean() for values in measures.values()) or 1.0
    line_counts = {}
    for column in columns:
        count = min(SETTINGS.line_budget * measures[column].std() / total_std, SETTINGS.max_lines_per_input)
        if count >= 2 * pilot_count:
            line_counts[column] = _round_down_to_power_of_two(count)
    return measures | integrator.measure_lines(line_counts, dataset.surrogate)


def _round_down_to_power_of_two(count: float) -> int:
    # Sobol' points are balanced at powers of two.
    return 2 ** int(np.log2(count))


def _compute_fit_errors(dataset: FittedOutput, integrator: _LineIntegrator, columns: list[int]) -> Matrix:
    """Return the error components of the indices of `columns` that are due to the surrogate's fit."""

    def compute_indices(model: Surrogate, x: Matrix) -> Vector:
        measures = integrator.measure_lines(dict.fromkeys(columns, SETTINGS.min_lines_per_input), model)
        return np.array(
            [measures[column].mean() if column in measures else 0.0 for column in range(x.shape[1])]
        )

    fit = partial(fit_surrogate, marginals=dataset.marginals, seed=dataset.seed)
    refit = partial(fit, state=dataset.surrogate.get_state())
    refitted = compute_fold_indices(dataset, SETTINGS.fold_count, refit, compute_indices)
    errors = compute_jackknife_errors(refitted)
    if len(dataset.y_raw) > SETTINGS.max_rows_for_retuning:
        return errors
    retuned = compute_fold_indices(
        dataset, SETTINGS.fold_count, fit, compute_indices, SETTINGS.retuned_fold_count
    )
    return np.vstack([errors, SETTINGS.retuning_weight * (retuned - refitted[: len(retuned)])])


def _compute_dependent_residuals(dataset: FittedOutput, measure: str) -> dict[int, Vector]:
    """Return, for each input that depends on others, the absolute residuals without it on the rows.

    A line along such an input would leave the data. Inseparable inputs share their residuals equally.
    """
    dependent_sets = find_dependent_sets(dataset)
    columns = sorted({column for dependent in dependent_sets for column in dependent.columns})
    if columns and measure == "volume":
        raise InputError(
            "rcr: the volume needs each input's whole range at any value of the others, but "
            f"{format_list(dataset.names[column] for column in columns)} depend on each other. "
            'Use measure="residual".'
        )
    residuals = {}
    for column in columns:
        containing = [dependent for dependent in dependent_sets if column in dependent.columns]
        removed = next((dependent.columns for dependent in containing if dependent.is_exact), (column,))
        proxies = sorted({other for dependent in containing for other in dependent.columns} - set(removed))
        residuals[column] = abs(_compute_residuals_without(dataset, removed, proxies)) / len(removed)
    return residuals


def _compute_residuals_without(dataset: FittedOutput, removed: Sequence[int], proxies: list[int]) -> Vector:
    """Return the change in held-out predictions without `removed`, less what `proxies` explain."""
    model = dataset.surrogate
    residuals = model.held_out_predictions - model.predict_held_out_without(removed)
    if not proxies:
        return residuals
    # The full model may have ignored a proxy that can substitute for the removed inputs.
    x, marginals = dataset.x[model.held_out_rows][:, proxies], [dataset.marginals[proxy] for proxy in proxies]
    kind: SurrogateKind = "quadratic" if len(proxies) ** 2 < len(x) / 5 else "linear"
    return residuals - fit_surrogate(x, residuals, marginals, dataset.seed, kind=kind).held_out_predictions


def _build_base_points(dataset: FittedOutput, *, use_rows: bool) -> Matrix:
    """Return the points through which lines pass: the rows, or interleaved Sobol' sequences."""
    from scipy.stats import qmc

    if use_rows:
        return dataset.x[np.arange(SETTINGS.max_lines_per_input) % len(dataset.x)]
    rng, input_count = create_rng(dataset.seed, RandomStream.TECHNIQUE), len(dataset.names)
    size = SETTINGS.max_lines_per_input // SETTINGS.replicate_count
    replicates = [qmc.Sobol(input_count, rng=rng).random(size) for _ in range(SETTINGS.replicate_count)]
    return unit_to_inputs(dataset.marginals, np.stack(replicates, axis=1).reshape(-1, input_count))


def _build_quadrature(marginal: Marginal, measure: str) -> tuple[Vector, Vector]:
    """Return the nodes along a line, denser toward its ends, and their weights, which the volume omits."""
    if marginal.levels is not None and marginal.weights is not None:
        return marginal.levels, marginal.weights
    edges = (1 - np.cos(np.linspace(0, np.pi, SETTINGS.node_count + 1))) / 2
    if measure == "volume":
        tail = SETTINGS.tail_probability
        return marginal.quantile(np.clip(edges, tail, 1 - tail)), np.empty(0)
    # Each node is its interval's conditional mean, which is exact for a linear function of any distribution.
    probabilities = edges[:-1, None] + np.diff(edges)[:, None] * (np.arange(64) + 0.5) / 64
    nodes = marginal.quantile(probabilities.ravel()).reshape(SETTINGS.node_count, -1).mean(axis=1)
    return nodes, np.diff(edges)


def _compute_sampling_error(terms: Vector, dataset: FittedOutput, *, is_row_mean: bool) -> float:
    """Return the standard error of the mean of `terms`, which are of lines unless `is_row_mean`."""
    if is_row_mean:
        return float(terms.std() / np.sqrt(len(terms)))
    replicate_means = terms.reshape(-1, SETTINGS.replicate_count).mean(axis=0)
    line_error = np.linalg.norm(compute_replicate_errors(replicate_means))
    row_error = 0.0
    if dataset.is_observational:
        # A table's rows only estimate its marginals. A mean absolute deviation errs by about this much.
        row_error = np.hypot(0.6 * terms.mean(), terms.std()) / np.sqrt(len(dataset.y_raw))
    return float(np.hypot(line_error, row_error))


TECHNIQUE = Technique(
    name="rcr",
    summary="Relative contribution ratio: effects as absolute sizes, not variances",
    estimate=estimate_indices,
    min_rows=lambda input_count, options, with_std: input_count + 2,
    min_rows_text="p + 2",
    index_name="contribution ratio",
    options=RcrOptions,
    needs_surrogate=lambda dataset, options: True,
)
