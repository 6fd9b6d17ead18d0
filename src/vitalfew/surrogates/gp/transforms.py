"""Output transforms (warps) of the Box-Cox family, which `likelihood.select_targets` chooses among.

The global surrogates use its logarithmic member with a continuous shift, and the optimizer's local GPs a few
fixed powers and shifts. Each inverse turns linear outside the training range, which bounds extrapolation.

Box and Cox, "An analysis of transformations", Journal of the Royal Statistical Society B 26, 1964.
Snelson, Rasmussen and Ghahramani, "Warped Gaussian processes", NIPS 2003.
"""

from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np

from vitalfew.surrogates.gp.likelihood import ProfileFit, select_targets
from vitalfew.surrogates.gp.posterior import Posterior
from vitalfew.utils.arrays import Matrix, Vector

# The Box-Cox power that stands for a logarithm, which is the limit at 0.
LOG_POWER = 1e-6


@dataclass(frozen=True)
class TransformSettings:
    # The largest absolute warp of a `LogTransform`.
    max_warp: float = 9.0
    # A smaller absolute warp counts as 0.
    min_warp: float = 1e-3
    # The changes of the warp that one update tries.
    warp_steps: tuple[float, ...] = (
        0,
        1,
        -1,
        0.4,
        -0.4,
        0.15,
        -0.15,
        0.05,
        -0.05,
        0.015,
        -0.015,
        0.004,
        -0.004,
    )
    # The log prior odds against any warp.
    warp_penalty: float = 2.0
    # The log prior odds against each unit of warp.
    penalty_per_warp: float = 0.3
    # The inverse turns linear this far beyond the largest logarithm of a training value.
    extrapolation_margin: float = 2.0
    # An output with fewer distinct values is not warped.
    min_distinct_values: int = 10
    # Box-Cox candidates: the distances of a logarithm's pole from the values, in units of their range.
    pole_distances: tuple[float, ...] = (0.3, 1.5)
    # The log prior odds against each of those logarithms.
    pole_penalty: float = 3.0
    # Box-Cox candidates: the powers of an output that does not change sign.
    powers: tuple[float, ...] = (-1, LOG_POWER, 2)
    # The log prior odds against each of those powers.
    power_penalty: float = 1.5


SETTINGS = TransformSettings()


@dataclass(frozen=True)
class LogTransform:
    """g(y) = log(1 + (eʷ - 1) y) / w, standardized, for an output y that is scaled to [0, 1].

    It is linear as the warp w nears 0, and a positive output's logarithm at w = log(largest / smallest).
    """

    # Positive for a long right tail, and negative for a long left tail.
    warp: float
    mean: float
    std: float

    @classmethod
    def from_outputs(cls, y: Vector, warp: float) -> LogTransform:
        """Return the transform with this `warp` that standardizes `y`."""
        if abs(warp) < SETTINGS.min_warp:
            warp = 0.0
        warped = cls(warp, 0.0, 1.0).transform(y)
        # Written out, since the overhead of NumPy's `mean` and `std` dominates `select_warp` on few rows.
        mean = float(warped.sum()) / len(y)
        return cls(warp, mean, sqrt(np.square(warped - mean).sum() / len(y)) or 1.0)

    def transform(self, y: Vector) -> Vector:
        warped = np.log1p(y * np.expm1(self.warp)) / self.warp if self.warp else y
        return (warped - self.mean) / self.std

    def inverse_transform(self, latent: Matrix) -> Matrix:
        warped = self.mean + self.std * latent
        if not self.warp:
            return warped
        exponent = self.warp * warped
        capped = np.minimum(exponent, max(self.warp, 0) + SETTINGS.extrapolation_margin)
        return (np.exp(capped) * (1 + exponent - capped) - 1) / np.expm1(self.warp)

    def compute_log_jacobian(self, y: Vector) -> float:
        """Return Σ log g'(y), which makes likelihoods under different warps comparable."""
        rate = np.expm1(self.warp)
        derivatives = rate / self.warp / (1 + y * rate) if self.warp else np.ones(len(y))
        return float(np.log(derivatives / self.std).sum())


def compute_warp_limits(y: Vector) -> tuple[float, float]:
    """Return the bounds of the warp for `y`, which is scaled to [0, 1].

    Stretching an end at which values are tied would raise the likelihood without limit.
    """
    if len(np.unique(y)) < SETTINGS.min_distinct_values:
        return 0.0, 0.0
    has_low_ties, has_high_ties = ((abs(y - end) < 1e-9).sum() > 2 for end in (0, 1))
    return 0.0 if has_high_ties else -SETTINGS.max_warp, 0.0 if has_low_ties else SETTINGS.max_warp


def compute_warp_penalty(warp: float) -> float:
    """Return the log prior odds against `warp`."""
    return SETTINGS.warp_penalty + SETTINGS.penalty_per_warp * abs(warp) if warp else 0.0


def select_warp(posterior: Posterior, y: Vector, warp: float, limits: tuple[float, float]) -> float:
    """Return the most probable warp of `y` near `warp` and within `limits`, given `posterior`."""
    warps = (warp + np.array(SETTINGS.warp_steps)).clip(*limits)
    candidates = [LogTransform.from_outputs(y, candidate_warp) for candidate_warp in warps]
    targets = np.array([candidate.transform(y) for candidate in candidates])
    log_weights = [
        candidate.compute_log_jacobian(y) - SETTINGS.penalty_per_warp * abs(candidate.warp)
        for candidate in candidates
    ]
    return candidates[select_targets(posterior, targets, np.array(log_weights)).candidate_index].warp


@dataclass(frozen=True)
class BoxCoxTransform:
    """g(y) = ((1 + c (y - y₀))^λ - 1) / (c λ), which has the output's units and slope 1 at y₀.

    The fields y₀, c and λ are scalars, or arrays with one entry per output.
    """

    origin: Any
    rate: Any
    power: Any

    def inverse_transform(self, latent: Any) -> tuple[Any, Any]:
        """Return the output and its derivative by `latent`. Near a pole, it continues linearly."""
        scaled = self.rate * self.power * latent
        bounded = np.clip(scaled, -0.9, np.expm1(20 * abs(self.power)))
        logarithm = (np.log1p(bounded) / self.power).clip(-40, 40)
        derivative = np.exp((1 - self.power) * logarithm)
        extrapolation = derivative * (scaled - bounded) / (self.rate * self.power)
        return self.origin + np.expm1(logarithm) / self.rate + extrapolation, derivative


class BoxCoxCandidates:
    """Box-Cox transforms of `y` about `y[0]`. The first is linear, and is the only one if `is_linear`.

    `targets` holds the transformed values, of shape (candidates, rows).
    """

    def __init__(self, y: Vector, *, is_linear: bool) -> None:
        changes = y - y[0]
        if not np.ptp(changes) > 0:
            changes[-1] = 1e-12 * (abs(y[0]) + 1e-100)
        low, high = min(changes.min(), 0), max(changes.max(), 0)
        # Each is a rate, a power and a log prior.
        candidates = [(1e-9 / (high - low), 1.0, 0.0)]
        if not is_linear:
            for relative_distance in SETTINGS.pole_distances:
                distance = relative_distance * (high - low)
                rates = 1 / (distance - low), -1 / (distance + high)
                candidates += [(rate, LOG_POWER, -SETTINGS.pole_penalty) for rate in rates]
            if (y * np.sign(y[0]) > 1e-9 * abs(y).max()).all():
                candidates += [(1 / y[0], power, -SETTINGS.power_penalty) for power in SETTINGS.powers]
        self._origin = y[0]
        self._rates, self._powers, log_priors = np.array(candidates).T
        logarithms = np.log1p(np.outer(self._rates, changes))
        self.targets = np.expm1(self._powers[:, None] * logarithms) / (self._rates * self._powers)[:, None]
        self._log_weights = log_priors + (self._powers - 1) * logarithms.sum(axis=1)

    def select_transform(self, posterior: Posterior) -> tuple[BoxCoxTransform, ProfileFit]:
        """Return the most probable transform under `posterior`'s covariance, and its fit."""
        fit = select_targets(posterior, self.targets, self._log_weights)
        index = fit.candidate_index
        return BoxCoxTransform(self._origin, self._rates[index], self._powers[index]), fit
