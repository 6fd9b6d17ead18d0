"""Operations on large tables that follow their memory layout and run on several threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import gcd

import numpy as np
import pandas as pd

from vitalfew.utils.arrays import Matrix, Vector


@dataclass(frozen=True)
class LargeTableSettings:
    # Below this many cells, starting threads costs more than it saves.
    min_parallel_cells: int = 500_000
    max_threads: int = 8
    # A tile of this many cells fits the processor's cache.
    tile_cells: int = 2**17
    # The rows that are reduced as one long row, since NumPy reduces long rows much faster than short ones.
    rows_per_reduction: int = 32


SETTINGS = LargeTableSettings()


def map_columns[T](function: Callable[[int], T], x: Matrix) -> list[T]:
    """Return `function(index)` for each column index of `x`, computed in parallel if `x` is large."""
    return _map_indices(function, range(x.shape[1]), x.size)


def get_row_major_array(table: pd.DataFrame) -> Matrix | None:
    """Return the array behind `table` if it is large, all floats and row-major, so slow to read by column."""
    if table.size < SETTINGS.min_parallel_cells or not (table.dtypes == np.float64).all():
        return None
    if table.iloc[:, 0].to_numpy().flags.contiguous:
        return None
    array = table.to_numpy()
    return array if array.strides[1] < array.strides[0] else None


def compute_column_ranges(table: pd.DataFrame) -> dict[str, tuple[float, float]]:
    """Return the minimum and maximum of each numeric column of `table`. Both are NaN if it has a NaN."""
    x = get_row_major_array(table)
    if x is None:
        arrays = {name: column.to_numpy() for name, column in table.select_dtypes("number").items()}
        return {name: (float(array.min()), float(array.max())) for name, array in arrays.items()}
    lows, highs = zip(*_map_tiles(lambda tile: _compute_tile_ranges(x[tile]), x), strict=True)
    ranges = zip(np.min(lows, axis=0).tolist(), np.max(highs, axis=0).tolist(), strict=True)
    return dict(zip(table.columns, ranges, strict=True))


def gather_rows(columns: Sequence[Vector], row_major: Matrix | None, rows: Vector) -> Matrix:
    """Return the `rows` of `columns` as a column-major array of shape (rows, columns).

    `row_major` holds the same data as `columns`, if it is stored that way, and is then read instead.
    """
    result = np.empty((len(rows), len(columns)), order="F")
    if row_major is None:
        map_columns(lambda index: np.take(columns[index], rows, out=result[:, index], mode="clip"), result)
        return result
    # `take` is faster than indexing, but would copy all of a non-contiguous array for each tile.
    is_contiguous = row_major.flags.c_contiguous
    take_rows = partial(row_major.take, axis=0, mode="clip") if is_contiguous else row_major.__getitem__
    _map_tiles(lambda tile: np.copyto(result[tile], take_rows(rows[tile])), result)
    return result


def _map_indices[T](function: Callable[[int], T], indices: Sequence[int], cell_count: int) -> list[T]:
    if cell_count < SETTINGS.min_parallel_cells:
        return list(map(function, indices))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, SETTINGS.max_threads)) as pool:
        return list(pool.map(function, indices))


def _map_tiles[T](function: Callable[[slice], T], x: Matrix) -> list[T]:
    """Return `function(rows)` for consecutive slices of the rows of `x` that each fit the cache."""
    multiple = SETTINGS.rows_per_reduction
    step = multiple * max(1, SETTINGS.tile_cells // (multiple * x.shape[1]))
    return _map_indices(lambda start: function(slice(start, start + step)), range(0, len(x), step), x.size)


def _compute_tile_ranges(tile: Matrix) -> tuple[Vector, Vector]:
    width = tile.shape[1]
    wide = tile.reshape(-1, gcd(len(tile), SETTINGS.rows_per_reduction) * width)
    return wide.min(axis=0).reshape(-1, width).min(axis=0), wide.max(axis=0).reshape(-1, width).max(axis=0)
