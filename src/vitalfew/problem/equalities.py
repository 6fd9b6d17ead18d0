"""Linear equality constraints among inputs, solved for one variable for each independent equality."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitalfew.problem.constraints import Comparison
from vitalfew.problem.variables import Variable
from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class EqualitySettings:
    # A remainder below this fraction of an equality's largest term is round-off, in rank and linearity tests.
    rtol: float = 1e-9
    # Pivot candidates within this ratio of the largest tie, so that round-off does not choose among them.
    pivot_tie_ratio: float = 0.999
    # The floor of a log density, which keeps differences of log densities finite.
    min_log_density: float = -1e6


SETTINGS = EqualitySettings()


def compute_linear_form(
    equality: Comparison, variables: Mapping[str, Variable], probes: Mapping[str, Vector]
) -> Vector | None:
    """Return the coefficient of each of `variables` and the constant, or None if `equality` is nonlinear.

    The coefficients are finite differences from the first of the `probes`, and are verified on all of them.
    """
    operands = [
        variable
        for name, variable in variables.items()
        if name in equality.expression.names and not variable.is_constant
    ]
    if any(variable.choices for variable in operands):
        return None
    # Row 0 is the base point. In each later row, one variable moves to the farther of its bounds.
    points = {name: np.full(len(operands) + 1, column[0]) for name, column in probes.items()}
    steps = np.empty(len(operands))
    for index, variable in enumerate(operands):
        column, (low, high) = points[variable.name], variable.bounds
        column[index + 1] = high if abs(high - column[0]) > abs(low - column[0]) else low
        steps[index] = column[index + 1] - column[0]
    values = np.broadcast_to(equality.compute_difference(points)[..., 0], len(operands) + 1)
    coefficients = np.array([float(f"{slope:.12g}") for slope in (values[1:] - values[0]) / steps])
    probe_values = np.array([probes[variable.name] for variable in operands]).reshape(len(operands), -1)
    terms = probe_values * coefficients[:, None]
    constants = equality.compute_difference(probes)[..., 0] - terms.sum(axis=0)
    is_linear = np.ptp(constants) <= SETTINGS.rtol * abs(terms).max(initial=0)
    if not is_linear:
        return None
    by_name = dict(zip((variable.name for variable in operands), coefficients, strict=True))
    return np.array([*(by_name.get(name, 0.0) for name in variables), np.median(constants)])


def compute_coefficients(
    equality: Comparison, continuous: Sequence[Variable], columns: Mapping[str, Any]
) -> Matrix:
    """Return the coefficients of the `continuous` variables, of shape (points, variables).

    `equality` must be linear in those variables, given the values of the others in `columns`.
    """
    base = equality.compute_difference(columns)[..., 0]
    coefficients = np.zeros((len(base), len(continuous)))
    for index, variable in enumerate(continuous):
        if variable.name in equality.expression.names:
            width = np.ptp(variable.bounds)
            shifted = {**columns, variable.name: columns[variable.name] + width}
            coefficients[:, index] = (equality.compute_difference(shifted)[..., 0] - base) / width
    return coefficients


def is_conditionally_linear(
    equality: Comparison, continuous: Sequence[Variable], probes: Mapping[str, Vector]
) -> bool:
    """Return whether `equality` is linear in `continuous` for fixed discrete variables, as `a * x` is."""
    shifted = {**probes, **{variable.name: np.roll(probes[variable.name], 1) for variable in continuous}}
    steps = np.array([shifted[variable.name] - probes[variable.name] for variable in continuous])
    terms = compute_coefficients(equality, continuous, probes) * steps.reshape(len(continuous), -1).T
    changes = (equality.compute_difference(shifted) - equality.compute_difference(probes))[..., 0]
    errors = changes - terms.sum(axis=1)
    return bool(terms.any() and abs(errors).max() <= SETTINGS.rtol * abs(terms).max())


def solve_by_point(
    continuous: Sequence[Variable], values: Matrix, coefficients: Matrix, differences: Matrix
) -> tuple[dict[str, Vector], Vector]:
    """Solve linear equalities by Gauss-Jordan elimination, with separate pivots for each point.

    Parameters
    ----------
    continuous : sequence of Variable
    values : ndarray of shape (points, variables)
    coefficients : ndarray of shape (points, equalities, variables)
        Zero where a variable must not move.
    differences : ndarray of shape (points, equalities)
        The residuals of the equalities at `values`.

    Returns
    -------
    columns : dict of str to ndarray of shape (points,)
        Every variable of `continuous`, with the pivot variables at their nearest allowed values.
    log_density : ndarray of shape (points,)
        The joint log density of the pivot variables.
    """
    widths = np.array([np.ptp(variable.bounds) for variable in continuous])
    points = np.arange(len(values))
    system = np.concatenate([coefficients * widths, -differences[..., None]], axis=-1)
    pivots = np.full(differences.shape, -1)
    for index in range(differences.shape[1]):
        magnitudes = abs(system[:, index, :-1])
        is_candidate = magnitudes >= SETTINGS.pivot_tie_ratio * magnitudes.max(axis=1, keepdims=True)
        pivot = is_candidate.argmax(axis=1)
        threshold = SETTINGS.rtol * abs(coefficients[:, index] * widths).max(axis=1)
        is_usable = magnitudes[points, pivot] > threshold
        row = system[:, index] * (is_usable / np.where(is_usable, system[points, index, pivot], 1))[:, None]
        system -= system[points, :, pivot][..., None] * row[:, None]
        system[:, index] = row
        pivots[:, index] = np.where(is_usable, pivot, -1)
    columns, log_density = {}, np.zeros(len(values))
    for index, variable in enumerate(continuous):
        column = columns[variable.name] = values[:, index].copy()
        rows, equalities = np.nonzero(pivots == index)
        column[rows] = variable.snap_values(column[rows] + widths[index] * system[rows, equalities, -1])
        log_density[rows] += variable.compute_log_density(column[rows])
    return columns, np.maximum(log_density, SETTINGS.min_log_density)


class LinearEqualities:
    """Linear equalities in reduced row echelon form, with the same pivot variables at every point.

    Parameters
    ----------
    forms : sequence of ndarray of shape (variables + 1,)
        The results of `compute_linear_form`.
    variables : mapping of str to Variable
    conditional_names : collection of str
        The variables that can be inactive, which are the last choice for a pivot.

    Attributes
    ----------
    coefficients : ndarray of shape (independent equalities, variables + 1)
    solved_names : list of str
        The pivot variable of each row of `coefficients`.
    """

    def __init__(
        self, forms: Sequence[Vector], variables: Mapping[str, Variable], conditional_names: Collection[str]
    ) -> None:
        self._variables = list(variables.values())
        self._conditional_names = conditional_names
        self._forms = np.reshape(forms, (-1, len(variables) + 1))
        self._pivots, self.coefficients = self._reduce_rows(variables)
        self.solved_names = [self._variables[pivot].name for pivot in self._pivots]

    def solve_pivots(self, columns: Mapping[str, Any]) -> tuple[dict[str, Vector], Vector]:
        """Return the pivot variables at their nearest allowed values, and their joint log density there."""
        solution = self._substitute_columns(columns, self._pivots, self.coefficients)
        log_density = np.zeros(len(columns[self._variables[0].name]))
        for pivot in self._pivots:
            variable = self._variables[pivot]
            log_density += variable.compute_log_density(solution[variable.name])
        return solution, np.maximum(log_density, SETTINGS.min_log_density)

    def solve_among(self, columns: Mapping[str, Any], free_names: Collection[str]) -> dict[str, Vector]:
        """Solve for pivots among `free_names`, which removes the error from rounding the other variables."""
        return self._substitute_columns(columns, *self._reduce_rows(free_names))

    def _reduce_rows(self, free_names: Collection[str]) -> tuple[list[int], Matrix]:
        """Return the pivots and rows of a Gauss-Jordan elimination over `free_names`.

        Pivots are preferably always active, then continuous, then of the largest range-scaled coefficient.
        """
        widths = np.array(
            [np.ptp(variable.bounds) if variable.name in free_names else 0.0 for variable in self._variables]
        )
        is_conditional = np.array([variable.name in self._conditional_names for variable in self._variables])
        is_discrete = np.array([variable.is_discrete for variable in self._variables])
        rows, pivots, independent_rows = self._forms.copy(), [], []
        for index, row in enumerate(rows):
            magnitudes = abs(row[:-1]) * widths
            is_usable = magnitudes > SETTINGS.rtol * (abs(self._forms[index, :-1]) * widths).max()
            if is_usable.any():
                pivot = int(np.lexsort((-magnitudes, is_discrete, is_conditional, ~is_usable))[0])
                row /= row[pivot]
                is_other = np.arange(len(rows)) != index
                rows[is_other] -= np.outer(rows[is_other, pivot], row)
                pivots.append(pivot)
                independent_rows.append(index)
        return pivots, rows[independent_rows]

    def _substitute_columns(
        self, columns: Mapping[str, Any], pivots: list[int], rows: Matrix
    ) -> dict[str, Vector]:
        solution = {}
        for pivot, row in zip(pivots, rows, strict=True):
            variable = self._variables[pivot]
            values = np.full(len(columns[variable.name]), -row[-1])
            for index in np.flatnonzero(row[:-1]):
                if index != pivot:
                    values -= row[index] * columns[self._variables[index].name]
            solution[variable.name] = variable.snap_values(values)
        return solution
