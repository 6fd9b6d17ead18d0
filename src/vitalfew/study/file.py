"""Reading and writing study files."""

import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitalfew.study.schema import Study
from vitalfew.utils.errors import InputError

MAX_FILE_BYTES = 5_000_000


@dataclass(frozen=True)
class StudyFile:
    path: Path
    study: Study

    @property
    def directory(self) -> Path:
        return self.path.parent


def read_study(location: str | Path) -> StudyFile:
    """Read the study file at `location`, or the study.toml in it if it is a directory."""
    path = Path(location).expanduser()
    path = path / "study.toml" if path.is_dir() else path
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a study file.")
        text = path.read_text(encoding="utf-8-sig")
        data = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read the study file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. A study file is TOML; save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}.{_format_error_context(text, str(error))}"
        ) from None
    path = path.absolute()
    data.setdefault("name", path.resolve().parent.name if path.stem == "study" else path.stem)
    if isinstance(data.get("variables"), str):
        from vitalfew.tables.salib import read_salib

        data["variables"] = read_salib(path.parent / data["variables"])
    for name, spec in data["variables"].items() if isinstance(data.get("variables"), dict) else ():
        if isinstance(spec, dict) and isinstance(spec.get("labels"), str):
            spec["labels"] = _read_labels(name, path.parent / spec["labels"])
    if isinstance(data.get("optimize"), dict):
        data["optimize"] = load_measurement_files(data["optimize"], path.parent)
    return StudyFile(path, Study.from_mapping(data, path.name))


def load_measurement_files(optimize: dict[str, Any], directory: Path) -> dict[str, Any]:
    """The keys of [optimize], with each file that `match` or `noise` names replaced by its numbers."""
    return optimize | {
        key: {name: _load_measurements(key, name, entry, directory) for name, entry in entries.items()}
        for key in ("match", "noise")
        if isinstance(entries := optimize.get(key), dict)
    }


def _load_measurements(key: str, output: str, entry: Any, directory: Path) -> Any:
    """Replace a file reference by its numbers, so that a run stores them and detects a change to them."""
    if not isinstance(entry, str | Path | dict) or (isinstance(entry, dict) and "values" in entry):
        return entry
    from vitalfew.tables.measurements import MeasurementFileSpec, read_measurements

    context = f"optimize.{key}.{output}"
    spec = MeasurementFileSpec.from_mapping(
        entry if isinstance(entry, dict) else {"file": str(entry)}, context
    )
    if key == "noise" and not spec.column:
        raise InputError(f'{context}: give a number, or name its column: {{ file = "...", column = "..." }}.')
    try:
        return read_measurements(spec, directory, output)
    except InputError as error:
        raise InputError(f"{context}: {error}") from None


def _read_labels(variable: str, path: Path) -> list[str]:
    """Read one label per line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"variables.{variable}.labels: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(
            f"variables.{variable}.labels: {path} is not UTF-8 text. Save it as UTF-8."
        ) from None
    labels = [" ".join(line.split()) for line in lines if line.strip()]
    if not labels or not "".join(labels).isprintable():
        raise InputError(f"variables.{variable}.labels: {path} should be UTF-8 text with one label a line.")
    return labels


def _format_error_context(text: str, message: str) -> str:
    """Return the line of `text` that the TOML error `message` refers to, and hints on common mistakes."""
    match = re.search(r"line (\d+)", message)
    line = text.split("\n")[int(match[1]) - 1].strip() if match else ""
    hints = {
        "[“”‘’]": "Use straight quotes.",
        "\u00a0": "The line holds a non-breaking space.",
        r'"[^"]*\\': "Put text that holds backslashes in 'single quotes'.",
    }
    lines = [line, *(hint for pattern, hint in hints.items() if re.search(pattern, line))]
    return "".join(f"\n  {part}" for part in lines if part)


def format_study_toml(data: dict[str, Any]) -> str:
    """Return `data` as TOML: top-level keys first, and then one section per table."""
    lines = [
        f"{_format_key(key)} = {_format_value(value)}"
        for key, value in data.items()
        if not isinstance(value, dict)
    ]
    for name, section in data.items():
        if isinstance(section, dict):
            lines += [
                "",
                f"[{name}]",
                *(f"{_format_key(key)} = {_format_value(value)}" for key, value in section.items()),
            ]
    return "\n".join(lines) + "\n"


def _format_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _format_value(key)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ "
            + ", ".join(f"{_format_key(key)} = {_format_value(item)}" for key, item in value.items())
            + " }"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_format_value, value)) + "]"
    return "nan" if value is None else json.dumps(value, ensure_ascii=False)
