"""The flows and commands on real Prefect servers, all on loopback."""

import json
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil
import pytest

from tests.conftest import StudyFixture, find_marked_processes, wait_until

# Loaded into every Python process of a run: logs any address that is not this machine's.
SOCKET_AUDIT_SOURCE = """
import os, sys
def watch(event, arguments):
    address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": [arguments]}.get(event, [None])[0]
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", b"127.0.0.1", "localhost"):
        open(os.environ["OUTSIDE_LOG"], "a").write(repr(address))
        raise OSError("not on this machine")
sys.addaudithook(watch)
"""


@pytest.mark.thorough
@pytest.mark.parametrize("other_studies", [[], ["second", "third"]], ids=["two runs", "four runs"])
def test_concurrent_first_runs_need_no_setup_and_leave_no_process(
    study, tmp_path, capsys, monkeypatch, other_studies
):
    for name in ("DO_NOT_TRACK", "PREFECT_SERVER_ANALYTICS_ENABLED", "CI"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "sitecustomize.py").write_text(SOCKET_AUDIT_SOURCE)
    home, outside_log = tmp_path / "home", tmp_path / "outside.log"
    environment = {"PREFECT_HOME": str(home), "PYTHONPATH": str(tmp_path), "OUTSIDE_LOG": str(outside_log)}
    others = [StudyFixture(tmp_path / name, capsys).write_model().write_study() for name in other_studies]
    with ThreadPoolExecutor(4) as threads:
        jobs = [
            threads.submit(item.run_subprocess, "run", "study.toml", "--json", **environment)
            for item in [study, study, *others]
        ]
    for process in (job.result() for job in jobs):
        assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
        assert json.loads(process.stdout)["keep"] == ["x1", "x2"]
    assert len(study.calls) == 40 and not outside_log.exists() and not find_marked_processes(home)
    (database_path,) = home.glob("vitalfew/*/prefect.db")
    with closing(sqlite3.connect(database_path)) as database:
        states = [name for (name,) in database.execute("select state_type from task_run")]
    assert states == ["COMPLETED"] * len(jobs) * 11


def have_all_exited(processes):
    return not any(process.is_running() and process.status() != "zombie" for process in processes)


def test_expected_error_has_no_traceback_and_killed_run_leaves_no_server(study, tmp_path):
    process = study.write_model("raise ValueError('no licence')").run_subprocess("run", "study.toml")
    assert (
        (process.returncode, process.stdout) == (1, "")
        and "no licence" in process.stderr
        and "Traceback" not in process.stderr
    )
    study.write_model("import time\ntime.sleep(600)")
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        before = len(study.calls)
        run = subprocess.Popen(
            [sys.executable, "-m", "vitalfew.cli", "run", "."], stderr=subprocess.PIPE, text=True
        )
        wait_until(lambda: len(study.calls) > before)  # noqa: B023
        descendants = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal_number)
        assert "Traceback" not in run.communicate()[1]
        wait_until(partial(have_all_exited, descendants), 30)


def test_unreachable_server_is_reported_before_any_call(study):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/api"
        process = study.run_subprocess("run", "study.toml", PREFECT_API_URL=url)
    assert (
        process.returncode == 1
        and url in process.stderr
        and "Traceback" not in process.stderr
        and not study.calls
    )


def test_flows_run_from_python(study):
    script = """if True:
        import sys, vitalfew
        design = vitalfew.sample({"a": (0, 1), "b": (2, 5)})
        vitalfew.score(design, design.points["a"])
        assert "prefect" not in sys.modules
        from vitalfew.flows import optimize, screen
        import prefect
        assert isinstance(screen, prefect.Flow)
        run = screen("study.toml")
        assert run.selection.keep == run.reduced_problem().names == ["x1", "x2"]
        assert screen("study.toml").calls["new"] == 0
        assert optimize("study.toml").best["outputs"]["y"] < 1e-6
    """
    study.write_study(rest="[optimize]\nminimize = 'y'\nbudget = 5")
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
