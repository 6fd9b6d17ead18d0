"""What `optimize` finds on a real simulator, screening's calls included, beside each peer's progress.

    python -m benchmarks.simulators.optimizing [NAME ...] [--suite SUITE]            measure vitalfew
    python -m benchmarks.simulators.optimizing [NAME ...] [--suite SUITE] --peers    record the missing peers

The saving is the calls that the quickest peer needs to match our design, over our budget; or, where we reach
the best known cost, over the calls that this took. It is kept from 1/4 to 2.5.

A peer's record holds its `seeds`, the fewest `calls` that one of them made, and the median `best` cost at
each call that improved it. These environment variables narrow a recording: PEERS=a,b, MAX_SEEDS, and for
each seed MAX_CALLS and MAX_SECONDS. The Bayesian peers need `pip install torch botorch`, which the
`benchmarks` extra leaves out for their size.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import gmean

from benchmarks.simulators import development, held_out, optimizers
from benchmarks.simulators import physics as simulators
from benchmarks.simulators.cases import SEEDS, Case, read_record_file, select_cases, write_record_row

Optimizer = Callable[[Case, int, int], np.ndarray]

# A margin may be this far under 0, as the gradient methods approach a constraint from outside.
FEASIBILITY_TOLERANCE = 1e-3
# Costs within this share of the best known gain count as equal.
TIE_SHARE = 0.002
MAX_SAVING = 2.5
CASES = [
    Case(simulators.airfoil, 21, (100, 200)),
    Case(simulators.grid, 30, (120,)),
    Case(simulators.frame, 36, (140, 280)),
    Case(simulators.water, 117, (400,)),
    *development.CASES,
]
RECORD = Path(__file__).with_suffix(".json")
SUITES = {"development": (CASES, RECORD), "held-out": (held_out.CASES, RECORD.with_name("held_out.json"))}


def run_peer(case: Case, name: str) -> dict[str, Any]:
    """Run the peer `name`, and return its record."""
    # SLSQP runs on, to find a best known cost.
    budget = 60 * case.dimension if name == "slsqp" else int(MAX_SAVING * max(case.budgets))
    budget = min(budget, int(os.environ.get("MAX_CALLS", budget)))
    seeds = SEEDS[: int(os.environ.get("MAX_SEEDS", len(SEEDS))) if name in optimizers.RANDOM else 1]
    logs = []
    for seed in seeds:
        logs.append(optimizers.EvaluationLog(case, budget, float(os.environ.get("MAX_SECONDS", "inf"))))
        with suppress(optimizers.BudgetExhaustedError), warnings.catch_warnings(action="ignore"):
            optimizers.PEERS[name](logs[-1], seed)
    best = np.median([log.compute_best_costs(FEASIBILITY_TOLERANCE) for log in logs], axis=0)
    return {"calls": min(len(log.rows) for log in logs), "seeds": len(seeds), "best": list_improvements(best)}


def record_peers(cases: list[Case], path: Path, *, afresh: bool = False) -> None:
    for case in cases:
        for name in os.environ.get("PEERS", ",".join(optimizers.PEERS)).split(","):
            if afresh or name not in read_record_file(path).get(case.name, {}):
                start, record = time.monotonic(), run_peer(case, name)
                write_record_row(path, case.name, read_record_file(path).get(case.name, {}) | {name: record})
                summary_text = f"{record['calls']:5} calls  {record['seeds']} seeds"
                print(f"{case.name:18}{name:14}{summary_text}  {time.monotonic() - start:.0f} s", flush=True)


def run_optimization(case: Case, budget: int, seed: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        return run_optimization_in(Path(directory), case, budget, seed)


def run_optimization_in(directory: Path, case: Case, budget: int, seed: int, workers: int = 1) -> np.ndarray:
    from vitalfew.flows import optimize

    log = optimizers.EvaluationLog(case, budget)
    constraints = [f"margin[{i}] >= {-FEASIBILITY_TOLERANCE}" for i in range(len(log.failure_row) - 1)]
    goal = f'[optimize]\nminimize = "cost"\nconstraints = {constraints}\ntotal = {budget}'
    outputs = "cost = {}\nmargin = {}" if constraints else "cost = {}\n"
    run = optimize(case.study(directory, seed, goal, outputs, workers))
    for point in np.loadtxt(directory / "calls.txt"):
        log(point)  # raises past the budget
    best = log.compute_best_costs(FEASIBILITY_TOLERANCE)
    assert np.isinf(best[-1]) or np.isclose(run.best["outputs"]["cost"], best[-1]), "not the best call"
    return best


def list_improvements(best: np.ndarray) -> list[list[float]]:
    improvements = np.flatnonzero(best < np.r_[np.inf, best[:-1]])
    return [[int(i) + 1, float(f"{best[i]:.6g}")] for i in improvements]


def count_calls_to_reach(improvements: list[list[float]], level: float) -> float:
    return min((calls for calls, cost in improvements if cost <= level), default=np.inf)


def measure_savings(
    cases: list[Case], path: Path, optimizer: Optimizer = run_optimization, seeds: Sequence[int] = SEEDS
) -> dict[str, float]:
    """`optimizer(case, budget, seed)` returns the best feasible cost after each call."""
    savings = []
    for case in cases:
        peers = {name: peer["best"] for name, peer in read_record_file(path)[case.name].items()}
        nominal = case.simulator(np.full(case.dimension, 0.5))["cost"]
        best_known = min(improvements[-1][1] for improvements in peers.values() if improvements)
        tie = TIE_SHARE * abs(nominal - best_known)
        for budget in case.budgets:
            start = time.process_time()
            our_costs = np.median([optimizer(case, budget, seed) for seed in seeds], axis=0)
            seconds = (time.process_time() - start) / len(seeds) / budget
            level = max(our_costs[-1], best_known) + tie
            peer_counts = {
                name: count_calls_to_reach(improvements, level) for name, improvements in peers.items()
            }
            quickest = min(peer_counts, key=peer_counts.get)
            our_count = (
                count_calls_to_reach(list_improvements(our_costs), level)
                if our_costs[-1] <= best_known + tie
                else budget
            )
            savings.append(np.clip(peer_counts[quickest] / our_count, 0.25, MAX_SAVING))
            print(
                f"{case.name:18}{budget:4} calls  nominal {nominal:.5g}  known {best_known:.5g}"
                f"  ours {our_costs[-1]:.5g} in {our_count}  {quickest} needs {peer_counts[quickest]}"
                f"  saving {savings[-1]:.2f}x  {seconds:.2f} s a call",
                flush=True,
            )
    summary = {"saving": float(gmean(savings)), "worst row": float(min(savings))}
    print(", ".join(f"{name} {value:.2f}" for name, value in summary.items()))
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description="The calls that we save over the quickest peer.")
    parser.add_argument("--afresh", action="store_true", help="with --peers, replace their records too")
    selected, arguments = select_cases(parser, SUITES)
    for cases, path in selected:
        if arguments.peers:
            record_peers(cases, path, afresh=arguments.afresh)
        else:
            measure_savings(cases, path)


if __name__ == "__main__":
    main()
