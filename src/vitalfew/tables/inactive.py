"""Detecting cells that are empty because another input deactivates their variable, as adam does a momentum.

Such a variable has no effect in those rows, whatever its value. So each cell is imputed with one of the
values that the variable takes elsewhere, independently of all else, and the scores are those of a study that
set every variable in every run. A constant would correlate the variable with its switch, and attribute the
switch's effect to it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy.special import gammaln

from vitalfew.tables.cells import format_cell, is_missing
from vitalfew.utils.arrays import Vector
from vitalfew.utils.errors import format_count, format_list


@dataclass(frozen=True)
class InactiveSettings:
    # A numeric input with more distinct values switches by a threshold, and not by level.
    max_levels: int = 20
    # Conditions on two inputs at once are searched only among this many discrete inputs.
    max_pair_switches: int = 12
    # The rate at which cells that are missing at random may be taken as inactive.
    false_positive_rate: float = 0.001
    # The same where levels explain every empty cell of a column, which even a small design can show.
    exact_false_positive_rate: float = 0.1


SETTINGS = InactiveSettings()


@dataclass(frozen=True, eq=False)
class Condition:
    """A set of rows in all of which a column is empty."""

    # A boolean mask.
    rows: Vector
    text: str
    # The logarithm of the number of conditions of this form, for the multiple-testing correction.
    log_candidate_count: float = 0.0
    is_by_level: bool = True


class _Switch:
    """An input, as a possible cause of the empty cells of another."""

    def __init__(self, name: str, values: pd.Series) -> None:
        self.name, self.values = name, values
        # The first rows rule out most continuous columns, without a pass over all rows.
        self.is_discrete = not is_numeric_dtype(values) or (
            values.iloc[:1000].nunique() <= SETTINGS.max_levels and values.nunique() <= SETTINGS.max_levels
        )

    @cached_property
    def levels(self) -> tuple[Vector, list[str]]:
        """Each row's level code, with -1 for none, and the label of each level."""
        codes, values = pd.factorize(self.values, sort=True)
        return codes, [format_cell(value) for value in values]

    @cached_property
    def numbers(self) -> Vector:
        return self.values.to_numpy(float, na_value=np.nan)

    @cached_property
    def representative_rows(self) -> Vector:
        """A few rows, of which every condition on this input contains at least one."""
        if self.is_discrete:
            return np.unique(self.levels[0], return_index=True)[1]
        return np.array([np.nanargmin(self.numbers), np.nanargmax(self.numbers)])

    def generate_conditions(self, is_empty: Vector) -> Iterator[Condition]:
        """Yield the conditions on this input under which every row `is_empty`."""
        if not is_empty[self.representative_rows].any():
            return
        if self.is_discrete:
            yield from _generate_level_conditions(*self.levels, is_empty, self.name)
            return
        active_values = self.numbers[~is_empty & ~np.isnan(self.numbers)]
        if len(active_values):
            low, high = active_values.min(), active_values.max()
            yield Condition(self.numbers < low, f"{self.name} is under {low:g}", np.log(2), is_by_level=False)
            yield Condition(
                self.numbers > high, f"{self.name} is over {high:g}", np.log(2), is_by_level=False
            )


def find_inactive_cells(inputs: Mapping[str, pd.Series]) -> dict[str, Condition]:
    """Return for each of `inputs` that has one the condition on the others under which it is empty."""
    empty_masks = {name: mask for name, values in inputs.items() if (mask := values.isna().to_numpy()).any()}
    switches = _build_switches(inputs) if empty_masks else []
    conditions = {}
    for name, is_empty in empty_masks.items():
        if condition := _explain_empty_cells(
            is_empty, [switch for switch in switches if switch.name != name]
        ):
            conditions[name] = condition
    return conditions


def find_inactive_markers(inputs: Mapping[str, pd.Series]) -> dict[str, Vector]:
    """Return by input a mask of the cells in which text such as N/A means inactive, and is no category."""
    marker_masks = {}
    for name, values in inputs.items():
        labels = [] if is_numeric_dtype(values) else values.dropna().unique()
        if (markers := list(filter(is_missing, labels))) and len(labels) - len(markers) > 1:
            marker_masks[name] = values.isin(markers).to_numpy()
    if not marker_masks:
        return {}
    # Two columns with NA in the same rows must not explain each other.
    masked = {
        name: values.mask(marker_masks[name]) if name in marker_masks else values
        for name, values in inputs.items()
    }
    switches = [switch for switch in _build_switches(masked) if switch.is_discrete]
    inactive_masks = {}
    for name, is_marker in marker_masks.items():
        # A column that is a function of another, as in an aliased design, is not nested in it.
        candidates = [
            switch for switch in switches if masked[name].groupby(switch.levels[0]).nunique().max() > 1
        ]
        condition = _explain_empty_cells(masked[name].isna().to_numpy(), candidates)
        if condition and condition.rows[is_marker].all():
            inactive_masks[name] = is_marker
    return inactive_masks


def impute_inactive_cells(
    inputs: pd.DataFrame, outputs: pd.DataFrame, seed: int, warnings: list[str]
) -> pd.DataFrame:
    """Return `inputs` with each inactive cell drawn from its column, and append to `warnings`."""
    conditions = find_inactive_cells(dict(inputs.items()))
    if not conditions:
        return inputs
    # Rows are ranked by content, so that their order changes nothing and duplicates stay duplicates.
    keys = [column.to_numpy() for table in (inputs, outputs) for _, column in table.items()]
    ranks = inputs.groupby(keys, dropna=False).ngroup().to_numpy()
    rng, imputed = np.random.default_rng([seed, 2]), {}
    for name, condition in conditions.items():
        values = inputs[name].to_numpy(copy=True)
        active_values = np.sort(values[pd.notna(values)])
        distinct_ranks, inverse = np.unique(ranks[condition.rows], return_inverse=True)
        quantiles = (rng.permutation(len(distinct_ranks)) + 0.5) / len(distinct_ranks)
        values[condition.rows] = active_values[(quantiles * len(active_values)).astype(int)][inverse]
        imputed[name] = values
        warnings.append(
            f"{name} is inactive where {condition.text} ({format_count(len(inverse), 'row')}). "
            "Those rows are kept, and it has no effect in them."
        )
    return pd.DataFrame(
        {name: imputed.get(name, inputs[name].array) for name in inputs}, inputs.index, copy=False
    )


def _build_switches(inputs: Mapping[str, pd.Series]) -> list[_Switch]:
    switches = (_Switch(name, values) for name, values in inputs.items())
    return [switch for switch in switches if not switch.is_discrete or len(switch.levels[1]) > 1]


def _explain_empty_cells(is_empty: Vector, switches: list[_Switch]) -> Condition | None:
    """Return the union of the significant conditions, selected greedily so that nested ones are found."""
    discrete_switches = [switch for switch in switches if switch.is_discrete]
    # Each condition is paired with the number of switches, or pairs of them, that could have given it.
    candidates = [
        (condition, len(discrete_switches if switch.is_discrete else switches))
        for switch in switches
        for condition in switch.generate_conditions(is_empty)
    ]
    if 1 < len(discrete_switches) <= SETTINGS.max_pair_switches:
        pairs = list(combinations(discrete_switches, 2))
        for pair in pairs:
            candidates += [
                (condition, len(pairs)) for condition in _generate_pair_conditions(*pair, is_empty)
            ]
    is_unexplained, selected = np.ones(len(is_empty), bool), []
    while candidates:
        log_p_values = [
            _compute_log_p_value(*candidate, is_empty, is_unexplained) for candidate in candidates
        ]
        best_index = int(np.argmin(log_p_values))
        if log_p_values[best_index] > np.log(SETTINGS.exact_false_positive_rate):
            break
        condition, _ = candidates.pop(best_index)
        selected.append((condition, log_p_values[best_index]))
        is_unexplained &= ~condition.rows
    is_exact = not is_empty[is_unexplained].any() and all(condition.is_by_level for condition, _ in selected)
    conditions = [
        condition
        for condition, log_p_value in selected
        if is_exact or log_p_value < np.log(SETTINGS.false_positive_rate)
    ]
    if not conditions:
        return None
    rows = np.any([condition.rows for condition in conditions], axis=0)
    return Condition(rows, ", or ".join(condition.text for condition in conditions))


def _compute_log_p_value(
    condition: Condition, test_count: int, is_empty: Vector, is_unexplained: Vector
) -> float:
    """Return the log probability that random empty cells cover the rows of `condition`.

    It is hypergeometric among the unexplained rows, with a Bonferroni correction for `test_count` tests.
    """
    row_count, empty_count, covered_count = (
        np.count_nonzero(mask & is_unexplained) for mask in (is_unexplained, is_empty, condition.rows)
    )
    log_probability = _log_binomial(empty_count, covered_count) - _log_binomial(row_count, covered_count)
    return log_probability + condition.log_candidate_count + np.log(test_count)


def _log_binomial(n: int | np.integer, k: int | np.integer) -> float:
    return float(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))


def _generate_level_conditions(
    codes: Vector, labels: list[str], is_empty: Vector, subject: str
) -> Iterator[Condition]:
    """Yield the condition of the levels at which every cell is empty, if some are and some are not."""
    row_counts, value_counts = (
        np.bincount(subset + 1, minlength=len(labels) + 1)[1:] for subset in (codes, codes[~is_empty])
    )
    inactive_levels = np.flatnonzero((row_counts > 0) & (value_counts == 0))
    if len(inactive_levels) and value_counts.any():
        text = format_list(labels[level] for level in inactive_levels)
        if len(inactive_levels) > 1:
            text = " or ".join(text.rsplit(" and ", 1))
        log_candidate_count = _log_binomial(np.count_nonzero(row_counts), len(inactive_levels))
        yield Condition(np.isin(codes, inactive_levels), f"{subject} is {text}", log_candidate_count)


def _generate_pair_conditions(first: _Switch, second: _Switch, is_empty: Vector) -> Iterator[Condition]:
    """Yield the joint condition for a variable that either of two inputs can activate."""
    (first_codes, first_labels), (second_codes, second_labels) = first.levels, second.levels
    codes = np.where(
        (first_codes < 0) | (second_codes < 0), -1, first_codes * len(second_labels) + second_codes
    )
    labels = [f"({left}, {right})" for left in first_labels for right in second_labels]
    return _generate_level_conditions(codes, labels, is_empty, f"({first.name}, {second.name})")
