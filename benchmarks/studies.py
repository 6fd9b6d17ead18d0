"""Running a benchmark's function as a real study: through the store and worker processes, without Prefect."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

from vitalfew.study.file import format_study_toml
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import execute_run
from vitalfew.workflow.run import Run
from vitalfew.workflow.runner import run_cached_stage

ROOT = Path(__file__).parents[1]


@contextmanager
def create_temporary_study(dimension: int, model: str, takes: str, **sections: Any) -> Iterator[Path]:
    """Yield the directory of a study on [0, 1]^`dimension`. `model` is source code that defines `f`."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "model.py").write_text(f"import sys\nsys.path.append({str(ROOT)!r})\n{model}\n")
        variables = {f"x{i}": {"range": [0, 1]} for i in range(dimension)}
        blackbox = {"python": "model.py:f", "takes": takes, "version": "1"}
        (directory / "study.toml").write_text(
            format_study_toml({"variables": variables, "blackbox": blackbox} | sections)
        )
        yield directory


def run_quietly(directory: Path, flow: str = "screen") -> Run:
    with redirect_stderr(StringIO()):
        return execute_run(RunConfig(directory, flow=flow), run_cached_stage)
