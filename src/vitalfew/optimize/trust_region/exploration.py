"""Exploration steps, which minimize the lower confidence bound (LCB) of the merit function.

Such a step moves every variable that may matter, so it also screens the variables.
"""

from dataclasses import dataclass

import numpy as np

from vitalfew.optimize.models.local_model import LocalModel
from vitalfew.optimize.trust_region.region import TrustRegion
from vitalfew.optimize.trust_region.state import IterationContext, PendingStep
from vitalfew.optimize.trust_region.subproblem import Subproblem
from vitalfew.utils.arrays import Vector


@dataclass(frozen=True)
class ExplorationSettings:
    """Tuned constants."""

    # The share of the trust-region radius that an exploration step may use.
    radius_share: float = 0.7
    # The weight of the posterior standard deviation in the LCB.
    lcb_kappa: float = 2.0
    # The solver starts this many radii from the center, where the standard deviation has a gradient.
    start_offset: float = 0.3
    # The number of adjacent configurations of choices that compete with the current one.
    alternative_count: int = 2
    # The random points drawn if the LCB minimizer is not new: near the center, and then anywhere.
    local_sample_count: int = 32
    global_sample_count: int = 256
    # The expected number of columns that a local sample moves.
    moved_column_count: int = 3
    # The number of new samples whose merit is predicted.
    max_ranked_count: int = 48


SETTINGS = ExplorationSettings()


@dataclass(frozen=True, eq=False)
class ExplorationStep:
    region: TrustRegion
    context: IterationContext

    def propose_point(self, model: LocalModel, center_terms: Vector) -> Vector | None:
        """Return the new point of least LCB in this region or in those of adjacent configurations.

        Return None if no new point can be found.
        """
        context, history = self.context, self.context.history
        candidates = [self._minimize_lcb(model, center_terms, SETTINGS.radius_share)]
        alternatives = context.encoding.list_adjacent_configurations(model.center)
        for alternative in context.rng.permutation(len(alternatives))[: SETTINGS.alternative_count]:
            center = self.region.find_configuration_center(history, alternatives[alternative])
            other_model = LocalModel(history, self.region.models, center)
            candidates.append(self._minimize_lcb(other_model, history.terms[other_model.rows[0]], 1.0))
        for index, (_, point) in sorted(enumerate(candidates), key=lambda item: item[1][0]):
            if context.is_new(point):
                if index > 0:
                    self._record_alternative_step(point)
                return point
        return self.sample_new_point(model, center_terms)

    def sample_new_point(self, model: LocalModel, center_terms: Vector) -> Vector | None:
        """Return a random new point of low predicted merit, near the center if possible, or None.

        With discrete variables, the solution of a subproblem has often been evaluated already.
        """
        context, encoding, center = self.context, self.context.encoding, model.center
        shape = (SETTINGS.local_sample_count, len(center))
        steps = self.region.compute_radii(context, center) * context.rng.uniform(-1, 1, shape)
        is_moved = context.rng.random(shape) < SETTINGS.moved_column_count / len(center)
        local_points = encoding.decode_points(
            np.vstack([center + steps * is_moved, *encoding.list_adjacent_configurations(center)])
        )
        for points in (local_points, encoding.sample_points(SETTINGS.global_sample_count, context.rng)):
            feasible = encoding.encode_points(points[encoding.space.is_feasible(points)])
            if new_points := list(filter(context.is_new, feasible)):
                return min(
                    new_points[: SETTINGS.max_ranked_count],
                    key=lambda x: self.region.predict_merit(model, center_terms, x - center),
                )
        return None

    def _record_alternative_step(self, point: Vector) -> None:
        """Let the result update its configuration's radius, so that a poor one soon loses its low LCB."""
        region, history = self.region, self.context.history
        center = region.find_configuration_center(history, point)
        if history.contains_point(center):
            merit = float(region.compute_design_merits(history)[history.sort_by_distance(center)[0]])
            region.state.pending_steps[str(self.context.evaluation_id)] = PendingStep(
                region.get_configuration_key(point),
                center_merit=min(merit, 1e300),
                predicted_reduction=0.0,
                max_norm=1.0,
                rms_norm=1.0,
            )

    def _minimize_lcb(
        self, model: LocalModel, center_terms: Vector, radius_share: float
    ) -> tuple[float, Vector]:
        """Return the least LCB within `radius_share` of the radius, and its point."""
        context, center, kappa = self.context, model.center, SETTINGS.lcb_kappa
        posterior_std = model.build_posterior_std(self._compute_term_weights(model), context.pending)
        radii = self.region.compute_radii(context, center, radius_share)
        start = SETTINGS.start_offset * radii * context.rng.choice([-1, 1], len(radii))
        subproblem = Subproblem(model, 0 * center, radii, lcb_kappa=kappa, posterior_std=posterior_std)
        point = context.encoding.snap_point(center + subproblem.find_solution(start).step)
        merit = self.region.predict_merit(model, center_terms, point - center)
        return merit - kappa * posterior_std(point - center)[0], point

    def _compute_term_weights(self, model: LocalModel) -> Vector:
        """Return each term's weight in the Lagrangian, or in the merit if no output affects that."""
        is_cost, term_count = model.is_cost, len(model.terms)
        weights = is_cost / is_cost.sum()
        weights[:term_count] += self.region.multipliers[model.terms] * ~is_cost[:term_count]
        if not model.compute_output_jacobian(0 * model.center)[weights > 0].any():
            cost_weights = np.zeros(self.context.history.composite.is_cost.sum())
            weights[:term_count] = np.r_[cost_weights, self.region.state.penalty_weights][model.terms]
        return weights
