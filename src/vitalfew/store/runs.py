"""Run manifests: what each run used and produced. A manifest is written once and never changes."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from secrets import token_hex
from typing import Any

from vitalfew.store.files import hash_json, read_json, write_json
from vitalfew.store.locks import hold_lock, is_held
from vitalfew.store.store import Store
from vitalfew.utils.errors import InputError, RunError, format_list

Manifest = dict[str, Any]
# The part of a manifest that listings show, kept in a small file beside it.
ENTRY_KEYS = (
    "run",
    "name",
    "flow",
    "study_file",
    "started",
    "status",
    "verdict",
    "technique",
    "calls",
    "error",
)


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def get_run_directory(store: Store, run_id: str) -> Path:
    return store.directory / "runs" / run_id


@contextmanager
def record_run(store: Store, manifest: Manifest) -> Iterator[Manifest]:
    """Yield `manifest` for a run to fill in, and write it with the run's status however the run ends."""
    manifest |= {"run": f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{token_hex(3)}", "started": get_timestamp()}
    directory = get_run_directory(store, manifest["run"])

    def write_manifest(**fields: Any) -> None:
        manifest.update(fields, ended=get_timestamp())
        write_json(directory / "manifest.json", manifest | {"checksum": hash_json(manifest)})
        write_json(directory / "entry.json", _build_entry(manifest))

    with ExitStack() as run_lock:
        with hold_lock(store.directory / "lock"):
            run_lock.enter_context(hold_lock(directory / "lock"))
            write_json(directory / "started.json", manifest | {"status": "running"})
        try:
            yield manifest
        except Exception as error:
            write_manifest(status=getattr(error, "status", "failed"), error=str(error))
            raise
        except BaseException:
            write_manifest(status="interrupted")
            raise
        else:
            write_manifest(status="completed")
        (directory / "started.json").unlink()
    (directory / "lock").unlink(missing_ok=True)


@contextmanager
def block_runs(store: Store, on_busy: Callable[[], None]) -> Iterator[None]:
    """Keep runs from starting. `on_busy` is called if one is running already, and must raise."""
    with hold_lock(store.directory / "lock"):
        if any(is_held(path.with_name("lock")) for path in store.directory.glob("runs/*/started.json")):
            on_busy()
        yield


def _build_entry(manifest: Manifest) -> dict[str, Any]:
    fields = manifest | manifest.get("result", {})
    kept_count = len(fields["keep"]) if "keep" in fields else None
    return {key: fields.get(key) for key in ENTRY_KEYS} | {"kept": kept_count}


def list_run_ids(store: Store) -> list[str]:
    return sorted(directory.name for directory in store.directory.glob("runs/[0-9]*"))


def list_run_entries(store: Store) -> list[dict[str, Any]]:
    """Return the `ENTRY_KEYS` of every run, the oldest first."""
    return sorted(
        (_read_entry(store, run_id) for run_id in list_run_ids(store)), key=lambda entry: entry["started"]
    )


def _read_entry(store: Store, run_id: str) -> dict[str, Any]:
    try:
        return read_json(get_run_directory(store, run_id) / "entry.json") or _build_entry(
            read_manifest(store, run_id)
        )
    except RunError:
        return _build_entry({"run": run_id, "started": "", "status": "damaged"})


def find_run(store: Store, reference: str, *, any_status: bool = False) -> str:
    """Return the id of the run that `reference` names: a unique prefix or suffix of an id, or `latest`.

    `latest` is the last completed run, or with `any_status` the last run.
    """
    if reference == "latest":
        run_ids = [
            entry["run"] for entry in list_run_entries(store) if any_status or entry["status"] == "completed"
        ]
        matches = run_ids[-1:]
    else:
        matches = [
            run_id
            for run_id in list_run_ids(store)
            if run_id.startswith(reference) or run_id.endswith(reference)
        ]
    if len(matches) > 1:
        raise InputError(f"'{reference}' matches several runs: {format_list(matches)}.")
    if not matches:
        raise InputError(f"There is no run '{reference}' in {store.directory}. `vitalfew runs` lists them.")
    return matches[0]


def read_manifest(store: Store, run_id: str) -> Manifest:
    """Return the manifest of the run `run_id`, or what it recorded at its start if it has not ended."""
    directory = get_run_directory(store, run_id)
    started = read_json(directory / "started.json")
    if started and not (directory / "manifest.json").exists():
        return started if is_held(directory / "lock") else started | {"status": "interrupted"}
    manifest = read_json(directory / "manifest.json")
    if not isinstance(manifest, dict) or manifest.pop("checksum", None) != hash_json(manifest):
        raise RunError(
            f"The manifest of run {run_id} is damaged or was edited: {directory / 'manifest.json'}."
        )
    return manifest


def format_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)
