"""The evaluations so far, as the arrays that the optimizers work with."""

from collections.abc import Iterable
from copy import copy

import numpy as np

from vitalfew.data.dataset import Dataset
from vitalfew.data.noise import (
    NoiseEstimate,
    compute_negligible_noise,
    group_replicates,
    select_differing_groups,
)
from vitalfew.optimize.interface import OptimizationProblem, match_fixed_values
from vitalfew.optimize.models.composite import CompositeObjective
from vitalfew.optimize.models.encoding import Encoding, is_among
from vitalfew.problem.equality_tolerance import compute_equality_tolerances
from vitalfew.utils.arrays import Matrix, Vector

# Negligible noise is not modelled. Each inequality is tightened by this many of its standard deviations.
NEGLIGIBLE_NOISE_BACKOFF = 8.0


class History:
    """A dataset, encoded for one composite objective.

    Attributes
    ----------
    evaluation_ids : ndarray of shape (rows,)
        In the order of request. Evaluations from before the optimization have negative ids.
    x, y : ndarray of shape (rows, columns) and (rows, outputs)
        The encoded points, and the raw outputs that the goal reads.
    terms : ndarray of shape (rows, terms)
        The terms of `composite`, less `tolerances`.
    is_successful, is_eligible, is_imported : ndarray of shape (rows,)
        Whether every term is finite, the point has the fixed values, and the row was read from a file.
    replicate_groups : list of ndarray
        The rows of each point that was evaluated more than once.
    output_noise, term_noise : NoiseEstimate
        Pooled over those groups.
    noise_stds : ndarray of shape (outputs,)
        The noise that the models allow for, which is 0 where it is negligible.
    """

    def __init__(self, dataset: Dataset, composite: CompositeObjective) -> None:
        encoding = composite.encoding
        self.composite = composite
        self.evaluation_ids = dataset.points.index.to_numpy()
        self.x = encoding.encode_points(dataset.points)
        self.y = np.array(dataset.outputs.reindex(columns=composite.outputs).to_numpy(float))
        self.is_eligible = match_fixed_values(dataset.points, encoding.fixed_values)
        self.is_imported = dataset.is_imported
        terms = composite.compute_terms(self.x, self.y)
        # A goal may read no output, and a failed evaluation must still not count.
        self.is_successful = np.isfinite(terms).all(axis=1) & dataset.outputs.notna().any(axis=1).to_numpy()
        outputs = self.y[self.is_successful]
        self.output_scales = outputs.std(axis=0) + 1e-100 if len(outputs) else np.ones(self.y.shape[1])

        negligible_stds = compute_negligible_noise(outputs)
        evaluated_rows = np.flatnonzero(self.is_successful & ~self.is_imported)
        self.replicate_groups = group_replicates(self.x, self.y, evaluated_rows, negligible_stds)
        groups = select_differing_groups(self.y, self.replicate_groups)
        self.output_noise = NoiseEstimate.from_replicates([self.y[rows] for rows in groups], self.y.shape[1])
        self.term_noise = NoiseEstimate.from_replicates([terms[rows] for rows in groups], terms.shape[1])
        self.noise_stds = np.where(self.output_noise.std > negligible_stds, self.output_noise.std, 0)

        self.equality_tolerances = self._compute_equality_tolerances(dataset)
        self.tolerances = self.equality_tolerances
        if not self.has_noise:
            is_inequality = ~composite.is_cost & ~composite.is_equality
            self.tolerances = self.tolerances - NEGLIGIBLE_NOISE_BACKOFF * self.term_noise.std * is_inequality
        self.terms = terms - self.tolerances
        # A strict inequality at its limit, as on a plateau, counts as violated by a typical amount.
        if (is_at_limit := composite.is_strict & (terms == 0)).any():
            self.terms = np.where(is_at_limit, np.nanmean(abs(terms), axis=0) + 1e-100, self.terms)
        self.weights = np.ones(len(self.tolerances))

    def __len__(self) -> int:
        return len(self.x)

    @property
    def is_stochastic(self) -> bool:
        """Whether replicates differ at all in an output that the goal reads."""
        return bool(self.output_noise.std.any())

    @property
    def has_noise(self) -> bool:
        """Whether any output has enough noise to be modelled."""
        return bool(self.noise_stds.any())

    @property
    def is_design(self) -> Vector:
        """By row: whether it is a successful evaluation at a point that the user can choose."""
        return self.is_successful & self.is_eligible

    @property
    def is_feasible(self) -> Vector:
        """By row: whether it is a design that meets the constraints."""
        return self.is_design & (self.get_constraint_values(self.terms) <= 0).all(axis=1)

    def scalarize_objectives(self, weights: Vector, origins: Vector) -> History:
        """Return a copy with the Chebyshev cost max weightₖ · (objectiveₖ - originₖ)."""
        is_cost, indices = self.composite.is_cost, self.composite.objective_indices
        history = copy(self)
        history.weights, history.tolerances = self.weights.copy(), self.tolerances.copy()
        history.weights[is_cost] = weights[indices]
        history.tolerances[is_cost] = (weights * origins)[indices]
        history.terms = np.where(is_cost, history.adjust_terms(self.terms), self.terms)
        return history

    def adjust_terms(self, terms: Matrix) -> Matrix:
        """Apply this history's weights and tolerances to the composite objective's raw `terms`."""
        return terms * self.weights - self.tolerances

    def compute_objectives(self, terms: Matrix) -> Matrix:
        """Return each objective's cost, which is the maximum of its branches."""
        starts = np.unique(self.composite.objective_indices, return_index=True)[1]
        return np.maximum.reduceat(terms[..., self.composite.is_cost], starts, axis=-1)

    def compute_costs(self, terms: Matrix) -> Vector:
        """Return the single or scalarized cost of each row of `terms`."""
        return terms[..., self.composite.is_cost].max(axis=-1)

    def get_constraint_values(self, terms: Matrix) -> Matrix:
        """Return the constraint columns of `terms`, which are feasible at 0 or less."""
        return terms[..., ~self.composite.is_cost]

    def compute_constraint_scales(self) -> Vector:
        """Return each constraint's standard deviation over the successful evaluations."""
        return self.get_constraint_values(self.terms[self.is_successful]).std(axis=0) + 1e-100

    def sum_violations(self, constraint_values: Matrix) -> Vector:
        """Return each row's total violation, with every constraint divided by its scale."""
        violations = np.nan_to_num(constraint_values, nan=1e100).clip(0)
        return (violations / self.compute_constraint_scales()).sum(axis=1)

    def rank_terms(self, terms: Matrix, constraint_values: Matrix | None = None) -> Vector:
        """Return the indices that sort `terms` by violation and then by cost.

        `constraint_values`, if given, replace those of `terms`.
        """
        if constraint_values is None:
            constraint_values = self.get_constraint_values(terms)
        return np.lexsort((self.compute_costs(terms), self.sum_violations(constraint_values)))

    def find_rows(self, evaluation_ids: Iterable[int]) -> Vector:
        """Return the rows, in increasing order, of those `evaluation_ids` that have results."""
        return np.flatnonzero(np.isin(self.evaluation_ids, list(evaluation_ids)))

    def find_replicate_rows(self, row: int) -> Vector:
        """Return all the rows at the point of `row`."""
        return next((rows for rows in self.replicate_groups if row in rows), np.array([row]))

    def sort_by_distance(self, center: Vector, scales: Vector | float = 1.0) -> Vector:
        """Return all rows, by increasing distance from `center` in units of `scales`."""
        return np.argsort((((self.x - center) / scales) ** 2).sum(axis=1), kind="stable")

    def contains_point(self, x: Vector) -> bool:
        return is_among(x, self.x)

    def _compute_equality_tolerances(self, dataset: Dataset) -> Vector:
        """Return each term's equality tolerance at the latest successful evaluation, or 0."""
        constraints = self.composite.constraints
        tolerances = np.zeros(len(constraints))
        for equality in {constraints[term] for term in np.flatnonzero(self.composite.is_equality)}:
            if equality and self.is_successful.any():
                is_member = np.array([constraint is equality for constraint in constraints])
                latest = compute_equality_tolerances(equality, dataset.columns)[self.is_successful][-1]
                tolerances[is_member] = np.resize(np.nan_to_num(latest), is_member.sum())
        return tolerances


class HistoryBuilder:
    """Builds the history of each successive dataset of one problem, with one composite objective."""

    def __init__(self, problem: OptimizationProblem, encoding: Encoding) -> None:
        self._problem, self._encoding = problem, encoding
        self._composite: CompositeObjective | None = None

    def build_history(self, dataset: Dataset) -> History | None:
        """Return None until a successful evaluation has shown which outputs exist."""
        if self._composite is None:
            goal, outputs = self._problem.goal, dataset.outputs
            if not outputs.notna().any(axis=None) or not goal.evaluate(dataset.columns).is_finite.any():
                return None
            self._composite = CompositeObjective(goal, self._problem.outputs, self._encoding, list(outputs))
        return History(dataset, self._composite)
