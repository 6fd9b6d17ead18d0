"""One case for each integer: a function, its design or distributions, and its true scores."""

from collections import Counter
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np
from scipy.stats import lognorm, loguniform, qmc, uniform

from benchmarks.interval_coverage.designs import EXPERIMENTS, sample_optimizer_history
from benchmarks.interval_coverage.functions import (
    Function,
    draw_convex_quadratic,
    draw_metafunction,
    draw_power_exponents,
    draw_response_surface,
)

KINDS = ("random function", "power law", "power law, table", *EXPERIMENTS, "optimizer's history")
REFERENCE_POINTS = 2**15
# In a study's worker process, the calls so far at each point.
CALL_COUNTS = Counter[bytes]()


@dataclass(frozen=True)
class Case:
    kind: str
    function: Function
    # The noise's standard deviation as a share of the output's, or of each value for a power law.
    noise: float
    # A table has rows. A black box has variables, their distributions and a budget.
    rows: np.ndarray | None = None
    variables: tuple[dict[str, Any], ...] = ()
    distributions: tuple[Any, ...] = ()
    budget: int = 0
    exponents: np.ndarray | None = None

    @property
    def names(self) -> list[str]:
        return [f"x{i}" for i in range(len(self.distributions) if self.rows is None else self.rows.shape[1])]

    def sample_reference(self, matrix_index: int) -> np.ndarray:
        """Return Sobol' matrix 0 or 1 of independent inputs, distributed as declared or as in `rows`."""
        unit = qmc.Sobol(2 * len(self.names), rng=0).random(REFERENCE_POINTS)[:, matrix_index::2]
        if self.rows is None:
            return np.column_stack(
                [distribution.ppf(u) for distribution, u in zip(self.distributions, unit.T, strict=True)]
            )
        # Without noise a repeated setting is a repeated row, which counts once.
        rows = self.rows if self.noise else np.unique(self.rows, axis=0)
        return np.take_along_axis(np.sort(rows, axis=0), (unit * len(rows)).astype(int), axis=0)

    def _draw_noise(self, point: bytes) -> float:
        """A fresh draw for each call at a point, which does not depend on how calls are batched."""
        CALL_COUNTS[point] += 1
        return np.random.default_rng(crc32(point)).normal(size=CALL_COUNTS[point])[-1]

    def evaluate_with_noise(self, x: np.ndarray) -> np.ndarray:
        y = self.function(x)
        if self.rows is None:
            errors = np.array([self._draw_noise(point.tobytes()) for point in x])
        else:
            errors = np.random.default_rng(crc32(y.tobytes())).normal(size=len(x))
        size = self.function(self.sample_reference(0)).std() if self.exponents is None else y
        return y + self.noise * size * errors

    def compute_true_scores(self) -> np.ndarray:
        a, b = self.sample_reference(0), self.sample_reference(1)
        if self.exponents is not None:
            # Exact for a product of independent factors, where sampling would miss the tails.
            factors = a**self.exponents
            totals = factors.var(axis=0) / np.square(factors).mean(axis=0)
        else:
            y = self.function(a)
            swapped = (self.function(np.where(mask, b, a)) for mask in np.eye(a.shape[1], dtype=bool))
            totals = np.array([np.mean((values - y) ** 2) for values in swapped])
        return totals / totals.sum()

    def compute_true_loss(self, frozen: dict[str, float]) -> float:
        """For an optimizer's history, the worse of that over its rows and that over their ranges."""
        samples = [self.sample_reference(0)]
        if self.kind == "optimizer's history" and self.rows is not None:
            unit = qmc.Sobol(len(self.names), rng=0).random(REFERENCE_POINTS)
            samples += [self.rows.min(axis=0) + np.ptp(self.rows, axis=0) * unit]
        fixed_values = np.array([frozen.get(name, np.nan) for name in self.names])
        losses = []
        for x in samples:
            y = self.function(x)
            losses.append(
                np.mean((y - self.function(np.where(np.isnan(fixed_values), x, fixed_values))) ** 2) / y.var()
            )
        return float(max(losses))


def draw_case(number: int) -> Case:
    """Consecutive numbers go through the kinds, first without noise and then with it."""
    rng = np.random.default_rng(number)
    kind = KINDS[number % len(KINDS)]
    noise = float(rng.choice([0.02, 0.1, 0.3])) * (number // len(KINDS) % 2)
    while True:
        case = _draw_candidate(kind, noise, rng)
        # A wave can vanish at every level of an experiment, and then no score is true.
        if case.function(case.sample_reference(0)).std() > 1e-6:
            return case


def _draw_candidate(kind: str, noise: float, rng: np.random.Generator) -> Case:
    if kind == "random function":
        dimension = int(rng.integers(5, 26))
        function = draw_metafunction(dimension, int(rng.integers(3, min(dimension, 12) + 1)), rng)
        variables, distributions = ({"range": [0, 1]},) * dimension, (uniform(),) * dimension
        return Case(kind, function, noise, None, variables, distributions, _draw_budget(dimension, rng))
    if kind.startswith("power law"):
        return _draw_power_law(kind, noise, rng)
    if kind in EXPERIMENTS:
        rows = EXPERIMENTS[kind](rng)
        dimension, family = rows.shape[1], [draw_metafunction, draw_response_surface][rng.integers(2)]
        return Case(kind, family(dimension, int(rng.integers(2, min(dimension, 6) + 1)), rng), noise, rows)
    dimension, family = (
        int(rng.integers(4, 11)),
        [draw_metafunction, draw_response_surface, draw_convex_quadratic][rng.integers(3)],
    )
    function = family(dimension, int(rng.integers(2, min(dimension, 6) + 1)), rng)
    return Case(kind, function, noise, sample_optimizer_history(function, dimension, rng))


def _draw_budget(dimension: int, rng: np.random.Generator) -> int:
    return max(dimension * int(rng.choice([5, 10])), 40)


def _draw_power_law(kind: str, noise: float, rng: np.random.Generator) -> Case:
    dimension = int(rng.integers(4, 13))
    exponents, budget = draw_power_exponents(dimension, rng), _draw_budget(dimension, rng)
    if rng.random() < 0.5:
        upper_bounds = (10 ** rng.uniform(0.3, 2, dimension)).round(2).tolist()
        variables = tuple({"range": [1, upper_bound], "log": True} for upper_bound in upper_bounds)
        distributions = tuple(loguniform(1, upper_bound) for upper_bound in upper_bounds)
    else:
        log_stds = rng.uniform(0.1, 0.8, dimension).round(2).tolist()
        variables = tuple({"distribution": {"name": "lognorm", "s": s}} for s in log_stds)
        distributions = tuple(lognorm(s) for s in log_stds)
    count = budget * int(rng.choice([1, 3]))
    rows = np.column_stack([distribution.ppf(rng.random(count)) for distribution in distributions])
    table = rows if kind.endswith("table") else None
    return Case(
        kind,
        lambda x: np.prod(x**exponents, axis=1),
        noise,
        table,
        variables,
        distributions,
        budget,
        exponents,
    )
