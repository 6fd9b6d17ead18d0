"""A variable's distribution, from a study file's table or from either of SciPy's distribution APIs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import InputError, format_unknown_name

# Probabilities are clipped to this distance from 0 and 1, so that every sampled value is finite.
SAMPLING_TAIL = 1e-6
# The probability of each tail that lies outside an optimizer's bounds on an unbounded distribution.
BOUND_TAIL = 1e-3
# The quantiles of a tabulated distribution, which are evenly spaced in normal scores.
QUANTILE_COUNT = 2_000


@dataclass(frozen=True)
class Distribution:
    """One interface to frozen `scipy.stats` distributions and to SciPy's newer random variables."""

    cdf: Callable[[Any], Any]
    quantile: Callable[[Any], Any]
    log_density: Callable[[Any], Any]
    support: tuple[float, float]
    is_discrete: bool
    # The values of a discrete distribution. None if it is continuous or takes every integer of its support.
    levels: Vector | None


@dataclass(frozen=True, eq=False)
class TabulatedDistribution:
    """A serializable distribution: `values` with their cumulative `probabilities`, linear between them."""

    values: Vector
    probabilities: Vector
    support_ends: tuple[float, ...]
    is_discrete: bool

    # These four methods follow the interface of a frozen `scipy.stats` distribution.

    def cdf(self, values: Any) -> Any:
        return np.interp(values, self.values, self.probabilities)

    def ppf(self, probabilities: Any) -> Any:
        return np.interp(probabilities, self.probabilities, self.values)

    def logpdf(self, values: Any) -> Any:
        with np.errstate(divide="ignore"):
            densities = np.r_[0, np.diff(self.probabilities) / np.diff(self.values), 0]
            return np.log(densities[np.searchsorted(self.values, values)])

    def support(self) -> tuple[float, ...]:
        return self.support_ends

    def build_discrete(self) -> Any:
        """Return the `scipy.stats.rv_discrete` distribution with this table's probability masses."""
        from scipy import stats

        masses = np.diff(self.probabilities, prepend=0)
        return stats.rv_discrete(values=(self.values, masses / masses.sum()))


def tabulate_distribution(variable_name: str, source: Any) -> TabulatedDistribution:
    """Tabulate `source`, exactly at the median and at the quantiles that bound a variable."""
    from scipy.special import ndtr, ndtri

    distribution = read_distribution(variable_name, source)
    if distribution.is_discrete:
        low, high = distribution.quantile([SAMPLING_TAIL, 1 - SAMPLING_TAIL])
        levels = np.arange(low, high + 1) if distribution.levels is None else distribution.levels
        return TabulatedDistribution(levels, distribution.cdf(levels), distribution.support, True)
    grid = ndtr(np.linspace(ndtri(SAMPLING_TAIL), -ndtri(SAMPLING_TAIL), QUANTILE_COUNT)[1:-1])
    probabilities = np.union1d(grid, [SAMPLING_TAIL, BOUND_TAIL, 0.5, 1 - BOUND_TAIL, 1 - SAMPLING_TAIL])
    values, indices = np.unique(distribution.quantile(probabilities), return_index=True)
    return TabulatedDistribution(values, probabilities[indices], distribution.support, False)


def read_distribution(variable_name: str, source: Any) -> Distribution:
    """Validate `source`: a SciPy distribution, or a mapping of a `scipy.stats` name and its parameters."""
    if hasattr(source, "ppf") or hasattr(source, "icdf"):
        frozen = source
    else:
        frozen = _build_named_distribution(variable_name, source)
    is_new_api = hasattr(frozen, "icdf")
    quantile = frozen.icdf if is_new_api else frozen.ppf
    try:
        low, median, high = quantile([SAMPLING_TAIL, 0.5, 1 - SAMPLING_TAIL])
    except TypeError, ValueError:
        low = median = high = np.nan
    if not np.isfinite([low, median, high]).all():
        raise InputError(
            f"Variable '{variable_name}': the distribution's parameters are not valid: {source}."
        )
    # In SciPy's newer API every distribution has a pmf, which is zero for a continuous one.
    is_discrete = hasattr(frozen, "pmf") and (not is_new_api or bool(frozen.pmf(median) > 0))
    support_low, support_high = map(float, frozen.support())
    explicit_levels = getattr(getattr(frozen, "dist", frozen), "xk", None)
    levels = None
    if explicit_levels is not None:
        levels = explicit_levels + (support_low - explicit_levels[0])
    elif is_discrete and median % 1:
        levels = np.arange(low, high + 0.5)
    log_density = frozen.logpmf if is_discrete else frozen.logpdf
    return Distribution(frozen.cdf, quantile, log_density, (support_low, support_high), is_discrete, levels)


def _build_named_distribution(variable_name: str, source: Any) -> Any:
    from scipy import stats

    context = f"Variable '{variable_name}'"
    if not (isinstance(source, Mapping) and isinstance(source.get("name"), str)):
        raise InputError(f'{context}: write a distribution as {{ name = "norm", loc = 0, scale = 1 }}.')
    parameters = dict(source)
    family_name = parameters.pop("name")
    families = {
        name: member
        for name, member in vars(stats).items()
        if isinstance(member, stats.rv_continuous | stats.rv_discrete)
    }
    if family_name not in families:
        raise InputError(f"{context}: {format_unknown_name('distribution', family_name, families)}")
    family = families[family_name]
    shape_names = (family.shapes or "").replace(",", " ").split()
    valid_names = [*shape_names, "loc"]
    if isinstance(family, stats.rv_continuous):
        valid_names.append("scale")
    for name in parameters:
        if name not in valid_names:
            raise InputError(
                f"{context}: {format_unknown_name(f'{family_name} parameter', name, valid_names)}"
            )
    for name in shape_names:
        if name not in parameters:
            raise InputError(f"{context}: the {family_name} distribution needs '{name}'.")
    return family(**parameters)
