"""Projection onto the feasible set of some constraints, by Gauss-Newton steps on many points at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from vitalfew.problem.switches import Switch
from vitalfew.problem.variables import Columns, Variable
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class ProjectionSettings:
    max_iterations: int = 30
    # The iterations of the active-set method in each Gauss-Newton step.
    max_active_set_iterations: int = 8
    # The step of a finite difference, as a fraction of a variable's range.
    difference_step: float = 1e-6
    # The scaled margin at which a point should end inside an inequality, so that rounding keeps it feasible.
    target_margin: float = 2e-8
    # The scaled residual up to which an equality is satisfied.
    equality_tolerance: float = 1e-12


SETTINGS = ProjectionSettings()


def project_points(
    points: Columns,
    free_variables: list[Variable],
    compute_residuals: Callable[[Columns], Matrix],
    is_equality: Vector,
    switches: Mapping[str, Switch],
) -> Columns:
    """Move `free_variables` by the smallest range-scaled distance that satisfies the constraints.

    Parameters
    ----------
    points : dict of str to ndarray of shape (points,)
    free_variables : list of Variable
        The continuous variables that may move.
    compute_residuals : callable
        Maps columns to residuals of shape (points, constraints).
    is_equality : ndarray of shape (constraints,)
        Where true, the residual must be zero. Elsewhere it must be nonnegative.
    switches : mapping of str to Switch
        Each of these variables keeps its on or off state.

    Returns
    -------
    dict of str to ndarray
        The projected points. Those for which the iteration did not converge are still infeasible.
    """
    names = [variable.name for variable in free_variables]
    low, high = np.array([variable.bounds for variable in free_variables]).T
    widths = high - low
    x = np.column_stack([points[name] for name in names]).astype(float)
    # An unbounded variable may start outside its bounds, and may stay there.
    lower, upper = np.minimum(low, x), np.maximum(high, x)
    for index, name in enumerate(names):
        if name in switches:
            lower[:, index], upper[:, index] = switches[name].get_bounds(x[:, index])
    x = x.clip(lower, upper)
    rows = np.arange(len(x))
    for _ in range(SETTINGS.max_iterations):
        current = {name: column[rows] for name, column in points.items()}
        current |= zip(names, x[rows].T, strict=True)
        residuals = compute_residuals(current)
        is_violated = np.where(
            is_equality, abs(residuals) > SETTINGS.equality_tolerance, residuals < SETTINGS.target_margin / 2
        ).any(axis=1)
        if not is_violated.any():
            break
        rows, residuals = rows[is_violated], residuals[is_violated]
        current = {name: column[is_violated] for name, column in current.items()}

        offsets = np.where(x[rows] > (low + high) / 2, -SETTINGS.difference_step, SETTINGS.difference_step)
        shifted_residuals = [
            compute_residuals(current | {name: current[name] + offsets[:, index] * widths[index]})
            for index, name in enumerate(names)
        ]
        jacobian = (np.stack(shifted_residuals, axis=-1) - residuals[..., None]) / offsets[:, None]
        jacobian *= (lower[rows] < upper[rows])[:, None]

        targets = np.where(is_equality, 0, SETTINGS.target_margin) - residuals
        min_step, max_step = (lower[rows] - x[rows]) / widths, (upper[rows] - x[rows]) / widths
        step = _solve_minimum_norm_step(jacobian, targets, is_equality, min_step, max_step)
        x[rows] += widths * step
        rows = rows[abs(step).max(axis=1) > 0]
        if not rows.size:
            break
    columns = zip(free_variables, x.clip(lower, upper).T, strict=True)
    return points | {variable.name: variable.round_values(column) for variable, column in columns}


def _solve_minimum_norm_step(
    jacobian: Matrix, targets: Matrix, is_equality: Vector, min_step: Matrix, max_step: Matrix
) -> Matrix:
    """Minimize ‖s‖ subject to `jacobian @ s >= targets` (== where `is_equality`) and to the bounds on s.

    `jacobian` has shape (points, constraints, variables). The method is the primal-dual active set of:

    Hintermüller, M., Ito, K. and Kunisch, K. (2002). The primal-dual active set strategy as a semismooth
        Newton method. SIAM Journal on Optimization 13, 865-888.
    """
    is_active = is_equality | (targets > 0)
    is_at_bound = np.zeros(min_step.shape, bool)
    step = np.zeros(min_step.shape)
    for _ in range(SETTINGS.max_active_set_iterations):
        reduced_jacobian = jacobian * is_active[..., None] * ~is_at_bound[:, None]
        remainders = (targets - np.einsum("nrv,nv->nr", jacobian, step * is_at_bound)) * is_active
        gram = reduced_jacobian @ reduced_jacobian.transpose(0, 2, 1)
        ridge = 1e-12 * (1 + np.einsum("nrr->nr", gram))[..., None] * np.eye(gram.shape[1])
        multipliers = np.linalg.solve(gram + ridge, remainders[..., None])[..., 0]
        unclipped_step = np.einsum("nrv,nr->nv", jacobian, multipliers)
        step = unclipped_step.clip(min_step, max_step)
        is_violated = np.einsum("nrv,nv->nr", jacobian, step) < targets - 1e-14
        is_next_active = is_equality | (multipliers > 0) | (is_violated & ~is_active)
        is_next_at_bound = step != unclipped_step
        if (is_next_active == is_active).all() and (is_next_at_bound == is_at_bound).all():
            break
        is_active, is_at_bound = is_next_active, is_next_at_bound
    return step
