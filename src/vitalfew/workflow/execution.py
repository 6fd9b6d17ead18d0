"""The execution of one run. A run that is wholly cached imports neither NumPy nor Prefect."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from vitalfew.provenance.changes import find_unverified_changes
from vitalfew.provenance.dependencies import DependencyManifest, StaleCacheError
from vitalfew.provenance.fingerprint import build_fingerprint
from vitalfew.store.locks import hold_lock
from vitalfew.store.runs import Manifest
from vitalfew.utils.errors import RunError, format_list
from vitalfew.utils.progress import log_message
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.manifest import find_manifest, record_manifest, sort_by_variable
from vitalfew.workflow.run import Run

if TYPE_CHECKING:
    from vitalfew.workflow.context import CompletedStage, StageContext
    from vitalfew.workflow.graph import Stage
    from vitalfew.workflow.runner import StageExecutor

# A run starts at most this often while its simulator keeps changing.
MAX_START_COUNT = 4


def find_cached_run(config: RunConfig) -> Manifest | None:
    """Return the manifest of an earlier run that `config` would only repeat, if its artifacts are intact."""
    dependencies = config.dependencies
    if config.retry_failed or (dependencies and find_unverified_changes(dependencies, config.study)):
        return None
    manifest = find_manifest(config, config.compute_run_key())
    return manifest if manifest and all(map(config.store.is_intact, manifest["stages"].values())) else None


def record_cached_run(config: RunConfig, cached_manifest: Manifest) -> Run:
    """Record a run of `config` that reuses every stage of `cached_manifest`."""
    with record_manifest(config) as manifest:
        manifest["stages"] = {
            name: record | {"cached": True, "seconds": 0}
            for name, record in cached_manifest["stages"].items()
        }
        counts = {key: count for key, count in cached_manifest["result"]["calls"].items() if key != "checks"}
        counts |= {"new": 0, "reused": counts["new"] + counts["reused"]}
        manifest["result"] = cached_manifest["result"] | {"calls": counts}
    return Run(config.store, manifest)


def execute_run(config: RunConfig, executor: StageExecutor, **manifest_entries: Any) -> Run:
    """Run every stage of `config` with `executor`, and record the run with the extra `manifest_entries`."""
    from vitalfew.workflow.graph import build_stages
    from vitalfew.workflow.runner import run_stages
    from vitalfew.workflow.summary import build_result_document
    from vitalfew.workflow.validation import validate_config

    def run_and_record_stage(context: StageContext, stage: Stage) -> CompletedStage:
        completed = executor(context, stage)
        manifest["stages"][stage.name] = completed.record.to_document()
        return completed

    def run_all_stages(context: StageContext) -> StageContext:
        manifest.update(stages={}, identity=config.fingerprint)
        return run_stages(context, build_stages(config.study, config.flow), run_and_record_stage)

    validate_config(config)
    with record_manifest(config) as manifest, _lock_simulator(config):
        manifest |= manifest_entries
        context = run_with_valid_cache(config, run_all_stages, manifest["notices"])
        if config.blackbox and config.blackbox.spec.version is None and context.evaluator.dependencies:
            manifest["identity"] = build_fingerprint(context.evaluator.dependencies)
        manifest["result"] = sort_by_variable(build_result_document(context), config.study_file.study)
    return Run(config.store, manifest)


def _lock_simulator(config: RunConfig) -> AbstractContextManager[object]:
    """Exclude other runs of this simulator, so that no two choose points from different evaluations."""
    if not config.blackbox:
        return nullcontext()
    path = config.store.directory / "calls" / config.fingerprint["id"] / "run.lock"
    return hold_lock(
        path, on_busy=lambda: log_message("Waiting for another run that is calling this black box.")
    )


def run_with_valid_cache[Result](
    config: RunConfig, function: Callable[[StageContext], Result], notices: list[str]
) -> Result:
    """Call `function` with a new context, and again whenever the stored evaluations prove stale.

    The cause of each restart is appended to `notices`.
    """
    from vitalfew.evaluation.revalidation import ResultMismatchError
    from vitalfew.workflow.context import StageContext

    if not config.blackbox:
        return function(StageContext.from_config(config))
    last_error: StaleCacheError | None = None
    for _ in range(MAX_START_COUNT):
        context = StageContext.from_config(config)
        try:
            if isinstance(last_error, ResultMismatchError):
                context.evaluator.adopt_check_calls(last_error)
            context.evaluator.validate_cached_results()
            result = function(context)
            if dependencies := context.evaluator.dependencies:
                dependencies.end_calls()
                context.evaluator.validate_cached_results()
                _log_new_dependencies(dependencies)
            return result
        except StaleCacheError as error:
            last_error = error
            notices.append(str(error))
            log_message(notices[-1])
            del config.fingerprint
        finally:
            context.close()
    raise RunError(f"The black box keeps changing. {last_error}")


def _log_new_dependencies(dependencies: DependencyManifest) -> None:
    if labels := [label for label in dependencies.new_labels if label in dependencies.read_states]:
        effect = "make new calls" if dependencies.blackbox.spec.version is None else "cost check calls"
        log_message(
            f"The black box was seen to use: {format_list(labels, 12)}. A change to any will {effect}."
        )
