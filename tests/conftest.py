import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

import hypothesis
import psutil
import pytest

# Set before Prefect is imported: no telemetry, and none of the developer's own Prefect state.
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
PREFECT_HOME = tempfile.mkdtemp(prefix="vitalfew-prefect-")
os.environ |= {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_HOME": PREFECT_HOME}
os.environ["PYBAMM_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MPLBACKEND", "agg")

# A shell that starts the tests in the background ignores interrupts, which their processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parents[1]
SEEDED_EXAMPLE_COUNT = 2
UNIT_VARIABLES = "\n".join(f"x{i} = {{ range = [0, 1] }}" for i in (1, 2, 3))
# Every model that `StudyFixture` writes appends each of its calls to calls.log.
CALL_LOGGER_SOURCE = """
import functools, pathlib
def counted(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        with pathlib.Path(__file__).with_name("calls.log").open("a") as log:
            log.write(repr(kwargs or args[0].tolist()) + "\\n")
        return function(*args, **kwargs)
    return wrapper
"""


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests that are marked thorough")
    parser.addoption(
        "--examples", type=int, help="draw this many fresh examples for each case of a property test"
    )


def pytest_configure(config):
    """Property tests run whole studies, so by default they take a few seeded examples and do not shrink."""
    example_count = config.getoption("examples")
    hypothesis.settings.register_profile(
        "vitalfew",
        max_examples=example_count or SEEDED_EXAMPLE_COUNT * (4 if config.getoption("thorough") else 1),
        derandomize=not example_count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile("vitalfew")


def pytest_collection_modifyitems(config, items):
    """Of a thorough test, only its first `quick_cases` run by default, and at least one."""
    case_counts, quick, deselected = Counter(), [], []
    for item in items:
        mark = None if config.getoption("thorough") else item.get_closest_marker("thorough")
        case_counts[item.function] += 1
        is_quick = mark is None or case_counts[item.function] <= max(mark.kwargs.get("quick_cases", 1), 1)
        (quick if is_quick else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = quick


def pytest_unconfigure():
    shutil.rmtree(PREFECT_HOME, ignore_errors=True)


def wait_until(condition, timeout=120, interval=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval)
    return result


def run_in_process(path, flow="screen"):
    """The target of a process that runs a study's stages."""
    from vitalfew.workflow.config import RunConfig
    from vitalfew.workflow.execution import execute_run
    from vitalfew.workflow.runner import run_cached_stage

    execute_run(RunConfig(path, flow=flow), run_cached_stage)


def find_marked_processes(home):
    """The live processes that were started with this PREFECT_HOME."""

    def is_marked(process):
        try:
            return process.environ().get("PREFECT_HOME") == str(home)
        except psutil.Error:
            return False

    return list(filter(is_marked, psutil.process_iter()))


def declare_variables(*names):
    from vitalfew.problem.space import Space

    return Space.from_mapping(dict.fromkeys(names, (0, 1))).declarations


def needs_program(name):
    """Skip where a program is missing, except in CI, which installs them all."""
    return pytest.mark.skipif(not shutil.which(name) and not os.environ.get("CI"), reason=f"needs {name}")


class StudyFixture:
    """A directory with one study, and helpers that edit and run it."""

    def __init__(self, directory, capsys):
        self.directory, self.capsys = directory, capsys
        self.path, self.store = directory / "study.toml", directory / ".vitalfew"
        directory.mkdir(exist_ok=True)

    def write(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return self.directory / name

    def write_model(self, body="return 2 * x1 + x2", arguments="x1, x2, x3", before=""):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        self.write("model.py", f"{CALL_LOGGER_SOURCE}{before}\n@counted\ndef f({arguments}):\n{body}\n")
        return self

    def write_study(
        self, top="", variables=UNIT_VARIABLES, blackbox="", rest="", entry='python = "model.py:f"'
    ):
        self.write(
            "study.toml", f"{top}\n[variables]\n{variables}\n[blackbox]\n{entry}\n{blackbox}\n{rest}\n"
        )
        return self

    def copy_example(self, name):
        shutil.copytree(ROOT / "configs" / name, self.directory, dirs_exist_ok=True)
        return self

    def edit_file(self, name, old, new):
        text = (self.directory / name).read_text("utf-8")
        assert old in text
        (self.directory / name).write_text(text.replace(old, new), "utf-8")

    def run(self, flow="screen", store=None, **options):
        """The flow's stages in this process, without Prefect."""
        from vitalfew.workflow.config import RunConfig
        from vitalfew.workflow.execution import execute_run
        from vitalfew.workflow.runner import run_cached_stage

        return execute_run(RunConfig(self.path, store, flow, **options), run_cached_stage)

    def run_command(self, *arguments):
        """A command in this process: its exit status, standard output and standard error."""
        from vitalfew.cli import main

        self.capsys.readouterr()
        return main([str(word) for word in arguments]), *self.capsys.readouterr()

    def run_subprocess(self, *arguments, **environment):
        """A command as users run it."""
        command = [sys.executable, "-m", "vitalfew.cli", *map(str, arguments)]
        return subprocess.run(
            command,
            cwd=self.directory,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=240,
        )

    @property
    def calls(self):
        log = self.directory / "calls.log"
        return log.read_text().splitlines() if log.exists() else []

    @property
    def distinct_call_count(self):
        """The points that were called, and their stored replicates. Any call beyond these was made twice."""
        lines = [
            line
            for path in self.store.glob("calls/*/*.journal")
            for line in path.read_text().split("\n")[:-1]
        ]
        indices = [
            index for line in lines if '"replicates"' in line for index in json.loads(line[9:])["replicates"]
        ]
        return len(set(self.calls)) + sum(map(bool, indices))


@pytest.fixture
def study(tmp_path, capsys, monkeypatch):
    """The base case, y = 2 x1 + x2 with x3 unused, in the current directory."""
    fixture = StudyFixture(tmp_path / "study folder", capsys).write_model().write_study()
    monkeypatch.chdir(fixture.directory)
    return fixture
