"""The times at which an FMU is stepped, and those at which its outputs are stored."""

from fractions import Fraction
from math import ceil, isclose, log10
from typing import Any

from vitalfew.simulators.fmu_job import TimeGrid
from vitalfew.study.schema import BlackboxSpec
from vitalfew.utils.errors import InputError
from vitalfew.utils.limits import LIMITS

MAX_DEFAULT_INTERVALS = 1_000
# The most steps that an output interval is split into, so that a constant step also reaches the stop time.
MAX_SUBSTEPS = 100


def build_time_grid(spec: BlackboxSpec, description: Any) -> tuple[TimeGrid, dict[str, Any]]:
    """Return the grid for `spec` and FMPy's model `description`, and its parts of the fingerprint."""
    experiment, cosimulation = description.defaultExperiment, description.coSimulation
    start = float(getattr(experiment, "startTime", None) or 0)
    stop = getattr(experiment, "stopTime", None) if spec.stop_time is None else spec.stop_time
    if stop is None:
        raise InputError(f"blackbox.stop_time is required, as {spec.fmu} gives none of its own.")
    if (stop := float(stop)) <= start:
        raise InputError(f"blackbox.stop_time should be after the start of {spec.fmu}, at {start:g}.")
    internal_step = float(getattr(cosimulation, "fixedInternalStepSize", None) or 0)
    declared_step = internal_step or float(getattr(experiment, "stepSize", None) or 0)
    requested_interval = spec.output_interval
    if not (requested_interval or cosimulation) and stop - start <= MAX_DEFAULT_INTERVALS * declared_step:
        requested_interval = declared_step
    step = interval = requested_interval or _choose_output_interval(
        stop - start, declared_step, bool(cosimulation)
    )
    if (count := _count_steps(start, stop, interval) + 1) > LIMITS["rows"]:
        raise InputError(
            f"blackbox.output_interval = {interval:g} gives {count:,} values an output. Raise it."
        )
    has_variable_step = bool(cosimulation and cosimulation.canHandleVariableCommunicationStepSize)
    has_constant_step = bool(cosimulation) and not has_variable_step
    if cosimulation and declared_step:
        if (substeps := _count_steps(0, interval, declared_step)) > 1:
            step = declared_step if internal_step or has_constant_step else interval / substeps
    elif has_constant_step:
        step /= Fraction((stop - start) / interval).limit_denominator(MAX_SUBSTEPS).denominator
    last_step_end = start + _count_steps(start, stop, step) * step
    has_partial_step = not isclose(last_step_end, stop)
    # `times` alone identifies calls that took one step an interval and stored every step.
    parts: dict[str, Any] = {"times": [stop, requested_interval]}
    if step != interval or (has_partial_step and not has_variable_step):
        parts["time step"] = step
    end = last_step_end if has_constant_step and has_partial_step else stop
    output_times = [start + index * interval for index in range(count - 1)]
    return TimeGrid((*output_times, stop), step, end), parts


def _choose_output_interval(duration: float, declared_step: float, is_cosimulation: bool) -> float:
    """Return FMPy's default output interval."""
    from fmpy.util import auto_interval

    if is_cosimulation and not declared_step:
        return float(auto_interval(duration))
    interval = declared_step if is_cosimulation else 10.0 ** (round(log10(duration)) - 3)
    while duration / interval > MAX_DEFAULT_INTERVALS:
        interval *= 2
    return interval


def _count_steps(start: float, stop: float, step: float) -> int:
    """Return the number of steps that reach `stop`, within the relative tolerance of FMPy's loops."""
    count = round((stop - start) / step)
    return count if isclose(start + count * step, stop) else ceil((stop - start) / step)
