"""A study's black box: its simulator's adapter, with the fingerprint of the files as they are now."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from vitalfew.provenance.labels import SHELL_VARIABLE, build_path_label, compute_content_hash
from vitalfew.provenance.sources import STUDY_NAME_PART, SourceManifest
from vitalfew.provenance.static_references import StaticReferences
from vitalfew.simulators.jobs import Columns, Job
from vitalfew.simulators.registry import create_simulator
from vitalfew.study.file import StudyFile
from vitalfew.utils.errors import InputError, RunError


class Blackbox:
    """The constructor validates the study against its simulator, and hashes the simulator's files."""

    def __init__(self, source: StudyFile) -> None:
        study = source.study
        assert study.blackbox
        self.spec, self.directory = study.blackbox, source.directory.resolve()
        try:
            self.simulator = create_simulator(study)
            self.simulator.validate_study()
        except InputError as error:
            raise InputError(f"{source.path.name}: {error}") from None
        self.input_names = list(self.simulator.input_names)

        self._sources = sources = SourceManifest(self.directory)
        sources.interface_parts["entry point"] = self.simulator.get_entry_point()
        for pattern in self.spec.files:
            sources.add_files(pattern)
        self._job = self.simulator.build_job(sources)
        for name, path in sources.files.items():
            sources.add_file_hash(f"file {name}", path)
        # The files that a cluster's workers need, by their path from the study's directory.
        self.cluster_files = sources.module_paths | sources.files
        # The labels of the dependencies that the fingerprint covers, which need no tracing.
        self.fingerprinted_labels = sources.get_hashed_labels()

        # The parts that `version` replaces. They are only compared, to report that they have changed.
        self.pinned_parts: dict[str, Any] = {}
        parts = sources.code_parts
        if self.spec.version is not None:
            self.pinned_parts, parts = parts, {STUDY_NAME_PART: study.name, "version": self.spec.version}
        # What the fingerprint hashes, by labels that users recognize: file hashes, versions and settings.
        self.fingerprint_parts: dict[str, Any] = dict(sorted((parts | sources.interface_parts).items()))

    @cached_property
    def static_references(self) -> StaticReferences:
        return self.simulator.find_static_references(self._sources)

    @property
    def referenced_variable_labels(self) -> list[str]:
        names = self.static_references.variables
        return [f"environment {name}" for name in names if not SHELL_VARIABLE.fullmatch(name)]

    @cached_property
    def may_read_untraced_files(self) -> bool:
        return self.simulator.may_read_untraced_files(self._sources)

    @property
    def traces_declared_files(self) -> bool:
        return self.simulator.traces_declared_files

    @cached_property
    def job(self) -> Job | None:
        """What a worker loads, or None if the calls are made outside vitalfew."""
        if self._job is None:
            return None
        paths = [
            path
            for path in self.static_references.paths
            if build_path_label("file", path, self.directory) not in self.fingerprinted_labels
        ]
        polled_paths = self.simulator.select_polled_paths(paths, self._sources)
        return replace(self._job, polled_paths=tuple(polled_paths))

    def build_request(self, points: Columns) -> Any:
        """Return the message with which a worker evaluates `points`."""
        return self.simulator.build_request(points)

    def check_unchanged(self) -> None:
        """Raise `RunError` if a hashed file has changed, so that no result gets a stale fingerprint."""
        if self.spec.version is not None:
            return
        for path, expected_hash in self._sources.file_hashes.items():
            if compute_content_hash(path) != expected_hash:
                raise RunError(
                    f"{path} changed during the run. The calls made before that are saved; run again "
                    "to screen the new black box, or undo the change to go on."
                )
