"""Simulating an FMU with FMPy, inside a worker process."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import isclose
from pathlib import Path
from typing import Any

import numpy as np

from vitalfew.simulators.jobs import Columns, Job, Outcome
from vitalfew.utils.errors import InputError, format_list

# Two times are equal if they differ by less than this fraction of a step.
TIME_TOLERANCE = 1e-3
# CVode's limit between two outputs. FMPy's 500 makes a long `output_interval` fail a sound model.
MAX_SOLVER_STEPS = 500_000


@dataclass(frozen=True)
class TimeGrid:
    output_times: tuple[float, ...]
    # The communication step in co-simulation. In model exchange, the time between the solver's outputs.
    step_size: float
    # After the last output time where the FMU cannot shorten its last step.
    end_time: float


@dataclass(frozen=True)
class ValueDomain:
    """The numbers that a variable of an FMU accepts."""

    minimum: float
    maximum: float
    is_integer: bool
    # An enumeration's values.
    items: tuple[int, ...] = ()

    def __contains__(self, value: float) -> bool:
        if self.items and value not in self.items:
            return False
        return self.minimum <= value <= self.maximum and not (self.is_integer and value % 1)

    def __str__(self) -> str:
        if self.items:
            return f"the values {[item for item in self.items if item in self]}"
        return f"{'integers' if self.is_integer else 'numbers'} from {self.minimum} to {self.maximum}"


@dataclass(frozen=True, kw_only=True)
class FmuJob(Job):
    # The FMU's path from `directory`.
    relative_path: str
    # The FMU's variable that each input sets. Several inputs fill one that is an array.
    parameters: dict[str, str]
    # Of each numeric variable among those.
    domains: dict[str, ValueDomain]
    recorded: tuple[str, ...]
    # For each recorded variable that is an array, the names of its elements in row-major order.
    array_elements: dict[str, list[str]]
    grid: TimeGrid
    # The FMU's canBeInstantiatedOnlyOncePerProcess.
    is_single_use: bool
    # Whether a call also gives its output times, as the axis of a match.
    records_time: bool

    def load(self, scratch_directory: Path) -> Callable[[Columns], Outcome]:
        return _load_fmu(self, scratch_directory)

    def requires_restart(self, outcome: Outcome) -> bool:
        # After an error the instance is not freed, and the state of the FMU's library is undefined.
        return outcome.status != "ok" or self.is_single_use


def _load_fmu(job: FmuJob, scratch_directory: Path) -> Callable[[Any], Outcome]:
    import fmpy

    fmu_directory = fmpy.extract(Path(job.directory, job.relative_path), scratch_directory / "fmu")
    if fmpy.platform not in (platforms := fmpy.supported_platforms(fmu_directory)):
        raise InputError(
            f"{job.relative_path} has no binary for {fmpy.platform}, "
            f"only {format_list(platforms) or 'none'}. "
            "Export it for this platform, or if it has C code, run `fmpy compile` on it."
        )
    description = fmpy.read_model_description(fmu_directory, validate=False)
    variables = {variable.name: variable for variable in description.modelVariables}
    if not description.coSimulation:
        from fmpy import sundials

        sundials.CVodeSolver = partial(sundials.CVodeSolver, maxNumSteps=MAX_SOLVER_STEPS)
    os.chdir(job.directory)
    grid = job.grid

    def evaluate_point(point: Columns) -> Outcome:
        try:
            start_values = _get_start_values(job, point)
            # A fresh instance each time, so that no call starts from the state of another.
            series = fmpy.simulate_fmu(
                fmu_directory,
                model_description=description,
                start_values={
                    name: values if variables[name].shape else values[0]
                    for name, values in start_values.items()
                },
                stop_time=grid.end_time,
                output_interval=grid.step_size,
                output=job.recorded,
                # Rows at events would give each call other times.
                record_events=False,
                step_finished=partial(_finish_step, grid),
            )
        except Exception as error:
            return Outcome("error", str(error)[:1000])
        times, stop_time = series["time"], grid.output_times[-1]
        if times[-1] < stop_time - TIME_TOLERANCE * grid.step_size:
            return Outcome("error", f"the simulation ended at time {times[-1]:g}, before {stop_time:g}")
        values: dict[str, list[Any]] = {"time": [list(grid.output_times)]} if job.records_time else {}
        for name in job.recorded:
            is_continuous = variables[name].variability == "continuous" and series[name].dtype.kind == "f"
            samples = _resample_series(times, series[name], grid, interpolate=is_continuous)
            for element, column in zip(job.array_elements.get(name, [name]), samples.T, strict=False):
                values[element] = [column.tolist()]
        return Outcome(values=values)

    return evaluate_point


def _get_start_values(job: FmuJob, point: Columns) -> dict[str, list[Any]]:
    """Return the start values for `point`. Only here can derived inputs and tail values be checked."""
    start_values = defaultdict[str, list[Any]](list)
    for name, target in job.parameters.items():
        (value,) = point[name]
        if domain := job.domains.get(target):
            # Floating-point arithmetic gives 0.3 / 0.1 as 2.9999999999999996, which FMPy would truncate.
            if domain.is_integer and isclose(value, round(value), rel_tol=1e-12):
                value = round(value)
            if value not in domain:
                raise ValueError(f"{name} is {value}, but the FMU's {target} accepts only {domain}")
        start_values[target].append(value)
    return start_values


def _finish_step(grid: TimeGrid, time: float, recorder: Any) -> bool:
    """FMPy's callback. It keeps only the rows next to an output time, and returns whether to continue."""
    rows = recorder.rows
    if len(rows) > 1 and rows[-1][0] <= rows[-2][0]:
        # FMPy would retry a discarded step for ever.
        return False
    if len(rows) > 1:
        previous_time = rows[-2][0]
        index = bisect_left(grid.output_times, previous_time - grid.step_size, hi=len(grid.output_times) - 1)
        if grid.output_times[index] > previous_time + grid.step_size:
            del rows[-2]
    # In model exchange, FMPy records no row after a last step that is shorter than the others.
    if isclose(time, grid.end_time) and rows[-1][0] < time - TIME_TOLERANCE * grid.step_size:
        recorder.sample(time)
    return True


def _resample_series(times: Any, values: Any, grid: TimeGrid, *, interpolate: bool) -> Any:
    """Return one row per output time and one column per element: interpolated, or else the previous value."""
    output_times, tolerance = np.array(grid.output_times), TIME_TOLERANCE * grid.step_size
    values = np.asarray(values, float).reshape(len(times), -1)
    indices = np.searchsorted(times, output_times + tolerance, side="right") - 1
    samples = values[indices]
    if interpolate:
        is_between_steps = output_times - times[indices] > tolerance
        for element_samples, element_values in zip(samples.T, values.T, strict=True):
            element_samples[is_between_steps] = np.interp(
                output_times[is_between_steps], times, element_values
            )
    return samples
