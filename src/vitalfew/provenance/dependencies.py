"""The traced dependencies of one fingerprint's stored calls, in the state in which they were read."""

import hashlib
import json
import os
import re
import time
from functools import cached_property, lru_cache
from pathlib import Path
from secrets import token_hex
from typing import Any

from vitalfew.provenance.accesses import CallAccesses
from vitalfew.provenance.labels import (
    SESSION_VARIABLE,
    build_path_label,
    compute_label_state,
    is_label_covered,
    normalize_label,
)
from vitalfew.provenance.paths import may_be_input
from vitalfew.provenance.snapshot import UNKNOWN_STATE, Snapshot
from vitalfew.provenance.sources import TraceableBlackbox
from vitalfew.provenance.tracer import get_file_signature
from vitalfew.store.files import append_json_lines, read_json, read_json_lines, write_json
from vitalfew.store.journal import Journal
from vitalfew.store.locks import hold_lock
from vitalfew.store.migrations import migrate_module_hashes
from vitalfew.store.store import Store
from vitalfew.utils.errors import RunError

# Makes guessing a variable's value from its hash slow.
HASH_ROUNDS = 50_000
# In the journal's directory, the labels of the files that its calls wrote.
WRITTEN_LABELS_FILE = "written.jsonl"
CACHE_NAME = re.compile(r"cache[^/]*(/[^/]+)?$", re.IGNORECASE)


class StaleCacheError(RunError):
    """The stored calls belong to another version of the black box, so the run must restart."""


class DependencyManifest:
    """The files, programs and environment variables that the calls under one fingerprint depend on.

    A change to a label of `read_states` gives a new fingerprint. A change to one of `referenced_states`, or
    to a file of the snapshot, costs check calls. What the calls themselves write is in neither.
    """

    def __init__(self, blackbox: TraceableBlackbox, store: Store, fingerprint_id: str) -> None:
        self.blackbox, self.store, self.journal = blackbox, store, Journal(store, fingerprint_id)
        # The labels whose state this process has recorded or checked.
        self._verified_labels: set[str] = set()
        self.new_labels: list[str] = []
        self.reload_state()

    def reload_state(self) -> None:
        metadata = self.journal.read_metadata("inputs")
        self.is_recorded = metadata is not None
        if metadata is None:
            metadata = migrate_module_hashes(self.journal.read_metadata("imported") or {})
        self.read_states: dict[str, str | None] = metadata.get("read", {})
        self.referenced_states: dict[str, str | None] = metadata.get("mentioned", {})
        # The initial signatures of files that changed during one call, by the model or by the user's edit.
        self._changed_once: dict[str, str] = metadata.get("unsure", {})
        # For files outside the study's directory, their paths from it, in case the two move together.
        self._relative_paths: dict[str, str] = metadata.get("beside", {})
        # What the first calls were made with: the code, if there is a `version`, and the exit codes.
        self.pinned_parts: dict[str, Any] = metadata.get("code", self.blackbox.pinned_parts)
        self._exit_codes = metadata.get("exit_codes", self.blackbox.spec.exit_codes)
        # Whether a check call gave other results than the stored call.
        self.has_drifted: bool = metadata.get("drifted", False)
        # Whether a call iterated over the environment, and so may depend on variables that are not set.
        self._enumerates_environment: bool = metadata.get("enumerates_environment", False)
        self.creation_time: float = metadata.get("since", 0.0)
        self._saved_json = json.dumps(self._build_metadata()) if self.is_recorded else ""

    def _build_metadata(self) -> dict[str, Any]:
        return {
            "read": self.read_states,
            "mentioned": self.referenced_states,
            "unsure": self._changed_once,
            "beside": self._relative_paths,
            "code": self.pinned_parts,
            "drifted": self.has_drifted,
            "since": self.creation_time,
            "exit_codes": self._exit_codes,
            "enumerates_environment": self._enumerates_environment,
        }

    def save(self) -> None:
        self.creation_time = self.creation_time or time.time()
        if (text := json.dumps(self._build_metadata())) != self._saved_json:
            if self.journal.read_metadata("identity") is None:
                self.journal.write_metadata("identity", self.blackbox.fingerprint_parts)
            self.journal.write_metadata("inputs", self._build_metadata())
            self._saved_json, self.is_recorded = text, True

    def get_current_state(self, label: str) -> str | None:
        """Return the current state of `label`, in the form in which it is recorded."""
        kind, study_directory = label.partition(" ")[0], self.blackbox.directory
        states = [compute_label_state(label, study_directory)]
        if label in self._relative_paths and kind in ("file", "path"):
            states.append(compute_label_state(f"{kind} {self._relative_paths[label]}", study_directory))
        elif label in self._relative_paths and not Path(label.partition(" ")[2]).parent.exists():
            states = [compute_label_state(f"{kind} {self._relative_paths[label]}", study_directory)]
        return self._apply_salt(label, " ".join(dict.fromkeys(filter(None, states))) or states[0])

    def find_changed_labels(self, recorded_states: dict[str, Any] | None = None) -> list[str]:
        """Return the labels whose state differs from `recorded_states`, by default `read_states`."""
        if recorded_states is None:
            recorded_states = self.read_states
        changed_labels = []
        for label, recorded_state in recorded_states.items():
            current_state = self.get_current_state(label)
            is_unchanged = current_state == recorded_state
            if is_unchanged or self._is_cleared_cache(label, current_state, recorded_state):
                self._verified_labels.add(label)
            else:
                changed_labels.append(label)
        return changed_labels

    def _is_cleared_cache(self, label: str, current_state: str | None, recorded_state: str | None) -> bool:
        """Return whether `label` is a deleted cache, which looks like an input if it predates the calls."""
        if current_state is not None and not label.startswith("listing "):
            return False
        has_cache_name = current_state is None and label.startswith("file ") and CACHE_NAME.search(label)
        is_cache = bool(has_cache_name) or is_label_covered(label, self._all_written_labels)
        return is_cache and not self._snapshot.is_edited_output(label, recorded_state)

    def find_suspected_changes(self) -> list[str]:
        """Return the changed labels that the calls may have read without a trace event."""
        changed_references = [
            label
            for label in self.find_changed_labels(self.referenced_states)
            if (self.get_current_state(label) is not None or self._counts_when_removed(label))
            and not (is_label_covered(label, self._all_written_labels) and self._is_unedited_output(label))
        ]
        changed_files = [label for label in self._snapshot.find_changes() if label not in self.read_states]
        return list(dict.fromkeys([*changed_references, *changed_files, *self._find_unrecorded_variables()]))

    def _is_unedited_output(self, label: str) -> bool:
        """Return whether a file that calls write is as they left it, now and when it was recorded."""
        content_hash = self.get_current_state(label) or self.referenced_states[label]
        return not self._snapshot.is_edited_output(label, content_hash)

    def _counts_when_removed(self, label: str) -> bool:
        """Return False for the system's programs and libraries, which differ between machines."""
        kind, _, name = label.partition(" ")
        if Path(name).is_absolute():
            return label in self._relative_paths and may_be_input(name, self.blackbox.directory)
        return kind != "program"

    def _find_unrecorded_variables(self) -> list[str]:
        """Return the new variables that code which iterates over the environment may select."""
        if not self._enumerates_environment:
            return []
        names = filter(self.blackbox.static_references.source.may_name_variable, os.environ)
        labels = (f"environment {name}" for name in names if not SESSION_VARIABLE.fullmatch(name))
        return sorted(
            label for label in labels if label not in self.read_states and label not in self.referenced_states
        )

    @cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.blackbox, self.store, self.journal, self._is_traced)

    def _is_traced(self, label: str) -> bool:
        label_sets = (
            self.read_states,
            self.referenced_states,
            self.blackbox.fingerprinted_labels,
            self._written_labels,
        )
        normalized = normalize_label(label, self.blackbox.directory)
        if any(label in labels or normalized in labels for labels in label_sets):
            return True
        return label != normalized and label.partition(" ")[2] in self._relative_paths.values()

    def check_concurrent_runs(self) -> None:
        """Raise `StaleCacheError` if another run, such as from another shell, read other states."""
        self.reload_state()
        unverified_states = {
            label: value for label, value in self.read_states.items() if label not in self._verified_labels
        }
        is_pinned = self.blackbox.spec.version is not None
        if not is_pinned and (changed_labels := self.find_changed_labels(unverified_states)):
            raise StaleCacheError(f"Another run made these calls with a different {changed_labels[0]}.")
        if self.is_recorded:
            self._snapshot.begin_calls()

    def check_unchanged(self) -> None:
        """Raise `RunError` if a dependency that the calls read has changed, unless `version` is set."""
        if self.blackbox.spec.version is None and (changed_labels := self.find_changed_labels()):
            raise _build_change_error(changed_labels[0])

    def record_references(self, labels: list[str]) -> None:
        """Record the current state of those `labels` that calls were not seen to read."""
        files = [
            label for label in labels if label.startswith("file ") and label not in self.referenced_states
        ]
        self._snapshot.accept_changes([label for label in files if label not in self.read_states])
        for label in sorted(set(labels).difference(files)):
            self._record_reference(label)

    def _record_reference(self, label: str) -> None:
        if label not in self.read_states and label not in self.blackbox.fingerprinted_labels:
            state = self._apply_salt(
                label, compute_label_state(label, self.blackbox.directory), create_salt=True
            )
            self._record_state(self.referenced_states, label, state)

    def begin_calls(self) -> None:
        """Create the manifest and the snapshot, if they do not exist, before the first call."""
        if not self.is_recorded:
            self.record_references(self.blackbox.referenced_variable_labels)
            self.save()
        self._snapshot.begin_calls()

    def end_calls(self) -> None:
        """Record the files that the last calls wrote."""
        if "_snapshot" in vars(self):
            self._snapshot.flush()

    def adopt_untraced_calls(self) -> None:
        """Create the manifest for the untraced calls of version 0.1.0, from the static references."""
        with self.journal.lock_for_writing():
            self.reload_state()
            if self.is_recorded:
                return
            study_directory = self.blackbox.directory
            first_time, last_time = self.journal.get_time_span()
            paths = [
                path for path in self.blackbox.static_references.paths if may_be_input(path, study_directory)
            ]
            labels = {path: build_path_label("file", path, study_directory) for path in paths}
            mtimes = {
                label: signature[2] / 1e9
                for path, label in labels.items()
                if (signature := get_file_signature(path))
            }
            for label in [*labels.values(), *self.blackbox.referenced_variable_labels]:
                self._record_reference(label)
            self.mark_written(
                {label for label, mtime in mtimes.items() if first_time <= mtime <= last_time + 1}
            )
            self.save()

    def record_accesses(self, accesses: CallAccesses) -> None:
        """Record what a call read, before it is stored. Raise `RunError` if it has another fingerprint."""
        first_writes = accesses.written - self._written_labels
        self.mark_written(accesses.written)
        try:
            for label, state in accesses.states.items():
                if label not in self.blackbox.fingerprinted_labels and label not in self._written_labels:
                    self._classify_access(label, self._apply_salt(label, state, create_salt=True), accesses)
            if accesses.enumerated_environment and not self._enumerates_environment:
                self._enumerates_environment = True
                self.record_references(self._find_unrecorded_variables())
        finally:
            self.save()
            self._record_outputs(accesses, first_writes)

    def _record_outputs(self, accesses: CallAccesses, first_writes: set[str]) -> None:
        """Track the files that calls write. An edit of one matters if calls read it before they write it."""
        snapshot = self._snapshot
        for label in (accesses.written | accesses.states.keys()) & self._written_labels:
            if not label.startswith("file "):
                continue
            if label in accesses.written:
                is_read_back = label in first_writes and label in accesses.confirmed
                snapshot.record_output(label, is_reused=is_read_back or label in accesses.updated)
            elif label not in accesses.modified_before_read and label not in accesses.modified_after_read:
                snapshot.record_output_read(label)
            elif label in accesses.confirmed:
                is_updated = label in accesses.updated and label not in accesses.modified_before_read
                snapshot.record_untraced_change(label, is_reused=is_updated)
            else:
                snapshot.record_output(label)
        snapshot.end_call()

    def _classify_access(self, label: str, state: str | None, accesses: CallAccesses) -> None:
        """Record `label` as an input of the model, or as a file that the model writes.

        Compiled code writes without an audit event. So a file also counts as written if the call modified it
        before reading it, or if it changes in a second call. A single change may be the user's edit.
        """
        is_confirmed = label in accesses.confirmed
        was_modified_first = label in accesses.modified_before_read
        initial_signature = accesses.modified_after_read.get(label)
        is_pinned = self.blackbox.spec.version is not None
        if label in self.read_states:
            recorded_state = self.read_states[label]
            if state == recorded_state or label.startswith("environment ") or not is_confirmed or is_pinned:
                return
            was_modified = was_modified_first or initial_signature
            if was_modified and is_label_covered(label, self._all_written_labels):
                self.mark_written({label})
            elif not self.blackbox.spec.scheduler or self.get_current_state(label) != recorded_state:
                raise _build_change_error(label)
            return
        earlier_signature = self._changed_once.get(label, initial_signature)
        has_changed_twice = initial_signature and earlier_signature != initial_signature
        if was_modified_first or is_label_covered(label, self._written_labels) or has_changed_twice:
            self.mark_written({label})
        elif initial_signature:
            self._changed_once[label] = initial_signature
        elif is_confirmed and label in self._changed_once and not is_pinned:
            if is_label_covered(label, self._all_written_labels):
                self.mark_written({label})
                return
            self.read_states[label] = UNKNOWN_STATE
            raise StaleCacheError(f"The {label} changed during the first call that read it.")
        elif is_confirmed or label not in self.referenced_states:
            if state == self.get_current_state(label):
                self._record_state(self.read_states if is_confirmed else self.referenced_states, label, state)
            elif label not in self.referenced_states:
                # The model set the variable itself, or a cluster's workers see what this machine does not.
                self._record_reference(label)

    def _record_state(self, states: dict[str, str | None], label: str, state: str | None) -> None:
        self.referenced_states.pop(label, None)
        states[label] = state
        self._verified_labels.add(label)
        if states is self.read_states:
            self.new_labels.append(label)
        if Path(name := label.partition(" ")[2]).is_absolute():
            self._relative_paths[label] = os.path.relpath(name, self.blackbox.directory)

    def confirm_dependencies(self, labels: list[str]) -> None:
        """Move `labels` to `read_states`, after check calls have shown that they affect the results."""
        for label in labels:
            if label not in self.read_states:
                recorded_state = self.referenced_states.get(label, self._snapshot.get_recorded_hash(label))
                self._record_state(self.read_states, label, recorded_state)
        self.save()

    def mark_written(self, labels: set[str]) -> None:
        """Record that the calls write `labels`, which therefore are not inputs."""
        if new_labels := labels - self._written_labels:
            append_json_lines(self.journal.directory / WRITTEN_LABELS_FILE, sorted(new_labels))
            self._written_labels.update(new_labels)
            self._all_written_labels.update(new_labels)
            for label in new_labels:
                for states in (self.read_states, self.referenced_states, self._changed_once):
                    states.pop(label, None)

    @cached_property
    def _written_labels(self) -> set[str]:
        return set(read_json_lines(self.journal.directory / WRITTEN_LABELS_FILE))

    @cached_property
    def _all_written_labels(self) -> set[str]:
        return set().union(
            *map(read_json_lines, self.journal.directory.parent.glob(f"*/{WRITTEN_LABELS_FILE}"))
        )

    def _apply_salt(self, label: str, state: str | None, *, create_salt: bool = False) -> str | None:
        """Return `state`, salted and rehashed for an environment variable, which may hold a secret."""
        if not (state and label.startswith("environment ")):
            return state
        path = self.store.directory / "salt.json"
        if create_salt and not path.exists():
            with hold_lock(path.with_suffix(".lock")):
                if not path.exists():
                    write_json(path, token_hex(16))
        return _compute_slow_hash(state, str(read_json(path)))


@lru_cache
def _compute_slow_hash(text: str, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", text.encode(), salt.encode(), HASH_ROUNDS).hex()


def _build_change_error(label: str) -> RunError:
    return RunError(
        f"The {label} changed during the run. The calls made before that are saved; run again to screen "
        "the new black box, or undo the change to go on. If it has no bearing on results, set "
        "blackbox.version."
    )
