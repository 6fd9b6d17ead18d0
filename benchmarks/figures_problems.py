"""The functions behind the published figures, with their exact and published values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import vitalfew
from vitalfew.configs.hypersonic.model import axial_force


@dataclass(frozen=True)
class Problem:
    name: str
    ranges: Sequence[tuple[float, float]]
    function: Callable[..., Any]

    def score_design(self, technique: str, calls: int, seed: int, **options: Any) -> vitalfew.Result:
        variables = {f"x{i + 1}": bounds for i, bounds in enumerate(self.ranges)}
        design = vitalfew.sample(variables, calls, technique=technique, seed=seed, **options)
        return vitalfew.score(design, self.function(*design.points.to_numpy().T))

    def score_table(self, technique: str, rows: int, seed: int, **options: Any) -> vitalfew.Result:
        """Rows drawn independently at random."""
        x = np.random.default_rng([seed, 7]).uniform(*np.transpose(self.ranges), (rows, len(self.ranges)))
        return vitalfew.score(x, self.function(*x.T), technique=technique, seed=seed, **options)


@dataclass(frozen=True)
class Figure:
    problem: Problem
    technique: str
    size: int
    exact: Sequence[float]
    published: Sequence[float] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    # Whether the figure is the square roots of the scores, rescaled.
    is_square_root: bool = False

    @property
    def label(self) -> str:
        words = [f"`{self.technique}`", *self.options.values()]
        return " ".join([*words, "roots"] if self.is_square_root else words)

    def run(self, seed: int, **options: Any) -> vitalfew.Result:
        uses_table = self.technique in ("ridge", "kraskov", "histogram", "hsic", "smbfast")
        score = self.problem.score_table if uses_table else self.problem.score_design
        return score(self.technique, self.size, seed, **self.options, **options)

    def compute_scores(self, seed: int) -> np.ndarray:
        scores = self.run(seed, std=False).scores["y"].to_numpy()
        return normalize_scores(np.sqrt(scores)) if self.is_square_root else scores


def normalize_scores(values: Any) -> np.ndarray:
    positive = np.maximum(values, 0)
    return positive / (positive.sum() or 1)


def compute_mean_error(scores: Any, exact: Sequence[float]) -> float:
    """The mean absolute difference from the exact scores."""
    return float(np.mean(abs(np.asarray(scores) - exact)))


SQUARES = Problem("Σ i·xᵢ²", [(-1, 1)] * 5, lambda *x: sum((i + 1) * column**2 for i, column in enumerate(x)))
BOWL = Problem("x₁² + 2x₂²", [(-1, 1)] * 2, lambda a, b: a**2 + 2 * b**2)
COUPLED = Problem("x₁² + 2x₁x₂ + x₃²", [(-1, 1)] * 3, lambda a, b, c: a**2 + 2 * a * b + c**2)
FAINT = Problem("x₁² + x₁x₂² + 0.01x₃²", [(-1, 1)] * 3, lambda a, b, c: a**2 + a * b**2 + 0.01 * c**2)
GRAVITY = Problem("G·m₁·m₂/r²", [(1, 2)] * 7, lambda r, m1, m2, *unused: 6.674e-11 * m1 * m2 / r**2)
PLANE = Problem("x₁ + 2x₂", [(0, 5)] * 2, lambda a, b: a + 2 * b)
STEEP_PLANE = Problem("x₁ + 10x₂", [(0, 5)] * 2, lambda a, b: a + 10 * b)
QUOTIENT = Problem("x₁ / x₂", [(1, 5)] * 2, lambda a, b: a / b)
RATIONAL = Problem(
    "(5x₂ + 0.2x₁²)/(3 + x₁² + x₂²)", [(-5, 5)] * 2, lambda a, b: (5 * b + 0.2 * a**2) / (3 + a**2 + b**2)
)
HYPERSONIC = Problem(
    "hypersonic", [(5, 8), (3.8e5, 4.8e7), (60, 250.3)], lambda *x: axial_force(*x)["axial_force"]
)
ISHIGAMI = Problem(
    "Ishigami", [(-np.pi, np.pi)] * 3, lambda a, b, c: np.sin(a) * (1 + 0.1 * c**4) + 7 * np.sin(b) ** 2
)

SQUARES_EXACT = np.arange(1, 6) ** 2 / 55
# On [1, 2], 1/r² has mean 1/2 and mean square 7/24, and a mass has mean 3/2 and mean square 7/3.
_DISTANCE_INDEX, _MASS_INDEX = 1 - (1 / 2) ** 2 / (7 / 24), 1 - (3 / 2) ** 2 / (7 / 3)
GRAVITY_EXACT = normalize_scores([_DISTANCE_INDEX, _MASS_INDEX, _MASS_INDEX, 0, 0, 0, 0])
# Variances: 4/45 of x₁², 1/15 of x₁x₂², of which 4/135 involves x₂.
FAINT_EXACT = normalize_scores([4 / 45 + 1 / 15, 4 / 135, 1e-4 * 4 / 45])

MANUAL_ROWS = [
    Figure(SQUARES, technique, size, SQUARES_EXACT, published)
    for technique, size, published in [
        ("morris", 30, (0.015, 0.075, 0.178, 0.281, 0.421)),
        ("morris", 100, (0.019, 0.072, 0.169, 0.295, 0.442)),
        ("kraskov", 30, (0.106, 0.105, 0.096, 0.265, 0.428)),
        ("kraskov", 100, (0.087, 0.079, 0.122, 0.256, 0.456)),
        ("kraskov", 500, (0.037, 0.077, 0.138, 0.277, 0.471)),
        ("histogram", 100, (0, 0.086, 0.149, 0.251, 0.514)),
        ("histogram", 500, (0.006, 0.032, 0.129, 0.291, 0.542)),
        ("histogram", 2000, (0.004, 0.061, 0.179, 0.297, 0.459)),
        ("fast", 500, (0.034, 0.096, 0.259, 0.274, 0.336)),
        ("fast", 750, (0.044, 0.082, 0.164, 0.237, 0.472)),
        ("fast", 1000, (0.027, 0.081, 0.168, 0.270, 0.454)),
    ]
] + [
    Figure(COUPLED, "fast", 1000, (1 / 2, 5 / 12, 1 / 12), (0.497, 0.413, 0.087), {"index": "total"}),
    Figure(COUPLED, "fast", 1000, (1 / 2, 0, 1 / 2), (0.502, 0.003, 0.491), {"index": "main"}),
]

OTHER_MANUAL_ROWS = [
    Figure(SQUARES, "ridge", 500, SQUARES_EXACT),
    *(
        Figure(BOWL, technique, size, (1 / 3, 2 / 3), (first, 1 - first), is_square_root=True)
        for technique, size, first in [
            ("kraskov", 500, 0.33),
            ("histogram", 2000, 0.34),
            ("morris", 100, 0.35),
            ("fast", 1000, 0.34),
        ]
    ),
    Figure(FAINT, "kraskov", 200, FAINT_EXACT, (0.749, 0.251, 0)),
    Figure(GRAVITY, "classic", 30, GRAVITY_EXACT, (0.61, 0.19, 0.20, 0, 0, 0, 0)),
    Figure(GRAVITY, "gp", 30, GRAVITY_EXACT, (0.61, 0.19, 0.20, 0, 0, 0, 0)),
]


def compute_exact_rcr(problem: Problem, measure: str, nodes: int = 120) -> np.ndarray:
    """Integrate the function itself by Gauss-Legendre quadrature. The ends of each range have zero weight."""
    points, weights = np.polynomial.legendre.leggauss(nodes)
    points, weights = np.r_[0, (points + 1) / 2, 1], np.r_[0, weights / 2, 0]
    y = problem.function(*np.ix_(*(low + (high - low) * points for low, high in problem.ranges)))
    sizes = []
    for axis in range(y.ndim):
        lines = np.moveaxis(y, axis, -1)
        size = np.ptp(lines, axis=-1) if measure == "volume" else abs(lines - (lines @ weights)[..., None])
        while size.ndim:
            size = size @ weights
        sizes.append(size)
    return normalize_scores(sizes)


PAPER_ROWS = [
    Figure(problem, "rcr", 100, compute_exact_rcr(problem, measure), published, {"measure": measure})
    for problem, by_residual in [
        (PLANE, (0.33, 0.67)),
        (STEEP_PLANE, (0.09, 0.91)),
        (QUOTIENT, None),
        (RATIONAL, None),
        (HYPERSONIC, (0.58, 0.35, 0.07)),
    ]
    for measure, published in (("residual", by_residual), ("volume", None))
]
