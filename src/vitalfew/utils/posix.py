"""All POSIX-specific code: durable writes and process groups. The module imports on any system."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from vitalfew.utils.errors import InputError

# The errors for an unsupported file operation. 524 is Linux's ENOTSUPP, which Python does not name.
UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOLCK, 524)
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync_file(descriptor: int) -> None:
    """Return once the written data would survive a power failure, on file systems that support that."""
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves data in the drive's cache. Network disks refuse the full kind.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` survive a power failure."""
    if os.name != "posix":
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def allocate_file(file: BinaryIO, size: int) -> None:
    """Reserve `size` bytes of disk space for the empty `file`."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in UNSUPPORTED_ERRNOS:
                raise
    # Random bytes, since a compressing file system would reserve no space for zeros.
    file.write(os.urandom(size))
    file.flush()


def get_file_size_limit() -> int | None:
    """Return the largest file size that this process and its children may write, or None if unlimited."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def start_process_group(
    module: str, arguments: Sequence[object], descriptors: Sequence[int], **options: Any
) -> subprocess.Popen[bytes]:
    """Run `module` as the leader of a new process group, which Ctrl-C skips. It inherits `descriptors`."""
    if os.name != "posix":
        raise InputError("Running a study needs Linux or macOS. On Windows, use WSL.")
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, pass_fds=descriptors, start_new_session=True, **options)


def kill_process_tree(leader_pid: int) -> None:
    """Kill a process group, and those of its descendants that have left it, as MPI launchers do."""
    import psutil

    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(leader_pid).children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)


def start_watchdog(parent_pipe: int, channel: int, scratch_directory: Path) -> None:
    """Fork a process that cleans up if `parent_pipe` closes without data, as when the parent dies.

    It kills this process's tree and removes `scratch_directory`. A thread would stall on a model that holds
    the GIL. The watchdog closes its copy of `channel`.
    """
    leader = os.getpid()
    # Forked twice, so that a model which waits for its own children does not wait for the watchdog.
    if not (child_pid := os.fork()):
        os.close(channel)
        if not os.fork():
            os.setpgid(0, 0)
            if not os.read(parent_pipe, 1):
                kill_process_tree(leader)
                shutil.rmtree(scratch_directory, ignore_errors=True)
        os._exit(0)
    os.waitpid(child_pid, 0)
    os.close(parent_pipe)


def wait_for_watchdog() -> None:
    """Block until killed, since the watchdog finds the descendants through this process."""
    signal.pause()
