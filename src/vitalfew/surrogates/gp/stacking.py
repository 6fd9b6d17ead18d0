"""The default surrogate: a weighted average of the warped ARD GP and the ANOVA GP."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from vitalfew.surrogates.base import Surrogate, compute_t_critical_value
from vitalfew.surrogates.basis import Basis, standardize_rows
from vitalfew.surrogates.gp.feature_model import FeaturePosterior, Hyperparameters
from vitalfew.surrogates.gp.input_warping import WarpedBasis
from vitalfew.surrogates.gp.predictive import (
    PredictiveDistribution,
    estimate_scale_by_loo,
    estimate_scale_by_refitting,
)
from vitalfew.surrogates.gp.sample_paths import SamplePaths
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.perturbations import Perturbations
from vitalfew.surrogates.sobol import (
    ANTITHETIC_PAIR_COUNT,
    IndexPosterior,
    Integrand,
    integrate_sobol_indices,
)
from vitalfew.utils.arrays import Groups, Matrix, Vector
from vitalfew.utils.parallel import limit_blas_threads

STATE_FORMAT = 2
# Its multiples modulo 1 are a low-discrepancy sequence.
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class StackingSettings:
    # Removing inputs with under this share of the leave-one-out error leaves the held-out errors unchanged.
    min_removed_share: float = 0.01
    # The rows at which the variance of removed inputs is estimated.
    probe_row_count: int = 128
    # The fitted noise variance over the held-out squared error, where all of that error is noise.
    pure_noise_share: float = 0.7
    # A fit with a smaller unexplained share of the variance resolves weak inputs without perturbations.
    exact_fit_share: float = 1e-4
    # A fit with a larger unexplained share may miss rare effects, which a few paired calls would also miss.
    poor_fit_share: float = 0.08
    # The inflation of the samples for Sobol' indices: the posterior at fitted hyperparameters is too narrow.
    std_inflation: float = 1.08
    # The inflation of conservative samples.
    conservative_std_inflation: float = 1.3
    # The kernel evaluations that integrating one component may cost.
    max_kernel_evaluations: float = 4e7
    # The share of the output's variance that a robust fit's smooth function needs.
    min_smooth_share: float = 0.05
    # The share of the output's variance that a robust fit's outliers need.
    min_outlier_share: float = 0.02


SETTINGS = StackingSettings()


def is_robust_fit_relevant(posterior: FeaturePosterior, x: Matrix) -> bool:
    """Return whether both the outliers of a robust `posterior` and its mean hold a share of the variance."""
    smooth, variance = SamplePaths(posterior)(x)[0], posterior.y.var()
    outlier_variance = np.square(posterior.y - smooth)[posterior.outlier_rows].sum() / len(x)
    has_outliers = outlier_variance > SETTINGS.min_outlier_share * variance
    return bool(has_outliers and smooth.var() > SETTINGS.min_smooth_share * variance)


@dataclass(frozen=True, eq=False)
class Component:
    """One GP of the stack."""

    posterior: FeaturePosterior
    weight: float = 1.0
    # True errors over leave-one-out errors, which are optimistic for hyperparameters fitted to the same rows.
    loo_inflation: float = 1.0
    # The variance that each input may have beyond this posterior's. Without it, samples are conservative.
    excess_variances: Sequence[float] = ()

    @cached_property
    def mean_function(self) -> SamplePaths:
        return SamplePaths(self.posterior)

    def sample_paths(self, pair_count: int, seed: Sequence[int]) -> SamplePaths:
        if self.excess_variances:
            return SamplePaths(
                self.posterior, pair_count, seed, excess_variances=np.array(self.excess_variances)
            )
        return SamplePaths(
            self._conservative_posterior, pair_count, seed, SETTINGS.conservative_std_inflation
        )

    @cached_property
    def _conservative_posterior(self) -> FeaturePosterior:
        """The posterior that allows any linear and quadratic effect that the rows do not exclude."""
        posterior = self.posterior
        is_low_order = posterior.params.basis.feature_groups < 2
        information = posterior.compute_information(posterior.features[is_low_order])
        extra_variances = np.zeros(len(is_low_order))
        # A feature that no row informs on, such as an unseen category, may be as large as the whole output.
        extra_variances[is_low_order] = 1 / np.maximum(information, 1)
        return FeaturePosterior(
            posterior.params, posterior.features, posterior.y, posterior.base_indices, extra_variances
        )

    def predict_loo_without(self, x: Matrix, columns: list[int]) -> Vector:
        """Return leave-one-out predictions at the design rows `x` without the inputs `columns`, on [0, 1]."""
        posterior, targets = self.posterior, self.posterior.targets
        errors = (
            self._compute_residuals_without(x, columns) + (self.loo_inflation - 1) * posterior.loo_residuals
        )
        # Clipped, since the inverse of a logarithm would magnify inflated errors.
        latent = (targets[: len(errors)] - errors).clip(targets.min() - 1, targets.max() + 0.5)
        return posterior.transform.inverse_transform(latent)

    def _compute_residuals_without(self, x: Matrix, columns: list[int]) -> Vector:
        """Return leave-one-out residuals, with the effect of `columns` left to noise or correlated inputs."""
        posterior, params, basis = self.posterior, self.posterior.params, self.posterior.params.basis
        if params.importance[columns].sum() < SETTINGS.min_removed_share * (posterior.loo_mse + 1e-6):
            return posterior.loo_residuals
        probes = x[: SETTINGS.probe_row_count]
        partners = np.roll(probes, len(probes) // 2, axis=0)
        original, swapped = self.mean_function.evaluate_latent_swaps(probes, partners, [(), columns])
        removed_variance = np.mean((swapped - original) ** 2) / 2

        # By feature: its input's largest squared linear correlation with a removed input.
        is_removed, is_linear = np.isin(basis.input_indices, columns), basis.feature_groups == 0
        linear = standardize_rows(posterior.features[is_linear, : len(x)], np.full(len(x), 1 / len(x)))
        correlations = linear[~is_removed[is_linear]] @ linear[is_removed[is_linear]].T / len(x)
        r_squared = np.zeros(len(is_removed))
        r_squared[is_linear & ~is_removed] = np.square(correlations).max(axis=1)
        r_squared = np.minimum(basis.sum_by_input(r_squared), 1)[basis.input_indices]

        decay = (0.3 * r_squared) ** basis.feature_groups
        extra_variances = removed_variance * r_squared * basis.variance_shares * decay
        noise_variance = np.exp(params.log_noise) + removed_variance * (1 - 0.99 * r_squared.max())
        return FeaturePosterior(
            replace(params, log_noise=np.log(noise_variance)),
            np.where(is_removed[:, None], 0, posterior.features),
            posterior.y,
            posterior.base_indices,
            extra_variances,
        ).loo_residuals


@dataclass(frozen=True, eq=False)
class StackedGP(Surrogate):
    """Without `components` it holds only the training data. `fitting.fit_stacked_gp` adds them."""

    x: Matrix
    y: Vector
    perturbations: Perturbations
    # The outputs that are scaled to 0 and 1 for the components.
    y_min: float
    y_max: float
    marginals: tuple[Marginal, ...]
    basis: Basis
    seed: int
    # The warped ARD GP, even if its weight is 0, and then the ANOVA GP if it has weight.
    components: tuple[Component, ...] = ()
    # The number of feature groups that each input has in the ANOVA GPs.
    group_counts: Sequence[int] = ()
    # The warped ARD GP's `SharePosterior.excess_variances`.
    excess_variances: Sequence[float] = ()
    is_signal_detected: bool = False
    # An alternative model of the same rows: a smooth function with a few outliers.
    robust_posterior: FeaturePosterior | None = None
    # The results of `_allocate_sample_paths`, by pair count.
    _sample_cache: dict[int, list[tuple[Vector, SamplePaths]]] = field(default_factory=dict, init=False)

    @property
    def y_range(self) -> float:
        return self.y_max - self.y_min or 1.0

    @property
    def scaled_y(self) -> Vector:
        return self._scale_outputs(self.y)

    def _scale_outputs(self, y: Vector) -> Vector:
        return (y - self.y_min) / self.y_range

    def _unscale_outputs(self, scaled: Matrix) -> Matrix:
        return self.y_min + self.y_range * scaled

    @property
    def held_out_rows(self) -> Vector:  # type: ignore[override]
        return np.arange(len(self.x))

    @cached_property
    def warped_basis(self) -> WarpedBasis:
        return WarpedBasis.from_basis(self.basis, self.marginals)

    def get_training_data(self, row_count: int) -> tuple[Matrix, Vector, Vector]:
        """Return x, scaled y and base indices of the first `row_count` rows and their perturbations."""
        perturbations = self.perturbations[self.perturbations.base_indices < row_count]
        y = self._scale_outputs(np.r_[self.y[:row_count], perturbations.y])
        return np.vstack([self.x[:row_count], perturbations.x]), y, perturbations.base_indices

    @cached_property
    def active_components(self) -> list[Component]:
        """The components that have weight, by decreasing weight."""
        active = [component for component in self.components if component.weight]
        return sorted(active, key=lambda component: -component.weight)

    @property
    def weights(self) -> Vector:
        return np.array([component.weight for component in self.active_components])

    @property
    def noise_share(self) -> float:
        if (is_noisy := self.perturbations.is_noisy(self.x, self.y)) is not None:
            return float(is_noisy)
        posteriors = [component.posterior for component in self.active_components]
        shares = [posterior.noise_variance / posterior.loo_mse for posterior in posteriors]
        return float(np.clip(self.weights @ shares / SETTINGS.pure_noise_share, 0, 1))

    def predict_held_out_without(self, columns: Sequence[int]) -> Vector:
        if not self.is_signal_detected:
            other_sums = self.scaled_y.sum() - self.scaled_y
            return self.y_min + self.y_range * other_sums / max(len(self.y) - 1, 1)
        # The warped ARD GP's leave-one-out errors are the least optimistic, so it is used if it has weight.
        component = self.components[0] if self.components[0].weight else self.active_components[0]
        with limit_blas_threads():
            return self._unscale_outputs(component.predict_loo_without(self.x, list(columns)))

    def predict(self, x: Matrix) -> Vector:
        with limit_blas_threads():
            means = [component.mean_function(x)[0] for component in self.active_components]
            return self._unscale_outputs(self.weights @ means)

    def predict_interval(self, x: Matrix, held_out_rmse: float) -> Matrix:
        quantiles = np.zeros((3, len(x)))
        with limit_blas_threads():
            for weight, (distribution, half_width) in zip(self.weights, self._calibrations, strict=True):
                mean, std = distribution.predict(x)
                latent = mean + np.outer([0, -half_width, half_width], std)
                quantiles += weight * distribution.posterior.transform.inverse_transform(latent)
        return self._unscale_outputs(quantiles)

    @cached_property
    def _calibrations(self) -> list[tuple[PredictiveDistribution, float]]:
        """Each active component's distribution, and its 95% interval's half-width in standard deviations."""
        calibrations = []
        for component in self.active_components:
            posterior = component.posterior
            if component is self.components[0]:
                x = self.get_training_data(len(self.x))[0]
                scale = estimate_scale_by_refitting(posterior, component.loo_inflation, self.warped_basis, x)
            else:
                # The ANOVA GP is too slow to refit.
                scale = estimate_scale_by_loo(posterior, component.loo_inflation)
            half_width = compute_t_critical_value(posterior.design_row_count) * scale
            calibrations.append((PredictiveDistribution(posterior), half_width))
        return calibrations

    def compute_error_scale(self, predictions: Vector) -> Vector:
        """Return 1 / g'(y) for the output transform g, up to a factor."""
        warp = self.active_components[0].posterior.params.warp
        return 1 + self._scale_outputs(predictions).clip(0, 1) * np.expm1(warp)

    def compute_sobol_indices(
        self, marginals: Sequence[Marginal], groups: Groups, *, main: bool, seed: int
    ) -> IndexPosterior:
        integrands = []
        for i, (weight, component) in enumerate(zip(self.weights, self.active_components, strict=True)):
            importance = component.posterior.params.importance
            paths = SamplePaths(component.posterior, ANTITHETIC_PAIR_COUNT, (seed, i), SETTINGS.std_inflation)
            swap_count = min(int(np.sum(importance > 1e-4)) + 1, 30)
            max_points = SETTINGS.max_kernel_evaluations / (len(self.x) * swap_count)
            mean = component.mean_function
            integrands.append(
                Integrand(weight, mean.evaluate_swaps, paths.evaluate_swaps, importance, max_points)
            )
        return integrate_sobol_indices(
            integrands, marginals, groups, main=main, seed=seed, row_count=len(self.x)
        )

    def get_robust_model(self) -> StackedGP | None:
        if self.robust_posterior is None:
            return None
        return replace(self, components=(Component(self.robust_posterior),), robust_posterior=None)

    def get_confirmation_model(self) -> StackedGP:
        ard, heaviest = self.components[0], self.active_components[0]
        unexplained_share = heaviest.posterior.loo_mse * heaviest.loo_inflation**2
        if self.is_signal_detected and unexplained_share >= SETTINGS.exact_fit_share:
            is_ard_adequate = (
                ard.weight >= 0.5
                and unexplained_share < SETTINGS.poor_fit_share
                and not self.robust_posterior
            )
            # Only the warped ARD GP learns from perturbations.
            if self.perturbations or is_ard_adequate:
                ard = replace(ard, weight=1.0, excess_variances=self.excess_variances)
                return replace(self, components=(ard,))
        return self.get_robust_model() or self

    def sample_posterior(self, x: Matrix, count: int) -> Matrix:
        pair_count = (count + 1) // 2
        values = np.empty((pair_count, 2, len(x)))
        with limit_blas_threads():
            if pair_count not in self._sample_cache:
                self._sample_cache[pair_count] = self._allocate_sample_paths(pair_count)
            for pair_indices, paths in self._sample_cache[pair_count]:
                values[pair_indices] = paths(x).reshape(len(pair_indices), 2, len(x))
        return self._unscale_outputs(values.reshape(2 * pair_count, len(x))[:count])

    def _allocate_sample_paths(self, pair_count: int) -> list[tuple[Vector, SamplePaths]]:
        """Return each component's pair indices and paths, by weight. A larger count extends a smaller one."""
        levels = np.arange(pair_count) * GOLDEN_RATIO_CONJUGATE % 1
        component_indices = np.searchsorted(self.weights.cumsum(), levels)
        return [
            (pair_indices, component.sample_paths(len(pair_indices), (self.seed, i)))
            for i, component in enumerate(self.active_components)
            if len(pair_indices := np.flatnonzero(component_indices == i))
        ]

    def get_state(self) -> dict[str, Any]:
        components = [
            {
                "model": component.posterior.params.to_state(self.basis),
                "weight": component.weight,
                "optimism": component.loo_inflation,
            }
            for component in self.components
        ]
        return {
            "kind": "process",
            "format": STATE_FORMAT,
            "range": [self.y_min, self.y_max],
            "members": components,
            "bands": self.group_counts,
            "overlooked": self.excess_variances,
            "detected": self.is_signal_detected,
            "cliff": self.robust_posterior.params.to_state(self.basis) if self.robust_posterior else None,
        }

    def restore_state(self, state: dict[str, Any]) -> StackedGP:
        """Return the GPs of `state`, conditioned on this object's training data."""

        def restore_posterior(model: dict[str, Any]) -> FeaturePosterior:
            if model["input_warps"] is None:
                params = Hyperparameters.from_state(model, self.basis.truncate_groups(state["bands"]))
                return FeaturePosterior(params, params.basis.evaluate(self.x), self.scaled_y)
            params = Hyperparameters.from_state(model, self.warped_basis)
            x, y, base_indices = self.get_training_data(len(self.x))
            return FeaturePosterior(params, params.basis.evaluate(x), y, base_indices)

        components = tuple(
            Component(restore_posterior(member["model"]), member["weight"], member["optimism"])
            for member in state["members"]
        )
        robust_posterior = restore_posterior(state["cliff"]) if state["cliff"] else None
        # A subset of the rows may lack the outliers.
        if robust_posterior and not is_robust_fit_relevant(robust_posterior, self.x):
            robust_posterior = None
        return replace(
            self,
            components=components,
            group_counts=state["bands"],
            excess_variances=state["overlooked"],
            is_signal_detected=state["detected"],
            robust_posterior=robust_posterior,
        )
