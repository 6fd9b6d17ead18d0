"""Request rates, hooks, events and crashed ticks, on one real Prefect server on loopback."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from itertools import accumulate, takewhile
from uuid import uuid4

import httpx
import pytest
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Cancelling, Running

from tests.conftest import wait_until
from vitalfew.flows import cancellation as cancelling
from vitalfew.flows import screen
from vitalfew.flows.local_server import LocalServer
from vitalfew.flows.server import connect_to_server, flush_reports
from vitalfew.flows.tick_monitor import hold_tick_lock, mark_crashed_ticks
from vitalfew.tasks import backoff
from vitalfew.tasks import progress as rounds
from vitalfew.tasks.publish import get_artifact_key, publish_run
from vitalfew.utils.progress import Progress
from vitalfew.workflow.run import Run

SLEEPING_MODEL = "import time\nwhile True: time.sleep(0.1)"


@pytest.fixture(scope="module")
def server():
    server = LocalServer(scheduling=True)
    yield server
    server.stop_process()


@pytest.fixture
def client(server):
    with connect_to_server(server), get_client(sync_client=True) as client:
        yield client


def find_runs(client, **criteria):
    return client.read_flow_runs(flow_run_filter=FlowRunFilter(**criteria))


def wait_for_run(client, name, state_type):
    criteria = {"name": {"any_": [name]}, "state": {"type": {"any_": [state_type]}}}
    return wait_until(lambda: find_runs(client, **criteria), interval=0.5)[0]


def test_intervals_keep_many_studies_within_250_requests_a_minute():
    times = list(takewhile(lambda time: time < 600, accumulate(backoff.generate_intervals())))
    # A study polls its state, and updates its progress bar.
    assert 2 * sum(time < 60 for time in times) <= 16 and 2 * sum(time >= 540 for time in times) <= 8


def test_idle_flow_backs_off_and_sends_no_unchanged_progress(client, monkeypatch):
    monkeypatch.setattr(backoff, "MIN_INTERVAL_SECONDS", 0.05)
    requests, send = [], httpx.Client.send

    def record_request(self, request, **options):
        requests.append(request.method)
        return send(self, request, **options)

    @flow
    @cancelling.make_cancellable
    def wait_for_call():
        with (
            monkeypatch.context() as patch,
            rounds.PrefectProgressListener().track_progress(Progress("Screening", 10)),
        ):
            patch.setattr(httpx.Client, "send", record_request)
            subprocess.run(["sleep", "2"], check=True)

    wait_for_call()
    # The k-th poll is 0.1 * (1.5**k - 1) seconds in. Without backoff there would be 40.
    assert 1 <= requests.count("GET") <= 12 and "PATCH" not in requests


def test_cancellation_runs_the_hook_once_after_calls_have_stopped(study, client):
    states = []
    hooked = screen.with_options(on_cancellation=[lambda flow, run, state: states.append(state.name)])
    study.write_model(SLEEPING_MODEL).write_study("name = 'hooked'")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(copy_context().run, hooked, study.path, return_state=True)
        wait_until(lambda: study.calls)
        flow_run_id = wait_for_run(client, "hooked", "RUNNING").id
        client.set_flow_run_state(flow_run_id, Cancelling())
        cancelling.request_poll(flow_run_id)
    assert future.result().is_cancelled() and states == ["Cancelling"]
    assert not list(study.store.glob("scratch/*"))


def test_event_resource_has_the_exact_study_name(study, client):
    names = ["Pump_A", "pump-a", "泵", "阀"]
    run = study.write_study("budget = 12").run()
    changed = {"since": "1", "verdict_was": "reduce", "now_kept": ["a"], "no_longer_kept": []}

    @flow
    def publish_changes():
        for name in names:
            publish_run(Run(run.store, run.manifest | {"name": name, "changed": changed}))

    def read_resources():
        query = {"filter": {"event": {"name": ["vitalfew.selection.changed"]}}}
        events = client.request("POST", "/events/filter", json=query).json()["events"]
        return len(events) == len(names) and {event["resource"]["prefect.resource.id"] for event in events}

    publish_changes()
    flush_reports()
    assert wait_until(read_resources, interval=0.5) == {f"vitalfew.study.{name}" for name in names}
    assert get_artifact_key("泵") != get_artifact_key("阀")


def test_only_ticks_with_a_free_lock_are_marked_crashed(client, tmp_path):
    live, dead, cancelled = (client.create_flow_run(screen, state=Running()).id for _ in range(3))
    client.set_flow_run_state(cancelled, Cancelling())
    for flow_run_id in (dead, cancelled, uuid4()):
        with hold_tick_lock(tmp_path, flow_run_id):
            pass
    with hold_tick_lock(tmp_path, live):
        mark_crashed_ticks(client, tmp_path)
    states = [client.read_flow_run(flow_run_id).state.name for flow_run_id in (live, dead, cancelled)]
    assert states == ["Running", "Crashed", "Cancelled"]
    assert [path.name for path in tmp_path.iterdir()] == [f"{live}.lock"]


@contextmanager
def run_serve(server, target):
    command = [sys.executable, "-m", "vitalfew.cli", "serve", target, "--interval", "5"]
    settings = {"PREFECT_API_URL": server.api_url, "PREFECT_API_AUTH_STRING": server.password}
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def test_tick_is_marked_crashed_when_serve_is_killed(study, server, client):
    study.write_model(SLEEPING_MODEL).write_study("name = 'killed'")
    with run_serve(server, study.directory):
        wait_until(lambda: study.calls)
    study_run = wait_for_run(client, "killed", "CRASHED")
    tick_id = wait_until(lambda: client.read_task_run(study_run.parent_task_run_id).flow_run_id)
    wait_until(lambda: client.read_flow_run(tick_id).state.is_crashed(), interval=0.5)
