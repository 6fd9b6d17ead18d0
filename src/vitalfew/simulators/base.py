"""The protocol that each kind of simulator implements. No module outside `kinds/` tests the kind."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from vitalfew.provenance.sources import SourceManifest
from vitalfew.provenance.static_references import StaticReferences, scan_modules
from vitalfew.simulators.jobs import Columns, Job
from vitalfew.simulators.output_parsing import MissingOutputError, ParsedOutput
from vitalfew.simulators.templates import Template
from vitalfew.store.journal import Journal, JournalRecord
from vitalfew.study.schema import Study
from vitalfew.utils.config import ConfigModel
from vitalfew.utils.errors import InputError


class Simulator(ABC):
    """The adapter between a study and one kind of simulator. A subclass must define only `build_job`.

    The constructor reads no file, so stored calls can be parsed after the simulator itself is deleted.
    """

    # Validates `blackbox.options`.
    options_type: ClassVar[type[ConfigModel]] = ConfigModel
    # Whether a call may return outputs that [outputs] does not declare.
    has_undeclared_outputs: ClassVar[bool] = True
    # The kind-specific keys that an entry of [outputs] may have: "regex", "file" or "size".
    output_keys: ClassVar[tuple[str, ...]] = ()
    # Whether each call starts from copies of its files, so that an edit cannot affect a running call.
    copies_files: ClassVar[bool] = False
    # Whether stored calls stay valid when a traced file is added to `blackbox.files`, or removed from it.
    traces_declared_files: ClassVar[bool] = False

    def __init__(self, study: Study) -> None:
        assert study.blackbox
        self.study, self.spec = study, study.blackbox
        self.input_names = tuple(study.inputs.simulator_names.values())
        self.options: Any = self.options_type.from_mapping(self.spec.options, "blackbox.options")

    # Preparation

    def validate_study(self) -> None:
        """Raise `InputError` if the study's outputs do not suit this kind."""
        self.study.check_output_keys(self.output_keys)
        if not (self.has_undeclared_outputs or self.study.primary_outputs):
            raise InputError("[outputs] must name at least one output that the black box gives.")
        if (axis_names := self.get_axis_names()) is not None:
            self.study.check_axes(axis_names)

    def get_axis_names(self) -> Collection[str] | None:
        """Return the outputs that `optimize.match` may interpolate on, or None if only a call shows them."""
        return None if self.has_undeclared_outputs else self.study.primary_outputs

    def get_entry_point(self) -> Any:
        """Return the JSON value that identifies the simulator in its fingerprint."""
        return [self.spec.kind, dict(sorted(self.spec.options.items()))]

    @abstractmethod
    def build_job(self, sources: SourceManifest) -> Job | None:
        """Add all that determines the results to `sources`, and return the job that a worker loads.

        Return None if the calls are made outside vitalfew. The methods that follow may rely on this one,
        except those that parse results.
        """

    def expand_outputs(self, study: Study) -> Study:
        """Return `study` with one output for each series that a call returns."""
        return study

    # Requests

    def build_request(self, points: Columns) -> Any:
        """Return the picklable argument with which the loaded job evaluates `points`."""
        return points

    def describe_request(self, points: Columns) -> dict[str, Any]:
        """Return the keys that `vitalfew check` adds to its result to show how `points` are passed."""
        return {}

    def get_templates(self) -> Sequence[Template]:
        """Return the templates through which input values are written as text."""
        return ()

    # Dependencies

    def find_static_references(self, sources: SourceManifest) -> StaticReferences:
        """Return the paths and environment variables that the simulator's code names."""
        return scan_modules(sources.modules, sources.directory)

    def select_polled_paths(self, paths: list[str], sources: SourceManifest) -> list[str]:
        """Return those of the referenced `paths` that are inspected around each call, beside the trace."""
        return paths

    def may_read_untraced_files(self, sources: SourceManifest) -> bool:
        """Return whether a call can open files without an audit event, as compiled code does."""
        return True

    # Results

    def save_metadata(self, log: Journal) -> None:  # noqa: B027
        """Store in `log` what `load_metadata` needs."""

    def load_metadata(self, log: Journal) -> None:  # noqa: B027
        """Prepare to parse the calls in `log`."""

    def get_success_codes(self) -> Collection[int]:
        """Return the exit codes of a successful call."""
        return self.spec.exit_codes

    def has_same_exit_codes(self, stored_codes: Collection[int]) -> bool:
        """Return whether `stored_codes`, an earlier `blackbox.exit_codes`, means the same as the current."""
        return set(stored_codes) == set(self.spec.exit_codes)

    def convert_values(self, values: Columns) -> Columns:
        """Return a stored call's `values` under the names that [outputs] refers to."""
        return values

    def parse_texts(
        self, record: JournalRecord, log: Journal
    ) -> dict[str, ParsedOutput | MissingOutputError]:
        """Return each declared output of a successful call that stored texts and no values."""
        return {}

    def select_error_lines(self, lines: list[str]) -> list[str]:
        """Return those of the last `lines` of a failed call's log that an error message shows."""
        return lines
