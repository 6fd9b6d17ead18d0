"""The evaluations of one simulator: append-only files, one for each writer, with checksummed lines."""

import gzip
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from secrets import token_hex
from typing import Any, ClassVar, NamedTuple

from pydantic_core import from_json, to_json

from vitalfew.data.requests import EvaluationRequest, PointKey, Role
from vitalfew.store.files import (
    append_durably,
    hash_bytes,
    hash_json,
    read_json,
    write_atomically,
    write_json,
)
from vitalfew.store.locks import hold_lock
from vitalfew.store.store import Store
from vitalfew.utils.errors import RunError
from vitalfew.utils.posix import DISK_FULL_ERRNOS, allocate_file
from vitalfew.utils.records import StoredRecord

# A longer text is compressed into a file of its own.
MAX_INLINE_TEXT_LENGTH = 4_096
# Disk space that is reserved so that running evaluations can still be saved when the disk fills.
RESERVE_BYTES = 8_000_000
# The stored keys of a record that are omitted when they are empty.
OPTIONAL_KEYS = ("replicates", "seeds", "roles")
# The names of metadata files.
RETRYABLE_METADATA = "pardoned"
REVISION_METADATA = "revision"
# A token that changes whenever results are submitted that were not requested.
UNSOLICITED_METADATA = "unasked"


@dataclass(eq=False)
class JournalRecord(StoredRecord):
    """One invocation of the simulator, at one point or, for a matrix function, at several.

    Attributes
    ----------
    points : dict
        The values of each input, with one entry for each point.
    attempts : list of int
        The attempt number of each point, from 1. An imported result has the negated number of its import,
        and is returned only where that number is requested.
    status : {"ok", "error", "timeout", "crash"}
        Whether an "ok" record lacks an output depends on how the study parses it.
    error : str
    values : dict or None
        What a function returned or a user submitted, by name, with one entry for each point.
    texts : dict
        Standard output, standard error, and the files that a program wrote.
    seconds, timeout, end_time : float
        The duration of the invocation, its time limit, and the Unix time at which it ended.
    replicates, seeds, roles : list
        Those fields of each point's request. Empty where all have their defaults.
    """

    points: dict[str, list[Any]]
    attempts: list[int]
    status: str = "ok"
    error: str = ""
    values: dict[str, list[Any]] | None = None
    texts: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    timeout: float | None = None
    end_time: float = field(default_factory=time.time)
    replicates: list[int] = field(default_factory=list)
    seeds: list[int | None] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)

    SCHEMA: ClassVar = {
        "points": "points",
        "attempts": "attempts",
        "status": "status",
        "error": "error",
        "values": "values",
        "texts": "texts",
        "seconds": "seconds",
        "timeout": "timeout",
        "ended": "end_time",
        "replicates": "replicates",
        "seeds": "seeds",
        "roles": "roles",
    }

    @classmethod
    def from_requests(
        cls, names: Sequence[str], requests: Sequence[EvaluationRequest], attempts: list[int], **fields: Any
    ) -> JournalRecord:
        """Build the record that answers `requests`, whose inputs have the sorted `names`."""
        replicates = [request.replicate_index for request in requests]
        seeds = [request.seed for request in requests]
        roles: list[str] = [request.role for request in requests]
        return cls(
            build_input_columns(names, requests),
            attempts,
            replicates=replicates if any(replicates) else [],
            seeds=seeds if set(seeds) != {None} else [],
            roles=roles if set(roles) != {Role.UNKNOWN} else [],
            **fields,
        )

    @property
    def replicate_indices(self) -> list[int]:
        return self.replicates or [0] * len(self.attempts)

    @cached_property
    def keys(self) -> list[PointKey]:
        """The cache key of each point: its values in the order of their names, then its replicate index."""
        columns = (self.points[name] for name in sorted(self.points))
        return list(zip(*columns, self.replicate_indices, strict=True))


def build_input_columns(names: Sequence[str], requests: Sequence[EvaluationRequest]) -> dict[str, list[Any]]:
    """Return the values of each input over `requests`, whose inputs have the sorted `names`."""
    points = [request.point for request in requests]
    # `zip(*points)` would allocate one iterator for each point, and is several times slower.
    return {name: list(map(itemgetter(index), points)) for index, name in enumerate(names)}


class Observation(NamedTuple):
    """The result of one request: row `row` of `record`.

    The record holds the raw result. `OutputReader` parses the outputs from it for the current study.
    """

    record: JournalRecord
    row: int

    @property
    def attempt(self) -> int:
        return self.record.attempts[self.row]

    @property
    def role(self) -> Role:
        if self.attempt < 0:
            return Role.IMPORTED
        return Role(self.record.roles[self.row]) if self.record.roles else Role.UNKNOWN

    @property
    def seed(self) -> int | None:
        return self.record.seeds[self.row] if self.record.seeds else None

    @property
    def cost(self) -> float:
        """The cost in evaluations of the study's simulator."""
        return 0.0 if self.attempt < 0 else 1.0


class Journal:
    """The stored evaluations and metadata of the simulator whose fingerprint is `source`."""

    def __init__(self, store: Store, source: str) -> None:
        self.source, self.directory = source, store.directory / "calls" / source
        self.is_disk_full = False
        self._store = store
        # By sorted input names and then by cache key: the observation with the highest attempt number.
        self._latest: dict[tuple[str, ...], dict[PointKey, Observation]] = {}
        # By sorted input names, cache key and attempt number: the superseded and the imported observations.
        self._other_attempts: dict[tuple[tuple[str, ...], PointKey, int], Observation] = {}
        self._read_offsets: dict[str, int] = {}
        self._write_path: Path | None = None
        self._damaged_line_count = 0

    @property
    def is_in_use(self) -> bool:
        """Whether evaluations were made or requested under this fingerprint, even if removed since."""
        return any(self.directory.glob("*.journal")) or any(self.directory.glob("*.json"))

    @property
    def variable_sets(self) -> list[tuple[str, ...]]:
        """The sorted names of each set of inputs that has observations."""
        return [names for names, observations in self._latest.items() if observations]

    def get_latest(self, names: Sequence[str]) -> dict[PointKey, Observation]:
        """Return the live index of the last observation by cache key, for the inputs `names`."""
        return self._latest.setdefault(tuple(sorted(names)), {})

    def get_observation(self, names: Sequence[str], key: PointKey, attempt: int) -> Observation | None:
        """Return the observation of the inputs `names` with cache key `key` and attempt number `attempt`."""
        latest = self.get_latest(names).get(key)
        if latest and latest.attempt == attempt:
            return latest
        return self._other_attempts.get((tuple(sorted(names)), key, attempt))

    def get_time_span(self) -> tuple[float, float]:
        """Return the Unix times at which the first loaded evaluation began and the last one ended."""
        records = {record for observations in self._latest.values() for record, _ in observations.values()}
        start_time = min((record.end_time - record.seconds for record in records), default=0)
        return start_time, max((record.end_time for record in records), default=0)

    def load_new_records(self) -> None:
        """Load the records that were appended since the last call of this method."""
        for path in sorted(self.directory.glob("*.journal")):
            with path.open("rb") as file:
                file.seek(self._read_offsets.setdefault(path.name, 0))
                for line in file:
                    # An unterminated last line is still being written, or was truncated by a crash.
                    if line.endswith(b"\n"):
                        self._read_offsets[path.name] += len(line)
                        self._load_line(line)

    def _load_line(self, line: bytes) -> None:
        checksum, body = line[:8], line[9:].rstrip()
        if checksum == b"%08x" % zlib.crc32(body):
            self._index_record(JournalRecord.from_document(from_json(body)))
        else:
            self._damaged_line_count += 1

    def pop_damaged_line_count(self) -> int:
        """Return the number of lines with a wrong checksum since the last call of this method."""
        count, self._damaged_line_count = self._damaged_line_count, 0
        return count

    def _index_record(self, record: JournalRecord) -> None:
        names, keys = tuple(sorted(record.points)), record.keys
        latest = self.get_latest(names)
        observations = map(Observation, repeat(record), range(len(keys)))
        if (attempt := record.attempts[0]) < 0:
            self._other_attempts.update(
                zip(((names, key, attempt) for key in keys), observations, strict=True)
            )
        elif latest.keys().isdisjoint(keys):
            latest.update(zip(keys, observations, strict=True))
        else:
            for key, observation in zip(keys, observations, strict=True):
                pair = [latest.get(key, observation), observation]
                superseded, latest[key] = sorted(pair, key=lambda candidate: candidate.attempt)
                self._other_attempts[names, key, superseded.attempt] = superseded

    @contextmanager
    def lock_for_writing(self, on_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Exclude other writers, and load all that they have appended. `on_busy` runs before a long wait."""
        with hold_lock(self.directory / "lock", on_busy=on_busy) as self._lock:
            self.load_new_records()
            yield

    @contextmanager
    def suspend_write_lock(self) -> Iterator[None]:
        """Release the lock of `lock_for_writing` temporarily. The caller must hold `lock_point`."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def lock_point(self, key: PointKey) -> AbstractContextManager[object]:
        """Exclude other evaluations of `key`. All keys share 4,096 lock files, to bound their number."""
        return hold_lock(self.directory / "claims" / hash_json(key)[:3])

    @contextmanager
    def reserve_disk_space(self) -> Iterator[None]:
        """Hold `RESERVE_BYTES` in a file that `append` deletes when the disk is full."""
        path = self.directory / "reserve"
        try:
            with path.open("wb") as file:
                allocate_file(file, RESERVE_BYTES)
            yield
        finally:
            path.unlink(missing_ok=True)

    def append(self, record: JournalRecord) -> None:
        """Write `record`, and return once it is durable."""
        try:
            self._write_record(record)
        except OSError as error:
            if error.errno not in DISK_FULL_ERRNOS:
                raise
            (self.directory / "reserve").unlink(missing_ok=True)
            self.is_disk_full = True
            self._write_record(record)
        self._index_record(record)

    def _write_record(self, record: JournalRecord) -> None:
        if max(record.attempts) > 1:
            self.bump_revision()
        for name, text in record.texts.items():
            if isinstance(text, str) and len(text) > MAX_INLINE_TEXT_LENGTH:
                content = text.encode()
                file_name = f"texts/{hash_bytes(content)[:24]}.gz"
                write_atomically(self.directory / file_name, gzip.compress(content, 1, mtime=0))
                record.texts[name] = {"file": file_name}
        # `to_document` would copy every column, which is slow for a batch of 100,000 points.
        document = {key: getattr(record, attribute) for key, attribute in record.SCHEMA.items()}
        body = to_json({key: value for key, value in document.items() if value or key not in OPTIONAL_KEYS})
        path = self._write_path
        if path is None:
            self._store.upgrade_format()
            path = self.directory / f"{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(4)}.journal"
        # A failed write may leave a partial line, so the next write then starts a new file.
        self._write_path = None
        self._read_offsets[path.name] = append_durably(path, b"%08x %b\n" % (zlib.crc32(body), body))
        self._write_path = path

    def read_text(self, record: JournalRecord, name: str) -> str | None:
        """Return the text `name` of `record`, or None if it has none."""
        entry = record.texts.get(name)
        if not isinstance(entry, dict):
            return entry
        try:
            return gzip.decompress((self.directory / entry["file"]).read_bytes()).decode()
        except OSError, EOFError, zlib.error:
            raise RunError(
                f"{self.directory / entry['file']}, the '{name}' of a stored call, is damaged or missing. "
                "Restore it from a copy of the store."
            ) from None

    def read_metadata(self, name: str) -> Any:
        """Return the JSON document `name`, or None if it is missing or damaged."""
        return read_json(self.directory / f"{name}.json")

    def write_metadata(self, name: str, value: Any) -> None:
        write_json(self.directory / f"{name}.json", value)

    def get_retryable_end_times(self) -> list[float]:
        """Return the end times, which serve as identifiers, of the records passed to `mark_retryable`."""
        return self.read_metadata(RETRYABLE_METADATA) or []

    def mark_retryable(self, records: Iterable[JournalRecord]) -> None:
        """Have the failed points of `records` evaluated again by the next run that needs them."""
        end_times = [record.end_time for record in records]
        self.write_metadata(RETRYABLE_METADATA, self.get_retryable_end_times() + end_times)
        self.bump_revision()

    def bump_revision(self) -> None:
        """Record that a point's result may have changed, which invalidates the tables built from it."""
        self.write_metadata(REVISION_METADATA, token_hex(8))
