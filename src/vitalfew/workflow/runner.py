"""The stage runner.

`run_stages` is the only loop over stages. Its executor decides how each stage gets its result: from the
store's cache (`run_cached_stage`), in memory (`compute_stage`), inside a Prefect task, or by recomputing a
recorded run to verify it.
"""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from vitalfew.store.files import hash_bytes, hash_json
from vitalfew.store.store import Artifact, Store
from vitalfew.study.schema import ATTEMPT_COLUMN
from vitalfew.utils.records import Document
from vitalfew.workflow.cache_keys import compute_stage_keys
from vitalfew.workflow.context import CompletedStage, StageContext
from vitalfew.workflow.graph import Stage
from vitalfew.workflow.results import StageRecord, StageResult

type StageExecutor = Callable[[StageContext, Stage], CompletedStage]

# In a cache entry, the key of `StageRecord.attempts_hash`.
ATTEMPTS_HASH_KEY = "calls"


def run_stages(context: StageContext, stages: Iterable[Stage], executor: StageExecutor) -> StageContext:
    """Run `stages` in order with `executor`, and return the context that holds their results."""
    for stage in stages:
        context = context.with_stage(stage.name, executor(context, stage))
    return context


def select_required_stages(stages: Sequence[Stage], target: str, completed: Collection[str]) -> list[Stage]:
    """Return, in order, the `stages` that must run to complete `target`, given the `completed` ones."""
    required_names, required = {target}, []
    for stage in reversed(stages):
        if stage.name in required_names and stage.name not in completed:
            required_names.update(stage.dependencies)
            required.append(stage)
    return required[::-1]


def compute_stage(context: StageContext, stage: Stage) -> CompletedStage:
    """Compute `stage` in memory, without reading or writing an artifact."""
    return CompletedStage(result=stage.compute(context))


def run_cached_stage(context: StageContext, stage: Stage) -> CompletedStage:
    """Return the cached result of `stage` if its artifact is intact, and otherwise compute and store it."""
    start_time, store = time.perf_counter(), context.store
    keys = compute_stage_keys(context, stage)
    is_retry = context.environment.retry_failed and stage.runs_simulator
    entry = None if is_retry else store.get_cache_entry(keys.compute_cache_key(context))
    is_cached = entry is not None and store.is_intact(entry)
    result = None
    if entry is None or not is_cached:
        result = stage.compute(replace(context, lineage=keys.lineage))
        entry = _store_result(store, stage, result)
        # The key is computed again, because retries within the stage change the journal's revision.
        store.put_cache_entry(keys.compute_cache_key(context), entry)
    attempts_hash = entry.get(ATTEMPTS_HASH_KEY)
    record = StageRecord(
        file=entry["file"],
        sha256=entry["sha256"],
        attempts_hash=attempts_hash,
        cache_key=keys.compute_cache_key(context),
        lineage=hash_json([keys.lineage, attempts_hash]),
        dependencies=list(stage.dependencies),
        is_cached=is_cached,
        seconds=round(time.perf_counter() - start_time, 4),
    )
    return CompletedStage(record, result=result if stage.keeps_result else None)


def find_cached_artifact(context: StageContext, stage: Stage) -> Artifact | None:
    """Return the artifact that the store has cached for `stage`, which may be damaged."""
    return context.store.get_cache_entry(compute_stage_keys(context, stage).compute_cache_key(context))


def _store_result(store: Store, stage: Stage, result: StageResult | str) -> Document:
    """Write the artifact of `result`, and return its cache entry."""
    if isinstance(result, str):
        return dict(store.put_bytes(stage.name, ".html", result.encode()))
    table, notes = result.to_table()
    entry: Document = dict(store.put_table(stage.name, (table, notes)))
    if stage.runs_simulator:
        entry[ATTEMPTS_HASH_KEY] = hash_bytes(table[ATTEMPT_COLUMN].to_numpy("<i8").tobytes())[:24]
    return entry
