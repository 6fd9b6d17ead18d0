"""Locks and durable writes on disks and systems that lack something."""

import errno
import fcntl
import json
import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager

import pandas as pd
import pytest

from tests.conftest import ROOT
from vitalfew.store import locks
from vitalfew.store.files import write_atomically
from vitalfew.store.runs import record_run
from vitalfew.store.store import Store
from vitalfew.utils import posix
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext

NO_FLOCK = """
import errno, fcntl
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
"""
# A second node, whose flock excludes no process of this one.
OTHER_NODE = """
import fcntl, socket
fcntl.flock = lambda *_: None
socket.gethostname = lambda: "node2"
"""
NO_FCNTL = "import sys; sys.modules['fcntl'] = None"
LOCK_HOLDER_SOURCE = """
import pathlib, sys
from vitalfew.store import locks
locks.LEASE_SECONDS = float(sys.argv[2])
with locks.hold_lock(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def build_failing_function(code):
    def raise_error(*_):
        raise OSError(code, os.strerror(code))

    return raise_error


@contextmanager
def hold_lock_in_subprocess(path, prelude=""):
    line = [sys.executable, "-c", prelude + LOCK_HOLDER_SOURCE, path, str(locks.LEASE_SECONDS)]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "held\n"
        yield holder


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_lock_excludes_others_until_holder_is_killed(tmp_path, monkeypatch, code):
    if code:
        monkeypatch.setattr(fcntl, "flock", build_failing_function(code))
    path = tmp_path / "new" / "lock"
    assert not locks.is_held(path)
    with hold_lock_in_subprocess(path, NO_FLOCK if code else "") as holder:
        assert locks.is_held(path)
        with locks.hold_lock(path, on_busy=lambda: (holder.kill(), holder.wait())):
            assert holder.poll() is not None
    assert not locks.is_held(path)


def test_lease_of_killed_remote_process_expires_without_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", build_failing_function(errno.ENOSYS))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    path = tmp_path / "lock"
    with hold_lock_in_subprocess(
        path, f"import socket; socket.gethostname = lambda: 'node2'\n{NO_FLOCK}"
    ) as holder:
        holder.kill()
    (lease,) = tmp_path.glob("*.lease")
    assert "node2" in lease.read_text()
    os.utime(lease, (0, 0))
    assert not locks.is_held(path)


def test_lock_excludes_another_node_where_flock_is_local(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
    path = tmp_path / "lock"
    with hold_lock_in_subprocess(path, OTHER_NODE) as holder:
        # As if that node's clock were far behind: the lease looks expired, but is renewed.
        os.utime(tmp_path / "lock.lease", (0, 0))
        assert locks.is_held(path)
        with locks.hold_lock(path, on_busy=holder.kill):
            assert holder.poll() is not None


def test_lock_of_a_killed_process_is_free_before_it_is_reaped(tmp_path):
    with hold_lock_in_subprocess(tmp_path / "lock") as holder:
        holder.kill()
        os.waitid(os.P_PID, holder.pid, os.WEXITED | os.WNOWAIT)
        assert not locks.is_held(tmp_path / "lock")


def test_empty_lease_file_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    (tmp_path / "lock.lease").touch()
    with locks.hold_lock(tmp_path / "lock"):
        assert (tmp_path / "lock.lease").read_text()
    assert not locks.is_held(tmp_path / "lock")


def test_lock_works_where_no_byte_can_be_written(tmp_path):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    with hold_lock_in_subprocess(tmp_path / "lock", prelude):
        assert locks.is_held(tmp_path / "lock")
    assert not locks.is_held(tmp_path / "lock")


def test_clean_on_another_node_refuses_during_a_run(study, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OTHER_NODE)
    call_file = study.write(".vitalfew/scratch/worker/call/mesh", "")
    with record_run(Store(study.store, create=True), {"name": "other"}):
        process = study.run_subprocess("clean", PYTHONPATH=str(tmp_path))
    assert process.returncode == 1 and "A run is using" in process.stderr and call_file.exists()


def test_clean_keeps_the_scratch_directory_of_a_worker_outside_any_run(study):
    study.write(".vitalfew/scratch/abandoned/call/mesh", "")
    with closing(StageContext.from_config(RunConfig(study.path))) as context:
        context.evaluator.evaluate(pd.DataFrame([context.space.nominal]))
        assert study.run_command("clean")[0] == 0
        (directory,) = study.store.glob("scratch/*")
        assert directory.name != "abandoned"
    assert not directory.exists()


@pytest.mark.parametrize("prelude", [NO_FLOCK, NO_FCNTL], ids=["flock", "fcntl"])
@pytest.mark.thorough
def test_commands_work_without_flock_or_fcntl(study, tmp_path, prelude):
    (tmp_path / "sitecustomize.py").write_text(prelude)

    def run_json(*words):
        process = study.run_subprocess(*words, "--json", PYTHONPATH=str(tmp_path))
        assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
        return json.loads(process.stdout)

    run = run_json("run", ".")
    assert run["keep"] == ["x1", "x2"] and run_json("clean")["runs"] == []
    if prelude == NO_FCNTL:
        assert run_json("init", "beam")["example"] == "beam"
        study.write("runs.csv", "a,b,y\n" + "".join(f"{a},{a * 7 % 20},{a}\n" for a in range(20)))
        assert run_json("score", "runs.csv", "--outputs", "y")["scores"]["y"]["a"] > 0.99


def test_clean_refuses_during_active_run(study):
    with record_run(Store(study.store, create=True), {"name": "other"}):
        status, _, error = study.run_command("clean")
        assert status == 1 and "A run is using" in error
        assert "running" in study.run_command("runs")[1]


def test_sync_uses_full_fsync_on_macos_with_fallback(tmp_path, monkeypatch):
    sync_calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: sync_calls.append(command))
    monkeypatch.setattr(os, "fsync", lambda descriptor: sync_calls.append("fsync"))
    # One sync each for the new directory's entry, the file's content, and the file's entry.
    write_atomically(tmp_path / "new" / "file", b"x")
    monkeypatch.setattr(fcntl, "fcntl", build_failing_function(errno.ENOTSUP))
    write_atomically(tmp_path / "new" / "file", b"y")
    assert sync_calls == [51, 51, 51, "fsync", "fsync"]


def test_write_tolerates_unsupported_fsync_but_reports_io_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", build_failing_function(errno.EINVAL))
    monkeypatch.setattr(os, "posix_fallocate", build_failing_function(errno.EOPNOTSUPP), raising=False)
    path = tmp_path / "file"
    with path.open("wb") as file:
        posix.allocate_file(file, 1000)
    assert path.stat().st_size == 1000
    write_atomically(path, b"kept")
    monkeypatch.setattr(os, "fsync", build_failing_function(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        write_atomically(path, b"lost")
    assert path.read_bytes() == b"kept" and list(tmp_path.iterdir()) == [path]


def test_posix_calls_are_confined_to_one_module():
    # A name in quotes is that of an audit event, and calls nothing.
    posix_pattern = re.compile(
        r"import (fcntl|resource|pwd|termios)\b|(?<!\")os\.(fork|killpg|setpgid|setsid|fsync|posix_)"
        r"|signal\.(SIGKILL|pause)|pass_fds|start_new_session"
    )
    files = [path for directory in ("src", "flows", "tasks") for path in (ROOT / directory).rglob("*.py")]
    assert [path.name for path in files if posix_pattern.search(path.read_text("utf-8"))] == ["posix.py"]
