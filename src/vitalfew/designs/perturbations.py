"""Finding perturbations: evaluations that repeat an earlier one, their base, with some inputs changed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitalfew.data.dataset import get_replicate_indices
from vitalfew.problem.space import Space
from vitalfew.utils.arrays import Vector

NO_BASE_INDEX = -1


@dataclass(frozen=True)
class PerturbationSettings:
    # Values with at most this many significant digits may be equal by chance, or because a user typed them.
    max_typed_digits: int = 6
    # A value that more evaluations share is one that a study held fixed.
    max_sharing_count: int = 16
    # Among more evaluations than this, a few perturbations make no difference.
    max_points: int = 20_000


SETTINGS = PerturbationSettings()


def find_base_indices(space: Space, points: pd.DataFrame, design: pd.DataFrame) -> Vector:
    """Return the index of each point's base, or `NO_BASE_INDEX`.

    The base is the earlier point with which it shares the most randomly sampled values. A replicate is a
    perturbation that changes nothing. No point of `design` is a perturbation, although it shares values with
    the points of a design over other ranges.
    """
    base_indices, rows = np.full(len(points), NO_BASE_INDEX), np.arange(len(points))
    if len(points) > SETTINGS.max_points:
        return base_indices
    matches = [np.empty((0, 2), int)]
    for variable in space.varying:
        if not variable.is_discrete:
            values = points[variable.name].to_numpy(float)
            _, first_rows, inverse, counts = np.unique(
                values, return_index=True, return_inverse=True, return_counts=True
            )
            is_sampled = ~_has_few_digits(values) & (values != variable.nominal)
            is_sampled &= counts[inverse] <= SETTINGS.max_sharing_count
            matches.append(np.c_[rows, first_rows[inverse]][is_sampled & (first_rows[inverse] < rows)])
    pairs, match_counts = np.unique(np.vstack(matches), axis=0, return_counts=True)
    if not len(pairs):
        return base_indices
    canonical = pd.concat([space.reset_inactive(space.cast_points(table)) for table in (design, points)])
    is_design_point = canonical.duplicated().to_numpy()[len(design) :] & (get_replicate_indices(points) == 0)
    # In row order, so that each candidate base is already classified.
    for row, base in pairs[np.lexsort((-match_counts, pairs[:, 0]))]:
        if base_indices[row] == base_indices[base] == NO_BASE_INDEX and not is_design_point[row]:
            base_indices[row] = base
    return base_indices


def _has_few_digits(values: Vector) -> Vector:
    with np.errstate(all="ignore"):
        mantissas = abs(values) / 10 ** (np.floor(np.log10(abs(values))) + 1 - SETTINGS.max_typed_digits)
        # Negated, so that the NaN from a value of 0 gives True.
        return ~(abs(mantissas - mantissas.round()) > 1e-6)
