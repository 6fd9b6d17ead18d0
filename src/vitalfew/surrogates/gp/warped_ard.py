"""The warped ARD GP: a cubic trend and a Matérn kernel on warped inputs, under a hierarchical prior.

It learns from the design rows and their perturbations together. Input i has three components: its linear
term, its nonlinear terms and its kernel dimension. Their log variances are sᵢ + oₖ + eᵢₖ: a log relevance,
which `relevance` infers, an offset that all inputs share, and a small deviation. Its warp is cᵢ ~ N(c, τ²),
so inputs of one kind share information on their shape. docs/surrogate.md has the whole model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vitalfew.surrogates.gp.feature_model import MAX_TERM_ORDER, FeaturePosterior, Hyperparameters
from vitalfew.surrogates.gp.input_warping import MAX_DEGREE, WarpedBasis
from vitalfew.surrogates.gp.kernels import MaternKernel
from vitalfew.surrogates.gp.likelihood import update_log_variance
from vitalfew.surrogates.gp.posterior import Posterior, dot_rows
from vitalfew.surrogates.gp.priors import FIXED_MIXTURE_MODE, LOG_VARIANCE_COUNT, WARPED_ARD_PRIOR
from vitalfew.surrogates.gp.relevance import (
    LOG_RELEVANCE_GRID,
    RelevancePosterior,
    SharePosterior,
    build_initial_prior,
    compute_likelihood_curves,
    compute_share_curves,
    compute_uniform_log_relevance,
)
from vitalfew.surrogates.gp.transforms import compute_warp_limits
from vitalfew.utils.arrays import Matrix, Vector

# The log variance of the feature groups and interaction modes that this GP does not use.
UNUSED_LOG_VARIANCE = -45.0


@dataclass(frozen=True)
class WarpedArdSettings:
    # The iterations of a fit.
    iteration_count: int = 16
    # The iterations of a fit with perturbations, or with more inputs than rows.
    extended_iteration_count: int = 40
    # The fraction of its Newton step that an iteration takes.
    learning_rate: float = 0.5
    # The prior standard deviation of the offsets oₖ.
    offset_std: float = 1.5
    # The prior standard deviation of the deviations eᵢₖ.
    deviation_std: float = 0.7
    # The prior standard deviation of the shared input warp c.
    shared_warp_std: float = 2.0
    # The prior standard deviation τ of cᵢ about c.
    input_warp_std: float = 0.7
    # The largest absolute cᵢ.
    max_input_warp: float = 8.0
    # The largest change of an sᵢ in one iteration.
    max_relevance_step: float = 2.0
    # The largest change of an oₖ in one iteration.
    max_offset_step: float = 0.7
    # The largest change of an eᵢₖ in one iteration.
    max_deviation_step: float = 1.0
    # The largest change of a cᵢ in one iteration.
    max_warp_step: float = 0.6
    # The finite-difference step for the features' derivatives by cᵢ.
    warp_difference_step: float = 0.01
    # The cubic term's variance, relative to the quadratic term's.
    cubic_share: float = 0.15
    # The smallest effective rank of an input's kernel component.
    min_kernel_rank: float = 4.0
    # The power to which the perturbations' likelihood is raised. A simulator's weak input has localized
    # effects, so a perturbation that changes little is weaker evidence than it would be for a GP.
    perturbation_likelihood_power: float = 0.6
    # The total variance of the inputs that are pruned from the kernel, relative to the leave-one-out error.
    max_pruned_share: float = 0.003


SETTINGS = WarpedArdSettings()


class Initialization(NamedTuple):
    """Whether the kernel or the noise first explains what the trend does not. A fit seldom switches."""

    # The prior means of the offsets oₖ.
    offsets: tuple[float, float, float]
    log_noise: float


LOW_NOISE_INIT = Initialization((0.0, -2.0, 2.5), -4.0)
HIGH_NOISE_INIT = Initialization((0.0, -2.0, -2.0), -0.5)


class ArdGradient(NamedTuple):
    """Derivatives of the log likelihood. Each field is additive over independent sets of rows."""

    # By the components' log variances, of shape (inputs, 3).
    component_gradient: Matrix
    component_curvature: Matrix
    # By the input warps, of shape (warped inputs,).
    warp_gradient: Vector
    warp_curvature: Vector
    # From `compute_likelihood_curves`.
    relevance_curves: Matrix
    # From `FeaturePosterior.compute_scale_terms`.
    scale_terms: Matrix


class _FeatureTerms:
    """The gradient terms of each feature's log variances, with `precision` in place of the posterior's."""

    def __init__(self, posterior: FeaturePosterior, precision: Matrix) -> None:
        basis, kernel = posterior.params.basis, posterior.kernel
        assert isinstance(kernel, MaternKernel)
        self.kernel, self.alpha = kernel, precision @ posterior.targets
        self.trend_indices = np.flatnonzero(basis.feature_groups < MAX_DEGREE)
        features = posterior.features[self.trend_indices]
        # K⁻¹φ and φᵀα of each trend feature φ.
        self.solved_features, self.projections = features @ precision, features @ self.alpha
        self.coordinate_terms = kernel.compute_coordinate_terms(precision, self.alpha)
        # Of the variance in the trend and of that in the kernel, each with the shape (2, features).
        self.trend_terms, self.kernel_terms = np.zeros((2, 2, len(basis.input_indices)))
        self.trend_terms[:, self.trend_indices] = [
            dot_rows(self.solved_features, features),
            self.projections**2,
        ]
        self.trend_terms *= posterior.regressor_variances
        by_coordinate = self.coordinate_terms * kernel.training_coordinates
        self.kernel_terms[:, kernel.active_features] = by_coordinate.sum(axis=2)
        is_linear = basis.feature_groups == 0
        # Each of shape (inputs, 3).
        self.dof, self.data_fit = (
            np.column_stack(
                [basis.sum_by_input(values) for values in (trend * is_linear, trend * ~is_linear, in_kernel)]
            )
            for trend, in_kernel in zip(self.trend_terms, self.kernel_terms, strict=True)
        )


class WarpedArdGP:
    """Fits the hyperparameters on construction. `posterior` holds the result.

    Parameters
    ----------
    basis : WarpedBasis
    x : ndarray of shape (rows, inputs)
    y : ndarray of shape (rows,)
        The output, scaled to [0, 1].
    base_indices : ndarray of shape (perturbations,)
        The last rows are perturbations of these rows.
    initialization : Initialization
    """

    _relevance: RelevancePosterior

    def __init__(
        self,
        basis: WarpedBasis,
        x: Matrix,
        y: Vector,
        base_indices: Vector,
        initialization: Initialization = LOW_NOISE_INIT,
    ) -> None:
        input_count = x.shape[1]
        self.initialization, self._basis = initialization, basis
        self._log_relevances = np.full(input_count, compute_uniform_log_relevance(input_count))
        self._relevance_prior = build_initial_prior(input_count)
        self._offsets = np.array(initialization.offsets)
        self._deviations, self._curvature = np.zeros((2, input_count, len(self._offsets)))
        self._log_noise, self._log_amplitude = initialization.log_noise, WARPED_ARD_PRIOR.log_amplitude.mean
        self._output_warp, self._iteration = 0.0, 0
        if len(base_indices) or input_count > len(x):
            self.continue_fit(x, y, base_indices, SETTINGS.extended_iteration_count)
        else:
            self.continue_fit(x, y, base_indices, SETTINGS.iteration_count)

    def continue_fit(self, x: Matrix, y: Vector, base_indices: Vector, iteration_count: int) -> None:
        """Run `iteration_count` iterations on these rows, from the current hyperparameters."""
        self._x, self._y, self._base_indices = x, y, base_indices
        warp_limits = compute_warp_limits(y[: len(y) - len(base_indices)])
        self.posterior = self._build_posterior(self.build_params())
        for _ in range(iteration_count):
            self._iteration += 1
            if self._iteration % 2 == 0 and any(warp_limits):
                self.posterior.update_warp(warp_limits)
                self._output_warp = self.posterior.transform.warp
            self._update_params(self._compute_gradient())
            self.posterior = self._build_posterior(self.build_params())

    @property
    def _component_log_variances(self) -> Matrix:
        return self._log_relevances[:, None] + self._offsets + self._deviations

    def build_params(self) -> Hyperparameters:
        linear, nonlinear, in_kernel = self._component_log_variances.T
        log_variances = np.full((len(linear), LOG_VARIANCE_COUNT), UNUSED_LOG_VARIANCE)
        log_variances[:, :MAX_DEGREE] = np.c_[linear, nonlinear, nonlinear + np.log(SETTINGS.cubic_share)]
        log_variances[:, FIXED_MIXTURE_MODE] = in_kernel
        return Hyperparameters(
            WARPED_ARD_PRIOR,
            self._basis,
            log_variances,
            is_interacting=np.ones(len(linear), bool),
            terms=np.empty((0, MAX_TERM_ORDER), int),
            term_variances=np.empty(0),
            log_noise=self._log_noise,
            log_amplitude=self._log_amplitude,
            warp=self._output_warp,
        )

    def build_pruned_posterior(self) -> FeaturePosterior:
        """Move the weakest inputs' kernel variance to their linear terms, which are cheaper to evaluate."""
        params = self.build_params()
        kernel_variances = np.exp(params.log_variances[:, FIXED_MIXTURE_MODE])
        order = np.argsort(kernel_variances, kind="stable")
        max_variance = SETTINGS.max_pruned_share * self.posterior.loo_mse
        pruned = order[:-1][kernel_variances[order].cumsum()[:-1] < max_variance]
        params.is_interacting[pruned] = False
        params.log_variances[pruned, 0] = np.logaddexp(
            *params.log_variances[pruned][:, [0, FIXED_MIXTURE_MODE]].T
        )
        return self._build_posterior(params)

    @property
    def occam_penalty(self) -> float:
        """Minus the log Occam factor: the relevances' divergence, and the deviations' by Laplace's method."""
        std = SETTINGS.deviation_std
        penalties = (self._deviations / std) ** 2 + np.log1p(self._curvature * std**2)
        return self._relevance.divergence + float(penalties.sum()) / 2

    @property
    def log_evidence(self) -> float:
        return self.posterior.log_marginal_likelihood - self.occam_penalty

    def compute_share_posterior(self) -> SharePosterior:
        """Return the posterior of the share of the variance that fixing each input would lose."""
        log_likelihoods, curves = self._temper_likelihood(self._compute_share_curves)
        relevance = RelevancePosterior.from_likelihoods(log_likelihoods, self._relevance_prior)
        return SharePosterior(relevance, curves, self._log_relevances)

    def _build_posterior(self, params: Hyperparameters) -> FeaturePosterior:
        return FeaturePosterior(params, self._basis.evaluate(self._x), self._y, self._base_indices)

    def _temper_likelihood(self, compute: Callable[[Matrix], tuple[Matrix, ...]]) -> list[Matrix]:
        """Return `compute(precision)` for p(design rows) · p(perturbations | design rows)^power."""
        posterior, power = self.posterior, SETTINGS.perturbation_likelihood_power
        joint_values = compute(posterior.precision)
        if not len(self._base_indices):
            return list(joint_values)
        row_count = posterior.design_row_count
        design_posterior = Posterior(posterior.covariance[:row_count, :row_count], posterior.noise_variance)
        design_values = compute(np.pad(design_posterior.precision, (0, len(self._base_indices))))
        pairs = zip(joint_values, design_values, strict=True)
        return [power * joint + (1 - power) * design for joint, design in pairs]

    def _compute_share_curves(self, precision: Matrix) -> tuple[Matrix, Matrix]:
        """Return each input's log likelihood and variance share on the relevance grid.

        The kernel can substitute for a linear term, so that neither component alone seems necessary. That
        keeps weak inputs in the fit, but would make even the strongest input's relevance uncertain. So the
        kernel's mean gradient is attributed to the linear term here.
        """
        posterior, terms = self.posterior, _FeatureTerms(self.posterior, precision)
        linear = posterior.kernel.active_features
        covariances, gradient_variances = terms.kernel.compute_mean_gradient_moments(
            posterior.design_row_count
        )
        covariances += posterior.regressor_variances[linear, None] * posterior.features[linear]
        # By feature, the trace term, data-fit term and variance that pass from the kernel to the trend.
        transfers = np.zeros((3, len(posterior.features)))
        transfers[0, linear] = dot_rows(covariances @ precision, covariances)
        transfers[1, linear] = (covariances @ terms.alpha) ** 2
        transfers[:2, linear] /= gradient_variances + posterior.regressor_variances[linear]
        transfers[:2, linear] -= terms.trend_terms[:, linear]
        transfers[2, linear] = gradient_variances
        variances = np.exp(self._component_log_variances)
        variances *= [1, 1 + SETTINGS.cubic_share, terms.kernel.gradient_variance]
        dof, data_fit, variances = (
            values + np.outer(self._basis.sum_by_input(transfer), [1, 0, -1])
            for values, transfer in zip((terms.dof, terms.data_fit, variances), transfers, strict=True)
        )
        ranks = self._estimate_ranks(dof)
        log_likelihoods = compute_likelihood_curves(self._log_relevances, dof, data_fit, ranks)[0]
        return log_likelihoods, compute_share_curves(self._log_relevances, dof, data_fit, ranks, variances)

    def _estimate_ranks(self, dof: Matrix) -> Matrix:
        linear_counts = self._basis.sum_by_input(self._basis.feature_groups == 0)
        kernel_ranks = np.maximum(SETTINGS.min_kernel_rank, 2 * dof[:, 2])
        return np.c_[linear_counts, np.full(len(linear_counts), MAX_DEGREE - 1), kernel_ranks]

    def _compute_gradient(self) -> ArdGradient:
        step = SETTINGS.warp_difference_step
        shifted_features = self._basis.replace_warps(self._basis.warps + step).evaluate(self._x)
        derivatives = (shifted_features - self.posterior.features) / step
        return ArdGradient(
            *self._temper_likelihood(lambda precision: self._differentiate_likelihood(precision, derivatives))
        )

    def _differentiate_likelihood(self, precision: Matrix, warp_derivatives: Matrix) -> ArdGradient:
        """`warp_derivatives` holds each feature's derivative by its input's warp, at each row."""
        posterior, basis, terms = self.posterior, self._basis, _FeatureTerms(self.posterior, precision)
        trend, linear = terms.trend_indices, terms.kernel.active_features
        trend_derivatives, linear_derivatives = warp_derivatives[trend], warp_derivatives[linear]
        warp_gradient, warp_curvature = np.zeros((2, len(basis.input_indices)))
        warp_gradient[trend] = posterior.regressor_variances[trend] * (
            terms.projections * (trend_derivatives @ terms.alpha)
            - dot_rows(terms.solved_features, trend_derivatives)
        )
        warp_gradient[linear] += dot_rows(
            terms.coordinate_terms[1] - terms.coordinate_terms[0],
            linear_derivatives * terms.kernel.inverse_length_scales,
        )
        # The curvature comes from each linear coefficient's expected square, and from the kernel.
        trace_terms, data_fit_terms = terms.trend_terms[:, linear]
        expected_squares = posterior.regressor_variances[linear] * (1 + data_fit_terms - trace_terms)
        warp_curvature[linear] = expected_squares * dot_rows(
            linear_derivatives @ precision, linear_derivatives
        )
        warp_curvature[linear] += (
            abs(terms.kernel_terms[:, linear]).sum(axis=0) / 2 * linear_derivatives.var(axis=1)
        )
        dof, data_fit = terms.dof, terms.data_fit
        return ArdGradient(
            component_gradient=(data_fit - dof) / 2,
            component_curvature=(abs(dof) + abs(data_fit)) / 4,
            warp_gradient=basis.sum_by_input(warp_gradient)[basis.warped_inputs],
            warp_curvature=basis.sum_by_input(warp_curvature)[basis.warped_inputs],
            relevance_curves=compute_likelihood_curves(
                self._log_relevances, dof, data_fit, self._estimate_ranks(dof)
            ),
            scale_terms=posterior.compute_scale_terms(precision, terms.alpha, terms.kernel_terms),
        )

    def _update_params(self, gradient: ArdGradient) -> None:
        self._update_relevances(*gradient.relevance_curves)
        self._curvature = gradient.component_curvature
        self._update_components(gradient.component_gradient, gradient.component_curvature)
        self._update_input_warps(gradient.warp_gradient, gradient.warp_curvature)
        noise_terms, amplitude_terms = gradient.scale_terms
        self._log_noise = update_log_variance(
            self._log_noise, noise_terms, WARPED_ARD_PRIOR.log_noise, rate=1
        )
        self._log_amplitude = update_log_variance(
            self._log_amplitude, amplitude_terms, WARPED_ARD_PRIOR.log_amplitude, SETTINGS.learning_rate
        )

    def _update_relevances(self, log_likelihoods: Matrix, dof_curves: Matrix) -> None:
        self._relevance = RelevancePosterior.from_likelihoods(log_likelihoods, self._relevance_prior)
        self._relevance_prior = self._relevance.prior
        target = self._relevance.match_moments(dof_curves)
        step = _scale_step(target - self._log_relevances, SETTINGS.max_relevance_step)
        self._log_relevances = (self._log_relevances + step).clip(*LOG_RELEVANCE_GRID[[0, -1]])

    def _update_components(self, gradient: Matrix, curvature: Matrix) -> None:
        """Update the deviations and the offsets, by the gradient that remains after the relevances' step."""
        deviation_std, offset_std = SETTINGS.deviation_std, SETTINGS.offset_std
        relevance_step = gradient.sum(axis=1) / (curvature.sum(axis=1) + self._relevance_prior.std**-2)
        remaining = gradient - curvature * relevance_step[:, None] - self._deviations / deviation_std**2
        self._deviations += _scale_step(
            remaining / (curvature + deviation_std**-2), SETTINGS.max_deviation_step
        )
        shrinkage = 1 / (1 + curvature * deviation_std**2)
        offset_gradient = self._deviations.sum(axis=0) / deviation_std**2
        offset_gradient -= (self._offsets - self.initialization.offsets) / offset_std**2
        offset_curvature = (shrinkage * curvature).sum(axis=0) + offset_std**-2
        offset_step = _scale_step(offset_gradient / offset_curvature, SETTINGS.max_offset_step)
        # The linear term's offset is fixed, as it is not identifiable beside the log relevance.
        offset_step[0] = 0
        self._offsets += offset_step
        self._deviations -= offset_step * (1 - shrinkage)

    def _update_input_warps(self, gradient: Vector, curvature: Vector) -> None:
        """Step towards the mode, treating each input's likelihood as a normal observation of its warp."""
        warps, variance = self._basis.warps, SETTINGS.input_warp_std**2
        shrinkage = 1 / (1 + curvature * variance)
        weighted_observations = gradient + curvature * warps
        shared = shrinkage @ weighted_observations / (shrinkage @ curvature + SETTINGS.shared_warp_std**-2)
        mode = shared + variance * shrinkage * (weighted_observations - curvature * shared)
        warps = warps + _scale_step(mode - warps, SETTINGS.max_warp_step)
        self._basis = self._basis.replace_warps(warps.clip(-SETTINGS.max_input_warp, SETTINGS.max_input_warp))


def _scale_step(step: Matrix, max_step: float) -> Matrix:
    return (SETTINGS.learning_rate * step).clip(-max_step, max_step)
