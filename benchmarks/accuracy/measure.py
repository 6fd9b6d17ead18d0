"""Our error and our intervals' coverage on one problem at one budget."""

from dataclasses import dataclass

import numpy as np

import vitalfew
from benchmarks.accuracy.problems import Problem
from benchmarks.accuracy.record import SEEDS, compute_share_error, load_record, normalize_shares

# Smaller errors count as this, so that a nearly exact fit cannot dominate a ratio.
ERROR_FLOOR = 0.001


@dataclass(frozen=True)
class Measurement:
    problem: str
    family: str
    calls: int
    error: float
    peers: dict[str, float]
    # Whether each interval held the truth: for scores over 0.01, and the upper end for weaker ones.
    covered: list[bool]
    bounded: list[bool]
    # The mean width of the intervals of scores over 0.01.
    width: float

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def advantage(self) -> float:
        return max(self.peers[self.best_peer], ERROR_FLOOR) / max(self.error, ERROR_FLOOR)


def measure_accuracy(problem: Problem, calls: int) -> Measurement:
    record = load_record(problem, [calls])
    truth = normalize_shares(np.array(record["total_indices"]))
    is_strong, is_weak = truth > 0.01, (truth > ERROR_FLOOR) & (truth <= 0.01)
    errors, widths, covered, bounded = [], [], [], []
    for seed in SEEDS:
        design = vitalfew.sample({f"x{i}": (0, 1) for i in range(problem.dimension)}, budget=calls, seed=seed)
        result = vitalfew.score(design, problem.function(design.points.to_numpy()))
        scores, low, high = (table["y"].to_numpy() for table in (result.scores, result.low, result.high))
        errors.append(compute_share_error(scores, truth))
        widths.append((high - low)[is_strong].mean())
        covered += ((low - ERROR_FLOOR <= truth) & (truth <= high + ERROR_FLOOR))[is_strong].tolist()
        bounded += (truth <= high + ERROR_FLOOR)[is_weak].tolist()
    peers = record["errors"][str(calls)]
    return Measurement(
        problem.name, problem.family, calls, np.mean(errors), peers, covered, bounded, np.mean(widths)
    )
