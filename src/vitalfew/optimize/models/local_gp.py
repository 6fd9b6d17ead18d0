"""The optimizer's GP of one output about a center, which learns each input's relevance to that output.

With x the step from the center, relevances p and q that each sum to 1, and ⟨x, x'⟩ = Σ qᵢ xᵢ x'ᵢ:

    k(x, x') = 1 + a Σ pᵢ xᵢ x'ᵢ + b Σ qᵢ xᵢ² x'ᵢ² + c ⟨x, x'⟩² + d Matérn₅⸝₂(‖x - x'‖ / length scale)

Each row also has an error of variance 100 e ⟨x, x⟩³ + nugget, so that distant rows weigh less than near ones.
The logarithms of all these have normal priors, and each iteration takes one Newton step towards their
posterior mode, with the overall scale σ² of the covariance profiled out.
"""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vitalfew.surrogates.gp.likelihood import compute_newton_step
from vitalfew.surrogates.gp.local_kernels import LocalGram, QuadraticMaternKernel
from vitalfew.surrogates.gp.posterior import Posterior, add_to_diagonal
from vitalfew.surrogates.gp.transforms import BoxCoxCandidates
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class LocalGPSettings:
    # The prior medians of a, b, c, d, e and the nugget.
    median_amplitudes: tuple[float, ...] = (1, 1, 1, 0.02, 0.1, 1e-10)
    # The prior standard deviations of their logarithms.
    log_amplitude_stds: tuple[float, ...] = (0.8, 1.2, 1.2, 1.2, 1.6, 3.3)
    # The prior precision of the log nugget about a noise variance that replicates have measured.
    measured_noise_precision: float = 0.5
    # The prior standard deviation of log p.
    linear_relevance_std: float = 2.0
    # The prior mean of log q, over log p.
    relevance_coupling: float = 0.7
    # The prior standard deviation of log q about that mean.
    quadratic_relevance_std: float = 1.5
    # The prior median of 5 / length scale².
    median_roughness: float = 50.0
    # The prior precision of its logarithm.
    log_roughness_precision: float = 0.5
    # Added to the curvature in that logarithm.
    roughness_damping: float = 0.25
    # The fraction of its Newton step that an iteration takes.
    learning_rate: float = 0.8
    # A further factor of the log roughness's step.
    roughness_rate: float = 0.7
    # Added to the diagonal of the covariance, relative to the diagonal's mean.
    relative_jitter: float = 1e-12
    # A fit with at most this many new rows runs one iteration.
    max_incremental_rows: int = 5
    # The iterations of a fit with more new rows.
    batch_iteration_count: int = 3
    # The iterations of the first such fit, to which two are added for each row per input.
    min_initial_iterations: int = 6
    # The most iterations of that fit.
    max_initial_iterations: int = 20


SETTINGS = LocalGPSettings()


class LocalPosterior(Posterior):
    """The posterior of the transformed output, which has the output's units and slope at the first row."""

    def __init__(
        self,
        kernel: QuadraticMaternKernel,
        x: Matrix,
        covariance: Matrix,
        nugget: float,
        candidates: BoxCoxCandidates,
    ) -> None:
        super().__init__(covariance, SETTINGS.relative_jitter * (covariance.trace() / len(x)))
        self.kernel, self.x = kernel, x
        self.transform, (index, self.alpha, self.signal_variance) = candidates.select_transform(self)
        self.targets = candidates.targets[index]
        self.noise_std = float(np.sqrt(nugget * self.signal_variance))
        # The rows of `precision`: `x`, and then any pending points.
        self._conditioning_points = x

    def predict_std(self, step: Vector) -> tuple[float, Vector]:
        """Return the standard deviation of the noise-free output at `step`, and its gradient."""
        variance, half_gradient = self.kernel.compute_conditional_variance(
            self._conditioning_points, self.precision, step
        )
        std = np.sqrt(max(variance, 1e-14) * self.signal_variance)
        return float(std), half_gradient * self.signal_variance / std

    def condition_on_pending(self, steps: Matrix) -> Self:
        """Return a copy with the variance that it will have once `steps` are evaluated."""
        conditioned = copy(self)
        conditioned.precision = self.extend_precision(
            self.kernel.compute_covariance(self._conditioning_points, steps),
            self.kernel.compute_covariance(steps, steps),
            self.noise_std**2 / self.signal_variance,
        )
        conditioned._conditioning_points = np.vstack([self._conditioning_points, steps])
        return conditioned


class LocalGP:
    """Keeps its hyperparameters between fits, since one more row changes them little."""

    def __init__(self, input_count: int, *, is_warped: bool = True) -> None:
        self._log_p, self._log_q = np.zeros((2, input_count))
        self._amplitudes, self._log_roughness = np.array(SETTINGS.median_amplitudes), 0.0
        self._is_warped, self._evaluation_count = is_warped, 0

    def fit(self, x: Matrix, y: Vector, evaluation_count: int, noise_std: float = 0.0) -> LocalPosterior:
        """Return the posterior given the steps `x` and the outputs `y`, and update the hyperparameters.

        The rows are the nearest of `evaluation_count` so far. `noise_std` is the noise that replicates show.
        """
        candidates = BoxCoxCandidates(y, is_linear=not self._is_warped or noise_std > 0)
        if evaluation_count - self._evaluation_count <= SETTINGS.max_incremental_rows:
            iteration_count = 1
        elif self._evaluation_count:
            iteration_count = SETTINGS.batch_iteration_count
        else:
            iteration_count = SETTINGS.min_initial_iterations + len(x) // x.shape[1] * 2
            iteration_count = min(iteration_count, SETTINGS.max_initial_iterations)
        self._evaluation_count = evaluation_count
        for _ in range(iteration_count):
            posterior = self._run_iteration(x, candidates, noise_std)
        return posterior

    def _run_iteration(self, x: Matrix, candidates: BoxCoxCandidates, noise_std: float) -> LocalPosterior:
        """Return the posterior at the current hyperparameters, and then step them."""
        if noise_std and self._amplitudes[-1] < 1e-6:
            self._amplitudes[-1] = 0.01 * noise_std**2 / candidates.targets[0].var()
        p, q = (weights / weights.sum() for weights in np.exp([self._log_p, self._log_q]))
        a, b, c, d, e, nugget = self._amplitudes
        roughness = SETTINGS.median_roughness * np.exp(self._log_roughness)
        kernel = QuadraticMaternKernel(a * p, b * q, q, c, d, roughness)
        gram = LocalGram(kernel, x)
        truncation_variances = e * 100 * gram.squared_norms**3
        add_to_diagonal(gram.matrix, truncation_variances + nugget)
        posterior = LocalPosterior(kernel, x, gram.matrix, nugget, candidates)

        alpha, diagonal = posterior.alpha / np.sqrt(posterior.signal_variance), posterior.precision.diagonal()
        terms = gram.compute_gradient_terms(posterior.precision, alpha)
        amplitude_terms = [
            terms.linear.sum(axis=1),
            terms.quadratic.sum(axis=1),
            terms.product,
            terms.matern,
            (diagonal @ truncation_variances, alpha**2 @ truncation_variances),
            (nugget * diagonal.sum(), nugget * alpha @ alpha),
        ]
        self._update_amplitudes(np.array(amplitude_terms).T, noise_std**2 / posterior.signal_variance)
        # Scaling the whole metric scales the roughness once and c twice.
        self._update_roughness(terms.metric.sum(axis=1) - 2 * terms.product)
        self._update_relevances(terms.linear, terms.quadratic + terms.metric)
        return posterior

    def _update_amplitudes(self, gradient_terms: Matrix, measured_nugget: float) -> None:
        """Only their ratios matter, since σ² is estimated."""
        precisions = 1 / np.array(SETTINGS.log_amplitude_stds) ** 2
        deviations = np.log(self._amplitudes / SETTINGS.median_amplitudes)
        deviations -= (deviations[:-1] * precisions[:-1]).sum() / precisions[:-1].sum()
        if measured_nugget:
            precisions[-1] = SETTINGS.measured_noise_precision
            deviations[-1] = np.log(self._amplitudes[-1] / measured_nugget)
        amplitudes = self._amplitudes * np.exp(
            _compute_step(gradient_terms, precisions * deviations, precisions)
        )
        self._amplitudes = amplitudes * 3.3 / (amplitudes[:3].sum() + 100 * amplitudes[3])

    def _update_roughness(self, gradient_terms: Vector) -> None:
        precision = SETTINGS.log_roughness_precision
        curvature = precision + SETTINGS.roughness_damping
        step = _compute_step(gradient_terms, precision * self._log_roughness, curvature)
        self._log_roughness += SETTINGS.roughness_rate * float(step)

    def _update_relevances(self, p_terms: Matrix, q_terms: Matrix) -> None:
        p_precision = 1 / SETTINGS.linear_relevance_std**2
        q_precision, coupling = 1 / SETTINGS.quadratic_relevance_std**2, SETTINGS.relevance_coupling
        q_deviations = self._log_q - coupling * self._log_p
        self._log_p += _compute_step(
            p_terms,
            p_precision * self._log_p - coupling * q_precision * q_deviations,
            p_precision + coupling**2 * q_precision,
        )
        self._log_q += _compute_step(q_terms, q_precision * q_deviations, q_precision)
        self._log_p -= self._log_p.sum() / len(self._log_p)
        self._log_q -= self._log_q.sum() / len(self._log_q)


def _compute_step(gradient_terms: Any, prior_gradient: Any, prior_curvature: Any) -> Any:
    return SETTINGS.learning_rate * compute_newton_step(gradient_terms, prior_gradient, prior_curvature)
