"""The paths and environment variables that a black box's code and input files name, found by parsing them.

A compiled library, such as HDF5's, opens files without an audit event. A change to a file that is only
referenced may or may not alter the results, so check calls decide.
"""

import ast
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from vitalfew.provenance.command_scanner import OUTPUT_SUFFIXES, CommandScanner
from vitalfew.provenance.import_graph import ImportGraph
from vitalfew.provenance.paths import may_be_input
from vitalfew.provenance.tracer import get_file_signature

FILE_NAME = re.compile(r"[^\n*?{}%=:]{0,300}[\w-]\.[A-Za-z]\w{0,7}")
VARIABLE_NAME = re.compile(r"[A-Z][A-Z0-9_]*")
DIRECTORY_NAME = re.compile(r"[^\n\0]{1,200}")
PARENT_DIRECTORY = re.compile(rb"parent\.parent|parents\[|dirname\(\S*dirname|['\"]\.\.['\"]")
MAX_MISSING_PATHS = 50
# An argument with one of these suffixes is code, so it is part of the fingerprint without being listed.
SCRIPT_SUFFIXES = (".py", ".sh", ".m", ".jl", ".R", ".pl", ".js", ".rb", ".tcl", ".lua", ".awk", ".jar")


class SourceText:
    """The text of a black box's code, searched for the parts from which it may compute a name."""

    def __init__(self, text: str) -> None:
        self.text = text

    def has_computed_suffix(self, suffix: str) -> bool:
        """Return whether `suffix` ends a computed name, as in f"{metal}.h5", "*.h5" or metal + ".h5"."""
        return suffix in self._computed_suffixes

    def has_path_component(self, name: str) -> bool:
        return name in self._path_components

    def may_name_variable(self, name: str) -> bool:
        """Return whether the code has `name` as an identifier in any case, or a quoted affix of it."""
        name = name.lower()
        prefixes, suffixes = self._quoted_affixes
        is_word = name.partition("__")[0] in self._words
        return is_word or name.startswith(prefixes) or name.endswith(suffixes)

    @cached_property
    def _computed_suffixes(self) -> set[str]:
        return set(re.findall(r"""(?:[}*%$][\w-]*|["'](?:[_-][\w-]*)?)(\.\w+)(?![\w(])""", self.text))

    @cached_property
    def _path_components(self) -> set[str]:
        return set(re.findall(r"""(?<=["'/])[\w. -]+(?=["'/])|[\w.-]+(?=/)|(?<=/)[\w.-]+""", self.text))

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text.lower()))

    @cached_property
    def _quoted_affixes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        prefixes = re.findall(r"""["']\^?([a-z]\w{2,}|[a-z]_)(?=["'{%])""", self.text.lower())
        return tuple(prefixes), tuple(re.findall(r"""["'}](_\w+)(?=["'])""", self.text.lower()))


class StaticReferences(NamedTuple):
    paths: list[str]
    # The names of environment variables.
    variables: list[str]
    # The directories outside the study's own that the code names: absolute, or relative to it.
    directories: list[str]
    source: SourceText


def scan_modules(sources: dict[Path, bytes], study_directory: Path) -> StaticReferences:
    """Return what the string constants of the Python modules in `sources` may refer to."""
    paths: set[str] = set()
    missing_paths: set[str] = set()
    variables: set[str] = set()
    directories: set[str] = set()
    for module, source in sources.items():
        try:
            texts = set(_find_string_constants(ast.parse(source)))
        except SyntaxError, ValueError:
            continue
        if b"environ" in source or b"getenv" in source:
            variables |= set(filter(VARIABLE_NAME.fullmatch, texts))
        directory_names = [text for text in texts if DIRECTORY_NAME.fullmatch(text) and text.strip("/.")]
        directories |= _build_directory_candidates(directory_names, module, source, study_directory)
        # A path is often joined from a directory name and a file name.
        search_directories = {study_directory, module.parent}
        subdirectories = [base / name for base in search_directories for name in directory_names]
        search_directories.update(filter(os.path.isdir, subdirectories))
        for name in filter(FILE_NAME.fullmatch, texts):
            if name.endswith((*OUTPUT_SUFFIXES, ".md", "study.toml")):
                continue
            candidates = {os.path.normpath(directory / name) for directory in search_directories}
            if existing_paths := set(filter(get_file_signature, candidates)):
                paths |= existing_paths
            elif " " not in name:
                missing_paths.add(os.path.normpath(study_directory / name))
    data_directories = [
        name
        for name in directories
        if _is_data_directory(os.path.normpath(study_directory / name), study_directory)
    ]
    return StaticReferences(
        # Missing paths are limited, since each is polled in every call and most dotted words are not files.
        paths=sorted(paths) + sorted(missing_paths)[:MAX_MISSING_PATHS],
        variables=sorted(variables),
        directories=sorted(data_directories),
        source=SourceText(b"\n".join(sources.values()).decode(errors="replace")),
    )


def _build_directory_candidates(
    names: list[str], module: Path, source: bytes, study_directory: Path
) -> set[str]:
    """Return the paths from `study_directory` that `names` and their parents may denote in `module`."""
    prefixes = {*names, *(name.rpartition("/")[0] for name in names)} - {""}
    bases = {study_directory, module.parent}
    if PARENT_DIRECTORY.search(source):
        bases.add(module.parent.parent)
    relative_bases = [os.path.relpath(base, study_directory) for base in bases]
    return {os.path.normpath(Path(base, prefix)) for base in relative_bases for prefix in prefixes}


def _is_data_directory(path: str, study_directory: Path) -> bool:
    """Return whether `path` is outside `study_directory`, and is not a directory that all programs share."""
    shared = (study_directory, Path.home(), Path(tempfile.gettempdir()))
    is_apart = not Path(path).is_relative_to(study_directory) and not any(
        directory.is_relative_to(path) for directory in shared
    )
    return is_apart and os.path.isdir(path) and may_be_input(f"{path}{os.sep}", study_directory)  # noqa: PTH112


def scan_command(command: list[str], input_files: Iterable[Path], study_directory: Path) -> StaticReferences:
    """Return what tracing a run of `command` would find, as far as a static scan can tell."""
    scanner = CommandScanner(str(study_directory), dict(os.environ))
    scanner.scan_command(command, map(str, input_files))
    outputs = {path for kind, path, *_ in scanner.events if kind == "output"}
    paths = {
        os.path.normpath(path)
        for _, path, *_ in scanner.events
        if path not in outputs and get_file_signature(path)
    }
    sources: dict[Path, bytes] = {}
    for script in (Path(path) for path in paths if path.endswith(".py")):
        graph = ImportGraph([script.parent])
        graph.add_file(script, script.stem)
        sources |= {path: source for path, (_, source) in graph.modules.items()}
    module_references = scan_modules(sources, study_directory)
    paths |= {*map(str, sources), *filter(get_file_signature, module_references.paths)}
    return StaticReferences(
        paths=sorted(paths),
        variables=sorted({*scanner.variables, *module_references.variables}),
        directories=module_references.directories,
        source=SourceText("\n".join([*command, *scanner.scripts, module_references.source.text])),
    )


def find_driver_files(
    command: Sequence[str], study_directory: Path, excluded_names: Collection[str]
) -> list[Path]:
    """Return the files in `study_directory` that `command` or its scripts name and do not write."""
    scanner = CommandScanner(str(study_directory), dict(os.environ))
    scanner.scan_command(list(command))
    excluded_paths = {Path(path) for kind, path, *_ in scanner.events if kind == "output"}
    excluded_paths |= {study_directory / name for name in excluded_names}
    program_path = Path(os.path.normpath(study_directory / command[0]))
    files: set[Path] = set()
    pending_names = [*command, *scan_command(list(command), (), study_directory).paths]
    while pending_names:
        name = pending_names.pop()
        path = Path(os.path.normpath(study_directory / name))
        if study_directory not in path.parents or ".vitalfew" in path.relative_to(study_directory).parts:
            continue
        if path in files or path in excluded_paths or name.endswith((*OUTPUT_SUFFIXES, "study.toml")):
            continue
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long name)
            files.add(path)
            pending_names += _extract_script_words(path, is_program=path == program_path)
        elif "/" in name and os.path.isdir(path):  # noqa: PTH112
            pending_names += map(str, path.iterdir())
    return sorted(path for path in files if "__pycache__" not in path.parts)


def _extract_script_words(path: Path, *, is_program: bool) -> list[str]:
    with path.open(errors="replace") as file:
        header = file.read(80)
        is_script = (
            header.startswith("#!") or path.suffix in SCRIPT_SUFFIXES or (is_program and "\0" not in header)
        )
        text = re.sub(r"(?m)^\s*#.*", "", path.read_text(errors="replace")) if is_script else ""
    # A directory is included if the script copies it recursively.
    copied_directories = re.findall(r"\bcp +-\w*[rRa]\w* +([\w.+-]+)", text)
    return re.findall(r"[\w./+-]+", text) + [f"{name}/" for name in copied_directories]


def _find_string_constants(node: ast.AST) -> Iterator[str]:
    """Yield the string constants, except docstrings and those under `if __name__ == "__main__"`."""
    pending = [node]
    while pending:
        match node := pending.pop():
            case ast.Constant(str(text)):
                yield text
            case ast.Expr(ast.Constant()) | ast.If(ast.Compare(ast.Name("__name__"))):
                pass
            case _:
                pending += ast.iter_child_nodes(node)
