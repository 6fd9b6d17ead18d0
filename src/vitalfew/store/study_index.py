"""The index by which a store recognizes a study after a rename of its directory or a reordering of variables.

The index file has two mappings. `names` maps an identifier of a study file to the names that the study has
had, each with its path. `orders` maps a hash of a set of variables to the orders in which they were sampled.
"""

import os
from pathlib import Path

from vitalfew.problem.variable_spec import DISTRIBUTION_KEYS
from vitalfew.store.files import hash_json, read_json, write_json
from vitalfew.store.locks import hold_lock
from vitalfew.store.migrations import recover_study_paths, recover_variable_tables
from vitalfew.store.store import FORMAT_FILE, Store
from vitalfew.study.schema import Study
from vitalfew.utils.records import Document

INDEX_FILE = "studies.json"


def get_study_names(store: Store, name: str) -> list[str]:
    """Return `name`, then the names that the study had in other directories, the latest first."""
    groups = [names for names in _read_index(store)["names"].values() if name in names]
    return list(dict.fromkeys([name, *(other for names in groups for other in reversed(names))]))


def apply_stored_variable_order(study: Study, store_directory: Path) -> Study:
    """Return `study` with its variables in an order for which the store has sampled points, if any."""
    # A function that takes an array depends on the order, so for it another order is another simulator.
    if (
        not study.blackbox
        or study.blackbox.takes != "keywords"
        or not (store_directory / FORMAT_FILE).exists()
    ):
        return study
    store = Store(store_directory)
    orders = _get_variable_orders(_read_index(store), store, _hash_study_variables(study))
    if not orders or list(study.variables) in orders:
        return study
    return study.replace_keys(variables={name: study.variables[name] for name in orders[-1]})


def register_study(store: Store, path: Path, study: Study) -> None:
    """Add the name and the variable order of `study`, whose file is `path`, to the index."""
    index = _read_index(store)
    if _extend_index(index, store, path, study) != index:
        with hold_lock(store.directory / "studies.lock"):
            write_json(store.directory / INDEX_FILE, _extend_index(_read_index(store), store, path, study))


def _read_index(store: Store) -> Document:
    return read_json(store.directory / INDEX_FILE) or {"names": {}, "orders": {}}


def _extend_index(index: Document, store: Store, path: Path, study: Study) -> Document:
    variables_hash, order = _hash_study_variables(study), list(study.variables)
    orders = _get_variable_orders(index, store, variables_hash)
    if order not in orders:
        orders = [*orders, order]
    names = dict(index["names"])
    if _is_named_by_directory(path.resolve(), study.name):
        relative_path, status = os.path.relpath(path, store.directory), path.stat()
        # A store inside the study's directory moves with it. Otherwise the inode identifies the file.
        file_id = (
            relative_path if relative_path == "../study.toml" else f"{status.st_ino} {status.st_mtime_ns}"
        )
        previous_paths = names.get(file_id) or {
            name: file
            for name, file in recover_study_paths(store, relative_path).items()
            if _is_named_by_directory(Path(file), name)
        }
        # A copy whose original still exists may describe another test rig, which nothing else would show.
        is_new_external = study.blackbox and study.blackbox.external and study.name not in previous_paths
        if is_new_external and any(_is_other_file(Path(file), path) for file in previous_paths.values()):
            previous_paths = {}
        names[file_id] = {name: file for name, file in previous_paths.items() if name != study.name}
        names[file_id][study.name] = str(path)
    return {"names": names, "orders": index["orders"] | {variables_hash: orders}}


def _get_variable_orders(index: Document, store: Store, variables_hash: str) -> list[list[str]]:
    if orders := index["orders"].get(variables_hash):
        return orders
    tables = (table for table in recover_variable_tables(store) if _hash_variables(table) == variables_hash)
    return [list(order) for order in dict.fromkeys(map(tuple, tables))]


def _hash_study_variables(study: Study) -> str:
    return _hash_variables(study.to_dict("variables")["variables"])


def _hash_variables(variables: Document) -> str:
    """Return a hash of the names and distributions of `variables` that does not depend on their order."""
    return hash_json([[name, *map(variables[name].get, DISTRIBUTION_KEYS)] for name in sorted(variables)])


def _is_other_file(original_path: Path, path: Path) -> bool:
    return original_path.exists() and not original_path.samefile(path)


def _is_named_by_directory(path: Path, name: str) -> bool:
    return path.stem == "study" and path.parent.name == name
