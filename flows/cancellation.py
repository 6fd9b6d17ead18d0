"""Stopping a flow whose run is cancelled. Prefect itself stops only the runs that a worker started."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any
from uuid import UUID

from prefect.context import FlowRunContext
from prefect.flow_engine import FlowRunEngine
from prefect.states import Cancelled, Cancelling

from vitalfew.tasks.backoff import generate_intervals
from vitalfew.utils.errors import RunError

# For each flow run of this process, the event that ends its wait between two polls.
_poll_requests: dict[UUID, threading.Event] = {}


class FlowCancelled(BaseException):
    """Like `KeyboardInterrupt`, it is not caught by handlers of `Exception`."""


def make_cancellable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a flow's `function` so that it stops, and returns a Cancelled state, when its run is cancelled."""

    @wraps(function)
    def run_until_cancelled(*args: Any, **kwargs: Any) -> Any:
        context: Any = FlowRunContext.get()
        if not context:
            return function(*args, **kwargs)
        try:
            with _monitor_cancellation(context):
                return function(*args, **kwargs)
        except FlowCancelled:
            message = "The run was cancelled. Every finished call is saved, and running again resumes."
            # The engine runs on_cancellation hooks only when it has set Cancelling itself.
            FlowRunEngine(flow=context.flow, flow_run=context.flow_run).call_hooks(
                Cancelling(message=message)
            )
            return Cancelled(message=message, data=RunError(message))

    return run_until_cancelled


def request_poll(flow_run_id: UUID) -> None:
    """Make a flow run of this process poll its state immediately."""
    if event := _poll_requests.get(flow_run_id):
        event.set()


@contextmanager
def _monitor_cancellation(context: Any) -> Iterator[None]:
    """Raise `FlowCancelled` in this thread on cancellation. Signals would reach only the main thread."""
    thread_id, has_ended, exit_lock = threading.get_ident(), threading.Event(), threading.Lock()
    poll_request = _poll_requests[context.flow_run.id] = threading.Event()

    def is_cancelled() -> bool:
        # A server that does not answer is no reason to drop calls.
        with suppress(Exception):
            state = context.client.read_flow_run(context.flow_run.id).state
            return state.is_cancelling() or state.is_cancelled()
        return False

    def poll_state() -> None:
        for interval in generate_intervals():
            if poll_request.wait(interval):
                poll_request.clear()
            if has_ended.is_set() or is_cancelled():
                break
        with exit_lock:
            if not has_ended.is_set():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread_id), ctypes.py_object(FlowCancelled)
                )

    threading.Thread(target=poll_state, daemon=True).start()
    try:
        yield
    finally:
        with exit_lock:
            has_ended.set()
            _poll_requests.pop(context.flow_run.id).set()
