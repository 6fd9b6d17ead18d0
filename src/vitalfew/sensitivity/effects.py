"""Total, main and Shapley effects of surrogates, for dependent inputs and for outputs that share components.

The integrals are those of `surrogates.sobol`, on the points of a `ConditionalSampler`. Arrays of effects have
shape (functions, outputs, groups). The first function is the posterior mean, and the others are its draws.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from vitalfew.sensitivity.conditional_sampler import ConditionalSampler
from vitalfew.sensitivity.constrained_inputs import compute_sparsest_shares
from vitalfew.sensitivity.dependence import DependentSet, find_dependent_sets
from vitalfew.sensitivity.fitting import FittedOutput, FittedOutputGroup
from vitalfew.sensitivity.technique import Estimate
from vitalfew.surrogates.sobol import SobolIntegrator, build_pick_freeze_function
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.parallel import limit_blas_threads
from vitalfew.utils.sets import merge_overlapping_sets


@dataclass(frozen=True)
class EffectSettings:
    # The functions that are drawn from each surrogate's posterior.
    draw_count: int = 40
    # The predictions of one surrogate over all groups, which set the number of points.
    prediction_budget: int = 2**14
    min_points: int = 2**9
    max_points: int = 2**12
    # Shapley effects get this many times the points, to offset the noise of their random orders.
    shapley_point_factor: int = 2
    shapley_order_count: int = 64
    # Shapley effects change with even a weak dependence: by 0.01 where inputs share this much variance.
    shapley_min_shared_variance: float = 0.02
    # The points at which gradients are computed to split an effect under an equality constraint.
    gradient_point_count: int = 128
    # The rows distinguish a member from the rest of its set if its own effect would reach this chi-squared,
    min_chi_squared: float = 6
    # or if it keeps this fraction of its variance given the others.
    min_conditional_variance: float = 0.5
    # Alternative scores for independent inputs are retained for dependent ones if they differ by more.
    min_alternative_range: float = 0.1


SETTINGS = EffectSettings()


class DependentEffects:
    """The effects of the groups of inputs on each output of `output_group`.

    Parameters
    ----------
    output_group : FittedOutputGroup
    dependent_sets : list of DependentSet
        May be empty.
    with_std : bool
        Whether to compute the effects of posterior draws too.
    point_factor : int
        Multiplies the number of integration points.
    """

    def __init__(
        self,
        output_group: FittedOutputGroup,
        dependent_sets: list[DependentSet],
        *,
        with_std: bool,
        point_factor: int = 1,
    ) -> None:
        self._components = output_group.components
        self._dataset = output_group.components[0]
        self._groups = self._dataset.groups
        self._draw_count = SETTINGS.draw_count if with_std else 0
        self._blocks = merge_overlapping_sets([dependent.columns for dependent in dependent_sets])
        self._exact_sets = [dependent.columns for dependent in dependent_sets if dependent.is_exact]
        self._rng = np.random.default_rng([self._dataset.seed, 1])

        point_count = 2 ** int(np.log2(SETTINGS.prediction_budget / (len(self._groups) + 1)))
        point_count = point_factor * int(np.clip(point_count, SETTINGS.min_points, SETTINGS.max_points))
        self._sampler = ConditionalSampler(self._dataset, self._blocks, point_count)
        self._sampler.draw_bootstrap_weights(self._draw_count, self._rng)
        # Indices are ratios, so components and outputs are scaled to keep their squares in range.
        self._scales = np.array([component.y_std for component in self._components])
        loadings = output_group.loadings * self._scales[:, None]
        self._loadings = loadings / abs(loadings).max(axis=0)

    def compute_total_effects(self, unexplained: Vector) -> Matrix:
        """Return total effects, with the joint effect of each dependent cluster split among its groups.

        `unexplained` is the fraction of each output's variance that its surrogate misses.
        """
        inseparable_sets = self._merge_groups(self._exact_sets)
        members_by_cluster = {
            cluster: [member for member in inseparable_sets if member[0] in cluster]
            for cluster in self._merge_groups(self._blocks)
        }
        group_sets = []
        for cluster, members in members_by_cluster.items():
            group_sets += [cluster, *members] if len(members) > 1 else [cluster]
        totals = self._build_integrator().integrate_total(list(map(self._get_columns, group_sets))).indices
        total_by_set = dict(zip(group_sets, np.moveaxis(totals, -1, 0), strict=True))

        effects = np.empty((*totals.shape[:2], len(self._groups)))
        for cluster, members in members_by_cluster.items():
            member_effects = np.stack([total_by_set[member] for member in members], axis=-1)
            if len(members) > 1:
                member_effects = self._split_effect(
                    total_by_set[cluster], members, member_effects, unexplained
                )
            for index, member in enumerate(members):
                effect = member_effects[..., [index]]
                effects[..., list(member)] = effect * self._draw_arbitrary_shares(len(member))[:, None]
                if len(member) > 1 and (shares := self._compute_constrained_shares(member)) is not None:
                    effects[0][:, list(member)] = effect[0] * shares
        return effects

    def compute_main_effects(self) -> Matrix:
        """Return the variance that each group explains, including through the inputs that depend on it."""
        return self._build_integrator().integrate_main(self._groups).indices

    def compute_shapley_effects(self) -> Matrix:
        group_count, forward_count = len(self._groups), SETTINGS.shapley_order_count // 2
        # Each order is rotated and reversed, so that every group takes every position equally often.
        shifts = np.linspace(0, group_count, min(group_count, forward_count), endpoint=False).astype(int)
        permutations = [self._rng.permutation(group_count) for _ in range(forward_count // len(shifts))]
        orders = [
            np.roll(permutation, shift)[::direction]
            for permutation in permutations
            for shift in shifts
            for direction in (1, -1)
        ]
        variances = self._build_integrator().integrate_shapley(self._groups, orders).partial_variances
        # The effects sum to 1 by definition, and dividing by their sum cancels much of the sampling error.
        return variances / np.maximum(variances.sum(axis=-1, keepdims=True), 1e-300)

    def _build_integrator(self) -> SobolIntegrator:
        function = build_pick_freeze_function(self._evaluate_components)
        return SobolIntegrator(function, self._sampler, self._loadings)

    def _evaluate_components(self, x: Matrix) -> Matrix:
        """Return scaled values of shape (functions, components, points)."""
        values = np.empty((1 + self._draw_count, len(self._components), len(x)))
        for index, component in enumerate(self._components):
            values[0, index] = component.surrogate.predict(x)
            if self._draw_count:
                # The components share a seed, so their draws are shifted to make them independent.
                draws = component.surrogate.sample_posterior(x, self._draw_count)
                values[1:, index] = np.roll(draws, index, axis=0)
        return values / self._scales[:, None]

    def _get_columns(self, groups: Iterable[int]) -> list[int]:
        return [column for group in groups for column in self._groups[group]]

    def _merge_groups(self, column_sets: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Partition the indices of all groups, joining those that one of `column_sets` spans."""
        group_by_column = {column: index for index, group in enumerate(self._groups) for column in group}
        group_sets: list[tuple[int, ...]] = [(index,) for index in range(len(self._groups))]
        group_sets += [tuple(group_by_column[column] for column in columns) for columns in column_sets]
        return merge_overlapping_sets(group_sets)

    def _compute_constrained_shares(self, groups: tuple[int, ...]) -> Matrix | None:
        """Return shares of shape (outputs, groups), or None unless equality constraints couple `groups`."""
        columns = set(self._get_columns(groups))
        for constrained in self._dataset.constrained_inputs:
            if columns.intersection(constrained.equality_columns):
                break
        else:
            return None

        def predict(x: Matrix) -> Matrix:
            predictions = [component.surrogate.predict(x) for component in self._components]
            return np.column_stack(predictions) / self._scales @ self._loadings

        points = self._sampler.base[: SETTINGS.gradient_point_count]
        input_shares = np.zeros((self._loadings.shape[1], len(self._dataset.names)))
        input_shares[:, constrained.columns] = compute_sparsest_shares(constrained, predict, points)
        shares = np.column_stack([input_shares[:, self._groups[group]].sum(axis=1) for group in groups])
        return shares / shares.sum(axis=1, keepdims=True)

    def _split_effect(
        self,
        joint_effect: Matrix,
        members: list[tuple[int, ...]],
        unique_effects: Matrix,
        unexplained: Vector,
    ) -> Matrix:
        """Give each of `members` its unique effect, and split the rest of `joint_effect` by sensitivity.

        A member's sensitivity is its unique effect divided by its conditional variance. That is measured
        within the data, so a member that is only correlated with the true causes gets nothing.
        """
        conditional_variances = np.maximum(
            [self._sampler.get_conditional_variance(self._get_columns(member)) for member in members], 1e-9
        )
        sensitivities = unique_effects / conditional_variances + 1e-300
        shares = sensitivities / sensitivities.sum(axis=-1, keepdims=True)
        # Where noise hides the difference between members, the surrogate's choice among them is arbitrary.
        signal = len(self._dataset.x) * joint_effect[0][:, None] * conditional_variances
        chi_squared = signal / np.maximum(unexplained, 1e-12)[:, None]
        is_collinear = conditional_variances < SETTINGS.min_conditional_variance
        for output, is_hidden in enumerate((chi_squared < SETTINGS.min_chi_squared) & is_collinear):
            if is_hidden.sum() > 1:
                hidden_share = shares[:, output, is_hidden].sum(axis=-1, keepdims=True)
                shares[:, output, is_hidden] = hidden_share * self._draw_arbitrary_shares(
                    int(is_hidden.sum())
                )
        common_effect = np.maximum(joint_effect - unique_effects.sum(axis=-1), 0)
        return unique_effects + common_effect[..., None] * shares

    def _draw_arbitrary_shares(self, member_count: int) -> Matrix:
        """Return shares of shape (functions, members): equal for the mean, and all to one in each draw."""
        recipients = (np.arange(self._draw_count) + self._rng.integers(member_count)) % member_count
        return np.vstack([np.full(member_count, 1 / member_count), np.eye(member_count)[recipients]])


def adjust_for_dependence(dataset: FittedOutput, index: str, with_std: bool, estimate: Estimate) -> Estimate:
    """Recompute the indices of `estimate` if the inputs are dependent or `index` is "shapley"."""
    if index != "shapley" and not find_dependent_sets(dataset):
        return estimate
    return estimate_group_effects(FittedOutputGroup.from_dataset(dataset), index, with_std, [estimate])[0]


def estimate_group_effects(
    output_group: FittedOutputGroup, index: str, with_std: bool, templates: list[Estimate]
) -> list[Estimate]:
    """Return each output's estimate. Its entry in `templates` supplies all but the indices and draws."""
    dataset = output_group.components[0]
    dependent_sets = find_dependent_sets(dataset)
    point_factor = 1
    if index == "shapley":
        weak_sets = find_dependent_sets(dataset, SETTINGS.shapley_min_shared_variance)
        dependent_sets = list(dict.fromkeys(dependent_sets + weak_sets))
        point_factor = SETTINGS.shapley_point_factor
    with limit_blas_threads():
        calculator = DependentEffects(
            output_group, dependent_sets, with_std=with_std, point_factor=point_factor
        )
        if index == "total":
            effects = calculator.compute_total_effects(
                np.array([template.unexplained or 0.0 for template in templates])
            )
        elif index == "shapley":
            effects = calculator.compute_shapley_effects()
        else:
            effects = calculator.compute_main_effects()

    dependent_columns = [column for dependent in dependent_sets for column in dependent.columns]
    is_dependent = dataset.find_groups_containing(dependent_columns)
    estimates = []
    for output, template in enumerate(templates):
        # An interaction is measured on combinations of values that dependent inputs never take.
        interactions = {
            pair: share for pair, share in template.interactions.items() if not is_dependent[list(pair)].any()
        }
        # A large ambiguity remains, although it was measured for independent inputs.
        alternatives = template.alternative_scores
        if alternatives and not np.ptp(alternatives, axis=0).max() > SETTINGS.min_alternative_range:
            alternatives = ()
        estimates.append(
            replace(
                template,
                indices=effects[0, output],
                draws=effects[1:, output] if with_std else None,
                interactions=interactions,
                alternative_scores=alternatives,
            )
        )
    return estimates
