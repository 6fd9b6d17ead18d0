"""Comparing two runs."""

from collections.abc import Iterator
from math import hypot
from typing import Any

from vitalfew.workflow.run import Run

# A score has moved when it differs by more than this many standard deviations of the difference.
MIN_Z_SCORE = 3
MIN_SCORE_CHANGE = 0.001


def compare_runs(before: Run, after: Run) -> dict[str, Any]:
    """Return what `vitalfew diff --json` prints: the changes in settings, artifacts, selection and scores."""

    def list_changes(*path: str) -> list[dict[str, Any]]:
        old, new = before.manifest, after.manifest
        for key in path:
            old, new = old[key] or {}, new[key] or {}
        return list(_generate_differences(old, new))

    old, new = before.result_document, after.result_document
    stages = before.manifest["stages"]
    return {
        "runs": [before.id, after.id],
        "settings": list_changes("study"),
        "identity": list_changes("identity", "parts"),
        "versions": list_changes("versions"),
        "git": list_changes("git"),
        "stages": [
            name
            for name, record in after.manifest["stages"].items()
            if record["sha256"] != stages.get(name, {}).get("sha256")
        ],
        "verdict": [old["verdict"], new["verdict"]],
        "now_kept": [name for name in new["keep"] if name not in old["keep"]],
        "no_longer_kept": [name for name in old["keep"] if name not in new["keep"]],
        "moved": list(_generate_score_changes(old, new)),
    }


def _generate_differences(
    old: dict[str, Any], new: dict[str, Any], prefix: str = ""
) -> Iterator[dict[str, Any]]:
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _generate_differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield {"what": prefix + key, "before": before, "after": after}


def _generate_score_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for output in (name for name in new["scores"] if name in old["scores"]):
        for variable, after in new["scores"][output].items():
            before = old["scores"][output].get(variable)
            if before is not None and after is not None:
                difference_std = hypot(*(result["std"][output][variable] or 0 for result in (old, new)))
                if abs(after - before) > max(MIN_Z_SCORE * difference_std, MIN_SCORE_CHANGE):
                    yield {
                        "output": output,
                        "variable": variable,
                        "before": before,
                        "after": after,
                        "std": difference_std,
                    }
