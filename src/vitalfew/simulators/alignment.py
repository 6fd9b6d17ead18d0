"""A call's vector outputs, aligned with the measurements: interpolated on an axis, or paired by position."""

from collections.abc import Mapping

import numpy as np

from vitalfew.problem.calibration_data import CalibrationData, MeasuredOutput
from vitalfew.tables.names import build_name_matcher
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import InputError, format_count, format_unknown_name

# A coordinate may lie this share of the axis's span beyond its end, as one that was printed rounded does.
END_TOLERANCE = 1e-4
# As shares of the local spacing: coordinates always agree within the first, and never beyond the second.
MIN_PAIRING_TOLERANCE = 0.02
MAX_PAIRING_TOLERANCE = 0.25


class AxisRangeError(InputError):
    """A call's axis does not span the measurements, which may be so only at some points of the space."""


def align_outputs(
    match: CalibrationData, values: Mapping[str, Matrix]
) -> tuple[dict[str, Matrix], dict[str, InputError]]:
    """Return the interpolated vectors by name, and by output the error of a call that cannot be aligned.

    Each matrix of `values` has one row per call. The row of a call that cannot be aligned is NaN.
    """
    interpolated, errors = {}, {}
    for output in (output for output in match.outputs if output.name in values):
        rows = np.full((len(values[output.name]), len(output.values)), np.nan)
        for row in np.flatnonzero(np.isfinite(values[output.name]).any(axis=1)):
            vectors = {name: matrix[row] for name, matrix in values.items()}
            try:
                if output.axis:
                    rows[row] = _interpolate_output(output, vectors)
                elif output.file_columns:
                    _check_pairing(output, vectors, vectors.keys() - {other.name for other in match.outputs})
            except InputError as error:
                errors[output.name] = error
        if output.axis:
            interpolated[match.get_vector_name(output)] = rows
    return interpolated, errors


def _interpolate_output(output: MeasuredOutput, vectors: Mapping[str, Vector]) -> Vector:
    """Return one call's values at the measured coordinates, linear on the scale of the output's transform."""
    assert output.axis
    study_key = f"optimize.match.{output.name}"
    if output.axis not in vectors:
        raise InputError(f"{study_key}.axis: {format_unknown_name('output', output.axis, vectors)}")
    axis, values = vectors[output.axis], vectors[output.name]
    if len(axis) != len(values):
        raise InputError(
            f"{study_key}: the black box gives {format_count(len(values), 'value')} of {output.name}, but "
            f"{len(axis):,} of its axis {output.axis}."
        )
    axis, values = axis[np.isfinite(axis)], values[np.isfinite(axis)]
    if not len(axis):
        return np.full(len(output.values), np.nan)
    if axis[0] > axis[-1]:
        axis, values = axis[::-1], values[::-1]
    if (is_reversal := np.diff(axis) < 0).any():
        raise InputError(
            f"{study_key}: the black box's {output.axis} should be monotonic, but it reverses at "
            f"{axis[is_reversal.argmax()]:g}."
        )
    coordinates = np.array(output.coordinates, float)
    low, high = coordinates[output.measured_indices[0]], coordinates[output.measured_indices[-1]]
    if max(axis[0] - low, high - axis[-1]) > END_TOLERANCE * np.ptp(axis):
        raise AxisRangeError(
            f"{study_key} is measured at {output.axis} = {low:g} to {high:g}, but the black box's "
            f"{output.axis} spans only {axis[0]:g} to {axis[-1]:g}."
        )
    if not output.transform:
        return np.interp(coordinates, axis, values)
    with np.errstate(all="ignore"):
        return np.exp(np.interp(coordinates, axis, np.log(values)))


def _check_pairing(output: MeasuredOutput, vectors: Mapping[str, Vector], unmatched: set[str]) -> None:
    """Raise `InputError` if the file and a call, which are paired by position, differ on a shared axis.

    Among the `unmatched` outputs for which the file has a column, one that is not monotonic is not an axis,
    and one that agrees confirms the pairing.
    """
    messages = []
    for name in sorted(unmatched):
        if (header := next(filter(build_name_matcher([name]), output.file_columns), None)) is None:
            continue
        axis, coordinates = vectors[name], np.array(output.file_columns[header], float)
        steps = np.diff(axis)
        if len(axis) != len(vectors[output.name]) or not steps.any() or steps.min() < 0 < steps.max():
            continue
        if len(axis) != len(coordinates):
            difference = f"has {format_count(len(coordinates), 'value')} in the file and {len(axis):,}"
        else:
            spacings = np.maximum(abs(np.r_[steps[0], steps]), abs(np.r_[steps, steps[-1]]))
            tolerances = np.clip(
                _estimate_rounding_error(coordinates),
                MIN_PAIRING_TOLERANCE * spacings,
                MAX_PAIRING_TOLERANCE * spacings,
            )
            differs = (abs(axis - coordinates) > tolerances + 1e-6 * abs(axis))[output.measured_indices]
            if not differs.any():
                return
            index = output.measured_indices[differs.argmax()]
            difference = f"is {coordinates[index]:g} at point {index} of the file and {axis[index]:g}"
        messages.append(
            f"optimize.match.{output.name}: {name} {difference} in the black box's output, so their points "
            f'cannot be paired by position. To interpolate, write {{ file = "...", axis = "{name}" }}. If '
            f"{name} is no axis, match it too, or remove its column from the file."
        )
    if messages:
        raise InputError(messages[0])


def _estimate_rounding_error(values: Vector) -> float:
    """Return half a unit of the last decimal place that any of `values` has."""
    finite = values[np.isfinite(values)]
    return next((0.5 * 10.0**-count for count in range(12) if (finite.round(count) == finite).all()), 0.0)
