"""Morris' design: trajectories that change one group of variables at a time.

Steps have many lengths and start anywhere. On the usual grid of four levels with one step length, an effect
whose period equals the step scores zero, and nothing reveals the error.
"""

from dataclasses import dataclass

import numpy as np

from vitalfew.problem.space import Space
from vitalfew.problem.variables import Variable
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class TrajectorySettings:
    # The shortest step, as a fraction of the range. Shorter steps would magnify noise and discontinuities.
    min_step: float = 0.25
    # With fewer trajectories, variables that shared their steps would too often be equal.
    min_count_for_shared_steps: int = 4
    # The trajectories of a candidate set whose spacing is compared.
    max_compared_trajectories: int = 200


SETTINGS = TrajectorySettings()


def build_trajectories(
    space: Space, count: int, candidate_count: int, seed: int
) -> tuple[Matrix, Matrix, Matrix]:
    """Return `count` trajectories: the best-spaced of `candidate_count // count` random sets.

    Every variable takes the same Latin hypercube of steps, in its own order. The sampling error then affects
    all indices alike, and largely cancels in the scores.

    Returns
    -------
    points : ndarray of shape (count · (groups + 1), variables)
        In the unit cube.
    move_order : ndarray of shape (count, groups)
        The position in its trajectory at which each group changes.
    step_indices : ndarray of shape (count, groups)
        Which of the steps each group takes.
    """
    rng, groups = np.random.default_rng(seed), space.groups
    group_indices = np.empty(len(space), int)
    for index, group in enumerate(groups):
        group_indices[list(group)] = index
    shared_sample = _sample_hypercube(count, rng)
    steps = []
    for variable, index in zip(space, group_indices, strict=True):
        # The members of a group change together, so they need different steps.
        is_shared = count >= SETTINGS.min_count_for_shared_steps and len(groups[index]) == 1
        steps.append(_build_steps(variable, *(shared_sample if is_shared else _sample_hypercube(count, rng))))
    step_ends = np.stack(steps, axis=-1)

    def get_ends(assignment: Matrix) -> Matrix:
        return step_ends[:, assignment[:, group_indices], np.arange(len(space))]

    def compute_energy(assignment: Matrix) -> float:
        return _compute_riesz_energy(get_ends(assignment[: SETTINGS.max_compared_trajectories]).mean(axis=0))

    identity = np.tile(np.arange(count)[:, None], len(groups))
    assignments = (rng.permuted(identity, axis=0) for _ in range(max(1, candidate_count // count)))
    step_indices = min(assignments, key=compute_energy)
    ends = get_ends(step_indices)
    start, end = np.where(rng.random((count, len(space))) < 0.5, ends, ends[::-1])
    move_order = rng.permuted(np.tile(np.arange(len(groups)), (count, 1)), axis=1)
    has_moved = move_order[:, None, group_indices] < np.arange(len(groups) + 1)[:, None]
    return np.where(has_moved, end[:, None], start[:, None]).reshape(-1, len(space)), move_order, step_indices


def _sample_hypercube(count: int, rng: np.random.Generator) -> list[Vector]:
    """Return the two columns of a random Latin hypercube."""
    return [(rng.permutation(count) + rng.random(count)) / count for _ in range(2)]


def _build_steps(variable: Variable, starts: Vector, length_levels: Vector) -> Matrix:
    """Return the start and the end of each step as probabilities. `length_levels` is uniform on [0, 1]."""
    if not variable.is_discrete:
        return np.array(
            [starts, (starts + SETTINGS.min_step + (1 - 2 * SETTINGS.min_step) * length_levels) % 1]
        )
    # A step goes to any other level, so that no step is empty and the order of choices has no effect.
    grid = np.linspace(0, 1, 4097)
    levels = variable.to_coordinates(variable.compute_quantiles(grid))
    start_levels = variable.to_coordinates(variable.compute_quantiles(starts))
    first, last = levels.searchsorted(start_levels), levels.searchsorted(start_levels, "right")
    indices = (length_levels * (len(grid) - (last - first))).astype(int)
    shifted: Vector = indices + last - first
    return np.array([starts, grid.take(np.where(indices < first, indices, shifted), mode="clip")])


def _compute_riesz_energy(centers: Matrix) -> float:
    """Return Σ distance⁻⁴ over pairs of `centers`, which is large if any two are close."""
    products = centers @ centers.T
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    return float((np.maximum(squares[np.triu_indices(len(centers), 1)], 1e-12) ** -2).sum())
