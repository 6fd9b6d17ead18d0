"""What making and saving calls costs: python -m benchmarks.calls"""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.studies import create_temporary_study
from benchmarks.timing import measure_seconds, print_table
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.graph import build_stages
from vitalfew.workflow.runner import run_cached_stage, run_stages

PROGRAM = ["sh", "-c", "sleep 0.02; echo y = $0"]


def measure_evaluation_stage(directory: Path) -> tuple[int, float]:
    """Return the call count and the seconds of the evaluations stage, with its workers' start and end."""
    context = StageContext.from_config(RunConfig(directory))
    design, evaluations, *_ = build_stages(context.study)
    context = run_stages(context, [design], run_cached_stage)
    start_time = time.perf_counter()
    run_cached_stage(context, evaluations)
    context.close()
    return len(context.evaluator.evaluated_keys), time.perf_counter() - start_time


def generate_rows() -> Iterator[tuple[str, str, str]]:
    blackbox = {"command": [*PROGRAM, "{{ x0 }}"], "workers": 2}
    with create_temporary_study(
        1, "", "", budget=1_040, blackbox=blackbox, outputs={"y": {"regex": "= (.+)"}}
    ) as directory:
        call_count, stage_seconds = measure_evaluation_stage(directory)
    xargs = ["xargs", "-n1", "-P2", *PROGRAM]
    xargs_seconds = measure_seconds(
        lambda: subprocess.run(xargs, input=b"0.5\n" * call_count, capture_output=True, check=True)
    )
    yield (
        f"{call_count:,} of a 20 ms program, 2 workers",
        f"{stage_seconds:.1f} s",
        f"{xargs_seconds:.1f} s: {stage_seconds / xargs_seconds:.2f}x",
    )
    for takes, budgets in (("keywords", (1_000, 10_000)), ("matrix", (100_000, 1_000_000))):
        model = "def f(x): return x.sum(axis=1)" if takes == "matrix" else "def f(**x): return x['x0']"
        for budget in budgets:
            with create_temporary_study(10, model, takes, budget=budget + 40) as directory:
                call_count, stage_seconds = measure_evaluation_stage(directory)
            yield f"{call_count:,} of a function of 10 variables, `{takes}`", f"{stage_seconds:.1f} s", ""


if __name__ == "__main__":
    print_table(("Calls", "Evaluations stage", "`xargs -P2`"), generate_rows())
