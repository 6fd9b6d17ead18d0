"""Content hashes, and durable writes that are atomic."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import Any

from vitalfew.utils.posix import sync_directory, sync_file


def hash_json(value: Any) -> str:
    """Return a short hash of the JSON data `value`, which depends on the order of each mapping's keys."""
    return hash_bytes(json.dumps(value).encode())[:24]


def hash_bytes(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_file(path: Path) -> str | None:
    """Return the SHA-256 of the file `path`, or None if it does not exist."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents durably, so that a file in it survives a power cut."""
    if not directory.is_dir():
        make_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        sync_directory(directory.parent)


def _append_and_sync(path: Path, content: bytes | memoryview) -> int:
    with path.open("ab") as file:
        file.write(content)
        file.flush()
        sync_file(file.fileno())
        return file.tell()


def append_durably(path: Path, content: bytes) -> int:
    """Append `content` to `path`, and return the file's new size once the content is durable."""
    if not path.exists():
        make_directory(path.parent)
        path.touch()
        sync_directory(path.parent)
    return _append_and_sync(path, content)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Replace the file `path` by `content`, durably. After a crash it holds the old content or the new."""
    make_directory(path.parent)
    temporary_path = path.with_name(f".{token_hex(6)}.draft")
    try:
        _append_and_sync(temporary_path, content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode())


def read_json(path: Path) -> Any:
    """Return the JSON document in `path`, or None if the file is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return None


def append_json_lines(path: Path, values: Iterable[Any]) -> None:
    # Each line starts with its line break, so that it is never joined to a line that a crash truncated.
    append_durably(path, "".join(f"\n{json.dumps(value)}" for value in values).encode())


def read_json_lines(path: Path) -> Iterator[Any]:
    """Yield the value of each intact line of `path`."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            yield json.loads(line)
