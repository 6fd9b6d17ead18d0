"""The trust-region subproblem, solved by SciPy's SLSQP.

    minimize    cost(s) - lcb_kappa · std(s) + slack_penalty · slack
    subject to  g(s) + backoffs ≤ slack, the input constraints, and s within a box and a ball

The slack keeps the problem solvable where no step is feasible. Each term is in units of its change across the
region.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.optimize import minimize

from vitalfew.optimize.models.encoding import POINT_TOLERANCE, Encoding
from vitalfew.optimize.models.local_model import LocalModel, PosteriorStd
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class SubproblemSettings:
    slack_penalty: float = 30.0
    # Tuned. The maximum RMS of a step in radii, so that weak evidence does not send it to a corner.
    ball_radius: float = 0.45
    # SLSQP starts from an identity Hessian. With the objective weighted by this times √dimension, its first
    # step crosses the region.
    objective_weight: float = 0.3
    max_iterations: int = 30
    tolerance: float = 1e-5
    # The tolerance for a single term in at most this many variables.
    small_problem_tolerance: float = 1e-9
    small_problem_dimension: int = 3
    # The finite-difference step for input constraints, as a share of each range.
    difference_step: float = 1e-7
    # The minimum backoff as a share of a term's scale, since SLSQP ends on either side of a constraint.
    min_backoff: float = 2e-5
    # An equality has no interior, so its backoff is this share of its tolerance.
    equality_backoff: float = 0.9


SETTINGS = SubproblemSettings()


@dataclass(frozen=True, eq=False)
class SubproblemSolution:
    step: Vector
    # For each term of the model: its Lagrange multiplier, and its change across the region.
    multipliers: Vector
    scales: Vector


@dataclass(frozen=True, eq=False)
class Subproblem:
    model: LocalModel
    # The middle of the region, as a step from `model.center`. Columns with a radius of 0 stay there.
    origin: Vector
    radii: Vector
    # Added to each term.
    backoffs: Vector | float = 0.0
    lcb_kappa: float = 0.0
    posterior_std: PosteriorStd | None = None
    # Whether to seek only the shortest feasible step.
    is_restoration: bool = False

    @property
    def encoding(self) -> Encoding:
        return self.model.history.composite.encoding

    def find_solution(self, start: Vector | None = None) -> SubproblemSolution:
        """Solve the continuous relaxation, round the stepped variables, and solve again for the others."""
        relaxed = self._solve_relaxation(self.origin if start is None else start)
        is_stepped = self.encoding.is_stepped & (self.radii > 0)
        if not is_stepped.any():
            return relaxed
        center = self.model.center
        rounded = self.encoding.snap_point(center + relaxed.step) - center
        origin = np.where(is_stepped, rounded, self.origin)
        reduced = replace(self, origin=origin, radii=self.radii * ~is_stepped)
        start = np.where(is_stepped, rounded, relaxed.step)
        return reduced._solve_relaxation(start) if reduced.radii.any() else replace(relaxed, step=start)

    def _solve_relaxation(self, start: Vector) -> SubproblemSolution:
        values, scales = self._compute_scales()
        if not self.radii.any():
            return SubproblemSolution(self.origin, self.model.is_cost / self.model.is_cost.sum(), scales)
        return _ScaledProgram(self, values, scales).find_solution(start)

    def _compute_scales(self) -> tuple[Vector, Vector]:
        """Return the terms at the origin and their changes across the region. Cost terms share one scale."""
        model, is_cost = self.model, self.model.is_cost
        at_origin = model.predict(self.origin)
        scales = np.linalg.norm(at_origin.gradients * self.radii, axis=1)
        # The gradient vanishes at a minimum, so one diagonal step also measures the curvature.
        signs = np.resize([1, -1, -1, 1, 1], len(self.radii))
        offset = self.radii * signs / np.sqrt(max(int(np.count_nonzero(self.radii)), 1))
        offset = np.where(abs(model.center + self.origin + offset - 0.5) > 0.5, -offset, offset)
        changes = model.predict(self.origin + offset).values - at_origin.values
        curvatures = abs(changes - at_origin.gradients @ offset)
        scales[is_cost] = (scales + np.where(curvatures < 1e20, curvatures, 0))[is_cost].max()
        if self.posterior_std and self.lcb_kappa:
            scales[is_cost] += self.lcb_kappa * self.posterior_std(self.origin + offset)[0]
        return at_origin.values, np.maximum(scales, 1e-9 * abs(at_origin.values)) + 1e-100


class _ScaledProgram:
    """The continuous subproblem as SLSQP takes it.

    The unknowns `u` are the step of the free columns in radii, then the slack, then the epigraph variable,
    which bounds the cost's branches if it has several.
    """

    def __init__(self, subproblem: Subproblem, values: Vector, scales: Vector) -> None:
        self._subproblem, self._model, self._scales = subproblem, subproblem.model, scales
        is_cost = self._model.is_cost
        self._free = np.flatnonzero(subproblem.radii)
        self._radii = subproblem.radii[self._free]
        self._dimension = len(self._free)
        self._offsets = np.where(is_cost, values[is_cost].max(), 0) - subproblem.backoffs
        self._weight = SETTINGS.objective_weight * np.sqrt(self._dimension)
        self._has_epigraph = is_cost.sum() != 1
        # The terms that are constraints of the program, and their coefficients of the last two unknowns.
        self._is_bounded = np.ones(len(is_cost), bool) if self._has_epigraph else ~is_cost
        self._bound_coefficients = np.column_stack([~is_cost, is_cost])[self._is_bounded].astype(float)
        # The ball excludes stepped variables, whose radii must reach their adjacent levels.
        self._is_in_ball = ~subproblem.encoding.is_stepped[self._free]
        self._squared_ball_radius = max(SETTINGS.ball_radius**2 * self._is_in_ball.sum(), 1)
        # SLSQP asks for the objective, the constraints and their gradients separately at each point.
        self._cache: dict[tuple[float, ...], tuple[Vector, Matrix]] = {}

    def find_solution(self, start: Vector) -> SubproblemSolution:
        subproblem, model, is_cost = self._subproblem, self._model, self._model.is_cost
        lower, upper = self._compute_bounds()
        initial = ((start - subproblem.origin)[self._free] / self._radii).clip(lower, upper)
        initial_terms, _ = self._predict_terms((*initial, 0, 0))
        slack = initial_terms[~is_cost].max(initial=0)
        epigraph = initial_terms[is_cost].max() if self._has_epigraph else 0
        input_constraints = _build_input_constraints(
            subproblem.encoding, lambda u: model.center + self._build_step(u), self._free, self._radii
        )
        is_small = model.terms.size <= 1 and self._dimension <= SETTINGS.small_problem_dimension
        result = minimize(
            self._compute_objective,
            np.r_[initial, slack, epigraph],
            jac=True,
            method="SLSQP",
            bounds=[*zip(lower, upper, strict=True), (0, None), (None, None)],
            constraints=[
                {"type": "ineq", "fun": self._compute_margins, "jac": self._compute_margin_jacobian},
                *input_constraints,
            ],
            options={
                "maxiter": SETTINGS.max_iterations,
                "ftol": SETTINGS.small_problem_tolerance if is_small else SETTINGS.tolerance,
            },
        )
        # SLSQP lists the multipliers of equalities first.
        equality_count = sum(
            len(constraint["fun"](result.x)) for constraint in input_constraints if constraint["type"] == "eq"
        )
        term_multipliers = result.multipliers[equality_count:][: self._is_bounded.sum()]
        multipliers = is_cost.astype(float)
        multipliers[self._is_bounded] = np.nan_to_num(term_multipliers) / self._weight
        u = np.nan_to_num(result.x[: self._dimension]).clip(lower, upper)
        u = np.where(u < lower + POINT_TOLERANCE, lower, np.where(u > upper - POINT_TOLERANCE, upper, u))
        multipliers = multipliers.clip(0) * self._scales[0] / self._scales
        return SubproblemSolution(self._build_step(u), multipliers, self._scales)

    def _compute_bounds(self) -> tuple[Vector, Vector]:
        center = self._model.center
        middle = (center + self._subproblem.origin)[self._free]
        lower, upper = self._subproblem.encoding.get_bounds(center)[:, self._free]
        return (
            np.maximum(-1, np.minimum(lower - middle, 0) / self._radii),
            np.minimum(1, np.maximum(upper - middle, 0) / self._radii),
        )

    def _build_step(self, u: Any) -> Vector:
        step = self._subproblem.origin.copy()
        step[self._free] += np.asarray(u[: self._dimension]) * self._radii
        return step

    def _predict_terms(self, u: Any) -> tuple[Vector, Matrix]:
        """Return the scaled terms and their Jacobian with respect to the scaled step."""
        if (key := tuple(u)) not in self._cache:
            prediction = self._model.predict(self._build_step(u))
            values = (prediction.values - self._offsets) / self._scales
            jacobian = prediction.gradients[:, self._free] * self._radii / self._scales[:, None]
            self._cache[key] = values, jacobian
        return self._cache[key]

    def _compute_objective(self, u: Vector) -> tuple[float, Vector]:
        subproblem, penalty = self._subproblem, SETTINGS.slack_penalty
        step, slack, epigraph = u[: self._dimension], u[-2], u[-1]
        if subproblem.is_restoration:
            return step @ step / 2 + penalty * slack, np.r_[step, penalty, 0]
        if self._has_epigraph:
            value, gradient = epigraph, np.zeros(self._dimension)
        else:
            values, jacobian = self._predict_terms(u)
            value, gradient = values[0], jacobian[0]
        if subproblem.posterior_std and subproblem.lcb_kappa:
            kappa, scale = subproblem.lcb_kappa, self._scales[0]
            std, std_gradient = subproblem.posterior_std(self._build_step(u))
            value = value - kappa * std / scale
            gradient = gradient - kappa * std_gradient[self._free] * self._radii / scale
        gradient = np.r_[gradient, penalty, float(self._has_epigraph)]
        return self._weight * (value + penalty * slack), self._weight * gradient

    def _compute_margins(self, u: Vector) -> Vector:
        term_margins = self._bound_coefficients @ u[-2:] - self._predict_terms(u)[0][self._is_bounded]
        return np.r_[term_margins, self._squared_ball_radius - self._is_in_ball @ u[: self._dimension] ** 2]

    def _compute_margin_jacobian(self, u: Vector) -> Matrix:
        term_rows = np.hstack([-self._predict_terms(u)[1][self._is_bounded], self._bound_coefficients])
        return np.vstack([term_rows, np.r_[-2 * self._is_in_ball * u[: self._dimension], 0, 0]])


def _build_input_constraints(
    encoding: Encoding, build_point: Callable[[Any], Vector], free: Vector, radii: Vector
) -> list[dict[str, Any]]:
    """Return SLSQP's dictionaries for the input constraints that involve the columns `free`."""
    regions = [
        region for region in encoding.space.regions if encoding.select_columns(region.names)[free].any()
    ]
    if not regions:
        return []
    is_equality = np.concatenate([region.is_equality for region in regions])

    @lru_cache(maxsize=2)
    def linearize_constraints(u: tuple[float, ...]) -> tuple[Vector, Matrix]:
        x = np.tile(build_point(u), (len(free) + 1, 1))
        x[np.arange(len(free)) + 1, free] += SETTINGS.difference_step
        residuals = np.hstack(
            [region.compute_residuals(encoding.decode_columns(x, region.variables)) for region in regions]
        )
        jacobian = (residuals[1:] - residuals[0]).T * radii / SETTINGS.difference_step
        return residuals[0], np.pad(jacobian, [(0, 0), (0, 2)])

    # An equality that no free column affects would make the Jacobian singular.
    is_affected = linearize_constraints((0.0,) * len(free))[1].any(axis=1)
    return [
        {
            "type": kind,
            "fun": lambda u, rows=rows: linearize_constraints(tuple(u))[0][rows],
            "jac": lambda u, rows=rows: linearize_constraints(tuple(u))[1][rows],
        }
        for kind, rows in (("eq", is_equality & is_affected), ("ineq", ~is_equality & is_affected))
        if rows.any()
    ]


def solve_with_backoff(subproblem: Subproblem, std_count: float) -> SubproblemSolution:
    """Solve `subproblem` with each inequality tightened by `std_count` predictive standard deviations."""
    model, solution = subproblem.model, subproblem.find_solution()
    if model.is_cost.all():
        return solution
    backoffs = std_count * model.predict_stds(solution.step) + SETTINGS.min_backoff * solution.scales
    tolerances = np.zeros(len(backoffs))
    tolerances[: len(model.terms)] = model.history.tolerances[model.terms]
    backoffs = np.where(tolerances > 0, SETTINGS.equality_backoff * tolerances, backoffs) * ~model.is_cost
    return replace(subproblem, backoffs=backoffs).find_solution(solution.step)
