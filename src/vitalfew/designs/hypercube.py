"""Extensible Latin hypercubes.

Each block doubles the design and takes the strata that earlier blocks left free, so the design is Latin at
the end of every block. Within a block, values are paired to lower a kernel discrepancy, and points are
ordered so that a truncated block is space-filling too.
"""

from dataclasses import dataclass

import numpy as np

from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class HypercubeSettings:
    # The first block's points per dimension.
    first_block_points_per_dimension: int = 5
    # The first block's smallest size.
    min_block_size: int = 20
    # Blocks that end beyond this many points are paired at random.
    max_optimized_points: int = 1_300
    # So are blocks that would cost more operations per iteration than this.
    max_operations: float = 2e8
    # The iterations of gradient descent.
    iteration_count: int = 40
    # Its first step size, which decreases linearly to 0.
    initial_step_size: float = 0.12
    # The weights of the Legendre polynomials of degree 1 to 3 in the discrepancy's kernel.
    degree_weights: tuple[float, float, float] = (0.25, 0.1, 0.0375)


SETTINGS = HypercubeSettings()


def compute_block_ends(dimension: int, count: int) -> list[int]:
    """Return the sizes at which the design is Latin, up to the first that is at least `count`."""
    ends = [max(SETTINGS.first_block_points_per_dimension * dimension, SETTINGS.min_block_size)]
    while ends[-1] < count:
        ends.append(2 * ends[-1])
    return ends


def build_latin_hypercube(dimension: int, count: int, seed: int) -> Matrix:
    """Return the first `count` points of a sequence that depends only on `dimension` and `seed`."""
    rng = np.random.default_rng(seed)
    points = np.empty((count, dimension), order="F")
    # Every column is a regular grid, at this offset within its strata.
    offsets = rng.uniform(0.25, 0.75, dimension)
    start = 0
    for end in compute_block_ends(dimension, count):
        size = end - start
        block_offsets = (offsets + 0.5) % 1 if start else offsets
        if end <= SETTINGS.max_optimized_points and size * end * dimension <= SETTINGS.max_operations:
            points[start:end] = _optimize_block(points[:start], block_offsets, size, rng)[: count - start]
        else:
            for column, offset in zip(points[start:end].T, block_offsets, strict=True):
                column[:] = (rng.permutation(size)[: len(column)] + offset) / size
        if start:
            offsets = 2 * offsets % 1
        start = end
    return points


def _optimize_block(previous_points: Matrix, offsets: Vector, size: int, rng: np.random.Generator) -> Matrix:
    """Run gradient descent on the discrepancy, projecting each iterate onto the free strata by rank."""
    grid = (np.arange(size)[:, None] + offsets) / size
    fixed_features = compute_legendre_features(previous_points)[0]
    iterate, block = rng.random(grid.shape), np.empty_like(grid)
    for step_size in np.linspace(SETTINGS.initial_step_size, 0.0, SETTINGS.iteration_count):
        np.put_along_axis(block, iterate.argsort(axis=0), grid, axis=0)
        gradient = compute_discrepancy_gradient(block, fixed_features)
        gradient -= gradient.mean(axis=0)
        iterate = (iterate + block) / 2 - step_size * gradient / (gradient.std() or 1)
    return block[_order_by_herding(compute_legendre_features(block)[0])]


def compute_discrepancy_gradient(block: Matrix, fixed_features: Matrix) -> Matrix:
    """Return the gradient by 2 · `block` - 1 of Σ exp(φ·φ') - φ·φ' over all pairs of points.

    `fixed_features` holds the features φ of the points outside `block`.
    """
    features, derivatives = compute_legendre_features(block)
    all_features = np.vstack([features, fixed_features])
    kernel = np.exp(features @ all_features.T)
    np.fill_diagonal(kernel, 1)
    by_feature = ((kernel - 1) @ all_features) * derivatives
    return by_feature.reshape(len(block), len(SETTINGS.degree_weights), -1).sum(axis=1)


def compute_legendre_features(points: Matrix) -> tuple[Matrix, Matrix]:
    """Return weighted Legendre polynomials φ of every column, and their derivatives by 2 · `points` - 1."""
    t, dimension = 2 * points - 1, points.shape[1]
    weights = np.repeat(
        np.sqrt(np.array(SETTINGS.degree_weights) * [3, 5, 7] / np.sqrt(dimension)), dimension
    )
    values = (t, 1.5 * t**2 - 0.5, (2.5 * t**2 - 1.5) * t)
    derivatives = (np.ones_like(t), 3 * t, 7.5 * t**2 - 1.5)
    return np.hstack(values) * weights, np.hstack(derivatives) * weights


def _order_by_herding(features: Matrix) -> Vector:
    """Return an order in which each point brings the prefix's kernel mean closest to the whole block's.

    Welling, "Herding dynamical weights to learn", ICML 2009.
    """
    products = features @ features.T
    kernel = products + products**2 / 2
    # Centered, since central points are the least similar to the others and would all come first.
    kernel -= kernel.mean(axis=0)
    kernel -= kernel.mean(axis=1, keepdims=True)
    order, density = np.empty(len(kernel), int), np.zeros(len(kernel))
    for position in range(len(order)):
        # A point's similarity to itself is omitted, since in many dimensions it also favours the center.
        order[position] = best = density.round(9).argmin()
        density += kernel[best]
        density[best] = np.inf
    return order
