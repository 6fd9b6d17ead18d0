"""The utilization of eight workers, and the design that they reach with 1.3 times the budget of one.

    python -m benchmarks.simulators.workers [NAME ...]

Busy workers are averaged from the start of the first evaluation to the end of the last.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.simulators.cases import SEEDS, Case
from benchmarks.simulators.optimizing import CASES, run_optimization, run_optimization_in

WORKER_COUNT, BUDGET_FACTOR = 8, 1.3


def measure_parallel_run(case: Case, budget: int, seed: int) -> tuple[float, float]:
    """Return the best cost, and the mean number of busy workers."""
    with tempfile.TemporaryDirectory() as directory:
        best = run_optimization_in(Path(directory), case, budget, seed, WORKER_COUNT)
        starts, ends = np.loadtxt(Path(directory, "times.txt")).T
    return best[-1], (ends - starts).sum() / (ends.max() - starts.min())


def main() -> None:
    names = sys.argv[1:] or ["airfoil", "grid", "frame"]
    for case in (case for case in CASES if case.simulator.__name__ in names):
        serial_budget, parallel_budget = case.budgets[0], int(BUDGET_FACTOR * case.budgets[0])
        serial_cost = np.median([run_optimization(case, serial_budget, seed)[-1] for seed in SEEDS])
        parallel_cost, busy_count = np.median(
            [measure_parallel_run(case, parallel_budget, seed) for seed in SEEDS], axis=0
        )
        print(
            f"{case.name:18}one worker {serial_cost:.5g} in {serial_budget} calls"
            f"  {WORKER_COUNT} workers {parallel_cost:.5g} in {parallel_budget}  {busy_count:.1f} busy",
            flush=True,
        )


if __name__ == "__main__":
    main()
