"""The evaluations that a fit needs to reach the noise floor, against SciPy's least_squares and DFO-LS.

    python -m benchmarks.calibration [NAME ...] [--draws N]

Measurements are a simulator's own curve at random true values, with normal noise. The floor is reached within
5% of the least RMS error that any of the three finds. Coverage is that of the 95% intervals.
"""

import argparse
import tempfile
import tomllib
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from runpy import run_path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks.simulators import physics as simulators
from benchmarks.simulators.cases import ROOT, Case
from benchmarks.simulators.optimizers import BudgetExhaustedError
from benchmarks.simulators.physics import scale_linear, scale_logarithmic
from benchmarks.timing import print_table

FLOOR_FACTOR = 1.05
CALLS_PER_VARIABLE = 20
# least_squares gets the better of its own differences and long ones, which an adaptive solver does not blur.
DIFFERENCE_STEPS = (None, 3e-2)


@cache
def _load_cell() -> tuple[Callable[..., Any], dict[str, Any]]:
    study = tomllib.loads((ROOT / "configs/cell/study.toml").read_text())
    return run_path(ROOT / "configs/cell/model.py")["discharge"], study["variables"]


def simulate_cell(unit: np.ndarray) -> dict[str, np.ndarray]:
    """PyBaMM: the example's 34 voltages."""
    discharge, variables = _load_cell()
    multipliers = scale_logarithmic(unit, *np.array([variable["range"] for variable in variables.values()]).T)
    return {"y": discharge(**dict(zip(variables, multipliers, strict=True)))["V"]}


def simulate_ringing(unit: np.ndarray) -> dict[str, np.ndarray]:
    """A damped oscillation about a drifting level."""
    size, decay, rate, phase, drift = scale_linear(
        unit, np.array([1, 0.2, 4, -0.5, -1]), np.array([3, 1, 6, 0.5, 1])
    )
    time = np.linspace(0, 3, 40)
    return {"y": size * np.exp(-decay * time) * np.cos(rate * time + phase) + drift * time}


def simulate_delays(unit: np.ndarray) -> dict[str, np.ndarray]:
    """Cantera: hydrogen's log ignition delay at 12 temperatures, from 29 rates."""
    mixture = "H2:2,O2:1,N2:3.76"
    return {
        "y": np.array(
            [
                simulators.log_ignition_delay("h2o2.yaml", mixture, kelvin, unit)
                for kelvin in range(950, 1550, 50)
            ]
        )
    }


def simulate_polar(unit: np.ndarray) -> dict[str, np.ndarray]:
    """NeuralFoil: the lift at 25 angles through stall, from the upper surface's 8 weights."""
    import neuralfoil

    shape = {"upper_weights": simulators.NACA_2412[:8] + scale_linear(unit, -0.08, 0.08)}
    shape |= {"lower_weights": simulators.NACA_2412[8:], "leading_edge_weight": 0.05, "TE_thickness": 0.0025}
    return {"y": neuralfoil.get_aero_from_kulfan_parameters(shape, np.linspace(-4, 20, 25), 1e6)["CL"]}


def simulate_margins(unit: np.ndarray) -> dict[str, np.ndarray]:
    """OpenSees: the frame's 24 margins of drift and stress, from its 36 depths."""
    return {"y": simulators.frame(0.25 + unit / 2)["margin"]}


# Each case with its noise. The first three were tuned to.
CASES = {
    Case(simulate_cell, 15, ()): 1e-3,
    Case(simulate_ringing, 5, ()): 0.05,
    Case(simulate_polar, 8, ()): 0.005,
    Case(simulate_delays, 29, ()): 0.02,
    Case(simulate_margins, 36, ()): 0.005,
}


def run_vitalfew(case: Case, measured: np.ndarray, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
    from vitalfew.workflow.config import RunConfig
    from vitalfew.workflow.execution import execute_run
    from vitalfew.workflow.runner import run_cached_stage

    goal = f"[optimize]\nmatch = {{ y = {measured.tolist()} }}\ntotal = {CALLS_PER_VARIABLE * case.dimension}"
    with tempfile.TemporaryDirectory() as directory:
        run = execute_run(
            RunConfig(case.study(Path(directory), seed, "", f"y = {{}}\n{goal}"), None, "optimize"),
            run_cached_stage,
        )
        return run.table("optimization").filter(like="y[").to_numpy() - measured, run.result_document["fit"]


def run_peer(case: Case, measured: np.ndarray, name: str, difference_step: float | None = None) -> np.ndarray:
    import dfols

    residuals, start = [], np.full(case.dimension, 0.5)

    def compute_residuals(unit: np.ndarray) -> np.ndarray:
        if len(residuals) == CALLS_PER_VARIABLE * case.dimension:
            raise BudgetExhaustedError
        residuals.append(case.simulator(unit)["y"] - measured)
        return residuals[-1]

    with suppress(BudgetExhaustedError), warnings.catch_warnings(action="ignore"):
        if name == "least_squares":
            least_squares(compute_residuals, start, bounds=(0, 1), diff_step=difference_step)
        else:
            dfols.solve(
                compute_residuals, start, bounds=(0 * start, 2 * start), maxfun=10**5, do_logging=False
            )
    return np.array(residuals)


def measure_case(case: Case, draw_count: int) -> list[object]:
    floor_counts, total_counts, covered = [], [], []
    for seed in range(1, draw_count + 1):
        rng = np.random.default_rng(seed)
        truth = rng.uniform(0.1, 0.9, case.dimension)
        measured = rng.normal(case.simulator(truth)["y"], CASES[case])
        residuals, fit = run_vitalfew(case, measured, seed)
        runs = [residuals, run_peer(case, measured, "DFO-LS")]
        runs += [run_peer(case, measured, "least_squares", value) for value in DIFFERENCE_STEPS]
        errors = [np.sqrt(np.mean(value**2, axis=1)) for value in runs]
        floor = FLOOR_FACTOR * min(map(np.nanmin, errors))
        calls = [np.r_[np.flatnonzero(value <= floor) + 1, np.inf][0] for value in errors]
        floor_counts.append([*calls[:2], min(calls[2:])])
        total_counts.append(len(residuals))
        covered += [fit["low"][f"x{i}"] <= value <= fit["high"][f"x{i}"] for i, value in enumerate(truth)]
    medians = (f"{value:g}" for value in (*np.median(floor_counts, axis=0), np.median(total_counts)))
    return [get_case_name(case), case.dimension, *medians, f"{np.mean(covered):.0%}"]


def get_case_name(case: Case) -> str:
    return case.simulator.__name__.removeprefix("simulate_")


def main() -> None:
    parser = argparse.ArgumentParser(description="Our calls to the noise floor beside the peers'.")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--draws", type=int, default=5, help="of the hidden values and the noise")
    arguments = parser.parse_args()
    cases = [case for case in CASES if get_case_name(case) in arguments.names] or CASES
    header = (
        "Simulator",
        "Variables",
        "Our calls",
        "DFO-LS",
        "least_squares",
        "Ours until it stops",
        "Covered",
    )
    print_table(header, (measure_case(case, arguments.draws) for case in cases))


if __name__ == "__main__":
    # The black box imports its simulator by this module's own name.
    from benchmarks import calibration

    calibration.main()
