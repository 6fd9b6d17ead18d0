"""What a worker process loads, and what it returns. Workers start often, so this imports no library."""

import shutil
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from vitalfew.provenance.accesses import CallAccesses
from vitalfew.simulators.excerpts import ExcerptBuilder

# By name, one value for each point.
Columns = dict[str, list[Any]]

# The limit on a stream that is only a log, because no output is parsed from it.
MAX_LOG_BYTES = 40_000
# The exit code's name among a call's texts, so that a change to `exit_codes` applies to stored calls too.
EXIT_CODE = "exit code"
# An outcome's status that is never stored: the black box could not be started.
UNUSABLE = "unusable"
# An outcome's status that is never stored: a full disk may have truncated a program's files.
DISK_FULL = "disk full"
# With less than this free, a disk counts as full.
LOW_DISK_BYTES = 200_000
# How a function's complex result starts, in the text that is stored for it.
COMPLEX_PREFIX = "the complex "


@dataclass
class Outcome:
    """The result of one request: `values` by output name, or else `texts` for the adapter to parse."""

    status: str = "ok"
    error: str = ""
    values: dict[str, list[Any]] | None = None
    texts: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    accesses: CallAccesses = field(default_factory=CallAccesses)


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """The part of a simulator that runs in a worker process, which receives it pickled."""

    # Whether every call runs a program, whose files a full disk may truncate without an error.
    runs_program: ClassVar[bool] = False
    # Whether an "error" outcome states its cause. If not, the most relevant line of the log is appended.
    has_complete_errors: ClassVar[bool] = False

    # The study's directory, or its copy on a cluster's worker.
    directory: str
    # The referenced files that a library may read or write untraced. They are inspected around each call.
    polled_paths: tuple[str, ...] = ()

    @abstractmethod
    def load(self, scratch_directory: Path) -> Callable[[Any], Outcome]:
        """Return the function that evaluates one request, or raise `InputError`. It runs once a process."""

    def get_traced_package(self) -> str:
        """Return the installed package that the tracer treats as the user's code, or ""."""
        return ""

    def get_working_directory(self, scratch_directory: Path) -> Path:
        """Return a directory on the disk to which calls write."""
        return Path(self.directory)

    def create_stream_buffer(self, stream_name: str) -> ExcerptBuilder:
        return ExcerptBuilder(stream_name, max_complete_bytes=MAX_LOG_BYTES)

    def requires_restart(self, outcome: Outcome) -> bool:
        """Return whether the next call needs a new worker process."""
        return False


def format_exit_status(code: int) -> str:
    return f"killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"


def is_disk_full(directory: str | Path) -> bool:
    usage = shutil.disk_usage(directory)
    # Some network disks report no size at all.
    return usage.total > 0 and usage.free < LOW_DISK_BYTES


def extract_error_line(*texts: str) -> str:
    """Return the last line of `texts` that mentions an error or, failing that, their last line."""
    lines = [line.strip() for text in texts for line in text[-20_000:].splitlines() if line.strip()]
    error_lines = [line for line in lines if any(word in line.lower() for word in ("error", "fatal", "fail"))]
    return (error_lines or lines or [""])[-1][:300]
