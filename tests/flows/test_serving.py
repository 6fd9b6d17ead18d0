"""`vitalfew serve` on its own real Prefect server, on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.conftest import StudyFixture, find_marked_processes, wait_until
from vitalfew import InputError


class ServeClient:
    def __init__(self, details, directory):
        self.details, self.directory, self.ui = details, directory, details["ui"]
        self.password = Path(details["password_file"]).read_text()
        self.api = httpx.Client(base_url=details["api"], auth=tuple(self.password.split(":")), timeout=60)

    def send_request(self, method, path, **body):
        # Prefect answers 503 while its database is busy, and its own clients then ask again.
        while (response := self.api.request(method, path, json=body)).status_code == 503:
            time.sleep(0.2)
        return response.raise_for_status().json()

    def query_records(self, resource, **query):
        return self.send_request("POST", f"/{resource}/filter", **query)

    def find_runs(self, name, state):
        return self.query_records(
            "flow_runs", flow_runs={"name": {"any_": [name]}, "state": {"type": {"any_": [state]}}}
        )

    def wait_for_runs(self, name, state):
        return wait_until(lambda: self.find_runs(name, state), 240, interval=0.5)

    def request_tick(self, **parameters):
        """Ask for a tick as the UI's "Custom run" does, and return its id."""
        (deployment,) = self.query_records("deployments")
        request = {"parameters": parameters, "state": {"type": "SCHEDULED"}}
        return self.send_request("POST", f"/deployments/{deployment['id']}/create_flow_run", **request)["id"]

    def wait_for_final_state(self, run):
        def get_final_state():
            state = self.send_request("GET", f"/flow_runs/{run}")["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED") and state

        return wait_until(get_final_state, 240, interval=0.5)

    def cancel_run(self, run):
        self.send_request("POST", f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})


@contextmanager
def run_serve(directory, *schedule):
    home, log = directory.with_name("home"), directory.with_name("serve.log")
    command = [sys.executable, "-m", "vitalfew.cli", "serve", directory, *schedule, "--port", "0", "--json"]
    with log.open("w") as errors:
        environment = os.environ | {"PREFECT_HOME": str(home)}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment)
    try:
        printed = "".join(iter(lambda: process.stdout.readline() or "}\n", "}\n")) + "}"
        server = ServeClient(json.loads(printed), directory)
        with server.api:
            yield server
    finally:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=90)
    wait_until(lambda: not find_marked_processes(home), 30)
    assert process.returncode == 0 and not Path(server.details["password_file"]).exists()
    assert server.password not in printed + log.read_text()


@pytest.mark.parametrize("schedule", [["--cron", "every day"], ["--interval", "-5"], ["--interval", "inf"]])
def test_invalid_schedule_is_rejected(study, schedule):
    status, _, error = study.run_command("serve", ".", *schedule)
    assert status == 2 and "schedule is not valid" in error


@pytest.mark.parametrize("option", [["--port", "70000"], ["--limit", "0"]])
def test_invalid_port_or_limit_is_rejected(study, option):
    status, _, error = study.run_command("serve", ".", "--interval", "60", *option)
    assert status == 2 and option[1] in error


def test_served_directory_is_screened_on_schedule(study, tmp_path, capsys):
    directory = tmp_path / "served"
    directory.mkdir()
    (directory / "broken.toml").write_text("[variables\n")
    with run_serve(directory, "--interval", "5") as server:
        ui, query_records = server.ui, server.query_records
        assert ui.startswith("http://127.0.0.1:") and "<html" in httpx.get(ui, follow_redirects=True).text

        added_study = (
            StudyFixture(tmp_path / "dropped", capsys).write_model().write_study("name = 'My <b>study</b>'")
        )
        added_study.directory = added_study.directory.rename(directory / "dropped")
        server.wait_for_runs("My <b>study</b>", "COMPLETED")
        artifacts = {item["key"]: item["data"] for item in query_records("artifacts")}
        assert "Reduce" in artifacts["my-b-study-b-verdict"] and "x1" in artifacts["my-b-study-b-scores"]

        added_study.write_study("name = 'My <b>study</b>'", rest="[selection]\nkeep = ['x3']")
        query = {"filter": {"event": {"name": ["vitalfew.selection.changed"]}}}
        (event,) = wait_until(lambda: query_records("events", **query)["events"], 240, interval=1)
        assert event["payload"]["now_kept"] == ["x3"] and len(added_study.calls) == 40
        wait_until(
            lambda: (
                {"design", "scores"}
                <= {t["name"] for t in query_records("task_runs") if t["state_name"] == "Cached"}
            ),
            interval=1,
        )

        # A run that is configured with the server's URL uses it, given its password.
        refused = study.run_subprocess("run", ".", PREFECT_API_URL=f"{ui}/api")
        assert refused.returncode == 1 and "PREFECT_API_AUTH_STRING" in refused.stderr and not study.calls
        authorized = study.run_subprocess(
            "run", ".", PREFECT_API_URL=f"{ui}/api", PREFECT_API_AUTH_STRING=server.password
        )
        assert authorized.returncode == 0 and server.find_runs("study folder", "COMPLETED")
        assert len(server.find_runs("My <b>study</b>", "COMPLETED")) == 2

        # Rounds show as they run, with their progress and logs.
        study.write_study(rest="[optimize]\nminimize = 'y'\nbudget = 4")
        study.run_subprocess(
            "optimize", ".", PREFECT_API_URL=f"{ui}/api", PREFECT_API_AUTH_STRING=server.password
        )
        wait_until(
            lambda: "Optimizing, round 2" in {task["name"] for task in query_records("task_runs")}, interval=1
        )
        bars = {
            item["description"]: item["data"]
            for item in query_records("artifacts")
            if item["type"] == "progress"
        }
        assert bars["Screening: 36/36 calls done, 0 failed"] == 100
        assert "Confirming, round 1: 4 points." in {item["message"] for item in query_records("logs")}
        assert any("broken.toml" in (run["state"]["message"] or "") for run in query_records("flow_runs"))


def test_serve_restricts_access_and_isolates_hung_study(study, tmp_path, capsys):
    directory = tmp_path / "served"
    directory.mkdir()
    hanging_body = "import os, time\npathlib.Path('pid').write_text(str(os.getpid()))\ntime.sleep(900)"
    hung_study = StudyFixture(directory / "a hung", capsys).write_model(hanging_body).write_study()
    healthy_study = StudyFixture(directory / "sound", capsys).write_model().write_study()

    def is_calling():
        return int((hung_study.directory / "pid").read_text()) in [
            item.pid for item in find_marked_processes(home)
        ]

    home = tmp_path / "home"
    with run_serve(directory, "--cron", "0 0 29 2 *") as server:
        assert httpx.post(f"{server.ui}/api/deployments/filter", json={}).status_code == 401
        assert Path(server.details["password_file"]).stat().st_mode & 0o077 == 0
        elsewhere = server.wait_for_final_state(server.request_tick(target=str(study.directory)))
        assert elsewhere["type"] == "FAILED" and "is outside" in elsewhere["message"]
        assert not study.calls and not study.store.exists()

        first_tick_id = server.request_tick()
        server.wait_for_runs("sound", "COMPLETED")
        wait_until(lambda: hung_study.calls)
        assert "running: " in server.wait_for_final_state(server.request_tick())["message"]
        assert len(healthy_study.calls) == 40 and len(hung_study.calls) == 1 and is_calling()

        (run,) = server.find_runs("a hung", "RUNNING")
        server.cancel_run(run["id"])
        assert server.wait_for_final_state(run["id"])["type"] == "CANCELLED" and not is_calling()
        assert f"cancelled: {hung_study.path}" in server.wait_for_final_state(first_tick_id)["message"]
        assert (
            f"cancelled: {hung_study.path}" in server.wait_for_final_state(server.request_tick())["message"]
            and len(hung_study.calls) == 1
        )

        # An edit starts it again, and cancelling its tick stops it too.
        (hung_study.directory / "pid").unlink()
        hung_study.write_study("seed = 7")
        tick_id = server.request_tick(target="a hung")
        wait_until(lambda: (hung_study.directory / "pid").exists(), 240)
        server.cancel_run(tick_id)
        assert server.wait_for_final_state(tick_id)["type"] == "CANCELLED" and not is_calling()
        assert len(server.find_runs("a hung", "CANCELLED")) == 2

        # A model that was fixed before its hung run was cancelled is screened.
        (hung_study.directory / "pid").unlink()
        tick_id = server.request_tick()
        wait_until(lambda: (hung_study.directory / "pid").exists(), 240)
        hung_study.write_model()
        server.cancel_run(server.find_runs("a hung", "RUNNING")[0]["id"])
        server.wait_for_final_state(tick_id)
        assert server.wait_for_final_state(server.request_tick())["message"] == "1 screened, 1 unchanged"


def test_tick_may_only_narrow_served_target(tmp_path):
    from vitalfew.flows.serving import validate_requested_parameters

    directory = tmp_path / "served"
    directory.mkdir()
    (directory / "link").symlink_to(tmp_path)
    parameters = {"target": str(directory), "store": None, "limit": None}
    assert (
        validate_requested_parameters({}, parameters)
        == validate_requested_parameters(parameters, parameters)
        == parameters
    )
    assert validate_requested_parameters({"target": "a/../b"}, parameters) == parameters | {
        "target": str(directory / "b")
    }
    for target in ("..", f"{directory}-2", f"{directory}/../other", "link", str(tmp_path), None, {}, "a\0"):
        with pytest.raises(InputError, match="is outside"):
            validate_requested_parameters({"target": target}, parameters)
    for other in ({"store": str(tmp_path)}, {"limit": 99}, {"study": "a"}):
        with pytest.raises(InputError, match="cannot change"):
            validate_requested_parameters(other, parameters)
