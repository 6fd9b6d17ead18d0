"""Planning which stored and imported evaluations a screening reuses, and which points it still needs."""

from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from vitalfew.data.dataset import REPLICATE
from vitalfew.designs.augmentation import (
    STRATUM_COUNT,
    select_augmenting_rows,
    thin_clusters,
    thin_overrepresented,
)
from vitalfew.designs.herding import compute_rank_coordinates, select_representatives
from vitalfew.designs.perturbations import NO_BASE_INDEX, find_base_indices
from vitalfew.evaluation.file_imports import load_file_import
from vitalfew.evaluation.imports import ImportedDataset, ImportRegistry, select_validation_rows
from vitalfew.evaluation.journal_imports import find_journal_imports
from vitalfew.problem.space import Space
from vitalfew.report.sentences import describe_planned_calls
from vitalfew.selection.confirmation import MAX_CONFIRMATION_BUDGET, MAX_REPLICATE_COUNT
from vitalfew.store.files import read_json, write_json
from vitalfew.store.journal import UNSOLICITED_METADATA
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError
from vitalfew.utils.progress import log_message
from vitalfew.utils.records import Document, StoredRecord
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.screening_plan import is_adaptive_screening


@dataclass(frozen=True)
class ReuseSettings:
    # A surrogate is not misled by evaluations that are this many times denser in one region than in another.
    max_surrogate_density_ratio: float = 4.0


SETTINGS = ReuseSettings()


@dataclass(frozen=True)
class RowClassification(StoredRecord):
    """The roles of reused and new rows. The attributes and keys are those of `EvaluationsResult`."""

    reused_count: int
    clustered_rows: list[int]
    has_gaps: bool
    oversampled_rows: list[int]
    representative_rows: list[int]

    SCHEMA: ClassVar = {
        "reused": "reused_count",
        "crowded": "clustered_rows",
        "gaps": "has_gaps",
        "uneven": "oversampled_rows",
        "typical": "representative_rows",
    }


@dataclass(frozen=True, eq=False)
class ReusePlan(StoredRecord):
    """The rows of a screening: the imported ones, then the stored ones, then those to evaluate."""

    points: pd.DataFrame
    # The number of rows that already have a result.
    evaluated_count: int
    # The attempt number of each imported row, and how many of those rows come from files.
    import_attempts: list[int] = field(default_factory=list)
    file_row_count: int = 0
    # The evaluations that will validate the imports.
    validation_count: int = 0
    # None where the rows are the design itself.
    classification: RowClassification | None = None

    SCHEMA: ClassVar = {
        "known": "evaluated_count",
        "attempts": "import_attempts",
        "earlier": "file_row_count",
        "repeats": "validation_count",
        "notes": "classification",
    }

    @property
    def new_count(self) -> int:
        return len(self.points) - self.evaluated_count + self.validation_count

    def to_document(self) -> Document:
        """Return the stored form, which omits the points if they are the design's."""
        if self.classification is None:
            return {"points": None} | super().to_document() | {"notes": {}}
        return {"points": self.points.to_dict("list")} | super().to_document()


def resolve_reuse_plan(
    context: StageContext, design: pd.DataFrame, confirmation_size: int, *, may_reuse: bool
) -> ReusePlan:
    """Return the stored plan for `design`, or else validate the imports, and build and store one.

    The plan is stored so that a study keeps its result while other studies add evaluations.
    """
    if stored_plan := load_reuse_plan(context, design):
        _log_plan(stored_plan, confirmation_size)
        return stored_plan
    registry = ImportRegistry(context.evaluator)
    imports = load_imports(context) if may_reuse else []
    while True:
        plan, import_indices = build_reuse_plan(context, design, imports, may_reuse=may_reuse)
        _log_plan(plan, confirmation_size)
        accepted_imports = [imported for imported in imports if not is_import_rejected(registry, imported)]
        if len(accepted_imports) == len(imports):
            break
        imports = accepted_imports
    if plan.validation_count:
        # The validation has added evaluations to the journal.
        plan, import_indices = build_reuse_plan(context, design, imports, may_reuse=may_reuse)
    attempts = [registry.store_import(imported) for imported in imports]
    plan = replace(plan, import_attempts=[attempts[index] for index in import_indices])
    write_json(_get_plan_path(context), plan.to_document())
    return plan


def load_reuse_plan(context: StageContext, design: pd.DataFrame) -> ReusePlan | None:
    """Return the plan that is stored under the running stage's lineage, with a current `evaluated_count`."""
    context.evaluator.journal.load_new_records()
    if not (document := read_json(_get_plan_path(context))):
        return None
    points = pd.DataFrame(document["points"], dtype=object).infer_objects() if document["points"] else design
    classification = RowClassification.from_document(document["notes"]) if document["notes"] else None
    plan = ReusePlan.from_document(document, points=points, classification=classification)
    import_count = len(plan.import_attempts)
    stored_count = int(context.evaluator.contains_points(points[import_count:]).sum())
    return replace(plan, evaluated_count=import_count + stored_count)


def _get_plan_path(context: StageContext) -> Path:
    return context.evaluator.journal.directory / "rounds" / f"{context.lineage}.json"


def _log_plan(plan: ReusePlan, confirmation_size: int) -> None:
    if plan.new_count or plan.classification:
        stored_count = plan.evaluated_count - plan.file_row_count
        log_message(
            describe_planned_calls(stored_count, plan.file_row_count, plan.new_count, confirmation_size)
        )


def is_import_rejected(registry: ImportRegistry, imported: ImportedDataset) -> bool:
    """Validate `imported` by repeating some of its rows. A file that fails raises `InputError`."""
    mismatch = registry.validate_import(imported)
    if not mismatch:
        return False
    if imported.is_file:
        raise InputError(
            f"{imported.name} does not hold runs of this black box: {mismatch}. Remove it from "
            "blackbox.earlier, or correct it. No other call was made."
        )
    log_message(f"Warning: {imported.name} are not reused, as it was not at its nominal value: {mismatch}.")
    return True


def load_imports(context: StageContext) -> list[ImportedDataset]:
    """Return the files of `blackbox.earlier`, and the evaluations from before a variable was added."""
    imports: list[ImportedDataset] = []
    messages: list[str] = []
    if directory := context.study_directory:
        for name, file_hash in context.import_hashes.items():
            imports.append(
                load_file_import(context.study, context.space, directory / name, name, file_hash, messages)
            )
    for message in messages:
        log_message(message)
    registry = ImportRegistry(context.evaluator)
    imports += find_journal_imports(context.evaluator)
    return [imported for imported in imports if len(imported.points) and not registry.is_rejected(imported)]


def build_reuse_plan(
    context: StageContext, design: pd.DataFrame, imports: list[ImportedDataset], *, may_reuse: bool
) -> tuple[ReusePlan, list[int]]:
    """Return the rows that a screening would have now, and each imported row's index in `imports`.

    Nothing is evaluated or written.
    """
    evaluator, space = context.evaluator, context.space
    is_evaluated = evaluator.contains_points(design)
    design_plan = ReusePlan(design, int(is_evaluated.sum()))
    # A fully evaluated design was run before, perhaps by a version that reused nothing, and keeps its rows.
    has_external_rows = context.import_hashes or evaluator.journal.read_metadata(UNSOLICITED_METADATA)
    if not may_reuse or (is_evaluated.all() and not has_external_rows):
        return design_plan, []
    stored_points = evaluator.get_stored_points()
    other_points = _select_reusable_points(
        context, stored_points, design[is_evaluated], has_imports=bool(imports)
    )
    if other_points.empty and not imports:
        return design_plan, []

    tables = [imported.points for imported in imports]
    import_indices = np.repeat(np.arange(len(imports)), list(map(len, tables)))
    tables += [design[is_evaluated], other_points]
    reused_points = space.cast_points(pd.concat([table for table in tables if len(table)]))
    # An imported row and the evaluation that validated it are distinct.
    is_imported = pd.Series(np.arange(len(reused_points)) < len(import_indices), name="")
    is_distinct = (
        ~pd.concat([space.reset_inactive(reused_points), is_imported], axis=1).duplicated().to_numpy()
    )
    reused_points, import_indices = (
        reused_points[is_distinct],
        import_indices[is_distinct[: len(import_indices)]],
    )

    new_rows, classification = complete_design(
        space,
        design,
        is_evaluated,
        reused_points,
        detect_perturbations=True,
        is_adaptive=is_adaptive_screening(context.study),
        replicate_count=int(np.count_nonzero(stored_points[REPLICATE])),
    )
    validation_points = (
        imported.points.iloc[select_validation_rows(imported)]
        for imported in filter(ImportRegistry(evaluator).is_unchecked, imports)
    )
    plan = ReusePlan(
        pd.concat([reused_points, design.iloc[new_rows]], ignore_index=True),
        evaluated_count=len(reused_points),
        file_row_count=sum(imports[index].is_file for index in import_indices),
        validation_count=sum(int((~evaluator.contains_points(points)).sum()) for points in validation_points),
        classification=classification,
    )
    return plan, import_indices.tolist()


def _select_reusable_points(
    context: StageContext, stored_points: pd.DataFrame, design_points: pd.DataFrame, *, has_imports: bool
) -> pd.DataFrame:
    """Return the `stored_points` that are neither replicates nor `design_points`."""
    evaluator = context.evaluator
    points = stored_points[stored_points[REPLICATE] == 0].drop(columns=REPLICATE)
    keys = evaluator.build_keys(context.space.add_derived_inputs(points), np.zeros(len(points), int))
    design_keys = set(evaluator.resolve_cache_keys(design_points)[1])
    is_reusable = np.array([key not in design_keys for key in keys], bool)
    # `vitalfew check` evaluates the nominal point, which alone must not change a design.
    if (
        is_reusable.sum() == 1
        and not has_imports
        and not evaluator.journal.read_metadata(UNSOLICITED_METADATA)
    ):
        (nominal_key,) = evaluator.resolve_cache_keys(pd.DataFrame([context.space.nominal]))[1]
        is_reusable &= np.array([key != nominal_key for key in keys], bool)
    # If none has every output, as after an output is added, they would only displace complete evaluations.
    observations = evaluator.journal.get_latest(evaluator.names)
    records = {observations[key].record for key in compress(keys, is_reusable)}
    if not any(evaluator.reader.get_complete_mask(record).any() for record in records):
        return points.iloc[:0]
    return points[is_reusable]


def complete_design(
    space: Space,
    design: pd.DataFrame,
    is_evaluated: Vector,
    reused_points: pd.DataFrame,
    *,
    detect_perturbations: bool = False,
    is_adaptive: bool = False,
    replicate_count: int = 0,
) -> tuple[Vector, RowClassification]:
    """Select the rows of `design` that fill the gaps among `reused_points`.

    Parameters
    ----------
    space : Space
    design : DataFrame
    is_evaluated : ndarray of bool, shape (len(design),)
        The rows of `design` that are among `reused_points`.
    reused_points : DataFrame
    detect_perturbations : bool
        Whether to distinguish perturbations from the space-filling `reused_points`.
    is_adaptive : bool
        Whether the perturbations and their replicates replace as many rows of `design`.
    replicate_count : int
        The number of stored replicates.

    Returns
    -------
    new_rows : ndarray of int
        Positions in `design`.
    classification : RowClassification
        Its positions refer to `reused_points` followed by the new rows.
    """
    variables, active_design = list(space.varying), space.reset_inactive(design)
    design_ranks = compute_rank_coordinates(variables, active_design, active_design)
    reused_ranks = compute_rank_coordinates(variables, active_design, space.reset_inactive(reused_points))
    base_rows = np.full(len(reused_points), NO_BASE_INDEX)
    if detect_perturbations:
        base_rows = find_base_indices(space, reused_points, design)
    is_perturbation = base_rows != NO_BASE_INDEX
    is_space_filling = ~is_perturbation
    is_space_filling[~is_perturbation] = thin_clusters(design_ranks, reused_ranks[~is_perturbation])
    perturbation_rows = np.flatnonzero(is_perturbation & is_space_filling[base_rows])

    replaced_count = 0
    if is_adaptive and len(perturbation_rows):
        # Paired evaluations are perturbations. Their replicates are clustered rows in store format 1.
        clustered_count = int(np.sum(~is_space_filling & ~is_perturbation))
        replaced_count = len(perturbation_rows) + min(replicate_count + clustered_count, MAX_REPLICATE_COUNT)
    has_few_levels = np.array([variable.level_count <= STRATUM_COUNT for variable in variables])
    new_rows, has_gaps = select_augmenting_rows(
        design_ranks,
        np.flatnonzero(~is_evaluated),
        reused_ranks[is_space_filling],
        has_few_levels,
        replaced_count,
    )

    ranks = np.vstack([reused_ranks, design_ranks[new_rows]])
    candidate_rows = np.r_[np.arange(len(reused_ranks), len(ranks)), np.flatnonzero(is_space_filling)]
    max_ratio = SETTINGS.max_surrogate_density_ratio
    fitted_rows = candidate_rows[thin_overrepresented(design_ranks, ranks[candidate_rows], max_ratio)]
    uniform_rows = np.sort(fitted_rows[thin_overrepresented(design_ranks, ranks[fitted_rows], 1.0)])
    representatives = select_representatives(ranks[uniform_rows], design_ranks, 2 * MAX_CONFIRMATION_BUDGET)
    return new_rows, RowClassification(
        reused_count=len(reused_points),
        clustered_rows=np.setdiff1d(np.arange(len(ranks)), np.r_[fitted_rows, perturbation_rows]).tolist(),
        has_gaps=has_gaps,
        oversampled_rows=np.setdiff1d(fitted_rows, uniform_rows).tolist(),
        representative_rows=uniform_rows[representatives].tolist(),
    )
