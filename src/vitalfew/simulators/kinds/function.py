"""A Python function: `blackbox.python`."""

import re

from vitalfew.provenance.import_graph import ImportGraph, parse_entry_point
from vitalfew.provenance.sources import SourceManifest
from vitalfew.provenance.tracer import get_file_signature
from vitalfew.simulators.base import Simulator
from vitalfew.simulators.function_job import FunctionJob
from vitalfew.store.files import hash_bytes
from vitalfew.utils.errors import InputError

# The packages that open files through Python, and so raise audit events.
TRACEABLE_PACKAGES = {"package numpy", "package scipy", "package matplotlib"}
# Source code that may read files without an audit event.
UNTRACEABLE_CODE = re.compile(
    rb"ctypes|subprocess|system|popen|spawn|import_module|__import__|sys\.path"
    rb"|sqlite3|dbm|shelve|mmread|listdir|scandir|iterdir|glob\(.\*.\)"
)


class FunctionSimulator(Simulator):
    traces_declared_files = True

    def get_entry_point(self) -> str:
        assert self.spec.python
        return self.spec.python

    def build_job(self, sources: SourceManifest) -> FunctionJob:
        if self.spec.takes != "keywords":
            sources.interface_parts["takes"] = self.spec.takes
            sources.interface_parts["order of variables"] = list(self.input_names)
        self._add_modules(sources)
        inputs = self.study.inputs
        auxiliary_names = inputs.auxiliary_names
        return FunctionJob(
            directory=str(sources.directory),
            entry_point=self.get_entry_point(),
            takes=self.spec.takes,
            input_names=self.input_names,
            sources={sources.get_relative_path(path): source for path, source in sources.modules.items()},
            array_sizes={name: len(elements) for name, elements in inputs.arrays.items()},
            optional_keywords=tuple(name for name in inputs.specs if {name, f"{name}[0]"} & auxiliary_names),
        )

    def _add_modules(self, sources: SourceManifest) -> None:
        """Add the entry point's module, the user's modules that it imports, and the packages' versions."""
        entry_file, entry_module, import_roots = parse_entry_point(self.get_entry_point(), sources.directory)
        graph = ImportGraph(import_roots)
        if entry_file:
            if not entry_file.is_file():
                raise InputError(f"blackbox.python: there is no file {entry_file}.")
            graph.add_file(entry_file, entry_module)
        if not entry_file or "." in entry_module:
            graph.add_module(entry_module, is_entry_point=True)
        for path, (module, source) in graph.modules.items():
            relative_path = sources.get_relative_path(path)
            if relative_path.startswith("..") and path != entry_file:
                # Named as it is imported, so that the fingerprint does not depend on where it is installed.
                packages = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
                relative_path = "/".join([*packages, path.name])
            sources.modules[path] = source
            sources.module_paths[relative_path] = path
            sources.code_parts[f"module {relative_path}"] = hash_bytes(source)
        sources.code_parts |= {
            f"package {name}": version for name, version in graph.packages.items() if version
        }

    def select_polled_paths(self, paths: list[str], sources: SourceManifest) -> list[str]:
        if self.may_read_untraced_files(sources):
            return paths
        # Every read is traced, so only the creation of a missing file remains to be detected.
        return [path for path in paths if not get_file_signature(path)]

    def may_read_untraced_files(self, sources: SourceManifest) -> bool:
        packages = {label for label in sources.code_parts if label.startswith("package ")}
        return not packages <= TRACEABLE_PACKAGES or any(
            path.suffix != ".py" or UNTRACEABLE_CODE.search(source)
            for path, source in sources.modules.items()
        )

    def select_error_lines(self, lines: list[str]) -> list[str]:
        """Return the traceback's innermost frame. The message already holds the exception."""
        return [line for line in lines if line.lstrip().startswith("File ")][-1:]


SIMULATOR = FunctionSimulator
