"""Running a program in a new directory for each call, inside a worker process."""

import errno
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from vitalfew.simulators.excerpts import BLOCK_BYTES, ExcerptBuilder, Search
from vitalfew.simulators.jobs import EXIT_CODE, UNUSABLE, Job, Outcome, format_exit_status
from vitalfew.utils.posix import get_file_size_limit

# Text files that no output names yet are kept up to this size in all, so that one can be added later.
MAX_UNDECLARED_BYTES = 2_000_000
# A full disk and a quota both cut a file at a multiple of this.
SECTOR_BYTES = 512


@dataclass(frozen=True)
class ProgramRequest:
    arguments: list[str]
    # The content of each rendered file, by its name in the call's directory.
    input_files: dict[str, bytes]


@dataclass(frozen=True, kw_only=True)
class ProgramJob(Job):
    runs_program = True

    # For each file to copy, its name in a call's directory and its path from `directory`.
    copies: dict[str, str]
    success_codes: tuple[int, ...]
    # The files that outputs are read from.
    output_files: tuple[str, ...]
    # The outputs' regexes by file name. Those for the standard streams are under "".
    searches: dict[str, list[Search]]
    environment: dict[str, str] = field(default_factory=dict)
    # Whether to start the program as execvp does, with the call's directory first on the PATH.
    uses_execvp: bool = False

    def load(self, scratch_directory: Path) -> Callable[[ProgramRequest], Outcome]:
        call_directory = scratch_directory / "call"
        environment = self.environment | {"PWD": str(call_directory)}
        if self.uses_execvp:
            environment["PATH"] = os.pathsep.join([str(call_directory), os.curdir, *os.get_exec_path()])

        def run_program(arguments: list[str]) -> int:
            try:
                return subprocess.call(arguments, cwd=call_directory, env=os.environ | environment)
            except OSError as error:
                if not (self.uses_execvp and error.errno == errno.ENOEXEC):
                    raise
            # execvp passes a script that has no #! line to the shell.
            name = arguments[0]
            script = name if "/" in name else shutil.which(name, path=environment["PATH"]) or name
            return run_program(["/bin/sh", script, *arguments[1:]])

        def evaluate_request(request: ProgramRequest) -> Outcome:
            try:
                input_mtimes = _prepare_call_directory(call_directory, self, request)
                exit_code = run_program(request.arguments)
            except OSError as error:
                return Outcome(UNUSABLE, f"Cannot run {request.arguments[0]}: {error}")
            texts = _collect_output_texts(call_directory, input_mtimes, self)
            truncated_file = _find_truncated_file(call_directory, texts, self)
            if exit_code >= 0 and not truncated_file:
                texts[EXIT_CODE] = str(exit_code)
            if exit_code not in self.success_codes:
                return Outcome(
                    "crash" if exit_code < 0 else "error", format_exit_status(exit_code), texts=texts
                )
            if truncated_file:
                message = f"{truncated_file} stops in mid-line, as when a disk fills"
                return Outcome("error", message, texts=texts)
            return Outcome(texts=texts)

        return evaluate_request

    def get_working_directory(self, scratch_directory: Path) -> Path:
        return scratch_directory

    def create_stream_buffer(self, stream_name: str) -> ExcerptBuilder:
        return ExcerptBuilder(stream_name, self.searches.get("", ()))


def _find_truncated_file(call_directory: Path, texts: dict[str, str], job: ProgramJob) -> str | None:
    """Return the name of a file that a full disk or a size limit appears to have truncated, if any."""
    for name in job.output_files:
        text = texts.get(f"./{name}")
        ends_mid_line = text and not text.endswith(("\n", "}", "]"))
        if ends_mid_line and (call_directory / name).stat().st_size % SECTOR_BYTES == 0:
            return name
    if limit := get_file_size_limit():
        return next((path.name for path in call_directory.rglob("*") if path.lstat().st_size == limit), None)
    return None


def _prepare_call_directory(
    call_directory: Path, job: ProgramJob, request: ProgramRequest
) -> dict[Path, int]:
    """Fill a new `call_directory` with the input files, and return the mtime of each."""
    if call_directory.exists():
        shutil.rmtree(call_directory)
    call_directory.mkdir()
    for name in (*job.copies, *request.input_files):
        if "/" in name:
            (call_directory / name).parent.mkdir(parents=True, exist_ok=True)
    for name, source in job.copies.items():
        shutil.copy2(Path(job.directory, source), call_directory / name)
    for name, content in request.input_files.items():
        (call_directory / name).write_bytes(content)
        if content.startswith(b"#!"):
            (call_directory / name).chmod(0o755)
        # Backdated, so that a rewrite by the program shows however coarse the clock.
        os.utime(call_directory / name, (1e9, 1e9))
    return {
        call_directory / name: (call_directory / name).stat().st_mtime_ns
        for name in (*job.copies, *request.input_files)
    }


def _collect_output_texts(
    call_directory: Path, input_mtimes: dict[Path, int], job: ProgramJob
) -> dict[str, str]:
    """Return the text files that the program wrote. An unmodified input file is never a result."""
    paths = {Path(root, name) for root, _, names in os.walk(call_directory) for name in names}
    files = [(path.stat(), path) for path in paths if path.is_file()]
    texts: dict[str, str] = {}
    output_files, remaining_bytes = job.output_files, MAX_UNDECLARED_BYTES
    for status, path in sorted(files, key=lambda entry: (entry[0].st_size, entry[1])):
        name = path.relative_to(call_directory).as_posix().encode(errors="replace").decode()
        if input_mtimes.get(path) == status.st_mtime_ns or (
            name not in output_files and status.st_size > remaining_bytes
        ):
            continue
        if name in job.searches:
            texts |= _read_excerpt(path, ExcerptBuilder(f"./{name}", job.searches[name]))
            continue
        content = path.read_bytes()
        if name in output_files or b"\0" not in content:
            texts[f"./{name}"] = content.decode("utf-8-sig", errors="replace")
            if name not in output_files:
                remaining_bytes -= len(content)
    return texts


def _read_excerpt(path: Path, excerpt: ExcerptBuilder) -> dict[str, str]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            excerpt.add_bytes(block)
    return excerpt.build_texts()
