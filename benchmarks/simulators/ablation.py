"""Ablation of the default surrogate: the error without each component, over the error with it.

    python -m benchmarks.simulators.ablation

Each case gets a hypercube of its smaller budget, on seeds that no tuning has used.
"""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import gmean

import vitalfew
from benchmarks.accuracy import problems
from benchmarks.accuracy.record import compute_share_error, load_record
from benchmarks.simulators.cases import read_record_file
from benchmarks.simulators.screening import CASES, RECORD
from benchmarks.timing import print_table
from vitalfew.surrogates.gp import fitting, kernels, product_pursuit, stacking, transforms, warped_ard
from vitalfew.surrogates.gp.priors import ANOVA_PRIOR, TERMLESS_PRIOR

SEEDS = (11, 12, 13)
FORMULAS = ("Borehole", "Welch20D", "Sulfur", "SobolG12", "random15-1", "Alemazkoor20D", "Dette8D")


class Ablation(NamedTuple):
    label: str
    # A module, and the instance that replaces its `SETTINGS`.
    module: Any
    settings: object


def build_ablation(label: str, module: Any, **changes: object) -> Ablation:
    return Ablation(label, module, replace(module.SETTINGS, **changes))


ABLATIONS = (
    build_ablation("Input warps", warped_ard, max_input_warp=0.0),
    build_ablation("Shared prior of the input warps", warped_ard, shared_warp_std=1e-3, input_warp_std=2.0),
    build_ablation("Output warp", transforms, max_warp=0.0),
    build_ablation("Low-noise start", fitting, min_low_noise_advantage=np.inf),
    build_ablation("Deviations of the log variances", warped_ard, deviation_std=0.05),
    build_ablation("Short-range kernel component", kernels, short_range_share=0.0),
    build_ablation("ANOVA GP", fitting, max_anova_weight=0.0),
    build_ablation("Its explicit terms and shapes", fitting, anova_prior=TERMLESS_PRIOR),
    build_ablation("Its Taylor-series start", fitting, alternative_prior=ANOVA_PRIOR),
    build_ablation("Its many-products start", product_pursuit, max_candidates_per_row=0),
    build_ablation("Posterior sampling", stacking, std_inflation=0.0),
    build_ablation("Weighting by held-out rows", fitting, min_log_bayes_factor=0.0, max_log_bayes_factor=0.0),
)


class AblationCase(NamedTuple):
    problem: problems.Problem
    budget: int
    true_indices: np.ndarray


@contextmanager
def apply_ablation(ablation: Ablation) -> Iterator[None]:
    original = ablation.module.SETTINGS
    ablation.module.SETTINGS = ablation.settings
    try:
        yield
    finally:
        ablation.module.SETTINGS = original


@cache
def load_cases() -> list[AblationCase]:
    cases, records = [], read_record_file(RECORD)
    for case in CASES:
        if case.budgets[0] > case.dimension + 1:
            problem = problems.Problem(case.name, case.dimension, case.function, "simulator")
            cases.append(
                AblationCase(problem, case.budgets[0], np.array(records[case.name]["total_indices"]))
            )
    for problem in problems.PROBLEMS + problems.DEVELOPMENT:
        if problem.name in FORMULAS:
            cases.append(
                AblationCase(problem, problem.budgets[0], np.array(load_record(problem, [])["total_indices"]))
            )
    return cases


def measure_errors(case_index: int) -> np.ndarray:
    """Return the mean error over `SEEDS` of the full model, and then under each of `ABLATIONS`."""
    problem, budget, true_indices = load_cases()[case_index]

    def measure_error(design: vitalfew.Design, y: np.ndarray) -> float:
        return compute_share_error(vitalfew.score(design, y).scores["y"].to_numpy(), true_indices)

    errors = np.zeros(1 + len(ABLATIONS))
    for seed in SEEDS:
        design = vitalfew.sample(
            {f"x{i}": (0, 1) for i in range(problem.dimension)}, budget=budget, seed=seed
        )
        y = problem.function(design.points.to_numpy())
        errors[0] += measure_error(design, y)
        for i, ablation in enumerate(ABLATIONS, 1):
            with apply_ablation(ablation):
                errors[i] += measure_error(design, y)
    return errors / len(SEEDS)


def main() -> None:
    with ProcessPoolExecutor() as pool:
        errors = np.array(list(pool.map(measure_errors, range(len(load_cases())))))
    is_simulator = np.array([case.problem.family == "simulator" for case in load_cases()])
    rows = []
    for ablation, ratios in zip(ABLATIONS, (errors[:, 1:] / errors[:, :1]).T, strict=True):
        figures = gmean(ratios[is_simulator]), ratios[is_simulator].max(), gmean(ratios[~is_simulator])
        rows.append([ablation.label, *(f"{figure:.2f}" for figure in figures)])
    print_table(("Without", "Simulators", "Worst simulator", "Formulas"), rows)


if __name__ == "__main__":
    main()
