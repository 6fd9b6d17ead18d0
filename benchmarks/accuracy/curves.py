"""Error against calls, and the calls that each peer needs: python -m benchmarks.accuracy.curves [PLOT.png]"""

import sys

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.accuracy.measure import ERROR_FLOOR, Measurement, measure_accuracy
from benchmarks.accuracy.problems import CURVES, PROBLEMS
from benchmarks.timing import print_table


def estimate_calls_to_match(rows: list[Measurement], peer: str, error: float) -> str:
    """Return the calls at which `peer` reaches `error`, interpolated on logarithmic scales."""
    calls, errors = np.log([(row.calls, row.peers[peer]) for row in rows]).T
    if errors.min() > np.log(error):
        return f"over {rows[-1].calls}"
    return f"{np.exp(np.interp(-np.log(error), -np.minimum.accumulate(errors), calls)):.0f}"


def plot(curves: dict[str, list[Measurement]], path: str) -> None:
    figure = Figure((11, 3.2), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        calls = [row.calls for row in rows]
        for peer in rows[0].peers:
            axes.loglog(calls, [max(row.peers[peer], ERROR_FLOOR) for row in rows], ".-", lw=1, label=peer)
        axes.loglog(calls, [max(row.error, ERROR_FLOOR) for row in rows], "ko-", lw=2, label="vitalfew")
        axes.set(title=name, xlabel="calls", xticks=calls, xticklabels=calls)
        axes.xaxis.set_minor_locator(NullLocator())
    figure.axes[0].set_ylabel(f"error (at least {ERROR_FLOOR})")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    problems_by_name = {problem.name: problem for problem in PROBLEMS}
    curves = {
        name: [measure_accuracy(problems_by_name[name], calls) for calls in budgets]
        for name, budgets in CURVES.items()
    }
    peers = list(next(iter(curves.values()))[0].peers)
    lines = []
    for name, rows in curves.items():
        error = max(rows[1].error, ERROR_FLOOR)
        lines.append(
            (name, rows[1].calls, f"{error:.4f}", *(estimate_calls_to_match(rows, p, error) for p in peers))
        )
    print_table(("Problem", "Our calls", "Our error", *peers), lines)
    if sys.argv[1:]:
        plot(curves, sys.argv[1])
