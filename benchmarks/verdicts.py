"""How often a `reduce` verdict is wrong, and what stopping early saves, on the accuracy suite.

python -m benchmarks.verdicts [--seeds N] [--early-stop] [PART OF A NAME ...]
"""

import argparse

import numpy as np
from scipy.stats import qmc

from benchmarks.accuracy.problems import PROBLEMS, Problem
from benchmarks.studies import create_temporary_study, run_quietly
from benchmarks.timing import print_table

TOLERANCE = 0.01


def compute_true_loss(problem: Problem, frozen: dict[str, float]) -> float:
    x = qmc.Sobol(problem.dimension, rng=0).random(2**11 if problem.family == "simulator" else 2**14)
    fixed_values = np.array([frozen.get(f"x{i}", np.nan) for i in range(problem.dimension)])
    y = problem.function(x)
    return float(
        np.mean((y - problem.function(np.where(np.isnan(fixed_values), x, fixed_values))) ** 2) / y.var()
    )


def run_screening(problem: Problem, budget: int, seed: int, early_stop: bool) -> tuple[str, int, float, int]:
    """Return the verdict, the number of frozen variables, their true loss, and the number of evaluations."""
    model = (
        f"from benchmarks.accuracy.problems import PROBLEMS\nf = PROBLEMS[{PROBLEMS.index(problem)}].function"
    )
    with create_temporary_study(
        problem.dimension, model, "matrix", budget=budget, seed=seed, early_stop=early_stop
    ) as directory:
        document = run_quietly(directory).result_document
    return (
        document["verdict"],
        len(document["frozen"]),
        compute_true_loss(problem, document["frozen"]),
        document["calls"]["new"],
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--early-stop", action="store_true")
    arguments = parser.parse_args()
    losses: list[float] = []

    def build_row(problem: Problem, budget: int) -> list[object]:
        runs = [
            run_screening(problem, budget, seed, arguments.early_stop)
            for seed in range(1, arguments.seeds + 1)
        ]
        verdicts, frozen, true_losses, calls = zip(*runs, strict=True)
        losses.extend(
            loss for verdict, loss in zip(verdicts, true_losses, strict=True) if verdict == "reduce"
        )
        counts = [verdicts.count(verdict) for verdict in ("reduce", "keep_all", "inconclusive")]
        return [
            problem.name,
            budget,
            f"{np.mean(calls):.0f}",
            *counts,
            f"{np.median(frozen):g}",
            f"{max(true_losses):.2%}",
        ]

    problems = [
        problem for problem in PROBLEMS if any(part in problem.name for part in arguments.names or [""])
    ]
    cases = [
        (problem, budget)
        for problem in problems
        for budget in problem.budgets[-1 if arguments.early_stop else 0 :]
    ]
    header = [
        "Problem",
        "Budget",
        "Calls",
        "reduce",
        "keep_all",
        "inconclusive",
        "Frozen (median)",
        "Worst true loss",
    ]
    print_table(header, (build_row(*case) for case in cases))
    excess_counts = [sum(loss > factor * TOLERANCE for loss in losses) for factor in (1, 2)]
    print(
        f"\nOf {len(losses)} reduce verdicts, {excess_counts[0]} lose over the tolerance, "
        f"{excess_counts[1]} over twice it."
    )


if __name__ == "__main__":
    main()
