"""An audit-hook tracer, which logs what a Python process opens, loads, runs and reads from the environment.

This module also runs inside each Python that a black box starts, which may be as old as 3.8 and may lack
vitalfew. So it uses only the standard library, and at import only modules that are loaded already.
Each event is one line of the events file: a tuple of its kind, a path or a name, and details.

read, write, update   A file was opened for reading, writing or both; "reread" if the call had written it.
probe, mkdir          A path was given to stat or access, or to mkdir.
list                  A directory was listed, or a pattern was expanded.
run                   A program was started. `command_scanner` then adds the events that it finds.
environment           A variable was read; "enumerate" if the whole environment was.
"""

from __future__ import annotations

import os
import site
import stat
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

EVENTS_VARIABLE = "VITALFEW_EVENTS"
STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
INSTALLED_PREFIXES = (
    STANDARD_LIBRARY,
    os.path.join(os.path.dirname(os.path.dirname(__file__)), ""),
    *(os.path.join(root, "") for root in (*site.getsitepackages(), site.getusersitepackages())),
)
# What these parts of the standard library read describes the machine or an error, and never a result.
INCIDENTAL_MODULES = tuple(
    STANDARD_LIBRARY + name
    for name in (
        "linecache",
        "platform",
        "ctypes/util",
        "tempfile",
        "mimetypes",
        "uuid",
        "importlib/metadata",
    )
)
# Through these, code asks for one variable by name. Any other way copies the whole environment.
LOOKUP_FUNCTIONS = ("get", "getenv", "getenvb", "__contains__", "setdefault", "pop", "expandvars", "repl")
# These functions of the standard library call stat for their own purposes, and not to answer the caller.
INCIDENTAL_PROBES = ("realpath", "_joinrealpath", "makedirs", "which", "_access_check", "rmtree")
# Starts the tracer in another Python, then lets that Python's own sitecustomize run. Python 2 must parse it.
SITECUSTOMIZE = """\
import os, sys
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
try:
    package = sys.modules["_vitalfew"] = type(sys)("_vitalfew")
    package.__path__ = [%a]
    if hasattr(sys, "addaudithook"):
        __import__("_vitalfew.tracer").tracer.DependencyTracer(os.environ[%a]).start_tracing()
except Exception:
    pass
this_module = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = this_module
"""


def is_user_path(path: str) -> bool:
    """Return whether `path` is outside the standard library and the installed packages."""
    return not (
        path.startswith(("<", *INSTALLED_PREFIXES)) or "/site-packages/" in path or "/dist-packages/" in path
    )


def get_file_signature(path: str | os.PathLike[str]) -> tuple[int, int, int, int] | None:
    """Return a regular file's size, inode, mtime and ctime, or None if `path` is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


class _TracedFunction:
    """A function of `os` that reports its path argument. Like a built-in, it does not bind as a method."""

    def __init__(self, name: str, report: Callable[..., None]) -> None:
        self.__name__ = self.__qualname__ = name
        self.__wrapped__, self._report, self.__module__ = getattr(os, name), report, "os"

    def __call__(self, path: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("dir_fd") is None:
            self._report("vitalfew.stat", (path,), depth=2)
        return self.__wrapped__(path, *arguments, **keywords)

    def __reduce__(self) -> str:
        return self.__name__


class DependencyTracer:
    def __init__(self, events_path: str, package: str = "") -> None:
        """Append events to `events_path`. The installed `package`, if any, is treated as the user's code."""
        self._events_path, self._package = events_path, package
        self._written_events: set[tuple[Any, ...]] = set()
        self._variables: set[tuple[str, str]] = set()
        self._written_paths: set[str] = set()
        self._active_threads: set[int] = set()
        self._copy_instruction: tuple[int, int] | None = None
        self._iterated_name: str | bytes | None = None
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "sqlite3.connect": self._on_database_connect,
            "os.rename": lambda frame, source, destination, *_: self._on_open(
                frame, destination, None, os.O_WRONLY
            ),
            "exec": lambda frame, code: self._on_module_load(code.co_filename),
            "import": lambda frame, name, file, *_: self._on_module_load(file or ""),
            "ctypes.dlopen": self._on_library_load,
            "subprocess.Popen": self._on_subprocess,
            "os.exec": self._on_spawn,
            "os.posix_spawn": self._on_spawn,
            "os.system": lambda frame, command: self._on_subprocess(frame, "/bin/sh", ["sh", "-c", command]),
            # Python 3.10 added root_dir, and an event that has it.
            "glob.glob/2" if sys.version_info >= (3, 10) else "glob.glob": self._on_glob,
            "pathlib.Path.glob": lambda frame, directory, pattern: self._on_pattern(
                frame, directory / pattern
            ),
            "pathlib.Path.rglob": lambda frame, directory, pattern: self._on_pattern(
                frame, directory / "**" / pattern
            ),
            "os.listdir": self._on_directory_listing,
            "os.scandir": self._on_directory_listing,
            "os.mkdir": lambda frame, path, *_: self._on_probe(frame, path, "mkdir"),
            "vitalfew.stat": self._on_probe,
            "vitalfew.getenv": self._on_variable_lookup,
            "vitalfew.environ": self._on_environment_iteration,
        }

    def start_tracing(self) -> None:
        """Install the audit hook, and patch the functions that raise no audit event. This is permanent."""
        sys.addaudithook(self._handle_audit_event)
        self._patch_path_probes()
        self._patch_environment()

    def _patch_path_probes(self) -> None:
        capability_sets = (
            os.supports_dir_fd,
            os.supports_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        )
        for name in ("stat", "lstat", "access"):
            traced_function = _TracedFunction(name, self._handle_audit_event)
            for functions in capability_sets:
                if traced_function.__wrapped__ in functions:
                    functions.add(traced_function)
            setattr(os, name, traced_function)

    def _patch_environment(self) -> None:
        environment_type: Any = type(os.environ)
        original_getitem = environment_type.__getitem__
        original_iter = environment_type.__iter__
        original_keys = environment_type.keys

        def __iter__(variables: Any) -> Any:
            self._handle_audit_event("vitalfew.environ", (), depth=2)
            for name in original_iter(variables):
                self._iterated_name = name
                yield name
            self._iterated_name = None

        def __getitem__(variables: Any, name: Any) -> Any:
            self._handle_audit_event("vitalfew.getenv", (name,), depth=2)
            return original_getitem(variables, name)

        def traced_keys(variables: Any) -> Any:
            # dict(os.environ) asks for the keys, then for each value, all in one instruction.
            self._copy_instruction = _get_instruction_id(sys._getframe(1))
            return original_keys(variables)

        environment_type.__getitem__ = __getitem__
        environment_type.__iter__ = __iter__
        environment_type.keys = traced_keys

    def install_in_subprocesses(self, directory: str) -> None:
        """Trace every Python that this process starts, through a sitecustomize.py in the new `directory`."""
        os.mkdir(directory)
        with open(os.path.join(directory, "sitecustomize.py"), "w", encoding="ascii") as file:
            file.write(SITECUSTOMIZE % (os.path.dirname(__file__), EVENTS_VARIABLE))
        os.environ[EVENTS_VARIABLE] = self._events_path
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [directory, os.environ.get("PYTHONPATH")]))

    def reset_call_state(self) -> None:
        self._written_events.clear()
        self._written_paths.clear()

    def _handle_audit_event(self, event: str, arguments: tuple[Any, ...], depth: int = 1) -> None:
        if event not in self._handlers or get_ident() in self._active_threads:
            return
        self._active_threads.add(get_ident())
        try:
            self._handlers[event](sys._getframe(depth), *arguments)
        except Exception:
            pass  # Invalid arguments must raise in the audited function, and not in the tracer.
        finally:
            self._active_threads.discard(get_ident())

    def _write_event(self, kind: str, name: str, *details: Any) -> None:
        if (kind, name) not in self._written_events:
            self._written_events.add((kind, name))
            with open(self._events_path, "a", encoding="ascii") as file:
                file.write(f"{(kind, name, *details)!a}\n")

    def _write_file_event(self, kind: str, path: Any, *details: Any) -> None:
        path = os.path.abspath(os.fsdecode(path))
        if is_user_path(path):
            self._write_event(kind, path, get_file_signature(path), *details)

    def _is_user_frame(self, frame: FrameType) -> bool:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_filename == "<string>":
            return module == "__main__"
        return is_user_path(frame.f_code.co_filename) or module.partition(".")[0] == self._package != ""

    def _classify_caller(self, frame: FrameType | None, default: str = "library") -> str:
        """Return "user", "library", or "" for an import or an incidental access.

        Return `default` if none of the user's code is on the stack.
        """
        origin = "user"
        while frame:
            filename = frame.f_code.co_filename
            if self._is_user_frame(frame):
                return origin
            if filename.startswith(("<frozen importlib", "<frozen zipimport", *INCIDENTAL_MODULES)):
                return ""
            if "-packages/" in filename or not filename.startswith(("<", STANDARD_LIBRARY)):
                origin = "library"
            frame = frame.f_back
        return default

    def _on_open(self, frame: FrameType, path: Any, mode: str | None, flags: int) -> None:
        if isinstance(path, int):
            return
        path = os.path.abspath(os.fsdecode(path))
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            self._written_paths.add(path)
            self._write_file_event("write", path)
        elif origin := self._classify_caller(frame):
            if path in self._written_paths:
                self._write_file_event("reread", path, origin)
            elif flags & os.O_RDWR:
                self._write_file_event("update", path, origin)
            # A missing file is a dependency only if the user's code tried to open it.
            elif (origin == "user" and mode) or get_file_signature(path):
                self._write_file_event("read", path, origin)

    def _on_database_connect(self, frame: FrameType, name: Any) -> None:
        path, flags = os.fsdecode(name), os.O_RDWR
        if path.startswith("file:"):
            from urllib.parse import unquote, urlsplit

            uri = urlsplit(path)
            path, flags = unquote(uri.path), os.O_RDONLY if "mode=ro" in uri.query.split("&") else flags
        self._on_open(frame, path, None, flags)

    def _on_probe(self, frame: FrameType, path: Any, kind: str = "probe") -> None:
        if isinstance(path, int):
            return
        path = os.path.abspath(os.fsdecode(path))
        if (
            (kind, path) in self._written_events
            or path in self._written_paths
            or not self._classify_caller(frame, default="")
        ):
            return
        caller: FrameType | None = frame
        while kind == "probe" and caller and not self._is_user_frame(caller):
            if caller.f_code.co_name in INCIDENTAL_PROBES:
                return
            caller = caller.f_back
        self._write_file_event(kind, path, "directory" if os.path.isdir(path) else "")

    def _on_module_load(self, path: str) -> None:
        if path and is_user_path(path) and get_file_signature(path):
            self._write_file_event("read", path, "library")

    def _on_library_load(self, frame: FrameType, name: Any) -> None:
        if name and os.sep in os.fsdecode(name) and (origin := self._classify_caller(frame)):
            self._write_file_event("read", name, origin)

    def _on_subprocess(
        self, frame: FrameType, program: Any, command: Any, directory: Any = None, variables: Any = None
    ) -> None:
        if not self._classify_caller(frame):
            return
        from .command_scanner import CommandScanner

        self._write_event("run", "")
        command = [os.fsdecode(argument) for argument in (program, *list(command)[1:])]
        scanner = CommandScanner(
            os.path.abspath(os.fsdecode(directory or ".")), dict(variables or os.environ)
        )
        # An input file that was written beside the program may be read under a name that no argument gives.
        scanner.scan_command(
            command, [path for path in self._written_paths if path.startswith(scanner.directory + os.sep)]
        )
        for kind, path, *details in scanner.events:
            self._write_file_event(kind, path, *details)
        for name in scanner.variables:
            self._write_variable_event(name, "user")

    def _on_spawn(self, frame: FrameType, program: Any, command: Any, variables: Any) -> None:
        self._on_subprocess(frame, program, command)

    def _on_pattern(self, frame: FrameType, pattern: Any) -> None:
        if origin := self._classify_caller(frame, default=""):
            self._write_file_event("list", pattern, origin)

    def _on_glob(
        self, frame: FrameType, pattern: Any, recursive: bool, root_dir: Any = None, dir_fd: Any = None
    ) -> None:
        import glob

        self._on_pattern(frame, os.path.join(glob.escape(os.fsdecode(root_dir or "")), os.fsdecode(pattern)))

    def _on_directory_listing(self, frame: FrameType, directory: Any) -> None:
        if self._is_user_frame(frame) or frame.f_code.co_name in ("iterdir", "walk", "_walk"):
            import glob

            self._on_pattern(frame, os.path.join(glob.escape(os.fsdecode(directory or ".")), "*"))

    def _on_variable_lookup(self, frame: FrameType, name: Any) -> None:
        is_iterated, name = name == self._iterated_name, os.fsdecode(name)
        if (name, "user") in self._variables:
            return
        while frame.f_code.co_name in LOOKUP_FUNCTIONS and not self._is_user_frame(frame) and frame.f_back:
            frame = frame.f_back
        if _get_instruction_id(frame) == self._copy_instruction:
            return
        if self._is_user_frame(frame):
            self._write_variable_event(name, "user")
        elif (
            not is_iterated
            and (name, "library") not in self._variables
            and self._classify_caller(frame, default="")
        ):
            self._write_variable_event(name, "library")

    def _on_environment_iteration(self, frame: FrameType) -> None:
        if self._classify_caller(frame, default=""):
            self._write_event("enumerate", "")

    def _write_variable_event(self, name: str, origin: str) -> None:
        import hashlib

        value = os.environ.get(name)
        self._variables.add((name, origin))
        self._written_events.discard(("environment", name))
        self._write_event(
            "environment", name, value and hashlib.sha256(os.fsencode(value)).hexdigest(), origin
        )


def _get_instruction_id(frame: FrameType) -> tuple[int, int]:
    return id(frame.f_code), frame.f_lasti
