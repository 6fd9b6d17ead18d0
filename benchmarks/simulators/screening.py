"""What a whole `screen` run learns about a real simulator, beside the best peer at equal calls.

    python -m benchmarks.simulators.screening [NAME ...] [--suite SUITE]            measure vitalfew
    python -m benchmarks.simulators.screening [NAME ...] [--suite SUITE] --peers    record what is missing

The error is the share of importance given to the wrong variable, and the ratio is the best peer's error over
ours. The excess is the variables kept, over the fewest that the true indices would keep. The coverage is how
often an interval, widened by a tenth, holds a true share of over 1%. The loss is the mean square change that
freezing makes to the output, over its variance.

A case's record holds its `total_indices`, the size of their `pilot`, and the peers' mean `errors` at each
budget. Recording needs `pip install torch botorch`, which the `benchmarks` extra leaves out for their size.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.stats import gmean, qmc

from benchmarks.accuracy import peers
from benchmarks.accuracy.problems import Problem
from benchmarks.accuracy.record import compute_share_error, normalize_shares
from benchmarks.simulators import development, held_out, physics
from benchmarks.simulators.cases import SEEDS, Case, read_record_file, select_cases, write_record_row

Peer = Callable[[Problem, int, int], np.ndarray]

TOLERANCE = 0.01
DEFAULT_PILOT_SIZE = 256
# Slow simulators get a smaller pilot.
PILOT_SIZES = dict.fromkeys(("ignition", "grid", "coating", "controller", "wing", "plate"), 64)
PILOT_SIZES |= dict.fromkeys(("hydrogen", "magnet", "aquifer"), 128)
CASES = [
    Case(physics.ignition, 325, (160, 400)),
    Case(physics.water, 117, (240, 480), "mean_pressure"),
    Case(physics.frame, 36, (110, 220), "sway"),
    Case(physics.frame, 36, (110, 220), "worst_drift"),
    Case(physics.grid, 30, (90, 180), "losses"),
    Case(physics.airfoil, 21, (105, 210), "drag"),
    Case(physics.hydrogen, 29, (60, 145)),
    Case(physics.safe_steam_cycle, 19, (57, 114)),
    Case(development.coating, 20, (60, 120)),
]
RECORD = Path(__file__).with_suffix(".json")
SUITES = {
    "development": (CASES, RECORD),
    "held-out": (held_out.SCREENING, RECORD.with_name("held_out_screening.json")),
}


def estimate_total_variances(
    case: Case, columns: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return Jansen's estimate for each of `columns`. Each column has its own shuffled Sobol' net."""
    nets = [rng.permutation(qmc.Sobol(2, seed=rng).random(size)) for _ in range(case.dimension)]
    a, b = np.transpose(nets, (2, 1, 0))
    base, all_columns = case.function(a), np.arange(case.dimension)
    return np.array(
        [np.mean((base - case.function(np.where(all_columns == i, b, a))) ** 2) / 2 for i in columns]
    )


def compute_true_indices(case: Case, pilot: int) -> np.ndarray:
    """Return total indices from `pilot` points, and from eight times as many for the leading variables."""
    rng = np.random.default_rng(0)
    totals = estimate_total_variances(case, np.arange(case.dimension), pilot, rng)
    leading = np.flatnonzero(totals > 0.003 * totals.sum())
    totals[leading] = estimate_total_variances(case, leading, 8 * pilot, rng)
    return totals / case.function(qmc.LatinHypercube(case.dimension, seed=0).random(16 * pilot)).var()


def select_peers(dimension: int, budget: int) -> list[Peer]:
    designed: list[Peer] = [peers.salib_sobol, peers.salib_morris] if budget > dimension + 1 else []
    # With hundreds of inputs, the chaos ran out of 23 GB and scikit-learn's process takes minutes a fit.
    fitted = [peers.openturns_chaos, peers.sklearn_gp] if dimension < 100 else [peers.sklearn_lasso]
    return [*designed, peers.botorch_gp, *fitted]


def record_peers(cases: list[Case], path: Path) -> None:
    """Record what is missing, saving after each peer so that an interrupted recording resumes."""
    for case in cases:
        start, row = time.monotonic(), read_record_file(path).get(case.name)
        if row is None:
            pilot = PILOT_SIZES.get(case.simulator.__name__, DEFAULT_PILOT_SIZE)
            indices = [float(f"{index:.3g}") for index in compute_true_indices(case, pilot)]
            write_record_row(path, case.name, row := {"pilot": pilot, "errors": {}, "total_indices": indices})
        problem, truth = Problem(case.name, case.dimension, case.function), np.array(row["total_indices"])
        for budget in case.budgets:
            errors = row["errors"].setdefault(str(budget), {})
            for peer in select_peers(case.dimension, budget):
                if peer.__name__ not in errors:
                    with warnings.catch_warnings(action="ignore"):
                        seed_errors = [
                            compute_share_error(peer(problem, budget, seed), truth) for seed in SEEDS
                        ]
                    errors[peer.__name__] = round(float(np.mean(seed_errors)), 4)
                    write_record_row(path, case.name, row)
        print(f"{case.name:28}{time.monotonic() - start:.0f} s", flush=True)


def compute_true_loss(case: Case, frozen: dict[str, float]) -> float:
    points = qmc.LatinHypercube(case.dimension, seed=9).random(400)
    free = case.function(points)
    for name, value in frozen.items():
        points[:, int(name[1:])] = value
    return float(np.mean((free - case.function(points)) ** 2) / free.var())


def measure_screening(cases: list[Case], path: Path, seeds: Sequence[int] = SEEDS) -> dict[str, float]:
    from vitalfew.flows import screen

    ratios, excess, covered, losses = [], [], [], []
    for case in cases:
        row = read_record_file(path)[case.name]
        indices = np.array(row["total_indices"])
        truth, min_kept = normalize_shares(indices), int((np.sort(indices).cumsum() > TOLERANCE).sum())
        for budget in case.budgets:
            errors, kept_counts = [], []
            for seed in seeds:
                with tempfile.TemporaryDirectory() as directory:
                    run = screen(
                        case.study(Path(directory), seed, f"budget = {budget}", f"{case.output} = {{}}")
                    )
                    result, frozen = run.result, dict(run.selection.frozen)
                low, high = result.low[case.output].to_numpy(), result.high[case.output].to_numpy()
                covered.extend(((0.9 * low <= truth) & (truth <= 1.1 * high))[truth > 0.01])
                errors.append(compute_share_error(result.scores[case.output].to_numpy(), truth))
                kept_counts.append(case.dimension - len(frozen))
                if frozen:
                    losses.append(compute_true_loss(case, frozen))
            peer_errors = row["errors"][str(budget)]
            best = min(peer_errors, key=peer_errors.get)
            ratios.append(peer_errors[best] / np.mean(errors))
            excess.append(np.median(kept_counts) / min_kept)
            print(
                f"{case.name:28}{budget:4} calls  error {np.mean(errors):.3f}"
                f"  {best:16}{peer_errors[best]:.3f}"
                f"  {ratios[-1]:4.2f}x  kept {kept_counts} of {case.dimension}, fewest {min_kept}",
                flush=True,
            )
    summary = {
        "ratio": float(gmean(ratios)),
        "worst row": float(min(ratios)),
        "excess": float(gmean(excess)),
        "coverage": float(np.mean(covered)),
        "worst loss": max(losses, default=0.0),
    }
    print(", ".join(f"{name} {value:.3f}" for name, value in summary.items()))
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description="Our screening's error beside the best peer's.")
    selected, arguments = select_cases(parser, SUITES)
    for cases, path in selected:
        (record_peers if arguments.peers else measure_screening)(cases, path)


if __name__ == "__main__":
    main()
