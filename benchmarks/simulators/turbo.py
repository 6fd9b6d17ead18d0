"""A peer on BoTorch: TuRBO-1, which with constraints is SCBO (Eriksson et al. 2019, and with Poloczek 2021).

Rows hold a cost and then margins, and each column has its own Gaussian process. Thompson sampling selects
points within a box about the best one, which grows after successes and shrinks after failures.
"""

from collections.abc import Callable

import numpy as np
import torch
from botorch.models import SingleTaskGP
from botorch.optim.fit import fit_gpytorch_mll_scipy
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.constraints import Interval
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.stats import norm, qmc, rankdata

# The papers start at 0.8, for far larger budgets. This is the box that the other local peers start in.
INITIAL_SIDE, MIN_SIDE, MAX_SIDE = 0.4, 2**-7, 1.6
SUCCESS_LIMIT = 3
CANDIDATE_COUNT = 2000


def get_sort_key(row: np.ndarray) -> tuple[float, float]:
    """Return the violation and then the cost."""
    return np.maximum(-row[1:], 0).sum(), row[0]


def fit_model(points: np.ndarray, values: np.ndarray, previous: SingleTaskGP | None) -> SingleTaskGP:
    """Fit a Matérn Gaussian process, starting from the hyperparameters of `previous`."""
    matern = MaternKernel(ard_num_dims=points.shape[1], lengthscale_constraint=Interval(0.005, 4.0))
    model = SingleTaskGP(
        torch.tensor(points),
        torch.tensor(values[:, None]),
        likelihood=GaussianLikelihood(noise_constraint=Interval(1e-6, 1e-3)),
        covar_module=ScaleKernel(matern, outputscale_constraint=Interval(0.05, 20.0)),
    )
    if previous is None:
        model.covar_module.outputscale = 1.0
    else:
        model.load_state_dict(dict(previous.named_parameters()), strict=False)
    likelihood = ExactMarginalLogLikelihood(model.likelihood, model).train()
    fit_gpytorch_mll_scipy(likelihood, options={"maxiter": 50 if previous is None else 15})
    return model.eval()


def sample_candidates(centre: np.ndarray, sides: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return points of the box that each differ from its centre in at most about 20 variables."""
    low, high = np.clip([centre - sides / 2, centre + sides / 2], 0, 1)
    points = low + (high - low) * qmc.Sobol(len(centre), seed=rng).random(CANDIDATE_COUNT)
    return np.where(rng.random(points.shape) < 20 / len(centre), points, centre)


def select_by_thompson_sampling(
    models: list[SingleTaskGP], points: np.ndarray, batch_size: int
) -> list[np.ndarray]:
    with torch.no_grad():
        paths = [draw_matheron_paths(model, torch.Size([batch_size])) for model in models]
        draws = np.stack([path(torch.tensor(points)).numpy() for path in paths], axis=-1)
    indices: list[int] = []
    for draw in draws:
        order = np.lexsort((draw[:, 0], np.maximum(-draw[:, 1:], 0).sum(axis=1)))
        indices.append(next(i for i in order if i not in indices))
    return list(points[indices])


def run_turbo(evaluate: Callable[[np.ndarray], np.ndarray], start: np.ndarray, seed: int) -> None:
    """Run until `evaluate` raises, and restart whenever the box has collapsed."""
    torch.manual_seed(seed)
    rng, dimension, initial_points = np.random.default_rng(seed), len(start), [start]
    # Larger batches keep the fits affordable where there are many outputs.
    batch_size = 2 if len(evaluate(start)) <= 10 else 5
    while True:
        points = [*initial_points, *qmc.LatinHypercube(dimension, seed=rng).random(dimension)]
        rows = [evaluate(point) for point in points]
        models, side, streak, initial_points = [None] * len(rows[0]), INITIAL_SIDE, 0, []
        while side >= MIN_SIDE:
            best, columns = min(range(len(rows)), key=lambda i: get_sort_key(rows[i])), np.array(rows).T
            if is_constrained := len(columns) > 1:
                columns[0] = norm.ppf(rankdata(columns[0]) / (len(rows) + 1))
                columns[1:] = np.sign(columns[1:]) * np.log1p(abs(columns[1:]))
            models = [
                fit_model(np.array(points), *arguments) for arguments in zip(columns, models, strict=True)
            ]
            lengths = models[0].covar_module.base_kernel.lengthscale.detach().numpy().ravel()
            shape = 1 if is_constrained else lengths / np.exp(np.log(lengths).mean())
            points += select_by_thompson_sampling(
                models, sample_candidates(points[best], side * shape, rng), batch_size
            )
            rows += [evaluate(point) for point in points[-batch_size:]]
            violation, cost = get_sort_key(rows[best])
            has_improved = min(map(get_sort_key, rows[-batch_size:])) < (violation, cost - 1e-3 * abs(cost))
            streak = max(streak, 0) + 1 if has_improved else min(streak, 0) - 1
            if streak == SUCCESS_LIMIT or -streak * batch_size >= max(dimension, 4):
                side, streak = min(2 * side, MAX_SIDE) if has_improved else side / 2, 0
