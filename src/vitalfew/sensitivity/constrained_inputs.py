"""The effects of input constraints and activation conditions on scoring."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vitalfew.problem.space import Space
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class SparsestSplitSettings:
    # The step of a central difference, in standard deviations of an input.
    difference_step: float = 0.05
    # The iterations of reweighted least squares.
    iteration_count: int = 60


SETTINGS = SparsestSplitSettings()


@dataclass(frozen=True, eq=False)
class ConstrainedInputs:
    """Inputs that constraints couple, so that their joint distribution is known and is not a product."""

    columns: tuple[int, ...]
    # A sample of that distribution in standardized coordinates, of shape (points, columns).
    pool: Matrix
    constraint_labels: tuple[str, ...]
    # The coefficients of the physical values in each linear equality, of shape (equalities, columns).
    equality_coefficients: Matrix
    # coordinate = center + scale * standardized value, and the coordinate is a logarithm where `is_log`.
    center: Vector
    scale: Vector
    is_log: Vector

    @property
    def equality_columns(self) -> tuple[int, ...]:
        """The `columns` that appear in a linear equality."""
        return tuple(np.array(self.columns)[self.equality_coefficients.any(axis=0)].tolist())

    def to_physical(self, x: Matrix) -> Matrix:
        """Return the unrounded physical values of the standardized `x`, of shape (points, columns)."""
        coordinates = self.center + self.scale * x
        return np.where(self.is_log, np.exp(np.where(self.is_log, coordinates, 0)), coordinates)


def build_constrained_inputs(
    space: Space, names: list[str], scaling: dict[str, tuple[float, float]]
) -> tuple[ConstrainedInputs, ...]:
    """Return one record for each region of `space` that has a variable among the inputs `names`."""
    records = []
    for region in space.regions:
        variables = [space[name] for name in names if name in region.names]
        if not variables:
            continue
        center, scale = np.array([scaling[variable.name] for variable in variables]).T
        coordinates = [variable.to_coordinates(region.pool[variable.name]) for variable in variables]
        region_indices = [list(region.variables).index(variable.name) for variable in variables]
        records.append(
            ConstrainedInputs(
                columns=tuple(names.index(variable.name) for variable in variables),
                pool=(np.column_stack(coordinates) - center) / scale,
                constraint_labels=tuple(region.constraint_labels),
                equality_coefficients=region.equalities.coefficients[:, region_indices],
                center=center,
                scale=scale,
                is_log=np.array([variable.spec.log for variable in variables]),
            )
        )
    return tuple(records)


def compute_sparsest_shares(
    constrained: ConstrainedInputs, predict: Callable[[Matrix], Matrix], points: Matrix
) -> Matrix:
    """Split the joint effect of inputs whose separate effects equality constraints make unidentifiable.

    On the surface a·x = b, the gradients g and g - λa describe the same function. Choosing λ at each point to
    minimize Σᵢ RMS(gᵢ - λaᵢ) credits the fewest inputs, whatever the surrogate does off the surface.

    `predict` maps `points`, of shape (points, inputs), to shape (points, outputs). The result has shape
    (outputs, constrained inputs), and is not normalized.
    """
    columns, step = list(constrained.columns), SETTINGS.difference_step
    offsets = step * np.eye(points.shape[1])[columns]
    # Of shape (outputs, points, constrained inputs).
    gradients = np.stack(
        [(predict(points + offset) - predict(points - offset)).T for offset in offsets], axis=-1
    )
    x = points[:, columns]
    physical_steps = constrained.to_physical(x + step) - constrained.to_physical(x - step)
    normals = constrained.equality_coefficients * physical_steps[:, None]
    shares = []
    for gradient in gradients:
        weights = np.ones(len(columns))
        rms = np.sqrt((gradient**2).mean()) + 1e-300
        for _ in range(SETTINGS.iteration_count):
            weighted_normals = normals * weights
            gram = weighted_normals @ normals.transpose(0, 2, 1)
            multipliers = np.linalg.pinv(gram) @ (weighted_normals @ gradient[..., None])
            mean_squares = ((gradient - (multipliers * normals).sum(axis=1)) ** 2).mean(axis=0) / rms**2
            weights = 1 / np.sqrt(mean_squares + 1e-6)
        shares.append(mean_squares + 1e-12)
    return np.array(shares)


def redraw_inactive_inputs(space: Space, inputs: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `inputs` with each inactive value, which affects no output, drawn from its distribution.

    At its nominal value, the variable would be correlated with its condition and take some of that effect.
    """
    if not space.declarations.activation_conditions:
        return inputs
    rng, columns = np.random.default_rng([seed, 2]), {}
    for name, is_inactive in space.find_inactive(inputs).items():
        count = is_inactive.sum()
        probabilities = (rng.permutation(count) + 0.5) / max(count, 1)
        columns[name] = inputs[name].to_numpy(copy=True)
        columns[name][is_inactive] = space[name].compute_quantiles(probabilities)
    return inputs.assign(**columns)
