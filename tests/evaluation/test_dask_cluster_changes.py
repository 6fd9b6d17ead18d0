"""Real Dask clusters on loopback that scale, lose workers, lose their scheduler, or require TLS."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import dask
import pytest
from distributed import Client, LocalCluster, Security

from tests.conftest import wait_until
from tests.support.evaluation import evaluate_points
from vitalfew import InputError, RunError
from vitalfew.evaluation.executors import dask_executor

LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}


@contextmanager
def start_local_cluster(tmp_path, **options):
    # A nanny writes its settings into the environment of the process that starts it.
    with (
        patch.dict(os.environ),
        LocalCluster(local_directory=str(tmp_path), silence_logs=50, **LOOPBACK, **options) as cluster,
    ):
        yield cluster


def write_remote_model(study, body):
    """Write a model that logs each call in the study's directory, with its Dask worker's process id."""
    log = str(study.directory / "calls.log")
    log_statement = f"    print(os.getppid(), x1, file=open({log!r}, 'a'), flush=True)"
    lines = ["import os, time", f"LOG = {log!r}", "def f(x1, x2, x3):", log_statement]
    study.write("model.py", "\n".join([*lines, *(f"    {line}" for line in body), "    return 2 * x1 + x2"]))


def get_worker_ids(study):
    return {line.split()[0] for line in study.calls}


def test_adaptive_cluster_scales_from_zero_without_thread_limits(study, tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    body = [
        "assert not [name for name in os.environ if name.endswith('_NUM_THREADS')]",
        # Calls are slow until three workers have each begun one.
        "deadline = time.time() + 100",
        "while len({line.split()[0] for line in open(LOG)}) < 3 and time.time() < deadline: time.sleep(0.1)",
    ]
    write_remote_model(study, body)
    with start_local_cluster(tmp_path, n_workers=0, threads_per_worker=1) as cluster:
        cluster.adapt(minimum=0, maximum=3)
        run = study.write_study(blackbox=f"scheduler = '{cluster.scheduler_address}'").run()
        wait_until(lambda: not cluster.scheduler.tasks and not cluster.scheduler.workers)
    assert len(get_worker_ids(study)) == 3
    assert run.calls == {"new": len(study.calls), "reused": 0, "failed": 0}


def test_point_that_kills_its_worker_fails_alone(study, tmp_path):
    body = [
        "tenth = [line.split()[1] for line in open(LOG)][9:10]",
        "if tenth == [repr(x1)]: os.kill(os.getppid(), 9)",
        "time.sleep(0.05)",
    ]
    write_remote_model(study, body)
    with start_local_cluster(tmp_path, n_workers=1, threads_per_worker=2) as cluster:
        run = study.write_study(blackbox=f"scheduler = '{cluster.scheduler_address}'").run()
    rows = run.table("evaluations")
    (failed,) = rows[rows["y"].isna()].to_dict("records")
    fatal_value = study.calls[9].split()[1]
    assert repr(failed["x1"]) == fatal_value and "worker died 4 times" in str(failed)
    assert Counter(line.split()[1] for line in study.calls)[fatal_value] == 4
    assert run.selection.keep == ["x1", "x2"] and run.calls["failed"] == 1


def test_lost_workers_are_reported_and_lost_scheduler_keeps_calls(study, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(dask_executor, "log_message", messages.append)
    monkeypatch.setattr(dask_executor, "SETTINGS", dask_executor.DaskSettings(connect_timeout_seconds=3))
    write_remote_model(study, ["if len(open(LOG).readlines()) == 6: time.sleep(600)"])
    with start_local_cluster(tmp_path, n_workers=1, threads_per_worker=1) as cluster:

        def shut_down_cluster():
            wait_until(lambda: len(study.calls) == 6)
            cluster.scale(0)
            wait_until(lambda: messages)
            cluster.close()

        operator = threading.Thread(target=shut_down_cluster)
        operator.start()
        with pytest.raises(RunError, match="Lost the Dask scheduler"):
            study.write_study(blackbox=f"scheduler = '{cluster.scheduler_address}'").run()
        operator.join()
    assert "All workers have left" in messages[0]
    assert study.write_study().run().calls["reused"] == 5


def test_tls_connects_with_certificates_and_asks_for_them_without(study, tmp_path):
    security = Security.temporary()
    files = {"ca-file": security.tls_ca_file, "client.cert": security.tls_client_cert}
    files["client.key"] = security.tls_client_key
    settings = {f"distributed.comm.tls.{name}": str(study.write(name, text)) for name, text in files.items()}
    with start_local_cluster(tmp_path, n_workers=1, threads_per_worker=1, security=security) as cluster:
        assert cluster.scheduler_address.startswith("tls://")
        study.write_study(blackbox=f"scheduler = '{cluster.scheduler_address}'")
        with pytest.raises(InputError, match="TLS__CA_FILE"):
            study.run()
        with dask.config.set(settings):
            assert study.run().selection.keep == ["x1", "x2"]


@pytest.fixture
def threaded_cluster(study, tmp_path, monkeypatch):
    """Two workers in this process, a client, and a study that uses them."""
    monkeypatch.setattr(dask_executor, "SETTINGS", dask_executor.DaskSettings(start_timeout_seconds=0.1))
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "protocol": "tcp://"}
    with start_local_cluster(tmp_path, **options) as cluster, Client(cluster, set_as_default=False) as client:
        study.write_study(blackbox=f"scheduler = '{cluster.scheduler_address}'")
        yield cluster, client


def set_paused(worker, is_paused):
    """Through Dask's memory monitor, by moving its threshold."""
    worker.memory_manager.memory_pause_fraction = 1e-9 if is_paused else 1e9
    wait_until(lambda: (worker.status.name == "paused") == is_paused)


def evaluate_in_thread(study, count):
    executor = ThreadPoolExecutor(1)
    future = executor.submit(evaluate_points, study, x1=[i / 10 for i in range(count)], x2=0.0, x3=0.0)
    executor.shutdown(wait=False)
    return future


@pytest.mark.parametrize("pauses", [True, False], ids=["paused", "busy for another client"])
def test_unstarted_call_moves_to_another_worker(study, threaded_cluster, pauses):
    cluster, client = threaded_cluster
    worker, gate = cluster.workers[0], study.directory / "gate"
    write_remote_model(study, [f"while {pauses} and not os.path.exists({str(gate)!r}): time.sleep(0.02)"])
    blocker = client.submit(wait_until, gate.exists, workers=[worker.address])
    try:
        wait_until(lambda: worker.state.executing_count)
        future = evaluate_in_thread(study, 4)
        if pauses:
            wait_until(lambda: worker.state.ready)
            set_paused(worker, True)
            gate.touch()
        table = future.result(60)
    finally:
        gate.touch()
    assert blocker.result() and table["y"].tolist() == [0, 0.2, 0.4, 0.6] and len(study.calls) == 4


def test_running_call_stays_on_its_paused_worker(study, threaded_cluster):
    cluster, _ = threaded_cluster
    write_remote_model(study, ["if x1 == 0: time.sleep(3)"])
    future = evaluate_in_thread(study, 2)
    wait_until(lambda: len(study.calls) == 2)
    workers = cluster.workers.values()
    wait_until(lambda: sum(worker.state.executing_count for worker in workers) == 1)
    set_paused(max(workers, key=lambda worker: worker.state.executing_count), True)
    assert future.result(60)["y"].tolist() == [0, 0.2] and len(study.calls) == 2


def test_run_reports_that_every_worker_is_paused_and_then_resumes(study, threaded_cluster, monkeypatch):
    cluster, _ = threaded_cluster
    messages = []
    monkeypatch.setattr(dask_executor, "log_message", messages.append)
    for worker in cluster.workers.values():
        set_paused(worker, True)
    future = evaluate_in_thread(study, 3)
    wait_until(lambda: messages)
    set_paused(cluster.workers[1], False)
    assert future.result(60)["y"].tolist() == [0, 0.2, 0.4]
    assert len(messages) == 1 and "is paused" in messages[0]
