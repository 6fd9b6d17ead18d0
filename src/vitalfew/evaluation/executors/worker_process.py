"""The entry point of a worker process. It leads a process group, which is killed when the run ends."""

import faulthandler
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from vitalfew.provenance.accesses import EVENTS_FILE
from vitalfew.provenance.tracer import DependencyTracer
from vitalfew.simulators.jobs import UNUSABLE, Job, Outcome
from vitalfew.utils.errors import InputError
from vitalfew.utils.posix import start_watchdog, wait_for_watchdog


def main() -> None:
    connection_descriptor, lifeline_descriptor, scratch_directory = (
        int(sys.argv[1]),
        int(sys.argv[2]),
        Path(sys.argv[3]),
    )
    start_watchdog(lifeline_descriptor, connection_descriptor, scratch_directory)
    os.set_inheritable(connection_descriptor, False)
    del sys.argv[1:]
    faulthandler.enable()
    connection = Connection(connection_descriptor)
    with suppress(EOFError, ConnectionError):
        serve_requests(connection, scratch_directory)
    wait_for_watchdog()


def serve_requests(connection: Connection, scratch_directory: Path) -> None:
    """Receive a job and load it, and then answer each request with an `Outcome`."""
    job: Job = connection.recv()
    tracer = DependencyTracer(str(scratch_directory / EVENTS_FILE), job.get_traced_package())
    tracer.install_in_subprocesses(str(scratch_directory / "python"))
    tracer.start_tracing()
    try:
        evaluate_request = job.load(scratch_directory)
    except InputError as error:
        connection.send(Outcome(UNUSABLE, str(error)))
        return
    connection.send(Outcome())
    while True:
        outcome = evaluate_request(connection.recv())
        tracer.reset_call_state()
        sys.stdout.flush()
        connection.send(outcome)


if __name__ == "__main__":
    main()
