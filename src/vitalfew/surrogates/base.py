"""The interface through which the rest of vitalfew uses a fitted model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import stdtrit

from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.sobol import (
    ANTITHETIC_PAIR_COUNT,
    IndexPosterior,
    Integrand,
    build_pick_freeze_function,
    integrate_sobol_indices,
)
from vitalfew.utils.arrays import Groups, Matrix, Vector

# The predictions that the default `compute_sobol_indices` may cost.
MAX_PREDICTIONS = 6e4


def compute_t_critical_value(error_count: int) -> float:
    """Return a 95% interval's half-width in units of the RMS of `error_count` errors.

    That is the 97.5% quantile of Student's t, which heavy-tailed errors change little.
    """
    return float(stdtrit(error_count, 0.975))


class Surrogate(ABC):
    """A fitted model of one output. Inputs are standardized, and predictions are in the output's units.

    A subclass implements the four abstract methods and sets `held_out_rows`. The rest have defaults.
    """

    # The indices, among the rows passed to the fit, that the held-out predictions refer to.
    held_out_rows: Vector
    # Whether its evidence distinguishes the output from pure noise. None leaves that to its held-out errors.
    is_signal_detected: bool | None = None
    # Whether its main effects use all degrees of freedom, so that no row checks the fit.
    is_saturated: bool = False

    @abstractmethod
    def predict(self, x: Matrix) -> Vector:
        """Return the predictions at `x`, which has the shape (points, inputs)."""

    @abstractmethod
    def sample_posterior(self, x: Matrix, count: int) -> Matrix:
        """Return noise-free posterior samples at `x`, of shape (count, points).

        Every call evaluates the same functions, so differences between calls are meaningful.
        """

    @abstractmethod
    def predict_held_out_without(self, columns: Sequence[int]) -> Vector:
        """Predict each of `held_out_rows` by a fit that excludes both that row and the inputs `columns`."""

    @abstractmethod
    def get_state(self) -> dict[str, Any]:
        """Return JSON data from which `fit_surrogate` restores this model without a search."""

    @cached_property
    def held_out_predictions(self) -> Vector:
        """The prediction at each of `held_out_rows` by a fit that excludes that row."""
        return self.predict_held_out_without(())

    @property
    def noise_share(self) -> float:
        """The share of its held-out error that it attributes to noise, and not to unresolved structure."""
        return 1.0

    def get_robust_model(self) -> Surrogate | None:
        """Return a model that treats a few rows as outliers, if that fits the other rows much better."""
        return None

    def get_confirmation_model(self) -> Surrogate:
        """Return the model for a proposal that calls will confirm, whose samples need not be conservative."""
        return self.get_robust_model() or self

    def compute_error_scale(self, predictions: Vector) -> Vector:
        """Return the expected size of the error at each of `predictions`, up to a common factor."""
        return np.ones(len(predictions))

    def predict_interval(self, x: Matrix, held_out_rmse: float) -> Matrix:
        """Return the prediction and the ends of a 95% interval, noise included, of shape (3, points)."""
        predictions, scale = self.predict(x), held_out_rmse or 1.0
        posterior_std = scale * (
            (self.sample_posterior(x, 2 * ANTITHETIC_PAIR_COUNT) - predictions) / scale
        ).std(axis=0)
        half_width = compute_t_critical_value(len(self.held_out_rows)) * np.hypot(
            held_out_rmse, posterior_std
        )
        return np.array([predictions, predictions - half_width, predictions + half_width])

    def compute_sobol_indices(
        self, marginals: Sequence[Marginal], groups: Groups, *, main: bool, seed: int
    ) -> IndexPosterior:
        """Return the total indices of `groups`, or their `main` ones, for independent `marginals`."""
        # Scaled, so that no square overflows.
        center, scale = self.held_out_predictions.mean(), np.ptp(self.held_out_predictions) or 1.0
        mean = build_pick_freeze_function(lambda x: (self.predict(x) - center) / scale)
        samples = build_pick_freeze_function(
            lambda x: (self.sample_posterior(x, 2 * ANTITHETIC_PAIR_COUNT) - center) / scale
        )
        integrand = Integrand(
            1.0, mean, samples, np.ones(len(marginals)), MAX_PREDICTIONS / (len(groups) + 1)
        )
        return integrate_sobol_indices(
            [integrand], marginals, groups, main=main, seed=seed, row_count=len(self.held_out_rows)
        )

    def compute_alternative_indices(self, groups: Groups, *, main: bool = False) -> Matrix | None:
        """Return the indices under each model that fits equally well, or None if it considers only one.

        The shape is (models, samples, groups), with this model first.
        """
        return None
