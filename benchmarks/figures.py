"""Our figures beside the exact and the published ones: python -m benchmarks.figures [PART ...]"""

import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from benchmarks import figures_problems as problems
from benchmarks.figures_problems import Figure, Problem, compute_mean_error, normalize_scores
from benchmarks.timing import print_table
from vitalfew.utils.config import DEFAULT_SEED

ERROR_SEED_COUNT = 20
STD_SEED_COUNT = 50

MIXED = Problem(
    "mixed", [(0, 1)] * 5, lambda a, b, c, d, e: 3 * a + np.exp(1.5 * b) + 4 * (c - 0.5) ** 2 + 3 * a * d
)
STD_FIGURES = [
    Figure(problem, technique, size, (), options=options)
    for technique, size, options in [
        ("ridge", 100, {}),
        ("kraskov", 500, {}),
        ("histogram", 2000, {}),
        ("hsic", 500, {}),
        ("smbfast", 60, {}),
        ("rcr", 40, {"measure": "residual"}),
        ("rcr", 40, {"measure": "volume"}),
        ("morris", 100, {}),
        ("fast", 1500, {"index": "total"}),
        ("fast", 1500, {"index": "main"}),
        ("sobol", 2000, {"index": "total"}),
        ("sobol", 2000, {"index": "main"}),
    ]
    for problem in (MIXED, problems.ISHIGAMI)
]


def format_values(values: Iterable[float] | None, digits: int = 3) -> str:
    return "" if values is None else " ".join(f"{value:.{digits}f}".removeprefix("0") for value in values)


def print_figures() -> None:
    rows = problems.MANUAL_ROWS + problems.OTHER_MANUAL_ROWS + problems.PAPER_ROWS
    print_table(
        ("Function", "Technique", "K", "Ours", "Exact", "Published"),
        (
            (
                figure.problem.name,
                figure.label,
                figure.size,
                format_values(figure.compute_scores(DEFAULT_SEED)),
                format_values(figure.exact),
                format_values(figure.published),
            )
            for figure in rows
        ),
    )


def print_errors() -> None:
    def generate_rows() -> Iterator[Sequence[object]]:
        for figure in problems.MANUAL_ROWS:
            results = [figure.run(seed, std=False) for seed in range(ERROR_SEED_COUNT)]
            # The indices replace withheld scores, since an inconclusive run should not count as wrong.
            mean_error = np.mean(
                [
                    compute_mean_error(normalize_scores(result.indices["y"].to_numpy()), figure.exact)
                    for result in results
                ]
            )
            withheld = sum(not result.scores["y"].any() for result in results)
            published_error = compute_mean_error(figure.published, figure.exact)
            yield (
                figure.problem.name,
                figure.label,
                figure.size,
                f"{mean_error:.4f}",
                f"{published_error:.4f}",
                withheld,
            )

    print_table(
        ("Function", "Technique", "K", "Our mean error", "Published error", "Runs withheld"), generate_rows()
    )


def compute_std_ratios(figure: Figure, seed_count: int = STD_SEED_COUNT) -> np.ndarray:
    """Return the mean reported std over the empirical std, for inputs with a tenth of the largest or more."""
    results = [figure.run(seed) for seed in range(seed_count)]
    empirical_std = np.std([result.scores["y"] for result in results], axis=0, ddof=1)
    reported = np.mean([result.std["y"] for result in results], axis=0)
    is_varying = empirical_std >= empirical_std.max() / 10
    return reported[is_varying] / empirical_std[is_varying]


def print_std_ratios() -> None:
    print_table(
        ("Technique", "K", "Function", "Reported std over empirical std"),
        (
            (figure.label, figure.size, figure.problem.name, format_values(compute_std_ratios(figure), 2))
            for figure in STD_FIGURES
        ),
    )


if __name__ == "__main__":
    parts = {"figures": print_figures, "errors": print_errors, "spreads": print_std_ratios}
    for name in sys.argv[1:] or parts:
        if name not in parts:
            sys.exit(f"Unknown part '{name}'. Valid: {', '.join(parts)}.")
        parts[name]()
        print()
