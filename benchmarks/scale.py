"""The default technique on many variables: python -m benchmarks.scale [PART ...]"""

import json
import sys
import warnings
from tempfile import TemporaryDirectory

import numpy as np

import vitalfew
from benchmarks.accuracy.peers import compute_total_indices, sklearn_gp
from benchmarks.accuracy.problems import random_function
from benchmarks.accuracy.record import compute_share_error, normalize_shares
from benchmarks.studies import create_temporary_study
from benchmarks.timing import VITALFEW_COMMAND, measure_process, measure_seconds, print_table


def compare_with_sklearn() -> tuple[str, str]:
    problem = random_function(120, 15, seed=21, calls=())

    def run_screening() -> None:
        design = vitalfew.sample({f"x{i}": (0, 1) for i in range(120)}, 240)
        vitalfew.score(design, problem.function(design.points.to_numpy()))

    with warnings.catch_warnings(action="ignore"):
        time, peer = measure_seconds(run_screening), measure_seconds(lambda: sklearn_gp(problem, 240, 1))
    return (
        "120 variables, 240 calls",
        f"{time:.1f} s; scikit-learn's process {peer:.0f} s: {peer / time:.0f}x",
    )


def run_compressor() -> tuple[str, str]:
    with TemporaryDirectory() as directory:
        measure_process(*VITALFEW_COMMAND, "init", "compressor", directory)
        time, peak, _ = measure_process(*VITALFEW_COMMAND, "run", directory)
    return "Compressor, 162 variables, 500 calls, 3 outputs, whole run", f"{time:.0f} s, {peak / 1e9:.1f} GB"


def run_500_variables() -> tuple[str, str]:
    model = "from benchmarks.accuracy import problems\nf = problems.random_function(500, 15, 22, ()).function"
    with create_temporary_study(500, model, "matrix", budget=1_000) as directory:
        time, peak, stdout = measure_process(*VITALFEW_COMMAND, "run", directory, "--json")
    summary = json.loads(stdout)
    scores = np.array(list(summary["scores"]["y"].values()))
    truth = normalize_shares(compute_total_indices(random_function(500, 15, 22, ()).function, 500, 2**12))
    hit_count = int((truth[np.argsort(-scores)[:15]] > 0).sum())
    error = compute_share_error(scores, truth)
    outcome = f"{hit_count} of the 15 ranked on top, error {error:.3f}, {len(summary['keep'])} kept"
    return "500 variables, 15 acting, 1,000 calls, whole run", f"{time:.0f} s, {peak / 1e9:.1f} GB; {outcome}"


if __name__ == "__main__":
    parts = {
        function.__name__: function for function in (compare_with_sklearn, run_compressor, run_500_variables)
    }
    print_table(("Job", "Result"), (parts[name]() for name in sys.argv[1:] or parts))
