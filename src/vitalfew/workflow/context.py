"""The immutable input of a stage: the run's environment, and the typed results of the earlier stages."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from vitalfew.data.dataset import (
    REPLICATE,
    ROLE,
    Dataset,
    assign_replicate_indices,
    concat_tables,
    get_replicate_indices,
)
from vitalfew.data.requests import Role
from vitalfew.data.scores import Scores
from vitalfew.data.sentinels import SentinelDetector
from vitalfew.designs.perturbations import NO_BASE_INDEX, find_base_indices
from vitalfew.problem.outputs import transform_output
from vitalfew.problem.space import Space
from vitalfew.selection.interval_adjustments import widen_intervals_for_evidence
from vitalfew.selection.models import OutputModel, fit_models
from vitalfew.selection.verdict import Selection
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.store.store import Store, StoredTable
from vitalfew.study.schema import ATTEMPT_COLUMN, BOOKKEEPING_COLUMNS, Study
from vitalfew.tables.space import infer_space
from vitalfew.utils.arrays import Vector
from vitalfew.utils.records import Document
from vitalfew.workflow.results import (
    BestDesignResult,
    CalibrationResult,
    ConfirmationResult,
    DesignResult,
    EvaluationsResult,
    IdentifiabilityResult,
    OptimizationRowsResult,
    ParetoFrontResult,
    ProposalResult,
    StageRecord,
    SurrogateResult,
    TableResult,
    TableRowsResult,
    ValidationResult,
)

if TYPE_CHECKING:
    from vitalfew.evaluation.evaluator import Evaluator
    from vitalfew.simulators.blackbox import Blackbox
    from vitalfew.workflow.config import RunConfig


@dataclass(frozen=True, eq=False)
class RunEnvironment:
    """The study and the resources that all stages of one run share."""

    study: Study
    # None where the stages run in memory.
    store: Store | None = None
    # The fingerprint of the simulator or of the table's files.
    fingerprint: Document = field(default_factory=dict)
    # The directory of the study file. None for a recorded run, which reads only the store.
    directory: Path | None = None
    # None where no new evaluation may be made.
    blackbox: Blackbox | None = None
    retry_failed: bool = False
    # By file name, the hash of each table in `blackbox.earlier`.
    import_hashes: dict[str, str] = field(default_factory=dict)

    @cached_property
    def declared_space(self) -> Space:
        return Space.from_declarations(self.study.inputs)

    @cached_property
    def evaluator(self) -> Evaluator:
        from vitalfew.evaluation.evaluator import Evaluator

        assert self.store
        return Evaluator(
            self.study,
            self.declared_space,
            self.store,
            self.fingerprint,
            self.blackbox,
            retry_failed=self.retry_failed,
        )

    def close(self) -> None:
        """Stop the evaluator's workers, if it was created."""
        if "evaluator" in vars(self):
            self.evaluator.close()


class CompletedStage:
    """A stage's manifest record, with a cache of its result and of values derived from that.

    Parameters
    ----------
    record : StageRecord, optional
        None for a stage that ran in memory.
    result : optional
        The typed result. By default it is decoded from the artifact on first use.
    table : tuple of DataFrame and dict, optional
        The artifact's content. By default it is read from the store on first use.
    """

    def __init__(
        self, record: StageRecord | None = None, *, result: Any = None, table: StoredTable | None = None
    ) -> None:
        self._record = record
        self._cache: dict[str, Any] = {"result": result, "table": table}

    @property
    def record(self) -> StageRecord:
        assert self._record, "A stage that ran in memory has no record."
        return self._record

    def get_or_compute[Value](self, key: str, compute: Callable[[], Value]) -> Value:
        """Return the value cached under `key`, calling `compute` the first time."""
        if self._cache.get(key) is None:
            self._cache[key] = compute()
        return self._cache[key]


@dataclass(frozen=True, eq=False)
class StageContext:
    """What a stage may read. The runner derives a new context from each completed stage.

    A property that is named after a stage returns that stage's typed result.
    """

    environment: RunEnvironment
    stages: Mapping[str, CompletedStage] = field(default_factory=dict)
    # The lineage of the running stage, as `cache_keys` defines it.
    lineage: str = ""
    # The default technique's scores, if the caller has them, so that the proposal need not compute them.
    default_scores: Scores | None = None

    @classmethod
    def from_config(cls, config: RunConfig) -> StageContext:
        """Return the context in which the first stage of `config` runs."""
        environment = RunEnvironment(
            config.study,
            config.store,
            config.fingerprint,
            config.study_file.directory,
            config.blackbox,
            config.retry_failed,
            config.import_hashes,
        )
        return cls(environment)

    @classmethod
    def from_manifest(cls, store: Store, manifest: Document) -> StageContext:
        """Return the context at the end of a recorded run. It cannot run the simulator."""
        study = Study.from_mapping(manifest["study"], manifest["run"])
        stages = {
            name: CompletedStage(StageRecord.from_document(record))
            for name, record in manifest["stages"].items()
        }
        return cls(RunEnvironment(study, store, manifest["identity"]), stages)

    def with_stage(self, name: str, completed: CompletedStage) -> StageContext:
        """Return a copy in which the stage `name` is `completed`."""
        return replace(self, stages={**self.stages, name: completed})

    def close(self) -> None:
        self.environment.close()

    # The environment.

    @property
    def study(self) -> Study:
        return self.environment.study

    @property
    def store(self) -> Store:
        assert self.environment.store
        return self.environment.store

    @property
    def evaluator(self) -> Evaluator:
        return self.environment.evaluator

    @property
    def study_directory(self) -> Path | None:
        return self.environment.directory

    @property
    def import_hashes(self) -> dict[str, str]:
        return self.environment.import_hashes

    @property
    def space(self) -> Space:
        """The study's variables, or for a table those that its columns span."""
        if self.study.blackbox:
            return self.environment.declared_space
        return self.stages["evaluations"].get_or_compute("space", self._infer_table_space)

    def _infer_table_space(self) -> Space:
        rows = self.evaluations
        assert isinstance(rows, TableRowsResult)
        return infer_space(rows.table[rows.input_names], rows.declared_specs)

    @property
    def has_design(self) -> bool:
        """Whether the rows come from a design of experiments, and not from a table or an optimizer."""
        return "design" in self.stages

    # The stages' results.

    def read_artifact(self, stage_name: str) -> StoredTable:
        """Return the stored table and notes of the stage `stage_name`."""
        stage = self.stages[stage_name]
        return stage.get_or_compute("table", lambda: self.store.read_table(stage.record.artifact))

    def _load_result[Result](
        self, stage_name: str, decode: Callable[[pd.DataFrame, Document], Result]
    ) -> Result:
        return self.stages[stage_name].get_or_compute(
            "result", lambda: decode(*self.read_artifact(stage_name))
        )

    @property
    def design(self) -> DesignResult:
        return self._load_result("design", DesignResult.from_table)

    @property
    def evaluations(self) -> EvaluationsResult:
        result_type = EvaluationsResult if self.study.blackbox else TableRowsResult
        return self._load_result("evaluations", result_type.from_table)

    @property
    def prepared(self) -> PreprocessedDataset:
        return self._load_result(
            "prepared", lambda table, notes: PreprocessedDataset.from_table(table, notes, self.space)
        )

    @property
    def surrogate_states(self) -> dict[str, Any]:
        return SurrogateResult.parse_states(self.read_artifact("surrogate")[0])

    @property
    def models(self) -> list[OutputModel]:
        """The models of the `surrogate` stage, restored from their states unless this run fitted them."""

        def restore_models() -> SurrogateResult:
            return SurrogateResult(fit_models(self.prepared, self.surrogate_states, self.study.outputs))

        return self.stages["surrogate"].get_or_compute("result", restore_models).models

    @property
    def scores(self) -> Scores:
        return self._load_result("scores", Scores.from_table)

    @cached_property
    def adjusted_scores(self) -> Scores:
        """The scores, with intervals widened to contain the loss that paired evaluations measured."""
        return widen_intervals_for_evidence(self.scores, self.selection, self.space)

    @cached_property
    def error_ratio(self) -> pd.DataFrame:
        """The error ratios of the `validation` stage, with the index and columns of the scores."""
        validation = self._load_result("validation", ValidationResult.from_table)
        return validation.error_ratios.reindex_like(self.scores.scores)

    @property
    def variability(self) -> TableResult:
        return self._load_result("variability", TableResult.from_table)

    @property
    def proposal(self) -> ProposalResult:
        return self._load_result("proposal", ProposalResult.from_table)

    @property
    def confirmation(self) -> ConfirmationResult:
        return self._load_result("confirmation", ConfirmationResult.from_table)

    @property
    def selection(self) -> Selection:
        return self._load_result("selection", Selection.from_table)

    @property
    def identifiability(self) -> IdentifiabilityResult:
        return self._load_result("prospects", IdentifiabilityResult.from_table)

    @property
    def optimization(self) -> OptimizationRowsResult:
        return self._load_result("optimization", OptimizationRowsResult.from_table)

    @property
    def front(self) -> ParetoFrontResult:
        return self._load_result("front", ParetoFrontResult.from_table)

    @property
    def fit(self) -> CalibrationResult:
        return self._load_result("fit", CalibrationResult.from_table)

    @property
    def best(self) -> BestDesignResult:
        return self._load_result("best", BestDesignResult.from_table)

    # Tables of evaluations.

    def get_output_names(self, table: pd.DataFrame) -> list[str]:
        """Return the columns of a `table` of evaluations that are neither inputs nor bookkeeping."""
        excluded = {*self.space.names, *self.space.declarations.derived, *BOOKKEEPING_COLUMNS}
        return [name for name in table if name not in excluded]

    def transform_outputs(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the output columns of `table`, each after the transform that the study declares for it."""
        specs = self.study.outputs
        columns = {name: transform_output(specs, name, table[name]) for name in self.get_output_names(table)}
        return pd.DataFrame(columns, table.index)

    def find_base_rows(self, table: pd.DataFrame) -> Vector:
        """Return for each row of `table` the position of the row that it perturbs, or `NO_BASE_INDEX`."""
        return find_base_indices(self.space, table, self.design.table)

    def build_sentinel_detector(self, table: pd.DataFrame) -> SentinelDetector:
        """Return a detector of the output values that stand for a failure in `table`."""
        # Replicates and perturbations without effect repeat a value, as a sentinel does.
        is_distinct = get_replicate_indices(table) == 0
        if self.has_design:
            is_distinct &= self.find_base_rows(table) == NO_BASE_INDEX
        outputs = table.loc[is_distinct, self.get_output_names(table)]
        return SentinelDetector(outputs, placeholders_only=self.study.has_failure_condition)

    @property
    def has_known_sentinels(self) -> bool:
        """Whether the sentinels are known, so that an optimizer need look only for placeholders like -999."""
        return self.has_design or self.study.has_failure_condition

    def build_dataset(self, table: pd.DataFrame) -> Dataset:
        """Convert a `table` of evaluations to a dataset. After `evaluations`, sentinel values become NaN."""
        outputs = table[self.get_output_names(table)]
        if "evaluations" in self.stages:
            build_detector = partial(self.build_sentinel_detector, self.evaluations.table)
            detector = self.stages["evaluations"].get_or_compute("sentinels", build_detector)
            outputs = pd.DataFrame(detector.mask_columns(outputs), table.index)
        is_imported = table[ATTEMPT_COLUMN] < 0 if ATTEMPT_COLUMN in table else False
        roles = pd.Series(Role.UNKNOWN.value, table.index).mask(
            np.broadcast_to(is_imported, len(table)), Role.IMPORTED.value
        )
        metadata = pd.DataFrame({REPLICATE: get_replicate_indices(table), ROLE: roles}, table.index)
        return Dataset(table[self.space.names], outputs, metadata)

    def collect_evaluations(self) -> pd.DataFrame:
        """Return the table of every distinct evaluation that the completed stages used."""
        tables = [
            self.read_artifact(name)[0] for name, stage in self.stages.items() if stage.record.attempts_hash
        ]
        table = concat_tables([table for table in tables if len(table)]).reset_index(drop=True)
        points = self.space.cast_points(table)
        table = assign_replicate_indices(table, get_replicate_indices(table))
        # An imported row and the evaluation that validated it are distinct.
        is_duplicate = pd.concat([points, table[REPLICATE], table[ATTEMPT_COLUMN] < 0], axis=1).duplicated()
        table = pd.concat([points, table.drop(columns=points.columns)], axis=1)
        return table[~is_duplicate].reset_index(drop=True)
