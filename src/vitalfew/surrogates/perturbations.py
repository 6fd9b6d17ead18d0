"""Perturbations: evaluations that repeat a design row, their base, with some inputs changed."""

from dataclasses import dataclass

import numpy as np

from vitalfew.data.noise import is_noise_relevant
from vitalfew.utils.arrays import Matrix, Vector

# A perturbation that changes no input by this many standard deviations is a replicate.
MAX_REPLICATE_DISTANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Perturbations:
    x: Matrix
    y: Vector
    # The index of each one's base among the design rows.
    base_indices: Vector
    # The index of each one among the study's perturbations, some of which may have failed.
    study_indices: Vector

    @classmethod
    def create_empty(cls, input_count: int) -> Perturbations:
        return cls(np.empty((0, input_count)), np.empty(0), np.empty(0, int), np.empty(0, int))

    def __len__(self) -> int:
        return len(self.base_indices)

    def __getitem__(self, rows: Vector) -> Perturbations:
        return Perturbations(self.x[rows], self.y[rows], self.base_indices[rows], self.study_indices[rows])

    def is_noisy(self, x: Matrix, y: Vector) -> bool | None:
        """Return whether replicates of the design rows (`x`, `y`) show noise, or None if there are none."""
        if not self:
            return None
        is_replicate = abs(self.x - x[self.base_indices]).max(axis=1) < MAX_REPLICATE_DISTANCE
        if not is_replicate.any():
            return None
        return is_noise_relevant((self.y - y[self.base_indices])[is_replicate], y)
