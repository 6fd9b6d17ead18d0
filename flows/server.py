"""The Prefect server that a flow talks to: the user's, or else a local one."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import Empty

from vitalfew.flows.local_server import STOP_TIMEOUT_SECONDS, LocalServer
from vitalfew.utils.errors import RunError

HEALTH_CHECK_TIMEOUT_SECONDS = 4

_local_servers: list[LocalServer] = []
_start_lock = threading.Lock()


class ServerLostError(RunError):
    """The server stopped answering while a flow ran."""


def prestart_server() -> None:
    """Start a local server unless PREFECT_API_URL is set. Call this before importing Prefect."""
    if not os.environ.get("PREFECT_API_URL"):
        _ensure_local_server()


def _ensure_local_server() -> LocalServer:
    if not (_local_servers and _local_servers[-1].is_alive):
        _local_servers.append(LocalServer())
    return _local_servers[-1]


def get_configured_url() -> str | None:
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


@contextmanager
def connect_to_server(server: LocalServer | None = None) -> Iterator[None]:
    """Run flows against the configured server, or else against a local one."""
    import httpx
    from prefect.settings import temporary_settings

    url = get_configured_url()
    if url:
        if _local_servers and url != _local_servers[-1].api_url:
            _local_servers.pop().stop_process()
        _check_reachable(url)
    try:
        # On a copy of the settings, which `discard_pending_reports` may change.
        with temporary_settings() if url else _use_local_server(server):
            yield
    except httpx.HTTPError as error:
        raise ServerLostError(
            f"Lost the Prefect server ({_describe_http_error(error)}). Every finished call is saved, and "
            "running again resumes."
        ) from error


@contextmanager
def _use_local_server(server: LocalServer | None) -> Iterator[None]:
    from prefect.settings import temporary_settings

    with _start_lock:
        server = server or _ensure_local_server()
        server.wait_until_ready()
    for name in ("NO_PROXY", "no_proxy"):
        hosts = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        os.environ[name] = ",".join(dict.fromkeys(filter(None, [*hosts.split(","), "127.0.0.1"])))
    with temporary_settings({"api.url": server.api_url, "api.auth_string": server.password}):
        try:
            yield
        finally:
            if server.is_alive:
                flush_reports()


def flush_reports() -> None:
    """Send the logs and events still queued, since the server may stop right after. Task runs are events."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # From a thread with an event loop, as a notebook's has, `drain_all` only returns a coroutine.
    with ThreadPoolExecutor(1) as executor:
        for worker in (EventsWorker, APILogWorker):
            executor.submit(worker.drain_all, timeout=STOP_TIMEOUT_SECONDS, at_exit=True).result()


def discard_pending_reports() -> None:
    """Drop the queued events and disable retries, which would go on for minutes against a lost server."""
    from prefect.events.worker import EventsWorker
    from prefect.settings import get_current_settings

    get_current_settings().client.max_retries = 0
    for worker in list(EventsWorker._instances.values()):  # type: ignore[misc]
        with suppress(Empty):
            while worker._queue.get_nowait():
                worker._queue.task_done()


def _check_reachable(url: str) -> None:
    """Raise `RunError` unless `url` answers Prefect's own client, which has the credentials."""
    import httpx
    from prefect.client.orchestration import get_client
    from prefect.settings import temporary_settings

    error: Exception | None
    try:
        with (
            temporary_settings({"client.max_retries": 0}),
            get_client({"timeout": HEALTH_CHECK_TIMEOUT_SECONDS}, sync_client=True) as client,
        ):
            error = client.api_healthcheck()
            # A self-hosted server answers the health check without its password.
            if not error:
                client.hello()
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as request_error:
        error = request_error if _get_http_status(request_error) != 404 else None
    # A busy server is there, and the flow's client waits for it.
    if error and _get_http_status(error) != 429:
        raise RunError(
            f"Cannot reach the Prefect server at {url} ({_describe_http_error(error)}). "
            "To run on a local one, unset PREFECT_API_URL."
        )


def _get_http_status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _describe_http_error(error: Exception) -> str:
    match _get_http_status(error):
        case None:
            return str(error) or type(error).__name__
        case 401 | 403:
            return "it refuses access: check PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud"
        case 404:
            return "not found: the address usually ends in /api, or in a workspace's id for Prefect Cloud"
        case status:
            return f"it answers with status {status}"
