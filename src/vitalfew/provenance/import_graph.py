"""The modules and packages that a Python black box imports, found by parsing its source."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from vitalfew.provenance.tracer import is_user_path
from vitalfew.utils.errors import InputError


def parse_entry_point(entry_point: str, study_directory: Path) -> tuple[Path | None, str, list[Path]]:
    """Return the file that `entry_point` names (None for a module), its module name, and the import roots."""
    location = entry_point.rpartition(":")[0]
    if not location.endswith(".py"):
        return None, location, [study_directory]
    file = Path(os.path.normpath(study_directory / location))
    parts, root = [file.stem.replace(".", "_")], file.parent
    while (root / "__init__.py").exists() and root != study_directory:
        parts, root = [root.name, *parts], root.parent
    return file, ".".join(parts), list(dict.fromkeys([root, file.parent, study_directory]))


class ImportGraph:
    """Follows import statements through the user's modules, and stops at installed packages."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = [*map(str, roots), *filter(None, sys.path)]
        # Each module's file, with its importable name and its content.
        self.modules: dict[Path, tuple[str, bytes]] = {}
        self.packages: dict[str, str] = {}
        self._visited_names: set[str] = set()

    def add_file(self, path: Path, name: str) -> None:
        if path in self.modules:
            return
        source = path.read_bytes()
        self.modules[path] = (name, source)
        if path.suffix != ".py":
            return
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        try:
            tree = ast.parse(source)
        except SyntaxError, ValueError:
            return  # The worker reports it, should the module ever be imported.
        for imported in _find_imported_names(tree, package):
            self.add_module(imported)

    def add_module(self, name: str, *, is_entry_point: bool = False) -> None:
        top_level_name = name.partition(".")[0]
        if (
            not top_level_name
            or top_level_name == "vitalfew"
            or (name in self._visited_names and not is_entry_point)
        ):
            return
        self._visited_names.add(name)
        specs = list(self._find_specs(name))
        if is_entry_point and len(specs) <= name.count("."):
            raise InputError(f"Cannot find the module '{name}', beside the study or installed.")
        if specs and top_level_name not in sys.stdlib_module_names and top_level_name not in self.packages:
            self.packages[top_level_name] = _find_distribution_version(top_level_name, specs[0])
        for depth, spec in enumerate(specs):
            if (
                spec.has_location
                and spec.origin
                and (is_user_path(spec.origin) or (is_entry_point and spec is specs[-1]))
            ):
                self.add_file(Path(os.path.normpath(spec.origin)), ".".join(name.split(".")[: depth + 1]))

    def _find_specs(self, name: str) -> Iterator[ModuleSpec]:
        """Yield the specs of the module's parent packages and then its own, as far as they exist."""
        top_level_name, *submodule_names = name.split(".")
        spec = PathFinder.find_spec(top_level_name, self.roots)
        if (
            spec is None
            and top_level_name not in sys.stdlib_module_names
            and top_level_name not in sys.modules
        ):
            spec = find_spec(top_level_name)  # An editable install has a finder of its own.
        for part in [*submodule_names, None]:
            if spec is None:
                return
            yield spec
            search_paths = list(spec.submodule_search_locations or [])
            spec = PathFinder.find_spec(part, search_paths) if part and search_paths else None


def _find_imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                parents = package.split(".")[: package.count(".") + 2 - level] if level else []
                base = ".".join(filter(None, [*parents, module]))
                yield base
                yield from (f"{base}.{alias.name}".lstrip(".") for alias in names)
            case ast.Call(
                ast.Attribute(attr="import_module") | ast.Name("import_module"), [ast.Constant(str(name))]
            ):
                yield name


def _find_distribution_version(top_level_name: str, spec: ModuleSpec) -> str:
    """Return the version of the distribution that installed a top-level module, or "" if none did."""
    from importlib import metadata

    location = Path(spec.origin or next(iter(spec.submodule_search_locations or [])))
    root = location.parents[1] if location.name == "__init__.py" else location.parent
    for distribution in metadata.distributions(name=top_level_name, path=[str(root)]):
        return distribution.version
    versions = []
    for info in sorted(root.glob("*.dist-info")):
        manifests = [info / name for name in ("RECORD", "top_level.txt") if (info / name).exists()]
        lines = b"".join(b"\n" + path.read_bytes() + b"\n" for path in manifests)
        if any(f"\n{top_level_name}{separator}".encode() in lines for separator in "/.\n"):
            versions.append(metadata.Distribution.at(info).version)
    return ", ".join(versions)
