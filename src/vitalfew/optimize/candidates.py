"""The selection of the design that the last evaluations of a stochastic search replicate."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from vitalfew.data.dataset import Points
from vitalfew.optimize.incumbent import find_design_rows, get_degrees_of_freedom, get_design_alpha
from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.local_model import LocalModel
from vitalfew.optimize.trust_region.region import TrustRegion
from vitalfew.optimize.trust_region.state import TrustRegionState
from vitalfew.optimize.trust_region.subproblem import Subproblem
from vitalfew.utils.arrays import Vector


@dataclass(frozen=True)
class CandidateSettings:
    # The trust-region radius, as a share of each range.
    radius: float = 0.25
    # A new candidate's backoff beyond the t-test's own margin, in standard errors, so that it likely passes.
    target_std: float = 1.3
    # The minimum of that backoff for any candidate.
    min_std: float = 0.8
    # The models' errors depend on the step, so the backoffs are found by fixed-point iteration.
    backoff_iterations: int = 2
    # The number of evaluated designs that compete with the models' optimum.
    max_evaluated_candidates: int = 60


SETTINGS = CandidateSettings()


def select_candidate(history: History, replicate_count: int, rejected_rows: list[int]) -> int | Points | None:
    """Return the design of least cost that `replicate_count` evaluations should prove feasible.

    It is a row of `history` or a new point, or None if only the points of `rejected_rows` remain.
    """
    rows = find_design_rows(history)
    rows = rows[[not (history.x[rejected_rows] == x).all(axis=1).any() for x in history.x[rows]]]
    if not len(rows):
        return None
    if not history.has_noise:
        return int(rows[history.rank_terms(history.terms[rows])[0]])
    model, optimum = _minimize_with_backoffs(history, replicate_count)
    encoding = history.composite.encoding
    points = encoding.decode_points(np.array([optimum, *_list_adjacent_points(history, optimum)]))
    points = encoding.space.round_points(points[encoding.space.is_feasible(points)])
    points = points[np.array([not history.contains_point(x) for x in encoding.encode_points(points)], bool)]
    order = history.sort_by_distance(optimum)
    rows = order[np.isin(order, rows)][: SETTINGS.max_evaluated_candidates]
    bounds = np.array(
        [
            model.predict(step).values + _compute_backoffs(model, step, replicate_count, SETTINGS.min_std)
            for step in np.vstack([history.x[rows], encoding.encode_points(points)]) - model.center
        ]
    )
    constraint_values, costs = bounds[:, ~model.is_cost], bounds[:, model.is_cost].max(axis=1)
    violations = (constraint_values.clip(0) / (constraint_values.std(axis=0) + 1e-100)).sum(axis=1)
    best = int(np.lexsort((costs, violations))[0])
    return int(rows[best]) if best < len(rows) else pd.DataFrame(points.iloc[[best - len(rows)]])


def _minimize_with_backoffs(history: History, replicate_count: int) -> tuple[LocalModel, Vector]:
    """Return a local model about the best design, and its optimum under the backoffs of the final test."""
    region = TrustRegion(history, TrustRegionState(), is_screened=True)
    # The first fit is centered on the best observation, which noise may have displaced.
    region.fit_center_model(history)
    model, _ = region.fit_center_model(history)
    subproblem = Subproblem(model, 0 * model.center, region.expand_radius(SETTINGS.radius, model.center))
    step = subproblem.find_solution().step
    for _ in range(SETTINGS.backoff_iterations):
        backoffs = _compute_backoffs(model, step, replicate_count, SETTINGS.target_std).clip(0)
        step = replace(subproblem, backoffs=backoffs).find_solution(step).step
    return model, model.center + step


def _compute_backoffs(model: LocalModel, step: Vector, replicate_count: int, extra_std: float) -> Vector:
    """Return what to add to each term of `model` at `step`, so that its replicates likely pass."""
    history, term_count, outputs = model.history, len(model.terms), model.modelled_outputs
    # The models estimate the noise from all their rows, which outnumber the replicates so far.
    fitted_stds = np.array([posterior.noise_std for posterior in model.posteriors])
    noise_stds = np.where(history.noise_stds[outputs] > 0, fitted_stds, history.output_noise.std[outputs])
    errors = np.sqrt(model.compute_output_jacobian(step) ** 2 @ noise_stds**2 / replicate_count)
    factor = stdtrit(get_degrees_of_freedom(history) + replicate_count - 1, 1 - get_design_alpha(history))
    margins = factor * errors + extra_std * np.hypot(errors, model.predict_stds(step))
    backoffs = np.where(model.is_cost, 0, margins)
    is_equality = history.composite.is_equality[model.terms]
    backoffs[:term_count] = np.where(is_equality, -errors[:term_count], backoffs[:term_count])
    return backoffs


def _list_adjacent_points(history: History, x: Vector) -> list[Vector]:
    """Return the points one level from `x` in one stepped variable, since rounding may cross a constraint."""
    encoding, indices = history.composite.encoding, np.arange(len(x))
    return [
        np.where(indices == column, level, x)
        for column in np.flatnonzero(encoding.is_stepped & encoding.find_free_columns(x)).tolist()
        for level in encoding.get_adjacent_levels(x, column)
    ]
