"""The peers: what an informed user gets from other tools for the same number of calls.

Each peer's function name is its key in the records.
"""

import numpy as np
from scipy.stats import qmc

from benchmarks.accuracy.problems import Function, Problem


def compute_total_indices(function: Function, dimension: int, size: int) -> np.ndarray:
    """Return total indices by Jansen's estimator on a scrambled Sobol' sequence, without using vitalfew."""
    a, b = np.hsplit(qmc.Sobol(2 * dimension, seed=0).random(size), 2)
    base = function(a)
    hybrids = (np.where(np.arange(dimension) == i, b, a) for i in range(dimension))
    return np.array([np.mean((base - function(hybrid)) ** 2) for hybrid in hybrids]) / (2 * base.var())


def _build_salib_problem(dimension: int) -> dict[str, object]:
    names = [f"x{i}" for i in range(dimension)]
    return {"num_vars": dimension, "names": names, "bounds": [[0, 1]] * dimension}


def salib_sobol(problem: Problem, budget: int, seed: int) -> np.ndarray:
    from SALib.analyze.sobol import analyze
    from SALib.sample.sobol import sample

    spec = _build_salib_problem(problem.dimension)
    x = sample(spec, max(2, budget // (problem.dimension + 2)), calc_second_order=False, seed=seed)
    return analyze(spec, problem.function(x), calc_second_order=False, num_resamples=2)["ST"]


def salib_morris(problem: Problem, budget: int, seed: int) -> np.ndarray:
    from SALib.analyze.morris import analyze
    from SALib.sample.morris import sample

    spec = _build_salib_problem(problem.dimension)
    x = sample(spec, max(2, budget // (problem.dimension + 1)), seed=seed)
    return np.array(analyze(spec, x, problem.function(x), num_resamples=2)["mu_star"]) ** 2


def openturns_chaos(problem: Problem, budget: int, seed: int) -> np.ndarray:
    """Sparse polynomial chaos by LARS, its degree chosen by corrected leave-one-out error."""
    import openturns as ot

    ot.Log.Show(ot.Log.NONE)
    p = problem.dimension
    x = qmc.LatinHypercube(p, seed=seed).random(budget)
    y = problem.function(x)[:, None]
    order = ot.HyperbolicAnisotropicEnumerateFunction(p, 0.75)
    basis = ot.OrthogonalProductPolynomialFactory([ot.LegendreFactory()] * p, order)
    lars = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
    fits = []
    for degree in range(1, 11):
        size = order.getBasisSizeFromTotalDegree(degree)
        if size > 2500:
            break
        algorithm = ot.FunctionalChaosAlgorithm(
            x,
            y,
            ot.JointDistribution([ot.Uniform(0, 1)] * p),
            ot.FixedStrategy(basis, size),
            ot.LeastSquaresStrategy(lars),
        )
        algorithm.run()
        fits.append(algorithm.getResult())
    indices = ot.FunctionalChaosSobolIndices(min(fits, key=lambda fit: min(fit.getErrorHistory())))
    return np.array([indices.getSobolTotalIndex(i) for i in range(p)])


def sklearn_gp(problem: Problem, budget: int, seed: int) -> np.ndarray:
    """Anisotropic Matern 5/2 process with dimension-scaled starting lengths."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    p = problem.dimension
    x = qmc.LatinHypercube(p, seed=seed).random(budget)
    matern = kernels.Matern(np.full(p, p**0.5 / 2), (0.05, 1e3), nu=2.5)
    kernel = kernels.ConstantKernel(1, (1e-2, 1e4)) * matern + kernels.WhiteKernel(1e-3, (1e-8, 1))
    model = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, problem.function(x))
    return compute_total_indices(model.predict, p, 4096)


def sklearn_lasso(problem: Problem, budget: int, seed: int) -> np.ndarray:
    """A linear model, its penalty chosen by cross-validation."""
    from sklearn.linear_model import LassoCV

    x = qmc.LatinHypercube(problem.dimension, seed=seed).random(budget)
    return LassoCV().fit(x, problem.function(x)).coef_ ** 2


def botorch_gp(problem: Problem, budget: int, seed: int) -> np.ndarray:
    """BoTorch's default process, with its dimension-scaled prior on the lengths."""
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood
    from sklearn.metrics.pairwise import rbf_kernel

    x = qmc.LatinHypercube(problem.dimension, seed=seed).random(budget)
    model = SingleTaskGP(torch.tensor(x), torch.tensor(problem.function(x))[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        model.posterior(torch.tensor(x[:1]))
        weights = model.prediction_strategy.mean_cache.numpy()
        lengths = model.covar_module.lengthscale.numpy().ravel()

    def predict_mean(points: np.ndarray) -> np.ndarray:
        return rbf_kernel(points / lengths, x / lengths, gamma=0.5) @ weights

    return compute_total_indices(predict_mean, problem.dimension, 2048)


PEERS = [salib_sobol, salib_morris, openturns_chaos, sklearn_gp]
