"""A study's goal as its surrogates predict it, and the minimum of such a cheap, vectorized model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.optimize import minimize

from vitalfew.problem.box import BoxTransform
from vitalfew.problem.goal_values import GoalValues
from vitalfew.problem.objectives import Goal
from vitalfew.problem.outputs import transform_output
from vitalfew.selection.models import OutputModel, predict_columns
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.study.schema import Study
from vitalfew.utils.arrays import Matrix, Vector

# From points of the unit box to the goal's values there.
type GoalFunction = Callable[[Matrix], GoalValues]
# An output without a model takes its first finite value within this many rows.
MAX_DEFAULT_VALUE_ROWS = 1_000


@dataclass(frozen=True)
class ModelMinimizationSettings:
    # The finite-difference step, as a share of a variable's search interval.
    difference_step: float = 1e-4
    # A discrete variable with more levels is searched on a grid of this size.
    max_level_count: int = 16
    # The constraint backoff in gradient norms, since SLSQP ends on either side of a constraint.
    backoff: float = 1e-5
    max_iterations: int = 40
    tolerance: float = 1e-7


SETTINGS = ModelMinimizationSettings()


class PredictedGoal:
    def __init__(
        self, study: Study, goal: Goal, models: list[OutputModel], dataset: PreprocessedDataset
    ) -> None:
        self.study, self.goal = study, goal
        self.models = [model for model in models if goal.select_referenced(model.outputs)]
        # An output with no model is constant, or too little is known of it to prefer any point.
        columns = zip(dataset.outputs, dataset.values[:MAX_DEFAULT_VALUE_ROWS].T, strict=True)
        self._default_values = {name: np.r_[values[np.isfinite(values)], 1][0] for name, values in columns}

    def predict_columns(self, points: dict[str, Any], draw_count: int = 0) -> dict[str, Any]:
        """Return `points` with their outputs in physical units, with a first axis of any `draw_count`."""
        row_count = len(next(iter(points.values())))
        names = self.goal.select_referenced(list(self._default_values))
        outputs = {name: np.full(row_count, self._default_values[name]) for name in names}
        outputs |= predict_columns(self.models, points, draw_count)
        return points | {
            name: transform_output(self.study.outputs, name, values, inverse=True)
            for name, values in outputs.items()
        }

    def predict_goal_values(self, points: dict[str, Any], draw_count: int = 0) -> GoalValues:
        return self.goal.evaluate(self.predict_columns(points, draw_count))


def minimize_model(
    predict: GoalFunction, box: BoxTransform, start: Vector, lower: Any = 0.0, upper: Any = 1.0
) -> Vector:
    """Improve on the unit point `start` between `lower` and `upper`.

    Continuous variables are searched by SLSQP, and discrete ones by coordinate search.
    """
    lower, upper = np.broadcast_to(lower, len(box)), np.broadcast_to(upper, len(box))
    is_discrete, is_continuous = (upper > lower) & box.is_discrete, (upper > lower) & ~box.is_discrete
    point = np.clip(start, lower, upper)
    for _ in range(2 if is_discrete.any() else 1):
        for column in np.flatnonzero(is_discrete):
            variable = box.variables[column]
            if variable.level_count <= SETTINGS.max_level_count or variable.choices:
                grid = np.linspace(0, 1, int(variable.level_count))
            else:
                grid = np.linspace(lower[column], upper[column], SETTINGS.max_level_count)
            candidates = np.tile(point, (len(grid) + 1, 1))
            candidates[1:, column] = grid
            point = candidates[predict(candidates).best_row]
        if is_continuous.any():
            point = _minimize_continuous(predict, point, is_continuous, lower, upper)
    return point


def _minimize_continuous(
    predict: GoalFunction, start: Vector, is_free: Vector, lower: Vector, upper: Vector
) -> Vector:
    """SLSQP's unknowns `z` are the free variables' steps from `start`, in widths of their intervals."""
    columns = np.flatnonzero(is_free)
    widths = np.maximum(upper - lower, 1e-12)[is_free]

    def build_point(z: Any) -> Vector:
        point = start.copy()
        point[is_free] = np.clip(start[is_free] + widths * np.asarray(z), lower[is_free], upper[is_free])
        return point

    @lru_cache(maxsize=2)
    def compute_values(z: tuple[float, ...]) -> GoalValues:
        return predict(build_point(z)[None])[0]

    @lru_cache(maxsize=2)
    def compute_gradients(z: tuple[float, ...]) -> GoalValues:
        """Return forward differences, with one row per variable."""
        points = np.tile(build_point(z), (len(columns) + 1, 1))
        steps = np.where(points[0, is_free] > 0.5, -1, 1) * SETTINGS.difference_step * widths
        points[np.arange(len(columns)) + 1, columns] += steps
        values = predict(points)
        return values.with_values((values.stacked[1:] - values.stacked[0]) * (widths / steps)[:, None])

    origin = (0.0,) * len(columns)
    gradients = compute_gradients(origin)
    if not gradients.is_finite.all():
        return start
    norms = np.linalg.norm(gradients.stacked, axis=0)
    scales = gradients.with_values(np.where(norms > 0, norms, 1))
    constraint = {
        "type": "ineq",
        "fun": lambda z: compute_values(tuple(z)).margins / scales.margins - SETTINGS.backoff,
        "jac": lambda z: (compute_gradients(tuple(z)).margins / scales.margins).T,
    }
    initial_cost = compute_values(origin).cost
    result = minimize(
        lambda z: (compute_values(tuple(z)).cost - initial_cost) / scales.cost,
        origin,
        jac=lambda z: compute_gradients(tuple(z)).cost / scales.cost,
        method="SLSQP",
        bounds=np.column_stack([(lower - start)[is_free] / widths, (upper - start)[is_free] / widths]),
        constraints=[constraint] if len(scales.margins) else [],
        options={"maxiter": SETTINGS.max_iterations, "ftol": SETTINGS.tolerance},
    )
    end = build_point(np.nan_to_num(result.x))
    # A variable that ends a round-off error from its bound is set to it.
    candidates = np.array([start, np.where(is_free & (abs(end - end.round()) < 1e-13), end.round(), end)])
    return candidates[predict(candidates).best_row]
