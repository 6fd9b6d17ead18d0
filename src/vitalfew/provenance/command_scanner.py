"""A static scan of a command: its program, its file arguments, and the paths in scripts and input files.

The events have the kinds "program", "name" (an input), "mention" (a possible input) and "output".
Like `tracer`, this module runs in any Python that a black box starts, and uses only the standard library.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from .tracer import get_file_signature

# The limit on files that name further files, in a chain.
MAX_DEPTH = 5
# A file longer than this, such as a mesh, is searched once, and only its lines that may name a file are kept.
LARGE_FILE_BYTES = 1_000_000
MAX_LARGE_FILE_LINES = 5_000
MAX_DIRECTORY_FILES = 200
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh")
# LAUNCHERS run one of their arguments, WRITERS write to each, and UTILITIES cannot affect a result.
LAUNCHERS = ("env", "exec", "time", "timeout", "nice", "nohup", "mpirun", "mpiexec", "srun", "xvfb-run")
WRITERS = ("tee", "touch", "rm", "mkdir")
FILTERS = ("cat", "head", "tail", "cut", "tr", "wc", "grep", "sed")
UTILITIES = (
    *WRITERS, *FILTERS, "cp", "mv", "ln", "ls", "echo", "printf", "pwd", "test", "[", "date", "sleep",
    "dirname", "basename", "mktemp", "true",
)  # fmt: skip
OUTPUT_SUFFIXES = (".log", ".out", ".err", ".tmp", ".lock", ".pid", ".png", ".pdf", ".svg")
OUTPUT_OPTIONS = re.compile(r"-o|--?(out|output|log|logfile|cache)([-_]\w+)?")
# A word such as --deck=a.inp, -Ia.inp or @a.inp holds a name after its option.
_OPTION = re.compile(r"([\w-]+=|-\w|@)?(.*)", re.DOTALL)
# A path from the root, or from a variable. Unquoted, it may or may not end at the first space.
_ABSOLUTE_PATH = re.compile(r"""(?<![\w./:)}~<*-])(?:~|\$\{?\w+\}?)?/(?![/*])[^\s"'`,;()<>|&]+""")
_INCLUDE_DIRECTIVE = re.compile(
    r"""(?:include|\.lib|\.inc|input)[\s=,(]+["']?([^\s"',;()]+)""", re.IGNORECASE
)
_PATH_HINT = re.compile(r"/|inc|\.lib|input", re.IGNORECASE)
_COMMENT = re.compile(r"\s*(#(?!\s*include)|\*[*\s]|//|%|;|!|\$\s|c\s)", re.IGNORECASE)
_SHELL_TOKEN = re.compile(r"""(?:"[^"]*"|'[^']*'|\$\([^()]*\)|[^\s"'<>|&;()`])+|>+|[|&;()`\n]""")
_HERE_DOCUMENT = re.compile(r"""<<-?\s*(["']?)(\w+)\1(.*\n)((?:.*\n)*?)\s*\2$""", re.MULTILINE)
_SHELL_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)\}?")
_SHELL_KEYWORDS = ("then", "do", "else", "if", "elif", "while", "until", "!", "{")


class CommandScanner:
    """Collects what a command that runs in `directory` with `environment` may read and write."""

    def __init__(self, directory: str, environment: dict[str, str]) -> None:
        self.directory, self._environment = directory, environment
        # Events, each a kind and a path. A "program" also has the word that named it.
        self.events: list[tuple[str, ...]] = []
        # The environment variables that shell scripts read.
        self.variables: set[str] = set()
        # The texts of the shell scripts.
        self.scripts: list[str] = []
        self._scanned_paths: set[str] = set()

    def scan_command(self, words: list[str], input_files: Iterable[str] = ()) -> None:
        """Scan the command `words`, and then `input_files`, adding to `events`, `variables` and `scripts`."""
        self._scan_arguments(words, [self.directory], 0)
        for path in input_files:
            self._scan_file(path, 1)

    def _scan_arguments(self, words: list[str], directories: list[str], depth: int) -> None:
        program_name = os.path.basename(words[0])
        self._record_program(words[0], directories, depth)
        for position, (previous_word, word) in enumerate(zip(words, words[1:]), 2):
            if re.fullmatch(r"-[a-z]*c", previous_word) and program_name in SHELLS:
                self._scan_shell_script(word, None, depth + 1)
                continue
            if program_name in LAUNCHERS:
                self._record_program(word, [], depth)
            option, value = _OPTION.fullmatch(word).groups("")  # type: ignore[union-attr]
            is_output = bool(OUTPUT_OPTIONS.fullmatch(option.rstrip("=") or previous_word))
            is_output |= program_name in WRITERS or (program_name in ("cp", "mv") and position == len(words))
            for candidate in {word, value} - {""}:
                paths = [os.path.join(directory, candidate) for directory in directories]
                self._record_path(paths, depth, is_output)
                if not (depth or is_output):
                    self._scan_directory(os.path.normpath(paths[0]))
            if " " in word or "(" in word:
                self._scan_text(word, directories, depth)

    def _scan_directory(self, path: str) -> None:
        """Record the files under `path`, since a program may read any file in a directory argument."""
        if os.path.isdir(path) and not f"{self.directory}{os.sep}".startswith(os.path.join(path, "")):
            files = (os.path.join(root, name) for root, _, names in os.walk(path) for name in sorted(names))
            for file in islice(files, MAX_DIRECTORY_FILES):
                self._record_path([file], MAX_DEPTH, kind="mention")

    def _record_program(self, word: str, directories: list[str], depth: int) -> None:
        if word in UTILITIES:
            return
        if os.sep in word:
            paths = [os.path.join(directory, word) for directory in directories or [self.directory]]
        else:
            paths = [shutil.which(word, path=self._environment.get("PATH")) or ""]
        for path in filter(get_file_signature, paths):
            self.events.append(("program", path, word))
            self._scan_file(path, depth + 1, is_program=True)

    def _record_path(self, paths: list[str], depth: int, is_output: bool = False, kind: str = "name") -> None:
        """Record those of `paths` that are files or, if none is, the first, which may yet be created."""
        for path in [path for path in paths if get_file_signature(path)] or paths[:1]:
            if is_output or path.endswith(OUTPUT_SUFFIXES):
                self.events.append(("output", path))
            elif len(path) < 1000 and os.path.isdir(os.path.dirname(path)):
                self.events.append((kind, path))
                if kind == "name":
                    self._scan_file(path, depth + 1)

    def _scan_file(self, path: str, depth: int, is_program: bool = False) -> None:
        path = os.path.normpath(path)
        if (
            depth > MAX_DEPTH
            or path in self._scanned_paths
            or path.endswith(OUTPUT_SUFFIXES)
            or not get_file_signature(path)
        ):
            return
        self._scanned_paths.add(path)
        try:
            status = os.stat(path)
            is_large = status.st_size > LARGE_FILE_BYTES
            text = (
                _read_candidate_lines(path, status.st_size, status.st_mtime_ns)
                if is_large
                else _read_text(path)
            )
        except OSError:
            return
        first_line, directory = text[:200].partition("\n")[0], os.path.dirname(path)
        interpreter = re.findall(r"[\w.]+", first_line) if first_line.startswith("#!") else []
        if is_program and not interpreter:
            interpreter = ["sh"]
        if path.endswith((".sh", ".bash")) or set(interpreter) & set(SHELLS):
            self._scan_shell_script(text, directory, depth)
        else:
            # A Python script is traced as it runs, so its static references are weaker evidence.
            is_python = path.endswith(".py") or any(word.startswith("python") for word in interpreter)
            self._scan_text(text, [self.directory, directory], depth, "mention" if is_python else "name")

    def _scan_text(self, text: str, directories: list[str], depth: int, kind: str = "name") -> None:
        for line in dict.fromkeys(filter(_PATH_HINT.search, text.splitlines())):
            if _COMMENT.match(line):
                continue
            for match in _ABSOLUTE_PATH.finditer(line) if "/" in line else ():
                path_with_spaces = re.split(r"""["',;()<>|&]""", line[match.start() :])[0].strip()
                self._record_path(
                    [self._expand_variables(candidate) for candidate in (match[0], path_with_spaces)],
                    depth,
                    kind=kind,
                )
            for name in _INCLUDE_DIRECTIVE.findall(line):
                self._record_path(
                    [os.path.join(directory, name) for directory in directories], depth, kind=kind
                )

    def _scan_shell_script(self, script: str, script_directory: str | None, depth: int) -> None:
        self.scripts.append(script)
        documents = [(match[1], match[4]) for match in _HERE_DOCUMENT.finditer(script)]
        for _, text in documents:
            self._scan_text(text, [self.directory], depth)
        script = re.sub(r"(?m)(^|[ \t])#.*|\\\n", " ", _HERE_DOCUMENT.sub(r"\3", script))
        local_variables = {name for name, value in re.findall(r"\b(\w+)=(\S*)", script) if name not in value}
        local_variables |= set(re.findall(r"\b(?:for|read(?: -r)?) (\w+)", script))
        unquoted = re.sub(r"""("[^"]*")|'[^']*'""", r"\1", script)
        unquoted += "".join(text for quote, text in documents if not quote)
        self.variables |= set(_SHELL_VARIABLE.findall(unquoted)) - local_variables
        # Each command substitution, $(...), is scanned as a separate line, the innermost first.
        lines = []
        while substitution := re.search(r"\$\(([^()]*)\)", script):
            lines.append(substitution[1])
            script = script[: substitution.start()] + "$_" + script[substitution.end() :]
        self._scan_statements(_SHELL_TOKEN.findall("\n".join([*lines, script, ""])), script_directory, depth)

    def _scan_statements(self, tokens: list[str], script_directory: str | None, depth: int) -> None:
        directories, is_redirected = [self.directory], False
        words: list[str] = []
        assignments: dict[str, str] = {}
        for token in tokens:
            word = self._expand_variables(re.sub(r"""["']""", "", token), assignments)
            if script_directory:
                # Most likely $(dirname "$0"), or a variable that holds it.
                word = re.sub(r"^\$\{?\w+\}?(?=/|$)", lambda _: script_directory, word)
            if token.startswith(">") or is_redirected:
                if is_redirected:
                    self._record_path([os.path.join(directories[0], word)], depth, is_output=True)
                is_redirected = token.startswith(">")
            elif token in "|&;()`\n":
                if words[:1] == ["cd"] and len(words) > 1:
                    directories = [os.path.join(directories[0], words[1]), self.directory]
                elif words:
                    self._scan_arguments(words, directories, depth)
                words = []
            elif words in ([], ["export"]) and re.match(r"\w+=", word):
                name, _, value = word.partition("=")
                assignments[name] = value.replace("$_", script_directory or "$_")
            elif words or word not in _SHELL_KEYWORDS:
                words.append(word)

    def _expand_variables(self, word: str, assignments: dict[str, str] | None = None) -> str:
        word = re.sub(r"^~(?=/)", "$HOME", word)
        if "$" not in word:
            return word
        variables = {**self._environment, "_": "$_", **(assignments or {})}
        return _SHELL_VARIABLE.sub(lambda match: variables.get(match[1], match[0]), word)


def _is_text_file(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.read(4096)


def _read_text(path: str) -> str:
    with open(path, errors="surrogateescape", encoding="utf-8") as file:
        return file.read() if _is_text_file(path) else ""


@lru_cache
def _read_candidate_lines(path: str, size: int, mtime_ns: int) -> str:
    """Return the lines that may name a file. `size` and `mtime_ns` only key the cache."""
    with open(path, errors="surrogateescape", encoding="utf-8") as file:
        lines = iter(lambda: file.readline(10_000), "") if _is_text_file(path) else iter(())
        return "".join(islice(filter(_PATH_HINT.search, lines), MAX_LARGE_FILE_LINES))
