"""The trust region's center and shape, and the merit function that selects the center.

merit = cost + Σ weightᵢ · max(gᵢ, 0), for the constraints gᵢ ≤ 0
"""

import numpy as np

from vitalfew.optimize.models.history import History
from vitalfew.optimize.models.local_model import LocalModel, ModelList
from vitalfew.optimize.trust_region.state import SETTINGS, IterationContext, TrustRegionState
from vitalfew.optimize.trust_region.subproblem import SubproblemSolution
from vitalfew.utils.arrays import Matrix, Vector

MAX_PENALTY_WEIGHT = 1e50


class TrustRegion:
    """What lasts from one iteration to the next. Only `state` is checkpointed.

    Parameters
    ----------
    history : History
    state : TrustRegionState
    is_screened : bool
        Whether earlier evaluations cover the whole space, which allows a wider initial radius.
    """

    def __init__(self, history: History, state: TrustRegionState, *, is_screened: bool) -> None:
        self.state = state
        self._composite = history.composite
        self._encoding = history.composite.encoding
        self.models = ModelList(len(self._encoding), len(self._composite.outputs))
        # By term, the Lagrange multipliers of the last step.
        self.multipliers = self._composite.is_cost.astype(float)
        # `len(history)` at the last step.
        self.last_step_row_count = -1
        self._initial_radius = SETTINGS.wide_radius if is_screened else SETTINGS.initial_radius
        self._noisy_center: Vector | None = None

    def compute_merits(self, history: History, terms: Matrix) -> Vector:
        """Return the merit of each row of `terms`. The first use initializes the penalty weights."""
        if len(self.state.penalty_weights) != (~self._composite.is_cost).sum():
            observed = history.terms[history.is_successful]
            cost_std = history.compute_costs(observed).std() or 1.0
            weights = cost_std / history.compute_constraint_scales()
            self.state.penalty_weights = weights.clip(max=MAX_PENALTY_WEIGHT).tolist()
        violations = history.get_constraint_values(terms).clip(0)
        return history.compute_costs(terms) + violations @ np.array(self.state.penalty_weights)

    def compute_design_merits(self, history: History) -> Vector:
        """Return each evaluation's merit, or inf unless it is a design since the last restart."""
        is_included = history.is_design
        if self.state.restart_id is not None:
            is_recent = is_included & (history.evaluation_ids >= self.state.restart_id)
            if is_recent.any():
                is_included = is_recent
        return np.where(is_included, self.compute_merits(history, np.nan_to_num(history.terms)), np.inf)

    def predict_merit(self, model: LocalModel, center_terms: Vector, step: Vector) -> float:
        """Return the merit after `step`. Constraints that `model` omits keep their `center_terms`."""
        terms = np.where(self._composite.is_cost, -np.inf, center_terms)
        terms[model.terms] = model.predict(step).values[: len(model.terms)]
        return float(self.compute_merits(model.history, terms))

    def update_penalty_weights(self, model: LocalModel, solution: SubproblemSolution) -> None:
        """Raise weights at once and lower them by geometric means, after Powell's exact-penalty rule."""
        terms, is_cost = model.terms, self._composite.is_cost
        self.multipliers = np.zeros(len(is_cost))
        self.multipliers[terms] = solution.multipliers[: len(terms)]
        targets = np.maximum(
            SETTINGS.penalty_multiplier_factor * solution.multipliers,
            SETTINGS.min_penalty_share * solution.scales[0] / solution.scales,
        )[: len(terms)]
        weights = np.zeros(len(is_cost))
        weights[~is_cost] = self.state.penalty_weights
        weights[terms] = np.maximum(targets, np.sqrt(targets * weights[terms]))
        self.state.penalty_weights = weights[~is_cost].clip(max=MAX_PENALTY_WEIGHT).tolist()

    def fit_center_model(self, history: History) -> tuple[LocalModel, Vector]:
        """Return the local model about the evaluation of least merit, and that evaluation's terms.

        Under noise, the posterior means replace the observed values.
        """
        merits = self.compute_design_merits(history)
        best_row = int(merits.argmin())
        if not history.has_noise:
            return LocalModel(history, self.models, history.x[best_row]), history.terms[best_row]
        center = history.x[best_row] if self._noisy_center is None else self._noisy_center
        previous_model = LocalModel(history, self.models, center)
        terms = previous_model.compute_smoothed_terms()
        is_design = np.isfinite(merits[previous_model.rows])
        index = int(np.where(is_design, self.compute_merits(history, terms), np.inf).argmin())
        self._noisy_center = history.x[previous_model.rows[index]]
        return LocalModel(history, self.models, self._noisy_center), terms[index]

    def find_configuration_center(self, history: History, x: Vector) -> Vector:
        """Return the design of least merit that has the choices of `x`, or `x` if there is none."""
        encoding = self._encoding
        is_same = (encoding.get_configuration(history.x) == encoding.get_configuration(x)).all(axis=1)
        merits = np.where(is_same, self.compute_design_merits(history), np.inf)
        return history.x[merits.argmin()] if np.isfinite(merits.min()) else x

    def get_configuration_key(self, x: Vector) -> str:
        return " ".join(map(str, np.flatnonzero(self._encoding.get_configuration(x))))

    def compute_radii(self, context: IterationContext, x: Vector, share: float = 1.0) -> Vector:
        """Raise the radius of the configuration of `x` to its floor, and return `share` of it by column."""
        radii, key = self.state.radii, self.get_configuration_key(x)
        remaining_share = context.remaining_budget / context.total_budget
        radii[key] = max(
            radii.get(key, SETTINGS.wide_radius if radii else self._initial_radius),
            SETTINGS.radius_floor * remaining_share**SETTINGS.radius_floor_exponent,
            SETTINGS.min_noisy_radius if context.history.has_noise else SETTINGS.min_radius,
        )
        return self.expand_radius(share * radii[key], x)

    def expand_radius(self, radius: float, x: Vector) -> Vector:
        """Return `radius` for each free column at `x`, else 0. A stepped one reaches its adjacent levels."""
        encoding = self._encoding
        radii = radius * encoding.find_free_columns(x)
        for column in np.flatnonzero(encoding.is_stepped & (radii > 0)).tolist():
            radii[column] = max(radii[column], abs(encoding.get_adjacent_levels(x, column) - x[column]).max())
        return radii

    def reset_for_restart(self, evaluation_id: int) -> None:
        """Forget the center and the radii. The best evaluation from `evaluation_id` on becomes the center."""
        self.state.restart_id = evaluation_id
        self.state.radii = {}
        self.state.pending_steps = {}
        self._noisy_center = None
        self._initial_radius = SETTINGS.wide_radius
