"""The cleaning steps of preprocessing: missing values, sentinels, gross outliers and duplicate rows.

Each function that removes data appends its explanation to the `warnings` that it is given.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from vitalfew.data.large_tables import compute_column_ranges
from vitalfew.data.outliers import MAX_PLAUSIBLE_MAGNITUDE, find_gross_outliers, is_compact, is_placeholder
from vitalfew.data.sentinels import find_sentinels
from vitalfew.problem.space import Space
from vitalfew.problem.variables import Variable
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import format_count, format_list

# Excluded rows are retained up to these sizes, so that the surrogates can be checked against them.
MAX_EXCLUDED_ROWS = 1_000
MAX_EXCLUDED_CELLS = 100_000


def has_identity_coordinates(variable: Variable) -> bool:
    """Return whether the coordinates of `variable` equal its physical values."""
    return not (variable.choices or variable.spec.log)


def find_unusable_inputs(
    space: Space, columns: list[Vector], inputs: pd.DataFrame, warnings: list[str]
) -> dict[int, Vector]:
    """Return, by column index, the rows in which an input is missing or is a gross outlier.

    `columns` holds the coordinates of `inputs`. Columns without such a row are omitted.
    """
    ranges = compute_column_ranges(inputs)
    unusable: dict[int, Vector] = {}
    for index, (variable, column) in enumerate(zip(space, columns, strict=True)):
        name = variable.name
        if has_identity_coordinates(variable) and name in ranges and is_compact(column, *ranges[name]):
            continue
        missing = np.flatnonzero(~np.isfinite(column))
        outliers = np.empty(0, int) if variable.choices else find_gross_outliers(column)
        for rows, reason in ((missing, "has no usable value"), (outliers, "is a gross outlier")):
            if len(rows):
                count, labels = format_count(len(rows), "row"), format_list(inputs.index[rows])
                warnings.append(f"Left out {count} where {name} {reason}: row {labels}.")
        if len(missing) or len(outliers):
            unusable[index] = np.r_[missing, outliers]
    return unusable


def find_distinct_rows(rows: Vector, columns: Iterable[Vector]) -> Vector:
    """Return the indices `rows` sorted by their values in `columns`, keeping the first of each duplicate.

    Each column is read only at the rows that the earlier columns leave tied.
    """
    rows = rows.copy()
    tied_positions = np.arange(len(rows))
    tie_groups = np.zeros(len(rows), int)
    for column in columns:
        keys = column[rows[tied_positions]]
        keys[np.isnan(keys)] = np.inf
        if tie_groups[-1] > tie_groups[0]:
            # One integer key sorts much faster than a pair of keys.
            keys = tie_groups * len(keys) + pd.factorize(keys, sort=True)[0]
        order = np.argsort(keys)
        rows[tied_positions], keys = rows[tied_positions][order], keys[order]
        is_first = np.r_[True, keys[1:] != keys[:-1]]
        is_tied = ~(is_first & np.r_[is_first[1:], True])
        tied_positions, tie_groups = tied_positions[is_tied], np.cumsum(is_first)[is_tied]
        if not len(tied_positions):
            return rows
    is_first = np.r_[True, tie_groups[1:] != tie_groups[:-1]]
    rows[tied_positions[is_first]] = np.minimum.reduceat(rows[tied_positions], np.flatnonzero(is_first))
    return np.delete(rows, tied_positions[~is_first])


def mask_output_sentinels(
    names: pd.Index, values: Matrix, all_values: Matrix, warnings: list[str], *, placeholders_only: bool
) -> None:
    """Find the sentinels of the usable rows `values`, and set them to NaN there and in `all_values`.

    Both arrays have one column for each of `names`. Implausibly large sentinels are left to
    `mask_output_outliers`.
    """
    names_by_sentinel: dict[tuple[float, int], list[str]] = {}
    for name, column, full_column in zip(names, values.T, all_values.T, strict=True):
        for sentinel in find_sentinels(column, placeholders_only=placeholders_only):
            if abs(sentinel) < MAX_PLAUSIBLE_MAGNITUDE:
                names_by_sentinel.setdefault((sentinel, int((column == sentinel).sum())), []).append(name)
                column[column == sentinel] = np.nan
                full_column[full_column == sentinel] = np.nan
    for (sentinel, count), affected_names in names_by_sentinel.items():
        warning = (
            f"{format_list(affected_names, 4)} is exactly {sentinel:g} in {format_count(count, 'row')}, far "
            "from all its other values. That is treated as a sentinel value for a failure, and left out of "
            "the scores."
        )
        if not is_placeholder(sentinel):
            warning += " If it is a real value, define a failure with failed_when."
        warnings.append(warning)


def mask_output_outliers(
    names: pd.Index, values: Matrix, labels: pd.Index, rows: Vector, warnings: list[str]
) -> tuple[list[str], dict[int, list[int]]]:
    """Set the gross outliers of `values`, of shape (rows, outputs), to NaN in place.

    `rows` holds each row's index in the original table, whose row labels are `labels`.

    Returns
    -------
    inconclusive_reasons : list of str
    possible_peaks : dict of int to list of int
        By original row index, the outputs whose outlier may be a true value.
    """
    outputs_by_positions: dict[tuple[int, ...], list[int]] = {}
    for output, column in enumerate(values.T):
        outliers = find_gross_outliers(column)
        if len(outliers):
            key = tuple(outliers[np.argsort(rows[outliers])].tolist())
            outputs_by_positions.setdefault(key, []).append(output)
    inconclusive_reasons: list[str] = []
    possible_peaks: dict[int, list[int]] = {}
    for positions, outputs in outputs_by_positions.items():
        output_list = format_list(names[outputs], 4)
        row_list = format_list(
            f"{labels[rows[position]]} ({values[position, outputs[0]]:.4g})" for position in positions
        )
        warnings.append(f"Left out as a gross outlier of {output_list}: row {row_list}.")
        plausible = [position for position in positions if any(map(_is_plausible, values[position, outputs]))]
        if plausible:
            inconclusive_reasons.append(
                f"{output_list} has a gross outlier, in row {row_list}, that may be a real peak"
            )
        for position in plausible[:MAX_EXCLUDED_ROWS]:
            possible_peaks.setdefault(int(rows[position]), []).extend(outputs)
        values[np.ix_(positions, outputs)] = np.nan
    return inconclusive_reasons, possible_peaks


def collect_excluded_outputs(
    values: Matrix, incomplete_rows: Vector, possible_peaks: dict[int, list[int]]
) -> dict[int, Vector]:
    """Return, by row index of `values`, the outputs that are valid but not scored, with NaN for the rest."""
    outputs = np.arange(values.shape[1])
    excluded = {
        row: np.where(np.isin(outputs, peak_outputs), values[row], np.nan)
        for row, peak_outputs in possible_peaks.items()
    }
    return excluded | {row: values[row] for row in incomplete_rows[:MAX_EXCLUDED_ROWS].tolist()}


def build_excluded_rows(
    excluded_outputs: dict[int, Vector],
    columns: list[Vector],
    unusable_rows: list[Vector | None],
    scaling: list[tuple[float, float]],
) -> list[list[float | None]]:
    """Return each excluded row as its standardized inputs and then its outputs, with None where unusable.

    `columns`, `unusable_rows` and `scaling` have one entry for each input that varies.
    """
    if not excluded_outputs:
        return []
    width = len(columns) + len(next(iter(excluded_outputs.values())))
    rows = np.array(list(excluded_outputs))[: MAX_EXCLUDED_CELLS // width + 1]
    x = [
        np.where(np.isin(rows, () if unusable is None else unusable), np.nan, (column[rows] - center) / scale)
        for column, unusable, (center, scale) in zip(columns, unusable_rows, scaling, strict=True)
    ]
    table = np.column_stack([*x, np.array([excluded_outputs[row] for row in rows.tolist()])])
    return np.where(np.isfinite(table), table, None).tolist()  # type: ignore[call-overload]


def _is_plausible(value: float) -> bool:
    return abs(value) < MAX_PLAUSIBLE_MAGNITUDE and not is_placeholder(value)
