"""The first evaluations: a starting point that succeeds, and a step along each unspanned coordinate.

One-at-a-time steps are the cheapest screening. They give every output's gradient free of interactions, and
exact zeros where an output does not depend on a variable.
"""

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset, Points
from vitalfew.optimize.models.encoding import POINT_TOLERANCE, Encoding, is_among
from vitalfew.optimize.models.history import History
from vitalfew.optimize.trust_region.state import SETTINGS, IterationContext
from vitalfew.problem.objectives import Goal
from vitalfew.utils.arrays import Matrix, Vector


def find_starting_point(
    goal: Goal,
    encoding: Encoding,
    dataset: Dataset,
    pending: Points,
    history: History | None,
    budget: int,
    rng: np.random.Generator,
    step_length: float,
) -> Points:
    """Return at most one new point, while no design has succeeded.

    The candidates, in order, are the best evaluation moved to the fixed values, the nominal point, and random
    points.
    """
    requested = np.vstack([encoding.encode_points(dataset.points), encoding.encode_points(pending)])
    starts = _encode_nominal_point(encoding)
    if history and history.is_successful.any():
        starts = np.vstack([history.x[goal.evaluate(dataset.columns).best_row], starts])
    if len(pending) and not len(dataset):
        # Further workers begin the initial design, on the assumption that the nominal point succeeds.
        steps = build_coordinate_steps(encoding, starts[0], requested, budget, rng, step_length)
        candidates = encoding.decode_points(np.array(steps[:1])) if steps else pending[:0]
    else:
        samples = encoding.sample_points(SETTINGS.start_candidate_count, rng)
        candidates = pd.concat([encoding.decode_points(starts), samples], ignore_index=True)
    # Projection onto an input constraint may have moved a candidate onto a requested point.
    is_new = np.array([not is_among(x, requested) for x in encoding.encode_points(candidates)], bool)
    return candidates[is_new & encoding.space.is_feasible(candidates)][:1]


def build_initial_design(context: IterationContext, center: Vector, step_length: float) -> Points:
    """Return the new, feasible points among the nominal point and the coordinate steps from `center`."""
    encoding, history = context.encoding, context.history
    existing = np.vstack([history.x[history.is_successful], context.pending])
    steps = build_coordinate_steps(
        encoding, center, existing, context.remaining_budget, context.rng, step_length
    )
    points = encoding.decode_points(np.vstack([_encode_nominal_point(encoding), *steps]))
    is_new = np.array([context.is_new(x) for x in encoding.encode_points(points)])
    return points[is_new & ~points.duplicated().to_numpy() & encoding.space.is_feasible(points)]


def build_coordinate_steps(
    encoding: Encoding,
    center: Vector,
    existing: Matrix,
    budget: int,
    rng: np.random.Generator,
    step_length: float,
) -> list[Vector]:
    """Return points about `center` for the coordinates and choices that the `existing` points do not span."""
    columns = np.flatnonzero(encoding.find_free_columns(center))
    unspanned = find_unspanned_coordinates((existing - center)[:, columns], SETTINGS.initial_step / 10, rng)
    max_count = max(1, int(SETTINGS.max_initial_design_share * budget))
    points = []
    if len(unspanned):
        for group in np.array_split(columns[unspanned], min(len(unspanned), max_count)):
            point = center.copy()
            point[group] = [_draw_coordinate(encoding, center, column, rng, step_length) for column in group]
            points.append(point)
    untried = [
        point
        for point in encoding.list_adjacent_configurations(center)
        if not (existing[:, point > center] > 0).any()
    ]
    return points + untried[:max_count]


def find_unspanned_coordinates(steps: Matrix, min_singular_value: float, rng: np.random.Generator) -> Vector:
    """Return one column index for each direction that `steps` do not span, the least spanned first."""
    order = rng.permutation(steps.shape[1])
    if not steps.size:
        return order
    _, singular_values, directions = np.linalg.svd(steps[:, order], full_matrices=False)
    spanned = directions[singular_values > min_singular_value]
    coverage = (spanned**2).sum(axis=0).round(6)
    return order[np.argsort(coverage, kind="stable")[: len(order) - len(spanned)]]


def _encode_nominal_point(encoding: Encoding) -> Matrix:
    return encoding.encode_points(pd.DataFrame([encoding.space.nominal]))


def _draw_coordinate(
    encoding: Encoding, center: Vector, column: int, rng: np.random.Generator, step_length: float
) -> float:
    """Return the value of `column` one step up or down from `center`, within [0, 1]."""
    value = center[column]
    lower, upper = value - step_length, value + step_length
    if encoding.is_stepped[column]:
        lower_level, upper_level = encoding.get_adjacent_levels(center, column)
        lower, upper = min(lower, lower_level), max(upper, upper_level)
    options = [option for option in (lower, upper) if -POINT_TOLERANCE <= option <= 1 + POINT_TOLERANCE]
    return float(rng.choice(options or [float(value < 0.5)]))
