"""How often a prediction's 95% interval holds a fresh call, and the time for 100,000 beside scikit-learn's.

    python -m benchmarks.simulators.predicting [NAME ...] [--suite SUITE]

scikit-learn's process has a Matérn kernel with a length scale for each input, is given the same rows, and
returns standard deviations. Neither time includes fitting.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from benchmarks.simulators.cases import SEEDS, Case, select_cases
from benchmarks.simulators.screening import SUITES
from benchmarks.timing import measure_seconds, print_table
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import execute_run
from vitalfew.workflow.run import Run
from vitalfew.workflow.runner import run_cached_stage

TEST_POINT_COUNT, TIMED_POINT_COUNT = 400, 100_000


def time_predictions(run: Run) -> list[str]:
    dimension = len(run.context.space)
    points, rows = np.random.default_rng(0).random((TIMED_POINT_COUNT, dimension)), run.context.prepared
    kernel = (
        kernels.ConstantKernel() * kernels.Matern(np.full(dimension, 5.0), nu=2.5) + kernels.WhiteKernel()
    )
    peer = GaussianProcessRegressor(kernel, optimizer=None).fit(rows.x, rows.values[:, 0])
    jobs = partial(run.predict, points), partial(peer.predict, points, return_std=True)
    return [f"{measure_seconds(job):.1f} s" for job in jobs]


def measure_case(case: Case) -> list[object]:
    """Return the table's row for `case`, at its largest budget."""
    points = np.random.default_rng(9).random((TEST_POINT_COUNT, case.dimension))
    true_values, coverages, budget = case.function(points), [], case.budgets[-1]
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as directory:
            study = case.study(Path(directory), seed, f"budget = {budget}", f"{case.output} = {{}}")
            run = execute_run(RunConfig(study, None, "screen"), run_cached_stage)
            prediction = run.predict(points)
        low, high = prediction.low[case.output], prediction.high[case.output]
        coverages.append(f"{np.mean((low <= true_values) & (true_values <= high)):.0%}")
    return [case.name, case.dimension, budget, ", ".join(coverages), *time_predictions(run)]


def main() -> None:
    parser = argparse.ArgumentParser(description="The coverage and the time of predictions.")
    header = ("Simulator", "Variables", "Calls", "Covered, by seed", "Ours", "scikit-learn")
    print_table(
        header, (measure_case(case) for cases, _ in select_cases(parser, SUITES)[0] for case in cases)
    )


if __name__ == "__main__":
    main()
