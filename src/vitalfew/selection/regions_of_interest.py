"""The regions in which a goal depends most on the outputs: near the best designs and constraint boundaries.

An output's variance may come from regions far from any good design. A variable with almost none of it can
still decide the optimum, or whether any design is feasible.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from vitalfew.problem.objectives import select_referenced_names
from vitalfew.selection.freeze_values import FreezeValues
from vitalfew.selection.models import OutputModel
from vitalfew.selection.predicted_goal import minimize_model
from vitalfew.utils.arrays import Matrix, Vector

# The share of the points in each region.
REGION_SHARE = 0.25
# The ends of a linear effect lie this multiple of its RMS from its middle.
MAX_REGRET_TO_RMS = 3**0.5


class RegionsOfInterest:
    def __init__(self, values: FreezeValues) -> None:
        self._values, self._predicted, self._box = values, values.predicted, values.box

    def find_regions(self, model: OutputModel, x: Matrix, weights: Vector) -> dict[str, Vector]:
        """Return the mask of the weighted points `x` in each region, by the region's label."""
        if model not in self._predicted.models:
            return {}
        goal, columns = self._predicted.goal, self._predicted.predict_columns(self._decode_points(model, x))
        regions = {
            " near the best designs": _select_first_points(goal.evaluate(columns).rank_rows(), weights)
        }
        margins = [
            constraint.compute_margin(columns)
            for constraint in goal.constraints
            if select_referenced_names([constraint.expression], model.outputs)
        ]
        if margins:
            # Ranks keep one margin's heavy tail from hiding its boundary behind another's.
            ranks = np.argsort(np.argsort(abs(np.hstack(margins)), axis=0), axis=0).min(axis=1)
            order = np.argsort(ranks, kind="stable")
            regions[" near the constraints' limits"] = _select_first_points(order, weights)
        return regions

    def preserves_optimum(self, frozen: Mapping[str, Any]) -> bool:
        """Return False if `frozen` makes an objective's predicted optimum infeasible and hard to repair."""
        if not self._predicted.goal.constraints or not self._predicted.models:
            return True
        return all(regions._has_cheap_repair(frozen) for regions in self._by_objective)

    @cached_property
    def _by_objective(self) -> list[RegionsOfInterest]:
        if len(self._predicted.goal.objectives) == 1:
            # A copy would repeat the search for the optimum.
            return [self]
        return list(map(RegionsOfInterest, self._values.split_by_objective()))

    def _has_cheap_repair(self, frozen: Mapping[str, Any]) -> bool:
        box, predict = self._box, self._values.predict_goal_values
        is_frozen, unit = (
            np.isin(box.names, list(frozen)),
            box.point_to_unit(box.space.nominal | dict(frozen)),
        )
        start = np.where(is_frozen, unit, self._optimum)
        at_optimum, at_start = predict(self._optimum)[0], predict(start)[0]
        if not at_optimum.is_feasible or at_start.is_feasible:
            return True
        lower, upper = np.where(is_frozen, unit, 0), np.where(is_frozen, unit, 1)
        repaired = predict(minimize_model(predict, box, start, lower, upper))[0]
        return bool(
            repaired.is_feasible and repaired.cost - at_start.cost <= MAX_REGRET_TO_RMS * self._max_rms_change
        )

    @cached_property
    def _optimum(self) -> Vector:
        return self._box.point_to_unit(self._values.predicted_optimum)

    @cached_property
    def _max_rms_change(self) -> float:
        """The RMS change of the objective that the tolerance allows."""
        model = self._predicted.models[0]
        costs = self._predicted.predict_goal_values(self._decode_points(model, model.base_points)).cost
        return float(np.sqrt(self._predicted.study.selection.tolerance) * np.nanstd(costs))

    def _decode_points(self, model: OutputModel, x: Matrix) -> dict[str, Any]:
        """Return every variable in physical units. One that `model` lacks is at its nominal value."""
        box = self._box
        columns = box.to_columns(np.tile(box.point_to_unit(box.space.nominal), (len(x), 1)))
        for name, column in zip(model.names, x.T, strict=True):
            columns[name] = model.dataset.decode_column(name, column)
        return columns


def _select_first_points(order: Vector, weights: Vector) -> Vector:
    """Return the mask of the first points in `order`, up to `REGION_SHARE` of the total weight."""
    preceding_weights = np.empty(len(order))
    preceding_weights[order] = weights[order].cumsum() - weights[order]
    return preceding_weights < REGION_SHARE * weights.sum()
