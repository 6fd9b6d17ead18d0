"""The static part of a fingerprint: the files, packages and settings that are known before any call."""

import os
from pathlib import Path
from typing import Any, Protocol

from vitalfew.provenance.labels import build_path_label, compute_content_hash
from vitalfew.provenance.static_references import StaticReferences
from vitalfew.study.schema import BlackboxSpec
from vitalfew.utils.errors import InputError

# A fingerprint with this part depends on the study's name, and not on any traced dependency.
STUDY_NAME_PART = "study name"


class SourceManifest:
    """What determines a simulator's results. Its adapter fills this in.

    The keys and values of `code_parts` and `interface_parts` are hashed into the fingerprint, so a change
    to their spelling invalidates every stored call.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # File hashes and package versions, by label. `blackbox.version` replaces them in the fingerprint.
        self.code_parts: dict[str, Any] = {}
        # How the simulator is invoked. These stay in the fingerprint when `blackbox.version` is set.
        self.interface_parts: dict[str, Any] = {}
        # The data files to hash and to send to a cluster, by relative path.
        self.files: dict[str, Path] = {}
        # The user's Python modules: their source by path, and their path by the name used on a cluster.
        self.modules: dict[Path, bytes] = {}
        self.module_paths: dict[str, Path] = {}
        # The content hash of each path that `add_file_hash` was given.
        self.file_hashes: dict[Path, str | None] = {}
        # The labels of the programs that are hashed here and that the tracer reports by name.
        self.program_labels: set[str] = set()

    def get_relative_path(self, path: Path) -> str:
        return os.path.relpath(path, self.directory)

    def add_files(self, pattern: str, key: str = "blackbox.files") -> None:
        """Add the files that `pattern` matches: a file, a directory or a wildcard. Errors name `key`."""
        literal_path = Path(os.path.normpath(self.directory / pattern))
        is_literal = literal_path.exists() or Path(pattern).is_absolute()
        files = {}
        for match in [literal_path] if is_literal else sorted(self.directory.glob(pattern)):
            for path in sorted(match.rglob("*")) if match.is_dir() else [match]:
                name = self.get_relative_path(path)
                if path.is_file() and {"__pycache__", ".vitalfew"}.isdisjoint(Path(name).parts):
                    files[name] = path
        if not files:
            raise InputError(f"{key}: nothing matches '{pattern}' in {self.directory}.")
        self.files |= files

    def add_file_hash(self, label: str, path: Path) -> None:
        """Hash `path` into the fingerprint under `label`, without sending it to a cluster."""
        self.file_hashes[path] = self.code_parts[label] = compute_content_hash(path)

    def get_hashed_labels(self) -> set[str]:
        """Return the tracer's labels for the files and programs that `code_parts` covers."""
        paths = (*self.file_hashes, *self.modules)
        return {build_path_label("file", path, self.directory) for path in paths} | self.program_labels


class TraceableBlackbox(Protocol):
    """What dependency tracking reads from a black box."""

    spec: BlackboxSpec
    directory: Path
    input_names: list[str]
    fingerprint_parts: dict[str, Any]
    pinned_parts: dict[str, Any]
    fingerprinted_labels: set[str]

    @property
    def static_references(self) -> StaticReferences: ...

    @property
    def referenced_variable_labels(self) -> list[str]: ...

    @property
    def may_read_untraced_files(self) -> bool: ...

    @property
    def traces_declared_files(self) -> bool: ...
