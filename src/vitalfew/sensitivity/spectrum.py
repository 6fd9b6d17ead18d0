"""Sobol' indices from the Fourier spectrum of an output along the search curves of extended FAST.

On each curve one input, the focus, completes one cycle. The other inputs repeat `spacing` times, so their own
effects fall on the multiples of that frequency.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import fdtrc

from vitalfew.designs.fast_curves import SearchCurve
from vitalfew.sensitivity.uncertainty import has_significant_effect
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class SpectrumSettings:
    # A main effect is summed over the harmonics up to this multiple of the spacing.
    max_harmonic_ratio: int = 3
    # A sine term with the mean power divided by this halves a curve's weight at that harmonic.
    alias_discount: int = 10
    # Fractions of the variance below this are round-off.
    min_power: float = 1e-20


SETTINGS = SpectrumSettings()


def split_by_curve(y: Vector, curves: list[SearchCurve]) -> list[Matrix]:
    """Split `y` into one array for each of `curves`, of shape (focus inputs, spacing, period)."""
    ends = np.cumsum([len(curve.phases) * curve.length for curve in curves])
    segments = zip(np.split(y, ends[:-1]), curves, strict=True)
    return [segment.reshape(-1, curve.spacing, curve.period) for segment, curve in segments]


class Spectrum:
    """The spectrum of `outputs`, from `split_by_curve`. With a pooled variance of 1, powers are indices."""

    def __init__(self, outputs: list[Matrix], curves: list[SearchCurve]) -> None:
        self._curves = curves
        # The effect of the other inputs alone is the same in every period, so these differences cancel it.
        self._differences = [values - values[:, :1] for values in outputs]
        harmonic_limit = curves[0].spacing
        if len(curves) > 1:
            nyquist_limit = min(curve.length // 2 for curve in curves)
            harmonic_limit = min(SETTINGS.max_harmonic_ratio * harmonic_limit, nyquist_limit)
        self._harmonics = np.arange(1, harmonic_limit)
        # Of shape (curves, harmonics): whether the other inputs' frequencies mask the harmonic.
        self._is_masked = np.array([self._harmonics % curve.spacing == 0 for curve in curves])

    def compute_indices(self, index: str) -> Vector:
        """Return each input's index of the kind `index`: "total" or "main"."""
        if index == "total":
            return self.total_indices_by_curve.mean(axis=0)
        return _compute_powers(self._amplitudes).sum(axis=1)

    @cached_property
    def total_indices_by_curve(self) -> Matrix:
        """Of shape (curves, inputs): the power off the multiples of the spacing, plus the focus's on them."""
        unmasked_power = np.array([differences.var(axis=1).mean(axis=1) for differences in self._differences])
        # Other curves measure the masked harmonics, less the power that aliased interactions could explain.
        alias_power = np.nansum(self._amplitudes.imag**2, axis=2).mean(axis=0) / 2
        masked_power = self._is_masked @ _compute_powers(self._amplitudes).T
        return unmasked_power + np.maximum(masked_power - alias_power, 0)

    def compute_jackknife_main_indices(self) -> Matrix:
        """Return the main indices without each curve in turn, of shape (curves, inputs)."""
        subsets = (np.delete(self._amplitudes, index, axis=0) for index in range(len(self._curves)))
        return np.array([_compute_powers(amplitudes).sum(axis=1) for amplitudes in subsets])

    def has_main_effect(self, main_indices: Vector) -> bool:
        """Test whether any of `main_indices` exceeds the interactions that alias onto its harmonics."""
        harmonic_count = len(self._harmonics)
        degrees_of_freedom = sum(curve.length - curve.period for curve in self._curves) - harmonic_count
        interactions = self.compute_indices("total") - main_indices
        background = np.maximum(interactions / degrees_of_freedom, SETTINGS.min_power)
        f_statistics = 1 + np.maximum(main_indices, 0) / harmonic_count / background
        return has_significant_effect(fdtrc(harmonic_count, degrees_of_freedom, f_statistics))

    @cached_property
    def _amplitudes(self) -> Matrix:
        """Complex amplitudes of shape (curves, inputs, harmonics), with NaN for a masked harmonic."""
        amplitudes = []
        for differences, curve, is_masked in zip(
            self._differences, self._curves, self._is_masked, strict=True
        ):
            transform = (
                np.fft.rfft(differences.reshape(len(differences), -1))[:, self._harmonics] * 2 / curve.length
            )
            # Phases are measured from the peak of the focus, about which any function of it is even.
            cycles = np.outer(np.array(curve.phases) - 0.25, self._harmonics)
            shifted = transform * np.exp(-2j * np.pi * cycles)
            amplitudes.append(np.where(is_masked, complex(np.nan, np.nan), shifted))
        return np.array(amplitudes)


def _compute_powers(amplitudes: Matrix) -> Matrix:
    """Return powers of shape (inputs, harmonics), from products between curves, in which aliases cancel.

    An aliased interaction has a random phase, so it appears in the sine term, where a main effect is zero.
    A curve with a large sine term therefore gets a small weight.
    """
    alias_powers = amplitudes.imag**2
    mean_alias_power = np.nanmean(alias_powers, axis=(0, 2), keepdims=True)
    floor = mean_alias_power / SETTINGS.alias_discount + SETTINGS.min_power
    weights = np.nan_to_num(floor / (alias_powers + floor))
    cosines = np.nan_to_num(amplitudes.real)
    cross_products, cross_weights = _sum_cross_products(weights * cosines), _sum_cross_products(weights)
    has_one_curve = (weights > 0).sum(axis=0) < 2
    # Where only one curve measures a harmonic, the sine's power estimates the aliases in the cosine.
    single_curve_power = (cosines**2 - np.nan_to_num(alias_powers)).sum(axis=0)
    cross_power = cross_products / np.where(has_one_curve, 1, cross_weights)
    return np.where(has_one_curve, single_curve_power, cross_power) / 2


def _sum_cross_products(values: Matrix) -> Matrix:
    """Return the sum of vᵢ vⱼ over i ≠ j along the first axis."""
    return values.sum(axis=0) ** 2 - (values**2).sum(axis=0)
