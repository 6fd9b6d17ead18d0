"""Which variables change along a Pareto front, and which are constant on it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from vitalfew.problem.box import BoxTransform
from vitalfew.problem.pareto import normalize_costs
from vitalfew.utils.arrays import Matrix
from vitalfew.utils.records import Document


@dataclass(frozen=True)
class ParetoAnalysisSettings:
    min_design_count: int = 5
    # A variable is constant if its 10% and 90% quantiles are within this share of its range.
    max_constant_width: float = 0.1
    # It has a trend if position along the front explains this share of its variance, at this significance.
    min_r_squared: float = 0.4
    alpha: float = 0.01


SETTINGS = ParetoAnalysisSettings()


def classify_pareto_variables(box: BoxTransform, points: pd.DataFrame, costs: Matrix) -> dict[str, Document]:
    """Return each variable's role and its low, typical and high values among a front's `points`.

    The role is "same" if it is constant, "moves" if it has a trend in `costs`, and otherwise "unsettled".
    """
    if len(points) < SETTINGS.min_design_count:
        return {}
    basis, descriptions = _build_trend_basis(normalize_costs(costs, costs)), {}
    for variable, unit in zip(box.variables, box.to_unit(points).T, strict=True):
        values = points[variable.name]
        if variable.choices:
            is_constant, columns = values.nunique() == 1, pd.get_dummies(values).to_numpy(float)
        else:
            is_constant = np.ptp(np.quantile(unit, [0.1, 0.9])) <= SETTINGS.max_constant_width
            columns = unit[:, None]
        role = "same"
        if not is_constant:
            role = "moves" if _has_trend(columns, basis) else "unsettled"
        ordered = values.iloc[np.argsort(unit, kind="stable")].tolist()
        descriptions[variable.name] = {
            "role": role,
            "typical": ordered[len(ordered) // 2],
            "low": ordered[0],
            "high": ordered[-1],
        }
    return descriptions


def _build_trend_basis(costs: Matrix) -> Matrix:
    """Return an orthonormal basis of cubics in the ranks of `costs`, with at most one column per 3 rows."""
    ranks = costs.argsort(axis=0).argsort(axis=0) / len(costs) - 0.5
    features = np.hstack([ranks, 2 * ranks**2, 2 * ranks**3])
    directions, singular_values, _ = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
    return directions[:, singular_values > 1e-3 * singular_values[0]][:, : (len(costs) - 1) // 3]


def _has_trend(columns: Matrix, basis: Matrix) -> bool:
    """Apply the F-test to the regression of `columns` on `basis`."""
    centered = columns - columns.mean(axis=0)
    r_squared = min(np.square(basis.T @ centered).sum() / np.square(centered).sum(), 1 - 1e-12)
    if r_squared <= SETTINGS.min_r_squared:
        return False
    model_freedom, residual_freedom = basis.shape[1], len(basis) - basis.shape[1] - 1
    statistic = r_squared / model_freedom / (1 - r_squared) * residual_freedom
    return bool(fdtrc(model_freedom, residual_freedom, statistic) < SETTINGS.alpha)
