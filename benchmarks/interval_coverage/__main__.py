"""python -m benchmarks.interval_coverage [--first N] [--cases N] [--jobs N] [PART OF A KIND'S NAME ...]"""

import argparse
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.interval_coverage.cases import KINDS
from benchmarks.interval_coverage.measure import Outcome, measure_case
from benchmarks.timing import print_table

VERDICTS = ("reduce", "keep_all", "inconclusive")
HEADER = ("Kind", "Cases", "Gross misses", "Median error", "Median width", *VERDICTS, "Worst true loss")


def summarize_outcomes(kind: str, outcomes: list[Outcome]) -> list[object]:
    return [
        kind,
        len(outcomes),
        sum(outcome.is_gross_miss for outcome in outcomes),
        f"{np.median([outcome.error for outcome in outcomes]):.3f}",
        f"{np.median([outcome.width for outcome in outcomes]):.3f}",
        *(sum(outcome.verdict == verdict for outcome in outcomes) for verdict in VERDICTS),
        f"{max(outcome.loss for outcome in outcomes):.2%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Count gross misses on randomly generated cases.")
    parser.add_argument("kinds", nargs="*", default=[""])
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    kinds = [kind for kind in KINDS if any(part in kind for part in arguments.kinds)]
    numbers = range(arguments.first, arguments.first + arguments.cases)
    outcomes = []
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for outcome in pool.map(
            measure_case, [number for number in numbers if KINDS[number % len(KINDS)] in kinds]
        ):
            outcomes.append(outcome)
            if outcome.is_gross_miss:
                print(f"Gross miss: {outcome}", flush=True)
    by_kind = {kind: [outcome for outcome in outcomes if outcome.kind == kind] for kind in kinds}
    rows = [summarize_outcomes(kind, group) for kind, group in by_kind.items() if group]
    print_table(HEADER, [*rows, summarize_outcomes("All", outcomes)])


if __name__ == "__main__":
    main()
