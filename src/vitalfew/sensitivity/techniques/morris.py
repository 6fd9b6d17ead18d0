"""Mean squared elementary effects dᵢ = Δy / Δxᵢ along Morris's one-at-a-time trajectories.

    indexᵢ = rangeᵢ² mean(dᵢ²) / (π² var(y))

That is Sobol' and Kucherenko's bound on the total index, with finite steps for derivatives. 12 var(xᵢ)
replaces rangeᵢ², which it equals for a uniform input.

Morris, M. D. (1991). Factorial sampling plans for preliminary computational experiments. Technometrics 33,
    161-174.
Sobol', I. M. and Kucherenko, S. (2009). Derivative based global sensitivity measures and their link with
    global sensitivity indices. Mathematics and Computers in Simulation 79, 3009-3017.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from vitalfew.designs.trajectories import build_trajectories
from vitalfew.sensitivity.design_checks import (
    check_difference_counts,
    format_noise_warnings,
    format_std_warnings,
)
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.technique import DesignRequest, Estimate, Options, StructuredDesign, Technique
from vitalfew.sensitivity.uncertainty import (
    DRAW_COUNT,
    RandomStream,
    compute_jackknife_errors,
    create_rng,
    draw_indices,
)
from vitalfew.surrogates.marginal import Marginal
from vitalfew.utils.arrays import Matrix, Vector

# The stored keys of the layout, each of shape (trajectories, groups): the position of each group's step in
# each trajectory, and the index of that step in the sequence of steps that all groups share.
STEP_POSITIONS_KEY = "turn"
STEP_INDICES_KEY = "deal"


@dataclass(frozen=True)
class MorrisSettings:
    # Failures have truncated an input's range if over this fraction of the calls lie beyond all successes.
    min_truncated_fraction: float = 0.08
    # The floor of a jackknife estimate, as a fraction of the index, since one step may hold all of it.
    min_jackknife_ratio: float = 0.01


SETTINGS = MorrisSettings()


class MorrisOptions(Options):
    candidates: int = Field(
        200, ge=1, le=100_000, description="Trajectories tried in search of the most space-filling set."
    )


def build_design(request: DesignRequest, options: MorrisOptions) -> tuple[Matrix, dict[str, Any]]:
    count = request.budget // (len(request.space.groups) + 1)
    points, positions, indices = build_trajectories(request.space, count, options.candidates, request.seed)
    return points, {STEP_POSITIONS_KEY: positions.tolist(), STEP_INDICES_KEY: indices.tolist()}


def estimate_indices(dataset: OutputDataset, options: MorrisOptions, with_std: bool) -> Estimate:
    assert dataset.layout is not None
    step_positions = np.array(dataset.layout[STEP_POSITIONS_KEY])
    step_indices = np.array(dataset.layout[STEP_INDICES_KEY])
    trajectory_count, group_count = step_positions.shape
    # The row at which each step starts, of shape (steps, groups), with the steps in their shared order.
    start_rows = np.arange(trajectory_count)[:, None] * (group_count + 1) + step_positions
    start_rows = np.take_along_axis(start_rows, step_indices.argsort(axis=0), axis=0)
    squared_changes = (dataset.y[start_rows + 1] - dataset.y[start_rows]) ** 2
    usable_counts = np.isfinite(squared_changes).sum(axis=0)
    check_difference_counts("morris", dataset, usable_counts)

    squared_steps = np.empty(squared_changes.shape)
    for index, group in enumerate(dataset.groups):
        by_member = [_compute_squared_steps(dataset, column, start_rows[:, index]) for column in group]
        squared_steps[:, index] = np.mean(by_member, axis=0)
    effects = 12 / np.pi**2 * squared_changes / np.where(squared_steps > 0, squared_steps, np.inf)
    indices = np.nanmean(effects, axis=0)
    std_warnings = format_std_warnings(with_std, trajectory_count, 2, "trajectories")
    draws = None
    if with_std and not std_warnings:
        draws = _draw_lognormal_indices(effects, indices, usable_counts, dataset.seed)
    warnings = std_warnings + format_noise_warnings(np.nanmean(squared_changes, axis=0) / 2)
    return Estimate(indices, draws, bool(indices.any()), warnings)


def _compute_squared_steps(dataset: OutputDataset, column: int, start_rows: Vector) -> Vector:
    """Return the squared length of the steps of `column` from `start_rows`, in units of its variance."""
    x, marginal = dataset.x[:, column], dataset.marginals[column]
    if not marginal.is_ordered:
        # Half the mean squared change between independent choices is a variance, and some pairs are equal.
        assert marginal.weights is not None
        return np.full(len(start_rows), 2 / (1 - marginal.weights @ marginal.weights))
    return (x[start_rows + 1] - x[start_rows]) ** 2 / _compute_truncated_variance(x, dataset.y_raw, marginal)


def _compute_truncated_variance(x: Vector, y: Vector, marginal: Marginal) -> float:
    """Return the variance of an input over the part of its range in which calls succeed."""
    successful_x = x[np.isfinite(y)]
    is_inside = (x >= successful_x.min()) & (x <= successful_x.max())
    variance = marginal.compute_variance()
    if is_inside.mean() < 1 - SETTINGS.min_truncated_fraction:
        variance *= x[is_inside].var() / x.var()
    return variance or 1.0


def _draw_lognormal_indices(effects: Matrix, indices: Vector, usable_counts: Vector, seed: int) -> Matrix:
    """Draw with jackknife errors on a log scale, as a mean of few squares is more often too low than high."""
    relative_deviations = np.nan_to_num(effects / np.where(indices > 0, indices, 1) - 1)
    # Each index without each step, divided by the index.
    ratios = np.maximum(
        1 - relative_deviations / np.maximum(usable_counts - 1, 1), SETTINGS.min_jackknife_ratio
    )
    log_draws = draw_indices(np.zeros(len(indices)), compute_jackknife_errors(np.log(ratios)), seed)
    # A single step has no sample variance, so it gets the distribution of one squared normal.
    chi_squared = create_rng(seed, RandomStream.TECHNIQUE).chisquare(1, (DRAW_COUNT, len(indices)))
    return indices * np.exp(log_draws) * np.where(usable_counts > 1, 1, chi_squared)


TECHNIQUE = Technique(
    name="morris",
    summary="Squared elementary effects along one-at-a-time trajectories: no model, few calls",
    estimate=estimate_indices,
    min_rows=lambda input_count, options, with_std: (2 if with_std else 1) * (input_count + 1),
    min_rows_text="2(p + 1); p + 1 without std",
    index_name="squared slope",
    options=MorrisOptions,
    structured_design=StructuredDesign(build_design, ("candidates",)),
    failure_effect="the two steps beside it",
    is_joint=True,
    classic_case="few calls",
)
