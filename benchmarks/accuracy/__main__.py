"""python -m benchmarks.accuracy [SUITE or PROBLEM ...] [--afresh]"""

import argparse
from collections.abc import Iterator

import numpy as np
from scipy.stats import gmean

from benchmarks.accuracy.measure import Measurement, measure_accuracy
from benchmarks.accuracy.problems import SUITES, Problem
from benchmarks.accuracy.record import load_record
from benchmarks.timing import print_table

HEADER = ("Problem", "Calls", "Our error", "Best peer", "Its error", "Ratio", "Covered", "Interval width")


def report_suite(suite: str, problems: list[Problem], recompute: bool) -> None:
    rows: list[Measurement] = []

    def generate_rows() -> Iterator[tuple[object, ...]]:
        for problem in problems:
            load_record(problem, problem.budgets, recompute=recompute)
            for calls in problem.budgets:
                rows.append(row := measure_accuracy(problem, calls))
                peer = (row.best_peer, f"{row.peers[row.best_peer]:.4f}", f"{row.advantage:.2f}")
                intervals = (f"{np.mean(row.covered):.0%}", f"{row.width:.3f}")
                yield row.problem, calls, f"{row.error:.4f}", *peer, *intervals

    print(f"\n{suite}\n")
    print_table(HEADER, generate_rows())
    print()
    for family in dict.fromkeys(row.family for row in rows):
        print(f"{family}: {gmean([row.advantage for row in rows if row.family == family]):.2f}x")
    print(f"worst row: {min(row.advantage for row in rows):.2f}x")
    print(f"coverage: {np.mean([value for row in rows for value in row.covered]):.1%}")
    if is_bounded := [value for row in rows for value in row.bounded]:
        print(f"weak variables under their upper end: {np.mean(is_bounded):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Our error beside the best peer's, at equal calls.")
    parser.add_argument("names", nargs="*", help=f"problems, or suites: {', '.join(SUITES)}")
    parser.add_argument("--afresh", action="store_true", help="run the peers again, which takes hours")
    arguments = parser.parse_args()
    requested = set(arguments.names or SUITES)
    for suite, problems in SUITES.items():
        if selected := [problem for problem in problems if {suite, problem.name} & requested]:
            report_suite(suite, selected, arguments.afresh)
