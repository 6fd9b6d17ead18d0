"""Total indices from perturbations that each resample one input, for outputs that no surrogate explains."""

from dataclasses import dataclass

import numpy as np

from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.uncertainty import DRAW_COUNT, RandomStream, create_rng
from vitalfew.surrogates.perturbations import MAX_REPLICATE_DISTANCE
from vitalfew.surrogates.sobol import estimate_total_variance
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class PerturbationIndexSettings:
    # The weight of the surrogate's indices, in perturbations.
    prior_weight: float = 0.5
    # The shape parameter of the gamma distribution of a squared difference.
    gamma_shape: float = 0.5


SETTINGS = PerturbationIndexSettings()


def estimate_from_perturbations(
    dataset: OutputDataset, prior_indices: Vector
) -> tuple[Vector, Matrix] | None:
    """Return each group's total index by Jansen's estimator, shrunk to `prior_indices`, and draws of it.

    The result is None unless replicates show no noise, and each perturbation changes at most one input.
    """
    perturbations = dataset.perturbations
    if perturbations.is_noisy(dataset.x, dataset.y_raw) is not False:
        return None
    is_changed = abs(perturbations.x - dataset.x[perturbations.base_indices]) > MAX_REPLICATE_DISTANCE
    if is_changed.sum(axis=1).max() != 1:
        return None
    membership = np.column_stack([is_changed[:, list(group)].any(axis=1) for group in dataset.groups])
    group_sizes = np.array([len(group) for group in dataset.groups])
    terms = estimate_total_variance(
        (perturbations.y - dataset.y_raw[perturbations.base_indices]) / dataset.y_std
    )
    counts = membership.sum(axis=0) + SETTINGS.prior_weight
    indices = (group_sizes * (terms @ membership) + SETTINGS.prior_weight * prior_indices) / counts
    # The true mean divided by the mean of n gamma variates is inverse-gamma, with n times their shape.
    shapes = 1 + SETTINGS.gamma_shape * counts
    rng = create_rng(dataset.seed, RandomStream.PERTURBATIONS)
    draws = indices * shapes / rng.gamma(shapes, size=(DRAW_COUNT, len(indices)))
    return indices.clip(max=1), draws.clip(max=1)
