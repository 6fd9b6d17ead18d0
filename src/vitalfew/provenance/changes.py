"""Changes that may or may not alter a black box's results, and which of them check calls have cleared."""

from vitalfew.provenance.dependencies import DependencyManifest
from vitalfew.provenance.fingerprint import find_pinned_changes
from vitalfew.store.files import hash_json
from vitalfew.study.schema import Study

METADATA_NAME = "validation"


def find_unverified_changes(manifest: DependencyManifest, study: Study) -> list[str]:
    """Return the changes since check calls last agreed with the stored calls in the space of `study`."""
    metadata = manifest.journal.read_metadata(METADATA_NAME) or {}
    changes = manifest.find_suspected_changes()
    if manifest.blackbox.spec.version is not None:
        pinned_changes = find_pinned_changes(manifest)
        # A change that was undone also counts, since calls may have been added meanwhile.
        if (pinned_changes or metadata.get("state")) and metadata.get("state") != _hash_state(manifest):
            changes += pinned_changes or ["the black box's code or files"]
    if metadata.get("spaces") and _hash_space(study) not in metadata["spaces"]:
        changes += metadata["changes"]
    return list(dict.fromkeys(changes))


def record_verified_changes(
    manifest: DependencyManifest, study: Study, changes: list[str], *, is_complete: bool
) -> None:
    """Record that check calls have cleared `changes`.

    Check calls stay within the space of `study`. Unless that holds every stored call (`is_complete`), a study
    with another space needs its own.
    """
    metadata = manifest.journal.read_metadata(METADATA_NAME) or {}
    suspected_changes = manifest.find_suspected_changes()
    state = _hash_state(manifest) if manifest.blackbox.spec.version is not None else None
    spaces = [] if suspected_changes or state != metadata.get("state") else metadata.get("spaces", [])
    spaces = [] if is_complete else [*spaces, _hash_space(study)]
    manifest.journal.write_metadata(METADATA_NAME, {"state": state, "spaces": spaces, "changes": changes})
    manifest.record_references(suspected_changes)
    manifest.save()


def _hash_state(manifest: DependencyManifest) -> str:
    """Return a hash of everything that would change the fingerprint if `version` were not set."""
    changed_states = {label: manifest.get_current_state(label) for label in manifest.find_changed_labels()}
    return hash_json([manifest.blackbox.pinned_parts, changed_states])


def _hash_space(study: Study) -> str:
    return hash_json(study.to_dict("variables", "require"))
