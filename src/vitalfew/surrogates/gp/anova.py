"""The ANOVA GP: the search for its most probable hyperparameters, and the evidence for the result.

Each iteration treats the likelihood's gradient and curvature h in each log variance as a normal observation
of it, and steps towards the posterior mode under the hierarchical prior of `priors`. After MacKay, "Bayesian
interpolation", Neural Computation 4, 1992.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from vitalfew.surrogates.basis import FEATURE_GROUP_COUNT, Basis
from vitalfew.surrogates.gp.feature_model import MAX_TERM_ORDER, FeaturePosterior, Hyperparameters
from vitalfew.surrogates.gp.likelihood import update_log_variance
from vitalfew.surrogates.gp.priors import (
    LOG_VARIANCE_COUNT,
    LOG_VARIANCE_COVARIANCE,
    LOG_VARIANCE_PRECISION,
    MEAN_COVARIANCE,
    MEAN_PRECISION,
    AnovaPrior,
)
from vitalfew.surrogates.gp.product_pursuit import find_product_terms
from vitalfew.surrogates.gp.term_selection import select_terms
from vitalfew.surrogates.gp.transforms import compute_warp_limits, compute_warp_penalty
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class AnovaSettings:
    # The iterations of a complete fit.
    iteration_count: int = 50
    # The fraction of its Newton step that an iteration takes.
    learning_rate: float = 0.5
    # The iterations before momentum and step-size control start.
    warm_up_count: int = 4
    # The fraction of the previous step that is added where the direction is unchanged.
    momentum: float = 0.7
    # Added to the curvature, for where the rows carry no information.
    damping: float = 0.05
    # A larger decrease of the log marginal likelihood reduces the step size.
    max_likelihood_decrease: float = 2.0
    # The factor of the step size after such a decrease.
    step_decrease_factor: float = 0.6
    # The factor of the step size otherwise, up to its initial value.
    step_increase_factor: float = 1.15
    # The bounds of a log variance's change in one iteration.
    step_bounds: tuple[float, float] = (-3, 2)
    # The bounds of a log variance.
    log_variance_bounds: tuple[float, float] = (-45, 5)
    # The log noise variance that a fit starts from, unless the prior mean is larger.
    initial_log_noise: float = -3.0
    # The weight of the Occam factor's gradient in the main effects' step.
    occam_weight: float = 0.6
    # The most inputs in the kernel, whose cost is proportional to their number.
    max_interacting_inputs: int = 24
    # An input leaves the kernel once its variance there is under this share of the leave-one-out error.
    min_interaction_share: float = 1e-3
    # The iterations between two selections of the explicit terms.
    selection_interval: int = 8
    # The last iterations, in which the terms and the kernel's inputs are fixed.
    final_iteration_count: int = 8
    # The log evidence that a new selection of terms may lose.
    max_selection_loss: float = 5.0
    # The factor of the terms' penalties in early selections, while other components absorb their effect.
    early_penalty_factor: float = 0.7


SETTINGS = AnovaSettings()


class AnovaGradient(NamedTuple):
    """Derivatives of the log marginal likelihood."""

    # By the log variances, of shape (inputs, LOG_VARIANCE_COUNT).
    gradient: Matrix
    curvature: Matrix
    # The gradient terms of the explicit terms' log variances, of shape (2, terms).
    explicit_terms: Matrix
    # From `FeaturePosterior.compute_scale_terms`.
    scale_terms: Matrix


class AnovaGP:
    """A resumable fit. `run` advances it, and `posterior` holds its current result.

    Parameters
    ----------
    prior : AnovaPrior
    basis : Basis
    x : ndarray of shape (rows, inputs)
    y : ndarray of shape (rows,)
        The output, scaled to [0, 1].
    is_warped : bool
        Whether the output transform is learned.
    has_product_start : bool
        Whether to start from the terms of `find_product_terms`, if it finds any.
    """

    def __init__(
        self,
        prior: AnovaPrior,
        basis: Basis,
        x: Matrix,
        y: Vector,
        *,
        is_warped: bool = True,
        has_product_start: bool = False,
    ) -> None:
        input_count = x.shape[1]
        self.prior, self.initial_basis, self.x = prior, basis, x
        self._is_warped, self._has_product_start = is_warped, has_product_start
        self.warp_limits = compute_warp_limits(y) if is_warped else (0.0, 0.0)
        self._prior_means = self._shared_means = prior.compute_means(input_count)
        params = Hyperparameters(
            prior,
            basis,
            log_variances=np.tile(self._prior_means, (input_count, 1)),
            is_interacting=np.full(input_count, input_count <= SETTINGS.max_interacting_inputs),
            terms=np.empty((0, MAX_TERM_ORDER), int),
            term_variances=np.empty(0),
            log_noise=max(SETTINGS.initial_log_noise, prior.log_noise.mean),
            log_amplitude=prior.log_amplitude.mean,
            warp=0.0,
        )
        self.posterior = FeaturePosterior(params, basis.evaluate(x), y)
        self._velocity, self._curvature = np.zeros((2, *params.log_variances.shape))
        self._iteration, self._step_size = 0, 1.0
        self._has_left_kernel = np.zeros(input_count, bool)
        # The log prior odds against the explicit terms.
        self.term_penalty = 0.0
        if has_product_start and (start := find_product_terms(self.posterior)):
            params, self.term_penalty = start
            self._set_params(params)

    @property
    def params(self) -> Hyperparameters:
        return self.posterior.params

    def run(self, last_iteration: int | None = None) -> Self:
        """Iterate up to `last_iteration`, and by default to the end of the fit."""
        interval = SETTINGS.selection_interval
        while self._iteration < (last_iteration or SETTINGS.iteration_count):
            self._iteration += 1
            until_final = SETTINGS.iteration_count - SETTINGS.final_iteration_count - self._iteration
            if until_final >= 0:
                if self._iteration % interval == 0 and self.prior.has_explicit_terms:
                    self._update_terms(SETTINGS.early_penalty_factor if until_final >= 2 * interval else 1.0)
                elif self._iteration % interval == interval // 2:
                    self._select_interacting_inputs()
            self._update_params()
        return self

    def skip_to_last_selection(self) -> None:
        first_final = SETTINGS.iteration_count - SETTINGS.final_iteration_count + 1
        self._iteration = max(self._iteration, first_final - SETTINGS.selection_interval)

    def continue_fit(self, x: Matrix, y: Vector, iteration_count: int) -> None:
        """Run `iteration_count` iterations on these rows, from the current hyperparameters."""
        self.x, self.posterior = x, FeaturePosterior(self.params, self.params.basis.evaluate(x), y)
        self._iteration = SETTINGS.iteration_count - iteration_count
        self.run()

    def refit_on_prefix(self, row_count: int) -> AnovaGP:
        """Return a shortened fit to the first `row_count` rows, from the same start."""
        gp = AnovaGP(
            self.prior,
            self.initial_basis,
            self.x[:row_count],
            self.posterior.y[:row_count],
            is_warped=self._is_warped,
            has_product_start=self._has_product_start,
        )
        gp.run(SETTINGS.selection_interval + SETTINGS.warm_up_count).skip_to_last_selection()
        return gp.run()

    @property
    def occam_penalty(self) -> float:
        """Minus the log Occam factor, by Laplace's method.

        Each level of the hierarchy, with its prior N(m, Σ), adds ((θ - m)ᵀΣ⁻¹(θ - m) + log det(I + hΣ)) / 2.
        """
        prior, params = self.prior, self.params
        deviations, shift = params.log_variances - self._shared_means, self._shared_means - self._prior_means
        distance = np.vdot(deviations.T, np.linalg.solve(LOG_VARIANCE_COVARIANCE, deviations.T))
        distance += shift @ np.linalg.solve(MEAN_COVARIANCE, shift)
        distance += ((params.log_noise - prior.log_noise.mean) / prior.log_noise.std) ** 2
        distance += ((params.log_amplitude - prior.log_amplitude.mean) / prior.log_amplitude.std) ** 2
        identity, curvature = np.eye(LOG_VARIANCE_COUNT), self._curvature[:, :, None]
        contraction = identity + curvature * LOG_VARIANCE_COVARIANCE
        pooled_curvature = np.linalg.solve(contraction, curvature * identity).sum(axis=0)
        log_determinant = np.linalg.slogdet(contraction).logabsdet.sum()
        log_determinant += np.linalg.slogdet(identity + pooled_curvature @ MEAN_COVARIANCE).logabsdet
        return float((distance + log_determinant) / 2 + self.term_penalty + compute_warp_penalty(params.warp))

    @property
    def log_evidence(self) -> float:
        return self.posterior.log_marginal_likelihood - self.occam_penalty

    def _set_params(self, params: Hyperparameters) -> None:
        self.posterior = FeaturePosterior(params, self.posterior.features, self.posterior.y)

    def _update_params(self) -> None:
        params, previous, prior = self.params, self.posterior, self.prior
        if self._iteration % 2 == 0 and any(self.warp_limits):
            previous.update_warp(self.warp_limits)
        derivatives = differentiate_likelihood(previous)
        self._curvature = derivatives.curvature
        rate, is_warm = SETTINGS.learning_rate * self._step_size, self._iteration > SETTINGS.warm_up_count
        self._shared_means, mode = self._find_posterior_mode(derivatives.gradient)
        step = rate * (mode - params.log_variances)
        has_momentum = is_warm & (self._velocity * step > 0)
        self._velocity = step + np.where(has_momentum, SETTINGS.momentum * self._velocity, 0)
        log_variances = params.log_variances + self._velocity.clip(*SETTINGS.step_bounds)
        # MacKay's fixed-point update multiplies a variance by its data-fit term over its trace term.
        dof, data_fit = abs(derivatives.explicit_terms) + 0.05
        term_variances = params.term_variances * (data_fit / dof).clip(0.05, 20) ** rate
        noise_terms, amplitude_terms = derivatives.scale_terms
        updated = replace(
            params,
            log_variances=log_variances.clip(*SETTINGS.log_variance_bounds),
            term_variances=term_variances.clip(1e-11, 20),
            log_noise=update_log_variance(params.log_noise, noise_terms, prior.log_noise, rate),
            log_amplitude=update_log_variance(
                params.log_amplitude, amplitude_terms, prior.log_amplitude, rate / 2
            ),
            warp=previous.transform.warp,
        )
        self._set_params(updated)
        if is_warm and (
            self.posterior.log_marginal_likelihood
            < previous.log_marginal_likelihood - SETTINGS.max_likelihood_decrease
        ):
            self._step_size *= SETTINGS.step_decrease_factor
            self._velocity = np.zeros_like(self._velocity)
        else:
            self._step_size = min(1.0, SETTINGS.step_increase_factor * self._step_size)

    def _find_posterior_mode(self, gradient: Matrix) -> tuple[Vector, Matrix]:
        """Return the joint mode of the shared means μ and the log variances θ."""
        covariance, identity, curvature = LOG_VARIANCE_COVARIANCE, np.eye(LOG_VARIANCE_COUNT), self._curvature
        damped = curvature + SETTINGS.damping
        # The Occam penalty's gradient is var(θ) · h' / 2, and a single feature has h' = h (1 - 2h).
        variances = np.linalg.inv(LOG_VARIANCE_PRECISION + identity * damped[:, None]).diagonal(0, 1, 2)
        weights = np.where(np.arange(LOG_VARIANCE_COUNT) < FEATURE_GROUP_COUNT, SETTINGS.occam_weight, 0)
        gradient = gradient - weights * variances * curvature * (1 - 2 * curvature).clip(0, 1) / 2
        observations = self.params.log_variances + gradient / damped
        precisions = np.linalg.inv(covariance + identity / damped[:, None])
        mean_gradient = np.einsum("ijk,ik->j", precisions, observations - self._prior_means)
        mean_precision = precisions.sum(axis=0) + MEAN_PRECISION
        means = self._prior_means + np.linalg.solve(mean_precision, mean_gradient)
        return means, means + np.einsum("ijk,ik->ij", precisions, observations - means) @ covariance

    def _update_terms(self, penalty_factor: float) -> None:
        params, penalty = select_terms(self.posterior, self.x, penalty_factor)
        candidate = FeaturePosterior(params, params.basis.evaluate(self.x), self.posterior.y)
        # Greedy selection can miss terms that only help together, so the current ones may be better.
        current_score = self.posterior.log_marginal_likelihood - penalty_factor * self.term_penalty
        candidate_score = candidate.log_marginal_likelihood - penalty_factor * penalty
        if candidate_score > current_score - SETTINGS.max_selection_loss:
            self.posterior, self.term_penalty = candidate, penalty

    def _select_interacting_inputs(self) -> None:
        variances = np.exp(self.params.log_variances[:, FEATURE_GROUP_COUNT:]).sum(axis=1)
        min_variance = SETTINGS.min_interaction_share * (self.posterior.loo_mse + 1e-6)
        self._has_left_kernel |= self.params.is_interacting & (variances < min_variance)
        ranks = np.argsort(np.argsort(np.where(self._has_left_kernel, 0, -variances), kind="stable"))
        is_interacting = (ranks < SETTINGS.max_interacting_inputs) & ~self._has_left_kernel
        self._set_params(replace(self.params, is_interacting=is_interacting))


def differentiate_likelihood(posterior: FeaturePosterior) -> AnovaGradient:
    params, precision, alpha = posterior.params, posterior.precision, posterior.alpha
    regressors, feature_count = posterior.regressors, len(posterior.features)
    regressor_terms = posterior.regressor_variances * [
        posterior.compute_information(regressors),
        (regressors @ alpha) ** 2,
    ]
    kernel_terms = np.zeros((2, feature_count))
    kernel_terms[:, posterior.kernel.active_features] = posterior.kernel.compute_gradient_terms(
        precision, alpha
    )

    # The chain rule, from each feature's variances to each input's log variances.
    basis = params.basis
    mode_shares = params.interaction_variances / (params.interaction_variances.sum(axis=0) + 1e-300)
    group_shares = basis.sum_by_group(params.main_variances)
    group_shares /= group_shares.sum(axis=1, keepdims=True)
    totals, magnitudes = [], np.zeros_like(params.log_variances)
    for main, in_kernel in zip(regressor_terms[:, :feature_count], kernel_terms, strict=True):
        by_mode = np.column_stack([basis.sum_by_input(in_kernel * shares) for shares in mode_shares])
        by_group = basis.sum_by_group(main)
        # A group's variance also sets its share of the mixture in `MAIN_EFFECT_MODE`.
        by_mixture = basis.sum_by_group(in_kernel * mode_shares[0])
        totals.append(np.hstack([by_group + by_mixture - group_shares * by_mode[:, :1], by_mode]))
        magnitudes += np.hstack([abs(by_group) + abs(by_mixture) * (1 - group_shares), abs(by_mode)])
    dof, data_fit = totals
    return AnovaGradient(
        gradient=(data_fit - dof) / 2,
        curvature=magnitudes / 4,
        explicit_terms=regressor_terms[:, feature_count:],
        scale_terms=posterior.compute_scale_terms(precision, alpha, kernel_terms),
    )
