"""Timing and tables, shared by the benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median

VITALFEW_COMMAND = (sys.executable, "-m", "vitalfew.cli")


def measure_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median wall time of `function`. One that takes over five seconds runs once."""
    times: list[float] = []
    while len(times) < repeat_count and not (times and times[0] > 5):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return median(times)


def measure_process(*command: object) -> tuple[float, int, bytes]:
    """Return the wall time of `command`, the peak bytes of its largest process, and its standard output."""
    start = time.perf_counter()
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each of `rows` as soon as it is ready."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
