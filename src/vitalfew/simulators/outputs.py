"""Conversion of stored calls to a table of outputs. Calls are stored raw, so reparsing repeats none."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite
from statistics import mode
from typing import Any

import numpy as np
import pandas as pd

from vitalfew.data.dataset import REPLICATE
from vitalfew.problem.calibration_data import CalibrationData
from vitalfew.problem.expressions import Expression
from vitalfew.problem.outputs import compute_derived_outputs, find_matching_columns
from vitalfew.simulators.alignment import AxisRangeError, align_outputs
from vitalfew.simulators.jobs import COMPLEX_PREFIX, EXIT_CODE, extract_error_line
from vitalfew.simulators.output_parsing import MissingOutputError, differ_by_unit_prefix
from vitalfew.simulators.registry import create_simulator
from vitalfew.store.journal import Journal, JournalRecord, Observation
from vitalfew.study.schema import ATTEMPT_COLUMN, BOOKKEEPING_COLUMNS, ERROR_COLUMN, STATUS_COLUMN, Study
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import InputError, format_count, format_list, format_unknown_name
from vitalfew.utils.limits import check_limits

COMPLEX_ADVICE = "return its real part, imaginary part or magnitude"


@dataclass
class ParsedRecord:
    """The outputs of one journal record. Each matrix has one row per point and one column per element."""

    row_count: int
    status: str
    values: dict[str, Matrix] = field(default_factory=dict)
    # By output: why it is missing, where it was found, and the unit that followed its number.
    missing_reasons: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    # The returned names that are reserved or that a variable has.
    conflicting_names: list[str] = field(default_factory=list)
    # By matched output: why it cannot be aligned with its measurements.
    alignment_errors: dict[str, InputError] = field(default_factory=dict)
    # The rows that lack a measured point. They have no residual norm, and so are unusable.
    lacks_measured_point: Vector | np.bool = np.False_


class OutputReader:
    """Parses the records of `journal` into the outputs that `study` declares, and caches the results."""

    def __init__(self, study: Study, journal: Journal) -> None:
        self.study, self.journal, self._simulator_names = study, journal, study.inputs.simulator_names
        self._parsed_records: dict[JournalRecord, ParsedRecord] = {}
        self._units: dict[str, str] = {}
        self.simulator = create_simulator(study)
        self.simulator.load_metadata(journal)
        self._calibration_data = study.measurements or CalibrationData(())

    def parse_record(self, record: JournalRecord) -> ParsedRecord:
        if record in self._parsed_records:
            return self._parsed_records[record]
        parsed = self._parsed_records[record] = ParsedRecord(len(record.attempts), self._get_status(record))
        if parsed.status == "ok" and record.values is not None:
            self._parse_values(record, parsed)
        elif parsed.status == "ok":
            self._parse_texts(record, parsed)
        self._align_with_measurements(parsed)
        return parsed

    def _align_with_measurements(self, parsed: ParsedRecord) -> None:
        """Interpolate the matched outputs, and flag the rows that lack a measured point."""
        interpolated, parsed.alignment_errors = align_outputs(self._calibration_data, parsed.values)
        parsed.values |= interpolated
        for output in self._calibration_data.outputs:
            values = parsed.values.get(self._calibration_data.get_vector_name(output))
            if values is None or values.shape[1] != len(output.values):
                continue
            is_missing = ~np.isfinite(values[:, output.measured_indices])
            if not is_missing.any():
                continue
            missing_indices = np.compress(is_missing.any(axis=0), output.measured_indices)
            elements = format_list((f"{output.name}[{index}]" for index in missing_indices), 4)
            reason = parsed.alignment_errors.get(output.name, f"no finite value for the measured {elements}")
            parsed.missing_reasons[output.name] = str(reason)
            parsed.lacks_measured_point = parsed.lacks_measured_point | is_missing.any(axis=1)

    def _get_status(self, record: JournalRecord) -> str:
        if EXIT_CODE not in record.texts:
            return record.status
        return "ok" if int(record.texts[EXIT_CODE]) in self.simulator.get_success_codes() else "error"

    def get_usable_mask(self, record: JournalRecord) -> Vector:
        """Return whether each point of `record` gave any output."""
        parsed = self.parse_record(record)
        usable = np.zeros(parsed.row_count, bool)
        for name in self._select_scored_names(parsed.values):
            usable |= np.isfinite(self._select_measured(name, parsed.values[name])).any(axis=1)
        return usable & ~parsed.lacks_measured_point

    def get_complete_mask(self, record: JournalRecord) -> Vector:
        """Return whether each point of `record` gave every output."""
        values, complete = self.parse_record(record).values, self.get_usable_mask(record)
        for name in self._select_scored_names([*self.study.primary_outputs, *values]):
            complete &= name in values and np.isfinite(self._select_measured(name, values[name])).all(axis=1)
        return complete

    def _select_measured(self, name: str, values: Matrix) -> Matrix:
        indices = self._calibration_data.get_measured_indices(name, values.shape[1])
        return values if indices is None else values[:, indices]

    def get_finite_outputs(self, observation: Observation) -> dict[str, float]:
        """Return the finite outputs of `observation`, by column name."""
        record, row = observation
        values = self.parse_record(record).values
        outputs: dict[str, float] = {}
        for name in self._select_scored_names(values):
            numbers = values[name][row].tolist()
            outputs |= dict(zip(_build_column_names(name, len(numbers)), numbers, strict=True))
        return {column: number for column, number in outputs.items() if isfinite(number)}

    def describe_failure(self, record: JournalRecord) -> str:
        """Return the error of a failed call, or why its outputs are missing."""
        if self.parse_record(record).status != "ok":
            return record.error or f"exit code {record.texts[EXIT_CODE]}"
        missing_reasons = self.parse_record(record).missing_reasons
        description = "; ".join(
            f"{format_list(name for name in missing_reasons if missing_reasons[name] == reason)}: {reason}"
            for reason in dict.fromkeys(missing_reasons.values())
        )
        error_line = extract_error_line(
            *(self.journal.read_text(record, name) or "" for name in ("stdout", "stderr"))
        )
        return (description or "no finite value") + (f"; it printed: {error_line}" if error_line else "")

    def check_names(self, record: JournalRecord) -> None:
        """Check the study's output names against a usable call, since only a call shows them all."""
        row = int(self.get_usable_mask(record).argmax())
        point = pd.DataFrame(
            {
                name: [record.points[simulator_name][row]]
                for name, simulator_name in self._simulator_names.items()
            }
        )
        values = self.parse_record(record).values
        returned_columns = [
            column
            for name in self._select_scored_names(values)
            for column in _build_column_names(name, values[name].shape[1])
        ]
        self._calibration_data.check_lengths(
            [*returned_columns, *self.study.outputs.keys() - self.study.primary_outputs.keys()]
        )
        table = self.build_table(point, [Observation(record, row)])
        self.study.check_output_names([name for name in table if name not in {*point, *BOOKKEEPING_COLUMNS}])
        if goal := self.study.goal:
            columns = {name: column.to_numpy() for name, column in table.items()}
            goal.evaluate(columns)
            if self.get_complete_mask(record)[row]:
                self.study.check_reductions(columns)

    def check_readable(self, record: JournalRecord) -> None:
        """Raise `InputError` if the results of `record` could be used only by dropping part of them."""
        parsed, spec = self.parse_record(record), self.study.blackbox
        for name, unit in parsed.units.items():
            if differ_by_unit_prefix(first_unit := self._units.setdefault(name, unit), unit):
                raise InputError(
                    f"{name} is printed now in '{first_unit}' and now in '{unit}', so its numbers cannot be "
                    "compared. Have the program print it in one unit. The calls so far are saved."
                )
        for name, error in parsed.alignment_errors.items():
            # An axis may end early at some points. It is refused once two calls, and all so far, end alike.
            messages = [
                str(other.alignment_errors.get(name))
                for other in self._parsed_records.values()
                if other.values
            ]
            if not isinstance(error, AxisRangeError) or (len(messages) > 1 and len(set(messages)) == 1):
                raise error
        if parsed.conflicting_names and not self.study.primary_outputs:
            raise InputError(
                f"The function returns {format_list(parsed.conflicting_names)}, a name that a variable has "
                "or that is reserved. Rename it there, or list it in [outputs], as in "
                f"result = {{ key = {parsed.conflicting_names[0]!r} }}."
            )
        if spec and spec.takes == "matrix":
            for name, reason in self.get_missing_outputs(record).items():
                if reason.startswith(COMPLEX_PREFIX):
                    raise InputError(f"The function's output {name} cannot be scored: {reason}.")

    def get_missing_outputs(self, record: JournalRecord) -> dict[str, str]:
        """Return why each declared output is missing or, if none is declared, each complex one."""
        missing_reasons = self.parse_record(record).missing_reasons
        if self.study.primary_outputs:
            return {
                name: reason for name, reason in missing_reasons.items() if name in self.study.primary_outputs
            }
        return {name: reason for name, reason in missing_reasons.items() if reason.startswith(COMPLEX_PREFIX)}

    def _select_scored_names(self, available_names: Any) -> list[str]:
        interpolated = self._calibration_data.interpolated_names if self.study.primary_outputs else ()
        names = dict.fromkeys([*(self.study.primary_outputs or available_names), *interpolated])
        return [
            name
            for name in names
            if name in available_names and name not in self._calibration_data.unused_axes
        ]

    def _parse_values(self, record: JournalRecord, parsed: ParsedRecord) -> None:
        declared, values = self.study.primary_outputs, self.simulator.convert_values(record.values or {})
        names_by_key = {spec.key: name for name, spec in declared.items()}
        for name, column in values.items():
            if isinstance(column[0], str):
                reason = f"{column[0]} is not a number"
                if column[0].startswith(COMPLEX_PREFIX):
                    reason = f"{column[0]} is not a real number; {COMPLEX_ADVICE}"
                parsed.missing_reasons |= dict.fromkeys(
                    [names_by_key.get(name, name)] if name else declared or ["y"], reason
                )
            elif name in self.study.variables or name in BOOKKEEPING_COLUMNS:
                if name in names_by_key:
                    parsed.values[names_by_key[name]] = np.array(column, float).reshape(parsed.row_count, -1)
                elif not _is_echo(name, column, record):
                    parsed.conflicting_names.append(name)
            elif column[0] != []:
                parsed.values[name] = np.array(column, float).reshape(parsed.row_count, -1)
        if (unnamed := parsed.values.pop("", None)) is not None:
            names = list(declared) or ["y"]
            if len(names) == 1:
                parsed.values[names[0]] = unnamed
            elif unnamed.shape[1] == len(names):
                parsed.values |= {name: unnamed[:, [i]] for i, name in enumerate(names)}
            else:
                returned_count = format_count(unnamed.shape[1], "value")
                reason = f"it returned {returned_count} for the outputs {format_list(names)}"
                parsed.missing_reasons |= dict.fromkeys(names, reason)
        for name, spec in declared.items():
            if spec.key in parsed.values and not spec.file:
                parsed.values[name] = parsed.values[spec.key]
            elif name not in parsed.values:
                parsed.missing_reasons.setdefault(
                    name, format_unknown_name("result", spec.key or name, filter(None, values))
                )

    def _parse_texts(self, record: JournalRecord, parsed: ParsedRecord) -> None:
        for name, result in self.simulator.parse_texts(record, self.journal).items():
            if isinstance(result, MissingOutputError):
                parsed.missing_reasons[name] = str(result)
            else:
                parsed.values[name] = np.array(result.value, ndmin=2)
                parsed.sources[name], parsed.units[name] = result.source, result.unit

    def build_table(self, points: pd.DataFrame, observations: Sequence[Observation]) -> pd.DataFrame:
        """Return `points` with the outputs and the bookkeeping columns of `observations`, one for each row.

        An output that a call lacks is NaN, as are all the outputs of a call for which `failed_when` holds.
        """
        offsets, row_count = {}, 0
        for record in dict.fromkeys(record for record, _ in observations):
            offsets[record] = row_count
            row_count += len(record.attempts)
        # Each observation's row among the concatenated rows of all the records.
        row_indices = np.fromiter(
            (offsets[record] + row for record, row in observations), int, len(observations)
        )
        outputs, is_rejected = self._build_outputs(points, list(offsets), row_indices)
        statuses, errors = self._describe_rows(outputs, is_rejected, observations)
        attempts = np.array([attempt for record in offsets for attempt in record.attempts], int)
        replicate_indices = np.array([index for record in offsets for index in record.replicate_indices], int)
        bookkeeping = pd.DataFrame(
            {
                STATUS_COLUMN: statuses,
                ERROR_COLUMN: errors,
                ATTEMPT_COLUMN: attempts[row_indices],
                REPLICATE: replicate_indices[row_indices],
            },
            points.index,
        ).astype({STATUS_COLUMN: "str", ERROR_COLUMN: "str"})
        return pd.concat([points, outputs, bookkeeping], axis=1)

    def _build_outputs(
        self, points: pd.DataFrame, records: list[JournalRecord], row_indices: Vector
    ) -> tuple[pd.DataFrame, Vector]:
        """Return the returned and derived outputs at `points`, and the rows for which `failed_when` holds."""
        parsed_records = [self.parse_record(record) for record in records]
        returned_names = [name for parsed in parsed_records for name in parsed.values]
        output_names = dict.fromkeys([*self.study.primary_outputs, *returned_names])
        primary_columns = {
            column: values[row_indices]
            for name in output_names
            if name not in self._calibration_data.unused_axes
            for column, values in _stack_output(name, parsed_records, self._calibration_data).items()
        }
        namespace = {
            self._simulator_names[name]: points[name].to_numpy() for name in points
        } | primary_columns
        derived_columns = {}
        if returned_names:
            derived_columns = compute_derived_outputs(self.study.outputs, namespace, len(points))

        order = [*self._select_scored_names(output_names), *derived_columns]
        if self.study.primary_outputs:
            order = [name for name in dict.fromkeys([*self.study.outputs, *order]) if name in order]
        columns = primary_columns | derived_columns
        column_names = [column for name in order for column in find_matching_columns([name], columns)]
        check_limits(outputs=len(column_names))
        outputs = pd.DataFrame({name: columns[name] for name in column_names}, points.index, dtype=float)
        outputs = outputs.where(np.isfinite(outputs))

        is_rejected = np.zeros(len(points), bool)
        if returned_names:
            is_rejected = self._evaluate_failed_when(namespace | derived_columns, len(points))
        outputs.loc[is_rejected] = np.nan
        return outputs, is_rejected

    def _describe_rows(
        self, outputs: pd.DataFrame, is_rejected: Vector, observations: Sequence[Observation]
    ) -> tuple[Vector, Vector]:
        """Return the status and the error message of each row of `outputs`."""
        names, is_missing = list(outputs.columns), outputs.isna().to_numpy()
        statuses, errors = np.full(len(outputs), "ok", object), np.full(len(outputs), "", object)
        incomplete_rows = np.flatnonzero(is_missing.any(axis=1)).tolist() if names else range(len(outputs))
        for row in incomplete_rows:
            record = observations[row][0]
            call_status = self.parse_record(record).status
            statuses[row] = "missing" if call_status == "ok" else call_status
            if is_rejected[row]:
                errors[row] = "failed_when holds"
            else:
                errors[row] = self._describe_missing_values(record, names, is_missing[row])
        return statuses, errors

    def _evaluate_failed_when(self, columns: dict[str, Any], row_count: int) -> Vector:
        assert self.study.blackbox
        condition = self.study.blackbox.failed_when
        is_rejected = np.broadcast_to(
            Expression(condition).evaluate(columns) if condition else False, row_count
        )
        if is_rejected.dtype != bool:
            raise InputError(f"failed_when should be a comparison, not '{condition}'.")
        return is_rejected

    def _describe_missing_values(self, record: JournalRecord, names: list[str], is_missing: Vector) -> str:
        if self.parse_record(record).status != "ok" or self.parse_record(record).missing_reasons:
            return self.describe_failure(record)
        return f"no finite value for {format_list(np.array(names)[is_missing], 4) or 'any output'}"


def _is_echo(name: str, column: list[Any], record: JournalRecord) -> bool:
    """Return whether a function only returned one of its inputs unchanged, which is harmless."""
    elements = [values for key, values in record.points.items() if name in (key, key.rpartition("[")[0])]
    return np.array_equal(np.ravel(column), np.ravel(np.transpose(elements)))


def _stack_output(
    name: str, parsed_records: list[ParsedRecord], calibration_data: CalibrationData
) -> dict[str, Vector]:
    """Return the columns of output `name` over all records. A vector without the modal length is missing."""
    finite_records = [
        parsed for parsed in parsed_records if np.isfinite(parsed.values.get(name, np.nan)).any()
    ]
    width = mode([parsed.values[name].shape[1] for parsed in finite_records] or [1])
    for parsed in finite_records:
        if (count := parsed.values[name].shape[1]) != width:
            parsed.missing_reasons[name] = (
                f"it has {format_count(count, 'value')}, and most calls give {width}"
            )
    blocks = [np.empty((0, width))]
    for parsed in parsed_records:
        has_modal_width = name in parsed.values and parsed.values[name].shape[1] == width
        blocks.append(parsed.values[name] if has_modal_width else np.full((parsed.row_count, width), np.nan))
    names, values = _build_column_names(name, width), np.vstack(blocks)
    indices = calibration_data.get_measured_indices(name, width)
    return {names[index]: values[:, index] for index in indices or range(width)}


def _build_column_names(output: str, width: int) -> list[str]:
    return [output] if width == 1 else [f"{output}[{i}]" for i in range(width)]
