"""The model of the global GPs: Bayesian regression on basis features, plus an interaction kernel.

The transformed output has the covariance K = ΦᵀVΦ + kernel + noise variance · I. The regressors Φ are the
features and any explicit product terms, and V holds their prior variances.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vitalfew.surrogates.basis import FEATURE_GROUP_COUNT, SHAPE_GROUP, Basis, ChangePoint
from vitalfew.surrogates.gp.input_warping import WarpedBasis
from vitalfew.surrogates.gp.likelihood import compute_evidence_gain
from vitalfew.surrogates.gp.posterior import Posterior, add_to_diagonal
from vitalfew.surrogates.gp.priors import PRIORS_BY_NAME, Prior
from vitalfew.surrogates.gp.transforms import LogTransform, select_warp
from vitalfew.utils.arrays import Matrix, Vector

# The number of factors that an explicit term can have, which is also its width in stored states.
MAX_TERM_ORDER = 4
NO_PERTURBATIONS = np.empty(0, int)


@dataclass(frozen=True)
class FeatureModelSettings:
    # The prior variance of the constant.
    constant_variance: float = 3.0
    # Added to the fitted noise variance.
    min_noise_variance: float = 1e-8
    # A perturbation's additional noise variance, so that all changes far below the tolerance count alike.
    perturbation_noise_variance: float = 1e-3
    # The largest fraction of the rows that a robust prior may treat as outliers.
    max_outlier_fraction: float = 0.12
    # The prior expectation of their number.
    expected_outlier_count: int = 2


SETTINGS = FeatureModelSettings()


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    prior: Prior
    basis: Basis
    # Of shape (inputs, LOG_VARIANCE_COUNT): each input's feature groups, and then its interaction modes.
    log_variances: Matrix
    # Which inputs the kernel covers.
    is_interacting: Vector
    # Of shape (terms, MAX_TERM_ORDER): the features whose product each term is, padded with the constant.
    terms: Matrix
    term_variances: Vector
    log_noise: float
    log_amplitude: float
    # That of the output's `LogTransform`.
    warp: float

    @cached_property
    def main_variances(self) -> Vector:
        """The prior variance of each feature's coefficient."""
        basis = self.basis
        columns = np.minimum(basis.feature_groups, FEATURE_GROUP_COUNT)
        variances = np.exp(self.log_variances)[basis.input_indices, columns] * basis.variance_shares
        variances[0] = SETTINGS.constant_variance
        return variances

    @cached_property
    def interaction_variances(self) -> Matrix:
        """Each feature's variance in the kernel, of shape (interaction modes, features)."""
        basis, main, modes = self.basis, self.main_variances, list(self.prior.interaction_modes)
        variances = np.zeros_like(self.log_variances)
        variances[:, modes] = np.exp(self.log_variances[:, modes]) * self.is_interacting[:, None]
        mixtures = [
            np.where(basis.input_indices >= 0, main, 0) / basis.sum_by_input(main)[basis.input_indices],
            self.prior.padded_mixture[basis.feature_groups] * basis.variance_shares,
            basis.feature_groups == SHAPE_GROUP,
        ]
        return variances[basis.input_indices, FEATURE_GROUP_COUNT:].T * mixtures

    @cached_property
    def importance(self) -> Vector:
        """The prior variance of all effects that involve each input."""
        variances = self.main_variances + self.interaction_variances.sum(axis=0)
        np.add.at(variances, self.terms, self.term_variances[:, None])
        return self.basis.sum_by_input(variances)

    def to_state(self, initial_basis: Basis) -> dict[str, Any]:
        """Return JSON data, with only the shapes that differ from those of `initial_basis`."""
        tables = zip(self.basis.tables, initial_basis.tables, strict=True)
        shapes = [
            [i, table.values[-1].tolist()]
            for i, (table, initial_table) in enumerate(tables)
            if (table.values[-1] != initial_table.values[-1]).any()
        ]
        return {
            "family": self.prior.name,
            "shapes": shapes,
            "input_warps": self.basis.warps.tolist() if isinstance(self.basis, WarpedBasis) else None,
            "breaks": [list(change_point) for change_point in self.basis.change_points],
            "terms": self.terms.tolist(),
            "log_variances": self.log_variances.tolist(),
            "interacting": self.is_interacting.tolist(),
            "term_variances": self.term_variances.tolist(),
            "log_noise": float(self.log_noise),
            "log_amplitude": float(self.log_amplitude),
            "warp": float(self.warp),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], initial_basis: Basis) -> Hyperparameters:
        basis: Basis
        if isinstance(initial_basis, WarpedBasis):
            basis = initial_basis.replace_warps(np.array(state["input_warps"]))
        else:
            tables = list(initial_basis.tables)
            for i, shape in state["shapes"]:
                tables[i] = tables[i].replace_shape(np.array(shape))
            basis = Basis(tuple(tables), tuple(ChangePoint(*fields) for fields in state["breaks"]))
        return cls(
            prior=PRIORS_BY_NAME[state["family"]],
            basis=basis,
            log_variances=np.array(state["log_variances"]),
            is_interacting=np.array(state["interacting"]),
            terms=np.array(state["terms"], int).reshape(-1, MAX_TERM_ORDER),
            term_variances=np.array(state["term_variances"]),
            log_noise=state["log_noise"],
            log_amplitude=state["log_amplitude"],
            warp=state["warp"],
        )


class FeaturePosterior(Posterior):
    """The posterior of the feature model at fixed hyperparameters.

    Parameters
    ----------
    params : Hyperparameters
    features : ndarray of shape (features, rows)
        `params.basis` at the training rows.
    y : ndarray of shape (rows,)
        The output, scaled to [0, 1].
    base_indices : ndarray of shape (perturbations,)
        The last rows may be perturbations of these rows. The rows before them are the design rows.
    extra_variances : ndarray of shape (features,) or float
        Added to `params.main_variances`.
    """

    def __init__(
        self,
        params: Hyperparameters,
        features: Matrix,
        y: Vector,
        base_indices: Vector = NO_PERTURBATIONS,
        extra_variances: Vector | float = 0,
    ) -> None:
        self.params, self.features, self.y, self.base_indices = params, features, y, base_indices
        self.design_row_count = len(y) - len(base_indices)
        self.perturbation_noise = np.zeros(len(y))
        self.perturbation_noise[self.design_row_count :] = SETTINGS.perturbation_noise_variance
        self.kernel = params.prior.kernel_class(
            features,
            params.basis.input_indices,
            params.interaction_variances.sum(axis=0),
            np.exp(params.log_amplitude),
        )
        self.regressors = np.vstack([features, features[params.terms].prod(axis=1)])
        self.regressor_variances = np.r_[params.main_variances + extra_variances, params.term_variances]
        scaled = self.regressors * np.sqrt(self.regressor_variances)[:, None]
        self.gram = self.kernel.compute_gram()
        self.covariance = self.gram + scaled.T @ scaled
        add_to_diagonal(self.covariance, self.perturbation_noise)
        jitter = SETTINGS.min_noise_variance + 1e-12 * self.covariance.trace()
        super().__init__(self.covariance, np.exp(params.log_noise) + jitter)
        self._set_warp(params.warp)
        self.outlier_rows: list[int] = []
        # The log prior odds against a row being an outlier.
        self._outlier_penalty = np.log(len(y) / SETTINGS.expected_outlier_count)
        if params.prior.is_robust:
            self._downweight_outliers()

    def _set_warp(self, warp: float) -> None:
        self.transform = LogTransform.from_outputs(self.y, warp)
        self.set_targets(self.transform.transform(self.y))

    def update_warp(self, limits: tuple[float, float]) -> None:
        """Set `transform` to the most probable one near `params.warp` and within `limits`."""
        self._set_warp(select_warp(self, self.y, self.params.warp, limits))

    def _downweight_outliers(self) -> None:
        """Greedily give rows the additional noise variance that brings their leave-one-out z-score to 1.

        This updates `precision`, `log_determinant` and `alpha`, but not `factor`.

        Ament and others, "Robust Gaussian processes via relevance pursuit", NeurIPS 2024.
        """
        row_count = len(self.y)
        while len(self.outlier_rows) < SETTINGS.max_outlier_fraction * row_count:
            row = int(self.squared_z_scores.argmax())
            squared_z = self.squared_z_scores[row]
            scale = max(1, self.targets @ self.alpha / row_count)
            if compute_evidence_gain(squared_z / scale) < self._outlier_penalty:
                return
            column = self.precision[row].copy()
            self.precision -= np.outer(column, column * (1 - 1 / squared_z) / column[row])
            self.log_determinant += np.log(squared_z)
            self.set_targets(self.targets)
            self.outlier_rows.append(row)

    @property
    def loo_residuals(self) -> Vector:
        """Those of the design rows. Each is left out with its perturbations, which would leak its value."""
        residuals = super().loo_residuals[: self.design_row_count]
        for rows, blocks in self._iterate_perturbation_blocks():
            residuals[rows[:, 0]] = np.linalg.solve(blocks, self.alpha[rows, None])[:, 0, 0]
        return residuals

    @property
    def loo_variances(self) -> Vector:
        """The variances of `loo_residuals` under the model."""
        variances = super().loo_variances[: self.design_row_count]
        for rows, blocks in self._iterate_perturbation_blocks():
            variances[rows[:, 0]] = np.linalg.inv(blocks)[:, 0, 0]
        return variances

    def _iterate_perturbation_blocks(self) -> Iterator[tuple[Matrix, Matrix]]:
        """For the bases with m perturbations each, for each m, yield their rows and their blocks of K⁻¹.

        The rows have the shape (bases, 1 + m), with the base first.
        """
        bases, counts = np.unique(self.base_indices, return_counts=True)
        for count in np.unique(counts):
            batch = bases[counts == count]
            perturbations = np.nonzero(batch[:, None] == self.base_indices)[1].reshape(-1, count)
            rows = np.c_[batch, self.design_row_count + perturbations]
            yield rows, self.precision[rows[:, :, None], rows[:, None]]

    @property
    def loo_mse(self) -> float:
        """The mean square of `loo_residuals`, which is never 0."""
        return float(np.mean(self.loo_residuals**2)) + 1e-300

    @property
    def log_marginal_likelihood(self) -> float:
        """That of `y`, up to a constant, less the penalties of its outliers."""
        half_deviance = (self.log_determinant + self.targets @ self.alpha) / 2
        penalty = len(self.outlier_rows) * self._outlier_penalty
        return self.transform.compute_log_jacobian(self.y) - (half_deviance + penalty)

    @property
    def null_log_likelihood(self) -> float:
        """`log_marginal_likelihood` for pure noise, K = I."""
        return self.transform.compute_log_jacobian(self.y) - len(self.y) / 2

    def compute_scale_terms(self, precision: Matrix, alpha: Vector, kernel_terms: Matrix) -> Matrix:
        """Return the gradient terms of `log_noise` and of `log_amplitude`, as two rows.

        `kernel_terms` are those of each feature's log variance in the kernel, of shape (2, features).
        """
        noise = np.exp(self.params.log_noise) * np.array([precision.trace(), alpha @ alpha])
        # The kernel is homogeneous of degree 1 in its amplitude and its variances together.
        amplitude = [np.vdot(precision, self.gram), alpha @ self.gram @ alpha] - kernel_terms.sum(axis=1)
        return np.array([noise, amplitude])
