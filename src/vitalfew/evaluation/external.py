"""`vitalfew pending`: exporting points that are to be evaluated elsewhere, and remembering them by id."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.dataset import REPLICATE, Points, get_replicate_indices
from vitalfew.evaluation.evaluator import Evaluator
from vitalfew.evaluation.sheets import get_bookkeeping_headers
from vitalfew.store.files import hash_json, write_atomically
from vitalfew.store.journal import UNSOLICITED_METADATA
from vitalfew.store.store import to_parquet
from vitalfew.tables.read import PARQUET_SUFFIXES
from vitalfew.utils.errors import InputError

# The names of the journal's metadata files with every exported point by id, and with the last export's ids.
EXPORTED_POINTS_METADATA = "issued"
LAST_EXPORT_METADATA = "wanted"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def export_pending_points(evaluator: Evaluator, points: Points) -> pd.DataFrame:
    """Return the table to fill in: an id, the inputs of `points`, and empty columns for the results.

    The journal keeps the exact points, whatever a spreadsheet does to their digits.
    """
    indices, inputs = get_replicate_indices(points), points.drop(columns=REPLICATE, errors="ignore")
    rows = inputs.rename(columns=evaluator.space.declarations.simulator_names).to_dict("records")
    for row, index in zip(rows, indices.tolist(), strict=True):
        if index:
            row[REPLICATE] = index
    # The letter keeps a spreadsheet from converting an id to a number.
    ids = ["k" + hash_json(sorted(row.items()))[:9] for row in rows]
    journal, study = evaluator.journal, evaluator.reader.study
    with journal.lock_for_writing():
        exported = journal.read_metadata(EXPORTED_POINTS_METADATA) or {}
        journal.write_metadata(EXPORTED_POINTS_METADATA, exported | dict(zip(ids, rows, strict=True)))
        token = journal.read_metadata(UNSOLICITED_METADATA)
        journal.write_metadata(LAST_EXPORT_METADATA, {"ids": ids, "unasked": token})
    id_header, failed_header = get_bookkeeping_headers(study)
    empty_columns = dict.fromkeys(study.primary_outputs or ["y"], np.nan) | {failed_header: ""}
    id_column = pd.Series(ids, inputs.index, name=id_header)
    return pd.concat([id_column, inputs, pd.DataFrame(empty_columns, inputs.index)], axis=1)


def get_exported_points(evaluator: Evaluator) -> Points:
    """Return the exported points of the current inputs, with their replicate indices, labelled by id."""
    exported, input_names = (
        evaluator.journal.read_metadata(EXPORTED_POINTS_METADATA) or {},
        set(evaluator.names),
    )
    points = {
        point_id: point for point_id, point in exported.items() if point.keys() - {REPLICATE} == input_names
    }
    columns = {
        name: [point[stored_name] for point in points.values()]
        for name, stored_name in evaluator.space.declarations.simulator_names.items()
    }
    columns[REPLICATE] = [point.get(REPLICATE, 0) for point in points.values()]
    return pd.DataFrame(columns, list(points), dtype=object)


def escape_cell(value: Any) -> Any:
    """Return `value`, with a leading apostrophe if it is text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return value


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, with its header and cells escaped for spreadsheets."""
    buffer = io.StringIO()
    rows = [table.columns, *table.astype(object).where(table.notna(), "").to_numpy()]
    csv.writer(buffer, lineterminator="\n").writerows(map(escape_cell, row) for row in rows)
    return buffer.getvalue()


def write_sheet(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to the new file `path`, as Parquet if its suffix says so and otherwise as CSV."""
    if path.exists():
        raise InputError(
            f"{path} exists, and may hold results. Submit it if so, then remove it or name another file."
        )
    if path.suffix.lower() in PARQUET_SUFFIXES:
        write_atomically(path, to_parquet((table, {})))
    else:
        write_atomically(path, format_csv(table).encode())
