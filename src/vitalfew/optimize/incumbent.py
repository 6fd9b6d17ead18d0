"""Estimates of a design's noise-free outputs and feasibility, for a stochastic simulator.

The best single result is biased by selection. So a design is estimated from its own replicates, with a
model-free one-sided t-test of each constraint. Since all must pass, the tests need no correction for their
number (Berger, R. L. (1982). Multiparameter hypothesis testing and acceptance sampling. Technometrics 24,
295-300). A design without replicates is estimated by local models, with a wider margin.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from vitalfew.data.noise import NoiseEstimate
from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.local_gp import LocalGP, LocalPosterior
from vitalfew.optimize.models.local_model import MAX_TRAINING_ROWS
from vitalfew.optimize.models.posterior_means import PosteriorMeans
from vitalfew.problem.pareto import find_pareto_rows
from vitalfew.utils.arrays import Vector


@dataclass(frozen=True)
class IncumbentSettings:
    # The probability that any tested design passes although it is infeasible, and the most for one design.
    family_alpha: float = 0.05
    max_design_alpha: float = 0.025
    # The one-sided level of a model's bound, which is lower since the model may be misspecified.
    model_alpha: float = 0.005
    # One fit of the models estimates this many designs, the nearest to its center.
    designs_per_fit: int = 25
    # This many training rows add one degree of freedom to the noise estimate of the replicates.
    rows_per_degree_of_freedom: int = 4
    # The number of designs without replicates that compete for the best.
    max_contenders: int = 50
    # The noise that may mask a contender, in standard deviations.
    contender_std: float = 3.0


SETTINGS = IncumbentSettings()


@dataclass(frozen=True, eq=False)
class DesignEstimate:
    row: int
    # All the rows at that point, including `row`.
    replicate_rows: Vector
    # The raw outputs without noise, and the composite objective's terms with their standard errors.
    outputs: Vector
    terms: Vector
    standard_errors: Vector
    # The multiples of a standard error that give a constraint's bound, and the cost's 95% interval.
    bound_factor: float
    interval_factor: float

    def compute_constraint_bounds(self, history: History) -> Vector:
        """Return each constraint's upper bound. An equality passes unless the data reject it."""
        composite = history.composite
        signs = np.where(composite.is_equality, -1, 1)
        bounds = self.terms + signs * self.bound_factor * self.standard_errors - history.equality_tolerances
        return history.get_constraint_values(np.where(composite.is_strict & (bounds == 0), 1e-100, bounds))

    def is_feasible(self, history: History) -> bool:
        return bool((self.compute_constraint_bounds(history) <= 0).all())

    def compute_half_width(self, history: History) -> float:
        """Return the half-width of the cost's 95% interval."""
        upper = history.compute_costs(self.terms + self.interval_factor * self.standard_errors)
        return float(upper - history.compute_costs(self.terms))


def get_design_alpha(history: History) -> float:
    """Return the level of one design's test, with a Bonferroni correction for the replicated designs."""
    return min(SETTINGS.family_alpha / max(len(history.replicate_groups), 1), SETTINGS.max_design_alpha)


def get_degrees_of_freedom(history: History) -> int:
    return max(int(history.term_noise.degrees_of_freedom.min()), 1)


def find_design_rows(history: History) -> Vector:
    """Return the first successful row of each point that may be reported."""
    replicates = np.concatenate([np.empty(0, int), *(rows[1:] for rows in history.replicate_groups)])
    return np.setdiff1d(np.flatnonzero(history.is_design & ~history.is_imported), replicates)


def estimate_from_replicates(history: History, rows: Vector) -> DesignEstimate:
    """Estimate the point that was evaluated in `rows`."""
    # A point that was replicated only later was selected for its first result, which is therefore biased.
    unbiased_rows = rows[1:] if len(rows) > 1 and rows[1] > rows[0] + 1 else rows
    composite, degrees_of_freedom = history.composite, get_degrees_of_freedom(history)
    terms = composite.compute_terms(history.x[rows], history.y[rows])
    # The noise may be larger here than elsewhere.
    stds = np.maximum(NoiseEstimate.from_replicates([terms], terms.shape[1]).std, history.term_noise.std)
    outputs = np.where(
        history.output_noise.std > 0, history.y[unbiased_rows].mean(axis=0), history.y[rows[0]]
    )
    return DesignEstimate(
        int(rows[0]),
        rows,
        outputs,
        composite.compute_terms(history.x[rows[:1]], outputs[None])[0],
        standard_errors=stds / np.sqrt(len(unbiased_rows)),
        bound_factor=float(stdtrit(degrees_of_freedom, 1 - get_design_alpha(history))),
        interval_factor=float(stdtrit(degrees_of_freedom, 0.975)),
    )


def estimate_from_models(history: History, rows: Vector) -> list[DesignEstimate]:
    """Estimate the point of each of `rows` with local Gaussian processes of the noisy outputs."""
    noisy_outputs, estimates = np.flatnonzero(history.noise_stds), dict[int, DesignEstimate]()
    models = [LocalGP(history.x.shape[1]) for _ in noisy_outputs]
    while remaining := [row for row in rows.tolist() if row not in estimates]:
        center = history.x[remaining[0]]
        order = history.sort_by_distance(center)
        training = order[history.is_successful[order]][:MAX_TRAINING_ROWS]
        offsets = history.x[training] - center
        posteriors = [
            model.fit(offsets, history.y[training, index], len(history), history.noise_stds[index])
            for model, index in zip(models, noisy_outputs, strict=True)
        ]
        degrees_of_freedom = get_degrees_of_freedom(history)
        if posteriors:
            degrees_of_freedom += len(training) // SETTINGS.rows_per_degree_of_freedom
        neighbors = training[np.isin(training, remaining[1:])][: SETTINGS.designs_per_fit - 1]
        for row in [remaining[0], *neighbors.tolist()]:
            estimates[row] = _estimate_from_posteriors(history, row, center, posteriors, degrees_of_freedom)
    return [estimates[row] for row in rows.tolist()]


def _estimate_from_posteriors(
    history: History, row: int, center: Vector, posteriors: list[LocalPosterior], degrees_of_freedom: int
) -> DesignEstimate:
    """`posteriors` has one model about `center` for each noisy output."""
    outputs, errors = history.y[row].copy(), history.output_noise.std.copy()
    if posteriors:
        step, is_noisy = history.x[row] - center, history.noise_stds > 0
        outputs[is_noisy] = PosteriorMeans(posteriors)(step)[0]
        errors[is_noisy] = [posterior.predict_std(step)[0] for posterior in posteriors]
        # A residual beyond two standard deviations of the noise is model error.
        model_errors = (abs(history.y[row] - outputs) - 2 * history.noise_stds).clip(0)
        errors[is_noisy] = np.hypot(errors, model_errors)[is_noisy]
    terms, jacobian, _ = history.composite.linearize_terms(history.x[row], outputs, history.output_scales)
    return DesignEstimate(
        row,
        history.find_replicate_rows(row),
        outputs,
        terms,
        standard_errors=np.sqrt(jacobian**2 @ errors**2),
        bound_factor=float(stdtrit(degrees_of_freedom, 1 - SETTINGS.model_alpha)),
        interval_factor=float(stdtrit(degrees_of_freedom, 0.975)),
    )


def select_incumbent(history: History) -> DesignEstimate:
    """Return the feasible design of least cost, or else the least infeasible one."""
    groups = [rows for rows in history.replicate_groups if history.is_eligible[rows[0]]]
    estimates = [estimate_from_replicates(history, rows) for rows in groups]
    last_row = np.flatnonzero(history.is_successful)[-1]
    if not any(
        last_row in estimate.replicate_rows and estimate.is_feasible(history) for estimate in estimates
    ):
        rows = np.setdiff1d(find_design_rows(history), np.concatenate([np.empty(0, int), *groups]))
        estimates += estimate_from_models(history, _select_contenders(history, rows))
    terms = np.array([estimate.terms for estimate in estimates])
    bounds = np.array([estimate.compute_constraint_bounds(history) for estimate in estimates])
    return estimates[int(history.rank_terms(terms, bounds)[0])]


def estimate_pareto_front(history: History) -> list[DesignEstimate]:
    """Return the designs whose estimates are feasible and nondominated, sorted by their first cost."""
    rows, margins = find_design_rows(history), SETTINGS.contender_std * history.term_noise.std
    lower, upper = history.terms[rows] - margins, history.terms[rows] + margins
    # Only designs that may be feasible, and that no surely feasible one surely dominates, need a model.
    upper_costs = history.compute_objectives(upper[(history.get_constraint_values(upper) <= 0).all(axis=1)])
    upper_front = upper_costs[find_pareto_rows(upper_costs, np.ones(len(upper_costs), bool))]
    is_dominated = (upper_front[:, None] < history.compute_objectives(lower)).all(axis=2).any(axis=0)
    may_be_feasible = (history.get_constraint_values(lower) <= 0).all(axis=1)
    estimates = estimate_from_models(history, rows[may_be_feasible & ~is_dominated])
    if not estimates:
        return []
    costs = history.compute_objectives(np.array([estimate.terms for estimate in estimates]))
    is_feasible = np.array([estimate.is_feasible(history) for estimate in estimates])
    return [
        estimates[index] for index in find_pareto_rows(costs, is_feasible & np.isfinite(costs).all(axis=1))
    ]


def _select_contenders(history: History, rows: Vector) -> Vector:
    """Return the best of `rows` under a small constraint backoff, and the best under a large one."""
    terms = history.terms[rows]
    margins = SETTINGS.contender_std * history.term_noise.std * np.where(history.composite.is_equality, -1, 1)
    orders = [
        history.rank_terms(terms, history.get_constraint_values(terms + share * margins))
        for share in (1 / 3, 1)
    ]
    return rows[np.union1d(*(order[: SETTINGS.max_contenders // 2] for order in orders))]
