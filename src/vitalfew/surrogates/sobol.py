"""Variance-based sensitivity indices by pick-freeze integration.

Let x and z be independent points, V the variance of f, and xᵘ the point x with the inputs u resampled.

    total        T(u) V  = E[(f(xᵘ) - f(x))²] / 2                              Jansen (1999)
    main         S(u) V  = E[(f(x) - E f) (f(x with all but u from z) - f(z))]  Saltelli and others (2010)
    interaction  Υ(u, v) V = E[(f(x) - f(xᵘ) - f(xᵛ) + f(xᵘᵛ))²] / 4            Liu and Owen (2006)
    Shapley      φᵢ = E[T(u ∪ {i}) - T(u)], with u the groups before i in a random order   Goda (2021)

`SobolIntegrator` evaluates these on the points of a `PickFreezeSampler`, which determines the joint
distribution of the inputs. `integrate_sobol_indices` runs it on blocks of independent inputs until the
indices of a surrogate converge.

Jansen, M. J. W. (1999). Analysis of variance designs for model output. Computer Physics Communications 117,
    35-43.
Saltelli, A. and others (2010). Variance based sensitivity analysis of model output. Computer Physics
    Communications 181, 259-270.
Liu, R. and Owen, A. B. (2006). Estimating mean dimensionality of analysis of variance decompositions. Journal
    of the American Statistical Association 101.
Goda, T. (2021). A simple algorithm for global sensitivity analysis with Shapley effects. Reliability
    Engineering & System Safety 213, 107702.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, combinations, islice, pairwise, repeat
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from vitalfew.surrogates.marginal import Marginal, unit_to_inputs
from vitalfew.utils.arrays import Groups, Matrix, Vector
from vitalfew.utils.parallel import map_parallel

ColumnSets = Sequence[Sequence[int]]
# Maps (base, other, column_sets) to an iterator: for each set, the values at `base` with those columns taken
# from `other`, with functions on the first axis and points on the last. It may reuse work between the sets.
PickFreezeFunction = Callable[[Matrix, Matrix, ColumnSets], Iterator[Matrix]]
# Multiplies two arrays of values, and may average the products over the points.
Product = Callable[[Matrix, Matrix], Matrix]

# The antithetic pairs of functions that are drawn from a surrogate's posterior.
ANTITHETIC_PAIR_COUNT = 16


@dataclass(frozen=True)
class SobolSettings:
    # The points of one block. A Sobol' sequence is balanced at powers of two.
    block_size: int = 2**9
    max_points: int = 2**14
    # The column sets that are stacked into one call of a function without a pick-freeze shortcut.
    sets_per_call: int = 32
    # Integration stops once the summed error of the indices is below this,
    absolute_tolerance: float = 4e-4
    # or below this fraction of their summed posterior standard deviation.
    relative_tolerance: float = 0.25
    # A group with a smaller index on the first block is not refined.
    min_refined_index: float = 1e-4
    # Above this kurtosis a few points hold the variance, and importance sampling is used.
    max_kurtosis: float = 10.0
    # The blocks of candidates from which one block is then resampled.
    candidate_block_count: int = 8
    # The number of draws in an `IndexPosterior`.
    index_draw_count: int = 400
    # Interactions are computed among this many groups with the largest indices.
    interacting_group_count: int = 6


SETTINGS = SobolSettings()


def estimate_total_variance(differences: Matrix, product: Product = np.multiply) -> Matrix:
    """Return Jansen's estimator of T(u) V from the `differences` f(xᵘ) - f(x).

    The default `product` gives one term for each pair of points, and the estimate is their mean.
    """
    return product(differences, differences) / 2


def estimate_main_variance(centered: Matrix, differences: Matrix, product: Product = np.multiply) -> Matrix:
    """Return Saltelli's estimator of S(u) V. The default `product` gives one term for each pair of points.

    `centered` is f(x) - E f, and `differences` is the change of f(z) when z takes the inputs u from x.
    """
    return product(centered, differences)


def compute_mean_product(
    first: Matrix, second: Matrix, weights: Matrix, loadings: Matrix | None = None
) -> Matrix:
    """Return the weighted sum over points of `first * second`, for each function and output.

    Parameters
    ----------
    first, second : ndarray of shape (functions, points), or (functions, components, points) with `loadings`
    weights : ndarray of shape (points,) or (functions, points)
    loadings : ndarray of shape (components, outputs), optional
        Each output is this linear combination of the components. The outputs' values are never formed, so
        the cost barely depends on their number.

    Returns
    -------
    ndarray of shape (functions,), or (functions, outputs) with `loadings`
    """
    if loadings is None:
        return (first * second * weights).sum(axis=-1)
    products = (first * weights[..., None, :]) @ second.transpose(0, 2, 1)
    return ((products @ loadings) * loadings).sum(axis=1)


def build_pick_freeze_function(function: Callable[[Matrix], Matrix]) -> PickFreezeFunction:
    """Adapt `function`, which maps an array (points, inputs) to values with points on the last axis."""

    def evaluate(base: Matrix, other: Matrix, column_sets: ColumnSets) -> Iterator[Matrix]:
        columns = np.arange(base.shape[1])
        for start in range(0, len(column_sets), SETTINGS.sets_per_call):
            batch = column_sets[start : start + SETTINGS.sets_per_call]
            points = np.vstack([np.where(np.isin(columns, column_set), other, base) for column_set in batch])
            yield from np.split(np.atleast_2d(function(points)), len(batch), axis=-1)

    return evaluate


def evaluate_points(function: PickFreezeFunction, points: Matrix) -> Matrix:
    """Return the values of `function` at `points`, with no column resampled."""
    return next(function(points, points, [()]))


class MainEffectValues(NamedTuple):
    """A function's values for Saltelli's estimator."""

    # At the sampler's base points, which are either x or z.
    base: Matrix
    # At x and at z.
    frozen: Matrix
    independent: Matrix
    # For each column set: at points that share those columns with x, and the rest with z.
    hybrids: Iterator[Matrix]


class PickFreezeSampler(ABC):
    """Pairs of points from the inputs' joint distribution, and a rule for resampling some of the inputs."""

    # Two independent samples, each of shape (points, inputs).
    base: Matrix
    other: Matrix

    @abstractmethod
    def resample_columns(self, columns: Sequence[int], rows: slice = slice(None)) -> Matrix:
        """Return `base[rows]` with `columns` drawn again, conditional on the other columns."""

    def compute_weights(self, column_sets: ColumnSets) -> Iterator[Matrix]:
        """Yield, for each of `column_sets`, the quadrature weights of the base points and their resamples."""
        return repeat(np.full(len(self.base), 1 / len(self.base)), len(column_sets))

    def evaluate_resampled(self, function: PickFreezeFunction, column_sets: ColumnSets) -> Iterator[Matrix]:
        """Yield, for each of `column_sets`, the values of `function` with those columns resampled."""
        for columns in column_sets:
            yield evaluate_points(function, self.resample_columns(columns))

    def evaluate_frozen(self, function: PickFreezeFunction, column_sets: ColumnSets) -> MainEffectValues:
        """Evaluate `function` with all columns resampled except each of `column_sets`."""
        all_columns = set(range(self.base.shape[1]))
        complements = [sorted(all_columns.difference(columns)) for columns in column_sets]
        base, other = evaluate_points(function, self.base), evaluate_points(function, self.other)
        return MainEffectValues(base, base, other, self.evaluate_resampled(function, complements))


@dataclass(frozen=True, eq=False)
class IndependentSampler(PickFreezeSampler):
    """Independent inputs. Resampling copies columns from `other`, so a function's shortcut applies."""

    base: Matrix
    other: Matrix
    # For importance sampling: the density from which `base` was drawn, divided by the inputs' density.
    density_ratio: PickFreezeFunction | None = None

    def resample_columns(self, columns: Sequence[int], rows: slice = slice(None)) -> Matrix:
        return np.where(np.isin(np.arange(self.base.shape[1]), columns), self.other[rows], self.base[rows])

    def compute_weights(self, column_sets: ColumnSets) -> Iterator[Matrix]:
        if self.density_ratio is None:
            return super().compute_weights(column_sets)
        # Either point of a pair could have been the sampled one, so the pair has their mean density.
        ratios = self.density_ratio(self.base, self.other, [(), *column_sets])
        base_ratio = next(ratios)
        return (2 / (base_ratio + ratio) / len(self.base) for ratio in ratios)

    def evaluate_resampled(self, function: PickFreezeFunction, column_sets: ColumnSets) -> Iterator[Matrix]:
        return function(self.base, self.other, column_sets)

    def evaluate_frozen(self, function: PickFreezeFunction, column_sets: ColumnSets) -> MainEffectValues:
        # With `other` as x, each hybrid differs from `base` in few columns, which is what shortcuts need.
        values = function(self.base, self.other, [(), range(self.base.shape[1]), *column_sets])
        base, other = next(values), next(values)
        return MainEffectValues(base, other, base, values)


class Moments(NamedTuple):
    """The moments of some functions. `variance` has shape (functions,), or (functions, outputs)."""

    # Of each function, or of each of its components.
    mean: Matrix
    variance: Matrix
    # With one more axis than `variance`, for the column sets.
    partial_variances: Matrix

    @property
    def indices(self) -> Matrix:
        """The partial variances as fractions of the variance, and 0 for a constant function."""
        return self.partial_variances / np.where(self.variance > 0, self.variance, np.inf)[..., None]


@dataclass(frozen=True, eq=False)
class SobolIntegrator:
    """Integrate the partial variances of `function` on the points of `sampler`.

    `function` gives values of shape (functions, points). With `loadings`, of shape (components, outputs), it
    gives values of shape (functions, components, points), and one pass serves every output.
    """

    function: PickFreezeFunction
    sampler: PickFreezeSampler
    loadings: Matrix | None = None

    def integrate_total(self, column_sets: ColumnSets) -> Moments:
        """Return the moments with T(u) V for each u in `column_sets`."""
        values = self.sampler.evaluate_resampled(self.function, [(), *column_sets])
        weights = self.sampler.compute_weights([(), *column_sets])
        base = next(values)
        moments = self._start_moments(base, next(weights), len(column_sets))
        for index, (resampled, pair_weights) in enumerate(zip(values, weights, strict=True)):
            product = self._build_product(pair_weights)
            moments.partial_variances[..., index] = estimate_total_variance(resampled - base, product)
        return moments

    def integrate_main(self, column_sets: ColumnSets) -> Moments:
        """Return the moments with S(u) V for each u in `column_sets`."""
        values = self.sampler.evaluate_frozen(self.function, column_sets)
        weights = next(self.sampler.compute_weights([()]))
        moments, product = (
            self._start_moments(values.base, weights, len(column_sets)),
            self._build_product(weights),
        )
        centered = values.frozen - self._compute_mean(values.frozen, weights)[..., None]
        for index, hybrid in enumerate(values.hybrids):
            differences = hybrid - values.independent
            moments.partial_variances[..., index] = estimate_main_variance(centered, differences, product)
        return moments

    def integrate_interactions(self, groups: Groups, pairs: Sequence[tuple[int, int]]) -> Moments:
        """Return the moments with Υ V for each of `pairs`: the variance of all effects with both groups."""
        members = sorted(set(chain.from_iterable(pairs)))
        column_sets = [groups[member] for member in members]
        column_sets += [groups[first] + groups[second] for first, second in pairs]
        values = self.sampler.evaluate_resampled(self.function, [(), *column_sets])
        weights = next(self.sampler.compute_weights([()]))
        base = next(values)
        moments, product = self._start_moments(base, weights, len(pairs)), self._build_product(weights)
        singles = {member: next(values) for member in members}
        for index, ((first, second), both) in enumerate(zip(pairs, values, strict=True)):
            differences = base - singles[first] - singles[second] + both
            moments.partial_variances[..., index] = estimate_total_variance(differences, product) / 2
        return moments

    def integrate_shapley(self, groups: Groups, orders: Sequence[Vector]) -> Moments:
        """Return the moments with φᵢ V for each of `groups`.

        The points are split evenly among `orders`, which are permutations of the groups. Each batch resamples
        the groups one after another in its order, and credits each group with the increase in T.
        """
        base = evaluate_points(self.function, self.sampler.base)
        weights = next(self.sampler.compute_weights([()]))
        moments, product = self._start_moments(base, weights, len(groups)), self._build_product(weights)
        edges = np.linspace(0, len(self.sampler.base), len(orders) + 1).astype(int)
        batches = [(order, slice(*ends)) for order, ends in zip(orders, pairwise(edges), strict=True)]
        # By group: the differences from `base` just before and just after that group is resampled.
        before, after = np.zeros((2, len(groups), *base.shape), np.float32)
        differences = np.zeros_like(base)
        for step in range(len(groups)):
            points = [
                self.sampler.resample_columns(
                    [column for group in order[: step + 1] for column in groups[group]], rows
                )
                for order, rows in batches
            ]
            previous, differences = differences, evaluate_points(self.function, np.vstack(points)) - base
            for order, rows in batches:
                before[order[step], ..., rows] = previous[..., rows]
                after[order[step], ..., rows] = differences[..., rows]
        for group in range(len(groups)):
            # The increase in Jansen's estimator, factored as a² - b² = (a - b)(a + b) to avoid cancellation.
            increase = product(after[group] - before[group], after[group] + before[group]) / 2
            moments.partial_variances[..., group] = increase
        return moments

    def _build_product(self, weights: Matrix) -> Product:
        return partial(compute_mean_product, weights=weights, loadings=self.loadings)

    def _compute_mean(self, values: Matrix, weights: Matrix) -> Matrix:
        if self.loadings is not None:
            weights = weights[..., None, :]
        return (values * weights).sum(axis=-1) / weights.sum(axis=-1)

    def _start_moments(self, base: Matrix, weights: Matrix, set_count: int) -> Moments:
        """Return the mean and variance of the values `base`, with partial variances still to be filled in."""
        mean = self._compute_mean(base, weights)
        centered = base - mean[..., None]
        variance = compute_mean_product(centered, centered, weights, self.loadings)
        return Moments(mean, variance, np.empty((*variance.shape, set_count)))


def is_heavy_tailed(values: Vector) -> bool:
    """Return whether the kurtosis of `values` is so high that a few of them hold their variance."""
    squares = np.square(values - values.mean())
    return bool(np.square(squares / (squares.mean() or 1)).mean() > SETTINGS.max_kurtosis)


def resample_systematically(density: Vector, count: int) -> Vector:
    """Return `count` indices drawn in proportion to `density`, by systematic resampling."""
    # The points are sorted first, because every k-th point of a Sobol' sequence lies in one corner.
    order = np.argsort(density, kind="stable")
    return order[np.searchsorted(density[order].cumsum(), (np.arange(count) + 0.5) / count * density.sum())]


class Integrand(NamedTuple):
    """One model of a mixture."""

    weight: float
    # The posterior mean, and functions drawn from the posterior.
    mean: PickFreezeFunction
    draws: PickFreezeFunction
    # A rough relevance of each input, of shape (inputs,), which orders the axes of the Sobol' sequence.
    importance: Vector
    # The points at which `mean` may be evaluated for each group.
    max_points: float


class IndexPosterior(NamedTuple):
    # Of shapes (groups,) and (draws, groups).
    indices: Vector
    draws: Matrix
    # By pair of groups, the fraction of the variance in the effects that involve both.
    interactions: dict[tuple[int, int], float]


def integrate_sobol_indices(
    integrands: Sequence[Integrand],
    marginals: Sequence[Marginal],
    groups: Groups,
    *,
    main: bool,
    seed: int,
    row_count: int,
) -> IndexPosterior:
    """Compute the posterior of the Sobol' indices of a mixture of models, for independent inputs.

    Parameters
    ----------
    integrands : sequence of Integrand
        Their weights sum to 1. The interactions are those of the first.
    marginals : sequence of Marginal
    groups : tuple of tuple of int
        The columns of each group that gets an index.
    main : bool
        Whether to compute main indices in place of total ones.
    seed : int
    row_count : int
        The models' training rows, which decide whether the integrands run in parallel.

    Returns
    -------
    IndexPosterior
        Its draws include the integration error.
    """

    def integrate_model(integrand: Integrand) -> tuple[Matrix, Vector]:
        samplers = _generate_samplers(marginals, seed, integrand.importance)
        if not main:
            samplers = _apply_importance_sampling(integrand.mean, samplers)
        return _integrate_adaptively(integrand, samplers, groups, main)

    results = map_parallel(integrate_model, integrands, row_count)
    weights = [integrand.weight for integrand in integrands]
    indices = np.average([draws.mean(axis=0) for draws, _ in results], axis=0, weights=weights)
    counts = np.diff(np.round(SETTINGS.index_draw_count * np.cumsum([0, *weights]))).astype(int)
    rng = np.random.default_rng([seed, 1])
    mixture_draws = [
        np.resize(draws, (count, len(groups))) + errors * rng.normal(size=(count, len(groups)))
        for (draws, errors), count in zip(results, counts, strict=True)
    ]

    leading = np.argsort(-indices, kind="stable")[: SETTINGS.interacting_group_count].tolist()
    pairs = list(combinations(sorted(leading), 2))
    sampler = next(_generate_samplers(marginals, seed, integrands[0].importance))
    moments = SobolIntegrator(integrands[0].mean, sampler).integrate_interactions(groups, pairs)
    interactions = dict(zip(pairs, moments.indices[0].tolist(), strict=True))
    return IndexPosterior(indices, np.maximum(np.vstack(mixture_draws), 0), interactions)


def _generate_samplers(
    marginals: Sequence[Marginal], seed: int, importance: Vector
) -> Iterator[IndependentSampler]:
    """Yield blocks of a Sobol' sequence, whose most uniform axes go to the most important inputs."""
    sequence = qmc.Sobol(2 * len(marginals), rng=seed)
    axes = 2 * np.argsort(np.argsort(-importance, kind="stable"))
    while True:
        unit = sequence.random(SETTINGS.block_size)
        base, other = unit_to_inputs(marginals, unit[:, axes]), unit_to_inputs(marginals, unit[:, axes + 1])
        yield IndependentSampler(base, other)


def _apply_importance_sampling(
    function: PickFreezeFunction, samplers: Iterator[IndependentSampler]
) -> Iterator[IndependentSampler]:
    """Yield `samplers`, or if `function` is heavy-tailed, blocks resampled at a density of 1 + z-score²."""
    first = next(samplers)
    if not is_heavy_tailed(evaluate_points(function, first.base)[0]):
        yield first
        yield from samplers
        return
    mean, std = 0.0, 0.0
    while True:
        candidates = np.vstack([sampler.base for sampler in islice(samplers, SETTINGS.candidate_block_count)])
        values = evaluate_points(function, candidates)[0]
        if not std:
            mean, std = values.mean(), values.std()
        density = 1 + np.square((values - mean) / std)
        base = candidates[resample_systematically(density, SETTINGS.block_size)]
        density_ratio = _build_density_ratio(function, mean, std, density.mean())
        yield IndependentSampler(base, next(samplers).other, density_ratio)


def _build_density_ratio(
    function: PickFreezeFunction, mean: float, std: float, normalizer: float
) -> PickFreezeFunction:
    def evaluate(base: Matrix, other: Matrix, column_sets: ColumnSets) -> Iterator[Matrix]:
        for values in function(base, other, column_sets):
            yield (1 + np.square((values - mean) / std)) / normalizer

    return evaluate


def _integrate_adaptively(
    integrand: Integrand, samplers: Iterator[IndependentSampler], groups: Groups, main: bool
) -> tuple[Matrix, Vector]:
    """Return the indices of each posterior draw, of shape (draws, groups), and their integration errors.

    The draws are expensive, so they are integrated on one block. The posterior mean is their control
    variate: it is integrated on a doubling number of blocks, and corrects the error of the first.
    """
    integrate_block = SobolIntegrator.integrate_main if main else SobolIntegrator.integrate_total
    first_sampler = next(samplers)
    draw_moments = integrate_block(SobolIntegrator(integrand.draws, first_sampler), groups)
    rough_indices = draw_moments.indices
    refined = np.flatnonzero(abs(rough_indices).mean(axis=0) > SETTINGS.min_refined_index)
    refined_groups = [groups[index] for index in refined]
    posterior_std = rough_indices.std(axis=0).sum()
    tolerance = max(SETTINGS.absolute_tolerance, SETTINGS.relative_tolerance * posterior_std)
    max_points = min(integrand.max_points, SETTINGS.max_points)

    blocks = [integrate_block(SobolIntegrator(integrand.mean, first_sampler), refined_groups)]
    errors = np.zeros(len(groups))
    while True:
        new_blocks = [
            integrate_block(SobolIntegrator(integrand.mean, sampler), refined_groups)
            for sampler in islice(samplers, len(blocks))
        ]
        previous_error = errors.sum() or np.inf
        errors[refined] = abs(_pool_moments(blocks).indices - _pool_moments(new_blocks).indices)[0] / 2
        blocks += new_blocks
        # The previous error must be small too, since two halves can agree by chance.
        if (
            max(errors.sum(), previous_error / 3) < tolerance
            or len(blocks) * SETTINGS.block_size >= max_points
        ):
            break

    pooled, first = _pool_moments(blocks), blocks[0]
    draw_moments.variance[:] += pooled.variance - first.variance
    draw_moments.partial_variances[:, refined] += pooled.partial_variances - first.partial_variances
    return np.maximum(draw_moments.indices, 0), errors


def _pool_moments(blocks: Sequence[Moments]) -> Moments:
    """Combine the moments of equally large `blocks`, by the law of total variance."""
    means, variances, partial_variances = map(np.array, zip(*blocks, strict=True))
    return Moments(
        means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0), partial_variances.mean(axis=0)
    )
