"""The run order, point type and blocks of a designed experiment, recognized by their values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype
from scipy.special import fdtrc

from vitalfew.tables.stepwise import compute_r_squared
from vitalfew.utils.arrays import Vector


@dataclass(frozen=True)
class DesignColumnSettings:
    # The sizes of table that are examined.
    min_rows: int = 4
    max_rows: int = 5_000
    max_columns: int = 100
    max_factor_levels: int = 12
    # A column with fewer valid cells is not examined. In the others, rows with an invalid cell are not.
    min_valid_fraction: float = 0.9
    # Corner, edge, axial and center points.
    max_point_types: int = 4
    # Standard order, run order and a row label. More such columns are the levels of a Latin hypercube.
    max_order_columns: int = 3
    # The highest run number over the number of rows, which allows for deleted runs.
    max_run_number_ratio: float = 1.25
    # A candidate run order is a variable if it adds this much to R², at this level of the F-test.
    min_r_squared_gain: float = 0.01
    significance_level: float = 1e-3


SETTINGS = DesignColumnSettings()


@dataclass(frozen=True)
class DesignColumns:
    bookkeeping: list[str] = field(default_factory=list)
    # Factors whose numbers are labels.
    blocks: list[str] = field(default_factory=list)


def find_design_columns(columns: Mapping[str, pd.Series], outputs: Collection[pd.Series]) -> DesignColumns:
    """Return the bookkeeping and blocks among `columns`, which are all but the `outputs`, in file order."""
    row_count = max(map(len, columns.values()), default=0)
    if not SETTINGS.min_rows <= row_count <= SETTINGS.max_rows or len(columns) > SETTINGS.max_columns:
        return DesignColumns()
    valid_masks = {name: _find_valid_cells(values) for name, values in columns.items()}
    valid_masks = {
        name: cells for name, cells in valid_masks.items() if cells.mean() >= SETTINGS.min_valid_fraction
    }
    rows = np.all([np.ones(row_count, bool), *valid_masks.values()], axis=0)
    columns, outputs = (
        {name: columns[name][rows] for name in valid_masks},
        [values[rows] for values in outputs],
    )
    if rows.sum() < SETTINGS.min_rows:
        return DesignColumns()
    max_levels = min(SETTINGS.max_factor_levels, max(3, row_count / 2))
    factors = {name: values for name, values in columns.items() if 1 < values.nunique() <= max_levels}
    orders = [name for name, values in columns.items() if _is_run_number(values)]
    if not _are_run_orders([columns[name] for name in orders], len(columns), factors.values(), outputs):
        orders = []
    labels = [name for name, values in factors.items() if _is_group_number(values)]
    blocks = [
        name for name in labels if any(_is_contiguous(factors[name], columns[order]) for order in orders)
    ]
    point_types = [name for name in factors if name not in blocks and _is_point_type(name, factors, labels)]
    # Blocks stand beside the bookkeeping. A factor may also change slowly.
    bookkeeping = [*orders, *point_types]
    adjacent = {name for pair in pairwise(columns) if {*pair} & {*bookkeeping} for name in pair}
    blocks = [name for name in blocks if name in adjacent and len(orders) > 1 and factors[name].nunique() > 2]
    return DesignColumns(bookkeeping, blocks)


def _find_valid_cells(values: pd.Series) -> Vector:
    """Return a mask of the `values` that are finite real numbers or text."""
    if is_numeric_dtype(values) and values.dtype.kind != "c":
        return np.isfinite(values.to_numpy(float, na_value=np.nan))
    return values.notna().to_numpy() & (infer_dtype(values) in ("string", "categorical"))


def _is_integral(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf" and bool((values % 1 == 0).all())


def _is_run_number(values: pd.Series) -> bool:
    return (
        _is_integral(values)
        and values.is_unique
        and values.between(0, SETTINGS.max_run_number_ratio * len(values)).all()
    )


def _is_group_number(values: pd.Series) -> bool:
    return _is_integral(values) and values.min() == 1 and values.max() == values.nunique()


def _is_contiguous(labels: pd.Series, order: pd.Series) -> bool:
    """Return whether the runs of each of `labels` are consecutive in `order`."""
    return np.count_nonzero(np.diff(labels.to_numpy()[np.argsort(order.to_numpy())])) == labels.nunique() - 1


def _are_run_orders(
    orders: list[pd.Series], column_count: int, factors: Collection[pd.Series], outputs: Collection[pd.Series]
) -> bool:
    if not 0 < len(orders) <= min(SETTINGS.max_order_columns, column_count - 1):
        return False
    if len(orders) > 1 and any(order.is_monotonic_increasing for order in orders):
        return True
    return len(factors) > 1 and not any(_explains_output(orders, factors, output) for output in outputs)


def _explains_output(orders: list[pd.Series], factors: Collection[pd.Series], output: pd.Series) -> bool:
    """Return whether `orders` explain much of `output` that `factors` do not, as a swept variable would."""
    values = np.real(output.to_numpy())
    rows = np.isfinite(values)
    effects = np.hstack([pd.get_dummies(factor.to_numpy(), drop_first=True) for factor in factors]).astype(
        float
    )
    numbers = np.column_stack([order.to_numpy(float) / len(order) for order in orders])
    extended = np.c_[effects, numbers, numbers**2]
    degrees_of_freedom, added_count = int(rows.sum()) - extended.shape[1] - 1, 2 * len(orders)
    if degrees_of_freedom < 1:
        return False
    before, after = (compute_r_squared(values[rows], features[rows]) for features in (effects, extended))
    f_statistic = (after - before) / added_count / max(1 - after, 1e-12) * degrees_of_freedom
    return (
        after - before > SETTINGS.min_r_squared_gain
        and fdtrc(added_count, degrees_of_freedom, f_statistic) < SETTINGS.significance_level
    )


def _is_point_type(name: str, factors: Mapping[str, pd.Series], labels: list[str]) -> bool:
    """Return whether the column `name` depends only on the factors' sorted distances from the center."""
    column = factors[name]
    numeric = [other for other in factors if other != name and is_numeric_dtype(factors[other])]
    graded = [other for other in numeric if factors[other].nunique() > 2]
    if column.nunique() > SETTINGS.max_point_types:
        return False
    # Numbers from 1 may be levels or blocks.
    for names in (graded, [other for other in graded if other not in labels]):
        if len(names) > 1:
            codes = np.column_stack([pd.factorize(factors[other], sort=True)[0] for other in names])
            distances = np.sort(abs(2 * codes - codes.max(axis=0)), axis=1)
            kinds = np.unique(distances, axis=0, return_inverse=True)[1]
            is_function = column.groupby(kinds).nunique().max() == 1
            # A second coding of one factor is no point type.
            is_recoded = any(column.groupby(factor_codes).nunique().max() == 1 for factor_codes in codes.T)
            if (
                is_function
                and kinds.max() < min(len(column) / 2, 6)
                and not (is_recoded and column.nunique() > 2)
            ):
                return True
    return False
