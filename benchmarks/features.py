"""Each feature through each interface, small and large: python -m benchmarks.features [NAME ...]

The black box is nearly free, so these times are vitalfew's own, in a fresh process. Python stores nothing,
starts no server and confirms no verdict.
"""

import os
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.timing import VITALFEW_COMMAND, measure_process, print_table

SIZES = (6, 60)
MODEL = """
import numpy as np
def f(x):
    sizes = np.loadtxt("sizes.txt")
    return {"y": sizes @ (x - 0.3) ** 2 + x[0] * x[1], "g": x[:5].sum() - np.sin(x[1])}
"""
PREAMBLE = """
import tomllib, model, vitalfew
study = tomllib.load(open("study.toml", "rb"))
call = lambda points: [model.f(x) for x in points.to_numpy()]
"""
SCREENING = """
design = vitalfew.sample(study["variables"], study["budget"], require=study.get("require", ()))
vitalfew.assess(design, call(design.points)).selection
"""
OPTIMIZING = """
optimizer = vitalfew.Optimizer(study["variables"], **study["optimize"])
while len(points := optimizer.ask()):
    optimizer.tell(points, call(points))
optimizer.best
"""


class Feature(NamedTuple):
    top_level_keys: str = "budget = {calls}"
    goal: str = ""
    # Whether the store first gets the calls of a study with wider ranges.
    has_stored_calls: bool = False


FEATURES = {
    "rounds": Feature(),
    "rules": Feature("budget = {calls}\nrequire = ['sum(x) <= {size} / 4', 'x[0] <= x[1]']"),
    "reuse": Feature(has_stored_calls=True),
    "optimizing": Feature("", "[optimize]\nminimize = 'y'\nconstraints = ['g >= 2']\ntotal = {calls}"),
    "front": Feature("", "[optimize]\nminimize = 'y'\nmaximize = 'g'\ntotal = {calls}"),
}


def write_study(feature: Feature, size: int, first_upper: float = 1.0) -> int:
    call_count, uppers = 30 + 2 * size, [first_upper] + [1.0] * (size - 1)
    Path("model.py").write_text(MODEL)
    Path("sizes.txt").write_text(" ".join(str(1 / (1 + i) ** 2) for i in range(size)))
    text = (
        f"{feature.top_level_keys}\n[variables]\nx.range = [0, {uppers}]\n[blackbox]\npython = 'model.py:f'\n"
    )
    Path("study.toml").write_text((text + feature.goal).format(calls=call_count, size=size))
    return call_count


def measure_feature(name: str, size: int) -> list[object]:
    feature, python = FEATURES[name], (sys.executable, "-c")
    flow, command = ("optimize", "optimize") if feature.goal else ("screen", "run")
    shutil.rmtree("before", ignore_errors=True)
    Path("before").mkdir()
    if feature.has_stored_calls:
        write_study(feature, size, first_upper=4 / 3)
        measure_process(*VITALFEW_COMMAND, "run", ".", "--store", "before")
    call_count = write_study(feature, size)

    def time_command(*command_line: object) -> str:
        shutil.rmtree(".vitalfew", ignore_errors=True)
        shutil.copytree("before", ".vitalfew")
        return f"{measure_process(*command_line)[0]:.1f} s"

    script = PREAMBLE + (OPTIMIZING if feature.goal else SCREENING)
    return [
        name,
        f"{size}, {call_count}",
        "" if feature.has_stored_calls else time_command(*python, script),
        time_command(*VITALFEW_COMMAND, command, "."),
        time_command(*python, f"from vitalfew.flows import {flow}; {flow}('.')"),
    ]


if __name__ == "__main__":
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ.pop("PREFECT_API_URL", None)
        rows = (measure_feature(name, size) for name in sys.argv[1:] or FEATURES for size in SIZES)
        print_table(("Feature", "Variables, calls", "Python", "Command", "Flow"), rows)
