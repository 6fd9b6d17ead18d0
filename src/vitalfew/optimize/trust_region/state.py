"""The settings that all step policies share, their common checkpoint state, and one iteration's inputs."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from vitalfew.data.dataset import Dataset
from vitalfew.optimize.interface import OptimizationProblem
from vitalfew.optimize.models.encoding import Encoding, is_among
from vitalfew.optimize.models.history import History
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import Document, StoredRecord


@dataclass(frozen=True)
class TrustRegionSettings:
    """Tuned constants. Radii and steps are shares of each variable's range."""

    initial_radius: float = 0.12
    # The initial radius after a screening, after a restart, and for a new configuration of choices.
    wide_radius: float = 0.25
    # The radius is at least radius_floor · (remaining share of the budget) ** radius_floor_exponent.
    radius_floor: float = 0.05
    radius_floor_exponent: float = 2.0
    min_radius: float = 1e-5
    min_noisy_radius: float = 0.2
    # A constraint's penalty weight is this multiple of its Lagrange multiplier.
    penalty_multiplier_factor: float = 1.5
    # The weight is at least this share of the cost's scale over the constraint's.
    min_penalty_share: float = 0.1
    # The share of the budget, and the minimum count, of the last evaluations, which secure feasibility.
    final_phase_share: float = 0.08
    min_final_phase_budget: int = 4
    # The length of a coordinate step in the initial design.
    initial_step: float = 0.12
    # If single-variable steps would exceed this share of the budget, each step moves several variables.
    max_initial_design_share: float = 0.4
    # The number of random points from which a starting point is selected.
    start_candidate_count: int = 64


SETTINGS = TrustRegionSettings()


@dataclass
class PendingStep(StoredRecord):
    """A merit-function step that awaits its result. The other fields are those of `StepOutcome`."""

    configuration: str
    center_merit: float
    predicted_reduction: float
    max_norm: float
    rms_norm: float

    SCHEMA: ClassVar = {
        "choices": "configuration",
        "merit": "center_merit",
        "hope": "predicted_reduction",
        "longest": "max_norm",
        "rms": "rms_norm",
    }


@dataclass
class TrustRegionState(StoredRecord):
    """The state that cannot be derived from the evaluations. It is stored with each batch."""

    # By configuration key.
    radii: dict[str, float] = field(default_factory=dict)
    penalty_weights: list[float] = field(default_factory=list)
    # By evaluation id.
    pending_steps: dict[str, PendingStep] = field(default_factory=dict)
    is_exploration_due: bool = False
    # Consecutive iterations with an infeasible center.
    infeasible_count: int = 0
    # The id of the first evaluation after the last restart.
    restart_id: int | None = None
    # These two are stored beside the others: see `TrustRegionOptimizer.get_state`.
    has_initial_design: bool = False
    unsuccessful_restart_count: int = 0

    SCHEMA: ClassVar = {
        "radii": "radii",
        "weights": "penalty_weights",
        "trials": "pending_steps",
        "survey_next": "is_exploration_due",
        "outside": "infeasible_count",
        "since": "restart_id",
    }

    @classmethod
    def from_checkpoint(cls, document: Document, **attributes: Any) -> Self:
        steps = {key: PendingStep.from_document(step) for key, step in document["trials"].items()}
        return cls.from_document(document, pending_steps=steps, **attributes)


@dataclass(frozen=True, eq=False)
class IterationContext:
    """The inputs of one iteration."""

    problem: OptimizationProblem
    dataset: Dataset
    history: History
    # The encoded points that await results.
    pending: Matrix
    # The id of the next evaluation, and the remaining budget including it.
    evaluation_id: int
    remaining_budget: int
    rng: np.random.Generator

    @property
    def encoding(self) -> Encoding:
        return self.history.composite.encoding

    @property
    def total_budget(self) -> int:
        return self.evaluation_id + self.remaining_budget

    @property
    def final_phase_budget(self) -> float:
        """The number of last evaluations that are reserved for securing a feasible design."""
        if self.history.composite.is_cost.all():
            return SETTINGS.min_final_phase_budget
        return max(SETTINGS.min_final_phase_budget, SETTINGS.final_phase_share * self.total_budget)

    @property
    def no_points(self) -> Matrix:
        return self.history.x[:0]

    def is_new(self, x: Vector) -> bool:
        """Return whether the encoded point `x` is neither evaluated nor pending."""
        return not self.history.contains_point(x) and not is_among(x, self.pending)
