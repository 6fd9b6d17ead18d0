"""A tick of scheduled screening: the flow that screens what is new or has changed."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from prefect import get_run_logger
from prefect.states import Completed, Failed

from vitalfew.flows.discovery import find_study_files
from vitalfew.flows.studies import build_self_hosted_flow
from vitalfew.flows.study_process import StudyProcess
from vitalfew.store.files import hash_json, read_json, write_json
from vitalfew.store.locks import hold_lock, is_held
from vitalfew.store.store import DEFAULT_DIRECTORY
from vitalfew.utils.errors import InputError, RunError, format_list
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import find_cached_run

# A hung study looks like one whose calls take hours. So the next study starts once the last has run this
# long, and twice as long for each other one still running: none waits for ever, and few ever run at once.
STAGGER_SECONDS = 10
POLL_INTERVAL_SECONDS = 0.2


class RunningStudy(NamedTuple):
    process: StudyProcess
    # Keeps other ticks from the study.
    lock: ExitStack
    revision: str


def _compute_revision(config: RunConfig) -> str:
    """Return a hash that changes when the study or its black box is edited, and not as a run progresses."""
    return hash_json([config.study_file.study.to_dict(), config.fingerprint["id"]])


class LockBusyError(Exception):
    """Another tick holds the lock."""


def _raise_lock_busy() -> None:
    raise LockBusyError


@build_self_hosted_flow
def screen_changed(target: str, store: str | None = None, limit: int | None = None) -> Any:
    """Screen each study under `target` that is new or has changed. A failure or a hang stops no other.

    With a `limit`, that many studies run at once, and never more.
    """
    validate_tick_parameters(Path(target), limit)
    tick = Tick(Path(target).resolve(), store, limit)
    try:
        # Held only while studies start, so that later ticks need not wait for them to end.
        with hold_lock(tick.directory / f"{hash_json(str(tick.target))}.lock", on_busy=_raise_lock_busy):
            tick.start_changed()
        tick.wait_for_all()
    except LockBusyError:
        return Completed(name="Skipped", message="The previous tick is still starting studies.")
    finally:
        tick.stop_all()
    outcome = tick.outcome
    message = f"{len(outcome['screened'])} screened, {len(outcome['unchanged'])} unchanged"
    for kind in ("running", "cancelled", "failed"):
        if outcome[kind]:
            message += f"; {kind}: {format_list(outcome[kind])}"
    if outcome["failed"]:
        return Failed(message=message, data=RunError(message))
    return Completed(message=message, data=outcome)


def validate_tick_parameters(target: Path, limit: int | None) -> None:
    if not target.exists():
        raise InputError(f"There is no study or directory {target}.")
    if limit is not None and limit < 1:
        raise InputError(f"The limit on studies at once must be 1 or more, not {limit}.")


def get_tick_directory(target: Path, store: str | None) -> Path:
    """Return the directory in which the ticks for `target` keep their locks."""
    parent = target.parent if target.is_file() else target
    return Path(store or parent / DEFAULT_DIRECTORY).expanduser() / "ticks"


class Tick:
    """One scheduled run. `outcome` lists its study files by what happened to them."""

    def __init__(self, target: Path, store: str | None, limit: int | None) -> None:
        self.target, self.store, self.limit = target, store, limit
        self.directory = get_tick_directory(target, store)
        kinds = ("screened", "unchanged", "running", "cancelled", "failed")
        self.outcome: dict[str, list[str]] = {kind: [] for kind in kinds}
        self._logger = get_run_logger()
        self._running_studies: dict[Path, RunningStudy] = {}

    def start_changed(self) -> None:
        studies = find_study_files(self.target)
        locked_studies = list(filter(self._is_locked, studies))
        self.outcome["running"] += map(str, locked_studies)
        for study in [study for study in studies if study not in locked_studies]:
            try:
                if reason := self._find_skip_reason(study):
                    self.outcome[reason].append(str(study))
                else:
                    self._wait_for_slot(locked_studies)
                    self._start_study(study)
            except LockBusyError:
                self.outcome["running"].append(str(study))
            except Exception as error:
                self._record_failure(study, error)

    def wait_for_all(self) -> None:
        while self._collect_finished():
            time.sleep(POLL_INTERVAL_SECONDS)

    def stop_all(self) -> None:
        with ExitStack() as cleanup:
            for process, lock, _ in self._running_studies.values():
                cleanup.enter_context(lock)
                cleanup.callback(process.wait_for_state)
                process.request_stop()

    def _get_state_path(self, study: Path, suffix: str) -> Path:
        return get_tick_directory(study.parent, self.store) / f"study-{hash_json(str(study))}.{suffix}"

    def _is_locked(self, study: Path) -> bool:
        return is_held(self._get_state_path(study, "lock"))

    def _find_skip_reason(self, study: Path) -> str | None:
        if not study.resolve().is_relative_to(self.target):
            raise InputError(f"It is a link that leads out of {self.target}.")
        config = RunConfig(study, self.store)
        if find_cached_run(config):
            self._get_state_path(study, "cancelled").unlink(missing_ok=True)
            return "unchanged"
        cancelled_revision = read_json(self._get_state_path(study, "cancelled"))
        return "cancelled" if cancelled_revision == _compute_revision(config) else None

    def _wait_for_slot(self, locked_studies: list[Path]) -> None:
        while True:
            self._collect_finished()
            running_studies = [*self._running_studies, *filter(self._is_locked, locked_studies)]
            if len(running_studies) < (self.limit or 1):
                return
            last_start = max(self._get_state_path(study, "lock").stat().st_mtime for study in running_studies)
            delay = STAGGER_SECONDS * 2 ** (len(running_studies) - 1)
            if not self.limit and time.time() - last_start >= delay:
                return
            time.sleep(POLL_INTERVAL_SECONDS)

    def _start_study(self, study: Path) -> None:
        with ExitStack() as lock:
            lock.enter_context(hold_lock(self._get_state_path(study, "lock"), on_busy=_raise_lock_busy))
            self._get_state_path(study, "lock").touch()
            self._get_state_path(study, "cancelled").unlink(missing_ok=True)
            revision = _compute_revision(RunConfig(study, self.store))
            self._running_studies[study] = RunningStudy(
                StudyProcess(study, self.store), lock.pop_all(), revision
            )

    def _collect_finished(self) -> int:
        """Record the outcome of each study that has ended, and return the number still running."""
        for study, (process, lock, revision) in list(self._running_studies.items()):
            if process.is_running:
                continue
            del self._running_studies[study]
            with lock:
                state = process.wait_for_state()
                if state.is_completed():
                    self.outcome["screened"].append(str(study))
                elif state.is_cancelled():
                    self.outcome["cancelled"].append(str(study))
                    # Or the next tick would start it again.
                    write_json(self._get_state_path(study, "cancelled"), revision)
                else:
                    self._record_failure(study, state.message)
        return len(self._running_studies)

    def _record_failure(self, study: Path, reason: object) -> None:
        self._logger.error("%s: %s", study, reason)
        self.outcome["failed"].append(str(study))
