"""Rounding design values to short decimal representations.

Many solvers read a number from a field of fixed width, and silently drop the rest: in the 20
characters that CalculiX reads, 7.1234567890123456e-05 loses its exponent. Ten significant digits fit the
16 characters of the narrowest common field, and are far finer than any design needs.
"""

from collections.abc import Callable
from functools import partial
from math import ceil, floor, log10

import numpy as np

from vitalfew.utils.arrays import Vector

SIGNIFICANT_DIGITS = 10
# A narrow range takes more digits, so as to hold at least this many values.
MIN_DISTINCT_VALUES = 1e8
# A double holds this many digits, and powers of ten up to this one, exactly.
EXACT_DIGITS, EXACT_POWER = 15, 22


def build_rounding_function(
    low: float, high: float, is_fixed_point: bool = False
) -> Callable[[Vector], Vector]:
    """Return a function that rounds values in [`low`, `high`] to significant digits, or to decimal places."""
    if not high > low:
        return np.asarray
    integer_digits = floor(log10(max(abs(low), abs(high)))) + 1
    digits = max(SIGNIFICANT_DIGITS, integer_digits + ceil(log10(MIN_DISTINCT_VALUES) - log10(high - low)))
    if digits > EXACT_DIGITS:
        return np.asarray
    if is_fixed_point and abs(digits - integer_digits) <= EXACT_POWER:
        return partial(_round_to_decimal_places, decimal_places=digits - integer_digits)
    return partial(_round_to_significant_digits, digits=digits)


def remove_roundoff(values: Vector) -> Vector:
    """Return 0.3 for 0.1 + 0.2. The last digits of a function such as exp also differ between machines."""
    return _round_to_significant_digits(values, SIGNIFICANT_DIGITS + 3)


def _round_to_decimal_places(values: Vector, decimal_places: int) -> Vector:
    return values.round(decimal_places) + 0.0  # The sum turns -0.0 into 0.0.


def _round_to_significant_digits(values: Vector, digits: int) -> Vector:
    magnitudes = np.where(np.isfinite(values) & (values != 0), abs(values), 1.0)
    decimal_places = digits - 1 - np.floor(np.log10(magnitudes))
    power = 10.0 ** np.minimum(abs(decimal_places), EXACT_POWER)
    multiplier, divisor = np.where(decimal_places > 0, power, 1.0), np.where(decimal_places > 0, 1.0, power)
    result = np.asarray(np.rint(values * multiplier / divisor) / multiplier * divisor + 0.0)
    if (is_extreme := abs(decimal_places) > EXACT_POWER).any():
        result[is_extreme] = [float(f"{value:.{digits}g}") for value in values[is_extreme]]
    return result
