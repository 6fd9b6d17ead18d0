"""The reference indices and the peers' errors, computed once and kept in peers.json.

Error is the share of importance given to the wrong variable: half the L1 distance between
estimated and true total Sobol' shares, averaged over seeds.
"""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy.peers import PEERS, compute_total_indices
from benchmarks.accuracy.problems import Problem

SEEDS = range(1, 6)
RECORD = Path(__file__).with_name("peers.json")


def normalize_shares(indices: np.ndarray) -> np.ndarray:
    positive = np.clip(np.nan_to_num(indices), 0, None)
    return positive / positive.sum() if positive.any() else positive


def compute_share_error(estimate: np.ndarray, truth: np.ndarray) -> float:
    return float(abs(normalize_shares(estimate) - normalize_shares(truth)).sum() / 2)


def load_record(problem: Problem, budgets: list[int], *, recompute: bool = False) -> dict[str, Any]:
    """Return the record of `problem`, after computing and saving whatever it lacks for `budgets`."""
    row = None if recompute else json.loads(RECORD.read_text()).get(problem.name)
    if row is None:
        size = problem.reference or (2**14 if problem.family == "simulator" else 2**17)
        truth = compute_total_indices(problem.function, problem.dimension, size)
        row = {"total_indices": truth.round(6).tolist(), "errors": {}}
    for budget in budgets:
        if str(budget) not in row["errors"]:
            row["errors"][str(budget)] = _measure_peer_errors(problem, budget, np.array(row["total_indices"]))
            record = json.loads(RECORD.read_text()) | {problem.name: row}
            lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in record.items())
            RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return row


def _measure_peer_errors(problem: Problem, budget: int, truth: np.ndarray) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):
        errors = {
            peer: [compute_share_error(peer(problem, budget, seed), truth) for seed in SEEDS]
            for peer in PEERS
        }
    return {peer.__name__: round(float(np.mean(seed_errors)), 5) for peer, seed_errors in errors.items()}
