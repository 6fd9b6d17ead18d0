"""A multi-output GP about a center, in which all outputs share one kernel.

A measured curve may have thousands of points, and one factorization then serves them all. With x the step
from the center, ⟨x, x'⟩ = Σ wᵢ xᵢ x'ᵢ, and wᵢ proportional to the size of input i's effect,

    k(x, x') = 1 + ⟨x, x'⟩ + c (⟨x, x'⟩² + Σ wᵢ xᵢ² x'ᵢ²)

Each row also has an error of variance e ⟨x, x⟩³ + nugget. The values of c, e and the nugget maximize the
likelihood on a grid, so the nugget also absorbs a solver's numerical noise. Each output has its own signal
variance, which is large enough for the nugget to cover the simulator's known errors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from vitalfew.surrogates.gp.local_kernels import QuadraticKernel
from vitalfew.surrogates.gp.posterior import Posterior
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class SharedKernelSettings:
    # The grid of c.
    curvatures: tuple[float, ...] = (1e-4, 0.03, 0.3, 3.0)
    # The grid of e / c².
    truncation_ratios: tuple[float, ...] = (0.1, 3.0, 100.0)
    # The grid of the nugget.
    nuggets: tuple[float, ...] = (1e-13, 1e-10, 1e-8, 1e-6, 1e-4)
    # If the known errors imply a larger nugget than this, the grid is multiples of the implied nugget.
    max_negligible_error_ratio: float = 1e-6
    # Those multiples.
    error_ratio_factors: tuple[float, ...] = (0.3, 1, 3)
    # The value of c in the pilot fit, which determines w.
    pilot_curvature: float = 0.03
    # The value of e in the pilot fit.
    pilot_truncation: float = 1.0
    # The nugget of the pilot fit, in addition to the implied one.
    pilot_nugget: float = 1e-8
    # The smallest wᵢ, relative to the largest.
    min_input_weight: float = 0.01
    # Added to the diagonal of the covariance, relative to its trace.
    relative_jitter: float = 1e-15
    # The nearest rows that are used, per input.
    rows_per_input: int = 4
    # The number of rows that are used if that is fewer.
    min_rows: int = 40
    # The likelihood is evaluated on a subsample of at most this many outputs.
    max_likelihood_outputs: int = 64


SETTINGS = SharedKernelSettings()


class _Candidate(NamedTuple):
    kernel: QuadraticKernel
    nugget: float
    posterior: Posterior


class SharedKernelGP:
    """A GP of the outputs' changes from their values at the nearest row.

    Parameters
    ----------
    steps : ndarray of shape (rows, inputs)
        The evaluated points, relative to the center.
    values : ndarray of shape (rows, outputs)
    error_stds : ndarray of shape (outputs,) or float
        The standard deviations of the simulator's known errors.
    """

    def __init__(self, steps: Matrix, values: Matrix, error_stds: Vector | float = 0.0) -> None:
        input_count = steps.shape[1]
        rows = np.argsort((steps**2).sum(axis=1), kind="stable")
        rows = rows[: max(SETTINGS.rows_per_input * input_count, SETTINGS.min_rows)]
        self._x, self._center_values = steps[rows], values[rows[0]]
        self._changes = values[rows] - self._center_values
        self._error_variances = np.broadcast_to(np.square(error_stds), values.shape[1])
        # The nugget that the errors imply, given that the kernel's variance is about a step's squared length.
        error_ratio = self._error_variances.sum() * np.square(self._x).sum()
        error_ratio /= np.square(self._changes).sum() + self._error_variances.sum() + 1e-300

        pilot_errors = [(SETTINGS.pilot_truncation, SETTINGS.pilot_nugget + error_ratio)]
        (pilot,) = self._build_candidates(np.ones(input_count), SETTINGS.pilot_curvature, pilot_errors)
        self._set_model(pilot)
        effects = np.linalg.norm(self.predict_jacobian(np.zeros(input_count)), axis=0) + 1e-100
        weights = (effects / effects.max(initial=0)).clip(SETTINGS.min_input_weight)
        self._set_model(max(self._iterate_grid(weights, error_ratio), key=self._compute_log_likelihood))

    def _iterate_grid(self, weights: Vector, error_ratio: float) -> Iterator[_Candidate]:
        nuggets = SETTINGS.nuggets
        if error_ratio > SETTINGS.max_negligible_error_ratio:
            nuggets = tuple(error_ratio * factor for factor in SETTINGS.error_ratio_factors)
        for curvature in SETTINGS.curvatures:
            truncations = [ratio * curvature**2 for ratio in SETTINGS.truncation_ratios]
            yield from self._build_candidates(weights, curvature, list(product(truncations, nuggets)))

    def _build_candidates(
        self, weights: Vector, curvature: float, error_models: Sequence[tuple[float, float]]
    ) -> Iterator[_Candidate]:
        """Yield a candidate with w = `weights` and c = `curvature` for each (e, nugget) of `error_models`."""
        kernel = QuadraticKernel(weights, curvature * weights, weights, curvature)
        gram, cubed_norms = kernel.compute_covariance(self._x, self._x), (self._x**2 @ weights) ** 3
        jitter = SETTINGS.relative_jitter * float(gram.trace())
        for truncation, nugget in error_models:
            yield _Candidate(
                kernel, nugget, Posterior(gram + np.diag(truncation * cubed_norms), nugget + jitter)
            )

    def _compute_log_likelihood(self, candidate: _Candidate) -> float:
        """Return the sum over a subsample of the outputs, each with its signal variance profiled out."""
        outputs = slice(None, None, self._changes.shape[1] // SETTINGS.max_likelihood_outputs + 1)
        squares, variances = self._estimate_signal_variances(candidate, outputs)
        squares, variances = squares[variances > 0], variances[variances > 0]
        deviance = (len(self._x) - 1) * np.log(variances).sum() + (squares / variances).sum()
        return float(-(deviance + len(variances) * candidate.posterior.log_determinant) / 2)

    def _estimate_signal_variances(self, candidate: _Candidate, outputs: slice) -> tuple[Vector, Vector]:
        """Return yᵀK⁻¹y for each of `outputs`, and its signal variance."""
        squares = np.square(candidate.posterior.whiten_values(self._changes[:, outputs])).sum(axis=0)
        estimates = squares / max(len(self._x) - 1, 1)
        return squares, np.maximum(estimates, self._error_variances[outputs] / candidate.nugget)

    def _set_model(self, candidate: _Candidate) -> None:
        self._model, self._alphas = candidate, candidate.posterior.solve_covariance(self._changes)

    def __call__(self, step: Vector) -> Vector:
        """Return the posterior mean of every output at `step`."""
        return (
            self._center_values + self._model.kernel.compute_covariance_vector(self._x, step) @ self._alphas
        )

    def predict_jacobian(self, step: Vector) -> Matrix:
        """Return the Jacobian of the posterior mean at `step`, of shape (outputs, inputs)."""
        return self._alphas.T @ self._model.kernel.compute_covariance_jacobian(self._x, step)

    def compute_jacobian_covariance(self) -> tuple[Vector, Matrix]:
        """Return (v, C), where output j's gradient at the center has the covariance v[j] · C."""
        kernel, _, posterior = self._model
        whitened = posterior.whiten_values(self._x * kernel.linear_variances)
        variances = self._estimate_signal_variances(self._model, slice(None))[1]
        return variances, np.diag(kernel.linear_variances) - whitened.T @ whitened
