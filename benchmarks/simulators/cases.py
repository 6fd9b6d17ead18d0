"""A simulator as a study, and the files that record its measured figures."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SEEDS = (1, 2, 3)
ROOT = Path(__file__).resolve().parents[2]
# A median of 3 s, with one call in twenty over 6.8 s.
RANDOM_DELAY_SOURCE = """    began = time.time()
    time.sleep(3 * random.Random(x.tobytes()).lognormvariate(0, 0.5))
    with open({times!r}, "a") as times:
        print(began, time.time(), file=times)
"""


@dataclass(frozen=True)
class Case:
    simulator: Callable[[np.ndarray], dict[str, Any]]
    dimension: int
    budgets: tuple[int, ...]
    output: str = "cost"

    @property
    def name(self) -> str:
        """The key in the record files, so a simulator function cannot be renamed without them."""
        return f"{self.simulator.__name__}-{self.output}"

    def function(self, points: np.ndarray) -> np.ndarray:
        return np.array([self.simulator(point)[self.output] for point in points])

    def study(self, directory: Path, seed: int, settings: str, outputs: str, workers: int = 1) -> Path:
        """Write the study and its model, which logs each point to `calls.txt` for an independent count.

        With several workers, evaluations take random times, which the model logs to `times.txt`.
        """
        delay = RANDOM_DELAY_SOURCE.format(times=str(directory / "times.txt")) if workers > 1 else ""
        (directory / "model.py").write_text(
            f"import random, sys, time\nsys.path.insert(0, {str(ROOT)!r})\n"
            f"from {self.simulator.__module__} import {self.simulator.__name__}\n"
            f"def call(x):\n"
            f"    with open({str(directory / 'calls.txt')!r}, 'a') as calls:\n"
            f"        print(*x, file=calls)\n"
            f"{delay}    return {self.simulator.__name__}(x)\n"
        )
        variables = "".join(f"x{i} = {{ range = [0, 1] }}\n" for i in range(self.dimension))
        (directory / "study.toml").write_text(
            f"seed = {seed}\n{settings}\n[variables]\n{variables}"
            f'[blackbox]\npython = "model.py:call"\ntakes = "vector"\nversion = "1"\nworkers = {workers}\n'
            f"[outputs]\n{outputs}\n"
        )
        return directory / "study.toml"


def read_record_file(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write_record_row(path: Path, name: str, row: dict[str, Any]) -> None:
    rows = (
        f"{json.dumps(key)}: {json.dumps(value)}"
        for key, value in (read_record_file(path) | {name: row}).items()
    )
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def select_cases(
    parser: argparse.ArgumentParser, suites: dict[str, tuple[list[Case], Path]]
) -> tuple[list[tuple[list[Case], Path]], argparse.Namespace]:
    """Return the cases that the command line names, with each suite's record file, and the arguments."""
    parser.add_argument("names", nargs="*", help="simulators, or cases such as frame-sway, of any suite")
    parser.add_argument("--suite", choices=suites, default="development", help="where no name is given")
    parser.add_argument("--peers", action="store_true", help="record what is missing of the peers")
    arguments = parser.parse_args()
    if not (names := set(arguments.names)):
        return [suites[arguments.suite]], arguments
    aliases = {case: {case.name, case.simulator.__name__} for cases, _ in suites.values() for case in cases}
    if unknown := names.difference(*aliases.values()):
        parser.error(
            f"no case {', '.join(sorted(unknown))}: choose from {', '.join(c.name for c in aliases)}"
        )
    selected = (([case for case in cases if names & aliases[case]], path) for cases, path in suites.values())
    return [(cases, path) for cases, path in selected if cases], arguments
