"""Typed results of the stages, and their stored form.

An artifact is a Parquet table with a JSON document, its notes, in the file's metadata. Each result's `SCHEMA`
maps the keys of those notes to its attributes. `prepared`, `scores` and `selection` store types of the lower
layers, which have the same `to_table` and `from_table` methods.
"""

import json
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Protocol, Self

import pandas as pd

from vitalfew.selection.confirmation import Evidence
from vitalfew.selection.factor_fixing import Proposal
from vitalfew.selection.models import OutputModel
from vitalfew.selection.sequential_test import SequentialTestState
from vitalfew.store.migrations import migrate_proposal_notes
from vitalfew.store.store import Artifact, StoredTable
from vitalfew.utils.records import Document, StoredRecord


class StageResult(Protocol):
    """The return value of a stage whose artifact is a table."""

    def to_table(self) -> StoredTable:
        """Return the artifact's table and notes."""


@dataclass(frozen=True, eq=False)
class SparseRecord(StoredRecord):
    """A record whose `OPTIONAL_KEYS` are not stored while they have their default, None or False."""

    OPTIONAL_KEYS: ClassVar[frozenset[str]] = frozenset()

    def to_document(self) -> Document:
        defaults = {attribute.name: attribute.default for attribute in fields(self)}
        return {
            key: value
            for key, value in super().to_document().items()
            if key not in self.OPTIONAL_KEYS or value is not defaults[self.SCHEMA[key]]
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class StageRecord(SparseRecord):
    """A stage's entry in a run's manifest."""

    file: str
    sha256: str
    # The hash of the attempt numbers of the evaluations, in a stage that runs the simulator.
    attempts_hash: str | None = None
    cache_key: str
    lineage: str
    dependencies: list[str]
    is_cached: bool
    seconds: float

    SCHEMA: ClassVar = {
        "file": "file",
        "sha256": "sha256",
        "calls": "attempts_hash",
        "key": "cache_key",
        "lineage": "lineage",
        "needs": "dependencies",
        "cached": "is_cached",
        "seconds": "seconds",
    }
    OPTIONAL_KEYS: ClassVar = frozenset({"calls"})

    @property
    def artifact(self) -> Artifact:
        return Artifact(file=self.file, sha256=self.sha256)


@dataclass(frozen=True, eq=False)
class TableResult(SparseRecord):
    """A table without notes, and the base class of the results that have notes."""

    table: pd.DataFrame

    SCHEMA: ClassVar[dict[str, str]] = {}

    def to_table(self) -> StoredTable:
        return self.table, self.to_document()

    @classmethod
    def from_table(cls, table: pd.DataFrame, notes: Document) -> Self:
        return cls.from_document(notes, table=table)


@dataclass(frozen=True, eq=False)
class DesignResult(TableResult):
    """The points of the design of experiments, one per row."""

    # The structure of a technique's own design. None for a Latin hypercube.
    layout: Document | None = None
    # Whether the screening may stop before the last point.
    is_early_stopping: bool = False

    SCHEMA: ClassVar = {"layout": "layout", "stops_early": "is_early_stopping"}
    OPTIONAL_KEYS: ClassVar = frozenset({"stops_early"})


@dataclass(frozen=True, eq=False)
class EvaluationsResult(TableResult):
    """The rows to screen: points with their outputs, status and error. Row lists hold positions."""

    layout: Document | None = None
    # The next five are set only where stored or imported evaluations replace part of the design.
    reused_count: int | None = None
    # Clustered rows, which no score uses.
    clustered_rows: list[int] | None = None
    # Whether the new points fill gaps among the reused ones, so that none of them can be skipped.
    has_gaps: bool | None = None
    # Rows from oversampled regions, which only a surrogate-based technique can use.
    oversampled_rows: list[int] | None = None
    # The rows at which paired evaluations start first.
    representative_rows: list[int] | None = None
    # The part of the design's budget that adaptive screening left for confirmation.
    spare_count: int | None = None
    # For an optimizer's evaluations, the fraction of a space-filling design that they amount to.
    coverage_fraction: float | None = None

    SCHEMA: ClassVar = {
        "layout": "layout",
        "reused": "reused_count",
        "crowded": "clustered_rows",
        "gaps": "has_gaps",
        "uneven": "oversampled_rows",
        "typical": "representative_rows",
        "spare": "spare_count",
        "support": "coverage_fraction",
    }
    OPTIONAL_KEYS: ClassVar = frozenset(SCHEMA) - {"layout"}


@dataclass(frozen=True, eq=False, kw_only=True)
class TableRowsResult(EvaluationsResult):
    """The rows to screen, read from the file of a study's [table] section."""

    input_names: list[str]
    # By input, the variable keys that the rows cannot show, such as its group.
    declared_specs: dict[str, Document]
    # The account of what was read, and the messages among it that are warnings.
    messages: list[str]
    warnings: list[str] = field(default_factory=list)

    SCHEMA: ClassVar = {
        "inputs": "input_names",
        "declared": "declared_specs",
        "notes": "messages",
        "warnings": "warnings",
    }


@dataclass(frozen=True, eq=False)
class SurrogateResult:
    """The fitted models. The artifact has one row per surrogate, with its state as JSON."""

    models: list[OutputModel]

    def to_table(self) -> StoredTable:
        components = [component for model in self.models for component in model.output_group.components]
        rows = [(component.output, json.dumps(component.surrogate.get_state())) for component in components]
        return pd.DataFrame(rows, columns=["output", "state"]), {}

    @staticmethod
    def parse_states(table: pd.DataFrame) -> dict[str, Any]:
        """Return each surrogate's state by output name, from the artifact's `table`."""
        return dict(zip(table["output"], map(json.loads, table["state"]), strict=True))


@dataclass(frozen=True, eq=False)
class ValidationResult(TableResult):
    """One row per output and variable, with the error ratio of leaving that variable out."""

    @classmethod
    def from_error_ratios(cls, error_ratios: pd.DataFrame) -> Self:
        """Build the result from `error_ratios` of shape (variables, outputs)."""
        labeled = error_ratios.rename_axis(index="variable", columns="output")
        return cls(labeled.T.stack().rename("error_ratio").reset_index())

    @property
    def error_ratios(self) -> pd.DataFrame:
        """The error ratios, of shape (variables, outputs)."""
        return self.table.pivot(index="variable", columns="output", values="error_ratio")


@dataclass(frozen=True, eq=False)
class ProposalResult(TableResult):
    """The variables proposed for fixing, one per row, and the plan for testing them."""

    proposal: Proposal
    # The hash of the source code that made the proposal.
    code_hash: str
    # The rows of `evaluations` that are repeated with the fixed values, and those that are replicated.
    pair_rows: list[int]
    replicate_rows: list[int]
    # Set by `migrate_proposal_notes`: `table` holds the points to evaluate.
    has_points: bool = False

    SCHEMA: ClassVar = {
        "proposal": "proposal",
        "code": "code_hash",
        "pairs": "pair_rows",
        "controls": "replicate_rows",
        "stores_points": "has_points",
    }
    OPTIONAL_KEYS: ClassVar = frozenset({"stores_points"})

    @classmethod
    def from_table(cls, table: pd.DataFrame, notes: Document) -> Self:
        notes = migrate_proposal_notes(notes)
        return cls.from_document(notes, table=table, proposal=Proposal.from_document(notes["proposal"]))


@dataclass(frozen=True, eq=False)
class ConfirmationResult(TableResult):
    """The paired evaluations that test a proposal, or one row per output of its cross-validation."""

    # The state of the sequential test, if it fell back to a smaller set of variables.
    test_state: SequentialTestState | None = None
    # By output, the result of the cross-validation.
    evidence: dict[str, Evidence] | None = None

    SCHEMA: ClassVar = {"course": "test_state", "evidence": "evidence"}
    OPTIONAL_KEYS: ClassVar = frozenset(SCHEMA)

    @classmethod
    def from_table(cls, table: pd.DataFrame, notes: Document) -> Self:
        test_state = SequentialTestState.from_document(notes["course"]) if "course" in notes else None
        evidence = None
        if "evidence" in notes:
            evidence = {name: Evidence.from_document(stored) for name, stored in notes["evidence"].items()}
        return cls(table, test_state, evidence)


@dataclass(frozen=True, eq=False)
class OptimizationRowsResult(TableResult):
    """The reused evaluations that the optimizer received, followed by its own."""

    evaluation_count: int
    remaining_budget: int = 0

    SCHEMA: ClassVar = {"spent": "evaluation_count", "unspent": "remaining_budget"}


@dataclass(frozen=True, eq=False)
class ParetoFrontResult(TableResult):
    """One row per design point on the Pareto front, with its inputs, outputs and objectives."""

    input_names: list[str]
    output_names: list[str]
    # None if the front is empty.
    knee_row: int | None
    # By variable, how it changes along the front.
    variable_trends: dict[str, Document]

    SCHEMA: ClassVar = {
        "inputs": "input_names",
        "outputs": "output_names",
        "knee": "knee_row",
        "roles": "variable_trends",
    }


@dataclass(frozen=True, eq=False)
class IdentifiabilityResult(TableResult):
    """The identifiability that the surrogates predict for a calibration, one row per variable."""

    identifiable_names: list[str]
    collinear_groups: list[list[str]]
    insensitive_names: list[str]

    SCHEMA: ClassVar = {
        "determined": "identifiable_names",
        "inseparable": "collinear_groups",
        "fixable": "insensitive_names",
    }


@dataclass(frozen=True, eq=False)
class CalibrationResult(TableResult):
    """One row per measurement, with its fitted value. The notes are `Run.fit`."""

    # By output.
    rmse: dict[str, float]
    noise_std: dict[str, float]
    # By variable, the ends of its confidence interval.
    lower_bounds: dict[str, float]
    upper_bounds: dict[str, float]
    identifiable_names: list[str]
    collinear_groups: list[list[str]]
    insensitive_names: list[str]
    # Other points, and other choices of categorical variables, that fit about as well.
    alternative_minima: list[Document]
    unresolved_choices: list[Document]
    unexplained_outputs: list[str]
    poorly_fitted_outputs: list[str]
    constant_outputs: list[str]

    SCHEMA: ClassVar = {
        "rmse": "rmse",
        "noise": "noise_std",
        "low": "lower_bounds",
        "high": "upper_bounds",
        "determined": "identifiable_names",
        "inseparable": "collinear_groups",
        "fixable": "insensitive_names",
        "alternatives": "alternative_minima",
        "unresolved": "unresolved_choices",
        "unexplained": "unexplained_outputs",
        "poorly_fitted": "poorly_fitted_outputs",
        "constant": "constant_outputs",
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class BestDesignResult(TableResult):
    """One row per active constraint, with its shadow price. The notes are `Run.best`."""

    point: Document
    outputs: dict[str, float | None]
    is_feasible: bool
    # A multi-objective goal has `objectives`, and any other has `objective`.
    objectives: dict[str, float] | None = None
    objective: float | None = None
    # For a noisy simulator: the objective's confidence interval, and each output's noise.
    lower_bound: float | None = None
    upper_bound: float | None = None
    replicate_count: int | None = None
    noise_std: dict[str, float] | None = None
    # By variable, "lower" or "upper".
    active_bounds: dict[str, str]
    active_constraints: list[Document]
    # Whether more evaluations would improve the objective: "likely", "slightly" or "unlikely".
    convergence_outlook: str | None = None
    remaining_budget: int
    units: dict[str, str] | None = None
    headline: str

    SCHEMA: ClassVar = {
        "point": "point",
        "outputs": "outputs",
        "feasible": "is_feasible",
        "objectives": "objectives",
        "objective": "objective",
        "low": "lower_bound",
        "high": "upper_bound",
        "repeats": "replicate_count",
        "noise": "noise_std",
        "bounds": "active_bounds",
        "binding": "active_constraints",
        "more_calls": "convergence_outlook",
        "unspent": "remaining_budget",
        "units": "units",
        "headline": "headline",
    }
    OPTIONAL_KEYS: ClassVar = frozenset(
        {"objectives", "objective", "low", "high", "repeats", "noise", "more_calls", "units"}
    )
