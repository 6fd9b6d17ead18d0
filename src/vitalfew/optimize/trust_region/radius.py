"""The trust-region radius update, and its constants for each step policy.

A step is classified by the ratio of its actual to its predicted reduction, and the radius is multiplied by a
factor for that class. Radii are shares of each variable's range. All constants are tuned.

Conn, A. R., Scheinberg, K. and Vicente, L. N. (2009). Introduction to Derivative-Free Optimization. SIAM.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto


class StepQuality(Enum):
    POOR = auto()
    FAIR = auto()
    GOOD = auto()


@dataclass(frozen=True)
class StepOutcome:
    """The result of one evaluated step."""

    # The reduction is -inf if the evaluation failed.
    actual_reduction: float
    predicted_reduction: float
    # The step's maximum norm and RMS, in radii.
    max_norm: float = 1.0
    rms_norm: float = 1.0
    # The key of the step's trust region, if each configuration of choices has its own.
    configuration: str = ""
    # The number of variables that the radius bounds.
    dimension: int = 1
    # The number of steps whose results arrived together.
    batch_size: int = 1
    is_failed: bool = False
    is_final_phase: bool = False


@dataclass(frozen=True)
class RadiusPolicy(ABC):
    """The update rule. A subclass sets the constants, and adjusts the two factors to the step."""

    increase_factor: float
    decrease_factor: float
    # A step is poor if its reduction ratio is at most the low ratio, and otherwise good above the high one.
    low_ratio: float = 0.0
    high_ratio: float = 0.5
    min_radius: float = 0.0
    max_radius: float = 0.5

    def classify_step(self, outcome: StepOutcome) -> StepQuality:
        if outcome.actual_reduction <= self.low_ratio * outcome.predicted_reduction:
            return StepQuality.POOR
        if outcome.actual_reduction > self.high_ratio * outcome.predicted_reduction:
            return StepQuality.GOOD
        return StepQuality.FAIR

    def update_radius(self, radius: float, outcome: StepOutcome) -> float:
        """Return the radius that follows `radius` after a step with this `outcome`."""
        match self.classify_step(outcome):
            case StepQuality.POOR:
                radius *= self.compute_decrease_factor(outcome)
            case StepQuality.GOOD:
                radius *= self.compute_increase_factor(outcome)
        return min(max(radius, self.min_radius), self.max_radius)

    @abstractmethod
    def compute_increase_factor(self, outcome: StepOutcome) -> float: ...

    @abstractmethod
    def compute_decrease_factor(self, outcome: StepOutcome) -> float: ...


@dataclass(frozen=True)
class MeritRadiusPolicy(RadiusPolicy):
    """For one objective. Reductions are those of the merit function."""

    increase_factor: float = 1.4
    decrease_factor: float = 0.8
    # Above this dimension one step says less about the models, so the radius decreases more slowly.
    reference_dimension: int = 10
    # The factor after a failed evaluation, and after a poor step in the final phase.
    fast_decrease_factor: float = 0.7
    # The radius increases only after a step whose maximum norm exceeds this many radii.
    min_boundary_norm: float = 0.9

    def compute_increase_factor(self, outcome: StepOutcome) -> float:
        return self.increase_factor if outcome.max_norm > self.min_boundary_norm else 1.0

    def compute_decrease_factor(self, outcome: StepOutcome) -> float:
        if outcome.is_failed or outcome.is_final_phase:
            return self.fast_decrease_factor
        return self.decrease_factor ** min(1, self.reference_dimension / outcome.dimension)


@dataclass(frozen=True)
class LeastSquaresRadiusPolicy(RadiusPolicy):
    """For calibration. Reductions are those of χ², and the radius follows the step's length."""

    increase_factor: float = 1.6
    decrease_factor: float = 0.6
    low_ratio: float = 0.1
    # A poor step counts as at least this many radii long.
    min_step_norm: float = 0.5

    def compute_increase_factor(self, outcome: StepOutcome) -> float:
        return max(self.increase_factor * outcome.max_norm, 1.0)

    def compute_decrease_factor(self, outcome: StepOutcome) -> float:
        return self.decrease_factor * max(outcome.max_norm, self.min_step_norm)


@dataclass(frozen=True)
class ParetoRadiusPolicy(RadiusPolicy):
    """For several objectives. A step's reduction is 1 if it joins the Pareto front, and otherwise 0.

    Steps whose results arrive together came from one fit of the models, so they share one update.
    """

    increase_factor: float = 1.3
    decrease_factor: float = 0.85
    min_radius: float = 0.02

    def compute_increase_factor(self, outcome: StepOutcome) -> float:
        return self.increase_factor ** (1 / outcome.batch_size)

    def compute_decrease_factor(self, outcome: StepOutcome) -> float:
        return self.decrease_factor ** (1 / outcome.batch_size)
