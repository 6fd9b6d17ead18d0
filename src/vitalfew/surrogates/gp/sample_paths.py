"""A posterior's mean or its sample paths, as functions that can be evaluated anywhere.

A sample f from the prior, with noise ε at the rows X, becomes a posterior sample by Matheron's rule:
f + k(·, X) K⁻¹(t - f(X) - ε). Wilson, Borovitskiy, Terenin, Mostowsky and Deisenroth, "Efficiently sampling
functions from Gaussian process posteriors", ICML 2020.
"""

from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np

from vitalfew.surrogates.gp.feature_model import FeaturePosterior
from vitalfew.utils.arrays import Matrix, Vector

CHUNK_SIZE = 512


class SamplePaths:
    """Functions whose values are on the scale of `posterior.y`.

    Parameters
    ----------
    posterior : FeaturePosterior
    pair_count : int
        The number of antithetic pairs of samples. With 0, the only function is the posterior mean.
    seed : sequence of int
    std_inflation : float
        The factor of the samples' deviations from the mean.
    excess_variances : ndarray of shape (inputs,), optional
        Additional variance of each input's linear coefficients.
    """

    def __init__(
        self,
        posterior: FeaturePosterior,
        pair_count: int = 0,
        seed: Sequence[int] = (),
        std_inflation: float = 1.0,
        excess_variances: Vector | None = None,
    ) -> None:
        self._params, self._transform = posterior.params, posterior.transform
        # Copied, as the random features belong to these paths alone.
        self._kernel = copy(posterior.kernel)
        variances, alpha = posterior.regressor_variances[:, None], posterior.alpha[:, None]
        coefficients, random_weights = np.zeros_like(variances), np.empty((0, 1))
        if pair_count:
            rng = np.random.default_rng(seed)
            noise_variances = posterior.noise_variance + posterior.perturbation_noise
            stds = np.sqrt(np.r_[posterior.regressor_variances, noise_variances])
            stds = np.r_[stds, self._kernel.add_random_features(rng)]
            prior_sample = stds[:, None] * _sample_antithetic(rng, len(stds), pair_count, std_inflation)
            coefficients, noise, random_weights = np.split(
                prior_sample, np.cumsum([len(variances), len(alpha)])
            )
            self._set_weights(coefficients, np.vstack([np.zeros_like(noise), random_weights]))
            alpha = alpha - posterior.precision @ (self._evaluate_latent(posterior.features) + noise)
            if excess_variances is not None:
                basis = self._params.basis
                stds = np.sqrt(np.where(basis.feature_groups == 0, excess_variances[basis.input_indices], 0))
                coefficients[: len(stds)] += stds[:, None] * _sample_antithetic(rng, len(stds), pair_count, 1)
        coefficients = coefficients + variances * (posterior.regressors @ alpha)
        self._set_weights(coefficients, np.vstack([self._kernel.amplitude * alpha, random_weights]))

    def _set_weights(self, coefficients: Matrix, kernel_weights: Matrix) -> None:
        feature_count = len(self._params.basis.input_indices)
        self._feature_weights, self._term_weights = np.split(coefficients.copy(), [feature_count])
        self._kernel_weights = kernel_weights
        constant, main_effects = self._kernel.compute_main_effects(kernel_weights)
        self._feature_weights[0] -= constant
        self._feature_weights[self._kernel.active_features] -= main_effects

    def _evaluate_trend(self, features: Matrix) -> Matrix:
        terms = features[self._params.terms].prod(axis=1)
        return features.T @ self._feature_weights + terms.T @ self._term_weights

    def _evaluate_kernel_sum(self, state: Matrix) -> Matrix:
        return self._kernel.compute_terms(state) @ self._kernel_weights

    def _evaluate_latent(self, features: Matrix) -> Matrix:
        state = self._kernel.compute_state(self._kernel.compute_coordinates(features))
        return self._evaluate_trend(features) + self._evaluate_kernel_sum(state)

    def __call__(self, x: Matrix) -> Matrix:
        """Return the values at `x`, of shape (functions, points)."""
        chunks = (x[start : start + CHUNK_SIZE] for start in range(0, max(len(x), 1), CHUNK_SIZE))
        latent = np.vstack([self._evaluate_latent(self._params.basis.evaluate(chunk)) for chunk in chunks])
        return self._transform.inverse_transform(latent.T)

    def evaluate_swaps(self, a: Matrix, b: Matrix, groups: Sequence[Sequence[int]]) -> Iterator[Matrix]:
        """For each group, yield the values at `a` with that group's columns taken from `b`."""
        return map(self._transform.inverse_transform, self.evaluate_latent_swaps(a, b, groups))

    def evaluate_latent_swaps(
        self, a: Matrix, b: Matrix, groups: Sequence[Sequence[int]]
    ) -> Iterator[Matrix]:
        """As `evaluate_swaps`, on the transformed scale. Only what a swap changes is recomputed."""
        kernel, terms, basis = self._kernel, self._params.terms, self._params.basis
        old, new = basis.evaluate(a), basis.evaluate(b)
        old_coordinates, new_coordinates = kernel.compute_coordinates(old), kernel.compute_coordinates(new)
        state = kernel.compute_state(old_coordinates)
        trend, kernel_sum = self._evaluate_trend(old), self._evaluate_kernel_sum(state)
        for group in groups:
            # The last entry stands for the constant, whose input index is -1.
            is_swapped_input = np.zeros(a.shape[1] + 1, bool)
            is_swapped_input[list(group)] = True
            is_swapped = is_swapped_input[basis.input_indices]
            values = trend + (new[is_swapped] - old[is_swapped]).T @ self._feature_weights[is_swapped]
            if (is_affected := is_swapped[terms].any(axis=1)).any():
                factors = terms[is_affected]
                new_terms = np.where(is_swapped[factors, None], new[factors], old[factors]).prod(axis=1)
                values += (new_terms - old[factors].prod(axis=1)).T @ self._term_weights[is_affected]
            if kernel_inputs := [i for i in group if i in kernel.input_slices]:
                new_state = kernel.update_state(state, old_coordinates, new_coordinates, kernel_inputs)
                yield (values + self._evaluate_kernel_sum(new_state)).T
            else:
                yield (values + kernel_sum).T


def _sample_antithetic(rng: np.random.Generator, size: int, pair_count: int, std: float) -> Matrix:
    """Return normal variates of shape (size, 2 · pair_count), in which adjacent columns are opposite."""
    return np.kron(rng.normal(size=(pair_count, size)).T, [std, -std])
