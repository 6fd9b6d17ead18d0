"""Discovery of the study files under a directory."""

import os
import tomllib
from pathlib import Path

OTHER_TOOL_FILES = (
    "pyproject.toml",
    "prefect.toml",
    "ruff.toml",
    "uv.toml",
    "pixi.toml",
    "Cargo.toml",
    "Project.toml",
)


def find_study_files(target: Path) -> list[Path]:
    """Return the TOML files under `target` that may be studies, with invalid ones, to be reported."""
    if not target.is_dir():
        return [target]
    paths = []
    for root, directories, names in os.walk(target):
        directories[:] = [name for name in directories if name[0] != "." and name != "site-packages"]
        paths += [
            Path(root, name)
            for name in names
            if name.endswith(".toml") and name[0] != "." and name not in OTHER_TOOL_FILES
        ]
    return sorted(path for path in paths if not _is_unrelated_file(path))


def _is_unrelated_file(path: Path) -> bool:
    if path.is_fifo():
        return True
    try:
        return not tomllib.loads(path.read_text("utf-8-sig")).keys() & {"variables", "blackbox", "table"}
    except OSError, ValueError:
        return False
