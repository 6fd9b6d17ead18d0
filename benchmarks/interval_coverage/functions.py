"""Random test functions that are cheap enough to integrate accurately."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]

SHAPES: list[Function] = [
    lambda x: x,
    lambda x: x**2,
    lambda x: x**3,
    lambda x: np.expm1(x) / (np.e - 1),
    lambda x: (np.sin(2 * np.pi * x) + 1) / 2,
    lambda x: (x > 0.5).astype(float),
    lambda x: 4 * (x - 0.5) ** 2,
    lambda x: 0.11 / (x + 0.1),
]


def draw_metafunction(dimension: int, active_count: int, rng: np.random.Generator) -> Function:
    """Random shapes, weights, pairs and triples on the unit cube, after Becker (2020)."""
    columns = rng.choice(dimension, active_count, replace=False)
    shapes = rng.integers(len(SHAPES), size=active_count)
    terms = [[i] for i in range(active_count)]
    for order, count in ((2, active_count // 2), (3, active_count // 5)):
        terms += [list(rng.choice(active_count, order, replace=False)) for _ in range(count)]
    weights = rng.normal(size=len(terms)) * np.where(rng.random(len(terms)) < 0.7, 0.7, 2.2)

    def evaluate(unit: np.ndarray) -> np.ndarray:
        shaped = np.column_stack([SHAPES[s](unit[:, j]) for s, j in zip(shapes, columns, strict=True)])
        return np.column_stack([shaped[:, term].prod(axis=1) for term in terms]) @ weights

    return evaluate


def draw_response_surface(dimension: int, active_count: int, rng: np.random.Generator) -> Function:
    """A sparse quadratic on the unit cube. An input may act only through a square or a product."""
    columns = rng.choice(dimension, active_count, replace=False)
    slopes, curvature = np.zeros(dimension), np.zeros((dimension, dimension))
    slopes[columns] = rng.normal(size=active_count) * (rng.random(active_count) < 0.85)
    slopes[columns[0]] = 1
    curvature[columns, columns] = 0.8 * rng.normal(size=active_count) * (rng.random(active_count) < 0.35)
    for pair in combinations(columns, 2):
        curvature[pair] = 0.6 * rng.normal() * (rng.random() < 1 / active_count)

    def evaluate(unit: np.ndarray) -> np.ndarray:
        coded = 2 * unit - 1
        return 10 + coded @ slopes + ((coded @ curvature) * coded).sum(axis=1)

    return evaluate


def draw_convex_quadratic(dimension: int, active_count: int, rng: np.random.Generator) -> Function:
    """Return a rotated convex quadratic with its minimum inside the unit cube."""
    columns = rng.choice(dimension, active_count, replace=False)
    minimizer = rng.uniform(0.15, 0.85, active_count)
    axes = (np.eye(active_count) + 0.3 * rng.normal(size=(active_count, active_count))) * rng.lognormal(
        0, 0.6, (active_count, 1)
    )
    return lambda unit: np.square((unit[:, columns] - minimizer) @ axes).sum(axis=1)


def draw_power_exponents(dimension: int, rng: np.random.Generator) -> np.ndarray:
    """Return the exponents of an engineering correlation, with strong, weak and inactive inputs."""
    sizes = rng.choice([0, 0.05, 0.25, 0.5, 1, 1.5, 2], dimension, p=[0.3, 0.15, 0.1, 0.15, 0.2, 0.05, 0.05])
    sizes[rng.integers(dimension)] = 1
    return sizes * rng.choice([-1, 1], dimension)
