"""Classification of files by location: the black box's, the system's, or transient."""

import os
import re
import sys
from pathlib import Path

from vitalfew.provenance.tracer import is_user_path

TRANSIENT_PATH = re.compile(
    r"^/(proc|sys|etc|dev(?!/shm)|run(?!/media)|var/(run|cache|log))/"
    r"|/(\.\w*cache|Library/Caches|__pycache__|\.git|\.vitalfew)/"
)
BLACKBOX_TABLE = re.compile(rb"^\s*\[?\s*blackbox\s*[].=]", re.MULTILINE)
SYSTEM_PREFIXES = (
    *("/usr/bin/", "/usr/sbin/", "/usr/lib", "/usr/share/", "/bin/", "/sbin/", "/lib/", "/lib64/"),
    *("/System/", "/Library/"),
    *({f"{prefix}{os.sep}" for prefix in (sys.prefix, sys.base_prefix)} - {"/usr/", "/usr/local/"}),
)


def is_inside(path: str, study_directory: str | Path) -> bool:
    return path.startswith(f"{study_directory}{os.sep}")


def is_transient(path: str, study_directory: str | Path) -> bool:
    """Return whether `path` is a cache or a system file. The location of `study_directory` is ignored."""
    return bool(
        TRANSIENT_PATH.search(
            "." + path.removeprefix(str(study_directory)) if is_inside(path, study_directory) else path
        )
    )


def is_system(path: str, study_directory: str | Path) -> bool:
    """Return whether `path` belongs to the OS or to the Python environment, even within `study_directory`."""
    return any(
        path.startswith(root) and not f"{study_directory}{os.sep}".startswith(root)
        for root in SYSTEM_PREFIXES
    )


def is_installed(path: str, study_directory: str | Path) -> bool:
    """Return whether `path` belongs to the system, or to a hidden entry of the home directory."""
    is_hidden_in_home = path.startswith(f"{Path.home()}{os.sep}.") and not is_inside(path, study_directory)
    return is_hidden_in_home or is_system(path, study_directory)


def is_study_file(path: str) -> bool:
    if not path.endswith(".toml"):
        return False
    try:
        return bool(BLACKBOX_TABLE.search(Path(path).read_bytes()))
    except OSError:
        return False


def may_be_input(path: str, study_directory: str | Path) -> bool:
    """Return whether `path` is a user's file on which results may depend."""
    return (
        is_user_path(path)
        and not is_installed(path, study_directory)
        and not is_transient(path, study_directory)
    )
