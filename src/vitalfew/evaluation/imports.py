"""Results from outside a simulator's journal, and their validation by evaluating a few of their points."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import fdtri

from vitalfew.data.dataset import assign_replicate_indices
from vitalfew.data.noise import NoiseEstimate, find_quantized_outputs
from vitalfew.data.requests import Role
from vitalfew.evaluation.drift import compute_drift_tolerances
from vitalfew.evaluation.evaluator import Evaluator
from vitalfew.evaluation.sheets import group_vector_outputs
from vitalfew.problem.outputs import find_matching_columns
from vitalfew.store.journal import Journal, JournalRecord
from vitalfew.study.schema import BOOKKEEPING_COLUMNS, ERROR_COLUMN, Study
from vitalfew.utils.arrays import Matrix, Vector
from vitalfew.utils.errors import InputError, RunError, format_list
from vitalfew.utils.records import StoredRecord

# The name of the journal's metadata file that holds an `ImportEntry` for each fingerprint.
REGISTRY_METADATA = "loans"


@dataclass(frozen=True)
class ImportSettings:
    # The rows that are evaluated, as quantiles of the outputs, so that an offset and a factor both show.
    validation_quantiles: tuple[float, ...] = (0.1, 0.9, 0.5)
    # The maximum number of replicates of each such row, which estimate the noise.
    max_replicates: int = 2
    # The significance levels of the F-test: before the last replicate, and after it over all outputs.
    interim_alpha: float = 0.05
    final_alpha: float = 0.002
    # An output is deterministic if its noise variance is below this fraction of its mean squared mismatch.
    deterministic_variance_ratio: float = 1e-6


IMPORT_SETTINGS = ImportSettings()


@dataclass(frozen=True, eq=False)
class ImportedDataset:
    """The rows of a file or of another journal that lie in the space and have results.

    Attributes
    ----------
    name : str
        How messages refer to it.
    fingerprint : str
        The same for as long as the rows have the same meaning.
    points, outputs : DataFrame
    rounding_errors : DataFrame
        A bound on the error of each output that rounding caused.
    added_values : dict or None
        For rows that were evaluated before some variables were added, the values assumed for those. None for
        a file.
    """

    name: str
    fingerprint: str
    points: pd.DataFrame
    outputs: pd.DataFrame
    rounding_errors: pd.DataFrame
    added_values: dict[str, Any] | None = None

    @property
    def is_file(self) -> bool:
        return self.added_values is None


@dataclass(frozen=True)
class ImportEntry(StoredRecord):
    """The stored result of validating an `ImportedDataset`."""

    # The negative attempt number under which its rows are stored.
    attempt: int
    # Its column for each of the simulator's outputs.
    columns: dict[str, str]
    added_values: dict[str, Any] | None
    # A description of a row that the simulator contradicts, or None if the import is accepted.
    mismatch: str | None

    SCHEMA: ClassVar = {
        "attempt": "attempt",
        "columns": "columns",
        "added": "added_values",
        "disagreement": "mismatch",
    }


def read_import_entries(journal: Journal) -> dict[str, ImportEntry]:
    """Return the entry of each validated import of `journal`, by fingerprint."""
    documents = journal.read_metadata(REGISTRY_METADATA) or {}
    return {fingerprint: ImportEntry.from_document(document) for fingerprint, document in documents.items()}


class ImportRegistry:
    """Validates imports against the simulator of `evaluator`, once each, and stores their rows."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._journal = evaluator, evaluator.journal

    def _get_entry(self, imported: ImportedDataset) -> ImportEntry | None:
        return read_import_entries(self._journal).get(imported.fingerprint)

    def is_unchecked(self, imported: ImportedDataset) -> bool:
        return self._get_entry(imported) is None

    def is_rejected(self, imported: ImportedDataset) -> bool:
        entry = self._get_entry(imported)
        return bool(entry and entry.mismatch)

    def get_file_attempts(self) -> list[int]:
        """Return the attempt numbers under which the rows of files are stored."""
        entries = read_import_entries(self._journal).values()
        return [entry.attempt for entry in entries if entry.added_values is None]

    def validate_import(self, imported: ImportedDataset) -> str | None:
        """Return how the simulator contradicts `imported`, or None. The first call evaluates a few rows."""
        if entry := self._get_entry(imported):
            return entry.mismatch
        columns, mismatch = _compare_with_simulator(self._evaluator, imported)
        if mismatch and imported.is_file:
            return mismatch
        with self._journal.lock_for_writing():
            entries = read_import_entries(self._journal)
            entry = ImportEntry(-1 - len(entries), columns, imported.added_values, mismatch)
            # The entry of a concurrent run takes precedence.
            entries = {imported.fingerprint: entry} | entries
            self._journal.write_metadata(
                REGISTRY_METADATA, {key: entries[key].to_document() for key in entries}
            )
        return entries[imported.fingerprint].mismatch

    def store_import(self, imported: ImportedDataset) -> int:
        """Append the rows of the validated `imported` to the journal, and return their attempt number."""
        evaluator, entry = self._evaluator, read_import_entries(self._journal)[imported.fingerprint]
        specs = evaluator.reader.study.primary_outputs
        returned_names = {name: spec.key for name, spec in specs.items() if spec.key and not spec.file}
        with self._journal.lock_for_writing():
            inputs, keys = evaluator.resolve_cache_keys(imported.points, as_requested=True)
            stored = (self._journal.get_observation(evaluator.names, key, entry.attempt) for key in keys)
            is_new = np.array([observation is None for observation in stored], bool)
            if is_new.any():
                outputs = {
                    name: imported.outputs[column].to_numpy()[is_new]
                    for name, column in entry.columns.items()
                }
                values = {
                    returned_names.get(name, name): column
                    for name, column in group_vector_outputs(pd.DataFrame(outputs)).items()
                }
                attempts = [entry.attempt] * int(is_new.sum())
                self._journal.append(
                    JournalRecord(evaluator.build_columns(inputs[is_new]), attempts, values=values)
                )
        return entry.attempt


def select_validation_rows(imported: ImportedDataset) -> Vector:
    """Return the positions of the rows to evaluate: among the most complete, at fixed output quantiles."""
    output_counts = imported.outputs.notna().sum(axis=1).to_numpy()
    rows = np.flatnonzero(output_counts == output_counts.max())
    mean_ranks = imported.outputs.iloc[rows].rank().mean(axis=1).to_numpy()
    sorted_rows = rows[np.argsort(mean_ranks, kind="stable")]
    return pd.unique(sorted_rows[(np.array(IMPORT_SETTINGS.validation_quantiles) * len(rows)).astype(int)])


def _compare_with_simulator(
    evaluator: Evaluator, imported: ImportedDataset
) -> tuple[dict[str, str], str | None]:
    """Return the column of `imported` for each output, and a description of the worst mismatch, if any."""
    rows = select_validation_rows(imported)
    points = imported.points.iloc[rows]
    results = evaluator.evaluate(points, role=Role.CHECK)
    columns = _match_output_columns(evaluator.reader.study, imported, results)
    output_names, outputs = list(columns), imported.outputs[list(columns.values())]
    expected, actual = outputs.to_numpy()[rows], results[output_names].to_numpy()
    if 2 * np.isnan(actual).all(axis=1).sum() > len(rows):
        raise RunError(f"Calls that have results in {imported.name} now fail: {results[ERROR_COLUMN].max()}")
    rounding_errors = imported.rounding_errors[outputs.columns].to_numpy()[rows]
    tolerances = rounding_errors + compute_drift_tolerances(outputs)[rows]
    excess = np.nan_to_num(np.maximum(abs(actual - expected) - tolerances, 0))
    is_differing = excess.any(axis=0)
    if is_differing.any():
        is_differing &= _test_against_noise(evaluator, results, output_names, excess)
    if not is_differing.any():
        return columns, None
    relative_excess = np.where(is_differing, excess, 0) / np.maximum(tolerances, 1e-300)
    row, column = np.unravel_index(relative_excess.argmax(), excess.shape)
    location = f"row {points.index[row]}" if imported.is_file else "a stored call"
    return columns, (
        f"{location} has {output_names[column]} = {expected[row, column]:.6g}, and a repeat gave "
        f"{actual[row, column]:.6g}"
    )


def _match_output_columns(study: Study, imported: ImportedDataset, results: pd.DataFrame) -> dict[str, str]:
    """Return the column of `imported` for each output in `results`, ignoring case if need be."""
    derived_names = [name for name, spec in study.outputs.items() if spec.expression]
    excluded = {
        *study.inputs.simulator_names,
        *BOOKKEEPING_COLUMNS,
        *find_matching_columns(derived_names, results.columns),
    }
    output_names, available = [name for name in results if name not in excluded], imported.outputs.columns
    if output_names == ["y"] and not study.primary_outputs and len(available) == 1:
        return {"y": available[0]}
    spellings = {column.casefold(): column for column in available} | {column: column for column in available}
    columns = {name: spellings.get(name, spellings.get(name.casefold())) for name in output_names}
    if missing := [name for name, column in columns.items() if column is None]:
        raise InputError(
            f"{imported.name} has no column for {format_list(missing)}, which the black box gives. It has "
            f"{format_list(available, 16)}. Rename a column, or list in [outputs] only those that it has."
        )
    return {name: str(column) for name, column in columns.items()}


def _test_against_noise(
    evaluator: Evaluator, results: pd.DataFrame, output_names: list[str], excess: Matrix
) -> Vector:
    """Return, for each of `output_names`, whether a sequential F-test finds `excess` larger than the noise.

    `excess`, of shape (rows, outputs), holds the differences between imported values and `results` beyond
    their tolerances. Each has twice the noise variance, which is estimated from replicates of `results`.
    """
    settings, row_count = IMPORT_SETTINGS, len(results)
    values, mean_square = [results[output_names].to_numpy()], (excess**2).mean(axis=0) / 2
    for index in range(1, settings.max_replicates + 1):
        replicates = evaluator.evaluate(assign_replicate_indices(results, index), role=Role.CHECK)
        values.append(replicates.reindex(columns=output_names).to_numpy())
        noise = NoiseEstimate.from_replicates(list(np.stack(values, axis=1)), len(output_names))
        variance = np.where(noise.degrees_of_freedom > 0, noise.std**2, np.nan)
        # Ties at every point prove an output deterministic, unless it is quantized and so ties by chance.
        is_tied = variance < settings.deterministic_variance_ratio * mean_square
        is_deterministic = is_tied & ~find_quantized_outputs(values[0])
        if is_deterministic.any():
            return is_deterministic
        alpha = (
            settings.final_alpha / len(variance)
            if index == settings.max_replicates
            else settings.interim_alpha
        )
        is_significant = mean_square > variance * fdtri(row_count, index * row_count, 1 - alpha)
        if not is_significant.any():
            break
    return is_significant
