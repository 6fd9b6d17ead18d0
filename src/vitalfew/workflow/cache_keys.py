"""The cache keys of stages, and the keys of round logs.

A stage has two hashes. Its lineage identifies the request: its name, its settings and the lineages of its
dependencies. Its content hash covers the dependencies' artifacts, the study and the versions. A stage that
chooses points is cached under its lineage, and every other stage under its content hash.

The values that the `get_*_settings` functions return are hashed as JSON. Any change to their literals, order
or nesting makes stored points unreachable, and so costs evaluations after an upgrade.

Study keys are dotted paths, in which `*` matches any name.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vitalfew.problem.variable_spec import DISTRIBUTION_KEYS, LATER_DISTRIBUTION_KEYS
from vitalfew.store.files import hash_json
from vitalfew.store.journal import REVISION_METADATA, UNSOLICITED_METADATA
from vitalfew.store.migrations import was_run_in_format_1
from vitalfew.study.schema import Study
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.screening_plan import ScreeningPlan, is_adaptive_screening, is_sample_based
from vitalfew.workflow.versions import get_versions

if TYPE_CHECKING:
    from vitalfew.workflow.graph import Stage

# These change no result. A stage that shows a label or retries an evaluation adds that key to its settings.
HARMLESS_KEYS = (
    "name",
    "variables.*.unit",
    "variables.*.description",
    "outputs.*.unit",
    "blackbox.workers",
    "blackbox.scheduler",
    "blackbox.timeout",
    "blackbox.retries",
    "blackbox.stop_after_failures",
)

# The fixed settings of the stages that choose points account for these keys. Any other key that a study sets
# is added to every lineage.
_ACCOUNTED_NAMES = {
    "": "budget seed technique std early_stop rounds require options table",
    "variables.*.": "range choices distribution log integer nominal group role step values size labels when "
    "expression",
    "outputs.*.": "regex match file key row expression transform size",
    "blackbox.": "python command dakota fmu external takes batch templates files exit_codes failed_when "
    "version earlier stop_time output_interval",
    "selection.": "tolerance outputs keep freeze max_keep freeze_at",
    "optimize.": "maximize minimize match noise constraints budget total optimizer",
}
ACCOUNTED_KEYS = tuple(prefix + name for prefix, names in _ACCOUNTED_NAMES.items() for name in names.split())

# Hashed flags: the whole design is evaluated after adaptive batches; oversampled rows are not scored.
FULL_DESIGN_FLAG = "whole"
EVEN_ROWS_FLAG = "even rows"


@dataclass(frozen=True)
class StageKeys:
    """The parts of a stage's cache key that are fixed before it runs."""

    lineage: str
    # The lineage, or the data of the content hash.
    request: Any
    runs_simulator: bool

    def compute_cache_key(self, context: StageContext) -> str:
        """Return the cache key, which for evaluations also depends on the journal's current state."""
        retry_settings = _get_retry_settings(context) if self.runs_simulator else None
        return hash_json([self.request, retry_settings])


def compute_stage_keys(context: StageContext, stage: Stage) -> StageKeys:
    """Return the keys of `stage`, whose dependencies `context` must hold."""
    settings = stage.get_settings(context)
    records = [context.stages[name].record for name in stage.dependencies]
    lineage_data = [stage.name, settings, [record.lineage for record in records]]
    if unaccounted_keys := dump_study(context.study, ACCOUNTED_KEYS):
        lineage_data.append(unaccounted_keys)
    lineage = hash_json(lineage_data)
    if stage.chooses_points:
        return StageKeys(lineage, lineage, stage.runs_simulator)
    study = dump_study(context.study, stage.ignored_keys)
    content = [stage.name, settings, study, [record.sha256 for record in records], get_versions()]
    return StageKeys(lineage, content, stage.runs_simulator)


def dump_study(study: Study, ignored_keys: Collection[str]) -> dict[str, Any]:
    """Return `study` as JSON data, without `ignored_keys`, `HARMLESS_KEYS` and the tables that they empty."""
    return _drop_paths(study.to_dict(), [key.split(".") for key in (*HARMLESS_KEYS, *ignored_keys)])


def _drop_paths(table: dict[str, Any], paths: list[list[str]]) -> dict[str, Any]:
    remaining = {}
    for name, value in table.items():
        subpaths = [subpath for head, *subpath in paths if head in (name, "*")]
        if [] in subpaths:
            continue
        if subpaths and isinstance(value, dict):
            value = _drop_paths(value, subpaths)
        if not (subpaths and value in ({}, None)):
            remaining[name] = value
    return remaining


def _get_retry_settings(context: StageContext) -> list[Any]:
    """Return what decides whether a failed evaluation is repeated, and which of its values are read."""
    evaluator, measurements = context.evaluator, context.study.measurements
    # Measurements change how outputs are read but not which points were chosen, so they are in no lineage.
    alignment = measurements.alignment_key if measurements else []
    return [
        evaluator.spec.timeout,
        evaluator.spec.retries,
        evaluator.journal.read_metadata(REVISION_METADATA),
        *alignment,
    ]


# The settings of the stages.


def get_source_settings(context: StageContext) -> list[Any]:
    """Return the source of the rows, a simulator or a file, and how outputs are read from it."""
    study = context.study
    outputs = {name: spec.model_dump(exclude={"transform", "unit"}) for name, spec in study.outputs.items()}
    source = study.blackbox.failed_when if study.blackbox else study.to_dict("table", "variables")
    settings = [context.environment.fingerprint["id"], outputs, source]
    # Exit codes are hashed only once they change, which keeps the keys of studies that never change them.
    if study.blackbox and context.evaluator.has_other_exit_codes:
        settings.append(study.blackbox.exit_codes)
    return settings


def _get_hypercube_settings(study: Study) -> list[Any]:
    """Return what the sequence of a Latin hypercube's points depends on."""
    distributions = [
        (name, spec.model_dump(mode="json", include={*DISTRIBUTION_KEYS, *LATER_DISTRIBUTION_KEYS}))
        for name, spec in study.variables.items()
    ]
    settings = [distributions, study.seed, *study.require]
    if study.require:
        # An input constraint may read the value of an inactive variable.
        settings += _get_inactive_values(study)
    return settings


def _get_inactive_values(study: Study) -> list[Any]:
    return [spec.nominal for spec in study.variables.values() if spec.when]


def get_design_settings(context: StageContext) -> list[Any]:
    study, plan = context.study, ScreeningPlan(context.study, context.space)
    settings = [_get_hypercube_settings(study), plan.design_size]
    if structure := plan.technique.structured_design:
        options = plan.options.model_dump(mode="json", include=set(structure.options))
        settings += [plan.technique.name, options, study.std, context.space.groups]
    if study.early_stop:
        settings += [
            context.environment.fingerprint["id"],
            study.to_dict("variables", "outputs", "selection"),
            _get_goal_settings(context),
        ]
    return settings


def get_evaluation_settings(context: StageContext) -> list[Any]:
    """Return the source settings, with whatever else adds rows to a screening or changes its rows."""
    from vitalfew.evaluation.loop import open_round_log

    study, settings = context.study, get_source_settings(context)
    extra_rows = [
        context.import_hashes,
        context.evaluator.journal.read_metadata(UNSOLICITED_METADATA),
        _get_inactive_values(study),
    ]
    if any(extra_rows):
        settings += extra_rows
    # Other techniques cannot use perturbations, so the rest of the hypercube is evaluated for them.
    if (
        not is_adaptive_screening(study)
        and open_round_log(context.evaluator, compute_screening_log_key(context)).rounds
    ):
        settings.append(FULL_DESIGN_FLAG)
    return settings


def get_preprocessing_settings(context: StageContext) -> list[Any]:
    study = context.study
    transforms = {name: spec.transform for name, spec in study.outputs.items()}
    distributions = {
        name: spec.model_dump(exclude={"nominal", "unit", "role", "description"})
        for name, spec in study.variables.items()
    }
    settings = [transforms, distributions, study.seed, *study.require]
    if is_sample_based(study) and context.evaluations.oversampled_rows:
        settings.append(EVEN_ROWS_FLAG)
    return settings


def get_scoring_settings(context: StageContext) -> list[Any]:
    study = context.study
    technique_name = ScreeningPlan(study, context.space).technique.name if study.blackbox else None
    return [study.to_dict("technique", "options", "std"), technique_name]


def get_proposal_settings(context: StageContext) -> list[Any]:
    study = context.study
    variables = {name: (spec.nominal, spec.role) for name, spec in study.variables.items()}
    confirmation_size = ScreeningPlan(study, context.space).confirmation_size if study.blackbox else None
    return [study.to_dict("selection"), _get_goal_settings(context), variables, confirmation_size]


def _get_goal_settings(context: StageContext) -> Any:
    study = context.study
    if not study.optimize:
        return None
    settings = study.optimize.model_dump(mode="json", exclude={"budget", "total", "optimizer"})
    transforms = [output.transform for output in study.measurements.outputs] if study.measurements else []
    # A search in store format 1 ignored the transforms, and keeps its evaluations.
    if not any(transforms) or was_run_in_format_1(study, context.store):
        return settings
    return [settings, transforms]


def _get_search_settings(context: StageContext) -> list[Any]:
    """Return what identifies an optimization, whatever its budget."""
    study = context.study
    assert study.optimize
    variables = [
        (name, spec.model_dump(mode="json", exclude={"unit", "description"}))
        for name, spec in study.variables.items()
    ]
    options = [study.optimize.optimizer, study.selection.freeze, study.seed, bool(study.total)]
    return [get_source_settings(context), variables, study.require, _get_goal_settings(context), options]


def get_total_budget_settings(context: StageContext) -> list[Any]:
    """Return the settings of an optimization under `optimize.total`, which no screening precedes."""
    return [_get_search_settings(context), context.study.total, get_evaluation_settings(context)]


# The keys of stored points.


def compute_longest_design_key(study: Study) -> str:
    """Return the cache key of the longest Latin hypercube drawn for the variables and seed of `study`."""
    return "points-" + hash_json(_get_hypercube_settings(study))


def compute_screening_log_key(context: StageContext) -> str:
    """Return the round-log key of an adaptive screening that reused nothing. It ignores the outputs."""
    return hash_json(
        [
            get_design_settings(context),
            context.import_hashes,
            context.evaluator.journal.read_metadata(UNSOLICITED_METADATA),
        ]
    )


def compute_confirmation_log_key(context: StageContext) -> str:
    """Return the round-log key of the paired evaluations, from within the `confirmation` stage."""
    return hash_json([context.lineage, context.stages["proposal"].record.sha256])


def compute_optimization_log_key(context: StageContext, fixed_values: dict[str, Any]) -> str:
    """Return the round-log key of an optimization that holds some variables at `fixed_values`."""
    return hash_json([_get_search_settings(context), fixed_values])
