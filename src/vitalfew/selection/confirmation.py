"""The test of a proposal against evidence that the surrogate was not fitted to."""

from dataclasses import dataclass, replace
from typing import ClassVar, Final, Literal

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from vitalfew.data.noise import bound_mean_square_difference
from vitalfew.problem.space import Space
from vitalfew.selection.confidence_bounds import (
    CONFIDENCE,
    MAX_BOUND_TO_TOLERANCE,
    compute_analysis_confidence,
    compute_upper_bound_factor,
    estimate_min_gamma_shape,
)
from vitalfew.selection.factor_fixing import Proposal
from vitalfew.selection.models import OutputModel
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import StoredRecord

MAX_CONFIRMATION_BUDGET = 40
MAX_REPLICATE_COUNT = 4

# The stored values of `Evidence.method`.
type EvidenceMethod = Literal["paired calls", "cross-validation", "failed calls", "outlying calls"]
PAIRED_METHOD: Final = "paired calls"
CROSS_VALIDATION_METHOD: Final = "cross-validation"
FAILURE_METHOD: Final = "failed calls"
OUTLIER_METHOD: Final = "outlying calls"


@dataclass(frozen=True)
class ConfirmationSettings:
    # Confirmation gets one of this many evaluations of the budget, and at least the minimum.
    budget_divisor: int = 10
    min_budget: int = 4
    # One replicate detects noise, and a few measure it.
    evaluations_per_replicate: int = 6
    # If noise gives the loss a standard error above this share of the tolerance, cross-validation measures
    # it, unless the loss exceeds the tolerance by this many such errors.
    max_noise_error: float = 0.25
    significant_loss_std: float = 3.0
    # An extreme residual has vanished if freezing leaves under this share of it.
    vanished_residual_share: float = 1 / 3


SETTINGS = ConfirmationSettings()


@dataclass(frozen=True)
class Evidence(StoredRecord):
    """The result of one output's test. Losses are shares of its variance."""

    method: EvidenceMethod
    sample_size: int
    loss: float
    standard_error: float
    is_rejected: bool
    # For paired evaluations: their RMS change in standard deviations, and as an index of variability.
    rms_change: float | None = None
    variability: float | None = None
    # The upper bound on the loss, where heavy tails make it exceed the t bound.
    adjusted_bound: float = 0.0

    SCHEMA: ClassVar = {
        "method": "method",
        "size": "sample_size",
        "loss": "loss",
        "standard_error": "standard_error",
        "contradicts": "is_rejected",
        "change": "rms_change",
        "variability": "variability",
        "most": "adjusted_bound",
    }

    @property
    def upper_bound(self) -> float:
        return max(_compute_t_bound(self.loss, self.standard_error, self.sample_size), self.adjusted_bound)


def compute_confirmation_budget(budget: int) -> int:
    """Return how many evaluations of a screening's `budget` are reserved for confirmation."""
    return int(np.clip(budget // SETTINGS.budget_divisor, SETTINGS.min_budget, MAX_CONFIRMATION_BUDGET))


def select_base_rows(
    proposal: Proposal, space: Space, usable_rows: pd.Index, budget: int, *, is_deterministic: bool = False
) -> tuple[list[int], list[int]]:
    """Return the `usable_rows` that pairs start from, and those that are replicated, `budget` in all.

    Up to half of the pairs start from outliers, to show whether the frozen variables caused them. One
    replicate suffices if an earlier one showed that the simulator `is_deterministic`.
    """
    if proposal.inconclusive_reasons or not proposal.frozen.keys() & set(space.varying.names):
        return [], []
    outliers = [row for row in proposal.outlier_rows if row in usable_rows][: (budget - 1) // 2]
    rows = [*outliers, *usable_rows.drop(outliers).tolist()][:budget]
    if len(rows) < SETTINGS.min_budget:
        return rows, []
    max_count = 1 if is_deterministic else MAX_REPLICATE_COUNT
    replicate_count = int(np.clip(len(rows) // SETTINGS.evaluations_per_replicate, 1, max_count))
    return rows[:-replicate_count], rows[len(outliers) :][:replicate_count]


def compute_paired_evidence(
    proposal: Proposal,
    models: list[OutputModel],
    before: pd.DataFrame,
    after: pd.DataFrame,
    pair_count: int,
    tolerance: float,
    analysis_count: int = 1,
    planned_pair_count: int = 0,
) -> dict[str, Evidence]:
    """Test `proposal` with paired evaluations.

    Parameters
    ----------
    proposal : Proposal
    models : list of OutputModel
    before, after : DataFrame
        The base points and their counterparts: `pair_count` pairs, and then the replicates. Outputs are on
        their scored scales.
    pair_count : int
    tolerance : float
        The variance loss tolerance.
    analysis_count : int
        The number of analyses that share the error rate.
    planned_pair_count : int
        If it is more than `pair_count`, the bounds are those that this many similar pairs would give.

    Returns
    -------
    dict of str to Evidence
        For each output in `proposal.loss`.
    """
    evidence = {}
    is_outlier = before.index[:pair_count].isin(proposal.outlier_rows)
    for model in _select_models(proposal, models):
        freezing_model = model.get_freezing_model(is_testable=True)
        frozen_points = model.freeze_inputs(model.base_points, proposal.frozen)
        starts, ends = (
            model.encode_points(before.iloc[:pair_count]),
            model.encode_points(after.iloc[:pair_count]),
        )
        predicted_losses = (_predict_changes(freezing_model, model.base_points, frozen_points) ** 2).mean(
            axis=0
        )
        predicted_changes = _predict_changes(freezing_model, starts, ends)
        extreme_residuals = model.get_extreme_residuals(before.index[:pair_count])
        for index, name in enumerate(model.outputs):
            if name not in proposal.loss:
                continue
            changes = (after[name].to_numpy() - before[name].to_numpy()) / model.output_stds[index]
            test = _PairedTest(
                observed=changes[:pair_count],
                predicted=predicted_changes[:, index],
                is_outlier=is_outlier,
                extreme_residuals=extreme_residuals[:, index],
                predicted_loss=predicted_losses[index],
                training_row_count=len(model.first_component.y_raw),
                output_range=np.ptp(model.output_group.values[:, index]) / model.output_stds[index],
                tolerance=tolerance,
                confidence=compute_analysis_confidence(analysis_count),
                planned_pair_count=planned_pair_count,
            )
            # The noise cannot exceed what the surrogate leaves unexplained.
            noise_bound = bound_mean_square_difference(changes[pair_count:], CONFIDENCE)
            result = test.compute_evidence(float(min(noise_bound, 2 * model.unexplained_variance[index])))
            evidence[name] = result or compute_held_out_evidence(proposal, [model], tolerance)[name]
    return evidence


def compute_held_out_evidence(
    proposal: Proposal, models: list[OutputModel], tolerance: float
) -> dict[str, Evidence]:
    """Test `proposal` with no evaluation, by the rise in held-out error without the frozen variables."""
    evidence = {}
    for model in _select_models(proposal, models):
        increases = model.compute_squared_errors(proposal.frozen) - model.compute_squared_errors()
        row_count = len(increases)
        losses, errors = increases.mean(axis=0).clip(0), increases.std(axis=0) / np.sqrt(row_count)
        for name, loss, error in zip(model.outputs, losses.tolist(), errors.tolist(), strict=True):
            if name in proposal.loss:
                is_rejected = _exceeds_tolerance(loss, _compute_t_bound(loss, error, row_count), tolerance)
                evidence[name] = Evidence(CROSS_VALIDATION_METHOD, row_count, loss, error, is_rejected)
    return evidence


@dataclass(frozen=True)
class _PairedTest:
    """One output's paired changes, in its standard deviations."""

    # By pair.
    observed: Vector
    predicted: Vector
    # Whether the pair starts from an outlier, and that outlier's residual if it is extreme.
    is_outlier: Vector
    extreme_residuals: Vector
    # The surrogate's loss over the whole input distribution.
    predicted_loss: float
    training_row_count: int
    output_range: float
    tolerance: float
    confidence: float
    planned_pair_count: int

    def compute_evidence(self, noise: float) -> Evidence | None:
        """Estimate the loss, given the mean squared change `noise` that noise alone causes.

        Return None if the noise masks a loss as large as the tolerance, and the pairs show no larger one.
        """
        is_finite, tolerance = np.isfinite(self.observed), self.tolerance
        count, is_regular = int(is_finite.sum()), is_finite & ~self.is_outlier
        if 2 * count <= len(is_finite) or not is_regular.any() or not is_finite[self.is_outlier].all():
            return Evidence(FAILURE_METHOD, count, 0.0, 0.0, is_rejected=True)
        # The surrogate is a control variate, so a few pairs only have to measure its error.
        corrections = self.observed**2 - self.predicted**2 - noise
        # An outlier represents one training row, and the other pairs represent all the rest.
        outlier_correction = corrections[self.is_outlier].sum() / self.training_row_count
        loss = max(0.0, float(self.predicted_loss + corrections[is_regular].mean() + outlier_correction))
        noise_error = noise * np.sqrt(2 / is_regular.sum())
        is_masked = (
            noise_error > SETTINGS.max_noise_error * tolerance
            and loss <= tolerance + SETTINGS.significant_loss_std * noise_error
        )
        if is_masked and not self._has_outlier_vanished:
            # It suffices that the pairs pass with their noise counted as loss.
            conservative = self.compute_evidence(0.0)
            return conservative if conservative and not conservative.is_rejected else None

        sample_size = int(is_regular.sum()) + max(self.planned_pair_count - len(is_finite), 0)
        error = float(corrections[is_regular].std() / np.sqrt(max(sample_size - 1, 1)))
        mean_square = (self.observed[is_regular] ** 2).mean()
        rms_change = float(np.sqrt(mean_square))
        variability = 100 * rms_change / self.output_range
        evidence = Evidence(OUTLIER_METHOD, count, loss, error, True, rms_change, variability)
        if self._has_outlier_vanished and loss <= tolerance:
            return evidence
        # A few pairs seldom reveal the heavy tail of the prediction errors, so their t bound is too small.
        squared_errors = (self.observed - self.predicted)[is_regular] ** 2
        unpredicted_loss = min(max(squared_errors.mean() - noise, 0), max(mean_square - noise, 0))
        shape = estimate_min_gamma_shape(squared_errors)
        factor = compute_upper_bound_factor(sample_size, self.confidence, shape)
        t_bound = _compute_t_bound(loss, error, max(count, sample_size), self.confidence)
        bound = float(max(loss + (factor - 1) * unpredicted_loss, t_bound))
        is_rejected = _exceeds_tolerance(loss, bound, tolerance)
        return replace(evidence, method=PAIRED_METHOD, is_rejected=is_rejected, adjusted_bound=bound)

    @property
    def _has_outlier_vanished(self) -> bool:
        """If so, the frozen variables cause it, and a point on a peak's flank cannot bound its size."""
        changes: Matrix = np.array([self.observed, self.observed - self.predicted])
        limits = SETTINGS.vanished_residual_share * abs(self.extreme_residuals)
        return bool((abs(changes + self.extreme_residuals) < limits).any())


def _select_models(proposal: Proposal, models: list[OutputModel]) -> list[OutputModel]:
    return [model for model in models if set(model.outputs) & set(proposal.loss)]


def _predict_changes(model: OutputModel, starts: Matrix, ends: Matrix) -> Matrix:
    return (model.predict(ends) - model.predict(starts)) / model.output_stds


def _compute_t_bound(loss: float, error: float, sample_size: int, confidence: float = CONFIDENCE) -> float:
    return float(loss + stdtrit(max(sample_size - 1, 1), confidence) * error)


def _exceeds_tolerance(loss: float, upper_bound: float, tolerance: float) -> bool:
    return loss > tolerance or upper_bound > MAX_BOUND_TO_TOLERANCE * tolerance
