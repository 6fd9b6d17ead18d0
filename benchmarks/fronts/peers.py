"""The peer multi-objective optimizers. Each spends a budget through an `EvaluationLog`."""

import warnings

import numpy as np
from scipy.stats import qmc

from benchmarks.fronts.problems import MultiObjectiveCase


class EvaluationLog:
    """A row holds the costs and then the margin, which is 1 where there is no constraint."""

    def __init__(self, problem: MultiObjectiveCase) -> None:
        self.problem, self.rows, self.is_constrained = problem, [], False

    def __call__(self, unit: np.ndarray) -> np.ndarray:
        outputs = self.problem.simulate_point(np.asarray(unit).clip(0, 1))
        margin = self.problem.compute_margin(outputs)
        self.is_constrained = margin is not None
        self.rows.append(np.r_[self.problem.compute_costs(outputs), 1.0 if margin is None else margin])
        return self.rows[-1]


def run_nsga2(log: EvaluationLog, budget: int, seed: int, population: int = 100) -> None:
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core.problem import ElementwiseProblem
    from pymoo.optimize import minimize

    class Problem(ElementwiseProblem):
        def _evaluate(self, x: np.ndarray, out: dict[str, np.ndarray]) -> None:
            row = log(x)
            out["F"], out["G"] = row[:-1], -row[-1:]

    objectives = len(log.problem.minimize + log.problem.maximize)
    problem = Problem(n_var=log.problem.dimension, n_obj=objectives, n_ieq_constr=1, xl=0.0, xu=1.0)
    minimize(problem, NSGA2(pop_size=population), ("n_eval", budget), seed=seed)


def run_small_nsga2(log: EvaluationLog, budget: int, seed: int) -> None:
    """A small population does better on few calls."""
    run_nsga2(log, budget, seed, 25)


def run_botorch_nehvi(log: EvaluationLog, budget: int, seed: int, batch_size: int = 2) -> None:
    """BoTorch's default process, with its recommended log noisy expected hypervolume improvement."""
    import torch
    from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
    from botorch.acquisition.multi_objective.objective import IdentityMCMultiOutputObjective
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from botorch.sampling import SobolQMCNormalSampler
    from botorch.utils.multi_objective import infer_reference_point, is_non_dominated
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(seed)
    dimension = log.problem.dimension
    points = [np.full(dimension, 0.5), *qmc.LatinHypercube(dimension, seed=seed).random(dimension)]
    while True:
        for point in points[len(log.rows) :]:
            log(point)
        if len(log.rows) >= budget:
            return
        x, y = torch.tensor(np.array(points)), -torch.tensor(np.array(log.rows))
        count = y.shape[1] - 1
        objective_values = y[:, :count][y[:, -1] <= 0] if (y[:, -1] <= 0).any() else y[:, :count]
        model = SingleTaskGP(x, y[:, : count + log.is_constrained])
        with warnings.catch_warnings(action="ignore"):
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
            acquisition = qLogNoisyExpectedHypervolumeImprovement(
                model,
                infer_reference_point(objective_values[is_non_dominated(objective_values)]),
                x,
                sampler=SobolQMCNormalSampler(torch.Size([32])),
                objective=IdentityMCMultiOutputObjective(list(range(count))),
                constraints=[lambda samples: samples[..., -1]] if log.is_constrained else None,
                prune_baseline=True,
            )
            bounds = torch.tensor([[0.0] * dimension, [1.0] * dimension], dtype=torch.double)
            options = {"sample_around_best": True, "maxiter": 60}
            new_points, _ = optimize_acqf(
                acquisition,
                bounds,
                batch_size,
                4,
                128,
                options,
                sequential=True,
                retry_on_optimization_warning=False,
            )
        points += list(new_points.numpy())


def run_optuna_gp(log: EvaluationLog, budget: int, seed: int) -> None:
    """Optuna's GPSampler."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    directions = ["minimize"] * len(log.problem.minimize + log.problem.maximize)
    sampler = optuna.samplers.GPSampler(seed=seed, deterministic_objective=True)
    study = optuna.create_study(directions=directions, sampler=sampler)
    for _ in range(budget):
        trial = study.ask()
        *costs, margin = log(
            np.array([trial.suggest_float(f"x{i}", 0, 1) for i in range(log.problem.dimension)])
        )
        if log.is_constrained:
            trial.set_constraint("margin", -margin)
        study.tell(trial, costs)


# By record key: the peer, its budget over vitalfew's, and its seed count. A Bayesian run takes minutes.
PEERS = {
    "nsga2": (run_nsga2, 10, 3),
    "nsga2_of_25": (run_small_nsga2, 10, 3),
    "optuna_gp": (run_optuna_gp, 2, 1),
    "botorch_nehvi": (run_botorch_nehvi, 2, 1),
}
