"""Selection of the cached points to repeat, as a greedy set cover of the simulator's regimes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Points
from vitalfew.problem.space import Space
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class CheckPointSettings:
    # The fraction of the points in each tail of a variable's values, and of the order of evaluation.
    tail_fraction: float = 0.15
    # The weight of a level that must be covered. That of a tail is 1.
    level_weight: float = 1e6
    # The penalty of the nominal point, at which many effects vanish. That of an earlier replicate is 1.
    nominal_penalty: float = 1e3


SETTINGS = CheckPointSettings()


def select_check_points(
    space: Space,
    points: Points,
    replicate_counts: Vector,
    is_informative: Vector,
    min_count: int,
    max_levels: int,
) -> list[int]:
    """Return at least `min_count` positions in `points` that cover every choice and the most tails.

    Parameters
    ----------
    space : Space
    points : DataFrame
        The cached points, the oldest first.
    replicate_counts : array of shape (points,)
        Among equally good points the least replicated is taken, so that successive runs check different ones.
    is_informative : array of shape (points,)
        False where the result may stay the same under a change. Such a point only covers a level that no
        other point has.
    min_count : int
    max_levels : int
        A discrete variable with at most this many values counts as a choice.
    """
    has_level, is_in_tail = _build_features(space, points, max_levels)
    has_level &= is_informative[:, None] | ~has_level[is_informative].any(axis=0)
    features, level_count = np.hstack([has_level, is_in_tail & is_informative[:, None]]), has_level.shape[1]
    weights = np.r_[np.full(level_count, SETTINGS.level_weight), np.ones(is_in_tail.shape[1])]
    is_nominal = (points[space.names] == pd.Series(space.nominal)).all(axis=1).to_numpy()
    penalties = replicate_counts + np.where(is_nominal, SETTINGS.nominal_penalty, 0)
    selected: list[int] = []
    while len(selected) < len(points):
        is_covered = not has_level[:, weights[:level_count] > 0].any()
        if is_covered and len(selected) >= min_count:
            break
        scores = features @ weights - penalties
        scores[selected] = -np.inf
        selected.append(int(scores.argmax()))
        weights[features[selected[-1]]] = 0
    return selected


def _build_features(space: Space, points: Points, max_levels: int) -> tuple[Matrix, Matrix]:
    """Return boolean arrays of shape (points, features): the levels that must be covered, and the tails."""
    inactive_masks = space.find_inactive(points)
    level_masks = [~is_inactive for is_inactive in inactive_masks.values()]
    ordered_columns = [np.arange(len(points))]
    for variable in space.varying:
        values = variable.to_coordinates(points[variable.name])
        if variable.choices or variable.level_count <= max_levels:
            is_active = ~inactive_masks.get(variable.name, np.False_)
            level_masks += [(values == level) & is_active for level in np.unique(values)]
        else:
            ordered_columns.append(values)
    ordered = np.column_stack(ordered_columns)
    low, high = np.quantile(ordered, [SETTINGS.tail_fraction, 1 - SETTINGS.tail_fraction], axis=0)
    return np.array(level_masks, bool).reshape(-1, len(points)).T, np.hstack(
        [ordered <= low, ordered >= high]
    )
