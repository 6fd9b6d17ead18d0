"""Checking a run against its own record. Nothing is repaired or written."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from vitalfew.evaluation.drift import DRIFT_SETTINGS
from vitalfew.evaluation.executors.local import open_executor
from vitalfew.evaluation.revalidation import CheckCaller, Revalidation
from vitalfew.provenance.fingerprint import describe_changed_parts, describe_changes_since
from vitalfew.simulators.blackbox import Blackbox
from vitalfew.store.store import from_parquet, to_parquet
from vitalfew.study.file import StudyFile
from vitalfew.study.schema import ATTEMPT_COLUMN, ERROR_COLUMN
from vitalfew.utils.errors import InputError, RunError, format_list
from vitalfew.utils.progress import ComputationProgress
from vitalfew.utils.records import StoredRecord
from vitalfew.workflow.context import CompletedStage, StageContext
from vitalfew.workflow.graph import Stage, build_stages
from vitalfew.workflow.run import Run
from vitalfew.workflow.runner import run_stages
from vitalfew.workflow.versions import get_versions

# Messages may change between versions, and a surrogate's state is checked through the stages that use it.
UNCOMPARED_COLUMNS = (ERROR_COLUMN, "reason", "state")


@dataclass
class Verification(StoredRecord):
    """The outcome of `verify_run`. The run is verified if there are no `problems`."""

    run: str
    tolerance: float
    checked: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    SCHEMA: ClassVar = {
        "run": "run",
        "tolerance": "tolerance",
        "checked": "checked",
        "problems": "problems",
        "notes": "notes",
    }


def verify_run(run: Run, tolerance: float, repeat_count: int = 0) -> Verification:
    """Check the hashes of `run`, then recompute each stage from the stored evaluations and compare it.

    Parameters
    ----------
    run : Run
    tolerance : float
        The relative difference that a recomputed number may have.
    repeat_count : int
        The number of evaluations to repeat with the simulator.
    """
    verification, context = (
        Verification(run.id, tolerance),
        StageContext.from_manifest(run.store, run.manifest),
    )
    records = {name: stage.record for name, stage in context.stages.items()}
    damaged_names = [name for name, record in records.items() if not run.store.is_intact(record.artifact)]
    for name in damaged_names:
        path = run.store.get_path(records[name].artifact)
        verification.problems.append(f"{name}: the artifact is damaged or missing: {path}")
    verification.checked.append(f"the hashes of the manifest and {len(records)} artifacts")
    if upgrades := describe_changed_parts(run.manifest["versions"], get_versions()):
        verification.notes.append(
            f"These differ from the run's versions, which can move results: {upgrades}."
        )

    verifier = _StageVerifier(verification, bool(upgrades), set(damaged_names))
    stages = build_stages(context.study, run.manifest["flow"])
    run_stages(context, [stage for stage in stages if stage.name in records and not stage.is_html], verifier)
    if verifier.recomputed_names:
        names = format_list(verifier.recomputed_names, 12)
        verification.checked.append(f"{names}, recomputed to within {tolerance:g}")
    lacks_evaluations = any(
        name == "evaluations" or records[name].attempts_hash for name in verifier.unavailable_names
    )
    if repeat_count and not lacks_evaluations:
        _repeat_evaluations(run, repeat_count, verification)
    return verification


@dataclass
class _StageVerifier:
    """A stage executor that recomputes each stage, and records its differences from the stored artifact."""

    verification: Verification
    is_upgraded: bool
    # The stages whose artifacts are damaged, and those that depend on them.
    unavailable_names: set[str]
    recomputed_names: list[str] = field(default_factory=list)

    def __call__(self, context: StageContext, stage: Stage) -> CompletedStage:
        stored_stage = context.stages[stage.name]
        if self.unavailable_names & {stage.name, *stage.dependencies}:
            self.unavailable_names.add(stage.name)
            return stored_stage
        # Chosen points and the rows of a table are inputs to the other stages.
        if not stage.runs_simulator and (stage.chooses_points or not stage.dependencies):
            return stored_stage
        # The evaluations must hold under any version, but newer methods may draw other conclusions.
        is_binding = stage.runs_simulator or not self.is_upgraded
        messages = self.verification.problems if is_binding else self.verification.notes
        stored_table, stored_notes = context.read_artifact(stage.name)
        result = None
        try:
            if stage.runs_simulator:
                table = context.evaluator.replay_attempts(stored_table, stored_table[ATTEMPT_COLUMN].tolist())
                artifact = table, stored_notes
            else:
                result = stage.compute(context)
                assert not isinstance(result, str)
                artifact = result.to_table()
        except (RunError, InputError) as error:
            messages.append(f"{stage.name}: {error}")
            return stored_stage
        artifact = from_parquet(to_parquet(artifact))
        self.recomputed_names.append(stage.name)
        for difference in _describe_differences(stored_table, artifact[0], self.verification.tolerance):
            messages.append(f"{stage.name}: {difference}")
        return CompletedStage(
            stored_stage.record, result=result if stage.keeps_result else None, table=artifact
        )


def _describe_differences(stored: pd.DataFrame, recomputed: pd.DataFrame, tolerance: float) -> Iterator[str]:
    if len(stored) != len(recomputed) or not set(stored) <= set(recomputed):
        yield (
            f"it had {len(stored):,} rows of {format_list(stored)}, and now has {len(recomputed):,} of "
            f"{format_list(recomputed)}"
        )
        return
    for name in stored.columns.difference(UNCOMPARED_COLUMNS, sort=False):
        before, after = stored[name].to_numpy(), recomputed[name].to_numpy()
        if before.dtype.kind == "f":
            # Scores are fractions of 1. A physical quantity is compared with its largest magnitude.
            scale = 1.0 if "output" in stored else np.abs(before[np.isfinite(before)]).max(initial=0)
            is_equal = np.isclose(
                before, after.astype(float), rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
        else:
            is_equal = (before == after) | (pd.isna(before) & pd.isna(after))
        if not is_equal.all():
            row = int(is_equal.argmin())
            label = " ".join(str(stored[key].iloc[row]) for key in ("output", "variable") if key in stored)
            example = f"{label or f'row {row}'}: {before[row]} then, {after[row]} now"
            yield f"{name} differs in {(~is_equal).sum():,} rows, such as {example}"


def _repeat_evaluations(run: Run, count: int, verification: Verification) -> None:
    """Repeat `count` evaluations in a temporary directory, without storing them, and test them for drift."""
    context = run.context
    if not context.study.blackbox or context.study.blackbox.external:
        raise InputError(f"--repeat needs a black box that vitalfew can call, and run {run.id} has none.")
    blackbox = Blackbox(StudyFile(run.study_file, context.study))
    if changes := describe_changes_since(context.environment.fingerprint, blackbox, run.store):
        verification.notes.append(f"The black box has changed since the run: {changes}.")
    evaluator, table = context.evaluator, context.collect_evaluations()
    table = table[table[ATTEMPT_COLUMN] > 0]
    evaluator.journal.load_new_records()
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(open_executor(blackbox, Path(directory))) as runner,
    ):
        keys, caller = (
            evaluator.resolve_cache_keys(table)[1],
            CheckCaller(blackbox, lambda: runner, evaluator.journal.source),
        )
        revalidation = Revalidation(evaluator, table, keys, caller, count)
        rows = revalidation.select_rows(count)[:count]
        with ComputationProgress("Repeating", "calls", 1):
            revalidation.test.call_rows(rows)
            drift = revalidation.test.find_drift(rows)
    message = (
        f"{len(rows)} calls made again, to within their noise and {DRIFT_SETTINGS.tolerance:g} of each "
        "output's median absolute deviation"
    )
    if extra_count := len(revalidation.check_calls) - len(rows):
        message += f", and {extra_count} more to tell a difference from noise"
    verification.checked.append(message)
    if drift:
        unequal_count = sum(drift.column in revalidation.test.find_unequal_outputs(row) for row in rows)
        verification.problems.append(
            f"drift: {drift.output} differs in {unequal_count} of {len(rows)} repeated calls. In one, {drift}"
        )
