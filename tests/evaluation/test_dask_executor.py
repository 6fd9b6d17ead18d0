"""Calls on a real Dask cluster, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from tests.conftest import needs_program, wait_until
from tests.support.evaluation import evaluate_points
from vitalfew import RunError
from vitalfew.evaluation.executors import dask_executor
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext


@pytest.fixture
def cluster(tmp_path):
    """A scheduler's address, and the processes of its two workers, each with its own directory."""
    from distributed import Client

    def start_dask_process(directory, *arguments):
        (tmp_path / directory).mkdir()
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        return subprocess.Popen(command, cwd=tmp_path / directory, stderr=subprocess.DEVNULL, env=os.environ)

    file = tmp_path / "scheduler.json"
    processes = [start_dask_process("scheduler", "scheduler", "--port", "0", "--scheduler-file", file)]
    try:
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        worker = ["worker", address, "--nthreads", "1", "--no-nanny", "--local-directory", "."]
        processes += [start_dask_process(name, *worker) for name in ("first", "second")]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_model_is_shipped_and_calls_of_lost_worker_are_repeated(study, cluster):
    address, workers = cluster
    study.write("lib/helper.py", "def weight(): return float(open('data/w.txt').read())")
    study.write("data/w.txt", "2")
    study.write(
        "model.py",
        f"""
        import os, time
        from lib.helper import weight
        def f(x1, x2, x3):
            print(os.getcwd(), file=open({str(study.directory / "calls.log")!r}, "a"), flush=True)
            time.sleep(0.05)
            return weight() * x1 + x2
        """,
    )
    study.write_study(blackbox=f"files = ['data']\nscheduler = '{address}'")
    killer = threading.Thread(target=lambda: (wait_until(lambda: len(study.calls) >= 15), workers[0].kill()))
    killer.start()
    remote = study.run()
    killer.join()
    assert remote.calls == {"new": 40, "reused": 0, "failed": 0} and len(study.calls) <= 42
    assert len(set(study.calls)) == 2 and str(study.directory) not in study.calls
    local = study.write_study(blackbox="files = ['data']")
    assert local.run().calls["new"] == 0
    assert local.run(store="local").result_document["scores"] == remote.result_document["scores"]


@needs_program("ngspice")
def test_program_runs_on_cluster_and_stops_with_run(study, cluster):
    address, workers = cluster
    variables = StageContext.from_config(RunConfig(study.copy_example("amplifier").path)).space
    points = {variable.name: variable.compute_quantiles(np.linspace(0.3, 0.7, 4)) for variable in variables}
    local = evaluate_points(study, **points)
    assert local["gain"].nunique() == 4
    shutil.rmtree(study.store)
    study.edit_file("study.toml", "workers = 2", f"scheduler = '{address}'")
    assert evaluate_points(study, **points)[["gain", "bw"]].equals(local[["gain", "bw"]])

    def find_sleep_processes():
        return [
            process
            for worker in workers
            for process in psutil.Process(worker.pid).children(True)
            if process.name() == "sleep"
        ]

    study.edit_file("study.toml", '["ngspice", "-b", "amp.cir"]', '["sleep", "600"]')
    study.edit_file("study.toml", "timeout = 30", "")
    client = subprocess.Popen([sys.executable, "-m", "vitalfew.cli", "check", "study.toml"])
    wait_until(find_sleep_processes)
    client.kill()
    client.wait()
    wait_until(lambda: not find_sleep_processes(), 30)


def test_unreachable_scheduler_raises_run_error(study, monkeypatch):
    monkeypatch.setattr(dask_executor, "SETTINGS", dask_executor.DaskSettings(connect_timeout_seconds=0.5))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        study.write_study(blackbox=f"scheduler = 'tcp://127.0.0.1:{unused.getsockname()[1]}'")
        with pytest.raises(RunError, match="Cannot reach the Dask scheduler"):
            study.run()
