"""A run's verdict and scores as Prefect artifacts, and a changed selection as an event."""

import re

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.events import emit_event

from vitalfew.report.sentences import describe_selection_change, select_shown_outputs
from vitalfew.store.files import hash_json
from vitalfew.workflow.run import Run

CHANGED_EVENT = "vitalfew.selection.changed"
MAX_TABLE_ROWS = 500


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    return re.sub(r"[<>&*_`\[\]|\\!#~]", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def get_artifact_key(name: str) -> str:
    """Return the key for the study `name`. A key has only a-z, 0-9 and dashes, so non-ASCII adds a hash."""
    key = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:200] or "study"
    return key if name.isascii() else f"{key}-{hash_json(name)[:6]}"


def publish_run(run: Run) -> None:
    """Create the artifacts of `run`, and emit an event if its selection changed."""
    result, name, changed = run.result_document, run.manifest["name"], run.manifest["changed"]
    key = get_artifact_key(name)
    lines = [
        result["headline"],
        *([describe_selection_change(changed)] if changed else []),
        *result["warnings"],
    ]
    lines.append(f"Run {run.id}. Report: {run.report}")
    create_markdown_artifact("\n\n".join(map(escape_markdown, lines)), key=f"{key}-verdict")
    rows = [
        {
            "output": output,
            "variable": variable,
            "score": round(score, 4),
            "std": result["std"].get(output, {}).get(variable),
            "error ratio": result["error_ratio"].get(output, {}).get(variable),
        }
        for output, scores in select_shown_outputs(result).items()
        for variable, score in scores.items()
        if score is not None
    ]
    create_table_artifact(sorted(rows, key=lambda row: -row["score"])[:MAX_TABLE_ROWS], key=f"{key}-scores")
    if changed:
        get_run_logger().warning(describe_selection_change(changed))
        emit_event(
            CHANGED_EVENT,
            resource={
                "prefect.resource.id": f"vitalfew.study.{name}",
                "prefect.resource.name": name,
                "vitalfew.study-file": run.manifest["study_file"],
            },
            payload={"run": run.id, "verdict": result["verdict"], "keep": result["keep"], **changed},
        )
