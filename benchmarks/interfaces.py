"""Whole commands and flows, each in a fresh process: python -m benchmarks.interfaces"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.timing import VITALFEW_COMMAND, measure_process, print_table
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import find_cached_run, record_cached_run

STOCK_FLOW = """
from prefect import flow, task
step = task(lambda x: x + 1, name="step")
flow(lambda: [step(i) for i in range(6)], name="trivial")()
"""
FLOW = "from vitalfew.flows import screen; screen('.')"
LIBRARY = """
import tomllib, vitalfew, model
design = vitalfew.sample(tomllib.load(open("study.toml", "rb"))["variables"], 100)
vitalfew.score(design, [model.wing_weight(**point) for point in design.points.to_dict("records")])
"""


def measure_median_seconds(
    *command: object, repeat_count: int = 3, setup: Callable[[], object] | None = None
) -> float:
    """Return the median run time of `command`, calling `setup` before each run."""
    durations = []
    for _ in range(repeat_count):
        if setup:
            setup()
        durations.append(measure_process(*command)[0])
    return median(durations)


def generate_rows() -> Iterator[tuple[str, str, str, str]]:
    def format_row(
        job: str, seconds: float, baseline_name: str, baseline_seconds: float
    ) -> tuple[str, str, str, str]:
        return (
            job,
            f"{seconds:.2f} s",
            f"{baseline_name}, {baseline_seconds:.2f} s",
            f"{baseline_seconds / seconds:.1f}x",
        )

    python, remove_store = (sys.executable, "-c"), partial(shutil.rmtree, ".vitalfew", ignore_errors=True)
    measure_process(*VITALFEW_COMMAND, "init", "wing", ".")
    # Creates Prefect's database, which neither side should pay for.
    measure_process(*python, STOCK_FLOW)
    prefect_baseline = ("trivial Prefect flow", measure_median_seconds(*python, STOCK_FLOW))
    yield format_row("`sample` and `score`", measure_median_seconds(*python, LIBRARY), *prefect_baseline)
    yield format_row(
        "`screen()`", measure_median_seconds(*python, FLOW, setup=remove_store), *prefect_baseline
    )
    yield format_row(
        "`vitalfew run`",
        measure_median_seconds(*VITALFEW_COMMAND, "run", ".", setup=remove_store),
        *prefect_baseline,
    )
    yield format_row(
        "`vitalfew run`, unchanged", measure_median_seconds(*VITALFEW_COMMAND, "run", "."), *prefect_baseline
    )

    pandas, config = (
        ("`import pandas`", measure_median_seconds(*python, "import pandas", repeat_count=9)),
        RunConfig("."),
    )
    yield format_row("`--help`", measure_median_seconds(*VITALFEW_COMMAND, "--help", repeat_count=9), *pandas)
    for run_count in (100, 1_000):
        with redirect_stderr(StringIO()):
            for _ in range(run_count - len(list(Path(".vitalfew/runs").iterdir()))):
                record_cached_run(config, find_cached_run(config))
        for command in ("runs", "show"):
            yield format_row(
                f"`{command}`, {run_count:,} runs stored",
                measure_median_seconds(*VITALFEW_COMMAND, command, repeat_count=9),
                *pandas,
            )


if __name__ == "__main__":
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ.pop("PREFECT_API_URL", None)
        os.environ |= {"PREFECT_HOME": f"{directory}/prefect", "DO_NOT_TRACK": "1"}
        os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] = "false"
        print_table(("Wing example", "Ours", "Beside", "Speed-up"), generate_rows())
