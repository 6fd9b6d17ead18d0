"""Calls that are made outside vitalfew, such as on a test rig: `blackbox.external`."""

from vitalfew.provenance.sources import STUDY_NAME_PART, SourceManifest
from vitalfew.simulators.base import Simulator


class ExternalSimulator(Simulator):
    has_undeclared_outputs = False

    def get_entry_point(self) -> list[str]:
        return ["external"]

    def build_job(self, sources: SourceManifest) -> None:
        # Only the study's name distinguishes two test rigs.
        sources.interface_parts[STUDY_NAME_PART] = self.study.name

    def may_read_untraced_files(self, sources: SourceManifest) -> bool:
        return False


SIMULATOR = ExternalSimulator
