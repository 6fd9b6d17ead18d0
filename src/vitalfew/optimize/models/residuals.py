"""The residuals of a calibration at every evaluation, and estimates of the measurements' noise."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from vitalfew.optimize.models.resolution import estimate_resolution
from vitalfew.problem.calibration_data import MIN_MEASUREMENTS_FOR_NOISE, CalibrationData, MeasuredOutput
from vitalfew.problem.outputs import OUTPUT_TRANSFORMS
from vitalfew.utils.arrays import Matrix, Vector

# The noise group of the measurements whose noise the study states.
STATED_NOISE_GROUP = -1
# The noise that is assumed where nothing indicates it, relative to the output's magnitude.
DEFAULT_RELATIVE_NOISE = 1e-3


class Residuals:
    """`values` holds prediction minus measurement, of shape (evaluations, measurements).

    Each is divided by its measurement's noise, if that is stated.
    """

    def __init__(self, match: CalibrationData, columns: Mapping[str, Any]) -> None:
        self.match, outputs = match, match.outputs
        self._predictions = [match.build_prediction(output).evaluate_vector(columns) for output in outputs]
        self.units = np.concatenate([match.get_residual_units(output) for output in outputs])
        self.measured = np.concatenate([output.scaled_values for output in outputs]) / self.units
        self.values = np.hstack(self._predictions) / self.units - self.measured
        self.values[~np.isfinite(self.values)] = np.nan

        # These four have one entry per measurement.
        counts = [predictions.shape[1] for predictions in self._predictions]
        group_indices = {output.name: i for i, group in enumerate(match.noise_groups) for output in group}
        self.output_indices = np.repeat(np.arange(len(outputs)), counts)
        self.noise_groups = np.repeat(
            [group_indices.get(output.name, STATED_NOISE_GROUP) for output in outputs], counts
        )
        self.magnitudes = np.repeat([output.magnitude for output in outputs], counts) / self.units
        self.variations = np.repeat([_compute_variation(output) for output in outputs], counts) / self.units

    @cached_property
    def rounding_stds(self) -> Matrix:
        """The standard deviation of the error from the simulator's rounding, with the shape of `values`."""
        resolutions = []
        for output, predictions in zip(self.match.outputs, self._predictions, strict=True):
            if output.transform:
                forward, inverse = OUTPUT_TRANSFORMS[output.transform]
                with np.errstate(all="ignore"):
                    raw = inverse(predictions)
                    resolutions.append(forward(1 + estimate_resolution(raw) / raw))
            else:
                resolutions.append(estimate_resolution(predictions))
        return np.nan_to_num(np.hstack(resolutions)) / 12**0.5 / self.units

    def average_over_groups(self, values: Vector) -> Vector:
        """Return, for each measurement, the mean of `values` over its noise group."""
        labels = self.noise_groups - STATED_NOISE_GROUP
        return (np.bincount(labels, values) / np.bincount(labels).clip(1))[labels]

    def estimate_noise_from_fit(self, row: int) -> Vector:
        """Return each measurement's maximum-likelihood noise if evaluation `row` is the fit.

        Least squares with these weights descends the calibration's objective.
        """
        return np.where(
            self.noise_groups == STATED_NOISE_GROUP,
            1,
            np.sqrt(self.average_over_groups(self.values[row] ** 2)) + 1e-12 * self.magnitudes,
        )

    def estimate_noise_from_differences(self) -> Vector:
        """Estimate the noise without a fit: a smooth curve's third differences have 20 times its variance."""
        noise = np.where(self.noise_groups == STATED_NOISE_GROUP, 1, DEFAULT_RELATIVE_NOISE * self.magnitudes)
        for index, output in enumerate(self.match.outputs):
            if not output.noise and len(output.measured_indices) >= MIN_MEASUREMENTS_FOR_NOISE:
                mask = self.output_indices == index
                robust_std = np.median(abs(np.diff(output.scaled_values, 3))) / ndtri(0.75)
                noise[mask] = np.maximum(robust_std / 20**0.5 / self.units[mask], noise[mask] / 1000)
        return noise


def _compute_variation(output: MeasuredOutput) -> float:
    """Return the standard deviation of a measured curve, or its magnitude if it is short or constant."""
    if len(output.measured_indices) < MIN_MEASUREMENTS_FOR_NOISE:
        return output.magnitude
    return float(np.std(output.scaled_values)) or output.magnitude
