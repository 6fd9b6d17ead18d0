"""The time of whole `screen` flows, each in a new process, whose calls cost next to nothing.

python -m benchmarks.simulators.speed
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.simulators.cases import Case

OUTPUT_COUNT = 50
SCREEN = "import sys; from vitalfew.flows import screen; screen(sys.argv[1])"


def _evaluate_sparse_function(unit: np.ndarray, seed: int) -> float:
    """Return a function whose effects halve from one variable to the next, in an order set by `seed`."""
    x = np.random.default_rng(seed).permutation(unit)
    weights = 0.7 ** np.arange(len(x))
    return float(np.exp(weights @ x / 2) + np.sin(3 * x[0] * x[2]) + abs(x[1] - x[3]) / 2)


def simulate_wide(unit: np.ndarray) -> dict[str, float]:
    return {"cost": _evaluate_sparse_function(unit, 0)}


def simulate_unrelated(unit: np.ndarray) -> dict[str, float]:
    return {f"y{i}": _evaluate_sparse_function(unit, i) for i in range(OUTPUT_COUNT)}


CASES = {
    Case(simulate_wide, 325, (400,)): "cost = {}",
    Case(simulate_unrelated, 30, (150,)): "\n".join(f"y{i} = {{}}" for i in range(OUTPUT_COUNT)),
}


def main() -> None:
    from benchmarks.simulators import speed

    for case, outputs in speed.CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            study = case.study(Path(directory), 1, f"budget = {case.budgets[0]}", outputs)
            start = time.monotonic()
            subprocess.run([sys.executable, "-c", SCREEN, study], check=True, stdout=subprocess.DEVNULL)
            print(f"{case.simulator.__name__:20}{time.monotonic() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
