"""The fingerprint, which selects the stored calls of a black box, and the changes between two fingerprints.

A fingerprint is a mapping with an "id" and the "parts" that it hashes. The JSON output calls it `identity`.
"""

from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any

from vitalfew.provenance.dependencies import DependencyManifest
from vitalfew.provenance.sources import STUDY_NAME_PART, TraceableBlackbox
from vitalfew.store.files import hash_json
from vitalfew.store.journal import Journal
from vitalfew.store.store import Store
from vitalfew.store.study_index import get_study_names
from vitalfew.utils.errors import format_list


def resolve_fingerprint(blackbox: TraceableBlackbox, store: Store) -> dict[str, Any]:
    """Return the fingerprint of `blackbox` in `store`. Nothing is written.

    Traced dependencies are known only from calls. So among the stored fingerprints with the same static
    parts, this selects the one whose calls read their dependencies in the current state.
    """
    parts = blackbox.fingerprint_parts
    if STUDY_NAME_PART in parts:
        for name in get_study_names(store, parts[STUDY_NAME_PART]):
            if Journal(store, hash_json(parts | {STUDY_NAME_PART: name})).is_in_use:
                parts = parts | {STUDY_NAME_PART: name}
                break
        return {"id": hash_json(parts), "parts": parts}
    matching_manifests = [
        manifest
        for manifest in find_related_manifests(blackbox, store)
        if not manifest.has_drifted and not manifest.find_changed_labels()
    ]
    if matching_manifests:
        # Prefer one that needs no check call, and then the newest.
        best_manifest = min(
            matching_manifests,
            key=lambda manifest: (bool(manifest.find_suspected_changes()), -manifest.creation_time),
        )
        return build_fingerprint(best_manifest)
    unused_ids = (candidate for candidate in _generate_ids(parts) if not Journal(store, candidate).is_in_use)
    return {"id": next(unused_ids), "parts": parts}


def _generate_ids(parts: dict[str, Any]) -> Iterator[str]:
    """Yield the ids that successive black boxes with the same static `parts` receive."""
    return (hash_json([parts, number] if number else parts) for number in count())


def build_fingerprint(manifest: DependencyManifest) -> dict[str, Any]:
    """Return the fingerprint of `manifest`, with its traced dependencies among the parts."""
    return {
        "id": manifest.journal.directory.name,
        "parts": manifest.blackbox.fingerprint_parts | dict(sorted(manifest.read_states.items())),
    }


def find_related_manifests(blackbox: TraceableBlackbox, store: Store) -> Iterator[DependencyManifest]:
    """Yield the manifests of the stored black boxes that differ at most in their traced dependencies."""
    parts = blackbox.fingerprint_parts
    same_part_ids = set(
        takewhile(lambda candidate: Journal(store, candidate).is_in_use, _generate_ids(parts))
    )
    stored_ids = {path.parent.name for path in store.directory.glob("calls/*/identity.json")}
    for fingerprint_id in sorted(same_part_ids | stored_ids):
        manifest = DependencyManifest(blackbox, store, fingerprint_id)
        if fingerprint_id in same_part_ids:
            yield manifest
        elif blackbox.traces_declared_files:
            # A file that was listed in `files` is equivalent to one that was traced.
            stored_parts = manifest.journal.read_metadata("identity") or {}
            extra_parts = {label: state for label, state in stored_parts.items() if label not in parts}
            stored_states = manifest.referenced_states | manifest.read_states | stored_parts
            is_match = all(
                label in stored_states and stored_states[label] == state for label, state in parts.items()
            )
            if is_match and all(label.startswith(("file ", "module ")) for label in extra_parts):
                manifest.read_states |= extra_parts
                yield manifest


def describe_changes_since(
    earlier_fingerprint: dict[str, Any], blackbox: TraceableBlackbox, store: Store
) -> str:
    """Return how `blackbox` differs from `earlier_fingerprint`, or "" if that is still its fingerprint."""
    fingerprint = resolve_fingerprint(blackbox, store)
    if fingerprint["id"] == earlier_fingerprint["id"]:
        return ""
    manifest = DependencyManifest(blackbox, store, earlier_fingerprint["id"])
    static_parts = {
        label: value
        for label, value in earlier_fingerprint["parts"].items()
        if label not in manifest.read_states
    }
    changes = _list_changed_parts(static_parts, blackbox.fingerprint_parts)
    if STUDY_NAME_PART not in earlier_fingerprint["parts"]:
        changes += [label for label in manifest.find_changed_labels() if label not in static_parts]
    return format_list(dict.fromkeys(changes)) or "a repeated call gave other results"


def find_pinned_changes(manifest: DependencyManifest) -> list[str]:
    """Return the changes that would give a new fingerprint if `version` were not set."""
    return [
        *_list_changed_parts(manifest.pinned_parts, manifest.blackbox.pinned_parts),
        *manifest.find_changed_labels(),
    ]


def describe_changed_parts(before: dict[str, Any], after: dict[str, Any]) -> str:
    return format_list(_list_changed_parts(before, after))


def _list_changed_parts(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    changes = []
    for label in dict.fromkeys([*before, *after]):
        if label not in before or label not in after:
            changes.append(f"{label} ({'new' if label in after else 'gone'})")
        elif before[label] != after[label]:
            shows_values = label.startswith(("package", "version"))
            changes.append(f"{label} ({before[label]} to {after[label]})" if shows_values else label)
    return changes
