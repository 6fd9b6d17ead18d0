"""Runs that are killed, interrupted, short of disk, or started twice."""

import multiprocessing
import os
import random
import resource
import signal
import time

import psutil
import pytest

import vitalfew
from tests.conftest import wait_until
from vitalfew.store.journal import Journal
from vitalfew.store.store import Store

SOLVER_SCRIPT = """
echo "$2 $3 $4" >> "$1"
sleep 0.01
awk "BEGIN { printf \\"y = %.17g\\", 2 * $2 + $3 }"
"""


@pytest.fixture
def program(study):
    study.write("solve.sh", SOLVER_SCRIPT)
    log_path = study.directory / "calls.log"
    entry = f"command = ['sh', 'solve.sh', '{log_path}', '{{{{x1}}}}', '{{{{x2}}}}', '{{{{x3}}}}']"
    return study.write_study(
        "budget = 100", entry=entry, blackbox="workers = 2", rest="[outputs]\ny = { regex = 'y = (.*)' }"
    )


def run_study(path, file_limit=None):
    from vitalfew import RunError
    from vitalfew.workflow.config import RunConfig
    from vitalfew.workflow.execution import execute_run
    from vitalfew.workflow.runner import run_cached_stage

    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    try:
        execute_run(RunConfig(path), run_cached_stage)
    except KeyboardInterrupt, OSError, RunError:
        os._exit(1)


def start_run(study, **options):
    """Start the stages in a process that is forked from one with the libraries loaded."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "vitalfew.workflow.stages.optimization",
            "vitalfew.workflow.stages.screening_report",
            "scipy.stats",
            "pytest",
        ]
    )
    process = context.Process(target=run_study, args=(study.path,), kwargs=options)
    process.start()
    return process


def read_saved_points(study):
    """Return the points in the store's journals, in the form in which the program logs them."""
    points = set()
    for directory in study.store.glob("calls/*"):
        journal = Journal(Store(study.store), directory.name)
        journal.load_new_records()
        points |= {" ".join(map(repr, key[:-1])) for key in journal.get_latest(["x1", "x2", "x3"])}
    return points


def find_leftover_processes(study):
    processes = psutil.process_iter(["cmdline"])
    return [
        process for process in processes if str(study.directory) in " ".join(process.info["cmdline"] or ())
    ]


@pytest.mark.parametrize("kill_count", [5, 20])
@pytest.mark.thorough
def test_killed_runs_lose_and_repeat_no_evaluation(program, kill_count):
    rng = random.Random(1)
    for kill in range(kill_count):
        finished, before = read_saved_points(program), len(program.calls)
        process = start_run(program)
        # Most kills land among the calls; some before them, and some in the later stages.
        target = before + rng.randint(0, 12)
        wait_until(
            lambda target=target, process=process: (
                len(program.calls) >= target
                or len(read_saved_points(program)) >= 90
                or not process.is_alive()
            )
        )
        time.sleep(rng.uniform(0, 0.02 if len(finished) < 90 else 0.4))
        if process.is_alive():
            os.kill(process.pid, signal.SIGINT if kill % 5 == 4 else signal.SIGKILL)
        process.join()
        wait_until(lambda: not find_leftover_processes(program), 20)
        new_calls = program.calls[before:]
        # Two check calls, and the confirmation's replicate.
        assert len(finished & set(new_calls)) <= 3 and finished <= read_saved_points(program)
        assert len(set(new_calls) - read_saved_points(program)) <= 2
    resumed, uninterrupted = program.run(), program.run(store="unbroken")
    assert resumed.result_document["scores"] == uninterrupted.result_document["scores"]
    assert "interrupted" in set(vitalfew.history(program.store)["status"])


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killed_run_leaves_no_simulator_process(program, signal_number):
    program.write("solve.sh", 'echo started >> "$1"\nsetsid sh -c "sleep 600; echo \'$1\'" &\nsleep 600')
    process = start_run(program)
    wait_until(lambda: len(program.calls) == 2)
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, signal_number)
    process.join()
    wait_until(lambda: not find_leftover_processes(program), 20)
    wait_until(
        lambda: not any(process.is_running() and process.status() != "zombie" for process in descendants), 20
    )


def test_concurrent_runs_evaluate_each_point_once(program):
    processes = [start_run(program) for _ in range(2)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert len(program.calls) == program.distinct_call_count == 100


def test_evaluation_ending_on_full_disk_is_saved(program, monkeypatch):
    from vitalfew import RunError

    real_fsync = os.fsync

    def fsync_on_full_disk(descriptor):
        if len(program.calls) >= 30 and list(program.store.glob("calls/*/reserve")):
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 20)
            raise OSError(28, "No space left on device")
        real_fsync(descriptor)

    with monkeypatch.context() as patched, pytest.raises(RunError, match="is full"):
        patched.setattr(os, "fsync", fsync_on_full_disk)
        program.run()
    assert read_saved_points(program) == set(program.calls)
    check_count = program.run().calls.get("checks", 0)
    assert len(program.calls) == program.distinct_call_count == 100 + check_count


def test_run_without_disk_space_evaluates_nothing(program):
    process = start_run(program, file_limit=100_000)
    process.join()
    assert process.exitcode == 1 and not program.calls
    assert program.run().calls["new"] == 100
