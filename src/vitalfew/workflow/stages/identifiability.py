"""The stage that predicts, from a screening, which variables a calibration can identify."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from vitalfew.optimize.identifiability import FisherInformation
from vitalfew.optimize.models.residuals import Residuals
from vitalfew.problem.box import BoxTransform, get_design_variable_names
from vitalfew.selection.freeze_values import FreezeValues
from vitalfew.selection.predicted_goal import PredictedGoal
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.results import IdentifiabilityResult


@dataclass(frozen=True)
class IdentifiabilitySettings:
    # The number of functions sampled from each surrogate's posterior.
    sample_count: int = 16
    # Half the width of a central difference, as a fraction of the variable's range.
    difference_step: float = 0.15


SETTINGS = IdentifiabilitySettings()


def predict_identifiability(context: StageContext) -> IdentifiabilityResult:
    """Predict which variables a calibration can identify, from the surrogates' Jacobian at the best row."""
    study, space, goal = context.study, context.space, context.study.goal
    assert goal and goal.match
    models = [model.get_freezing_model(is_testable=True) for model in context.models]
    predicted_goal = PredictedGoal(study, goal, models, context.prepared)
    rows = pd.DataFrame(context.build_dataset(context.evaluations.table).columns)
    best_point = space.nominal | FreezeValues(predicted_goal, space, rows).get_best_observed()
    box = BoxTransform(
        space, [name for name in get_design_variable_names(space) if not space[name].choices], best_point
    )
    if not len(box) or not predicted_goal.models:
        return IdentifiabilityResult(pd.DataFrame({"variable": [], "finding": []}), [], [], [])

    # Central differences of posterior samples give the Jacobian's mean and covariance.
    sample_count = SETTINGS.sample_count
    center, steps = box.point_to_unit(best_point), SETTINGS.difference_step * np.eye(len(box))
    unit_points = np.vstack([center + steps, center - steps]).clip(0, 1)
    points = box.to_columns(unit_points)
    step_lengths = np.subtract(*np.split(box.to_unit(points), 2)).diagonal()
    columns = {
        name: np.broadcast_to(values, (sample_count, len(unit_points))).ravel()
        for name, values in predicted_goal.predict_columns(points, sample_count).items()
    }
    residuals = Residuals(goal.match, columns)
    scaled = (
        residuals.values.reshape(sample_count, len(unit_points), -1)
        / residuals.estimate_noise_from_differences()
    )
    forward, backward = np.split(scaled, 2, axis=1)
    jacobians = (forward - backward) / np.where(step_lengths > 0, step_lengths, np.inf)[:, None]
    deviations = jacobians - jacobians.mean(axis=0)
    covariance = np.einsum("dim,djm->ij", deviations, deviations, optimize=True) / sample_count
    information = FisherInformation(jacobians.mean(axis=0).T, covariance)

    identifiable_names = list(compress(box.names, information.is_identifiable))
    insensitive_names = list(compress(box.names, information.is_insensitive))
    collinear_groups = [[box.names[index] for index in group] for group in information.find_collinear_sets()]
    table_rows = [(name, "determined") for name in identifiable_names]
    table_rows += [(name, "fixable") for name in insensitive_names]
    table_rows += [(name, "inseparable") for group in collinear_groups for name in group]
    table = pd.DataFrame(table_rows, columns=["variable", "finding"])
    return IdentifiabilityResult(table, identifiable_names, collinear_groups, insensitive_names)
