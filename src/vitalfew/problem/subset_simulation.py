"""Sampling a feasible region that may be a tiny fraction of its bounding box, by subset simulation.

Markov chains (walkers) start from the unconstrained distribution. At each level, those with the smallest
constraint violation are resampled, and Metropolis steps decorrelate the copies without exceeding the level.
Each disconnected part of the region therefore keeps its true probability.

Au, S.-K. and Beck, J. L. (2001). Estimation of small failure probabilities in high dimensions by subset
    simulation. Probabilistic Engineering Mechanics 16, 263-277.
ter Braak, C. J. F. (2006). A Markov chain Monte Carlo version of the genetic algorithm Differential
    Evolution. Statistics and Computing 16, 239-249.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from vitalfew.problem.variables import Columns
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class SubsetSimulationSettings:
    # The fraction of the walkers that survives a level.
    survival_fraction: float = 0.2
    # The sweeps over the variables at each intermediate level.
    sweeps_per_level: int = 3
    # The minimum number of sweeps in the feasible region itself.
    min_final_sweeps: int = 12
    # With few variables, sweeps are added until each walker has made about this many steps there.
    min_final_steps: int = 200
    # The steps of all the variables together, in each sweep.
    joint_steps_per_sweep: int = 3
    # The probability that a proposal is a fresh draw, which reaches parts and choices that no walker has.
    redraw_probability: float = 0.2
    # The largest multiple of the difference between two walkers that a proposal moves by.
    max_step_scale: float = 1.5
    # The smallest multiple for one variable, relative to the largest.
    min_single_step_ratio: float = 0.3
    # The same for a joint step, times the number of variables.
    min_joint_step_ratio: float = 0.5
    # A level has stalled if the violation is expected to fall by less than this fraction.
    stall_fraction: float = 0.01
    # After more stalled levels than this, the region is considered empty.
    max_stalls: int = 5


SETTINGS = SubsetSimulationSettings()


class SampledVariable(Protocol):
    @property
    def name(self) -> str: ...

    def compute_quantiles(self, probabilities: Vector) -> Vector: ...


class WalkerState(NamedTuple):
    """Points with their dependent variables solved for. Each array has shape (walkers,)."""

    columns: Columns
    # Zero at a feasible point.
    violation: Vector
    # The log density of the solved variables.
    log_weight: Vector


@dataclass(frozen=True)
class TargetDistribution:
    # The variables that walkers move, in probability space.
    free_variables: Sequence[SampledVariable]
    # One initial value for each of the other variables, which `evaluate` overwrites.
    solved_columns: Columns
    evaluate: Callable[[Columns], WalkerState]


def run_subset_simulation(
    target: TargetDistribution, count: int, walker_count: int, rng: np.random.Generator
) -> Columns | None:
    """Return `count` feasible points of `target` from `walker_count` chains, or None if none is found."""
    walkers = _Walkers(target, walker_count, rng)
    dimension = len(target.free_variables)
    final_sweeps = max(SETTINGS.min_final_sweeps, SETTINGS.min_final_steps // (dimension + 1))
    # In a cone, the best walker is expected at this fraction of the way from the level to the apex.
    expected_depth = 1 - walker_count ** (-1 / max(dimension, 1))
    level, stall_count = np.inf, 0
    while level > 0:
        below_level = walkers.violation[walkers.violation < level]
        if len(below_level):
            quantile = float(np.quantile(walkers.violation, SETTINGS.survival_fraction, method="lower"))
            level = min(quantile, below_level.max())
        if level > 0 and (level - walkers.violation.min()) / expected_depth < SETTINGS.stall_fraction * level:
            stall_count += 1
        if stall_count > SETTINGS.max_stalls or not np.isfinite(level):
            return None
        walkers.resample_survivors(level)
        walkers.run_sweeps(level, SETTINGS.sweeps_per_level if level else final_sweeps)
    batches = [walkers.columns]
    while len(batches) * walker_count < count:
        walkers.run_sweeps(0, SETTINGS.sweeps_per_level)
        batches.append(walkers.columns)
    return {name: np.concatenate([batch[name] for batch in batches])[:count] for name in batches[0]}


class _Walkers:
    """Parallel Markov chains. `unit` holds their probabilities, of shape (free variables, walkers)."""

    def __init__(self, target: TargetDistribution, walker_count: int, rng: np.random.Generator) -> None:
        self._target = target
        self._rng = rng
        self.unit = rng.random((len(target.free_variables), walker_count))
        columns = {name: np.repeat(value, walker_count) for name, value in target.solved_columns.items()}
        for variable, probabilities in zip(target.free_variables, self.unit, strict=True):
            columns[variable.name] = variable.compute_quantiles(probabilities)
        self.columns, self.violation, self.log_weight = target.evaluate(columns)

    def resample_survivors(self, level: float) -> None:
        """Replace the walkers whose violation exceeds `level` by copies of the others."""
        survivors = self._rng.permutation(np.flatnonzero(self.violation <= level))
        indices = self._rng.permutation(np.resize(survivors, len(self.violation)))
        self.unit = self.unit[:, indices]
        self.violation = self.violation[indices]
        self.log_weight = self.log_weight[indices]
        self.columns = {name: column[indices] for name, column in self.columns.items()}

    def run_sweeps(self, level: float, sweep_count: int) -> None:
        """Update each variable in turn and then all together, `sweep_count` times, within `level`."""
        dimension, walker_count = self.unit.shape
        if not dimension:
            return
        all_axes = list(range(dimension))
        for _ in range(sweep_count):
            for axis in self._rng.permutation(dimension).tolist():
                proposal = self.unit[[axis]] + self._draw_steps([axis], SETTINGS.min_single_step_ratio)
                is_redrawn = self._rng.random(walker_count) < SETTINGS.redraw_probability
                proposal = np.where(is_redrawn, self._rng.random(walker_count), proposal)
                self._apply_metropolis_step(level, [axis], proposal)
            if dimension > 1:
                for _ in range(SETTINGS.joint_steps_per_sweep):
                    steps = self._draw_steps(all_axes, SETTINGS.min_joint_step_ratio / dimension)
                    self._apply_metropolis_step(level, all_axes, self.unit + steps)

    def _draw_steps(self, axes: list[int], min_ratio: float) -> Matrix:
        """Return scaled differences of random walkers, which adapt to the region's size and orientation."""
        walker_count, unit = self.unit.shape[1], self.unit[axes]
        first, second = self._rng.integers(walker_count, size=(2, walker_count))
        differences = unit[:, first] - unit[:, second]
        return differences * SETTINGS.max_step_scale * min_ratio ** self._rng.random(walker_count)

    def _apply_metropolis_step(self, level: float, axes: list[int], proposal: Matrix) -> None:
        is_inside = ((proposal >= 0) & (proposal < 1)).all(axis=0)
        variables = [self._target.free_variables[axis] for axis in axes]
        changed = {
            variable.name: variable.compute_quantiles(probabilities)
            for variable, probabilities in zip(variables, proposal.clip(0, 1), strict=True)
        }
        columns, violation, log_weight = self._target.evaluate(self.columns | changed)
        is_likely = log_weight - self.log_weight > -self._rng.exponential(size=proposal.shape[1])
        is_accepted = is_inside & (violation <= level) & is_likely
        self.unit[axes] = np.where(is_accepted, proposal, self.unit[axes])
        self.violation = np.where(is_accepted, violation, self.violation)
        self.log_weight = np.where(is_accepted, log_weight, self.log_weight)
        self.columns = self.columns | {
            name: np.where(is_accepted, columns[name], self.columns[name])
            for name in (*changed, *self._target.solved_columns)
        }
