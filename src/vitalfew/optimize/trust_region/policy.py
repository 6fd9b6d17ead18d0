"""The interface between the trust-region iteration and the part that depends on the goal."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from vitalfew.optimize.trust_region.radius import RadiusPolicy, StepOutcome
from vitalfew.optimize.trust_region.region import TrustRegion
from vitalfew.optimize.trust_region.state import SETTINGS, IterationContext
from vitalfew.problem.objectives import Goal
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.records import Document, StoredRecord


@dataclass
class PolicyState(StoredRecord):
    """A step policy's own checkpoint state. Its keys join those of `TrustRegionOptimizer.get_state`."""

    SCHEMA: ClassVar = {}

    @classmethod
    def from_checkpoint(cls, checkpoint: Document) -> PolicyState:
        """Restore the state from the whole `checkpoint`. An empty one gives the initial state."""
        return cls()


class StepPolicy[State: PolicyState](ABC):
    """Computes and assesses the steps for one kind of goal. All points are encoded.

    An instance serves one iteration, so it may cache what it derives from `context`. Whatever must outlive
    the iteration belongs in `state` or `region`.
    """

    state_type: ClassVar[type[PolicyState]] = PolicyState
    radius_policy: ClassVar[RadiusPolicy]

    def __init__(self, context: IterationContext, region: TrustRegion, state: State) -> None:
        self.context = context
        self.region = region
        self.state = state

    @classmethod
    def supports_goal(cls, goal: Goal) -> bool:
        """Return False if `goal` needs the single-objective policy throughout."""
        return True

    @classmethod
    def requires_replicates(cls, goal: Goal) -> bool:
        """Return whether the result needs replicates to detect noise."""
        return True

    @classmethod
    def get_initial_step(cls) -> float:
        """Return the length of the initial design's coordinate steps, as a share of each range."""
        return SETTINGS.initial_step

    def select_policy(self) -> StepPolicy[Any]:
        """Return the policy for this iteration: this one, or a fallback if its assumptions do not hold."""
        return self

    def must_wait(self) -> bool:
        """Return whether no point can be proposed until the pending results arrive."""
        return False

    def has_converged(self) -> bool:
        """Return whether the current local search has ended."""
        return False

    @abstractmethod
    def collect_outcomes(self) -> list[StepOutcome]:
        """Remove the evaluated steps from those that are pending, and return their outcomes."""

    @abstractmethod
    def get_radius(self, outcome: StepOutcome) -> float:
        """Return the current radius of the trust region that the step was taken in."""

    @abstractmethod
    def record_outcome(self, outcome: StepOutcome, radius: float) -> None:
        """Store the updated `radius`, and whatever else `outcome` implies for the next step."""

    @abstractmethod
    def propose_points(self) -> Matrix | None:
        """Return the next points, which may be none, or None if the local search has just converged."""

    def restart_search(self) -> Matrix | None:
        """Move on from a converged local search.

        Return the points to evaluate first, no points to continue from an evaluated one, or None to stop.
        """
        return None
