"""The peer optimizers. Each evaluates points through `log` until that raises BudgetExhaustedError.

Each peer imports its own library, so that reading their records needs none.
"""

import time
import warnings
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.stats import qmc

from benchmarks.simulators.cases import Case


class BudgetExhaustedError(Exception):
    pass


class EvaluationLog:
    """Counts distinct calls. A row holds the cost, scaled to about 1, and then the margins."""

    def __init__(self, case: Case, budget: int, timeout: float = np.inf) -> None:
        self.case, self.budget, self.start = case, budget, np.full(case.dimension, 0.5)
        nominal = case.simulator(self.start)
        self.scale = abs(nominal["cost"])
        self.failure_row = np.r_[nominal["cost"] / self.scale + 1, -np.ones(len(nominal.get("margin", ())))]
        self.rows: dict[bytes, np.ndarray] = {}
        self.deadline = time.monotonic() + timeout

    def __call__(self, point: np.ndarray) -> np.ndarray:
        point = np.clip(point, 0, 1)
        if point.tobytes() not in self.rows:
            if len(self.rows) >= self.budget or time.monotonic() > self.deadline:
                raise BudgetExhaustedError
            try:
                outputs = self.case.simulator(point)
                self.rows[point.tobytes()] = np.r_[outputs["cost"] / self.scale, outputs.get("margin", ())]
            except RuntimeError:
                self.rows[point.tobytes()] = self.failure_row
        return self.rows[point.tobytes()]

    def compute_best_costs(self, slack: float) -> np.ndarray:
        rows = self.rows.values()
        costs = [row[0] * self.scale if (row[1:] >= -slack).all() else np.inf for row in rows]
        return np.minimum.accumulate(costs + [np.inf] * (self.budget - len(costs)))


def _build_scipy_peer(method: str, **options: float) -> Callable[[EvaluationLog, int], None]:
    def run(log: EvaluationLog, seed: int) -> None:
        margins = [{"type": "ineq", "fun": lambda x: log(x)[1:]}] if len(log.failure_row) > 1 else []
        bounds = [(0, 1)] * len(log.start)
        minimize(
            lambda x: log(x)[0], log.start, method=method, bounds=bounds, constraints=margins, options=options
        )

    return run


def compute_exact_penalty(rows: np.ndarray) -> np.ndarray:
    return rows[..., 0] + 2 * np.maximum(-rows[..., 1:], 0).sum(axis=-1)


def run_cma_es(log: EvaluationLog, seed: int) -> None:
    """CMA-ES with its linear-quadratic model (Hansen 2019), on an exact penalty."""
    import cma

    options = {"bounds": [0, 1], "seed": seed, "verbose": -9}
    cma.fmin_lq_surr2(lambda x: float(compute_exact_penalty(log(np.array(x)))), log.start, 0.2, options)


def run_botorch_ei(log: EvaluationLog, seed: int, batch_size: int = 5) -> None:
    """Run BoTorch's default Gaussian process on the cost and the minimum margin, with log EI."""
    import torch
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.acquisition.objective import GenericMCObjective
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from botorch.sampling import SobolQMCNormalSampler
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(seed)
    dimension, is_constrained = len(log.start), len(log.failure_row) > 1
    points = [log.start, *qmc.LatinHypercube(dimension, seed=seed).random(dimension)]
    while True:
        rows = np.array([log(point) for point in points])
        min_margins = rows[:, 1:].min(axis=1, initial=1)
        y = -np.column_stack([rows[:, 0], min_margins]) if is_constrained else -rows[:, :1]
        model = SingleTaskGP(torch.tensor(np.array(points)), torch.tensor(y))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        acquisition = qLogExpectedImprovement(
            model,
            best_f=y[min_margins >= 0, 0].max(initial=y[:, 0].min()),
            sampler=SobolQMCNormalSampler(torch.Size([64])),
            objective=GenericMCObjective(lambda samples, X=None: samples[..., 0]),
            constraints=[lambda samples: samples[..., 1]] if is_constrained else None,
        )
        bounds = torch.tensor([[0.0] * dimension, [1.0] * dimension], dtype=torch.double)
        options = {"sample_around_best": True, "maxiter": 100}
        with warnings.catch_warnings(action="ignore"):
            new_points, _ = optimize_acqf(
                acquisition, bounds, batch_size, 4, 256, options, retry_on_optimization_warning=False
            )
        points += list(new_points.numpy())


def run_optuna_gp(log: EvaluationLog, seed: int) -> None:
    """Run Optuna's GPSampler, with one Gaussian process for the cost and one for each margin."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    names = [f"x{i}" for i in range(len(log.start))]
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed, deterministic_objective=True))
    study.enqueue_trial(dict(zip(names, log.start, strict=True)))
    # A repeated point costs no call, so the trials need an end of their own.
    for _ in range(2 * log.budget):
        trial = study.ask()
        cost, *margins = log(np.array([trial.suggest_float(name, 0, 1) for name in names]))
        for i, margin in enumerate(margins):
            trial.set_constraint(str(i), -margin)
        study.tell(trial, cost)


def run_turbo(log: EvaluationLog, seed: int) -> None:
    from benchmarks.simulators import turbo

    turbo.run_turbo(log, log.start, seed)


# These start from the nominal point and draw nothing, so one run serves for every seed.
DETERMINISTIC = {
    "cobyqa": _build_scipy_peer("COBYQA", initial_tr_radius=0.2, maxfev=10**5),
    "cobyla": _build_scipy_peer("COBYLA", rhobeg=0.2, maxiter=10**5),
    "slsqp": _build_scipy_peer("SLSQP", eps=1e-4, ftol=1e-10, maxiter=1000),
}
RANDOM = {
    "cma_es": run_cma_es,
    "botorch_ei": run_botorch_ei,
    "optuna_gp": run_optuna_gp,
    "trust_region": run_turbo,
}
PEERS = DETERMINISTIC | RANDOM
