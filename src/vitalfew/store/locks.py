"""Locks between processes that the death of their holder releases, on any file system."""

import socket
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from pathlib import Path

from vitalfew.store.files import make_directory
from vitalfew.utils.posix import DISK_FULL_ERRNOS, UNSUPPORTED_ERRNOS

with warnings.catch_warnings(action="ignore"):  # It warns where fcntl is missing.
    import filelock

# A holder on another machine counts as dead once it has not renewed its lease for this long.
LEASE_SECONDS = 30
# Long enough to outlast a process that only probes a lock.
PROBE_TIMEOUT_SECONDS = 0.2


class ProcessLock:
    """An flock where the disk has one, and a lease: a file that the holder keeps touching.

    An flock may be local to one machine, as on GPFS, or on Lustre with `localflock`, and nothing shows
    that. A lease is visible to all machines, but expires while its holder is suspended.
    """

    def __init__(self, path: Path) -> None:
        self._flock = filelock.FileLock(path, thread_local=False) if _supports_flock(path) else None
        self._path = path
        self._lease = filelock.SoftFileLease(
            f"{path}.lease", lease_duration=LEASE_SECONDS, thread_local=False
        )

    def acquire(self, *, blocking: bool = True) -> bool:
        """Return whether the lock was acquired."""
        with suppress(filelock.Timeout), ExitStack() as on_failure:
            if self._flock:
                self._flock.acquire(timeout=-1 if blocking else PROBE_TIMEOUT_SECONDS)
                on_failure.callback(self._flock.release)
            self._acquire_lease(blocking)
            on_failure.pop_all()
            return True
        return False

    def release(self) -> None:
        try:
            self._lease.release()
        finally:
            if self._flock:
                self._flock.release()

    def _acquire_lease(self, blocking: bool) -> None:
        # Machines' clocks differ, so a lease that looks expired is watched for its whole duration.
        looks_expired = (_get_lease_age(self._path) or 0) > LEASE_SECONDS
        deadline = time.monotonic() + (
            inf if blocking else 2 * LEASE_SECONDS if looks_expired else PROBE_TIMEOUT_SECONDS
        )
        while True:
            if self._is_lease_orphaned():
                self._lease.force_break()
            try:
                self._lease.acquire(timeout=PROBE_TIMEOUT_SECONDS / 2)
                return
            except filelock.Timeout:
                if time.monotonic() > deadline:
                    raise
            except OSError as error:
                # `clean` must work on a full disk. Another holder's lease would have raised Timeout.
                if self._flock and error.errno in DISK_FULL_ERRNOS:
                    return
                raise

    def _is_lease_orphaned(self) -> bool:
        """Return whether the lease's holder is dead in a way that filelock does not detect."""
        if (age := _get_lease_age(self._path)) is None:
            return False
        if not (owner := self._lease.owner):
            # A kill or a power cut can leave the file empty.
            return age > LEASE_SECONDS
        import psutil

        with suppress(psutil.Error):
            is_local = owner.hostname.partition("?")[0] == socket.gethostname()
            return is_local and psutil.Process(owner.pid).status() == psutil.STATUS_ZOMBIE
        return False


@contextmanager
def hold_lock(path: Path, *, on_busy: Callable[[], None] = lambda: None) -> Iterator[ProcessLock]:
    """Hold the lock `path` exclusively. `on_busy` runs before any long wait, and may raise to avoid it."""
    make_directory(path.parent)
    lock = ProcessLock(path)
    if not lock.acquire(blocking=False):
        on_busy()
        lock.acquire()
    try:
        yield lock
    finally:
        lock.release()


def is_held(path: Path) -> bool:
    """Return whether a live process holds the lock `path`. Without write access, the lease's age decides."""
    try:
        lock = ProcessLock(path)
        if not lock.acquire(blocking=False):
            return True
        lock.release()
    except OSError:
        return (age := _get_lease_age(path)) is not None and age < LEASE_SECONDS
    return False


def _supports_flock(path: Path) -> bool:
    try:
        with path.open("ab") as file:
            if filelock.lock_descriptor(file.fileno(), blocking=False):
                filelock.unlock_descriptor(file.fileno())
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise
        return False
    return True


def _get_lease_age(path: Path) -> float | None:
    """Return the seconds since the lease of the lock `path` was renewed, or None if there is no lease."""
    with suppress(OSError):
        return time.time() - Path(f"{path}.lease").stat().st_mtime
    return None
