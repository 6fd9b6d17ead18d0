"""A private Prefect server, on loopback and behind a password, that lives as long as this process."""

import atexit
import os
import socket
import subprocess
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from secrets import token_hex

from vitalfew.utils.errors import InputError, RunError
from vitalfew.utils.posix import start_process_group

STOP_TIMEOUT_SECONDS = 20


def get_server_home() -> Path:
    """Return the private database's directory. The user's is avoided, since a newer Prefect migrates it.

    There is one for each Prefect version, for the same reason, and for each host, since hosts cannot share
    SQLite's write-ahead log.
    """
    prefect_home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser().absolute()
    return prefect_home / "vitalfew" / f"{socket.gethostname()}-{version('prefect')}"


def wait_or_kill(process: subprocess.Popen[bytes], timeout: float) -> int:
    """Return the exit code of `process`, after killing it if it does not end within `timeout` seconds."""
    with suppress(subprocess.TimeoutExpired):
        return process.wait(timeout)
    process.kill()
    return process.wait()


class LocalServer:
    """The constructor only starts the process, so that its slow imports overlap with the caller's."""

    def __init__(self, port: int = 0, *, scheduling: bool = False, password: str | None = None) -> None:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on port {port}: {error.args[-1]}.") from None
        self.port = listener.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}"
        self.api_url = f"{self.address}/api"
        # Other users of the machine can reach a loopback port.
        self.password = password or f"vitalfew:{token_hex(16)}"
        self._log_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        with listener:
            self._process = start_process_group(
                "vitalfew.flows.server_process",
                [listener.fileno(), "scheduling" if scheduling else "temporary"],
                [listener.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log_file,
                env=os.environ | {"PREFECT_SERVER_API_AUTH_STRING": self.password},
                bufsize=0,
            )
        self._is_released = self._is_ready = False
        atexit.register(self.stop_process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        """Let the server open its database, and return once it answers."""
        assert self._process.stdin and self._process.stdout
        if not self._is_released and self.is_alive:
            self._is_released = True
            self._process.stdin.write(b"\n")
        if not self._is_ready and b"ready\n" not in self._process.stdout:
            raise self.build_error("did not start")
        self._is_ready = True

    def build_error(self, problem: str) -> RunError:
        self._log_file.seek(0)
        return RunError(
            f"The local Prefect server {problem}. No study needs its directory, {get_server_home()}, "
            f"so that may be removed.\n{self._log_file.read()[-1500:]}"
        )

    def stop_process(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        wait_or_kill(self._process, STOP_TIMEOUT_SECONDS)
        self._log_file.close()
