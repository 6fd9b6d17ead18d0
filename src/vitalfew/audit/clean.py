"""Freeing disk space without touching what a kept run needs."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitalfew.store.files import read_json
from vitalfew.store.locks import is_held
from vitalfew.store.runs import (
    Manifest,
    block_runs,
    find_run,
    get_run_directory,
    list_run_entries,
    read_manifest,
)
from vitalfew.store.store import Store
from vitalfew.utils.errors import RunError

# These files define a fingerprint. They stay, so that it is never reassigned to another simulator.
FINGERPRINT_FILES = ("identity.json", "inputs.json", "imported.json", "written.jsonl")


def clean_store(
    store: Store,
    *,
    run_ids: Sequence[str] = (),
    keep_last: int | None = None,
    remove_journals: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Remove runs, and then every artifact and cache entry that no remaining run refers to.

    Parameters
    ----------
    store : Store
    run_ids : sequence of str
        The runs to remove.
    keep_last : int, optional
        Also remove each study's runs from before this many completed ones.
    remove_journals : bool
        Also remove the evaluations of simulators that no remaining run used.
    dry_run : bool
        Only report what would be removed.

    Returns
    -------
    dict
        What `vitalfew clean --json` prints.
    """

    def reject_active_run() -> None:
        raise RunError(f"A run is using {store.directory}. Clean it when that has ended.")

    with block_runs(store, on_busy=reject_active_run):
        runs = list_run_entries(store)
        removed_ids = {find_run(store, run) for run in run_ids} | _find_older_runs(runs, keep_last)
        manifests = [read_manifest(store, entry["run"]) for entry in runs if entry["run"] not in removed_ids]
        artifacts, stale_entries = _find_unused_artifacts(store, manifests, keeps_points=not remove_journals)
        journal_files = _find_unused_journal_files(store, manifests) if remove_journals else []
        removed_paths = [
            *(get_run_directory(store, run) for run in sorted(removed_ids)),
            *stale_entries,
            *artifacts,
            *journal_files,
        ]
        # `check`, `verify` and a reduced problem make calls outside any run.
        removed_paths += (path for path in store.directory.glob("scratch/*") if not is_held(path / "lock"))
        byte_count = sum(
            file.stat().st_size
            for path in removed_paths
            for file in (path, *path.rglob("*"))
            if file.is_file()
        )
        for path in () if dry_run else removed_paths:
            _remove_path(path)
    return {
        "runs": sorted(removed_ids),
        "artifacts": len(artifacts),
        "black_boxes": len({path.parent for path in journal_files}),
        "bytes": byte_count,
    }


def _find_older_runs(runs: list[dict[str, Any]], keep_last: int | None) -> set[str]:
    """Return the ids of each study's `runs` from before its last `keep_last` completed ones."""
    if keep_last is None:
        return set()
    older_ids, completed_counts = set(), Counter[str]()
    for entry in reversed(runs):
        if completed_counts[entry["name"]] >= keep_last:
            older_ids.add(entry["run"])
        if entry["status"] == "completed":
            completed_counts[entry["name"]] += 1
    return older_ids


def _find_unused_artifacts(
    store: Store, manifests: list[Manifest], *, keeps_points: bool
) -> tuple[list[Path], list[Path]]:
    """Return the artifacts, and the cache entries, that none of `manifests` refers to."""
    entries = {path: read_json(path) or {} for path in store.directory.glob("keys/*.json")}
    run_ids = {manifest["run"] for manifest in manifests}
    used_files = {record["file"] for manifest in manifests for record in manifest["stages"].values()}
    if keeps_points:
        # The stored points are needed to find the stored evaluations, whichever version drew them.
        used_files |= {entry["file"] for entry in entries.values() if _holds_points(entry)}
    artifacts = [
        path
        for path in store.directory.glob("artifacts/*/*")
        if path.relative_to(store.directory).as_posix() not in used_files
    ]
    stale_entries = [
        path
        for path, entry in entries.items()
        if entry.get("file") not in used_files and entry.get("run") not in run_ids
    ]
    return artifacts, stale_entries


def _find_unused_journal_files(store: Store, manifests: list[Manifest]) -> list[Path]:
    """Return the removable files of each unlocked simulator that none of `manifests` used."""
    used_fingerprints = {manifest["identity"]["id"] for manifest in manifests}
    paths = []
    for directory in store.directory.glob("calls/*"):
        if directory.name in used_fingerprints:
            continue
        has_removable_files = any(path.name not in FINGERPRINT_FILES for path in directory.iterdir())
        if has_removable_files and not is_held(directory / "lock"):
            paths += [path for path in directory.iterdir() if path.name not in FINGERPRINT_FILES]
    return paths


def _holds_points(cache_entry: dict[str, Any]) -> bool:
    return cache_entry.get("file", "").startswith(
        ("artifacts/design/", "artifacts/proposal/", "artifacts/optimization/")
    )


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
