"""Marking as Crashed the ticks whose process has died. Prefect leaves such a run Running.

Each tick holds a lock file named after its flow run. A file whose lock is free belongs to a tick that has
ended. Prefect is imported late, so that the monitor process is small while it waits.
"""

import pickle
import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from vitalfew.store.locks import hold_lock, is_held
from vitalfew.utils.posix import start_process_group


@contextmanager
def hold_tick_lock(lock_directory: Path, flow_run_id: UUID) -> Iterator[None]:
    with ExitStack() as stack:
        # The tick itself fails on a directory that it cannot write, and reports that.
        with suppress(OSError):
            stack.enter_context(hold_lock(lock_directory / f"{flow_run_id}.lock"))
        yield


def mark_crashed_ticks(client: Any, lock_directory: Path, running_ids: Collection[UUID] = ()) -> None:
    """Give a final state to each ended tick that lacks one, and to its studies."""
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.exceptions import ObjectNotFound
    from prefect.states import Cancelled, Crashed

    for path in lock_directory.glob("*.lock"):
        if (flow_run_id := UUID(path.stem)) in running_ids or is_held(path):
            continue
        with suppress(ObjectNotFound):
            if not (tick := client.read_flow_run(flow_run_id)).state.is_final():
                is_subflow = FlowRunFilter.model_validate({"parent_flow_run_id": {"any_": [flow_run_id]}})
                runs = [*client.read_flow_runs(flow_run_filter=is_subflow), tick]
                for run in (run for run in runs if not run.state.is_final()):
                    state = Cancelled if run.state.is_cancelling() else Crashed
                    message = "`vitalfew serve` ended during this run. Every finished call is saved."
                    client.set_flow_run_state(run.id, state(message=message))
        path.unlink(missing_ok=True)


@contextmanager
def run_monitor_process(lock_directory: Path) -> Iterator[None]:
    """Keep a process that runs `mark_crashed_ticks` if this one is killed."""
    from prefect.context import get_settings_context

    context = get_settings_context()
    options: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with start_process_group(__name__, [lock_directory], [], stdin=subprocess.PIPE, **options) as process:
        try:
            assert process.stdin
            pickle.dump((context.profile, context.settings), process.stdin)
            process.stdin.flush()
            yield
        finally:
            process.kill()


def main() -> None:
    # Standard input ends when the parent does.
    profile, settings = pickle.loads(sys.stdin.buffer.read())
    from prefect.client.orchestration import get_client
    from prefect.context import SettingsContext

    with SettingsContext(profile=profile, settings=settings), get_client(sync_client=True) as client:
        mark_crashed_ticks(client, Path(sys.argv[1]))


if __name__ == "__main__":
    main()
