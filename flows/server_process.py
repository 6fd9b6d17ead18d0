"""The local Prefect server's process. It ends with its standard input, so it cannot outlive its parent."""

import asyncio
import gc
import os
import shutil
import socket
import sqlite3
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

from vitalfew.flows.local_server import get_server_home
from vitalfew.store.locks import hold_lock

# The parts of the API that a flow run uses. Compiling the others' routes would take most of a second.
FLOW_ROUTERS = (
    "flows",
    "flow_runs",
    "task_runs",
    "artifacts",
    "logs",
    "events",
    "csrf_token",
    "admin",
    "root",
)
# The user's other settings describe a server of their own: its database, its broker, its address.
INHERITED_SETTINGS = (
    "PREFECT_SERVER_API_AUTH_STRING",
    "PREFECT_SERVER_ANALYTICS_",
    "PREFECT_SERVER_CORS_",
    "PREFECT_SERVER_UI_SERVE_BASE",
)
DATABASE = "prefect.db"
START_LOCK = "start.lock"


def main() -> None:
    gc.disable()
    listener, is_scheduling = socket.socket(fileno=int(sys.argv[1])), sys.argv[2] == "scheduling"
    start_permitted, parent_exited = threading.Event(), threading.Event()
    home = get_server_home()
    is_persistent = _can_hold_database(home)
    if not is_persistent:
        home = Path(tempfile.mkdtemp(prefix="vitalfew-prefect-"))

    def exit_process() -> None:
        if not is_persistent:
            shutil.rmtree(home, ignore_errors=True)
        sys.stderr.flush()
        os._exit(0)

    def watch_parent() -> None:
        if not os.read(0, 1):
            exit_process()
        start_permitted.set()
        os.read(0, 1)
        parent_exited.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    _configure_prefect(home, listener.getsockname()[1], is_scheduling)

    import uvicorn
    from prefect.server import api
    from prefect.server.api import server as application

    if not is_scheduling:
        application.API_ROUTERS = tuple(getattr(api, name).router for name in FLOW_ROUTERS)
    app = application.create_app(ephemeral=not is_scheduling)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2))
    start_permitted.wait()

    async def run_server() -> None:
        # Servers that start together would race on the database's migrations.
        with hold_lock(home / START_LOCK):
            if parent_exited.is_set():
                return
            server_task = asyncio.create_task(server.serve([listener]))
            while not (server.started or server_task.done()):
                await asyncio.sleep(0.01)
        gc.freeze()
        gc.enable()
        if server.started and not parent_exited.is_set():
            print("ready", flush=True)
            os.dup2(2, 1)
            await asyncio.to_thread(parent_exited.wait)
        server.should_exit = True
        await server_task

    asyncio.run(run_server())
    exit_process()


def _can_hold_database(home: Path) -> bool:
    """Return False if `home` is read-only or lacks the locks that SQLite needs, as on some clusters."""
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        home.mkdir(mode=0o700, exist_ok=True)
        with hold_lock(home / START_LOCK), closing(sqlite3.connect(home / DATABASE)) as database:
            database.execute("pragma schema_version")
    except OSError:
        return False
    except sqlite3.Error as error:
        return error.sqlite_errorname.startswith("SQLITE_BUSY")
    return os.access(home / DATABASE, os.W_OK)


def _configure_prefect(home: Path, port: int, is_scheduling: bool) -> None:
    """Isolate the server from the user's environment, profiles and working directory, which Prefect reads."""
    for name in list(os.environ):
        if name.upper().startswith("PREFECT_") and not name.startswith(INHERITED_SETTINGS):
            del os.environ[name]
    os.chdir(home)
    settings = {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{DATABASE}",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port}",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(is_scheduling),
        # A stopping server writes the task events in its recorder's batch, and drops those queued behind it.
        # By default a batch is one event, so a busy database leaves a queue. This one never fills.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "10000",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # By default the UI is unpacked inside Prefect's installation, which may not be ours to write.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
    }
    for name, value in settings.items():
        os.environ.setdefault(name, value)


if __name__ == "__main__":
    main()
