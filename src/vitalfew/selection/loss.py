"""The variance loss of freezing according to the surrogates: E[(f - f_frozen)²] / var(f), for each output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, compress
from typing import Any

import numpy as np

from vitalfew.selection.models import BASE_POINT_COUNT, OutputModel
from vitalfew.selection.regions_of_interest import RegionsOfInterest
from vitalfew.sensitivity.coverage import build_uniform_marginals
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.sobol import compute_mean_product, is_heavy_tailed, resample_systematically
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class LossSettings:
    draw_count: int = 64
    # Ranking the variables needs far fewer points than bounding a joint loss does.
    ranking_point_count: int = 128
    # This bounds the memory of one prediction.
    max_points_per_batch: int = 4096
    # The middle quarter of a normal output has this share of its variance. A region's loss is relative to its
    # own variance over this, so it is stricter only where the local variance is unusually small.
    quarter_variance: float = 0.0333
    # The pool from which a heavy-tailed output's points are resampled.
    tail_pool_size: int = 2**14
    # Tuned. An optimizer's rows are clustered, so a surrogate may understate a loss elsewhere by this factor.
    extrapolation_factor: float = 10.0


SETTINGS = LossSettings()


@dataclass(frozen=True)
class Loss:
    """Each array has one entry per target. `low` and `high` are the ends of the 95% interval."""

    mean: Vector
    low: Vector
    high: Vector
    # The part of `mean` that comes from differences between posterior draws, which no prediction captures.
    unpredicted: Vector


class LossModel:
    """The loss of any set of frozen values, for each target: a relevant output over one input distribution.

    Parameters
    ----------
    models : sequence of OutputModel
    outputs : sequence of str
        The relevant outputs.
    regions : RegionsOfInterest, optional
        Adds targets near the best designs and the constraint boundaries.
    is_testable : bool
        Whether paired evaluations will test the result.

    Attributes
    ----------
    targets : list of str
        The output's name, followed by the description of any distribution other than the inputs' own.
    safety_factors : ndarray of shape (targets,)
        The factor by which each loss must stay under the tolerance.
    """

    def __init__(
        self,
        models: Sequence[OutputModel],
        outputs: Sequence[str],
        regions: RegionsOfInterest | None = None,
        *,
        is_testable: bool = False,
    ) -> None:
        self._samples = [
            sample for model in models for sample in _build_samples(model, regions, is_testable=is_testable)
        ]
        targets, target_outputs, safety_factors = list[str](), list[str](), list[float]()
        for sample in self._samples:
            for label in sample.labels:
                targets += [f"{name}{label}" for name in sample.model.outputs]
                target_outputs += sample.model.outputs
                safety_factors += [sample.safety_factor] * len(sample.model.outputs)
        self._is_relevant = np.isin(target_outputs, outputs)
        self.targets = list(compress(targets, self._is_relevant))
        self.safety_factors = np.array(safety_factors)[self._is_relevant]

    def compute_joint_loss(self, frozen: Mapping[str, Any]) -> Loss:
        return self._compute_losses([frozen], None)[0]

    def approximate_losses(self, frozen_sets: Sequence[Mapping[str, Any]]) -> list[Loss]:
        """Return the loss of each of `frozen_sets` from few points, which suffices to rank them."""
        point_count = SETTINGS.ranking_point_count
        batches = batched(frozen_sets, SETTINGS.max_points_per_batch // point_count, strict=False)
        return [loss for batch in batches for loss in self._compute_losses(batch, point_count)]

    def _compute_losses(
        self, frozen_sets: Sequence[Mapping[str, Any]], point_count: int | None
    ) -> list[Loss]:
        losses = np.concatenate(
            [sample.draw_losses(frozen_sets, point_count) for sample in self._samples], axis=-1
        )
        draws, predicted = losses[:, :-1, self._is_relevant], losses[:, -1, self._is_relevant]
        means, (lows, highs) = draws.mean(axis=1), np.quantile(draws, [0.025, 0.975], axis=1)
        return list(map(Loss, means, lows, highs, (means - predicted).clip(0), strict=True))


class _LossSample:
    """Posterior draws of one model at the weighted points `x`, which `regions` has masks of, by label."""

    def __init__(
        self,
        model: OutputModel,
        x: Matrix,
        weights: Vector,
        regions: Mapping[str, Vector],
        label: str = "",
        safety_factor: float = 1.0,
    ) -> None:
        self.model, self.labels, self.safety_factor = model, [label, *regions], safety_factor
        self._x = x
        # Of shape (labels, points).
        self._weights = weights * np.array([np.ones(len(x)), *regions.values()])
        self._draws = np.stack(model.sample_components(x, SETTINGS.draw_count), axis=-1)
        variances = []
        for region_weights in self._weights:
            means = region_weights @ self._draws / region_weights.sum()
            variances.append(_compute_mean_squares(model, self._draws - means[:, None], region_weights))
        total = variances[0]
        local = [np.minimum(variance / SETTINGS.quarter_variance, total) for variance in variances[1:]]
        self._variances = np.hstack([total, *local])

    @classmethod
    def from_marginals(
        cls, model: OutputModel, marginals: Sequence[Marginal], label: str, safety_factor: float = 1.0
    ) -> _LossSample:
        x = model.sample_marginals(marginals, BASE_POINT_COUNT)
        return cls(model, x, np.ones(len(x)), {}, label, safety_factor)

    def draw_losses(self, frozen_sets: Sequence[Mapping[str, Any]], point_count: int | None) -> list[Matrix]:
        """Return shape (draws + 1, targets) for each set. The last row is the loss of the mean change."""
        model = self.model
        x = np.vstack([model.freeze_inputs(self._x[:point_count], frozen) for frozen in frozen_sets])
        frozen_draws = np.stack(model.sample_components(x, SETTINGS.draw_count), axis=-1)
        variances, losses = np.vstack([self._variances, self._variances.mean(axis=0)]), []
        for draws in np.split(frozen_draws, len(frozen_sets), axis=1):
            changes = draws - self._draws[:, :point_count]
            changes = np.vstack([changes, changes.mean(axis=0, keepdims=True)])
            squares = [
                _compute_mean_squares(model, changes, weights[:point_count]) for weights in self._weights
            ]
            losses.append(np.hstack(squares) / variances)
        return losses


def _build_samples(
    model: OutputModel, regions: RegionsOfInterest | None, *, is_testable: bool
) -> list[_LossSample]:
    x, weights = model.base_points, np.ones(len(model.base_points))
    if is_heavy_tailed(_compute_z_scores(model, x)):
        x, weights = _sample_heavy_tail(model)
    masks = regions.find_regions(model, x, weights) if regions else {}
    model = model.get_freezing_model(is_testable=is_testable)
    samples, training = [_LossSample(model, x, weights, masks)], model.first_component
    if training.coverage.is_clustered:
        marginals, factor = (
            build_uniform_marginals(training.x, training.marginals),
            SETTINGS.extrapolation_factor,
        )
        samples.append(_LossSample.from_marginals(model, marginals, " over the whole ranges", factor))
    if tails := training.unsampled_tails:
        samples.append(
            _LossSample.from_marginals(model, tails.truncated_marginals, " within the calls' ranges")
        )
    return samples


def _compute_z_scores(model: OutputModel, x: Matrix) -> Vector:
    """Return, for each point, the signed z-score of the output that is farthest from its mean."""
    predicted = model.predict(x) / model.output_stds
    z_scores = predicted - predicted.mean(axis=0)
    return z_scores[np.arange(len(x)), abs(z_scores).argmax(axis=1)]


def _sample_heavy_tail(model: OutputModel) -> tuple[Matrix, Vector]:
    """Return importance-weighted points, half in the tail, so that no single point decides the loss."""
    pool = model.sample_inputs(SETTINGS.tail_pool_size)
    squares = _compute_z_scores(model, pool) ** 2
    density = 1 + squares / squares.mean()
    rng = np.random.default_rng(model.first_component.seed)
    indices = rng.permutation(resample_systematically(density, BASE_POINT_COUNT))
    return pool[indices], 1 / density[indices]


def _compute_mean_squares(model: OutputModel, changes: Matrix, weights: Vector) -> Matrix:
    """Return shape (draws, outputs) in variances, from `changes` of shape (draws, points, components)."""
    loadings = model.output_group.loadings / model.output_stds
    scales = abs(loadings).max(axis=1)
    scaled = (changes * scales).transpose(0, 2, 1)
    mean_squares = compute_mean_product(
        scaled, scaled, weights / (weights.sum() or 1), loadings / scales[:, None]
    )
    return np.maximum(mean_squares, 1e-300)
