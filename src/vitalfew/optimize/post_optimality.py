"""Post-optimality analysis: the best design's active constraints, and whether more evaluations would help."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.local_model import LocalModel, ModelList
from vitalfew.optimize.trust_region.subproblem import Subproblem, SubproblemSolution
from vitalfew.utils.arrays import Vector
from vitalfew.utils.records import Document

# Whether more evaluations would improve the design.
type Outlook = Literal["likely", "slightly", "unlikely"]


@dataclass(frozen=True)
class PostOptimalitySettings:
    # The radius within which the models are minimized, as a share of each range.
    radius: float = 0.1
    # An active constraint's margin is under this share of its change across that region, plus this many
    # predictive standard deviations.
    active_margin_share: float = 0.15
    active_margin_std: float = 4.0
    # Its multiplier exceeds this, with the cost and the constraint in units of their changes.
    min_scaled_multiplier: float = 1e-4
    # A variable is at a bound within this share of its range.
    bound_tolerance: float = 1e-4
    # The shares of the total improvement that the recent or the predicted improvement must exceed.
    likely_improvement: float = 0.01
    slight_improvement: float = 0.0005
    # The recent evaluations are this share of the optimizer's, and at least this many.
    recent_share: float = 0.25
    min_recent_count: int = 3


SETTINGS = PostOptimalitySettings()


def find_active_bounds(history: History, row: int) -> dict[str, str]:
    """Return "lower" or "upper" for each free variable that is at a bound in `row`."""
    encoding, x = history.composite.encoding, history.x[row]
    is_at_bound = encoding.find_free_columns(x) & (abs(x - 0.5) > 0.5 - SETTINGS.bound_tolerance)
    return {
        encoding.box.names[encoding.variable_indices[column]]: "upper" if x[column] > 0.5 else "lower"
        for column in np.flatnonzero(is_at_bound)
    }


def analyze_optimum(history: History, row: int, evaluation_count: int, *, is_feasible: bool) -> Document:
    """Return the keys `bounds`, `binding` and `more_calls` for the design in `row`.

    The last `evaluation_count` rows of `history` are the optimizer's.
    """
    encoding, x = history.composite.encoding, history.x[row]
    is_free = encoding.find_free_columns(x)
    active_constraints: list[Document] = []
    outlook: Outlook
    if not is_feasible:
        outlook = "likely" if _is_approaching_feasibility(history, evaluation_count) else "unlikely"
    elif history.is_successful.sum() <= is_free.sum():
        outlook = "likely"
    else:
        model = LocalModel(history, ModelList(len(x), len(history.composite.outputs)), x)
        solution = Subproblem(
            model, 0 * x, SETTINGS.radius * (is_free & ~encoding.is_stepped)
        ).find_solution()
        active_constraints = _find_active_constraints(model, solution)
        # A reduction counts only beyond the models' uncertainty.
        reductions = model.predict(0 * x).values - model.predict(solution.step).values
        reduction = (reductions - model.predict_stds(solution.step))[model.is_cost].min()
        outlook = _assess_outlook(history, row, evaluation_count, reduction)
    return {"bounds": find_active_bounds(history, row), "binding": active_constraints, "more_calls": outlook}


def _find_active_constraints(model: LocalModel, solution: SubproblemSolution) -> list[Document]:
    """Return the active constraints with their shadow prices, by decreasing effect on the cost."""
    origin, scales = 0 * model.center, solution.scales
    margins = -model.predict(origin).values
    max_margins = SETTINGS.active_margin_share * scales + SETTINGS.active_margin_std * model.predict_stds(
        origin
    )
    active = []
    for index, term in enumerate(model.terms):
        multiplier = float(solution.multipliers[index])
        effect = multiplier * scales[index]
        has_effect = effect > SETTINGS.min_scaled_multiplier * scales[0]
        if not model.is_cost[index] and has_effect and margins[index] < max_margins[index]:
            active.append((effect, model.history.composite.get_constraint_label(term), multiplier))
    return [
        {"constraint": label, "gain": multiplier} for _, label, multiplier in sorted(active, reverse=True)
    ]


def _find_recent_minima(values: Vector, is_included: Vector, evaluation_count: int) -> tuple[float, float]:
    """Return the minimum of the included `values` before the recent evaluations, and after them."""
    minima = np.minimum.accumulate(np.where(is_included, values, np.inf))
    recent_count = max(int(SETTINGS.recent_share * evaluation_count), SETTINGS.min_recent_count)
    return minima[max(len(minima) - 1 - recent_count, 0)], minima[-1]


def _assess_outlook(history: History, row: int, evaluation_count: int, predicted_reduction: float) -> Outlook:
    costs = history.compute_costs(history.terms)
    first_costs = costs[history.is_successful][: history.x.shape[1] + 2]
    total_reduction = max(abs(np.median(first_costs) - costs[row]), first_costs.std(), 1e-300)
    recent_reduction = 0.0
    if not history.has_noise:
        before, after = _find_recent_minima(costs, history.is_feasible, evaluation_count)
        recent_reduction = np.nan_to_num(before - after, nan=np.inf)
    share = max(recent_reduction, predicted_reduction) / total_reduction
    if share > SETTINGS.likely_improvement:
        return "likely"
    return "slightly" if share > SETTINGS.slight_improvement else "unlikely"


def _is_approaching_feasibility(history: History, evaluation_count: int) -> bool:
    violations = history.sum_violations(history.get_constraint_values(history.terms))
    before, after = _find_recent_minima(violations, history.is_design, evaluation_count)
    return bool(after < (1 - SETTINGS.likely_improvement) * before)
