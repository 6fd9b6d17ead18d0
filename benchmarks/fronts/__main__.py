"""python -m benchmarks.fronts [NAME ...] [--suite SUITE] [--peers PEER ...]

A hypervolume is in units of the box of a long run of NSGA-II, from its best costs to a tenth beyond its
front's worst. A problem's record holds that box, and each peer's median hypervolume after each tenth of its
calls. Recording the Bayesian peers needs `pip install torch botorch`.
"""

import argparse
import tempfile
from pathlib import Path

import moocore
import numpy as np

from benchmarks.fronts.peers import PEERS, EvaluationLog, run_nsga2
from benchmarks.fronts.problems import SUITES, MultiObjectiveCase
from benchmarks.simulators.cases import SEEDS, read_record_file, write_record_row
from benchmarks.timing import print_table

RECORD_DIRECTORY = Path(__file__).with_name("records")
# The budget of the NSGA-II run that defines the box, over vitalfew's.
REFERENCE_BUDGET_FACTOR = 50
REFERENCE_POINT = 1.1


def compute_hypervolume(costs: np.ndarray, box: list[list[float]]) -> float:
    best, worst = np.array(box)
    scaled = (costs - best) / (worst - best)
    return float(moocore.hypervolume(scaled, ref=np.full(len(best), REFERENCE_POINT))) if len(costs) else 0.0


def select_feasible_costs(rows: list[np.ndarray]) -> np.ndarray:
    return np.array([row[:-1] for row in rows if row[-1] >= 0])


def record_peers(problem: MultiObjectiveCase, names: list[str]) -> None:
    path = RECORD_DIRECTORY / f"{problem.name}.json"
    if "box" not in read_record_file(path):
        run_nsga2(log := EvaluationLog(problem), REFERENCE_BUDGET_FACTOR * problem.budget, 0, 50)
        front = moocore.filter_dominated(select_feasible_costs(log.rows))
        write_record_row(path, "box", [front.min(axis=0).tolist(), front.max(axis=0).tolist()])
    for name, (peer, budget_factor, seed_count) in PEERS.items():
        if name in names and name not in read_record_file(path):
            budget, curves, box = budget_factor * problem.budget, [], read_record_file(path)["box"]
            for seed in SEEDS[:seed_count]:
                peer(log := EvaluationLog(problem), budget, seed)
                ends = range(budget // 10, budget + 1, budget // 10)
                curves.append(
                    [compute_hypervolume(select_feasible_costs(log.rows[:end]), box) for end in ends]
                )
            write_record_row(path, name, np.median(curves, axis=0).round(4).tolist())


def measure_problem(problem: MultiObjectiveCase) -> list[object]:
    from vitalfew.flows import optimize

    recorded, our_volumes = read_record_file(RECORD_DIRECTORY / f"{problem.name}.json"), []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as directory:
            front = optimize(problem.write_study(Path(directory), seed)).result_document["front"]
        our_volumes.append(
            compute_hypervolume(
                np.array([problem.compute_costs(design["outputs"]) for design in front]), recorded["box"]
            )
        )
    peer_volumes = [recorded.get(name, [np.nan])[-1] for name in PEERS]
    figures = np.median(our_volumes), np.nanmax(peer_volumes[:2]), *peer_volumes[2:]
    return [problem.name, problem.dimension, problem.budget, *(f"{figure:.3f}" for figure in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Our fronts' hypervolumes beside the peers'.")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--suite", choices=SUITES, default="development", help="where no name is given")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="record these")
    arguments = parser.parse_args()
    selected = [problem for suite in SUITES.values() for problem in suite if problem.name in arguments.names]
    problems = selected or SUITES[arguments.suite]
    if arguments.peers:
        for problem in problems:
            record_peers(problem, arguments.peers)
    else:
        header = ("Problem", "Variables", "Our calls", "Ours", "NSGA-II, 10x", "Optuna, 2x", "BoTorch, 2x")
        print_table(header, map(measure_problem, problems))


if __name__ == "__main__":
    main()
