"""`vitalfew submit`: storing the results of evaluations that were made elsewhere."""

from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from vitalfew.data.dataset import get_replicate_indices
from vitalfew.data.requests import EvaluationRequest, PointKey
from vitalfew.evaluation.evaluator import Evaluator
from vitalfew.evaluation.external import LAST_EXPORT_METADATA, get_exported_points
from vitalfew.evaluation.row_matching import RowMatch, match_rows
from vitalfew.evaluation.sheets import get_bookkeeping_headers, group_vector_outputs, read_sheet
from vitalfew.store.journal import UNSOLICITED_METADATA, JournalRecord, Observation
from vitalfew.utils.errors import InputError, format_count
from vitalfew.utils.records import StoredRecord


@dataclass
class SubmissionSummary(StoredRecord):
    """The numbers of rows of a submitted file, by what became of them."""

    saved_count: int
    failed_count: int
    unchanged_count: int
    empty_count: int
    # Among the saved rows: those at other settings than were requested, and those that were not requested.
    moved_count: int
    unsolicited_count: int
    warnings: list[str]

    SCHEMA: ClassVar = {
        "saved": "saved_count",
        "failed": "failed_count",
        "unchanged": "unchanged_count",
        "empty": "empty_count",
        "moved": "moved_count",
        "unasked": "unsolicited_count",
        "warnings": "warnings",
    }


def submit_results(
    evaluator: Evaluator, path: Path, *, replace: bool = False, **table_format: Any
) -> SubmissionSummary:
    """Store every row of the file `path`, or raise `InputError` and store none.

    With `replace`, a row overrides a different stored result. `table_format` is passed to `read_sheet`.
    """
    space, study, exported_points = evaluator.space, evaluator.reader.study, get_exported_points(evaluator)
    sheet = read_sheet(study, space, path, **table_format)
    row_matches = match_rows(
        sheet.inputs, exported_points, space, get_bookkeeping_headers(study)[0], path.name
    )
    matches = list(zip(sheet.inputs.index, row_matches, strict=True))
    for label, match in matches:
        # An unsolicited row would pass for an evaluation of the simulator, without any validation.
        if not match.point_ids and not evaluator.spec.external:
            raise InputError(
                f"{path.name}, row {label} does not fit any point that was written out. Runs of a simulator "
                "that were made elsewhere go in blackbox.earlier."
            )
    with evaluator.journal.lock_for_writing():
        transaction = _Transaction(evaluator, exported_points, replace)
        for label, match in matches:
            location = f"{path.name}, row {label}"
            transaction.add_row(
                match, sheet.outputs.loc[[label]], sheet.failure_texts.get(label, ""), location
            )
        transaction.commit_records()

    records, unsolicited_keys = transaction.records.values(), transaction.unsolicited_keys
    warnings = list(sheet.warnings)
    if unsolicited_keys:
        outside_count = int((~space.contains_points(evaluator.build_points(unsolicited_keys))).sum())
        if outside_count:
            warnings.append(
                "Saved but unused, as they lie outside the ranges or input constraints: "
                f"{format_count(outside_count, 'row')}."
            )
    return SubmissionSummary(
        saved_count=len(records),
        failed_count=sum(not evaluator.reader.get_complete_mask(record).all() for record in records),
        unchanged_count=transaction.unchanged_count,
        empty_count=sheet.empty_count,
        moved_count=transaction.moved_count,
        unsolicited_count=len(unsolicited_keys),
        warnings=warnings,
    )


class _Transaction:
    """The journal records of one file, which are written only by `commit_records`."""

    def __init__(self, evaluator: Evaluator, exported_points: pd.DataFrame, replace: bool) -> None:
        self._evaluator, self._journal, self._replace = evaluator, evaluator.journal, replace
        self._observations = evaluator.observations
        keys = evaluator.build_keys(exported_points, get_replicate_indices(exported_points))
        self._requested_keys = dict(zip(exported_points.index, keys, strict=True))
        self._actual_keys = evaluator.get_actual_keys()
        self._unsolicited_counts = Counter[PointKey]()
        self._answered_ids: set[str] = set()
        self.records: dict[PointKey, JournalRecord] = {}
        self.unsolicited_keys: list[PointKey] = []
        self.unchanged_count = self.moved_count = 0

    def add_row(self, match: RowMatch, outputs: pd.DataFrame, remark: str, location: str) -> None:
        """Add the one-row table `outputs`. If it is all NaN, the row failed for the reason `remark`."""
        point_id, key = None, None
        if match.point_ids:
            point_id, key = self._select_point(match.point_ids, outputs, remark)
        # Where a result is stored at exactly the requested point, a row can only repeat or replace it.
        if match.actual_point and not (point_id and self._requested_keys[point_id] in self._observations):
            key = self._resolve_actual_key(match.actual_point, key)
        assert key is not None
        self._add_record(key, self._build_record(key, outputs, remark), location)

        is_new = key in self.records and key not in self._observations
        if point_id is None:
            if is_new:
                self.unsolicited_keys.append(key)
            return
        if is_new:
            self._answered_ids.add(point_id)
        if key != self._requested_keys[point_id]:
            self._actual_keys[self._requested_keys[point_id]] = key
            if is_new:
                self.moved_count += 1

    def _build_record(self, key: PointKey, outputs: pd.DataFrame, remark: str) -> JournalRecord:
        names, requests = self._evaluator.names, [EvaluationRequest(key[:-1], self._journal.source, key[-1])]
        if outputs.isna().all(axis=None):
            return JournalRecord.from_requests(
                names, requests, [1], status="error", error=f"reported as failed: {remark}"
            )
        return JournalRecord.from_requests(names, requests, [1], values=group_vector_outputs(outputs))

    def _select_point(self, point_ids: list[str], outputs: pd.DataFrame, remark: str) -> tuple[str, PointKey]:
        """Return the id and key that a row answers: a pending one, else one with the same stored result."""
        keys = {point_id: self._requested_keys[point_id] for point_id in point_ids}
        keys = {point_id: self._actual_keys.get(key, key) for point_id, key in keys.items()}
        for point_id, key in keys.items():
            if not self._has_result(key):
                return point_id, key
        for point_id, key in keys.items():
            if self._is_stored(key, self._build_record(key, outputs, remark)):
                return point_id, key
        return point_ids[0], keys[point_ids[0]]

    def _has_result(self, key: PointKey) -> bool:
        return key in self._observations or key in self.records

    def _is_stored(self, key: PointKey, record: JournalRecord) -> bool:
        return key in self._observations and self._has_same_outputs(self._observations[key], record)

    def _resolve_actual_key(self, actual_point: dict[str, Any], assigned_key: PointKey | None) -> PointKey:
        """Return the cache key for `actual_point`, which is a replicate's if the point was used before.

        `assigned_key` is the current key of the request that the row answers, or None if it answers none.
        """
        space = self._evaluator.space
        point = space.round_points(space.cast_points(pd.DataFrame([actual_point])))
        (key,) = self._evaluator.resolve_cache_keys(point, as_requested=True)[1]
        if assigned_key is None:
            self._unsolicited_counts[key] += 1
            return (*key[:-1], self._unsolicited_counts[key] - 1)
        replicate_keys = ((*key[:-1], index) for index in count())
        return next(key for key in replicate_keys if key == assigned_key or not self._has_result(key))

    def _add_record(self, key: PointKey, record: JournalRecord, location: str) -> None:
        if key in self.records and not self._has_same_outputs(Observation(self.records[key], 0), record):
            raise InputError(f"{location} repeats an earlier row's point with other results.")
        if self._is_stored(key, record):
            self.unchanged_count += 1
            return
        if previous := self._observations.get(key):
            if not self._replace and not self._has_same_outputs(previous, record, ignore_missing=True):
                raise InputError(
                    f"{location} differs from the result already stored. --replace takes the new one."
                )
            record.attempts = [previous.attempt + 1]
        self.records[key] = record

    def _has_same_outputs(
        self, previous: Observation, record: JournalRecord, *, ignore_missing: bool = False
    ) -> bool:
        """Return whether `record` has the outputs of `previous`, or with `ignore_missing` extends them."""
        reader = self._evaluator.reader
        old_outputs, new_outputs = (
            reader.parse_record(previous.record).values,
            reader.parse_record(record).values,
        )
        for name in old_outputs.keys() | new_outputs.keys():
            old = old_outputs[name][previous.row] if name in old_outputs else np.nan
            new = new_outputs[name][0] if name in new_outputs else np.nan
            is_equal = np.isclose(old, new, rtol=1e-9, atol=0, equal_nan=True)
            if not (is_equal | (ignore_missing & np.isnan(old))).all():
                return False
        return True

    def commit_records(self) -> None:
        journal, stored_actual_keys = self._journal, self._evaluator.get_actual_keys()
        if self._actual_keys != stored_actual_keys:
            if not stored_actual_keys.items() <= self._actual_keys.items():
                journal.bump_revision()
            self._evaluator.set_actual_keys(self._actual_keys)
        # A point that was exported before unsolicited rows arrived may since have left the design, and its
        # result is then unsolicited too.
        last_export = journal.read_metadata(LAST_EXPORT_METADATA) or {}
        token = journal.read_metadata(UNSOLICITED_METADATA)
        pending_ids = set(last_export.get("ids", ())) if last_export.get("unasked") == token else set()
        if self.unsolicited_keys or (token and not self._answered_ids <= pending_ids):
            journal.write_metadata(UNSOLICITED_METADATA, token_hex(8))
        for record in self.records.values():
            journal.append(record)
