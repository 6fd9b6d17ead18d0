"""A run's manifest: what it records at the start and the end, and how it compares with earlier runs."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitalfew.provenance.fingerprint import (
    describe_changes_since,
    find_pinned_changes,
    find_related_manifests,
)
from vitalfew.report.page import write_page
from vitalfew.store.files import write_atomically
from vitalfew.store.runs import Manifest, get_timestamp, read_manifest, record_run
from vitalfew.store.store import STORE_FORMAT
from vitalfew.utils.errors import RunError, format_list
from vitalfew.utils.progress import log_message
from vitalfew.utils.records import Document
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.run import FRONT_FILE, Run
from vitalfew.workflow.versions import get_versions

if TYPE_CHECKING:
    from vitalfew.study.schema import Study

GIT_STATUS_COMMAND = (
    "git",
    "--no-optional-locks",
    "status",
    "--porcelain=v2",
    "--branch",
    "--untracked-files=no",
    ".",
)
GIT_TIMEOUT_SECONDS = 5


@contextmanager
def record_manifest(config: RunConfig) -> Iterator[Manifest]:
    """Record a run of `config`, however it ends. The caller fills in the keys "stages" and "result"."""
    notices = report_simulator_changes(config)
    store, previous = config.store, find_previous_manifest(config)
    initial_manifest = {
        "name": config.study.name,
        "flow": config.flow,
        "study_file": str(config.study_file.path),
        "study_file_from_store": os.path.relpath(config.study_file.path, store.directory),
        "study": config.study.to_dict(),
        "variable_order": list(config.study_file.study.variables),
        "seed": config.study.seed,
        "identity": config.fingerprint,
        "versions": get_versions(),
        "store_format": STORE_FORMAT,
        "git": _read_git_status(config.study_file.directory),
        "notices": notices,
        "stages": {},
    }
    with record_run(store, initial_manifest) as manifest:
        yield manifest
        manifest["changed"] = _compare_selections(previous, manifest) if previous else None
        write_page(store, manifest | {"ended": get_timestamp()})
        if "front" in manifest["result"]:
            _write_front_csv(Run(store, manifest))
    for key in (config.compute_run_key(), config.history_keys[0]):
        store.put_cache_entry(key, {"run": manifest["run"]})


def find_manifest(config: RunConfig, cache_key: str) -> Manifest | None:
    """Return the manifest of the run that is cached under `cache_key`, or None if there is no intact one."""
    with suppress(RunError):
        if entry := config.store.get_cache_entry(cache_key):
            return read_manifest(config.store, entry["run"])
    return None


def find_previous_manifest(config: RunConfig) -> Manifest | None:
    """Return the manifest of the study's last completed run, under its current name or an earlier one."""
    manifests = filter(None, (find_manifest(config, key) for key in config.history_keys))
    return max(manifests, key=lambda manifest: manifest["started"], default=None)


def report_simulator_changes(config: RunConfig) -> list[str]:
    """Log and return a notice for each change to the simulator since its stored evaluations were made."""
    blackbox, dependencies = config.blackbox, config.dependencies
    if not (blackbox and dependencies):
        return []
    previous, notices = find_previous_manifest(config), []
    if previous and (changes := describe_changes_since(previous["identity"], blackbox, config.store)):
        notices.append(
            f"The black box has changed since run {previous['run']}, whose calls are kept but unused: "
            f"{changes}."
        )
    elif not dependencies.journal.is_in_use and (
        related := list(find_related_manifests(blackbox, config.store))
    ):
        # No run completed with these related fingerprints.
        latest = max(related, key=lambda candidate: candidate.creation_time)
        changes = format_list(latest.find_changed_labels()) or "what it reads unseen"
        notices.append(f"The black box has changed, so its earlier calls are kept but unused: {changes}.")
    if blackbox.spec.version is not None and (changes := format_list(find_pinned_changes(dependencies))):
        notices.append(
            f"These have changed since the first calls of version {blackbox.spec.version}: {changes}. "
            "The calls are reused if check calls agree with them."
        )
    original_name = config.fingerprint["parts"].get("study name", config.study.name)
    if original_name != config.study.name:
        log_message(f"Using the calls that this study made under the name {original_name}.")
    for notice in notices:
        log_message(notice)
    return notices


def sort_by_variable(result: Document, study: Study) -> Document:
    """Return a run's `result` with each mapping by variable, and "keep", in the order of `study`.

    The stages use the order under which the stored points were drawn, which may differ.
    """
    if not study.blackbox:
        return result
    groups = {name: spec.group for name, spec in study.inputs.scalars.items()}
    labels = [label for name in study.inputs.simulator_names for label in (groups.get(name) or name, name)]
    positions = {label: index for index, label in enumerate(dict.fromkeys(labels))}

    def sort_keys(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(sort_keys, value))
        if not isinstance(value, dict):
            return value
        keys = sorted(value, key=positions.__getitem__) if value.keys() <= positions.keys() else value
        return {key: sort_keys(value[key]) for key in keys}

    return sort_keys(result) | {"keep": sorted(result["keep"], key=positions.__getitem__)}


def _write_front_csv(run: Run) -> None:
    from vitalfew.evaluation.external import format_csv

    write_atomically(run.directory / FRONT_FILE, format_csv(run.table("front")).encode())


def _compare_selections(previous: Manifest, current: Manifest) -> Document | None:
    """Return the difference between two runs' verdicts and kept variables, or None if there is none."""
    before, after = previous["result"], current["result"]
    if (before["verdict"], set(before["keep"])) == (after["verdict"], set(after["keep"])):
        return None
    return {
        "since": previous["run"],
        "verdict_was": before["verdict"],
        "now_kept": [name for name in after["keep"] if name not in before["keep"]],
        "no_longer_kept": [name for name in before["keep"] if name not in after["keep"]],
    }


def _read_git_status(directory: Path) -> Document | None:
    """Return the commit of `directory` and whether it is modified, or None if git cannot tell."""
    try:
        lines = subprocess.check_output(
            GIT_STATUS_COMMAND, cwd=directory, stderr=subprocess.DEVNULL, timeout=GIT_TIMEOUT_SECONDS
        ).splitlines()
    except OSError, subprocess.SubprocessError:
        return None
    return {
        "commit": lines[0].split()[-1].decode(),
        "modified": any(not line.startswith(b"#") for line in lines),
    }
