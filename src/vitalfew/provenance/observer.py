"""Conversion of one call's trace events to its dependencies, without those that cannot affect a result."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from vitalfew.provenance.accesses import EVENTS_FILE, CallAccesses
from vitalfew.provenance.labels import (
    CREDENTIAL,
    SESSION_VARIABLE,
    SHELL_VARIABLE,
    build_path_label,
    compute_content_hash,
    compute_label_state,
    list_matching_paths,
)
from vitalfew.provenance.paths import (
    is_inside,
    is_installed,
    is_study_file,
    is_system,
    is_transient,
    may_be_input,
)
from vitalfew.provenance.tracer import get_file_signature

# A file's times come from a clock that may lag this much.
CLOCK_LAG_NS = 20_000_000


class AccessObserver:
    """Reads the trace events of one worker process."""

    def __init__(
        self, study_directory: str, scratch_directory: Path, polled_paths: Sequence[str] = ()
    ) -> None:
        self._directory = study_directory
        self._polled_paths = polled_paths
        scratch_root = scratch_directory.parent
        self._scratch_prefixes = (f"{scratch_root}{os.sep}", f"{scratch_root.resolve()}{os.sep}")
        self._libraries: set[str] = set()
        self._call_count = 0
        self._events_path = scratch_directory / EVENTS_FILE
        self._events_path.touch()

    def begin_call(self) -> None:
        """Record the start time by the file system's clock, and the signatures of the polled paths."""
        self._events_path.touch()
        marker = self._events_path.stat()
        self._device = marker.st_dev
        self._start_disk_ns = marker.st_ctime_ns
        self._start_local_ns = time.time_ns()
        # Within one tick of the clock, a running model may write, but one that has yet to load cannot.
        if self._call_count:
            self._start_local_ns -= CLOCK_LAG_NS
        else:
            self._start_disk_ns += 1
        self._polled_events = [("mention", path, get_file_signature(path)) for path in self._polled_paths]

    def end_call(self, process_id: int) -> CallAccesses:
        """Return the accesses since `begin_call`, and clear the events file."""
        lines = self._events_path.read_text("ascii").splitlines(keepends=True)
        if lines:
            os.truncate(self._events_path, 0)
        events: list[Any] = [*self._polled_events]
        for line in lines:
            # A line may have been cut by a kill.
            with suppress(SyntaxError, ValueError):
                events.append(ast.literal_eval(line))
        self._call_count += 1
        # Libraries load early and the search is slow, so it runs only after calls 1, 2, 4, 8 and so on.
        if self._call_count.bit_count() == 1:
            events += self._build_library_events(_find_mapped_libraries(process_id))
        for program in [name for kind, name, *_ in events if kind == "program"]:
            if not is_installed(program, self._directory) and (signature := get_file_signature(program)):
                events += self._build_library_events(_find_linked_libraries(program, signature))
        accesses = CallAccesses()
        for kind, name, *details in events:
            self._add_event(accesses, kind, name, *details)
        return accesses

    def _build_library_events(self, paths: set[str]) -> list[Any]:
        new_paths, self._libraries = paths - self._libraries, paths | self._libraries
        user_paths = [path for path in new_paths if may_be_input(path, self._directory)]
        return [
            ("name" if is_inside(path, self._directory) else "mention", path, get_file_signature(path))
            for path in user_paths
        ]

    def _add_event(
        self, accesses: CallAccesses, kind: str, name: str, initial_state: Any = None, detail: str = ""
    ) -> None:
        if kind == "run":
            accesses.ran_program = True
        elif kind == "enumerate":
            accesses.enumerated_environment = True
        elif kind == "environment":
            if not (SESSION_VARIABLE if detail == "user" else SHELL_VARIABLE).fullmatch(name):
                may_be_harmless = SHELL_VARIABLE.fullmatch(name) or CREDENTIAL.fullmatch(name)
                accesses.record_state(
                    f"environment {name}",
                    initial_state,
                    is_confirmed=detail == "user" and not may_be_harmless,
                )
        elif name.startswith(self._scratch_prefixes) or is_transient(name, self._directory):
            pass
        elif kind == "list":
            if detail == "user" or not is_installed(name, self._directory):
                self._add_listing(accesses, name, is_confirmed=detail == "user")
        elif kind in ("probe", "mkdir"):
            self._add_probe(accesses, kind, name, initial_state, was_directory=bool(detail))
        elif kind == "program":
            self._add_program(accesses, name, initial_state, detail)
        elif kind == "read" and detail == "user" and is_system(name, self._directory):
            # Compiled libraries have no frames, so their reads are attributed to the user's code.
            self._add_file(accesses, "mention", name, initial_state)
        elif detail == "user" or not is_installed(name, self._directory):
            self._add_file(accesses, kind, name, initial_state, detail)

    def _add_listing(self, accesses: CallAccesses, pattern: str, *, is_confirmed: bool) -> None:
        directory, label = Path(pattern).parent, build_path_label("listing", pattern, self._directory)
        # Unrelated files appear and disappear in these directories.
        is_temporary = directory == Path(tempfile.gettempdir())
        is_shared = is_temporary or Path(self._directory).is_relative_to(directory)
        if label == "listing *" or (is_shared and pattern.endswith("/*")):
            return
        accesses.record_state(label, compute_label_state(label, self._directory), is_confirmed=is_confirmed)
        if any(map(self._is_modified_during_call, list_matching_paths(pattern, self._directory))):
            accesses.modified_before_read.add(label)

    def _add_probe(
        self, accesses: CallAccesses, kind: str, path: str, initial_state: Any, *, was_directory: bool
    ) -> None:
        """Add a stat or mkdir. A probed file's content counts, since compiled code may then read it."""
        directory = self._directory
        if Path(directory).is_relative_to(path) or not may_be_input(path, directory) or is_study_file(path):
            return
        label = build_path_label("path", path, directory)
        if initial_state or get_file_signature(path):
            self._add_file(accesses, "probe", path, initial_state)
        elif kind == "mkdir" or bool(current_state := compute_label_state(label, directory)) != was_directory:
            accesses.written.add(label)
        else:
            accesses.record_state(label, current_state, is_confirmed=False)

    def _add_program(self, accesses: CallAccesses, path: str, initial_state: Any, program_name: str) -> None:
        if Path(path).resolve() == Path(sys.executable).resolve():
            return
        # An update of the system's programs seldom changes results.
        kind = "mention" if is_system(path, self._directory) else "name"
        is_on_path = (
            os.sep not in program_name
            and shutil.which(program_name) == path
            and not is_inside(path, self._directory)
        )
        self._add_file(
            accesses, kind, path, initial_state, label=f"program {program_name}" if is_on_path else ""
        )

    def _add_file(
        self,
        accesses: CallAccesses,
        kind: str,
        path: str,
        initial_signature: Any,
        origin: str = "",
        label: str = "",
    ) -> None:
        """Add an access of `kind` to a file, whose signature at that time was `initial_signature`."""
        label = label or build_path_label("file", path, self._directory)
        final_signature = get_file_signature(path)
        has_changed = final_signature != initial_signature
        was_created = has_changed and initial_signature is None
        has_existed = bool(final_signature or initial_signature)
        if (has_changed and kind in ("read", "update")) or (was_created and kind == "probe"):
            accesses.updated.add(label)
        if kind == "write" or was_created or (has_changed and kind in ("update", "output")):
            if has_existed:
                accesses.written.add(label)
        elif kind == "output":
            pass
        elif kind == "reread":
            accesses.confirmed.add(label)
        elif has_existed or kind == "mention" or (kind, origin) == ("read", "user"):
            is_confirmed = kind not in ("mention", "probe")
            accesses.record_state(label, compute_content_hash(path), is_confirmed=is_confirmed)
            if initial_signature and self._is_modified_during_call(Path(path), initial_signature[-1]):
                accesses.modified_before_read.add(label)
            elif has_changed:
                accesses.modified_after_read[label] = str(initial_signature)

    def _is_modified_during_call(self, path: Path, ctime_ns: int | None = None) -> bool:
        """Return whether `path` is missing or was changed after the call began, by `ctime_ns` if given."""
        try:
            status = path.stat()
        except OSError:
            return True
        start_ns = self._start_disk_ns if status.st_dev == self._device else self._start_local_ns
        return (ctime_ns or status.st_ctime_ns) >= start_ns


def _find_mapped_libraries(process_id: int) -> set[str]:
    """Return the executable files that a process has mapped, on systems with /proc."""
    try:
        lines = os.fsdecode(Path(f"/proc/{process_id}/maps").read_bytes())
    except OSError:
        return set()
    return set(re.findall(r"^\S+ r-x\S* \S+ \S+ \S+ +(/.*?)(?<!\(deleted\))$", lines, re.MULTILINE))


@lru_cache
def _find_linked_libraries(program: str, signature: object) -> set[str]:
    """Return the libraries that `program` links, on systems with ldd. `signature` only keys the cache."""
    try:
        listing = subprocess.run(["ldd", program], capture_output=True, timeout=30).stdout
    except OSError, subprocess.TimeoutExpired:
        return set()
    return {os.path.normpath(path) for path in re.findall(r"\s(/.*) \(0x", os.fsdecode(listing))}
