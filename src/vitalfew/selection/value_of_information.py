"""Which variables' decisions are still uncertain, and which perturbations would settle them.

Let u be a variable's share of the variance over the threshold for freezing. Keeping it costs 1 and freezing
it costs u, so knowing u would save min(E u, 1) - E min(u, 1) variables: the expected value of perfect
information. Howard, "Information value theory", IEEE Transactions on Systems Science and Cybernetics 2, 1966.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.surrogates.fit import sample_variance_shares
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class InformationValueSettings:
    """Tuned constants."""

    # The threshold is set for a total loss of this share of the tolerance.
    tolerance_share: float = 0.6
    # The number of posterior draws of each variable's share.
    draw_count: int = 256
    # A group has uncertain variables up to this total expected cost, and weak ones up to the second.
    max_uncertain_cost: float = 1.8
    max_weak_cost: float = 1.2
    # Each perturbation of a variable multiplies its priority by this.
    priority_decay: float = 0.4
    # The log-normal noise on the order of the uncertain variables, and on the order by cost.
    priority_log_std: float = 0.5
    cost_log_std: float = 1.0
    # A group is split if its squared change exceeds this many thresholds, and this multiple of the lower
    # quartile of its prediction.
    min_split_change: float = 3.0
    min_split_ratio: float = 2.5
    # Further outputs are skipped once fewer variables than this may still be frozen.
    min_freezable_count: float = 2.0


SETTINGS = InformationValueSettings()


@dataclass(frozen=True, eq=False)
class ValueOfInformation:
    # Of shape (draws, variables): u, for the output in which it is largest.
    relative_shares: Matrix
    # The smallest share of any output's variance that its model leaves unexplained.
    min_unexplained: float
    # By perturbation: its largest squared change in thresholds if that was unexpected, and otherwise 0.
    unexpected_changes: Vector

    @classmethod
    def from_outputs(
        cls, outputs: Iterable[OutputDataset], names: list[str], perturbation_count: int, tolerance: float
    ) -> ValueOfInformation:
        """Fit each of `outputs`, whose inputs are among the variables `names`."""
        relative_shares = np.zeros((SETTINGS.draw_count, len(names)))
        unexplained_shares, changes = [], np.zeros(perturbation_count)
        for output in outputs:
            shares, unexplained = sample_variance_shares(
                output.x,
                output.y_raw,
                output.marginals,
                output.seed,
                output.perturbations,
                SETTINGS.draw_count,
            )
            threshold = _compute_threshold(shares, SETTINGS.tolerance_share * tolerance)
            columns = [names.index(name) for name in output.names]
            relative_shares[:, columns] = relative_shares[:, columns].clip(min=shares / threshold)
            unexplained_shares.append(unexplained)
            if output.perturbations:
                unexpected = _find_unexpected_changes(output, shares, threshold)
                np.maximum.at(changes, output.perturbations.study_indices, unexpected)
            if (1 - relative_shares.clip(max=1)).mean(axis=0).sum() < SETTINGS.min_freezable_count:
                break
        return cls(relative_shares, min(unexplained_shares), changes)

    @cached_property
    def expected_costs(self) -> Vector:
        """By variable, E min(u, 1). The sum is about the number of variables that should be kept."""
        return self.relative_shares.clip(max=1).mean(axis=0)

    @cached_property
    def values(self) -> Vector:
        """By variable, the value of perfect information. The sum is about the number kept needlessly."""
        return np.maximum(self.relative_shares.mean(axis=0).clip(max=1) - self.expected_costs, 0)

    def generate_groups(self, rng: np.random.Generator) -> Iterator[Vector]:
        """Yield groups of variables to perturb together: few enough that a small change clears them all.

        Weak variables are added, since a rare effect shows only if its variable is perturbed often.
        """
        costs = self.expected_costs
        priorities = self.values + 1e-6 * costs
        while True:
            order = np.argsort(-priorities * rng.lognormal(0, SETTINGS.priority_log_std, len(costs)))
            uncertain = order[: max(np.searchsorted(costs[order].cumsum(), SETTINGS.max_uncertain_cost), 1)]
            priorities[uncertain] *= SETTINGS.priority_decay
            order = np.argsort(costs * rng.lognormal(0, SETTINGS.cost_log_std, len(costs)))
            yield np.union1d(uncertain, order[costs[order].cumsum() < SETTINGS.max_weak_cost])

    def split_group(self, group: Vector, rng: np.random.Generator) -> list[Vector]:
        """Return two overlapping halves of `group`, whose changes identify the active quarter."""
        factors = rng.lognormal(0, SETTINGS.cost_log_std, len(group))
        ranked, ranks = group[np.argsort(-self.expected_costs[group] * factors)], np.arange(len(group))
        return [ranked[ranks // width % 2 == 0] for width in (1, 2) if width < len(group)]


def _compute_threshold(shares: Matrix, loss: float) -> float:
    """Return the share of the first variable that does not fit into `loss`, as a geometric mean of draws."""
    ordered = np.sort(shares, axis=1)
    indices = (ordered.cumsum(axis=1) < loss).sum(axis=1).clip(max=shares.shape[1] - 1)
    return float(np.exp(np.log(ordered[np.arange(len(shares)), indices].clip(loss / 1000, loss)).mean()))


def _find_unexpected_changes(output: OutputDataset, shares: Matrix, threshold: float) -> Vector:
    perturbations, bases = output.perturbations, output.perturbations.base_indices
    squares = ((perturbations.y - output.y_raw[bases]) / output.y_std) ** 2
    predicted = (perturbations.x - output.x[bases]) ** 2 @ np.quantile(shares, 0.25, axis=0)
    is_large = squares > SETTINGS.min_split_change * threshold
    return np.where(is_large & (squares > SETTINGS.min_split_ratio * predicted), squares / threshold, 0)
