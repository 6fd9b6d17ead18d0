"""The search curves of extended FAST (Saltelli, Tarantola and Chan 1999).

Along a curve, x = 1/2 + arcsin(sin(ωs + φ))/π. The input of interest has ω = 1, and every complementary input
a multiple of the curve's `spacing`, which divides its length. The complementary inputs' whole spectrum then
falls on multiples of the spacing, so none of it leaks into the other frequencies, however short the curve.
"""

from dataclasses import dataclass
from math import isqrt
from typing import ClassVar

import numpy as np

from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.records import StoredRecord

MIN_CURVE_LENGTH = 65


@dataclass(frozen=True)
class CurveSettings:
    # The smallest spacing.
    min_spacing: int = 5
    # The spacing is about the curve's length to this power.
    spacing_exponent: float = 0.4
    # The lowest multiples to skip, since their sidebands fall among the harmonics of the input of interest.
    max_skipped_multiples: int = 3
    # The most sets of frequencies that are compared.
    max_trials: int = 40
    # The largest cost of that comparison, as points times inputs times trials.
    max_search_cells: int = 300_000


SETTINGS = CurveSettings()


@dataclass(frozen=True)
class SearchCurve(StoredRecord):
    """One curve for each input of interest, all with the same spacing and period."""

    spacing: int
    # The number of distinct points that the complementary inputs visit, `spacing` times each.
    period: int
    # The phase of each input on its own curve, in cycles.
    phases: list[float]

    SCHEMA: ClassVar = {"spacing": "spacing", "period": "period", "phases": "phases"}

    @property
    def length(self) -> int:
        return self.spacing * self.period


def build_search_curves(
    input_count: int, curve_count: int, max_length: int, seed: int
) -> tuple[Matrix, list[SearchCurve]]:
    """Return points in the unit cube and their curves, ordered by curve, input of interest and position."""
    rng = np.random.default_rng(seed)
    # The input of interest loses its harmonics at multiples of the spacing. Two primes alternate, so that an
    # effect that one of them hides appears in the other's curves and in the standard error.
    prime = _find_next_prime(max(SETTINGS.min_spacing, int(max_length**SETTINGS.spacing_exponent)))
    shapes = [(spacing, (max_length // spacing - 1) | 1) for spacing in (prime, _find_next_prime(prime + 1))]
    min_skipped = 1 if curve_count == 1 else 0
    multiples = [
        _select_multiples(input_count - 1, period, min_skipped, rng) for _, period in shapes[:curve_count]
    ]
    curve_shapes = [shapes[index % 2] for index in range(curve_count)]
    points = np.empty((input_count, input_count * sum(spacing * period for spacing, period in curve_shapes)))
    curves, start, diagonal = [], 0, np.eye(input_count, dtype=bool)
    for index, (spacing, period) in enumerate(curve_shapes):
        length, phases = spacing * period, rng.random((input_count, input_count))
        frequencies = np.zeros((input_count, input_count), int)
        frequencies.T[~diagonal] = rng.permuted(
            np.tile(multiples[index % 2], (input_count, 1)), axis=1
        ).ravel()
        cycles = frequencies[:, :, None] * np.arange(period) % period / period + phases[:, :, None]
        block = np.tile(_evaluate_triangle_wave(cycles), spacing)
        block[diagonal] = _evaluate_triangle_wave(np.arange(length) / length + phases[diagonal][:, None])
        points[:, start : start + input_count * length] = block.reshape(input_count, -1)
        curves.append(SearchCurve(spacing, period, phases[diagonal].tolist()))
        start += input_count * length
    return points.T, curves


def _evaluate_triangle_wave(cycles: Matrix) -> Matrix:
    """Return 1/2 + arcsin(sin(2π cycles))/π, without the rounding error of arcsin near ±1."""
    return abs(2 * ((cycles + 0.75) % 1) - 1)


def _find_next_prime(number: int) -> int:
    """Return the smallest prime that is at least `number`."""
    while any(number % divisor == 0 for divisor in range(2, isqrt(number) + 1)):
        number += 1
    return number


def _select_multiples(count: int, period: int, min_skipped: int, rng: np.random.Generator) -> Vector:
    """Return `count` frequencies in units of the spacing: the random set with the least interference."""
    allowed = np.arange(1, period // 2 + 1)
    allowed = allowed[np.gcd(allowed, period) == 1]
    allowed = allowed[int(np.clip(len(allowed) - count, min_skipped, SETTINGS.max_skipped_multiples)) :]
    indices = np.arange(period)
    positions = indices / period
    # Its mean product over the inputs is a lattice's worst error for smooth functions (Sloan and Joe 1994).
    kernel = 1 + 2 * np.pi**2 * (positions**2 - positions + 1 / 6) / max(count, 2)
    trial_count = int(np.clip(SETTINGS.max_search_cells // (period * max(count, 1)), 1, SETTINGS.max_trials))
    trials = (np.resize(rng.permutation(allowed), count) for _ in range(trial_count))
    return min(
        trials, key=lambda multiples: kernel[np.outer(multiples, indices) % period].prod(axis=0).mean()
    )
