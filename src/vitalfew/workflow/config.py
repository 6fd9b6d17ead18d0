"""The configuration of a run: all that can be resolved without NumPy, Prefect or an evaluation."""

from functools import cached_property
from pathlib import Path
from typing import Any

from vitalfew.provenance.dependencies import DependencyManifest
from vitalfew.provenance.fingerprint import resolve_fingerprint
from vitalfew.simulators.blackbox import Blackbox
from vitalfew.store.files import hash_file, hash_json
from vitalfew.store.journal import REVISION_METADATA, UNSOLICITED_METADATA, Journal
from vitalfew.store.migrations import was_run_without_rules
from vitalfew.store.store import DEFAULT_DIRECTORY, Store
from vitalfew.store.study_index import (
    apply_stored_variable_order,
    get_study_names,
    register_study,
)
from vitalfew.study.file import StudyFile, read_study
from vitalfew.utils.errors import InputError
from vitalfew.workflow.versions import get_versions


class RunConfig:
    """A study, resolved against its store.

    Parameters
    ----------
    study : str or Path
        The study file, or a directory that holds study.toml.
    store : str or Path, optional
        By default `.vitalfew` beside the study. It is created on first use.
    flow : {"screen", "optimize"}
    retry_failed : bool
        Whether failed evaluations are repeated.

    Attributes
    ----------
    study_file : StudyFile
        The study as written.
    study : Study
        The study as the stages see it, with the variables in the order under which the store drew points.
    blackbox : Blackbox or None
        None for a table.
    """

    def __init__(
        self,
        study: str | Path,
        store: str | Path | None = None,
        flow: str = "screen",
        *,
        retry_failed: bool = False,
    ) -> None:
        self.study_file, self.flow, self.retry_failed = read_study(study), flow, retry_failed
        self._store_directory = Path(store or self.study_file.directory / DEFAULT_DIRECTORY).expanduser()
        self.study = apply_stored_variable_order(self.study_file.study, self._store_directory)
        constrained_study = self.study.promote_input_constraints()
        if constrained_study is not self.study and not was_run_without_rules(
            self.study, self._store_directory
        ):
            self.study = constrained_study
        if flow == "optimize" and not (self.study.optimize and self.study.blackbox):
            raise InputError(
                "To optimize, a study needs [blackbox], and [optimize] with minimize, maximize or match."
            )
        self.blackbox = Blackbox(self.study_file) if self.study.blackbox else None
        if self.blackbox:
            simulator = self.blackbox.simulator
            self.study = simulator.expand_outputs(self.study)
            self.study_file = StudyFile(self.study_file.path, simulator.expand_outputs(self.study_file.study))

    @cached_property
    def store(self) -> Store:
        return Store(self._store_directory, create=True)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """The fingerprint of the simulator or of the table's files: its "id" and the "parts" behind that."""
        if self.blackbox:
            register_study(self.store, self.study_file.path, self.study)
            fingerprint = resolve_fingerprint(self.blackbox, self.store)
            dependencies = DependencyManifest(self.blackbox, self.store, fingerprint["id"])
            if (
                not dependencies.is_recorded
                and any(dependencies.journal.directory.glob("*.journal"))
                and self.blackbox.job
            ):
                dependencies.adopt_untraced_calls()
            self.blackbox.simulator.save_metadata(dependencies.journal)
            return fingerprint
        assert self.study.table
        parts = {}
        for name in self.study.table.get_paths():
            if not (path := self.study_file.directory / name).is_file():
                raise InputError(f"table: there is no file {path}.")
            parts[f"file {name}"] = hash_file(path)
        return {"id": hash_json(parts), "parts": parts}

    @cached_property
    def import_hashes(self) -> dict[str, str]:
        """By file name, the hash of each table in `blackbox.earlier`."""
        hashes = {}
        for name in self.study.blackbox.earlier if self.study.blackbox else ():
            if not (path := self.study_file.directory / name).is_file():
                raise InputError(f"blackbox.earlier: there is no file {path}.")
            hashes[name] = str(hash_file(path))
        return hashes

    @property
    def dependencies(self) -> DependencyManifest | None:
        return (
            DependencyManifest(self.blackbox, self.store, self.fingerprint["id"]) if self.blackbox else None
        )

    @property
    def history_keys(self) -> list[str]:
        """The cache keys of the study's last completed run: under its current name, then its earlier ones."""
        return [
            "last-" + hash_json([name, self.study_file.path.name])
            for name in get_study_names(self.store, self.study.name)
        ]

    def compute_run_key(self) -> str:
        """Return a cache key that is equal for two runs only if every stage's key would be."""
        study = self.study_file.study.to_dict()
        if self.blackbox:
            del study["blackbox"]["workers"], study["blackbox"]["scheduler"]
        journal = Journal(self.store, self.fingerprint["id"])
        journal_state = [
            journal.read_metadata(REVISION_METADATA),
            journal.read_metadata(UNSOLICITED_METADATA),
            self.import_hashes,
        ]
        if self.study.measurements:
            journal_state += self.study.measurements.alignment_key
        return "run-" + hash_json([self.flow, study, self.fingerprint["id"], journal_state, get_versions()])
