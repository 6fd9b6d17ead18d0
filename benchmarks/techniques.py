"""Speed beside the fastest peers, and at ten times the size: python -m benchmarks.techniques [WORD ...]

Ours is timed through vitalfew.sample and vitalfew.score, preprocessing included. Words select rows.
"""

import sys
import tracemalloc
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from SALib.analyze import fast as fast_analysis
from SALib.analyze import sobol as sobol_analysis
from SALib.sample import fast_sampler
from SALib.sample import morris as morris_sampler
from SALib.sample import sobol as sobol_sampler
from scipy.stats import qmc, rankdata
from sklearn.feature_selection import mutual_info_regression
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mutual_info_score

import vitalfew
from benchmarks.timing import measure_seconds, print_table
from vitalfew.selection.models import fit_models
from vitalfew.selection.validation import compute_error_ratios
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.tables.space import infer_space

Job = Callable[[], object]


class Comparison(NamedTuple):
    label: str
    job: Job
    # The same job with standard deviations, if that differs.
    job_with_std: Job | None
    peer_name: str
    peer_job: Job


SCALED_ROWS = {"gp": 100, "ridge": 50_000, "kraskov": 5_000, "histogram": 50_000, "hsic": 20_000}


def evaluate_function(x: np.ndarray) -> np.ndarray:
    return 2 * x[:, 0] + np.sin(3 * x[:, 1]) + 2 * x[:, 2] * x[:, 3]


def build_table(row_count: int, input_count: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).random((row_count, input_count))
    return x, evaluate_function(x)


def build_unit_variables(input_count: int) -> dict[str, tuple[int, int]]:
    return {f"x{i}": (0, 1) for i in range(input_count)}


def build_salib_problem(input_count: int) -> dict[str, object]:
    return {
        "num_vars": input_count,
        "names": list(build_unit_variables(input_count)),
        "bounds": [[0, 1]] * input_count,
    }


def run_screening(technique: str, input_count: int, call_count: int) -> object:
    design = vitalfew.sample(build_unit_variables(input_count), call_count, technique=technique)
    return vitalfew.score(design, evaluate_function(design.points.to_numpy()))


def compare_on_table(
    technique: str, row_count: int, input_count: int, name: str, peer: Callable[..., object]
) -> Comparison:
    x, y = build_table(row_count, input_count)
    job = partial(vitalfew.score, x, y, technique=technique)
    label = f"`{technique}`, {row_count:,} x {input_count}"
    return Comparison(label, partial(job, std=False), job, name, partial(peer, x, y))


def compute_ranked_histograms(x: np.ndarray, y: np.ndarray) -> list[float]:
    y_ranks = rankdata(y)
    counts = (np.histogram2d(rankdata(column), y_ranks, 32)[0] for column in x.T)
    return [mutual_info_score(None, None, contingency=table) for table in counts]


def compare_morris() -> Comparison:
    job = partial(vitalfew.sample, build_unit_variables(50), 20 * 51, technique="morris", candidates=200)
    peer = partial(morris_sampler.sample, build_salib_problem(50), 200, optimal_trajectories=20, seed=0)
    return Comparison("`morris` design, 50 variables, 20 of 200", job, None, "SALib", peer)


def compare_hypercube() -> Comparison:
    job = partial(vitalfew.sample, build_unit_variables(100), 1_000)
    peer = partial(qmc.LatinHypercube(100, optimization="random-cd", rng=0).random, 1_000)
    return Comparison("Latin hypercube, 1,000 x 100", job, None, "SciPy random-cd", peer)


def compare_fast() -> Comparison:
    def run_peer() -> object:
        x = fast_sampler.sample(build_salib_problem(50), 1024, seed=0)
        return fast_analysis.analyze(build_salib_problem(50), evaluate_function(x), seed=0)

    return Comparison(
        "`fast`, 50 variables, 51,200 calls",
        partial(run_screening, "fast", 50, 51_200),
        None,
        "SALib",
        run_peer,
    )


def compare_sobol() -> Comparison:
    def run_peer() -> object:
        x = sobol_sampler.sample(build_salib_problem(50), 1024, calc_second_order=False, seed=0)
        return sobol_analysis.analyze(
            build_salib_problem(50), evaluate_function(x), calc_second_order=False, seed=0
        )

    return Comparison(
        "`sobol`, 50 variables, 53,248 calls",
        partial(run_screening, "sobol", 50, 53_248),
        None,
        "SALib",
        run_peer,
    )


def refit_gaussian_processes(x: np.ndarray, y: np.ndarray) -> list[float]:
    """Refit without each input. With one length scale per input, each fit can ignore unused ones."""
    residuals = []
    for i in range(x.shape[1]):
        rest = np.delete(x, i, axis=1)
        kernel = ConstantKernel() * RBF(np.ones(rest.shape[1])) + WhiteKernel(0.1)
        model = GaussianProcessRegressor(kernel, normalize_y=True).fit(rest, y)
        residuals.append(abs(y - model.predict(rest)).sum())
    return residuals


def fit_and_compute_error_ratios(x: np.ndarray, y: np.ndarray) -> object:
    """Start from the raw table, so that the time includes the fit."""
    inputs, outputs = pd.DataFrame(x).rename(columns=str), pd.DataFrame({"y": y})
    dataset = preprocess_dataset(infer_space(inputs), inputs, outputs, seed=0, is_observational=True)
    return compute_error_ratios(dataset, fit_models(dataset))


def compare_surrogates() -> Iterator[Comparison]:
    x, y = build_table(200, 20)
    name, peer = "scikit-learn process, refitted", partial(refit_gaussian_processes, x, y)
    job = partial(vitalfew.score, x, y, technique="rcr")
    yield Comparison("`rcr`, 200 x 20", partial(job, std=False), job, name, peer)
    yield Comparison("error ratio, 200 x 20", partial(fit_and_compute_error_ratios, x, y), None, name, peer)


def list_comparisons() -> Iterator[Comparison]:
    information = partial(mutual_info_regression, n_neighbors=5, n_jobs=2, random_state=0)
    yield compare_on_table("kraskov", 100_000, 20, "scikit-learn, 2 jobs", information)
    yield compare_on_table("histogram", 1_000_000, 50, "rankdata and histogram2d", compute_ranked_histograms)
    yield compare_on_table("ridge", 1_000_000, 50, "RidgeCV", lambda x, y: RidgeCV().fit(x, y))
    yield from (compare_morris(), compare_hypercube(), compare_fast(), compare_sobol(), *compare_surrogates())


def time_comparisons(is_selected: Callable[[str], bool]) -> Iterator[Sequence[object]]:
    peer_times: dict[Job, float] = {}
    for label, job, with_std, name, peer in list_comparisons():
        if is_selected(label):
            time = measure_seconds(job)
            std_cost = f"{measure_seconds(with_std) / time:.1f}x" if with_std else ""
            peer_times[peer] = peer_times.get(peer) or measure_seconds(peer)
            speedup = f"{peer_times[peer] / time:.1f}x"
            yield label, f"{time:.3f} s", name, f"{peer_times[peer]:.2f} s", speedup, std_cost


def measure_cost(job: Job) -> np.ndarray:
    """Return the seconds that `job` takes, and its peak memory in bytes."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([measure_seconds(job, repeat_count=1), peak])


def build_scoring_job(technique: str, row_count: int, input_count: int, output_count: int = 1) -> Job:
    x, y = build_table(row_count, input_count)
    return partial(vitalfew.score, x, y[:, None] + x[:, :1] * np.arange(output_count), technique=technique)


def measure_scaling(is_selected: Callable[[str], bool]) -> Iterator[Sequence[object]]:
    for technique, row_count in SCALED_ROWS.items():
        if is_selected(technique):
            base = measure_cost(build_scoring_job(technique, row_count, 5))
            larger = (
                build_scoring_job(technique, *size)
                for size in ((10 * row_count, 5), (row_count, 50), (row_count, 5, 10))
            )
            yield (
                f"`{technique}`",
                f"{row_count:,} x 5",
                *(_format_growth(measure_cost(job) / base) for job in larger),
            )
    for technique in filter(is_selected, ("morris", "fast", "sobol")):
        base = measure_cost(partial(run_screening, technique, 5, 20_000))
        larger = (partial(run_screening, technique, *size) for size in ((5, 200_000), (50, 20_000)))
        yield (
            f"`{technique}`",
            "20,000 x 5",
            *(_format_growth(measure_cost(job) / base) for job in larger),
            "",
        )


def _format_growth(ratios: np.ndarray) -> str:
    return "{:.1f}x time, {:.1f}x memory".format(*ratios)


def main(filters: list[str]) -> None:
    def is_selected(label: str) -> bool:
        return not filters or any(word in label for word in filters)

    # The peers warn of bounds reached and of their own intervals, which says nothing about time.
    warnings.filterwarnings("ignore", module="sklearn")
    warnings.filterwarnings("ignore", "FAST confidence")
    print_table(("Job", "Ours", "Peer", "Its time", "Speed-up", "Cost of std"), time_comparisons(is_selected))
    print()
    print_table(
        ("Technique", "From", "10x rows", "10x variables", "10x outputs"), measure_scaling(is_selected)
    )


if __name__ == "__main__":
    main(sys.argv[1:])
