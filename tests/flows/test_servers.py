"""Our Prefect server beside the user's own, and the check of a configured one against a local mock."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import httpx
import pytest

from tests.conftest import wait_until
from vitalfew import RunError
from vitalfew.flows.local_server import LocalServer, get_server_home
from vitalfew.flows.server import connect_to_server


def test_flows_leave_user_database_unchanged(study, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    with closing(sqlite3.connect(home / "prefect.db")) as database:
        database.execute("create table theirs (flow)")
    url = f"sqlite+aiosqlite:///{home}/prefect.db"
    (home / "profiles.toml").write_text(
        f'active = "a"\n[profiles.a]\nPREFECT_API_DATABASE_CONNECTION_URL = "{url}"'
    )
    study.write("prefect.toml", f'[server.database]\nconnection_url = "{url}"')
    before = {path: path.read_bytes() for path in home.iterdir()}
    script = """if True:
        import asyncio, pathlib
        from vitalfew.flows import screen
        async def cell():  # A notebook runs its cells inside an event loop.
            return screen(pathlib.Path("study.toml"))
        assert asyncio.run(cell()).selection.keep == ["x1", "x2"]
        assert screen.with_options(name="mine")("study.toml").calls["new"] == 0
        seen = []
        hooked = screen.with_options(name="hooked", on_completion=[lambda **given: seen.append(given)])
        assert hooked("study.toml").calls["new"] == 0 and seen
    """
    settings = {"PREFECT_HOME": str(home), "PREFECT_SERVER_DATABASE_CONNECTION_URL": url}
    settings["PREFECT_SERVER_API_BASE_PATH"] = "/theirs"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | settings
    )
    assert process.returncode == 0 and "never awaited" not in process.stderr, process.stderr
    assert {path: path.read_bytes() for path in home.iterdir() if path.is_file()} == before
    (database_path,) = home.glob("vitalfew/*/prefect.db")
    assert database_path.parent.stat().st_mode & 0o077 == 0
    with closing(sqlite3.connect(database_path)) as database:
        flows = {name for (name,) in database.execute("select name from flow")}
        states = {state for (state,) in database.execute("select state_type from task_run")}
    assert flows == {"vitalfew-screen", "hooked"} and states == {"COMPLETED"}


def test_server_stores_every_task_event_before_stopping(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    events = [
        {
            "id": str(uuid4()),
            "occurred": "2027-01-01T00:00:00Z",
            "event": "prefect.task-run.Completed",
            "resource": {
                "prefect.resource.id": f"prefect.task-run.{uuid4()}",
                "prefect.orchestration": "client",
            },
            "payload": {
                "validated_state": {"type": "COMPLETED", "name": "Completed"},
                "task_run": {"name": "round", "task_key": "round", "dynamic_key": str(number)},
            },
        }
        for number in range(300)
    ]
    server = LocalServer()
    server.wait_until_ready()
    login = tuple(server.password.split(":"))
    httpx.post(f"{server.api_url}/events", json=events, auth=login, trust_env=False).raise_for_status()
    server.stop_process()
    with closing(sqlite3.connect(get_server_home() / "prefect.db")) as database:
        assert database.execute("select state_type from task_run").fetchall() == [("COMPLETED",)] * 300


def test_server_uses_temporary_home_if_database_is_unusable(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    get_server_home().mkdir(parents=True)
    (get_server_home() / "prefect.db").write_text("cut short by a power cut" * 10)
    server = LocalServer()
    try:
        server.wait_until_ready()
        assert list(scratch.glob("*/prefect.db"))
    finally:
        server.stop_process()
    assert not list(scratch.iterdir())


def test_run_returns_result_after_losing_server(study):
    study.write_model(
        "import time\nwhile not pathlib.Path('go').exists(): time.sleep(0.05)\nreturn 2 * x1 + x2"
    )
    server = LocalServer()
    settings = {"PREFECT_API_URL": server.api_url, "PREFECT_API_AUTH_STRING": server.password}
    with ThreadPoolExecutor(1) as executor:
        try:
            server.wait_until_ready()
            future = executor.submit(
                study.run_subprocess, "run", ".", "--json", PREFECT_CLIENT_MAX_RETRIES="1", **settings
            )
            wait_until(lambda: study.calls)
        finally:
            server.stop_process()
            study.write("go", "")
    process = future.result()
    assert process.returncode == 0 and json.loads(process.stdout)["keep"] == ["x1", "x2"]
    assert "server was lost" in process.stderr and "Traceback" not in process.stderr


@pytest.fixture
def cloud():
    """A local mock that, like Prefect Cloud, requires a bearer key on every route."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_authorized = (
                self.headers["Authorization"] == "Bearer pnu_key" and self.headers["X-Proxy"] == "yes"
            )
            is_known_path = self.path.startswith("/api/accounts/a/workspaces/w/")
            self.send_response((200 if is_known_path else 404) if is_authorized else 401)
            self.end_headers()
            self.wfile.write(json.dumps(True).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/api"
        server.shutdown()


def test_prefect_cloud_is_checked_with_its_key(cloud):
    from prefect.settings import temporary_settings

    def connect_to_workspace(workspace, key):
        settings = {"cloud.api_url": cloud, "api.url": f"{cloud}/accounts/a/workspaces/{workspace}"}
        settings |= {"api.key": key, "client.custom_headers": {"X-Proxy": "yes"}}
        with temporary_settings(settings), connect_to_server():
            return "connected"

    assert connect_to_workspace("w", "pnu_key") == "connected"
    with pytest.raises(RunError, match="PREFECT_API_KEY") as refusal:
        connect_to_workspace("w", "pnu_expired")
    assert "pnu_" not in str(refusal.value)
    with pytest.raises(RunError, match="workspace"):
        connect_to_workspace("mistyped", "pnu_key")
