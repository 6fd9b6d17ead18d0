"""A sequential test of whether a simulator still reproduces its stored results, within its noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, isnan, log

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.special import stdtrit

from vitalfew.data.noise import NoiseEstimate, find_quantized_outputs
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class DriftSettings:
    # A result has drifted if it moves by more than this fraction of its output's median absolute deviation.
    tolerance: float = 1e-3
    # A stored value within this many standard errors of its replicates' mean agrees with them.
    agreement_std: float = 4.0
    # The significance levels for one point: at each interim analysis, and at the last one.
    interim_alpha: float = 5e-4
    final_alpha: float = 1e-2
    max_replicates: int = 6
    # The number of ties, stored and new, that prove an output deterministic.
    min_ties: int = 3
    # The same for a quantized output, which ties by chance more often.
    min_quantized_ties: int = 5
    # A difference that may be a rare draw of the noise counts only if one of this many neighbors has one too.
    neighbor_count: int = 2
    # A point now fails once its consecutive failures are this improbable at the stored failure rate.
    failure_alpha: float = 1e-3
    # Bounds on that number of consecutive failures.
    min_failures: int = 2
    max_failures: int = 8


DRIFT_SETTINGS = DriftSettings()


def compute_drift_tolerances(outputs: pd.DataFrame) -> Matrix:
    """Return the change of each value of `outputs`, of shape (rows, outputs), that is not yet a drift."""
    deviations = (outputs - outputs.median()).abs().median().to_numpy()
    return DRIFT_SETTINGS.tolerance * deviations + 1e-9 * abs(outputs.to_numpy(float))


@dataclass(frozen=True)
class Drift:
    """A change of one output at one point. `current_value` is NaN if the simulator now fails to give it."""

    column: int
    output: str
    stored_value: float
    current_value: float

    def __str__(self) -> str:
        change = "now fails" if isnan(self.current_value) else f"is now {self.current_value:.6g}"
        return f"{self.output} was {self.stored_value:.6g} and {change}"


class DriftTest:
    """Compares stored results with new replicates, and requests more where a difference may be noise.

    Parameters
    ----------
    stored : DataFrame of shape (rows, outputs)
        The results at distinct points. Every `row` in this class is a position in it.
    coordinates : array of shape (rows, variables)
        Those points in the unit box.
    is_choice : array of shape (variables,)
        Which variables are categorical.
    noise : NoiseEstimate
        The estimate from the stored replicates.
    failure_rate : float
        The fraction of the stored evaluations that failed.
    replicate_rows : callable
        Evaluates the simulator at some rows, and returns the finite outputs of each by name.

    Attributes
    ----------
    replicates : dict
        By row, the new results, of shape (evaluations, outputs).
    """

    def __init__(
        self,
        stored: pd.DataFrame,
        coordinates: Matrix,
        is_choice: Vector,
        noise: NoiseEstimate,
        failure_rate: float,
        replicate_rows: Callable[[Sequence[int]], list[dict[str, float]]],
    ) -> None:
        self._output_names, self._stored = stored.columns, stored.to_numpy(float)
        self._coordinates, self._is_choice = coordinates, is_choice
        self._stored_noise, self._replicate_rows = noise, replicate_rows
        self._tolerances = compute_drift_tolerances(stored)
        self._is_quantized = find_quantized_outputs(self._stored)
        settings = DRIFT_SETTINGS
        failure_probability = min(max(failure_rate, settings.failure_alpha), 0.99)
        failure_count = ceil(log(settings.failure_alpha) / log(failure_probability))
        self._max_failures = min(max(failure_count, settings.min_failures), settings.max_failures)
        self.replicates: dict[int, Matrix] = {}

    def call_rows(self, rows: Sequence[int]) -> None:
        """Add one replicate of each of `rows`, evaluated concurrently."""
        for row, outputs in zip(rows, self._replicate_rows(rows), strict=True):
            values = np.array([[outputs.get(name, np.nan) for name in self._output_names]])
            self.replicates[row] = np.vstack([self.replicates.get(row, values[:0]), values])

    def find_drift(self, rows: Sequence[int]) -> Drift | None:
        """Return the first confirmed drift among `rows`, each of which has a replicate."""
        for row in rows:
            column = self._find_differing_output(row)
            if column is not None and self._is_confirmed(row, column):
                return self.describe_drift(row, column)
        return None

    def describe_drift(self, row: int, column: int) -> Drift:
        current_value = pd.Series(self.replicates[row][:, column]).mean()
        return Drift(
            column, self._output_names[column], float(self._stored[row, column]), float(current_value)
        )

    def find_unequal_outputs(self, row: int) -> Vector:
        """Return the columns whose first replicate at `row` differs, whether by noise or by a change."""
        differences = abs(self.replicates[row][0] - self._stored[row])
        return np.flatnonzero(np.isfinite(self._stored[row]) & ~(differences <= self._tolerances[row]))

    def _find_differing_output(self, row: int) -> int | None:
        """Return the first column that a sequential t-test, Bonferroni-corrected over outputs, rejects."""
        settings, stored = DRIFT_SETTINGS, self._stored[row]
        min_ties = np.where(self._is_quantized, settings.min_quantized_ties, settings.min_ties)
        is_undecided = np.isfinite(stored)
        while True:
            values = self.replicates[row]
            counts = np.isfinite(values).sum(axis=0)
            local_noise = NoiseEstimate.from_replicates([values], len(stored))
            std = np.maximum(local_noise.std, self._stored_noise.std)
            degrees_of_freedom = local_noise.degrees_of_freedom + self._stored_noise.degrees_of_freedom
            excess = abs(np.nansum(values, axis=0) / counts.clip(1) - stored) - self._tolerances[row]
            standard_error = std * np.sqrt(1 + 1 / counts.clip(1))
            is_undecided &= (counts == 0) | (excess > settings.agreement_std * standard_error)
            if not is_undecided.any():
                return None

            is_last = len(values) >= max(settings.max_replicates, self._max_failures)
            alpha = (settings.final_alpha if is_last else settings.interim_alpha) / len(stored)
            critical_value = stdtrit(degrees_of_freedom.clip(1), 1 - alpha / 2)
            is_significant = np.where(
                std > 0, excess > critical_value * standard_error, degrees_of_freedom >= min_ties
            )
            is_failing = len(values) >= self._max_failures
            is_differing = is_undecided & np.where(counts > 0, is_significant & (counts > 1), is_failing)
            if is_differing.any():
                return int(is_differing.argmax())
            if is_last:
                return None
            self.call_rows([row])

    def _is_confirmed(self, row: int, column: int) -> bool:
        """Return whether a neighbor differs too. Skewed noise makes one stored value an outlier, not two."""
        local_noise = NoiseEstimate.from_replicates([self.replicates[row]], len(self._output_names))
        if not (local_noise.std[column] or self._stored_noise.std[column] or self._is_quantized[column]):
            return True
        # A change may affect one choice alone, so only a point with the same choices can confirm it.
        has_same_choice = (self._coordinates == self._coordinates[row])[:, self._is_choice]
        if (has_same_choice.sum(axis=0) == 1).any():
            return True
        distances = cdist(self._coordinates[[row]], self._coordinates)[0]
        order = np.lexsort((distances, -has_same_choice.sum(axis=1)))
        neighbors = [int(other) for other in order if other != row][: DRIFT_SETTINGS.neighbor_count]
        for neighbor in neighbors:
            if neighbor not in self.replicates:
                self.call_rows([neighbor])
            if self._find_differing_output(neighbor) is not None:
                return True
        return not neighbors
