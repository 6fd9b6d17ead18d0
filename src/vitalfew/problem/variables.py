"""A scalar variable, with the maps between probabilities, physical values and coordinates.

A coordinate is the number that models receive: the value itself, its logarithm for a log variable, or the
index of a choice.
"""

from collections.abc import Callable
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.problem.distributions import BOUND_TAIL, SAMPLING_TAIL, Distribution, read_distribution
from vitalfew.problem.variable_spec import VariableSpec
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError
from vitalfew.utils.rounding import build_rounding_function

# Points by column: for each variable's name, an array of physical values.
Columns = dict[str, Any]


class Variable:
    """A continuous, integer, stepped or categorical variable and its distribution.

    Parameters
    ----------
    name : str
    spec : VariableSpec
        A scalar's declaration. A distribution is truncated to `spec.range` if both are set.
    """

    def __init__(self, name: str, spec: VariableSpec) -> None:
        self.name = name
        self.spec = spec
        self.choices = spec.choices
        self._distribution: Distribution | None = None
        # The sorted values of a discrete number, unless it takes every integer between its bounds.
        self._levels = _build_levels(spec)
        is_discrete_number = self._levels is not None
        if spec.distribution is not None:
            self._distribution = read_distribution(name, spec.distribution)
            self._levels = self._distribution.levels
            is_discrete_number = self._distribution.is_discrete
        has_fractional_levels = self._levels is not None and bool((self._levels % 1).any())
        self.is_integer = spec.integer or (is_discrete_number and not has_fractional_levels)
        self._probability_range = (0.0, 1.0)
        if self._distribution and spec.range:
            self._truncate_distribution(self._distribution, *spec.range)
        if self._distribution and spec.nominal is not None:
            self._check_nominal(self._distribution, spec.nominal)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.name, self.spec)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value or choice index. An infinite end is replaced by a far quantile."""
        if self.choices:
            return 0, len(self.choices) - 1
        if self._levels is not None:
            return float(self._levels[0]), float(self._levels[-1])
        if self.spec.range:
            return self.spec.range
        assert self._distribution is not None
        support = np.array(self._distribution.support)
        quantiles = self._distribution.quantile([BOUND_TAIL, 1 - BOUND_TAIL])
        rounded_quantiles = build_rounding_function(*quantiles)(quantiles)
        low, high = np.where(np.isfinite(support), support, rounded_quantiles).tolist()
        return low, high

    @property
    def is_constant(self) -> bool:
        return self.bounds[0] == self.bounds[1]

    @property
    def is_discrete(self) -> bool:
        return self.is_integer or self.choices is not None or self._levels is not None

    @property
    def level_count(self) -> float:
        """The number of values between the bounds, which is infinite for a continuous variable."""
        if self._levels is not None:
            return len(self._levels)
        return self.bounds[1] - self.bounds[0] + 1 if self.is_discrete else np.inf

    @cached_property
    def nominal(self) -> Any:
        """The declared nominal value, or else the median or the first choice."""
        if self.choices:
            return self.choices[0] if self.spec.nominal is None else self.spec.nominal
        value = self.compute_quantiles(np.array([0.5]))[0] if self.spec.nominal is None else self.spec.nominal
        return int(value) if self.is_integer else float(value)

    def compute_quantiles(self, probabilities: Vector) -> Vector:
        """Return the physical values at the cumulative `probabilities`."""
        if self.choices:
            count = len(self.choices)
            return self.from_coordinates(np.minimum(np.floor(probabilities * count), count - 1))
        if self._distribution is not None:
            start, end = self._probability_range
            clipped = np.clip(probabilities, SAMPLING_TAIL, 1 - SAMPLING_TAIL)
            return self.snap_values(self._distribution.quantile(start + (end - start) * clipped))
        if self._levels is not None:
            count = len(self._levels)
            return self.snap_values(self._levels[np.minimum(probabilities * count, count - 1).astype(int)])
        low, high = self.bounds
        if self.is_integer:
            high += 1
        values = low * (high / low) ** probabilities if self.spec.log else low + (high - low) * probabilities
        return self.snap_values(np.floor(values) if self.is_integer else values)

    def compute_log_density(self, values: Vector) -> Vector:
        """Return the log density up to a constant, at `values` that this numeric variable can take."""
        if self._distribution is not None:
            return self._distribution.log_density(values)
        if self.spec.log and self._levels is None:
            return -np.log(values)
        return np.zeros(len(values))

    def contains_values(self, values: Vector) -> Vector:
        """Return which of `values`, typed as a store or a file has them, the variable can take."""
        if self.choices:
            return np.isfinite(self.to_coordinates(values))
        numbers = np.asarray(pd.to_numeric(values, errors="coerce"), float)
        low, high = self._distribution.support if self._distribution and not self.spec.range else self.bounds
        is_contained = (low <= numbers) & (numbers <= high)
        if self.is_discrete:
            levels = self.snap_values(np.where(is_contained, numbers, self.nominal))
            is_contained &= np.isclose(levels, numbers, rtol=1e-12, atol=0)
        return is_contained

    def snap_values(self, values: Any) -> Vector:
        """Return the nearest allowed values of this numeric variable: in range, on a level, and rounded."""
        values = np.clip(values, *self.spec.range) if self.spec.range else np.asarray(values)
        if self._levels is not None:
            midpoints = (self._levels[1:] + self._levels[:-1]) / 2
            values = self._levels[np.searchsorted(midpoints, values)]
        return np.rint(values).astype(np.int64) if self.is_integer else self.round_values(values)

    def get_adjacent_levels(self, value: float) -> Vector:
        """Return the levels just below and above the level `value`, or `value` itself at a bound."""
        if self._levels is None:
            return np.clip(value + np.array([-1, 1]), *self.bounds)
        indices = np.searchsorted(self._levels, value) + np.array([-1, 1])
        return self._levels[indices.clip(0, len(self._levels) - 1)]

    def round_values(self, values: Vector) -> Vector:
        """Round `values` so that they fit a solver's fixed-width field.

        A declared bound or nominal value keeps all its digits.
        """
        if self.is_discrete:
            return values
        values = np.asarray(values, float)
        rounded = self._rounding_function(values)
        for exact in self._exact_values:
            # A value that rounding would move onto or across an exact value becomes that value.
            rounded = np.where(np.sign(rounded - exact) * np.sign(values - exact) <= 0, exact, rounded)
        return rounded

    def to_coordinates(self, values: Any) -> Vector:
        """Return the coordinates of physical `values`, with NaN for a value that is not a choice."""
        if self.choices:
            # Choices also match as strings, because Parquet and CSV files store mixed choices as strings.
            codes, labels = pd.factorize(np.asarray(values, dtype=object))
            indices = {str(choice): index for index, choice in enumerate(self.choices)}
            indices |= {choice: index for index, choice in enumerate(self.choices)}
            return np.array([*(indices.get(label, np.nan) for label in labels), np.nan], float)[codes]
        numbers = np.asarray(values, dtype=float)
        return np.log(numbers) if self.spec.log else numbers

    def from_coordinates(self, coordinates: Vector) -> Vector:
        """Return the allowed physical values nearest to `coordinates`."""
        if self.choices:
            has_one_type = len({type(choice) for choice in self.choices}) == 1
            dtype = None if has_one_type and not isinstance(self.choices[0], str) else object
            return np.array(self.choices, dtype)[np.rint(coordinates).astype(int)]
        return self.snap_values(np.exp(coordinates) if self.spec.log else coordinates)

    def _truncate_distribution(self, distribution: Distribution, low: float, high: float) -> None:
        last_excluded = np.ceil(low) - 1 if self.is_integer else low
        last_included = np.floor(high) if self.is_integer else high
        if self._levels is not None:
            last_excluded = self._levels[self._levels < low].max(initial=-np.inf)
            self._levels = self._levels[(low <= self._levels) & (self._levels <= high)]
        start, end = distribution.cdf(last_excluded), distribution.cdf(last_included)
        if not end > start:
            raise InputError(
                f"Variable '{self.name}': its distribution has no probability within its range "
                f"[{low:g}, {high:g}]."
            )
        self._probability_range = (start, end)

    def _check_nominal(self, distribution: Distribution, nominal: float) -> None:
        low, high = distribution.support
        if not low <= nominal <= high or (self.is_discrete and self.snap_values(nominal) != nominal):
            raise InputError(f"Variable '{self.name}': its distribution never gives nominal {nominal}.")

    @cached_property
    def _rounding_function(self) -> Callable[[Vector], Vector]:
        is_uniform = self._distribution is None and not self.spec.log
        return build_rounding_function(*self.bounds, is_fixed_point=is_uniform)

    @cached_property
    def _exact_values(self) -> list[float]:
        """The bounds and the nominal value, where rounding would change them."""
        values = np.array([*self.bounds, self.spec.nominal or 0], float)
        return values[self._rounding_function(values) != values].tolist()


def _build_levels(spec: VariableSpec) -> Vector | None:
    """Return the sorted levels that `spec.values` or `spec.step` declares, if either is set."""
    if spec.values:
        return np.sort(np.array(spec.values, float))
    if not (spec.step and spec.range):
        return None
    # Decimal arithmetic makes the third step of 0.1 exactly 0.3.
    low, high, step = (Decimal(repr(number)) for number in (*spec.range, spec.step))
    step_count = int((high - low) / step + Decimal("1e-9"))
    return np.array([float(low + index * step) for index in range(step_count + 1)])
