"""Labels for the dependencies of a black box, and the current state of each.

A label is a kind and a name: "file k.json", "listing cases/*.csv", "program ccx", "environment K", or
"path cases" for whether a path exists. Labels are stored, and shown to users.
"""

import glob
import os
import re
import shutil
import sqlite3
import time
from contextlib import closing, suppress
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path

from vitalfew.provenance.tracer import get_file_signature
from vitalfew.store.files import hash_bytes, hash_file, hash_json

# Variables that describe a terminal, a job or a search path, whoever reads them.
SESSION_VARIABLE = re.compile(
    r"_|PWD|OLDPWD|SHLVL|PPID|HOSTNAME|LINENO|TERM|COLORTERM|(NO|FORCE)_COLOR|(WAYLAND_)?DISPLAY|WINDOWID"
    r"|XAUTHORITY|TE?MPDIR|VIRTUAL_ENV|MPLBACKEND|(D?Y?LD_LIBRARY_|MAN|MODULE|PYTHON)?PATH|(TMUX|BASH|ZSH)\w*"
    r"|\w*_(NUM_THREADS|VISIBLE_DEVICES|CACHE_(DIR|HOME)|PROXY|proxy)|(SLURM|PBS|LSB)_JOB_?ID"
    r"|(XDG|SSH|DBUS|ITERM|VSCODE|JPY|CONDA|DASK|PREFECT|PYTEST|VITALFEW)_\w+"
)
# All variables that differ between shells, machines and jobs. A model may redefine the additional ones,
# such as TEMP for a temperature, so they count where the user's code reads them.
SHELL_VARIABLE = re.compile(
    rf"{SESSION_VARIABLE.pattern}|SHELL|HOME|USER(NAME)?|LOGNAME|E?UID|HOST|MAIL|EDITOR|PAGER|IFS|PS\d|RANDOM"
    r"|SECONDS|COLUMNS|LINES|STY|TE?MP|SCRATCH|LANG(UAGE)?|TZ|CI|\w*_CACHE|PYTHON\w*"
    r"|(LC|TERM|SLURM|PBS|LSB|SGE|PMI|OMPI)_\w+"
)
# Variables that are renewed without changing results, as a rule.
CREDENTIAL = re.compile(r"\w*(TOKEN|PASSWORD|SECRET|API_?KEY|ACCESS_KEY|LICEN[CS]E)\w*", re.IGNORECASE)
MIN_CACHEABLE_AGE_NS = 2_000_000_000


def build_path_label(kind: str, path: str | Path, study_directory: str | Path) -> str:
    """Return the label of `path`. It is relative under `study_directory`, which can therefore move."""
    text, prefix = os.fspath(path), f"{study_directory}{os.sep}"
    return f"{kind} {text.removeprefix(prefix).removeprefix(glob.escape(prefix))}"


def normalize_label(label: str, study_directory: Path) -> str:
    """Return the label under which the tracer reports a file, for a `label` such as "file ../data/k.json"."""
    if not label.startswith("file ../"):
        return label
    return build_path_label(
        "file", os.path.normpath(study_directory / label.partition(" ")[2]), study_directory
    )


def compute_label_state(label: str, study_directory: str | Path) -> str | None:
    """Return a hash of the dependency that `label` names, or None if it does not exist."""
    kind, _, name = label.partition(" ")
    if kind == "environment":
        value = os.environ.get(name)
        return value and hash_bytes(os.fsencode(value))
    if kind == "listing":
        return hash_json([path.name for path in list_matching_paths(name, study_directory)])
    if kind == "path":
        return "exists" if os.path.exists(Path(study_directory, name)) else None  # noqa: PTH110
    path = shutil.which(name) if kind == "program" else Path(study_directory, name)
    return compute_content_hash(path) if path else None


def get_content_signature(path: str | Path) -> tuple[int, ...] | None:
    """Return a file's signature, followed by that of its SQLite write-ahead log if that holds any pages."""
    if not (file_signature := get_file_signature(path)):
        return None
    log_signature = get_file_signature(f"{path}-wal")
    return file_signature + log_signature if log_signature and log_signature[0] else file_signature


def compute_content_hash(path: str | Path) -> str | None:
    """Return the SHA-256 of a file, or None if it does not exist. It is cached by the file's signature."""
    if not (signature := get_content_signature(path)):
        return None
    # Timestamps are coarse, so a file that has just changed may change again under the same signature.
    if abs(time.time_ns() - signature[-1]) <= MIN_CACHEABLE_AGE_NS:
        return _hash_file_version.__wrapped__(os.fspath(path), signature)
    return _hash_file_version(os.fspath(path), signature)


@lru_cache(maxsize=100_000)
def _hash_file_version(path: str, signature: tuple[int, ...]) -> str | None:
    if len(signature) > 4:
        # The pages that a reader sees, which a checkpoint of the log does not change.
        uri = f"{Path(path).absolute().as_uri()}?mode=ro"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
            return hash_bytes(database.serialize())
    try:
        return hash_file(Path(path))
    except OSError:
        return "unreadable"


def list_matching_paths(pattern: str, study_directory: str | Path) -> list[Path]:
    names = glob.glob(pattern, root_dir=study_directory, recursive=True)  # noqa: PTH207 (it skips hidden files)
    return [
        Path(study_directory, name) for name in sorted(names) if "__pycache__" not in name and name[-1] != "~"
    ]


def is_label_covered(label: str, labels: set[str]) -> bool:
    """Return whether `labels` holds `label`, a file that it could list, or a file under its path."""
    kind, _, name = label.partition(" ")
    if kind == "path" and label not in labels:
        return f"file {name}" in labels or any(other.startswith(f"file {name}/") for other in labels)
    pattern = f"file {name}".replace("**/", "*")
    return label in labels or (kind == "listing" and any(fnmatch(other, pattern) for other in labels))
