"""The rows of classical experiments and of optimizers' histories, on the unit cube."""

from collections.abc import Callable
from itertools import combinations, product

import numpy as np
from scipy.optimize import differential_evolution, minimize

from benchmarks.interval_coverage.functions import Function


def _build_factorial(*levels: int) -> np.ndarray:
    return np.array(list(product(*(np.linspace(0, 1, count) for count in levels))))


def _add_center_points(rows: np.ndarray, count: int) -> np.ndarray:
    return np.vstack([rows, np.full((count, rows.shape[1]), 0.5)])


def _build_fraction(base: int, factors: int) -> np.ndarray:
    """Products of the base factors, the long odd ones first, which gives resolution IV where it can."""
    signs = 2 * _build_factorial(*[2] * base) - 1
    words = [word for length in range(2, base + 1) for word in combinations(range(base), length)]
    words.sort(key=lambda word: (factors > base + 1 and len(word) % 2 == 0, -len(word)))
    added = [signs[:, word].prod(axis=1) for word in words[: factors - base]]
    return (np.column_stack([signs, *added]) + 1) / 2


def build_plackett_burman(runs: int) -> np.ndarray:
    """Paley's construction, where runs - 1 is a prime."""
    prime = runs - 1
    first = np.isin(np.arange(prime), np.arange(prime) ** 2 % prime)
    return np.array([*(np.roll(first, shift) for shift in range(prime)), np.zeros(prime)], float)


def _build_three_level_array(base: int) -> np.ndarray:
    """L9 or L27: every linear combination of the base columns, modulo 3."""
    digits = np.array(list(product(range(3), repeat=base)))
    directions = [direction for direction in digits[1:] if direction[np.flatnonzero(direction)[0]] == 1]
    return digits @ np.array(directions).T % 3 / 2


def _build_l18() -> np.ndarray:
    """From a difference matrix modulo 3."""
    differences = np.array(
        [list(map(int, row)) for row in ["000000", "001122", "010212", "022110", "012021", "021201"]]
    )
    rows = [
        [i // 3, i % 3 / 2, *((row + shift) % 3 / 2)]
        for i, row in enumerate(differences)
        for shift in range(3)
    ]
    return np.array(rows)


def draw_full_factorial(rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.25:
        return _build_factorial(*rng.choice([2, 3], rng.integers(3, 5), p=[0.3, 0.7]))
    factors = rng.integers(3, 7)
    corners = np.tile(_build_factorial(*[2] * factors), (rng.integers(1, 3) if factors < 5 else 1, 1))
    return _add_center_points(corners, rng.choice([0, 3, 5]))


def draw_fractional_factorial(rng: np.random.Generator) -> np.ndarray:
    if rng.random() < 0.2:
        runs = rng.choice([12, 20, 24])
        return build_plackett_burman(runs)[:, : rng.integers(runs // 2, runs)]
    base = rng.integers(3, 6)
    factors = rng.integers(base + 1, min(2**base, 13))
    return _add_center_points(_build_fraction(base, factors), rng.choice([0, 0, 3]))


def draw_central_composite(rng: np.random.Generator) -> np.ndarray:
    factors = rng.integers(3, 8)
    corners = 2 * _build_fraction(factors - (factors >= 5), factors) - 1
    axial_distance = rng.choice([1, len(corners) ** 0.25])
    coded = np.vstack([corners, axial_distance * np.eye(factors), -axial_distance * np.eye(factors)])
    return _add_center_points((coded / axial_distance + 1) / 2, rng.integers(1, 7))


def draw_box_behnken(rng: np.random.Generator) -> np.ndarray:
    factors = rng.choice([3, 4, 5, 7])
    triples = [np.array([0, 1, 3]) + shift for shift in range(7)]
    blocks = np.array(triples) % 7 if factors == 7 else np.array(list(combinations(range(factors), 2)))
    corners = _build_factorial(*[2] * blocks.shape[1])
    rows = np.full((len(blocks), len(corners), factors), 0.5)
    for part, block in zip(rows, blocks, strict=True):
        part[:, block] = corners
    return _add_center_points(rows.reshape(-1, factors), rng.integers(1, 6))


def draw_taguchi(rng: np.random.Generator) -> np.ndarray:
    arrays = [
        _build_fraction(3, 7),
        _build_three_level_array(2),
        build_plackett_burman(12),
        _build_fraction(4, 15),
        _build_l18(),
    ]
    array = [*arrays, _build_three_level_array(3)][rng.integers(6)]
    columns = array.shape[1]
    return array[
        :, np.sort(rng.choice(columns, rng.integers(max(columns // 2, 3), columns + 1), replace=False))
    ]


def draw_grid(rng: np.random.Generator) -> np.ndarray:
    factors = rng.integers(3, 6)
    return _build_factorial(*rng.integers(2, {3: 9, 4: 6, 5: 5}[factors], factors))


def sample_optimizer_history(cost: Function, dimension: int, rng: np.random.Generator) -> np.ndarray:
    """The points that one of SciPy's optimizers visits."""
    calls, visited = int(dimension * rng.integers(10, 25)), []

    def record_cost(point: np.ndarray) -> float:
        visited.append(point.copy())
        return float(cost(point[None])[0])

    bounds, start = [(0, 1)] * dimension, rng.uniform(0.1, 0.9, dimension)
    method = rng.choice(["Nelder-Mead", "COBYQA", "evolution"])
    if method == "evolution":
        differential_evolution(
            record_cost, bounds, popsize=3, maxiter=calls // (3 * dimension), polish=False, rng=rng
        )
    else:
        radius = {"initial_tr_radius": 0.2} if method == "COBYQA" else {}
        minimize(record_cost, start, method=method, bounds=bounds, options={"maxfev": calls, **radius})
    return np.array(visited[:calls])


EXPERIMENTS: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "full factorial": draw_full_factorial,
    "fractional factorial": draw_fractional_factorial,
    "central composite": draw_central_composite,
    "Box-Behnken": draw_box_behnken,
    "Taguchi": draw_taguchi,
    "grid": draw_grid,
}
