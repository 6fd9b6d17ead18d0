"""A snapshot of the files near a black box, as they were when its calls were validated or had ended.

Compiled code opens files without an audit event, so any file that differs from the snapshot may have
changed the results. Check calls decide whether it has.
"""

import os
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from vitalfew.provenance.command_scanner import OUTPUT_SUFFIXES
from vitalfew.provenance.labels import (
    build_path_label,
    compute_content_hash,
    get_content_signature,
    normalize_label,
)
from vitalfew.provenance.observer import CLOCK_LAG_NS
from vitalfew.provenance.paths import is_study_file
from vitalfew.provenance.sources import TraceableBlackbox
from vitalfew.store.files import append_json_lines, read_json, read_json_lines
from vitalfew.store.journal import Journal
from vitalfew.store.store import Store

SNAPSHOT_METADATA_NAME = "snapshot"
# In the store, the paths of the tables that commands wrote.
EXPORTS_FILE = "exports.jsonl"
# The stored state of a file whose earlier content was not hashed. It equals no hash.
UNKNOWN_STATE = "as it was before it changed"
# A scan skips any directory with more entries than this.
MAX_DIRECTORY_ENTRIES = 5_000
# A scan is breadth-first, and skips the remaining directories after this many entries.
MAX_SCAN_ENTRIES = 20_000
# Files are hashed smallest first, up to this total. The others are compared by size and modification time.
MAX_HASHED_BYTES = 200_000_000
# While calls run, the time between two scans is at least this multiple of the time that one takes.
SCAN_INTERVAL_FACTOR = 50
# Hidden files, editors' backups and locks, SQLite's side files, and Python code, whose loading is traced.
IGNORED_NAME = re.compile(r"[.#~].*|.*(~|-wal|-shm|-journal|\.pyc?)|__pycache__|node_modules", re.DOTALL)
# A directory with all the entries of one set is a store, a Python environment or a cache.
IGNORED_DIRECTORY_MARKERS = (
    {"format.json", "studies.json"},
    {"pyvenv.cfg"},
    {"conda-meta"},
    {"CACHEDIR.TAG"},
)
DOCUMENT_SUFFIXES = (
    *OUTPUT_SUFFIXES,
    ".md",
    ".rst",
    ".tex",
    ".html",
    ".ipynb",
    ".docx",
    ".pptx",
    ".jpg",
    ".bak",
)
DOCUMENT_STEM = re.compile(
    r"readme|notes?|todo|licen[cs]e|changelog|requirements|pyproject|log", re.IGNORECASE
)

type Signature = tuple[int, ...]


class FileState(NamedTuple):
    signature: Signature
    content_hash: str | None = None

    def matches_file(self, path: Path) -> bool:
        signature = get_content_signature(path)
        if signature is None or signature == self.signature:
            return signature is not None
        if self.content_hash:
            return compute_content_hash(path) == self.content_hash
        # Sizes and modification times, which moving a directory preserves.
        return signature[::2] == self.signature[::2]


class DirectoryScan(NamedTuple):
    signatures: dict[str, Signature]
    # The labels of the files and directories that it does not cover.
    skipped: set[str]


def record_export(store: Store, path: Path) -> None:
    """Exclude a file that a command wrote from the snapshots of this store."""
    with suppress(OSError):
        append_json_lines(
            store.directory / EXPORTS_FILE, [os.path.relpath(path.resolve(), store.directory.resolve())]
        )


def scan_directories(roots: list[Path], study_directory: Path) -> DirectoryScan:
    scan, queue, visited, entry_count = DirectoryScan({}, set()), deque(roots), set[Path](), 0
    redirected_inodes = _get_redirected_inodes()
    while queue:
        directory, entries = queue.popleft(), None
        with suppress(OSError):
            if entry_count < MAX_SCAN_ENTRIES and (resolved := directory.resolve()) not in visited:
                visited.add(resolved)
                with os.scandir(directory) as iterator:
                    entries = {entry.name: entry for entry in islice(iterator, MAX_DIRECTORY_ENTRIES + 1)}
                entry_count += len(entries)
        if entries is None or len(entries) > MAX_DIRECTORY_ENTRIES:
            scan.skipped.add(build_path_label("file", directory, study_directory))
            continue
        if any(markers <= entries.keys() for markers in IGNORED_DIRECTORY_MARKERS):
            continue
        for name, entry in sorted(entries.items()):
            if IGNORED_NAME.fullmatch(name):
                continue
            label = build_path_label("file", entry.path, study_directory)
            if signature := get_content_signature(entry.path):
                if signature[1] in redirected_inodes or is_study_file(entry.path):
                    scan.skipped.add(label)
                else:
                    scan.signatures[label] = signature
            elif os.path.isdir(entry.path):  # noqa: PTH112
                queue.append(Path(entry.path))
    return scan


def _get_redirected_inodes() -> set[int]:
    """The inodes of this process's standard output and error."""
    inodes = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            inodes.add(os.fstat(descriptor).st_ino)
    return inodes


class Snapshot:
    """The snapshot of one fingerprint. Files are keyed by their labels."""

    def __init__(
        self, blackbox: TraceableBlackbox, store: Store, journal: Journal, is_traced: Callable[[str], bool]
    ) -> None:
        """`is_traced` returns whether a label is known to be read or written. Scans omit those files."""
        self._blackbox, self._store, self._journal, self._is_traced = blackbox, store, journal, is_traced
        # The files that the calls did not write, and those that they did, in their last state.
        self._baseline: dict[str, FileState] = {}
        self._outputs: dict[str, FileState] = {}
        # The outputs that later calls may read, such as a configuration file that the first call creates.
        self._reused_outputs: set[str] = set()
        self._skipped: set[str] = set()
        # The signature of the stored snapshot, as it was last loaded or saved.
        self._metadata_signature: Signature | None = None
        self._changed_once: set[str] = set()
        self._last_scan: DirectoryScan | None = None
        self._next_scan_time = 0.0
        # When the last call ended, unless a scan has followed it.
        self._unscanned_call_ns: int | None = None
        self._is_dirty, self._has_begun = False, False
        self._merge_metadata()

    def find_changes(self) -> list[str]:
        """Return the labels of the files that calls may have read and that have changed since."""
        self.flush()
        self._merge_metadata()
        if not self._metadata_signature:
            return []
        scan = self._scan_files()
        skipped = self._skipped | scan.skipped
        changes = [
            label
            for label in self._baseline.keys() | scan.signatures.keys()
            if not self._is_traced(label)
            and not self._is_unchanged(label, scan.signatures.get(label))
            and self._may_be_input(label, is_new=label not in self._baseline and label not in self._outputs)
            and skipped.isdisjoint([label, *(label[: match.start()] for match in re.finditer("/", label))])
        ]
        changes += [
            label
            for label in self._reused_outputs
            if not self._is_unchanged(label, self._get_signature(label))
        ]
        if not changes:
            return []
        outputs = self._load_all_outputs()
        return sorted({label for label in changes if not self._is_left_by_calls(label, outputs)})

    def get_recorded_hash(self, label: str) -> str | None:
        """Return the content hash in the snapshot, or None if the file did not exist."""
        state = self._baseline.get(label) or self._outputs.get(label)
        if state is None:
            return None
        return state.content_hash or UNKNOWN_STATE

    def is_edited_output(self, label: str, recorded_hash: str | None) -> bool:
        """Return whether calls generate this file, but never with the content `recorded_hash`."""
        hashes = {outputs[label].content_hash for outputs in self._load_all_outputs() if label in outputs}
        return bool(hashes) and hashes.isdisjoint({recorded_hash, None})

    def begin_calls(self) -> None:
        """Add the new files that are not suspected changes to the baseline, as calls may read them."""
        if self._has_begun:
            return
        self._has_begun, changes = True, set(self.find_changes())
        self._last_scan = scan = self._scan_files()
        known_labels = self._baseline.keys() | self._outputs.keys() | changes
        new_states = {
            label: FileState(signature)
            for label, signature in scan.signatures.items()
            if label not in known_labels
        }
        if new_states or not self._metadata_signature or scan.skipped - self._skipped:
            self._baseline |= new_states
            self._skipped |= scan.skipped
            self._save_metadata()

    def accept_changes(self, labels: list[str]) -> None:
        """Record the current state of `labels`, after check calls have reproduced the stored results."""
        self._merge_metadata()
        for label in labels:
            self._baseline.pop(label, None)
            if signature := self._get_signature(label):
                states = self._outputs if label in self._outputs else self._baseline
                states[label] = FileState(signature)
        if labels:
            self._save_metadata()

    def record_output(self, label: str, *, is_reused: bool | None = None) -> None:
        """Record the state in which a call left a file. By default `is_reused` stays as it is."""
        if not (signature := self._get_signature(label)):
            return
        if self._differs_from_output(label, signature):
            self._outputs[label], self._is_dirty = FileState(signature), True
            self._baseline.pop(label, None)
        if is_reused is not None and is_reused != (label in self._reused_outputs):
            self._reused_outputs ^= {label}
            self._is_dirty = True

    def record_output_read(self, label: str) -> None:
        """Record that a call has read an earlier call's output."""
        if label not in self._reused_outputs:
            self.record_output(label, is_reused=True)

    def record_untraced_change(self, label: str, *, is_reused: bool | None = None) -> None:
        """Record a change during a call. The first may be the user's edit, so only later ones count."""
        if self._differs_from_output(label, self._get_signature(label)):
            if label in self._changed_once or not (label in self._baseline or label in self._outputs):
                self.record_output(label, is_reused=is_reused)
            self._changed_once.add(label)

    def end_call(self) -> None:
        self._unscanned_call_ns = time.time_ns()
        if time.monotonic() >= self._next_scan_time:
            self.flush()

    def flush(self) -> None:
        """Attribute to the calls what changed while they ran, and store the snapshot."""
        if self._unscanned_call_ns is None:
            return
        start_time, deadline_ns = time.monotonic(), self._unscanned_call_ns + CLOCK_LAG_NS
        previous, self._unscanned_call_ns = self._last_scan, None
        self._last_scan = scan = self._scan_files()
        changes = scan.signatures.items() - previous.signatures.items() if previous else set()
        outputs = self._load_all_outputs() if any(label in self._baseline for label, _ in changes) else []
        for label, signature in changes:
            if signature[3] > deadline_ns:
                continue
            if label not in self._baseline or any(label in states for states in outputs):
                self.record_output(label)
            else:
                self.record_untraced_change(label)
        if self._is_dirty:
            self._merge_metadata()
            self._save_metadata()
        self._next_scan_time = time.monotonic() + SCAN_INTERVAL_FACTOR * (time.monotonic() - start_time)

    def _scan_files(self) -> DirectoryScan:
        directory = self._blackbox.directory
        roots = [directory, *(directory / name for name in self._blackbox.static_references.directories)]
        scan = scan_directories(roots if self._blackbox.may_read_untraced_files else [], directory)
        scan.skipped.update(self._excluded_labels)
        signatures = {label: value for label, value in scan.signatures.items() if not self._is_traced(label)}
        return DirectoryScan(signatures, scan.skipped)

    @cached_property
    def _excluded_labels(self) -> set[str]:
        """The labels of the tables that vitalfew itself writes or reads."""
        directory, store_directory = self._blackbox.directory, self._store.directory.resolve()
        paths = [store_directory / name for name in read_json_lines(store_directory / EXPORTS_FILE)]
        paths += [directory / name for name in self._blackbox.spec.earlier]
        names = (
            name for path in paths for name in (os.path.normpath(path), os.path.relpath(path, directory))
        )
        return {build_path_label("file", name, directory) for name in names}

    def _may_be_input(self, label: str, *, is_new: bool) -> bool:
        """Return whether calls may read the file. A new one needs its suffix or directory in the code."""
        path, source = Path(label.partition(" ")[2]), self._blackbox.static_references.source
        if source.has_computed_suffix(path.suffix):
            return True
        if path.name.endswith(DOCUMENT_SUFFIXES) or DOCUMENT_STEM.fullmatch(path.stem):
            return False
        if not is_new:
            return True
        is_output_directory = any(other.startswith(f"file {path.parent}/") for other in self._outputs)
        return not is_output_directory and any(map(source.has_path_component, path.parent.parts))

    def _is_unchanged(self, label: str, signature: Signature | None) -> bool:
        if state := self._baseline.get(label):
            return state.signature == signature or state.matches_file(self._get_path(label))
        return not self._differs_from_output(label, signature)

    def _differs_from_output(self, label: str, signature: Signature | None) -> bool:
        """Return whether the file differs from the recorded output. A deleted file never differs."""
        state = self._outputs.get(label)
        return signature is not None and (state is None or state.signature != signature)

    def _is_left_by_calls(self, label: str, outputs: list[dict[str, FileState]]) -> bool:
        """Return whether any fingerprint's calls wrote the file as it is, or was before its deletion."""
        aliases = {label, normalize_label(label, self._blackbox.directory)}
        states = [states[alias] for states in outputs for alias in aliases if alias in states]
        if self._get_signature(label):
            return any(state.matches_file(self._get_path(label)) for state in states)
        return bool(states) and not self.is_edited_output(label, self.get_recorded_hash(label))

    def _load_all_outputs(self) -> list[dict[str, FileState]]:
        snapshots = map(read_json, self._journal.directory.parent.glob(f"*/{SNAPSHOT_METADATA_NAME}.json"))
        return [self._outputs, *(_parse_states(metadata["outputs"]) for metadata in snapshots if metadata)]

    def _get_path(self, label: str) -> Path:
        return self._blackbox.directory / label.partition(" ")[2]

    def _get_signature(self, label: str) -> Signature | None:
        return get_content_signature(self._get_path(label))

    def _merge_metadata(self) -> None:
        """Load what any run has stored. Of two states of an output, the later is kept."""
        signature = get_content_signature(self._journal.directory / f"{SNAPSHOT_METADATA_NAME}.json")
        if signature == self._metadata_signature or not (
            metadata := self._journal.read_metadata(SNAPSHOT_METADATA_NAME)
        ):
            return
        self._metadata_signature = signature
        for label, state in _parse_states(metadata["outputs"]).items():
            if state.signature[3] >= self._outputs.get(label, state).signature[3]:
                self._outputs[label] = state
        baseline = _parse_states(metadata["baseline"])
        self._baseline = {label: state for label, state in baseline.items() if label not in self._outputs}
        self._reused_outputs.update(metadata["reused_outputs"])
        self._skipped.update(metadata["skipped"])

    def _save_metadata(self) -> None:
        remaining_bytes = MAX_HASHED_BYTES
        comparable = [(self._baseline, label) for label in self._baseline] + [
            (self._outputs, label)
            for label in self._outputs
            if label in self._reused_outputs or not self._is_traced(label)
        ]
        for states, label in sorted(comparable, key=lambda item: item[0][item[1]].signature[0]):
            signature, known_hash = states[label]
            remaining_bytes -= signature[0]
            if remaining_bytes >= 0 and not known_hash and self._get_signature(label) == signature:
                states[label] = FileState(signature, compute_content_hash(self._get_path(label)))
        metadata = {"baseline": self._baseline, "outputs": self._outputs, "skipped": sorted(self._skipped)}
        # A full disk must not lose the call that is about to be stored.
        with suppress(OSError):
            self._journal.write_metadata(
                SNAPSHOT_METADATA_NAME, metadata | {"reused_outputs": sorted(self._reused_outputs)}
            )
            self._metadata_signature = get_content_signature(
                self._journal.directory / f"{SNAPSHOT_METADATA_NAME}.json"
            )
            self._is_dirty = False


def _parse_states(stored: dict[str, list]) -> dict[str, FileState]:
    return {
        label: FileState(tuple(signature), content_hash)
        for label, (signature, content_hash) in stored.items()
    }
